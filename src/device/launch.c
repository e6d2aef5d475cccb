#include "device/launch.h"

#include "base/error.h"
#include "base/log.h"

#include <string.h>

rlxResult_t rlx_launch_find_capture(const CUstream *streams, size_t nstreams, rlx_capture *capture)
{
    for (size_t i = 0; i < nstreams; i++) {
        CUstreamCaptureStatus status;
        rlx_capture found = {0};
        const CUresult result = rlx_cu.StreamGetCaptureInfo(streams[i], &status, &found.number,
                                                            &found.graph, NULL, NULL);
        if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
            return RLX_FAIL(
                rlxInvalidUsage,
                "the default stream cannot be used while a blocking stream is being captured");
        RLX_TRY(rlx_driver_check(result, "cuStreamGetCaptureInfo"));
        if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED)
            return RLX_FAIL(rlxInvalidUsage,
                            "the stream's capture has been invalidated by an earlier error");
        if (status == CU_STREAM_CAPTURE_STATUS_NONE)
            found = (rlx_capture){0};
        if (i > 0 && found.graph != capture->graph)
            return RLX_FAIL(rlxInvalidUsage, "a group's streams for one communicator must all be "
                                             "in the same capture, or in none");
        *capture = found;
    }
    /* A handle would not do, as a new stream may get that of one which is still finishing. */
    if (!capture->graph && streams[0] != CU_STREAM_PER_THREAD &&
        rlx_cu.StreamGetId(streams[0], &capture->stream_mark) == CUDA_SUCCESS)
        capture->stream_mark++;
    return rlxSuccess;
}

/* Programs go in the arguments while they fit, and otherwise in their rank's pool. */
static rlxResult_t fill_arguments(rlx_kernel_args *args, rlx_runner *const *runners, size_t count,
                                  CUgraph graph, unsigned *blocks, size_t *bytes)
{
    size_t word = count * sizeof(rlx_job) / sizeof(uint64_t);
    for (size_t i = 0; i < count; i++) {
        const rlx_encoder *e = &runners[i]->encoder;
        rlx_job job = {.bytes = e->words.count * sizeof(uint64_t),
                       .word = word,
                       .end_block = *blocks += e->channels};
        if (word + e->words.count <= RLX_COUNT_OF(args->words)) {
            memcpy(&args->words[word], e->words.at, job.bytes);
            word += e->words.count;
        } else {
            RLX_TRY(rlx_pool_place(&runners[i]->pool, e->words.at, job.bytes, e->channels, graph,
                                   &job.pinned));
        }
        args->jobs[i] = job;
    }
    *bytes = word * sizeof(uint64_t);
    return rlxSuccess;
}

/* Moves this capture's record, or else the oldest, to the front, and says whether it was found. */
static bool recall_capture(rlx_runner *runner, cuuint64_t number)
{
    rlx_captured_launch *all = runner->last_captured;
    size_t i = 0;
    while (i + 1 < RLX_OPEN_CAPTURES && all[i].capture != number)
        i++;
    const rlx_captured_launch found = all[i];
    memmove(all + 1, all, i * sizeof *all);
    all[0] = (rlx_captured_launch){found.event, number, found.recorded && found.capture == number};
    return all[0].recorded;
}

/* A graph's first launch of a rank gets a node that waits, at each replay, for whatever launch came
 * before; each of its launches gets one that records for those after. */
rlxResult_t rlx_launch_follow_last(rlx_runner *runner, CUstream stream, rlx_capture capture)
{
    if (capture.stream_mark && capture.stream_mark == runner->last_stream && !runner->in_graphs)
        return rlxSuccess;
    if (capture.graph && recall_capture(runner, capture.number))
        return RLX_CU(StreamWaitEvent, stream, runner->last_captured[0].event, 0);
    return RLX_CU(StreamWaitEvent, stream, runner->last_launch,
                  capture.graph ? CU_EVENT_WAIT_EXTERNAL : 0);
}

rlxResult_t rlx_launch_become_last(rlx_runner *runner, CUstream stream, rlx_capture capture)
{
    runner->last_stream = capture.stream_mark;
    if (!capture.graph)
        return RLX_CU(EventRecord, runner->last_launch, stream);
    runner->in_graphs = true;
    runner->last_captured[0].recorded = true;
    RLX_TRY(RLX_CU(EventRecordWithFlags, runner->last_launch, stream, CU_EVENT_RECORD_EXTERNAL));
    return RLX_CU(EventRecord, runner->last_captured[0].event, stream);
}

static rlxResult_t relay(CUevent event, CUstream from, CUstream to)
{
    RLX_TRY(RLX_CU(EventRecord, event, from));
    return RLX_CU(StreamWaitEvent, to, event, 0);
}

rlxResult_t rlx_launch(rlx_runner *const *runners, size_t nrunners, const CUstream *streams,
                       size_t nstreams, rlx_capture capture)
{
    const rlx_runner *lead = runners[0];
    CUstream stream = streams[0];
    rlx_kernel_args args;
    size_t bytes = 0;
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &args, CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes,
                     CU_LAUNCH_PARAM_END};
    unsigned blocks = 0;

    RLX_TRY(fill_arguments(&args, runners, nrunners, capture.graph, &blocks, &bytes));
    for (size_t i = 1; i < nstreams; i++)
        RLX_TRY(relay(lead->relay, streams[i], stream));
    for (size_t i = 0; i < nrunners; i++)
        RLX_TRY(rlx_launch_follow_last(runners[i], stream, capture));

    RLX_TRACE("rank %d launches %u blocks for %zu ranks", lead->me.rank, blocks, nrunners);
    RLX_TRY(RLX_CU(LaunchKernel, lead->kernel, blocks, 1, 1, lead->threads, 1, 1, 0, stream, NULL,
                   extra));

    for (size_t i = 0; i < nrunners; i++)
        RLX_TRY(rlx_launch_become_last(runners[i], stream, capture));
    for (size_t i = 1; i < nstreams; i++)
        RLX_TRY(relay(lead->relay, stream, streams[i]));
    return rlxSuccess;
}

rlxResult_t rlx_launch_signal(const rlx_runner *runner, rlx_signal_args args, CUstream stream)
{
    void *parameters[] = {&args};
    args.stop = runner->me.stop;
    args.stop_word = rlx_stop_word(runner->me.rank, 0);
    args.fault = runner->me.faults;
    return RLX_CU(LaunchKernel, runner->signal_kernel, 1, 1, 1, 1, 1, 1, 0, stream, parameters,
                  NULL);
}

rlxResult_t rlx_launch_signal_now(const rlx_runner *runner, rlx_signal_args args)
{
    RLX_TRY(rlx_launch_signal(runner, args, runner->stream));
    return RLX_CU(StreamSynchronize, runner->stream);
}
