/* One-sided communication: put, get, signals, atomics and messages. The target need not be in an
 * rlx call, but must not have freed the memory. If it has destroyed its communicator or ended, a
 * call that needs it fails with rlxRemoteError, which names it.
 *
 * `sym` is the caller's own pointer into memory from rlxSymAlloc(), and names the same place on
 * `peer`, which may be the caller. A range must lie within one allocation.
 *
 * The stream says when a call is complete:
 *
 *   a CUDA stream             Device memory. When the stream has passed the call, the source may be
 *                             reused and the data has landed. A communicator's stream calls run in
 *                             the order in which they are made, whatever their streams.
 *   RLX_STREAM_HOST           Host memory. On return the source may be reused, and what was got or
 *                             fetched is there. What was put has landed after the next flush.
 *   RLX_STREAM_HOST in a group  All of that holds when the group has ended or, with
 *                             rlxGroupEndAsync(), when its work has finished, and puts have landed.
 *   RLX_STREAM_HOST_DEFERRED  All of it holds after the next flush, and nothing before.
 *
 * A group does not hold back these calls: they start at once, even if it is then refused. Host
 * calls that are not separated by a flush may take effect in any order. Data that has landed is
 * seen by whoever learns of that afterwards, through a barrier, a signal or a message. Any threads
 * may make host calls at once. What a rank has flushed arrives even if it then calls _exit, and so
 * does a blocking rlxPutSignal() or an rlxMessageSend(). */
#ifndef RLX_RMA_H
#define RLX_RMA_H

#include <rlx/rlx.h>

#ifdef __cplusplus
extern "C" {
#endif

/** For this header's calls and those of <rlx/array.h>. */
#define RLX_STREAM_HOST_DEFERRED ((rlxStream_t)0x20)

/* Put and get */

/** Copy `bytes` from `src` to the place that `sym` names on `peer`. */
RLX_API rlxResult_t rlxPut(void *sym, const void *src, size_t bytes, int peer, rlxComm_t comm,
                           rlxStream_t stream);

/** Copy `bytes` to `dst` from the place that `sym` names on `peer`. */
RLX_API rlxResult_t rlxGet(void *dst, const void *sym, size_t bytes, int peer, rlxComm_t comm,
                           rlxStream_t stream);

/** rlxPut() to every rank, this one too. `src` may equal `sym`. */
RLX_API rlxResult_t rlxPutAll(void *sym, const void *src, size_t bytes, rlxComm_t comm,
                              rlxStream_t stream);

/** rlxPut(), then set `peer`'s `signal`, a symmetric word in the same kind of memory, to `value`.
 * Whoever sees the value sees this put's data. It needs no flush to get there. `bytes` may be 0. */
RLX_API rlxResult_t rlxPutSignal(void *sym, const void *src, size_t bytes, uint64_t *signal,
                                 uint64_t value, int peer, rlxComm_t comm, rlxStream_t stream);

/** Wait, or make the stream wait, until this rank's `signal` is `value` or more. RLX_TIMEOUT
 * applies, and the wait fails at once when all other ranks have left. On the host it always blocks,
 * so it is refused in a group and in the deferred form. */
RLX_API rlxResult_t rlxWaitSignal(const uint64_t *signal, uint64_t value, rlxComm_t comm,
                                  rlxStream_t stream);

/** Complete this rank's earlier calls on the stream's side, host or device, active messages
 * included. rlxBarrier(), rlxCommFinalize() and rlxCommDestroy() do that too. */
RLX_API rlxResult_t rlxFlush(rlxComm_t comm, rlxStream_t stream);

/** Where this rank, or its GPU, can load and store `peer`'s copy of `sym`; NULL if it cannot. */
RLX_API rlxResult_t rlxSymPeerPointer(void **ptr, const void *sym, int peer, rlxComm_t comm);

/** The place of `sym` in its heap, which is the same on all ranks and can be sent to them. */
RLX_API rlxResult_t rlxSymToOffset(uint64_t *offset, const void *sym, rlxComm_t comm);

/** This rank's pointer to that place in the heap of this `kind`. It must be in an allocation. */
RLX_API rlxResult_t rlxSymFromOffset(void **sym, uint64_t offset, rlxMemKind_t kind,
                                     rlxComm_t comm);

/** Host memory that this rank allocates alone. Others can reach it by rlxLocalGetHandle(). As a
 * source or a destination, it spares a fabric the work of registering memory. It
 * is aligned to 256 bytes, counts toward a limit of RLX_HEAP_SIZE, and goes with `comm`. */
RLX_API rlxResult_t rlxLocalAlloc(void **ptr, size_t bytes, rlxComm_t comm);

/** Free memory from rlxLocalAlloc(). NULL is accepted. */
RLX_API rlxResult_t rlxLocalFree(void *ptr, rlxComm_t comm);

/** The bytes that this rank's calls have put and got, on arrays too, where an update counts as a
 * put and a gather as a get. A captured call counts once; atomics, signals and messages do not
 * count. */
RLX_API rlxResult_t rlxCommGetRmaBytes(rlxComm_t comm, uint64_t *put, uint64_t *got);

/* Windows, on CUDA streams: puts into memory that the program has allocated itself, and signals
 * that count. They are NCCL's model, and can be captured in a graph. A put goes straight to a GPU
 * that can map the window, and otherwise through host memory. */

typedef struct rlxWindow *rlxWindow_t;

/** How many signals a rank has for each peer. */
#define RLX_WINDOW_SIGNALS 64

/** Let other ranks put into `bytes` of device memory, a number that may differ between the ranks.
 * All ranks call this in the same order, and it waits for them. In a group, `*window` is set when
 * that ends. */
RLX_API rlxResult_t rlxCommWindowRegister(rlxComm_t comm, void *buffer, size_t bytes,
                                          rlxWindow_t *window);

/** Call it once all puts into this rank's part have landed. It does not wait. NULL is accepted. */
RLX_API rlxResult_t rlxCommWindowDeregister(rlxComm_t comm, rlxWindow_t window);

/** Copy `src` to `offset` bytes into `peer`'s part of `window`. */
RLX_API rlxResult_t rlxWindowPut(rlxWindow_t window, size_t offset, const void *src, size_t bytes,
                                 int peer, rlxComm_t comm, rlxStream_t stream);

/** Send `peer` one more signal `index`, after this rank's earlier puts have landed. Signals belong
 * to `comm`, which has them from its first window on. */
RLX_API rlxResult_t rlxWindowSignal(int index, int peer, rlxComm_t comm, rlxStream_t stream);

/** Make the stream wait for `count` more signals `index` from `peer` than it has waited for so far.
 * RLX_TIMEOUT applies, and the wait fails at once if `peer` leaves without sending them. */
RLX_API rlxResult_t rlxWindowWait(int index, int count, int peer, rlxComm_t comm,
                                  rlxStream_t stream);

/* Atomics, on host memory. `type` is a 32- or 64-bit integer, `sym` is aligned to it, and values
 * are cut to its width. They are atomic against each other from all ranks, and against the
 * processor's own atomic instructions. `old` is NULL, or gets the element's value before the
 * operation. */

/** No value is one of rlxRedOp_t, so rlxMax in place of rlxAtomicMax is refused. */
typedef enum {
    rlxAtomicAdd = 64,
    rlxAtomicSwap = 65,
    rlxAtomicAnd = 66,
    rlxAtomicOr = 67,
    rlxAtomicXor = 68,
    rlxAtomicMin = 69,
    rlxAtomicMax = 70,
    rlxMaxAtomicOp = INT_MAX
} rlxAtomicOp_t;

/** Apply `op` and `value` to the element that `sym` names on `peer`. */
RLX_API rlxResult_t rlxAtomic(void *sym, uint64_t value, void *old, rlxDataType_t type,
                              rlxAtomicOp_t op, int peer, rlxComm_t comm, rlxStream_t stream);

/** Store `value` if the element equals `expected`. */
RLX_API rlxResult_t rlxAtomicCompareSwap(void *sym, uint64_t expected, uint64_t value, void *old,
                                         rlxDataType_t type, int peer, rlxComm_t comm,
                                         rlxStream_t stream);

/* Handles, for memory from rlxLocalAlloc(). The owner's thread for messages carries these calls
 * out, so the communicator must have had a mailbox. They take the host's streams, and complete as
 * their namesakes above do, except that a blocking one always waits for the owner's answer.
 *
 * A handle whose memory has been freed touches nothing. A blocking call then returns
 * rlxInvalidArgument, and for any other the next rlxFlush() does. If a barrier, a group's end or
 * finalize completes the call first, that fails the communicator. */

/** It may be copied and sent to any rank of the communicator, and needs no freeing. */
typedef struct {
    int64_t rank;   /**< The owner. */
    uint64_t bytes; /**< Of the allocation. */
    uint64_t opaque[2];
} rlxLocalHandle_t;

/** Make the handle by which other ranks reach `ptr`, which rlxLocalAlloc() gave. */
RLX_API rlxResult_t rlxLocalGetHandle(rlxLocalHandle_t *handle, const void *ptr, rlxComm_t comm);

/** Copy `bytes` from `src` into the handle's memory, from `offset` on. */
RLX_API rlxResult_t rlxHandlePut(rlxLocalHandle_t handle, size_t offset, const void *src,
                                 size_t bytes, rlxComm_t comm, rlxStream_t stream);

/** Copy `bytes` of the handle's memory, from `offset` on, to `dst`. */
RLX_API rlxResult_t rlxHandleGet(void *dst, rlxLocalHandle_t handle, size_t offset, size_t bytes,
                                 rlxComm_t comm, rlxStream_t stream);

/** Do what rlxAtomic() does, at `offset` in the handle's memory. */
RLX_API rlxResult_t rlxHandleAtomic(rlxLocalHandle_t handle, size_t offset, uint64_t value,
                                    void *old, rlxDataType_t type, rlxAtomicOp_t op, rlxComm_t comm,
                                    rlxStream_t stream);

/** Do what rlxAtomicCompareSwap() does, at `offset` in the handle's memory. */
RLX_API rlxResult_t rlxHandleCompareSwap(rlxLocalHandle_t handle, size_t offset, uint64_t expected,
                                         uint64_t value, void *old, rlxDataType_t type,
                                         rlxComm_t comm, rlxStream_t stream);

/* Messages, on host memory. Groups do not concern them. Each kind arrives in the order in which one
 * rank sent it to another. A send has copied its bytes when it returns; it waits while the way to
 * its receiver is full. */

/** A set of handlers and a space of tags, by its number in a communicator. */
typedef int rlxMailbox_t;

#define RLX_MAX_MAILBOXES 4096
#define RLX_MAX_HANDLERS 65536
/** The longest active message that travels in a batch, and the longest of all. */
#define RLX_MAX_ACTIVE_BYTES 16384
#define RLX_MAX_LONG_ACTIVE_BYTES ((uint64_t)4 << 30)

#define RLX_ANY_RANK (-1)
#define RLX_ANY_TAG (-1)
#define RLX_ALL_RANKS (-2)

/** An active message, during its handler's run. */
typedef struct {
    size_t size;
    const void *data; /**< Aligned to 16 bytes. */
    size_t bytes;
    int sender;
    void *user; /**< What this rank gave to rlxMailboxCreate(). */
} rlxActiveMessage_t;

/** It runs on one of rlx's threads, or inside a call of this header's, a barrier or a group's end.
 * A rank's handlers on a communicator run one at a time. Of rlx it may call only rlxActiveReply(),
 * rlxLocalFree() and the queries of <rlx/rlx.h>, and it must not wait for other ranks or threads.
 */
typedef void (*rlxHandler_t)(const rlxActiveMessage_t *message);

/** All ranks call this with as many handlers, outside any group, and it waits for them. A handler
 * may run before it returns. `handlers` is copied, and may be NULL if there are none. */
RLX_API rlxResult_t rlxMailboxCreate(rlxMailbox_t *mailbox, const rlxHandler_t *handlers,
                                     int nhandlers, void *user, rlxComm_t comm);

/** All ranks call this, outside any group. It waits until every active message has been handled,
 * and drops tagged ones that nobody received. Destroying `comm` needs no such call, but reports
 * a message that was never received. */
RLX_API rlxResult_t rlxMailboxDestroy(rlxMailbox_t mailbox, rlxComm_t comm);

/** Have `peer`, or RLX_ALL_RANKS with this one, run its handler number `handler` on a copy of at
 * most RLX_MAX_LONG_ACTIVE_BYTES. Short messages to one rank travel in batches: when a batch is
 * full, at a flush, or after a few milliseconds. A long one goes at once, and waits while its
 * receiver holds 64 MiB of others. */
RLX_API rlxResult_t rlxActiveSend(int handler, const void *data, size_t bytes, int peer,
                                  rlxMailbox_t mailbox, rlxComm_t comm);

/** Inside a handler, once: send an active message of any length back. A reply cannot be replied to.
 */
RLX_API rlxResult_t rlxActiveReply(const rlxActiveMessage_t *message, int handler, const void *data,
                                   size_t bytes);

/** Wait until the handlers of this rank's earlier active messages, and of their replies, have
 * returned. It is rlxFlush() on the host, and blocks in a group too. */
RLX_API rlxResult_t rlxActiveWaitAll(rlxComm_t comm);

/** `tag` is 0 or more. A rank keeps up to 64 MiB that it has not received; beyond that, a send may
 * wait for its receive. */
RLX_API rlxResult_t rlxMessageSend(const void *data, size_t bytes, int peer, int tag,
                                   rlxMailbox_t mailbox, rlxComm_t comm);

typedef struct {
    size_t size;
    size_t bytes;
    int sender, tag;
} rlxMessageInfo_t;

/** Wait for the first message from `peer` or RLX_ANY_RANK with `tag` or RLX_ANY_TAG, and copy it
 * out. `info` may be NULL.
 *
 * @retval rlxInvalidArgument If it is longer than `capacity`: `info` is filled in, nothing is
 * written, and the message can still be received. */
RLX_API rlxResult_t rlxMessageRecv(void *data, size_t capacity, int peer, int tag,
                                   rlxMessageInfo_t *info, rlxMailbox_t mailbox, rlxComm_t comm);

/** Describe the message that rlxMessageRecv() would take, without waiting for one or taking it.
 * @retval rlxInProgress  There is none yet.
 * @retval rlxRemoteError None can come, because `peer` has left, or for RLX_ANY_RANK all the other
 * ranks have. That alone does not fail the communicator. */
RLX_API rlxResult_t rlxMessageProbe(int peer, int tag, rlxMessageInfo_t *info, rlxMailbox_t mailbox,
                                    rlxComm_t comm);

/** rlxMessageProbe(), after waiting up to `seconds` for such a message, or with RLX_WAIT_FOREVER
 * without limit. RLX_TIMEOUT does not apply, and the time running out fails nothing. */
RLX_API rlxResult_t rlxMessageWait(int peer, int tag, double seconds, rlxMessageInfo_t *info,
                                   rlxMailbox_t mailbox, rlxComm_t comm);

#ifdef __cplusplus
}
#endif

#endif
