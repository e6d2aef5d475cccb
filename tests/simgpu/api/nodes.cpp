/* Adding to a graph directly, and asking about its nodes. Only what may go beside a capture is
 * here: event records, host functions, edges and conditional nodes. */
#include "api/versions.h"
#include "stream.h"

#include <algorithm>

using namespace simgpu;

namespace {

CUgraphNode add_node(CUgraph handle, Node node, const CUgraphNode *dependencies, size_t count)
{
    Graph &graph = *state().graphs[handle];
    node.lane = no_lane;
    node.after = node_indices(handle, dependencies, count);
    graph.nodes.push_back(std::move(node));
    return node_handle(handle, graph.nodes.size() - 1);
}

Node &node_at(CUgraphNode handle)
{
    CUgraph graph = graph_of(handle);
    return state().graphs[graph]->nodes[node_indices(graph, &handle, 1)[0]];
}

/* Fills the caller's array as cuGraphGetNodes does. */
void list(const std::vector<CUgraphNode> &all, CUgraphNode *nodes, size_t *count)
{
    const size_t room = nodes ? output(count) : 0;
    for (size_t i = 0; i < room; i++)
        nodes[i] = i < all.size() ? all[i] : nullptr;
    output(count) = nodes ? std::min(room, all.size()) : all.size();
}

} // namespace

CUresult cuGraphGetNodes(CUgraph hGraph, CUgraphNode *nodes, size_t *numNodes)
{
    return call([&] {
        std::vector<CUgraphNode> all(state().graphs[hGraph]->nodes.size());
        for (size_t i = 0; i < all.size(); i++)
            all[i] = node_handle(hGraph, i);
        list(all, nodes, numNodes);
    });
}

CUresult cuGraphNodeGetType(CUgraphNode hNode, CUgraphNodeType *type)
{
    return call([&] { output(type) = type_of(node_at(hNode)); });
}

CUresult cuGraphAddEventRecordNode(CUgraphNode *phGraphNode, CUgraph hGraph,
                                   const CUgraphNode *dependencies, size_t numDependencies,
                                   CUevent event)
{
    return call([&] {
        Node node;
        node.records = state().events[event];
        require(phGraphNode);
        *phGraphNode = add_node(hGraph, std::move(node), dependencies, numDependencies);
    });
}

CUresult cuGraphAddHostNode(CUgraphNode *phGraphNode, CUgraph hGraph,
                            const CUgraphNode *dependencies, size_t numDependencies,
                            const CUDA_HOST_NODE_PARAMS *nodeParams)
{
    return call([&] {
        require(phGraphNode && nodeParams && nodeParams->fn);
        Node node;
        node.work.host_function = [given = *nodeParams] { given.fn(given.userData); };
        *phGraphNode = add_node(hGraph, std::move(node), dependencies, numDependencies);
    });
}

CUresult simgpu::add_dependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                  size_t count)
{
    return call([&] {
        require(count == 0 || (from && to));
        for (size_t i = 0; i < count; i++) {
            const size_t earlier = node_indices(graph, from + i, 1)[0];
            require(graph_of(to[i]) == graph && from[i] != to[i]);
            std::vector<size_t> &after = node_at(to[i]).after;
            require(!std::count(after.begin(), after.end(), earlier));
            after.push_back(earlier);
        }
    });
}

#if CUDA_VERSION >= 13000

CUresult cuGraphNodeGetDependentNodes(CUgraphNode hNode, CUgraphNode *dependentNodes,
                                      CUgraphEdgeData *edgeData, size_t *numDependentNodes)
{
    return call([&] {
        CUgraph graph = graph_of(hNode);
        const size_t index = node_indices(graph, &hNode, 1)[0];
        const std::vector<Node> &nodes = state().graphs[graph]->nodes;
        std::vector<CUgraphNode> later;
        require(!edgeData, CUDA_ERROR_NOT_SUPPORTED);
        for (size_t i = 0; i < nodes.size(); i++)
            if (std::count(nodes[i].after.begin(), nodes[i].after.end(), index))
                later.push_back(node_handle(graph, i));
        list(later, dependentNodes, numDependentNodes);
    });
}

/* No kernel can set a condition here, so the handle is just its default value, plus 1. */
CUresult cuGraphConditionalHandleCreate(CUgraphConditionalHandle *pHandle_out, CUgraph hGraph,
                                        CUcontext ctx, unsigned defaultLaunchValue, unsigned flags)
{
    return call([&] {
        state().graphs[hGraph];
        device_of(ctx);
        require(flags == CU_GRAPH_COND_ASSIGN_DEFAULT, CUDA_ERROR_NOT_SUPPORTED);
        output(pHandle_out) = defaultLaunchValue + 1ULL;
    });
}

CUresult cuGraphAddNode(CUgraphNode *phGraphNode, CUgraph hGraph, const CUgraphNode *dependencies,
                        const CUgraphEdgeData *dependencyData, size_t numDependencies,
                        CUgraphNodeParams *nodeParams)
{
    return call([&] {
        require(phGraphNode && nodeParams);
        CUDA_CONDITIONAL_NODE_PARAMS &conditional = nodeParams->conditional;
        require(!dependencyData && nodeParams->type == CU_GRAPH_NODE_TYPE_CONDITIONAL &&
                    conditional.type == CU_GRAPH_COND_TYPE_IF && conditional.size == 1,
                CUDA_ERROR_NOT_SUPPORTED);
        require(conditional.handle != 0);
        Node node;
        node.type = CU_GRAPH_NODE_TYPE_CONDITIONAL;
        node.body = std::make_shared<Body>(state().graphs.add(std::make_shared<Graph>()),
                                           conditional.handle > 1);
        conditional.phGraph_out = &node.body->graph;
        *phGraphNode = add_node(hGraph, std::move(node), dependencies, numDependencies);
    });
}

#endif
