#include "device/driver.h"

#include "base/error.h"
#include "base/numa.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

rlx_driver rlx_cu;

static int device_count;
static char absence[160];

static const char *error_name(CUresult result)
{
    const char *name = NULL;
    return rlx_cu.GetErrorName(result, &name) == CUDA_SUCCESS && name ? name : "an unknown error";
}

static bool resolve(PFN_cuGetProcAddress_v12000 look_up, const char *name, int version, void *slot)
{
    CUdriverProcAddressQueryResult status;
    void *function = NULL;
    if (look_up(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, &status) !=
            CUDA_SUCCESS ||
        !function) {
        snprintf(absence, sizeof absence, "the CUDA driver has no %s: it is a stub, or too old",
                 name);
        return false;
    }
    memcpy(slot, &function, sizeof function);
    return true;
}

static void load(void)
{
    static const struct {
        const char *name;
        int version;
        void *slot;
    } functions[] = {
#define X(name, version) {"cu" #name, version, &rlx_cu.name},
        RLX_DRIVER_FUNCTIONS(X)
#undef X
    };

    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    const PFN_cuGetProcAddress_v12000 look_up =
        library ? (PFN_cuGetProcAddress_v12000)dlsym(library, "cuGetProcAddress_v2") : NULL;
    if (!look_up) {
        snprintf(absence, sizeof absence, "%s",
                 library ? "the CUDA driver is older than 12.0"
                         : "there is no CUDA driver (libcuda.so.1)");
        return;
    }
    for (size_t i = 0; i < RLX_COUNT_OF(functions); i++)
        if (!resolve(look_up, functions[i].name, functions[i].version, functions[i].slot))
            return;

    int count = 0;
    CUresult result = rlx_cu.Init(0);
    if (result == CUDA_SUCCESS)
        result = rlx_cu.DeviceGetCount(&count);
    if (result == CUDA_SUCCESS && count > 0)
        device_count = count;
    else
        snprintf(absence, sizeof absence, "the CUDA driver finds no GPU (%s)", error_name(result));
}

int rlx_driver_devices(const char **why)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (why && !device_count)
        *why = absence;
    return device_count;
}

rlxResult_t rlx_driver_check(CUresult result, const char *function)
{
    if (result == CUDA_SUCCESS)
        return rlxSuccess;
    return RLX_BLAME_STATUS(rlxUnhandledCudaError, rlxErrorExecution, RLX_NO_RANK, rlxOriginCuda,
                            (int)result, "%s failed with %s", function, error_name(result));
}

rlxResult_t rlx_driver_pin(void *host, size_t bytes, CUdeviceptr *device)
{
    RLX_TRY(RLX_CU(MemHostRegister, host, bytes,
                   CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
    const rlxResult_t result = RLX_CU(MemHostGetDevicePointer, device, host, 0);
    if (result != rlxSuccess)
        rlx_cu.MemHostUnregister(host);
    return result;
}

/* A bit for each rlx_driver_enter() that has not been left, the latest lowest: whether it pushed.
 */
static RLX_THREAD_LOCAL unsigned pushed;

rlxResult_t rlx_driver_enter(CUcontext context)
{
    CUcontext current = NULL;
    RLX_TRY(RLX_CU(CtxGetCurrent, &current));
    if (current != context)
        RLX_TRY(RLX_CU(CtxPushCurrent, context));
    pushed = pushed << 1 | (current != context);
    return rlxSuccess;
}

rlxResult_t rlx_driver_leave(rlxResult_t result)
{
    CUcontext left;
    if (pushed & 1)
        rlx_cu.CtxPopCurrent(&left);
    pushed >>= 1;
    return result;
}

static RLX_THREAD_LOCAL CUstreamCaptureMode mode_before_setup;

rlxResult_t rlx_driver_begin_setup(CUcontext context)
{
    RLX_TRY(rlx_driver_enter(context));
    mode_before_setup = CU_STREAM_CAPTURE_MODE_RELAXED;
    rlx_cu.ThreadExchangeStreamCaptureMode(&mode_before_setup);
    return rlxSuccess;
}

rlxResult_t rlx_driver_end_setup(rlxResult_t result)
{
    rlx_cu.ThreadExchangeStreamCaptureMode(&mode_before_setup);
    return rlx_driver_leave(result);
}

rlxResult_t rlx_driver_pin_new(void **host, size_t *bytes, int numa, CUdeviceptr *device)
{
    *bytes = rlx_round_up(*bytes, 64 * RLX_KIB);
    void *made = mmap(NULL, *bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (made == MAP_FAILED)
        return RLX_FAIL_ERRNO(errno, "cannot reserve %zu bytes of memory for the GPU", *bytes);
    madvise(made, *bytes, MADV_DONTFORK); /* a write after a fork must not move it from the GPU */
    rlx_numa_prefer(made, *bytes, numa);
    *host = made;
    return rlx_driver_pin(made, *bytes, device);
}
