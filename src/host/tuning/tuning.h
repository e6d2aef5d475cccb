/* Gives a communicator's planners their tuning file. */
#ifndef RLX_HOST_TUNING_TUNING_H
#define RLX_HOST_TUNING_TUNING_H

#include "algos/cost.h"

typedef struct rlx_tuning_file rlx_tuning_file;

/* Collective, once both sides are open and before they plan anything. */
rlxResult_t rlx_tuning_open(rlxComm_t comm);

/* NULL is accepted. */
void rlx_tuning_close(rlx_tuning_file *file);

/* Refuses a kind of memory that is unknown, or that `comm` has no side for. */
rlxResult_t rlx_comm_topology(rlxComm_t comm, const char *function, rlxMemKind_t kind,
                              const rlx_topology **topology);

rlxResult_t rlx_check_memory_kind(const char *function, rlxMemKind_t kind);
rlxResult_t rlx_check_collective(const char *function, rlxCollective_t collective);
rlxResult_t rlx_check_rates(const char *function, const rlxRates_t *rates);

#endif
