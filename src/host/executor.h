/* The CPU executor: runs a task's lanes as far as they can go, and never blocks. */
#ifndef RLX_HOST_EXECUTOR_H
#define RLX_HOST_EXECUTOR_H

#include "host/task.h"
#include "transport/host_link.h"
#include "transport/messenger.h"

typedef struct {
    int rank, nranks;
    bool reproducible, zero_copy;
    unsigned depth;
    rlx_pulse *pulse;
    uint64_t begun, hash; /* as in the pulse */
    char *scratch;
    char *staging; /* one slice, on its way to a slot */
    rlx_host_links links;
    rlx_messenger messenger; /* open only if there are other nodes */
} rlx_executor;

/* Collective. An executor of all zeros may be closed, and so may one whose opening failed. */
rlxResult_t rlx_executor_open(rlx_executor *x, rlx_bootstrap *b, const rlx_node *node,
                              const rlx_geometry *geometry, const rlx_settings *settings);
void rlx_executor_close(rlx_executor *x);

/* Call on a planned task. Collectives are numbered in the order in which they are first advanced.
 */
void rlx_executor_begin(rlx_executor *x, rlx_task *task);

/* Sets `*moved` if anything happened. The caller makes the messenger progress. */
rlxResult_t rlx_executor_advance(rlx_executor *x, rlx_task *task, bool *moved);

#endif
