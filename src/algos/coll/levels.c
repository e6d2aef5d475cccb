/* Two algorithms for a node of many cores, with a level for each shared cache, NUMA node and
 * socket. A group of one level joins up to 8 groups of the level below, all from one such domain.
 * Data is reduced in a group before it leaves that, and enters a group once, which is the least
 * that can cross each boundary. A rank talks to at most 7 others on each level.
 *
 * Leaders: one rank acts for each group, as in XHC (Katevenis, Ploumidis and Marazakis, 2022). With
 * L levels that takes L hops each way, so it is for small messages.
 *
 * Multilevel: each chunk has other leaders, so that an all-reduce is a reduce-scatter on each level
 * and then an all-gather on each. A rank sends m (n - 1) / n bytes each way, as in a ring.
 *
 * A chunk's number has a digit for each level, which picks the member that acts for a group. On a
 * level, ranks take the chunks in windows of one for each member, and all take the windows in the
 * same order. So a link has at most two chunks in it, and sending before receiving is safe. */
#include "algos/coll/algorithm.h"

#include <math.h>

#define MAX_RANKS 1024
#define WIDEST RLX_MAX_ENDS
#define MAX_LEVELS (4 * (RLX_DOMAINS + 2)) /* four levels of the widest groups hold all ranks */
#define APART UINT8_MAX

/* Ranks are known here by their positions in the layout's order. */
typedef struct {
    int first, end;
} group;

/* What the chunks are. Among ranks' blocks, a number whose digits lead to no rank is unused. */
typedef enum { WHOLE, PARTS, BLOCKS } division;

typedef struct {
    const rlx_layout *layout;
    division chunks;
    int levels, nchunks;
    int root;                  /* it leads all of its groups; -1 for none */
    uint8_t joined[MAX_RANKS]; /* the level on which a rank's group joins that of the one before */
    struct {
        int most, fewest; /* members in a group */
        int radix, below; /* of this level's digit, and the product of the lower ones */
        int domain;       /* that its groups keep within */
    } level[MAX_LEVELS];
} hierarchy;

/* The domains go on past the layout's own, to the node and to the job. */
enum { NODE = RLX_DOMAINS, JOB };

static bool starts_domain(const rlx_layout *l, int position, int domain)
{
    const int rank = l->order[position], before = l->order[position - 1];
    if (domain == JOB || !rlx_layout_together(l, rank, before))
        return domain != JOB;
    for (; domain < NODE; domain++)
        if (l->domains[rank][domain] != l->domains[before][domain])
            return true;
    return false;
}

/* Joins the groups in each such domain into as few as it can, of about one size. Returns whether
 * any domain had several. */
static bool add_level(hierarchy *h, int domain)
{
    const int n = h->layout->nranks;
    int most = 1, fewest = WIDEST;
    for (int first = 0, end; first < n; first = end) {
        int members = 1;
        for (end = first + 1; end < n && !starts_domain(h->layout, end, domain); end++)
            members += h->joined[end] == APART;
        const int groups = (int)rlx_div_up(members, WIDEST);
        for (int i = first + 1, member = 1; i < end; i++) {
            if (h->joined[i] != APART)
                continue;
            if (member * groups / members == (member - 1) * groups / members)
                h->joined[i] = h->levels;
            member++;
        }
        most = (int)rlx_max(most, rlx_div_up(members, groups));
        fewest = (int)rlx_min(fewest, members / groups);
    }
    if (most == 1)
        return false;
    h->level[h->levels].most = most;
    h->level[h->levels].fewest = fewest;
    h->level[h->levels++].domain = domain;
    return true;
}

/* Very uneven groups would multiply the parts, so the highest levels may keep one leader. */
static void find_hierarchy(hierarchy *h, const rlx_layout *layout, int root, division chunks)
{
    *h = (hierarchy){layout, chunks, .nchunks = 1, .root = root < 0 ? -1 : layout->position[root]};
    for (int i = 0; i < layout->nranks; i++)
        h->joined[i] = APART;
    for (int domain = 0; domain <= JOB; domain++)
        while (add_level(h, domain))
            continue;
    for (int i = 0; i < h->levels; i++) {
        const bool fits = chunks == BLOCKS ||
                          (chunks == PARTS && h->nchunks * h->level[i].most <= 2 * layout->nranks);
        h->level[i].below = h->nchunks;
        h->nchunks *= h->level[i].radix = fits ? h->level[i].most : 1;
    }
}

static group group_of(const hierarchy *h, int position, int level)
{
    group g = {position, position + 1};
    while (g.first > 0 && h->joined[g.first] <= level)
        g.first--;
    while (g.end < h->layout->nranks && h->joined[g.end] <= level)
        g.end++;
    return g;
}

static bool has(group g, int position) { return g.first <= position && position < g.end; }

/* Lists a group's members, starting with the one that has the root. Returns their count. */
static int list_members(const hierarchy *h, group g, int level, group members[WIDEST])
{
    const int start = group_of(h, has(g, h->root) ? h->root : g.first, level - 1).first;
    int count = 0, at = start;
    do {
        members[count] = group_of(h, at, level - 1);
        at = members[count].end < g.end ? members[count].end : g.first;
        count++;
    } while (at != start);
    return count;
}

static int digit_of(const hierarchy *h, int number, int level)
{
    return number / h->level[level].below % h->level[level].radix;
}

/* The rank that acts for a member of a group on `level`. Unless `wraps`, a digit that is beyond its
 * group gives -1. */
static int leader_of(const hierarchy *h, group g, int level, int number, bool wraps)
{
    while (level-- > 0) {
        group members[WIDEST];
        const int count = list_members(h, g, level, members), digit = digit_of(h, number, level);
        if (digit >= count && !wraps)
            return -1;
        g = members[digit % count];
    }
    return g.first;
}

static int chunk_of(const hierarchy *h, int number)
{
    if (h->chunks != BLOCKS)
        return number;
    const int owner = leader_of(h, (group){0, h->layout->nranks}, h->levels, number, false);
    return owner < 0 ? -1 : h->layout->order[owner];
}

/* The ranks that meet in a window, by member. */
typedef struct {
    int members, own;
    int chunks[WIDEST];    /* that it collects or hands out; -1 for none */
    rlx_end links[WIDEST]; /* NOWHERE for this rank */
    bool is_raw[WIDEST];   /* the member is one rank, which still has just its input */
    bool is_top, is_root;
} window;

/* `store` is where a rank keeps partial results. On the top level, the result may go back down. */
static void go_up(rlx_builder *b, const window *w, rlx_end store, bool shares)
{
    const rlx_end held = w->is_raw[w->own] ? RLX_INPUT : store;
    for (int i = 1; i < w->members; i++) {
        const int to = (w->own + i) % w->members;
        if (w->chunks[to] >= 0)
            step(b, w->chunks[to], SRC(held), DST(w->links[to]));
    }
    if (w->chunks[w->own] < 0)
        return;
    rlx_build_begin(b, w->chunks[w->own], 1);
    for (int i = 0; i < w->members; i++)
        rlx_build_source(b, i == w->own ? held : raw_if(w->is_raw[i], w->links[i]));
    rlx_build_destination(b, w->is_top ? RLX_OUTPUT : store);
    for (int i = 0; w->is_top && shares && i < w->members; i++)
        rlx_build_destination(b, w->links[i]);
    rlx_build_end(b, w->is_top ? RLX_STEP_FINAL : 0);
}

static void receive_results(rlx_builder *b, const window *w)
{
    for (int i = 1; i < w->members; i++) {
        const int from = wrap(w->own - i, w->members);
        if (w->chunks[from] >= 0)
            step(b, w->chunks[from], SRC(w->links[from]), DST(RLX_OUTPUT));
    }
}

static void reduce_window(rlx_builder *b, const window *w) { go_up(b, w, RLX_SCRATCH, false); }

static void allreduce_window(rlx_builder *b, const window *w)
{
    go_up(b, w, RLX_OUTPUT, true);
    if (w->is_top)
        receive_results(b, w);
}

static void broadcast_window(rlx_builder *b, const window *w)
{
    if (w->chunks[w->own] >= 0)
        rlx_build_step(b, w->chunks[w->own], 1, SRC(w->is_root ? RLX_INPUT : RLX_OUTPUT),
                       (rlx_ends){w->links, w->members}, 0);
    receive_results(b, w);
}

/* Describes each window of a level that this rank has a part in. */
static void take_level(rlx_builder *b, const hierarchy *h, int me, int level,
                       void (*describe)(rlx_builder *, const window *))
{
    const int position = h->layout->position[me];
    const int radix = h->level[level].radix, below = h->level[level].below;
    group members[WIDEST];
    window w = {.members = list_members(h, group_of(h, position, level), level, members),
                .is_top = level == h->levels - 1,
                .is_root = position == h->root};
    while (w.own < w.members - 1 && !has(members[w.own], position))
        w.own++;

    for (int number = 0; w.members > 1 && number < h->nchunks; number++) {
        const int digit = digit_of(h, number, level);
        if (digit % w.members || leader_of(h, members[w.own], level, number, true) != position)
            continue;
        for (int i = 0; i < w.members; i++) {
            const int leader = h->layout->order[leader_of(h, members[i], level, number, true)];
            w.chunks[i] = digit + i < radix ? chunk_of(h, number + i * below) : -1;
            w.links[i] = i == w.own ? NOWHERE : peer(leader);
            w.is_raw[i] = members[i].end - members[i].first == 1;
        }
        describe(b, &w);
    }
}

static void allreduce(rlx_builder *b, rlx_place at, division chunks)
{
    hierarchy h;
    find_hierarchy(&h, at.layout, -1, chunks);
    rlx_build_shape(b, h.nchunks, RLX_LINK_MAIN, 0);
    for (int level = 0; level < h.levels; level++)
        take_level(b, &h, at.me, level, allreduce_window);
    for (int level = h.levels - 2; level >= 0; level--)
        take_level(b, &h, at.me, level, broadcast_window);
}

static void allreduce_by_leaders(rlx_builder *b, rlx_place at) { allreduce(b, at, WHOLE); }
static void allreduce_in_chunks(rlx_builder *b, rlx_place at) { allreduce(b, at, PARTS); }

/* Only the root has an output, so other leaders keep their partial results in scratch. */
static void reduce(rlx_builder *b, rlx_place at)
{
    hierarchy h;
    find_hierarchy(&h, at.layout, at.root, WHOLE);
    rlx_build_shape(b, 1, RLX_LINK_MAIN, RLX_SCHEDULE_WHOLE);
    for (int level = 0; level < h.levels; level++)
        take_level(b, &h, at.me, level, reduce_window);
}

static void broadcast(rlx_builder *b, rlx_place at)
{
    hierarchy h;
    find_hierarchy(&h, at.layout, at.root, WHOLE);
    for (int level = h.levels - 1; level >= 0; level--)
        take_level(b, &h, at.me, level, broadcast_window);
    if (at.me == at.root)
        step(b, 0, SRC(RLX_INPUT), DST(RLX_OUTPUT));
}

static void allgather(rlx_builder *b, rlx_place at)
{
    hierarchy h;
    find_hierarchy(&h, at.layout, -1, BLOCKS);
    rlx_build_shape(b, at.n, RLX_LINK_MAIN, 0);
    step(b, at.me, SRC(RLX_INPUT), DST(RLX_OUTPUT));
    for (int level = h.levels - 1; level >= 0; level--)
        take_level(b, &h, at.me, level, broadcast_window);
}

/* The busiest rank leads on every level, and takes what a smaller group cannot spread. */
static rlx_load levels_load(rlx_problem p, double phases, division chunks, bool reduces)
{
    hierarchy h;
    find_hierarchy(&h, p.layout, -1, chunks);
    const bool scatters = chunks != WHOLE;
    const double each = p.bytes / h.nchunks, remote = phases * (p.nodes - 1);
    rlx_load load = {.hop_bytes = each,
                     .net_bytes = scatters ? remote / p.nodes * p.bytes : 0,
                     .all = rlx_sends_of(phases * (p.n - 1) * h.nchunks, each),
                     .all_net = rlx_sends_of(remote * h.nchunks, each)};
    double held = h.nchunks;
    for (int i = 0; i < h.levels; i++) {
        const double radix = h.level[i].radix, others = h.level[i].most - 1;
        const double kept = held * ceil(radix / h.level[i].fewest) / radix;
        const double messages = phases * (held - kept + kept * others);
        const bool is_remote = h.level[i].domain == JOB;
        load.hops += phases * kept;
        load.messages += messages;
        load.reduced += reduces * kept * (others + 1) * each;
        load.near_bytes += h.level[i].domain == 0 ? messages * each : 0;
        load.net_hops += is_remote * phases * kept;
        load.net_messages += is_remote * messages;
        *(is_remote ? &load.net_peers : &load.peers) += others;
        if (is_remote && !scatters)
            load.net_bytes += others * p.bytes;
        held = kept;
    }
    load.bytes = load.messages * each;
    load.in_step = scatters ? load.hops : 0;
    return load;
}

static rlx_load allreduce_load(rlx_problem p) { return levels_load(p, 2, WHOLE, true); }
static rlx_load reduce_load(rlx_problem p) { return levels_load(p, 1, WHOLE, true); }
static rlx_load broadcast_load(rlx_problem p) { return levels_load(p, 1, WHOLE, false); }
static rlx_load chunks_load(rlx_problem p) { return levels_load(p, 2, PARTS, true); }

static rlx_load allgather_load(rlx_problem p) { return levels_load(p, 1, BLOCKS, false); }

#define IN_LEVELS .for_large_nodes = true, .max_ranks = MAX_RANKS

const rlx_algorithm rlx_leaders = {
    "leaders",
    {
        [rlxCollAllReduce] = {allreduce_by_leaders, allreduce_load, IN_LEVELS},
        [rlxCollReduce] = {reduce, reduce_load, .whole = true, IN_LEVELS},
        [rlxCollBroadcast] = {broadcast, broadcast_load, IN_LEVELS},
    },
};

const rlx_algorithm rlx_multilevel = {
    "multilevel",
    {
        [rlxCollAllReduce] = {allreduce_in_chunks, chunks_load, IN_LEVELS},
        [rlxCollAllGather] = {allgather, allgather_load, IN_LEVELS},
    },
};
