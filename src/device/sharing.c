#include "device/sharing.h"

#include "device/virtual.h"

#include <string.h>

/* CU_MEM_HANDLE_TYPE_FABRIC, which toolkits before 12.3 do not name. */
#define FABRIC_HANDLE 8

/* The buffer ID of virtual memory may be that of its reserved addresses. */
static uint64_t find_id(uint64_t at)
{
    CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_BUFFER_ID,
                                        CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID};
    unsigned long long buffer = 0, block = 0;
    rlx_cu.PointerGetAttributes(2, attributes, (void *[]){&buffer, &block}, at);
    return rlx_mix(rlx_mix(0, buffer), block);
}

/* Returns false if no handle stands for the memory. */
static bool find_handle_type(uint64_t at, CUmemAllocationHandleType *type)
{
    CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                                        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    unsigned memory = 0, has_ipc = 0;
    int ordinal = -1;
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = {0};

    rlx_cu.PointerGetAttributes(3, attributes, (void *[]){&memory, &has_ipc, &ordinal}, at);
    *type = CU_MEM_HANDLE_TYPE_NONE;
    if (memory != CU_MEMORYTYPE_DEVICE || ordinal != rlx_driver_device())
        return false;
    if (has_ipc || rlx_cu.MemRetainAllocationHandle(&handle, (void *)at) != CUDA_SUCCESS)
        return has_ipc;
    rlx_cu.MemGetAllocationPropertiesFromHandle(&properties, handle);
    rlx_cu.MemRelease(handle);
    *type = properties.requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                : properties.requestedHandleTypes & FABRIC_HANDLE;
    return *type != CU_MEM_HANDLE_TYPE_NONE;
}

static bool add_piece(rlx_extent *extent, uint64_t at)
{
    CUmemAllocationHandleType type;
    CUdeviceptr begin;
    size_t bytes;
    if (!find_handle_type(at, &type) ||
        rlx_cu.MemGetAddressRange(&begin, &bytes, at) != CUDA_SUCCESS ||
        (extent->bytes && (!type || type != extent->handle_type)))
        return false;
    const rlx_piece piece = {begin, bytes, find_id(begin)};
    if (!extent->bytes)
        *extent = (rlx_extent){begin, .handle_type = type};
    extent->bytes += bytes;
    extent->id = rlx_mix(extent->id, piece.id);
    return RLX_PUSH(extent->pieces, piece);
}

bool rlx_extent_find(rlx_extent *extent, uint64_t at, uint64_t bytes)
{
    *extent = (rlx_extent){0};
    for (uint64_t next = at; next < at + bytes; next = extent->address + extent->bytes) {
        if (!add_piece(extent, next)) {
            rlx_extent_free(extent);
            break;
        }
    }
    return extent->bytes;
}

void rlx_extent_free(rlx_extent *extent)
{
    free(extent->pieces.at);
    *extent = (rlx_extent){0};
}

bool rlx_extent_is_current(const rlx_extent *extent, uint64_t at, uint64_t bytes)
{
    for (size_t i = 0; i < extent->pieces.count; i++) {
        const rlx_piece *p = &extent->pieces.at[i];
        if (p->address < at + bytes && at < p->address + p->bytes && find_id(p->address) != p->id)
            return false;
    }
    return true;
}

bool rlx_extent_grant(const rlx_extent *extent, CUdevice device)
{
    return !extent->handle_type ||
           rlx_virtual_grant(extent->address, extent->bytes, device) == CUDA_SUCCESS;
}

bool rlx_extent_export(const rlx_extent *extent, size_t piece, rlx_piece_handle *handle, int *fd)
{
    const rlx_piece *p = &extent->pieces.at[piece];
    CUmemGenericAllocationHandle own;
    memset(handle, 0, sizeof *handle); /* its padding is sent too */
    handle->bytes = p->bytes;
    handle->extent_bytes = extent->bytes;
    handle->type = extent->handle_type;
    *fd = -1;
    if (!handle->type)
        return rlx_cu.IpcGetMemHandle(&handle->opaque, p->address) == CUDA_SUCCESS;
    if (rlx_cu.MemRetainAllocationHandle(&own, (void *)p->address) != CUDA_SUCCESS)
        return false;
    const CUresult result = rlx_cu.MemExportToShareableHandle(
        handle->type == FABRIC_HANDLE ? (void *)&handle->opaque : fd, own, handle->type, 0);
    rlx_cu.MemRelease(own);
    return result == CUDA_SUCCESS;
}

static bool map_piece(rlx_resource *range, size_t offset, const rlx_piece_handle *handle, int fd)
{
    CUmemGenericAllocationHandle theirs;
    void *given = handle->type == FABRIC_HANDLE ? (void *)&handle->opaque : (void *)(intptr_t)fd;
    if ((!range->device && rlx_virtual_reserve(range->bytes, &range->device) != CUDA_SUCCESS) ||
        rlx_cu.MemImportFromShareableHandle(&theirs, given, handle->type) != CUDA_SUCCESS)
        return false;
    const CUresult result = rlx_virtual_map(range->device + offset, handle->bytes, theirs);
    rlx_cu.MemRelease(theirs);
    return result == CUDA_SUCCESS;
}

bool rlx_import_add(rlx_import *import, const rlx_piece_handle *handle, int fd)
{
    rlx_resource *range = &import->resource;
    range->bytes = handle->extent_bytes;
    import->is_virtual = handle->type;
    if (!RLX_RESERVE(import->sizes, 1) ||
        !(import->is_virtual
              ? map_piece(range, import->mapped_bytes, handle, fd)
              : rlx_cu.IpcOpenMemHandle(&range->device, handle->opaque,
                                        CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) == CUDA_SUCCESS))
        return false;
    import->sizes.at[import->sizes.count++] = handle->bytes;
    import->mapped_bytes += handle->bytes;
    return true;
}

/* Virtual memory outlasts its context. */
void rlx_import_close(rlx_resource *import, bool alive)
{
    rlx_import *whole = (rlx_import *)import;
    CUdeviceptr at = import->device;
    for (size_t i = 0; i < whole->sizes.count; at += whole->sizes.at[i++]) {
        if (whole->is_virtual)
            rlx_cu.MemUnmap(at, whole->sizes.at[i]);
        else if (alive)
            rlx_cu.IpcCloseMemHandle(at);
    }
    if (whole->is_virtual && import->device)
        rlx_cu.MemAddressFree(import->device, import->bytes);
    free(whole->sizes.at);
}
