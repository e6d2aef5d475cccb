#include "host/gpu/side.h"

#include "algos/geometry.h"
#include "base/log.h"

static rlxResult_t open_locally(rlxComm_t comm, CUdevice *device)
{
    if (comm->roster.nranks > RLX_MAX_GPU_RANKS)
        return RLX_REFUSE("a communicator with GPUs has at most %d ranks; for a host-only job set "
                          "RLX_DEVICE=none",
                          RLX_MAX_GPU_RANKS);
    rlx_gpu_regions_sweep();
    RLX_TRY(RLX_CU(CtxGetDevice, device));
    RLX_TRY(rlx_runner_open(&comm->gpu->runner, *device, &comm->settings));
    return rlx_pinned_open(&comm->gpu->board, comm->node.segment);
}

static rlxResult_t prepare_runner(rlxComm_t comm)
{
    rlx_gpu_side *side = comm->gpu;
    const rlx_node *node = &comm->node;
    const rlx_gpu_rank me = {
        .stop = side->board.device + offsetof(rlx_board, stop),
        .faults =
            side->board.device + ((char *)rlx_node_own_seat(node)->faults - node->segment->base),
        .timeout_ns =
            (uint64_t)(1e9 * (comm->settings.timeout < 1e9 ? comm->settings.timeout : 1e9)),
        .rank = comm->roster.rank,
        .nranks = comm->roster.nranks,
        .depth = side->links.geometry.depth,
        .reproducible = comm->settings.reproducible,
    };
    return rlx_runner_prepare(&side->runner, &me, &side->links.geometry);
}

static rlxResult_t clear_arena(rlxComm_t comm, size_t bytes)
{
    rlx_gpu_side *side = comm->gpu;
    RLX_TRY(RLX_CU(MemsetD8Async, side->links.arenas.mapped[comm->node.seat], 0, bytes,
                   side->runner.stream));
    return RLX_CU(StreamSynchronize, side->runner.stream);
}

/* Leaves `mappable` true for just the peers with a proven link in device memory. */
static rlxResult_t open_arenas(rlxComm_t comm, bool *all_mappable)
{
    rlx_gpu_side *side = comm->gpu;
    rlx_bootstrap *b = comm->node.bootstrap;
    const size_t bytes = rlx_gpu_arena_bytes(&side->links.geometry, b->nranks);

    if (b->nranks > 1) {
        RLX_TRY(rlx_gpu_region_allocate(&side->links.arenas, b, &side->peers, bytes));
        RLX_TRY(rlx_bootstrap_agree(b, "clearing GPU memory", clear_arena(comm, bytes)));
        RLX_TRY(rlx_gpu_region_map(&side->links.arenas, b, &side->peers));
        for (int rank = 0; rank < b->nranks; rank++)
            side->peers.mappable[rank] &= side->links.arenas.mapped[rank] != 0;
    }
    RLX_TRY(rlx_gpu_peers_reconcile(&side->peers, b, all_mappable));
    RLX_TRY(rlx_gpu_prove_links(comm));
    return rlx_gpu_peers_reconcile(&side->peers, b, all_mappable);
}

static rlxResult_t install_links(rlxComm_t comm)
{
    rlx_gpu_side *side = comm->gpu;
    const rlx_node *node = &comm->node;
    rlx_gpu_link *table = malloc(2 * sizeof *table * comm->roster.nranks * RLX_LINK_CLASSES);
    rlxResult_t result = table ? rlxSuccess : RLX_NO_MEMORY("GPU links");
    for (unsigned channel = 0; result == rlxSuccess && channel < side->links.geometry.channels;
         channel++) {
        rlx_gpu_links_describe(&side->links, &side->peers, channel, table);
        result = rlx_runner_set_links(&side->runner, channel, table);
    }
    free(table);

    for (int rank = node->seat + 1; rank < node->nseats; rank++)
        RLX_INFO("GPU link between rank %d and rank %d: %s, %u channels, slots of %u bytes",
                 node->seat, rank,
                 !side->peers.mappable[rank] ? "pinned host memory"
                 : node->same_process[rank]  ? "peer pointers"
                                             : "IPC",
                 side->links.geometry.channels, side->links.geometry.slot_bytes[RLX_LINK_MAIN]);
    return result;
}

static rlxResult_t open_side(rlxComm_t comm)
{
    rlx_gpu_side *side = comm->gpu;
    rlx_bootstrap *b = &comm->bootstrap;
    const rlx_settings *settings = &comm->settings;
    CUdevice device = 0;
    bool all_mappable = false;

    RLX_TRY(rlx_bootstrap_agree(b, "loading the kernel", open_locally(comm, &device)));
    const rlx_gpu_card card = {.context = comm->binding.context,
                               .resident_blocks = side->runner.resident_blocks,
                               .max_blocks = settings->max_ctas,
                               .p2p_disable = settings->p2p_disable};
    RLX_TRY(rlx_gpu_peers_open(&side->peers, b, &comm->node, device, card));
    side->links.geometry =
        rlx_geometry_device(&comm->roster.layout, settings, rlx_gpu_peers_channels(&side->peers));
    RLX_TRY(rlx_bootstrap_agree(b, "allocating channels", prepare_runner(comm)));
    RLX_TRY(open_arenas(comm, &all_mappable));
    if (!all_mappable)
        RLX_TRY(rlx_gpu_links_add_pinned(&side->links, b));

    const rlx_topology topology = {comm->roster.layout, 1,
                                   all_mappable ? RLX_FABRIC_GPU_PEER : RLX_FABRIC_GPU_PINNED,
                                   side->links.geometry};
    rlx_planner_init(&side->planner, &topology, settings, b->rank);
    return install_links(comm);
}

rlxResult_t rlx_gpu_open(rlxComm_t comm)
{
    comm->gpu = calloc(1, sizeof *comm->gpu);
    const rlxResult_t entered =
        comm->gpu ? rlx_driver_begin_setup(comm->binding.context) : RLX_NO_MEMORY("a communicator");
    if (entered != rlxSuccess)
        return rlx_bootstrap_agree(&comm->bootstrap, "loading the kernel", entered);
    return rlx_driver_end_setup(open_side(comm));
}

void rlx_gpu_close(rlxComm_t comm)
{
    rlx_gpu_side *side = comm->gpu;
    const bool entered = rlx_driver_begin_setup(comm->binding.context) == rlxSuccess;
    if (side->runner.last_launch)
        rlx_cu.EventSynchronize(side->runner.last_launch);

    for (size_t i = 0; i < RLX_MAX_SEGMENTS; i++)
        rlx_gpu_region_close(&side->heap[i], &side->peers);
    rlx_gpu_links_close(&side->links, &side->peers);
    rlx_gpu_regions_leave(&comm->node);
    rlx_pinned_close(&side->board);
    rlx_runner_close(&side->runner);
    if (entered)
        rlx_driver_end_setup(rlxSuccess);
    rlx_gpu_peers_close(&side->peers);
    rlx_planner_free(&side->planner);
    free(side);
}

rlxResult_t rlx_gpu_drain(rlxComm_t comm)
{
    RLX_TRY(rlx_driver_begin_setup(comm->binding.context));
    return rlx_driver_end_setup(RLX_CU(EventSynchronize, comm->gpu->runner.last_launch));
}

void rlx_gpu_tend(rlxComm_t comm) { (void)comm; }

const rlx_topology *rlx_gpu_topology(rlxComm_t comm) { return &comm->gpu->planner.topology; }

static rlxResult_t install_region(rlxComm_t comm, size_t index)
{
    const rlx_gpu_region *region = &comm->gpu->heap[index];
    uint64_t distances[RLX_MAX_GPU_RANKS];
    for (int rank = 0; rank < comm->node.nseats; rank++) {
        if (comm->gpu->peers.mappable[rank] && !region->mapped[rank])
            return RLX_FAIL(rlxUnhandledCudaError,
                            "rank %d cannot open the symmetric memory of rank %d", comm->node.seat,
                            rank);
        distances[rank] = region->mapped[rank] - region->theirs[rank];
    }
    return rlx_runner_set_distances(&comm->gpu->runner, RLX_REGION_HEAP + index, distances);
}

static rlxResult_t grow_heap(rlxComm_t comm, size_t index, uint64_t bytes, uint64_t *base)
{
    rlx_gpu_side *side = comm->gpu;
    rlx_gpu_region *region = &side->heap[index];
    rlxResult_t result = rlx_gpu_region_allocate(region, &comm->bootstrap, &side->peers, bytes);
    if (result == rlxSuccess)
        result = rlx_gpu_region_map(region, &comm->bootstrap, &side->peers);
    if (result == rlxSuccess)
        result =
            rlx_bootstrap_agree(&comm->bootstrap, "growing the heap", install_region(comm, index));
    if (result == rlxSuccess)
        *base = region->mapped[comm->node.seat];
    else
        rlx_gpu_region_close(region, &side->peers);
    return result;
}

rlxResult_t rlx_gpu_grow_heap(rlxComm_t comm, size_t index, uint64_t bytes, uint64_t *base)
{
    const rlxResult_t entered = rlx_driver_begin_setup(comm->binding.context);
    if (entered != rlxSuccess)
        return rlx_bootstrap_agree(&comm->bootstrap, "allocating GPU memory", entered);
    return rlx_driver_end_setup(grow_heap(comm, index, bytes, base));
}
