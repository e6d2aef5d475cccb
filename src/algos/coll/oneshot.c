/* One-shot, as GPU libraries call it: every rank sends its whole input to every other, and each
 * reduces all of them. It takes one hop, but a rank sends m (n - 1) bytes, so it is for small m. */
#include "algos/coll/algorithm.h"

static void allreduce(rlx_builder *b, rlx_place at)
{
    (void)at;
    rlx_build_shape(b, 1, RLX_LINK_MAIN, RLX_SCHEDULE_OVERWRITES | RLX_SCHEDULE_ALL_PAIRS);

    rlx_build_begin(b, 0, 1);
    rlx_build_source(b, RLX_INPUT);
    rlx_build_to_all(b);
    rlx_build_end(b, 0);

    rlx_build_begin(b, 0, 1);
    rlx_build_from_all(b);
    rlx_build_destination(b, RLX_OUTPUT);
    rlx_build_end(b, RLX_STEP_FINAL);
}

/* Two ranks exchange as many bytes in any algorithm. In a short message, this one's longer
 * reduction hides behind that. In a long one, halves are faster, most of all on symmetric buffers.
 */
#define SHORT_BYTES 16384

static rlx_load allreduce_load(rlx_problem p)
{
    return (rlx_load){
        .hops = 1,
        .net_hops = p.nodes > 1,
        .hop_bytes = p.bytes,
        .messages = 2 * (p.n - 1),
        .bytes = 2 * (p.n - 1) * p.bytes,
        .peers = p.most - 1,
        .net_messages = 2 * (p.n - p.fewest),
        .net_peers = p.nodes - 1,
        .net_bytes = p.most * (p.n - p.most) * p.bytes,
        .all = rlx_sends_of(p.n * (p.n - 1), p.bytes),
        .all_net = rlx_sends_of(p.n * p.remote, p.bytes),
        .all_pairs = true,
        .reduced = p.n > 2                 ? p.n * p.bytes
                   : p.bytes < SHORT_BYTES ? 0
                                           : 8 * p.bytes,
    };
}

const rlx_algorithm rlx_oneshot = {
    "oneshot",
    {[rlxCollAllReduce] = {allreduce, allreduce_load, .rank_order = true, .max_ranks = 64,
                           .kernel = RLX_KERNEL_ONE_SHOT}},
};
