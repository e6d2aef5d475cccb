/* The CPU executor runs a task's lanes as far as they can go, over shared-memory and network links,
 * and never blocks. Only the thread that has the engine's claim calls it. */
#pragma once

#include "host/core/task.h"
#include "transport/net/transport.h"
#include "transport/shm/link.h"

/* A task, and how far the executor has got with it. */
typedef struct rlx_cpu_task {
    rlx_task call;
    rlx_cursor cursors[RLX_MAX_LANES];
    unsigned unfinished_lanes; /* a bit for each */
    unsigned unsent;           /* slices that the network has still to take */
    bool started;
    bool outgrows_cache;
    uint32_t number;
    int awaited; /* the rank that last held it up */
    uint64_t flush_epoch;
    rlxWork_t work;
    struct rlx_cpu_task *next;
} rlx_cpu_task;

static inline bool rlx_cpu_task_is_done(const rlx_cpu_task *task)
{
    return !(task->unfinished_lanes | task->unsent);
}

/* How far the fast path has got with a task. */
typedef struct {
    uint32_t number;
    uint16_t steps_done;
    bool has_begun;
} rlx_fast_position;

typedef struct {
    int rank, nranks;
    bool reproducible, zero_copy;
    unsigned depth;
    uint64_t cache_bytes;  /* buffers that are this large together do not stay in the cache */
    rlx_writer past_cache; /* writes their output */
    rlx_progress_record *progress;
    uint64_t begun, hash; /* as in the progress record */
    char *scratch;
    char *staging; /* one slice, on its way to a slot */
    rlx_host_links links;
    rlx_net_transport transport; /* open only if there are other nodes */
} rlx_executor;

/* Collective. An executor of all zeros may be closed, and so may one whose opening failed. */
rlxResult_t rlx_executor_open(rlx_executor *x, rlx_bootstrap *b, const rlx_node *node,
                              const rlx_geometry *geometry, const rlx_settings *settings);
void rlx_executor_close(rlx_executor *x);

/* Call on a planned task. Collectives are numbered in the order in which they are first advanced.
 */
void rlx_executor_begin(rlx_executor *x, rlx_cpu_task *task, rlx_fast_position at);

/* Sets `*moved` if anything happened. The caller makes the net transport progress. */
rlxResult_t rlx_executor_advance(rlx_executor *x, rlx_cpu_task *task, bool *moved);

/* The ranks on this node that must all send before the task can move, or 0 if it cannot tell. */
rlx_ringers rlx_executor_find_missing(const rlx_executor *x, const rlx_cpu_task *task);

/* For a started task that is waiting. Reports a rank that has left, if the task can never end
 * without it. It is the net transport that fails a send to another node. */
rlxResult_t rlx_executor_check_peers(rlx_executor *x, const rlx_node *node,
                                     const rlx_cpu_task *task);

/* Gives a collective its number, and enters it in the history. Returns the call's signature. */
RLX_INLINE rlx_signature rlx_executor_announce(rlx_executor *x, const rlx_task *task)
{
    rlx_signature signature = {task->blocks ? 0 : task->op.signed_bytes, task->op.call};
    if (rlx_is_p2p(task->kind))
        return signature;

    rlx_progress_record *progress = x->progress;
    const uint64_t begun = x->begun++;
    signature.call |= (begun + RLX_FIRST_CALL) << 32;
    x->hash = rlx_history_hash(x->hash, signature);
    rlx_history_write(progress, begun, (rlx_past_call){signature, x->hash});
    __atomic_store_n(&progress->begun, begun + 1, __ATOMIC_RELEASE);
    return signature;
}
