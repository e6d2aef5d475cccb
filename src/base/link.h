/* What the CPU's and the GPU's links have in common: their classes, their sizes, and references.
 * Algorithms, transports and kernels all use these. They have no state.
 *
 * A link is a one-way ring of slots. The sender numbers the slots it fills, and the receiver
 * returns them by raising a counter, its credit, to the number of the next one it will read. */
#pragma once

#include "base/util.h"

#define RLX_MAX_CHANNELS 64

/* A clique is a communicator of up to this many GPUs that all map each other. */
#define RLX_MAX_CLIQUE 8

/* Each ordered pair of ranks has one link of each class, on each channel. */
typedef enum {
    RLX_LINK_MAIN,
    RLX_LINK_TWIN, /* for an algorithm with two lanes to one peer */
    RLX_LINK_P2P,
    RLX_LINK_CLASSES
} rlx_link_class;

/* The sizes of the links of one path, host or device. All ranks have the same. */
typedef struct {
    uint32_t slot_bytes[RLX_LINK_CLASSES];
    uint32_t packet_bytes; /* a slot's room for flag-in-the-word payload; 0 on the host */
    uint32_t depth;        /* slots in a link: a power of two, at least 2 */
    uint32_t channels;

    /* The slices of a schedule that has every rank send to every other before it receives. Across
     * nodes they shrink as the job grows, so that what is on its way fits a fixed pool. */
    uint32_t spread_bytes;

    /* For the dedicated kernels, from each peer on each channel: the data in a buffer of packets,
     * and in a stage of the pipeline. They are 0 unless the GPUs are a clique. */
    uint32_t inbox_bytes, stage_bytes;
    bool has_multicast; /* the clique reduces in its switch */
} rlx_geometry;

/* The slices that a step moves before the next step. More than half the depth could deadlock a
 * ring, and more than 4 would push a rank's own input and its swap buffers out of its cache between
 * two steps. */
RLX_INLINE uint32_t rlx_geometry_batch(const rlx_geometry *g)
{
    return (uint32_t)rlx_min(g->depth / 2, 4);
}

/* On each channel, a kernel hands slices to the network through one ring of slots, the outbox, and
 * gets them in inbox slots that the proxy picks. A step can hold RLX_MAX_ENDS of those. */
#define RLX_OUTBOX_SLOTS 4
#define RLX_INBOX_SLOTS 10

/* Counters start just below 2^31 or 2^32, so that a mistake in their width shows in the first
 * moments of every job and not after days. */
RLX_INLINE uint64_t rlx_first_slot(int from, int to)
{
    return ((uint64_t)1 << (from < to ? 31 : 32)) - 16;
}
#define RLX_FIRST_NET_SLOT (((uint64_t)1 << 32) - 16)
#define RLX_FIRST_CALL 0xfffffff8u

/* For zero-copy, a slot carries a reference in place of bytes: a region in the top byte, and the
 * sender's own address below it. The receiver adds the distance at which it has mapped that region.
 * A link takes references to its `first_mapped_region` and all higher ones. */
enum {
    RLX_REGION_NONE,
    RLX_REGION_PRIVATE,    /* any memory, to a rank in this process and on this GPU */
    RLX_REGION_REGISTERED, /* plain device memory, to a rank in this process on a peer GPU */
    RLX_REGION_EXPORTED,   /* the program's memory, as the receiver's own address for it */
    RLX_REGION_HEAP,       /* and up: the symmetric heap's segments */
    RLX_REGIONS = RLX_REGION_HEAP + 45
};

RLX_INLINE uint64_t rlx_ref(unsigned region, uint64_t address)
{
    return (uint64_t)region << 56 | address;
}
RLX_INLINE unsigned rlx_ref_region(uint64_t ref) { return (unsigned)(ref >> 56); }
RLX_INLINE uint64_t rlx_ref_address(uint64_t ref) { return ref << 8 >> 8; }
