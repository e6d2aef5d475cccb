#include "device/driver.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/settings.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

rlx_driver rlx_cu;

/* The oldest architecture that can compile the embedded PTX. */
#define PTX_ARCH 75

static int device_count;
static char absence[200];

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
        !function)
        return false;
    memcpy(slot, &function, sizeof function);
    return true;
}

static int architecture(int ordinal)
{
    CUdevice device = 0;
    int major = 0, minor = 0;
    rlx_cu.DeviceGet(&device, ordinal);
    rlx_cu.DeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    rlx_cu.DeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    return 10 * major + minor;
}

/* Machine code runs on its own architecture and on later ones with the same major number. */
static bool has_machine_code(int arch)
{
    for (const char *list = RLX_KERNEL_ARCHS; *list; list += strspn(list, " ")) {
        const long built = strtol(list, NULL, 10);
        if (built / 10 == arch / 10 && built <= arch)
            return true;
        list += strcspn(list, " ");
    }
    return false;
}

/* Whether some GPU can load the kernels. Machine code needs a driver of the toolkit's major
 * version, and PTX one that is as new as the toolkit. */
static bool can_load_kernels(int count)
{
    int version = 0, newest = 0;
    rlx_cu.DriverGetVersion(&version);
    for (int i = 0; i < count; i++) {
        const int arch = architecture(i);
        if (has_machine_code(arch) ? version / 1000 >= CUDA_VERSION / 1000
                                   : version >= CUDA_VERSION && arch >= PTX_ARCH)
            return true;
        newest = arch > newest ? arch : newest;
    }
    if (newest < PTX_ARCH)
        snprintf(absence, sizeof absence, "the GPU is sm_%d, and rlx needs sm_%d or later", newest,
                 PTX_ARCH);
    else
        snprintf(absence, sizeof absence,
                 "the driver supports CUDA %d.%d, which is too old for kernels built with CUDA "
                 "%d.%d: update the driver, or build rlx with an older toolkit",
                 version / 1000, version % 1000 / 10, CUDA_VERSION / 1000,
                 CUDA_VERSION % 1000 / 10);
    return false;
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
    for (size_t i = 0; i < RLX_COUNT_OF(functions); i++) {
        if (!resolve(look_up, functions[i].name, functions[i].version, functions[i].slot)) {
            snprintf(absence, sizeof absence, "the CUDA driver has no %s: it is a stub, or too old",
                     functions[i].name);
            return;
        }
    }
#define X(name, version) resolve(look_up, "cu" #name, version, &rlx_cu.name);
    RLX_OPTIONAL_DRIVER_FUNCTIONS(X)
#undef X

    int count = 0;
    CUresult result = rlx_cu.Init(0);
    if (result == CUDA_SUCCESS)
        result = rlx_cu.DeviceGetCount(&count);
    if (result != CUDA_SUCCESS || count <= 0)
        snprintf(absence, sizeof absence, "the CUDA driver finds no GPU (%s)", error_name(result));
    else if (can_load_kernels(count))
        device_count = count;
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

CUdevice rlx_driver_device(void)
{
    CUdevice device = -1;
    rlx_cu.CtxGetDevice(&device);
    return device;
}

int rlx_driver_attribute(CUdevice_attribute which)
{
    int value = 0;
    rlx_cu.DeviceGetAttribute(&value, which, rlx_driver_device());
    return value;
}

rlxResult_t rlx_driver_count_processors(CUcontext context, CUdevice device, int *count)
{
#if CUDA_VERSION >= 12040
    CUdevResource share;
    if (rlx_cu.CtxGetDevResource &&
        rlx_cu.CtxGetDevResource(context, &share, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS) {
        *count = (int)share.sm.smCount;
        return rlxSuccess;
    }
#endif
    return RLX_CU(DeviceGetAttribute, count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
}

bool rlx_driver_is_green(CUstream stream)
{
#if CUDA_VERSION >= 12040
    CUgreenCtx green = NULL;
    return rlx_cu.StreamGetGreenCtx && rlx_cu.StreamGetGreenCtx(stream, &green) == CUDA_SUCCESS &&
           green;
#else
    return false;
#endif
}

int rlx_driver_hardware_queues(void)
{
    const char *text = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    int count = 0;
    return text && rlx_parse_int(text, &count) && count > 0 ? (int)rlx_min(count, 32) : 8;
}

/* A bit for each open rlx_driver_enter(), the latest lowest, says whether it pushed a context. */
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

bool rlx_driver_was_current(void) { return !(pushed & 1); }

rlxResult_t rlx_driver_leave(rlxResult_t result)
{
    CUcontext left;
    if (pushed & 1)
        rlx_cu.CtxPopCurrent(&left);
    pushed >>= 1;
    return result;
}

static RLX_THREAD_LOCAL CUstreamCaptureMode mode_before_setup;
static RLX_THREAD_LOCAL unsigned setups;

rlxResult_t rlx_driver_begin_setup(CUcontext context)
{
    RLX_TRY(rlx_driver_enter(context));
    if (setups++ == 0) {
        mode_before_setup = CU_STREAM_CAPTURE_MODE_RELAXED;
        rlx_cu.ThreadExchangeStreamCaptureMode(&mode_before_setup);
    }
    return rlxSuccess;
}

rlxResult_t rlx_driver_end_setup(rlxResult_t result)
{
    if (--setups == 0)
        rlx_cu.ThreadExchangeStreamCaptureMode(&mode_before_setup);
    return rlx_driver_leave(result);
}

static atomic_int in_background;
static atomic_bool is_exiting;
static pid_t background_process;

/* The driver must not be called once it has begun to shut down. A thread may be waiting for one of
 * the program's kernels, so this does not wait long for it. A forked child has no such threads. */
static void stop_background(void)
{
    is_exiting = true;
    for (const double began = rlx_now();
         in_background && getpid() == background_process && rlx_now() < began + 1;)
        rlx_sleep(1e-3);
}

static void stop_background_at_exit(void)
{
    background_process = getpid();
    atexit(stop_background);
}

bool rlx_driver_begin_background(CUcontext context)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    CUstreamCaptureMode relaxed = CU_STREAM_CAPTURE_MODE_RELAXED;
    pthread_once(&once, stop_background_at_exit);
    in_background++; /* before it reads the flag that stop_background() sets first */
    if (is_exiting) {
        in_background--;
        return false;
    }
    rlx_cu.ThreadExchangeStreamCaptureMode(&relaxed);
    rlx_cu.CtxSetCurrent(context);
    return true;
}

void rlx_driver_end_background(void) { in_background--; }
