/* A network card's accesses to device memory. Unless the GPU orders them itself, its writes stay
 * back until cuFlushGPUDirectRDMAWrites, however long that takes. */
#include "memory.h"
#include "settings.h"
#include "state.h"

#include <cstring>

using namespace simgpu;

namespace {

struct Write {
    uint64_t to, region_id;
    std::vector<char> bytes;
};

auto &withheld = *new std::map<const Device *, std::vector<Write>>;
bool ignores_flushes;

const Region &region_of(const void *at, size_t bytes)
{
    const Region *region = find_region(address(at));
    if (settings().rdma == Rdma::none || !region || !region->is_allocated_on_device() ||
        !region->holds(address(at), bytes))
        die("a network card cannot reach %zu bytes at %p", bytes, at);
    return *region;
}

} // namespace

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target,
                                    CUflushGPUDirectRDMAWritesScope /*scope*/)
{
    return call([&] {
        const Device &device = current_device();
        require(target == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX);
        require(settings().rdma == Rdma::flushed, CUDA_ERROR_NOT_SUPPORTED);
        tally(simgpuRdmaFlushes, 1);
        for (const Write &write : std::exchange(withheld[&device], {})) {
            /* A write to memory that has been freed since must not land in its successor. */
            const Region *region = find_region(write.to);
            if (!ignores_flushes && region && region->id == write.region_id)
                copy_bytes(write.to, address(write.bytes.data()), write.bytes.size());
        }
    });
}

void simgpuRdmaRead(void *to, const void *from, size_t bytes)
{
    call([&] {
        region_of(from, bytes);
        copy_bytes(address(to), address(from), bytes);
    });
}

void simgpuRdmaWrite(void *to, const void *from, size_t bytes)
{
    call([&] {
        const Region &region = region_of(to, bytes);
        const char *first = static_cast<const char *>(from);
        if (settings().rdma == Rdma::ordered)
            copy_bytes(address(to), address(from), bytes);
        else
            withheld[region.owner].push_back({address(to), region.id, {first, first + bytes}});
    });
}

void simgpuIgnoreFlushes(int ignores)
{
    call([&] { ignores_flushes = ignores; });
}
