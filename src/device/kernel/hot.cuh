/* The loops that carry nearly all traffic: copies, and sums of float, half and bfloat16.
 *
 * A block has a multiprocessor to itself, so only its own loads in flight hide memory's latency.
 * These loops have no operator to choose, and spend the registers that this saves on loads. All
 * ends are aligned, and `end` is a whole number of packs. */
#ifndef RLX_DEVICE_KERNEL_HOT_CUH
#define RLX_DEVICE_KERNEL_HOT_CUH

#include "device/kernel/ends.cuh"

namespace rlx {

/* By each thread, before it uses any. tests/kernel/check_ptx.py counts them. */
constexpr int loads_in_flight = 8;

template <class F>
constexpr bool is_hot =
    std::is_same_v<F, Float32<float>> || std::is_same_v<F, Float16> || std::is_same_v<F, Bfloat16>;

RLX_DEVICE void copy_bulk(const Move &m, uint32_t end)
{
    RLX_NO_UNROLL
    for (uint32_t first = thread_index() * pack_bytes; first < end;
         first += loads_in_flight * thread_count() * pack_bytes) {
        Pack tile[loads_in_flight];
        load_tile(tile, m.ends[0].at, first, end);
        store_tile(m, tile, first, end);
    }
}

template <class F> RLX_DEVICE Pack negative_zeros()
{
    constexpr uint64_t signs = per_pack<F> == 4 ? 0x8000000080000000 : 0x8000800080008000;
    return {signs, signs};
}

template <class F, int Packs> struct Sum {
    static constexpr int count = Packs * per_pack<F>;
    float acc[count];

    /* Adding to -0 changes no value, not even +0. */
    RLX_DEVICE Sum()
    {
        RLX_UNROLL
        for (int i = 0; i < count; i++)
            acc[i] = -0.0F;
    }

    RLX_DEVICE void add(const Pack *packs)
    {
        RLX_UNROLL
        for (int i = 0; i < count; i++)
            acc[i] += element<F>(packs[i / per_pack<F>], i % per_pack<F>);
    }
};

/* Two sources at a time. */
template <class F> RLX_DEVICE void sum_bulk(const Move &m, uint32_t end)
{
    constexpr int packs = loads_in_flight / 2;
    const unsigned nsrc = m.step.nsrc;

    RLX_NO_UNROLL
    for (uint32_t first = thread_index() * pack_bytes; first < end;
         first += packs * thread_count() * pack_bytes) {
        Sum<F, packs> sum;
        Pack one[packs], other[packs];
        RLX_NO_UNROLL
        for (unsigned s = 0; s < nsrc; s += 2) {
            const Address one_at = m.ends[s].at, other_at = m.ends[s + 1].at;
            load_tile(one, one_at, first, end);
            load_tile(other, other_at, first, s + 1 < nsrc ? end : 0, negative_zeros<F>());
            sum.add(one);
            sum.add(other);
        }
        RLX_UNROLL
        for (int u = 0; u < packs; u++)
            one[u] = pack_of<F>(sum.acc + u * per_pack<F>);
        store_tile(m, one, first, end);
    }
}

/* A small message's time is its round trips to memory, so this asks all sources at once. Returns
 * false if it gave up waiting for a packet. */
template <class F> RLX_DEVICE bool sum_packets(const Move &m, uint32_t end, const rlx_gpu_rank &me)
{
    const unsigned nsrc = m.step.nsrc;

    RLX_NO_UNROLL
    for (uint32_t offset = thread_index() * pack_bytes; offset < end;
         offset += thread_count() * pack_bytes) {
        Sum<F, 1> sum;
        Fetch fetches[RLX_MAX_ENDS];
        RLX_UNROLL
        for (unsigned s = 0; s < RLX_MAX_ENDS; s++)
            fetches[s].begin_if(s < nsrc, m.ends[s < nsrc ? s : 0], offset);
        RLX_UNROLL
        for (unsigned s = 0; s < RLX_MAX_ENDS; s++) {
            if (s >= nsrc)
                continue;
            if (!fetches[s].finish(m.ends[s], offset, me))
                return false;
            sum.add(&fetches[s].first);
        }
        store_to_all(m, offset, pack_bytes, pack_of<F>(sum.acc));
    }
    return true;
}

} // namespace rlx

#endif
