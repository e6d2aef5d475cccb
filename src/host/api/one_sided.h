/* What the public one-sided calls have in common, on symmetric memory (rma.c) and by a handle
 * (handles.c). The rules of call.h hold here too. */
#pragma once

#include "host/api/call.h"
#include "host/rma/atomics.h"

RLX_INLINE rlxResult_t rlx_one_sided_begin(rlx_api_call *c)
{
    RLX_TRY(rlx_comm_check_usable(c->comm, c->function));
    return rlx_call_choose_path(c);
}

RLX_INLINE bool rlx_one_sided_is_blocking(const rlx_api_call *c)
{
    return !rlx_group_is_open() && c->stream != RLX_STREAM_HOST_DEFERRED;
}

/* Passes on the call's result. */
RLX_INLINE rlxResult_t rlx_one_sided_end(const rlx_api_call *c, rlxResult_t result)
{
    if (result == rlxSuccess && rlx_group_is_open() && c->stream == RLX_STREAM_HOST)
        result = rlx_group_add_flush(c->comm);
    return rlx_call_leave(c, result);
}

static inline rlxResult_t rlx_one_sided_refuse_stream(const rlx_api_call *c)
{
    return RLX_REFUSE_AS(rlxErrorWrongDevice, "%s works on host memory only: pass RLX_STREAM_HOST",
                         c->function);
}

RLX_INLINE rlxResult_t rlx_one_sided_set_type(const rlx_api_call *c, rlx_atomic *atomic,
                                              rlxDataType_t type)
{
    RLX_TRY(rlx_check_type(type, c->function));
    if (rlx_types[type].is_float || rlx_types[type].bytes < sizeof(uint32_t))
        return RLX_REFUSE_AS(rlxErrorUnsupportedType, "%s: %s is not a 32- or 64-bit integer",
                             c->function, rlx_types[type].name);
    atomic->bytes = rlx_types[type].bytes;
    atomic->is_signed = type == rlxInt32 || type == rlxInt64;
    return rlxSuccess;
}
