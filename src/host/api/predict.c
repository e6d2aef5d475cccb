/* Plans for jobs that are only described. */
#include "algos/plan/planner.h"
#include "algos/plan/simulator.h"
#include "algos/schedule/geometry.h"
#include "base/error.h"
#include "base/sized.h"
#include "host/api/comm.h"
#include "host/api/tuning.h"
#include "host/tuning/file.h"
#include "transport/net/registry.h"

#include <string.h>

typedef struct {
    rlx_settings settings;
    rlx_tuning tuning;
    rlx_topology topology;
} scenario;

static void close_scenario(scenario *s)
{
    rlx_tuning_free(&s->tuning);
    rlx_layout_free(&s->topology.layout);
}

/* A description leaves the kinds of link and the cores open, so they are taken to be those of the
 * file's first topology of this size. */
static void adopt_links(scenario *s)
{
    rlx_topology *topology = &s->topology;
    const rlx_layout *l = &topology->layout;
    for (size_t i = 0; i < s->tuning.topologies.count; i++) {
        const rlx_shape *shape = &s->tuning.topologies.at[i].shape;
        if ((shape->fabric == RLX_FABRIC_HOST) == (topology->fabric == RLX_FABRIC_HOST) &&
            shape->ranks == l->nranks && shape->nodes == l->nodes && shape->most == l->most &&
            !shape->scattered) {
            topology->fabric = shape->fabric;
            topology->crowding = shape->crowding;
            topology->one_machine = shape->one_machine;
            memcpy(topology->network, shape->network, sizeof topology->network);
            topology->eager_bytes = rlx_net_eager_bytes(topology->network);
            return;
        }
    }
}

static rlxResult_t open_scenario(scenario *s, const char *function, const rlxJob_t *job)
{
    rlx_topology *topology = &s->topology;
    rlxJob_t own;
    rlxRates_t rates;
    RLX_TRY(RLX_SIZED_READ(function, &own, job));
    job = &own;
    RLX_TRY(rlx_check_memory_kind(job->kind, function));
    RLX_TRY(rlx_rates_read(function, &rates, job->rates));
    if (job->nodes < 1 || job->ranksPerNode < 1 || job->nodes > RLX_MAX_RANKS / job->ranksPerNode)
        return RLX_REFUSE("%s: %d nodes of %d ranks is not a job of 1 to %d ranks", function,
                          job->nodes, job->ranksPerNode, RLX_MAX_RANKS);
    RLX_TRY(rlx_settings_load(&s->settings));
    RLX_TRY(rlx_check_setting_names(&s->settings));

    *topology = (rlx_topology){.crowding = 1, .fabric = RLX_FABRIC_HOST};
    RLX_TRY(rlx_layout_make_even(&topology->layout, job->nodes, job->ranksPerNode));
    topology->geometry = rlx_geometry_host(&topology->layout, &s->settings);
    if (job->kind == rlxMemDevice) {
        topology->fabric = s->settings.p2p_disable ? RLX_FABRIC_GPU_PINNED : RLX_FABRIC_GPU_PEER;
        topology->geometry =
            (s->settings.p2p_disable ? rlx_geometry_device_pinned : rlx_geometry_device)(
                &topology->layout, &s->settings, s->settings.max_ctas);
        topology->geometry.has_multicast =
            s->settings.multicast && !s->settings.reproducible && topology->geometry.inbox_bytes;
        topology->has_gpudirect = s->settings.gpudirect;
    }
    if (*s->settings.tune_file) {
        RLX_TRY(rlx_tuning_read(s->settings.tune_file, &s->tuning));
        adopt_links(s);
        rlx_tuning_apply(&s->tuning, topology);
    }
    rlx_rates_override(&topology->measured, &rates);
    return rlxSuccess;
}

rlxResult_t rlxJobGetPlan(const rlxJob_t *job, rlxCollective_t collective, size_t bytes,
                          rlxPlan_t *plan, rlxRates_t *rates)
{
    __attribute__((cleanup(close_scenario))) scenario s = {0};
    RLX_TRY(rlx_check_collective(collective, __func__));
    RLX_TRY(RLX_SIZED_CHECK(__func__, plan));
    if (rates)
        RLX_TRY(RLX_SIZED_CHECK(__func__, rates));
    RLX_TRY(open_scenario(&s, __func__, job));

    rlxPlan_t own = {.size = sizeof own};
    const rlxRates_t used = rlx_cost_rates(&s.topology);
    rlx_planner_choose(&s.topology, &s.settings, (rlx_call_kind)collective, bytes, &own);
    rlx_sized_copy(plan, &own);
    if (rates)
        rlx_sized_copy(rates, &used);
    return rlxSuccess;
}

rlxResult_t rlxJobSimulate(const rlxJob_t *job, rlxCollective_t collective, size_t bytes, int index,
                           double *microseconds)
{
    __attribute__((cleanup(close_scenario))) scenario s = {0};
    rlxPlan_t plan = {.size = sizeof plan};
    RLX_NEED(microseconds);
    RLX_TRY(rlx_check_collective(collective, __func__));
    if (!rlxGetAlgorithmName(collective, index))
        return RLX_REFUSE("%s: %s has no algorithm number %d", __func__,
                          rlxGetCollectiveName(collective), index);
    if (bytes > RLX_MAX_BYTES)
        return RLX_REFUSE("%s: %zu bytes are more than a call can move", __func__, bytes);
    RLX_TRY(open_scenario(&s, __func__, job));
    if (s.topology.layout.nranks > RLX_MAX_SIMULATED_RANKS)
        return RLX_REFUSE(
            "%s: the job has %d ranks, but a simulation has at most %d; only the cost "
            "model goes further",
            __func__, s.topology.layout.nranks, RLX_MAX_SIMULATED_RANKS);

    rlx_planner_choose(&s.topology, &s.settings, (rlx_call_kind)collective, bytes, &plan);
    *microseconds = -1;
    if (plan.microseconds[index] < 0)
        return rlxSuccess;
    return rlx_simulate(&s.topology, rlx_algorithm_at(collective, index), collective, bytes,
                        microseconds);
}
