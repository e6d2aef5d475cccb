#include "transport/gpu/peers.h"

#include "base/log.h"
#include "device/virtual.h"

#include <stdlib.h>
#include <string.h>

static bool same_gpu(const rlx_gpu_info *a, const rlx_gpu_info *b)
{
    return memcmp(&a->uuid, &b->uuid, sizeof a->uuid) == 0;
}

static bool find_gpu(const CUuuid *uuid, CUdevice *device)
{
    for (int i = 0; i < rlx_driver_devices(NULL); i++) {
        CUuuid other;
        if (rlx_cu.DeviceGet(device, i) == CUDA_SUCCESS &&
            rlx_cu.DeviceGetUuid(&other, *device) == CUDA_SUCCESS &&
            memcmp(uuid, &other, sizeof other) == 0)
            return true;
    }
    return false;
}

static bool may_map(const rlx_gpu_peers *peers, CUdevice device, int rank)
{
    const rlx_gpu_info *mine = &peers->infos[peers->node->local_rank],
                       *theirs = &peers->infos[rank];
    const bool same_process = peers->node->same_process[rank];
    CUdevice other;
    int can = 0;

    if (mine == theirs || mine->p2p_disable || theirs->p2p_disable)
        return false;
    if (same_gpu(mine, theirs))
        return !same_process || mine->context == theirs->context;
    if (!find_gpu(&theirs->uuid, &other))
        return !same_process; /* it is hidden from this process; opening its handle will tell */
    if (rlx_cu.DeviceCanAccessPeer(&can, device, other) != CUDA_SUCCESS || !can)
        return false;
    const CUresult enabled =
        same_process ? rlx_cu.CtxEnablePeerAccess(theirs->context, 0) : CUDA_SUCCESS;
    return enabled == CUDA_SUCCESS || enabled == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
}

static void warn_of_idle_gpus(const rlx_gpu_peers *peers)
{
    int used = 0, sharer = -1, shared_with = -1;
    for (int rank = 0; rank < peers->node->nlocal; rank++) {
        int first = 0;
        while (!same_gpu(&peers->infos[first], &peers->infos[rank]))
            first++;
        used += first == rank;
        if (first != rank && sharer < 0) {
            sharer = rank;
            shared_with = first;
        }
    }
    if (sharer >= 0 && used < peers->infos[sharer].visible_gpus)
        RLX_WARN("rank %d and rank %d share a GPU, while only %d of the %d on this node are in "
                 "use: before init, pick each rank's device by rlxGetLocalRank",
                 peers->node->ranks[shared_with], peers->node->ranks[sharer], used,
                 peers->infos[sharer].visible_gpus);
}

rlxResult_t rlx_gpu_peers_open(rlx_gpu_peers *peers, rlx_bootstrap *b, const rlx_node *node,
                               CUdevice device, rlx_gpu_info mine)
{
    *peers = (rlx_gpu_peers){.node = node, .mappable = calloc(node->nlocal, sizeof(bool))};
    mine.device = device;
    mine.visible_gpus = rlx_driver_devices(NULL);
    RLX_TRY(rlx_bootstrap_agree(b, "finding the GPUs",
                                peers->mappable ? RLX_CU(DeviceGetUuid, &mine.uuid, device)
                                                : RLX_NO_MEMORY("the list of GPUs")));
    RLX_TRY(rlx_bootstrap_allgather(b, &mine, sizeof mine, &peers->infos));
    for (int rank = 0; peers->mappable && rank < node->nlocal; rank++)
        peers->mappable[rank] = may_map(peers, device, rank);
    if (node->local_rank == 0)
        warn_of_idle_gpus(peers);
    return rlxSuccess;
}

void rlx_gpu_peers_close(rlx_gpu_peers *peers)
{
    free(peers->infos);
    free(peers->mappable);
}

rlxResult_t rlx_gpu_peers_reconcile(rlx_gpu_peers *peers, rlx_bootstrap *b, bool *all_mappable)
{
    const int n = peers->node->nlocal, me = peers->node->local_rank;
    bool *matrix;
    RLX_TRY(rlx_bootstrap_allgather(b, peers->mappable, n * sizeof(bool), &matrix));
    *all_mappable = true;
    for (int from = 0; from < n; from++) {
        peers->mappable[from] &= matrix[from * n + me];
        for (int to = 0; to < n; to++)
            *all_mappable &= from == to || matrix[from * n + to];
    }
    free(matrix);
    return rlxSuccess;
}

bool rlx_gpu_peers_take_virtual(const rlx_gpu_peers *peers)
{
    CUdevice device;
    for (int rank = 0; rank < peers->node->nlocal; rank++)
        if (peers->mappable[rank] && !find_gpu(&peers->infos[rank].uuid, &device))
            return false;
    return rlx_virtual_is_supported();
}

bool rlx_gpu_peers_share_a_gpu(const rlx_gpu_peers *peers)
{
    for (int rank = 0; rank < peers->node->nlocal; rank++)
        for (int other = 0; other < rank; other++)
            if (same_gpu(&peers->infos[rank], &peers->infos[other]))
                return true;
    return false;
}

/* Blocks wait for their peers', so all that share a GPU must fit on it together. Half of it is left
 * for other communicators. */
int rlx_gpu_peers_channels(const rlx_gpu_peers *peers)
{
    uint64_t channels = RLX_MAX_CHANNELS;
    for (int rank = 0; rank < peers->node->nlocal; rank++) {
        const rlx_gpu_info *info = &peers->infos[rank];
        int sharers = 1;
        for (int other = 0; other < peers->node->nlocal; other++)
            sharers += other != rank && same_gpu(info, &peers->infos[other]);
        channels =
            rlx_min(channels, rlx_min(info->max_blocks, info->resident_blocks / (2 * sharers)));
    }
    return (int)rlx_max(channels, 1);
}
