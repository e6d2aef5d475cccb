/* Trees: log n hops, for small messages on many ranks.
 *
 * All-reduce uses the double binary tree of Sanders, Speck and Träff: half of the message goes up
 * and down each of two trees, and a rank that is inside one is a leaf of the other, so all ranks
 * send about as much. Broadcast and reduce use one binary tree. Gather and scatter use a binomial
 * tree, and move a subtree's blocks as one message. */
#include "algos/algorithm.h"
#include "algos/halves.h"

#include <math.h>

/* A rank's neighbours in a binary tree; NOWHERE for those it lacks. */
typedef struct {
    rlx_end parent;
    rlx_end child[2];
    bool child_is_leaf[2];
} family;

/* Nodes 1 to n in order: the more zeros a number ends in, the higher it stands, so the odd ones
 * are the leaves and a subtree is a run of neighbours. Returns 0 for no child. */
static int child_of(int node, int side, int n)
{
    for (int reach = (node & -node) / 2; reach > 0; reach /= 2) {
        const int child = side ? node + reach : node - reach;
        if (child <= n)
            return child;
    }
    return 0;
}

/* Node k is rank k - 1 + shift. */
static family in_order_family(rlx_place at, int shift, rlx_link_class links)
{
    const int me = wrap(at.me - shift, at.n) + 1;
    family f = {.parent = NOWHERE, .child = {NOWHERE, NOWHERE}};

    int node = 1;
    while (2 * node <= at.n)
        node *= 2;
    for (; node != me; node = child_of(node, me > node, at.n))
        f.parent = rlx_link_end(wrap(node - 1 + shift, at.n), links);
    for (int side = 0; side < 2; side++) {
        const int child = child_of(me, side, at.n);
        if (child)
            f.child[side] = rlx_link_end(wrap(child - 1 + shift, at.n), links);
        f.child_is_leaf[side] = child % 2;
    }
    return f;
}

/* The same tree, turned so that the call's root is at its top. */
static family rooted_family(rlx_place at)
{
    int top = 1;
    while (2 * top <= at.n)
        top *= 2;
    return in_order_family(at, at.root - (top - 1), RLX_LINK_MAIN);
}

static void reduce_up(rlx_builder *b, int chunk, family f, rlx_ends result)
{
    const rlx_ends src = SRC(raw_if(f.child_is_leaf[0], f.child[0]), RLX_INPUT,
                             raw_if(f.child_is_leaf[1], f.child[1]));
    if (f.parent == NOWHERE)
        final_step(b, chunk, src, result);
    else
        step(b, chunk, src, DST(f.parent));
}

static void allreduce(rlx_builder *b, rlx_place at)
{
    rlx_build_shape(b, 2, RLX_LINK_TWIN, 0);
    for (int half = 0; half < 2; half++) {
        const family f = in_order_family(at, half, half ? RLX_LINK_TWIN : RLX_LINK_MAIN);
        const rlx_ends down = DST(RLX_OUTPUT, f.child[0], f.child[1]);
        reduce_up(b, half, f, down);
        rlx_build_lane(b);
        if (f.parent != NOWHERE)
            step(b, half, SRC(f.parent), down);
        rlx_build_lane(b);
    }
}

static void reduce(rlx_builder *b, rlx_place at)
{
    reduce_up(b, 0, rooted_family(at), DST(RLX_OUTPUT));
}

static void broadcast(rlx_builder *b, rlx_place at)
{
    const family f = rooted_family(at);
    step(b, 0, SRC(f.parent == NOWHERE ? RLX_INPUT : f.parent),
         DST(RLX_OUTPUT, f.child[0], f.child[1]));
}

/* At each cut, the rank that leads a run hands the half it is not in to that half's first rank. */
typedef struct {
    int parent; /* -1 at the root */
    rlx_run subtree;
    int nchildren;
    rlx_run children[RLX_MAX_CUTS]; /* the widest first */
} binomial;

static binomial binomial_family(rlx_place at)
{
    rlx_halves cuts[RLX_MAX_CUTS];
    binomial f = {.parent = -1, .subtree = {0, at.n}};
    const int count = rlx_cut_in_halves(at.me, at.n, cuts);
    int leader = at.root;

    for (int i = 0; i < count; i++) {
        if (leader == at.me) {
            f.children[f.nchildren++] = cuts[i].other;
        } else if (!rlx_run_has(cuts[i].mine, leader)) {
            f.parent = leader;
            f.subtree = cuts[i].mine;
            leader = cuts[i].mine.first;
        }
    }
    return f;
}

static void move_run(rlx_builder *b, rlx_run run, rlx_end from, rlx_end to)
{
    rlx_build_step(b, run.first, run.count, SRC(from), DST(to), 0);
}

static void gather(rlx_builder *b, rlx_place at)
{
    const binomial f = binomial_family(at);
    const rlx_end store = f.parent < 0 ? RLX_OUTPUT : f.nchildren ? RLX_SCRATCH : peer(f.parent);

    rlx_build_shape(b, at.n, RLX_LINK_MAIN, RLX_SCHEDULE_WHOLE);
    step(b, at.me, SRC(RLX_INPUT), DST(store));
    for (int i = f.nchildren - 1; i >= 0; i--)
        move_run(b, f.children[i], peer(f.children[i].first), store);
    if (store == RLX_SCRATCH)
        move_run(b, f.subtree, store, peer(f.parent));
}

static void scatter(rlx_builder *b, rlx_place at)
{
    const binomial f = binomial_family(at);
    const rlx_end store = f.parent < 0 ? RLX_INPUT : f.nchildren ? RLX_SCRATCH : peer(f.parent);

    rlx_build_shape(b, at.n, RLX_LINK_MAIN, RLX_SCHEDULE_WHOLE);
    if (store == RLX_SCRATCH)
        move_run(b, f.subtree, peer(f.parent), store);
    for (int i = 0; i < f.nchildren; i++)
        move_run(b, f.children[i], store, peer(f.children[i].first));
    step(b, at.me, SRC(store), DST(RLX_OUTPUT));
}

static rlx_load broadcast_load(rlx_problem p)
{
    const double links = fmin(3, p.n - 1);
    return (rlx_load){
        .hops = floor(log2(p.n)),
        .net_hops = fmin(floor(log2(p.n)), ceil(log2(p.nodes))),
        .hop_bytes = p.bytes,
        .messages = links,
        .bytes = links * p.bytes,
        .net_peers = fmin(2, p.nodes - 1),
        .net_bytes = fmin(2, p.nodes - 1) * p.bytes,
    };
}

static rlx_load reduce_load(rlx_problem p)
{
    rlx_load load = broadcast_load(p);
    load.reduced = fmin(3, p.n) * p.bytes;
    return load;
}

static rlx_load allreduce_load(rlx_problem p)
{
    const rlx_load up = reduce_load(p);
    const double links = up.messages + 1; /* inside one tree, and a leaf of the other */
    return (rlx_load){
        .hops = 2 * up.hops,
        .net_hops = 2 * up.net_hops,
        .hop_bytes = p.bytes / 2,
        .messages = 2 * links,
        .bytes = links * p.bytes,
        .net_peers = 2 * up.net_peers,
        .net_bytes = p.nodes > 1 ? 2 * p.bytes : 0,
        .reduced = up.reduced / 2,
    };
}

static rlx_load blocks_load(rlx_problem p)
{
    const double hops = ceil(log2(p.n)), moved = p.bytes * (p.n - 1) / p.n;
    return (rlx_load){
        .hops = hops,
        .net_hops = ceil(log2(p.nodes)),
        .hop_bytes = moved / hops,
        .messages = hops,
        .bytes = moved,
        .net_peers = ceil(log2(p.nodes)),
        .net_bytes = p.bytes * (p.nodes - 1) / p.nodes,
    };
}

const rlx_algorithm rlx_tree = {
    "tree",
    {
        [rlxCollAllReduce] = {allreduce, .load = allreduce_load},
        [rlxCollReduce] = {reduce, .load = reduce_load},
        [rlxCollBroadcast] = {broadcast, .load = broadcast_load},
        [rlxCollGather] = {gather, blocks_load, .whole = true},
        [rlxCollScatter] = {scatter, blocks_load, .whole = true},
    },
};
