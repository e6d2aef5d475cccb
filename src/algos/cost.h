/* The cost model: an algorithm says what its busiest rank does, and the machine prices that. */
#ifndef RLX_ALGOS_COST_H
#define RLX_ALGOS_COST_H

#include "algos/rates.h"
#include "base/layout.h"
#include "base/link.h"

typedef enum { RLX_FABRIC_HOST, RLX_FABRIC_GPU_PEER, RLX_FABRIC_GPU_PINNED } rlx_fabric;

#define RLX_NETWORK_NAME 32

/* What all ranks know alike about one side, host or device. */
typedef struct {
    rlx_layout layout; /* borrows its tables */
    int crowding;      /* ranks that take turns on a core; 1 if each has its own */
    rlx_fabric fabric; /* the slowest kind of link inside a node */
    rlx_geometry geometry;
    char network[RLX_NETWORK_NAME];
    rlxRates_t measured;           /* 0 where the built-in rate holds */
    const struct rlx_tuned *tuned; /* a tuning file's choices, or NULL */
} rlx_topology;

rlxRates_t rlx_cost_rates(const rlx_topology *topology);

typedef struct {
    double message, byte; /* of a rank's own time, at each end */
    double latency;
} rlx_link_prices;

/* The rates in microseconds, as a rank meets them when it has to share its core. */
typedef struct {
    double call, reduced_byte, port_byte;
    rlx_link_prices local, network;
} rlx_prices;

rlx_prices rlx_cost_prices(const rlx_topology *topology);

/* One call's size, and the job's shape, as the algorithms' estimates want them. */
typedef struct {
    double bytes; /* in the larger buffer */
    double n, nodes;
    double fewest, most; /* ranks on one node */
    bool in_runs;        /* each node's ranks are neighbours */
} rlx_problem;

rlx_problem rlx_problem_make(const rlx_layout *layout, uint64_t bytes);

/* The hops between nodes on a path through the cuts of halves.h, which go by rank alone. */
double rlx_cuts_between_nodes(rlx_problem p);

typedef struct {
    double hops;         /* links crossed one after the other */
    double net_hops;     /* those of them that lie between nodes */
    double hop_bytes;    /* what each carries; a hop waits for at most one slice of it */
    double messages;     /* chunks that the busiest rank sends or receives */
    double bytes;        /* and their size together */
    double net_messages; /* the most that one rank sends to and receives from other nodes */
    double net_peers;    /* nodes that the busiest one sends to at once */
    double net_bytes;    /* through the busiest node's network port, in its busier direction */
    double reduced;      /* source bytes that the busiest rank reduces */
    bool in_step;   /* all ports are busy from the start, so hops between nodes wait for no slice */
    bool all_pairs; /* it builds RLX_SCHEDULE_ALL_PAIRS */
} rlx_load;

double rlx_cost_microseconds(const rlx_load *load, const rlx_topology *topology);

#endif
