/* What the library is, what it sees, what it would choose, and what it has moved.
 *
 * Returned names are static. */
#ifndef RLX_INFO_H
#define RLX_INFO_H

#include <rlx/rlx.h>

#ifdef __cplusplus
extern "C" {
#endif

/** Lines of "name: value": the version, the compiler, the GPU targets, the CPU loops in use. */
RLX_API const char *rlxGetBuildInfo(void);

/** The number of usable GPUs. With none, this still succeeds, and rlxGetLastError(NULL) says why.
 */
RLX_API rlxResult_t rlxGetDeviceCount(int *count);

typedef struct {
    size_t size;
    char name[128];
    unsigned char uuid[16];
    size_t memoryBytes;
    int computeMajor, computeMinor;
    int multiprocessors;
} rlxDeviceInfo_t;

/** Describe the GPU that has the CUDA ordinal `device`. */
RLX_API rlxResult_t rlxGetDeviceInfo(int device, rlxDeviceInfo_t *info);

/** What the machine's topology suggests for a rank. */
typedef struct {
    size_t size;
    const char *source; /**< Where the topology came from, or why there is none. */
    int position; /**< Rings take a node's ranks in rising order of this; -1 if it is unknown. */
    int numaNode; /**< The nearest, or -1 if none is nearer than the rest. */
    char interfaceName[72], rdmaPort[72]; /**< Empty if none is better than the rest. */
} rlxPlacement_t;

/** For a rank on GPU `device`, or with RLX_DEVICE_NONE for the first on this thread's cores. */
RLX_API rlxResult_t rlxGetPlacement(int device, rlxPlacement_t *placement);

/** Load the library of the network that RLX_NET calls `name`, and give its version, which for "ofi"
 * ends with the provider. If the network cannot be used this still succeeds, with "", and
 * rlxGetLastError(NULL) says why. */
RLX_API rlxResult_t rlxGetNetVersion(const char *name, const char **version);

/** The same for "ucx". */
RLX_API rlxResult_t rlxGetUcxVersion(const char **version);

typedef struct {
    size_t size;
    const char *name;         /**< The environment variable. */
    const char *configField;  /**< Its field in rlxConfig_t, or NULL. */
    const char *defaultValue; /**< The library's own; empty if that is unset. */
    const char *value;        /**< From the environment, or NULL. A secret shows as "(set)". */
    const char *help;
    char accepts[128];
} rlxSettingInfo_t;

/** The number of settings, which are numbered from 0. */
RLX_API rlxResult_t rlxGetSettingCount(int *count);

/** @retval rlxInvalidArgument `index` is out of range, or the variable has a bad value; in the
 *                             second case `info` is filled in all the same. */
RLX_API rlxResult_t rlxGetSettingInfo(int index, rlxSettingInfo_t *info);

/** Replace the default of the setting `name`, such as "RLX_DEBUG", in this process from now on.
 * `value` is written as in the environment, and NULL restores the library's own. The environment
 * and rlxConfig_t still come first. Unlike setenv(), this is safe from any thread. */
RLX_API rlxResult_t rlxSetSettingDefault(const char *name, const char *value);

/** Add a line to rlx's log, as a warning or at the level `info`, for code that wraps or extends
 * rlx. */
RLX_API rlxResult_t rlxLogMessage(int isWarning, const char *message);

/** A number that is the same on all ranks of `comm`, and differs between communicators. `rlx-info
 * --job` names `comm` by it. */
RLX_API rlxResult_t rlxCommGetHash(rlxComm_t comm, uint64_t *hash);

/** From now on, a stream call that fails on this rank holds up its stream, as NCCL's do, so that a
 * program which never asks for errors cannot go on. The stream moves again when the process aborts,
 * revokes, finalizes or destroys `comm`. A communicator that is split from `comm` does not inherit
 * this. */
RLX_API rlxResult_t rlxCommHoldFailedStreams(rlxComm_t comm);

typedef enum {
    rlxCollAllReduce = 0,
    rlxCollReduce = 1,
    rlxCollBroadcast = 2,
    rlxCollAllGather = 3,
    rlxCollReduceScatter = 4,
    rlxCollAlltoAll = 5,
    rlxCollGather = 6,
    rlxCollScatter = 7,
    rlxMaxCollective = INT_MAX
} rlxCollective_t;

/** A collective's name, such as "allreduce" or "reducescatter"; NULL past the last. */
RLX_API const char *rlxGetCollectiveName(rlxCollective_t collective);

/** The name of a collective's algorithm number `index`, as RLX_ALGO takes it; NULL past the last.
 */
RLX_API const char *rlxGetAlgorithmName(rlxCollective_t collective, int index);

#define RLX_MAX_CANDIDATES 16

typedef struct {
    size_t size;
    const char *algorithm; /**< The planner's choice. */
    int ncandidates; /**< All the collective's algorithms, as rlxGetAlgorithmName() has them. */
    /** The cost model's estimate for each, not a measurement; negative if it does not apply. */
    double microseconds[RLX_MAX_CANDIDATES];
    const char *chosenBy; /**< "model", "file" for RLX_TUNE_FILE, or "setting" for RLX_ALGO. */
} rlxPlan_t;

/** How `comm` runs a collective. `bytes` is the size of the larger buffer, the root's if they
 * differ between ranks. */
RLX_API rlxResult_t rlxCommGetPlan(rlxComm_t comm, rlxCollective_t collective, size_t bytes,
                                   rlxMemKind_t kind, rlxPlan_t *plan);

/** The GPU kernel that runs such a call when it is alone in its group: "one-shot", "two-shot",
 * "pipelined", "symmetric" or "interpreter". `symmetric` says that all ranks' buffers come from
 * rlxSymAlloc(). `op` matters only to collectives that reduce. */
RLX_API rlxResult_t rlxCommGetKernelName(rlxComm_t comm, rlxCollective_t collective, size_t bytes,
                                         rlxDataType_t type, rlxRedOp_t op, int symmetric,
                                         const char **name);

/** The GPU path's options, as init has found them. The texts last as long as the communicator. */
typedef struct {
    size_t size;
    /** NULL if RLX_MULTICAST, or RLX_GPUDIRECT, is in use on all ranks. Otherwise why it is not. */
    const char *withoutMulticast, *withoutGpuDirect;
    /** The slowest link between a node's GPUs, among neighbours in the ring and among all:
     * "NVLink", "PCIe", "host memory", or "unknown" if NVML does not tell or there is no such pair.
     */
    const char *ringLink, *slowestLink;
} rlxGpuPaths_t;

/** Describe the links between `comm`'s GPUs, and say whether it uses multicast and GPUDirect RDMA.
 */
RLX_API rlxResult_t rlxCommGetGpuPaths(rlxComm_t comm, rlxGpuPaths_t *paths);

/** What this rank has exchanged with one peer on one kind of memory, since init. */
typedef struct {
    size_t size;
    /** "shared memory", "peer pointers", "IPC", "pinned host memory", the network's name, or
     * "self". It lasts as long as the communicator. */
    const char *link;
    uint64_t bytesSent, bytesReceived; /**< Of data, whether it went through slots or not. */
    uint64_t slotsSent, slotsReceived; /**< Each holds one slice, or an empty message. */
    double secondsWaited; /**< For this peer, in waits of more than some microseconds. */
    /** Of the GPU's data in both directions, what passed through host memory. */
    uint64_t bytesStaged;
} rlxTraffic_t;

/** It is local, and takes time in proportion to the ranks. With rlxMemDevice it counts as a stream
 * call, and first waits for those that are queued. Not for a work's callback. */
RLX_API rlxResult_t rlxCommGetTraffic(rlxComm_t comm, int peer, rlxMemKind_t kind,
                                      rlxTraffic_t *traffic);

/** Write a table of all that, with a row for each link that has been used. As much as fits goes to
 * `buffer`, with a terminator, and `*needed` gets the capacity for all of it. Either may be NULL;
 * if both are, the table goes to stderr. On a communicator with GPUs, it waits as above. */
RLX_API rlxResult_t rlxCommPrintTraffic(rlxComm_t comm, char *buffer, size_t capacity,
                                        size_t *needed);

/** One way by which TCP gets from this rank to a rank on another node. */
typedef struct {
    size_t size;
    char interfaceName[16]; /**< On this node. */
    char localAddress[48], remoteAddress[48];
    double bandwidth; /**< GB/s that one connection carried to the peer. */
} rlxPath_t;

/** Find the paths to `peer` that work and share no interface, and send on each for 0.2 s to measure
 * it. All ranks call this, outside a group, each with a peer of its own. One on the same node, such
 * as the rank itself, has no paths.
 *
 * @param paths Gets up to `capacity` of them. The first entry's `size` holds for all.
 * @param count Gets their number, which may be above `capacity`. */
RLX_API rlxResult_t rlxCommMeasurePaths(rlxComm_t comm, int peer, rlxPath_t *paths, int capacity,
                                        int *count);

#ifdef __cplusplus
}
#endif

#endif
