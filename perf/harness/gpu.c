#include "gpu.h"

#include "fail.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

/* Each function with the suffix of its symbol, which fixes its arguments for good. A device
 * address is a 64-bit integer there, and passes as a pointer does. */
#define DRIVER_FUNCTIONS(X)                                                                        \
    X(Init, "", unsigned)                                                                          \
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
    X(StreamSynchronize, "", rlxStream_t)                                                          \
    X(StreamBeginCapture, "_v2", rlxStream_t, int)                                                 \
    X(StreamEndCapture, "", rlxStream_t, struct CUgraph_st **)                                     \
    X(GraphInstantiateWithFlags, "", perf_graph *, struct CUgraph_st *, unsigned long long)        \
    X(GraphDestroy, "", struct CUgraph_st *)                                                       \
    X(GraphLaunch, "", perf_graph, rlxStream_t)                                                    \
    X(GraphExecDestroy, "", perf_graph)

struct CUgraph_st;
enum { STREAM_NON_BLOCKING = 1, CAPTURE_THREAD_LOCAL = 1 };

static struct {
#define X(name, suffix, ...) int (*(name))(__VA_ARGS__);
    DRIVER_FUNCTIONS(X)
#undef X
} cu;

static void require(int result, const char *function)
{
    const char *name = NULL;

    if (result == 0)
        return;
    cu.GetErrorName(result, &name);
    PERF_FAIL("%s failed: %s (%d)", function, name ? name : "unknown error", result);
}
#define CU(name, ...) require(cu.name(__VA_ARGS__), "cu" #name)

static void resolve(void *library, const char *symbol, void *function)
{
    void *address = dlsym(library, symbol);
    if (!address)
        PERF_FAIL("the CUDA driver has no %s", symbol);
    memcpy(function, &address, sizeof address);
}

static void load(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        PERF_FAIL("cannot load the CUDA driver: %s", dlerror());
#define X(name, suffix, ...) resolve(library, "cu" #name suffix, &cu.name);
    DRIVER_FUNCTIONS(X)
#undef X
    CU(Init, 0);
}

/* One thread may drive several GPUs, so each function starts with this. */
static void enter(const perf_gpu *gpu) { CU(CtxSetCurrent, gpu->context); }

perf_gpu perf_gpu_open(int ordinal)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    perf_gpu gpu = {0};

    pthread_once(&once, load);
    CU(DeviceGet, &gpu.device, ordinal);
    CU(DevicePrimaryCtxRetain, &gpu.context, gpu.device);
    enter(&gpu);
    CU(StreamCreate, &gpu.stream, STREAM_NON_BLOCKING);
    return gpu;
}

void perf_gpu_close(const perf_gpu *gpu)
{
    enter(gpu);
    CU(StreamDestroy, gpu->stream);
    CU(CtxSetCurrent, NULL);
    CU(DevicePrimaryCtxRelease, gpu->device);
}

void *perf_gpu_alloc(const perf_gpu *gpu, size_t bytes)
{
    void *memory = NULL;

    enter(gpu);
    CU(MemAlloc, &memory, bytes);
    return memory;
}

void perf_gpu_free(const perf_gpu *gpu, void *memory)
{
    enter(gpu);
    CU(MemFree, memory);
}

void perf_gpu_wait(const perf_gpu *gpu)
{
    enter(gpu);
    CU(StreamSynchronize, gpu->stream);
}

void perf_gpu_upload(const perf_gpu *gpu, void *device, const void *host, size_t bytes)
{
    enter(gpu);
    if (bytes)
        CU(MemcpyHtoDAsync, device, host, bytes, gpu->stream);
    CU(StreamSynchronize, gpu->stream);
}

void perf_gpu_download(const perf_gpu *gpu, void *host, const void *device, size_t bytes)
{
    enter(gpu);
    if (bytes)
        CU(MemcpyDtoHAsync, host, device, bytes, gpu->stream);
    CU(StreamSynchronize, gpu->stream);
}

void perf_gpu_begin_capture(const perf_gpu *gpu)
{
    enter(gpu);
    CU(StreamBeginCapture, gpu->stream, CAPTURE_THREAD_LOCAL);
}

perf_graph perf_gpu_end_capture(const perf_gpu *gpu)
{
    struct CUgraph_st *captured = NULL;
    perf_graph graph = NULL;

    enter(gpu);
    CU(StreamEndCapture, gpu->stream, &captured);
    CU(GraphInstantiateWithFlags, &graph, captured, 0);
    CU(GraphDestroy, captured);
    return graph;
}

void perf_gpu_launch(const perf_gpu *gpu, perf_graph graph)
{
    enter(gpu);
    CU(GraphLaunch, graph, gpu->stream);
}

void perf_gpu_destroy_graph(const perf_gpu *gpu, perf_graph graph)
{
    enter(gpu);
    CU(GraphExecDestroy, graph);
}
