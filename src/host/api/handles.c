/* The public calls on memory that one rank has allocated alone, by its handle. */
#include "host/rma/handles.h"

#include "host/api/one_sided.h"

static rlxResult_t check_mailbox(rlxComm_t comm, const char *function)
{
    const rlx_agent *agent = comm->agent;
    if (agent && agent->mailboxes_made)
        return rlxSuccess;
    return RLX_FAIL(rlxInvalidUsage,
                    "%s: call rlxMailboxCreate on all ranks first, which starts the thread that "
                    "serves handles",
                    function);
}

rlxResult_t rlxLocalGetHandle(rlxLocalHandle_t *handle, const void *ptr, rlxComm_t comm)
{
    rlx_allocation a;
    RLX_NEED(handle);
    *handle = (rlxLocalHandle_t){.rank = RLX_NO_RANK};
    RLX_ENTER(comm);
    RLX_TRY(check_mailbox(comm, __func__));
    rlx_heap *heap = &comm->memory.local;
    if (!rlx_heap_locate(heap, (uint64_t)ptr, &a) ||
        (uint64_t)ptr != heap->segments[a.segment].base + a.offset)
        return RLX_REFUSE_AS(rlxErrorInvalidBuffer,
                             "rlxLocalGetHandle: %p did not come from rlxLocalAlloc on this "
                             "communicator, or has been freed",
                             ptr);
    *handle = rlx_handle_make(comm->core.team.rank, &a);
    return rlxSuccess;
}

static rlxResult_t start(rlx_api_call *c, const char *name, const rlx_handle_access *access)
{
    const rlxLocalHandle_t *handle = access->handle;
    RLX_TRY(rlx_one_sided_begin(c));
    if (!rlx_call_is_on_host(c))
        return rlx_one_sided_refuse_stream(c);
    RLX_TRY(check_mailbox(c->comm, c->function));
    if (handle->rank < 0 || handle->rank >= c->comm->core.team.nranks || !handle->bytes)
        return RLX_REFUSE_AS(rlxErrorBadData, "%s: the handle did not come from rlxLocalGetHandle",
                             c->function);
    const uint64_t room = handle->bytes - rlx_min(access->offset, handle->bytes);
    if (access->bytes > room)
        return RLX_REFUSE_VALUE(rlxErrorInvalidBuffer, rlxQuantityBytes, room, access->bytes,
                                "%s: %llu bytes at offset %llu do not fit the handle's %llu",
                                c->function, (unsigned long long)access->bytes,
                                (unsigned long long)access->offset,
                                (unsigned long long)handle->bytes);
    if (access->atomic && access->offset % access->bytes)
        return RLX_REFUSE_AS(rlxErrorInvalidBuffer, "%s: offset %llu is not aligned to %d bytes",
                             c->function, (unsigned long long)access->offset, (int)access->bytes);
    if (access->own || !access->atomic)
        RLX_TRY(rlx_check_host_bytes(c->comm, c->function, name, access->own, access->bytes));
    if (!access->atomic)
        rlx_byte_counter_add(access->kind == RLX_RECORD_PUT ? &c->comm->bytes_put
                                                            : &c->comm->bytes_got,
                             access->bytes, c->entry);
    return rlx_handle_start(c->comm->agent, c->function, access, rlx_one_sided_is_blocking(c));
}

rlxResult_t rlxHandlePut(rlxLocalHandle_t handle, size_t offset, const void *src, size_t bytes,
                         rlxComm_t comm, rlxStream_t stream)
{
    rlx_api_call c = {__func__, comm, .stream = stream};
    const rlx_handle_access access = {RLX_RECORD_PUT, &handle, offset, bytes, .own = (void *)src};
    RLX_TRY(rlx_call_enter(&c));
    return rlx_one_sided_end(&c, start(&c, "src", &access));
}

rlxResult_t rlxHandleGet(void *dst, rlxLocalHandle_t handle, size_t offset, size_t bytes,
                         rlxComm_t comm, rlxStream_t stream)
{
    rlx_api_call c = {__func__, comm, .stream = stream};
    const rlx_handle_access access = {RLX_RECORD_GET, &handle, offset, bytes, .own = dst};
    RLX_TRY(rlx_call_enter(&c));
    return rlx_one_sided_end(&c, start(&c, "dst", &access));
}

static rlxResult_t apply(rlx_api_call *c, const rlxLocalHandle_t *handle, size_t offset,
                         rlx_atomic atomic, void *old, rlxDataType_t type)
{
    RLX_TRY(rlx_one_sided_set_type(c, &atomic, type));
    return start(
        c, "old",
        &(rlx_handle_access){RLX_RECORD_ATOMIC, handle, offset, atomic.bytes, old, &atomic});
}

rlxResult_t rlxHandleAtomic(rlxLocalHandle_t handle, size_t offset, uint64_t value, void *old,
                            rlxDataType_t type, rlxAtomicOp_t op, rlxComm_t comm,
                            rlxStream_t stream)
{
    rlx_api_call c = {__func__, comm, .stream = stream};
    RLX_TRY(rlx_call_enter(&c));
    const rlxResult_t checked = rlx_atomic_check_op(__func__, op);
    return rlx_one_sided_end(
        &c, checked != rlxSuccess
                ? checked
                : apply(&c, &handle, offset, (rlx_atomic){value, .op = op}, old, type));
}

rlxResult_t rlxHandleCompareSwap(rlxLocalHandle_t handle, size_t offset, uint64_t expected,
                                 uint64_t value, void *old, rlxDataType_t type, rlxComm_t comm,
                                 rlxStream_t stream)
{
    rlx_api_call c = {__func__, comm, .stream = stream};
    const rlx_atomic atomic = {value, expected, .op = RLX_COMPARE_SWAP};
    RLX_TRY(rlx_call_enter(&c));
    return rlx_one_sided_end(&c, apply(&c, &handle, offset, atomic, old, type));
}
