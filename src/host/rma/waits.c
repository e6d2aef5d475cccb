#include "host/rma/waits.h"

#include "base/log.h"

#include <rlx/rma.h>
#include <stdio.h>

/* A rank whose process has ended is a likelier cause than one that has destroyed the communicator.
 */
static int find_suspect(const rlx_node *node)
{
    int suspect = RLX_NO_RANK;
    for (int rank = 0; rank < node->team->nranks; rank++) {
        if (rank == node->team->rank || !rlx_node_has_left(node, rank))
            continue;
        if (atomic_load(&node->departures[rank]) == RLX_PEER_ENDED)
            return rank;
        if (suspect == RLX_NO_RANK)
            suspect = rank;
    }
    return suspect;
}

rlxResult_t rlx_wait_report_left(const rlx_node *node, int peer, const char *what)
{
    char text[128];
    if (peer != RLX_ANY_RANK)
        return rlx_node_report_left(node, peer, what);
    snprintf(text, sizeof text, "%s, and no other rank remains", what);
    return rlx_node_report_left(node, find_suspect(node), text);
}

/* Returns the rank to blame. Nobody knows which rank was to end a wait for any, so those whose
 * processes have ended are listed. */
static int name_source(const rlx_node *node, int peer, char *text, size_t room)
{
    const rlx_team *team = node->team;
    if (peer == RLX_ANY_RANK && team->nranks == 2)
        peer = 1 - team->rank;
    if (peer != RLX_ANY_RANK) {
        snprintf(text, room, "rank %d (on %.64s)", peer, rlx_team_host(team, peer));
        return peer;
    }
    enum { LONGEST_NAME = 96 };
    size_t used = snprintf(text, room, "any rank");
    int first = RLX_NO_RANK, unnamed = 0;
    for (int rank = 0; rank < team->nranks; rank++) {
        if (atomic_load(&node->departures[rank]) != RLX_PEER_ENDED)
            continue;
        if (room - used < 2 * (size_t)LONGEST_NAME)
            unnamed++;
        else
            used += snprintf(text + used, room - used, "%s rank %d on %.40s",
                             first == RLX_NO_RANK ? "; these have ended:" : ",", rank,
                             rlx_team_host(team, rank));
        if (first == RLX_NO_RANK)
            first = rank;
    }
    if (unnamed)
        snprintf(text + used, room - used, ", and %d more", unnamed);
    return first;
}

rlxResult_t rlx_wait_check_time(const rlx_comm_core *core, double seconds, bool *warned, int peer,
                                const char *what)
{
    const double timeout = atomic_load(&core->timeout);
    char source[320];
    if (seconds <= (*warned ? timeout : rlx_core_warning_seconds(core)))
        return rlxSuccess;
    const int blamed = name_source(&core->node, peer, source, sizeof source);
    if (*warned)
        return RLX_BLAME(rlxTimeout, rlxErrorRank, blamed,
                         "rank %d waited %g s (%s) for %s from %s", core->team.rank, timeout,
                         rlx_core_timeout_name(core), what, source);
    RLX_WARN("rank %d is still waiting, after %.3g s, for %s from %s", core->team.rank, seconds,
             what, source);
    *warned = true;
    return rlxSuccess;
}

rlxResult_t rlx_wait_for_signal(rlx_comm_core *core, bool (*is_over)(void *arg), void *arg)
{
    rlx_waiter waiter = {.doorbell = &rlx_node_own_entry(&core->node)->access_doorbell,
                         .spins = core->spins,
                         .longest_nap = 50e-3};
    rlxResult_t result = rlxSuccess;
    bool warned = false;
    while (!is_over(arg) && (result = rlx_health_check(&core->health)) == rlxSuccess) {
        if (rlx_wait_is_alone(&core->node) && !is_over(arg))
            result = rlx_wait_report_left(&core->node, RLX_ANY_RANK, "a signal");
        else if (waiter.yielding_since != 0)
            result = rlx_wait_check_time(core, rlx_now() - waiter.yielding_since, &warned,
                                         RLX_ANY_RANK, "a signal");
        if ((result = rlx_health_fail(&core->health, result)) != rlxSuccess)
            break;
        rlx_waiter_idle(&waiter, INFINITY);
    }
    rlx_waiter_reset(&waiter);
    return result;
}
