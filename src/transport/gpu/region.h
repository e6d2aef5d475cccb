/* Device memory of which each rank has a part, and opens its mappable peers' parts. host/gpu
 * calls this for links, the symmetric heap and windows, with the rank's context current.
 *
 * A part outlives its communicator while peers may write to it. A process-wide lock guards those
 * retired parts, and a sweeper thread frees what the last communicator leaves. */
#pragma once

#include "device/resource.h"
#include "transport/gpu/peers.h"

typedef struct {
    CUdeviceptr *mapped;  /* by local rank: where this rank finds that one's part, or 0 */
    CUdeviceptr *theirs;  /* by local rank: where that rank has it */
    rlx_resource **parts; /* by local rank: its own memory, another process's mapping, or NULL */
    size_t bytes;
    rlx_resource *multicast; /* the object that all parts are bound to, or NULL */
} rlx_gpu_region;

/* Collective: each rank allocates `bytes`. A region of all zeros may be closed, and so may one
 * whose making failed. */
rlxResult_t rlx_gpu_region_allocate(rlx_gpu_region *region, rlx_bootstrap *b,
                                    const rlx_gpu_peers *peers, size_t bytes, bool is_virtual);

/* The same for parts that the program has allocated, each of its own size. */
rlxResult_t rlx_gpu_region_borrow(rlx_gpu_region *region, rlx_bootstrap *b,
                                  const rlx_gpu_peers *peers, uint64_t at, size_t bytes);

/* Collective: opens the mappable peers' parts. One that cannot be opened is left at 0. */
rlxResult_t rlx_gpu_region_map(rlx_gpu_region *region, rlx_bootstrap *b,
                               const rlx_gpu_peers *peers);

/* This rank's part is retired, as the peers' kernels may still write to it. */
void rlx_gpu_region_close(rlx_gpu_region *region, const rlx_gpu_peers *peers);

/* Collective, while no rank's kernels use it: closes the region, and frees its memory now. */
rlxResult_t rlx_gpu_region_free(rlx_gpu_region *region, rlx_bootstrap *b,
                                const rlx_gpu_peers *peers);

/* Call before a communicator's first driver call. rlx_gpu_regions_leave() must follow. */
void rlx_gpu_regions_join(void);

/* Call after closing all of a communicator's regions. It waits a moment for other processes, and
 * releases what it can. The process's last communicator leaves the rest to the sweeper thread. */
void rlx_gpu_regions_leave(const rlx_node *node);

/* Releases what it can, and waits for no other rank. */
void rlx_gpu_regions_sweep(void);
