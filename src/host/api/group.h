/* This thread's open group: the calls that wait for rlxGroupEnd(). It is the thread's own, and so
 * has no lock. */
#pragma once

#include "host/api/init.h"
#include "host/core/task.h"

/* Needs an open group, and takes the task's blocks. A group that is new to the communicator takes
 * over the call's `entry`, which saves a small exchange three of its five locked instructions. */
rlxResult_t rlx_group_add(rlx_task *task, rlx_gate_entry *entry);

/* Runs the init, or adds it to the open group. */
rlxResult_t rlx_group_submit_init(rlx_init *init);

/* Makes the open group end only when this rank's one-sided calls on the host are complete. */
rlxResult_t rlx_group_add_flush(rlxComm_t comm);

/* Passes on a call's result. A failure also spoils the open group. */
rlxResult_t rlx_group_note(rlxResult_t result);

extern RLX_THREAD_LOCAL struct rlx_group *rlx_open_group;

static inline bool rlx_group_is_open(void) { return rlx_open_group != NULL; }
bool rlx_group_uses(rlxComm_t comm);
