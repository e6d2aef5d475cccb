/* Shows that a rank knows its instance's secret, without revealing it. The built-in networks call
 * this. It has no state of its own, so it needs no lock. */
#pragma once

#include "base/vector.h"
#include "transport/socket/handshake.h"

#include <rlx/net.h>
#include <string.h>

static inline rlx_secret rlx_net_secret(const rlxNetSetup_t *setup)
{
    rlx_secret secret = {.encrypts = setup->encrypt != 0};
    _Static_assert(sizeof secret.bytes == sizeof setup->secret, "one is copied to the other");
    memcpy(secret.bytes, setup->secret, sizeof secret.bytes);
    return secret;
}

/* The proof holds only for this claim. Each claim says who makes it to whom, and has a number that
 * the instance uses once, so a recording of it is of no use. */
static inline uint64_t rlx_net_proof(const rlxNetSetup_t *setup, const void *claim, size_t bytes)
{
    const rlx_secret secret = rlx_net_secret(setup);
    return rlx_keyed_hash(&secret, claim, bytes);
}

/* The numbers of the messages that have come from one peer, in any order. All zeros is none. */
typedef struct {
    uint64_t next;              /* the first that has not come */
    RLX_VECTOR(uint64_t) early; /* those after it which have */
} rlx_net_serials;

/* Whether this is the first message with that number. Sets `*starved` if there is no memory. */
bool rlx_net_take_serial(rlx_net_serials *seen, uint64_t serial, bool *starved);
