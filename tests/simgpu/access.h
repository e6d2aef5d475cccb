/* A kernel's accesses to memory: their checks, their counts and their ordering. Instructions call
 * these on the engine's thread, without the driver's lock. */
#ifndef RLX_SIMGPU_ACCESS_H
#define RLX_SIMGPU_ACCESS_H

#include "ptx/warp.h"

namespace simgpu {

/* By `lanes` neighbouring lanes, of `lane_bytes` each, at neighbouring addresses from `at`. */
struct Access {
    Warp &warp;
    const Instruction &instruction;
    unsigned first_lane, lanes;
    uint64_t at;
    unsigned lane_bytes;

    size_t bytes() const { return size_t{lanes} * lane_bytes; }
};

/* They end the process if the kernel may not touch those bytes. */
void read(const Access &access, char *to);
void write(const Access &access, const char *from);

/* The same for multimem instructions. The first gives the copies in an order of the switch's
 * choice.
 */
std::vector<const char *> read_all_copies(const Access &access);
void write_all_copies(const Access &access, const char *from);

/* `change` gets the bytes themselves, and says whether it has changed them. */
void update(const Access &access, const std::function<bool(char *)> &change);

void acquire(Warp &warp, Scope scope);
void release(Warp &warp, Scope scope);

/* Only the engine's thread adds to a kernel's counters, and the others change under the driver's
 * lock. */
void tally(simgpuCounter counter, size_t amount);

} // namespace simgpu

#endif
