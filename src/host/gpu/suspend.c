/* Frees the device path's large buffers, and allocates them again.
 *
 * A captured launch has the addresses of the channels, of the dedicated kernels' inboxes and
 * perhaps of a program in the pool. Those stay. It finds the links through tables in the channels,
 * so their memory may come back anywhere. */
#include "host/gpu/path.h"

static rlxResult_t release_buffers(rlx_gpu_path *gpu)
{
    rlx_resource *fifo = gpu->fifo.memory.memory, *direct = gpu->fifo.direct.memory;
    rlx_proxy_detach(&gpu->proxy);
    gpu->fifo.memory.memory = gpu->fifo.direct.memory = NULL;
    rlx_proxy_fifo_close(&gpu->fifo);
    gpu->fifo = (rlx_proxy_fifo){0};
    rlx_resource_release(fifo);
    rlx_resource_release(direct);

    rlx_pool_release_if_unused(&gpu->runner.pool);
    gpu->is_suspended = true;
    return rlx_gpu_links_free(&gpu->links, &gpu->peers);
}

static rlxResult_t suspend(rlx_gpu_path *gpu)
{
    return rlx_bootstrap_agree(&gpu->core->bootstrap, "freeing GPU memory", release_buffers(gpu));
}

static rlxResult_t reopen_node(rlx_gpu_path *gpu)
{
    const rlx_node *node = &gpu->core->node;
    RLX_TRY(rlx_gpu_open_arenas(gpu));
    if (gpu->links.has_pinned)
        RLX_TRY(rlx_gpu_links_add_pinned(&gpu->links, node));
    RLX_TRY(rlx_gpu_check_mapped(gpu, &gpu->links.arenas, "links"));
    if (gpu->runner.pool.memory)
        return rlxSuccess;
    return rlx_pool_open(&gpu->runner.pool, gpu->core->settings.work_bytes,
                         rlx_placement_numa(&gpu->core->team.placement, rlxMemDevice));
}

static rlxResult_t reopen(rlx_gpu_path *gpu)
{
    rlx_bootstrap *b = &gpu->core->bootstrap;
    RLX_TRY(rlx_bootstrap_agree(b, "linking a node's GPUs", reopen_node(gpu)));
    if (gpu->core->team.layout.nodes > 1)
        RLX_TRY(rlx_bootstrap_agree(b, "linking the nodes' GPUs", rlx_gpu_open_fifo(gpu)));
    return rlx_bootstrap_agree(b, "opening GPU links", rlx_gpu_install_links(gpu));
}

/* After a failure, such as a GPU that is full, it is suspended as before. */
static rlxResult_t resume(rlx_gpu_path *gpu)
{
    rlx_error error = {0};
    rlx_error_keep(&error, reopen(gpu));
    if (error.result != rlxSuccess) {
        suspend(gpu);
        return rlx_error_raise(&error);
    }
    gpu->is_suspended = false;
    if (gpu->proxy.attached)
        rlx_proxy_expect(&gpu->proxy, 0); /* a graph may be launched at any moment */
    return rlxSuccess;
}

rlxResult_t rlx_gpu_suspend(rlx_gpu_path *gpu) { return rlx_gpu_in_context(gpu, suspend); }
rlxResult_t rlx_gpu_resume(rlx_gpu_path *gpu) { return rlx_gpu_in_context(gpu, resume); }

static uint64_t own_bytes(const rlx_gpu_path *gpu, const rlx_gpu_region *region)
{
    const rlx_resource *part = region->parts ? region->parts[gpu->core->node.local_rank] : NULL;
    return part ? part->bytes : 0;
}

void rlx_gpu_count_memory(rlx_gpu_path *gpu, uint64_t *suspendable, uint64_t *persistent)
{
    *suspendable = own_bytes(gpu, &gpu->links.arenas);
    if (gpu->fifo.direct.memory)
        *suspendable += gpu->fifo.direct.memory->bytes;
    *persistent = gpu->runner.memory->bytes + own_bytes(gpu, &gpu->links.inboxes);
    for (size_t i = 0; i < RLX_MAX_SEGMENTS; i++)
        *persistent += own_bytes(gpu, &gpu->heap[i]);
}
