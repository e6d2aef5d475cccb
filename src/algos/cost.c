#include "algos/cost.h"

#include <math.h>

/* The host's are fitted to measurements. The others are typical of NVLink, PCIe 4 and TCP on a
 * 100 Gbit/s network, and have not been measured with rlx. */
static const rlxRates_t built_in[] = {
    [RLX_FABRIC_HOST] = {0.02, 150, {0.07, 0.02, 40}, {5, 5, 12}},
    [RLX_FABRIC_GPU_PEER] = {3, 1500, {1.2, 0.3, 300}, {5, 5, 12}},
    [RLX_FABRIC_GPU_PINNED] = {3, 1500, {3, 0.8, 24}, {5, 5, 12}},
};

rlxRates_t rlx_cost_rates(const rlx_topology *topology)
{
    rlxRates_t rates = built_in[topology->fabric];
    rlx_rates_override(&rates, &topology->measured);
    return rates;
}

/* For a waiting rank to hand its core to another. */
#define TURN_MICROSECONDS 1.5

/* The share of a port's bandwidth that is lost each time the flows that meet there double. */
#define CONGESTION 0.1

rlx_prices rlx_cost_prices(const rlx_topology *topology)
{
    const rlxRates_t r = rlx_cost_rates(topology);
    const double crowding = topology->crowding, turns = (crowding - 1) * TURN_MICROSECONDS;
    const double byte = crowding * 1e-3 / r.local.bandwidth;
    return (rlx_prices){
        .call = r.call,
        .reduced_byte = crowding * 1e-3 / r.reduce,
        .port_byte = 1e-3 / r.network.bandwidth,
        .local = {crowding * r.local.overhead, byte, r.local.latency + turns},
        .network = {crowding * r.network.overhead, byte, r.network.latency + turns},
    };
}

rlx_problem rlx_problem_make(const rlx_layout *layout, uint64_t bytes)
{
    return (rlx_problem){(double)bytes,  layout->nranks, layout->nodes,
                         layout->fewest, layout->most,   layout->in_runs};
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
static double network_microseconds(const rlx_load *load, const rlx_geometry *g,
                                   rlxLinkRates_t network, double slice)
{
    /* Every slice is a message. A hop's latency is mostly the cost of its message at both ends, so
     * the two overlap. */
    const double message_bytes = load->all_pairs ? g->spread_bytes : g->slot_bytes[RLX_LINK_MAIN];
    const double messages = load->net_messages * fmax(1, load->hop_bytes / message_bytes);
    const double fixed = fmax(load->net_hops * network.latency, messages * network.overhead);
    const double fill = load->in_step ? 0 : fmax(0, load->net_hops - 1) * slice;
    const double stream = load->net_bytes * (1 + CONGESTION * log2(fmax(1, load->net_peers)));
    return fixed + (fill + stream) / (1e3 * network.bandwidth);
}

double rlx_cost_microseconds(const rlx_load *load, const rlx_topology *topology)
{
    const rlxRates_t r = rlx_cost_rates(topology);
    const rlx_geometry *g = &topology->geometry;
    const double crowding = topology->crowding;
    const double slice = fmin(load->hop_bytes, (double)g->slot_bytes[RLX_LINK_MAIN] * g->channels);

    /* The first hop's bytes are part of the work below; each further one delays it by a slice. */
    const double local_hops = load->hops - load->net_hops;
    const double fill = local_hops * (r.local.latency + (crowding - 1) * TURN_MICROSECONDS) +
                        fmax(0, local_hops - 1) * slice / (1e3 * r.local.bandwidth);
    const double work =
        crowding * (load->messages * r.local.overhead + load->bytes / (1e3 * r.local.bandwidth) +
                    load->reduced / (1e3 * r.reduce));
    return r.call + fill + work + network_microseconds(load, g, r.network, slice);
}
