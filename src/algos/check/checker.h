/* Runs all ranks' schedules on symbols, in a dry run of two successive calls.
 *
 * It shows that every output holds exactly the inputs it should, each scaled once and by its own
 * rank's scalar; that ranks which share a result reduce and round it alike; that nothing is
 * overwritten or given back to the caller while a peer has a reference to it; and that nothing
 * deadlocks. Only the tests use it. */
#pragma once

#include "algos/schedule/schedule.h"

#include <rlx/info.h>

typedef struct {
    rlxCollective_t collective;
    int nranks, root;
    int depth;  /* slots in a link */
    int slices; /* in each chunk */
    bool in_place, zero_copy;
    bool rank_order;    /* also demand reproducible mode's order and single rounding */
    uint64_t seed;      /* for the order in which ranks run */
    bool direct_writes; /* with zero-copy, peers write into outputs in the symmetric heap */
} rlx_check;

/* Returns rlxInternalError, with the first fault as this thread's last error, if there is one. */
rlxResult_t rlx_check_schedules(const rlx_check *check, const rlx_schedule *const *schedules);
