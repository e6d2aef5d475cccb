/* The algorithms. Each file in this folder that is named after one defines it for the collectives
 * that it suits, and registry.c lists them. The planner and the simulator call these pure
 * functions, on any thread. In the files' opening comments, n ranks work on a message of m
 * bytes. */
#pragma once

#include "algos/cost/cost.h"
#include "algos/schedule/builder.h"
#include "algos/schedule/walk.h"
#include "base/call.h"

typedef struct {
    rlx_describe_fn *describe; /* for two ranks or more; NULL if the collective is not served */
    rlx_load (*load)(rlx_problem p);
    bool whole;           /* it builds RLX_SCHEDULE_WHOLE: equal blocks that together fit a slot */
    bool rank_order;      /* it reduces left to right and rounds once, as reproducible mode needs */
    bool two_levels;      /* unless forced, it is only for several nodes, some with several ranks */
    bool relays;          /* it needs equal blocks; unless forced, it is only for cabled nodes */
    bool for_large_nodes; /* unless forced, it is only for the CPUs of one node with many ranks */
    int max_ranks;        /* 0: any number */
    rlx_kernel kernel;    /* the dedicated one for its smallest calls, if it has any */
} rlx_variant;

typedef struct {
    const char *name;
    rlx_variant variants[RLX_COLLECTIVES];
} rlx_algorithm;

/* A collective's algorithm number `index`; NULL past the last. */
const rlx_algorithm *rlx_algorithm_at(rlxCollective_t collective, int index);

/* Returns NULL, with the thread's last error set, if no algorithm has that name. */
const rlx_algorithm *rlx_algorithm_find(const char *name);

/* Writes "auto, direct, ...". */
void rlx_algorithm_list(char *out, size_t room);

/* With one rank, every algorithm is the same local step. */
rlxResult_t rlx_algorithm_build(const rlx_algorithm *algorithm, rlxCollective_t collective,
                                rlx_place at, rlx_schedule **schedule);

/* Builds a send to `at.root`, a receive from it, or, if that is this rank, a copy. */
rlxResult_t rlx_p2p_build(rlx_call_kind kind, rlx_place at, rlx_schedule **schedule);
