/* Streams and events. */
#include "stream.h"

#include <algorithm>

using namespace simgpu;

namespace {

/* The ops that the host must see finished before the stream counts as idle. */
std::vector<OpPtr> outstanding(CUstream handle)
{
    const auto stream = find_stream(handle);
    if (stream->captured.capture)
        invalidate(*stream->captured.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    std::vector<OpPtr> ops;
    if (stream->type == Stream::Type::legacy)
        ops = implicit_dependencies(*stream);
    forbid_during_capture();
    ops.push_back(stream->queue->last);
    return ops;
}

OpPtr outstanding(CUevent handle)
{
    const auto event = state().events[handle];
    if (const auto &capture = event->captured.capture) {
        require(!capture->ended);
        invalidate(*capture, CUDA_ERROR_CAPTURED_EVENT);
    }
    forbid_during_capture();
    return event->op;
}

CUresult query(const std::vector<OpPtr> &ops)
{
    if (std::any_of(ops.begin(), ops.end(), [](const OpPtr &op) { return op && !op->done; }))
        return CUDA_ERROR_NOT_READY;
    for (const OpPtr &op : ops)
        if (op)
            observe(*op);
    return CUDA_SUCCESS;
}

} // namespace

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    return call([&] {
        require(stream && flags <= CU_STREAM_NON_BLOCKING);
        *stream = create_stream(current_device(),
                                flags ? Stream::Type::non_blocking : Stream::Type::blocking);
    });
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int /*priority*/)
{
    return cuStreamCreate(stream, flags);
}

CUresult cuStreamDestroy(CUstream stream)
{
    return call([&] { state().streams.remove(stream); });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *pctx)
{
    return call([&] {
        const auto found = find_stream(stream);
        output(pctx) =
            found->green ? reinterpret_cast<CUcontext>(found->green) : context_of(&found->device);
    });
}

CUresult cuStreamGetId(CUstream hStream, unsigned long long *streamId)
{
    return call([&] {
        const auto stream = find_stream(hStream);
        if (stream->captured.capture)
            invalidate(*stream->captured.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        output(streamId) = stream->id;
    });
}

CUresult cuStreamQuery(CUstream stream)
{
    return call([&] { return query(outstanding(stream)); });
}

CUresult cuStreamSynchronize(CUstream stream)
{
    return call([&] {
        for (const OpPtr &op : outstanding(stream))
            wait_for(op, "cuStreamSynchronize");
    });
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned flags)
{
    return call([&] {
        const auto stream = find_stream(hStream);
        const auto event = state().events[hEvent];
        require(flags <= CU_EVENT_WAIT_EXTERNAL);
        if (flags == CU_EVENT_WAIT_EXTERNAL) {
            require(stream->captured.capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
            capture_node(*stream, {{}, {}, 0, event, nullptr});
        } else if (event->captured.capture) {
            join_capture(stream, event->captured);
        } else if (!stream->captured.capture) {
            enqueue(*stream, {}, {event->op});
        } else if (event->op) {
            invalidate(*stream->captured.capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
        }
    });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn fn, void *data)
{
    return call([&] {
        require(fn);
        enqueue(*find_stream(stream), {nullptr, nullptr, [=] { fn(data); }});
    });
}

CUresult cuStreamAddCallback(CUstream hStream, CUstreamCallback callback, void *userData,
                             unsigned flags)
{
    return call([&] {
        require(callback && flags == 0);
        enqueue(*find_stream(hStream),
                {nullptr, nullptr, [=] { callback(hStream, CUDA_SUCCESS, userData); }});
    });
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    return call([&] {
        require(event && flags <= (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING));
        const bool timed = !(flags & CU_EVENT_DISABLE_TIMING);
        *event =
            state().events.add(std::make_shared<Event>(Event{current_device(), timed, {}, {}}));
    });
}

CUresult cuEventDestroy(CUevent event)
{
    return call([&] { state().events.remove(event); });
}

CUresult cuEventRecordWithFlags(CUevent hEvent, CUstream hStream, unsigned flags)
{
    return call([&] {
        const auto stream = find_stream(hStream);
        const auto event = state().events[hEvent];
        require(flags <= CU_EVENT_RECORD_EXTERNAL);
        require(&event->device == &stream->device, CUDA_ERROR_INVALID_HANDLE);
        if (flags == CU_EVENT_RECORD_EXTERNAL) {
            require(stream->captured.capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
            capture_node(*stream, {{}, {}, 0, nullptr, event});
            return;
        }
        event->op = stream->captured.capture ? nullptr : enqueue(*stream, {});
        event->captured = stream->captured;
    });
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    return cuEventRecordWithFlags(event, stream, CU_EVENT_RECORD_DEFAULT);
}

CUresult cuEventQuery(CUevent event)
{
    return call([&] { return query({outstanding(event)}); });
}

CUresult cuEventSynchronize(CUevent event)
{
    return call([&] { wait_for(outstanding(event), "cuEventSynchronize"); });
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end)
{
    return call([&] {
        const auto first = state().events[start], second = state().events[end];
        require(first->timed && second->timed && first->op && second->op &&
                    &first->device == &second->device,
                CUDA_ERROR_INVALID_HANDLE);
        require(first->op->done && second->op->done, CUDA_ERROR_NOT_READY);
        const auto ns = static_cast<int64_t>(second->op->done_ns - first->op->done_ns);
        output(milliseconds) = static_cast<float>(ns) / 1e6F;
    });
}
