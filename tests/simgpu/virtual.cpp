#include "virtual.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace simgpu {
namespace {

uint64_t bytes_offset(uint64_t bytes) { return round_up(sizeof(Description) + bytes / granule); }

} // namespace

std::shared_ptr<Allocation> Allocation::create(uint64_t bytes, int physical, unsigned handle_types)
{
    const int fd = memfd_create("simgpu-virtual", MFD_CLOEXEC);
    auto made = ftruncate(fd, bytes_offset(bytes) + bytes) == 0 ? open(fd) : nullptr;
    close(fd);
    if (made) {
        made->description().bytes = bytes;
        made->description().physical = physical;
        made->description().handle_types = handle_types;
    }
    return made;
}

std::shared_ptr<Allocation> Allocation::open(int fd)
{
    struct stat status = {};
    if (fstat(fd, &status) != 0 || static_cast<size_t>(status.st_size) < sizeof(Description))
        return nullptr;
    void *at =
        mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
    if (at == MAP_FAILED)
        return nullptr;
    auto made = std::make_shared<Allocation>();
    made->mapping = at;
    made->file_bytes = status.st_size;
    made->fd = fcntl(fd, F_DUPFD_CLOEXEC, 3);
    return made->fd < 0 ? nullptr : made;
}

std::shared_ptr<Allocation> Allocation::open(const Backing &backing)
{
    const int fd = open_backing(backing);
    auto made = open(fd);
    close(fd);
    return made;
}

Allocation::~Allocation()
{
    if (payer)
        payer->used_bytes -= description().bytes;
    for (const auto &[binding, memory] : own)
        binding->is_live = false;
    munmap(mapping, file_bytes);
    close(fd);
}

uint8_t *Allocation::states() const { return reinterpret_cast<uint8_t *>(&description() + 1); }

Backing Allocation::backing() const
{
    const Description &d = description();
    return {bytes_offset(d.bytes), d.bytes, inode_of(fd), getpid(), fd, d.physical};
}

bool Allocation::find_copies(uint64_t offset, size_t bytes, std::vector<char *> &copies)
{
    const Description &d = description();
    unsigned found = 0;
    copies.clear();
    for (const Binding *b = d.bindings; b < d.bindings + d.binding_count; b++) {
        if (!b->is_live || offset - b->offset >= b->memory.bytes)
            continue;
        found++;
        auto &memory = copies_by_inode[b->memory.inode];
        if (const Hidden hidden; !memory && !(memory = open(b->memory)))
            continue;
        Region view = {};
        view.begin = address(memory->mapping) + b->memory.offset - window_bytes;
        view.bytes = b->memory.bytes;
        view.states = memory->states();
        copies.push_back(device_bytes(view, view.begin + offset - b->offset, bytes));
    }
    return found == d.devices;
}

} // namespace simgpu
