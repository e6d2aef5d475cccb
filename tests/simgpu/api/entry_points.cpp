/* cuGetProcAddress. It knows each function by one version, the one that fixed its arguments: the
 * real driver answers any later version too, but perhaps with a function of another type. */
#include "api/versions.h"
#include "settings.h"

#include <cstring>
#include <cudaTypedefs.h>

namespace {

struct Entry {
    const char *name;
    int version;
    void *function;
};

/* The inner cast checks the function against that version's type. */
#define ENTRY_AS(name, version, function)                                                          \
    {                                                                                              \
#name, version,                                                                            \
            reinterpret_cast < void *>(static_cast <PFN_##name##_v##version>(function))            \
    }
#define ENTRY(name, version)                                                                       \
    {                                                                                              \
#name, version, reinterpret_cast < void *>(static_cast <PFN_##name##_v##version>(name))    \
    }

const Entry entries[] = {
    ENTRY(cuCtxDisablePeerAccess, 4000),
    ENTRY(cuCtxEnablePeerAccess, 4000),
    ENTRY(cuCtxGetCurrent, 4000),
    ENTRY(cuCtxGetDevice, 2000),
    ENTRY(cuCtxGetId, 12000),
    ENTRY(cuCtxGetStreamPriorityRange, 5050),
    ENTRY(cuCtxPopCurrent, 4000),
    ENTRY(cuCtxPushCurrent, 4000),
    ENTRY(cuCtxSetCurrent, 4000),
    ENTRY(cuCtxSynchronize, 2000),
    ENTRY(cuDeviceCanAccessPeer, 4000),
    ENTRY(cuDeviceGet, 2000),
    ENTRY(cuDeviceGetAttribute, 2000),
    ENTRY(cuDeviceGetCount, 2000),
    ENTRY(cuDeviceGetDefaultMemPool, 11020),
    ENTRY(cuDeviceGetMemPool, 11020),
    ENTRY(cuDeviceGetName, 2000),
    ENTRY(cuDeviceGetPCIBusId, 4010),
    ENTRY(cuDevicePrimaryCtxGetState, 7000),
    ENTRY(cuDevicePrimaryCtxRelease, 11000),
    ENTRY(cuDevicePrimaryCtxReset, 11000),
    ENTRY(cuDevicePrimaryCtxRetain, 7000),
    ENTRY(cuDeviceSetMemPool, 11020),
    ENTRY(cuDeviceTotalMem, 3020),
    ENTRY(cuDriverGetVersion, 2020),
    ENTRY(cuEventCreate, 2000),
    ENTRY(cuEventDestroy, 4000),
    ENTRY(cuEventElapsedTime, 2000),
    ENTRY(cuEventQuery, 2000),
    ENTRY(cuEventRecord, 2000),
    ENTRY(cuEventRecordWithFlags, 11010),
    ENTRY(cuEventSynchronize, 2000),
    ENTRY(cuFlushGPUDirectRDMAWrites, 11030),
    ENTRY(cuFuncGetAttribute, 2020),
    ENTRY(cuFuncSetAttribute, 9000),
    ENTRY(cuGetErrorName, 6000),
    ENTRY(cuGetErrorString, 6000),
    ENTRY(cuGraphAddEventRecordNode, 11010),
    ENTRY(cuGraphAddHostNode, 10000),
    ENTRY(cuGraphDestroy, 10000),
    ENTRY(cuGraphExecDestroy, 10000),
    ENTRY(cuGraphGetNodes, 10000),
    ENTRY(cuGraphInstantiateWithFlags, 11040),
    ENTRY(cuGraphLaunch, 10000),
    ENTRY(cuGraphNodeGetType, 10000),
    ENTRY(cuGraphRetainUserObject, 11030),
    ENTRY(cuInit, 2000),
    ENTRY(cuIpcCloseMemHandle, 4010),
    ENTRY(cuIpcGetMemHandle, 4010),
    ENTRY(cuIpcOpenMemHandle, 11000),
    ENTRY(cuLaunchHostFunc, 10000),
    ENTRY(cuLaunchKernel, 4000),
    ENTRY(cuLaunchKernelEx, 11060),
    ENTRY(cuMemAddressFree, 10020),
    ENTRY(cuMemAddressReserve, 10020),
    ENTRY(cuMemAlloc, 3020),
    ENTRY(cuMemAllocAsync, 11020),
    ENTRY(cuMemAllocFromPoolAsync, 11020),
    ENTRY(cuMemAllocHost, 3020),
    ENTRY(cuMemAllocManaged, 6000),
    ENTRY(cuMemCreate, 10020),
    ENTRY(cuMemExportToShareableHandle, 10020),
    ENTRY(cuMemFree, 3020),
    ENTRY(cuMemFreeAsync, 11020),
    ENTRY(cuMemFreeHost, 2000),
    ENTRY(cuMemGetAddressRange, 3020),
    ENTRY(cuMemGetAllocationGranularity, 10020),
    ENTRY(cuMemGetAllocationPropertiesFromHandle, 10020),
    ENTRY(cuMemGetInfo, 3020),
    ENTRY(cuMemHostAlloc, 2020),
    ENTRY(cuMemHostGetDevicePointer, 3020),
    ENTRY(cuMemHostRegister, 6050),
    ENTRY(cuMemHostUnregister, 4000),
    ENTRY(cuMemImportFromShareableHandle, 10020),
    ENTRY(cuMemMap, 10020),
    ENTRY(cuMemPoolCreate, 11020),
    ENTRY(cuMemPoolDestroy, 11020),
    ENTRY(cuMemPoolGetAttribute, 11020),
    ENTRY(cuMemPoolSetAttribute, 11020),
    ENTRY(cuMemPoolTrimTo, 11020),
    ENTRY(cuMemRelease, 10020),
    ENTRY(cuMemRetainAllocationHandle, 11000),
    ENTRY(cuMemSetAccess, 10020),
    ENTRY(cuMemUnmap, 10020),
    ENTRY(cuMemcpy, 4000),
    ENTRY(cuMemcpy2DAsync, 3020),
    ENTRY(cuMemcpyAsync, 4000),
    ENTRY(cuMemcpyDtoD, 3020),
    ENTRY(cuMemcpyDtoDAsync, 3020),
    ENTRY(cuMemcpyDtoH, 3020),
    ENTRY(cuMemcpyDtoHAsync, 3020),
    ENTRY(cuMemcpyHtoD, 3020),
    ENTRY(cuMemcpyHtoDAsync, 3020),
    ENTRY(cuMemsetD16, 3020),
    ENTRY(cuMemsetD16Async, 3020),
    ENTRY(cuMemsetD32, 3020),
    ENTRY(cuMemsetD32Async, 3020),
    ENTRY(cuMemsetD8, 3020),
    ENTRY(cuMemsetD8Async, 3020),
    ENTRY(cuModuleGetFunction, 2000),
    ENTRY(cuModuleGetGlobal, 3020),
    ENTRY(cuModuleLoadData, 2000),
    ENTRY(cuModuleUnload, 2000),
    ENTRY(cuOccupancyMaxActiveBlocksPerMultiprocessor, 6050),
    ENTRY(cuPointerGetAttribute, 4000),
    ENTRY(cuPointerGetAttributes, 7000),
    ENTRY(cuStreamBeginCapture, 10010),
    ENTRY(cuStreamCreate, 2000),
    ENTRY(cuStreamCreateWithPriority, 5050),
    ENTRY(cuStreamDestroy, 4000),
    ENTRY(cuStreamEndCapture, 10000),
    ENTRY(cuStreamGetCtx, 9020),
    ENTRY(cuStreamGetFlags, 5050),
    ENTRY(cuStreamGetId, 12000),
    ENTRY(cuStreamGetPriority, 5050),
    ENTRY(cuStreamIsCapturing, 10000),
    ENTRY(cuStreamQuery, 2000),
    ENTRY(cuStreamSynchronize, 2000),
    ENTRY(cuStreamWaitEvent, 3020),
    ENTRY(cuThreadExchangeStreamCaptureMode, 10010),
    ENTRY(cuUserObjectCreate, 11030),
    ENTRY(cuUserObjectRelease, 11030),
    ENTRY(cuUserObjectRetain, 11030),
    ENTRY(cuGetProcAddress, 12000),
    ENTRY_AS(cuDeviceGetUuid, 11040, cuDeviceGetUuid_v2),
    ENTRY_AS(cuStreamGetCaptureInfo, 11030, cuStreamGetCaptureInfo_v2),
    ENTRY_AS(cuStreamUpdateCaptureDependencies, 11030, simgpu::update_capture_dependencies),
    ENTRY_AS(cuGraphAddDependencies, 10000, simgpu::add_dependencies),
#if CUDA_VERSION >= 12020
    ENTRY(cuCtxSetFlags, 12010),
    ENTRY(cuMulticastAddDevice, 12010),
    ENTRY(cuMulticastBindAddr, 12010),
    ENTRY(cuMulticastCreate, 12010),
    ENTRY(cuMulticastGetGranularity, 12010),
    ENTRY(cuMulticastUnbind, 12010),
#endif
#if CUDA_VERSION >= 12050
    ENTRY(cuCtxGetDevResource, 12040),
    ENTRY(cuDevResourceGenerateDesc, 12040),
    ENTRY(cuDevSmResourceSplitByCount, 12040),
    ENTRY(cuDeviceGetDevResource, 12040),
    ENTRY(cuGreenCtxCreate, 12040),
    ENTRY(cuGreenCtxDestroy, 12040),
    ENTRY(cuGreenCtxStreamCreate, 12050),
    ENTRY(cuStreamGetGreenCtx, 12040),
#endif
#if CUDA_VERSION >= 13000
    ENTRY(cuGraphAddNode, 12030),
    ENTRY(cuGraphConditionalHandleCreate, 12030),
    ENTRY(cuGraphNodeGetDependentNodes, 12030),
    ENTRY(cuStreamBeginCaptureToGraph, 12030),
    ENTRY(cuStreamUpdateCaptureDependencies, 12030),
#endif
};

} // namespace

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *found)
{
    if (!name || !function)
        return CUDA_ERROR_INVALID_VALUE;
    if (flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM)
        return CUDA_ERROR_NOT_SUPPORTED;
    *function = nullptr;
    for (const Entry &entry : entries)
        if (entry.version == version && version <= simgpu::settings().driver_version &&
            strcmp(entry.name, name) == 0)
            *function = entry.function;
    if (found)
        *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
