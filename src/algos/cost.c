#include "algos/cost.h"

#include <math.h>

/* Microseconds, and bytes per microsecond. */
typedef struct {
    double start; /* for a call to begin at all */
    double latency, per_message;
    double bandwidth, reduce_rate;
} rates;

/* The host's are fitted to measurements. The others are typical of NVLink, PCIe 4 and a
 * 100 Gbit/s network, and have not been measured with rlx. */
static const rates fabrics[] = {
    [RLX_FABRIC_HOST] = {0.02, 0.07, 0.02, 40e3, 150e3},
    [RLX_FABRIC_GPU_PEER] = {3, 1.2, 0.3, 300e3, 1500e3},
    [RLX_FABRIC_GPU_PINNED] = {3, 3, 0.8, 24e3, 1500e3},
};
static const rates network = {.latency = 5, .per_message = 1.5, .bandwidth = 12e3};

/* For a waiting rank to hand its core to another. */
#define TURN_MICROSECONDS 1.5

/* The share of a port's bandwidth that is lost each time the flows that meet there double. */
#define CONGESTION 0.1

double rlx_cost_microseconds(const rlx_load *load, const rlx_topology *topology)
{
    const rates *local = &fabrics[topology->fabric];
    const rlx_geometry *g = &topology->geometry;
    const double crowding = topology->crowding;
    const double slice = fmin(load->hop_bytes, (double)g->slot_bytes[RLX_LINK_MAIN] * g->channels);

    /* The first hop's bytes are part of the stream below; each further one delays it by a slice. */
    const double local_hops = load->hops - load->net_hops;
    const double fill = local_hops * (local->latency + (crowding - 1) * TURN_MICROSECONDS) +
                        fmax(0, local_hops - 1) * slice / local->bandwidth +
                        load->net_hops * network.latency +
                        fmax(0, load->net_hops - 1) * slice / network.bandwidth;
    const double work =
        crowding * (load->messages * local->per_message + load->bytes / local->bandwidth +
                    load->reduced / local->reduce_rate);
    const double wire =
        load->net_bytes / network.bandwidth * (1 + CONGESTION * log2(fmax(1, load->net_peers)));
    return local->start + fill + load->net_peers * network.per_message + fmax(work, wire);
}
