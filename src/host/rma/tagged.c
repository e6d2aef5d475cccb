/* Tagged messages. One that nobody is receiving is kept, up to a limit; past that, its stream
 * waits. */
#include "base/sized.h"
#include "host/rma/mailbox.h"
#include "host/rma/waits.h"

#include <string.h>

#define MOST_KEPT (64 * RLX_MIB)

typedef struct rlx_tagged {
    rlxMailbox_t mailbox;
    int sender, tag;
    uint64_t bytes, filled;
    char *data; /* NULL until it is kept, or a receiver gives its own buffer */
    bool kept;  /* `data` is its own */
    bool seen;  /* receivers have had a chance to give theirs */
    bool taken; /* by a receiver, which will free it */
    struct rlx_tagged *next;
} rlx_tagged;

static void discard(rlx_agent *agent, rlx_tagged **place)
{
    rlx_tagged *message = *place;
    *place = message->next;
    if (!message->next)
        agent->last_unreceived = place;
    agent->unreceived_bytes -= sizeof *message + (message->kept ? message->bytes : 0);
    if (message->kept)
        free(message->data);
    free(message);
}

void rlx_tagged_sweep(rlx_agent *agent, bool all)
{
    for (rlx_tagged **place = &agent->unreceived; *place;) {
        const rlx_tagged *l = *place;
        if (all || (!rlx_mailbox_find(agent, l->mailbox) && l->filled == l->bytes && !l->taken))
            discard(agent, place);
        else
            place = &(*place)->next;
    }
}

rlxResult_t rlx_tagged_find_unreceived(rlx_agent *agent)
{
    bool moved = false;
    if (rlx_agent_enter(agent) != rlxSuccess)
        return rlxSuccess;
    const bool healthy = rlx_agent_poll(agent, &moved) == rlxSuccess;
    const rlx_tagged *l = healthy ? agent->unreceived : NULL;
    while (l && !rlx_mailbox_find(agent, l->mailbox))
        l = l->next;
    const rlxResult_t result =
        l ? RLX_BLAME(
                rlxMismatch, rlxErrorInvalidOperation, l->sender,
                "rlxCommDestroy: rank %d made an rlxMessageSend with tag %d to rank %d, which "
                "destroyed the communicator without receiving it or destroying its mailbox",
                l->sender, l->tag, agent->core->team.rank)
          : rlxSuccess;
    rlx_agent_leave(agent, rlxSuccess);
    return result;
}

/* Sending */

static bool is_false(void *flag) { return !*(const bool *)flag; }

static rlxResult_t write_message(rlx_agent *agent, const char *data, uint64_t bytes, int peer,
                                 uint64_t word)
{
    void *room;
    RLX_TRY(rlx_agent_reserve(agent, peer, RLX_TAGGED, sizeof bytes, &room));
    memcpy(room, &bytes, sizeof bytes);
    rlx_aggregator_commit(&agent->aggregator, peer, RLX_TAGGED,
                          (rlx_record){RLX_RECORD_TAGGED, .bytes = sizeof bytes, .word = word});
    for (size_t piece; bytes; data += piece, bytes -= piece) {
        piece = rlx_min(bytes, RLX_RECORD_ROOM);
        RLX_TRY(rlx_agent_reserve(agent, peer, RLX_TAGGED, piece, &room));
        memcpy(room, data, piece);
        rlx_aggregator_commit(&agent->aggregator, peer, RLX_TAGGED,
                              (rlx_record){RLX_RECORD_FRAGMENT, .bytes = piece});
    }
    return rlxSuccess;
}

rlxResult_t rlx_tagged_send(rlx_agent *agent, const void *data, size_t bytes, int peer, int tag,
                            rlxMailbox_t mailbox)
{
    bool *writing = &agent->targets[peer].writing_tagged;
    RLX_TRY(rlx_agent_wait_for_peer(agent, is_false, writing, peer, RLX_TAGGED, "room to send"));
    *writing = true;
    const rlxResult_t result =
        write_message(agent, data, bytes, peer, rlx_message_word(mailbox, tag));
    *writing = false;
    return result == rlxSuccess ? rlx_agent_deliver(agent, peer, RLX_TAGGED) : result;
}

/* Arriving */

static rlxResult_t read_header(rlx_agent *agent, int peer, rlx_record record, const void *payload)
{
    uint64_t bytes;
    memcpy(&bytes, payload, sizeof bytes);
    if (bytes > RLX_MAX_BYTES || (int)record.word < 0)
        return rlx_agent_reject(agent, peer, "a damaged message");
    if (agent->unreceived_bytes > 2 * MOST_KEPT)
        return rlxInProgress;
    rlx_tagged *message = malloc(sizeof *message);
    if (!message)
        return RLX_NO_MEMORY("a message");
    *message = (rlx_tagged){(int)(record.word >> 32), peer, (int)record.word, .bytes = bytes};
    *agent->last_unreceived = message;
    agent->last_unreceived = &message->next;
    agent->unreceived_bytes += sizeof *message;
    agent->targets[peer].reading = bytes ? message : NULL;
    return rlxSuccess;
}

static bool find_room(rlx_agent *agent, rlx_tagged *message)
{
    const bool seen = message->seen || message->bytes <= RLX_RECORD_ROOM;
    message->seen = true;
    if (message->data || !seen || agent->unreceived_bytes + message->bytes > MOST_KEPT)
        return message->data;
    message->data = malloc(message->bytes);
    message->kept = message->data;
    agent->unreceived_bytes += message->kept ? message->bytes : 0;
    return message->kept;
}

rlxResult_t rlx_tagged_read(rlx_agent *agent, int peer, rlx_record record, const void *payload)
{
    rlx_tagged *message = agent->targets[peer].reading;
    if (!message && record.kind == RLX_RECORD_TAGGED && record.bytes == sizeof(uint64_t))
        return read_header(agent, peer, record, payload);
    if (!message || record.kind != RLX_RECORD_FRAGMENT ||
        record.bytes > message->bytes - message->filled)
        return rlx_agent_reject(agent, peer, "a damaged message");

    const bool is_wanted = rlx_mailbox_find(agent, message->mailbox);
    if (is_wanted && !find_room(agent, message))
        return rlxInProgress;
    if (message->data)
        memcpy(message->data + message->filled, payload, record.bytes);
    message->filled += record.bytes;
    if (message->filled == message->bytes)
        agent->targets[peer].reading = NULL;
    if (!is_wanted)
        rlx_tagged_sweep(agent, false);
    return rlxSuccess;
}

/* Receiving */

typedef struct {
    const rlx_agent *agent;
    rlx_tagged_key key;
    rlx_tagged *found;
} search;

static bool match(void *arg)
{
    search *wanted = arg;
    rlx_tagged *l = wanted->agent->unreceived;
    while (l && (l->taken || l->mailbox != wanted->key.mailbox ||
                 (wanted->key.peer != RLX_ANY_RANK && l->sender != wanted->key.peer) ||
                 (wanted->key.tag != RLX_ANY_TAG && l->tag != wanted->key.tag)))
        l = l->next;
    return (wanted->found = l) != NULL;
}

static bool is_filled(void *message)
{
    return ((rlx_tagged *)message)->filled == ((rlx_tagged *)message)->bytes;
}

static void describe(const rlx_tagged *message, rlxMessageInfo_t *info)
{
    const rlxMessageInfo_t own = {sizeof own, message->bytes, message->sender, message->tag};
    if (info)
        rlx_sized_copy(info, &own);
}

rlxResult_t rlx_tagged_receive(rlx_agent *agent, rlx_tagged_key key, void *data, size_t capacity,
                               rlxMessageInfo_t *info)
{
    search wanted = {agent, key, NULL};
    RLX_TRY(rlx_agent_wait(agent, match, &wanted, key.peer, RLX_TAGGED, NULL, "a message"));

    rlx_tagged *message = wanted.found;
    describe(message, info);
    if (message->bytes > capacity)
        return RLX_REFUSE_VALUE(
            rlxErrorInvalidBuffer, rlxQuantityBytes, capacity, message->bytes,
            "rlxMessageRecv: the message from rank %d with tag %d has %llu bytes, "
            "and there is room for %zu",
            message->sender, message->tag, (unsigned long long)message->bytes, capacity);
    message->taken = true;
    if (!message->kept)
        message->data = data;
    RLX_TRY(rlx_agent_wait(agent, is_filled, message, message->sender, RLX_TAGGED, &message->filled,
                           "the rest of a message"));
    if (message->kept && data)
        memcpy(data, message->data, message->bytes);

    rlx_tagged **place = &agent->unreceived;
    while (*place != message)
        place = &(*place)->next;
    discard(agent, place);
    return rlxSuccess;
}

rlxResult_t rlx_tagged_probe(rlx_agent *agent, rlx_tagged_key key, double deadline,
                             rlxMessageInfo_t *info, bool *can_never_come)
{
    search wanted = {agent, key, NULL};
    RLX_TRY(rlx_agent_wait_until(agent, match, &wanted, key.peer, RLX_TAGGED, deadline,
                                 can_never_come));
    describe(wanted.found, info);
    return rlxSuccess;
}
