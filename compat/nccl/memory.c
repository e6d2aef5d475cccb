/* Allocation and registration. All of it is local, so none of it waits for its group to end. */
#include "comm.h"
#include "settings.h"

NCCL_EXPORT(ncclResult_t, ncclMemAlloc, void **ptr, size_t bytes)
{
    int device;
    NCCL_TRY(nccl_settings_find_device(__func__, &device));
    return nccl_from_rlx(rlxMemAlloc(ptr, bytes));
}

NCCL_EXPORT(ncclResult_t, ncclMemFree, void *ptr) { return nccl_from_rlx(rlxMemFree(ptr)); }

/* An empty buffer gets the NULL handle. */
static ncclResult_t add(const char *function, ncclComm_t comm, void *buffer, size_t bytes,
                        void **handle)
{
    if (!handle)
        return NCCL_REFUSE("%s: the pointer for the handle is NULL", function);
    *handle = NULL;
    NCCL_TRY(nccl_comm_enter(comm, function, NCCL_NEEDS_RANKS));
    return nccl_comm_leave(comm,
                           bytes ? rlxCommRegister(comm->rlx, buffer, bytes, handle) : rlxSuccess);
}

static ncclResult_t forget(const char *function, ncclComm_t comm, void *handle)
{
    NCCL_TRY(nccl_comm_enter(comm, function, NCCL_NEEDS_RANKS));
    return nccl_comm_leave(comm, rlxCommDeregister(comm->rlx, handle));
}

NCCL_EXPORT(ncclResult_t, ncclCommRegister, ncclComm_t comm, void *buffer, size_t bytes,
            void **handle)
{
    return add(__func__, comm, buffer, bytes, handle);
}

NCCL_EXPORT(ncclResult_t, ncclCommDeregister, ncclComm_t comm, void *handle)
{
    return forget(__func__, comm, handle);
}

/* Only the device-side API looks inside a window. For the other calls it is a registration. */
NCCL_EXPORT(ncclResult_t, ncclCommWindowRegister, ncclComm_t comm, void *buffer, size_t bytes,
            ncclWindow_t *window, int flags)
{
    void *handle;
    if (flags & ~NCCL_WIN_COLL_SYMMETRIC)
        return NCCL_REFUSE("%s: unknown flags %d", __func__, flags);
    const ncclResult_t result = add(__func__, comm, buffer, bytes, window ? &handle : NULL);
    if (window)
        *window = handle;
    return result;
}

NCCL_EXPORT(ncclResult_t, ncclCommWindowDeregister, ncclComm_t comm, ncclWindow_t window)
{
    return forget(__func__, comm, window);
}
