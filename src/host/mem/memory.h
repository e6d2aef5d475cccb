/* The memory that a communicator knows of: its symmetric heaps, the heap of rlxLocalAlloc(), and
 * registered buffers.
 *
 * host/api/ changes it, and grows a symmetric heap on one thread at a time. Any thread may look
 * things up. `lock` guards the registrations, and `local_lock` is held for a whole local
 * allocation. */
#pragma once

#include "host/mem/heap.h"
#include "transport/shm/node.h"
#include "transport/shm/segment.h"

#include <pthread.h>

typedef struct rlx_registration {
    uint64_t at, bytes;
    void *exported; /* the GPU path's, or NULL */
    struct rlx_registration *next;
} rlx_registration;

typedef struct {
    bool zero_copy;      /* RLX_ZERO_COPY */
    bool shares_process; /* the node's */
    rlx_heap heaps[2];   /* by rlxMemKind_t */
    rlx_segment *host_segments[RLX_MAX_SEGMENTS];
    uint64_t *host_distances[RLX_MAX_SEGMENTS];
    pthread_mutex_t lock; /* for the registrations */
    rlx_registration *registrations;
    _Atomic uint64_t registrations_made;
    /* A network keeps a registration until it closes, so these segments last as long. */
    rlx_heap local;
    pthread_mutex_t local_lock;
} rlx_memory;

/* Memory of all zeros is empty, and may be closed. Until this call, no buffer has a region. */
void rlx_memory_allow_zero_copy(rlx_memory *memory, const rlx_node *node);
void rlx_memory_close(rlx_memory *memory);

/* Collective on the node: makes segment `index` of the host's heap, with `bytes` for each rank.
 * `*base` is this rank's part. `*distances` has, by local rank, what to add to that rank's address
 * in the segment to get this one's. If the heap is not to have it after all, drop it. */
rlxResult_t rlx_memory_share_segment(rlx_memory *memory, const rlx_node *node, size_t index,
                                     uint64_t bytes, uint64_t *base, const uint64_t **distances);
void rlx_memory_drop_segment(rlx_memory *memory, size_t index);

/* Takes what rlx_heap_plan() has found in a symmetric heap. */
void *rlx_memory_take(rlx_memory *memory, rlxMemKind_t kind, rlx_allocation place);

/* For rlxLocalAlloc(). A new segment is used only if `on_growth(user)` succeeds. */
rlxResult_t rlx_memory_allocate_local(rlx_memory *memory, size_t bytes, uint64_t limit,
                                      rlxResult_t (*on_growth)(void *user), void *user, void **ptr);

rlxResult_t rlx_memory_register(rlx_memory *memory, uint64_t at, uint64_t bytes, void *exported,
                                void **handle);
bool rlx_memory_deregister(rlx_memory *memory, void *handle, void **exported);
bool rlx_memory_is_registered(rlx_memory *memory, uint64_t at, uint64_t bytes);

/* The region in which peers could read a buffer in place. `ordinary` device memory is the kind that
 * a peer GPU can map. */
RLX_INLINE unsigned rlx_memory_region(rlx_memory *memory, rlxMemKind_t kind, uint64_t at,
                                      uint64_t bytes, bool ordinary)
{
    /* An address with a tag in its top byte leaves no room for the region. */
    if (!bytes || !memory->zero_copy || rlx_ref_region(at))
        return RLX_REGION_NONE;
    const unsigned region = rlx_heap_region(&memory->heaps[kind], at, bytes);
    if (region != RLX_REGION_NONE || !memory->shares_process)
        return region;
    return ordinary && rlx_memory_is_registered(memory, at, bytes) ? RLX_REGION_REGISTERED
                                                                   : RLX_REGION_PRIVATE;
}
