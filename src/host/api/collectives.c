/* The public collectives, sends and receives. Each checks its arguments and makes a task of them.
 */
#include "base/call_table.h"
#include "host/api/blocks.h"
#include "host/api/call.h"
#include "host/api/self_messages.h"
#include "host/cpu/work.h"

static const rlx_call_info calls[RLX_CALL_KINDS] = RLX_CALL_TABLE;

/* Sets the task's sizes and `in_place`. */
RLX_INLINE rlxResult_t lay_out_evenly(const rlx_call_args *r, bool sends, bool receives,
                                      rlx_task *task)
{
    const rlx_call_info *call = &calls[r->kind];
    const rlx_team *team = &r->comm->core.team;
    const size_t count = r->kind == RLX_RECV ? r->recv.count : r->send.count;
    const bool in_blocks = call->send == RLX_HOLDS_BLOCKS || call->recv == RLX_HOLDS_BLOCKS;
    const uint64_t bytes = count * rlx_types[r->type].bytes,
                   total = in_blocks ? bytes * team->nranks : bytes;
    if (count > RLX_MAX_BYTES || total > RLX_MAX_BYTES)
        return rlx_refuse_count(call->function, count, r->type);

    task->total = total;
    task->op.signed_bytes = bytes;
    task->reach.send = !sends ? 0 : call->send == RLX_HOLDS_BLOCK ? bytes : total;
    task->reach.recv = !receives ? 0 : call->recv == RLX_HOLDS_BLOCK ? bytes : total;

    const uint64_t send = task->op.send, recv = task->op.recv, own = team->rank * bytes;
    task->in_place = task->reach.send && task->reach.recv && send < recv + task->reach.recv &&
                     recv < send + task->reach.send;
    if (!task->in_place || !send || !recv)
        return rlxSuccess;
    if (call->send == RLX_HOLDS_BLOCKS && call->recv == RLX_HOLDS_BLOCKS)
        return RLX_REFUSE_AS(rlxErrorInvalidBuffer,
                             "%s: send and recv overlap, and it has no in-place form",
                             call->function);
    if (send + (call->send == RLX_HOLDS_BLOCKS ? own : 0) !=
        recv + (call->recv == RLX_HOLDS_BLOCKS ? own : 0))
        return RLX_REFUSE_AS(
            rlxErrorInvalidBuffer, "%s: send and recv partly overlap; in place, %s", call->function,
            in_blocks ? "the smaller is this rank's block of the larger" : "they are equal");
    return rlxSuccess;
}

RLX_INLINE rlxResult_t make_task(rlx_api_call *c, const rlx_call_args *r, rlx_task *task)
{
    const rlx_call_info *call = &calls[r->kind];
    const bool p2p = rlx_is_p2p(r->kind);
    rlx_operation *op = &task->op;
    rlx_op reduction = RLX_OP_SUM;

    RLX_TRY(rlx_comm_check_usable(r->comm, call->function));
    RLX_TRY(rlx_check_type(r->type, call->function));
    if (r->root < 0 || r->root >= r->comm->core.team.nranks)
        return RLX_REFUSE_AS(rlxErrorRank, "%s: %s %d is out of range for %d ranks", call->function,
                             p2p ? "peer" : "root", r->root, r->comm->core.team.nranks);
    op->scalar = 0;
    op->scalar_bytes = 0;
    if (call->reduces && (unsigned)r->op >= rlxNumOps)
        RLX_TRY(rlx_comm_find_operator(r->comm, call->function, r->op, r->type, &reduction, op));
    else if (call->reduces)
        reduction = (rlx_op)r->op;
    RLX_TRY(rlx_call_choose_path(c));
    if (c->stream == RLX_STREAM_HOST_DEFERRED)
        return RLX_REFUSE("%s: RLX_STREAM_HOST_DEFERRED is for one-sided calls; use a work handle",
                          call->function);

    task->core = &r->comm->core;
    task->stream = c->stream;
    if (rlx_task_is_on_host(task))
        task->engine = &r->comm->engine;
    else
        task->gpu = r->comm->gpu;
    task->kind = r->kind;
    task->root = r->root;
    task->flushes = r->kind == RLX_BARRIER;
    op->send = (uint64_t)r->send.at;
    op->recv = (uint64_t)r->recv.at;
    op->call = rlx_call_word(r->kind, r->type, reduction, p2p ? 0 : r->root);

    const bool is_root = r->root == r->comm->core.team.rank;
    const bool sends = call->send != RLX_HOLDS_NOTHING && (is_root || !call->only_root_sends);
    const bool receives = call->recv != RLX_HOLDS_NOTHING && (is_root || !call->only_root_receives);
    RLX_TRY(call->varies ? rlx_lay_out_blocks(*r, sends, receives, task)
                         : lay_out_evenly(r, sends, receives, task));
    RLX_TRY(
        rlx_call_check_buffer(c, "send", &op->send, task->reach.send, r->type, &op->send_region));
    RLX_TRY(
        rlx_call_check_buffer(c, "recv", &op->recv, task->reach.recv, r->type, &op->recv_region));
    return rlx_call_check_buffer(c, "the operator's scalar", &op->scalar, op->scalar_bytes, r->type,
                                 NULL);
}

RLX_INLINE rlxResult_t run(rlx_task *task)
{
    if (rlx_is_self_message(task))
        return rlx_self_message_refuse(task);
    return rlx_task_is_on_host(task) ? rlx_work_run(task, 1, NULL, INFINITY, NULL)
                                     : rlx_gpu_run(task, 1);
}

static rlxResult_t run_traced(rlx_task *task) { return run(task); }

/* Checks the call, and then runs it or adds it to the open group. */
RLX_INLINE rlxResult_t submit(const rlx_call_args *args)
{
    rlx_api_call c = {calls[args->kind].function, args->comm, .stream = args->stream};
    RLX_TRY(rlx_call_enter(&c));

    rlx_task task; /* not cleared: that would be a tenth of a small call */
    task.blocks = NULL;
    rlxResult_t result = make_task(&c, args, &task);
    if (result == rlxSuccess)
        result = rlx_group_is_open() ? rlx_group_add(&task, &c.entry)
                 : rlx_tracing()     ? rlx_trace_call(run_traced, &task)
                                     : run(&task);
    if (task.blocks)
        free(task.blocks);
    return rlx_call_leave(&c, result);
}

#define WHOLE(pointer, elements)                                                                   \
    {                                                                                              \
        (pointer), (elements), NULL, NULL                                                          \
    }
#define BLOCKS(pointer, counts, displs)                                                            \
    {                                                                                              \
        (pointer), 0, (counts), (displs)                                                           \
    }
#define UNUSED WHOLE(NULL, 0)
#define SUBMIT(...) submit(&(const rlx_call_args){__VA_ARGS__, comm, stream})

rlxResult_t rlxAllReduce(const void *send, void *recv, size_t count, rlxDataType_t type,
                         rlxRedOp_t op, rlxComm_t comm, rlxStream_t stream)
{
    return SUBMIT(RLX_ALLREDUCE, WHOLE(send, count), WHOLE(recv, count), type, op, 0);
}

rlxResult_t rlxReduce(const void *send, void *recv, size_t count, rlxDataType_t type, rlxRedOp_t op,
                      int root, rlxComm_t comm, rlxStream_t stream)
{
    return SUBMIT(RLX_REDUCE, WHOLE(send, count), WHOLE(recv, count), type, op, root);
}

rlxResult_t rlxBroadcast(const void *send, void *recv, size_t count, rlxDataType_t type, int root,
                         rlxComm_t comm, rlxStream_t stream)
{
    return SUBMIT(RLX_BROADCAST, WHOLE(send, count), WHOLE(recv, count), type, rlxSum, root);
}

rlxResult_t rlxBcast(void *buffer, size_t count, rlxDataType_t type, int root, rlxComm_t comm,
                     rlxStream_t stream)
{
    return rlxBroadcast(buffer, buffer, count, type, root, comm, stream);
}

rlxResult_t rlxAllGather(const void *send, void *recv, size_t sendcount, rlxDataType_t type,
                         rlxComm_t comm, rlxStream_t stream)
{
    return SUBMIT(RLX_ALLGATHER, WHOLE(send, sendcount), WHOLE(recv, sendcount), type, rlxSum, 0);
}

rlxResult_t rlxReduceScatter(const void *send, void *recv, size_t recvcount, rlxDataType_t type,
                             rlxRedOp_t op, rlxComm_t comm, rlxStream_t stream)
{
    return SUBMIT(RLX_REDUCESCATTER, WHOLE(send, recvcount), WHOLE(recv, recvcount), type, op, 0);
}

rlxResult_t rlxAlltoAll(const void *send, void *recv, size_t count, rlxDataType_t type,
                        rlxComm_t comm, rlxStream_t stream)
{
    return SUBMIT(RLX_ALLTOALL, WHOLE(send, count), WHOLE(recv, count), type, rlxSum, 0);
}

rlxResult_t rlxGather(const void *send, void *recv, size_t count, rlxDataType_t type, int root,
                      rlxComm_t comm, rlxStream_t stream)
{
    return SUBMIT(RLX_GATHER, WHOLE(send, count), WHOLE(recv, count), type, rlxSum, root);
}

rlxResult_t rlxScatter(const void *send, void *recv, size_t count, rlxDataType_t type, int root,
                       rlxComm_t comm, rlxStream_t stream)
{
    return SUBMIT(RLX_SCATTER, WHOLE(send, count), WHOLE(recv, count), type, rlxSum, root);
}

rlxResult_t rlxBarrier(rlxComm_t comm, rlxStream_t stream)
{
    return SUBMIT(RLX_BARRIER, UNUSED, UNUSED, rlxUint8, rlxSum, 0);
}

rlxResult_t rlxAlltoAllv(const void *send, const size_t *sendcounts, const size_t *senddispls,
                         void *recv, const size_t *recvcounts, const size_t *recvdispls,
                         rlxDataType_t type, rlxComm_t comm, rlxStream_t stream)
{
    return SUBMIT(RLX_ALLTOALLV, BLOCKS(send, sendcounts, senddispls),
                  BLOCKS(recv, recvcounts, recvdispls), type, rlxSum, 0);
}

rlxResult_t rlxAllGatherv(const void *send, size_t sendcount, void *recv, const size_t *recvcounts,
                          const size_t *recvdispls, rlxDataType_t type, rlxComm_t comm,
                          rlxStream_t stream)
{
    return SUBMIT(RLX_ALLGATHERV, WHOLE(send, sendcount), BLOCKS(recv, recvcounts, recvdispls),
                  type, rlxSum, 0);
}

rlxResult_t rlxReduceScatterv(const void *send, const size_t *sendcounts, const size_t *senddispls,
                              void *recv, size_t recvcount, rlxDataType_t type, rlxRedOp_t op,
                              rlxComm_t comm, rlxStream_t stream)
{
    return SUBMIT(RLX_REDUCESCATTERV, BLOCKS(send, sendcounts, senddispls), WHOLE(recv, recvcount),
                  type, op, 0);
}

rlxResult_t rlxGatherv(const void *send, size_t sendcount, void *recv, const size_t *recvcounts,
                       const size_t *recvdispls, rlxDataType_t type, int root, rlxComm_t comm,
                       rlxStream_t stream)
{
    return SUBMIT(RLX_GATHERV, WHOLE(send, sendcount), BLOCKS(recv, recvcounts, recvdispls), type,
                  rlxSum, root);
}

rlxResult_t rlxScatterv(const void *send, const size_t *sendcounts, const size_t *senddispls,
                        void *recv, size_t recvcount, rlxDataType_t type, int root, rlxComm_t comm,
                        rlxStream_t stream)
{
    return SUBMIT(RLX_SCATTERV, BLOCKS(send, sendcounts, senddispls), WHOLE(recv, recvcount), type,
                  rlxSum, root);
}

rlxResult_t rlxSend(const void *send, size_t count, rlxDataType_t type, int peer, rlxComm_t comm,
                    rlxStream_t stream)
{
    return SUBMIT(RLX_SEND, WHOLE(send, count), UNUSED, type, rlxSum, peer);
}

rlxResult_t rlxRecv(void *recv, size_t count, rlxDataType_t type, int peer, rlxComm_t comm,
                    rlxStream_t stream)
{
    return SUBMIT(RLX_RECV, UNUSED, WHOLE(recv, count), type, rlxSum, peer);
}
