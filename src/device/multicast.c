#include "device/multicast.h"

#include "base/error.h"
#include "device/virtual.h"

#if CUDA_VERSION >= 12020

typedef struct {
    rlx_resource resource;
    CUmemGenericAllocationHandle handle;
    CUdevice device;
    RLX_VECTOR(size_t) bound; /* the pieces' sizes, since each is unbound as it was bound */
    bool is_mapped;
} multicast;

static CUmulticastObjectProp describe(int ranks, size_t bytes)
{
    return (CUmulticastObjectProp){ranks, bytes, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0};
}

rlxResult_t rlx_multicast_check(int ranks, size_t *page)
{
    const CUmulticastObjectProp properties = describe(ranks, 0);
    if (!rlx_cu.MulticastCreate || !rlx_driver_attribute(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED))
        return RLX_FAIL(rlxUnsupported, "the GPU has no NVLink switch that can reduce");
    return RLX_CU(MulticastGetGranularity, page, &properties, CU_MULTICAST_GRANULARITY_MINIMUM);
}

rlxResult_t rlx_multicast_create(int ranks, size_t bytes, int *fd)
{
    const CUmulticastObjectProp properties = describe(ranks, bytes);
    CUmemGenericAllocationHandle handle;
    RLX_TRY(RLX_CU(MulticastCreate, &handle, &properties));
    const rlxResult_t result =
        RLX_CU(MemExportToShareableHandle, fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    rlx_cu.MemRelease(handle);
    return result;
}

/* An object outlasts its context. */
static void leave(rlx_resource *object, bool alive)
{
    (void)alive;
    multicast *m = (multicast *)object;
    if (m->is_mapped)
        rlx_cu.MemUnmap(object->device, object->bytes);
    if (object->device)
        rlx_cu.MemAddressFree(object->device, object->bytes);
    for (size_t i = 0, offset = 0; i < m->bound.count; offset += m->bound.at[i++])
        rlx_cu.MulticastUnbind(m->handle, m->device, offset, m->bound.at[i]);
    rlx_cu.MemRelease(m->handle);
    free(m->bound.at);
}

rlxResult_t rlx_multicast_join(int fd, size_t bytes, rlx_resource **object)
{
    multicast made = {{.release = leave, .bytes = bytes}, .device = rlx_driver_device()};
    *object = NULL;
    RLX_TRY(rlx_context_get_current(&made.resource.context));
    RLX_TRY(RLX_CU(MemImportFromShareableHandle, &made.handle, (void *)(intptr_t)fd,
                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    multicast *m = malloc(sizeof *m);
    if (!m) {
        leave(&made.resource, true);
        return RLX_NO_MEMORY("a record of GPU memory");
    }
    *m = made;
    *object = &m->resource;
    return RLX_CU(MulticastAddDevice, m->handle, m->device);
}

rlxResult_t rlx_multicast_bind(rlx_resource *object, const rlx_extent *extent)
{
    multicast *m = (multicast *)object;
    if (!RLX_RESERVE(m->bound, extent->pieces.count))
        return RLX_NO_MEMORY("a record of GPU memory");
    for (size_t offset = 0; offset < object->bytes && m->bound.count < extent->pieces.count;) {
        const rlx_piece *piece = &extent->pieces.at[m->bound.count];
        const size_t bytes = rlx_min(piece->bytes, object->bytes - offset);
        RLX_TRY(RLX_CU(MulticastBindAddr, m->handle, offset, piece->address, bytes, 0));
        offset += m->bound.at[m->bound.count++] = bytes;
    }
    RLX_TRY(rlx_driver_check(rlx_virtual_reserve(object->bytes, &object->device),
                             "cuMemAddressReserve"));
    RLX_TRY(
        rlx_driver_check(rlx_virtual_map(object->device, object->bytes, m->handle), "cuMemMap"));
    m->is_mapped = true;
    return rlxSuccess;
}

#else

static rlxResult_t refuse(void)
{
    return RLX_FAIL(rlxUnsupported, "this rlx was built with a CUDA toolkit before 12.2");
}

#pragma GCC diagnostic ignored "-Wunused-parameter"
rlxResult_t rlx_multicast_check(int ranks, size_t *page) { return refuse(); }
rlxResult_t rlx_multicast_create(int ranks, size_t bytes, int *fd) { return refuse(); }
rlxResult_t rlx_multicast_join(int fd, size_t bytes, rlx_resource **object) { return refuse(); }
rlxResult_t rlx_multicast_bind(rlx_resource *object, const rlx_extent *extent) { return refuse(); }

#endif
