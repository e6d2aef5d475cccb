/* Shows that a rank knows its instance's secret, without giving it to whoever listens. */
#ifndef RLX_TRANSPORT_NET_PROOF_H
#define RLX_TRANSPORT_NET_PROOF_H

#include "transport/control/greeting.h"

#include <rlx/net.h>
#include <string.h>

static inline uint64_t rlx_net_proof(const rlxNetSetup_t *setup, uint32_t step, uint32_t from,
                                     uint32_t to)
{
    const uint32_t claim[] = {step, from, to};
    rlx_secret secret;
    _Static_assert(sizeof secret == sizeof setup->secret, "one is copied to the other");
    memcpy(&secret, setup->secret, sizeof secret);
    return rlx_keyed_hash(&secret, claim, sizeof claim);
}

#endif
