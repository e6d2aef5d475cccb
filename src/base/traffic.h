/* What one path of a rank has exchanged with one peer. Each transport adds its counts to these when
 * the program asks for them. */
#pragma once

#include <stdint.h>

typedef struct {
    const char *link; /* its kind, or the network's name; NULL for the rank itself */
    uint64_t bytes_sent, bytes_received;
    uint64_t bytes_staged; /* of both, those of a GPU that passed through host memory */
    uint64_t slots_sent, slots_received;
    double seconds_waited; /* in waits of more than some microseconds */
} rlx_traffic;
