#include "device/allocation.h"

#include "base/error.h"
#include "base/numa.h"
#include "device/virtual.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static void free_device(rlx_resource *memory, bool alive)
{
    if (alive)
        rlx_cu.MemFree(memory->device);
}

static void free_virtual(rlx_resource *memory, bool alive)
{
    rlx_virtual_free(memory->device, memory->bytes, alive);
}

static void unpin_mapping(rlx_resource *memory, bool alive)
{
    if (alive)
        rlx_cu.MemHostUnregister(memory->host);
    munmap(memory->host, memory->bytes);
}

/* This function's address marks pinned memory that no other process has, and so can be reused. */
static void unpin_private(rlx_resource *memory, bool alive) { unpin_mapping(memory, alive); }

static rlxResult_t keep(rlx_resource *made, rlx_resource **memory)
{
    *memory = malloc(sizeof **memory);
    if (!*memory) {
        made->release(made, true);
        return RLX_NO_MEMORY("a record of GPU memory");
    }
    **memory = *made;
    return rlxSuccess;
}

rlxResult_t rlx_allocation_describe(size_t bytes, bool is_virtual, rlx_resource *wanted)
{
    *wanted = (rlx_resource){.release = is_virtual ? free_virtual : free_device, .bytes = bytes};
    return rlx_context_get_current(&wanted->context);
}

static CUresult try_allocate(rlx_resource *wanted)
{
    return wanted->release == free_virtual ? rlx_virtual_allocate(&wanted->bytes, &wanted->device)
                                           : rlx_cu.MemAlloc(&wanted->device, wanted->bytes);
}

rlxResult_t rlx_allocate_device(size_t bytes, bool is_virtual, int rank, rlx_resource **memory)
{
    rlx_resource wanted;
    *memory = NULL;
    RLX_TRY(rlx_allocation_describe(bytes, is_virtual, &wanted));
    *memory = rlx_resource_reuse(&wanted, NULL);
    if (*memory)
        return rlxSuccess;

    CUresult result = try_allocate(&wanted);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
        rlx_resources_sweep(true);
        result = try_allocate(&wanted);
    }
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return RLX_FAIL(rlxUnhandledCudaError,
                        "rank %d is out of GPU memory: it needs %zu bytes more", rank, bytes);
    RLX_TRY(rlx_driver_check(result, is_virtual ? "cuMemCreate" : "cuMemAlloc"));
    return keep(&wanted, memory);
}

/* Takes ownership of the host mapping in `made`, even if it fails. */
static rlxResult_t pin(rlx_resource *made, rlx_resource **memory)
{
    rlxResult_t result = RLX_CU(MemHostRegister, made->host, made->bytes,
                                CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    const bool registered = result == rlxSuccess;
    if (registered)
        result = RLX_CU(MemHostGetDevicePointer, &made->device, made->host, 0);
    if (result == rlxSuccess)
        return keep(made, memory);
    made->release(made, registered);
    return result;
}

rlxResult_t rlx_allocate_pinned(size_t bytes, int numa, rlx_resource **memory)
{
    rlx_resource wanted = {.release = unpin_private, .bytes = rlx_round_up(bytes, 64 * RLX_KIB)};
    *memory = NULL;
    RLX_TRY(rlx_context_get_current(&wanted.context));
    *memory = rlx_resource_reuse(&wanted, NULL);
    if (*memory) {
        memset((*memory)->host, 0, wanted.bytes);
        return rlxSuccess;
    }

    wanted.host =
        mmap(NULL, wanted.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (wanted.host == MAP_FAILED)
        return RLX_FAIL_ERRNO(errno, "cannot reserve %zu bytes of memory for the GPU", bytes);
    /* A write after a fork must not move the memory from the GPU. */
    madvise(wanted.host, wanted.bytes, MADV_DONTFORK);
    rlx_numa_prefer(wanted.host, wanted.bytes, numa);
    return pin(&wanted, memory);
}

rlxResult_t rlx_allocate_mapping(int fd, size_t bytes, rlx_resource **memory)
{
    rlx_resource made = {.release = unpin_mapping, .bytes = bytes};
    *memory = NULL;
    RLX_TRY(rlx_context_get_current(&made.context));
    made.host = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (made.host == MAP_FAILED)
        return RLX_FAIL_ERRNO(errno, "cannot map %zu bytes of shared memory for the GPU", bytes);
    return pin(&made, memory);
}
