#include "algos/cost.h"

#include <math.h>

/* Microseconds, and bytes per microsecond. */
typedef struct {
    double start; /* for a call to begin at all */
    double latency, per_message;
    double bandwidth, reduce_rate;
} rates;

/* The host's are fitted to measurements. The others are typical of NVLink, PCIe 4 and TCP on a
 * 100 Gbit/s network, and have not been measured with rlx. */
static const rates fabrics[] = {
    [RLX_FABRIC_HOST] = {0.02, 0.07, 0.02, 40e3, 150e3},
    [RLX_FABRIC_GPU_PEER] = {3, 1.2, 0.3, 300e3, 1500e3},
    [RLX_FABRIC_GPU_PINNED] = {3, 3, 0.8, 24e3, 1500e3},
};
static const rates network = {.latency = 5, .per_message = 5, .bandwidth = 12e3};

/* For a waiting rank to hand its core to another. */
#define TURN_MICROSECONDS 1.5

/* The share of a port's bandwidth that is lost each time the flows that meet there double. */
#define CONGESTION 0.1

rlx_problem rlx_problem_make(const rlx_layout *layout, uint64_t bytes)
{
    bool in_runs = true;
    for (int node = 0; node < layout->nodes && in_runs; node++) {
        const int last = layout->first[node + 1] - 1;
        in_runs = layout->order[last] == last;
    }
    return (rlx_problem){(double)bytes,  layout->nranks, layout->nodes,
                         layout->fewest, layout->most,   in_runs};
}

/* Exact where the widest cuts fall between nodes. Where they split nodes, that adds about one, and
 * where a node's ranks are scattered, any cut may cross. */
double rlx_cuts_between_nodes(rlx_problem p)
{
    const double all = ceil(log2(p.n)), widest = ceil(log2(p.nodes));
    const bool aligned = p.fewest == p.most && exp2(widest) == p.nodes;
    return p.in_runs ? fmin(all, widest + !aligned) : all;
}

/* What lies between nodes adds to a rank's own work, as the rank or its proxy has to drive it. */
static double network_microseconds(const rlx_load *load, const rlx_geometry *g, double slice)
{
    /* Every slice is a message. A hop's latency is mostly the cost of its message at both ends, so
     * the two overlap. */
    const double message_bytes = load->all_pairs ? g->spread_bytes : g->slot_bytes[RLX_LINK_MAIN];
    const double messages = load->net_messages * fmax(1, load->hop_bytes / message_bytes);
    const double fixed = fmax(load->net_hops * network.latency, messages * network.per_message);
    const double fill = load->in_step ? 0 : fmax(0, load->net_hops - 1) * slice;
    const double stream = load->net_bytes * (1 + CONGESTION * log2(fmax(1, load->net_peers)));
    return fixed + (fill + stream) / network.bandwidth;
}

double rlx_cost_microseconds(const rlx_load *load, const rlx_topology *topology)
{
    const rates *local = &fabrics[topology->fabric];
    const rlx_geometry *g = &topology->geometry;
    const double crowding = topology->crowding;
    const double slice = fmin(load->hop_bytes, (double)g->slot_bytes[RLX_LINK_MAIN] * g->channels);

    /* The first hop's bytes are part of the work below; each further one delays it by a slice. */
    const double local_hops = load->hops - load->net_hops;
    const double fill = local_hops * (local->latency + (crowding - 1) * TURN_MICROSECONDS) +
                        fmax(0, local_hops - 1) * slice / local->bandwidth;
    const double work =
        crowding * (load->messages * local->per_message + load->bytes / local->bandwidth +
                    load->reduced / local->reduce_rate);
    return local->start + fill + work + network_microseconds(load, g, slice);
}
