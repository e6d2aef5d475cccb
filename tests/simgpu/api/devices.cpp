/* Devices and their attributes. */
#include "settings.h"
#include "state.h"

#include <cstdio>

using namespace simgpu;

namespace {

int attribute(const Device &device, CUdevice_attribute which)
{
    switch (which) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
        return max_block_threads;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
        return 64;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
        return max_static_shared_bytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
        return max_shared_bytes;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
        return UINT16_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
        return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
        return warp_size;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return settings().architecture / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        return settings().architecture % 10;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
        return static_cast<int>(first_pci_bus) + device.physical;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
        return settings().virtual_memory;
#if CUDA_VERSION >= 12020
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED:
        return settings().multicast != Multicast::none;
#endif
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
        return settings().rdma != Rdma::none;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
        return settings().rdma == Rdma::flushed ? CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST : 0;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
        return settings().rdma == Rdma::ordered ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER : 0;
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS:
        return settings().pageable_access;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
        return 1;
    default:
        require(which > 0 && which < CU_DEVICE_ATTRIBUTE_MAX);
        return 0;
    }
}

} // namespace

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : initialise(); }

CUresult cuDriverGetVersion(int *version)
{
    if (!version)
        return CUDA_ERROR_INVALID_VALUE;
    *version = settings().driver_version;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count)
{
    return call([&] { output(count) = static_cast<int>(state().devices.size()); });
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    return call([&] { output(device) = device_at(ordinal).ordinal; });
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device)
{
    return call([&] {
        device_at(device);
        require(name && length > 0);
        snprintf(name, length, "rlx simulated GPU");
    });
}

CUresult cuDeviceGetPCIBusId(char *id, int length, CUdevice device)
{
    return call([&] {
        require(id && length > 0);
        snprintf(id, length, "0000:%02x:00.0",
                 attribute(device_at(device), CU_DEVICE_ATTRIBUTE_PCI_BUS_ID));
    });
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device)
{
    return call([&] {
        output(uuid) = {"rlx-simulated-"};
        uuid->bytes[15] = static_cast<char>(device_at(device).physical);
    });
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device)
{
    return call([&] {
        device_at(device);
        output(bytes) = settings().memory_bytes;
    });
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice device)
{
    return call([&] { output(pi) = attribute(device_at(device), attrib); });
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer)
{
    return call(
        [&] { output(can) = are_peers(device_at(device).physical, device_at(peer).physical); });
}
