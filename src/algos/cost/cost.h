/* The cost model: an algorithm says what its busiest rank does, how long its longest path is and
 * what all ranks send together, and the machine prices that. The planner and the simulator call
 * these pure functions. */
#pragma once

#include "algos/cost/rates.h"
#include "base/layout.h"
#include "base/link.h"

typedef enum {
    RLX_FABRIC_HOST,
    RLX_FABRIC_GPU_PEER,
    RLX_FABRIC_GPU_PINNED,
    RLX_FABRICS
} rlx_fabric;

#define RLX_NETWORK_NAME 32

/* What all ranks know alike about one path, host or device. */
typedef struct {
    rlx_layout layout; /* a shallow copy */
    int crowding;      /* ranks that take turns on a core; 1 if each has its own */
    rlx_fabric fabric; /* the slowest kind of link inside a node */
    rlx_geometry geometry;
    bool has_gpudirect; /* the network reads and writes GPU memory itself */
    bool one_machine;   /* all nodes are on one, as containers may be, and share its cores */
    char network[RLX_NETWORK_NAME];
    double eager_bytes;            /* the network's rendezvous threshold; 0 for none */
    rlxRates_t measured;           /* 0 where the built-in rate holds */
    const struct rlx_tuned *tuned; /* a tuning file's choices, or NULL */
} rlx_topology;

rlxRates_t rlx_cost_rates(const rlx_topology *topology);

typedef struct {
    double message, byte; /* of a rank's own time, at each end */
    double latency;
} rlx_link_prices;

/* The rates, as the microseconds that each thing costs on a topology. */
typedef struct {
    double call, reduced_byte, port_byte;
    rlx_link_prices local, network;
    double eager_bytes; /* a larger message between nodes goes by rendezvous */
} rlx_prices;

rlx_prices rlx_cost_prices(const rlx_topology *topology);

/* The messages that carry one slice between nodes. */
static inline double rlx_cost_trips(const rlx_prices *prices, double bytes)
{
    return bytes < prices->eager_bytes ? 1 : 3;
}

/* One call's size, and the job's shape, as the algorithms' estimates want them. */
typedef struct {
    double bytes; /* in the larger buffer */
    const rlx_layout *layout;
    double n, nodes;
    double remote;       /* the mean count of ranks that are on another node than a given one */
    double fewest, most; /* ranks on one node */
    bool in_runs;        /* each node's ranks are neighbours */
    bool aligned;        /* and the widest splits of halves.h fall between nodes */
    bool cabled;         /* as in rlx_wiring */
} rlx_problem;

rlx_problem rlx_problem_make(const rlx_layout *layout, uint64_t bytes);

/* The hops between nodes on a path through the splits of halves.h, which go by rank alone. */
double rlx_splits_between_nodes(rlx_problem p);

typedef struct {
    double chunks, bytes;
} rlx_sends;

static inline rlx_sends rlx_sends_of(double chunks, double each)
{
    return (rlx_sends){chunks, chunks * each};
}

typedef struct {
    double hops;         /* links crossed one after the other */
    double net_hops;     /* those of them that lie between nodes */
    double hop_bytes;    /* what each carries; a hop waits for at most one slice of it */
    double widest;       /* where hops differ in what they carry, the most */
    double messages;     /* chunks that the busiest rank sends or receives */
    double bytes;        /* and their size together */
    double near_bytes;   /* of those, what is known to stay within a last-level cache */
    double peers;        /* on its node, that it sends to or else receives from; 0 counts as 1 */
    double net_messages; /* the most that one rank sends to and receives from other nodes */
    double net_peers;    /* nodes that the busiest one sends to at once */
    double net_bytes;    /* through the busiest node's network port, in its busier direction */
    double cable_bytes;  /* if only neighbouring nodes talk, the most from one to the other */
    double reduced;      /* source bytes that the busiest rank reduces */
    /* Further chunks that a rank on the longest path handles before it passes one on, for each hop
     * inside a node and for each between nodes. */
    double fan, net_fan;
    rlx_sends all, all_net; /* by all ranks together, and those of them between nodes */
    double in_step; /* if all ranks are busy from the start, the chunks that one link carries */
    bool in_ring;   /* inside a node, only neighbours in the ring talk */
    bool in_line;   /* of those neighbours, the last node and the first do not talk */
    bool twins;     /* it uses the twin links, whose slots may be smaller */
    bool all_pairs; /* it builds RLX_SCHEDULE_ALL_PAIRS */
} rlx_load;

double rlx_cost_microseconds(const rlx_load *load, const rlx_topology *topology);

/* The same for a dedicated kernel, which sends packets or else bulk. `bytes` are the message's. */
double rlx_cost_dedicated(const rlx_load *load, const rlx_topology *topology, bool packets,
                          double bytes);
