/* The team: all the ranks of a communicator, and where they run. Init builds it over the bootstrap.
 * It never changes afterwards, so any thread may read it without a lock. */
#pragma once

#include "base/layout.h"
#include "transport/bootstrap/bootstrap.h"
#include "transport/machine/placement.h"

typedef struct {
    char text[64];
} rlx_host_name;

typedef struct {
    int rank, nranks;
    uint64_t identity; /* random, and the same on all ranks */
    rlx_layout layout;
    /* For algorithms, by rlxMemKind_t: the layout with neighbours in a machine side by side, and
     * the nodes in the order of their cables. The GPU path's init then orders its ranks by NVLink.
     */
    rlx_layout routes[2];
    rlx_placement placement; /* this rank's */
    int crowding;            /* ranks for each core on the most crowded node, rounded up */
    bool shares_cores;       /* this machine has more ranks than cores, counting all nodes on it */
    bool one_machine;        /* it has them all, on several nodes; `crowding` is then its own */
    bool all_have_gpus;
    rlx_host_name *hosts; /* by node */
    uint64_t *processes;  /* by rank: rlx_process_token() */
} rlx_team;

/* Collective. Fails on all ranks if they differ in a shared setting. A team of all zeros may be
 * closed, and so may one whose opening failed. */
rlxResult_t rlx_team_open(rlx_team *team, rlx_bootstrap *b, const rlx_settings *settings,
                          int64_t gpu_pci);
void rlx_team_close(rlx_team *team);

void rlx_team_log_route(const rlx_team *team, rlxMemKind_t kind);

static inline const char *rlx_team_host(const rlx_team *team, int rank)
{
    return team->hosts[team->layout.node_of[rank]].text;
}

static inline bool rlx_team_is_remote(const rlx_team *team, int rank)
{
    return !rlx_layout_together(&team->layout, team->rank, rank);
}
