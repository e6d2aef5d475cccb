/* Distributed arrays: one row of elements, spread over a communicator's symmetric heap.
 *
 * Indices, offsets and counts are in elements. A call that takes a stream is complete when
 * <rlx/rma.h> says so, and may be made in the same ways: on a CUDA stream for device memory; on the
 * host blocking, in a group, or deferred. That covers all its buffers, lists of indices included.
 * Buffers are aligned to their element, and must not overlap the array or each other. A call that
 * is refused for its arguments has changed nothing.
 *
 * An array's memory goes with its communicator, but its handle does not: after rlxCommAbort() or
 * rlxCommDestroy() calls on it fail, and rlxArrayDestroy() still frees it. */
#ifndef RLX_ARRAY_H
#define RLX_ARRAY_H

#include <rlx/rma.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct rlxArray *rlxArray_t;

typedef enum {
    /** Index i is on rank i / b at offset i % b, where b is count / nranks, rounded up. The last
     * ranks may own less, or nothing. */
    rlxLayoutBlock = 0,
    rlxLayoutCyclic = 1, /**< Index i is on rank i % nranks at offset i / nranks. */
    rlxMaxLayout = INT_MAX
} rlxLayout_t;

/** Make an array of `count` zeros, 1 or more. All ranks call this in the same order with equal
 * arguments, outside any group, and it waits for them. If one rank fails, all do, and `*array` is
 * NULL. */
RLX_API rlxResult_t rlxArrayCreate(rlxArray_t *array, size_t count, rlxDataType_t type,
                                   rlxLayout_t layout, rlxMemKind_t kind, rlxComm_t comm);

/** All ranks call this, outside any group. It waits for them, and completes their calls on the
 * array. No other thread may be using it. NULL is accepted.
 *
 * @return With rlxInvalidArgument or rlxInvalidUsage, nothing was freed. Any other error is the
 *         communicator's failure, and the handle was freed. */
RLX_API rlxResult_t rlxArrayDestroy(rlxArray_t array);

/** This rank's elements, in the order of their offsets. It is symmetric memory, so the calls of
 * <rlx/rma.h> work on it. */
RLX_API rlxResult_t rlxArrayLocal(void **ptr, size_t *count, rlxArray_t array);

/** Give the rank that owns the element at `index`, and its offset there. */
RLX_API rlxResult_t rlxArrayLocate(int *rank, size_t *offset, size_t index, rlxArray_t array);

/* Put and get. The elements from `index` on may lie on any number of ranks. */

/** Copy `count` elements from `src` into the array, from `index` on. */
RLX_API rlxResult_t rlxArrayPut(size_t index, const void *src, size_t count, rlxArray_t array,
                                rlxStream_t stream);

/** Copy `count` elements of the array, from `index` on, to `dst`. */
RLX_API rlxResult_t rlxArrayGet(void *dst, size_t index, size_t count, rlxArray_t array,
                                rlxStream_t stream);

/* Put and get within the elements that one rank owns. */

/** Copy `count` elements from `src` into the part that `rank` owns, from `offset` on. */
RLX_API rlxResult_t rlxArrayPutAt(int rank, size_t offset, const void *src, size_t count,
                                  rlxArray_t array, rlxStream_t stream);

/** Copy `count` elements of the part that `rank` owns, from `offset` on, to `dst`. */
RLX_API rlxResult_t rlxArrayGetAt(void *dst, int rank, size_t offset, size_t count,
                                  rlxArray_t array, rlxStream_t stream);

/** rlxArrayPutAt() to every rank, this one too. All must own the range. `src` may be this rank's
 * own copy of it. */
RLX_API rlxResult_t rlxArrayPutAll(size_t offset, const void *src, size_t count, rlxArray_t array,
                                   rlxStream_t stream);

/* Batches, on host memory. Indices may repeat. If any is out of range, the call is refused. */

/** Combine `values[i]` into element `indices[i]`, for each i, in any order. It completes like a
 * put. Each step is atomic against those of all ranks, and against rlxAtomic().
 *
 * Every type takes every operator, except that floats take no bitwise one. The arithmetic is that
 * of rlxRedOp_t, rounded at each step. rlxAtomicSwap stores the value. */
RLX_API rlxResult_t rlxArrayUpdate(const size_t *indices, const void *values, size_t count,
                                   rlxAtomicOp_t op, rlxArray_t array, rlxStream_t stream);

/** Read element `indices[i]` into `dst[i]`, for each i. It completes like a get. Each element is
 * read whole, even while it is being updated. */
RLX_API rlxResult_t rlxArrayGather(void *dst, const size_t *indices, size_t count, rlxArray_t array,
                                   rlxStream_t stream);

/** Give every rank the rlxSum, rlxMin or rlxMax of all elements, as one element in host memory.
 *
 * It is a collective, outside any group, and blocks. It begins with rlxBarrier() on `stream`, so it
 * sees all ranks' earlier calls. The processor does the arithmetic: a device array is copied to it,
 * so a capturing stream is refused. A float sum is rounded to `type` on each rank, and then
 * across ranks; until then the 8- and 16-bit floats are summed as float. */
RLX_API rlxResult_t rlxArrayReduce(void *result, rlxRedOp_t op, rlxArray_t array,
                                   rlxStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
