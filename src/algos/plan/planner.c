#include "algos/plan/planner.h"

#include "algos/plan/filter.h"
#include "algos/plan/tuning.h"
#include "algos/schedule/chunking.h"
#include "algos/schedule/dedicated.h"
#include "base/error.h"
#include "base/log.h"

#include <stdlib.h>
#include <string.h>

/* What a call that has outgrown its dedicated kernel pays for the interpreter's longer way to its
 * first store. It follows from the counts of instructions and loads, and has not been measured. */
#define INTERPRETER_MICROSECONDS 2

rlxResult_t rlx_planner_check(const rlx_settings *settings)
{
    return rlx_filter_check(settings->algo);
}

static bool applies(const rlx_variant *variant, const rlx_topology *topology,
                    const rlx_settings *settings, const rlx_call_info *call, uint64_t total)
{
    if (variant->max_ranks && topology->layout.nranks > variant->max_ranks)
        return false;
    if (variant->whole && (call->varies || total > topology->geometry.slot_bytes[RLX_LINK_MAIN]))
        return false;
    if (variant->relays && call->varies)
        return false;
    return variant->rank_order || !call->reduces || !settings->reproducible;
}

/* Where there is only one level, a two-level algorithm is a copy of another. Without cables,
 * relaying only adds hops. */
static bool competes(const rlx_variant *variant, const rlx_topology *topology, rlx_problem p)
{
    if (variant->for_large_nodes)
        return topology->fabric == RLX_FABRIC_HOST && p.nodes == 1 &&
               (p.n > RLX_MAX_ENDS || p.layout->has_several_caches);
    return (!variant->two_levels || (p.nodes > 1 && p.most > 1)) && (!variant->relays || p.cabled);
}

static rlx_chunking chunking_for_kernel(const rlx_variant *variant, const rlx_topology *topology,
                                        rlx_call_kind kind, uint64_t total)
{
    return rlx_dedicated_chunking(variant->kernel, kind, &topology->geometry,
                                  topology->layout.nranks, total);
}

/* A call's type plays no part, so it counts as one that a dedicated kernel would take. */
static double estimate(const rlx_variant *variant, const rlx_topology *topology, rlx_problem p,
                       rlx_kernel kernel)
{
    const rlx_load load = p.n == 1 ? (rlx_load){.bytes = p.bytes} : variant->load(p);
    if (kernel != RLX_KERNEL_INTERPRETER)
        return rlx_cost_dedicated(&load, topology, kernel != RLX_KERNEL_PIPELINED, p.bytes);
    return rlx_cost_microseconds(&load, topology) +
           (variant->kernel && topology->geometry.stage_bytes ? INTERPRETER_MICROSECONDS : 0);
}

/* Ranks differ in the size of an all-to-all, a gather or a scatter whose blocks vary. They still
 * agree, since only one algorithm applies to those. */
int rlx_planner_choose(const rlx_topology *topology, const rlx_settings *settings,
                       rlx_call_kind kind, uint64_t total, rlxPlan_t *report)
{
    const rlx_call_info *call = &rlx_calls[kind];
    const rlx_problem problem = rlx_problem_make(&topology->layout, total);
    const rlx_algorithm *algorithm,
        *measured = rlx_tuned_choice(topology->tuned, call->collective, total);
    int best = -1, tuned = -1, forced = -1, count = 0;
    double times[RLX_MAX_CANDIDATES];
    rlx_filter filters[RLX_MAX_CANDIDATES] = {0};

    for (; (algorithm = rlx_algorithm_at(call->collective, count)); count++) {
        const rlx_variant *variant = &algorithm->variants[call->collective];
        const rlx_filter filter = filters[count] =
            rlx_filter_for(settings->algo, call->collective, algorithm->name);
        times[count] = -1;
        if (!applies(variant, topology, settings, call, total) ||
            !(filter == RLX_FILTER_NAMED || algorithm == measured ||
              competes(variant, topology, problem)))
            continue;
        times[count] = estimate(variant, topology, problem,
                                chunking_for_kernel(variant, topology, kind, total).kernel);
        if (best < 0 || times[count] < times[best])
            best = count;
        if (filter != RLX_FILTER_AVOIDED && (forced < 0 || times[count] < times[forced]))
            forced = count;
        if (algorithm == measured)
            tuned = count;
    }
    const int unforced = tuned >= 0 ? tuned : best < 0 ? 0 : best;
    const int chosen = forced >= 0 && filters[unforced] == RLX_FILTER_AVOIDED ? forced : unforced;
    if (report) {
        report->chosenBy = chosen != unforced || filters[chosen] == RLX_FILTER_NAMED ? "setting"
                           : tuned >= 0                                              ? "file"
                                                                                     : "model";
        report->algorithm = rlx_algorithm_at(call->collective, chosen)->name;
        report->ncandidates = count;
        memcpy(report->microseconds, times, count * sizeof *times);
    }
    return chosen;
}

rlx_chunking rlx_planner_dedicate(const rlx_topology *topology, rlx_call_kind kind, int index,
                                  uint64_t total)
{
    const rlxCollective_t collective = rlx_calls[kind].collective;
    return chunking_for_kernel(&rlx_algorithm_at(collective, index)->variants[collective], topology,
                               kind, total);
}

void rlx_planner_init(rlx_planner *planner, const rlx_topology *topology,
                      const rlx_settings *settings, int rank)
{
    planner->topology = *topology;
    planner->settings = settings;
    planner->rank = rank;
}

static int count_roots(const rlx_planner *planner, rlx_call_kind kind)
{
    const rlx_call_info *call = &rlx_calls[kind];
    return call->only_root_sends || call->only_root_receives || rlx_is_p2p(kind)
               ? planner->topology.layout.nranks
               : 1;
}

void rlx_planner_free(rlx_planner *planner)
{
    for (int kind = 0; kind < RLX_CALL_KINDS; kind++) {
        for (int i = 0; i < RLX_MAX_CANDIDATES; i++) {
            rlx_schedule **by_root = planner->schedules[kind][i];
            for (int root = 0; by_root && root < count_roots(planner, kind); root++)
                free(by_root[root]);
            free(by_root);
        }
    }
}

static rlxResult_t find_schedule(rlx_planner *planner, rlx_call_kind kind, int index, int root,
                                 const rlx_schedule **schedule)
{
    const rlx_place at = {planner->rank, planner->topology.layout.nranks, root,
                          &planner->topology.layout};
    const rlxCollective_t collective = rlx_calls[kind].collective;
    rlx_schedule ***by_root = &planner->schedules[kind][index];

    if (!*by_root && !(*by_root = calloc(count_roots(planner, kind), sizeof(rlx_schedule *))))
        return RLX_NO_MEMORY("schedules");
    rlx_schedule **kept = &(*by_root)[root];
    if (!*kept && rlx_is_p2p(kind))
        RLX_TRY(rlx_p2p_build(kind, at, kept));
    else if (!*kept)
        RLX_TRY(rlx_algorithm_build(rlx_algorithm_at(collective, index), collective, at, kept));
    *schedule = *kept;
    return rlxSuccess;
}

rlxResult_t rlx_planner_fill(rlx_planner *planner, rlx_call_kind kind, int root, uint64_t total,
                             rlx_plan *plan)
{
    const rlx_topology *topology = &planner->topology;
    const rlx_schedule *schedule = NULL;
    rlx_chunking dedicated = {0};
    int index = 0;

    if (!rlx_is_p2p(kind)) {
        rlxPlan_t report = {0};
        index = rlx_planner_choose(topology, planner->settings, kind, total, &report);
        dedicated = rlx_planner_dedicate(topology, kind, index, total);
        if (planner->rank == 0)
            RLX_INFO("%s of %llu bytes on %s memory: %s, estimated at %.2f us, chosen by the %s",
                     rlx_calls[kind].function, (unsigned long long)total,
                     topology->fabric == RLX_FABRIC_HOST ? "host" : "device", report.algorithm,
                     report.microseconds[index], report.chosenBy);
    }
    RLX_TRY(find_schedule(planner, kind, index, root, &schedule));
    *plan = (rlx_plan){total, rlx_plan_key(kind, root), schedule,
                       rlx_chunking_make(kind, schedule, &topology->geometry, total, 0), dedicated};
    return rlxSuccess;
}
