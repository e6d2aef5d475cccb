#include "transport/gpu/wiring.h"

#include "base/log.h"
#include "transport/machine/nvml.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* GB/s in each direction. Later NVLinks are faster, but by then their number settles every choice.
 */
#define NVLINK_RATE 25
#define HOST_MEMORY_RATE 4

typedef struct {
    int64_t pci;
    int64_t to_switches; /* -1 if NVML has not told */
    double pcie;
} gpu_info;

/* A link's GB/s in each direction, which is INFINITY if nothing is known against it. */
typedef struct {
    float rate;
    uint32_t kind; /* an rlx_gpu_wire */
} wire;

typedef struct {
    uint32_t position;
    wire ring, slowest;
} rank_summary;

static wire find_wire(const rlx_gpu_ports *ports, const gpu_info *mine, const gpu_info *theirs,
                      bool is_mappable)
{
    if (!is_mappable)
        return (wire){HOST_MEMORY_RATE, RLX_WIRE_HOST};
    if (mine->to_switches < 0 || theirs->to_switches < 0 || mine->pci == theirs->pci)
        return (wire){INFINITY, RLX_WIRE_UNKNOWN};
    uint64_t links = rlx_min(mine->to_switches, theirs->to_switches);
    for (int i = 0; i < ports->to_gpus; i++)
        links += ports->gpus[i] == theirs->pci;
    return links ? (wire){(float)(links * NVLINK_RATE), RLX_WIRE_NVLINK}
                 : (wire){(float)fmin(mine->pcie, theirs->pcie), RLX_WIRE_PCIE};
}

static wire slower(wire a, wire b) { return b.rate < a.rate ? b : a; }

/* A node's wires, between the places that its ranks have in the order so far. */
typedef struct {
    int n;
    const wire *by_local_rank;
    int local_ranks[RLX_MAX_LOCAL_GPUS];
} node_wires;

static wire between(const node_wires *w, int a, int b)
{
    const int from = w->local_ranks[a], to = w->local_ranks[b];
    return slower(w->by_local_rank[from * w->n + to], w->by_local_rank[to * w->n + from]);
}

/* Among equal wires, neighbours in the PCI tree are the best. */
static double hop_cost(const node_wires *w, int a, int b)
{
    return 1 / between(w, a, b).rate + 1e-7 * abs(a - b);
}

static void reverse(int *ring, int first, int last)
{
    for (; first < last; first++, last--) {
        const int kept = ring[first];
        ring[first] = ring[last];
        ring[last] = kept;
    }
}

/* 2-opt (Croes, 1958): reverses a stretch of the ring for as long as that makes it cheaper. */
static void improve(const node_wires *w, int *ring)
{
    for (bool has_improved = true; has_improved;) {
        has_improved = false;
        for (int i = 0; i + 2 < w->n; i++) {
            for (int j = i + 2; j < w->n - (i == 0); j++) {
                const int a = ring[i], b = ring[i + 1], c = ring[j], d = ring[(j + 1) % w->n];
                if (hop_cost(w, a, c) + hop_cost(w, b, d) + 1e-9 <
                    hop_cost(w, a, b) + hop_cost(w, c, d)) {
                    reverse(ring, i + 1, j);
                    has_improved = true;
                }
            }
        }
    }
}

/* The order starts after the ring's slowest hop, which trees and rings across nodes leave out. */
static rank_summary order_node(const node_wires *w, int local_rank)
{
    const int n = w->n;
    const wire none = {INFINITY, RLX_WIRE_UNKNOWN};
    rank_summary summary = {0, none, none};
    int ring[RLX_MAX_LOCAL_GPUS], start = 0;
    for (int i = 0; i < n; i++)
        ring[i] = i;
    improve(w, ring);
    for (int i = 0; n > 1 && i < n; i++) {
        const wire hop = between(w, ring[(i + n - 1) % n], ring[i]);
        start = hop.rate < summary.ring.rate ? i : start;
        summary.ring = slower(summary.ring, hop);
        for (int j = 0; j < i; j++)
            summary.slowest = slower(summary.slowest, between(w, i, j));
    }
    for (int i = 0; i < n; i++)
        if (w->local_ranks[ring[(start + i) % n]] == local_rank)
            summary.position = i;
    return summary;
}

/* Collective on the node. */
static rlxResult_t read_node(const rlx_layout *route, const rlx_gpu_peers *peers, int64_t pci,
                             rank_summary *summary)
{
    const rlx_node *node = peers->node;
    rlx_gpu_ports ports = {0};
    const bool is_known = node->nlocal > 1 && rlx_nvml_read(pci, &ports);
    gpu_info mine = {pci, is_known ? ports.to_switches : -1, ports.pcie}, *infos;
    wire own[RLX_MAX_LOCAL_GPUS], *all;
    node_wires w = {.n = node->nlocal};

    RLX_TRY(rlx_bootstrap_allgather(node->bootstrap, &mine, sizeof mine, &infos));
    for (int rank = 0; rank < w.n; rank++) {
        own[rank] = find_wire(&ports, &mine, &infos[rank], peers->mappable[rank]);
        w.local_ranks[rlx_layout_local(route, node->ranks[rank])] = rank;
    }
    free(infos);
    RLX_TRY(rlx_bootstrap_allgather(node->bootstrap, own, w.n * sizeof *own, &all));
    w.by_local_rank = all;
    *summary = order_node(&w, node->local_rank);
    free(all);
    return rlxSuccess;
}

static rlx_gpu_wire_rate describe(wire w) { return (rlx_gpu_wire_rate){w.kind, w.rate}; }

rlxResult_t rlx_gpu_wiring_apply(rlx_layout *route, rlx_bootstrap *b, const rlx_gpu_peers *peers,
                                 int64_t pci)
{
    rank_summary mine, *all;
    if (route->most == 1)
        return rlxSuccess;
    RLX_TRY(read_node(route, peers, pci, &mine));
    RLX_TRY(rlx_bootstrap_allgather(b, &mine, sizeof mine, &all));
    mine = all[0];
    for (int rank = 0; rank < b->nranks; rank++) {
        route->position[rank] = route->first[route->node_of[rank]] + (int)all[rank].position;
        route->order[route->position[rank]] = rank;
        mine.ring = slower(mine.ring, all[rank].ring);
        mine.slowest = slower(mine.slowest, all[rank].slowest);
    }
    free(all);
    route->gpus = (rlx_gpu_wiring){describe(mine.ring), describe(mine.slowest)};
    return rlxSuccess;
}
