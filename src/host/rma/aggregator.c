#include "host/rma/aggregator.h"

#include "transport/shm/reading.h"

#include <string.h>

#define DEPTH 4

static size_t stream_index(int peer, rlx_link_class stream)
{
    return (size_t)peer * RLX_LINK_CLASSES + stream;
}
static int peer_of(size_t index) { return (int)(index / RLX_LINK_CLASSES); }
static size_t record_bytes(size_t payload)
{
    return sizeof(rlx_record) + rlx_round_up(payload, sizeof(rlx_record));
}

static bool is_remote(const rlx_aggregator *a, size_t index)
{
    return rlx_team_is_remote(a->node->team, peer_of(index));
}

static rlx_net_link *net_link(rlx_aggregator *a, size_t index)
{
    return rlx_net_find_link(&a->transport, peer_of(index), index % RLX_LINK_CLASSES);
}

rlxResult_t rlx_aggregator_open(rlx_aggregator *a, rlx_bootstrap *b, const rlx_node *node,
                                const rlx_settings *settings)
{
    const rlx_geometry geometry = {{RLX_BATCH_BYTES}, .depth = DEPTH, .channels = 1};
    const size_t count = stream_index(node->team->nranks, 0);
    a->node = node;
    RLX_TRY(rlx_bootstrap_agree(b, "opening links for one-sided calls",
                                rlx_host_links_open(&a->links, node, &geometry, 0, true)));
    RLX_TRY(rlx_bootstrap_agree(b, "opening links for one-sided calls",
                                rlx_node_probe_reading(node, settings->zero_copy, &a->can_lend)));
    if (node->team->layout.nodes > 1)
        RLX_TRY(rlx_net_open(&a->transport, b, node, settings, &geometry));
    a->transport.longest_slice = RLX_DIRECT_BYTES;
    rlx_net_drop_for_departed(&a->transport);
    a->discard = malloc(RLX_BATCH_BYTES);
    a->streams = calloc(count, sizeof *a->streams);
    a->unsealed = calloc(count, sizeof *a->unsealed);
    return a->discard && a->streams && a->unsealed ? rlxSuccess : RLX_NO_MEMORY("links");
}

void rlx_aggregator_close(rlx_aggregator *a)
{
    rlx_net_close(&a->transport);
    rlx_host_links_close(&a->links);
    free(a->discard);
    free(a->streams);
    free(a->unsealed);
}

/* Writing */

/* A slot that is `awaited` comes back as soon as it has been read. */
static void send_batch(rlx_aggregator *a, size_t index, bool awaited)
{
    rlx_record_stream *s = &a->streams[index];
    if (s->request) {
        s->request->buffer.bytes = s->written;
        rlx_error_keep(&a->failure, rlx_net_send(&a->transport, net_link(a, index), s->request));
    } else if (s->batch != a->discard) {
        a->links.out[index].slot->signature.bytes = s->written;
        rlx_link_publish(&a->links, &a->links.out[index], awaited, NULL);
    }
    s->batch = NULL;
    s->request = NULL;
    s->written = 0;
}

static bool has_room(const rlx_net_link *link)
{
    return link && link->next_out - link->finished < DEPTH;
}

static void start_batch(rlx_aggregator *a, size_t index)
{
    rlx_record_stream *s = &a->streams[index];
    if (rlx_node_has_left(a->node, peer_of(index))) {
        s->batch = a->discard;
        return;
    }
    if (!is_remote(a, index)) {
        rlx_slot *slot = rlx_link_reserve(&a->links, &a->links.out[index]);
        s->batch = slot ? slot->large : NULL;
        return;
    }
    if (!has_room(net_link(a, index)))
        return;
    s->request =
        rlx_net_new_request(&a->transport, (rlxNetBuffer_t){.bytes = RLX_BATCH_BYTES}, NULL);
    if (s->request)
        s->batch = s->request->buffer.data;
    else
        rlx_error_keep(&a->failure, RLX_NO_MEMORY("a message"));
}

void *rlx_aggregator_reserve(rlx_aggregator *a, int peer, rlx_link_class stream, size_t bytes)
{
    const size_t index = stream_index(peer, stream);
    rlx_record_stream *s = &a->streams[index];
    if (s->written + record_bytes(bytes) > RLX_BATCH_BYTES)
        send_batch(a, index, false);
    if (!s->batch)
        start_batch(a, index);
    if (s->batch && !s->listed) {
        s->listed = true;
        a->unsealed[a->nunsealed++] = index;
    }
    return s->batch ? s->batch + s->written + sizeof(rlx_record) : NULL;
}

void rlx_aggregator_commit(rlx_aggregator *a, int peer, rlx_link_class stream, rlx_record record)
{
    rlx_record_stream *s = &a->streams[stream_index(peer, stream)];
    char *at = s->batch + s->written;
    memcpy(at, &record, sizeof record);
    memset(at + sizeof record + record.bytes, 0, -(size_t)record.bytes % sizeof record);
    s->written += record_bytes(record.bytes);
}

bool rlx_aggregator_write(rlx_aggregator *a, int peer, rlx_link_class stream, rlx_record record,
                          const void *payload)
{
    void *room = rlx_aggregator_reserve(a, peer, stream, record.bytes);
    if (room && record.bytes)
        memcpy(room, payload, record.bytes);
    if (room)
        rlx_aggregator_commit(a, peer, stream, record);
    return room;
}

/* A direct record has its header in the place of the slice's signature, and 1 as its scalar. */
bool rlx_aggregator_write_direct(rlx_aggregator *a, int peer, rlx_link_class stream,
                                 rlx_record record, const void *payload, unsigned *unsent)
{
    const size_t index = stream_index(peer, stream);
    if (!is_remote(a, index))
        return rlx_aggregator_write(a, peer, stream, record, payload);
    if (rlx_node_has_left(a->node, peer))
        return true;
    if (a->streams[index].written)
        send_batch(a, index, false);
    rlx_net_link *link = net_link(a, index);
    if (!has_room(link))
        return false;
    rlx_net_request *request = rlx_net_new_request(
        &a->transport, (rlxNetBuffer_t){(void *)payload, .bytes = record.bytes}, unsent);
    if (request) {
        _Static_assert(sizeof record == sizeof request->header.signature, "it takes that place");
        memcpy(&request->header.signature, &record, sizeof record);
        request->header.scalar = 1;
    }
    rlx_error_keep(&a->failure, request ? rlx_net_send(&a->transport, link, request)
                                        : RLX_NO_MEMORY("a message"));
    return request;
}

bool rlx_aggregator_is_direct(const rlx_net_header *header, size_t bytes, rlx_record *record)
{
    memcpy(record, &header->signature, sizeof *record);
    record->bytes = bytes;
    return header->scalar;
}

uint64_t rlx_aggregator_lend(rlx_aggregator *a, int peer, rlx_link_class stream)
{
    const size_t index = stream_index(peer, stream);
    send_batch(a, index, true);
    return a->links.out[index].refs_until;
}

bool rlx_aggregator_was_read(rlx_aggregator *a, int peer, rlx_link_class stream, uint64_t position)
{
    return !position || rlx_link_has_credit(&a->links.out[stream_index(peer, stream)], position);
}

void rlx_aggregator_seal(rlx_aggregator *a)
{
    while (a->nunsealed) {
        const size_t index = a->unsealed[--a->nunsealed];
        rlx_record_stream *s = &a->streams[index];
        if (s->written)
            send_batch(a, index, false);
        else if (s->request)
            rlx_net_cancel_request(&a->transport, s->request);
        *s = (rlx_record_stream){.read = s->read};
    }
}

/* Reading */

typedef struct {
    rlx_record_reader *reader;
    void *user;
    bool *moved;
} reading;

/* Returns rlxInProgress unless it has come to the batch's end. */
static rlxResult_t read_batch(rlx_aggregator *a, size_t index, const char *batch, uint64_t bytes,
                              const reading *r)
{
    rlx_record_stream *s = &a->streams[index];
    while (s->read < bytes) {
        rlx_record record = {0};
        const bool sound = bytes <= RLX_BATCH_BYTES && bytes % sizeof record == 0;
        if (sound)
            memcpy(&record, batch + s->read, sizeof record);
        if (!sound || record_bytes(record.bytes) > bytes - s->read)
            return RLX_BLAME(rlxRemoteError, rlxErrorBadData, peer_of(index),
                             "rank %d got a damaged message from rank %d", a->node->team->rank,
                             peer_of(index));
        RLX_TRY(r->reader(r->user, peer_of(index), index % RLX_LINK_CLASSES, record,
                          batch + s->read + sizeof record));
        s->read += record_bytes(record.bytes);
        *r->moved = true;
    }
    s->read = 0;
    return rlxSuccess;
}

static rlxResult_t read_from_node(rlx_aggregator *a, size_t index, const reading *r)
{
    bool by_ref;
    const rlx_slot *slot = rlx_link_peek(&a->links.in[index], &by_ref);
    if (!slot)
        return rlxInProgress;
    RLX_TRY(read_batch(a, index, slot->large, slot->signature.bytes, r));
    rlx_link_return(&a->links, &a->links.in[index]);
    return rlxSuccess;
}

static rlxResult_t read_from_network(rlx_aggregator *a, rlx_net_link *link, const reading *r)
{
    const rlx_net_request *request = rlx_net_try_receive(&a->transport, link);
    if (!request)
        return rlxInProgress;
    const int peer = link->peer->rank;
    const rlxNetBuffer_t slice = request->buffer;
    rlx_record record;
    RLX_TRY(rlx_aggregator_is_direct(&request->header, slice.bytes, &record)
                ? r->reader(r->user, peer, link->index, record, slice.data)
                : read_batch(a, stream_index(peer, link->index), slice.data, slice.bytes, r));
    *r->moved = true;
    rlx_net_consume(&a->transport, link);
    return rlxSuccess;
}

static rlxResult_t failure_only(rlxResult_t result)
{
    return result == rlxInProgress ? rlxSuccess : result;
}

static rlxResult_t poll_network(rlx_aggregator *a, const reading *r)
{
    rlx_net_transport *transport = &a->transport;
    RLX_TRY(rlx_net_progress(transport, r->moved));
    for (rlx_net_link *link = rlx_net_take_events(transport); link;) {
        RLX_TRY(failure_only(read_from_network(a, link, r)));
        link = rlx_net_next_event(transport, link, rlx_net_link_has_events(link));
    }
    return rlx_net_flush(transport);
}

rlxResult_t rlx_aggregator_poll(rlx_aggregator *a, rlx_record_reader *reader, void *user,
                                bool *moved)
{
    const reading r = {reader, user, moved};
    for (int local_rank = 0; local_rank < a->node->nlocal; local_rank++)
        for (int stream = 0; stream < RLX_LINK_CLASSES; stream++)
            RLX_TRY(failure_only(
                read_from_node(a, stream_index(a->node->ranks[local_rank], stream), &r)));
    if (rlx_net_is_open(&a->transport))
        RLX_TRY(poll_network(a, &r));
    rlx_aggregator_seal(a);
    return rlx_error_raise(&a->failure);
}

/* NULL for a rank on this node, and for one with which nothing has passed. */
static const rlx_net_peer *net_peer(const rlx_aggregator *a, int peer)
{
    return rlx_team_is_remote(a->node->team, peer) ? a->transport.peers[peer] : NULL;
}

rlxResult_t rlx_aggregator_expect(rlx_aggregator *a, int peer)
{
    if (net_peer(a, peer))
        rlx_net_expect(&a->transport, net_peer(a, peer));
    return rlx_error_raise(&a->transport.failure);
}

bool rlx_aggregator_has_ended(rlx_aggregator *a, int peer, rlx_link_class stream)
{
    const size_t index = stream_index(peer, stream);
    bool by_ref;
    if (!rlx_node_has_left(a->node, peer))
        return false;
    if (!is_remote(a, index))
        return !rlx_link_peek(&a->links.in[index], &by_ref);

    const rlx_net_link *link = net_link(a, index);
    if (link && !link->peer->left && rlx_net_is_open(&a->transport))
        rlx_error_keep(&a->failure, rlx_net_flush(&a->transport)); /* which notes it */
    return link && rlx_net_has_drained(&a->transport, link->peer) && !rlx_net_link_next(link);
}

/* A peer may send records that this rank never waits for. On TCP those make the kernel drop what a
 * process that has ended left unacknowledged, so even there only the peer's answer will do. */
uint64_t rlx_aggregator_deliver(rlx_aggregator *a, int peer, rlx_link_class stream)
{
    const rlx_net_peer *remote = net_peer(a, peer);
    rlx_net_request *last = a->streams[stream_index(peer, stream)].request;
    if (last)
        last->awaits_ack = true;
    rlx_aggregator_seal(a);
    return remote ? remote->links[stream].next_out : 0;
}

bool rlx_aggregator_has_delivered(rlx_aggregator *a, int peer, rlx_link_class stream,
                                  uint64_t position)
{
    const rlx_net_peer *remote = net_peer(a, peer);
    return !remote || remote->left || rlx_net_link_has_finished(&remote->links[stream], position);
}
