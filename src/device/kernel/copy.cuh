/* The small kernel for gets and strided copies. The driver's copies cannot tell that an earlier
 * call has failed, and cuMemcpy2DAsync may refuse any pitch that cuMemAllocPitch did not give. */
#pragma once

#include "device/copy.h"
#include "device/kernel/access.cuh"
#include "device/kernel/failure.cuh"
#include "device/kernel/multicast.cuh"

namespace rlx {

/* One thread calls this. If the owner has ended, it returns only once the host has failed the
 * communicator, so that the error is there before the stream moves on. */
RLX_DEVICE bool has_lost_owner(const rlx_copy_args &args)
{
    if (!has_ended(args.me, args.owner))
        return false;
    report_needed(args.me, rlx_wait_word(RLX_WAIT_GET, args.owner));
    while (!load_relaxed(args.me.stop))
        continue;
    return true;
}

RLX_DEVICE void run_get(const rlx_copy_args &args, uint64_t index, uint64_t threads)
{
    if (global<uint64_t>(failed_address(args.me)))
        return fill_with_ones(args.to - args.earlier_bytes, args.earlier_bytes + args.count, index,
                              threads);
    const bool is_lost =
        args.owner >= 0 && __syncthreads_or(threadIdx.x == 0 && has_lost_owner(args));
#pragma unroll 1
    for (uint64_t at = index * pack_bytes; !is_lost && at < args.count;
         at += threads * pack_bytes) {
        const unsigned bytes = rlx_min(args.count - at, pack_bytes);
        store_any(args.to + at, bytes, load_any(args.from + at, bytes));
    }
    if (args.owner < 0)
        return;
    /* The blocks may have seen different things. */
    __syncthreads();
    end_block({args.me, blockIdx.x}, gridDim.x, !is_lost,
              [&] { fill_with_ones(args.to, args.count); });
}

RLX_DEVICE void run_copy(const rlx_copy_args &args)
{
    const uint64_t index = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x,
                   threads = uint64_t{gridDim.x} * blockDim.x;
    if (args.tests_multicast)
        return store_to_all_below(args.to, index, 1,
                                  load_sum_below<rlxFloat32>(args.from, index, 1));
    if (args.me.nranks)
        return run_get(args, index, threads);
#pragma unroll 1
    for (uint64_t i = index; i < args.count; i += threads) {
        const uint64_t to = args.to + i * args.to_stride, from = args.from + i * args.from_stride;
        if (args.element_bytes == 8)
            global<uint64_t>(to) = global<uint64_t>(from);
        else if (args.element_bytes == 4)
            global<uint32_t>(to) = global<uint32_t>(from);
        else if (args.element_bytes == 2)
            global<uint16_t>(to) = global<uint16_t>(from);
        else
            global<uint8_t>(to) = global<uint8_t>(from);
    }
}

} // namespace rlx
