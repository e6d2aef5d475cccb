#include "common.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

/* Each function with the suffix of its symbol. A device address passes as a pointer does. */
#define DRIVER_FUNCTIONS(X)                                                                        \
    X(GetErrorName, "", int, const char **)                                                        \
    X(DeviceGet, "", int *, int)                                                                   \
    X(DevicePrimaryCtxRetain, "", struct CUctx_st **, int)                                         \
    X(DevicePrimaryCtxRelease, "_v2", int)                                                         \
    X(CtxSetCurrent, "", struct CUctx_st *)                                                        \
    X(MemAlloc, "_v2", void **, size_t)                                                            \
    X(MemFree, "_v2", void *)                                                                      \
    X(MemcpyHtoDAsync, "_v2", void *, const void *, size_t, rlxStream_t)                           \
    X(MemcpyDtoHAsync, "_v2", void *, const void *, size_t, rlxStream_t)                           \
    X(StreamCreate, "", rlxStream_t *, unsigned)                                                   \
    X(StreamDestroy, "_v2", rlxStream_t)                                                           \
    X(StreamSynchronize, "", rlxStream_t)

enum { STREAM_NON_BLOCKING = 1 };

static int device;
static struct CUctx_st *context;

static struct {
#define X(name, suffix, ...) int (*(name))(__VA_ARGS__);
    DRIVER_FUNCTIONS(X)
#undef X
} cu;

static bool succeeds(int status, const char *function)
{
    const char *name = NULL;
    char message[128];

    if (status == 0)
        return true;
    cu.GetErrorName(status, &name);
    snprintf(message, sizeof message, "%s failed: %s (%d)", function, name ? name : "", status);
    rlxSetLastError(rlxUnhandledCudaError, message);
    return false;
}
#define CU(name, ...) succeeds(cu.name(__VA_ARGS__), "cu" #name)

static rlxResult_t result_of(bool success) { return success ? rlxSuccess : rlxUnhandledCudaError; }

static bool resolve(void *library, const char *symbol, void *function)
{
    void *address = library ? dlsym(library, symbol) : NULL;
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

/* The library has loaded and initialised the driver by now. */
rlxResult_t gpu_open(int ordinal, size_t bytes, void **memory, rlxStream_t *stream)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    bool complete = true;
#define X(name, suffix, ...) complete &= resolve(library, "cu" #name suffix, &cu.name);
    DRIVER_FUNCTIONS(X)
#undef X
    if (!complete)
        return rlxSetLastError(rlxUnhandledCudaError, "the CUDA driver lacks a basic function");
    return result_of(CU(DeviceGet, &device, ordinal) &&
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
