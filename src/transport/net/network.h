/* Chooses a communicator's network, opens one instance of it, and gathers every rank's address.
 * Each net transport has one, and uses it under the same lock as itself. */
#pragma once

#include "transport/bootstrap/bootstrap.h"
#include "transport/machine/placement.h"

#include <rlx/net.h>

typedef struct {
    const rlxNet_t *api;
    void *instance; /* NULL once it is shut */
    rlxNetSetup_t setup;
    char *addresses; /* by rank */
    size_t address_bytes;
    double eager_bytes; /* the least of all ranks' rendezvous thresholds; 0 for none */
    bool lacks_rdma;    /* it is built in and runs over TCP, so its put and get are messages too */
} rlx_network;

/* Collective. The caller has set the callbacks in each `setup`, and the rest is zeros. `standby` is
 * opened only beside a built-in network that has one to fall back to. */
rlxResult_t rlx_network_open(rlx_network *network, rlx_network *standby, rlx_bootstrap *b,
                             const rlx_settings *settings, const rlx_placement *placement);

/* Collective: gathers addresses or keys of up to RLX_NET_MAX_ADDRESS_BYTES, padded with zeros. */
rlxResult_t rlx_network_share(rlx_bootstrap *b, const void *mine, uint64_t bytes, char **all,
                              size_t *stride);

rlxResult_t rlx_network_connect(rlx_network *network, int peer);

/* Closes the instance, if it is open, giving what was sent `seconds` to get away. */
void rlx_network_shut(rlx_network *network, double seconds);
