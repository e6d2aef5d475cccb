/* A communicator's one failure. The first rank to fail stops all the others on its node. */
#ifndef RLX_HOST_HEALTH_H
#define RLX_HOST_HEALTH_H

#include "transport/node.h"

#include <pthread.h>

typedef struct {
    const rlx_node *node;
    pthread_mutex_t lock;
    rlx_error failure; /* set once */
} rlx_health;

void rlx_health_init(rlx_health *health, const rlx_node *node);

/* Makes `result` and this thread's last error the failure, unless there is one or `result` is a
 * success. Returns what callers should. */
rlxResult_t rlx_health_fail(rlx_health *health, rlxResult_t result);

rlxResult_t rlx_health_explain(rlx_health *health);

/* Returns the failure, if there is one, and makes it this thread's last error. */
static inline rlxResult_t rlx_health_check(rlx_health *health)
{
    return atomic_load(&health->node->board->stop) ? rlx_health_explain(health) : rlxSuccess;
}

#endif
