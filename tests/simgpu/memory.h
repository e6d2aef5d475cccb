/* Device memory, and the host memory that kernels may touch.
 *
 * A device address lies in a range that the CPU cannot access, and its bytes are mapped a fixed
 * distance above. They come from one sparse memfd, which other processes can map too. Callers
 * hold the driver's lock, except for a kernel's accesses. */
#ifndef RLX_SIMGPU_MEMORY_H
#define RLX_SIMGPU_MEMORY_H

#include "device.h"

#include <mutex>
#include <string>
#include <vector>

namespace simgpu {

class Allocation;

/* The last two are mappings of an Allocation. */
enum class Kind { device, imported, managed, pinned, registered, pooled, mapped, multicast };

/* Where device memory's bytes are. This is all that an IPC handle holds. */
struct Backing {
    uint64_t offset, bytes;
    uint64_t inode; /* tells the memfd from whatever later takes its pid and number */
    int pid, fd;
    int physical;
};

struct Region {
    Kind kind;
    Device *owner; /* the context that made it */
    uint64_t begin, bytes;
    uint64_t id;
    Backing backing;
    int opens;
    bool only_reserved = false; /* by a graph's allocation node, until the graph is launched */

    uint8_t *states = nullptr; /* of its granules */
    std::shared_ptr<Allocation> allocation = {};
    uint64_t accessors = 0; /* of a mapping: a bit for each ordinal that has been given access */

    bool is_allocated_on_device() const { return kind == Kind::device || kind == Kind::pooled; }
    bool on_device() const
    {
        return is_allocated_on_device() || kind == Kind::imported || kind >= Kind::mapped;
    }
    bool is_mapped_for(const Device &device) const
    {
        if (kind >= Kind::mapped)
            return __atomic_load_n(&accessors, __ATOMIC_RELAXED) >> device.ordinal & 1;
        return owner == &device ||
               (kind == Kind::device &&
                device.enabled_peers.load(std::memory_order_relaxed) >> owner->ordinal & 1);
    }
    bool holds(uint64_t at, size_t size) const
    {
        return at - begin < bytes && size <= bytes - (at - begin);
    }
};

/* Three windows in a row: device addresses, their bytes, and the copy for lost writes. */
constexpr uint64_t window_bytes = 128ULL << 30;

/* The unit of look-up and of poisoning. A granule is poisoned when first touched, so that memory
 * that is never used costs nothing. Its state follows the allocation in the memfd, where every
 * process sees it; those bytes also keep allocations apart. */
constexpr uint64_t granule = 64 << 10;
enum GranuleState : uint8_t { fresh, poisoning, ready };

/* Sets these two. */
void reserve_address_space();
inline uint64_t device_base;
inline std::atomic<Region *> *by_granule;

inline bool is_device_address(uint64_t at) { return at - device_base < window_bytes; }
inline uint64_t round_up(uint64_t bytes) { return (bytes + granule - 1) / granule * granule; }

uint64_t new_buffer_id();
uint64_t inode_of(int fd);

/* A new descriptor of another process's memfd, or -1. */
int open_backing(const Backing &backing);

/* Addresses for mappings. The driver gives the whole reservation one buffer ID. */
struct Reservation {
    uint64_t begin, bytes, id;
};

/* The first returns 0 if there is no room, and the second false if something is still mapped. */
uint64_t reserve_addresses(uint64_t bytes, uint64_t alignment);
bool free_addresses(uint64_t begin, uint64_t bytes);
const Reservation *find_reservation(uint64_t at);

/* These return null on failure. */
Region *allocate_device(Device &owner, size_t bytes);
Region *import_device(Device &owner, const Backing &backing);
Region *map_allocation(Device &owner, uint64_t at, const std::shared_ptr<Allocation> &allocation);
Region *allocate_host(Device &owner, Kind kind, size_t bytes);
Region *register_host(Device &owner, uint64_t begin, size_t bytes);

void release(Region &region);
Region *find_region(uint64_t at);
std::vector<Region *> regions_of(const Device &owner);

/* Whether the bytes lie in one region, or in mappings that follow each other. */
bool is_one_run(uint64_t at, size_t bytes);

inline uint64_t address(const void *pointer) { return reinterpret_cast<uint64_t>(pointer); }

/* For copies and memsets, on any memory. They end the process if device memory has been freed. */
void copy_bytes(uint64_t to, uint64_t from, size_t bytes);
void fill_bytes(uint64_t to, uint32_t value, size_t width, size_t count);

/* An address, where it lies and what it holds, for the watchdog. */
std::string describe_word(uint64_t at);

/* The rest is for a kernel's accesses, on the engine's thread and without the driver's lock. */

/* While it is held, memory stays mapped unless the count already says otherwise. */
std::mutex &mapping_mutex();
uint64_t count_unmappings();

/* Whether the process that has this memory still runs. */
bool has_owner(const Backing &backing);

const Region *find_host_for_kernel(uint64_t at);
[[gnu::cold]] void poison_granule(const Region &region, uint64_t g);

inline const Region *find_for_kernel(uint64_t at)
{
    return is_device_address(at)
               ? by_granule[(at - device_base) / granule].load(std::memory_order_acquire)
               : find_host_for_kernel(at);
}

inline char *device_bytes(const Region &region, uint64_t at, size_t bytes)
{
    const uint8_t *states = region.states;
    const uint64_t offset = at - region.begin;
    for (uint64_t g = offset / granule; g * granule < offset + bytes; g++)
        if (__atomic_load_n(&states[g], __ATOMIC_ACQUIRE) != ready)
            poison_granule(region, g);
    return reinterpret_cast<char *>(at + window_bytes);
}

/* A private copy of what device_bytes() returned, where the writes of a broken link go. */
char *lost_bytes(char *bytes);

} // namespace simgpu

#endif
