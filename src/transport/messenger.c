#include "transport/messenger.h"

#include "base/clock.h"

#include <string.h>

#define LEAST_ALLOWANCE (2 * RLX_KIB)
#define MOST_ALLOWANCE (4 * RLX_MIB)

/* A connection also breaks when its peer gives up because of a third rank. The control plane knows
 * who is to blame, and gets this long to say so. */
#define VERDICT_SECONDS 2

/* A live peer takes what was sent much sooner, even between its calls. */
#define PATIENCE_SECONDS 60

static uint64_t price(size_t bytes) { return bytes + sizeof(rlx_parcel); }

static void push(rlx_parcel_queue *queue, rlx_parcel *parcel)
{
    parcel->next = NULL;
    *(queue->head ? &queue->tail->next : &queue->head) = parcel;
    queue->tail = parcel;
}

static rlx_parcel *pop(rlx_parcel_queue *queue)
{
    rlx_parcel *parcel = queue->head;
    queue->head = parcel->next;
    return parcel;
}

static rlx_net_peer *find_peer(rlx_messenger *m, int rank)
{
    if (m->peers[rank])
        return m->peers[rank];
    rlx_net_peer *peer = calloc(1, sizeof *peer + m->links_per_peer * sizeof *peer->links);
    if (!peer) {
        rlx_error_keep(&m->failure, RLX_NO_MEMORY("links to another node"));
        return NULL;
    }
    peer->rank = rank;
    for (unsigned i = 0; i < m->links_per_peer; i++) {
        rlx_net_link *link = &peer->links[i];
        *link = (rlx_net_link){peer, .index = i};
        link->next_out = link->finished = RLX_FIRST_NET_SLOT;
        link->next_in = link->offered = link->fetched = RLX_FIRST_NET_SLOT;
    }
    return m->peers[rank] = peer;
}

rlx_net_link *rlx_messenger_link(rlx_messenger *m, int peer, unsigned index)
{
    rlx_net_peer *found = find_peer(m, peer);
    return found ? &found->links[index] : NULL;
}

static void make_news(rlx_messenger *m, rlx_net_link *link)
{
    if (link->in_news)
        return;
    link->in_news = true;
    link->next_news = m->news;
    m->news = link;
}

rlx_net_link *rlx_messenger_take_news(rlx_messenger *m)
{
    rlx_net_link *first = m->news;
    m->news = NULL;
    return first;
}

rlx_net_link *rlx_messenger_pass_news(rlx_messenger *m, rlx_net_link *link, bool keep)
{
    rlx_net_link *next = link->next_news;
    link->in_news = false;
    if (keep)
        make_news(m, link);
    return next;
}

void rlx_messenger_need(rlx_messenger *m, const rlx_net_peer *peer)
{
    if (peer->lost && !m->needed) {
        m->needed = peer;
        m->needed_since = rlx_now();
    }
}

static rlx_parcel *new_parcel(rlx_messenger *m, rlx_net_link *link, void *data, size_t bytes)
{
    rlx_parcel *parcel = rlx_parcel_new(&m->depot, data, bytes);
    if (parcel)
        parcel->link = link;
    else
        rlx_error_keep(&m->failure, RLX_NO_MEMORY("a message"));
    return parcel;
}

static void write_note(rlx_messenger *m, rlx_net_link *link, rlx_net_kind kind, uint64_t number)
{
    rlx_parcel *note = new_parcel(m, link, NULL, 0);
    if (!note)
        return;
    note->envelope.kind = kind;
    note->envelope.number = number;
    push(&m->ready, note);
}

static bool carries_slice(const rlx_envelope *envelope)
{
    return envelope->kind == RLX_NET_EAGER || envelope->kind == RLX_NET_FETCHED;
}

/* The network's callbacks. They only queue what has to be sent. */

static void read_note(rlx_messenger *m, rlx_net_link *link, const rlx_envelope *note)
{
    if (note->kind == RLX_NET_OFFER) {
        link->offered = rlx_max(link->offered, note->number + 1);
        make_news(m, link);
    }
    while (note->kind == RLX_NET_FETCH && link->offers.head &&
           link->offers.head->envelope.number < note->number) {
        link->offers.head->held_up = false;
        push(&m->ready, pop(&link->offers));
    }
}

static rlx_parcel *admit_slice(rlx_messenger *m, rlx_net_link *link, uint64_t number, size_t bytes)
{
    const bool is_next = number == link->next_in;
    if (is_next && m->hooks.arriving)
        m->hooks.arriving(m->hooks.user, link);
    const bool lands = is_next && link->landing.data && bytes <= link->landing.bytes;
    rlx_parcel *parcel = new_parcel(m, link, lands ? link->landing.data : NULL, bytes);
    if (!parcel)
        return NULL;
    if (lands)
        parcel->buffer.region = link->landing.region;

    rlx_parcel **place = &link->arrivals;
    while (*place && (*place)->envelope.number < number)
        place = &(*place)->next;
    parcel->next = *place;
    *place = parcel;
    make_news(m, link);
    return parcel;
}

static bool is_sound(const rlx_messenger *m, int rank, const rlx_envelope *envelope, size_t bytes)
{
    return rank >= 0 && rank < m->roster->nranks && rlx_roster_is_remote(m->roster, rank) &&
           envelope->kind < RLX_NET_KINDS && envelope->link < m->links_per_peer &&
           bytes <= (carries_slice(envelope) ? m->depot.slot_bytes : 0);
}

static int on_receive(void *user, int rank, const void *header, size_t bytes,
                      rlxNetBuffer_t *buffer)
{
    rlx_messenger *m = user;
    rlx_envelope envelope;
    memcpy(&envelope, header, sizeof envelope);
    if (!is_sound(m, rank, &envelope, bytes)) {
        rlx_error_keep(&m->failure, RLX_BLAME(rlxRemoteError, rlxErrorBadData, rank,
                                              "rank %d got a damaged message from rank %d",
                                              m->roster->rank, rank));
        return 1;
    }
    rlx_net_link *link = rlx_messenger_link(m, rank, envelope.link);
    if (!link)
        return 1;
    link->peer->refunded = rlx_max(link->peer->refunded, envelope.refunded);
    read_note(m, link, &envelope);

    rlx_parcel *parcel = carries_slice(&envelope) ? admit_slice(m, link, envelope.number, bytes)
                                                  : new_parcel(m, link, NULL, 0);
    if (!parcel)
        return 1;
    parcel->envelope = envelope;
    parcel->incoming = parcel->held_up = true;
    *buffer = parcel->buffer;
    return 0;
}

static void on_done(void *user, void *token)
{
    rlx_messenger *m = user;
    rlx_parcel *parcel = token;
    rlx_net_link *link = parcel->link;
    m->moved = true;
    if (carries_slice(&parcel->envelope) && parcel->incoming) {
        parcel->held_up = false;
        return;
    }
    if (carries_slice(&parcel->envelope) || parcel->envelope.kind > RLX_NET_KINDS) {
        m->unfinished--;
        link->peer->unfinished--;
        if (parcel->unsent)
            --*parcel->unsent;
    }
    if (carries_slice(&parcel->envelope)) {
        link->finished++;
        if (m->hooks.finished)
            m->hooks.finished(m->hooks.user, link);
    }
    rlx_parcel_free(&m->depot, parcel);
}

static void on_lost(void *user, int rank, int status, const char *reason)
{
    rlx_messenger *m = user;
    rlx_net_peer *peer = rank >= 0 && rank < m->roster->nranks ? find_peer(m, rank) : NULL;
    if (!peer || peer->lost)
        return;
    peer->lost = true;
    peer->status = status;
    peer->reason = reason ? strdup(reason) : NULL;
    for (unsigned i = 0; i < m->links_per_peer; i++)
        make_news(m, &peer->links[i]);
    if (peer->unfinished)
        rlx_messenger_need(m, peer);
}

static int has_stopped(void *user) { return atomic_load(((const rlx_messenger *)user)->stop) != 0; }

rlxResult_t rlx_messenger_open(rlx_messenger *m, rlx_bootstrap *b, const rlx_node *node,
                               const rlx_settings *settings, const rlx_geometry *geometry)
{
    const size_t budget = settings->net_bytes / 2;
    const rlx_roster *roster = m->roster = node->roster;
    m->stop = &node->board->stop;
    m->depth = geometry->depth;
    m->links_per_peer = RLX_LINK_CLASSES * geometry->channels;
    m->allowance = rlx_min(rlx_max(budget / (roster->nranks - 1), LEAST_ALLOWANCE), MOST_ALLOWANCE);
    m->network.setup = (rlxNetSetup_t){.user = m,
                                       .receive = on_receive,
                                       .done = on_done,
                                       .lost = on_lost,
                                       .abandoned = has_stopped};
    RLX_TRY(rlx_network_open(&m->network, b, settings, &roster->placement));

    m->peers = calloc(roster->nranks, sizeof(rlx_net_peer *));
    if (!m->peers)
        return RLX_NO_MEMORY("links to other nodes");
    RLX_TRY(rlx_depot_open(&m->depot, geometry->slot_bytes[RLX_LINK_MAIN], budget));
    RLX_TRY(rlx_messenger_register(m, m->depot.pool, m->depot.pool_bytes, &m->depot.region));
    m->patience = PATIENCE_SECONDS;
    return rlxSuccess;
}

void rlx_messenger_shut(rlx_messenger *m) { rlx_network_shut(&m->network, 0); }

void rlx_messenger_close(rlx_messenger *m)
{
    rlx_network_shut(&m->network, m->stop && !has_stopped(m) ? m->patience : 0);
    for (int rank = 0; m->peers && rank < m->roster->nranks; rank++) {
        if (m->peers[rank])
            free(m->peers[rank]->reason);
        free(m->peers[rank]);
    }
    free(m->peers);
    rlx_depot_close(&m->depot);
}

rlxResult_t rlx_messenger_register(rlx_messenger *m, void *data, size_t bytes, void **region)
{
    const void *key;
    size_t key_bytes;
    return m->network.api->registerMemory(m->network.instance, data, bytes, region, &key,
                                          &key_bytes);
}

static rlxResult_t connect_once(rlx_messenger *m, rlx_net_peer *peer)
{
    const bool connected = peer->connected;
    peer->connected = true;
    return connected ? rlxSuccess : rlx_network_connect(&m->network, peer->rank);
}

rlxResult_t rlx_messenger_flush(rlx_messenger *m)
{
    while (m->ready.head) {
        rlx_parcel *parcel = pop(&m->ready);
        rlx_net_peer *peer = parcel->link->peer;
        if (peer->lost)
            continue;
        RLX_TRY(connect_once(m, peer));
        parcel->envelope.link = parcel->link->index;
        parcel->envelope.refunded = peer->reported = peer->freed;
        RLX_TRY(m->network.api->send(m->network.instance, peer->rank, &parcel->envelope,
                                     &parcel->buffer));
    }
    return rlx_error_raise(&m->failure);
}

static void count_out(rlx_messenger *m, rlx_net_link *link, rlx_parcel *parcel)
{
    parcel->link = link;
    if (parcel->unsent)
        ++*parcel->unsent;
    m->unfinished++;
    link->peer->unfinished++;
    rlx_messenger_need(m, link->peer);
}

rlxResult_t rlx_messenger_import_key(rlx_messenger *m, int peer, const void *key, size_t bytes,
                                     void **imported)
{
    rlx_net_peer *found = find_peer(m, peer);
    if (!found || found->lost)
        return found ? rlxSuccess : rlxSystemError;
    RLX_TRY(connect_once(m, found));
    return m->network.api->importKey(m->network.instance, peer, key, bytes, imported);
}

rlxResult_t rlx_messenger_access(rlx_messenger *m, rlx_net_link *link, rlx_parcel *parcel,
                                 void *imported, uint64_t at)
{
    const rlxNet_t *api = m->network.api;
    count_out(m, link, parcel);
    if (link->peer->lost)
        return rlxSuccess;
    if (parcel->envelope.kind == RLX_NET_FLUSH)
        return api->flush(m->network.instance, link->peer->rank, parcel);
    return (parcel->envelope.kind == RLX_NET_PUT ? api->put : api->get)(
        m->network.instance, link->peer->rank, imported, at, &parcel->buffer);
}

rlxResult_t rlx_messenger_send(rlx_messenger *m, rlx_net_link *link, rlx_parcel *parcel)
{
    rlx_net_peer *peer = link->peer;
    const uint64_t cost = price(parcel->buffer.bytes);
    count_out(m, link, parcel);
    parcel->envelope.number = link->next_out++;
    peer->traffic.slots_sent++;
    peer->traffic.bytes_sent += parcel->buffer.bytes;

    if (peer->spent + cost <= peer->refunded + m->allowance) {
        peer->spent += cost;
        parcel->envelope.kind = RLX_NET_EAGER;
        push(&m->ready, parcel);
    } else {
        parcel->envelope.kind = RLX_NET_FETCHED;
        parcel->held_up = true;
        push(&link->offers, parcel);
        write_note(m, link, RLX_NET_OFFER, parcel->envelope.number);
    }
    return rlx_messenger_flush(m);
}

const rlx_parcel *rlx_messenger_peek(rlx_messenger *m, rlx_net_link *link)
{
    const rlx_parcel *first = link->arrivals;
    const uint64_t wanted = rlx_min(link->offered, link->next_in + m->depth);
    if (link->fetched < wanted) {
        link->fetched = wanted;
        write_note(m, link, RLX_NET_FETCH, link->fetched);
    }
    if (first && first->envelope.number == link->next_in && !first->held_up)
        return first;
    rlx_messenger_need(m, link->peer);
    return NULL;
}

void rlx_messenger_consume(rlx_messenger *m, rlx_net_link *link)
{
    rlx_net_peer *peer = link->peer;
    rlx_parcel *parcel = link->arrivals;
    link->arrivals = parcel->next;
    link->next_in++;
    link->landing.data = NULL;
    peer->traffic.slots_received++;
    peer->traffic.bytes_received += parcel->buffer.bytes;
    if (parcel->envelope.kind == RLX_NET_EAGER)
        peer->freed += price(parcel->buffer.bytes);
    rlx_parcel_free(&m->depot, parcel);

    /* Every message carries the refund, so only one-way traffic needs a note of its own. */
    if (peer->freed - peer->reported > m->allowance / 2) {
        peer->reported = peer->freed;
        write_note(m, link, RLX_NET_REFUND, 0);
    }
}

rlxResult_t rlx_messenger_progress(rlx_messenger *m, bool *moved)
{
    int bytes_moved = 0;
    RLX_TRY(rlx_messenger_flush(m));
    RLX_TRY(m->network.api->progress(m->network.instance, &bytes_moved));
    RLX_TRY(rlx_messenger_flush(m));
    *moved |= bytes_moved || m->moved;
    m->moved = false;

    const rlx_net_peer *lost = m->needed;
    if (lost && rlx_now() - m->needed_since > VERDICT_SECONDS)
        return RLX_BLAME_STATUS(rlxRemoteError, rlxErrorNetwork, lost->rank, rlxOriginNetwork,
                                lost->status, "rank %d cannot reach rank %d (on %s) over %.32s: %s",
                                m->roster->rank, lost->rank, rlx_roster_host(m->roster, lost->rank),
                                m->network.api->name,
                                lost->reason ? lost->reason : "no reason was given");
    return rlxSuccess;
}

rlxResult_t rlx_messenger_catch_up(rlx_messenger *m)
{
    bool moved = true;
    for (int i = 0; i < 64 && moved; i++) {
        moved = false;
        RLX_TRY(rlx_messenger_progress(m, &moved));
    }
    return rlxSuccess;
}

void rlx_messenger_add_traffic(const rlx_messenger *m, rlx_traffic *by_rank)
{
    for (int rank = 0; m->peers && rank < m->roster->nranks; rank++) {
        if (!rlx_roster_is_remote(m->roster, rank))
            continue;
        const double waited = by_rank[rank].seconds_waited;
        by_rank[rank] = m->peers[rank] ? m->peers[rank]->traffic : (rlx_traffic){0};
        by_rank[rank].link = m->network.api->name;
        by_rank[rank].seconds_waited = waited;
    }
}
