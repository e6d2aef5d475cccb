#include "host/core/health.h"

#include <stdio.h>

void rlx_health_init(rlx_health *health, const rlx_node *node)
{
    *health = (rlx_health){.node = node, .lock = PTHREAD_MUTEX_INITIALIZER};
}

void rlx_health_publish(const rlx_health *health, rlx_error *published)
{
    const rlx_team *team = health->node->team;
    const rlx_error *own = &health->failure;
    const char *host = rlx_team_host(team, team->rank);

    *published = *own;
    if (own->cause.peer_state == RLX_PEER_SILENT && !own->cause.blamed) {
        published->cause.kind = rlxErrorRank;
        published->cause.blamed = team->rank + 1;
        snprintf(published->message, sizeof published->message,
                 "rank %d on %s is lost: it was frozen or cut off, and missed its heartbeat "
                 "(RLX_HEARTBEAT)",
                 team->rank, host);
    }
    /* These name their ranks, and are as true there as here. */
    if (own->result == rlxMismatch || own->result == rlxTimeout || own->result == rlxRemoteError)
        return;
    published->result = rlxRemoteError;
    published->cause = rlx_cause_from(team->rank, own);
    published->cause.peer_state = own->cause.peer_state;
    if (own->result == rlxAborted)
        snprintf(published->message, sizeof published->message, "rank %d on %s %s", team->rank,
                 host,
                 own->cause.peer_state ? "aborted the communicator" : "revoked the communicator");
    else
        snprintf(published->message, sizeof published->message, "rank %d on %s failed: %.380s",
                 team->rank, host, own->message);
}

void rlx_cause_see_from(rlx_cause *cause, int rank)
{
    if (cause->witness && cause->blamed == (uint32_t)rank + 1) {
        cause->blamed = cause->witness;
        cause->witness = rank + 1;
        *cause = rlx_cause_with(*cause, cause->quantity, cause->actual, cause->expected);
    }
}

static rlxResult_t report_published(const rlx_team *team, rlx_error theirs)
{
    if (theirs.cause.peer_state == RLX_PEER_SILENT &&
        theirs.cause.blamed == (uint32_t)team->rank + 1)
        return rlx_error_report_given_up(team->rank);
    rlx_cause_see_from(&theirs.cause, team->rank);
    return RLX_FAIL_FOR(theirs.result, theirs.cause, "%s", theirs.message);
}

static rlxResult_t report_stop(const rlx_node *node, uint64_t stop)
{
    const int rank = rlx_stop_rank(stop), channel = rlx_stop_channel(stop);
    const rlx_control_entry *entry =
        &node->control->entries[rlx_layout_local(&node->team->layout, rank)];
    if (channel < 0)
        return report_published(node->team, entry->failure);

    const rlx_fault *fault = &entry->faults[channel];
    if (fault->result == rlxTimeout)
        return RLX_FAIL(rlxTimeout,
                        "rank %d waited %g s (%s) for a signal or a one-sided call on a stream",
                        rank, 1e-9 * (double)fault->timeout_ns, rlx_control_timeout_name(entry));
    rlx_error found = {0};
    rlx_error_keep(&found, rlx_report_mismatch(rank, fault->mine, fault->peer, fault->theirs));
    rlx_cause_see_from(&found.cause, node->team->rank);
    return rlx_error_raise(&found);
}

/* With no stop on the control segment yet, posts `published` there, or without that `own`. */
static rlxResult_t record_failure(rlx_health *health, rlxResult_t own, const rlx_error *published)
{
    const rlx_node *node = health->node;
    pthread_mutex_lock(&health->lock);
    uint64_t stop = atomic_load(&node->control->stop);
    if (health->failure.result == rlxSuccess)
        rlx_error_keep(&health->failure, stop        ? report_stop(node, stop)
                                         : published ? report_published(node->team, *published)
                                                     : own);
    if (!stop) {
        rlx_health_publish(health, &rlx_node_own_entry(node)->failure);
        atomic_compare_exchange_strong(&node->control->stop, &stop,
                                       rlx_stop_word(node->team->rank, -1));
        for (int local_rank = 0; local_rank < node->nlocal; local_rank++)
            rlx_doorbell_ring(&node->control->entries[local_rank].doorbell);
    }
    pthread_mutex_unlock(&health->lock);
    if (health->on_failure)
        health->on_failure(health->listener);
    return rlx_error_raise(&health->failure);
}

rlxResult_t rlx_health_fail(rlx_health *health, rlxResult_t result)
{
    return result == rlxSuccess ? result : record_failure(health, result, NULL);
}

void rlx_health_adopt(rlx_health *health, const rlx_error *published)
{
    record_failure(health, rlxInternalError, published);
}

rlxResult_t rlx_health_explain(rlx_health *health)
{
    return record_failure(health, rlxInternalError, NULL);
}

void rlx_health_note_report(rlx_health *health, rlxResult_t result)
{
    pthread_mutex_lock(&health->lock);
    if (health->failure.result == result)
        atomic_store(&health->reported, true);
    pthread_mutex_unlock(&health->lock);
}
