/* A slice's sources and destinations, and how the loops that move it read and write them. */
#ifndef RLX_DEVICE_KERNEL_ENDS_CUH
#define RLX_DEVICE_KERNEL_ENDS_CUH

#include "device/kernel/access.cuh"
#include "device/kernel/arithmetic.cuh"
#include "device/program.h"

namespace rlx {

struct MoveEnd {
    Address at; /* 0 for a destination that needs no bytes */
    uint64_t scalar;
    bool packets;
};

struct Move {
    uint32_t bytes;
    uint32_t call;
    rlx_step step;
    MoveEnd ends[2 * RLX_MAX_ENDS]; /* the sources, then the destinations */
};

/* The stop word is across the bus, so a wait reads it only this often. */
constexpr unsigned polls_per_check = 256;

template <class F, int Packs> RLX_DEVICE void unpack(const Pack *packs, typename F::Acc *values)
{
    RLX_UNROLL
    for (int i = 0; i < Packs * per_pack<F>; i++)
        values[i] = element<F>(packs[i / per_pack<F>], i % per_pack<F>);
}

/* Thread t takes packs t, t + threads and so on, so that a warp's accesses are contiguous. */
template <int Packs>
RLX_DEVICE void load_tile(Pack (&tile)[Packs], Address at, uint32_t first, uint32_t end,
                          Pack beyond = {})
{
    RLX_UNROLL
    for (int u = 0; u < Packs; u++) {
        const uint32_t offset = first + u * thread_count() * pack_bytes;
        tile[u] = load_pack_if(offset < end, at + offset, beyond);
    }
}

template <int Packs>
RLX_DEVICE void store_tile(const Move &m, const Pack (&tile)[Packs], uint32_t first, uint32_t end)
{
    RLX_NO_UNROLL
    for (unsigned d = m.step.nsrc; d < m.step.nsrc + m.step.ndst; d++) {
        const Address at = m.ends[d].at;
        RLX_UNROLL
        for (int u = 0; u < Packs; u++) {
            const uint32_t offset = first + u * thread_count() * pack_bytes;
            if (at && offset < end)
                store_pack(at + offset, tile[u]);
        }
    }
}

/* A source's pack in two stages, so that other sources' loads can overlap the wait for this one. */
struct Fetch {
    Pack first = {}, second = {};

    /* For a whole, aligned pack. It has no branch, so that many can be begun at once. */
    RLX_DEVICE void begin_if(bool wanted, const MoveEnd &e, uint32_t offset)
    {
        const Address at = e.at + (offset << e.packets);
        first = load_relaxed_pair_if(wanted, at);
        second = load_relaxed_pair_if(wanted & e.packets, at + pack_bytes);
    }

    RLX_DEVICE void begin(const MoveEnd &e, uint32_t offset, unsigned bytes)
    {
        if (e.packets) {
            first = load_relaxed_pair(e.at + 2 * offset);
            second = load_relaxed_pair(e.at + 2 * offset + pack_bytes);
        } else {
            first = load_any(e.at + offset, bytes);
        }
    }

    /* Leaves the data in `first`. The sender is inside its step, so only its death makes this long.
     */
    RLX_DEVICE bool finish(const MoveEnd &e, uint32_t offset, const rlx_gpu_rank &me)
    {
        if (!e.packets)
            return true;
        const Address at = e.at + 2 * offset;
        for (unsigned polls = 1;
             !have_flag(first, payload_flag) || !have_flag(second, payload_flag); polls++) {
            if (polls % polls_per_check == 0 && load_relaxed(me.stop))
                return false;
            relax();
            first = load_relaxed_pair(at);
            second = load_relaxed_pair(at + pack_bytes);
        }
        first = {from_packets(first), from_packets(second)};
        store_relaxed_pair(at, {0, 0});
        store_relaxed_pair(at + pack_bytes, {0, 0});
        return true;
    }
};

RLX_DEVICE void store_to_all(const Move &m, uint32_t offset, unsigned bytes, Pack p)
{
    RLX_NO_UNROLL
    for (unsigned d = m.step.nsrc; d < m.step.nsrc + m.step.ndst; d++) {
        const MoveEnd &e = m.ends[d];
        if (e.packets)
            store_packets(e.at + 2 * offset, p);
        else if (e.at)
            store_any(e.at + offset, bytes, p);
    }
}

} // namespace rlx

#endif
