/* Gives a communicator's planners their tuning file. */
#ifndef RLX_HOST_TUNING_TUNING_H
#define RLX_HOST_TUNING_TUNING_H

#include "algos/cost.h"

typedef struct rlx_tuning_file rlx_tuning_file;

/* Collective, once both sides are open and before they plan anything. */
rlxResult_t rlx_tuning_open(rlxComm_t comm);

/* NULL is accepted. */
void rlx_tuning_close(rlx_tuning_file *file);

#endif
