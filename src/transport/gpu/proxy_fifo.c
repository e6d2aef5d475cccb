#include "transport/gpu/proxy_fifo.h"

#include "base/clock.h"

#include <stdatomic.h>
#include <string.h>

/* A slice whose receiver does not want it yet holds up the outbox. After this long it is copied
 * out: soon while the pool has room, and beyond that just often enough to rule out a deadlock. */
#define SPILL_SECONDS 100e-6
#define HEAP_SPILL_SECONDS 10e-3

/* A channel's memory is the outbox's credit, its slots, the inbox's slots, and the cells. */

static size_t payload_bytes(const rlx_proxy_fifo *f)
{
    return f->geometry.slot_bytes[RLX_LINK_MAIN];
}
static size_t outbox_stride(const rlx_proxy_fifo *f) { return RLX_LINE + payload_bytes(f); }

static size_t outbox_at(const rlx_proxy_fifo *f, unsigned channel, size_t slot)
{
    return channel * f->channel_bytes + RLX_LINE + slot * outbox_stride(f);
}

static size_t inbox_at(const rlx_proxy_fifo *f, unsigned channel, size_t slot)
{
    return outbox_at(f, channel, RLX_OUTBOX_SLOTS) + slot * payload_bytes(f);
}

/* `link` is as in rlx_end_link(). */
static size_t cell_at(const rlx_proxy_fifo *f, unsigned channel, size_t link)
{
    return inbox_at(f, channel, RLX_INBOX_SLOTS) + link * RLX_LINE;
}

static char *bytes_at(const rlx_proxy_fifo *f, size_t at) { return (char *)f->memory.host + at; }
static _Atomic uint64_t *word_at(const rlx_proxy_fifo *f, size_t at)
{
    return (_Atomic uint64_t *)bytes_at(f, at);
}

static unsigned channel_of(const rlx_net_link *link) { return link->index / RLX_LINK_CLASSES; }

static _Atomic uint64_t *cell_word(const rlx_proxy_fifo *f, const rlx_net_link *link, size_t offset)
{
    const size_t index =
        (size_t)link->peer->rank * RLX_LINK_CLASSES + link->index % RLX_LINK_CLASSES;
    return word_at(f, cell_at(f, channel_of(link), index) + offset);
}

/* Headers are as in device/kernel/link.cuh: four values, each as two flagged words. */
enum { BYTES, CALL, SCALAR, REF, HEADER_VALUES };

/* Acquires the kernel's write_header(). */
static bool read_header(_Atomic uint64_t *words, uint64_t number, uint64_t *values)
{
    if (atomic_load_explicit(words, memory_order_acquire) >> 32 != rlx_gpu_packet_flag(number))
        return false;
    for (size_t i = 0; i < HEADER_VALUES; i++)
        values[i] = (uint32_t)atomic_load_explicit(&words[2 * i], memory_order_relaxed) |
                    atomic_load_explicit(&words[2 * i + 1], memory_order_relaxed) << 32;
    return true;
}

/* Released for the kernel's read_header(). */
static void write_header(_Atomic uint64_t *words, uint64_t number, const uint64_t *values)
{
    const uint64_t flag = (uint64_t)rlx_gpu_packet_flag(number) << 32;
    for (size_t i = 2 * HEADER_VALUES - 1; i > 0; i--)
        atomic_store_explicit(&words[i], flag | (uint32_t)(values[i / 2] >> i % 2 * 32),
                              memory_order_relaxed);
    atomic_store_explicit(words, flag | (uint32_t)values[0], memory_order_release);
}

static bool lies_on_device(const rlx_proxy_fifo *f, size_t bytes)
{
    return f->direct.memory && bytes > RLX_MOST_PINNED_SLICE;
}

static rlxResult_t send_slot(rlx_proxy_fifo *f, unsigned channel, size_t number,
                             const uint64_t *header)
{
    rlx_net_transport *net = &f->transport;
    rlx_outbox_slot *slot = &f->channels[channel].outbox[number];
    const size_t at = outbox_at(f, channel, number), bytes = (uint32_t)header[REF];
    const rlxNetBuffer_t slice =
        lies_on_device(f, bytes)
            ? rlx_gpudirect_outbox_slot(&f->direct, channel, number, bytes)
            : (rlxNetBuffer_t){bytes_at(f, at + RLX_LINE), bytes, f->region, NULL};
    slot->nrequests = header[REF] >> 32;
    for (unsigned i = 0; i < slot->nrequests; i++) {
        const uint64_t index =
            atomic_load_explicit(word_at(f, at + RLX_OUTBOX_LINKS) + i, memory_order_relaxed);
        rlx_net_link *link =
            rlx_net_find_link(net, (int)(index / RLX_LINK_CLASSES),
                              channel * RLX_LINK_CLASSES + index % RLX_LINK_CLASSES);
        rlx_net_request *request = link ? rlx_net_new_request(net, slice, &slot->unsent) : NULL;
        if (!request ||
            (link->finished == link->next_out && !RLX_PUSH(f->channels[channel].unsafe, link)))
            return RLX_NO_MEMORY("a message");
        request->header.signature = (rlx_signature){header[BYTES], header[CALL]};
        request->header.scalar = header[SCALAR];
        slot->requests[i] = request;
        link->peer->traffic.bytes_staged += lies_on_device(f, bytes) ? 0 : bytes;
        RLX_TRY(rlx_net_send(net, link, request));
    }
    return rlxSuccess;
}

static rlxResult_t spill_if_stuck(rlx_proxy_fifo *f, rlx_proxy_fifo_channel *c)
{
    rlx_outbox_slot *oldest = &c->outbox[c->returned % RLX_OUTBOX_SLOTS];
    const double now = rlx_now();
    if (c->full_since == 0)
        c->full_since = now;
    if (now - c->full_since <
        (rlx_net_pool_is_overfull(&f->transport) ? HEAP_SPILL_SECONDS : SPILL_SECONDS))
        return rlxSuccess;
    for (unsigned i = 0; i < oldest->nrequests; i++)
        if (!rlx_net_spill(&f->transport, oldest->requests[i], &oldest->unsent))
            return RLX_NO_MEMORY("a message");
    return rlxSuccess;
}

static rlxResult_t poll_outbox(rlx_proxy_fifo *f, unsigned channel, bool *moved)
{
    rlx_proxy_fifo_channel *c = &f->channels[channel];
    uint64_t header[HEADER_VALUES];
    for (;; c->taken++, *moved = true) {
        const size_t index = c->taken % RLX_OUTBOX_SLOTS, at = outbox_at(f, channel, index);
        if (!read_header(word_at(f, at), c->taken, header))
            break;
        RLX_TRY(send_slot(f, channel, index, header));
    }
    while (c->returned < c->taken && !c->outbox[c->returned % RLX_OUTBOX_SLOTS].unsent) {
        /* Released for the kernel's has_credit(). */
        atomic_store_explicit(word_at(f, channel * f->channel_bytes), ++c->returned,
                              memory_order_release);
        c->full_since = 0;
    }
    return c->taken - c->returned == RLX_OUTBOX_SLOTS ? spill_if_stuck(f, c) : rlxSuccess;
}

static void publish_word(_Atomic uint64_t *word, uint64_t value)
{
    if (atomic_load_explicit(word, memory_order_relaxed) != value)
        atomic_store_explicit(word, value, memory_order_release);
}

/* Released for the kernel's is_outbox_safe(). */
static void publish_safe_slot(rlx_proxy_fifo *f, unsigned channel)
{
    const rlx_proxy_fifo_channel *c = &f->channels[channel];
    const size_t credit = channel * f->channel_bytes;
    const rlx_net_link *link = c->unsafe.count ? c->unsafe.at[0] : NULL;
    if (!link) {
        publish_word(word_at(f, credit + RLX_OUTBOX_SAFE), c->taken);
        return;
    }
    const bool is_send = link->index % RLX_LINK_CLASSES == RLX_LINK_P2P;
    publish_word(word_at(f, credit + RLX_OUTBOX_AWAITED),
                 rlx_wait_word(is_send ? RLX_WAIT_SEND : RLX_WAIT_COLLECTIVE, link->peer->rank));
}

/* With GPUDirect, the kernel's credit also waits for the receiver's clear to send. */
static void on_finished(void *user, rlx_net_link *link)
{
    rlx_proxy_fifo *f = user;
    rlx_proxy_fifo_channel *c = &f->channels[channel_of(link)];
    const uint64_t cleared = f->direct.memory ? link->clear_until - f->geometry.depth : UINT64_MAX;
    for (size_t i = 0; link->finished == link->next_out && i < c->unsafe.count; i++)
        if (c->unsafe.at[i] == link)
            c->unsafe.at[i] = c->unsafe.at[--c->unsafe.count];
    atomic_store_explicit(cell_word(f, link, RLX_CELL_FINISHED), rlx_min(link->finished, cleared),
                          memory_order_release);
}

static bool is_wanted(const rlx_proxy_fifo *f, const rlx_net_link *link)
{
    return atomic_load_explicit(cell_word(f, link, RLX_CELL_WANTED), memory_order_relaxed) >
           link->next_in;
}

/* Acquires the kernel's return_slot(). */
static bool is_free(const rlx_proxy_fifo *f, const rlx_inbox_slot *slot)
{
    return !slot->link || atomic_load_explicit(cell_word(f, slot->link, RLX_CELL_RETURNED),
                                               memory_order_acquire) > slot->number;
}

/* Only a wanted slice gets a slot, so slots come back whatever the peers do. */
static void post_inbox_slot(void *user, rlx_net_link *link)
{
    rlx_proxy_fifo *f = user;
    rlx_inbox_slot *inbox = f->channels[channel_of(link)].inbox;
    if (rlx_net_posted_receive(link) || !is_wanted(f, link))
        return;
    for (size_t i = 0; i < RLX_INBOX_SLOTS && !rlx_net_posted_receive(link); i++) {
        if (is_free(f, &inbox[i])) {
            inbox[i] = (rlx_inbox_slot){link, link->next_in};
            rlx_net_post_receive(link,
                                 (rlxNetBuffer_t){bytes_at(f, inbox_at(f, channel_of(link), i)),
                                                  payload_bytes(f), f->region, NULL});
        }
    }
}

static rlxNetBuffer_t place_slice(void *user, rlx_net_link *link, const rlx_net_header *header,
                                  size_t bytes)
{
    rlx_proxy_fifo *f = user;
    const rlx_gpudirect_slice slice = {0, bytes, cell_word(f, link, RLX_CELL_RETURNED),
                                       header->number};
    return lies_on_device(f, bytes) ? rlx_gpudirect_place(&f->direct, channel_of(link), slice)
                                    : (rlxNetBuffer_t){0};
}

/* Returns the GPU's address for the slice, or 0 if the inbox has no slot free. */
static uint64_t stage(rlx_proxy_fifo *f, rlx_net_link *link, const rlxNetBuffer_t *slice)
{
    post_inbox_slot(f, link);
    char *slot = rlx_net_posted_receive(link);
    if (!slot)
        return 0;
    if (slice->data != slot)
        memcpy(slot, slice->data, slice->bytes);
    link->peer->traffic.bytes_staged += slice->bytes;
    return f->memory.device + (slot - bytes_at(f, 0));
}

/* One flush covers all the slices that had arrived before it. */
static rlxResult_t deliver(rlx_proxy_fifo *f, rlx_net_link *link, bool *has_flushed, bool *moved)
{
    const rlx_net_request *request = is_wanted(f, link) ? rlx_net_peek(&f->transport, link) : NULL;
    if (!request)
        return rlxSuccess;
    const bool on_device = rlx_gpudirect_holds(&f->direct, &request->buffer);
    const uint64_t at =
        on_device ? (uint64_t)request->buffer.data : stage(f, link, &request->buffer);
    if (!at)
        return rlxSuccess;
    if (on_device && !*has_flushed)
        RLX_TRY(rlx_gpudirect_flush(&f->direct));
    *has_flushed |= on_device;
    const uint64_t header[HEADER_VALUES] = {request->header.signature.bytes,
                                            request->header.signature.call, request->header.scalar,
                                            at};
    write_header(cell_word(f, link, 0), link->next_in, header);
    rlx_net_consume(&f->transport, link);
    *moved = true;
    return rlxSuccess;
}

/* A kernel may want a slice from a rank that left before it had a link here. Creating that link
 * makes the net transport report the loss. Each poll checks a few ranks. */
static void find_departed(rlx_proxy_fifo *f)
{
    rlx_net_transport *net = &f->transport;
    for (unsigned checks = 0; checks < rlx_min(net->team->nranks, 32); checks++) {
        const int rank = f->last_checked = (f->last_checked + 1) % net->team->nranks;
        if (!rlx_node_has_left(net->node, rank) || !rlx_team_is_remote(net->team, rank))
            continue;
        for (unsigned i = 0; i < net->links_per_peer && !net->peers[rank]; i++) {
            const rlx_net_link unused = {&(rlx_net_peer){.rank = rank}, i,
                                         .next_in = RLX_FIRST_NET_SLOT};
            if (is_wanted(f, &unused))
                rlx_net_find_link(net, rank, i);
        }
    }
}

static rlxResult_t poll_inboxes(rlx_proxy_fifo *f, bool *moved)
{
    bool has_flushed = false;
    if (rlx_node_count_left(f->transport.node))
        find_departed(f);
    for (rlx_net_link *link = rlx_net_take_events(&f->transport); link;) {
        RLX_TRY(deliver(f, link, &has_flushed, moved));
        link = rlx_net_next_event(&f->transport, link,
                                  rlx_net_link_has_events(link) || link->peer->lost);
    }
    return rlxSuccess;
}

rlxResult_t rlx_proxy_fifo_poll(rlx_proxy_fifo *f, bool *moved)
{
    for (unsigned channel = 0; channel < f->geometry.channels; channel++)
        RLX_TRY(poll_outbox(f, channel, moved));
    RLX_TRY(rlx_net_progress(&f->transport, moved));
    RLX_TRY(poll_inboxes(f, moved));
    for (unsigned channel = 0; channel < f->geometry.channels; channel++)
        publish_safe_slot(f, channel);
    return rlx_net_flush(&f->transport);
}

rlxResult_t rlx_proxy_fifo_open(rlx_proxy_fifo *f, rlx_bootstrap *b, const rlx_node *node,
                                const rlx_settings *settings, const rlx_geometry *geometry,
                                bool has_gpudirect)
{
    f->geometry = *geometry;
    if (has_gpudirect)
        rlx_net_use_device_memory(&f->transport);
    f->channel_bytes = cell_at(f, 0, (size_t)node->team->nranks * RLX_LINK_CLASSES);
    RLX_TRY(rlx_net_open(&f->transport, b, node, settings, geometry));
    rlx_net_set_hooks(&f->transport, (rlx_net_hooks){post_inbox_slot, on_finished, f, place_slice});
    f->channels = calloc(geometry->channels, sizeof *f->channels);
    if (!f->channels)
        return RLX_NO_MEMORY("GPU links to other nodes");
    for (unsigned i = 0; i < geometry->channels; i++)
        f->channels[i].taken = f->channels[i].returned = RLX_FIRST_NET_SLOT;
    RLX_TRY(rlx_pinned_open_private(&f->memory, geometry->channels * f->channel_bytes,
                                    &node->team->placement));
    RLX_TRY(rlx_net_register(&f->transport, f->memory.host, f->memory.bytes, &f->region));
    return has_gpudirect ? rlx_gpudirect_open(&f->direct, &f->transport, geometry) : rlxSuccess;
}

void rlx_proxy_fifo_close(rlx_proxy_fifo *f)
{
    rlx_net_close(&f->transport);
    rlx_pinned_close(&f->memory);
    rlx_gpudirect_close(&f->direct);
    for (unsigned i = 0; f->channels && i < f->geometry.channels; i++)
        free((void *)f->channels[i].unsafe.at);
    free(f->channels);
}

void rlx_proxy_fifo_describe(const rlx_proxy_fifo *f, unsigned channel, rlx_gpu_link *table)
{
    const rlx_team *team = f->transport.team;
    const uint64_t base = f->memory.device, first = RLX_FIRST_NET_SLOT;
    const size_t count = (size_t)team->nranks * RLX_LINK_CLASSES;
    for (size_t i = 0; i < count; i++) {
        const uint64_t cell = base + cell_at(f, channel, i);
        if (!rlx_team_is_remote(team, (int)(i / RLX_LINK_CLASSES)))
            continue;
        table[i] = (rlx_gpu_link){cell, cell + RLX_CELL_RETURNED, first, .returned = first};
        table[count + i] = (rlx_gpu_link){0, cell + RLX_CELL_FINISHED, first, .returned = first};
    }
    table[count + (size_t)team->rank * RLX_LINK_CLASSES] = (rlx_gpu_link){
        base + outbox_at(f, channel, 0),
        base + channel * f->channel_bytes,
        first,
        first,
        .stride = outbox_stride(f),
        .bulk_stride = payload_bytes(f),
        .bulk = f->direct.memory
                    ? (uint64_t)rlx_gpudirect_outbox_slot(&f->direct, channel, 0, 0).data
                    : 0};
}
