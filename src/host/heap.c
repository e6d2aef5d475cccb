#include "host/heap.h"

#include <string.h>

#define ALIGNMENT 256
#define SEGMENT_UNIT (2 * RLX_MIB)

/* The heap doubles, so that segments stay few, but never by more spare room than this. */
#define MOST_GROWTH (1024 * RLX_MIB)

uint64_t rlx_heap_find(const rlx_heap *heap, uint64_t bytes, rlx_allocation *place)
{
    const size_t nsegments = atomic_load(&heap->nsegments);
    uint64_t held = 0;
    size_t next = 0;

    bytes = rlx_round_up(bytes, ALIGNMENT);
    for (size_t segment = 0; segment < nsegments; segment++) {
        *place = (rlx_allocation){segment, 0, bytes};
        for (; next < heap->allocations.count && heap->allocations.at[next].segment == segment;
             next++) {
            const rlx_allocation *a = &heap->allocations.at[next];
            if (place->offset + bytes <= a->offset)
                return 0;
            place->offset = a->offset + a->bytes;
        }
        if (place->offset + bytes <= heap->segments[segment].bytes)
            return 0;
        held += heap->segments[segment].bytes;
    }
    *place = (rlx_allocation){nsegments, 0, bytes};
    return rlx_round_up(rlx_max(bytes, rlx_min(held, MOST_GROWTH)), SEGMENT_UNIT);
}

void rlx_heap_add_segment(rlx_heap *heap, uint64_t base, uint64_t bytes)
{
    const size_t count = atomic_load(&heap->nsegments);
    heap->segments[count] = (rlx_heap_segment){base, bytes};
    atomic_store(&heap->nsegments, count + 1);
}

static void *address_of(const rlx_heap *heap, const rlx_allocation *a)
{
    return (void *)(heap->segments[a->segment].base + a->offset);
}

void *rlx_heap_take(rlx_heap *heap, rlx_allocation place)
{
    rlx_allocation *all = heap->allocations.at;
    size_t i = heap->allocations.count++;
    for (; i > 0 && (all[i - 1].segment != place.segment ? all[i - 1].segment > place.segment
                                                         : all[i - 1].offset > place.offset);
         i--)
        all[i] = all[i - 1];
    all[i] = place;
    return address_of(heap, &place);
}

bool rlx_heap_give_back(rlx_heap *heap, const void *ptr)
{
    rlx_allocation *all = heap->allocations.at;
    for (size_t i = 0; i < heap->allocations.count; i++) {
        if (address_of(heap, &all[i]) == ptr) {
            memmove(&all[i], &all[i + 1], (--heap->allocations.count - i) * sizeof *all);
            return true;
        }
    }
    return false;
}
