/* Finds out at init whether the network moves GPU memory rightly. Each rank swaps a slice with
 * ranks on the nodes beside its own, over a proxy FIFO that serves for nothing else. */
#include "host/gpu/path.h"

#include "base/clock.h"
#include "base/progress_callbacks.h"

#include <string.h>

#define PROOF_SECONDS 20

static int next_of(const rlx_layout *l, int rank)
{
    const int node = (l->node_of[rank] + 1) % l->nodes;
    return rlx_layout_rank(l, node, rlx_layout_local(l, rank) % rlx_layout_size(l, node));
}

static bool is_partner(const rlx_team *team, int rank)
{
    const rlx_layout *route = &team->routes[rlxMemDevice];
    return next_of(route, team->rank) == rank || next_of(route, rank) == team->rank;
}

/* Memory that an earlier communicator has used holds other words. */
static uint64_t word(const rlx_team *team, int rank, size_t index)
{
    return rlx_mix(rlx_mix(team->identity, rank), index);
}

static rlxResult_t send_slices(rlx_gpu_path *gpu, rlx_proxy_fifo *f, uint64_t *words)
{
    const rlx_team *team = &gpu->core->team;
    const rlxNetBuffer_t slot = rlx_gpudirect_outbox_slot(&f->direct, 0, 0, f->direct.slot_bytes);
    for (size_t i = 0; i < slot.bytes / sizeof *words; i++)
        words[i] = word(team, team->rank, i);
    RLX_TRY(rlx_runner_write(&gpu->runner, (CUdeviceptr)slot.data, words, slot.bytes));
    for (int rank = 0; rank < team->nranks; rank++) {
        if (!is_partner(team, rank))
            continue;
        rlx_net_link *link = rlx_net_find_link(&f->transport, rank, 0);
        rlx_net_request *request = link ? rlx_net_new_request(&f->transport, slot, NULL) : NULL;
        RLX_TRY(request ? rlx_net_send(&f->transport, link, request) : RLX_NO_MEMORY("a message"));
    }
    return rlxSuccess;
}

static rlxResult_t check_slice(rlx_gpu_path *gpu, rlx_proxy_fifo *f, int rank, uint64_t *words)
{
    rlx_net_link *link = rlx_net_find_link(&f->transport, rank, 0);
    const double deadline = rlx_now() + fmin(PROOF_SECONDS, gpu->core->settings.timeout / 2);
    const rlx_net_request *request;
    while (!(request = rlx_net_peek(&f->transport, link))) {
        bool moved = false;
        RLX_TRY(rlx_net_progress(&f->transport, &moved));
        if (rlx_now() > deadline || rlx_health_is_stopped(&gpu->core->health))
            return RLX_FAIL(rlxUnsupported, "a test message from rank %d did not arrive", rank);
        if (!moved)
            rlx_progress_sleep(100e-6);
    }
    const rlxNetBuffer_t *got = &request->buffer;
    if (!rlx_gpudirect_holds(&f->direct, got))
        return rlxSuccess; /* earlier partners have filled the inbox */
    RLX_TRY(rlx_gpudirect_flush(&f->direct));
    RLX_TRY(rlx_runner_read(&gpu->runner, words, (CUdeviceptr)got->data, got->bytes));
    for (size_t i = 0; i < got->bytes / sizeof *words; i++)
        if (words[i] != word(&gpu->core->team, rank, i))
            return RLX_FAIL(rlxUnsupported,
                            "a test message from rank %d arrived damaged in GPU memory; check the "
                            "IOMMU and PCIe ACS settings",
                            rank);
    return rlxSuccess;
}

static rlxResult_t swap_slices(rlx_gpu_path *gpu, rlx_proxy_fifo *f)
{
    uint64_t *words = malloc(f->direct.slot_bytes);
    rlxResult_t result = words ? send_slices(gpu, f, words) : RLX_NO_MEMORY("a test message");
    for (int rank = 0; result == rlxSuccess && rank < gpu->core->team.nranks; rank++)
        if (is_partner(&gpu->core->team, rank))
            result = check_slice(gpu, f, rank, words);
    free(words);
    return result;
}

/* A partner may need this rank's network while this rank waits for the others' verdicts. */
static void keep_moving(void *fifo)
{
    rlx_error_set_quiet(true);
    rlx_net_catch_up(&((rlx_proxy_fifo *)fifo)->transport);
}

rlxResult_t rlx_gpu_prove_gpudirect(rlx_gpu_path *gpu)
{
    static const char stage[] = "testing the network";
    rlx_comm_core *core = gpu->core;
    rlx_proxy_fifo fifo = {0};
    rlx_net_thread thread = {0};
    rlxResult_t result =
        rlx_bootstrap_agree(&core->bootstrap, stage,
                            rlx_proxy_fifo_open(&fifo, &core->bootstrap, &core->node,
                                                &core->settings, &gpu->links.geometry, true));
    if (result == rlxSuccess) {
        if ((result = swap_slices(gpu, &fifo)) == rlxSuccess)
            result = rlx_net_thread_start(&thread, &fifo.transport, keep_moving, &fifo);
        result = rlx_bootstrap_agree(&core->bootstrap, stage, result);
    }
    rlx_net_thread_stop(&thread);
    rlx_net_shut(&fifo.transport);
    rlx_proxy_fifo_close(&fifo);
    return result;
}
