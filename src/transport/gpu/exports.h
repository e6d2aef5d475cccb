/* The program's own device memory, mapped by the other ranks of a clique for the symmetric kernel.
 *
 * Registering and capturing are local calls, so the owner has its peers' service threads map a
 * buffer, and writes their addresses in its table of rlx_export_row. Its kernels read that table at
 * each launch. Whatever goes wrong leaves a row empty, and the call then copies on all ranks.
 *
 * An export is revoked, by clearing its row, when nothing holds it or when its memory has been
 * freed. Once this rank's launches have ended, the service thread has the peers unmap it. Only that
 * thread frees exports. `lock` guards both lists, and no call that could wait is made under it. */
#pragma once

#include "device/order.h"
#include "device/sharing.h"
#include "transport/gpu/imports.h"
#include "transport/gpu/pinned.h"
#include "transport/shm/service.h"

/* The heap's segments have the rows after row 0, for their multicast objects. */
#define RLX_FIRST_EXPORT_ROW (1 + RLX_REGIONS - RLX_REGION_HEAP)
#define RLX_MAX_EXPORTS 1024

typedef struct rlx_export {
    rlx_extent extent;
    uint64_t number; /* by which peers know it */
    uint32_t row;
    unsigned registrations, graphs;
    atomic_bool is_revoked;
    bool is_unmapped;
    rlx_resource *multicast; /* the service thread's */
} rlx_export;

typedef struct {
    const rlx_gpu_peers *peers;
    const rlx_order *order;
    bool has_multicast;
    rlx_pinned table;
    rlx_service service;

    pthread_mutex_t lock;
    rlx_export *by_row[RLX_MAX_EXPORTS]; /* from RLX_FIRST_EXPORT_ROW on */
    unsigned rows_used;
    uint64_t made;
    struct rlx_graph_exports *graphs;

    /* These are the service thread's. */
    rlx_gpu_imports imports;
    double next_check;
} rlx_gpu_exports;

/* Collective on a clique, with the rank's context current. Exports of all zeros may be closed, and
 * so may those whose opening failed. They are closed when the rank's launches have ended. */
rlxResult_t rlx_gpu_exports_open(rlx_gpu_exports *exports, const rlx_gpu_peers *peers,
                                 const rlx_order *order, bool has_multicast);
void rlx_gpu_exports_close(rlx_gpu_exports *exports);

static inline bool rlx_gpu_exports_are_open(const rlx_gpu_exports *exports)
{
    return exports->table.host;
}

/* Lets kernels reach memory at `at` through a multicast object whose number all ranks give it. */
void rlx_gpu_exports_set_multicast(rlx_gpu_exports *exports, uint32_t row, uint64_t at,
                                   const rlx_resource *object, uint64_t number);

/* The first returns NULL for memory that cannot be shared. Both wait
 * for the peers' service threads, but only for so long. */
rlx_export *rlx_gpu_exports_register(rlx_gpu_exports *exports, uint64_t at, uint64_t bytes);
void rlx_gpu_exports_deregister(rlx_gpu_exports *exports, rlx_export *exported);

/* Returns the row for a buffer of a call that is about to be launched on `stream`, or 0. In a
 * capture it exports the buffer for as long as the graph lasts. */
uint32_t rlx_gpu_exports_find(rlx_gpu_exports *exports, uint64_t at, uint64_t bytes,
                              rlx_capture capture, CUstream stream);
