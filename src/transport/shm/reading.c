#include "transport/shm/reading.h"

#include <stdlib.h>
#include <sys/uio.h>

int rlx_node_read(const rlx_node *node, int local_rank, void *to, uint64_t from, size_t bytes)
{
    for (size_t done = 0; done < bytes;) {
        const struct iovec here = {(char *)to + done, bytes - done},
                           there = {(void *)(from + done), bytes - done};
        const ssize_t read =
            process_vm_readv(node->control->entries[local_rank].pid, &here, 1, &there, 1, 0);
        if (read <= 0)
            return read < 0 ? errno : EFAULT;
        done += read;
    }
    return 0;
}

typedef struct {
    uint64_t at, value;
} sample;

/* In another PID namespace, a rank's ID names a different process or none. */
static bool can_read(const rlx_node *node, int local_rank, sample theirs)
{
    uint64_t value;
    return node->control->entries[local_rank].pid_space == rlx_node_own_entry(node)->pid_space &&
           rlx_node_read(node, local_rank, &value, theirs.at, sizeof value) == 0 &&
           value == theirs.value;
}

rlxResult_t rlx_node_probe_reading(const rlx_node *node, bool allows, bool *all_can_read)
{
    sample mine = {(uint64_t)&mine.value, rlx_mix(node->team->rank, (uint64_t)&mine)}, *all;
    bool can = allows, *verdicts;
    RLX_TRY(rlx_bootstrap_allgather(node->bootstrap, &mine, sizeof mine, &all));
    for (int local_rank = 0; local_rank < node->nlocal; local_rank++)
        can = can && can_read(node, local_rank, all[local_rank]);
    free(all);
    RLX_TRY(rlx_bootstrap_allgather(node->bootstrap, &can, sizeof can, &verdicts));
    *all_can_read = true;
    for (int local_rank = 0; local_rank < node->nlocal; local_rank++)
        *all_can_read &= verdicts[local_rank];
    free(verdicts);
    return rlxSuccess;
}
