/* Links between CPUs, in shared memory. The CPU executor and the RMA aggregator each open a set. A
 * set has no lock: one thread at a time uses it, and each shared word has one writer.
 *
 * The two links of a class between two ranks also share some swap buffers. A slice may travel in
 * one of those in place of its slot's payload. The buffer then belongs to the receiver, which fills
 * it next, while its lines are still in that rank's cache. If slices go one way only, the sender
 * soon has none left, and uses the slots. */
#pragma once

#include "base/traffic.h"
#include "transport/shm/node.h"
#include "transport/shm/writer.h"

/* A small message, its signature and its flag reach the receiver in one cache line. */
typedef struct {
    _Atomic uint64_t flag; /* rlx_slot_flag() */
    rlx_signature signature;
    uint64_t scalar; /* the sender's, in a pre-multiplied sum */
    union {
        char small[32];
        struct {
            uint64_t ref;
            uint64_t direct_write; /* with a reference: rlx_walk_direct_write(), or 0 */
            uint8_t place;         /* from RLX_LEAST_PLACED bytes on: where they are */
            uint8_t timed_way;     /* and the rlx_way that a trial times, or RLX_WAYS */
        };
    };
    char large[];
} rlx_slot;

/* A smaller slice is always in its slot, whose lines both ends ask for ahead of time. For a larger
 * one, the receiver would take lines from the sender before they are written. */
#define RLX_LEAST_PLACED 257
#define RLX_MOST_SWAP_BUFFERS 5 /* for each rank of a pair: a batch of slices, and a result */
/* A slice's place. The lower numbers are swap buffers. */
enum { RLX_IN_SLOT = 2 * RLX_MOST_SWAP_BUFFERS, RLX_IN_OUTPUT, RLX_WITH_SENDER };

#define RLX_SLOT_BY_REF 1
static inline uint64_t rlx_slot_flag(uint64_t number, bool by_ref) { return number << 1 | by_ref; }
static inline char *rlx_slot_payload(rlx_slot *slot, size_t bytes)
{
    return bytes <= sizeof slot->small ? slot->small : slot->large;
}

/* What a link's receiver has done. The sender reads it only in a trial and as it closes, so it
 * stays in the receiver's cache, and unlike the credit it can be exact. */
typedef struct {
    _Atomic uint64_t next; /* the first slot that it has not consumed; 0 before the first */
    atomic_bool closed;    /* it will consume no more */
    rlx_read_costs read_costs;
} rlx_receiver_state;

/* One end of a link. */
typedef struct rlx_host_link {
    char *slots;
    rlx_slot *slot; /* number `next` */
    _Atomic uint64_t *credit;
    rlx_doorbell *doorbell; /* the other end's */
    uint64_t next;
    uint64_t bytes;               /* that have passed */
    uint64_t copied;              /* of those, through the slots in large slices */
    uint64_t returned;            /* sender: the credit that it last read */
    uint64_t refs_until;          /* sender: the credit at which every reference is released */
    unsigned first_mapped_region; /* sender: the lowest region that the receiver has mapped */
    int local_rank;               /* the other end's */
    rlx_writer writer;

    struct rlx_host_link *reverse; /* receiver: this rank's link of the same class to the sender */
    char *swap_buffers[2];         /* the lower local rank's first ones, and the higher one's */
    char *direct_write;            /* sender: where the peer wants this step's result, or NULL */
    uint8_t place;                 /* sender: where the slice that it is about to send lies */
    uint8_t nspare, spare[2 * RLX_MOST_SWAP_BUFFERS]; /* sender: its buffers, the warmest last */
} rlx_host_link;

typedef struct {
    rlx_host_link *in, *out; /* by rlx_end_link(); those of other nodes are unused */
    size_t stride, swap_stride;
    unsigned swap_buffers; /* that each rank of a pair starts with, in each class */
    uint64_t depth;
    uint64_t credit_mask; /* the receiver shows its credit when these bits of it are 0 */
    bool is_for_a_pair;   /* the node has no third rank */
    rlx_ringers ringer;   /* this rank */
    rlx_segment *segment;
    /* By region of the heap and local rank: what to add to that rank's address to get ours. */
    _Atomic(const uint64_t *) distances[RLX_REGIONS];
} rlx_host_links;

/* Collective on the node. Swap buffers take what a rank's incoming slots leave of `budget` bytes.
 * Links `for_service` ring the service doorbells, and exist even for a lone rank. Links of all
 * zeros may be closed, and so may those whose opening failed. */
rlxResult_t rlx_host_links_open(rlx_host_links *links, const rlx_node *node,
                                const rlx_geometry *geometry, size_t budget, bool for_service);
void rlx_host_links_close(rlx_host_links *links);

/* While no rank sends: gives back the pages of the incoming links that are empty, and of the spare
 * swap buffers. They read as zeros, which is no slot's flag, and come back when they are written.
 */
void rlx_host_links_release(rlx_host_links *links, const rlx_node *node);

void rlx_host_links_add_traffic(const rlx_host_links *links, const rlx_node *node,
                                rlx_traffic *by_rank);

/* Says that this rank will receive no more sends. Returns a rank on the node with which a send has
 * not met its receive and never will, or -1. Of the send's two ranks, at least the later to call
 * this finds it. */
int rlx_host_links_find_unreceived(rlx_host_links *links, const rlx_node *node, bool *sent_here);

static inline rlx_receiver_state *rlx_link_receiver_state(const rlx_host_link *link)
{
    return (rlx_receiver_state *)(link->slots - RLX_LINE);
}

static inline rlx_slot *rlx_link_slot(const rlx_host_links *links, const rlx_host_link *link,
                                      uint64_t number)
{
    return (rlx_slot *)(link->slots + (number & (links->depth - 1)) * links->stride);
}

/* Whether the receiver has returned every slot before `number`. Acquires rlx_link_return(). */
static inline bool rlx_link_has_credit(rlx_host_link *link, uint64_t number)
{
    if (link->returned < number)
        link->returned =
            rlx_max(link->returned, atomic_load_explicit(link->credit, memory_order_acquire));
    return link->returned >= number;
}

/* The slot to fill next, or NULL if the link is full. */
static inline rlx_slot *rlx_link_reserve(const rlx_host_links *links, rlx_host_link *link)
{
    return rlx_link_has_credit(link, link->next + 1 - links->depth) ? link->slot : NULL;
}

/* Released for rlx_link_peek(). `later` is for rlx_doorbell_ring_from(). */
static inline void rlx_link_publish(const rlx_host_links *links, rlx_host_link *link, bool by_ref,
                                    rlx_wakes *later)
{
    const uint64_t number = link->next;
    atomic_store_explicit(&link->slot->flag, rlx_slot_flag(number, by_ref), memory_order_release);
    link->next = number + 1;
    link->slot = rlx_link_slot(links, link, number + 1);
    if (by_ref)
        link->refs_until = number + 1;
    rlx_doorbell_ring_from(link->doorbell, links->ringer, later);
}

/* The slot to read next, or NULL if it has not come. Acquires rlx_link_publish(). */
static inline rlx_slot *rlx_link_peek(const rlx_host_link *link, bool *by_ref)
{
    const uint64_t flag = atomic_load_explicit(&link->slot->flag, memory_order_acquire);
    *by_ref = flag & RLX_SLOT_BY_REF;
    return flag == rlx_slot_flag(link->next, *by_ref) ? link->slot : NULL;
}

/* Call before a peek. A short message's lines then cross beside its flag, and not after it. */
static inline void rlx_link_prefetch(const rlx_host_link *link, size_t bytes)
{
    if (bytes > sizeof link->slot->small && bytes < RLX_LEAST_PLACED)
        for (size_t at = 0; at < bytes; at += 64)
            __builtin_prefetch(link->slot->large + at);
}

/* Returns whether the slot had a reference. A sender that has filled the link watches the credit,
 * and each store to that then costs a miss, so other slots go back a few at a time. Released for
 * rlx_link_has_credit(). */
static inline bool rlx_link_return(const rlx_host_links *links, rlx_host_link *link)
{
    const bool by_ref =
        atomic_load_explicit(&link->slot->flag, memory_order_relaxed) & RLX_SLOT_BY_REF;
    const uint64_t next = ++link->next;
    link->slot = rlx_link_slot(links, link, next);
    if (by_ref || !(next & links->credit_mask)) {
        atomic_store_explicit(link->credit, next, memory_order_release);
        rlx_doorbell_ring_from(link->doorbell, links->ringer, NULL);
    }
    return by_ref;
}

/* Call for a large slice that went through a slot. */
void rlx_link_count_copied(const rlx_host_links *links, rlx_host_link *link, size_t bytes);

/* Any thread may call this. `by_local_rank` outlives the links. Released for the next function. */
static inline void rlx_host_links_set_distances(rlx_host_links *links, unsigned region,
                                                const uint64_t *by_local_rank)
{
    atomic_store(&links->distances[region], by_local_rank);
}

static inline char *rlx_link_swap_buffer(const rlx_host_links *links, const rlx_host_link *link,
                                         unsigned place)
{
    return link->swap_buffers[place % 2] + place / 2 * links->swap_stride;
}
