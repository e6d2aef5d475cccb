/* The net transport's data path: eager and rendezvous messages, credits and acknowledgements. */
#include "transport/net/internal.h"

#include "base/clock.h"

#include <string.h>

static uint64_t credit_cost(size_t bytes) { return bytes + sizeof(rlx_net_request); }

static rlx_net_peer *make_peer(rlx_net_transport *net, int rank)
{
    rlx_net_peer *peer = calloc(1, sizeof *peer + net->links_per_peer * sizeof *peer->links);
    if (!peer) {
        rlx_error_keep(&net->failure, RLX_NO_MEMORY("links to another node"));
        return NULL;
    }
    peer->rank = rank;
    if (rlx_node_has_left(net->node, rank))
        net->nleft = 0; /* so that the next flush marks it as lost */
    for (unsigned i = 0; i < net->links_per_peer; i++) {
        rlx_net_link *link = &peer->links[i];
        *link = (rlx_net_link){peer, .index = i};
        link->next_out = link->finished = RLX_FIRST_NET_SLOT;
        link->next_in = link->announced = link->cleared = RLX_FIRST_NET_SLOT;
        if (net->has_device_memory)
            link->clear_until = link->cleared += net->depth;
    }
    return net->peers[rank] = peer;
}

rlx_net_link *rlx_net_find_link(rlx_net_transport *net, int peer, unsigned index)
{
    rlx_net_peer *found = net->peers[peer] ? net->peers[peer] : make_peer(net, peer);
    return found ? &found->links[index] : NULL;
}

void rlx_net_add_event(rlx_net_transport *net, rlx_net_link *link)
{
    if (link->in_events)
        return;
    link->in_events = true;
    link->next_event = net->events;
    net->events = link;
}

rlx_net_link *rlx_net_take_events(rlx_net_transport *net)
{
    rlx_net_link *first = net->events;
    net->events = NULL;
    return first;
}

rlx_net_link *rlx_net_next_event(rlx_net_transport *net, rlx_net_link *link, bool keep)
{
    rlx_net_link *next = link->next_event;
    link->in_events = false;
    if (keep)
        rlx_net_add_event(net, link);
    return next;
}

static rlx_net_request *new_request(rlx_net_transport *net, rlx_net_link *link, void *data,
                                    size_t bytes)
{
    rlx_net_request *request = rlx_net_request_new(&net->pool, data, bytes);
    if (request)
        request->link = link;
    else
        rlx_error_keep(&net->failure, RLX_NO_MEMORY("a message"));
    return request;
}

rlx_net_request *rlx_net_new_request(rlx_net_transport *net, rlxNetBuffer_t buffer,
                                     unsigned *unsent)
{
    rlx_net_request *request = rlx_net_request_new(&net->pool, buffer.data, buffer.bytes);
    if (request && buffer.data)
        request->buffer.region = buffer.region;
    if (request)
        request->unsent = unsent;
    return request;
}

void rlx_net_queue_control(rlx_net_transport *net, rlx_net_link *link, rlx_net_kind kind,
                           uint64_t number)
{
    rlx_net_request *control = new_request(net, link, NULL, 0);
    if (!control)
        return;
    control->header.kind = kind;
    control->header.number = number;
    rlx_net_queue_push(&net->ready, control);
}

static bool carries_slice(const rlx_net_header *header)
{
    return header->kind == RLX_NET_EAGER || header->kind == RLX_NET_RENDEZVOUS;
}

void rlx_net_count_unfinished(rlx_net_transport *net, rlx_net_link *link, rlx_net_request *request)
{
    request->link = link;
    if (request->unsent)
        ++*request->unsent;
    if (!rlx_net_drops_for(net, link->peer)) {
        net->unfinished++;
        link->peer->unfinished++;
    }
}

void rlx_net_finish(rlx_net_transport *net, rlx_net_request *request)
{
    rlx_net_link *link = request->link;
    net->moved = true;
    if (request->unsent)
        --*request->unsent;
    if (!rlx_net_drops_for(net, link->peer)) {
        net->unfinished--;
        link->peer->unfinished--;
    }
    if (carries_slice(&request->header)) {
        rlx_net_request **place = &link->in_flight;
        while (*place != request)
            place = &(*place)->next;
        *place = request->next;
        link->finished++;
    }
    if (net->hooks.finished)
        net->hooks.finished(net->hooks.user, link);
    request->abandoned = request->in_network && !link->peer->broken;
    if (!request->abandoned)
        rlx_net_request_free(&net->pool, request);
}

static void read_ack(rlx_net_transport *net, const rlx_net_link *link, uint64_t number)
{
    rlx_net_request *request = link->in_flight;
    while (request && request->header.number != number)
        request = request->next;
    if (!request)
        return;
    request->awaits_ack = false;
    if (!request->in_network)
        rlx_net_finish(net, request);
}

static void handle_control(rlx_net_transport *net, rlx_net_link *link,
                           const rlx_net_header *control)
{
    if (control->kind == RLX_NET_ACK)
        read_ack(net, link, control->number);
    if (control->kind == RLX_NET_GOODBYE) {
        link->peer->said_goodbye = true;
        link->peer->consumed = control->number;
    }
    /* After a fallback, any message but a pong makes the peer follow. */
    if (control->kind == RLX_NET_PING)
        rlx_net_queue_control(net, link, net->fell_back ? RLX_NET_CREDIT : RLX_NET_PONG, 0);
    if (control->kind == RLX_NET_PONG)
        link->peer->liveness.pinged = false;
    if (control->kind == RLX_NET_CTS)
        link->clear_until = rlx_max(link->clear_until, control->number);
    if (control->kind == RLX_NET_CTS && net->has_device_memory)
        net->hooks.finished(net->hooks.user, link);
    if (control->kind == RLX_NET_RTS) {
        link->announced = rlx_max(link->announced, control->number + 1);
        rlx_net_add_event(net, link);
    }
    while (control->kind == RLX_NET_CTS && link->awaiting_cts.head &&
           link->awaiting_cts.head->header.number < control->number) {
        link->awaiting_cts.head->pending = false;
        rlx_net_queue_push(&net->ready, rlx_net_queue_pop(&link->awaiting_cts));
    }
}

static bool has_come_before(const rlx_net_link *link, uint64_t number)
{
    const rlx_net_request *request = link->arrivals;
    while (request && request->header.number != number)
        request = request->next;
    return request || number < link->next_in;
}

static rlx_net_request *admit_slice(rlx_net_transport *net, rlx_net_link *link,
                                    const rlx_net_header *header, size_t bytes)
{
    const uint64_t number = header->number;
    if (net->fell_back && has_come_before(link, number)) {
        rlx_net_request *repeat = new_request(net, link, NULL, bytes);
        if (repeat)
            repeat->is_repeat = true;
        return repeat;
    }
    rlxNetBuffer_t given = {0};
    if (net->hooks.place)
        given = net->hooks.place(net->hooks.user, link, header, bytes);
    if (!given.data && number == link->next_in) {
        if (net->hooks.arriving)
            net->hooks.arriving(net->hooks.user, link);
        if (bytes <= link->receive_buffer.bytes)
            given = link->receive_buffer;
    }
    rlx_net_request *request = new_request(net, link, given.data, bytes);
    if (!request)
        return NULL;
    if (given.data)
        request->buffer.region = given.region;

    rlx_net_request **place = &link->arrivals;
    while (*place && (*place)->header.number < number)
        place = &(*place)->next;
    request->next = *place;
    *place = request;
    rlx_net_add_event(net, link);
    return request;
}

static bool is_valid(const rlx_net_transport *net, int rank, const rlx_net_header *header,
                     size_t bytes)
{
    return rank >= 0 && rank < net->team->nranks && rlx_team_is_remote(net->team, rank) &&
           header->kind < RLX_NET_FLUSH && header->link < net->links_per_peer &&
           (rlx_net_is_access(header) ? net->fell_back
                                      : bytes <= (carries_slice(header) ? net->longest_slice : 0));
}

static int reject(rlx_net_transport *net, int rank)
{
    rlx_error_keep(&net->failure,
                   RLX_BLAME(rlxRemoteError, rlxErrorBadData, rank,
                             "rank %d got a damaged message from rank %d", net->team->rank, rank));
    return 1;
}

int rlx_net_on_receive(void *user, int rank, const void *raw_header, size_t bytes,
                       rlxNetBuffer_t *buffer)
{
    rlx_net_transport *net = user;
    rlx_net_header header;
    memcpy(&header, raw_header, sizeof header);
    if (!is_valid(net, rank, &header, bytes))
        return reject(net, rank);
    rlx_net_link *link = rlx_net_find_link(net, rank, header.link);
    if (!link)
        return 1;
    link->peer->heard = link->peer->liveness.has_answered = true;
    link->peer->credited = rlx_max(link->peer->credited, header.credited);
    handle_control(net, link, &header);

    rlx_net_request *request = carries_slice(&header) ? admit_slice(net, link, &header, bytes)
                               : rlx_net_is_access(&header)
                                   ? rlx_net_admit_access(net, link, &header, bytes)
                                   : new_request(net, link, NULL, 0);
    if (!request)
        return net->failure.result == rlxSuccess ? reject(net, rank) : 1;
    request->header = header;
    request->incoming = request->pending = true;
    *buffer = request->buffer;
    return 0;
}

void rlx_net_on_done(void *user, void *token)
{
    rlx_net_transport *net = user;
    rlx_net_request *request = token;
    rlx_net_link *link = request->link;
    net->moved = true;
    link->peer->reached = true;
    if (request->incoming && link->peer->lost)
        link->peer->lost_since = rlx_now();

    if (rlx_net_is_access(&request->header)) {
        rlx_net_on_access_done(net, request);
    } else if (request->incoming && carries_slice(&request->header)) {
        request->pending = false;
        if (request->header.wants_ack)
            rlx_net_queue_control(net, link, RLX_NET_ACK, request->header.number);
        if (request->is_repeat)
            rlx_net_request_free(&net->pool, request);
    } else if (!request->abandoned && carries_slice(&request->header)) {
        request->in_network = false;
        if (!request->awaits_ack)
            rlx_net_finish(net, request);
    } else {
        rlx_net_request_free(&net->pool, request);
    }
}

rlxResult_t rlx_net_connect_once(rlx_net_transport *net, rlx_net_peer *peer)
{
    if (peer->connected)
        return rlxSuccess;
    peer->connected = true;
    peer->lost_since = rlx_now();
    return rlx_network_connect(&net->network, peer->rank);
}

static rlxResult_t post(rlx_net_transport *net, rlx_net_request *request)
{
    rlx_net_link *link = request->link;
    rlx_net_peer *peer = link->peer;
    if (peer->lost) {
        if (carries_slice(&request->header) && peer->left && !net->drops_for_departed)
            rlx_net_report_left(net, peer, "it to receive data");
        rlx_net_request_free(&net->pool, request); /* a slice stays unfinished */
        return rlxSuccess;
    }
    if (carries_slice(&request->header)) {
        request->in_network = true;
        request->awaits_ack |=
            rlx_net_acks_all(net) || peer->spent - peer->credited > net->credit_limit / 2;
        request->next = link->in_flight;
        link->in_flight = request;
    }
    const rlx_net_kind kind = request->header.kind;
    if (kind == RLX_NET_PUT || kind == RLX_NET_GET) {
        request->in_network = request->awaits_ack = true;
        rlx_net_queue_push(&peer->accesses, request);
    }
    peer->liveness.unconfirmed |= kind == RLX_NET_RTS || kind == RLX_NET_CTS;
    RLX_TRY(rlx_net_connect_once(net, peer));
    request->header.link = link->index;
    request->header.credited = peer->reported = peer->freed;
    request->header.wants_ack = request->awaits_ack;
    return net->network.api->send(net->network.instance, peer->rank, &request->header,
                                  kind == RLX_NET_GET ? &(rlxNetBuffer_t){.token = request}
                                                      : &request->buffer);
}

rlxResult_t rlx_net_flush(rlx_net_transport *net)
{
    if (net->nleft != rlx_node_count_left(net->node))
        rlx_net_mark_departures(net);
    while (net->ready.head)
        RLX_TRY(post(net, rlx_net_queue_pop(&net->ready)));
    return rlx_error_raise(&net->failure);
}

rlxResult_t rlx_net_send(rlx_net_transport *net, rlx_net_link *link, rlx_net_request *request)
{
    rlx_net_peer *peer = link->peer;
    const uint64_t cost = credit_cost(request->buffer.bytes);
    rlx_net_count_unfinished(net, link, request);
    request->header.number = link->next_out++;
    peer->traffic.slots_sent++;
    peer->traffic.bytes_sent += request->buffer.bytes;

    /* An acknowledgement covers all that TCP carried earlier, but this slice may overtake those
     * that wait for a clear to send. */
    for (rlx_net_request *waiting = link->awaiting_cts.head; waiting && request->awaits_ack;
         waiting = waiting->next)
        waiting->awaits_ack = true;

    if (!net->has_device_memory && peer->spent + cost <= peer->credited + net->credit_limit) {
        peer->spent += cost;
        request->header.kind = RLX_NET_EAGER;
        rlx_net_queue_push(&net->ready, request);
    } else if (request->header.number < link->clear_until) {
        request->header.kind = RLX_NET_RENDEZVOUS;
        rlx_net_queue_push(&net->ready, request);
    } else {
        request->header.kind = RLX_NET_RENDEZVOUS;
        request->pending = true;
        rlx_net_queue_push(&link->awaiting_cts, request);
        rlx_net_queue_control(net, link, RLX_NET_RTS, request->header.number);
    }
    return rlx_net_flush(net);
}

bool rlx_net_link_has_finished(const rlx_net_link *link, uint64_t number)
{
    uint64_t earlier = link->next_out - link->finished;
    const rlx_net_request *const lists[] = {link->awaiting_cts.head, link->in_flight};
    for (size_t i = 0; i < RLX_COUNT_OF(lists); i++)
        for (const rlx_net_request *request = lists[i]; request; request = request->next)
            earlier -= request->header.number >= number;
    return earlier == 0;
}

const rlx_net_request *rlx_net_try_receive(rlx_net_transport *net, rlx_net_link *link)
{
    const uint64_t wanted = rlx_min(link->announced, link->next_in + net->depth);
    if (link->cleared < wanted) {
        link->cleared = wanted;
        rlx_net_queue_control(net, link, RLX_NET_CTS, link->cleared);
    }
    return rlx_net_link_next(link);
}

const rlx_net_request *rlx_net_peek(rlx_net_transport *net, rlx_net_link *link)
{
    const rlx_net_request *request = rlx_net_try_receive(net, link);
    /* Where credits are too few for a slice, the one that a call waits for is cleared unasked. That
     * saves a round trip, which would come before the network's own rendezvous. */
    if (!request && link->came_by_rendezvous && link->cleared <= link->next_in && !link->arrivals &&
        rlx_net_acks_all(net)) {
        link->cleared = link->next_in + 1;
        rlx_net_queue_control(net, link, RLX_NET_CTS, link->cleared);
    }
    if (request || !link->peer->lost)
        return request;
    rlx_net_expect(net, link->peer);
    if (rlx_net_has_drained(net, link->peer))
        rlx_net_report_left(net, link->peer,
                            link->index % RLX_LINK_CLASSES == RLX_LINK_P2P
                                ? "the send for its rlxRecv"
                                : "its part in a collective");
    return NULL;
}

void rlx_net_consume(rlx_net_transport *net, rlx_net_link *link)
{
    rlx_net_peer *peer = link->peer;
    rlx_net_request *request = link->arrivals;
    link->arrivals = request->next;
    link->next_in++;
    link->came_by_rendezvous = request->header.kind == RLX_NET_RENDEZVOUS;
    link->receive_buffer.data = NULL;
    peer->traffic.slots_received++;
    peer->traffic.bytes_received += request->buffer.bytes;
    if (request->header.kind == RLX_NET_EAGER)
        peer->freed += credit_cost(request->buffer.bytes);
    rlx_net_request_free(&net->pool, request);

    if (net->has_device_memory)
        rlx_net_queue_control(net, link, RLX_NET_CTS, link->cleared = link->next_in + net->depth);

    /* Every message returns credits, so only one-way traffic needs a message for that alone. */
    if (peer->freed - peer->reported > net->credit_limit / 2) {
        peer->reported = peer->freed;
        rlx_net_queue_control(net, link, RLX_NET_CREDIT, 0);
    }
}

rlxResult_t rlx_net_progress(rlx_net_transport *net, bool *moved)
{
    int bytes_moved = 0;
    RLX_TRY(rlx_net_flush(net));
    RLX_TRY(net->network.api->progress(net->network.instance, &bytes_moved));
    if (rlx_net_has_standby(net)) {
        RLX_TRY(rlx_net_flush(net));
        RLX_TRY(rlx_net_watch_paths(net));
    }
    for (rlx_net_peer *peer = net->lost; peer && net->unfinished; peer = peer->next_lost)
        if (peer->unfinished)
            rlx_net_settle_sends(net, peer);
    RLX_TRY(rlx_net_flush(net));
    if (bytes_moved || net->moved) {
        const unsigned moves = atomic_load_explicit(&net->moves, memory_order_relaxed);
        atomic_store_explicit(&net->moves, moves + 1, memory_order_relaxed);
        *moved = true;
    }
    net->moved = false;
    return rlxSuccess;
}

int rlx_net_arm(rlx_net_transport *net)
{
    if (rlx_net_has_standby(net))
        return rlx_net_arm_both(net);
    return rlx_net_is_open(net) ? net->network.api->arm(net->network.instance) : -1;
}

rlxResult_t rlx_net_catch_up(rlx_net_transport *net)
{
    int wake = -1;
    for (int i = 0; i < 64 && wake < 0; i++) {
        bool moved = false;
        RLX_TRY(rlx_net_progress(net, &moved));
        if (!moved && !rlx_net_can_arm(net))
            break;
        if (!moved)
            wake = rlx_net_arm(net);
    }
    atomic_store(&net->wake, wake);
    return rlxSuccess;
}
