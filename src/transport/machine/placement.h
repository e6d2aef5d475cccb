/* What one rank takes from the machine's topology: its NUMA nodes, its proxy's cores and its
 * network devices. The team and the locality queries call this, on any thread and without a
 * lock. */
#pragma once

#include "base/layout.h"
#include "transport/machine/machine.h"

/* Where a rank runs. */
typedef struct {
    cpu_set_t cores;
    int64_t gpu; /* its PCI address, or RLX_NO_PCI */
} rlx_affinity;

/* The arrays are by rlxMemKind_t: for the rank's cores, and for its GPU. */
typedef struct {
    int parts[2];
    rlx_domains domains; /* the part that has its cores, and those around that */
    int numa[2];
    bool binds;                      /* those NUMA nodes exist */
    cpu_set_t proxy_cores;           /* of the rank's own, those near its GPU; or else all */
    rlx_device_name interface, port; /* empty if none is preferred */
    char ports[512];                 /* `port` and all that are as near, with commas between */
} rlx_placement;

rlx_affinity rlx_affinity_here(int64_t gpu);

/* Whether the rank is tied to a part of the machine: it has a GPU, or may not run on every core. */
bool rlx_affinity_is_narrow(const rlx_affinity *at);

/* A placement with no preferences, which needs no topology. */
rlx_placement rlx_placement_anywhere(const rlx_affinity *at);

void rlx_placement_locate(rlx_placement *p, const rlx_machine *m, const rlx_affinity *at);

/* Reads the machine if there are devices to choose from. `ranks` are the node's, up to and
 * including this one. */
rlxResult_t rlx_placement_choose_devices(rlx_placement *p, const rlx_affinity *ranks, int count,
                                         const char *allowed_interfaces);

/* For rlx_numa_prefer(). */
static inline int rlx_placement_numa(const rlx_placement *p, rlxMemKind_t kind)
{
    return p->binds ? p->numa[kind] : RLX_ANY_NUMA;
}
