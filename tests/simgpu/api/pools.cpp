/* Memory pools and stream-ordered allocation, also as nodes of a captured graph.
 *
 * A pool keeps no memory in reserve, so a use after a free always faults. Its memory has no legacy
 * IPC handle, and cuCtxEnablePeerAccess does not open it to other devices. */
#include "pool.h"
#include "stream.h"

#include <algorithm>

using namespace simgpu;

namespace {

struct Pool {
    Device &device;
    bool is_default;
    std::map<CUmemPool_attribute, uint64_t> attributes;
};

/* The memory lasts while the program, a queued free or a graph refers to this. */
struct PoolAllocation : Immovable {
    PoolAllocation(std::shared_ptr<Pool> from, const Region &made)
        : pool(std::move(from)), begin(made.begin), bytes(made.bytes), id(made.id)
    {
        auto &attributes = pool->attributes;
        const uint64_t used = attributes[CU_MEMPOOL_ATTR_USED_MEM_CURRENT] += bytes;
        attributes[CU_MEMPOOL_ATTR_USED_MEM_HIGH] =
            std::max(attributes[CU_MEMPOOL_ATTR_USED_MEM_HIGH], used);
    }
    ~PoolAllocation();

    /* Null once the context has been reset. */
    Region *region() const
    {
        Region *found = find_region(begin);
        return found && found->id == id ? found : nullptr;
    }

    std::shared_ptr<Pool> pool;
    uint64_t begin, bytes, id;
};

/* Allocations are listed by their region's ID, since a reset frees their addresses. */
struct Pools {
    Table<CUmemoryPool, Pool> table;
    std::map<const Device *, CUmemoryPool> defaults, chosen;
    std::map<uint64_t, std::weak_ptr<PoolAllocation>> all;
    std::map<uint64_t, std::shared_ptr<PoolAllocation>> unfreed;
};

Pools &pools()
{
    static auto *const all = new Pools;
    return *all;
}

PoolAllocation::~PoolAllocation()
{
    pool->attributes[CU_MEMPOOL_ATTR_USED_MEM_CURRENT] -= bytes;
    pools().all.erase(id);
    if (Region *live = region())
        release(*live);
}

CUmemoryPool add_pool(Device &device, bool is_default)
{
    return pools().table.add(
        std::make_shared<Pool>(Pool{device,
                                    is_default,
                                    {{CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES, 1},
                                     {CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC, 1},
                                     {CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 1}}}));
}

CUmemoryPool default_pool(Device &device)
{
    CUmemoryPool &pool = pools().defaults[&device];
    return pool = pool ? pool : add_pool(device, true);
}

CUmemoryPool current_pool(Device &device)
{
    CUmemoryPool chosen = pools().chosen[&device];
    return chosen ? chosen : default_pool(device);
}

/* The first three attributes are of type int, and the others have 64 bits. */
bool is_flag(CUmemPool_attribute which) { return which < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD; }

Work holding(const std::shared_ptr<PoolAllocation> &allocation)
{
    return {nullptr, [allocation] {}, nullptr};
}

void capture_memory_node(Stream &stream, CUgraphNodeType type,
                         const std::shared_ptr<PoolAllocation> &allocation)
{
    Node node = {holding(allocation)};
    node.type = type;
    node.at_launch = [allocation, type] {
        if (type == CU_GRAPH_NODE_TYPE_MEM_FREE)
            pools().unfreed.erase(allocation->id);
        else
            pools().unfreed[allocation->id] = allocation;
        if (Region *region = allocation->region())
            region->only_reserved = false;
    };
    capture_node(stream, std::move(node));
}

uint64_t allocate_from_pool(CUmemoryPool handle, size_t bytes, Stream &stream)
{
    const auto pool = pools().table[handle];
    if (bytes == 0)
        return 0;
    Region *region = allocate_device(pool->device, bytes);
    require(region, CUDA_ERROR_OUT_OF_MEMORY);
    region->kind = Kind::pooled;
    const auto allocation = std::make_shared<PoolAllocation>(pool, *region);
    pools().all[region->id] = allocation;
    if (stream.captured.capture) {
        region->only_reserved = true;
        capture_memory_node(stream, CU_GRAPH_NODE_TYPE_MEM_ALLOC, allocation);
    } else {
        pools().unfreed[region->id] = allocation;
    }
    return region->begin;
}

const Region &region_to_free(uint64_t begin)
{
    const Region *region = find_region(begin);
    require(region && region->begin == begin &&
            (region->kind == Kind::pooled || region->kind == Kind::device));
    return *region;
}

} // namespace

void simgpu::free_pooled(uint64_t begin)
{
    const uint64_t id = region_to_free(begin).id;
    require(pools().unfreed.erase(id));
}

CUresult cuMemAllocAsync(CUdeviceptr *dptr, size_t bytesize, CUstream hStream)
{
    return call([&] {
        const auto stream = find_stream(hStream);
        require(dptr);
        *dptr = allocate_from_pool(current_pool(stream->device), bytesize, *stream);
    });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *dptr, size_t bytesize, CUmemoryPool pool,
                                 CUstream hStream)
{
    return call([&] {
        require(dptr);
        *dptr = allocate_from_pool(pool, bytesize, *find_stream(hStream));
    });
}

CUresult cuMemFreeAsync(CUdeviceptr dptr, CUstream hStream)
{
    return call([&] {
        const auto stream = find_stream(hStream);
        if (!dptr)
            return;
        const Region &region = region_to_free(dptr);
        const uint64_t id = region.id;
        if (region.kind == Kind::device) {
            require(!stream->captured.capture);
            const auto free = [dptr, id] {
                if (Region *live = find_region(dptr); live && live->id == id)
                    release(*live);
            };
            enqueue(*stream, {nullptr, free, nullptr});
            return;
        }
        const auto allocation = pools().all.at(id).lock();
        if (stream->captured.capture) {
            capture_memory_node(*stream, CU_GRAPH_NODE_TYPE_MEM_FREE, allocation);
        } else {
            free_pooled(dptr);
            enqueue(*stream, holding(allocation));
        }
    });
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool_out, CUdevice dev)
{
    return call([&] { output(pool_out) = default_pool(device_at(dev)); });
}

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice dev)
{
    return call([&] { output(pool) = current_pool(device_at(dev)); });
}

CUresult cuDeviceSetMemPool(CUdevice dev, CUmemoryPool pool)
{
    return call([&] {
        require(&pools().table[pool]->device == &device_at(dev));
        pools().chosen[&device_at(dev)] = pool;
    });
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *poolProps)
{
    return call([&] {
        require(pool && poolProps && poolProps->allocType == CU_MEM_ALLOCATION_TYPE_PINNED);
        require(poolProps->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                    poolProps->handleTypes == CU_MEM_HANDLE_TYPE_NONE,
                CUDA_ERROR_NOT_SUPPORTED);
        *pool = add_pool(device_at(poolProps->location.id), false);
    });
}

CUresult cuMemPoolDestroy(CUmemoryPool pool)
{
    return call([&] {
        const auto found = pools().table[pool];
        require(!found->is_default);
        if (pools().chosen[&found->device] == pool)
            pools().chosen.erase(&found->device);
        pools().table.remove(pool);
    });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void *value)
{
    return call([&] {
        auto &attributes = pools().table[pool]->attributes;
        require(value);
        const uint64_t given =
            is_flag(attr) ? *static_cast<unsigned *>(value) : *static_cast<uint64_t *>(value);
        if (attr == CU_MEMPOOL_ATTR_USED_MEM_HIGH || attr == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) {
            require(given == 0);
            attributes[CU_MEMPOOL_ATTR_USED_MEM_HIGH] =
                attributes[CU_MEMPOOL_ATTR_USED_MEM_CURRENT];
            return;
        }
        require(attr > 0 && attr <= CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
        attributes[attr] = given;
    });
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void *value)
{
    return call([&] {
        auto &attributes = pools().table[pool]->attributes;
        require(value && attr > 0 && attr <= CU_MEMPOOL_ATTR_USED_MEM_HIGH);
        if (attr == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
            attr = CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
        if (attr == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)
            attr = CU_MEMPOOL_ATTR_USED_MEM_HIGH;
        if (is_flag(attr))
            *static_cast<int *>(value) = static_cast<int>(attributes[attr]);
        else
            *static_cast<uint64_t *>(value) = attributes[attr];
    });
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t /*minBytesToKeep*/)
{
    return call([&] { pools().table[pool]; });
}
