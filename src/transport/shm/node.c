#include "transport/shm/node.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static uint64_t own_pid_space(void)
{
    struct stat space = {0};
    stat("/proc/self/ns/pid", &space);
    return space.st_ino;
}

/* A pidfd also shows the end of a process that its parent has not waited for yet. */
bool rlx_control_has_died(const rlx_control_entry *entry)
{
    if (!entry->pid_space || entry->pid_space != own_pid_space())
        return false;
    struct pollfd process = {(int)syscall(SYS_pidfd_open, entry->pid, 0), .events = POLLIN};
    if (process.fd < 0)
        return kill(entry->pid, 0) != 0 && errno == ESRCH;
    const bool ended = poll(&process, 1, 0) > 0;
    close(process.fd);
    return ended;
}

void rlx_node_mark_left(rlx_node *node, int rank, rlx_peer_state peer_state)
{
    uint8_t present = RLX_PEER_PRESENT;
    if (!atomic_compare_exchange_strong(&node->departures[rank], &present, peer_state))
        return;
    atomic_fetch_add(&node->ndeparted, 1);
    rlx_control_entry *own = rlx_node_own_entry(node);
    rlx_doorbell_ring(&own->doorbell);
    rlx_doorbell_ring(&own->service_doorbell);
    rlx_doorbell_ring(&own->access_doorbell);
}

rlxResult_t rlx_node_report_left(const rlx_node *node, int rank, const char *what)
{
    const bool ended = atomic_load(&node->departures[rank]) == RLX_PEER_ENDED;
    rlx_cause cause = rlx_cause_of(rlxErrorRank, rank, rlxOriginNone, 0);
    cause.peer_state = ended ? RLX_PEER_ENDED : RLX_PEER_MISSED;
    return RLX_FAIL_FOR(rlxRemoteError, cause, "rank %d on %s %s, while rank %d waits for %s", rank,
                        rlx_team_host(node->team, rank),
                        ended ? "is lost: its process ended"
                              : "has destroyed the communicator, or ended",
                        node->team->rank, what);
}

static rlxResult_t find_same_process(rlx_node *node)
{
    const uint64_t *processes = node->team->processes;
    node->same_process = calloc(node->nlocal, sizeof(bool));
    node->departures = calloc(node->team->nranks, sizeof *node->departures);
    if (!node->same_process || !node->departures)
        return RLX_NO_MEMORY("the list of ranks");
    for (int local_rank = 0; local_rank < node->nlocal; local_rank++) {
        node->same_process[local_rank] =
            processes[node->ranks[local_rank]] == processes[node->team->rank];
        node->shares_process |= node->same_process[local_rank] && local_rank != node->local_rank;
    }
    return rlxSuccess;
}

rlxResult_t rlx_node_open(rlx_node *node, const rlx_team *team, rlx_bootstrap *b,
                          const rlx_settings *settings)
{
    const rlx_layout *layout = &team->layout;
    const int number = layout->node_of[team->rank];
    *node = (rlx_node){.team = team,
                       .local_rank = rlx_layout_local(layout, team->rank),
                       .nlocal = rlx_layout_size(layout, number),
                       .ranks = &layout->order[layout->first[number]],
                       .bootstrap = layout->nodes == 1 ? b : &node->own_tree};
    if (layout->nodes > 1)
        RLX_TRY(rlx_bootstrap_branch(&node->own_tree, b, number, node->ranks, settings));
    RLX_TRY(
        rlx_bootstrap_agree(node->bootstrap, "listing the node's ranks", find_same_process(node)));

    const size_t bytes = sizeof(rlx_control_segment) + node->nlocal * sizeof(rlx_control_entry);
    RLX_TRY(rlx_segment_share(node->bootstrap, "rlx-control",
                              rlx_round_up(bytes, sysconf(_SC_PAGESIZE)), &node->segment));
    node->control = (rlx_control_segment *)node->segment->base;
    memcpy(rlx_node_own_entry(node)->timeout_name, settings->timeout_name,
           sizeof settings->timeout_name);
    const int number_on_futex = node->local_rank % RLX_DOORBELLS_PER_FUTEX;
    rlx_doorbell_share_futex(&rlx_node_own_entry(node)->doorbell,
                             &rlx_node_own_entry(node)[-number_on_futex].doorbell, number_on_futex);
    rlx_node_own_entry(node)->pid = getpid();
    rlx_node_own_entry(node)->pid_space = own_pid_space();
    return rlxSuccess;
}

void rlx_node_close(rlx_node *node)
{
    rlx_segment_release(node->segment);
    rlx_bootstrap_close(&node->own_tree);
    free(node->same_process);
    free((void *)node->departures);
    *node = (rlx_node){0};
}
