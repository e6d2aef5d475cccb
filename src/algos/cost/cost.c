#include "algos/cost/cost.h"

#include "base/gpu_link.h"

#include <math.h>

/* The host's own are fitted to measurements. The others are typical of NVLink, of PCIe 4, and of
 * TCP at 25 Gbit/s from a CPU and 100 Gbit/s from a node of GPUs. They have not been measured. */
static const rlxRates_t built_in[] = {
    [RLX_FABRIC_HOST] = {sizeof(rlxRates_t), 0.05, 150, {0.25, 0.13, 8}, {2, 5, 3}},
    [RLX_FABRIC_GPU_PEER] = {sizeof(rlxRates_t), 3, 1500, {1.2, 0.3, 300}, {2, 5, 12}},
    [RLX_FABRIC_GPU_PINNED] = {sizeof(rlxRates_t), 3, 1500, {3, 0.8, 24}, {2, 5, 12}},
};

/* Between the nodes of one machine; fitted to TCP over virtual Ethernet. */
static const rlxLinkRates_t loopback = {2.3, 8, 1.2};

/* A network card that reaches the GPU is no longer held back by two more crossings of the bus. This
 * is typical of 200 Gbit/s, and has not been measured either. */
static const rlxLinkRates_t gpudirect = {2, 5, 24};

/* Kernels are taken to get three quarters of a link's two directions, and no more than the built-in
 * rate. PCIe has about the latency of pinned memory's one crossing. */
static rlxLinkRates_t between_gpus(rlx_gpu_wire_rate wire, rlxLinkRates_t otherwise)
{
    rlxLinkRates_t rates = built_in[RLX_FABRIC_GPU_PEER].local;
    rates.bandwidth = fmin(rates.bandwidth, 1.5 * wire.rate);
    if (wire.kind == RLX_WIRE_PCIE)
        return (rlxLinkRates_t){2, 0.6, rates.bandwidth};
    return wire.kind == RLX_WIRE_NVLINK ? rates : otherwise;
}

static rlxRates_t without_wiring(const rlx_topology *topology)
{
    rlxRates_t rates = built_in[topology->fabric];
    rates.local = between_gpus(topology->layout.gpus.any, rates.local);
    if (topology->has_gpudirect)
        rates.network = gpudirect;
    if (topology->one_machine)
        rates.network = loopback;
    rlx_rates_override(&rates, &topology->measured);
    return rates;
}

/* The bandwidth between nodes that init has measured, or 0. A tuning file's comes first, but knows
 * nothing of cables. */
static double wire_bandwidth(const rlx_topology *topology)
{
    const rlx_wiring *w = &topology->layout.wiring;
    return w->cabled ? w->line : topology->measured.network.bandwidth > 0 ? 0 : w->common;
}

rlxRates_t rlx_cost_rates(const rlx_topology *topology)
{
    rlxRates_t rates = without_wiring(topology);
    if (wire_bandwidth(topology) > 0)
        rates.network.bandwidth = wire_bandwidth(topology);
    return rates;
}

/* The time that a waiting rank takes to hand its core to another, and the same if it has to poll
 * the network first. */
#define SWITCH_MICROSECONDS 2.1
#define NET_SWITCH_MICROSECONDS 3

/* The share of a port's bandwidth that is lost each time the flows that meet there double. */
#define CONGESTION 0.1

/* The share that a CPU loses each time the links that it streams through double, since each link's
 * slots take their own room in its caches. A few ranks that all exchange use swap buffers instead.
 */
#define SCATTER 0.08

/* What a byte costs more if it comes from a core with another last-level cache; measured between
 * AMD's chiplets. */
#define OTHER_CACHE 0.8

/* The share that a rank loses for each connection beyond a few, where all pairs exchange. */
#define CONNECTIONS 0.15
#define FEW_LINKS 4

/* The same for the peers to which a GPU talks at once over PCIe. */
#define PCIE_CONGESTION 0.25

/* None of these gets worse beyond this many. */
#define MANY_LINKS 8

/* A latency that was measured on shared cores includes some context switches already. */
static double with_switches(double latency, double measured, double switches)
{
    return measured > 0 ? fmax(latency, switches) : latency + switches;
}

/* Between the nodes of one machine the ranks copy every byte themselves, and there is no port
 * unless init has found a slow one. */
rlx_prices rlx_cost_prices(const rlx_topology *topology)
{
    const rlxRates_t r = without_wiring(topology);
    const double wire = wire_bandwidth(topology);
    const rlxRates_t *measured = &topology->measured;
    const double byte = 1e-3 / r.local.bandwidth, net_byte = 1e-3 / r.network.bandwidth;
    const double switches =
        (topology->crowding - 1) *
        (topology->layout.nodes > 1 ? NET_SWITCH_MICROSECONDS : SWITCH_MICROSECONDS);
    return (rlx_prices){
        .call = r.call,
        .reduced_byte = 1e-3 / r.reduce,
        .port_byte = wire > 0                ? 1e-3 / wire
                     : topology->one_machine ? 0
                                             : net_byte,
        .local = {r.local.overhead, byte,
                  with_switches(r.local.latency, measured->local.latency, switches)},
        .network = {r.network.overhead,
                    topology->one_machine ? net_byte / 2 : fmin(byte, net_byte / 2),
                    with_switches(r.network.latency, measured->network.latency, switches)},
        .eager_bytes = topology->has_gpudirect     ? RLX_MOST_PINNED_SLICE + 1
                       : topology->eager_bytes > 0 ? topology->eager_bytes
                                                   : INFINITY,
    };
}

static double slowed(double share, double links)
{
    return 1 + share * log2(fmin(fmax(1, links), MANY_LINKS));
}

/* A ring may keep to faster links than other pairs have. Over PCIe, the flows to several peers meet
 * in the bridges. */
static rlx_prices price_for(const rlx_load *load, const rlx_topology *topology)
{
    const rlx_gpu_wiring *gpus = &topology->layout.gpus;
    rlx_prices prices = rlx_cost_prices(topology);
    const rlxLinkRates_t ring = between_gpus(gpus->ring, (rlxLinkRates_t){0});
    if (load->in_ring && ring.bandwidth > 0 && topology->measured.local.bandwidth == 0)
        prices.local = (rlx_link_prices){ring.overhead, 1e-3 / ring.bandwidth, ring.latency};
    else if (gpus->any.kind == RLX_WIRE_PCIE)
        prices.local.byte *= slowed(PCIE_CONGESTION, load->peers);
    return prices;
}

/* Whether so many `splits` leave each part of a run of ranks inside one node. */
static bool parts_nodes(const rlx_layout *layout, int first, int count, int splits)
{
    const int lower = (count + 1) / 2;
    return rlx_layout_together(layout, first, first + count - 1) ||
           (splits > 0 && parts_nodes(layout, first, lower, splits - 1) &&
            parts_nodes(layout, first + lower, count - lower, splits - 1));
}

rlx_problem rlx_problem_make(const rlx_layout *layout, uint64_t bytes)
{
    const bool aligned =
        layout->in_runs && parts_nodes(layout, 0, layout->nranks, (int)ceil(log2(layout->nodes)));
    double together = 0;
    for (int node = 0; node < layout->nodes; node++)
        together += (double)rlx_layout_size(layout, node) * rlx_layout_size(layout, node);
    return (rlx_problem){.bytes = (double)bytes,
                         .layout = layout,
                         .n = layout->nranks,
                         .nodes = layout->nodes,
                         .remote = layout->nranks - together / layout->nranks,
                         .fewest = layout->fewest,
                         .most = layout->most,
                         .in_runs = layout->in_runs,
                         .aligned = aligned,
                         .cabled = layout->wiring.cabled};
}

/* Exact where the widest splits fall between nodes. Where they divide nodes, that adds about one,
 * and where a node's ranks are scattered, any split may cross. */
double rlx_splits_between_nodes(rlx_problem p)
{
    const double all = ceil(log2(p.n)), widest = ceil(log2(p.nodes));
    return p.in_runs ? fmin(all, widest + !p.aligned) : all;
}

/* Two limits that hold at once. Neither hides the other completely. */
static double overlap(double a, double b) { return sqrt(a * a + b * b); }

/* One kind of link, as a call meets it. */
typedef struct {
    double slices;       /* in a chunk */
    double message, end; /* for one slice at one end: its overhead, and that with its copy */
    double port, latency;
} crossing;

typedef struct {
    const rlx_load *load;
    const rlx_topology *topology;
    rlx_prices prices;
    crossing near, far;
    double net_chunk; /* the mean size of a chunk between nodes */
} estimate;

static crossing cross(const estimate *e, bool remote)
{
    const rlx_geometry *g = &e->topology->geometry;
    const rlx_link_prices *link = remote ? &e->prices.network : &e->prices.local;
    const double slot = e->load->all_pairs
                            ? g->spread_bytes
                            : g->slot_bytes[e->load->twins ? RLX_LINK_TWIN : RLX_LINK_MAIN];
    const double chunk = remote ? e->net_chunk : e->load->hop_bytes;
    const double slices = fmax(1, chunk / (slot * g->channels)), bytes = chunk / slices;
    const double widest = fmax(bytes, e->load->widest);
    const double trips =
        remote ? (rlx_cost_trips(&e->prices, bytes) + rlx_cost_trips(&e->prices, widest)) / 2 : 1;
    return (crossing){slices, trips * link->message, trips * link->message + bytes * link->byte,
                      remote ? bytes * e->prices.port_byte : 0, trips * link->latency};
}

/* The time that ranks spend at one end of so many chunks. */
static double handling(const estimate *e, rlx_sends all, double net_chunks, double strain)
{
    const bool swaps =
        e->load->all_pairs && e->topology->layout.nodes == 1 && e->load->peers < MANY_LINKS;
    const double links = e->topology->fabric == RLX_FABRIC_HOST && !swaps ? e->load->peers : 1;
    const double byte = e->prices.local.byte * slowed(SCATTER, links);
    return fmax(0, all.chunks - net_chunks) * e->near.slices * e->near.message +
           fmax(0, all.bytes - net_chunks * e->net_chunk) * byte +
           net_chunks * e->far.slices * e->far.end * strain;
}

static double busiest_rank(const estimate *e)
{
    const rlx_load *load = e->load;
    const double connections = load->all_pairs ? fmin(load->net_peers, MANY_LINKS) : 0;
    const double strain = 1 + CONNECTIONS * fmax(0, connections - FEW_LINKS);
    const double far_bytes =
        e->topology->layout.has_several_caches ? load->bytes - load->near_bytes : 0;
    return handling(e, (rlx_sends){load->messages, load->bytes}, load->net_messages, strain) +
           far_bytes * OTHER_CACHE * e->prices.local.byte + load->reduced * e->prices.reduced_byte;
}

/* Where ranks take turns on the cores, all their work counts, and not only the busiest one's. */
static double all_cores(const estimate *e)
{
    const rlx_load *load = e->load;
    const rlx_topology *t = e->topology;
    const double reduced = load->reduced * load->all.bytes / fmax(1, load->bytes);
    const double work =
        2 * (handling(e, load->all, load->all_net.chunks, 1) + reduced * e->prices.reduced_byte);
    return t->crowding > 1 ? work * t->crowding / t->layout.nranks : 0;
}

/* Of the slowest hop that a load takes between cabled nodes. */
static double cabled_bandwidth(const rlx_load *load, const rlx_layout *layout)
{
    const rlx_wiring *w = &layout->wiring;
    if (load->in_line)
        return w->line;
    return load->cable_bytes > 0 || layout->nodes == 3 ? w->closing : fmin(w->closing, w->common);
}

/* Each cable has ports of its own, and a node's other peers share its port on the common network.
 */
static double busiest_port(const estimate *e)
{
    const rlx_load *load = e->load;
    const rlx_layout *layout = &e->topology->layout;
    if (!layout->wiring.cabled)
        return load->net_bytes * e->prices.port_byte * slowed(CONGESTION, load->net_peers);
    if (load->cable_bytes > 0)
        return load->cable_bytes * e->prices.port_byte;
    const double others = fmin(load->net_peers, layout->nodes - 3);
    return load->net_bytes / fmax(1, load->net_peers) * 1e-3 *
           fmax(1 / layout->wiring.closing, others / layout->wiring.common);
}

/* A link passes only as many slices in a round trip as it has slots. */
static double fullest_link(const estimate *e)
{
    const rlx_load *load = e->load;
    const crossing *c = load->net_hops > 0 ? &e->far : &e->near;
    const double chunks = fmax(1, load->in_step);
    return (chunks * c->slices - 1) * (2 * c->latency + 2 * c->end + c->port) /
           e->topology->geometry.depth;
}

double rlx_cost_microseconds(const rlx_load *load, const rlx_topology *topology)
{
    estimate e = {load, topology, price_for(load, topology),
                  .net_chunk = load->all_net.bytes / fmax(1, load->all_net.chunks)};
    if (topology->layout.wiring.cabled)
        e.prices.port_byte = 1e-3 / cabled_bandwidth(load, &topology->layout);
    e.near = cross(&e, false);
    e.far = cross(&e, true);

    /* One slice's way along the longest path: what it waits, and what is done to it. */
    const double local_hops = load->hops - load->net_hops;
    const double waits = local_hops * e.near.latency + load->net_hops * e.far.latency;
    const double passing =
        (2 + load->fan) * local_hops * e.near.end +
        load->net_hops * ((2 + load->net_fan) * e.far.end + (1 + load->net_fan) * e.far.port);
    const double rank = fmax(busiest_rank(&e), fullest_link(&e));
    const double shared = overlap(all_cores(&e), busiest_port(&e));

    /* In step, the path is part of every rank's work. A pipeline has to fill first. */
    if (load->in_step > 0)
        return e.prices.call + overlap(fmax(rank + waits / load->hops, waits + passing), shared);
    const double stream = overlap(rank, shared), first = stream / e.near.slices;
    return e.prices.call + waits + stream - first +
           (load->all_pairs ? first : overlap(first, passing));
}

/* A dedicated kernel talks to all peers at once, in both directions, so only the hops and one
 * direction's bytes count, unless PCIe's rate for both is the limit. Packets are twice their data,
 * and bulk waits for a fence on each hop.
 *
 * With multicast, a GPU's link carries the message and one chunk. Plans do not know the buffers, so
 * they count on that where it is less. */
double rlx_cost_dedicated(const rlx_load *load, const rlx_topology *topology, bool packets,
                          double bytes)
{
    const rlx_prices prices = price_for(load, topology);
    const double hop = prices.local.latency + (packets ? 0 : prices.local.message);
    double moved = load->bytes / (topology->layout.gpus.any.kind == RLX_WIRE_PCIE ? 1 : 2);
    if (!packets && topology->geometry.has_multicast)
        moved = fmin(moved, bytes + bytes / topology->layout.nranks);
    return prices.call + load->hops * hop + moved * (1 + packets) * prices.local.byte;
}
