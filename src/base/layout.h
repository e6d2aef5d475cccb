/* Which ranks share a node. Init builds a layout and never changes it, so any thread may read it
 * without a lock. Algorithms, the cost model and the transports do. */
#pragma once

#include "base/util.h"

#include <rlx/rlx.h>

/* The rates between nodes that init has measured, in GB/s for each direction. */
typedef struct {
    bool cabled;    /* each node has a cable to the next that is faster than the common network */
    double common;  /* of a node's port; 0 if it is fast. With cables: to all but the neighbours */
    double line;    /* of the slowest of those cables */
    double closing; /* from the last node to the first; at most `line` */
} rlx_wiring;

typedef enum { RLX_WIRE_UNKNOWN, RLX_WIRE_NVLINK, RLX_WIRE_PCIE, RLX_WIRE_HOST } rlx_gpu_wire;

typedef struct {
    rlx_gpu_wire kind;
    double rate; /* GB/s for each direction, of NVLink or PCIe */
} rlx_gpu_wire_rate;

/* The slowest links between a node's GPUs: of the neighbours in a ring, and of any two. */
typedef struct {
    rlx_gpu_wire_rate ring, any;
} rlx_gpu_wiring;

/* What a rank shares with others on its node: its last-level cache, and then the two parts of the
 * machine around that, such as a NUMA node and a socket. Only equality matters. */
#define RLX_DOMAINS 3
typedef int rlx_domains[RLX_DOMAINS];

/* Nodes are numbered in the order of their lowest ranks, unless they were renumbered. */
typedef struct {
    int nranks, nodes;
    int fewest, most;     /* ranks on one node */
    bool in_runs;         /* each node has a range of rank numbers */
    int *node_of;         /* by rank */
    int *order;           /* the ranks, node by node; rising within each, unless it was reordered */
    int *position;        /* by rank: its index in `order` */
    int *first;           /* by node: where it starts in `order`; one more entry ends the last */
    rlx_domains *domains; /* by rank; all equal unless they were set */
    bool has_several_caches; /* on some node */
    rlx_wiring wiring;
    rlx_gpu_wiring gpus;
} rlx_layout;

/* Ranks with equal `keys` share a node. A layout of all zeros may be freed. */
rlxResult_t rlx_layout_make(rlx_layout *layout, int nranks, const uint64_t *keys);

/* Neighbouring ranks share a node. */
rlxResult_t rlx_layout_make_even(rlx_layout *layout, int nodes, int ranks_per_node);

/* The same nodes, with each one's ranks in the order of `keys`, and then of rank. */
rlxResult_t rlx_layout_reorder(rlx_layout *layout, const rlx_layout *from, const uint32_t *keys);

/* `by_rank` is for ranks that are in the order of their domains already. */
void rlx_layout_set_domains(rlx_layout *layout, const rlx_domains *by_rank);

/* Gives node `nodes[i]` the number i. */
rlxResult_t rlx_layout_renumber(rlx_layout *layout, const int *nodes);

void rlx_layout_free(rlx_layout *layout);

static inline int rlx_layout_size(const rlx_layout *l, int node)
{
    return l->first[node + 1] - l->first[node];
}

/* The rank that is number `local` on `node`. */
static inline int rlx_layout_rank(const rlx_layout *l, int node, int local)
{
    return l->order[l->first[node] + local];
}

static inline int rlx_layout_local(const rlx_layout *l, int rank)
{
    return l->position[rank] - l->first[l->node_of[rank]];
}

static inline bool rlx_layout_together(const rlx_layout *l, int a, int b)
{
    return l->node_of[a] == l->node_of[b];
}
