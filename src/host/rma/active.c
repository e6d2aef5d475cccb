/* Active messages. */
#include "host/rma/long.h"
#include "host/rma/mailbox.h"

#include <string.h>

/* A handler's run. */
typedef struct {
    rlxActiveMessage_t message;
    rlx_agent *agent;
    const rlx_mailbox *box;
    void *reply; /* the room for it; NULL once it is used, and in a reply's own handler */
} delivery;

static RLX_THREAD_LOCAL delivery *current;

static rlxResult_t check_message(const char *function, const rlx_mailbox *box, int handler,
                                 size_t bytes)
{
    if (handler < 0 || handler >= box->nhandlers)
        return RLX_REFUSE("%s: handler %d is unknown: the mailbox has %d", function, handler,
                          box->nhandlers);
    if (bytes > RLX_MAX_LONG_ACTIVE_BYTES)
        return RLX_REFUSE_VALUE(
            rlxErrorInvalidBuffer, rlxQuantityBytes, RLX_MAX_LONG_ACTIVE_BYTES, bytes,
            "%s: %zu bytes is over the limit of 4 GiB for an active message", function, bytes);
    return rlxSuccess;
}

static rlx_record fill(void *room, rlxMailbox_t mailbox, int handler, const void *data,
                       size_t bytes)
{
    if (bytes)
        memcpy(room, data, bytes);
    return (rlx_record){RLX_RECORD_ACTIVE, .bytes = bytes,
                        .word = rlx_message_word(mailbox, handler)};
}

static rlxResult_t send_active(rlx_agent *agent, int handler, const void *data, size_t bytes,
                               int peer, rlxMailbox_t mailbox, rlx_need need)
{
    const rlx_team *team = &agent->core->team;
    RLX_TRY(check_message("rlxActiveSend", rlx_mailbox_find(agent, mailbox), handler, bytes));
    for (int i = 0; i < (peer == RLX_ALL_RANKS ? team->nranks : 1); i++) {
        const int to = peer == RLX_ALL_RANKS ? (team->rank + 1 + i) % team->nranks : peer;
        void *room;
        if (bytes > RLX_MAX_ACTIVE_BYTES) {
            RLX_TRY(rlx_long_send(agent, to, rlx_message_word(mailbox, handler), data, bytes));
            rlx_agent_mark_dirty(agent, to, need)->wrote_records = true;
            continue;
        }
        RLX_TRY(rlx_agent_reserve(agent, to, RLX_REQUESTS, bytes, &room));
        rlx_agent_request(agent, to, fill(room, mailbox, handler, data, bytes), need);
    }
    return rlxSuccess;
}

rlxResult_t rlx_active_send(rlx_agent *agent, int handler, const void *data, size_t bytes, int peer,
                            rlxMailbox_t mailbox, rlx_need need)
{
    RLX_TRY(rlx_mailbox_enter(agent, "rlxActiveSend", mailbox));
    return rlx_mailbox_leave(agent, send_active(agent, handler, data, bytes, peer, mailbox, need));
}

rlxResult_t rlx_active_reply(int handler, const void *data, size_t bytes)
{
    delivery *d = current;
    if (!d->reply)
        return RLX_FAIL(rlxInvalidUsage,
                        "rlxActiveReply: a message takes one reply, and a reply takes none");
    RLX_TRY(check_message("rlxActiveReply", d->box, handler, bytes));
    if (bytes > RLX_MAX_ACTIVE_BYTES)
        RLX_TRY(rlx_long_reply(d->agent, d->message.sender,
                               rlx_message_word(d->box->number, handler), data, bytes));
    else
        rlx_aggregator_commit(&d->agent->aggregator, d->message.sender, RLX_REPLIES,
                              fill(d->reply, d->box->number, handler, data, bytes));
    d->agent->targets[d->message.sender].replied = true;
    d->reply = NULL;
    return rlxSuccess;
}

rlx_comm_core *rlx_active_core(const rlxActiveMessage_t *message)
{
    return current && message == &current->message ? current->agent->core : NULL;
}

bool rlx_active_is_running(const rlx_agent *agent) { return current && current->agent == agent; }

/* A handler runs only once there is room for its reply, so it never waits. */
rlxResult_t rlx_active_read(rlx_agent *agent, int peer, rlx_link_class stream, rlx_record record,
                            const void *payload)
{
    const rlx_mailbox *box = rlx_mailbox_find(agent, record.word >> 32);
    const rlx_long_arrival *arrival = &agent->targets[peer].long_arrival[stream];
    const uint32_t handler = (uint32_t)record.word;
    const bool is_long = record.segment == RLX_ENDS_LONG;
    if (!box || handler >= (uint32_t)box->nhandlers || record.bytes > RLX_MAX_ACTIVE_BYTES)
        return rlx_agent_reject(agent, peer, "an active message for an unknown handler");

    delivery d = {{sizeof d.message, is_long ? arrival->data : payload,
                   is_long ? arrival->bytes : record.bytes, peer, box->user},
                  agent,
                  box,
                  NULL};
    if (stream == RLX_REQUESTS &&
        (!rlx_long_may_reply(agent) ||
         !(d.reply = rlx_aggregator_reserve(&agent->aggregator, peer, RLX_REPLIES,
                                            RLX_MAX_ACTIVE_BYTES))))
        return rlxInProgress;
    current = &d;
    rlx_in_callback = true;
    if (!is_long || arrival->filled == arrival->bytes) /* or else its sender has ended */
        box->handlers[handler](&d.message);
    rlx_in_callback = false;
    current = NULL;
    if (is_long)
        rlx_long_release(agent, peer, stream);
    return rlxSuccess;
}
