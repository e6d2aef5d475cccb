#include "host/mem/heap.h"

#include "base/error.h"

#include <string.h>

#define ALIGNMENT 256
#define SEGMENT_UNIT (2 * RLX_MIB)

/* The heap doubles, so that segments stay few, but never by more spare room than this. */
#define MOST_GROWTH (1024 * RLX_MIB)

RLX_THREAD_LOCAL rlx_heap_memo rlx_heap_last;
_Atomic uint64_t rlx_heap_frees;

void rlx_heap_close(rlx_heap *heap)
{
    atomic_fetch_add(&rlx_heap_frees, 1);
    free(heap->allocations.at);
    for (size_t i = 0; i < heap->windows.count; i++)
        free(heap->windows.at[i].sizes);
    free(heap->windows.at);
}

/* If there is none, `place` is in a segment after the last. */
static bool find_gap(const rlx_heap *heap, uint64_t bytes, rlx_allocation *place)
{
    const size_t nsegments = atomic_load(&heap->nsegments);
    size_t next = 0;

    for (size_t segment = 0; segment < nsegments; segment++) {
        *place = (rlx_allocation){segment, 0, bytes, 0};
        for (; next < heap->allocations.count && heap->allocations.at[next].segment == segment;
             next++) {
            const rlx_allocation *a = &heap->allocations.at[next];
            if (place->offset + bytes <= a->offset)
                return true;
            place->offset = rlx_round_up(a->offset + a->bytes, ALIGNMENT);
        }
        if (place->offset + bytes <= heap->segments[segment].bytes)
            return true;
    }
    *place = (rlx_allocation){nsegments, 0, bytes, 0};
    return false;
}

rlxResult_t rlx_heap_plan(rlx_heap *heap, const char *function, uint64_t bytes, uint64_t limit,
                          rlx_allocation *place, uint64_t *growth)
{
    uint64_t held = 0;
    *growth = 0;
    if (bytes > limit)
        return RLX_REFUSE_VALUE(
            rlxErrorInvalidBuffer, rlxQuantityBytes, limit, bytes,
            "%s: %llu bytes is over the limit of %llu for the heap (RLX_HEAP_SIZE)", function,
            (unsigned long long)bytes, (unsigned long long)limit);
    pthread_mutex_lock(&heap->lock);
    const bool reserved = RLX_RESERVE(heap->allocations, 1),
               fits = find_gap(heap, rlx_max(bytes, 1), place);
    pthread_mutex_unlock(&heap->lock);
    if (!reserved || fits)
        return reserved ? rlxSuccess : RLX_NO_MEMORY("the heap's records");

    for (size_t i = 0; i < place->segment; i++)
        held += heap->segments[i].bytes;
    *growth = rlx_min(rlx_round_up(rlx_max(place->bytes, rlx_min(held, MOST_GROWTH)), SEGMENT_UNIT),
                      rlx_round_up(limit, SEGMENT_UNIT) - held);
    if (*growth < place->bytes)
        return RLX_FAIL(rlxSystemError,
                        "%s: the heap is exhausted: it has no gap of %llu bytes in its %llu, and "
                        "its limit is %llu (RLX_HEAP_SIZE)",
                        function, (unsigned long long)bytes, (unsigned long long)held,
                        (unsigned long long)limit);
    if (place->segment == RLX_MAX_SEGMENTS)
        return RLX_FAIL(rlxSystemError, "%s: the heap has grown %d times, which is the limit",
                        function, RLX_MAX_SEGMENTS);
    return rlxSuccess;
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

/* How many allocations start at or before a place. */
static size_t count_up_to(const rlx_heap *heap, uint64_t segment, uint64_t offset)
{
    size_t low = 0, high = heap->allocations.count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        const rlx_allocation *a = &heap->allocations.at[middle];
        if (a->segment != segment ? a->segment < segment : a->offset <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static rlx_allocation *find_holder(const rlx_heap *heap, uint64_t at)
{
    const unsigned region = rlx_heap_region(heap, at, 1);
    if (region == RLX_REGION_NONE)
        return NULL;
    const uint64_t segment = region - RLX_REGION_HEAP, offset = at - heap->segments[segment].base;
    const size_t before = count_up_to(heap, segment, offset);
    rlx_allocation *a = before ? &heap->allocations.at[before - 1] : NULL;
    return a && a->segment == segment && offset - a->offset < a->bytes ? a : NULL;
}

void *rlx_heap_take(rlx_heap *heap, rlx_allocation place)
{
    pthread_mutex_lock(&heap->lock);
    rlx_allocation *all = heap->allocations.at;
    const size_t i = count_up_to(heap, place.segment, place.offset);
    memmove(&all[i + 1], &all[i], (heap->allocations.count++ - i) * sizeof *all);
    all[i] = place;
    all[i].serial = ++heap->last_serial;
    pthread_mutex_unlock(&heap->lock);
    return address_of(heap, &place);
}

bool rlx_heap_give_back(rlx_heap *heap, const void *ptr)
{
    pthread_mutex_lock(&heap->lock);
    rlx_allocation *a = find_holder(heap, (uint64_t)ptr);
    const bool found = a && address_of(heap, a) == ptr;
    if (found) {
        memmove(a, a + 1, (--heap->allocations.count - (a - heap->allocations.at)) * sizeof *a);
        atomic_fetch_add(&rlx_heap_frees, 1);
    }
    pthread_mutex_unlock(&heap->lock);
    return found;
}

bool rlx_heap_search(rlx_heap *heap, uint64_t at)
{
    pthread_mutex_lock(&heap->lock);
    const rlx_allocation *a = find_holder(heap, at);
    if (a)
        rlx_heap_last =
            (rlx_heap_memo){heap, atomic_load(&rlx_heap_frees), (uint64_t)address_of(heap, a), *a};
    pthread_mutex_unlock(&heap->lock);
    return a != NULL;
}

rlxResult_t rlx_heap_add_window(rlx_heap *heap, rlx_heap_window window)
{
    pthread_mutex_lock(&heap->lock);
    const bool added = RLX_PUSH(heap->windows, window);
    pthread_mutex_unlock(&heap->lock);
    if (added)
        return rlxSuccess;
    free(window.sizes);
    return RLX_NO_MEMORY("a window");
}

/* The caller holds the lock. */
static rlx_heap_window *find_window(const rlx_heap *heap, uint64_t number)
{
    for (size_t i = 0; i < heap->windows.count; i++)
        if (heap->windows.at[i].number == number)
            return &heap->windows.at[i];
    return NULL;
}

bool rlx_heap_remove_window(rlx_heap *heap, uint64_t number)
{
    pthread_mutex_lock(&heap->lock);
    rlx_heap_window *window = find_window(heap, number);
    if (window) {
        free(window->sizes);
        *window = heap->windows.at[--heap->windows.count];
    }
    pthread_mutex_unlock(&heap->lock);
    return window;
}

bool rlx_heap_find_window(rlx_heap *heap, uint64_t number, int rank, uint64_t *bytes)
{
    pthread_mutex_lock(&heap->lock);
    const rlx_heap_window *window = find_window(heap, number);
    if (window)
        *bytes = window->sizes[rank];
    pthread_mutex_unlock(&heap->lock);
    return window;
}

static bool resolve_window(rlx_heap *heap, uint64_t place, uint64_t bytes, uint64_t *at)
{
    const uint64_t offset = place % RLX_MAX_WINDOW_BYTES;
    pthread_mutex_lock(&heap->lock);
    const rlx_heap_window *window = find_window(heap, place / RLX_MAX_WINDOW_BYTES);
    const bool fits = window && offset <= window->bytes && bytes <= window->bytes - offset;
    if (fits)
        *at = window->base + offset;
    pthread_mutex_unlock(&heap->lock);
    return fits;
}

bool rlx_heap_resolve(rlx_heap *heap, unsigned segment, uint64_t offset, uint64_t bytes,
                      uint64_t *at)
{
    rlx_allocation a;
    if (segment == RLX_WINDOW_SEGMENT)
        return resolve_window(heap, offset, bytes, at);
    if (segment >= atomic_load(&heap->nsegments) || offset >= heap->segments[segment].bytes)
        return false;
    *at = heap->segments[segment].base + offset;
    return rlx_heap_locate(heap, *at, &a) && bytes <= a.offset + a.bytes - offset;
}
