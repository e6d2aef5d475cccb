#include "transport/control/listener.h"

#include "base/clock.h"
#include "base/log.h"
#include "transport/control/socket.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#define DOORS (1 + RLX_MAX_ENDPOINTS)

/* Connections whose greeting is incomplete. A new one displaces the oldest. */
#define CALLERS 64

typedef struct {
    rlx_greeting greeting;
    size_t received;
    uint64_t arrival;
} caller;

struct rlx_listener {
    rlx_secret secret;
    uint64_t arrivals;
    struct pollfd fds[DOORS + CALLERS];
    caller callers[CALLERS];
};

static int open_door(rlx_sockaddr *at, int *fd)
{
    const int on = 1;
    *fd = socket(at->storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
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
        const int errnum = open_door(&local, &l->fds[0].fd);
        if (errnum)
            return RLX_FAIL_ERRNO(errnum, "cannot listen on a local socket");
    }

    /* An address may be listed and still not be ours to bind; any one will do. */
    const rlx_address wanted = *address;
    int opened = 0, errnum = 0;
    memset(address->endpoints, 0, sizeof address->endpoints);
    for (int i = 0; i < RLX_MAX_ENDPOINTS && wanted.endpoints[i].family; i++) {
        rlx_sockaddr at = rlx_endpoint_to_sockaddr(&wanted.endpoints[i]);
        errnum = open_door(&at, &l->fds[1 + i].fd);
        if (!errnum)
            address->endpoints[opened++] =
                rlx_endpoint_from_sockaddr((struct sockaddr *)&at.storage);
        else if (errnum == EADDRINUSE)
            return RLX_FAIL_ERRNO(errnum, "cannot listen on %s",
                                  rlx_endpoint_describe(&wanted.endpoints[i]).text);
    }
    if (!opened && !address->node)
        return RLX_FAIL_ERRNO(errnum, "cannot listen on %s",
                              rlx_endpoint_describe(wanted.endpoints).text);
    return rlxSuccess;
}

rlxResult_t rlx_listener_open(rlx_address *address, const rlx_secret *secret,
                              rlx_listener **listener)
{
    rlx_listener *l = calloc(1, sizeof *l);
    if (!l)
        return RLX_NO_MEMORY("a listener");
    l->secret = *secret;
    for (size_t i = 0; i < RLX_COUNT_OF(l->fds); i++)
        l->fds[i] = (struct pollfd){.fd = -1, .events = POLLIN};

    const rlxResult_t result = open_doors(l, address);
    if (result != rlxSuccess) {
        rlx_listener_close(l);
        return result;
    }
    *listener = l;
    return rlxSuccess;
}

void rlx_listener_close(rlx_listener *listener)
{
    for (size_t i = 0; listener && i < RLX_COUNT_OF(listener->fds); i++) {
        /* A forked child may hold the socket too, and would keep callers waiting on it. */
        if (listener->fds[i].fd >= 0)
            shutdown(listener->fds[i].fd, SHUT_RDWR);
        rlx_socket_close(&listener->fds[i].fd);
    }
    free(listener);
}

static int admit(rlx_listener *l, int door)
{
    int fd = accept4(l->fds[door].fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0)
        return errno == EMFILE || errno == ENFILE || errno == ENOMEM ? errno : 0;
    if (!rlx_socket_adopt(fd, door == 0 ? AF_UNIX : AF_INET)) {
        rlx_socket_close(&fd);
        return 0;
    }

    int oldest = 0; /* a free place has arrival 0 */
    for (int i = 1; i < CALLERS; i++)
        if (l->callers[i].arrival < l->callers[oldest].arrival)
            oldest = i;
    rlx_socket_close(&l->fds[DOORS + oldest].fd);
    l->fds[DOORS + oldest].fd = fd;
    l->callers[oldest] = (caller){.arrival = ++l->arrivals};
    return 0;
}

/* Takes the same time wherever they differ. */
static bool same_secret(const rlx_secret *a, const rlx_secret *b)
{
    unsigned difference = 0;
    for (size_t i = 0; i < sizeof a->bytes; i++)
        difference |= a->bytes[i] ^ b->bytes[i];
    return difference == 0;
}

/* Reads what caller `i` has sent; true once that is a whole greeting with the secret. */
static bool hear(rlx_listener *l, int i)
{
    caller *c = &l->callers[i];
    int *fd = &l->fds[DOORS + i].fd;
    const ssize_t got =
        recv(*fd, (char *)&c->greeting + c->received, sizeof c->greeting - c->received, 0);
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return false;

    c->received += got > 0 ? got : 0;
    if (got <= 0 ||
        (c->received >= sizeof l->secret && !same_secret(&c->greeting.secret, &l->secret))) {
        RLX_TRACE("dropped a connection that did not show the job's secret");
        rlx_socket_close(fd);
        c->arrival = 0;
        return false;
    }
    return c->received == sizeof c->greeting;
}

int rlx_listener_accept(rlx_listener *listener, double deadline, rlx_greeting *greeting, int *fd)
{
    struct pollfd *fds = listener->fds;
    do {
        /* poll() refuses more entries than the process may have descriptors. */
        size_t used = RLX_COUNT_OF(listener->fds);
        while (used > DOORS && fds[used - 1].fd < 0)
            used--;
        const int ready = poll(fds, used, rlx_milliseconds_until(deadline));
        if (ready < 0 && errno != EINTR)
            return errno;

        for (int i = 0; ready > 0 && DOORS + i < (int)used; i++) {
            if (!fds[DOORS + i].revents || !hear(listener, i))
                continue;
            *greeting = listener->callers[i].greeting;
            greeting->error.message[RLX_MESSAGE_BYTES - 1] = '\0';
            *fd = fds[DOORS + i].fd;
            fds[DOORS + i].fd = -1;
            listener->callers[i].arrival = 0;
            return 0;
        }
        for (int door = 0; ready > 0 && door < DOORS; door++) {
            const int errnum = fds[door].revents ? admit(listener, door) : 0;
            if (errnum)
                return errnum;
        }
    } while (rlx_now() < deadline);
    return ETIMEDOUT;
}

int rlx_greet(const rlx_address *to, uint64_t node, const rlx_greeting *greeting, double deadline,
              int *fd)
{
    int errnum = rlx_socket_dial(to, node, deadline, fd);
    if (!errnum && (errnum = rlx_socket_send(*fd, greeting, sizeof *greeting, deadline)))
        rlx_socket_close(fd);
    return errnum;
}
