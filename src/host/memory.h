/* The memory that a communicator knows of: its symmetric heaps, and registered buffers. */
#ifndef RLX_HOST_MEMORY_H
#define RLX_HOST_MEMORY_H

#include "host/rma/local.h"
#include "transport/segment.h"

#include <pthread.h>

typedef struct rlx_registration {
    uint64_t at, bytes;
    struct rlx_registration *next;
} rlx_registration;

typedef struct {
    rlx_heap heaps[2]; /* by rlxMemKind_t */
    rlx_segment *host_segments[RLX_MAX_SEGMENTS];
    uint64_t *host_distances[RLX_MAX_SEGMENTS];
    pthread_mutex_t lock; /* for the registrations */
    rlx_registration *registrations;
    rlx_local_heap local;
    _Atomic uint64_t bytes_put, bytes_got;
} rlx_memory;

void rlx_memory_init(rlx_memory *memory);
void rlx_memory_close(rlx_memory *memory);

bool rlx_memory_is_registered(rlx_memory *memory, uint64_t at, uint64_t bytes);

#endif
