#include "device/runner.h"

#include "base/error.h"

extern const unsigned char rlx_kernel_image[];

static rlxResult_t load_kernel(rlx_runner *runner, CUdevice device)
{
    int per_multiprocessor = 0, multiprocessors = 0;
    RLX_TRY(RLX_CU(ModuleLoadData, &runner->module, rlx_kernel_image));
    RLX_TRY(RLX_CU(ModuleGetFunction, &runner->kernel, runner->module, RLX_KERNEL_NAME));
    RLX_TRY(
        RLX_CU(ModuleGetFunction, &runner->signal_kernel, runner->module, RLX_SIGNAL_KERNEL_NAME));
    RLX_TRY(RLX_CU(FuncGetAttribute, &runner->threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                   runner->kernel));
    runner->threads = (int)rlx_min(runner->threads, RLX_MAX_THREADS);
    RLX_TRY(RLX_CU(OccupancyMaxActiveBlocksPerMultiprocessor, &per_multiprocessor, runner->kernel,
                   runner->threads, 0));
    RLX_TRY(RLX_CU(DeviceGetAttribute, &multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                   device));
    runner->resident_blocks = per_multiprocessor * multiprocessors;
    if (runner->threads < RLX_MIN_THREADS || runner->resident_blocks < 1)
        return RLX_FAIL(rlxUnsupported, "this GPU cannot run a block of %d threads of rlx's kernel",
                        RLX_MIN_THREADS);
    return rlxSuccess;
}

rlxResult_t rlx_runner_open(rlx_runner *runner, CUdevice device, const rlx_settings *settings,
                            int numa)
{
    RLX_TRY(load_kernel(runner, device));
    RLX_TRY(RLX_CU(StreamCreate, &runner->stream, CU_STREAM_NON_BLOCKING));
    RLX_TRY(RLX_CU(EventCreate, &runner->last_launch, CU_EVENT_DISABLE_TIMING));
    for (size_t i = 0; i < RLX_OPEN_CAPTURES; i++)
        RLX_TRY(RLX_CU(EventCreate, &runner->last_captured[i].event, CU_EVENT_DISABLE_TIMING));
    RLX_TRY(RLX_CU(EventCreate, &runner->relay, CU_EVENT_DISABLE_TIMING));
    return rlx_pool_open(&runner->pool, settings->work_bytes, numa);
}

static void destroy_event(CUevent event)
{
    if (event)
        rlx_cu.EventDestroy(event);
}

void rlx_runner_close(rlx_runner *runner)
{
    destroy_event(runner->last_launch);
    destroy_event(runner->relay);
    for (size_t i = 0; i < RLX_OPEN_CAPTURES; i++)
        destroy_event(runner->last_captured[i].event);
    if (runner->stream)
        rlx_cu.StreamDestroy(runner->stream);
    if (runner->memory)
        rlx_cu.MemFree(runner->memory);
    if (runner->module)
        rlx_cu.ModuleUnload(runner->module);
    rlx_pool_close(&runner->pool);
    rlx_encoder_free(&runner->encoder);
}

static size_t link_table_bytes(const rlx_gpu_rank *me)
{
    return 2 * sizeof(rlx_gpu_link) * me->nranks * RLX_LINK_CLASSES;
}

/* Only a fold too wide for one step holds accumulators; a whole schedule holds one slot. */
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
    const size_t cleared =
        channels + rlx_round_up(RLX_REGIONS * sizeof(uint64_t) * r->nranks, RLX_LINE);
    const size_t scratches = r->nranks > RLX_MAX_ENDS ? geometry->channels : 1;
    RLX_TRY(RLX_CU(MemAlloc, &runner->memory, cleared + scratches * r->scratch_stride));
    r->channels = runner->memory;
    r->distances = runner->memory + channels;
    r->scratch = runner->memory + cleared;
    RLX_TRY(RLX_CU(MemsetD8Async, runner->memory, 0, cleared, runner->stream));
    return RLX_CU(StreamSynchronize, runner->stream);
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

rlxResult_t rlx_runner_set_distances(rlx_runner *runner, unsigned region, const uint64_t *by_rank)
{
    const size_t row = runner->me.nranks * sizeof *by_rank;
    return rlx_runner_write(runner, runner->me.distances + region * row, by_rank, row);
}

rlxResult_t rlx_runner_write(rlx_runner *runner, CUdeviceptr to, const void *from, size_t bytes)
{
    RLX_TRY(RLX_CU(MemcpyHtoDAsync, to, from, bytes, runner->stream));
    return RLX_CU(StreamSynchronize, runner->stream);
}

rlxResult_t rlx_runner_read(rlx_runner *runner, void *to, CUdeviceptr from, size_t bytes)
{
    RLX_TRY(RLX_CU(MemcpyDtoHAsync, to, from, bytes, runner->stream));
    return RLX_CU(StreamSynchronize, runner->stream);
}
