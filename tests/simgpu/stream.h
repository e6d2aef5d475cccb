/* Where work given to a stream goes: into its queue, or into the graph that it is capturing. */
#ifndef RLX_SIMGPU_STREAM_H
#define RLX_SIMGPU_STREAM_H

#include "state.h"

namespace simgpu {

/* Runs its destructor, on another thread, once nothing refers to it. */
struct UserObject : Immovable {
    UserObject(CUhostFn function, void *argument) : destroy(function), data(argument) {}
    ~UserObject();

    CUhostFn destroy;
    void *data;
    std::shared_ptr<Order> uses = std::make_shared<Order>();
};

/* The graph that a conditional node owns. */
struct Body : Immovable {
    Body(CUgraph owned, bool is_taken) : graph(owned), taken(is_taken) {}
    ~Body() { state().graphs.erase(graph); }

    CUgraph graph;
    bool taken;
};

constexpr size_t no_lane = SIZE_MAX;

struct Node {
    Work work = {};
    std::vector<size_t> after = {};
    size_t lane = no_lane; /* which of the captured streams it came from, if any */
    std::shared_ptr<Event> waits = {}, records = {}; /* for an external event's node */
    CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY; /* where the fields above do not tell */
    std::function<void()> at_launch = {};            /* runs within cuGraphLaunch */
    std::shared_ptr<Body> body = {};
};

/* A memset counts as a copy. */
CUgraphNodeType type_of(const Node &node);

/* A node's handle holds its graph's and its index there. */
CUgraphNode node_handle(CUgraph graph, size_t index);
CUgraph graph_of(CUgraphNode node);
/* Refuses duplicates, and nodes of another graph. */
std::vector<size_t> node_indices(CUgraph graph, const CUgraphNode *nodes, size_t count);

struct Graph {
    std::vector<Node> nodes;
    std::vector<Device *> lanes;
    std::vector<std::shared_ptr<UserObject>> objects;
};

struct Capture {
    uint64_t id;
    CUstreamCaptureMode mode;
    uint64_t thread;
    CUgraph graph;
    std::vector<std::shared_ptr<Stream>> streams; /* by lane; the first began it */
    size_t first_lane = 0; /* the graph's earlier lanes are from other captures */
    bool owns_graph = true;
    bool invalidated = false, ended = false;
};

CUstream create_stream(Device &device, Stream::Type type);
/* Also takes the names of the default streams. */
std::shared_ptr<Stream> find_stream(CUstream handle);

/* Returns null if the work was captured. */
OpPtr enqueue(Stream &stream, Work work, std::vector<OpPtr> after = {});

/* The ops that the stream's next one must follow, by the rules of the legacy stream. */
std::vector<OpPtr> implicit_dependencies(Stream &stream);

/* The capture that makes it illegal to use `stream`, if that is a legacy stream. */
Capture *capture_blocking(const Stream &stream);

void capture_node(Stream &stream, Node node);
void join_capture(const std::shared_ptr<Stream> &stream, const CapturePoint &point);

/* Fails the call, and the capture with it. */
[[noreturn]] void invalidate(Capture &capture, CUresult result);

/* For a call that a capture's mode may forbid, whichever stream it concerns. */
void forbid_during_capture();

/* For a call that may wait for every kernel of the current device: here it always does. */
Device &stall_device(const char *caller);

/* For a call that maps or unmaps memory, which waits for them with SIMGPU_MAPPING_WAITS. */
void stall_for_mapping(const char *caller);

/* Waits for the device's work, and makes its effects visible. */
void synchronize_device(Device &device, const char *caller);

} // namespace simgpu

#endif
