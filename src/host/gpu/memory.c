/* The device memory that peers map: the symmetric heap, windows and registered buffers. */
#include "host/gpu/path.h"

#include "base/log.h"

static rlxResult_t install_region(rlx_gpu_path *gpu, size_t index)
{
    const rlx_gpu_region *region = &gpu->heap[index];
    const rlx_node *node = &gpu->core->node;
    uint64_t distances[RLX_MAX_GPU_RANKS] = {0};
    RLX_TRY(rlx_gpu_check_mapped(gpu, region, "symmetric memory"));
    for (int local_rank = 0; local_rank < node->nlocal; local_rank++)
        distances[node->ranks[local_rank]] =
            region->mapped[local_rank] - region->theirs[local_rank];
    return rlx_runner_set_distances(&gpu->runner, RLX_REGION_HEAP + index, distances);
}

/* The switch has room for only so many objects, and a segment does without one. */
static rlxResult_t bind_segment(rlx_gpu_path *gpu, size_t index)
{
    rlx_gpu_region *region = &gpu->heap[index];
    rlx_error_set_quiet(true);
    const rlxResult_t result = rlx_gpu_bind_region(gpu, region);
    rlx_error_set_quiet(false);
    if (result == rlxSuccess)
        rlx_gpu_exports_set_multicast(&gpu->exports, rlx_gpu_heap_row(index),
                                      region->mapped[gpu->core->node.local_rank], region->multicast,
                                      rlx_gpu_heap_row(index));
    else
        RLX_INFO("a segment of the heap goes without the switch: %s", rlx_error_last());
    return gpu->core->bootstrap.open ? rlxSuccess : result;
}

static rlxResult_t add_segment(rlx_gpu_path *gpu, size_t index, uint64_t bytes)
{
    rlx_bootstrap *b = gpu->core->node.bootstrap;
    bool is_virtual = rlx_gpu_peers_take_virtual(&gpu->peers);
    RLX_TRY(rlx_bootstrap_all(b, &is_virtual));
    RLX_TRY(rlx_gpu_region_allocate(&gpu->heap[index], b, &gpu->peers, bytes, is_virtual));
    RLX_TRY(rlx_gpu_region_map(&gpu->heap[index], b, &gpu->peers));
    if (gpu->multicast.is_on)
        RLX_TRY(bind_segment(gpu, index));
    RLX_TRY(install_region(gpu, index));
    return rlx_gpu_maps_all(gpu) ? rlxSuccess : rlx_gpu_open_bounce_buffer(gpu);
}

/* Collective: on all ranks or on none. */
static rlxResult_t begin_setup(rlx_gpu_path *gpu)
{
    const rlxResult_t entered = rlx_driver_begin_setup(gpu->core->binding.context);
    const rlxResult_t result =
        rlx_bootstrap_agree(&gpu->core->bootstrap, "entering the GPU's context", entered);
    return entered == rlxSuccess && result != rlxSuccess ? rlx_driver_end_setup(result) : result;
}

rlxResult_t rlx_gpu_in_context(rlx_gpu_path *gpu, rlxResult_t (*change)(rlx_gpu_path *))
{
    RLX_TRY(begin_setup(gpu));
    return rlx_driver_end_setup(change(gpu));
}

rlxResult_t rlx_gpu_grow_heap(rlx_gpu_path *gpu, size_t index, uint64_t bytes, uint64_t *base)
{
    RLX_TRY(begin_setup(gpu));
    const rlxResult_t result = rlx_bootstrap_agree(&gpu->core->bootstrap, "growing the heap",
                                                   add_segment(gpu, index, bytes));
    if (result == rlxSuccess)
        *base = gpu->heap[index].mapped[gpu->core->node.local_rank];
    else
        rlx_gpu_region_close(&gpu->heap[index], &gpu->peers);
    return rlx_driver_end_setup(result);
}

atomic_int *rlx_gpu_retain_heap(rlx_gpu_path *gpu, size_t index)
{
    atomic_int *retains = &gpu->heap[index].parts[gpu->core->node.local_rank]->retains;
    atomic_fetch_add(retains, 1);
    return retains;
}

static rlxResult_t map_window(rlx_gpu_path *gpu, const rlx_heap_window *window, bool *maps_all)
{
    const rlx_node *node = &gpu->core->node;
    rlx_gpu_window made = {.number = window->number};
    rlxResult_t result = rlx_gpu_region_borrow(&made.region, node->bootstrap, &gpu->peers,
                                               window->base, window->bytes);
    if (result == rlxSuccess)
        result = rlx_gpu_region_map(&made.region, node->bootstrap, &gpu->peers);
    if (result == rlxSuccess && !RLX_PUSH(gpu->windows, made))
        result = RLX_NO_MEMORY("a window");
    if (result != rlxSuccess) {
        rlx_gpu_region_close(&made.region, &gpu->peers);
        return result;
    }
    *maps_all = rlx_gpu_maps_all(gpu);
    for (int rank = 0; rank < node->nlocal; rank++)
        *maps_all &= made.region.mapped[rank] || !window->sizes[node->ranks[rank]];
    return *maps_all ? rlxSuccess : rlx_gpu_open_bounce_buffer(gpu);
}

rlxResult_t rlx_gpu_map_window(rlx_gpu_path *gpu, const rlx_heap_window *window, bool *maps_all)
{
    RLX_TRY(begin_setup(gpu));
    rlx_resources_sweep(false);
    return rlx_driver_end_setup(map_window(gpu, window, maps_all));
}

static rlx_gpu_window *find_window(const rlx_gpu_path *gpu, uint64_t number)
{
    for (size_t i = 0; i < gpu->windows.count; i++)
        if (gpu->windows.at[i].number == number)
            return &gpu->windows.at[i];
    return NULL;
}

/* The mappings keep the peers from getting their memory back, so they go at once if they can. */
void rlx_gpu_unmap_window(rlx_gpu_path *gpu, uint64_t number)
{
    rlx_gpu_window *window = find_window(gpu, number);
    if (!window)
        return;
    rlx_gpu_region_close(&window->region, &gpu->peers);
    *window = gpu->windows.at[--gpu->windows.count];
    if (rlx_driver_begin_setup(gpu->core->binding.context) == rlxSuccess) {
        rlx_resources_sweep(false);
        rlx_driver_end_setup(rlxSuccess);
    }
}

bool rlx_gpu_maps_all(rlx_gpu_path *gpu)
{
    return gpu->core->team.layout.nodes == 1 && gpu->planner.topology.fabric == RLX_FABRIC_GPU_PEER;
}

uint64_t rlx_gpu_map(rlx_gpu_path *gpu, rlx_sym_address address)
{
    if (rlx_team_is_remote(&gpu->core->team, address.rank))
        return 0;
    const bool is_window = address.segment == RLX_WINDOW_SEGMENT;
    const rlx_gpu_window *window =
        is_window ? find_window(gpu, address.offset / RLX_MAX_WINDOW_BYTES) : NULL;
    if (is_window && !window)
        return 0;
    const rlx_gpu_region *region = window ? &window->region : &gpu->heap[address.segment];
    const CUdeviceptr base =
        region->mapped[rlx_layout_local(&gpu->core->team.layout, address.rank)];
    return base ? base + address.offset % RLX_MAX_WINDOW_BYTES : 0;
}

/* A buffer that fits the inboxes is never used in place. */
void *rlx_gpu_register(rlx_gpu_path *gpu, uint64_t at, uint64_t bytes)
{
    const rlx_geometry *g = &gpu->links.geometry;
    if (!rlx_gpu_exports_are_open(&gpu->exports) || !gpu->memory->zero_copy ||
        bytes <= (uint64_t)g->inbox_bytes * g->channels ||
        rlx_heap_region(&gpu->memory->heaps[rlxMemDevice], at, bytes) != RLX_REGION_NONE)
        return NULL;
    return rlx_gpu_exports_register(&gpu->exports, at, bytes);
}

void rlx_gpu_deregister(rlx_gpu_path *gpu, void *exported)
{
    rlx_gpu_exports_deregister(&gpu->exports, exported);
}
