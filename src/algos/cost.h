/* The cost model: an algorithm says what its busiest rank does, and the machine prices that. */
#ifndef RLX_ALGOS_COST_H
#define RLX_ALGOS_COST_H

#include "base/layout.h"
#include "base/link.h"

typedef enum { RLX_FABRIC_HOST, RLX_FABRIC_GPU_PEER, RLX_FABRIC_GPU_PINNED } rlx_fabric;

/* What all ranks know alike about one side, host or device. */
typedef struct {
    rlx_layout layout; /* borrows its tables */
    int crowding;      /* ranks that take turns on a core; 1 if each has its own */
    rlx_fabric fabric; /* the slowest kind of link inside a node */
    rlx_geometry geometry;
} rlx_topology;

/* One call's size, and the job's shape, as the algorithms' estimates want them. */
typedef struct {
    double bytes; /* in the larger buffer */
    double n, nodes, per_node;
} rlx_problem;

typedef struct {
    double hops;      /* links crossed one after the other */
    double net_hops;  /* those of them that lie between nodes */
    double hop_bytes; /* what each carries; a hop waits for at most one slice of it */
    double messages;  /* chunks that the busiest rank sends or receives */
    double bytes;     /* and their size together */
    double net_peers; /* ranks on other nodes that it exchanges them with */
    double net_bytes; /* through the busiest node's network port, in its busier direction */
    double reduced;   /* source bytes that the busiest rank reduces */
} rlx_load;

double rlx_cost_microseconds(const rlx_load *load, const rlx_topology *topology);

#endif
