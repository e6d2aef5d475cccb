/* Moves a net transport from UCX or libfabric to its standby network, TCP, when a path fails.
 *
 * UCX, which stands for both here, takes minutes to notice a cut, and cannot tell one from a peer
 * that has finished. So a rank that is owed an answer and hears nothing asks the peer on the
 * standby. If the peer keeps answering there and nowhere else, the path has failed. A peer that is
 * stopped or gone answers nowhere, and is left to the watchdog.
 *
 * The rank then closes its whole instance, which is the one way to get every buffer back from UCX,
 * and each peer does so when it first gets a message on the standby. Nothing is lost, because a
 * slice or an access is kept until it is acknowledged, and is sent again. The receiver drops a
 * slice that it has already. Control messages state totals, so they are simply said again. */
#include "transport/net/internal.h"

#include "base/clock.h"
#include "base/log.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#define SECONDS_PER_TICK 0.07
#define TICKS_TO_PING 3

/* How many answers on the standby, a tick apart, show that the path has failed. A connection that
 * is still being made gets longer, and so does a transfer that may just be slow. */
#define ANSWERS 4
#define ANSWERS_WHILE_CONNECTING 40
#define BYTES_PER_ANSWER RLX_MIB

/* A standby that takes this long to answer has had an outage too. UCX then gets time to send again:
 * its pauses double over TCP, and are a seventh of the longest outage over RDMA. */
#define TICKS_OF_OUTAGE 5
#define RETRY_SHARE 0.25

static void queue_again(rlx_net_transport *net, rlx_net_link *link)
{
    for (rlx_net_request **place = &link->arrivals, *request; (request = *place);) {
        if (request->pending) {
            *place = request->next;
            rlx_net_request_free(&net->pool, request);
        } else {
            place = &request->next;
        }
    }
    if (link->peer->lost)
        return;
    for (rlx_net_request *request; (request = link->in_flight);) {
        request->in_network = false;
        if (request->awaits_ack) {
            link->in_flight = request->next;
            rlx_net_queue_push(&net->ready, request);
        } else {
            rlx_net_finish(net, request);
        }
    }
    if (link->awaiting_cts.head)
        rlx_net_queue_control(net, link, RLX_NET_RTS, link->awaiting_cts.tail->header.number);
    if (link->cleared > link->next_in)
        rlx_net_queue_control(net, link, RLX_NET_CTS, link->cleared);
}

static void move_peer(rlx_net_transport *net, rlx_net_peer *peer)
{
    const bool used = peer->connected || peer->heard;
    peer->connected = peer->liveness.connected;
    if (peer->lost || peer->liveness.standby_lost)
        rlx_net_on_lost(net, peer->rank, peer->status, "the standby network has lost it too");
    for (unsigned i = 0; i < net->links_per_peer; i++)
        queue_again(net, &peer->links[i]);
    while (!peer->lost && peer->accesses.head)
        rlx_net_queue_push(&net->ready, rlx_net_queue_pop(&peer->accesses));
    if (used)
        rlx_net_queue_control(net, peer->links, RLX_NET_CREDIT, 0);
}

static void fall_back(rlx_net_transport *net)
{
    rlx_network_shut(&net->network, 0);
    net->network.api = net->standby.api;
    net->network.instance = net->standby.instance;
    net->network.addresses = net->standby.addresses;
    net->network.address_bytes = net->standby.address_bytes;
    net->standby.instance = net->standby.addresses = NULL;
    net->fell_back = net->moved = true;
    for (int rank = 0; rank < net->team->nranks; rank++)
        if (net->peers[rank])
            move_peer(net, net->peers[rank]);
}

static int on_standby_receive(void *user, int rank, const void *raw_header, size_t bytes,
                              rlxNetBuffer_t *buffer)
{
    rlx_net_transport *net = user;
    rlx_net_header header;
    memcpy(&header, raw_header, sizeof header);
    if (rlx_net_has_standby(net) && header.kind != RLX_NET_PING && header.kind != RLX_NET_PONG) {
        RLX_INFO("rank %d follows rank %d from %s to %s", net->team->rank, rank,
                 net->network.api->name, net->standby.api->name);
        fall_back(net);
    }
    if (net->fell_back)
        return rlx_net_on_receive(net, rank, raw_header, bytes, buffer);

    const rlx_net_link *link = bytes ? NULL : rlx_net_find_link(net, rank, 0);
    if (!link)
        return 1;
    rlx_net_liveness *liveness = &link->peer->liveness;
    if (header.kind == RLX_NET_PING) {
        net->owes_answers = liveness->is_owed_answer = true;
    } else {
        const double retry = RETRY_SHARE * net->network.setup.outageSeconds / SECONDS_PER_TICK;
        if (liveness->ticks >= liveness->asked_at + TICKS_OF_OUTAGE && !liveness->excused)
            liveness->excused = liveness->ticks + (unsigned)retry;
        liveness->asked = false;
        liveness->answers++;
    }
    *buffer = (rlxNetBuffer_t){0};
    return 0;
}

static void on_standby_done(void *user, void *token)
{
    if (token)
        rlx_net_on_done(user, token);
}

/* A peer is lost only once both networks say so, or one and the watchdog. */
static void on_standby_lost(void *user, int rank, int status, const char *reason)
{
    rlx_net_transport *net = user;
    const rlx_net_link *link = rlx_net_find_link(net, rank, 0);
    if (link)
        link->peer->liveness.standby_lost = true;
    if (link && (net->fell_back || link->peer->liveness.failed))
        rlx_net_on_lost(net, rank, status, reason);
}

static void on_first_lost(void *user, int rank, int status, const char *reason)
{
    rlx_net_transport *net = user;
    const rlx_net_link *link = rlx_net_has_standby(net) ? rlx_net_find_link(net, rank, 0) : NULL;
    if (!link || link->peer->left || link->peer->liveness.standby_lost) {
        rlx_net_on_lost(net, rank, status, reason);
    } else if (!link->peer->liveness.failed) {
        link->peer->liveness.failed = true;
        link->peer->status = status;
        link->peer->reason = reason ? strdup(reason) : NULL;
    }
}

rlxResult_t rlx_net_open_networks(rlx_net_transport *net, rlx_bootstrap *b,
                                  const rlx_settings *settings)
{
    net->standby.setup = net->network.setup;
    net->standby.setup.receive = on_standby_receive;
    net->standby.setup.done = on_standby_done;
    net->standby.setup.lost = on_standby_lost;
    net->network.setup.lost = on_first_lost;
    RLX_TRY(rlx_network_open(&net->network, &net->standby, b, settings, &net->team->placement));
    if (net->has_device_memory)
        rlx_network_shut(&net->standby, 0);
    if (rlx_net_has_standby(net) && (net->both_events = epoll_create1(EPOLL_CLOEXEC)) < 0)
        return RLX_FAIL_ERRNO(errno, "cannot watch two networks");
    return rlxSuccess;
}

int rlx_net_arm_both(rlx_net_transport *net)
{
    const rlx_network *const both[] = {&net->network, &net->standby};
    net->polls_standby = true;
    for (size_t i = 0; i < RLX_COUNT_OF(both); i++) {
        const int fd = both[i]->api->arm(both[i]->instance);
        if (fd < 0)
            return -1;
        if (fd != net->watched[i])
            epoll_ctl(net->both_events, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {0}});
        net->watched[i] = fd;
    }
    return net->both_events;
}

static rlxResult_t send_on_standby(rlx_net_transport *net, rlx_net_peer *peer, rlx_net_kind kind)
{
    static const rlx_net_header ping = {.kind = RLX_NET_PING}, pong = {.kind = RLX_NET_PONG};
    if (peer->lost || peer->liveness.standby_lost)
        return rlxSuccess;
    if (!peer->liveness.connected)
        RLX_TRY(rlx_network_connect(&net->standby, peer->rank));
    peer->liveness.connected = true;
    return net->standby.api->send(net->standby.instance, peer->rank,
                                  kind == RLX_NET_PING ? &ping : &pong, &(rlxNetBuffer_t){0});
}

/* Returns 0 if the peer owes this rank nothing. */
static size_t count_answers_needed(const rlx_net_transport *net, const rlx_net_peer *peer)
{
    bool is_owed = peer->liveness.pinged || peer->accesses.head;
    size_t largest = 0;
    for (const rlx_net_request *access = peer->accesses.head; access; access = access->next)
        largest = rlx_max(largest, access->buffer.bytes);
    for (unsigned i = 0; i < net->links_per_peer; i++)
        is_owed |= peer->links[i].in_flight != NULL;
    if (!is_owed || peer->liveness.failed)
        return is_owed;
    return (peer->liveness.has_worked ? ANSWERS : ANSWERS_WHILE_CONNECTING) +
           largest / BYTES_PER_ANSWER + peer->liveness.excused;
}

static void report_failure(const rlx_net_transport *net, const rlx_net_peer *peer)
{
    static atomic_bool warned;
    rlx_log(atomic_exchange(&warned, true) ? RLX_LOG_INFO : RLX_LOG_WARN,
            "rank %d cannot reach rank %d (on %s) over %s, so the communicator goes on over %s: %s",
            net->team->rank, peer->rank, rlx_team_host(net->team, peer->rank),
            net->network.api->name, net->standby.api->name,
            peer->reason ? peer->reason
            : peer->liveness.has_worked
                ? "the path has stopped carrying data"
                : "no connection came up between the devices that it chose");
}

static rlxResult_t watch_peer(rlx_net_transport *net, rlx_net_peer *peer)
{
    rlx_net_liveness *liveness = &peer->liveness;
    const size_t needed = count_answers_needed(net, peer);
    if (liveness->has_answered || !(needed || liveness->unconfirmed)) {
        liveness->has_worked |= liveness->has_answered;
        liveness->has_answered = false;
        liveness->ticks = liveness->answers = liveness->asked_at = liveness->excused = 0;
    } else if (++liveness->ticks < TICKS_TO_PING) {
        return rlxSuccess;
    } else if (!needed) {
        liveness->unconfirmed = false;
        liveness->pinged = true;
        liveness->ticks--;
        rlx_net_queue_control(net, peer->links, RLX_NET_PING, 0);
    } else if (liveness->answers >= needed) {
        report_failure(net, peer);
        fall_back(net);
    } else if (!liveness->asked) {
        liveness->asked = true;
        liveness->asked_at = liveness->ticks;
        return send_on_standby(net, peer, RLX_NET_PING);
    }
    return rlxSuccess;
}

rlxResult_t rlx_net_watch_paths(rlx_net_transport *net)
{
    const double now = rlx_now();
    const bool ticks = now >= net->next_tick;
    int moved = 0;
    if (!ticks && !net->polls_standby)
        return rlxSuccess;
    RLX_TRY(net->standby.api->progress(net->standby.instance, &moved));
    if (ticks) {
        net->next_tick = now + SECONDS_PER_TICK;
        net->awaits_answers = false;
    }
    for (int rank = 0; (ticks || net->owes_answers) && rank < net->team->nranks; rank++) {
        rlx_net_peer *peer = net->peers[rank];
        if (!peer || peer->lost || net->fell_back)
            continue;
        if (peer->liveness.is_owed_answer)
            RLX_TRY(send_on_standby(net, peer, RLX_NET_PONG));
        peer->liveness.is_owed_answer = false;
        if (ticks)
            RLX_TRY(watch_peer(net, peer));
        net->awaits_answers |= peer->liveness.asked;
    }
    net->polls_standby = moved || net->awaits_answers || net->owes_answers;
    net->owes_answers = false;
    return rlxSuccess;
}
