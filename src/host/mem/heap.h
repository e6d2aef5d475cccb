/* A heap: a few large segments, and the allocations inside them. In a symmetric heap every rank has
 * the same segments, and equal calls give equal offsets on all ranks.
 *
 * host/api/ allocates, on one thread at a time. Any thread may free and look things up. The heap's
 * lock guards its lists of allocations and windows, and nothing is taken under it. */
#pragma once

#include "base/link.h"
#include "base/vector.h"

#include <pthread.h>
#include <rlx/rlx.h>
#include <stdatomic.h>

#define RLX_MAX_SEGMENTS (RLX_REGIONS - RLX_REGION_HEAP)

typedef struct {
    uint64_t base, bytes; /* this rank's part */
} rlx_heap_segment;

typedef struct {
    uint64_t segment, offset, bytes;
    uint64_t serial; /* tells it from the others that have had its place */
} rlx_allocation;

/* A place in some rank's heap. */
typedef struct {
    int rank;
    uint8_t memory, segment; /* `memory` is an rlxMemKind_t */
    uint64_t offset;
} rlx_sym_address;

/* A buffer of the program's own that peers may put into. Windows are numbered from 1, alike on all
 * ranks, and peers name them as parts of one more segment. */
typedef struct {
    uint64_t number, base, bytes;
    uint64_t *sizes; /* by rank */
} rlx_heap_window;

#define RLX_WINDOW_SEGMENT UINT8_MAX
#define RLX_MAX_WINDOWS (1 << 24)
#define RLX_MAX_WINDOW_BYTES ((uint64_t)1 << 40)

static inline rlx_sym_address rlx_window_address(int rank, uint64_t number, uint64_t offset)
{
    return (rlx_sym_address){rank, rlxMemDevice, RLX_WINDOW_SEGMENT,
                             number * RLX_MAX_WINDOW_BYTES + offset};
}

/* All zeros is an empty one. */
typedef struct {
    rlx_heap_segment segments[RLX_MAX_SEGMENTS];
    atomic_size_t nsegments;
    pthread_mutex_t lock;
    RLX_VECTOR(rlx_allocation) allocations; /* in order of segment and offset */
    RLX_VECTOR(rlx_heap_window) windows;
    uint64_t last_serial;
} rlx_heap;

void rlx_heap_close(rlx_heap *heap);

/* Finds the first gap that fits. If there is none, `place` is the start of a segment to be added,
 * and `growth` the size to give that; otherwise it is 0. Fails if the segments would pass `limit`.
 */
rlxResult_t rlx_heap_plan(rlx_heap *heap, const char *function, uint64_t bytes, uint64_t limit,
                          rlx_allocation *place, uint64_t *growth);

void rlx_heap_add_segment(rlx_heap *heap, uint64_t base, uint64_t bytes);

void *rlx_heap_take(rlx_heap *heap, rlx_allocation place);

/* False if `ptr` is not the start of an allocation. */
bool rlx_heap_give_back(rlx_heap *heap, const void *ptr);

/* It takes `window.sizes`, even if it fails. */
rlxResult_t rlx_heap_add_window(rlx_heap *heap, rlx_heap_window window);

/* These two return false if there is no such window. The second gives its size on `rank`. */
bool rlx_heap_remove_window(rlx_heap *heap, uint64_t number);
bool rlx_heap_find_window(rlx_heap *heap, uint64_t number, int rank, uint64_t *bytes);

/* Whether a range that a peer has named lies in one allocation or window, and if so where. */
bool rlx_heap_resolve(rlx_heap *heap, unsigned segment, uint64_t offset, uint64_t bytes,
                      uint64_t *at);

/* The allocation that a thread last found. It holds until any allocation of any heap ends. */
typedef struct {
    const rlx_heap *heap;
    uint64_t frees, at;
    rlx_allocation allocation;
} rlx_heap_memo;

extern RLX_THREAD_LOCAL rlx_heap_memo rlx_heap_last;
extern _Atomic uint64_t rlx_heap_frees;

bool rlx_heap_search(rlx_heap *heap, uint64_t at);

/* Whether an allocation has the byte at `at`. It is then in rlx_heap_last. */
static inline bool rlx_heap_recall(rlx_heap *heap, uint64_t at)
{
    const rlx_heap_memo *last = &rlx_heap_last;
    return (last->heap == heap && at - last->at < last->allocation.bytes &&
            last->frees == atomic_load_explicit(&rlx_heap_frees, memory_order_relaxed)) ||
           rlx_heap_search(heap, at);
}

/* Finds the allocation that has the byte at `at`. */
static inline bool rlx_heap_locate(rlx_heap *heap, uint64_t at, rlx_allocation *found)
{
    const bool is_there = rlx_heap_recall(heap, at);
    *found = rlx_heap_last.allocation;
    return is_there;
}

/* The region that holds all of a buffer, or RLX_REGION_NONE. */
static inline unsigned rlx_heap_region(const rlx_heap *heap, uint64_t at, uint64_t bytes)
{
    const size_t count = atomic_load_explicit(&heap->nsegments, memory_order_acquire);
    for (size_t i = 0; i < count; i++)
        if (at >= heap->segments[i].base &&
            at - heap->segments[i].base + bytes <= heap->segments[i].bytes && at + bytes >= at)
            return RLX_REGION_HEAP + i;
    return RLX_REGION_NONE;
}
