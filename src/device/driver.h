/* The CUDA driver, loaded at run time. All of the library's CUDA calls go through `rlx_cu`. Any
 * thread may call these functions, and they take no lock. */
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <rlx/rlx.h>
#include <stdbool.h>

/* Each function by its base name and the version that fixed its arguments. */
#define RLX_DRIVER_FUNCTIONS(X)                                                                    \
    X(Init, 2000)                                                                                  \
    X(DriverGetVersion, 2020)                                                                      \
    X(GetErrorName, 6000)                                                                          \
    X(DeviceGet, 2000)                                                                             \
    X(DeviceGetCount, 2000)                                                                        \
    X(DeviceGetName, 2000)                                                                         \
    X(DeviceGetUuid, 11040)                                                                        \
    X(DeviceTotalMem, 3020)                                                                        \
    X(DeviceGetAttribute, 2000)                                                                    \
    X(DeviceCanAccessPeer, 4000)                                                                   \
    X(DevicePrimaryCtxRetain, 7000)                                                                \
    X(CtxGetCurrent, 4000)                                                                         \
    X(CtxSetCurrent, 4000)                                                                         \
    X(CtxGetDevice, 2000)                                                                          \
    X(CtxGetId, 12000)                                                                             \
    X(CtxSynchronize, 2000)                                                                        \
    X(CtxPushCurrent, 4000)                                                                        \
    X(CtxPopCurrent, 4000)                                                                         \
    X(CtxEnablePeerAccess, 4000)                                                                   \
    X(ModuleLoadData, 2000)                                                                        \
    X(ModuleUnload, 2000)                                                                          \
    X(ModuleGetFunction, 2000)                                                                     \
    X(FuncGetAttribute, 2020)                                                                      \
    X(OccupancyMaxActiveBlocksPerMultiprocessor, 6050)                                             \
    X(LaunchKernel, 4000)                                                                          \
    X(LaunchKernelEx, 11060)                                                                       \
    X(LaunchHostFunc, 10000)                                                                       \
    X(MemcpyAsync, 4000)                                                                           \
    X(MemAlloc, 3020)                                                                              \
    X(MemFree, 3020)                                                                               \
    X(MemHostRegister, 6050)                                                                       \
    X(MemHostUnregister, 4000)                                                                     \
    X(MemHostGetDevicePointer, 3020)                                                               \
    X(MemsetD8Async, 3020)                                                                         \
    X(MemcpyHtoDAsync, 3020)                                                                       \
    X(MemcpyDtoHAsync, 3020)                                                                       \
    X(PointerGetAttributes, 7000)                                                                  \
    X(IpcGetMemHandle, 4010)                                                                       \
    X(IpcOpenMemHandle, 11000)                                                                     \
    X(IpcCloseMemHandle, 4010)                                                                     \
    X(MemGetAddressRange, 3020)                                                                    \
    X(MemGetAllocationGranularity, 10020)                                                          \
    X(MemGetAllocationPropertiesFromHandle, 10020)                                                 \
    X(MemCreate, 10020)                                                                            \
    X(MemRelease, 10020)                                                                           \
    X(MemAddressReserve, 10020)                                                                    \
    X(MemAddressFree, 10020)                                                                       \
    X(MemMap, 10020)                                                                               \
    X(MemUnmap, 10020)                                                                             \
    X(MemSetAccess, 10020)                                                                         \
    X(MemExportToShareableHandle, 10020)                                                           \
    X(MemImportFromShareableHandle, 10020)                                                         \
    X(MemRetainAllocationHandle, 11000)                                                            \
    X(FlushGPUDirectRDMAWrites, 11030)                                                             \
    X(StreamCreate, 2000)                                                                          \
    X(StreamDestroy, 4000)                                                                         \
    X(StreamSynchronize, 2000)                                                                     \
    X(StreamGetCtx, 9020)                                                                          \
    X(StreamGetId, 12000)                                                                          \
    X(StreamWaitEvent, 3020)                                                                       \
    X(StreamGetCaptureInfo, 11030)                                                                 \
    X(StreamUpdateCaptureDependencies, 11030)                                                      \
    X(ThreadExchangeStreamCaptureMode, 10010)                                                      \
    X(EventCreate, 2000)                                                                           \
    X(EventDestroy, 4000)                                                                          \
    X(EventRecord, 2000)                                                                           \
    X(EventQuery, 2000)                                                                            \
    X(EventSynchronize, 2000)                                                                      \
    X(UserObjectCreate, 11030)                                                                     \
    X(UserObjectRelease, 11030)                                                                    \
    X(GraphAddEventRecordNode, 11010)                                                              \
    X(GraphAddHostNode, 10000)                                                                     \
    X(GraphAddDependencies, 10000)                                                                 \
    X(GraphRetainUserObject, 11030)

/* These stay NULL where the driver has no green contexts, or no multicast objects. */
#if CUDA_VERSION >= 12040
#define RLX_GREEN_FUNCTIONS(X) X(StreamGetGreenCtx, 12040) X(CtxGetDevResource, 12040)
#else
#define RLX_GREEN_FUNCTIONS(X)
#endif
#if CUDA_VERSION >= 12020
#define RLX_MULTICAST_FUNCTIONS(X)                                                                 \
    X(MulticastGetGranularity, 12010)                                                              \
    X(MulticastCreate, 12010)                                                                      \
    X(MulticastAddDevice, 12010)                                                                   \
    X(MulticastBindAddr, 12010)                                                                    \
    X(MulticastUnbind, 12010)
#else
#define RLX_MULTICAST_FUNCTIONS(X)
#endif
#define RLX_OPTIONAL_DRIVER_FUNCTIONS(X) RLX_GREEN_FUNCTIONS(X) RLX_MULTICAST_FUNCTIONS(X)

typedef struct {
#define X(name, version) PFN_cu##name##_v##version name;
    RLX_DRIVER_FUNCTIONS(X)
    RLX_OPTIONAL_DRIVER_FUNCTIONS(X)
#undef X
} rlx_driver;

/* Valid once rlx_driver_devices() has returned more than 0. */
extern rlx_driver rlx_cu;

/* Loads the driver once, and returns the number of GPUs. With none, `why` (optional) says why. */
int rlx_driver_devices(const char **why);

/* Turns a driver's result into rlx's, and reports a failure. */
rlxResult_t rlx_driver_check(CUresult result, const char *function);
#define RLX_CU(name, ...) rlx_driver_check(rlx_cu.name(__VA_ARGS__), "cu" #name)

/* The current context's GPU, and one of its attributes. That is 0 if the driver does not know it.
 */
CUdevice rlx_driver_device(void);
int rlx_driver_attribute(CUdevice_attribute which);

/* Counts the multiprocessors that a context may use. A green context has only some of them. */
rlxResult_t rlx_driver_count_processors(CUcontext context, CUdevice device, int *count);
bool rlx_driver_is_green(CUstream stream);

/* How many of a context's streams can have work running at once. Any more queue behind those. */
int rlx_driver_hardware_queues(void);

/* Makes `context` current until rlx_driver_leave(). Pairs may nest. */
rlxResult_t rlx_driver_enter(CUcontext context);

/* Whether the innermost rlx_driver_enter() found its context current already. */
bool rlx_driver_was_current(void);

/* Passes on `result`, so that it can wrap the call that needed the context. */
rlxResult_t rlx_driver_leave(rlxResult_t result);

/* The same pair, for allocating and waiting. Another thread's capture in global mode would forbid
 * those, and be spoilt by them, although they touch no captured stream. */
rlxResult_t rlx_driver_begin_setup(CUcontext context);
rlxResult_t rlx_driver_end_setup(rlxResult_t result);

/* The same for a thread of rlx's own, which calls the driver at moments that the program does not
 * choose. The first returns false once the process has begun to exit, and takes NULL for no
 * context.
 */
bool rlx_driver_begin_background(CUcontext context);
void rlx_driver_end_background(void);
