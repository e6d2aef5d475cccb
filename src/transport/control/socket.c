#include "transport/control/socket.h"

#include "base/clock.h"
#include "base/log.h"

#include <errno.h>
#include <math.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* An address that drops packets must not use up the time of those after it. */
#define SECONDS_PER_ENDPOINT 5

int rlx_milliseconds_until(double deadline)
{
    return (int)fmin(fmax(0, ceil(1e3 * (deadline - rlx_now()))), 60e3);
}

void rlx_socket_close(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

int rlx_socket_check_room(int count)
{
    int *fds = malloc(count * sizeof *fds);
    int opened = 0;
    while (fds && opened < count &&
           (fds[opened] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) >= 0)
        opened++;
    const int errnum = opened < count ? errno : 0;
    while (opened > 0)
        close(fds[--opened]);
    free(fds);
    return errnum;
}

static int await(int fd, short events, double deadline)
{
    struct pollfd p = {.fd = fd, .events = events};
    for (;;) {
        const int ready = poll(&p, 1, rlx_milliseconds_until(deadline));
        if (ready > 0)
            return 0;
        if (ready < 0 && errno != EINTR)
            return errno;
        if (rlx_now() >= deadline)
            return ETIMEDOUT;
    }
}

bool rlx_socket_adopt(int fd, int family)
{
    if (family != AF_UNIX) {
        const int on = 1;
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        return true;
    }
    struct ucred peer;
    socklen_t bytes = sizeof peer;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) == 0 && peer.uid == geteuid();
}

/* While nobody listens on a port of this machine, TCP may give that port to the caller, which then
 * talks to itself and keeps the listener from binding. */
static bool met_itself(int fd, const rlx_sockaddr *to)
{
    rlx_sockaddr own = {.bytes = sizeof own.storage};
    if (getsockname(fd, (struct sockaddr *)&own.storage, &own.bytes) != 0 ||
        own.bytes != to->bytes || memcmp(&own.storage, &to->storage, own.bytes) != 0)
        return false;
    const struct linger reset = {.l_onoff = 1}; /* or TIME_WAIT would hold the port */
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    return true;
}

static int connect_to(int fd, const rlx_sockaddr *to, double deadline)
{
    int errnum;
    /* A local listener with a full backlog says EAGAIN, and cannot be polled for room. */
    while ((errnum = connect(fd, (const struct sockaddr *)&to->storage, to->bytes) ? errno : 0) ==
           EAGAIN) {
        if (rlx_now() >= deadline)
            return ETIMEDOUT;
        rlx_sleep(1e-3);
    }
    if (errnum == EINPROGRESS && !(errnum = await(fd, POLLOUT, deadline))) {
        socklen_t bytes = sizeof errnum;
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &errnum, &bytes);
    }
    if (!errnum && met_itself(fd, to))
        return ECONNREFUSED;
    if (!errnum && !rlx_socket_adopt(fd, to->storage.ss_family))
        return EACCES;
    return errnum;
}

static int dial(rlx_sockaddr to, double deadline, int *fd)
{
    *fd = socket(to.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    const int errnum = *fd < 0 ? errno : connect_to(*fd, &to, deadline);
    if (errnum)
        rlx_socket_close(fd);
    return errnum;
}

int rlx_socket_dial(const rlx_address *address, uint64_t node, double deadline, int *fd)
{
    if (address->node == node)
        return dial(rlx_local_sockaddr(address->name), deadline, fd);

    int errnum = ENETUNREACH;
    *fd = -1;
    for (int i = 0; errnum && i < RLX_MAX_ENDPOINTS && address->endpoints[i].family; i++) {
        const rlx_endpoint *endpoint = &address->endpoints[i];
        errnum = dial(rlx_endpoint_to_sockaddr(endpoint),
                      fmin(deadline, rlx_now() + SECONDS_PER_ENDPOINT), fd);
        RLX_TRACE("connecting to %s: errno %d", rlx_endpoint_describe(endpoint).text, errnum);
    }
    return errnum;
}

/* Moves all of `message`, which has one buffer. Its control data goes with the first bytes. */
static int transfer(int fd, struct msghdr *message, bool sending, double deadline)
{
    struct iovec *left = message->msg_iov;
    while (left->iov_len) {
        const ssize_t moved =
            sending ? sendmsg(fd, message, MSG_NOSIGNAL) : recvmsg(fd, message, MSG_CMSG_CLOEXEC);
        if (moved > 0) {
            left->iov_base = (char *)left->iov_base + moved;
            left->iov_len -= moved;
            continue;
        }
        if (moved == 0 || errno == EPIPE)
            return ECONNRESET;
        const int errnum = errno == EAGAIN || errno == EINTR
                               ? await(fd, sending ? POLLOUT : POLLIN, deadline)
                               : errno;
        if (errnum)
            return errnum;
    }
    return 0;
}

int rlx_socket_send(int fd, const void *data, size_t bytes, double deadline)
{
    struct iovec buffer = {(void *)data, bytes};
    return transfer(fd, &(struct msghdr){.msg_iov = &buffer, .msg_iovlen = 1}, true, deadline);
}

int rlx_socket_receive(int fd, void *data, size_t bytes, double deadline)
{
    struct iovec buffer = {data, bytes};
    return transfer(fd, &(struct msghdr){.msg_iov = &buffer, .msg_iovlen = 1}, false, deadline);
}

static int transfer_fd(int fd, int *passed, bool sending, double deadline)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof *passed)] = {0};
    char byte = 0;
    struct iovec buffer = {&byte, 1};
    struct msghdr message = {.msg_iov = &buffer,
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    struct cmsghdr *header = (struct cmsghdr *)control;

    if (sending) {
        *header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof *passed),
                                   .cmsg_level = SOL_SOCKET,
                                   .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(header), passed, sizeof *passed);
    }
    const int errnum = transfer(fd, &message, sending, deadline);
    if (errnum)
        return errnum;
    if (header->cmsg_type != SCM_RIGHTS)
        return EMFILE; /* the kernel drops a descriptor that it has no room for */
    memcpy(passed, CMSG_DATA(header), sizeof *passed);
    return 0;
}

int rlx_socket_send_fd(int fd, int passed, double deadline)
{
    return transfer_fd(fd, &passed, true, deadline);
}
int rlx_socket_receive_fd(int fd, int *passed, double deadline)
{
    return transfer_fd(fd, passed, false, deadline);
}
