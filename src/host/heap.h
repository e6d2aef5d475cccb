/* The symmetric heap of one kind of memory: a few large segments that every rank has mapped, and
 * the allocations inside them. Equal calls give equal offsets on all ranks. */
#ifndef RLX_HOST_HEAP_H
#define RLX_HOST_HEAP_H

#include "base/link.h"
#include "base/vector.h"

#include <rlx/rlx.h>
#include <stdatomic.h>

#define RLX_MAX_SEGMENTS (RLX_REGIONS - RLX_REGION_HEAP)

typedef struct {
    uint64_t base, bytes; /* this rank's part */
} rlx_heap_segment;

typedef struct {
    uint64_t segment, offset, bytes;
} rlx_allocation;

typedef struct {
    rlx_heap_segment segments[RLX_MAX_SEGMENTS];
    atomic_size_t nsegments;                /* calls on other threads look at the segments */
    RLX_VECTOR(rlx_allocation) allocations; /* in order of segment and offset */
} rlx_heap;

/* Finds the first gap that fits. If there is none, `place` is the start of a segment to be added,
 * and the size to give that is returned; otherwise 0. */
uint64_t rlx_heap_find(const rlx_heap *heap, uint64_t bytes, rlx_allocation *place);

void rlx_heap_add_segment(rlx_heap *heap, uint64_t base, uint64_t bytes);

/* Room in `allocations` has been reserved. */
void *rlx_heap_take(rlx_heap *heap, rlx_allocation place);

/* False if `ptr` is not the start of an allocation. */
bool rlx_heap_give_back(rlx_heap *heap, const void *ptr);

/* The region that holds all of a buffer, or RLX_REGION_NONE. */
static inline unsigned rlx_heap_region(const rlx_heap *heap, uint64_t at, uint64_t bytes)
{
    const size_t count = atomic_load_explicit(&heap->nsegments, memory_order_acquire);
    for (size_t i = 0; i < count; i++)
        if (at >= heap->segments[i].base &&
            at + bytes <= heap->segments[i].base + heap->segments[i].bytes)
            return RLX_REGION_HEAP + i;
    return RLX_REGION_NONE;
}

#endif
