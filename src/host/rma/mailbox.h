/* Mailboxes (mailbox.c), and their active (active.c) and tagged (tagged.c) messages. host/api/ and
 * arrays send and receive, and the RMA agent hands over what arrives, all under the agent's lock.
 */
#pragma once

#include "host/rma/agent.h"

typedef struct rlx_mailbox {
    /* Its place in the RMA agent's table, below a count that tells it from earlier ones there. */
    rlxMailbox_t number;
    void *user;
    int nhandlers;
    rlxHandler_t handlers[];
} rlx_mailbox;

/* A record's `word`. */
static inline uint64_t rlx_message_word(rlxMailbox_t mailbox, int handler_or_tag)
{
    return (uint64_t)mailbox << 32 | (uint32_t)handler_or_tag;
}

/* Needs the lock. NULL if there is none of that number. */
static inline const rlx_mailbox *rlx_mailbox_find(const rlx_agent *agent, uint32_t number)
{
    const size_t place = number % RLX_MAX_MAILBOXES;
    const rlx_mailbox *box = place < agent->mailboxes.count ? agent->mailboxes.at[place] : NULL;
    return box && (uint32_t)box->number == number ? box : NULL;
}

/* These two take the lock. Equal calls give equal numbers on all ranks. */
rlxResult_t rlx_mailbox_add(rlx_agent *agent, const rlxHandler_t *handlers, int count, void *user,
                            rlxMailbox_t *number);
void rlx_mailbox_remove(rlx_agent *agent, rlxMailbox_t number);

/* Takes the lock, unless `number` is no mailbox or the communicator has failed. Accepts NULL. */
rlxResult_t rlx_mailbox_enter(rlx_agent *agent, const char *function, rlxMailbox_t number);

/* Passes on the call's result. */
rlxResult_t rlx_mailbox_leave(rlx_agent *agent, rlxResult_t result);

void rlx_mailboxes_close(rlx_agent *agent);

/* Takes the lock. `peer` may be RLX_ALL_RANKS. */
rlxResult_t rlx_active_send(rlx_agent *agent, int handler, const void *data, size_t bytes, int peer,
                            rlxMailbox_t mailbox, rlx_need need);

/* NULL unless this thread is running the handler of `message`. Only then may it reply. */
rlx_comm_core *rlx_active_core(const rlxActiveMessage_t *message);
rlxResult_t rlx_active_reply(int handler, const void *data, size_t bytes);

/* Whether this thread is running one of its handlers, and so has its lock. */
bool rlx_active_is_running(const rlx_agent *agent);

/* Which tagged messages a receiver wants. The last two may be wildcards. */
typedef struct {
    rlxMailbox_t mailbox;
    int peer, tag;
} rlx_tagged_key;

/* These need the lock, and let go of it while they wait. */
rlxResult_t rlx_tagged_send(rlx_agent *agent, const void *data, size_t bytes, int peer, int tag,
                            rlxMailbox_t mailbox);
rlxResult_t rlx_tagged_receive(rlx_agent *agent, rlx_tagged_key key, void *data, size_t capacity,
                               rlxMessageInfo_t *info);
rlxResult_t rlx_tagged_probe(rlx_agent *agent, rlx_tagged_key key, double deadline,
                             rlxMessageInfo_t *info, bool *can_never_come);

/* The agent calls these for each record that arrives. */
rlxResult_t rlx_active_read(rlx_agent *agent, int peer, rlx_link_class stream, rlx_record record,
                            const void *payload);
rlxResult_t rlx_tagged_read(rlx_agent *agent, int peer, rlx_record record, const void *payload);

/* For destroy. Takes the lock, and reports a tagged message that waits in a mailbox. */
rlxResult_t rlx_tagged_find_unreceived(rlx_agent *agent);

/* Frees the tagged messages whose mailbox has gone. With `all`, even those being read. */
void rlx_tagged_sweep(rlx_agent *agent, bool all);
