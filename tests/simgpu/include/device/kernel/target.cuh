/* The kernels' machine, for the simulated GPU. src/device/kernel/target.cuh documents it. */
#ifndef RLX_DEVICE_KERNEL_TARGET_CUH
#define RLX_DEVICE_KERNEL_TARGET_CUH

#include <simgpu_machine.h>
#include <stdint.h>

#define RLX_DEVICE inline
#define RLX_NO_UNROLL
/* With a sanitizer's checks in each copy, unrolling takes longer to compile than it saves. */
#if defined(__clang__) || defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define RLX_UNROLL
#else
#define RLX_UNROLL _Pragma("GCC unroll 16")
#endif

#define RLX_KERNEL(name, Args, max_threads)                                                        \
    static_assert(sizeof(Args) <= simgpu::max_argument_bytes, "too many bytes of arguments");      \
    static void name(const Args &args);                                                            \
    static const bool name##_added =                                                               \
        simgpu::add_kernel({#name, sizeof(Args), max_threads,                                      \
                            [](const void *args) { name(*static_cast<const Args *>(args)); }});    \
    static void name(const Args &args)

/* As a default argument, the caller's place. */
#define SIMGPU_CALLER const char *file = __builtin_FILE(), int line = __builtin_LINE()

namespace rlx {

using Address = uint64_t;

struct Pack {
    uint64_t lo, hi;
};

using simgpu::block_index;
using simgpu::now_ns;
using simgpu::thread_count;
using simgpu::thread_index;

inline void barrier(SIMGPU_CALLER) { simgpu::barrier(false, {file, line}); }

inline bool barrier_and(bool vote, SIMGPU_CALLER)
{
    const bool all = simgpu::barrier(!vote, {file, line}) == 0;
    if (!all && thread_index() == 0)
        simgpu::tally(simgpuFailedVotes, 1);
    return all;
}

inline bool barrier_or(bool vote, SIMGPU_CALLER)
{
    return simgpu::barrier(vote, {file, line}) != 0;
}

inline void relax(SIMGPU_CALLER) { simgpu::relax({file, line}); }

template <class T> T &block_shared()
{
    static_assert(sizeof(T) <= simgpu::max_shared_bytes, "too many bytes of shared memory");
    return *static_cast<T *>(simgpu::shared_memory(sizeof(T)));
}

template <class T> T &global(Address at)
{
    return *static_cast<T *>(simgpu::reach(at, sizeof(T), alignof(T), simgpu::Access::reference));
}

namespace simulated {

inline uint64_t *words(Address at, size_t count, simgpu::Access access)
{
    return static_cast<uint64_t *>(simgpu::reach(at, 8 * count, 8 * count, access));
}

/* How rarely other blocks run between the halves of a pair, and right after a flag is raised. */
constexpr unsigned tear_odds = 32, flag_odds = 4;

} // namespace simulated

inline Pack load_pack(Address at)
{
    const uint64_t *pair = simulated::words(at, 2, simgpu::Access::load);
    simgpu::tally(simgpuBytesLoaded, sizeof(Pack));
    return {pair[0], pair[1]};
}

inline Pack load_pack_if(bool wanted, Address at, Pack otherwise)
{
    return wanted ? load_pack(at) : otherwise;
}

inline void store_pack(Address at, Pack p)
{
    uint64_t *pair = simulated::words(at, 2, simgpu::Access::store);
    pair[0] = p.lo;
    pair[1] = p.hi;
    simgpu::tally(simgpuBytesStored, sizeof(Pack));
}

inline uint64_t load_relaxed(Address at)
{
    return __atomic_load_n(simulated::words(at, 1, simgpu::Access::poll), __ATOMIC_RELAXED);
}

inline uint64_t load_acquire(Address at)
{
    return __atomic_load_n(simulated::words(at, 1, simgpu::Access::poll), __ATOMIC_ACQUIRE);
}

inline void store_relaxed(Address at, uint64_t word)
{
    __atomic_store_n(simulated::words(at, 1, simgpu::Access::store), word, __ATOMIC_RELAXED);
}

inline void store_release(Address at, uint64_t word)
{
    __atomic_store_n(simulated::words(at, 1, simgpu::Access::store), word, __ATOMIC_RELEASE);
    simgpu::tally(simgpuReleases, 1);
    simgpu::maybe_pause(simulated::flag_odds);
}

inline Pack load_relaxed_pair(Address at)
{
    const uint64_t *pair = simulated::words(at, 2, simgpu::Access::poll);
    return {__atomic_load_n(&pair[0], __ATOMIC_RELAXED),
            __atomic_load_n(&pair[1], __ATOMIC_RELAXED)};
}

inline Pack load_relaxed_pair_if(bool wanted, Address at)
{
    return wanted ? load_relaxed_pair(at) : Pack{0, 0};
}

inline void store_relaxed_pair(Address at, Pack p)
{
    uint64_t *pair = simulated::words(at, 2, simgpu::Access::store);
    const uint64_t halves[2] = {p.lo, p.hi};
    const int first = simgpu::coin();
    __atomic_store_n(&pair[first], halves[first], __ATOMIC_RELAXED);
    simgpu::maybe_pause(simulated::tear_odds);
    __atomic_store_n(&pair[1 - first], halves[1 - first], __ATOMIC_RELAXED);
}

} // namespace rlx

#endif
