/* The calls that a kernel compiled for the CPU makes into the simulated GPU.
 *
 * They are out of line so that ThreadSanitizer sees the kernel's accesses and none of ours. */
#ifndef RLX_SIMGPU_MACHINE_H
#define RLX_SIMGPU_MACHINE_H

#include <cstddef>
#include <cstdint>
#include <simgpu.h>

namespace simgpu {

constexpr size_t max_shared_bytes = 48 << 10;
constexpr size_t max_argument_bytes = 4 << 10;

struct Kernel {
    const char *name;
    size_t argument_bytes;
    unsigned max_threads;
    void (*body)(const void *arguments);
};

/* Lets cuModuleGetFunction find `kernel`, in any module. For static initialisers. */
bool add_kernel(const Kernel &kernel);

/* Constant for as long as any one caller's frame lives. */
[[gnu::const]] unsigned thread_index();
[[gnu::const]] unsigned thread_count();
[[gnu::const]] unsigned block_index();

/* A place in a kernel's source. */
struct Site {
    const char *file;
    int line;
};

/* Waits for the block's other threads, and returns how many of all voted true. */
unsigned barrier(bool vote, Site site);
void relax(Site site);

/* Lets other blocks run first, once in `odds` calls; `odds` is a power of two. */
void maybe_pause(unsigned odds);
bool coin();

/* Only the engine's thread adds to a kernel's counters, and the others change under the driver's
 * lock. */
void tally(simgpuCounter counter, size_t amount);

uint64_t now_ns();
void *shared_memory(size_t bytes);

enum class Access { load, poll, store, reference };

/* Where the CPU finds these bytes. Ends the process if the running kernel may not touch them. */
void *reach(uint64_t at, size_t bytes, size_t alignment, Access access);

} // namespace simgpu

#endif
