/* The values and layouts that released programs have built in. Add lines here, and change none. */
#include <rlx/array.h>
#include <rlx/net.h>
#include <rlx/progress.h>
#include <rlx/tune.h>

#define VALUE(name, value) _Static_assert((name) == (value), #name " has changed")
#define AT_LEAST(name, value) _Static_assert((name) >= (value), #name " has fallen")
#define FIXED(type, bytes) _Static_assert(sizeof(type) == (bytes), #type " cannot grow")
#define GROWS(type, bytes)                                                                         \
    _Static_assert(sizeof(type) >= (bytes) && offsetof(type, size) == 0, #type " can only grow")
#define FIELD(type, field, offset, bytes)                                                          \
    _Static_assert(offsetof(type, field) == (offset) &&                                            \
                       sizeof(__typeof__(((type *)0)->field)) == (bytes),                          \
                   #type "." #field " has moved")

/* NOLINTBEGIN(misc-redundant-expression) */
VALUE(rlxSuccess, 0);
VALUE(rlxUnhandledCudaError, 1);
VALUE(rlxSystemError, 2);
VALUE(rlxInternalError, 3);
VALUE(rlxInvalidArgument, 4);
VALUE(rlxInvalidUsage, 5);
VALUE(rlxRemoteError, 6);
VALUE(rlxInProgress, 7);
VALUE(rlxTimeout, 8);
VALUE(rlxMismatch, 32);
VALUE(rlxAborted, 33);
VALUE(rlxUnsupported, 34);
VALUE(rlxMaxResult, INT_MAX);

VALUE(rlxErrorNone, 0);
VALUE(rlxErrorUnsupportedType, 1);
VALUE(rlxErrorTypeMismatch, 2);
VALUE(rlxErrorWrongDevice, 3);
VALUE(rlxErrorInvalidBuffer, 4);
VALUE(rlxErrorInvalidOperation, 5);
VALUE(rlxErrorBadData, 6);
VALUE(rlxErrorExecution, 7);
VALUE(rlxErrorRank, 8);
VALUE(rlxErrorNetwork, 9);
VALUE(rlxErrorTopology, 10);
VALUE(rlxErrorWork, 11);
VALUE(rlxErrorFailedEarlier, 12);
VALUE(rlxMaxErrorKind, INT_MAX);

VALUE(rlxOriginNone, 0);
VALUE(rlxOriginErrno, 1);
VALUE(rlxOriginCuda, 2);
VALUE(rlxOriginNetwork, 3);
VALUE(rlxMaxErrorOrigin, INT_MAX);

VALUE(rlxInt8, 0);
VALUE(rlxChar, 0);
VALUE(rlxUint8, 1);
VALUE(rlxInt32, 2);
VALUE(rlxInt, 2);
VALUE(rlxUint32, 3);
VALUE(rlxInt64, 4);
VALUE(rlxUint64, 5);
VALUE(rlxFloat16, 6);
VALUE(rlxHalf, 6);
VALUE(rlxFloat32, 7);
VALUE(rlxFloat, 7);
VALUE(rlxFloat64, 8);
VALUE(rlxDouble, 8);
VALUE(rlxBfloat16, 9);
VALUE(rlxFloat8e4m3, 10);
VALUE(rlxFloat8e5m2, 11);
AT_LEAST(rlxNumTypes, 12);
VALUE(rlxMaxDataType, INT_MAX);

VALUE(rlxSum, 0);
VALUE(rlxProd, 1);
VALUE(rlxMax, 2);
VALUE(rlxMin, 3);
VALUE(rlxAvg, 4);
AT_LEAST(rlxNumOps, 5);
VALUE(rlxBitAnd, 32);
VALUE(rlxBitOr, 33);
VALUE(rlxBitXor, 34);
VALUE(rlxMaxRedOp, INT_MAX);

VALUE(rlxMemHost, 0);
VALUE(rlxMemDevice, 1);
VALUE(rlxMaxMemKind, INT_MAX);

VALUE(rlxScalarDevice, 0);
VALUE(rlxScalarHostImmediate, 1);
VALUE(rlxMaxScalarResidence, INT_MAX);

VALUE(rlxCollAllReduce, 0);
VALUE(rlxCollReduce, 1);
VALUE(rlxCollBroadcast, 2);
VALUE(rlxCollAllGather, 3);
VALUE(rlxCollReduceScatter, 4);
VALUE(rlxCollAlltoAll, 5);
VALUE(rlxCollGather, 6);
VALUE(rlxCollScatter, 7);
VALUE(rlxMaxCollective, INT_MAX);

VALUE(rlxAtomicAdd, 64);
VALUE(rlxAtomicSwap, 65);
VALUE(rlxAtomicAnd, 66);
VALUE(rlxAtomicOr, 67);
VALUE(rlxAtomicXor, 68);
VALUE(rlxAtomicMin, 69);
VALUE(rlxAtomicMax, 70);
VALUE(rlxMaxAtomicOp, INT_MAX);

VALUE(rlxLayoutBlock, 0);
VALUE(rlxLayoutCyclic, 1);
VALUE(rlxMaxLayout, INT_MAX);

VALUE(RLX_UNIQUE_ID_BYTES, 128);
VALUE(RLX_CONFIG_UNDEF_INT, INT_MIN);
VALUE(RLX_DEVICE_NONE, -1);
VALUE(RLX_SPLIT_NOCOLOR, -1);
VALUE(RLX_REVOKE_DEFAULT, 0);
VALUE(RLX_REVOKE_NOWAIT, 1);
VALUE(rlxStatGpuMemSuspend, 0);
VALUE(rlxStatGpuMemSuspended, 1);
VALUE(rlxStatGpuMemPersist, 2);
VALUE(rlxStatGpuMemTotal, 3);
VALUE(rlxMaxCommMemStat, INT_MAX);
VALUE(RLX_SUSPEND_MEM, 1);
AT_LEAST(RLX_WINDOW_SIGNALS, 64);
VALUE(RLX_SHRINK_DEFAULT, 0);
VALUE(RLX_SHRINK_ABORT, 1);
VALUE(RLX_SHRINK_MINORITY, 256);
VALUE(RLX_PROGRESS_THIS_THREAD, 0);
VALUE(RLX_PROGRESS_ANY_THREAD, 1);
VALUE(RLX_MAX_CANDIDATES, 16);
VALUE(RLX_MAX_SIMULATED_RANKS, 1024);
VALUE(RLX_MAX_SIMULATED_SLICES, 50000000);
VALUE(RLX_MAX_MAILBOXES, 4096);
VALUE(RLX_MAX_HANDLERS, 65536);
VALUE(RLX_MAX_ACTIVE_BYTES, 16384);
VALUE(RLX_ANY_RANK, -1);
VALUE(RLX_ANY_TAG, -1);
VALUE(RLX_ALL_RANKS, -2);
VALUE(RLX_NET_HEADER_BYTES, 64);
VALUE(RLX_NET_MAX_ADDRESS_BYTES, 16384);
VALUE(RLX_NET_MAX_MESSAGE_BYTES, 1073741824);

GROWS(rlxErrorDetails_t, 32);
FIELD(rlxErrorDetails_t, result, 8, 4);
FIELD(rlxErrorDetails_t, kind, 12, 4);
FIELD(rlxErrorDetails_t, rank, 16, 4);
FIELD(rlxErrorDetails_t, origin, 20, 4);
FIELD(rlxErrorDetails_t, status, 24, 4);
FIELD(rlxErrorDetails_t, expected, 32, 8);
FIELD(rlxErrorDetails_t, actual, 40, 8);
FIELD(rlxErrorDetails_t, quantity, 48, 8);
VALUE(rlxQuantityNone, 0);
VALUE(rlxQuantityType, 1);
VALUE(rlxQuantityCount, 2);
VALUE(rlxQuantityBytes, 3);
VALUE(rlxQuantityIndex, 4);
VALUE(rlxMaxQuantity, INT_MAX);
VALUE(RLX_MAX_LONG_ACTIVE_BYTES, (uint64_t)4 << 30);
VALUE(sizeof(rlxLocalHandle_t), 32);
FIELD(rlxLocalHandle_t, rank, 0, 8);
FIELD(rlxLocalHandle_t, bytes, 8, 8);
FIELD(rlxLocalHandle_t, opaque, 16, 16);

FIXED(rlxUniqueId, 128);
FIELD(rlxUniqueId, internal, 0, 128);

GROWS(rlxConfig_t, 128);
FIELD(rlxConfig_t, algo, 8, 8);
FIELD(rlxConfig_t, net, 16, 8);
FIELD(rlxConfig_t, network, 24, 8);
FIELD(rlxConfig_t, heartbeat, 32, 8);
FIELD(rlxConfig_t, timeout, 40, 8);
FIELD(rlxConfig_t, device, 48, 4);
FIELD(rlxConfig_t, reproducible, 52, 4);
FIELD(rlxConfig_t, maxCTAs, 56, 4);
FIELD(rlxConfig_t, p2pDisable, 60, 4);
FIELD(rlxConfig_t, zeroCopy, 64, 4);
FIELD(rlxConfig_t, hostBuffBytes, 72, 8);
FIELD(rlxConfig_t, deviceBuffBytes, 80, 8);
FIELD(rlxConfig_t, workBuffBytes, 88, 8);
FIELD(rlxConfig_t, netBuffBytes, 96, 8);
FIELD(rlxConfig_t, heapBytes, 104, 8);
FIELD(rlxConfig_t, tuneFile, 112, 8);
FIELD(rlxConfig_t, cancel, 120, 8);
FIELD(rlxConfig_t, timeoutName, 128, 8);
FIELD(rlxConfig_t, encrypt, 136, 4);
FIELD(rlxConfig_t, idIsPublic, 140, 4);

GROWS(rlxSimInfo_t, 16);
FIELD(rlxSimInfo_t, estimatedTime, 8, 4);

GROWS(rlxDeviceInfo_t, 176);
FIELD(rlxDeviceInfo_t, name, 8, 128);
FIELD(rlxDeviceInfo_t, uuid, 136, 16);
FIELD(rlxDeviceInfo_t, memoryBytes, 152, 8);
FIELD(rlxDeviceInfo_t, computeMajor, 160, 4);
FIELD(rlxDeviceInfo_t, computeMinor, 164, 4);
FIELD(rlxDeviceInfo_t, multiprocessors, 168, 4);

GROWS(rlxPlacement_t, 168);
FIELD(rlxPlacement_t, source, 8, 8);
FIELD(rlxPlacement_t, position, 16, 4);
FIELD(rlxPlacement_t, numaNode, 20, 4);
FIELD(rlxPlacement_t, interfaceName, 24, 72);
FIELD(rlxPlacement_t, rdmaPort, 96, 72);

GROWS(rlxSettingInfo_t, 176);
FIELD(rlxSettingInfo_t, name, 8, 8);
FIELD(rlxSettingInfo_t, configField, 16, 8);
FIELD(rlxSettingInfo_t, defaultValue, 24, 8);
FIELD(rlxSettingInfo_t, value, 32, 8);
FIELD(rlxSettingInfo_t, help, 40, 8);
FIELD(rlxSettingInfo_t, accepts, 48, 128);

GROWS(rlxPlan_t, 160);
FIELD(rlxPlan_t, algorithm, 8, 8);
FIELD(rlxPlan_t, ncandidates, 16, 4);
FIELD(rlxPlan_t, microseconds, 24, 128);
FIELD(rlxPlan_t, chosenBy, 152, 8);

GROWS(rlxPath_t, 128);
FIELD(rlxPath_t, interfaceName, 8, 16);
FIELD(rlxPath_t, localAddress, 24, 48);
FIELD(rlxPath_t, remoteAddress, 72, 48);
FIELD(rlxPath_t, bandwidth, 120, 8);

GROWS(rlxTraffic_t, 56);
FIELD(rlxTraffic_t, link, 8, 8);
FIELD(rlxTraffic_t, bytesSent, 16, 8);
FIELD(rlxTraffic_t, bytesReceived, 24, 8);
FIELD(rlxTraffic_t, slotsSent, 32, 8);
FIELD(rlxTraffic_t, slotsReceived, 40, 8);
FIELD(rlxTraffic_t, secondsWaited, 48, 8);
FIELD(rlxTraffic_t, bytesStaged, 56, 8);

GROWS(rlxGpuPaths_t, 40);
FIELD(rlxGpuPaths_t, withoutMulticast, 8, 8);
FIELD(rlxGpuPaths_t, withoutGpuDirect, 16, 8);
FIELD(rlxGpuPaths_t, ringLink, 24, 8);
FIELD(rlxGpuPaths_t, slowestLink, 32, 8);

FIXED(rlxLinkRates_t, 24);
FIELD(rlxLinkRates_t, latency, 0, 8);
FIELD(rlxLinkRates_t, overhead, 8, 8);
FIELD(rlxLinkRates_t, bandwidth, 16, 8);

GROWS(rlxRates_t, 72);
FIELD(rlxRates_t, call, 8, 8);
FIELD(rlxRates_t, reduce, 16, 8);
FIELD(rlxRates_t, local, 24, 24);
FIELD(rlxRates_t, network, 48, 24);

GROWS(rlxChoice_t, 32);
FIELD(rlxChoice_t, collective, 8, 4);
FIELD(rlxChoice_t, bytes, 16, 8);
FIELD(rlxChoice_t, algorithm, 24, 8);

GROWS(rlxTuning_t, 32);
FIELD(rlxTuning_t, rates, 8, 8);
FIELD(rlxTuning_t, nchoices, 16, 4);
FIELD(rlxTuning_t, choices, 24, 8);
FIELD(rlxTuning_t, keepOtherSizes, 32, 8);

GROWS(rlxJob_t, 32);
FIELD(rlxJob_t, nodes, 8, 4);
FIELD(rlxJob_t, ranksPerNode, 12, 4);
FIELD(rlxJob_t, kind, 16, 4);
FIELD(rlxJob_t, rates, 24, 8);

GROWS(rlxActiveMessage_t, 40);
FIELD(rlxActiveMessage_t, data, 8, 8);
FIELD(rlxActiveMessage_t, bytes, 16, 8);
FIELD(rlxActiveMessage_t, sender, 24, 4);
FIELD(rlxActiveMessage_t, user, 32, 8);

GROWS(rlxMessageInfo_t, 24);
FIELD(rlxMessageInfo_t, bytes, 8, 8);
FIELD(rlxMessageInfo_t, sender, 16, 4);
FIELD(rlxMessageInfo_t, tag, 20, 4);

FIXED(rlxNetBuffer_t, 32);
FIELD(rlxNetBuffer_t, data, 0, 8);
FIELD(rlxNetBuffer_t, bytes, 8, 8);
FIELD(rlxNetBuffer_t, region, 16, 8);
FIELD(rlxNetBuffer_t, token, 24, 8);

GROWS(rlxNetSetup_t, 96);
FIELD(rlxNetSetup_t, rank, 8, 4);
FIELD(rlxNetSetup_t, nranks, 12, 4);
FIELD(rlxNetSetup_t, interfaces, 16, 8);
FIELD(rlxNetSetup_t, secret, 24, 16);
FIELD(rlxNetSetup_t, user, 40, 8);
FIELD(rlxNetSetup_t, receive, 48, 8);
FIELD(rlxNetSetup_t, done, 56, 8);
FIELD(rlxNetSetup_t, lost, 64, 8);
FIELD(rlxNetSetup_t, abandoned, 72, 8);
FIELD(rlxNetSetup_t, nearInterface, 80, 8);
FIELD(rlxNetSetup_t, nearPort, 88, 8);
FIELD(rlxNetSetup_t, outageSeconds, 96, 8);
FIELD(rlxNetSetup_t, hasLeft, 104, 8);
FIELD(rlxNetSetup_t, encrypt, 112, 8);
FIELD(rlxNetSetup_t, nearPorts, 120, 8);
FIELD(rlxNetSetup_t, memoryKind, 128, 8);

GROWS(rlxNet_t, 112);
FIELD(rlxNet_t, name, 8, 8);
FIELD(rlxNet_t, context, 16, 8);
FIELD(rlxNet_t, open, 24, 8);
FIELD(rlxNet_t, connect, 32, 8);
FIELD(rlxNet_t, registerMemory, 40, 8);
FIELD(rlxNet_t, send, 48, 8);
FIELD(rlxNet_t, progress, 56, 8);
FIELD(rlxNet_t, close, 64, 8);
FIELD(rlxNet_t, arm, 72, 8);
FIELD(rlxNet_t, importKey, 80, 8);
FIELD(rlxNet_t, put, 88, 8);
FIELD(rlxNet_t, get, 96, 8);
FIELD(rlxNet_t, flush, 104, 8);
FIELD(rlxNet_t, drain, 112, 8);
FIELD(rlxNet_t, canEncrypt, 120, 8);
FIELD(rlxNet_t, registerMemoryOfKind, 128, 8);
/* NOLINTEND(misc-redundant-expression) */

/* These are no integer constants. */
int main(void)
{
    return (uintptr_t)RLX_STREAM_HOST != 0x10 || (uintptr_t)RLX_STREAM_HOST_DEFERRED != 0x20 ||
           RLX_WAIT_FOREVER != -1.0 || RLX_COMM_NULL != (rlxComm_t)0;
}
