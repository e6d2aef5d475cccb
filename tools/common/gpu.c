#include "common.h"
#include "driver.h"

#define CU(name, ...) (DRIVER_CALL(name, __VA_ARGS__) == rlxSuccess)

static int device;
static struct CUctx_st *context;

static rlxResult_t result_of(bool success) { return success ? rlxSuccess : rlxUnhandledCudaError; }

rlxResult_t gpu_open(int ordinal, size_t bytes, void **memory, rlxStream_t *stream)
{
    return result_of(driver_load() == rlxSuccess && CU(DeviceGet, &device, ordinal) &&
                     CU(DevicePrimaryCtxRetain, &context, device) && CU(CtxSetCurrent, context) &&
                     CU(StreamCreate, stream, STREAM_NON_BLOCKING) && CU(MemAlloc, memory, bytes));
}

void gpu_close(void *memory, rlxStream_t stream)
{
    if (memory)
        cu.MemFree(memory);
    if (stream)
        cu.StreamDestroy(stream);
    if (context) {
        cu.CtxSetCurrent(NULL);
        cu.DevicePrimaryCtxRelease(device);
    }
}

rlxResult_t gpu_wait(rlxStream_t stream) { return result_of(CU(StreamSynchronize, stream)); }

rlxResult_t gpu_upload(void *to, const void *host, size_t bytes, rlxStream_t stream)
{
    return result_of(CU(MemcpyHtoDAsync, to, host, bytes, stream) && CU(StreamSynchronize, stream));
}

rlxResult_t gpu_download(void *host, const void *from, size_t bytes, rlxStream_t stream)
{
    return result_of(CU(MemcpyDtoHAsync, host, from, bytes, stream) &&
                     CU(StreamSynchronize, stream));
}
