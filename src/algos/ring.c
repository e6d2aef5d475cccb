/* Ring: each rank hears only from the one before it and sends only to the one after.
 *
 * A lap takes n - 1 hops. No link carries a byte twice, and a node's port carries one flow, so it
 * is for large messages. Broadcast and reduce use the ring as a chain that starts or ends at the
 * root. */
#include "algos/algorithm.h"

static rlx_end before(rlx_place at) { return peer(wrap(at.me - 1, at.n)); }
static rlx_end after(rlx_place at) { return peer(wrap(at.me + 1, at.n)); }

/* Each chunk starts one rank past its owner and gathers contributions on its way there. */
static void collect(rlx_builder *b, rlx_place at, rlx_end result_also_to)
{
    step(b, wrap(at.me - 1, at.n), SRC(RLX_INPUT), DST(after(at)));
    for (int i = 2; i < at.n; i++)
        step(b, wrap(at.me - i, at.n), SRC(raw_if(i == 2, before(at)), RLX_INPUT), DST(after(at)));
    final_step(b, at.me, SRC(raw_if(at.n == 2, before(at)), RLX_INPUT),
               DST(RLX_OUTPUT, result_also_to));
}

/* The other ranks' chunks pass by, each as far as the rank before its owner. */
static void hand_on(rlx_builder *b, rlx_place at)
{
    for (int i = 1; i < at.n; i++)
        step(b, wrap(at.me - i, at.n), SRC(before(at)),
             DST(RLX_OUTPUT, i < at.n - 1 ? after(at) : NOWHERE));
}

static void allreduce(rlx_builder *b, rlx_place at)
{
    rlx_build_shape(b, at.n, RLX_LINK_MAIN, 0);
    collect(b, at, after(at));
    hand_on(b, at);
}

static void reducescatter(rlx_builder *b, rlx_place at)
{
    rlx_build_shape(b, at.n, RLX_LINK_MAIN, 0);
    collect(b, at, NOWHERE);
}

static void allgather(rlx_builder *b, rlx_place at)
{
    rlx_build_shape(b, at.n, RLX_LINK_MAIN, 0);
    step(b, at.me, SRC(RLX_INPUT), DST(RLX_OUTPUT, after(at)));
    hand_on(b, at);
}

static void broadcast(rlx_builder *b, rlx_place at)
{
    const int position = wrap(at.me - at.root, at.n);
    step(b, 0, SRC(position == 0 ? RLX_INPUT : before(at)),
         DST(RLX_OUTPUT, position < at.n - 1 ? after(at) : NOWHERE));
}

static void reduce(rlx_builder *b, rlx_place at)
{
    const int position = wrap(at.me - at.root - 1, at.n);
    const rlx_end so_far = position == 0 ? NOWHERE : raw_if(position == 1, before(at));
    if (at.me == at.root)
        final_step(b, 0, SRC(so_far, RLX_INPUT), DST(RLX_OUTPUT));
    else
        step(b, 0, SRC(so_far, RLX_INPUT), DST(after(at)));
}

static rlx_load laps(rlx_problem p, double count, bool reduces)
{
    const double hops = count * (p.n - 1), sent = hops * p.bytes / p.n;
    return (rlx_load){
        .hops = hops,
        .net_hops = count * (p.nodes - 1),
        .hop_bytes = p.bytes / p.n,
        .messages = 2 * hops,
        .bytes = 2 * sent,
        .net_peers = p.nodes > 1,
        .net_bytes = p.nodes > 1 ? sent : 0,
        .reduced = reduces ? 2 * sent / count : 0,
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
        .net_peers = p.nodes > 1,
        .net_bytes = p.nodes > 1 ? p.bytes : 0,
        .reduced = reduces ? 2 * p.bytes : 0,
    };
}

static rlx_load allreduce_load(rlx_problem p) { return laps(p, 2, true); }
static rlx_load reducescatter_load(rlx_problem p) { return laps(p, 1, true); }
static rlx_load allgather_load(rlx_problem p) { return laps(p, 1, false); }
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
