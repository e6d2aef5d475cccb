/* Reduction in the NVLink switch. A load from a multicast address gives the sum of all ranks'
 * copies, in an order that the switch picks, and a store writes to them all.
 *
 * Such an address is an alias of the memory, so fence_aliases() has to lie between its accesses and
 * any release or acquire that orders them. */
#pragma once

#include "device/kernel/progress.cuh"

namespace rlx {

/* Sums of narrow floats with a wide accumulator came with CUDA 12.2. */
#if __CUDA_ARCH__ >= 900 && 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1202

RLX_DEVICE void fence_aliases() { asm volatile("fence.proxy.alias;" ::: "memory"); }

/* These do nothing unless `offset` is below `end`, as in load_pack_below(). */
#define RLX_LOAD_SUM(type)                                                                         \
    asm volatile("{ .reg .pred p; setp.lt.u32 p, %5, %6; @p multimem.ld_reduce.relaxed.sys."       \
                 "global.add." type " {%0, %1, %2, %3}, [%4]; }"                                   \
                 : "+r"(p.x), "+r"(p.y), "+r"(p.z), "+r"(p.w)                                      \
                 : "l"(at), "r"(offset), "r"(end)                                                  \
                 : "memory")

template <rlxDataType_t type>
RLX_DEVICE Pack load_sum_below(Address at, uint32_t offset, uint32_t end)
{
    Pack p = {};
    if (type == rlxFloat32)
        RLX_LOAD_SUM("v4.f32");
    else if (type == rlxFloat16)
        RLX_LOAD_SUM("acc::f32.v4.f16x2");
    else
        RLX_LOAD_SUM("acc::f32.v4.bf16x2");
    return p;
}

RLX_DEVICE void store_to_all_below(Address at, uint32_t offset, uint32_t end, Pack p)
{
    asm volatile("{ .reg .pred p; setp.lt.u32 p, %5, %6; @p multimem.st.relaxed.sys.global.v4.f32 "
                 "[%0], {%1, %2, %3, %4}; }" ::"l"(at),
                 "r"(p.x), "r"(p.y), "r"(p.z), "r"(p.w), "r"(offset), "r"(end)
                 : "memory");
}

#else

/* The host makes no multicast object for this code. */
RLX_DEVICE void fence_aliases() {}
template <rlxDataType_t> RLX_DEVICE Pack load_sum_below(Address, uint32_t, uint32_t) { return {}; }
RLX_DEVICE void store_to_all_below(Address, uint32_t, uint32_t, Pack) {}

#endif

/* For a whole block, on aligned packs. With `reduces`, `from` is a multicast address, and with
 * `gathers`, `to` is. */
RLX_DEVICE void move_by_multicast(Address from, Address to, uint32_t bytes, bool reduces,
                                  bool gathers, unsigned type)
{
    constexpr uint32_t loads_in_flight = 8, stride = RLX_MAX_THREADS * pack_bytes;
#pragma unroll 1
    for (uint32_t first = threadIdx.x * pack_bytes; first < bytes;
         first += loads_in_flight * stride) {
        Pack tile[loads_in_flight];
        const auto load = [&](auto one) {
#pragma unroll
            for (unsigned k = 0; k < loads_in_flight; k++)
                tile[k] = one(from + first + k * stride, k * stride, bytes - first);
        };
        const auto store = [&](auto one) {
#pragma unroll
            for (unsigned k = 0; k < loads_in_flight; k++)
                one(to + first + k * stride, k * stride, bytes - first, tile[k]);
        };
        if (!reduces)
            load([](auto... a) { return load_pack_below(a...); });
        else if (type == rlxFloat32)
            load([](auto... a) { return load_sum_below<rlxFloat32>(a...); });
        else if (type == rlxFloat16)
            load([](auto... a) { return load_sum_below<rlxFloat16>(a...); });
        else
            load([](auto... a) { return load_sum_below<rlxBfloat16>(a...); });
        if (gathers)
            store([](auto... a) { store_to_all_below(a...); });
        else
            store([](auto... a) { store_pack_below(a...); });
    }
}

} // namespace rlx
