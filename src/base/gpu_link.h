/* The memory layout of GPU links and of fault reports. Kernels, transport/gpu and host/gpu all
 * follow it. It has no state. */
#pragma once

#include "base/call.h"
#include "base/link.h"

#define RLX_MAX_GPU_RANKS 4096
#define RLX_MAX_LOCAL_GPUS 256 /* on one node */

/* The driver shares memory in pages of this size, so what peers map must fill whole ones. */
#define RLX_GPU_PAGE ((size_t)2 << 20)

/* The most peers that a group sends to, plus those it receives from. Each takes a kernel's lane. */
#define RLX_MAX_GPU_QUEUES 1024

/* A slot is a header line and then room for packets. Its room for bulk payload lies apart. The
 * header and the packets are 64-bit words with 32 bits of data below a 32-bit flag, since nothing
 * wider is atomic. */
RLX_INLINE uint64_t rlx_gpu_slot_packets(uint64_t slot) { return slot + RLX_LINE; }

/* A header that carries a reference is followed by a plain word: 0, or rlx_walk_direct_write(). A
 * receiver that writes its result there answers with a reference to that place, with no region. */
#define RLX_SLOT_DIRECT_WRITE 64

/* Before a receiver follows a reference, it claims it in the word after its credit or its signal.
 * The claim is the value that this counter will have when the receiver has finished. */
#define RLX_CLAIM sizeof(uint64_t)

/* The flag for the packets of slot or hop `number`. It is never 0, and repeats after 2^31. */
RLX_INLINE uint32_t rlx_gpu_packet_flag(uint64_t number) { return (uint32_t)number | 1U << 31; }

/* Whether this use of one of `buffers` is the one that has to overwrite all its older flags. */
RLX_INLINE bool rlx_gpu_clears_flags(uint64_t number, unsigned buffers)
{
    return number % (1U << 30) < buffers;
}

/* In a clique, each channel has an inbox for each rank, its own too. That has two headers, a line
 * with the count of the pipeline's signals, and two buffers of packets. With multicast, each header
 * goes on for half its size at RLX_INBOX_PLACES. */
enum {
    RLX_INBOX_HEADER_BYTES = 64,
    RLX_INBOX_SIGNAL = RLX_LINE,
    RLX_INBOX_PLACES = RLX_LINE + 64,
    RLX_INBOX_PACKETS = 2 * RLX_LINE
};

/* A row of a rank's table of exports, in pinned memory, says how the clique reaches some of that
 * rank's memory. Each word is 0, or rlx_distance() from the rank's own address. The host may change
 * a word from 0 or to 0 at any moment, so each block decides for itself. Row 0 is all zeros. */
typedef struct {
    uint64_t to_peers[RLX_MAX_CLIQUE]; /* by rank */
    uint64_t to_multicast;
    uint64_t to_place; /* rlx_multicast_place(), which all ranks compare */
} rlx_export_row;

RLX_INLINE uint64_t rlx_distance(uint64_t from, uint64_t to) { return (to - from) | 1; }
RLX_INLINE uint64_t rlx_follow(uint64_t from, uint64_t distance)
{
    return distance ? from + distance - 1 : 0;
}

/* The start of a multicast object. Its number is not 0, and is the same on all ranks. */
RLX_INLINE uint64_t rlx_multicast_place(uint64_t number) { return number << 40; }

/* The switch is as fast with this many blocks as with more. */
#define RLX_MULTICAST_CHANNELS 8

/* Where a rank finds the memory of the dedicated kernels. Addresses are channel 0's. */
typedef struct {
    uint64_t inboxes;
    uint64_t outboxes[RLX_MAX_CLIQUE];     /* its own inbox at each rank, from the next one on */
    uint64_t staging[RLX_MAX_CLIQUE];      /* by rank: what that has for its first peer */
    uint64_t exports;                      /* the table of rlx_export_row */
    uint32_t inbox_stride, inboxes_stride; /* from rank to rank, and from channel to channel */
    uint32_t inbox_bytes;
    uint32_t peer_stride, channel_stride, stage_bytes; /* of the staging memory */
    uint32_t has_multicast;
} rlx_clique;

/* A link with another node has no slots, only a cell: one line of pinned memory. It starts with the
 * header of the slice that the kernel has asked for, whose `ref` is an address in the inbox. Then
 * come these counters, each the number of the slice after the last that it applies to. */
enum { RLX_CELL_RETURNED = 64, RLX_CELL_WANTED = 72, RLX_CELL_FINISHED = 80 };

/* The outbox stands in the table as the rank's main link to itself. A slot's first line has a
 * header, whose `ref` has the slice's bytes in its low half and a count of links in its high half.
 * From this offset on, a word names each link. */
#define RLX_OUTBOX_LINKS 64

/* With GPUDirect, a larger slice than this lies in device memory: in the outbox's bulk. */
#define RLX_MOST_PINNED_SLICE 4096

/* After the outbox's credit come the number of the first slot whose slices might be lost if the
 * process ended now, and the rlx_wait_word() for one of those slices. */
enum { RLX_OUTBOX_SAFE = 8, RLX_OUTBOX_AWAITED = 16 };

/* One end of a link, in that rank's device memory. The counters are there, not in a kernel's
 * arguments, so that a replayed graph goes on from where the last launch stopped. */
typedef struct {
    uint64_t slots;  /* the first one's address, in the receiver's memory */
    uint64_t credit; /* its address, in the sender's memory */
    uint64_t next;
    uint64_t returned;         /* sender: the credit last read; for a cell: the slice last wanted */
    uint64_t refs_until;       /* sender: the credit at which every reference is released */
    uint64_t bytes, waited_ns; /* for rlx_traffic */
    uint32_t stride;
    uint32_t first_mapped_region; /* sender: the lowest region that the receiver has mapped */
    uint64_t bulk;                /* the first slot's */
    uint32_t bulk_stride;
} rlx_gpu_link;

/* Why a block gave up. It writes this to the control segment, and then sets the stop word. */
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
