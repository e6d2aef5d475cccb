/* The public calls on mailboxes, and on their active and tagged messages. */
#include "host/rma/mailbox.h"

#include "base/sized.h"
#include "host/api/call.h"
#include "host/rma/waits.h"

/* Collective. `what` is the argument's name. */
static rlxResult_t check_all_equal(rlxComm_t comm, const char *function, const char *what, int mine)
{
    int *all, other = 0;
    RLX_TRY(rlx_bootstrap_allgather(&comm->core.bootstrap, &mine, sizeof mine, &all));
    while (other < comm->core.team.nranks && all[other] == *all)
        other++;
    const rlxResult_t result = other == comm->core.team.nranks
                                   ? rlxSuccess
                                   : RLX_REFUSE("%s: %s is %d on rank 0, but %d on rank %d",
                                                function, what, *all, all[other], other);
    free(all);
    return result;
}

static rlxResult_t check_handlers(const rlxMailbox_t *mailbox, const rlxHandler_t *handlers,
                                  int count)
{
    if (!mailbox)
        return RLX_REFUSE("rlxMailboxCreate: mailbox is NULL");
    if (count < 0 || count > RLX_MAX_HANDLERS)
        return RLX_REFUSE("rlxMailboxCreate: nhandlers is %d, but takes 0 to %d", count,
                          RLX_MAX_HANDLERS);
    for (int i = 0; i < count; i++)
        if (!handlers || !handlers[i])
            return RLX_REFUSE("rlxMailboxCreate: handler %d is NULL", i);
    return rlxSuccess;
}

static rlxResult_t create(rlxMailbox_t *mailbox, const rlxHandler_t *handlers, int count,
                          void *user, rlxComm_t comm)
{
    static const char function[] = "rlxMailboxCreate";
    RLX_TRY(rlx_bootstrap_agree(&comm->core.bootstrap, function,
                                check_handlers(mailbox, handlers, count)));
    RLX_TRY(check_all_equal(comm, function, "nhandlers", count));
    RLX_TRY(rlx_comm_open_agent(comm));

    rlxMailbox_t number = 0;
    const rlxResult_t result =
        rlx_bootstrap_agree(&comm->core.bootstrap, function,
                            rlx_mailbox_add(comm->agent, handlers, count, user, &number));
    if (result == rlxSuccess && mailbox)
        *mailbox = number;
    else if (number)
        rlx_mailbox_remove(comm->agent, number);
    return result;
}

rlxResult_t rlxMailboxCreate(rlxMailbox_t *mailbox, const rlxHandler_t *handlers, int nhandlers,
                             void *user, rlxComm_t comm)
{
    if (mailbox)
        *mailbox = 0;
    RLX_ENTER(comm);
    RLX_TRY(rlx_comm_check_may_wait(comm, __func__));
    rlx_comm_before_exchange(comm);
    return rlx_comm_after_exchange(comm, create(mailbox, handlers, nhandlers, user, comm));
}

static rlxResult_t destroy(rlxMailbox_t mailbox, rlxComm_t comm)
{
    static const char function[] = "rlxMailboxDestroy";
    rlxResult_t result = rlx_mailbox_enter(comm->agent, function, mailbox);
    if (result == rlxSuccess) {
        rlx_agent_leave(comm->agent, rlxSuccess);
        result = rlx_agent_flush(comm->agent);
    }
    RLX_TRY(rlx_comm_agree(comm, function, result));
    RLX_TRY(check_all_equal(comm, function, "mailbox", mailbox));
    rlx_mailbox_remove(comm->agent, mailbox);
    return rlxSuccess;
}

rlxResult_t rlxMailboxDestroy(rlxMailbox_t mailbox, rlxComm_t comm)
{
    RLX_ENTER(comm);
    RLX_TRY(rlx_comm_check_may_wait(comm, __func__));
    rlx_comm_before_exchange(comm);
    return rlx_comm_after_exchange(comm, destroy(mailbox, comm));
}

/* `peer` may also be `wildcard`. */
static rlxResult_t check_call(rlxComm_t comm, const char *function, const void *data, size_t bytes,
                              int peer, int wildcard)
{
    RLX_TRY(rlx_check_host_bytes(comm, function, "data", data, bytes));
    RLX_TRY(rlx_comm_check_usable(comm, function));
    return peer == wildcard ? rlxSuccess : rlx_comm_check_peer(comm, function, peer);
}

rlxResult_t rlxActiveSend(int handler, const void *data, size_t bytes, int peer,
                          rlxMailbox_t mailbox, rlxComm_t comm)
{
    RLX_ENTER(comm);
    RLX_TRY(check_call(comm, __func__, data, bytes, peer, RLX_ALL_RANKS));
    return rlx_active_send(comm->agent, handler, data, bytes, peer, mailbox, RLX_NEED_WRITE);
}

rlxResult_t rlxActiveReply(const rlxActiveMessage_t *message, int handler, const void *data,
                           size_t bytes)
{
    const rlx_comm_core *core = rlx_active_core(message);
    if (!core)
        return RLX_FAIL(
            rlxInvalidUsage,
            "rlxActiveReply: only a handler can reply, to the message that it was given");
    RLX_TRY(rlx_check_host_bytes(core->handle, __func__, "data", data, bytes));
    return rlx_active_reply(handler, data, bytes);
}

rlxResult_t rlxActiveWaitAll(rlxComm_t comm)
{
    RLX_ENTER(comm);
    RLX_TRY(rlx_comm_check_usable(comm, __func__));
    return comm->agent
               ? rlx_health_report(&comm->core.health, rlx_agent_flush_and_report(comm->agent))
               : rlxSuccess;
}

rlxResult_t rlxMessageSend(const void *data, size_t bytes, int peer, int tag, rlxMailbox_t mailbox,
                           rlxComm_t comm)
{
    RLX_ENTER(comm);
    RLX_TRY(check_call(comm, __func__, data, bytes, peer, 0));
    if (tag < 0)
        return RLX_REFUSE("rlxMessageSend: tag is %d, but takes 0 or more", tag);
    if (bytes > RLX_MAX_BYTES)
        return RLX_REFUSE_VALUE(rlxErrorInvalidBuffer, rlxQuantityBytes, RLX_MAX_BYTES, bytes,
                                "rlxMessageSend: %zu bytes is over the limit of 1 TiB", bytes);
    RLX_TRY(rlx_mailbox_enter(comm->agent, __func__, mailbox));
    return rlx_mailbox_leave(comm->agent,
                             rlx_tagged_send(comm->agent, data, bytes, peer, tag, mailbox));
}

/* On a success, this has taken the agent's lock. */
static rlxResult_t begin_search(rlxComm_t comm, const char *function, rlx_tagged_key key,
                                const void *data, size_t capacity, const rlxMessageInfo_t *info)
{
    RLX_TRY(check_call(comm, function, data, capacity, key.peer, RLX_ANY_RANK));
    if (key.tag < RLX_ANY_TAG)
        return RLX_REFUSE("%s: tag is %d, but takes 0 or more, or RLX_ANY_TAG", function, key.tag);
    if (info)
        RLX_TRY(RLX_SIZED_CHECK(function, info));
    return rlx_mailbox_enter(comm->agent, function, key.mailbox);
}

rlxResult_t rlxMessageRecv(void *data, size_t capacity, int peer, int tag, rlxMessageInfo_t *info,
                           rlxMailbox_t mailbox, rlxComm_t comm)
{
    const rlx_tagged_key key = {mailbox, peer, tag};
    RLX_ENTER(comm);
    RLX_TRY(begin_search(comm, __func__, key, data, capacity, info));
    return rlx_mailbox_leave(comm->agent,
                             rlx_tagged_receive(comm->agent, key, data, capacity, info));
}

/* The caller may not need the message, so a sender that has left fails nothing, and is not logged.
 */
static rlxResult_t probe(rlxComm_t comm, const char *function, rlx_tagged_key key, double deadline,
                         rlxMessageInfo_t *info)
{
    bool can_never_come = false;
    RLX_TRY(begin_search(comm, function, key, NULL, 0, info));
    const rlxResult_t result = rlx_mailbox_leave(
        comm->agent, rlx_tagged_probe(comm->agent, key, deadline, info, &can_never_come));
    if (!can_never_come)
        return result;
    rlx_error_set_quiet(true);
    rlx_wait_report_left(&comm->core.node, key.peer, "a message");
    rlx_error_set_quiet(false);
    return rlxRemoteError;
}

rlxResult_t rlxMessageProbe(int peer, int tag, rlxMessageInfo_t *info, rlxMailbox_t mailbox,
                            rlxComm_t comm)
{
    RLX_ENTER(comm);
    return probe(comm, __func__, (rlx_tagged_key){mailbox, peer, tag}, 0, info);
}

rlxResult_t rlxMessageWait(int peer, int tag, double seconds, rlxMessageInfo_t *info,
                           rlxMailbox_t mailbox, rlxComm_t comm)
{
    RLX_ENTER(comm);
    RLX_TRY(rlx_check_seconds(__func__, &seconds));
    return probe(comm, __func__, (rlx_tagged_key){mailbox, peer, tag}, rlx_now() + seconds, info);
}
