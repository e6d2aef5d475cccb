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

typedef struct {
    char text[160];
} description;

/* A peer wrote the signature, so none of its fields is trusted as an index. */
static description describe(rlx_signature s, bool mine)
{
    const unsigned kind = rlx_word_kind(s.call), type = rlx_word_type(s.call),
                   op = rlx_word_op(s.call);
    description d = {"an unknown call"};
    if (kind >= RLX_CALL_KINDS || type >= rlxNumTypes || op >= RLX_OP_COUNT)
        return d;

    const rlx_call_info *call = &rlx_calls[kind];
    char root[24] = "";
    if (call->only_root_sends || call->only_root_receives)
        snprintf(root, sizeof root, ", root %u", rlx_word_root(s.call));
    if (kind == RLX_BARRIER)
        snprintf(d.text, sizeof d.text, "%s", call->function);
    else
        snprintf(d.text, sizeof d.text, "%s(%s %llu, %s%s%s%s)",
                 kind == RLX_SEND && mine ? "rlxRecv" : call->function,
                 call->varies ? "a block of" : "count",
                 (unsigned long long)(s.bytes / rlx_types[type].bytes), rlx_types[type].name,
                 call->reduces ? ", " : "", call->reduces ? rlx_op_names[op] : "", root);
    return d;
}

rlxResult_t rlx_report_mismatch(int rank, rlx_signature mine, int peer, rlx_signature theirs)
{
    return RLX_FAIL(
        rlxMismatch, "rank %d called %s, but rank %d called %s%s", rank, describe(mine, true).text,
        peer, describe(theirs, false).text,
        mine.call >> 32 != theirs.call >> 32 ? ", at another place in its order of calls" : "");
}

rlxResult_t rlx_report_timeout(int rank, rlx_signature mine, int peer, double seconds)
{
    const bool p2p = rlx_is_p2p(rlx_word_kind(mine.call));
    return RLX_FAIL(rlxTimeout, "rank %d waited %g s (RLX_TIMEOUT) for rank %d in %s", rank,
                    seconds, peer, p2p ? "a send or receive" : describe(mine, true).text);
}
