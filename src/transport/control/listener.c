#include "transport/control/listener.h"

#include "base/clock.h"
#include "base/log.h"
#include "transport/control/socket.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define DOORS (1 + RLX_MAX_ENDPOINTS)

/* Connections that have not been handed over. Further ones wait in the kernel's backlog, unless
 * they can displace one that has proved nothing, or has stalled for this long. */
#define CALLERS 64
#define STALL_SECONDS 5

typedef struct {
    int fd;
    bool local, opened, whole;
    double arrival;
    uint64_t challenge;
    size_t received;
    rlx_letter *letter;
} caller;

struct rlx_listener {
    rlx_secret secret;
    int epoll; /* an event's number is a door, or DOORS plus a caller */
    int doors[DOORS];
    caller callers[CALLERS];
};

static int open_door(rlx_sockaddr *at, int *fd)
{
    const int on = 1;
    *fd = rlx_socket_open(at->storage.ss_family);
    if (*fd >= 0 && setsockopt(*fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        bind(*fd, (struct sockaddr *)&at->storage, at->bytes) == 0 && listen(*fd, SOMAXCONN) == 0 &&
        getsockname(*fd, (struct sockaddr *)&at->storage, &at->bytes) == 0)
        return 0;
    const int errnum = errno;
    rlx_socket_close(fd);
    return errnum;
}

static rlxResult_t open_doors(rlx_listener *l, rlx_address *address)
{
    if (address->node) {
        RLX_TRY(rlx_random(&address->name, sizeof address->name));
        rlx_sockaddr local = rlx_local_sockaddr(address->name);
        const int errnum = open_door(&local, &l->doors[0]);
        if (errnum)
            return RLX_FAIL_ERRNO(errnum, "cannot listen on a local socket");
    }

    /* An address may be listed and still not be ours to bind; any one will do. */
    const rlx_address wanted = *address;
    int opened = 0, errnum = 0;
    memset(address->endpoints, 0, sizeof address->endpoints);
    for (int i = 0; i < RLX_MAX_ENDPOINTS && wanted.endpoints[i].family; i++) {
        rlx_sockaddr at = rlx_endpoint_to_sockaddr(&wanted.endpoints[i]);
        errnum = open_door(&at, &l->doors[1 + i]);
        if (!errnum)
            address->endpoints[opened++] =
                rlx_endpoint_from_sockaddr((struct sockaddr *)&at.storage);
        else if (errnum == EADDRINUSE || errnum == EMFILE)
            return RLX_FAIL_ERRNO(errnum, "cannot listen on %s",
                                  rlx_endpoint_describe(&wanted.endpoints[i]).text);
    }
    if (!opened && !address->node)
        return RLX_FAIL_ERRNO(errnum, "cannot listen on %s",
                              rlx_endpoint_describe(wanted.endpoints).text);
    return rlxSuccess;
}

static bool watch(const rlx_listener *l, int fd, int number)
{
    struct epoll_event event = {.events = EPOLLIN, .data.u32 = number};
    return epoll_ctl(l->epoll, EPOLL_CTL_ADD, fd, &event) == 0;
}

static rlxResult_t watch_doors(rlx_listener *l)
{
    bool watched = (l->epoll = rlx_socket_open_epoll()) >= 0;
    for (int i = 0; watched && i < DOORS; i++)
        watched = l->doors[i] < 0 || watch(l, l->doors[i], i);
    return watched ? rlxSuccess : RLX_FAIL_ERRNO(errno, "cannot wait for connections");
}

rlxResult_t rlx_listener_open(rlx_address *address, const rlx_secret *secret,
                              rlx_listener **listener)
{
    rlx_listener *l = malloc(sizeof *l);
    if (!l)
        return RLX_NO_MEMORY("a listener");
    *l = (rlx_listener){.secret = *secret, .epoll = -1};
    for (int i = 0; i < DOORS; i++)
        l->doors[i] = -1;
    for (int i = 0; i < CALLERS; i++)
        l->callers[i].fd = -1;

    rlxResult_t result = open_doors(l, address);
    if (result == rlxSuccess)
        result = watch_doors(l);
    if (result != rlxSuccess) {
        rlx_listener_close(l);
        return result;
    }
    *listener = l;
    return rlxSuccess;
}

static void drop(const rlx_listener *l, caller *c)
{
    if (c->fd >= 0)
        epoll_ctl(l->epoll, EPOLL_CTL_DEL, c->fd, NULL);
    rlx_socket_close(&c->fd);
    free(c->letter);
    *c = (caller){.fd = -1};
}

void rlx_listener_close(rlx_listener *listener)
{
    if (!listener)
        return;
    for (int i = 0; i < DOORS; i++) {
        /* A child that is being forked holds the socket too, and would keep the port taken. */
        if (listener->doors[i] >= 0)
            shutdown(listener->doors[i], SHUT_RDWR);
        rlx_socket_close(&listener->doors[i]);
    }
    for (int i = 0; i < CALLERS; i++)
        drop(listener, &listener->callers[i]);
    rlx_socket_close(&listener->epoll);
    free(listener);
}

int rlx_listener_fd(const rlx_listener *listener) { return listener->epoll; }

static int hear_opening(const rlx_listener *l, caller *c)
{
    const rlx_token *opening = &c->letter->opening;
    const int errnum = rlx_socket_read(c->fd, c->letter, sizeof *opening, &c->received);
    if (errnum)
        return errnum;
    if (opening->proof != rlx_prove_opening(&l->secret, opening->number))
        return EACCES;
    c->opened = true;
    if (c->local)
        return 0;
    if (rlx_random(&c->challenge, sizeof c->challenge) != rlxSuccess)
        return EIO;
    const rlx_token answer = {c->challenge,
                              rlx_prove_challenge(&l->secret, opening->number, c->challenge)};
    return rlx_socket_send(c->fd, &answer, sizeof answer, 0);
}

static void hear(const rlx_listener *l, caller *c)
{
    if (c->fd < 0 || c->whole)
        return;
    int errnum = c->opened ? 0 : hear_opening(l, c);
    if (!errnum)
        errnum = rlx_socket_read(c->fd, c->letter, sizeof *c->letter, &c->received);
    if (errnum == EAGAIN)
        return;
    if (!errnum && c->letter->body.proof == rlx_prove_letter(&l->secret, c->letter, c->challenge)) {
        c->whole = true;
        epoll_ctl(l->epoll, EPOLL_CTL_DEL, c->fd, NULL);
        return;
    }
    if (c->received)
        RLX_TRACE("dropped a connection that did not prove the job's secret");
    drop(l, c);
}

static caller *find_place(rlx_listener *l)
{
    const double stalled = rlx_now() - STALL_SECONDS;
    caller *oldest = NULL;
    for (caller *c = l->callers; c < l->callers + CALLERS; c++) {
        if (c->fd < 0)
            return c;
        if (!c->whole && (!c->opened || c->arrival < stalled) &&
            (!oldest || c->arrival < oldest->arrival))
            oldest = c;
    }
    if (!oldest)
        return NULL;
    /* A local caller waits for no answer. After this, either its letter is here or it redials. */
    if (oldest->local) {
        shutdown(oldest->fd, SHUT_RD);
        hear(l, oldest);
    }
    if (oldest->whole)
        return NULL;
    drop(l, oldest);
    return oldest;
}

/* Returns EBUSY if there is no place. */
static int admit(rlx_listener *l, int door)
{
    caller *c = find_place(l);
    if (!c)
        return EBUSY;
    const int fd = rlx_socket_accept(l->doors[door]);
    if (fd < 0)
        return errno == EMFILE || errno == ENFILE || errno == ENOMEM ? errno : 0;

    *c = (caller){fd, door == 0, .arrival = rlx_now(), .letter = malloc(sizeof *c->letter)};
    if (c->letter && rlx_socket_adopt(fd, c->local ? AF_UNIX : AF_INET) &&
        watch(l, fd, DOORS + (int)(c - l->callers)))
        hear(l, c);
    else
        drop(l, c);
    return 0;
}

/* Waits once, and does what can be done. `busy` says whether there was anything. */
static int serve(rlx_listener *l, double deadline, bool *busy)
{
    struct epoll_event events[DOORS + CALLERS];
    const int count =
        epoll_wait(l->epoll, events, RLX_COUNT_OF(events), rlx_milliseconds_until(deadline));
    int errnum = count < 0 && errno != EINTR ? errno : 0;
    for (int i = 0; i < count; i++)
        if (events[i].data.u32 >= DOORS)
            hear(l, &l->callers[events[i].data.u32 - DOORS]);
    for (int i = 0; i < count && !errnum; i++)
        if (events[i].data.u32 < DOORS)
            errnum = admit(l, (int)events[i].data.u32);
    *busy = count > 0;
    return errnum;
}

static bool hand_over(rlx_listener *l, rlx_greeting *greeting, int *fd)
{
    caller *first = NULL;
    for (caller *c = l->callers; c < l->callers + CALLERS; c++)
        if (c->whole && (!first || c->arrival < first->arrival))
            first = c;
    if (!first)
        return false;
    *greeting = first->letter->body.greeting;
    greeting->secret = l->secret;
    rlx_error_bound(&greeting->error, RLX_MAX_RANKS);
    *fd = first->fd;
    first->fd = -1;
    drop(l, first);
    return true;
}

int rlx_listener_accept(rlx_listener *listener, double deadline, rlx_greeting *greeting, int *fd)
{
    /* Past the deadline it goes on through what has come already, but not through a flood. */
    for (int late = 0; !hand_over(listener, greeting, fd); late += rlx_now() >= deadline) {
        bool busy;
        if (late > CALLERS)
            return ETIMEDOUT;
        const int errnum = serve(listener, deadline, &busy);
        if (errnum && hand_over(listener, greeting, fd))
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

int rlx_listener_greet(rlx_listener *own, const rlx_address *to, uint64_t node,
                       const rlx_greeting *greeting, double deadline, int *fd)
{
    rlx_dial dial;
    int errnum;
    rlx_dial_start(&dial, to, node, greeting);
    while ((errnum = rlx_dial_advance(&dial, own ? own->epoll : -1, deadline, fd)) == EINPROGRESS &&
           rlx_now() < deadline)
        if (own)
            rlx_listener_serve(own);
    rlx_dial_cancel(&dial);
    return errnum == EINPROGRESS ? ETIMEDOUT : errnum;
}
