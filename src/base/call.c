#include "base/call.h"

#include "base/error.h"

#include <stdio.h>

#define MESSAGE RLX_HOLDS_MESSAGE
#define BLOCK RLX_HOLDS_BLOCK
#define BLOCKS RLX_HOLDS_BLOCKS

const rlx_call_info rlx_calls[RLX_CALL_KINDS] = {
    [RLX_ALLREDUCE] = {"rlxAllReduce", rlxCollAllReduce, MESSAGE, MESSAGE, .reduces = true},
    [RLX_REDUCE] = {"rlxReduce", rlxCollReduce, MESSAGE, MESSAGE, .reduces = true,
                    .only_root_receives = true},
    [RLX_BROADCAST] = {"rlxBroadcast", rlxCollBroadcast, MESSAGE, MESSAGE, .only_root_sends = true},
    [RLX_ALLGATHER] = {"rlxAllGather", rlxCollAllGather, BLOCK, .recv = BLOCKS},
    [RLX_REDUCESCATTER] = {"rlxReduceScatter", rlxCollReduceScatter, BLOCKS, BLOCK,
                           .reduces = true},
    [RLX_ALLTOALL] = {"rlxAlltoAll", rlxCollAlltoAll, BLOCKS, .recv = BLOCKS},
    [RLX_GATHER] = {"rlxGather", rlxCollGather, BLOCK, BLOCKS, .only_root_receives = true},
    [RLX_SCATTER] = {"rlxScatter", rlxCollScatter, BLOCKS, BLOCK, .only_root_sends = true},
    /* An empty all-reduce still sends its headers, and every output depends on every rank. */
    [RLX_BARRIER] = {"rlxBarrier", rlxCollAllReduce, MESSAGE, .recv = MESSAGE},
    [RLX_ALLGATHERV] = {"rlxAllGatherv", rlxCollAllGather, BLOCK, BLOCKS, .varies = true},
    [RLX_REDUCESCATTERV] = {"rlxReduceScatterv", rlxCollReduceScatter, BLOCKS, BLOCK,
                            .reduces = true, .varies = true},
    [RLX_ALLTOALLV] = {"rlxAlltoAllv", rlxCollAlltoAll, BLOCKS, BLOCKS, .varies = true},
    [RLX_GATHERV] = {"rlxGatherv", rlxCollGather, BLOCK, BLOCKS, .varies = true,
                     .only_root_receives = true},
    [RLX_SCATTERV] = {"rlxScatterv", rlxCollScatter, BLOCKS, BLOCK, .varies = true,
                      .only_root_sends = true},
    [RLX_SEND] = {"rlxSend", .send = MESSAGE},
    [RLX_RECV] = {"rlxRecv", .recv = MESSAGE},
};

const char *const rlx_collective_names[RLX_COLLECTIVES] = {
    "allreduce",     "reduce",   "broadcast", "allgather",
    "reducescatter", "alltoall", "gather",    "scatter"};

/* A peer wrote the signature, so none of its fields is trusted as an index. */
static rlx_call_name describe(rlx_signature s, bool mine, bool counted)
{
    const unsigned kind = rlx_word_kind(s.call), type = rlx_word_type(s.call),
                   op = rlx_word_op(s.call);
    rlx_call_name d = {"an unknown call"};
    if (kind >= RLX_CALL_KINDS || type >= rlxNumTypes || op >= RLX_OP_COUNT)
        return d;

    const rlx_call_info *call = &rlx_calls[kind];
    char count[40] = "", root[24] = "";
    if (counted || !call->varies)
        snprintf(count, sizeof count, "%s %llu, ", call->varies ? "a block of" : "count",
                 (unsigned long long)(s.bytes / rlx_types[type].bytes));
    if (call->only_root_sends || call->only_root_receives)
        snprintf(root, sizeof root, ", root %u", rlx_word_root(s.call));
    if (kind == RLX_BARRIER)
        snprintf(d.text, sizeof d.text, "%s", call->function);
    else
        snprintf(d.text, sizeof d.text, "%s(%s%s%s%s%s)",
                 kind == RLX_SEND && mine ? "rlxRecv" : call->function, count, rlx_types[type].name,
                 call->reduces ? ", " : "", call->reduces ? rlx_op_names[op] : "", root);
    return d;
}

rlx_call_name rlx_name_collective(rlx_signature signature)
{
    return describe(signature, false, false);
}

rlxResult_t rlx_report_mismatch(int rank, rlx_signature mine, int peer, rlx_signature theirs)
{
    const bool counted = mine.bytes || theirs.bytes;
    const bool type_differs = rlx_word_kind(mine.call) == rlx_word_kind(theirs.call) &&
                              rlx_word_type(mine.call) != rlx_word_type(theirs.call);
    rlx_cause cause = rlx_cause_of(type_differs ? rlxErrorTypeMismatch : rlxErrorInvalidOperation,
                                   peer, rlxOriginNone, 0);
    cause.witness = rank + 1;
    return RLX_FAIL_FOR(
        rlxMismatch, cause, "rank %d called %s, but rank %d called %s%s", rank,
        describe(mine, true, counted).text, peer, describe(theirs, false, counted).text,
        mine.call >> 32 != theirs.call >> 32 ? ", at another place in its order of calls" : "");
}
