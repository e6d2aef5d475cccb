#include "memory.h"

#include "settings.h"
#include "virtual.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fcntl.h>
#include <map>
#include <mutex>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace simgpu {
namespace {

uint64_t span(uint64_t bytes) { return round_up(bytes) + round_up(round_up(bytes) / granule); }
uint64_t span(const Region &r) { return r.allocation ? r.bytes : span(r.bytes); }
char *pointer(uint64_t at) { return reinterpret_cast<char *>(at); }

struct AddressSpace {
    std::map<uint64_t, Region> regions;
    std::map<uint64_t, Reservation> reservations; /* from the top of the window down */
    std::atomic<uint64_t> last_id{0};

    int fd = -1;
    uint64_t inode = 0;
    uint64_t file_bytes = 0; /* only grows, so a stale import never sees a new allocation */

    /* The engine works from its own copy of the host regions, and locks only to renew it. */
    std::mutex regions_mutex;
    uint64_t unmappings = 0;
    std::atomic<bool> copy_is_stale{false};
    std::vector<Region> host_copy;
};

AddressSpace *addresses;

void *map_nothing(void *at, size_t bytes, int protection, int flags)
{
    void *got =
        mmap(at, bytes, protection, flags | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (got == MAP_FAILED)
        die("cannot reserve %zu bytes of addresses: %s", bytes, strerror(errno));
    return got;
}

void point_granules(const Region &region, Region *to)
{
    const uint64_t first = (region.begin - device_base) / granule;
    for (uint64_t g = 0; g < span(region) / granule; g++)
        by_granule[first + g].store(to, std::memory_order_release);
}

Region *add(Kind kind, Device &owner, uint64_t begin, size_t bytes, const Backing &backing = {},
            const std::shared_ptr<Allocation> &allocation = nullptr)
{
    const std::lock_guard lock(addresses->regions_mutex);
    Region &region = addresses->regions[begin];
    region = {kind, &owner, begin, bytes, new_buffer_id(), backing, 1};
    region.allocation = allocation;
    region.states = allocation
                        ? allocation->states()
                        : reinterpret_cast<uint8_t *>(begin + window_bytes + round_up(bytes));
    if (region.on_device())
        point_granules(region, &region);
    else
        addresses->copy_is_stale = true;
    return &region;
}

/* First fit, so that a freed address comes back at once, as it does on a real GPU. */
uint64_t find_gap(uint64_t bytes)
{
    uint64_t at = device_base + granule;
    for (auto next = addresses->regions.lower_bound(at);
         next != addresses->regions.end() && next->second.on_device() && next->first - at < bytes;
         ++next)
        at = next->first + span(next->second);
    const auto &reserved = addresses->reservations;
    return at + bytes <= (reserved.empty() ? device_base + window_bytes : reserved.begin()->first)
               ? at
               : 0;
}

bool map_windows(uint64_t at, uint64_t bytes, int fd, uint64_t offset)
{
    const auto map = [&](int window, int flags) {
        return mmap(pointer(at + window * window_bytes), bytes, PROT_READ | PROT_WRITE,
                    flags | MAP_FIXED | MAP_NORESERVE, fd, offset) != MAP_FAILED;
    };
    return map(1, MAP_SHARED) && (settings().peers != Peers::broken || map(2, MAP_PRIVATE));
}

bool has_regions(uint64_t at, uint64_t bytes)
{
    const auto next = addresses->regions.lower_bound(at);
    return find_region(at) || (next != addresses->regions.end() && next->first - at < bytes);
}

Region *map_device(Kind kind, Device &owner, const Backing &backing, int fd)
{
    const uint64_t bytes = span(backing.bytes), at = find_gap(bytes);
    return at && map_windows(at, bytes, fd, backing.offset)
               ? add(kind, owner, at, backing.bytes, backing)
               : nullptr;
}

std::string path_of(const Backing &backing)
{
    return "/proc/" + std::to_string(backing.pid) + "/fd/" + std::to_string(backing.fd);
}

bool leave_fresh(uint8_t *state, GranuleState next)
{
    uint8_t expected = fresh;
    return __atomic_compare_exchange_n(state, &expected, next, false, __ATOMIC_ACQ_REL,
                                       __ATOMIC_ACQUIRE);
}

const Region &live_region(uint64_t at)
{
    const Region *region = find_region(at);
    if (!region || region->kind == Kind::multicast)
        die("a queued copy or memset reaches %#lx, which has been freed", at);
    return *region;
}

char *host_view(uint64_t at, size_t bytes)
{
    if (!is_device_address(at))
        return pointer(at);
    for (uint64_t next = at, end; next < at + bytes; next = end) {
        const Region &region = live_region(next);
        end = std::min(at + bytes, region.begin + region.bytes);
        device_bytes(region, next, end - next);
    }
    return pointer(at + window_bytes);
}

/* Whole granules that were never touched are zero already, and need no pages. */
void zero_device(uint64_t at, size_t bytes)
{
    while (bytes) {
        const Region &region = live_region(at);
        const size_t part = std::min(bytes, granule - (at - region.begin) % granule);
        if (part < granule || !leave_fresh(region.states + (at - region.begin) / granule, ready))
            memset(host_view(at, part), 0, part);
        at += part;
        bytes -= part;
    }
}

[[gnu::noinline]] void renew_host_copy()
{
    const Hidden hidden;
    const std::lock_guard lock(addresses->regions_mutex);
    addresses->copy_is_stale = false;
    addresses->host_copy.clear();
    for (const auto &[begin, region] : addresses->regions)
        if (!region.on_device())
            addresses->host_copy.push_back(region);
}

} // namespace

uint64_t new_buffer_id() { return ++addresses->last_id; }

uint64_t inode_of(int fd)
{
    struct stat status = {};
    fstat(fd, &status);
    return status.st_ino;
}

void reserve_address_space()
{
    addresses = new AddressSpace;
    device_base = round_up(
        reinterpret_cast<uint64_t>(map_nothing(nullptr, 3 * window_bytes + granule, PROT_NONE, 0)));
    by_granule = static_cast<std::atomic<Region *> *>(
        map_nothing(nullptr, window_bytes / granule * sizeof(void *), PROT_READ | PROT_WRITE, 0));
    addresses->fd = memfd_create("simgpu", MFD_CLOEXEC);
    if (addresses->fd < 0)
        die("memfd_create: %s", strerror(errno));
    addresses->inode = inode_of(addresses->fd);
}

Region *allocate_device(Device &owner, size_t bytes)
{
    if (bytes > settings().memory_bytes - owner.used_bytes)
        return nullptr;
    const Backing backing = {addresses->file_bytes, bytes,         addresses->inode, getpid(),
                             addresses->fd,         owner.physical};
    addresses->file_bytes += span(bytes);
    if (ftruncate(addresses->fd, addresses->file_bytes) != 0)
        return nullptr;
    Region *region = map_device(Kind::device, owner, backing, addresses->fd);
    if (region)
        owner.used_bytes += bytes;
    return region;
}

bool has_owner(const Backing &backing)
{
    struct stat status = {};
    return stat(path_of(backing).c_str(), &status) == 0 && status.st_ino == backing.inode;
}

int open_backing(const Backing &backing)
{
    return has_owner(backing) ? open(path_of(backing).c_str(), O_RDWR | O_CLOEXEC) : -1;
}

/* A granule stays free after each, so that an overrun faults. The first few have no bit in their
 * lower half, which shows an address that has been cut to 32 bits. */
uint64_t reserve_addresses(uint64_t bytes, uint64_t alignment)
{
    if (addresses->reservations.size() < 4)
        alignment = std::max(alignment, uint64_t{1} << 32);
    const auto below = [&](uint64_t end) { return (end - granule - bytes) & -alignment; };
    if (bytes >= window_bytes)
        return 0;
    uint64_t at = below(device_base + window_bytes);
    for (auto next = addresses->reservations.rbegin();
         next != addresses->reservations.rend() && next->first + next->second.bytes >= at; ++next)
        at = below(next->first);
    if (!is_device_address(at) || has_regions(at - granule, granule + bytes))
        return 0;
    addresses->reservations[at] = {at, bytes, new_buffer_id()};
    return at;
}

bool free_addresses(uint64_t begin, uint64_t bytes)
{
    const Reservation *found = find_reservation(begin);
    return found && found->bytes == bytes && !has_regions(begin, bytes) &&
           addresses->reservations.erase(begin);
}

const Reservation *find_reservation(uint64_t at)
{
    auto after = addresses->reservations.upper_bound(at);
    if (after == addresses->reservations.begin())
        return nullptr;
    const Reservation &found = (--after)->second;
    return at - found.begin < found.bytes ? &found : nullptr;
}

Region *map_allocation(Device &owner, uint64_t at, const std::shared_ptr<Allocation> &allocation)
{
    const Backing backing = allocation->backing();
    const Reservation *room = find_reservation(at);
    if (!room || at + backing.bytes > room->begin + room->bytes || has_regions(at, backing.bytes) ||
        !map_windows(at, backing.bytes, backing.fd, backing.offset))
        return nullptr;
    return add(allocation->is_multicast() ? Kind::multicast : Kind::mapped, owner, at,
               backing.bytes, backing, allocation);
}

Region *import_device(Device &owner, const Backing &backing)
{
    const int fd = open_backing(backing);
    if (fd < 0)
        return nullptr;
    Region *region = map_device(Kind::imported, owner, backing, fd);
    close(fd);
    return region;
}

Region *allocate_host(Device &owner, Kind kind, size_t bytes)
{
    void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return nullptr;
    memset(memory, poison, bytes);
    return add(kind, owner, reinterpret_cast<uint64_t>(memory), bytes);
}

Region *register_host(Device &owner, uint64_t begin, size_t bytes)
{
    return has_regions(begin, bytes) ? nullptr : add(Kind::registered, owner, begin, bytes);
}

void release(Region &region)
{
    const Region gone = region;
    {
        const std::lock_guard lock(addresses->regions_mutex);
        if (gone.on_device())
            point_granules(gone, nullptr);
        else
            addresses->copy_is_stale = true;
        addresses->regions.erase(gone.begin);
        addresses->unmappings++;
    }
    for (int window = 1; gone.on_device() && window <= 2; window++)
        map_nothing(pointer(gone.begin + window * window_bytes), span(gone), PROT_NONE, MAP_FIXED);
    if (gone.is_allocated_on_device()) {
        fallocate(addresses->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, gone.backing.offset,
                  span(gone.bytes));
        gone.owner->used_bytes -= gone.bytes;
    } else if (gone.kind == Kind::pinned || gone.kind == Kind::managed) {
        munmap(pointer(gone.begin), gone.bytes);
    }
}

Region *find_region(uint64_t at)
{
    auto after = addresses->regions.upper_bound(at);
    if (after == addresses->regions.begin())
        return nullptr;
    Region &region = (--after)->second;
    return region.holds(at, 1) ? &region : nullptr;
}

std::vector<Region *> regions_of(const Device &owner)
{
    std::vector<Region *> found;
    for (auto &[begin, region] : addresses->regions)
        if (region.owner == &owner)
            found.push_back(&region);
    return found;
}

bool is_one_run(uint64_t at, size_t bytes)
{
    for (const Region *region; (region = find_region(at)) && region->kind != Kind::multicast;) {
        if (region->holds(at, bytes) || region->kind != Kind::mapped)
            return region->holds(at, bytes);
        bytes -= region->begin + region->bytes - at;
        at = region->begin + region->bytes;
    }
    return false;
}

std::mutex &mapping_mutex() { return addresses->regions_mutex; }
uint64_t count_unmappings() { return addresses->unmappings; }

const Region *find_host_for_kernel(uint64_t at)
{
    if (addresses->copy_is_stale.load(std::memory_order_acquire))
        renew_host_copy();
    const std::vector<Region> &host = addresses->host_copy;
    const auto after = std::partition_point(
        host.begin(), host.end(), [at](const Region &region) { return region.begin <= at; });
    if (after != host.begin() && after[-1].holds(at, 1))
        return &after[-1];
    static const Region pageable = {Kind::registered, nullptr, 0, UINT64_MAX, 0, {}, 1};
    return settings().pageable_access ? &pageable : nullptr;
}

void poison_granule(const Region &region, uint64_t g)
{
    const Hidden hidden;
    uint8_t *state = region.states + g;
    if (leave_fresh(state, poisoning)) {
        char *first = pointer(region.begin + window_bytes + g * granule);
        const size_t bytes = std::min(granule, region.bytes - g * granule);
#ifdef MADV_POPULATE_WRITE
        madvise(first, bytes, MADV_POPULATE_WRITE); /* cheaper than a fault for each page */
#endif
        memset(first, poison, bytes);
        __atomic_store_n(state, ready, __ATOMIC_RELEASE);
    }
    /* The limit is for a process that is killed halfway. */
    for (int tries = 0; __atomic_load_n(state, __ATOMIC_ACQUIRE) != ready && tries < 20'000;
         tries++)
        usleep(50);
    __atomic_store_n(state, ready, __ATOMIC_RELEASE);
}

char *lost_bytes(char *bytes) { return bytes + window_bytes; }

void copy_bytes(uint64_t to, uint64_t from, size_t bytes)
{
    memmove(host_view(to, bytes), host_view(from, bytes), bytes);
}

void fill_bytes(uint64_t to, uint32_t value, size_t width, size_t count)
{
    if (value == 0 && is_device_address(to)) {
        zero_device(to, width * count);
        return;
    }
    char *bytes = host_view(to, width * count);
    memcpy(bytes, &value, width);
    for (size_t done = width; done < width * count; done *= 2)
        memcpy(bytes + done, bytes, std::min(done, width * count - done));
}

std::string describe_word(uint64_t at)
{
    const Region *region = find_region(at);
    if (!region)
        return "memory that has been freed";
    uint64_t word;
    memcpy(&word, host_view(at, sizeof word), sizeof word);
    const std::string where =
        region->on_device() ? "GPU " + std::to_string(region->backing.physical) : "host";
    char text[128];
    snprintf(text, sizeof text, "%#lx+%#lx (%s) = %#lx", region->begin, at - region->begin,
             where.c_str(), word);
    return text;
}

} // namespace simgpu
