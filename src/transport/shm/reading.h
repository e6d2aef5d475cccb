/* Reads the private memory of another rank on the node, in one copy. The system may forbid that, as
 * Yama and some containers do. Any thread may read, without a lock. */
#pragma once

#include "transport/shm/node.h"

/* Collective on the node. Finds whether all its ranks allow it, and can read every one's memory. */
rlxResult_t rlx_node_probe_reading(const rlx_node *node, bool allows, bool *all_can_read);

/* Returns 0 or an errno value, which is ESRCH once that rank's process is ending. */
int rlx_node_read(const rlx_node *node, int local_rank, void *to, uint64_t from, size_t bytes);
