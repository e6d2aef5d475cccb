#include "transport/socket/listener.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/progress_callbacks.h"
#include "base/vector.h"
#include "transport/socket/encryption.h"
#include "transport/socket/socket.h"

#include <errno.h>
#include <math.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define LISTENING_FDS                                                                              \
    (1 + 2 * RLX_MAX_ENDPOINTS) /* the local socket, and see listen_on_cable()                     \
                                 */

/* The most connections that have not been handed over. Further ones wait in the kernel's backlog,
 * unless they can displace one that has proved nothing, or has stalled for STALL_SECONDS. */
#define CALLERS 64
#define STALL_SECONDS 5

/* The longest wait for a child that is being forked or spawned to release a closed listener's
 * name. */
#define NAME_SECONDS 5

typedef struct {
    int fd;
    bool complete;
    const rlx_secret *key; /* that it has opened with, or NULL */
    double arrival;
    uint64_t challenge;
    size_t received;
    rlx_handshake_packet *packet;
} caller;

struct rlx_listener {
    struct {
        rlx_secret secret, own_key; /* see rlx_handshake_key() */
    } keys[2];                      /* the second is made for the first caller that needs it */
    bool admits_encrypting;
    char text[RLX_SETTING_TEXT]; /* of RLX_SECRET, for that */
    uint64_t name;
    rlx_endpoint rejected;
    int epoll; /* an event's number indexes `listening_fds`, and beyond those `callers` */
    int listening_fds[LISTENING_FDS];
    RLX_VECTOR(caller) callers; /* an entry is free if its descriptor is -1 */
    size_t most_callers;
    int endpoints; /* that it listens on */
};

static bool watch(const rlx_listener *listener, int fd, int number)
{
    struct epoll_event event = {.events = EPOLLIN, .data.u32 = number};
    return epoll_ctl(listener->epoll, EPOLL_CTL_ADD, fd, &event) == 0;
}

/* `interface` is 0 for any. */
static int listen_at(rlx_listener *listener, int index, rlx_sockaddr *at, int interface)
{
    const int on = 1, fd = listener->listening_fds[index] = rlx_socket_open(at->storage.ss_family);
    const rlx_endpoint endpoint = rlx_endpoint_from_sockaddr((struct sockaddr *)&at->storage);
    /* The wildcard of IPv6 would take that of IPv4 too. */
    if (fd >= 0 && at->storage.ss_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &on, sizeof on);
    /* Such an address is tentative for a second or two after its link has come up. */
    if (fd >= 0 && rlx_endpoint_is_link_local(&endpoint))
        setsockopt(fd, IPPROTO_IP, IP_FREEBIND, &on, sizeof on);
    if (fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        (!interface ||
         (setsockopt(fd, SOL_SOCKET, SO_BINDTOIFINDEX, &interface, sizeof interface) == 0 &&
          setsockopt(fd, SOL_SOCKET, SO_REUSEPORT, &on, sizeof on) == 0)) &&
        bind(fd, (struct sockaddr *)&at->storage, at->bytes) == 0 && listen(fd, SOMAXCONN) == 0 &&
        getsockname(fd, (struct sockaddr *)&at->storage, &at->bytes) == 0 &&
        watch(listener, fd, index))
        return 0;
    const int errnum = errno;
    rlx_socket_close(&listener->listening_fds[index]);
    return errnum;
}

/* Where interfaces share a subnet, the routing table sends all answers through one of them. A
 * second socket takes the calls that come in on the address's own interface, and answers there. */
static void listen_on_cable(rlx_listener *listener, int index, const rlx_endpoint *endpoint)
{
    rlx_sockaddr at = rlx_endpoint_to_sockaddr(endpoint);
    setsockopt(listener->listening_fds[index], SOL_SOCKET, SO_REUSEPORT, &(int){1}, sizeof(int));
    listen_at(listener, index + RLX_MAX_ENDPOINTS, &at, endpoint->interface);
}

rlxResult_t rlx_listener_add_endpoints(rlx_listener *listener, rlx_address *address)
{
    /* An address may be listed and still not be ours to bind; any one will do. */
    const rlx_address wanted = *address;
    int opened = 0, errnum = 0;
    memset(address->endpoints, 0, sizeof address->endpoints);
    for (int i = 0; i < rlx_address_count(&wanted) && listener->endpoints < RLX_MAX_ENDPOINTS;
         i++) {
        const int index = 1 + listener->endpoints;
        rlx_sockaddr at = rlx_endpoint_to_sockaddr(&wanted.endpoints[i]);
        errnum = listen_at(listener, index, &at, 0);
        if (!errnum) {
            rlx_endpoint *endpoint = &address->endpoints[opened++];
            listener->endpoints++;
            *endpoint = wanted.endpoints[i];
            endpoint->port = rlx_endpoint_from_sockaddr((struct sockaddr *)&at.storage).port;
            if (endpoint->shares_subnet)
                listen_on_cable(listener, index, endpoint);
        }
        if (errnum == EADDRINUSE || errnum == EMFILE)
            return RLX_FAIL_ERRNO(errnum, "cannot listen on %s",
                                  rlx_endpoint_describe(&wanted.endpoints[i]).text);
    }
    if (!opened && !address->node)
        return RLX_FAIL_ERRNO(errnum, "cannot listen on %s",
                              rlx_endpoint_describe(wanted.endpoints).text);
    return rlxSuccess;
}

static int listen_locally(rlx_listener *listener, const rlx_address *address)
{
    for (const double deadline = rlx_now() + NAME_SECONDS;; rlx_progress_sleep(1e-3)) {
        rlx_sockaddr local = rlx_local_sockaddr(address->name);
        const int errnum = listen_at(listener, 0, &local, 0);
        if (errnum != EADDRINUSE || rlx_now() > deadline ||
            !rlx_address_is_gone(address, address->node, NULL, deadline))
            return errnum;
    }
}

static rlxResult_t listen_at_all(rlx_listener *listener, rlx_address *address)
{
    if ((listener->epoll = rlx_socket_open_epoll()) < 0)
        return RLX_FAIL_ERRNO(errno, "cannot wait for connections");
    if (address->node) {
        if (!address->name)
            RLX_TRY(rlx_random(&address->name, sizeof address->name));
        const int errnum = listen_locally(listener, address);
        if (errnum)
            return RLX_FAIL_ERRNO(errnum, "cannot listen on a local socket");
    }
    listener->name = address->name;
    listener->keys->own_key = rlx_handshake_key(&listener->keys->secret, address->name);
    return rlx_listener_add_endpoints(listener, address);
}

rlxResult_t rlx_listener_open(rlx_address *address, const rlx_secret *secret, rlx_listener **out)
{
    rlx_listener *listener = malloc(sizeof *listener);
    if (!listener)
        return RLX_NO_MEMORY("a listener");
    *listener = (rlx_listener){.keys[0].secret = *secret, .epoll = -1, .most_callers = CALLERS};
    for (int i = 0; i < LISTENING_FDS; i++)
        listener->listening_fds[i] = -1;

    const rlxResult_t result = listen_at_all(listener, address);
    if (result != rlxSuccess) {
        rlx_listener_close(listener);
        return result;
    }
    *out = listener;
    return rlxSuccess;
}

void rlx_listener_admit_encrypting(rlx_listener *listener, const char *text)
{
    listener->admits_encrypting = !listener->keys->secret.encrypts;
    snprintf(listener->text, sizeof listener->text, "%s", text);
}

void rlx_listener_expect(rlx_listener *listener, int callers)
{
    listener->most_callers = CALLERS + callers;
}

static void drop(const rlx_listener *listener, caller *c)
{
    if (c->fd >= 0)
        epoll_ctl(listener->epoll, EPOLL_CTL_DEL, c->fd, NULL);
    rlx_socket_close(&c->fd);
    free(c->packet);
    *c = (caller){.fd = -1};
}

void rlx_listener_close(rlx_listener *listener)
{
    if (!listener)
        return;
    for (int i = 0; i < LISTENING_FDS; i++) {
        /* A child that is being forked holds the socket too, and would keep the port taken. */
        if (listener->listening_fds[i] >= 0)
            shutdown(listener->listening_fds[i], SHUT_RDWR);
        rlx_socket_close(&listener->listening_fds[i]);
    }
    for (size_t i = 0; i < listener->callers.count; i++)
        drop(listener, &listener->callers.at[i]);
    free(listener->callers.at);
    rlx_socket_close(&listener->epoll);
    free(listener);
}

int rlx_listener_fd(const rlx_listener *listener) { return listener->epoll; }

rlx_endpoint rlx_listener_last_rejected(const rlx_listener *listener) { return listener->rejected; }

/* The key that has made an opening's proof, or NULL. */
static const rlx_secret *find_key(rlx_listener *listener, const rlx_token *opening)
{
    rlx_secret second = listener->keys->secret;
    if (listener->admits_encrypting && !listener->keys[1].secret.encrypts &&
        rlx_opening_is_marked(opening->number) &&
        rlx_secret_make_encrypting(&second, listener->text)) {
        listener->keys[1].secret = second;
        listener->keys[1].own_key = rlx_handshake_key(&second, listener->name);
    }
    for (int i = 0; i < (listener->keys[1].secret.encrypts ? 2 : 1); i++) {
        if (opening->proof == rlx_prove_opening(&listener->keys[i].own_key, opening->number))
            return &listener->keys[i].own_key;
        if (opening->proof == rlx_prove_opening(&listener->keys[i].secret, opening->number))
            return &listener->keys[i].secret;
    }
    return NULL;
}

static int read_opening(rlx_listener *listener, caller *c)
{
    const rlx_token *opening = &c->packet->opening;
    const int errnum = rlx_socket_read(c->fd, c->packet, sizeof *opening, &c->received);
    if (errnum)
        return errnum;
    if (!(c->key = find_key(listener, opening))) {
        listener->rejected = rlx_socket_endpoint(c->fd, RLX_PEER_END);
        return EACCES;
    }
    if (rlx_random(&c->challenge, sizeof c->challenge) != rlxSuccess)
        return EIO;
    const rlx_token answer = {c->challenge,
                              rlx_prove_challenge(c->key, opening->number, c->challenge)};
    return rlx_socket_send(c->fd, &answer, sizeof answer, 0);
}

static void read_handshake(rlx_listener *listener, caller *c)
{
    if (c->fd < 0 || c->complete)
        return;
    int errnum = c->key ? 0 : read_opening(listener, c);
    if (!errnum)
        errnum = rlx_socket_encrypt(c->fd, false, c->key, c->packet->opening.number, c->challenge);
    if (!errnum)
        errnum = rlx_socket_read(c->fd, c->packet, sizeof *c->packet, &c->received);
    if (errnum == EAGAIN)
        return;
    if (!errnum && c->packet->body.proof == rlx_prove_packet(c->key, c->packet, c->challenge)) {
        c->complete = true;
        epoll_ctl(listener->epoll, EPOLL_CTL_DEL, c->fd, NULL);
        return;
    }
    if (c->received)
        RLX_TRACE("dropped a connection that did not prove the job's secret");
    drop(listener, c);
}

/* Drops the oldest caller that has proved nothing or has stalled, and returns its entry or NULL. */
static caller *evict(rlx_listener *listener)
{
    const double stalled = rlx_now() - STALL_SECONDS;
    caller *oldest = NULL;
    for (size_t i = 0; i < listener->callers.count; i++) {
        caller *c = &listener->callers.at[i];
        if (c->fd >= 0 && !c->complete && (!c->key || c->arrival < stalled) &&
            (!oldest || c->arrival < oldest->arrival))
            oldest = c;
    }
    if (oldest)
        drop(listener, oldest);
    return oldest;
}

static caller *find_place(rlx_listener *listener)
{
    const size_t count = listener->callers.count;
    for (size_t i = 0; i < count; i++)
        if (listener->callers.at[i].fd < 0)
            return &listener->callers.at[i];
    if (count < listener->most_callers && RLX_PUSH(listener->callers, (caller){.fd = -1}))
        return &listener->callers.at[count];
    return evict(listener);
}

/* Returns EBUSY if there is no place. */
static int admit(rlx_listener *listener, int index)
{
    caller *c = find_place(listener);
    if (!c)
        return listener->callers.count ? EBUSY : ENOMEM;
    const int fd = rlx_socket_accept(listener->listening_fds[index]);
    if (fd < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOMEM)) {
        const int errnum = errno;
        return evict(listener) ? 0 : errnum; /* unauthenticated callers must not end a job */
    }
    if (fd < 0)
        return 0;

    *c = (caller){fd, .arrival = rlx_now(), .packet = malloc(sizeof *c->packet)};
    const bool barred = index == 0 && !rlx_local_admits(listener->name, fd);
    if (barred)
        listener->rejected = rlx_socket_endpoint(fd, RLX_PEER_END);
    if (!barred && c->packet &&
        watch(listener, fd, LISTENING_FDS + (int)(c - listener->callers.at)))
        read_handshake(listener, c);
    else
        drop(listener, c);
    return 0;
}

/* Waits once, and does what can be done. `busy` says whether there was anything. */
static int serve(rlx_listener *listener, double deadline, bool *busy)
{
    struct epoll_event events[LISTENING_FDS + CALLERS];
    const int milliseconds = rlx_milliseconds_until(deadline);
    if (milliseconds)
        rlx_progress_poll(&(struct pollfd){.fd = listener->epoll, .events = POLLIN}, 1,
                          milliseconds);
    const int count = epoll_wait(listener->epoll, events, RLX_COUNT_OF(events), 0);
    int errnum = count < 0 && errno != EINTR ? errno : 0;
    for (int i = 0; i < count; i++)
        if (events[i].data.u32 >= LISTENING_FDS)
            read_handshake(listener, &listener->callers.at[events[i].data.u32 - LISTENING_FDS]);
    for (int i = 0; i < count && !errnum; i++)
        if (events[i].data.u32 < LISTENING_FDS)
            errnum = admit(listener, (int)events[i].data.u32);
    *busy = count > 0;
    return errnum;
}

static bool hand_over(rlx_listener *listener, rlx_handshake *handshake, int *fd)
{
    caller *first = NULL;
    for (size_t i = 0; i < listener->callers.count; i++) {
        caller *c = &listener->callers.at[i];
        if (c->complete && (!first || c->arrival < first->arrival))
            first = c;
    }
    if (!first)
        return false;
    memcpy((char *)handshake + offsetof(rlx_handshake, version), first->packet->body.fields,
           RLX_HANDSHAKE_FIELD_BYTES);
    handshake->secret =
        listener->keys[first->key->encrypts != listener->keys->secret.encrypts].secret;
    rlx_error_bound(&handshake->error, RLX_MAX_RANKS);
    *fd = first->fd;
    first->fd = -1;
    drop(listener, first);
    return true;
}

int rlx_listener_accept(rlx_listener *listener, double deadline, rlx_handshake *handshake, int *fd)
{
    /* Past the deadline it goes on through what has come already, but not through a flood. */
    for (int late = 0; !hand_over(listener, handshake, fd); late += rlx_now() >= deadline) {
        bool busy;
        if (late > CALLERS)
            return ETIMEDOUT;
        const int errnum = serve(listener, deadline, &busy);
        if (errnum && hand_over(listener, handshake, fd))
            return 0;
        if (errnum && errnum != EBUSY)
            return errnum;
        if (errnum)
            rlx_sleep(1e-3);
        if ((errnum || !busy) && rlx_now() >= deadline)
            return ETIMEDOUT;
    }
    return 0;
}

void rlx_listener_serve(rlx_listener *listener)
{
    bool busy;
    if (serve(listener, 0, &busy))
        rlx_sleep(1e-3); /* it stays readable, so its caller would spin */
}
