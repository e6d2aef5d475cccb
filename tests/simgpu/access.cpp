#include "access.h"

#include "block.h"
#include "memory.h"
#include "settings.h"
#include "virtual.h"

#include <algorithm>

namespace simgpu {
namespace {

std::atomic<unsigned long long> peer_bytes_read, peer_bytes_written, totals[simgpuCounters];

/* The engine is the only writer, so this needs no locked instruction. */
void count(std::atomic<unsigned long long> &total, size_t bytes)
{
    total.store(total.load(std::memory_order_relaxed) + bytes, std::memory_order_relaxed);
}

bool is_strong(const Access &a) { return a.instruction.operation->ordering != Ordering::weak; }

/* Blames the first lane whose bytes are not in `allowed`. */
[[noreturn, gnu::noinline]] void refuse(const Access &a, bool stores, const char *why,
                                        Extent allowed = {})
{
    const uint64_t offset = a.at - allowed.at;
    const uint64_t good = offset < allowed.bytes ? (allowed.bytes - offset) / a.lane_bytes : 0;
    const unsigned lane = good < a.lanes ? good : 0;
    char text[256];
    const int length =
        snprintf(text, sizeof text, "%s %u bytes at %#lx: %s", stores ? "stores" : "loads",
                 a.lane_bytes, a.at + lane * a.lane_bytes, why);
    if (allowed.bytes)
        snprintf(text + length, sizeof text - length, " (offset %lu of %lu bytes)",
                 offset + lane * a.lane_bytes, allowed.bytes);
    a.warp.fault(a.instruction, Mask{1} << (a.first_lane + lane), text);
}

/* Addresses within one granule that have passed the checks in this turn of a block. */
struct Window {
    uint64_t begin, bytes, turn;
    uint64_t to_loads, to_stores; /* what to add to an address */
    simgpuMemory memory;
    WeakMemory *weak;
    bool is_orphaned;
};
Window windows[256];

[[gnu::noinline]] void check(const Access &a, bool stores, Window &w)
{
    const Region *region = find_for_kernel(a.at);
    if (!region)
        refuse(a, stores,
               is_device_address(a.at) ? "not allocated" : "host memory that is not pinned");
    const Extent whole = {region->begin, region->bytes};
    if (!region->holds(a.at, a.bytes()))
        refuse(a, stores, "out of bounds", whole);

    const uint64_t begin = std::max(region->begin, a.at / granule * granule),
                   end = std::min(region->begin + region->bytes, round_up(a.at + 1));
    /* Pageable memory is never weak, since it may be unmapped without notice. */
    w = {begin,
         end - begin,
         Block::turns,
         0,
         0,
         simgpuHostMemory,
         region->owner ? a.warp.block.weak : nullptr,
         settings().strict_ipc && region->kind == Kind::imported && !has_owner(region->backing)};
    if (region->on_device()) {
        const Device &device = *a.warp.block.launch->device;
        if (region->kind == Kind::multicast)
            refuse(a, stores, "a multicast address, which only multimem instructions take");
        if (!region->is_mapped_for(device))
            refuse(a, stores, "another device's memory, without peer access", whole);
        char *target = device_bytes(*region, a.at, a.bytes());
        w.memory = region->backing.physical == device.physical ? simgpuOwnMemory : simgpuPeerMemory;
        w.to_loads = w.to_stores = address(target) - a.at;
        if (w.memory == simgpuPeerMemory && settings().peers == Peers::broken)
            w.to_stores = address(lost_bytes(target)) - a.at;
    }
}

/* Where the CPU finds an access's bytes. */
struct Place {
    char *bytes;
    simgpuMemory memory; /* none unless it is global */
    WeakMemory *weak;
};

[[gnu::always_inline]] inline Place reach_global(const Access &a, bool stores)
{
    Window &w = windows[(a.at / granule * 0x9e3779b1 >> 24) % std::size(windows)];
    const uint64_t offset = a.at - w.begin;
    if (w.turn != Block::turns || offset >= w.bytes || a.bytes() > w.bytes - offset)
        check(a, stores, w);
    if (w.is_orphaned && !stores)
        refuse(a, stores, "the memory of a process that has ended");

    a.warp.touched = std::max(a.warp.touched, w.memory);
    a.warp.touched_bytes += a.bytes();
    if (w.memory == simgpuPeerMemory)
        count(stores ? peer_bytes_written : peer_bytes_read, a.bytes());
    if (w.memory == simgpuHostMemory)
        tally(simgpuHostAccesses, 1);
    if (w.memory == simgpuHostMemory && !is_strong(a))
        tally(simgpuHostBytes, a.bytes());
    if (a.lane_bytes == 16 && a.lanes > 1 && !is_strong(a))
        tally(stores ? simgpuBytesStored : simgpuBytesLoaded, a.bytes());
    return {reinterpret_cast<char *>(a.at + (stores ? w.to_stores : w.to_loads)), w.memory, w.weak};
}

[[gnu::always_inline]] inline Place reach(const Access &a, bool stores)
{
    if (a.at & (a.lane_bytes - 1))
        refuse(a, stores, "misaligned");
    Space space = a.instruction.space;
    const uint64_t window = (a.at - window_of(Space::generic)) >> 32;
    if (space == Space::generic)
        space = window <= uint64_t(Space::parameter) ? Space(window) : Space::global;
    if (space <= Space::global)
        return reach_global(a, stores);

    const Launch &launch = *a.warp.block.launch;
    const uint32_t at = a.at;
    char *base = a.warp.block.shared_memory();
    Extent allowed = {0, launch.kernel->shared_bytes};
    if (space == Space::shared && at >= max_static_shared_bytes) {
        allowed = {max_static_shared_bytes, launch.dynamic_shared_bytes};
    } else if (space == Space::local) {
        base = a.warp.local_memory(a.first_lane);
        allowed = {0, launch.kernel->local_bytes};
    } else if (space == Space::parameter) {
        base = const_cast<char *>(launch.arguments.data());
        allowed = {0, stores ? 0 : launch.arguments.size()};
    }
    if (at + a.bytes() > allowed.at + allowed.bytes)
        refuse(a, stores,
               space == Space::shared  ? "out of bounds of shared memory"
               : space == Space::local ? "out of bounds of local memory"
                                       : "out of bounds of the arguments",
               {allowed.at + a.at - at, allowed.bytes});
    return {base + at, simgpuNoMemory, nullptr};
}

/* Tells ThreadSanitizer. It takes every flag for a release or an acquire, since finding those that
 * are too weak is the weak-memory mode's job. Words that carry their own flag order nothing. */
void annotate(const Access &a, Place place, bool stores)
{
    if (!tsan::enabled || a.instruction.space >= Space::local ||
        a.at >> 32 >= window_of(Space::local) >> 32)
        return;
    a.warp.identity.run([&] {
        if (!is_strong(a))
            tsan::touch(place.bytes, a.bytes(), stores);
        for (unsigned lane = 0; is_strong(a) && a.lane_bytes <= 8 && lane < a.lanes; lane++)
            (stores ? tsan::release : tsan::acquire)(place.bytes + lane * a.lane_bytes);
    });
}

template <class Word> void copy_atomically(char *to, const char *from, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += sizeof(Word))
        __atomic_store_n(
            reinterpret_cast<Word *>(to + at),
            __atomic_load_n(reinterpret_cast<const Word *>(from + at), __ATOMIC_ACQUIRE),
            __ATOMIC_RELEASE);
}

/* Another process, or the host, may be at the same words. */
[[gnu::always_inline]] inline void copy(const Access &a, char *to, const char *from)
{
    if (a.lanes > 1 && !is_strong(a))
        memcpy(to, from, a.bytes());
    else if (a.lane_bytes >= 8)
        copy_atomically<uint64_t>(to, from, a.bytes());
    else if (a.lane_bytes == 4)
        copy_atomically<uint32_t>(to, from, a.bytes());
    else if (a.lane_bytes == 2)
        copy_atomically<uint16_t>(to, from, a.bytes());
    else
        copy_atomically<uint8_t>(to, from, a.bytes());
}

/* Where the CPU finds each device's copy of the bytes at a multicast address. */
const std::vector<char *> &reach_copies(const Access &a, bool stores)
{
    static auto &copies = *new std::vector<char *>;
    const Region *region = find_for_kernel(a.at);
    if (a.at % a.lane_bytes)
        refuse(a, stores, "misaligned");
    if (!region || region->kind != Kind::multicast ||
        !region->is_mapped_for(*a.warp.block.launch->device))
        refuse(a, stores, "not a multicast address of this device");
    if (a.warp.block.has_unfenced_acquire)
        refuse(a, stores, "a multicast address after an acquire, with no fence.proxy.alias");
    if (!region->allocation->find_copies(a.at - region->begin, a.bytes(), copies))
        refuse(a, stores, "a multicast address to which some device has bound no memory");
    a.warp.touched = std::max(a.warp.touched, simgpuPeerMemory);
    a.warp.touched_bytes += a.bytes();
    tally(stores ? simgpuBytesStored : simgpuBytesLoaded, a.bytes());
    tally(stores ? simgpuMulticastBytesStored : simgpuMulticastBytesLoaded, a.bytes());
    return copies;
}

} // namespace

std::vector<const char *> read_all_copies(const Access &a)
{
    const std::vector<char *> &found = reach_copies(a, false);
    std::vector<const char *> copies(found.begin(), found.end());
    for (size_t i = copies.size(); i > 1; i--)
        std::swap(copies[i - 1], copies[a.warp.block.random.below(i)]);
    if (settings().multicast == Multicast::broken)
        copies.pop_back();
    return copies;
}

void write_all_copies(const Access &a, const char *from)
{
    for (char *to : reach_copies(a, true)) {
        if (a.warp.block.weak)
            a.warp.block.weak->store(to, from, a.bytes(), false, false);
        else
            memcpy(to, from, a.bytes());
    }
    a.warp.has_stored = a.warp.block.has_unfenced_multicast = true;
}

void read(const Access &a, char *to)
{
    const Place place = reach(a, false);
    WeakMemory *weak = place.weak;
    if (weak && a.instruction.operation->ordering == Ordering::as_volatile)
        weak->take_released();
    copy(a, to, place.bytes);
    if (weak)
        weak->adjust_load(place.bytes, to, a.bytes(), is_strong(a));
    annotate(a, place, false);
    if (is_strong(a)) {
        a.warp.has_polled = true;
        a.warp.polled_address = place.memory ? a.at : 0;
    }
}

void write(const Access &a, const char *from)
{
    const Place place = reach(a, true);
    annotate(a, place, true);
    if (place.weak)
        place.weak->store(place.bytes, from, a.bytes(), is_strong(a),
                          place.memory == simgpuHostMemory);
    else
        copy(a, place.bytes, from);
    a.warp.has_stored |= place.memory != simgpuNoMemory;
}

void update(const Access &a, const std::function<bool(char *)> &change)
{
    const Place place = reach(a, true);
    WeakMemory *weak = place.weak;
    annotate(a, place, true);
    if (weak)
        weak->before_atomic(place.bytes);
    (change(place.bytes) ? a.warp.has_stored : a.warp.has_polled) = true;
    if (weak)
        weak->after_atomic(place.bytes, a.bytes());
    annotate(a, place, false);
}

void acquire(Warp &warp, Scope scope)
{
    warp.block.has_unfenced_acquire |= scope == Scope::system;
    if (warp.block.weak)
        warp.block.weak->acquire(scope);
}

void release(Warp &warp, Scope scope)
{
    if (warp.block.has_unfenced_multicast && scope == Scope::system)
        die("%s releases multimem stores with no fence.proxy.alias", warp.block.name().c_str());
    tally(simgpuFences, scope == Scope::system);
    if (warp.block.weak)
        warp.block.weak->release(scope);
}

void tally(simgpuCounter counter, size_t amount) { count(totals[counter], amount); }

} // namespace simgpu

unsigned long long simgpuCount(simgpuCounter counter) { return simgpu::totals[counter]; }
unsigned long long simgpuPeerBytesRead(void) { return simgpu::peer_bytes_read; }
unsigned long long simgpuPeerBytesWritten(void) { return simgpu::peer_bytes_written; }
