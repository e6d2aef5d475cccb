#include "stream.h"

#include "settings.h"

#include <algorithm>

namespace simgpu {

UserObject::~UserObject()
{
    run_on_host([function = destroy, argument = data, order = uses] {
        order->observe();
        function(argument);
    });
}

CUgraphNodeType type_of(const Node &node)
{
    if (node.type != CU_GRAPH_NODE_TYPE_EMPTY)
        return node.type;
    if (node.waits || node.records)
        return node.waits ? CU_GRAPH_NODE_TYPE_WAIT_EVENT : CU_GRAPH_NODE_TYPE_EVENT_RECORD;
    if (node.work.launch)
        return CU_GRAPH_NODE_TYPE_KERNEL;
    if (node.work.host_function)
        return CU_GRAPH_NODE_TYPE_HOST;
    return node.work.transfer ? CU_GRAPH_NODE_TYPE_MEMCPY : CU_GRAPH_NODE_TYPE_EMPTY;
}

CUgraphNode node_handle(CUgraph graph, size_t index)
{
    return reinterpret_cast<CUgraphNode>(reinterpret_cast<uintptr_t>(graph) << 32 | index);
}

CUgraph graph_of(CUgraphNode node)
{
    return reinterpret_cast<CUgraph>(reinterpret_cast<uintptr_t>(node) >> 32);
}

std::vector<size_t> node_indices(CUgraph graph, const CUgraphNode *nodes, size_t count)
{
    std::vector<size_t> indices;
    require(nodes || count == 0);
    for (size_t i = 0; i < count; i++) {
        const size_t index = reinterpret_cast<uintptr_t>(nodes[i]) & UINT32_MAX;
        require(graph_of(nodes[i]) == graph && index < state().graphs[graph]->nodes.size() &&
                !std::count(indices.begin(), indices.end(), index));
        indices.push_back(index);
    }
    return indices;
}

CUstream create_stream(Device &device, Stream::Type type)
{
    static uint64_t made;
    return state().streams.add(std::make_shared<Stream>(
        Stream{device, type, std::make_shared<Queue>(device), {}, made++}));
}

std::shared_ptr<Stream> find_stream(CUstream handle)
{
    const bool legacy = !handle || handle == CU_STREAM_LEGACY;
    if (!legacy && handle != CU_STREAM_PER_THREAD)
        return state().streams[handle];
    Device &device = current_device();
    CUstream &own = state().default_streams[{&device, legacy ? 0 : this_thread().number}];
    if (!own)
        own = create_stream(device, legacy ? Stream::Type::legacy : Stream::Type::blocking);
    return state().streams[own];
}

Capture *capture_blocking(const Stream &stream)
{
    if (stream.type != Stream::Type::legacy)
        return nullptr;
    for (const auto &capture : state().captures)
        for (const auto &member : capture->streams)
            if (&member->device == &stream.device && member->type == Stream::Type::blocking)
                return capture.get();
    return nullptr;
}

std::vector<OpPtr> implicit_dependencies(Stream &stream)
{
    if (Capture *capture = capture_blocking(stream))
        invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    std::vector<OpPtr> ops;
    if (stream.type == Stream::Type::non_blocking)
        return ops;
    for (const auto &[handle, other] : state().streams)
        if (&other->device == &stream.device && other->type != stream.type &&
            other->type != Stream::Type::non_blocking)
            ops.push_back(other->queue->last);
    return ops;
}

OpPtr enqueue(Stream &stream, Work work, std::vector<OpPtr> after)
{
    if (stream.captured.capture) {
        capture_node(stream, {std::move(work), {}, 0, nullptr, nullptr});
        return nullptr;
    }
    for (OpPtr &op : implicit_dependencies(stream))
        after.push_back(std::move(op));
    return submit(stream.queue, std::move(work), std::move(after));
}

void capture_node(Stream &stream, Node node)
{
    const Capture &capture = *stream.captured.capture;
    require(!capture.invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    Graph &graph = *state().graphs[capture.graph];
    node.lane = 0;
    while (capture.streams[node.lane].get() != &stream)
        node.lane++;
    node.lane += capture.first_lane;
    node.after = std::exchange(stream.captured.nodes, {graph.nodes.size()});
    graph.nodes.push_back(std::move(node));
}

void join_capture(const std::shared_ptr<Stream> &stream, const CapturePoint &point)
{
    Capture &capture = *point.capture;
    CapturePoint &own = stream->captured;
    require(!capture.ended);
    require(!capture.invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    if (stream->type == Stream::Type::legacy)
        invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (own.capture && own.capture != point.capture) {
        own.capture->invalidated = true;
        invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    }
    if (!own.capture) {
        own.capture = point.capture;
        capture.streams.push_back(stream);
        state().graphs[capture.graph]->lanes.push_back(&stream->device);
    }
    for (const size_t node : point.nodes)
        if (!std::count(own.nodes.begin(), own.nodes.end(), node))
            own.nodes.push_back(node);
}

void invalidate(Capture &capture, CUresult result)
{
    capture.invalidated = true;
    throw Refusal{result};
}

void forbid_during_capture()
{
    const ThreadState &thread = this_thread();
    if (thread.capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return;
    for (const auto &capture : state().captures) {
        const bool forbids = capture->thread == thread.number
                                 ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                                 : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                       thread.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
        if (forbids)
            invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
}

Device &stall_device(const char *caller)
{
    Device &device = current_device();
    forbid_during_capture();
    wait_for_device(device, caller);
    return device;
}

void stall_for_mapping(const char *caller)
{
    if (settings().mapping_waits && this_thread().depth)
        wait_for_device(current_device(), caller);
}

void synchronize_device(Device &device, const char *caller)
{
    wait_for_device(device, caller);
    const Shown shown;
    device.finished_work.observe();
}

} // namespace simgpu
