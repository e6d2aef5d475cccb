/* How the CPU executor and the fast path put a slice into a link, and find it there. The bytes may
 * be in the slot, in a swap buffer, in the sender's own buffer, or in the receiver's output.
 *
 * A step first peeks at all of its sources and reserves all of its destinations, which changes
 * nothing. It then opens the sources, opens the destinations, moves the bytes, sends, and consumes,
 * in that order and without waiting. */
#pragma once

#include "transport/shm/link.h"

/* Where this rank finds the address that the other end of `link` has sent as `ref`. */
static inline char *rlx_link_resolve_ref(const rlx_host_links *links, const rlx_host_link *link,
                                         uint64_t ref)
{
    const unsigned region = rlx_ref_region(ref);
    const uint64_t distance = region < RLX_REGION_HEAP
                                  ? 0
                                  : atomic_load_explicit(&links->distances[region],
                                                         memory_order_acquire)[link->local_rank];
    return (char *)(rlx_ref_address(ref) + distance);
}

/* Returns the bytes of the slot that has come. `output` is their place in this rank's output. A
 * swap buffer is spare from here on, so the step may write its result over it. */
RLX_INLINE const void *rlx_link_open_source(const rlx_host_links *links, rlx_host_link *link,
                                            size_t bytes, const void *output)
{
    rlx_slot *slot = link->slot;
    if (bytes < RLX_LEAST_PLACED)
        return rlx_slot_payload(slot, bytes);

    const char *at = slot->large;
    if (slot->place == RLX_WITH_SENDER) {
        at = rlx_link_resolve_ref(links, link, slot->ref);
        if (slot->direct_write)
            link->reverse->direct_write = rlx_link_resolve_ref(links, link, slot->direct_write);
    } else if (slot->place == RLX_IN_OUTPUT) {
        at = output;
    } else if (slot->place != RLX_IN_SLOT) {
        at = rlx_link_swap_buffer(links, link, slot->place);
        link->reverse->spare[link->reverse->nspare++] = slot->place;
    }
    if (slot->timed_way != RLX_WAYS)
        rlx_time_reading(&rlx_link_receiver_state(link)->read_costs, slot->timed_way, at, bytes);
    return at;
}

/* What a step sends, apart from the bytes. */
typedef struct {
    uint64_t ref, direct_write; /* of rlx_walk_ref() and rlx_walk_direct_write() */
    bool is_copy, is_final;
    bool is_one_of_many; /* the message has other chunks, so this one's result may come back */
    bool prefers_ref;    /* whatever the link's trials say */
} rlx_sending;

/* Returns where to write a slice for a reserved slot, or NULL if it goes by reference. */
RLX_INLINE void *rlx_link_open_destination(const rlx_host_links *links, rlx_host_link *link,
                                           size_t bytes, const rlx_sending *s)
{
    rlx_slot *slot = link->slot;
    rlx_writer *writer = &link->writer;
    link->place = RLX_IN_SLOT;
    if (bytes < RLX_LEAST_PLACED)
        return rlx_slot_payload(slot, bytes);
    writer->is_timed = false;
    if (s->is_final && link->direct_write) {
        link->place = RLX_IN_OUTPUT;
        return link->direct_write;
    }

    const bool can_refer = rlx_ref_region(s->ref) >= link->first_mapped_region;
    if (can_refer && s->prefers_ref)
        writer->way = RLX_WAY_BY_REF;
    else
        rlx_writer_choose(writer,
                          (rlx_slice_options){s->is_copy && bytes >= RLX_LEAST_STREAMED,
                                              link->nspare, can_refer,
                                              s->direct_write && s->is_one_of_many},
                          &rlx_link_receiver_state(link)->read_costs);
    if (writer->way == RLX_WAY_BY_REF) {
        link->place = RLX_WITH_SENDER;
        return NULL;
    }
    if (writer->way != RLX_WAY_SWAPPED)
        return slot->large;
    link->place = link->spare[--link->nspare];
    return rlx_link_swap_buffer(links, link, link->place);
}

static inline void rlx_prefetch_to_write(const char *at)
{
#ifdef __x86_64__
    __asm__("prefetchw %0" : : "m"(*at)); /* the builtin needs a flag for it */
#else
    __builtin_prefetch(at, 1);
#endif
}

/* Publishes the slot that rlx_link_open_destination() was called for. */
RLX_INLINE void rlx_link_send(const rlx_host_links *links, rlx_host_link *link,
                              rlx_signature signature, size_t bytes, const rlx_sending *s,
                              rlx_wakes *later)
{
    rlx_slot *slot = link->slot;
    slot->signature = signature;
    if (bytes >= RLX_LEAST_PLACED) {
        slot->ref = s->ref;
        slot->direct_write = s->direct_write;
        slot->place = link->place;
        slot->timed_way = link->writer.is_timed ? link->writer.way : RLX_WAYS;
    }
    rlx_link_publish(links, link, link->place == RLX_WITH_SENDER, later);
    link->bytes += bytes;
    if (bytes >= RLX_LEAST_STREAMED && link->place <= RLX_IN_SLOT)
        rlx_link_count_copied(links, link, bytes);

    /* The next message is likely to be like this one. If its lines are ours by then, it crosses
     * between the cores once and not twice. */
    const bool fills_lines = link->place == RLX_IN_SLOT && bytes > sizeof link->slot->small &&
                             bytes < RLX_LEAST_STREAMED;
    for (size_t at = 0; at < (fills_lines ? sizeof(rlx_slot) + bytes : 1); at += 64)
        rlx_prefetch_to_write((const char *)link->slot + at);
}

/* Returns the slot that rlx_link_open_source() was called for. */
RLX_INLINE void rlx_link_consume(const rlx_host_links *links, rlx_host_link *link, size_t bytes)
{
    const bool may_count = bytes >= RLX_LEAST_STREAMED && link->slot->place <= RLX_IN_SLOT;
    link->bytes += bytes;
    atomic_store_explicit(&rlx_link_receiver_state(link)->next, link->next + 1,
                          memory_order_relaxed);
    if (rlx_link_return(links, link))
        link->reverse->direct_write = NULL;
    else if (may_count)
        rlx_link_count_copied(links, link, bytes);
}
