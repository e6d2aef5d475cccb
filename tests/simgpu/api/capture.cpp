/* Beginning, ending and asking about a stream's capture. */
#include "api/versions.h"
#include "stream.h"

#include <algorithm>

using namespace simgpu;

namespace {

/* Whether the stream that began the capture has waited for every node. */
bool is_joined(const Graph &graph, const std::vector<size_t> &last_nodes)
{
    std::vector<bool> reached(graph.nodes.size());
    for (const size_t node : last_nodes)
        reached[node] = true;
    for (size_t node = graph.nodes.size(); node-- > 0;) {
        if (!reached[node])
            return false;
        for (const size_t earlier : graph.nodes[node].after)
            reached[earlier] = true;
    }
    return true;
}

CUresult verdict(const Capture &capture)
{
    if (capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture.thread != this_thread().number)
        return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    if (capture.invalidated)
        return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    if (!is_joined(*state().graphs[capture.graph], capture.streams[0]->captured.nodes))
        return CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    return CUDA_SUCCESS;
}

} // namespace

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode)
{
    return call([&] {
        static uint64_t last_id;
        const auto stream = find_stream(handle);
        require(stream->type != Stream::Type::legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        require(!stream->captured.capture, CUDA_ERROR_ILLEGAL_STATE);
        CUgraph graph = state().graphs.add(std::make_shared<Graph>());
        const auto capture =
            std::make_shared<Capture>(Capture{++last_id, mode, this_thread().number, graph, {}});
        state().captures.push_back(capture);
        join_capture(stream, {capture, {}});
    });
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *graph)
{
    return call([&] {
        const auto stream = find_stream(hStream);
        const auto capture = stream->captured.capture;
        output(graph) = nullptr;
        require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
        if (capture->streams[0] != stream)
            invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);

        const CUresult result = verdict(*capture);
        capture->ended = true;
        for (const auto &member : std::exchange(capture->streams, {}))
            member->captured = {};
        auto &open = state().captures;
        open.erase(std::find(open.begin(), open.end(), capture));
        if (result == CUDA_SUCCESS)
            *graph = capture->graph;
        else
            state().graphs.remove(capture->graph);
        return result;
    });
}

CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **dependencies,
                                   size_t *dependency_count)
{
    return call([&] {
        const auto stream = find_stream(handle);
        require(!capture_blocking(*stream), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        require(!dependencies && !dependency_count, CUDA_ERROR_NOT_SUPPORTED);
        const Capture *capture = stream->captured.capture.get();
        output(status) = !capture               ? CU_STREAM_CAPTURE_STATUS_NONE
                         : capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                                : CU_STREAM_CAPTURE_STATUS_ACTIVE;
        if (!capture || capture->invalidated)
            return;
        if (id)
            *id = capture->id;
        if (graph)
            *graph = capture->graph;
    });
}

#if CUDA_VERSION >= 12030
CUresult cuStreamGetCaptureInfo_v3(CUstream stream, CUstreamCaptureStatus *captureStatus_out,
                                   cuuint64_t *id, CUgraph *graph, const CUgraphNode **dependencies,
                                   const CUgraphEdgeData **edgeData_out,
                                   size_t *numDependencies_out)
{
    return edgeData_out ? CUDA_ERROR_NOT_SUPPORTED
                        : cuStreamGetCaptureInfo_v2(stream, captureStatus_out, id, graph,
                                                    dependencies, numDependencies_out);
}
#endif

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
{
    return cuStreamGetCaptureInfo_v2(stream, status, nullptr, nullptr, nullptr, nullptr);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    return call([&] { std::swap(output(mode), this_thread().capture_mode); });
}
