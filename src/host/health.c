#include "host/health.h"

void rlx_health_init(rlx_health *health, const rlx_node *node)
{
    *health = (rlx_health){.node = node, .lock = PTHREAD_MUTEX_INITIALIZER};
}

static rlxResult_t report_stop(const rlx_node *node, uint64_t stop)
{
    const int rank = rlx_stop_rank(stop), channel = rlx_stop_channel(stop);
    const rlx_seat *seat = &node->board->seats[rlx_layout_local(&node->roster->layout, rank)];

    if (channel >= 0) {
        const rlx_fault *fault = &seat->faults[channel];
        if (fault->result == rlxMismatch)
            return rlx_report_mismatch(rank, fault->mine, fault->peer, fault->theirs);
        return rlx_report_timeout(rank, fault->mine, fault->peer, 1e-9 * (double)fault->timeout_ns);
    }
    /* These two name their ranks, and are as true here as there. */
    if (seat->failure.result == rlxMismatch || seat->failure.result == rlxTimeout)
        return rlx_error_raise(&seat->failure);
    return RLX_FAIL(rlxRemoteError, "rank %d failed: %.440s", rank, seat->failure.message);
}

/* With no stop on the board yet, posts `own` there. */
static rlxResult_t settle(rlx_health *health, rlxResult_t own)
{
    const rlx_node *node = health->node;
    pthread_mutex_lock(&health->lock);
    if (health->failure.result == rlxSuccess) {
        uint64_t stop = atomic_load(&node->board->stop);
        rlx_error_keep(&health->failure, stop ? report_stop(node, stop) : own);
        if (!stop) {
            rlx_node_own_seat(node)->failure = health->failure;
            atomic_compare_exchange_strong(&node->board->stop, &stop,
                                           rlx_stop_word(node->roster->rank, -1));
            for (int seat = 0; seat < node->nseats; seat++)
                rlx_bell_ring(&node->board->seats[seat].bell);
        }
    }
    pthread_mutex_unlock(&health->lock);
    return rlx_error_raise(&health->failure);
}

rlxResult_t rlx_health_fail(rlx_health *health, rlxResult_t result)
{
    return result == rlxSuccess ? result : settle(health, result);
}

rlxResult_t rlx_health_explain(rlx_health *health) { return settle(health, rlxInternalError); }
