#include "device/virtual.h"

#include "base/gpu_link.h"

bool rlx_virtual_is_supported(void)
{
    return rlx_driver_attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) &&
           rlx_driver_attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
}

CUresult rlx_virtual_reserve(size_t bytes, CUdeviceptr *at)
{
    return rlx_cu.MemAddressReserve(at, bytes, RLX_GPU_PAGE, 0, 0);
}

CUresult rlx_virtual_grant(CUdeviceptr at, size_t bytes, CUdevice device)
{
    const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, device},
                                    CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return rlx_cu.MemSetAccess(at, bytes, &access, 1);
}

CUresult rlx_virtual_map(CUdeviceptr at, size_t bytes, CUmemGenericAllocationHandle handle)
{
    CUresult result = rlx_cu.MemMap(at, bytes, 0, handle, 0);
    if (result == CUDA_SUCCESS &&
        (result = rlx_virtual_grant(at, bytes, rlx_driver_device())) != CUDA_SUCCESS)
        rlx_cu.MemUnmap(at, bytes);
    return result;
}

CUresult rlx_virtual_allocate(size_t *bytes, CUdeviceptr *at)
{
    const CUmemAllocationProp properties = {
        CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {CU_MEM_LOCATION_TYPE_DEVICE, rlx_driver_device()},
        .allocFlags.gpuDirectRDMACapable =
            rlx_driver_attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)};
    CUmemGenericAllocationHandle handle;
    size_t page = 0;
    CUresult result =
        rlx_cu.MemGetAllocationGranularity(&page, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    if (result != CUDA_SUCCESS)
        return result;
    *bytes = rlx_round_up(*bytes, page);
    if ((result = rlx_cu.MemCreate(&handle, *bytes, &properties, 0)) != CUDA_SUCCESS)
        return result;
    if ((result = rlx_virtual_reserve(*bytes, at)) == CUDA_SUCCESS &&
        (result = rlx_virtual_map(*at, *bytes, handle)) != CUDA_SUCCESS)
        rlx_cu.MemAddressFree(*at, *bytes);
    rlx_cu.MemRelease(handle);
    return result;
}

/* cuMemUnmap need not wait for the kernels that use the memory. cuCtxSynchronize would, but it
 * spoils any capture in the context, so a free does the waiting unless the GPU is full. */
void rlx_virtual_free(CUdeviceptr at, size_t bytes, bool alive)
{
    CUdeviceptr spare;
    if (alive && rlx_cu.MemAlloc(&spare, 1) == CUDA_SUCCESS)
        rlx_cu.MemFree(spare);
    else if (alive)
        rlx_cu.CtxSynchronize();
    rlx_cu.MemUnmap(at, bytes);
    rlx_cu.MemAddressFree(at, bytes);
}
