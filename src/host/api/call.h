/* What all public calls that move data have in common: collectives, one-sided calls, messages and
 * arrays. They enter the gate, choose the host or the device path, and check their buffers here, on
 * the caller's thread and under no lock. This is inline, since a small call is little else. */
#pragma once

#include "host/api/comm.h"
#include "host/api/group.h"

#include <rlx/rma.h>

/* Set the first three fields, and zero the rest. */
typedef struct {
    const char *function;
    rlxComm_t comm;
    rlxStream_t stream;
    rlx_gate_entry entry;
} rlx_api_call;

/* A refusal here counts against the open group, as any later one does. */
RLX_INLINE rlxResult_t rlx_call_enter(rlx_api_call *c)
{
    if (rlx_group_is_open() && rlx_group_uses(c->comm) &&
        !rlx_gate_is(&c->comm->core.gate, RLX_GATE_SHUT))
        return rlxSuccess;
    c->entry = RLX_ENTRY_UNCOUNTED;
    if (rlx_comm_is_handle(c->comm) && rlx_gate_try_enter_uncounted(&c->comm->core.gate))
        return rlxSuccess;
    c->entry = RLX_ENTRY_COUNTED;
    return rlx_group_note(rlx_comm_enter(c->comm, c->function));
}

/* Passes on the call's result. */
RLX_INLINE rlxResult_t rlx_call_leave(const rlx_api_call *c, rlxResult_t result)
{
    if (result != rlxSuccess)
        rlx_group_note(rlx_health_report(&c->comm->core.health, result));
    rlx_gate_end_entry(&c->comm->core.gate, c->entry);
    return result;
}

RLX_INLINE bool rlx_call_is_on_host(const rlx_api_call *c)
{
    return c->stream == RLX_STREAM_HOST || c->stream == RLX_STREAM_HOST_DEFERRED;
}

/* Without a GPU, the NULL stream means the host. Any other stream must suit the rank's GPU. */
RLX_INLINE rlxResult_t rlx_call_choose_path(rlx_api_call *c)
{
    if (!c->stream && c->comm->core.binding.ordinal == RLX_DEVICE_NONE)
        c->stream = RLX_STREAM_HOST;
    if (rlx_call_is_on_host(c))
        return rlxSuccess;
    RLX_TRY(rlx_comm_check_gpu(c->comm, c->function));
    return rlx_gpu_check_stream(c->comm->gpu, c->function, c->stream);
}

/* Refuses a buffer of `type` that the call's path cannot use, unless it is empty. It makes `*at`
 * the address by which that path reaches the buffer, and sets `*region` unless that is NULL. */
RLX_INLINE rlxResult_t rlx_call_check_buffer(const rlx_api_call *c, const char *name, uint64_t *at,
                                             uint64_t bytes, rlxDataType_t type, uint8_t *region)
{
    rlxComm_t comm = c->comm;
    const bool on_host = rlx_call_is_on_host(c);
    bool ordinary = false;

    if (region)
        *region = RLX_REGION_NONE;
    if (bytes == 0)
        return rlxSuccess;
    if (!*at)
        return RLX_REFUSE_AS(rlxErrorInvalidBuffer, "%s: %s is NULL", c->function, name);
    if (type != rlxUint8 && *at & (rlx_types[type].bytes - 1))
        return RLX_REFUSE_AS(rlxErrorInvalidBuffer, "%s: %s (%p) is not aligned for %s",
                             c->function, name, (void *)*at, rlx_types[type].name);
    if (!on_host)
        RLX_TRY(
            rlx_gpu_check_buffer(comm->gpu, c->function, name, at, bytes, c->stream, &ordinary));
    else if (comm->core.binding.ordinal != RLX_DEVICE_NONE)
        RLX_TRY(rlx_gpu_check_host_buffer(c->function, name, *at));
    if (region && (!on_host || bytes >= RLX_LEAST_HOST_ZERO_COPY))
        *region = rlx_memory_region(&comm->memory, on_host ? rlxMemHost : rlxMemDevice, *at, bytes,
                                    ordinary);
    return rlxSuccess;
}

/* The same for bytes that the CPU reads or writes, whatever the call's path. */
static inline rlxResult_t rlx_check_host_bytes(rlxComm_t comm, const char *function,
                                               const char *name, const void *at, size_t bytes)
{
    return rlx_call_check_buffer(&(rlx_api_call){function, comm, .stream = RLX_STREAM_HOST}, name,
                                 &(uint64_t){(uint64_t)at}, bytes, rlxUint8, NULL);
}
