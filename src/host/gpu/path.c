#include "host/gpu/path.h"

#include "algos/schedule/geometry.h"
#include "base/log.h"
#include "base/progress_callbacks.h"
#include "transport/gpu/wiring.h"

#include <stdio.h>

static rlxResult_t open_locally(rlx_gpu_path *gpu, CUdevice *device)
{
    if (gpu->core->team.nranks > RLX_MAX_GPU_RANKS ||
        gpu->core->team.layout.most > RLX_MAX_LOCAL_GPUS)
        return RLX_REFUSE_AS(rlxErrorTopology,
                             "a communicator with GPUs has at most %d ranks, and %d on a node; for "
                             "a host-only job set "
                             "RLX_DEVICE=none",
                             RLX_MAX_GPU_RANKS, RLX_MAX_LOCAL_GPUS);
    rlx_gpu_regions_sweep();
    RLX_TRY(RLX_CU(CtxGetDevice, device));
    RLX_TRY(rlx_runner_open(&gpu->runner, *device, &gpu->core->settings,
                            rlx_placement_numa(&gpu->core->team.placement, rlxMemDevice)));
    return rlx_pinned_open(&gpu->control, gpu->core->node.segment);
}

static rlxResult_t prepare_runner(rlx_gpu_path *gpu)
{
    const rlx_node *node = &gpu->core->node;
    const uint64_t entry =
        gpu->control.device + ((char *)rlx_node_own_entry(node) - node->segment->base);
    const rlx_gpu_rank me = {
        .stop = gpu->control.device + offsetof(rlx_control_segment, stop),
        .faults = entry + offsetof(rlx_control_entry, faults),
        .progress = entry + offsetof(rlx_control_entry, progress[rlxMemDevice]),
        .rank = gpu->core->team.rank,
        .nranks = gpu->core->team.nranks,
        .depth = gpu->links.geometry.depth,
        .reproducible = gpu->core->settings.reproducible,
    };
    return rlx_runner_prepare(&gpu->runner, &me, &gpu->links.geometry);
}

static rlxResult_t clear(rlx_gpu_path *gpu, const rlx_gpu_region *region, size_t bytes)
{
    RLX_TRY(RLX_CU(MemsetD8Async, region->mapped[gpu->core->node.local_rank], 0, bytes,
                   gpu->runner.module->stream));
    return RLX_CU(StreamSynchronize, gpu->runner.module->stream);
}

/* Collective on the node. A rank that is alone there needs none. */
static rlxResult_t open_zeroed(rlx_gpu_path *gpu, rlx_gpu_region *region, size_t bytes)
{
    rlx_bootstrap *b = gpu->core->node.bootstrap;
    if (b->nranks == 1)
        return rlxSuccess;
    RLX_TRY(rlx_gpu_region_allocate(region, b, &gpu->peers, bytes, false));
    RLX_TRY(rlx_bootstrap_agree(b, "clearing GPU memory", clear(gpu, region, bytes)));
    return rlx_gpu_region_map(region, b, &gpu->peers);
}

rlxResult_t rlx_gpu_open_arenas(rlx_gpu_path *gpu)
{
    return open_zeroed(gpu, &gpu->links.arenas,
                       rlx_gpu_arena_bytes(&gpu->links.geometry, gpu->core->node.nlocal));
}

rlxResult_t rlx_gpu_check_mapped(rlx_gpu_path *gpu, const rlx_gpu_region *region, const char *what)
{
    const rlx_node *node = &gpu->core->node;
    for (int local_rank = 0; local_rank < node->nlocal; local_rank++)
        if (gpu->peers.mappable[local_rank] && !region->mapped[local_rank])
            return RLX_FAIL(rlxUnhandledCudaError, "rank %d cannot open the %s of rank %d",
                            gpu->core->team.rank, what, node->ranks[local_rank]);
    return rlxSuccess;
}

/* Leaves `mappable` true for just the peers with a proven link in device memory. */
static rlxResult_t link_peers(rlx_gpu_path *gpu, bool *all_mappable)
{
    rlx_bootstrap *b = gpu->core->node.bootstrap;
    RLX_TRY(rlx_gpu_open_arenas(gpu));
    for (int rank = 0; b->nranks > 1 && rank < b->nranks; rank++)
        if (!gpu->links.arenas.mapped[rank])
            rlx_gpu_peers_exclude(&gpu->peers, rank);
    RLX_TRY(rlx_gpu_peers_reconcile(&gpu->peers, b, all_mappable));
    RLX_TRY(rlx_gpu_prove_links(gpu));
    return rlx_gpu_peers_reconcile(&gpu->peers, b, all_mappable);
}

static void fail_communicator(void *health, rlxResult_t result) { rlx_health_fail(health, result); }

rlxResult_t rlx_gpu_open_fifo(rlx_gpu_path *gpu)
{
    RLX_TRY(rlx_proxy_fifo_open(&gpu->fifo, &gpu->core->bootstrap, &gpu->core->node,
                                &gpu->core->settings, &gpu->links.geometry, gpu->gpudirect.is_on));
    if (gpu->core->team.rank == 0)
        RLX_INFO("GPU links to other nodes: %s %s, %u channels, slices of %u bytes",
                 rlx_net_name(&gpu->fifo.transport),
                 gpu->gpudirect.is_on ? "with GPUDirect" : "through pinned memory",
                 gpu->links.geometry.channels, gpu->links.geometry.slot_bytes[RLX_LINK_MAIN]);
    return rlx_proxy_attach(&gpu->proxy, &gpu->fifo, gpu->runner.order.launches.graph_holders,
                            fail_communicator, &gpu->core->health);
}

rlx_gpu_link *rlx_gpu_new_link_table(rlx_gpu_path *gpu)
{
    return calloc((size_t)gpu->core->team.nranks * 2 * RLX_LINK_CLASSES, sizeof(rlx_gpu_link));
}

/* After a suspend, the node's links go on counting in their new memory, with all slots free. */
static rlxResult_t keep_counters(rlx_gpu_path *gpu, unsigned channel, rlx_gpu_link *table)
{
    const rlx_team *team = &gpu->core->team;
    const size_t count = (size_t)team->nranks * RLX_LINK_CLASSES;
    rlx_gpu_link *old = rlx_gpu_new_link_table(gpu);
    const rlxResult_t result =
        old ? rlx_runner_get_links(&gpu->runner, channel, old) : RLX_NO_MEMORY("GPU links");
    for (size_t i = 0; result == rlxSuccess && i < 2 * count; i++) {
        const int rank = (int)(i % count / RLX_LINK_CLASSES);
        table[i].waited_ns = old[i].waited_ns;
        if (rank != team->rank && !rlx_team_is_remote(team, rank)) {
            table[i].next = table[i].returned = old[i].next;
            table[i].bytes = old[i].bytes;
        }
    }
    free(old);
    return result;
}

rlxResult_t rlx_gpu_install_links(rlx_gpu_path *gpu)
{
    const rlx_node *node = &gpu->core->node;
    rlx_gpu_link *table = rlx_gpu_new_link_table(gpu);
    rlxResult_t result = table ? rlxSuccess : RLX_NO_MEMORY("GPU links");
    for (unsigned channel = 0; result == rlxSuccess && channel < gpu->links.geometry.channels;
         channel++) {
        rlx_gpu_links_describe(&gpu->links, &gpu->peers, channel, table);
        if (gpu->proxy.attached)
            rlx_proxy_fifo_describe(&gpu->fifo, channel, table);
        if (gpu->is_suspended)
            result = keep_counters(gpu, channel, table);
        if (result == rlxSuccess)
            result = rlx_runner_set_links(&gpu->runner, channel, table);
    }
    free(table);
    if (result == rlxSuccess && gpu->links.geometry.stage_bytes) {
        rlx_clique clique = rlx_gpu_links_describe_clique(&gpu->links, &gpu->peers,
                                                          &gpu->clique_first_mapped_region);
        clique.exports = gpu->exports.table.device;
        result = rlx_runner_set_clique(&gpu->runner, &clique);
    }

    for (int local_rank = node->local_rank + 1; local_rank < node->nlocal; local_rank++)
        RLX_INFO("GPU link between rank %d and rank %d: %s, %u channels, slots of %u bytes",
                 gpu->core->team.rank, node->ranks[local_rank],
                 rlx_gpu_link_kind(&gpu->peers, local_rank), gpu->links.geometry.channels,
                 gpu->links.geometry.slot_bytes[RLX_LINK_MAIN]);
    return result;
}

/* Ends a stage that each node has gone through by itself, and lowers `*value` to the least on any.
 */
static rlxResult_t agree_on_least(rlx_gpu_path *gpu, const char *stage, rlxResult_t so_far,
                                  int *value)
{
    int *all;
    if (gpu->core->team.layout.nodes == 1)
        return so_far;
    RLX_TRY(rlx_bootstrap_agree(&gpu->core->bootstrap, stage, so_far));
    RLX_TRY(rlx_bootstrap_allgather(&gpu->core->bootstrap, value, sizeof *value, &all));
    for (int rank = 0; rank < gpu->core->team.nranks; rank++)
        *value = all[rank] < *value ? all[rank] : *value;
    free(all);
    return rlxSuccess;
}

/* All nodes take the smaller slots, which fit what has been allocated for the larger. */
static rlxResult_t add_pinned_links(rlx_gpu_path *gpu, bool all_mappable_here)
{
    rlx_gpu_links *links = &gpu->links;
    links->geometry = rlx_geometry_device_pinned(&gpu->core->team.layout, &gpu->core->settings,
                                                 links->geometry.channels);
    const rlxResult_t result =
        all_mappable_here ? rlxSuccess : rlx_gpu_links_add_pinned(links, &gpu->core->node);
    return rlx_bootstrap_agree(&gpu->core->bootstrap, "linking a node's GPUs", result);
}

static int count_context_sharers(rlx_gpu_path *gpu)
{
    int count = 0;
    for (int local_rank = 0; local_rank < gpu->core->node.nlocal; local_rank++)
        count += gpu->core->node.same_process[local_rank] &&
                 gpu->peers.infos[local_rank].context == gpu->core->binding.context;
    return count;
}

typedef struct {
    const char *setting, *needless; /* the second says where it does not apply */
    rlxResult_t (*prove)(rlx_gpu_path *gpu);
    atomic_bool has_warned;
} option_info;

/* A proof that fails leaves the option off. Rank 0 speaks for the job, and its process only once.
 */
static rlxResult_t try_option(rlx_gpu_path *gpu, rlx_gpu_option *option, option_info *info,
                              bool is_wanted, bool applies)
{
    if (!is_wanted || !applies) {
        snprintf(option->why_not, sizeof option->why_not, is_wanted ? "%s" : "%s is 0",
                 is_wanted ? info->needless : info->setting);
        return rlxSuccess;
    }
    rlx_error_set_quiet(true);
    const rlxResult_t result = info->prove(gpu);
    rlx_error_set_quiet(false);
    option->is_on = result == rlxSuccess;
    if (option->is_on)
        return rlxSuccess;
    snprintf(option->why_not, sizeof option->why_not, "%s", rlx_error_last());
    if (!gpu->core->bootstrap.open)
        return result;
    if (gpu->core->team.rank == 0)
        rlx_log(atomic_exchange(&info->has_warned, true) ? RLX_LOG_INFO : RLX_LOG_WARN,
                "%s is 1, but all ranks go on without it: %s", info->setting, option->why_not);
    return rlxSuccess;
}

static rlxResult_t try_options(rlx_gpu_path *gpu)
{
    static option_info multicast = {"RLX_MULTICAST", "there is only one rank",
                                    rlx_gpu_prove_multicast, false},
                       gpudirect = {"RLX_GPUDIRECT", "all ranks are on one node",
                                    rlx_gpu_prove_gpudirect, false};
    const rlx_settings *settings = &gpu->core->settings;
    const rlx_team *team = &gpu->core->team;
    RLX_TRY(try_option(gpu, &gpu->multicast, &multicast, settings->multicast, team->nranks > 1));
    gpu->links.geometry.has_multicast = gpu->multicast.is_on;
    if (gpu->multicast.is_on && team->rank == 0)
        RLX_INFO("large calls on symmetric and registered buffers use multicast");
    return try_option(gpu, &gpu->gpudirect, &gpudirect, settings->gpudirect,
                      team->layout.nodes > 1);
}

/* Ranks in one process need no mappings of each other's memory. */
static rlxResult_t open_clique(rlx_gpu_path *gpu)
{
    const rlx_node *node = &gpu->core->node;
    bool is_one_process = true;
    for (int local_rank = 0; local_rank < node->nlocal; local_rank++)
        is_one_process &= node->same_process[local_rank];
    RLX_TRY(open_zeroed(gpu, &gpu->links.inboxes,
                        rlx_gpu_inboxes_bytes(&gpu->links.geometry, node->nlocal)));
    if (!is_one_process || gpu->multicast.is_on)
        RLX_TRY(rlx_gpu_exports_open(&gpu->exports, &gpu->peers, &gpu->runner.order,
                                     gpu->multicast.is_on));
    return rlx_gpu_check_mapped(gpu, &gpu->links.inboxes, "inboxes");
}

static rlxResult_t open_path(rlx_gpu_path *gpu)
{
    rlx_bootstrap *b = &gpu->core->bootstrap;
    const rlx_settings *settings = &gpu->core->settings;
    CUdevice device = 0;

    RLX_TRY(rlx_bootstrap_agree(b, "loading the kernel", open_locally(gpu, &device)));
    const rlx_gpu_info info = {.context = gpu->core->binding.context,
                               .resident_blocks = gpu->runner.module->resident_blocks,
                               .max_blocks = settings->max_ctas,
                               .p2p_disable = settings->p2p_disable};
    rlxResult_t result =
        rlx_gpu_peers_open(&gpu->peers, gpu->core->node.bootstrap, &gpu->core->node, device, info);
    int channels = result == rlxSuccess ? rlx_gpu_peers_channels(&gpu->peers) : 0;
    RLX_TRY(agree_on_least(gpu, "counting channels", result, &channels));
    gpu->context_sharers = count_context_sharers(gpu);
    gpu->hardware_queues = rlx_driver_hardware_queues();
    gpu->links.geometry = rlx_geometry_device(&gpu->core->team.layout, settings, channels);
    RLX_TRY(rlx_bootstrap_agree(b, "allocating channels", prepare_runner(gpu)));

    bool all_mappable = false;
    result = link_peers(gpu, &all_mappable);
    int mappable_everywhere = all_mappable;
    RLX_TRY(agree_on_least(gpu, "linking a node's GPUs", result, &mappable_everywhere));
    if (!mappable_everywhere)
        RLX_TRY(add_pinned_links(gpu, all_mappable));
    RLX_TRY(rlx_gpu_wiring_apply(&gpu->core->team.routes[rlxMemDevice], b, &gpu->peers,
                                 rlx_gpu_pci(gpu->core->binding.ordinal)));
    if (b->nranks > 2)
        rlx_team_log_route(&gpu->core->team, rlxMemDevice);
    RLX_TRY(try_options(gpu));
    if (gpu->links.geometry.inbox_bytes)
        RLX_TRY(open_clique(gpu));
    rlx_runner_set_packet_bytes(&gpu->runner, gpu->links.geometry.packet_bytes);
    if (gpu->core->team.layout.nodes > 1)
        RLX_TRY(rlx_gpu_open_fifo(gpu));

    const rlx_topology topology = {
        gpu->core->team.routes[rlxMemDevice], 1,
        mappable_everywhere ? RLX_FABRIC_GPU_PEER : RLX_FABRIC_GPU_PINNED,
        .geometry = gpu->links.geometry, .has_gpudirect = gpu->gpudirect.is_on};
    rlx_planner_init(&gpu->planner, &topology, settings, b->rank);
    rlx_gpu_show_timeout(gpu);
    return rlx_gpu_install_links(gpu);
}

rlxResult_t rlx_gpu_open(rlx_comm_core *core, const rlx_memory *memory, rlx_gpu_path **path)
{
    rlx_gpu_path *gpu = *path = calloc(1, sizeof *gpu);
    if (!gpu)
        return rlx_bootstrap_agree(&core->bootstrap, "loading the kernel",
                                   RLX_NO_MEMORY("a communicator"));
    gpu->core = core;
    gpu->memory = memory;
    rlx_core_set_topology(core, rlxMemDevice, &gpu->planner.topology);
    rlx_gpu_regions_join();
    const rlxResult_t entered = rlx_driver_begin_setup(core->binding.context);
    if (entered != rlxSuccess)
        return rlx_bootstrap_agree(&core->bootstrap, "loading the kernel", entered);
    return rlx_driver_end_setup(open_path(gpu));
}

/* The kernels have ended. The ranks compare their last calls when they say goodbye. */
static void show_last_calls(rlx_gpu_path *gpu)
{
    rlx_runner *runner = &gpu->runner;
    rlx_progress_record *progress = &rlx_node_own_entry(&gpu->core->node)->progress[rlxMemDevice];
    rlx_channel state;
    if (rlx_runner_read(runner, &state, runner->me.channels, sizeof state) != rlxSuccess ||
        state.calls < progress->begun)
        return;
    for (uint64_t i = state.calls - rlx_min(state.calls, RLX_CHANNEL_HISTORY); i < state.calls;
         i++) {
        const rlx_past_call call = state.recent[i % RLX_CHANNEL_HISTORY];
        rlx_history_write(progress, i, call);
        __atomic_store_n(&progress->checksums[i % RLX_HISTORY], rlx_history_checksum(i, call),
                         __ATOMIC_RELAXED);
    }
    __atomic_store_n(&progress->begun, state.calls, __ATOMIC_RELEASE);
}

void rlx_gpu_close(rlx_gpu_path *gpu)
{
    const bool entered = rlx_driver_begin_setup(gpu->core->binding.context) == rlxSuccess;
    rlx_gpu_release_streams(gpu);
    /* A replay that records no event may yet fail, and the watchdog no longer polls this path. */
    __atomic_store_n(&rlx_gpu_status_of(&gpu->core->node, gpu->core->node.local_rank)->holds, 0,
                     __ATOMIC_RELAXED);
    rlx_order_finish(&gpu->runner.order);
    if (entered && gpu->hides_calls)
        show_last_calls(gpu);

    rlx_proxy_detach(&gpu->proxy);
    rlx_proxy_fifo_close(&gpu->fifo);
    for (size_t i = 0; i < RLX_MAX_SEGMENTS; i++)
        rlx_gpu_region_close(&gpu->heap[i], &gpu->peers);
    for (size_t i = 0; i < gpu->windows.count; i++)
        rlx_gpu_region_close(&gpu->windows.at[i].region, &gpu->peers);
    free(gpu->windows.at);
    rlx_gpu_exports_close(&gpu->exports);
    rlx_gpu_links_close(&gpu->links, &gpu->peers);
    rlx_pinned_close(&gpu->bounce_buffer);
    rlx_pinned_close(&gpu->control);
    rlx_runner_close(&gpu->runner);
    rlx_gpu_regions_leave(&gpu->core->node);
    if (entered)
        rlx_driver_end_setup(rlxSuccess);
    rlx_gpu_peers_close(&gpu->peers);
    rlx_planner_free(&gpu->planner);
    free(gpu);
}

rlxResult_t rlx_gpu_wait_for_kernels(rlx_gpu_path *gpu)
{
    RLX_TRY(rlx_driver_begin_setup(gpu->core->binding.context));
    CUevent last = gpu->runner.order.launches.last;
    while (rlx_progress_run() && rlx_cu.EventQuery(last) == CUDA_ERROR_NOT_READY)
        rlx_progress_sleep(RLX_PROGRESS_NAP);
    return rlx_driver_end_setup(RLX_CU(EventSynchronize, last));
}

rlxResult_t rlx_gpu_drain(rlx_gpu_path *gpu)
{
    atomic_fetch_add(&gpu->drainers, 1);
    rlx_gpu_release_streams(gpu);
    const rlxResult_t result = rlx_gpu_wait_for_kernels(gpu);
    atomic_fetch_sub(&gpu->drainers, 1);
    return result;
}

rlx_topology *rlx_gpu_topology(rlx_gpu_path *gpu) { return &gpu->planner.topology; }

void rlx_gpu_describe_paths(rlx_gpu_path *gpu, rlxGpuPaths_t *paths)
{
    static const char *const wires[] = {[RLX_WIRE_UNKNOWN] = "unknown",
                                        [RLX_WIRE_NVLINK] = "NVLink",
                                        [RLX_WIRE_PCIE] = "PCIe",
                                        [RLX_WIRE_HOST] = "host memory"};
    const rlx_gpu_wiring *wiring = &gpu->planner.topology.layout.gpus;
    *paths = (rlxGpuPaths_t){sizeof *paths, gpu->multicast.is_on ? NULL : gpu->multicast.why_not,
                             gpu->gpudirect.is_on ? NULL : gpu->gpudirect.why_not,
                             wires[wiring->ring.kind], wires[wiring->any.kind]};
}
