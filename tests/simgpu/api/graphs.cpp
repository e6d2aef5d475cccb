/* Graphs, their replay, and the user objects that they keep alive. */
#include "settings.h"
#include "stream.h"

#include <algorithm>

namespace simgpu {

struct GraphExec {
    Graph graph;
    std::vector<std::shared_ptr<Queue>> lanes;
    OpPtr last_replay;
};

/* The references that the program holds, as opposed to graphs. */
struct UserReferences {
    std::shared_ptr<UserObject> object;
    unsigned count;
};

} // namespace simgpu

using namespace simgpu;

namespace {

/* What the caller has done so far happens before the objects' destructors. */
void publish_uses(const std::vector<std::shared_ptr<UserObject>> &objects)
{
    for (const auto &object : objects)
        object->uses->publish();
}

void drop_references(CUuserObject handle, unsigned count)
{
    const auto references = state().user_objects[handle];
    require(count > 0 && count <= references->count);
    {
        const Shown shown;
        references->object->uses->publish();
    }
    references->count -= count;
    if (references->count == 0)
        state().user_objects.remove(handle);
}

bool is_destroyed(const std::shared_ptr<Event> &event)
{
    const auto &live = state().events;
    return event && std::none_of(live.begin(), live.end(),
                                 [&](const auto &entry) { return entry.second == event; });
}

/* External events take effect here, in the host's order, as if each node were a call. */
OpPtr replay(GraphExec &exec, Stream &stream)
{
    const OpPtr begin = enqueue(stream, {}, {exec.last_replay});
    std::vector<OpPtr> ops;
    for (const Node &node : exec.graph.nodes) {
        std::vector<OpPtr> after = {begin};
        for (const size_t earlier : node.after)
            after.push_back(ops[earlier]);
        if (node.waits)
            after.push_back(node.waits->op);
        ops.push_back(submit(exec.lanes[node.lane], node.work, std::move(after)));
        if (node.records) {
            node.records->op = ops.back();
            node.records->captured = {};
        }
    }
    const auto keep_objects = [objects = exec.graph.objects] { publish_uses(objects); };
    return exec.last_replay = enqueue(stream, {nullptr, keep_objects, nullptr}, std::move(ops));
}

} // namespace

CUresult cuGraphGetNodes(CUgraph hGraph, CUgraphNode *nodes, size_t *numNodes)
{
    return call([&] {
        std::vector<Node> &all = state().graphs[hGraph]->nodes;
        const size_t room = nodes ? output(numNodes) : 0;
        for (size_t i = 0; i < room; i++)
            nodes[i] = i < all.size() ? reinterpret_cast<CUgraphNode>(&all[i]) : nullptr;
        output(numNodes) = nodes ? std::min(room, all.size()) : all.size();
    });
}

CUresult cuGraphDestroy(CUgraph hGraph)
{
    return call([&] {
        for (const auto &capture : state().captures)
            require(capture->graph != hGraph, CUDA_ERROR_ILLEGAL_STATE);
        const auto graph = state().graphs[hGraph];
        state().graphs.remove(hGraph);
        const Shown shown;
        publish_uses(graph->objects);
    });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *phGraphExec, CUgraph graph,
                                     unsigned long long /*flags*/)
{
    return call([&] {
        current_device();
        require(phGraphExec);
        const auto exec = std::make_shared<GraphExec>();
        exec->graph = *state().graphs[graph];
        for (Device *device : exec->graph.lanes)
            exec->lanes.push_back(std::make_shared<Queue>(*device));
        *phGraphExec = state().graph_execs.add(exec);
    });
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream)
{
    return call([&] {
        const auto exec = state().graph_execs[hGraphExec];
        const auto stream = find_stream(hStream);
        if (stream->captured.capture)
            invalidate(*stream->captured.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        for (const Node &node : exec->graph.nodes)
            if (is_destroyed(node.waits) || is_destroyed(node.records))
                die("cuGraphLaunch: a node's event has been destroyed");
        const OpPtr end = replay(*exec, *stream);
        if (settings().blocking_launches)
            wait_for(end, "cuGraphLaunch");
    });
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec)
{
    return call([&] {
        const auto exec = state().graph_execs[hGraphExec];
        state().graph_execs.remove(hGraphExec);
        const Shown shown;
        publish_uses(exec->graph.objects);
    });
}

CUresult cuUserObjectCreate(CUuserObject *object_out, void *ptr, CUhostFn destroy, unsigned count,
                            unsigned flags)
{
    return call([&] {
        require(object_out && destroy && count > 0 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
        *object_out = state().user_objects.add(std::make_shared<UserReferences>(
            UserReferences{std::make_shared<UserObject>(destroy, ptr), count}));
    });
}

CUresult cuUserObjectRetain(CUuserObject object, unsigned count)
{
    return call([&] { state().user_objects[object]->count += count; });
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned count)
{
    return call([&] { drop_references(object, count); });
}

CUresult cuGraphRetainUserObject(CUgraph graph_handle, CUuserObject object, unsigned count,
                                 unsigned flags)
{
    return call([&] {
        const auto graph = state().graphs[graph_handle];
        const auto held = state().user_objects[object]->object;
        require(count > 0 && flags <= CU_GRAPH_USER_OBJECT_MOVE);
        if (flags == CU_GRAPH_USER_OBJECT_MOVE)
            drop_references(object, count);
        graph->objects.push_back(held);
    });
}
