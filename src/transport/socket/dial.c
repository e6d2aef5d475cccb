#include "transport/socket/dial.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/progress_callbacks.h"
#include "transport/socket/socket.h"

#include <errno.h>
#include <string.h>

/* The wait for an address that drops packets. It covers four of TCP's own retries. */
#define CONNECT_SECONDS 20

/* A full listener drops callers that have sent nothing yet, so a caller tries this many more
 * times. */
#define REDIALS 4

/* The head start of the first paths over the others, and then the time that the others have to
 * show that a peer which refused the call is still there. */
#define WIDEN_SECONDS 0.1
#define DOUBT_SECONDS 0.1

static int weight(int errnum)
{
    static const int order[] = {EHOSTUNREACH, ETIMEDOUT, ECONNREFUSED, EPROTO,
                                ECONNRESET,   ENFILE,    EMFILE};
    for (int i = 0; i < (int)RLX_COUNT_OF(order); i++)
        if (order[i] == errnum)
            return i + 1;
    return 0;
}

static void note_failure(rlx_dial *dial, const rlx_attempt *a)
{
    if (a->errnum && !a->is_own && weight(a->errnum) >= weight(dial->errnum))
        dial->errnum = a->errnum;
}

static void add_path(rlx_dial *dial, const rlx_net_path *path)
{
    for (int i = 0; i < dial->count; i++) {
        const rlx_net_path *old = &dial->attempts[i].path;
        if (rlx_endpoint_has_host_of(&old->remote, &path->remote) &&
            old->remote.port == path->remote.port && old->bound == path->bound &&
            (!path->bound || old->local.interface == path->local.interface))
            return;
    }
    if (dial->count < RLX_MAX_PATHS)
        dial->attempts[dial->count++] = (rlx_attempt){-1, .path = *path};
}

static void add_routed_paths(rlx_dial *dial)
{
    for (int i = 0; i < rlx_address_count(&dial->to); i++)
        if (!rlx_endpoint_is_link_local(&dial->to.endpoints[i]))
            add_path(dial, &(rlx_net_path){.remote = dial->to.endpoints[i]});
}

/* Like the routing table, this takes any local interface. */
static void widen(rlx_dial *dial)
{
    rlx_net_path paths[RLX_MAX_PATHS];
    rlx_interfaces own;
    bool is_elsewhere = false;
    dial->widen_time = INFINITY;
    dial->widened = rlx_now();
    dial->head_start = dial->next_begin = 0;
    add_routed_paths(dial);
    if (rlx_interfaces_read(&own) != 0)
        return;
    for (int i = 0; i < rlx_address_count(&dial->to); i++)
        is_elsewhere |= !rlx_interfaces_find(&own, &dial->to.endpoints[i]);
    /* Routing reaches this node's own addresses, but for the link-local ones. */
    const int count =
        is_elsewhere || !dial->count ? rlx_net_paths_list(&own, "^", dial->to.endpoints, paths) : 0;
    for (int i = 0; i < count; i++)
        add_path(dial, &paths[i]);
    dial->errnum = ENETUNREACH;
    for (rlx_attempt *a = dial->attempts; a < dial->attempts + dial->count; a++) {
        a->is_own = is_elsewhere && !a->path.bound && rlx_interfaces_find(&own, &a->path.remote);
        note_failure(dial, a);
    }
    free(own.at);
}

void rlx_dial_start(rlx_dial *dial, const rlx_address *to, uint64_t node,
                    const rlx_handshake *handshake)
{
    *dial = (rlx_dial){.to = *to,
                       .local = to->node && (to->node == node || !rlx_address_count(to)),
                       .authenticates = handshake != NULL,
                       .started = rlx_now(),
                       .timeout = CONNECT_SECONDS,
                       .errnum = ENETUNREACH,
                       .widen_time = INFINITY,
                       .widened = INFINITY};
    if (handshake) {
        dial->handshake = *handshake;
        dial->handshake.secret = rlx_handshake_key(&handshake->secret, to->name);
    }
    if (dial->local) {
        add_path(dial, &(rlx_net_path){0});
        return;
    }
    add_routed_paths(dial);
    for (int i = 0; i < rlx_address_count(to); i++)
        if (!rlx_endpoint_is_loopback(&to->endpoints[i]))
            dial->widen_time = dial->started + WIDEN_SECONDS;
}

void rlx_dial_start_path(rlx_dial *dial, const rlx_net_path *path, uint64_t name,
                         const rlx_handshake *handshake)
{
    rlx_dial_start(dial, &(rlx_address){.name = name, .endpoints = {path->remote}}, 0, handshake);
    dial->count = 0;
    dial->widen_time = INFINITY;
    add_path(dial, path);
}

void rlx_dial_prefer(rlx_dial *dial, const rlx_net_path *known)
{
    for (int i = 0; !dial->local && i < rlx_address_count(&dial->to); i++) {
        if (rlx_endpoint_has_host_of(&dial->to.endpoints[i], &known->remote)) {
            dial->count = 0;
            add_path(dial, &(rlx_net_path){known->local, dial->to.endpoints[i], known->bound});
            dial->attempts->known = true;
            return;
        }
    }
}

void rlx_dial_hurry(rlx_dial *dial)
{
    if (isfinite(dial->widen_time))
        dial->widen_time = dial->started;
}

void rlx_dial_persist(rlx_dial *dial, double heartbeat)
{
    dial->persists = true;
    dial->timeout = heartbeat;
}

void rlx_dial_stagger(rlx_dial *dial, double head_start, double timeout)
{
    dial->head_start = head_start;
    dial->timeout = timeout + head_start * (dial->count - 1);
}

bool rlx_dial_is_accepted(const rlx_dial *dial)
{
    for (int i = 0; i < dial->count; i++)
        if (dial->attempts[i].state == RLX_ATTEMPT_OPENED)
            return true;
    return false;
}

bool rlx_dial_is_answered(const rlx_dial *dial)
{
    for (int i = 0; i < dial->count; i++)
        if (dial->attempts[i].received == sizeof(rlx_token))
            return true;
    return false;
}

void rlx_dial_cancel(rlx_dial *dial)
{
    while (dial->count > 0)
        rlx_socket_close(&dial->attempts[--dial->count].fd);
}

static rlx_sockaddr target(const rlx_dial *dial, int i)
{
    return dial->local ? rlx_local_sockaddr(dial->to.name)
                       : rlx_net_path_target(&dial->attempts[i].path);
}

/* While nobody listens on a port of this machine, TCP may give that port to the caller, which then
 * talks to itself and keeps the listener from binding. */
static bool is_self_connection(int fd)
{
    const rlx_endpoint own = rlx_socket_endpoint(fd, RLX_OWN_END),
                       peer = rlx_socket_endpoint(fd, RLX_PEER_END);
    if (!own.port || memcmp(&own, &peer, sizeof own) != 0)
        return false;
    rlx_socket_reset_on_close(fd); /* or TIME_WAIT would hold the port */
    return true;
}

/* Each step of an attempt returns 0 once the connection is made, EINPROGRESS, or the errno with
 * which it failed. What the steps send fits in a new socket's buffer. */
static int send_packet(const rlx_dial *dial, const rlx_attempt *a)
{
    rlx_handshake_packet packet;
    memset(&packet, 0, sizeof packet);
    packet.opening = a->opening;
    memcpy(packet.body.fields, (const char *)&dial->handshake + offsetof(rlx_handshake, version),
           RLX_HANDSHAKE_FIELD_BYTES);
    packet.body.proof = rlx_prove_packet(&dial->handshake.secret, &packet, a->answer.number);
    return rlx_socket_send(a->fd, &packet.body, sizeof packet.body, rlx_now() + 1);
}

static int on_connected(const rlx_dial *dial, rlx_attempt *a)
{
    if (is_self_connection(a->fd))
        return ECONNREFUSED;
    if (dial->local && !rlx_local_admits(dial->to.name, a->fd))
        return EACCES;
    if (!dial->authenticates)
        return 0;
    if (rlx_random(&a->opening.number, sizeof a->opening.number) != rlxSuccess)
        return EIO;
    a->opening.number = rlx_opening_number(a->opening.number, dial->handshake.secret.encrypts);
    a->opening.proof = rlx_prove_opening(&dial->handshake.secret, a->opening.number);
    a->state = RLX_ATTEMPT_OPENED;
    const int errnum = rlx_socket_send(a->fd, &a->opening, sizeof a->opening, rlx_now() + 1);
    return errnum ? errnum : EINPROGRESS;
}

static int on_answer(const rlx_dial *dial, rlx_attempt *a)
{
    const rlx_secret *key = &dial->handshake.secret;
    int errnum = rlx_socket_read(a->fd, &a->answer, sizeof a->answer, &a->received);
    if (!errnum && a->answer.proof != rlx_prove_challenge(key, a->opening.number, a->answer.number))
        return EPROTO;
    if (!errnum)
        errnum = rlx_socket_encrypt(a->fd, true, key, a->opening.number, a->answer.number);
    if (errnum)
        return errnum == EAGAIN ? EINPROGRESS : errnum;
    return send_packet(dial, a);
}

static int begin(const rlx_dial *dial, rlx_attempt *a, const rlx_sockaddr *to)
{
    if (a->fd < 0 && rlx_now() < a->restart)
        return EINPROGRESS;
    a->restart = dial->persists ? rlx_now() + rlx_redial_seconds(dial->timeout) : INFINITY;
    if (a->fd < 0 && (a->fd = rlx_socket_open(to->storage.ss_family)) < 0)
        return errno;
    const int errnum = rlx_net_path_bind(&a->path, a->fd);
    if (errnum)
        return errnum;
    if (connect(a->fd, (const struct sockaddr *)&to->storage, to->bytes) == 0)
        return on_connected(dial, a);
    /* A local listener with a full backlog says EAGAIN, and cannot be polled for room. */
    if (errno == EINPROGRESS)
        a->state = RLX_ATTEMPT_CONNECTING;
    return errno == EAGAIN ? EINPROGRESS : errno;
}

/* `looked` is a time from before the poll() that found the socket `ready` or not. */
static int step(rlx_dial *dial, int i, bool ready, double looked)
{
    rlx_attempt *a = &dial->attempts[i];
    const rlx_sockaddr to = target(dial, i);
    if (a->state == RLX_ATTEMPT_DUE)
        return begin(dial, a, &to);
    if (a->state == RLX_ATTEMPT_OPENED)
        return ready ? on_answer(dial, a) : EINPROGRESS;
    if (!ready)
        return looked > fmin(a->restart, dial->started + dial->timeout) ? ETIMEDOUT : EINPROGRESS;
    const int errnum = rlx_socket_connect_error(a->fd);
    return errnum ? errnum : on_connected(dial, a);
}

bool rlx_dial_is_unreachable(int errnum)
{
    return errnum == ETIMEDOUT || errnum == ENETUNREACH || errnum == EHOSTUNREACH ||
           errnum == ENETDOWN || errnum == EHOSTDOWN || errnum == EADDRNOTAVAIL;
}

static void fail_attempt(rlx_dial *dial, int i, int errnum)
{
    rlx_attempt *a = &dial->attempts[i];
    const bool dropped = errnum == ECONNRESET && a->redials < REDIALS;
    const bool waits = dial->persists && rlx_dial_is_unreachable(errnum) &&
                       rlx_now() < dial->started + dial->timeout;
    rlx_socket_close(&a->fd);
    *a = (rlx_attempt){-1,
                       dropped || waits ? RLX_ATTEMPT_DUE : RLX_ATTEMPT_OVER,
                       .redials = a->redials + dropped,
                       .restart = waits ? a->restart : 0,
                       .path = a->path,
                       .errnum = dropped ? 0 : errnum,
                       .known = a->known,
                       .is_own = a->is_own};
    if (!dropped && i == dial->begun - 1)
        dial->next_begin = 0;
    note_failure(dial, a);
    if (!dial->local)
        RLX_TRACE("connecting to %s: errno %d", rlx_endpoint_describe(&a->path.remote).text,
                  errnum);
}

int rlx_dial_list_fds(const rlx_dial *dial, struct pollfd *fds)
{
    for (int i = 0; i < dial->count; i++) {
        const rlx_attempt *a = &dial->attempts[i];
        fds[i] = (struct pollfd){.fd = a->state == RLX_ATTEMPT_DUE ? -1 : a->fd,
                                 .events = a->state == RLX_ATTEMPT_OPENED ? POLLIN : POLLOUT};
    }
    return dial->count;
}

/* Steps every attempt, given what poll() said of it, and brings `next` forward to the time at which
 * one needs a step even if poll() says nothing. */
static int step_all(rlx_dial *dial, const struct pollfd *fds, double looked, double *next, int *fd)
{
    int result = -1;
    for (int i = 0; i < dial->count; i++) {
        rlx_attempt *a = &dial->attempts[i];
        if (i == dial->begun) {
            if (rlx_now() < dial->next_begin) {
                *next = fmin(*next, dial->next_begin);
                return EINPROGRESS;
            }
            dial->begun++;
            dial->next_begin = dial->head_start > 0 ? rlx_now() + dial->head_start : 0;
        }
        int errnum =
            a->state == RLX_ATTEMPT_OVER ? EINPROGRESS : step(dial, i, fds[i].revents, looked);
        /* A caller that was dropped calls again at once. */
        while (errnum && errnum != EINPROGRESS) {
            fail_attempt(dial, i, errnum);
            errnum = a->state == RLX_ATTEMPT_DUE && !a->restart ? step(dial, i, false, looked)
                                                                : EINPROGRESS;
        }
        if (!errnum) {
            *fd = a->fd;
            a->fd = -1;
            return 0;
        }
        if (a->state != RLX_ATTEMPT_OVER)
            result = EINPROGRESS;
        if (a->state == RLX_ATTEMPT_DUE && a->fd >= 0)
            *next = fmin(*next, rlx_now() + 1e-3);
        else if (a->state == RLX_ATTEMPT_DUE || a->state == RLX_ATTEMPT_CONNECTING)
            *next = fmin(*next, a->restart);
    }
    return result < 0 ? dial->errnum : result;
}

/* Some of the peer's addresses may lead to other machines, so all must refuse unless one is known.
 * A link-local address is silent on every link but its own, so those count only if there are no
 * others. */
static void count_refusals(rlx_dial *dial)
{
    bool known = false, any = false, has_routed = false, all_routed = true;
    for (const rlx_attempt *a = dial->attempts; a < dial->attempts + dial->count; a++) {
        const bool refused = !a->is_own && (a->errnum == ECONNREFUSED || a->errnum == EPROTO);
        known |= a->known && refused;
        any |= refused;
        if (a->known || (!a->path.bound && !a->is_own)) {
            has_routed = true;
            all_routed &= refused;
        }
    }
    dial->partly_refused = any && isinf(dial->widen_time) && !rlx_dial_is_accepted(dial);
    dial->refused = dial->partly_refused && (known || !has_routed || all_routed);
}

/* Adds the other paths when they are due, or when the first ones have failed. */
static int step_and_widen(rlx_dial *dial, const struct pollfd *fds, double looked, double *next,
                          int *fd)
{
    int errnum = step_all(dial, fds, looked, next, fd);
    if (errnum && isfinite(dial->widen_time) &&
        (errnum != EINPROGRESS || rlx_now() >= dial->widen_time)) {
        static const struct pollfd none[RLX_MAX_PATHS];
        widen(dial);
        errnum = step_all(dial, none, -INFINITY, next, fd);
    }
    *next = fmin(*next, dial->widen_time);
    count_refusals(dial);
    if (errnum == EINPROGRESS && dial->refused) {
        *next = fmin(*next, dial->widened + DOUBT_SECONDS);
        if (looked >= dial->widened + DOUBT_SECONDS)
            errnum = dial->errnum;
    }
    return errnum;
}

int rlx_dial_advance(rlx_dial *dial, int wake, double deadline, int *fd)
{
    struct pollfd fds[RLX_MAX_PATHS + 1] = {0};
    double looked = -INFINITY;
    bool woken = false;
    *fd = -1;
    for (bool polled = false;; polled = true) {
        double next = deadline;
        const int errnum = step_and_widen(dial, fds, looked, &next, fd);
        if (errnum != EINPROGRESS) {
            rlx_dial_cancel(dial);
            return errnum;
        }
        looked = rlx_now();
        if (polled && (woken || looked >= deadline))
            return EINPROGRESS;
        fds[rlx_dial_list_fds(dial, fds)] = (struct pollfd){.fd = wake, .events = POLLIN};
        rlx_progress_poll(fds, dial->count + 1, rlx_milliseconds_until(next));
        woken = fds[dial->count].revents;
    }
}

int rlx_dial_blocking(const rlx_address *to, uint64_t node, const rlx_handshake *handshake,
                      double deadline, int *fd)
{
    rlx_dial dial;
    rlx_dial_start(&dial, to, node, handshake);
    const int errnum = rlx_dial_advance(&dial, -1, deadline, fd);
    rlx_dial_cancel(&dial);
    return errnum == EINPROGRESS ? ETIMEDOUT : errnum;
}

int rlx_socket_dial(const rlx_address *address, uint64_t node, double deadline, int *fd)
{
    return rlx_dial_blocking(address, node, NULL, deadline, fd);
}

bool rlx_address_is_gone(const rlx_address *address, uint64_t node, const rlx_net_path *known,
                         double deadline)
{
    rlx_dial dial;
    int fd;
    rlx_dial_start(&dial, address, node, NULL);
    rlx_dial_prefer(&dial, known ? known : &(rlx_net_path){.remote = address->endpoints[0]});
    if (!dial.local && !dial.attempts->known)
        return false;
    dial.widen_time = INFINITY;
    const int errnum = rlx_dial_advance(&dial, -1, deadline, &fd);
    rlx_dial_cancel(&dial);
    if (!errnum)
        rlx_socket_reset_on_close(fd); /* or each probe would leave a port in TIME_WAIT */
    rlx_socket_close(&fd);
    return errnum == ECONNREFUSED;
}
