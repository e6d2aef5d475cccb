/* The GPUs of the ranks on this node, and which of them this rank's kernels can reach. host/gpu
 * fills this in at init. It never changes afterwards, so any thread may read it. */
#pragma once

#include "device/driver.h"
#include "transport/shm/node.h"

typedef struct {
    CUuuid uuid;
    CUcontext context; /* this and the next are meaningful only in that rank's process */
    CUdevice device;
    int resident_blocks, max_blocks;
    int p2p_disable;
    int visible_gpus;
} rlx_gpu_info;

typedef struct {
    const rlx_node *node;
    rlx_gpu_info *infos; /* by local rank */
    bool *mappable;      /* by local rank; false for this one */
} rlx_gpu_peers;

/* Collective, with the rank's context current. Peers of all zeros may be closed. */
rlxResult_t rlx_gpu_peers_open(rlx_gpu_peers *peers, rlx_bootstrap *b, const rlx_node *node,
                               CUdevice device, rlx_gpu_info mine);
void rlx_gpu_peers_close(rlx_gpu_peers *peers);

/* Marks a peer whose memory this rank has failed to open or to reach. */
static inline void rlx_gpu_peers_exclude(rlx_gpu_peers *peers, int local_rank)
{
    peers->mappable[local_rank] = false;
}

/* Collective: leaves a pair mappable only if both ranks find it so. Says whether all pairs are. */
rlxResult_t rlx_gpu_peers_reconcile(rlx_gpu_peers *peers, rlx_bootstrap *b, bool *all_mappable);

/* Whether this rank can have virtual memory, and map that of its mappable peers. The driver may
 * refuse that of a GPU which the process cannot see. */
bool rlx_gpu_peers_take_virtual(const rlx_gpu_peers *peers);

/* Whether two of the node's ranks are on one GPU. */
bool rlx_gpu_peers_share_a_gpu(const rlx_gpu_peers *peers);

/* The blocks that each rank may use; the same figure on all the node's ranks. */
int rlx_gpu_peers_channels(const rlx_gpu_peers *peers);
