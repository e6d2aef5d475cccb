/* Beginning, ending and asking about a stream's capture. */
#include "api/versions.h"
#include "stream.h"

#include <algorithm>

using namespace simgpu;

namespace {

/* Whether the stream that began the capture has waited for every node that was captured. */
bool is_joined(const Capture &capture)
{
    const std::vector<Node> &nodes = state().graphs[capture.graph]->nodes;
    std::vector<bool> reached(nodes.size());
    for (std::vector<size_t> open = capture.streams[0]->captured.nodes; !open.empty();) {
        const size_t node = open.back();
        open.pop_back();
        if (!reached[node])
            open.insert(open.end(), nodes[node].after.begin(), nodes[node].after.end());
        reached[node] = true;
    }
    for (size_t i = 0; i < nodes.size(); i++)
        if (!reached[i] && nodes[i].lane != no_lane && nodes[i].lane >= capture.first_lane)
            return false;
    return true;
}

/* Without a graph, it makes one. */
void begin_capture(CUstream handle, CUstreamCaptureMode mode, CUgraph given,
                   std::vector<size_t> after)
{
    static uint64_t last_id;
    const auto stream = find_stream(handle);
    require(stream->type != Stream::Type::legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(!stream->captured.capture, CUDA_ERROR_ILLEGAL_STATE);
    CUgraph graph = given ? given : state().graphs.add(std::make_shared<Graph>());
    const size_t lanes = state().graphs[graph]->lanes.size();
    const auto capture = std::make_shared<Capture>(
        Capture{++last_id, mode, this_thread().number, graph, {}, lanes, !given});
    state().captures.push_back(capture);
    join_capture(stream, {capture, std::move(after)});
}

CUresult verdict(const Capture &capture)
{
    if (capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture.thread != this_thread().number)
        return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    if (capture.invalidated)
        return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    if (!is_joined(capture))
        return CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    return CUDA_SUCCESS;
}

} // namespace

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode)
{
    return call([&] { begin_capture(handle, mode, nullptr, {}); });
}

#if CUDA_VERSION >= 13000
CUresult cuStreamBeginCaptureToGraph(CUstream hStream, CUgraph hGraph,
                                     const CUgraphNode *dependencies,
                                     const CUgraphEdgeData *dependencyData, size_t numDependencies,
                                     CUstreamCaptureMode mode)
{
    return call([&] {
        require(hGraph);
        require(!dependencyData, CUDA_ERROR_NOT_SUPPORTED);
        begin_capture(hStream, mode, hGraph, node_indices(hGraph, dependencies, numDependencies));
    });
}

CUresult cuStreamUpdateCaptureDependencies(CUstream hStream, CUgraphNode *dependencies,
                                           const CUgraphEdgeData *dependencyData,
                                           size_t numDependencies, unsigned flags)
{
    return dependencyData
               ? CUDA_ERROR_NOT_SUPPORTED
               : update_capture_dependencies(hStream, dependencies, numDependencies, flags);
}
#endif

CUresult simgpu::update_capture_dependencies(CUstream handle, CUgraphNode *dependencies,
                                             size_t count, unsigned flags)
{
    return call([&] {
        const auto stream = find_stream(handle);
        const auto capture = stream->captured.capture;
        require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
        const CapturePoint point = {capture, node_indices(capture->graph, dependencies, count)};
        if (flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES)
            stream->captured.nodes.clear();
        join_capture(stream, point);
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
        else if (capture->owns_graph)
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
        stream->dependencies.clear();
        for (const size_t node : stream->captured.nodes)
            stream->dependencies.push_back(node_handle(capture->graph, node));
        if (dependencies)
            *dependencies = stream->dependencies.data();
        if (dependency_count)
            *dependency_count = stream->dependencies.size();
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
