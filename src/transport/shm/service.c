#include "transport/shm/service.h"

#include "base/clock.h"
#include "base/thread.h"
#include "transport/socket/socket.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

static RLX_THREAD_LOCAL const rlx_service *own_service;

/* A request is whole before its connection is passed, so this never waits for the asker. */
static void answer(rlx_service *s)
{
    _Alignas(uint64_t) char request[RLX_MAX_REQUEST_BYTES];
    int connection = -1, fd = -1;
    if (rlx_socket_receive_fd(s->incoming, &connection, 0) == 0 &&
        rlx_socket_receive(connection, request, s->hooks.request_bytes, 0) == 0) {
        rlx_socket_receive_fd(connection, &fd, 0);
        const uint64_t result = s->hooks.serve(s->hooks.user, request, fd);
        rlx_socket_send(connection, &result, sizeof result, 0);
    }
    rlx_socket_close(&fd);
    rlx_socket_close(&connection);
}

static void *run(void *service)
{
    rlx_service *s = service;
    own_service = s;
    rlx_error_set_quiet(true);
    while (!atomic_load(&s->stops)) {
        struct pollfd events[] = {{s->incoming, .events = POLLIN}, {s->wake, .events = POLLIN}};
        const double seconds = s->hooks.tick(s->hooks.user);
        eventfd_t count;
        poll(events, RLX_COUNT_OF(events), isfinite(seconds) ? (int)ceil(1e3 * seconds) : -1);
        if (events[1].revents)
            eventfd_read(s->wake, &count);
        if (events[0].revents)
            answer(s);
    }
    return NULL;
}

static rlxResult_t start(rlx_service *s)
{
    int ends[2];
    const int errnum = rlx_socket_open_pair(ends);
    s->incoming = ends[0];
    s->outgoing[s->node->local_rank] = ends[1];
    if (errnum || (s->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return RLX_FAIL_ERRNO(errnum ? errnum : errno, "cannot open a socket for the node's ranks");
    RLX_TRY(rlx_thread_start(&s->thread, "rlx-service", run, s));
    s->has_thread = true;
    return rlxSuccess;
}

rlxResult_t rlx_service_open(rlx_service *service, const rlx_node *node, rlx_service_hooks hooks)
{
    *service = (rlx_service){node, hooks, .incoming = -1, .wake = -1};
    for (int rank = 0; rank < RLX_SERVICE_RANKS; rank++)
        service->outgoing[rank] = -1;
    RLX_TRY(rlx_bootstrap_agree(node->bootstrap, "starting a thread", start(service)));
    for (int rank = 0; rank < node->nlocal; rank++)
        RLX_TRY(rlx_bootstrap_share_fd(node->bootstrap, rank, &service->outgoing[rank]));
    return rlxSuccess;
}

void rlx_service_stop(rlx_service *service)
{
    if (!service->has_thread)
        return;
    atomic_store(&service->stops, true);
    rlx_service_wake(service);
    pthread_join(service->thread, NULL);
    service->has_thread = false;
    rlx_socket_close(&service->incoming);
}

void rlx_service_close(rlx_service *service)
{
    if (!service->node)
        return;
    rlx_service_stop(service);
    rlx_socket_close(&service->incoming);
    rlx_socket_close(&service->wake);
    for (int rank = 0; rank < RLX_SERVICE_RANKS; rank++)
        rlx_socket_close(&service->outgoing[rank]);
    service->node = NULL;
}

void rlx_service_wake(rlx_service *service) { eventfd_write(service->wake, 1); }

/* Returns the connection on which the answer will come, or -1. */
static int send_request(rlx_service *s, int rank, const void *request, int fd, double deadline)
{
    int ends[2];
    if (rlx_socket_open_pair(ends) != 0)
        return -1;
    if (rlx_socket_send(ends[0], request, s->hooks.request_bytes, deadline) != 0 ||
        (fd >= 0 && rlx_socket_send_fd(ends[0], fd, deadline) != 0) ||
        rlx_socket_send_fd(s->outgoing[rank], ends[1], deadline) != 0)
        rlx_socket_close(&ends[0]);
    rlx_socket_close(&ends[1]);
    return ends[0];
}

bool rlx_service_ask(rlx_service *service, unsigned ranks, const void *request, int fd,
                     uint64_t *answers)
{
    const int me = service->node->local_rank, n = service->node->nlocal;
    const bool serves_itself = own_service == service && answers && ranks >> me & 1;
    const double deadline = rlx_now() + RLX_SERVICE_SECONDS;
    int connections[RLX_SERVICE_RANKS];
    bool all_succeeded = true;

    for (int rank = 0; rank < n; rank++)
        connections[rank] = ranks >> rank & 1 && !(serves_itself && rank == me)
                                ? send_request(service, rank, request, fd, deadline)
                                : -1;
    for (int rank = 0; rank < n; rank++) {
        if (answers && ranks >> rank & 1) {
            if (serves_itself && rank == me)
                answers[rank] = service->hooks.serve(service->hooks.user, request, fd);
            else if (connections[rank] < 0 || rlx_socket_receive(connections[rank], &answers[rank],
                                                                 sizeof *answers, deadline) != 0)
                answers[rank] = 0;
            all_succeeded &= answers[rank] != 0;
        }
        rlx_socket_close(&connections[rank]);
    }
    return all_succeeded;
}
