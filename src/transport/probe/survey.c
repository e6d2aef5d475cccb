/* Each node's lowest rank finds its cables from the nodes' addresses, and measures those that lead
 * to later nodes. Node 0 also measures the common network, to one other node. All do so at once, so
 * the time does not grow with the job. */
#include "transport/probe/cabling.h"

#include "base/log.h"
#include "transport/probe/probe.h"

#include <math.h>
#include <stdio.h>

#define CABLE_SECONDS 0.1

/* A node without cables needs to know only whether the network is slow. One of 4 Gbit/s or more
 * passes ENOUGH in a quarter of COMMON_SECONDS, which ends the measurement. */
#define COMMON_SECONDS 0.04
#define ENOUGH (4 * RLX_MIB)

/* What a node's lowest rank tells the others. */
typedef struct {
    double common;
    rlx_node_cables cables;
} findings;

typedef struct {
    rlx_probe probe;
    const rlx_layout *layout;
    int node;
    findings found;
    rlx_address far_ends[RLX_MAX_CABLES];
} survey;

static const rlx_address *address_of(const survey *s, int node)
{
    return &s->probe.addresses[rlx_layout_rank(s->layout, node, 0)];
}

/* The only other node in the subnet of `own`, and its address there; or -1. */
static int find_far_end(const survey *s, const rlx_interface *own, rlx_endpoint *end)
{
    int found = -1;
    for (int node = 0; node < s->layout->nodes; node++) {
        const rlx_address *address = address_of(s, node);
        for (int i = 0; i < rlx_address_count(address) && found != node; i++) {
            const rlx_endpoint *at = &address->endpoints[i];
            if (!rlx_interface_reaches(own, at) || rlx_interfaces_find(&s->probe.own, at))
                continue;
            if (found >= 0)
                return -1;
            found = node;
            *end = *at;
        }
    }
    return found;
}

/* The index of the cable to `node`, or the count of cables if there is none. */
static int cable_to(const survey *s, int node)
{
    int i = 0;
    while (i < s->found.cables.count && s->found.cables.to[i].node != node)
        i++;
    return i;
}

static void find_cables(survey *s)
{
    rlx_node_cables *cables = &s->found.cables;
    if (s->layout->nodes < 3 || !rlx_net_paths_are_several(address_of(s, s->node)->endpoints))
        return;
    for (size_t i = 0; i < s->probe.own.count; i++) {
        const rlx_interface *own = &s->probe.own.at[i];
        rlx_endpoint end;
        const int node = rlx_interface_is_allowed(own, s->probe.settings->ifname) &&
                                 !rlx_endpoint_is_link_local(&own->at)
                             ? find_far_end(s, own, &end)
                             : -1;
        const int cable = cable_to(s, node);
        if (node < 0 || cable == RLX_MAX_CABLES)
            continue;
        rlx_address *far_end = &s->far_ends[cable];
        cables->count += cable == cables->count;
        cables->to[cable].node = node;
        far_end->name = address_of(s, node)->name;
        if (rlx_address_count(far_end) < RLX_MAX_ENDPOINTS)
            far_end->endpoints[rlx_address_count(far_end)] = end;
    }
}

/* The addresses on the common network of another node, and if possible of one without a cable. */
static rlx_address choose_common_end(const survey *s)
{
    int node = 1;
    while (node < s->layout->nodes - 1 && cable_to(s, node) < s->found.cables.count)
        node++;
    const rlx_address *all = address_of(s, node);
    const int cable = cable_to(s, node),
              cabled = cable < s->found.cables.count ? rlx_address_count(&s->far_ends[cable]) : 0;
    rlx_address rest = {.name = all->name};
    for (int i = 0, count = 0; i < rlx_address_count(all); i++) {
        bool is_common = !rlx_endpoint_is_loopback(&all->endpoints[i]);
        for (int k = 0; k < cabled; k++)
            is_common &= s->far_ends[cable].endpoints[k].interface != all->endpoints[i].interface;
        if (is_common)
            rest.endpoints[count++] = all->endpoints[i];
    }
    return rest;
}

/* Adds the paths to `to` at index `count`, as far as there is room, and returns the new count. */
static int add_paths(survey *s, const rlx_address *to, rlx_probed_path *paths, int count)
{
    return count + RLX_MAX_ENDPOINTS > RLX_MAX_PROBED_PATHS
               ? count
               : count + rlx_probe_connect(&s->probe, to, 0, paths + count);
}

/* TCP stripes over a pair's paths, so their rates add up. */
static rlx_probed_path sum_of(const rlx_probed_path *paths, int first, int end)
{
    rlx_probed_path sum = {0};
    for (int i = first; i < end; i++) {
        sum.rate += paths[i].rate;
        sum.capacity += paths[i].capacity;
    }
    return sum;
}

static void measure(survey *s)
{
    rlx_node_cables *cables = &s->found.cables;
    rlx_probed_path paths[RLX_MAX_PROBED_PATHS];
    int starts[RLX_MAX_CABLES + 1] = {0};
    /* Without cables, the rate is of use only to TCP. */
    const char *net = s->probe.settings->net;
    if (s->node == 0 && (cables->count || (strcmp(net, "ucx") != 0 && strcmp(net, "ofi") != 0))) {
        const rlx_address to = choose_common_end(s);
        starts[0] = add_paths(s, &to, paths, 0);
    }
    for (int i = 0; i < cables->count; i++)
        starts[i + 1] = cables->to[i].node < s->node
                            ? starts[i]
                            : add_paths(s, &s->far_ends[i], paths, starts[i]);
    rlx_probe_measure(&s->probe, paths, starts[cables->count],
                      cables->count ? CABLE_SECONDS : COMMON_SECONDS,
                      cables->count ? UINT64_MAX : ENOUGH);

    for (int i = 0; i < cables->count; i++)
        cables->to[i].rate = (float)sum_of(paths, starts[i], starts[i + 1]).capacity;
    /* A busy machine must not make a network count as slow. */
    const rlx_probed_path common = sum_of(paths, 0, starts[0]);
    const bool is_sure = cables->count || common.capacity < 1.5 * common.rate;
    s->found.common = is_sure ? common.capacity : INFINITY;
}

static rlxResult_t read_findings(rlx_cabling *cabling, const rlx_layout *layout,
                                 const findings *all)
{
    cabling->common = all->common;
    for (int node = 0; node < layout->nodes; node++) {
        const rlx_node_cables *cables = &all[rlx_layout_rank(layout, node, 0)].cables;
        for (int i = 0; i < cables->count && i < RLX_MAX_CABLES; i++)
            if (cables->to[i].rate > 0 && cables->to[i].node > node &&
                cables->to[i].node < layout->nodes)
                RLX_TRY(rlx_cabling_add(cabling, node, cables->to[i].node, cables->to[i].rate));
    }
    return rlxSuccess;
}

static void log_wiring(const rlx_layout *route)
{
    const rlx_wiring *w = &route->wiring;
    char ranks[200] = "";
    for (size_t node = 0, used = 0; node < (size_t)route->nodes && used < sizeof ranks; node++)
        used += snprintf(ranks + used, sizeof ranks - used, " %d",
                         rlx_layout_rank(route, (int)node, 0));
    if (w->cabled)
        RLX_INFO("cables of %.3g GB/s join the nodes of ranks%s; the last has %.3g GB/s to the "
                 "first, and other pairs have %.3g GB/s",
                 w->line, ranks, w->closing, w->common);
    else if (w->common > 0)
        RLX_INFO("the network between the nodes is slow: about %.2g GB/s", w->common);
}

static rlxResult_t apply(const rlx_cabling *cabling, rlx_team *team)
{
    RLX_TRY(rlx_cabling_apply(cabling, &team->routes[rlxMemHost]));
    RLX_TRY(rlx_cabling_apply(cabling, &team->routes[rlxMemDevice]));
    if (team->rank == 0)
        log_wiring(&team->routes[rlxMemHost]);
    return rlxSuccess;
}

rlxResult_t rlx_cabling_measure(rlx_cabling *cabling, rlx_team *team, rlx_bootstrap *b,
                                const rlx_settings *settings)
{
    const rlx_layout *layout = &team->layout;
    /* A program's own network may run on other wires, and may be all that it wants used. */
    const bool leads = rlx_layout_local(layout, team->rank) == 0 && !settings->network.open;
    *cabling = (rlx_cabling){layout->nodes, .common = INFINITY};
    if (layout->nodes == 1)
        return rlxSuccess;

    survey s = {.layout = layout, .node = layout->node_of[team->rank]};
    findings *all;
    rlx_probe_open(&s.probe, b, settings, leads);
    if (leads && s.probe.error.result == rlxSuccess) {
        find_cables(&s);
        measure(&s);
    }
    rlx_error_keep(&s.probe.error, rlx_bootstrap_allgather(b, &s.found, sizeof s.found, &all));
    rlxResult_t result = rlx_probe_close(&s.probe);
    if (result == rlxSuccess)
        result = read_findings(cabling, layout, all);
    free(all);
    return rlx_bootstrap_agree(b, "measuring the network",
                               result == rlxSuccess ? apply(cabling, team) : result);
}

static rlxResult_t copy_cables(rlx_cabling *cabling, const rlx_layout *layout,
                               const rlx_bootstrap *b, const rlx_cabling *parent,
                               const rlx_layout *old)
{
    /* By the parent's node: its number here, plus 1. */
    int *numbers = calloc(old->nodes, sizeof *numbers);
    if (!numbers)
        return RLX_NO_MEMORY("the list of nodes");
    for (int rank = 0; rank < layout->nranks; rank++)
        numbers[old->node_of[rlx_bootstrap_name(b, rank)]] = layout->node_of[rank] + 1;
    rlxResult_t result = rlxSuccess;
    for (int node = 0; node < old->nodes; node++) {
        const rlx_node_cables *cables = &parent->cables[node];
        for (int i = 0; numbers[node] && i < cables->count && result == rlxSuccess; i++)
            if (numbers[cables->to[i].node] > numbers[node])
                result = rlx_cabling_add(cabling, numbers[node] - 1,
                                         numbers[cables->to[i].node] - 1, cables->to[i].rate);
    }
    free(numbers);
    return result;
}

rlxResult_t rlx_cabling_inherit(rlx_cabling *cabling, rlx_team *team, rlx_bootstrap *b,
                                const rlx_cabling *parent, const rlx_team *parent_team)
{
    *cabling = (rlx_cabling){team->layout.nodes, .common = parent->common};
    if (cabling->nodes == 1)
        return rlxSuccess;
    if (!parent->cables)
        return apply(cabling, team); /* which then allocates nothing, and cannot fail */
    const rlxResult_t result = copy_cables(cabling, &team->layout, b, parent, &parent_team->layout);
    return rlx_bootstrap_agree(b, "ordering the nodes",
                               result == rlxSuccess ? apply(cabling, team) : result);
}
