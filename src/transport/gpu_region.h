/* Device memory that each rank allocates and its mappable peers open. The rank's context must be
 * current. */
#ifndef RLX_TRANSPORT_GPU_REGION_H
#define RLX_TRANSPORT_GPU_REGION_H

#include "transport/gpu_peers.h"

typedef struct {
    CUdeviceptr *mapped; /* by seat: where this rank finds that one's part, or 0 */
    CUdeviceptr *theirs; /* by seat: where that rank has it */
} rlx_gpu_region;

/* Collective: each rank allocates `bytes`. A region of all zeros may be closed, and so may one
 * whose making failed. */
rlxResult_t rlx_gpu_region_allocate(rlx_gpu_region *region, rlx_bootstrap *b,
                                    const rlx_gpu_peers *peers, size_t bytes);

/* Collective: opens the mappable peers' parts. One that cannot be opened is left at 0. */
rlxResult_t rlx_gpu_region_map(rlx_gpu_region *region, rlx_bootstrap *b,
                               const rlx_gpu_peers *peers);

/* Closes the peers' parts. This rank's part is put aside, as their kernels may still write to it.
 */
void rlx_gpu_region_close(rlx_gpu_region *region, const rlx_gpu_peers *peers);

/* Call after closing all of a communicator's regions. Frees the parts, of any communicator, that no
 * rank touches any more. It waits a moment for other processes, but never for a late one. */
void rlx_gpu_regions_leave(const rlx_node *node);

/* Frees those parts without waiting. */
void rlx_gpu_regions_sweep(void);

#endif
