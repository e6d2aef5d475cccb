#include "transport/bootstrap/team.h"

#include "base/log.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct {
    uint64_t node, machine, process;
    uint64_t is_narrow;
    uint64_t random;
    rlx_host_name host;
    rlx_affinity at;
    rlx_shared_settings settings;
} rank_info;

typedef struct {
    int ranks;
    cpu_set_t cores;
} core_sharing;

static void add_rank(core_sharing *c, const rank_info *member)
{
    c->ranks++;
    CPU_OR(&c->cores, &c->cores, &member->at.cores);
}

/* A machine with more cores than a cpu_set_t has shows none. */
static int ranks_per_core(const core_sharing *c)
{
    return CPU_COUNT(&c->cores) ? (int)rlx_div_up(c->ranks, CPU_COUNT(&c->cores)) : 1;
}

static rlxResult_t read_node(rlx_team *team, const rank_info *infos, int node)
{
    const rlx_layout *layout = &team->layout;
    core_sharing ranks = {0};
    team->hosts[node] = infos[rlx_layout_rank(layout, node, 0)].host;
    team->hosts[node].text[sizeof(rlx_host_name) - 1] = '\0';
    for (int i = 0; i < rlx_layout_size(layout, node); i++)
        add_rank(&ranks, &infos[rlx_layout_rank(layout, node, i)]);
    team->crowding = (int)rlx_max(team->crowding, ranks_per_core(&ranks));
    if (ranks.ranks > RLX_MAX_NODE_RANKS)
        return RLX_REFUSE_AS(rlxErrorTopology,
                             "%s has %d ranks of one communicator, and the limit for a node is %d",
                             team->hosts[node].text, ranks.ranks, RLX_MAX_NODE_RANKS);
    return rlxSuccess;
}

static rlxResult_t read_infos(rlx_team *team, const rank_info *infos)
{
    uint64_t *keys = team->processes = malloc(team->nranks * sizeof *keys);
    if (!keys)
        return RLX_NO_MEMORY("the list of ranks");
    for (int rank = 0; rank < team->nranks; rank++)
        keys[rank] = infos[rank].node;
    RLX_TRY(rlx_layout_make(&team->layout, team->nranks, keys));
    team->hosts = malloc(team->layout.nodes * sizeof *team->hosts);
    if (!team->hosts)
        return RLX_NO_MEMORY("the list of nodes");
    for (int node = 0; node < team->layout.nodes; node++)
        RLX_TRY(read_node(team, infos, node));

    core_sharing machine = {0};
    team->identity = infos->random;
    team->all_have_gpus = true;
    for (int rank = 0; rank < team->nranks; rank++) {
        const rank_info *c = &infos[rank];
        team->processes[rank] = c->process;
        team->all_have_gpus &= c->at.gpu != RLX_NO_PCI;
        if (c->machine == infos[team->rank].machine)
            add_rank(&machine, c);
    }
    team->shares_cores = ranks_per_core(&machine) > 1;
    team->one_machine = team->layout.nodes > 1 && machine.ranks == team->nranks;
    if (team->one_machine)
        team->crowding = (int)rlx_max(team->crowding, ranks_per_core(&machine));
    return rlxSuccess;
}

/* Reading the topology takes longer than all the rest of a small init. Two ranks on one node gain
 * nothing from it: they have only one ring order, and each link is as near to one as to the
 * other. */
static bool may_gain(const rlx_layout *layout) { return layout->nranks > 2 || layout->nodes > 1; }

static rlxResult_t choose_devices(rlx_team *team, const rank_info *infos, const char *allowed)
{
    const rlx_layout *layout = &team->layout;
    const int node = layout->node_of[team->rank], count = rlx_layout_local(layout, team->rank) + 1;
    /* A rank that has the whole machine has all of its devices. */
    if (layout->nodes == 1 || (rlx_layout_size(layout, node) == 1 && !infos[team->rank].is_narrow))
        return rlxSuccess;

    rlx_affinity *ranks = malloc(count * sizeof *ranks);
    if (!ranks)
        return RLX_NO_MEMORY("the list of ranks");
    for (int i = 0; i < count; i++)
        ranks[i] = infos[rlx_layout_rank(layout, node, i)].at;
    const rlxResult_t result =
        rlx_placement_choose_devices(&team->placement, ranks, count, allowed);
    free(ranks);
    return result;
}

static rlxResult_t read_all(rlx_team *team, const rank_info *infos, const rlx_settings *settings)
{
    const rank_info *mine = &infos[team->rank];
    rlx_placement *p = &team->placement;
    RLX_TRY(read_infos(team, infos));
    *p = rlx_placement_anywhere(&mine->at);
    const bool locates = may_gain(&team->layout) && mine->is_narrow;
    const bool with_pci = team->all_have_gpus || team->layout.nodes > 1;
    if (locates)
        rlx_placement_locate(p, rlx_this_machine(with_pci), &mine->at);
    RLX_TRY(choose_devices(team, infos, settings->ifname));

    if (locates || *p->interface.text || *p->port.text)
        RLX_INFO("rank %d is nearest to NUMA node %d, its GPU to %d (-1 is none), interface %s and "
                 "RDMA port %s; topology: %s",
                 team->rank, p->numa[rlxMemHost], p->numa[rlxMemDevice],
                 *p->interface.text ? p->interface.text : "any",
                 *p->port.text ? p->port.text : "any", rlx_this_machine(with_pci)->source);
    return rlxSuccess;
}

void rlx_team_log_route(const rlx_team *team, rlxMemKind_t kind)
{
    const rlx_layout *route = &team->routes[kind];
    const int node = route->node_of[team->rank], size = rlx_layout_size(route, node);
    char ranks[200] = "";
    if (rlx_layout_local(&team->layout, team->rank) != 0 || size < 2)
        return;
    for (size_t i = 0, used = 0; i < (size_t)size && used < sizeof ranks; i++)
        used += snprintf(ranks + used, sizeof ranks - used, " %d",
                         rlx_layout_rank(route, node, (int)i));
    RLX_INFO("ring order on this node for %s memory:%s", kind == rlxMemHost ? "host" : "device",
             ranks);
}

/* `parts` has two for each rank, or is NULL. */
static rlxResult_t make_routes(rlx_team *team, const int *parts)
{
    uint32_t *keys = calloc(team->nranks, sizeof *keys);
    rlxResult_t result = keys ? rlxSuccess : RLX_NO_MEMORY("the list of ranks");
    for (rlxMemKind_t kind = rlxMemHost; keys && result == rlxSuccess && kind <= rlxMemDevice;
         kind++) {
        for (int rank = 0; parts && rank < team->nranks; rank++)
            keys[rank] = parts[2 * rank + kind];
        result = rlx_layout_reorder(&team->routes[kind], &team->layout, keys);
        if (result == rlxSuccess && parts && kind == rlxMemHost)
            rlx_team_log_route(team, kind);
    }
    free(keys);
    return result;
}

/* Each rank says where it is, so all agree even if some cannot read the machine, or read another.
 */
static rlxResult_t agree_on_routes(rlx_team *team, rlx_bootstrap *b, const rank_info *infos,
                                   rlxResult_t so_far)
{
    bool any_narrow = false;
    for (int rank = 0; rank < team->nranks; rank++)
        any_narrow |= infos[rank].is_narrow != 0;
    if (!any_narrow || team->nranks <= 2)
        return rlx_bootstrap_agree(b, "listing the ranks",
                                   so_far == rlxSuccess ? make_routes(team, NULL) : so_far);

    int *parts;
    rlx_domains *domains = NULL;
    const rlx_placement *p = &team->placement;
    RLX_TRY(rlx_bootstrap_agree(b, "listing the ranks", so_far));
    RLX_TRY(rlx_bootstrap_allgather(b, p->parts, sizeof p->parts, &parts));
    rlxResult_t result = rlx_bootstrap_allgather(b, p->domains, sizeof p->domains, &domains);
    if (result == rlxSuccess)
        result = make_routes(team, parts);
    if (result == rlxSuccess)
        rlx_layout_set_domains(&team->routes[rlxMemHost], (const rlx_domains *)domains);
    free(parts);
    free(domains);
    return rlx_bootstrap_agree(b, "ordering the ranks", result);
}

rlxResult_t rlx_team_open(rlx_team *team, rlx_bootstrap *b, const rlx_settings *settings,
                          int64_t gpu_pci)
{
    rank_info mine = {rlx_node_key(settings), rlx_machine_key(), rlx_process_token(),
                      .at = rlx_affinity_here(gpu_pci)},
              *infos;
    mine.is_narrow = rlx_affinity_is_narrow(&mine.at);
    gethostname(mine.host.text, sizeof mine.host.text - 1);
    rlx_settings_share(settings, &mine.settings);

    *team = (rlx_team){.rank = b->rank, .nranks = b->nranks};
    RLX_TRY(rlx_bootstrap_agree(b, "init", rlx_random(&mine.random, sizeof mine.random)));
    RLX_TRY(rlx_bootstrap_allgather(b, &mine, sizeof mine, &infos));
    rlxResult_t result = rlxSuccess;
    for (int rank = 1; rank < b->nranks && result == rlxSuccess; rank++)
        result = rlx_settings_compare(&infos->settings, rlx_bootstrap_name(b, 0),
                                      &infos[rank].settings, rlx_bootstrap_name(b, rank));
    if (result == rlxSuccess)
        result = agree_on_routes(team, b, infos, read_all(team, infos, settings));
    free(infos);
    return result;
}

void rlx_team_close(rlx_team *team)
{
    rlx_layout_free(&team->layout);
    rlx_layout_free(&team->routes[rlxMemHost]);
    rlx_layout_free(&team->routes[rlxMemDevice]);
    free(team->hosts);
    free(team->processes);
}
