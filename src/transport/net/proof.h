/* Shows that a rank knows its instance's secret, without giving it to whoever listens. */
#ifndef RLX_TRANSPORT_NET_PROOF_H
#define RLX_TRANSPORT_NET_PROOF_H

#include <stdint.h>

/* SipHash-2-4 of the eight bytes of `claim`. */
uint64_t rlx_net_proof(const unsigned char secret[16], uint64_t claim);

#endif
