/* Allocating, pinning and sharing memory, and asking what a pointer is. */
#include "memory.h"
#include "pool.h"
#include "settings.h"
#include "stream.h"
#include "virtual.h"

#include <cstring>
#include <fstream>
#include <set>
#include <sys/mman.h>
#include <unistd.h>

using namespace simgpu;

namespace {

/* For a call that maps memory. It waits for no kernel, but a capture may forbid it. */
Device &device_to_map_for()
{
    Device &device = current_device();
    forbid_during_capture();
    return device;
}

uint64_t allocate(Kind kind, size_t bytes)
{
    Device &device = device_to_map_for();
    require(bytes > 0);
    const Region *region =
        kind == Kind::device ? allocate_device(device, bytes) : allocate_host(device, kind, bytes);
    require(region, CUDA_ERROR_OUT_OF_MEMORY);
    return region->begin;
}

Region &region_from(uint64_t begin, Kind kind, CUresult otherwise = CUDA_ERROR_INVALID_VALUE)
{
    Region *region = find_region(begin);
    require(region && region->begin == begin && region->kind == kind, otherwise);
    return *region;
}

/* Waits for the owner's kernels but not for its peers', which is the caller's duty. */
void release_when_idle(uint64_t begin, Kind kind, const char *caller)
{
    forbid_during_capture();
    synchronize_device(*region_from(begin, kind).owner, caller);
    release(region_from(begin, kind));
}

bool is_mapped_by_host(uint64_t begin, size_t bytes)
{
    const uint64_t slack = begin % getpagesize();
    return !is_device_address(begin) &&
           msync(reinterpret_cast<void *>(begin - slack), bytes + slack, MS_ASYNC) == 0;
}

/* The inode of what is mapped there, or 0. */
uint64_t file_at(uint64_t at)
{
    std::ifstream maps("/proc/self/maps");
    uint64_t begin, end, inode;
    for (std::string line; std::getline(maps, line);)
        if (sscanf(line.c_str(), "%lx-%lx %*s %*s %*s %lu", &begin, &end, &inode) == 3 &&
            begin <= at && at < end)
            return inode;
    return 0;
}

template <class T> void put(void *to, T value) { memcpy(to, &value, sizeof value); }

/* Nothing promises that the driver knows a graph's allocation before the graph is launched. */
const Region *known_region(uint64_t at)
{
    const Region *region = find_region(at);
    return region && !region->only_reserved ? region : nullptr;
}

/* Whether kernels of the current context can use the region. Without a context, any region counts.
 */
bool is_reachable(const Region &region)
{
    const ThreadState &thread = this_thread();
    const Device *device = thread.depth ? thread.contexts[thread.depth - 1] : region.owner;
    return !region.on_device() || region.is_mapped_for(*device);
}

/* With no region, every answer is zero. */
void answer(void *to, CUpointer_attribute which, const Region *region, uint64_t at)
{
    const Region r = region ? *region : Region{};
    const bool managed = region && r.kind == Kind::managed;
    const Reservation range =
        r.allocation ? *find_reservation(at) : Reservation{r.begin, r.bytes, r.id};
    require(to);
    switch (which) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        return put(to, r.allocation ? 0 : address(r.owner));
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        if (!region)
            return put(to, 0U);
        return put<unsigned>(to,
                             r.on_device() || managed ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        return put<int>(to, region ? r.owner->ordinal : 0);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        return put<uint64_t>(to, region && is_reachable(r) ? at : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        return put<uint64_t>(to, region && !r.on_device() ? at : 0);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        return put<unsigned>(to, managed);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        return put(to, range.begin);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        return put(to, range.bytes);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        return put(to, range.id);
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
        return put<uint64_t>(to, r.allocation ? r.allocation->id : 0);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        return put<uint64_t>(to, r.allocation ? r.allocation->description().handle_types : 0);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        return put<unsigned>(to, region && r.kind == Kind::device);
    default:
        throw Refusal{CUDA_ERROR_INVALID_VALUE};
    }
}

} // namespace

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    return call([&] {
        output(free_bytes) = settings().memory_bytes - current_device().used_bytes;
        output(total_bytes) = settings().memory_bytes;
    });
}

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t bytes)
{
    return call([&] { output(pointer) = allocate(Kind::device, bytes); });
}

CUresult cuMemAllocManaged(CUdeviceptr *dptr, size_t bytes, unsigned flags)
{
    return call([&] {
        require(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST);
        output(dptr) = allocate(Kind::managed, bytes);
    });
}

CUresult cuMemFree(CUdeviceptr pointer)
{
    return call([&] {
        current_device();
        const Region *region = find_region(pointer);
        if (region && region->kind == Kind::pooled)
            free_pooled(pointer);
        else if (pointer)
            release_when_idle(pointer, is_device_address(pointer) ? Kind::device : Kind::managed,
                              "cuMemFree");
    });
}

CUresult cuMemHostAlloc(void **pp, size_t bytes, unsigned /*flags*/)
{
    return call([&] { output(pp) = reinterpret_cast<void *>(allocate(Kind::pinned, bytes)); });
}

CUresult cuMemAllocHost(void **pointer, size_t bytes) { return cuMemHostAlloc(pointer, bytes, 0); }

CUresult cuMemFreeHost(void *pointer)
{
    return call([&] {
        current_device();
        if (pointer)
            release_when_idle(address(pointer), Kind::pinned, "cuMemFreeHost");
    });
}

CUresult cuMemHostRegister(void *pointer, size_t bytes, unsigned /*flags*/)
{
    return call([&] {
        Device &device = device_to_map_for();
        require(bytes > 0 && is_mapped_by_host(address(pointer), bytes));
        require(register_host(device, address(pointer), bytes),
                CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    });
}

CUresult cuMemHostUnregister(void *pointer)
{
    return call([&] {
        current_device();
        region_from(address(pointer), Kind::registered, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
        release_when_idle(address(pointer), Kind::registered, "cuMemHostUnregister");
    });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *device_pointer, void *pointer, unsigned flags)
{
    return call([&] {
        current_device();
        const Region *region = find_region(address(pointer));
        require(flags == 0 && region && !region->on_device());
        output(device_pointer) = address(pointer);
    });
}

CUresult cuMemGetAddressRange(CUdeviceptr *begin, size_t *bytes, CUdeviceptr pointer)
{
    return call([&] {
        current_device();
        const Region *region = find_region(pointer);
        require(region, CUDA_ERROR_NOT_FOUND);
        if (begin)
            *begin = region->begin;
        if (bytes)
            *bytes = region->bytes;
    });
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr)
{
    return call([&] {
        const Region *region = known_region(ptr);
        require(region &&
                (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER || is_reachable(*region)));
        answer(data, attribute, region, ptr);
    });
}

CUresult cuPointerGetAttributes(unsigned numAttributes, CUpointer_attribute *attributes,
                                void **data, CUdeviceptr ptr)
{
    return call([&] {
        require(attributes && data);
        const Region *region = known_region(ptr);
        for (unsigned i = 0; i < numAttributes; i++)
            answer(data[i], attributes[i], region, ptr);
    });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr dptr)
{
    static_assert(sizeof(Backing) <= sizeof(CUipcMemHandle));
    return call([&] {
        current_device();
        const Region *region = find_region(dptr);
        require(region && region->kind == Kind::device);
        output(handle) = {};
        put(handle, region->backing);
    });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *pointer, CUipcMemHandle handle, unsigned flags)
{
    return call([&] {
        stall_for_mapping("cuIpcOpenMemHandle");
        Device &device = device_to_map_for();
        Backing backing;
        memcpy(&backing, &handle, sizeof backing);
        require(pointer && backing.bytes > 0 && flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        require(backing.pid != getpid(), CUDA_ERROR_INVALID_CONTEXT);
        require(backing.physical == device.physical || are_peers(device.physical, backing.physical),
                CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);

        for (Region *open : regions_of(device)) {
            if (open->backing.inode == backing.inode && open->backing.offset == backing.offset) {
                open->opens++;
                *pointer = open->begin;
                return;
            }
        }
        const Region *region = import_device(device, backing);
        require(region, CUDA_ERROR_INVALID_HANDLE);
        *pointer = region->begin;
    });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr dptr)
{
    return call([&] {
        stall_device("cuIpcCloseMemHandle");
        Region &region = region_from(dptr, Kind::imported);
        if (--region.opens == 0)
            release(region);
    });
}

unsigned long long simgpuImportedBytes(void)
{
    unsigned long long bytes = 0;
    call([&] {
        for (const Device &device : state().devices)
            for (const Region *region : regions_of(device))
                if (region->kind == Kind::imported ||
                    (region->allocation && !region->allocation->payer))
                    bytes += region->bytes;
    });
    return bytes;
}

unsigned long long simgpuPinnedBytes(void)
{
    unsigned long long bytes = 0;
    std::set<uint64_t> files;
    call([&] {
        for (const Device &device : state().devices)
            for (const Region *region : regions_of(device))
                if (region->kind == Kind::pinned || region->kind == Kind::registered) {
                    const uint64_t file = file_at(region->begin);
                    bytes += !file || files.insert(file).second ? region->bytes : 0;
                }
    });
    return bytes;
}
