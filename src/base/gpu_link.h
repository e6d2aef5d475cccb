/* What kernels and the host agree on about GPU links and their failures. */
#ifndef RLX_BASE_GPU_LINK_H
#define RLX_BASE_GPU_LINK_H

#include "base/call.h"
#include "base/link.h"

/* Bounds a kernel's table of lanes. */
#define RLX_MAX_GPU_RANKS 256

/* A slot is a header line, then the packets, then the bulk payload. The header and the packets are
 * 64-bit words with 32 bits of data below a 32-bit flag, since nothing wider is atomic. */
RLX_INLINE uint64_t rlx_gpu_slot_packets(uint64_t slot) { return slot + RLX_LINE; }
RLX_INLINE uint64_t rlx_gpu_slot_bulk(uint64_t slot, uint32_t packet_bytes)
{
    return rlx_gpu_slot_packets(slot) + 2 * packet_bytes;
}

/* One end of a link, in that rank's device memory. The counters are there, not in a kernel's
 * arguments, so that a replayed graph goes on from where the last launch stopped. */
typedef struct {
    uint64_t slots;  /* the first one's address, in the receiver's memory */
    uint64_t credit; /* its address, in the sender's memory */
    uint64_t next;
    uint64_t returned;   /* sender: the credit when it last looked */
    uint64_t lent_until; /* sender: the credit at which every loan is back */
    uint32_t stride;
    uint32_t lends_from; /* sender: the lowest region that the receiver has mapped */
} rlx_gpu_link;

/* Why a block gave up. It writes this to the node's board, then sets the board's stop word. */
typedef struct {
    uint32_t result; /* rlxMismatch or rlxTimeout */
    int32_t peer;
    rlx_signature mine, theirs;
    uint64_t timeout_ns;
} rlx_fault;

/* The stop word names who set it: a rank's host code if `channel` is -1, or else that block. */
RLX_INLINE uint64_t rlx_stop_word(int rank, int channel)
{
    return (uint64_t)(channel + 1) << 32 | (uint32_t)(rank + 1);
}
RLX_INLINE int rlx_stop_rank(uint64_t word) { return (int)(uint32_t)word - 1; }
RLX_INLINE int rlx_stop_channel(uint64_t word) { return (int)(word >> 32) - 1; }

#endif
