/* The CPU executor: runs a task's lanes as far as they can go, and never blocks. */
#ifndef RLX_HOST_EXECUTOR_H
#define RLX_HOST_EXECUTOR_H

#include "host/task.h"
#include "transport/host_link.h"

typedef struct {
    int rank, nranks;
    bool reproducible;
    rlx_pulse *pulse;
    uint64_t begun, hash; /* as in the pulse */
    char *scratch;
    char *staging; /* one slice, on its way to a slot */
    rlx_host_links links;
} rlx_executor;

/* Collective. An executor of all zeros may be closed, and so may one whose opening failed. */
rlxResult_t rlx_executor_open(rlx_executor *x, const rlx_node *node, const rlx_geometry *geometry,
                              bool reproducible);
void rlx_executor_close(rlx_executor *x);

/* Call on planned tasks, in the order in which they were posted. */
void rlx_executor_begin(rlx_executor *x, rlx_task *task);

/* Sets `*moved` if anything happened. The task is done when it has no unfinished lanes. */
rlxResult_t rlx_executor_advance(rlx_executor *x, rlx_task *task, bool *moved);

rlxResult_t rlx_executor_report_timeout(const rlx_executor *x, const rlx_task *task,
                                        double seconds);

#endif
