/* The rules for a kernel's access to global memory. */
#include "block.h"
#include "memory.h"
#include "settings.h"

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

char *cross_link(char *target, size_t bytes, Access access)
{
    if (access == Access::load || access == Access::poll) {
        count(peer_bytes_read, bytes);
        return target;
    }
    if (access == Access::store)
        count(peer_bytes_written, bytes);
    return settings().peers == Peers::broken ? lost_bytes(target) : target;
}

} // namespace

void tally(simgpuCounter counter, size_t amount) { count(totals[counter], amount); }

void *reach(uint64_t at, size_t bytes, size_t alignment, Access access)
{
    Block &block = Block::running();
    const Region *region = find_for_kernel(at);
    if (!region)
        refuse(at, bytes, access,
               is_device_address(at) ? "not allocated" : "host memory that is not pinned");
    if (!region->holds(at, bytes))
        refuse(at, bytes, access, "out of bounds", region);
    if (at & (alignment - 1))
        refuse(at, bytes, access, "misaligned", region);

    if (access == Access::store)
        block.note_store();
    else if (access == Access::poll)
        block.note_poll(at);
    if (!region->on_device())
        return reinterpret_cast<void *>(at);

    const Device &device = *block.launch->device;
    if (!is_mapped(*region, device))
        refuse(at, bytes, access, "another device's memory, without peer access", region);
    char *target = device_bytes(*region, at, bytes);
    return region->backing.physical == device.physical ? target : cross_link(target, bytes, access);
}

} // namespace simgpu

unsigned long long simgpuCount(simgpuCounter counter) { return simgpu::totals[counter]; }
unsigned long long simgpuPeerBytesRead(void) { return simgpu::peer_bytes_read; }
unsigned long long simgpuPeerBytesWritten(void) { return simgpu::peer_bytes_written; }
