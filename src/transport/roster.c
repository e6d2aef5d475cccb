#include "transport/roster.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct {
    uint64_t node, machine, process;
    uint64_t has_gpu;
    uint64_t random;
    rlx_host_name host;
    cpu_set_t cores;
    rlx_shared_settings settings;
} card;

typedef struct {
    int ranks;
    cpu_set_t cores;
} crowd;

static void join_crowd(crowd *c, const card *member)
{
    c->ranks++;
    CPU_OR(&c->cores, &c->cores, &member->cores);
}

/* A machine with more cores than a cpu_set_t has shows none. */
static int ranks_per_core(const crowd *c)
{
    return CPU_COUNT(&c->cores) ? (int)rlx_div_up(c->ranks, CPU_COUNT(&c->cores)) : 1;
}

static rlxResult_t read_node(rlx_roster *roster, const card *cards, int node)
{
    const rlx_layout *layout = &roster->layout;
    crowd ranks = {0};
    roster->hosts[node] = cards[rlx_layout_rank(layout, node, 0)].host;
    roster->hosts[node].text[sizeof(rlx_host_name) - 1] = '\0';
    for (int i = 0; i < rlx_layout_size(layout, node); i++)
        join_crowd(&ranks, &cards[rlx_layout_rank(layout, node, i)]);
    roster->crowding = (int)rlx_max(roster->crowding, ranks_per_core(&ranks));
    if (ranks.ranks > RLX_MAX_NODE_RANKS)
        return RLX_REFUSE_AS(rlxErrorTopology,
                             "%s has %d ranks of one communicator, and the limit for a node is %d",
                             roster->hosts[node].text, ranks.ranks, RLX_MAX_NODE_RANKS);
    return rlxSuccess;
}

static rlxResult_t read_cards(rlx_roster *roster, const card *cards)
{
    uint64_t *keys = roster->processes = malloc(roster->nranks * sizeof *keys);
    if (!keys)
        return RLX_NO_MEMORY("the list of ranks");
    for (int rank = 0; rank < roster->nranks; rank++)
        keys[rank] = cards[rank].node;
    RLX_TRY(rlx_layout_make(&roster->layout, roster->nranks, keys));
    roster->hosts = malloc(roster->layout.nodes * sizeof *roster->hosts);
    if (!roster->hosts)
        return RLX_NO_MEMORY("the list of nodes");
    for (int node = 0; node < roster->layout.nodes; node++)
        RLX_TRY(read_node(roster, cards, node));

    crowd machine = {0};
    roster->identity = cards->random;
    roster->all_have_gpus = true;
    for (int rank = 0; rank < roster->nranks; rank++) {
        const card *c = &cards[rank];
        roster->processes[rank] = c->process;
        roster->all_have_gpus &= c->has_gpu != 0;
        if (c->machine == cards[roster->rank].machine)
            join_crowd(&machine, c);
    }
    roster->shares_cores = ranks_per_core(&machine) > 1;
    return rlxSuccess;
}

rlxResult_t rlx_roster_open(rlx_roster *roster, rlx_bootstrap *b, const rlx_settings *settings,
                            bool has_gpu)
{
    card mine = {rlx_node_key(settings), rlx_machine_key(), rlx_process_token(),
                 .has_gpu = has_gpu},
         *cards;
    gethostname(mine.host.text, sizeof mine.host.text - 1);
    sched_getaffinity(0, sizeof mine.cores, &mine.cores);
    rlx_settings_share(settings, &mine.settings);

    *roster = (rlx_roster){.rank = b->rank, .nranks = b->nranks};
    RLX_TRY(rlx_bootstrap_agree(b, "init", rlx_random(&mine.random, sizeof mine.random)));
    RLX_TRY(rlx_bootstrap_allgather(b, &mine, sizeof mine, &cards));
    rlxResult_t result = rlxSuccess;
    for (int rank = 1; rank < b->nranks && result == rlxSuccess; rank++)
        result = rlx_settings_compare(&cards->settings, 0, &cards[rank].settings, rank);
    if (result == rlxSuccess)
        result = rlx_bootstrap_agree(b, "listing the ranks", read_cards(roster, cards));
    free(cards);
    return result;
}

void rlx_roster_close(rlx_roster *roster)
{
    rlx_layout_free(&roster->layout);
    free(roster->hosts);
    free(roster->processes);
}
