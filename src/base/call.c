#include "base/call.h"

#include "base/call_table.h"
#include "base/error.h"

#include <stdio.h>

const rlx_call_info rlx_calls[RLX_CALL_KINDS] = RLX_CALL_TABLE;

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
    const unsigned own_type = rlx_word_type(mine.call), their_type = rlx_word_type(theirs.call);
    const bool is_same_call = rlx_word_kind(mine.call) == rlx_word_kind(theirs.call),
               type_differs = is_same_call && own_type != their_type;
    rlx_cause cause = rlx_cause_of(type_differs ? rlxErrorTypeMismatch : rlxErrorInvalidOperation,
                                   peer, rlxOriginNone, 0);
    cause.witness = rank + 1;
    if (is_same_call && own_type < rlxNumTypes && their_type < rlxNumTypes) {
        const size_t unit = rlx_types[own_type].bytes;
        if (type_differs)
            cause = rlx_cause_with(cause, rlxQuantityType, own_type, their_type);
        else if (mine.bytes != theirs.bytes)
            cause = rlx_cause_with(cause, rlxQuantityCount, mine.bytes / unit, theirs.bytes / unit);
    }
    return RLX_FAIL_FOR(
        rlxMismatch, cause, "rank %d called %s, but rank %d called %s%s", rank,
        describe(mine, true, counted).text, peer, describe(theirs, false, counted).text,
        mine.call >> 32 != theirs.call >> 32 ? ", at another place in its order of calls" : "");
}
