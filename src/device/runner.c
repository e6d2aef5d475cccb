#include "device/runner.h"

#include "base/error.h"
#include "device/allocation.h"

rlxResult_t rlx_runner_open(rlx_runner *runner, CUdevice device, const rlx_settings *settings,
                            int numa)
{
    RLX_TRY(rlx_module_acquire(device, &runner->module));
    RLX_TRY(
        rlx_order_open(&runner->order, runner->module->resource.context, settings->graph_mixing));
    RLX_TRY(RLX_CU(EventCreate, &runner->relay, CU_EVENT_DISABLE_TIMING));
    return rlx_pool_open(&runner->pool, settings->work_bytes, numa);
}

void rlx_runner_close(rlx_runner *runner)
{
    rlx_order_close(&runner->order);
    if (runner->relay)
        rlx_cu.EventDestroy(runner->relay);
    rlx_resource_defer_release(runner->memory);
    rlx_module_release(runner->module);
    rlx_pool_close(&runner->pool);
    rlx_encoder_free(&runner->encoder);
}

static size_t link_table_bytes(const rlx_gpu_rank *me)
{
    return 2 * sizeof(rlx_gpu_link) * me->nranks * RLX_LINK_CLASSES;
}

/* Only a reduction too wide for one step holds accumulators; a whole schedule holds one slot. */
static size_t scratch_bytes(int nranks, const rlx_geometry *geometry)
{
    const size_t slot = geometry->slot_bytes[RLX_LINK_MAIN];
    return nranks == 1              ? 0
           : nranks <= RLX_MAX_ENDS ? slot
                                    : slot * rlx_geometry_batch(geometry) * RLX_MAX_WIDENING;
}

rlxResult_t rlx_runner_prepare(rlx_runner *runner, const rlx_gpu_rank *me,
                               const rlx_geometry *geometry)
{
    rlx_gpu_rank *r = &runner->me;
    *r = *me;
    r->channel_stride = rlx_round_up(sizeof(rlx_channel) + link_table_bytes(r), RLX_LINE);
    r->scratch_stride = scratch_bytes(r->nranks, geometry);

    const size_t channels = (size_t)geometry->channels * r->channel_stride;
    const size_t distances = RLX_REGIONS * sizeof(uint64_t) * r->nranks;
    const size_t cleared = rlx_round_up(channels + distances + sizeof(rlx_clique), RLX_LINE);
    const size_t scratches = r->nranks > RLX_MAX_ENDS ? geometry->channels : 1;
    RLX_TRY(rlx_allocate_device(cleared + scratches * r->scratch_stride, false, r->rank,
                                &runner->memory));
    r->channels = runner->memory->device;
    r->distances = r->channels + channels;
    r->clique = r->distances + distances;
    r->scratch = r->channels + cleared;
    RLX_TRY(RLX_CU(MemsetD8Async, r->channels, 0, cleared, runner->module->stream));
    return RLX_CU(StreamSynchronize, runner->module->stream);
}

static CUdeviceptr links_address(const rlx_gpu_rank *me, unsigned channel)
{
    return me->channels + channel * me->channel_stride + sizeof(rlx_channel);
}

rlxResult_t rlx_runner_set_links(rlx_runner *runner, unsigned channel, const rlx_gpu_link *links)
{
    const rlx_gpu_rank *me = &runner->me;
    return rlx_runner_write(runner, links_address(me, channel), links, link_table_bytes(me));
}

rlxResult_t rlx_runner_get_links(rlx_runner *runner, unsigned channel, rlx_gpu_link *links)
{
    const rlx_gpu_rank *me = &runner->me;
    return rlx_runner_read(runner, links, links_address(me, channel), link_table_bytes(me));
}

rlxResult_t rlx_runner_set_clique(rlx_runner *runner, const rlx_clique *clique)
{
    runner->clique = *clique;
    return rlx_runner_write(runner, runner->me.clique, clique, sizeof *clique);
}

rlxResult_t rlx_runner_set_distances(rlx_runner *runner, unsigned region, const uint64_t *by_rank)
{
    const size_t row = runner->me.nranks * sizeof *by_rank;
    return rlx_runner_write(runner, runner->me.distances + region * row, by_rank, row);
}

rlxResult_t rlx_runner_write(rlx_runner *runner, CUdeviceptr to, const void *from, size_t bytes)
{
    RLX_TRY(RLX_CU(MemcpyHtoDAsync, to, from, bytes, runner->module->stream));
    return RLX_CU(StreamSynchronize, runner->module->stream);
}

rlxResult_t rlx_runner_read(rlx_runner *runner, void *to, CUdeviceptr from, size_t bytes)
{
    RLX_TRY(RLX_CU(MemcpyDtoHAsync, to, from, bytes, runner->module->stream));
    return RLX_CU(StreamSynchronize, runner->module->stream);
}
