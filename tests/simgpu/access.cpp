/* The rules for a kernel's access to global memory. */
#include "block.h"
#include "memory.h"
#include "settings.h"

#include <algorithm>
#include <simgpu.h>

namespace simgpu {
namespace {

std::atomic<unsigned long long> peer_bytes_read, peer_bytes_written, totals[simgpuCounters];

/* The engine is the only writer, so this needs no locked instruction. */
void count(std::atomic<unsigned long long> &total, size_t bytes)
{
    total.store(total.load(std::memory_order_relaxed) + bytes, std::memory_order_relaxed);
}

[[noreturn, gnu::noinline]] void refuse(uint64_t at, size_t bytes, Access access, const char *why,
                                        const Region *near = nullptr)
{
    const char *verb = access == Access::store       ? "stores"
                       : access == Access::reference ? "refers to"
                                                     : "loads";
    char text[256];
    const int length =
        snprintf(text, sizeof text, "%s %zu bytes at %#lx: %s", verb, bytes, at, why);
    if (near)
        snprintf(text + length, sizeof text - length, " (offset %lu of %lu bytes)",
                 at - near->begin, near->bytes);
    Block::running().fault(text);
}

bool is_mapped(const Region &region, const Device &device)
{
    return region.owner == &device ||
           (region.kind == Kind::device &&
            (device.enabled_peers.load(std::memory_order_relaxed) >> region.owner->ordinal & 1));
}

/* Addresses within one granule that have passed the checks in this turn of a block. */
struct Window {
    uint64_t begin, bytes, turn;
    uint64_t to_bytes, to_stores; /* what to add to an address */
    bool remote;
};
Window windows[256];

Window &window_for(uint64_t at) { return windows[at / granule % std::size(windows)]; }

[[gnu::always_inline]] inline void *pass(const Window &w, uint64_t at, size_t bytes, Access access)
{
    const bool reads = access == Access::load || access == Access::poll;
    if (access == Access::store)
        Block::running().note_store();
    else if (access == Access::poll)
        Block::running().note_poll(at);
    if (w.remote && access != Access::reference)
        count(reads ? peer_bytes_read : peer_bytes_written, bytes);
    return reinterpret_cast<void *>(at + (reads ? w.to_bytes : w.to_stores));
}

[[gnu::noinline]] void *check_and_pass(uint64_t at, size_t bytes, size_t alignment, Access access)
{
    const Region *region = find_for_kernel(at);
    if (!region)
        refuse(at, bytes, access,
               is_device_address(at) ? "not allocated" : "host memory that is not pinned");
    if (!region->holds(at, bytes))
        refuse(at, bytes, access, "out of bounds", region);
    if (at & (alignment - 1))
        refuse(at, bytes, access, "misaligned", region);

    const uint64_t begin = std::max(region->begin, at / granule * granule),
                   end = std::min(region->begin + region->bytes, round_up(at + 1));
    Window &w = window_for(at) = {begin, end - begin, Block::turns, 0, 0, false};
    if (region->on_device()) {
        const Device &device = *Block::running().launch->device;
        if (!is_mapped(*region, device))
            refuse(at, bytes, access, "another device's memory, without peer access", region);
        char *target = device_bytes(*region, at, bytes);
        w.remote = region->backing.physical != device.physical;
        w.to_bytes = w.to_stores = address(target) - at;
        if (w.remote && settings().peers == Peers::broken)
            w.to_stores = address(lost_bytes(target)) - at;
    }
    return pass(w, at, bytes, access);
}

} // namespace

void tally(simgpuCounter counter, size_t amount) { count(totals[counter], amount); }

void *reach(uint64_t at, size_t bytes, size_t alignment, Access access)
{
    const Window &w = window_for(at);
    const uint64_t offset = at - w.begin;
    if (w.turn == Block::turns && offset < w.bytes && bytes <= w.bytes - offset &&
        !(at & (alignment - 1)))
        return pass(w, at, bytes, access);
    return check_and_pass(at, bytes, alignment, access);
}

} // namespace simgpu

unsigned long long simgpuCount(simgpuCounter counter) { return simgpu::totals[counter]; }
unsigned long long simgpuPeerBytesRead(void) { return simgpu::peer_bytes_read; }
unsigned long long simgpuPeerBytesWritten(void) { return simgpu::peer_bytes_written; }
