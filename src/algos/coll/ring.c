/* Ring: each rank receives only from the one before it and sends only to the one after. Its
 * all-reduce is the bandwidth-optimal one of Patarasuk and Yuan (2009), for large messages.
 *
 * In a lap, a rank sends m (n - 1) / n bytes in n - 1 hops; all-reduce takes two laps. The ring
 * goes node by node, so a node's port carries one flow. Broadcast and reduce use a pipelined chain
 * that starts or ends at the root: n - 1 hops, and m bytes on each link.
 *
 * Cables between the nodes carry both directions at once, so there half of an all-reduce goes round
 * each way. */
#include "algos/coll/algorithm.h"

#include <math.h>

/* A rank's view of one way round the ring. */
typedef struct {
    rlx_place at;
    int way;         /* 1 or -1 */
    int first_chunk; /* that of rank 0 */
} ring;

static int behind(ring r, int distance)
{
    const rlx_layout *l = r.at.layout;
    return l->order[wrap(l->position[r.at.me] - r.way * distance, r.at.n)];
}

static int chunk(ring r, int distance) { return r.first_chunk + behind(r, distance); }
static rlx_end before(ring r) { return peer(behind(r, 1)); }
static rlx_end after(ring r) { return peer(behind(r, -1)); }

/* Each chunk starts one rank past its owner and gathers contributions on its way there. */
static void reduce_lap(rlx_builder *b, ring r, rlx_end result_also_to)
{
    step(b, chunk(r, 1), SRC(RLX_INPUT), DST(after(r)));
    for (int i = 2; i < r.at.n; i++)
        step(b, chunk(r, i), SRC(raw_if(i == 2, before(r)), RLX_INPUT), DST(after(r)));
    final_step(b, chunk(r, 0), SRC(raw_if(r.at.n == 2, before(r)), RLX_INPUT),
               DST(RLX_OUTPUT, result_also_to));
}

/* The other ranks' chunks pass by, each as far as the rank before its owner. */
static void gather_lap(rlx_builder *b, ring r)
{
    for (int i = 1; i < r.at.n; i++)
        step(b, chunk(r, i), SRC(before(r)), DST(RLX_OUTPUT, i < r.at.n - 1 ? after(r) : NOWHERE));
}

static void allreduce(rlx_builder *b, rlx_place at)
{
    const int ways = at.layout->wiring.cabled ? 2 : 1;
    rlx_build_shape(b, ways * at.n, RLX_LINK_MAIN, 0);
    for (int i = 0; i < ways; i++) {
        const ring r = {at, i ? -1 : 1, i * at.n};
        reduce_lap(b, r, after(r));
        gather_lap(b, r);
        rlx_build_lane(b);
    }
}

static void reducescatter(rlx_builder *b, rlx_place at)
{
    rlx_build_shape(b, at.n, RLX_LINK_MAIN, 0);
    reduce_lap(b, (ring){at, 1, 0}, NOWHERE);
}

static void allgather(rlx_builder *b, rlx_place at)
{
    const ring r = {at, 1, 0};
    rlx_build_shape(b, at.n, RLX_LINK_MAIN, 0);
    step(b, at.me, SRC(RLX_INPUT), DST(RLX_OUTPUT, after(r)));
    gather_lap(b, r);
}

typedef struct {
    int position;
    rlx_end before, after; /* NOWHERE at the ends */
} chain_link;

/* The ring, cut open beside the root's node. That node's ranks are rotated so that the root is at
 * the end of the chain, which then enters no node twice. */
static chain_link chain_from(rlx_place at, bool root_is_last)
{
    const rlx_layout *l = at.layout;
    const int node = l->node_of[at.root], size = rlx_layout_size(l, node);
    const int rotation = rlx_layout_local(l, at.root) + root_is_last;
    const int index = rlx_layout_together(l, at.me, at.root)
                          ? wrap(rlx_layout_local(l, at.me) - rotation, size)
                          : wrap(l->position[at.me] - l->first[node], at.n);
    rlx_end ends[2];
    for (int side = 0; side < 2; side++) {
        const int i = wrap(side ? index + 1 : index - 1, at.n);
        ends[side] =
            peer(l->order[(l->first[node] + (i < size ? (i + rotation) % size : i)) % at.n]);
    }
    const int position = root_is_last ? wrap(index - size, at.n) : index;
    return (chain_link){position, position > 0 ? ends[0] : NOWHERE,
                        position < at.n - 1 ? ends[1] : NOWHERE};
}

static void broadcast(rlx_builder *b, rlx_place at)
{
    const chain_link c = chain_from(at, false);
    step(b, 0, SRC(at.me == at.root ? RLX_INPUT : c.before), DST(RLX_OUTPUT, c.after));
}

static void reduce(rlx_builder *b, rlx_place at)
{
    const chain_link c = chain_from(at, true);
    const rlx_end so_far = raw_if(c.position == 1, c.before);
    if (at.me == at.root)
        final_step(b, 0, SRC(so_far, RLX_INPUT), DST(RLX_OUTPUT));
    else
        step(b, 0, SRC(so_far, RLX_INPUT), DST(c.after));
}

/* A rank that is alone on its node has both of its links on the network. */
static double net_links(rlx_problem p) { return p.nodes == 1 ? 0 : p.fewest == 1 ? 2 : 1; }

static rlx_load laps(rlx_problem p, double count, double ways, bool reduces)
{
    const double hops = count * (p.n - 1), sent = hops * p.bytes / p.n, each = p.bytes / p.n / ways;
    return (rlx_load){
        .hops = hops,
        .net_hops = p.nodes > 1 ? fmin(hops, count * p.nodes) : 0,
        .hop_bytes = each,
        .messages = 2 * ways * hops,
        .bytes = 2 * sent,
        .net_messages = net_links(p) * ways * hops,
        .net_peers = p.nodes > 1 ? ways : 0,
        .net_bytes = p.nodes > 1 ? sent : 0,
        .cable_bytes = p.nodes > 1 ? sent / ways : 0,
        .reduced = reduces ? 2 * sent / count : 0,
        .all = rlx_sends_of(ways * hops * p.n, each),
        .all_net = rlx_sends_of(p.nodes > 1 ? ways * hops * p.nodes : 0, each),
        .in_step = hops,
        .in_ring = true,
    };
}

static rlx_load chain(rlx_problem p, bool reduces)
{
    const double links = p.n > 2 ? 2 : 1;
    return (rlx_load){
        .hops = p.n - 1,
        .net_hops = p.nodes - 1,
        .hop_bytes = p.bytes,
        .messages = links,
        .bytes = links * p.bytes,
        .net_messages = fmin(net_links(p), p.nodes - 1),
        .net_peers = p.nodes > 1,
        .net_bytes = p.nodes > 1 ? p.bytes : 0,
        .cable_bytes = p.nodes > 1 ? p.bytes : 0,
        .reduced = reduces ? 2 * p.bytes : 0,
        .all = rlx_sends_of(p.n - 1, p.bytes),
        .all_net = rlx_sends_of(p.nodes - 1, p.bytes),
        .in_ring = true,
    };
}

static rlx_load allreduce_load(rlx_problem p) { return laps(p, 2, p.cabled ? 2 : 1, true); }
static rlx_load reducescatter_load(rlx_problem p) { return laps(p, 1, 1, true); }
static rlx_load allgather_load(rlx_problem p) { return laps(p, 1, 1, false); }
static rlx_load broadcast_load(rlx_problem p) { return chain(p, false); }
static rlx_load reduce_load(rlx_problem p) { return chain(p, true); }

const rlx_algorithm rlx_ring = {
    "ring",
    {
        [rlxCollAllReduce] = {allreduce, .load = allreduce_load},
        [rlxCollReduce] = {reduce, .load = reduce_load},
        [rlxCollBroadcast] = {broadcast, .load = broadcast_load},
        [rlxCollAllGather] = {allgather, .load = allgather_load},
        [rlxCollReduceScatter] = {reducescatter, .load = reducescatter_load},
    },
};
