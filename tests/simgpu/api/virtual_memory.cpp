/* Virtual memory management, and multicast objects. No call here waits for kernels unless
 * SIMGPU_MAPPING_WAITS is set, so a kernel that outlasts cuMemUnmap faults. */
#include "settings.h"
#include "stream.h"
#include "virtual.h"

#include <algorithm>
#include <cstring>
#include <fcntl.h>

using namespace simgpu;

namespace {

struct Handle {
    std::shared_ptr<Allocation> allocation;
    unsigned references;
};

/* Never destroyed, like the rest of the driver's state. */
auto &handles = *new std::map<CUmemGenericAllocationHandle, Handle>;

CUmemGenericAllocationHandle retain(const std::shared_ptr<Allocation> &allocation)
{
    Handle &handle = handles[allocation->id];
    handle = {allocation, handle.references + 1};
    return allocation->id;
}

std::shared_ptr<Allocation> allocation_of(CUmemGenericAllocationHandle handle)
{
    require(handles.count(handle));
    return handles[handle].allocation;
}

[[maybe_unused]] std::shared_ptr<Allocation> multicast_object(CUmemGenericAllocationHandle handle)
{
    require(allocation_of(handle)->is_multicast());
    return allocation_of(handle);
}

Device &device_in(const CUmemLocation &location)
{
    require(settings().virtual_memory, CUDA_ERROR_NOT_SUPPORTED);
    require(location.type == CU_MEM_LOCATION_TYPE_DEVICE);
    return device_at(location.id);
}

Device *find_visible(int physical)
{
    for (Device &device : state().devices)
        if (device.physical == physical)
            return &device;
    return nullptr;
}

Region &mapping_at(uint64_t at)
{
    Region *region = find_region(at);
    require(region && region->allocation);
    return *region;
}

/* The driver blocks until all devices have been added, which is for ever if a process has died. */
void require_all_added(const Description &d, const char *caller)
{
    if (static_cast<unsigned>(__builtin_popcountll(d.added)) < d.devices)
        die("%s would block: not all devices have been added to the multicast object", caller);
}

} // namespace

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop,
                                       CUmemAllocationGranularity_flags /*option*/)
{
    return call([&] {
        device_in(output(prop).location);
        output(granularity) = page_bytes;
    });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *prop, unsigned long long flags)
{
    return call([&] {
        Device &device = device_in(output(prop).location);
        require(handle && size && size % page_bytes == 0 && flags == 0 &&
                prop->type == CU_MEM_ALLOCATION_TYPE_PINNED);
        require(size <= settings().memory_bytes - device.used_bytes, CUDA_ERROR_OUT_OF_MEMORY);
        const auto made = Allocation::create(size, device.physical, prop->requestedHandleTypes);
        require(made != nullptr, CUDA_ERROR_OUT_OF_MEMORY);
        made->payer = &device;
        device.used_bytes += size;
        *handle = retain(made);
    });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *addr)
{
    return call([&] { output(handle) = retain(mapping_at(address(addr)).allocation); });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    return call([&] {
        if (!handles.count(handle))
            die("cuMemRelease of a handle that has been released already");
        if (--handles[handle].references == 0)
            handles.erase(handle);
    });
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *prop,
                                                CUmemGenericAllocationHandle handle)
{
    return call([&] {
        const Description &d = allocation_of(handle)->description();
        require(find_visible(d.physical));
        output(prop) = {};
        prop->type = CU_MEM_ALLOCATION_TYPE_PINNED;
        prop->requestedHandleTypes = static_cast<CUmemAllocationHandleType>(d.handle_types);
        prop->location = {CU_MEM_LOCATION_TYPE_DEVICE, find_visible(d.physical)->ordinal};
    });
}

CUresult cuMemExportToShareableHandle(void *shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType,
                                      unsigned long long flags)
{
    return call([&] {
        const auto allocation = allocation_of(handle);
        const Backing backing = allocation->backing();
        require(shareableHandle && flags == 0 &&
                allocation->description().handle_types & handleType);
        if (handleType != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
            memcpy(shareableHandle, &backing, sizeof backing);
            return;
        }
        /* Nothing promises that the descriptor is closed at an exec. */
        const int fd = *static_cast<int *>(shareableHandle) = fcntl(backing.fd, F_DUPFD, 3);
        require(fd >= 0, CUDA_ERROR_OPERATING_SYSTEM);
    });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *osHandle,
                                        CUmemAllocationHandleType shHandleType)
{
    return call([&] {
        current_device();
        Backing backing = {};
        const bool is_descriptor = shHandleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        if (!is_descriptor)
            memcpy(&backing, osHandle, sizeof backing);
        const auto opened = is_descriptor ? Allocation::open(static_cast<int>(address(osHandle)))
                                          : Allocation::open(backing);
        require(handle && opened);
        require(opened->is_multicast() || find_visible(opened->description().physical),
                CUDA_ERROR_INVALID_DEVICE);
        *handle = retain(opened);
    });
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr /*addr*/,
                             unsigned long long flags)
{
    return call([&] {
        require(settings().virtual_memory, CUDA_ERROR_NOT_SUPPORTED);
        require(ptr && size && size % page_bytes == 0 && !(alignment & (alignment - 1)) &&
                flags == 0);
        *ptr = reserve_addresses(size, std::max<uint64_t>(alignment, page_bytes));
        require(*ptr, CUDA_ERROR_OUT_OF_MEMORY);
    });
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size)
{
    return call([&] { require(free_addresses(ptr, size)); });
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags)
{
    return call([&] {
        stall_for_mapping("cuMemMap");
        const auto allocation = allocation_of(handle);
        const Description &d = allocation->description();
        require(offset == 0 && size == d.bytes, CUDA_ERROR_NOT_SUPPORTED);
        require(ptr % page_bytes == 0 && flags == 0);
        if (allocation->is_multicast())
            require_all_added(d, "cuMemMap");
        Device &owner = allocation->is_multicast() ? current_device() : *find_visible(d.physical);
        require(map_allocation(owner, ptr, allocation));
    });
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size)
{
    return call([&] {
        stall_for_mapping("cuMemUnmap");
        Region &region = mapping_at(ptr);
        require(region.begin == ptr && region.bytes == size);
        release(region);
    });
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count)
{
    return call([&] {
        require(desc && size && count);
        for (uint64_t at = ptr; at < ptr + size; at += mapping_at(at).bytes) {
            Region &region = mapping_at(at);
            const Description &d = region.allocation->description();
            require(region.begin == at && at + region.bytes <= ptr + size);
            for (const CUmemAccessDesc *each = desc; each < desc + count; each++) {
                const Device &device = device_in(each->location);
                require(each->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
                require(region.kind == Kind::multicast ? d.added >> device.physical & 1
                                                       : device.physical == d.physical ||
                                                             are_peers(device.physical, d.physical),
                        CUDA_ERROR_INVALID_DEVICE);
                __atomic_fetch_or(&region.accessors, 1ULL << device.ordinal, __ATOMIC_RELAXED);
            }
        }
    });
}

#if CUDA_VERSION >= 12020

CUresult cuMulticastGetGranularity(size_t *granularity, const CUmulticastObjectProp *prop,
                                   CUmulticastGranularity_flags option)
{
    return call([&] {
        require(settings().multicast != Multicast::none, CUDA_ERROR_NOT_SUPPORTED);
        require(prop);
        output(granularity) = option == CU_MULTICAST_GRANULARITY_MINIMUM ? page_bytes : 512 << 20;
    });
}

CUresult cuMulticastCreate(CUmemGenericAllocationHandle *mcHandle,
                           const CUmulticastObjectProp *prop)
{
    return call([&] {
        require(settings().multicast != Multicast::none, CUDA_ERROR_NOT_SUPPORTED);
        require(mcHandle && prop && prop->numDevices > 1 && prop->size &&
                prop->size % page_bytes == 0 && prop->flags == 0);
        const auto made = Allocation::create(prop->size, -1, prop->handleTypes);
        require(made != nullptr, CUDA_ERROR_OUT_OF_MEMORY);
        made->description().devices = prop->numDevices;
        *mcHandle = retain(made);
    });
}

CUresult cuMulticastAddDevice(CUmemGenericAllocationHandle mcHandle, CUdevice dev)
{
    return call([&] {
        Description &d = multicast_object(mcHandle)->description();
        const uint64_t bit = 1ULL << device_at(dev).physical, before = d.added.fetch_or(bit);
        require(!(before & bit) && static_cast<unsigned>(__builtin_popcountll(before)) < d.devices);
    });
}

CUresult cuMulticastBindAddr(CUmemGenericAllocationHandle mcHandle, size_t mcOffset,
                             CUdeviceptr memptr, size_t size, unsigned long long flags)
{
    return call([&] {
        const auto object = multicast_object(mcHandle);
        const Region &region = mapping_at(memptr);
        Description &d = object->description();
        require_all_added(d, "cuMulticastBindAddr");
        require(settings().multicast != Multicast::no_daemon, CUDA_ERROR_SYSTEM_NOT_READY);
        require(region.kind == Kind::mapped && region.begin == memptr && size <= region.bytes &&
                (mcOffset | size) % page_bytes == 0 && mcOffset + size <= d.bytes && flags == 0 &&
                d.added >> region.backing.physical & 1 &&
                (!d.handle_types || region.allocation->description().handle_types));
        unsigned index = d.binding_count;
        do
            require(index < std::size(d.bindings), CUDA_ERROR_OUT_OF_MEMORY);
        while (!d.binding_count.compare_exchange_weak(index, index + 1));
        Binding &binding = d.bindings[index];
        binding.offset = mcOffset;
        binding.memory = region.backing;
        binding.memory.bytes = size;
        binding.is_live = true;
        object->own[&binding] = region.allocation;
    });
}

CUresult cuMulticastUnbind(CUmemGenericAllocationHandle mcHandle, CUdevice dev, size_t mcOffset,
                           size_t size)
{
    return call([&] {
        auto &own = multicast_object(mcHandle)->own;
        const auto found = std::find_if(own.begin(), own.end(), [&](const auto &each) {
            const Binding &b = *each.first;
            return b.memory.physical == device_at(dev).physical && b.offset == mcOffset &&
                   b.memory.bytes == size;
        });
        if (found == own.end())
            die("cuMulticastUnbind of a range that no call has bound");
        found->first->is_live = false;
        own.erase(found);
    });
}

#endif
