/* All that kernels know of the machine: threads, barriers, time, and access to memory.
 *
 * Kernels use nothing else that is CUDA's own, apart from its float conversions, so they build for
 * any target that supplies a header of this name. Global memory is named by address. */
#ifndef RLX_DEVICE_KERNEL_TARGET_CUH
#define RLX_DEVICE_KERNEL_TARGET_CUH

#include <stdint.h>

#define RLX_DEVICE __device__ __forceinline__
#define RLX_UNROLL _Pragma("unroll")
#define RLX_NO_UNROLL _Pragma("unroll 1")

/* Defines a kernel with one parameter, `args`, whose address may be taken. */
#define RLX_KERNEL(name, Args, max_threads)                                                        \
    extern "C" __global__ void __launch_bounds__(max_threads, 1)                                   \
        name(const __grid_constant__ Args args)

namespace rlx {

using Address = uint64_t;

/* 16 bytes, the widest access. */
struct Pack {
    uint64_t lo, hi;
};

RLX_DEVICE unsigned thread_index() { return threadIdx.x; }
RLX_DEVICE unsigned thread_count() { return blockDim.x; }
RLX_DEVICE unsigned block_index() { return blockIdx.x; }

RLX_DEVICE void barrier() { __syncthreads(); }
RLX_DEVICE bool barrier_and(bool vote) { return __syncthreads_and(vote); }
RLX_DEVICE bool barrier_or(bool vote) { return __syncthreads_or(vote); }

/* Called once in each turn of a loop that waits for another block, GPU or the host. */
RLX_DEVICE void relax() {}

RLX_DEVICE uint64_t now_ns()
{
    uint64_t ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
    return ns;
}

/* The block's shared memory, uninitialised. A kernel has one such object. */
template <class T> RLX_DEVICE T &block_shared()
{
    __shared__ T object;
    return object;
}

/* An object in device or pinned memory, for plain accesses. It does not use
 * __cvta_global_to_generic, with which nvcc 13.0 never finishes compiling the kernel. */
template <class T> RLX_DEVICE T &global(Address at) { return *reinterpret_cast<T *>(at); }

/* Bulk accesses are PTX because nvcc may split a plain 16-byte store. */
RLX_DEVICE Pack load_pack(Address at)
{
    Pack p;
    asm volatile("ld.global.v2.u64 {%0, %1}, [%2];" : "=l"(p.lo), "=l"(p.hi) : "l"(at) : "memory");
    return p;
}

/* Gives `otherwise` unless it is `wanted`. With no branch between them, the compiler cannot pull a
 * run of these apart. */
RLX_DEVICE Pack load_pack_if(bool wanted, Address at, Pack otherwise)
{
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u64 {%0, %1}, [%2]; }"
                 : "+l"(otherwise.lo), "+l"(otherwise.hi)
                 : "l"(at), "r"(unsigned{wanted})
                 : "memory");
    return otherwise;
}

RLX_DEVICE void store_pack(Address at, Pack p)
{
    asm volatile("st.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(p.lo), "l"(p.hi) : "memory");
}

/* Words that a peer or the host touches at the same time, all at system scope. */
RLX_DEVICE uint64_t load_relaxed(Address at)
{
    uint64_t word;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(at) : "memory");
    return word;
}

RLX_DEVICE uint64_t load_acquire(Address at)
{
    uint64_t word;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(at) : "memory");
    return word;
}

RLX_DEVICE void store_relaxed(Address at, uint64_t word)
{
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(at), "l"(word) : "memory");
}

RLX_DEVICE void store_release(Address at, uint64_t word)
{
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(at), "l"(word) : "memory");
}

/* Two such words in one access. Each is atomic; the pair is not. */
RLX_DEVICE Pack load_relaxed_pair(Address at)
{
    Pack p;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(p.lo), "=l"(p.hi)
                 : "l"(at)
                 : "memory");
    return p;
}

/* As load_pack_if(), with zeros otherwise. */
RLX_DEVICE Pack load_relaxed_pair_if(bool wanted, Address at)
{
    Pack p = {0, 0};
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2]; }"
        : "+l"(p.lo), "+l"(p.hi)
        : "l"(at), "r"(unsigned{wanted})
        : "memory");
    return p;
}

RLX_DEVICE void store_relaxed_pair(Address at, Pack p)
{
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(p.lo), "l"(p.hi)
                 : "memory");
}

} // namespace rlx

#endif
