/* rlx: collective communication on GPU and host memory.
 *
 * <rlx/types.h> has the rules for arguments and structs. These hold for every call that takes a
 * communicator and a stream.
 *
 * Memory    With a CUDA stream the buffers are ones that the communicator's GPU can reach. The call
 *           is queued and returns; leave its buffers alone until the stream has passed it. With
 *           RLX_STREAM_HOST they are host memory, and the call returns when it is done.
 * Order     All ranks make the same collective calls in the same order, with equal count, type,
 *           operator and root. Host calls and stream calls are ordered separately and may overlap.
 * Threads   Any threads may make host calls on a communicator at once. Only one at a time may make
 *           stream calls on it.
 * Failure   rlxInvalidArgument and rlxInvalidUsage mean that nothing was queued and that the
 *           communicator is still usable. Any other failure is final for the communicator, and
 *           every further call returns the same result. A host call's output is then undefined; a
 *           stream call fills its output with all-ones bytes before its stream moves on.
 *           rlxGetLastError() says what happened. Ranks that differ get rlxMismatch, a lost rank
 *           gives rlxRemoteError, and a late one rlxTimeout. The others can go on with
 *           rlxCommShrink().
 * Leaving   A rank may end once its own calls are done, with or without rlxCommDestroy(). Only a
 *           call that still needs it fails.
 * Fork      A forked child is no rank. It can only destroy or abort its copy of a communicator,
 *           which does nothing.
 */
#ifndef RLX_RLX_H
#define RLX_RLX_H

#include <rlx/types.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RLX_MAJOR 0
#define RLX_MINOR 2
#define RLX_PATCH 0
#define RLX_VERSION(major, minor, patch) (10000 * (major) + 100 * (minor) + (patch))
#define RLX_VERSION_CODE RLX_VERSION(RLX_MAJOR, RLX_MINOR, RLX_PATCH)

/* Version and errors */

/** The loaded library's RLX_VERSION_CODE. */
RLX_API rlxResult_t rlxGetVersion(int *version);

/** A few fixed words for a result. */
RLX_API const char *rlxGetErrorString(rlxResult_t result);

/** Why `comm` failed; if it has not, or is NULL, why this thread's last failed call did. Never
 * NULL. The text lasts until `comm` is destroyed, or until this thread's next failed call. */
RLX_API const char *rlxGetLastError(rlxComm_t comm);

/** Make `message` this thread's last error, for code that wraps or extends rlx. Returns `result`.
 */
RLX_API rlxResult_t rlxSetLastError(rlxResult_t result, const char *message);

/** What rlxGetLastError(comm) describes, for programs. Without any error, `result` is rlxSuccess.
 */
RLX_API rlxResult_t rlxGetLastErrorDetails(rlxComm_t comm, rlxErrorDetails_t *details);

/* Communicators */

/** Make the ID for one communicator. Hand it to every rank by any private means: it holds the
 * job's secret. This process must live until they have all returned from their init call. */
RLX_API rlxResult_t rlxGetUniqueId(rlxUniqueId *id);

/** rlxGetUniqueId() for ranks that are all on this node. It opens no port to the network. */
RLX_API rlxResult_t rlxGetLocalUniqueId(rlxUniqueId *id);

/** A number that is equal for two processes if, and only if, rlx takes them to be on one node. */
RLX_API rlxResult_t rlxGetNodeId(uint64_t *node);

/** Make an ID that need not be handed on: all that pass the same `address`, host:port or
 * [IPv6 address]:port, can meet with it. Rank 0 listens there during its init call, and the others
 * wait for that, so it serves for one communicator at a time. Its secret is RLX_SECRET, without
 * which it is refused unless a launcher has given the job an ID. It waits for a host name that does
 * not resolve yet. */
RLX_API rlxResult_t rlxGetUniqueIdAt(rlxUniqueId *id, const char *address);

/** Join a communicator, and wait until all `nranks` ranks have. Ranks may be processes or
 * threads; one thread can join several times inside a group.
 *
 * The communicator binds to this thread's current CUDA device (0 if it has no context), or to no
 * device if the machine has no usable GPU. On failure `*comm` is NULL. */
RLX_API rlxResult_t rlxCommInitRank(rlxComm_t *comm, int nranks, rlxUniqueId id, int rank);

/** rlxCommInitRank() with settings. `config` may be NULL and need not outlive the call. */
RLX_API rlxResult_t rlxCommInitRankConfig(rlxComm_t *comm, int nranks, rlxUniqueId id, int rank,
                                          const rlxConfig_t *config);

/** rlxCommInitRankConfig() for programs that make up to `nranks` IDs, and pass all ranks the same
 * ones in the same order. The ranks meet by the first, and the others are used up. */
RLX_API rlxResult_t rlxCommInitRankScalable(rlxComm_t *comm, int nranks, int rank, int nids,
                                            const rlxUniqueId *ids, const rlxConfig_t *config);

/** Make all `nranks` ranks of a communicator in this process; rank i binds to `devices[i]`, which
 * may repeat or be RLX_DEVICE_NONE. With NULL, rank i binds to GPU i, or every rank to none if
 * the machine has no GPU. */
RLX_API rlxResult_t rlxCommInitAll(rlxComm_t *comms, int nranks, const int *devices);

/** Join the communicator of all the processes that a launcher started, without MPI.
 *
 * Under mpirun, srun, Flux or torchrun it needs no setting, and may come before or after MPI_Init.
 * Otherwise the rank and the rank count come from RLX_RANK and RLX_NRANKS, or RANK and WORLD_SIZE;
 * rank 0 listens at RLX_COMM_ID (host:port), or at MASTER_ADDR and MASTER_PORT; and RLX_SECRET is
 * required. Even in a group, the call may wait for the other ranks to make it. */
RLX_API rlxResult_t rlxCommInitEnv(rlxComm_t *comm, const rlxConfig_t *config);

#define RLX_SPLIT_NOCOLOR (-1)

/** Make one communicator for each `color`, with ranks in the order of `key`, then of their rank
 * in `comm`. All ranks of `comm` call this; those that pass RLX_SPLIT_NOCOLOR get NULL. Whatever
 * `config` leaves unset is inherited, the device included. */
RLX_API rlxResult_t rlxCommSplit(rlxComm_t comm, int color, int key, rlxComm_t *newcomm,
                                 const rlxConfig_t *config);

/** Wait until this rank's queued and one-sided calls are done, and report whether any failed. */
RLX_API rlxResult_t rlxCommFinalize(rlxComm_t comm);

/** Wait for this rank's stream calls and one-sided calls, then free the communicator and its
 * symmetric memory. The other ranks need not call it at the same time. No other thread may be using
 * `comm`, and graphs that captured its calls must not be launched again. NULL is accepted.
 *
 * @retval rlxInvalidUsage A work handle is unfinished while `comm` is healthy, or this thread's
 * open group has a call on `comm`. Nothing was freed.
 * @retval rlxMismatch A send from this rank, or to it, was never received. At least the later of
 *         the two ranks to destroy says so. Everything was freed.
 * @return Any other error is a failure of `comm` that no call had returned, such as a mismatch in a
 *         call that only sent. Everything was freed. */
RLX_API rlxResult_t rlxCommDestroy(rlxComm_t comm);

/** Fail `comm`, and return without waiting for any rank. Safe from any thread, whatever others are
 * doing with `comm`: their calls return rlxAborted, its kernels end, and its peers get
 * rlxRemoteError. Its resources, symmetric memory included, go once those have left. The handle
 * stays valid and answers rlxAborted; rlxCommDestroy() frees it. NULL is accepted. */
RLX_API rlxResult_t rlxCommAbort(rlxComm_t comm);

#define RLX_REVOKE_DEFAULT 0x00 /**< Wait until this rank's calls on `comm` have ended. */
#define RLX_REVOKE_NOWAIT 0x01  /**< Leave that to a later call with RLX_REVOKE_DEFAULT. */

/** Fail `comm` as rlxCommAbort() does, but keep its resources and this rank's place, so that it can
 * still be shrunk, or split once all its ranks have revoked it. `comm` may have failed already.
 * Safe from any thread. */
RLX_API rlxResult_t rlxCommRevoke(rlxComm_t comm, int revokeFlags);

#define RLX_SHRINK_DEFAULT 0x00 /**< First wait for this rank's queued calls on `comm`. */
#define RLX_SHRINK_ABORT 0x01   /**< First revoke `comm`, which ends them. */
/** Add this to either flag. After a partition, ranks that have no majority then go on too. */
#define RLX_SHRINK_MINORITY 0x100

/** Make a communicator of the ranks that are not in `excludeRanks`, in their old order. All of
 * those call this, with the same ranks in any order; the excluded do not. `comm` may have failed,
 * but must not have been aborted, and is still to be destroyed. Settings are inherited as in
 * rlxCommSplit(). If it fails, `*newcomm` is NULL on all ranks, and they may all call it again.
 *
 * @retval rlxMismatch    The ranks passed different lists.
 * @retval rlxRemoteError A rank that is not in the list is lost. Or, with the kind rlxErrorNetwork,
 *                        ranks have fallen silent and those that remain have no majority. */
RLX_API rlxResult_t rlxCommShrink(rlxComm_t comm, const int *excludeRanks, int excludeCount,
                                  rlxComm_t *newcomm, const rlxConfig_t *config, int shrinkFlags);

/** Make the ID with which new ranks join `comm` in rlxCommGrow(). One rank calls this, and its
 * process must live until the grow is over. Until then a further call gives the same ID. Hand it to
 * the new ranks by any private means. */
RLX_API rlxResult_t rlxCommGetUniqueId(rlxComm_t comm, rlxUniqueId *uniqueId);

/** Make a communicator of `nRanks` ranks in all: those of `comm`, which keep their numbers, and new
 * ones after them.
 *
 * An old rank passes `comm`, and -1 for `rank`. It may pass NULL for `uniqueId`, unless it is the
 * only one. It inherits its settings as in rlxCommSplit(). A new rank passes NULL for `comm`, the
 * ID and its number, and needs the same shared settings as the old ones.
 *
 * `comm` stays as it is, and is still to be destroyed. If the call fails, it does so on all ranks,
 * and `*newcomm` is NULL; they may try again with a new ID.
 *
 * @retval rlxTimeout     A rank, which the message names, did not come in time.
 * @retval rlxRemoteError A rank is lost. If that is an old one, shrink `comm` first. */
RLX_API rlxResult_t rlxCommGrow(rlxComm_t comm, int nRanks, const rlxUniqueId *uniqueId, int rank,
                                rlxComm_t *newcomm, const rlxConfig_t *config);

#define RLX_SUSPEND_MEM 0x01 /**< Give back the device, pinned and shared memory of the links. */

/** Wait for this rank's calls, and give back `comm`'s buffers. Symmetric memory stays. All ranks
 * call this, while no other thread uses `comm`. It may wait for running kernels, as cudaFree does.
 *
 * Until rlxCommResume(), calls that communicate are refused, and graphs that have captured any must
 * not be launched. `comm` can be shrunk, aborted and destroyed.
 *
 * @retval rlxInvalidUsage It is suspended already, or a send on a stream has not been received. */
RLX_API rlxResult_t rlxCommSuspend(rlxComm_t comm, int flags);

/** Take the buffers again. All ranks call this. Calls and captured graphs then work as before. If a
 * GPU has too little memory, it fails on all ranks, and `comm` stays suspended. */
RLX_API rlxResult_t rlxCommResume(rlxComm_t comm);

typedef enum {
    rlxStatGpuMemSuspend = 0,   /**< Bytes of device memory that rlxCommSuspend() would free. */
    rlxStatGpuMemSuspended = 1, /**< 1 while the communicator is suspended, and otherwise 0. */
    rlxStatGpuMemPersist = 2,   /**< Bytes that it would not free, symmetric memory included. */
    rlxStatGpuMemTotal = 3,     /**< The sum of the two. */
    rlxMaxCommMemStat = INT_MAX
} rlxCommMemStat_t;

/** Give one figure of the device memory that `comm` holds on this rank. */
RLX_API rlxResult_t rlxCommMemStats(rlxComm_t comm, rlxCommMemStat_t stat, uint64_t *value);

/** The ranks that are known to have ended without rlxCommDestroy(), to be cut off or aborted, or to
 * have destroyed `comm` while others needed them, in rising order. `comm` need not have failed.
 * `*count` gets their number, and `ranks` the first `capacity` of them. The list grows as news
 * arrives, also after a failure. Safe from any thread. */
RLX_API rlxResult_t rlxCommGetLostRanks(rlxComm_t comm, int *ranks, int capacity, int *count);

/** Replace this rank's RLX_TIMEOUT, also for calls that are running or captured in a graph.
 * RLX_WAIT_FOREVER means never. Safe from any thread. */
RLX_API rlxResult_t rlxCommSetTimeout(rlxComm_t comm, double seconds);

/** Whether `comm` has failed, perhaps in a call that had already returned. A rank's end is no
 * failure until a call needs that rank. Safe from any thread. */
RLX_API rlxResult_t rlxCommGetAsyncError(rlxComm_t comm, rlxResult_t *error);

/** The number of ranks in `comm`. */
RLX_API rlxResult_t rlxCommCount(rlxComm_t comm, int *nranks);

/** This rank's number in `comm`, from 0 up. */
RLX_API rlxResult_t rlxCommUserRank(rlxComm_t comm, int *rank);

/** The CUDA ordinal that `comm` is bound to, or RLX_DEVICE_NONE. */
RLX_API rlxResult_t rlxCommCuDevice(rlxComm_t comm, int *device);

/** This process's rank among those on its node, to pick a GPU by before any communicator exists.
 * It is what mpirun, torchrun, Slurm or Flux put in the environment, and 0 without a launcher. */
RLX_API rlxResult_t rlxGetLocalRank(int *localRank);

/** The CUDA ordinal that a communicator would bind to if this thread made it now, or
 * RLX_DEVICE_NONE. It is what `config.device` needs for another thread to make it instead. */
RLX_API rlxResult_t rlxGetCurrentDevice(int *device);

/* Operators */

typedef enum {
    rlxScalarDevice = 0, /**< Read each time a call runs, from the same memory as its buffers. */
    rlxScalarHostImmediate = 1, /**< Read once, when the operator is made. */
    rlxMaxScalarResidence = INT_MAX
} rlxScalarResidence_t;

/** Make an operator that multiplies this rank's input by `*scalar`, one element of `type`, and
 * sums. Each rank may have a scalar of its own. It serves only `comm` and `type`. */
RLX_API rlxResult_t rlxRedOpCreatePreMulSum(rlxRedOp_t *op, void *scalar, rlxDataType_t type,
                                            rlxScalarResidence_t residence, rlxComm_t comm);

/** Free an operator. That is allowed as soon as the last call that was given `op` has returned. */
RLX_API rlxResult_t rlxRedOpDestroy(rlxRedOp_t op, rlxComm_t comm);

/* Collectives. Counts are in elements. Buffers need only their element's alignment, and may be NULL
 * where they are empty or unused. They may overlap only in the way that a call names as in place.
 */

/** Combine `count` elements from every rank; each rank gets the same bits.
 * In place: `recv == send`. */
RLX_API rlxResult_t rlxAllReduce(const void *send, void *recv, size_t count, rlxDataType_t type,
                                 rlxRedOp_t op, rlxComm_t comm, rlxStream_t stream);

/** Combine `count` elements from every rank into the root's `recv`. In place: `recv == send`. */
RLX_API rlxResult_t rlxReduce(const void *send, void *recv, size_t count, rlxDataType_t type,
                              rlxRedOp_t op, int root, rlxComm_t comm, rlxStream_t stream);

/** Copy the root's `send` to every rank's `recv`. In place: `recv == send`. */
RLX_API rlxResult_t rlxBroadcast(const void *send, void *recv, size_t count, rlxDataType_t type,
                                 int root, rlxComm_t comm, rlxStream_t stream);

/** Copy the root's `buffer` to every rank's, as rlxBroadcast() does in place. */
RLX_API rlxResult_t rlxBcast(void *buffer, size_t count, rlxDataType_t type, int root,
                             rlxComm_t comm, rlxStream_t stream);

/** Give every rank each rank's `sendcount` elements, in rank order.
 * In place: `send == recv + rank * sendcount`. */
RLX_API rlxResult_t rlxAllGather(const void *send, void *recv, size_t sendcount, rlxDataType_t type,
                                 rlxComm_t comm, rlxStream_t stream);

/** Combine `nranks * recvcount` elements from every rank; rank i gets block i of the result.
 * In place: `recv == send + rank * recvcount`. */
RLX_API rlxResult_t rlxReduceScatter(const void *send, void *recv, size_t recvcount,
                                     rlxDataType_t type, rlxRedOp_t op, rlxComm_t comm,
                                     rlxStream_t stream);

/** Send block j of `send` to rank j, and receive block i of `recv` from rank i. A block has
 * `count` elements. There is no in-place form. */
RLX_API rlxResult_t rlxAlltoAll(const void *send, void *recv, size_t count, rlxDataType_t type,
                                rlxComm_t comm, rlxStream_t stream);

/** Give the root each rank's `count` elements, in rank order.
 * In place: `send == recv + root * count`. */
RLX_API rlxResult_t rlxGather(const void *send, void *recv, size_t count, rlxDataType_t type,
                              int root, rlxComm_t comm, rlxStream_t stream);

/** Give rank i block i of the root's `send`. In place: `recv == send + root * count`. */
RLX_API rlxResult_t rlxScatter(const void *send, void *recv, size_t count, rlxDataType_t type,
                               int root, rlxComm_t comm, rlxStream_t stream);

/** No rank, or no rank's stream, passes this before all have reached it. */
RLX_API rlxResult_t rlxBarrier(rlxComm_t comm, rlxStream_t stream);

/* Collectives with a count for each rank. Rank i's block has `counts[i]` elements and starts
 * `displs[i]` elements into the buffer; with NULL for `displs` the blocks follow each other. Blocks
 * that are received must not overlap. The arrays are host memory and are read before the call
 * returns. In place, the single buffer is the rank's own block of the other. */

/** Send block j of `send` to rank j, and receive block i of `recv` from rank i. There is no
 * in-place form. */
RLX_API rlxResult_t rlxAlltoAllv(const void *send, const size_t *sendcounts,
                                 const size_t *senddispls, void *recv, const size_t *recvcounts,
                                 const size_t *recvdispls, rlxDataType_t type, rlxComm_t comm,
                                 rlxStream_t stream);

/** Give every rank each rank's block. All ranks pass equal `recvcounts`. */
RLX_API rlxResult_t rlxAllGatherv(const void *send, size_t sendcount, void *recv,
                                  const size_t *recvcounts, const size_t *recvdispls,
                                  rlxDataType_t type, rlxComm_t comm, rlxStream_t stream);

/** Combine every rank's `send`, and give rank i block i of the result. All ranks pass equal
 * `sendcounts`. */
RLX_API rlxResult_t rlxReduceScatterv(const void *send, const size_t *sendcounts,
                                      const size_t *senddispls, void *recv, size_t recvcount,
                                      rlxDataType_t type, rlxRedOp_t op, rlxComm_t comm,
                                      rlxStream_t stream);

/** Give the root each rank's block. Only the root's `recv`, `recvcounts` and `recvdispls` are used.
 */
RLX_API rlxResult_t rlxGatherv(const void *send, size_t sendcount, void *recv,
                               const size_t *recvcounts, const size_t *recvdispls,
                               rlxDataType_t type, int root, rlxComm_t comm, rlxStream_t stream);

/** Give rank i block i of the root's `send`. Only the root's `send`, `sendcounts` and `senddispls`
 * are used. */
RLX_API rlxResult_t rlxScatterv(const void *send, const size_t *sendcounts,
                                const size_t *senddispls, void *recv, size_t recvcount,
                                rlxDataType_t type, int root, rlxComm_t comm, rlxStream_t stream);

/* Point to point. The sends from one rank to another meet its receives in posting order, and must
 * agree with them in count and type. A send may wait for its receive, so calls that depend on each
 * other belong in one group. A send to oneself needs its receive in the same group. */

/** Send `count` elements to `peer`, which takes them with rlxRecv(). */
RLX_API rlxResult_t rlxSend(const void *send, size_t count, rlxDataType_t type, int peer,
                            rlxComm_t comm, rlxStream_t stream);

/** Receive `count` elements that `peer` sends with rlxSend(). */
RLX_API rlxResult_t rlxRecv(void *recv, size_t count, rlxDataType_t type, int peer, rlxComm_t comm,
                            rlxStream_t stream);

/* Groups */

/** Hold back this thread's calls, init, split and suspend included, until the matching end. Groups
 * nest; the outermost end starts everything. On each communicator the collectives run in posting
 * order, and the sends and receives run beside them, in any order. An end that is refused for its
 * arguments acts as rlxGroupDiscard(). */
RLX_API rlxResult_t rlxGroupStart(void);

/** Start the group's calls. Returns when those on host memory are done and those on streams are
 * queued. If a call in the group was refused, none is started, and this returns its error. */
RLX_API rlxResult_t rlxGroupEnd(void);

/** End a group and start none of its calls, as an error path may need to; the last error stays.
 * Inside another group it counts as a refused call. One-sided calls on host memory have started
 * already, and are waited for. */
RLX_API rlxResult_t rlxGroupDiscard(void);

typedef struct {
    size_t size;
    float estimatedTime; /**< In microseconds. */
} rlxSimInfo_t;

#define RLX_SIM_INFO_INITIALIZER                                                                   \
    {                                                                                              \
        sizeof(rlxSimInfo_t), -1.0f                                                                \
    }

/** End a group as rlxGroupEnd() does, except that the outermost end starts none of the calls. It
 * gives the cost model's estimate for the collectives of the busiest communicator; sends and
 * receives are not counted. */
RLX_API rlxResult_t rlxGroupSimulateEnd(rlxSimInfo_t *info);

/* Work handles */

typedef struct rlxWork *rlxWork_t;

/** End the outermost group without waiting for its calls on host memory. They advance on a
 * background thread. Their buffers are in use until `*work` has finished. Collectives on a
 * communicator finish in posting order, blocking ones included. Calls on streams are queued as
 * usual and are no part of the work. On failure `*work` is NULL. */
RLX_API rlxResult_t rlxGroupEndAsync(rlxWork_t *work);

/** rlxGroupEndAsync() and rlxWorkWait() in one, for callers that must look up now and then, as an
 * interpreter does for signals. Work that ends in time never wakes the background thread.
 *
 * 0 seconds is for a caller that starts more work and then waits. It polls once for small work, and
 * the background thread may take up to about 250 microseconds to step in, which spares waking it.
 * @return rlxInProgress, with a handle in `*work`; or else the result, and `*work` is NULL. */
RLX_API rlxResult_t rlxGroupEndWait(rlxWork_t *work, double seconds);

/** Tell whether the work has finished, without waiting.
 * @return rlxInProgress, or else the work's result. */
RLX_API rlxResult_t rlxWorkTest(rlxWork_t work);

/** Wait at most `seconds` for the work; RLX_TIMEOUT applies too, and fails it.
 * @return rlxInProgress if it is still running, or else its result. */
RLX_API rlxResult_t rlxWorkWait(rlxWork_t work, double seconds);

typedef void (*rlxWorkCallback_t)(rlxResult_t result, void *user);

/** Have `callback` called once when the work finishes, or now if it has. It runs on whichever
 * thread finishes the work, before a test or wait reports that. It should be brief, and of rlx it
 * may call only rlxWorkFree() and the queries. A handle takes one callback. */
RLX_API rlxResult_t rlxWorkSetCallback(rlxWork_t work, rlxWorkCallback_t callback, void *user);

/** Give up the handle. Unfinished work runs on and still calls its callback. NULL is accepted. */
RLX_API rlxResult_t rlxWorkFree(rlxWork_t work);

/* Memory */

/** Allocate memory that every rank on the node has mapped, so that calls on it skip a copy. All
 * ranks call this in the same order with equal arguments, outside any group, and it waits for
 * them. Device memory may wait for running kernels, as cudaMalloc does. The memory is aligned to
 * 256 bytes and is not cleared. If one rank fails, all do, and `comm` stays usable, unless it was
 * the network that would not register the memory.
 *
 * A peer whose GPU froze in the middle of a call may write to that call's output when it wakes,
 * even after the call has failed here. Reuse such memory only once that peer has ended. */
RLX_API rlxResult_t rlxSymAlloc(void **ptr, size_t bytes, rlxMemKind_t kind, rlxComm_t comm);

/** Return symmetric memory for reuse, once this rank's calls on it are done. All ranks free the
 * same allocations before their next rlxSymAlloc(). It does not wait. NULL is accepted. */
RLX_API rlxResult_t rlxSymFree(void *ptr, rlxComm_t comm);

/** Keep the symmetric memory at `ptr` mapped until rlxSymRelease(), even if `comm` is aborted or
 * destroyed first. That is for a language whose views of it may outlive `comm`. For host memory it
 * covers rlxSymPeerPointer()'s addresses too. rlxSymFree() still returns the memory for reuse. */
RLX_API rlxResult_t rlxSymRetain(void **handle, const void *ptr, rlxComm_t comm);

/** Give up a handle from rlxSymRetain(). NULL is accepted. Safe from any thread. */
RLX_API rlxResult_t rlxSymRelease(void *handle);

/** Allocate memory that suits rlxCommRegister(): on this thread's current CUDA device, or in host
 * memory if there is no GPU or RLX_DEVICE is `none`. On a GPU it is virtual memory where the driver
 * has that, and so takes whole pages of 2 MiB. Freeing it waits for the GPU, as cudaFree does. */
RLX_API rlxResult_t rlxMemAlloc(void **ptr, size_t bytes);

/** Free memory from rlxMemAlloc(). */
RLX_API rlxResult_t rlxMemFree(void *ptr);

/** Promise that a buffer stays allocated until it is deregistered. The node's other GPUs then use
 * it in place, where they can; otherwise this is a hint.
 *
 * These are local calls. Threads of rlx's in the other ranks' processes map and unmap the buffer,
 * and the calls wait a few seconds at most for them. */
RLX_API rlxResult_t rlxCommRegister(rlxComm_t comm, void *buffer, size_t bytes, void **handle);

/** End a registration that rlxCommRegister() made. */
RLX_API rlxResult_t rlxCommDeregister(rlxComm_t comm, void *handle);

#ifdef __cplusplus
}
#endif

#endif
