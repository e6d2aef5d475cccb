#include "transport/bootstrap/tree.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/progress_callbacks.h"
#include "transport/socket/socket.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A rank that waits sends keepalives to its other neighbours, so that only the one next to a silent
 * rank times out. Their number is limited, so that ranks that wait for each other still time
 * out. */
#define FIRST_KEEPALIVE_SECONDS 0.25
#define KEEPALIVES 5

/* The most further keepalives, which pass on whom a neighbour waits for. It is over twice a tree's
 * depth. */
#define RELAYS 32

/* How long a failure's message may take to be acknowledged: at first, and then in the
 * background. */
#define ACK_SECONDS 0.25
#define MOST_LINGER_SECONDS 60

/* The wait for the rest of a small frame that has begun to arrive. */
#define FRAME_SECONDS 1

/* The wait for whatever stopped a neighbour to stop this rank too. */
#define STOP_SECONDS 1

void rlx_tree_init(rlx_bootstrap *b, int rank, int nranks, const rlx_settings *settings)
{
    *b = (rlx_bootstrap){.rank = rank,
                         .nranks = nranks,
                         .timeout = settings->timeout,
                         .heartbeat = settings->heartbeat,
                         .stop = b->stop,
                         .open = true,
                         .parent = -1,
                         .old_ranks = b->old_ranks,
                         .old_nranks = b->old_nranks};
    memcpy(b->timeout_name, settings->timeout_name, sizeof b->timeout_name);
    for (int step = 1; !(rank & step) && rank + step < nranks; step *= 2)
        b->children[b->nchildren++] = -1;
}

rlxResult_t rlx_bootstrap_check_room(int nranks)
{
    /* The root and each rank listen, with two descriptors. Both ends of a rank's connections are
     * here: the one to its parent, and two with the root. */
    return rlx_socket_check_room((nranks + 1) * 8);
}

/* A rank that ran out of descriptors later on could tell nobody why. */
rlxResult_t rlx_tree_listen(const rlx_secret *secret, const rlx_settings *settings, bool on_network,
                            int connections, rlx_handshake *handshake, rlx_listener **listener)
{
    *handshake = (rlx_handshake){*secret, RLX_VERSION_CODE, .process = rlx_process_token(),
                                 .timeout = settings->timeout};
    if (on_network)
        RLX_TRY(rlx_address_choose(settings, &handshake->address));
    handshake->address.node = rlx_node_key(settings);
    RLX_TRY(rlx_listener_open(&handshake->address, secret, listener));
    const rlxResult_t result = rlx_socket_check_room(connections);
    if (result != rlxSuccess) {
        rlx_listener_close(*listener);
        *listener = NULL;
    }
    return result;
}

rlxResult_t rlx_tree_report_unreached(int rank, int peer, const rlx_dial *dial, int errnum)
{
    if (errnum == EMFILE || errnum == ENFILE || errnum == ENOMEM)
        return RLX_FAIL_ERRNO(errnum, "rank %d cannot call rank %d", rank, peer);
    errnum = errnum == EINPROGRESS ? ETIMEDOUT : errnum;
    if (dial->local)
        return RLX_BLAME_STATUS(rlxRemoteError, rlxErrorRank, peer, rlxOriginErrno, errnum,
                                "rank %d was lost while the ranks were connecting", peer);
    return RLX_BLAME_STATUS(rlxRemoteError, rlxErrorRank, peer, rlxOriginErrno, errnum,
                            "rank %d cannot be reached from rank %d at %s; if it has not "
                            "ended, " RLX_UNREACHABLE_ADVICE,
                            peer, rank, rlx_address_describe(&dial->to).text);
}

/* The payload is the connection's serial number for failover.h, or 0 for a plain connection. */
void rlx_tree_dial_parent(const rlx_bootstrap *b, const rlx_handshake *own,
                          const rlx_address *parent, rlx_dial *dial)
{
    rlx_handshake call = *own;
    call.kind = RLX_HANDSHAKE_CHILD;
    call.payload[0] =
        parent->node != own->address.node && (rlx_net_paths_are_several(parent->endpoints) ||
                                              rlx_net_paths_are_several(own->address.endpoints));
    rlx_dial_start(dial, parent, own->address.node, &call);
    rlx_dial_persist(dial, b->heartbeat);
}

rlxResult_t rlx_tree_take_parent(rlx_bootstrap *b, const rlx_handshake *own, const rlx_dial *dial)
{
    const uint64_t serial = dial->handshake.payload[0];
    return serial ? rlx_failover_add(&b->failover, own, rlx_tree_parent(b->rank), &dial->to, serial,
                                     &b->parent)
                  : rlxSuccess;
}

rlxResult_t rlx_tree_take_call(rlx_bootstrap *b, const rlx_handshake *own,
                               const rlx_handshake *call, int fd, int *child)
{
    *child = -1;
    for (int i = 0; i < b->nchildren; i++) {
        if (call->kind == RLX_HANDSHAKE_CHILD && call->join.nonce == own->join.nonce &&
            call->rank == rlx_tree_neighbour(b, i) && b->children[i] < 0) {
            if (call->payload[0])
                RLX_TRY(rlx_failover_add(&b->failover, own, call->rank, &call->address,
                                         call->payload[0], &fd));
            *child = b->children[i] = fd;
            return rlxSuccess;
        }
    }
    rlx_failover_take_call(b->failover, call, &fd);
    rlx_socket_close(&fd);
    return rlxSuccess;
}

int rlx_tree_missing_child(const rlx_bootstrap *b)
{
    for (int i = 0; i < b->nchildren; i++)
        if (b->children[i] < 0)
            return i;
    return RLX_NOBODY;
}

static int socket_of(const rlx_bootstrap *b, int neighbour)
{
    return neighbour == RLX_PARENT ? b->parent : b->children[neighbour];
}

static double linger_seconds(const rlx_bootstrap *b)
{
    return fmin(2 * b->heartbeat, MOST_LINGER_SECONDS);
}

static void close_sockets(rlx_bootstrap *b, bool lingers)
{
    if (!b->open)
        return;
    b->open = false;
    rlx_socket_close(&b->parent);
    for (int i = 0; i < b->nchildren; i++)
        rlx_socket_close(&b->children[i]);
    rlx_failover_close(b->failover, lingers ? linger_seconds(b) : 0);
    b->failover = NULL;
}

void rlx_tree_end_init(rlx_bootstrap *b, const rlx_error *error)
{
    rlx_root_heartbeat_close(b->root_heartbeat, error);
    free(b->old_ranks);
    b->root_heartbeat = NULL;
    b->old_ranks = NULL;
}

void rlx_bootstrap_close(rlx_bootstrap *b)
{
    rlx_error error = b->failure;
    if (error.result == rlxSuccess)
        rlx_error_keep_last(&error);
    if (error.result == rlxSuccess)
        error = (rlx_error){rlxAborted, .message = "it closed its connections"};
    close_sockets(b, true);
    if (b->root_heartbeat)
        error = rlx_error_for_others(&error, b->rank, "init");
    rlx_tree_end_init(b, &error);
    if (b->trunk)
        b->trunk->branch = NULL;
    b->trunk = NULL;
}

int rlx_tree_send_empty(int fd, rlx_frame_kind kind)
{
    const rlx_frame frame = {.kind = kind};
    return rlx_socket_send(fd, &frame, sizeof frame, rlx_now() + FRAME_SECONDS);
}

/* Leaves out the rank called `but`, and those that are not reading. */
static void tell_neighbours(const rlx_bootstrap *b, int but, const void *data, size_t bytes)
{
    for (int i = RLX_PARENT; b && b->open && i < b->nchildren; i++) {
        struct pollfd p = {.fd = socket_of(b, i), .events = POLLOUT};
        if (p.fd >= 0 && rlx_tree_neighbour_name(b, i) != but && poll(&p, 1, 0) > 0)
            rlx_socket_send(p.fd, data, bytes, rlx_now() + FRAME_SECONDS);
    }
}

static rlx_bootstrap *other_tree(const rlx_bootstrap *b) { return b->trunk ? b->trunk : b->branch; }

rlxResult_t rlx_tree_check_stop(const rlx_bootstrap *b)
{
    const int me = rlx_bootstrap_name(b, b->rank);
    if (!rlx_tree_is_stopped(b))
        return rlx_root_heartbeat_check(rlx_tree_trunk(b)->root_heartbeat);
    return RLX_BLAME(rlxAborted, rlxErrorRank, me,
                     "rank %d gave up setting up, as its communicator failed or was aborted", me);
}

/* In init no watchdog may be there to name the rank that was lost. A neighbour that is in an
 * outage, and found only a reset after it, would name this one. */
static void close_when_sent(rlx_bootstrap *b)
{
    const double seconds = linger_seconds(b), soon = rlx_now() + ACK_SECONDS;
    for (int i = RLX_PARENT; b->open && i < b->nchildren; i++)
        rlx_socket_close_when_sent(i < 0 ? &b->parent : &b->children[i], soon, seconds);
}

rlxResult_t rlx_tree_fail(rlx_bootstrap *b, rlxResult_t result)
{
    if (result == rlxSuccess || !b->open)
        return result;
    rlx_error own = {0};
    rlx_error_keep(&own, result);
    const struct {
        rlx_frame frame;
        rlx_error error;
    } message = {{RLX_FRAME_FAILURE, 0, sizeof own},
                 result == rlxAborted
                     ? own
                     : rlx_error_for_others(&own, rlx_bootstrap_name(b, b->rank), "setup")};

    rlx_bootstrap *trees[] = {b, other_tree(b)};
    for (int i = 0; i < 2 && trees[i]; i++) {
        tell_neighbours(trees[i], RLX_NO_RANK, &message,
                        sizeof message.frame + sizeof message.error);
        const bool lingers = result == rlxRemoteError && own.cause.peer_state != RLX_PEER_SILENT &&
                             !rlx_tree_trunk(b)->ready;
        if (lingers)
            close_when_sent(trees[i]);
        close_sockets(trees[i], lingers);
    }
    /* A neighbour's stop says nothing of who is at fault, but this rank's own will. */
    const double deadline = rlx_now() + STOP_SECONDS;
    while (result == rlxAborted && rlx_tree_trunk(b)->stop && !rlx_tree_is_stopped(b) &&
           rlx_now() < deadline)
        rlx_sleep(1e-3);
    if (result == rlxAborted && !rlx_tree_is_stopped(b))
        own.result = rlxRemoteError;
    for (int i = 0; i < 2 && trees[i]; i++)
        trees[i]->failure = own;
    return rlx_error_raise(&own);
}

rlxResult_t rlx_tree_report_late(const rlx_bootstrap *b, int neighbour)
{
    const int late = rlx_tree_neighbour_name(b, neighbour);
    return RLX_BLAME(rlxTimeout, rlxErrorRank, late,
                     "rank %d is late, stopped or cut off: its neighbour waited %g s (%s) "
                     "for it to set something up",
                     late, rlx_tree_trunk(b)->timeout, rlx_tree_trunk(b)->timeout_name);
}

static bool skip(int fd, uint64_t bytes, double deadline)
{
    char sink[4096];
    for (; bytes; bytes -= rlx_min(bytes, sizeof sink))
        if (rlx_now() > deadline || rlx_socket_receive(fd, sink, rlx_min(bytes, sizeof sink), 0))
            return false;
    return true;
}

/* Looks through what is left on a connection that has ended. */
static bool find_failure(int fd, rlx_frame *frame)
{
    const double deadline = rlx_now() + FRAME_SECONDS;
    while (rlx_now() < deadline && rlx_socket_receive(fd, frame, sizeof *frame, 0) == 0) {
        if (frame->kind == RLX_FRAME_FAILURE)
            return true;
        if (!skip(fd, frame->bytes, deadline))
            break;
    }
    return false;
}

rlxResult_t rlx_tree_explain(const rlx_bootstrap *b, int from, const rlx_frame *frame, int errnum)
{
    const int fd = socket_of(b, from), peer = rlx_tree_neighbour_name(b, from),
              me = rlx_bootstrap_name(b, b->rank);
    rlx_frame last;
    rlx_error theirs;
    if (errnum == EMFILE || errnum == ENOMEM || errnum == ENOBUFS || errnum == ETOOMANYREFS)
        return RLX_FAIL_ERRNO(errnum, "rank %d cannot use its connection to rank %d", me, peer);
    if (errnum == EBADMSG)
        return RLX_BLAME_STATUS(rlxRemoteError, rlxErrorNetwork, peer, rlxOriginErrno, errnum,
                                "what rank %d sent to rank %d was changed on the way (RLX_ENCRYPT)",
                                peer, me);
    if (!frame && find_failure(fd, &last))
        frame = &last;
    if (frame && frame->kind == RLX_FRAME_FAILURE && frame->bytes == sizeof theirs &&
        !rlx_socket_receive(fd, &theirs, sizeof theirs, rlx_now() + FRAME_SECONDS) &&
        theirs.result != rlxSuccess) {
        rlx_error_bound(&theirs, rlx_tree_name_limit(b));
        return rlx_error_pass_on(&theirs, me);
    }
    if (frame && frame->kind != RLX_FRAME_FAILURE)
        return RLX_BLAME(rlxMismatch, rlxErrorBadData, peer,
                         "rank %d and rank %d are setting up different things: make the same calls "
                         "in the same order on all ranks",
                         me, peer);
    return RLX_BLAME_STATUS(rlxRemoteError, rlxErrorRank, peer, rlxOriginErrno, errnum,
                            "rank %d was lost while the ranks were setting up", peer);
}

static rlxResult_t lose(rlx_bootstrap *b, int from, const rlx_frame *frame, int errnum)
{
    const rlxResult_t stopped = rlx_tree_check_stop(b);
    return rlx_tree_fail(b, stopped ? stopped : rlx_tree_explain(b, from, frame, errnum));
}

/* Once the communicator is ready, the watchdog gives these warnings instead. */
static void warn(const rlx_bootstrap *b, int awaited, rlx_tree_timers *timers)
{
    const double seconds = rlx_tree_warning_seconds(b);
    char beyond[64] = "";
    if (rlx_tree_trunk(b)->ready || timers->warned || rlx_now() < timers->began + seconds)
        return;
    timers->warned = true;
    if (timers->beyond)
        snprintf(beyond, sizeof beyond, ", which is held up by rank %u", timers->beyond - 1);
    RLX_WARN("rank %d has waited %g s, while setting up, for rank %d%s",
             rlx_bootstrap_name(b, b->rank), seconds, rlx_tree_neighbour_name(b, awaited), beyond);
}

static void send_keepalive(const rlx_bootstrap *b, int awaited, const rlx_tree_timers *timers)
{
    const int but = awaited == RLX_NOBODY ? RLX_NO_RANK : rlx_tree_neighbour_name(b, awaited);
    const rlx_frame keepalive = {RLX_FRAME_WAITING,
                                 timers->beyond ? timers->beyond : (uint32_t)but + 1, 0};
    tell_neighbours(b, but, &keepalive, sizeof keepalive);
    tell_neighbours(other_tree(b), but, &keepalive, sizeof keepalive);
}

static rlxResult_t check_clocks(const rlx_bootstrap *b, int awaited, rlx_tree_timers *timers)
{
    const double now = rlx_now(), timeout = rlx_tree_trunk(b)->timeout;
    RLX_TRY(rlx_tree_check_stop(b));
    if (!timers->since)
        timers->since = now;
    if (!timers->began) {
        timers->began = now;
        timers->next_keepalive = now + fmin(FIRST_KEEPALIVE_SECONDS, timeout / 4);
    }
    if (now >= timers->next_keepalive && timers->keepalives++ < KEEPALIVES) {
        send_keepalive(b, awaited, timers);
        timers->next_keepalive = now + timeout / 2;
    }
    if (awaited == RLX_NOBODY)
        return rlxSuccess;
    warn(b, awaited, timers);
    return now - timers->since > timeout ? rlx_tree_report_late(b, awaited) : rlxSuccess;
}

/* Waits until `awaited` has `events`, or for a tick. While this rank has yet to receive, no
 * neighbour can have finished the exchange, so one that has hung up has failed. */
static rlxResult_t await(rlx_bootstrap *b, int awaited, short events, rlx_listener *listener,
                         rlx_tree_timers *timers)
{
    struct pollfd all[RLX_MAX_CHILDREN + 2], *fds = all + 2;
    RLX_TRY(rlx_tree_fail(b, check_clocks(b, awaited, timers)));
    all[0] = (struct pollfd){.fd = listener ? rlx_listener_fd(listener) : -1, .events = POLLIN};
    for (int i = RLX_PARENT; i < b->nchildren; i++)
        fds[i] = (struct pollfd){.fd = i == awaited || events == POLLIN ? socket_of(b, i) : -1,
                                 .events = (short)(i == awaited ? events : POLLRDHUP)};
    const int milliseconds = awaited == RLX_NOBODY ? 0 : (int)(1e3 * RLX_TICK_SECONDS);
    rlx_progress_poll(all, b->nchildren + 2, milliseconds);
    if (rlx_now() >= fmax(timers->began, timers->probed) + RLX_TICK_SECONDS) {
        timers->probed = rlx_now();
        rlx_failover_probe(rlx_tree_trunk(b)->failover);
    }
    if (all[0].revents)
        rlx_listener_serve(listener);
    if (awaited != RLX_NOBODY && fds[awaited].revents)
        return rlxSuccess;
    for (int i = RLX_PARENT; i < b->nchildren; i++)
        if (fds[i].revents)
            return lose(b, i, NULL, ECONNRESET);
    return rlxSuccess;
}

rlxResult_t rlx_tree_poll(rlx_bootstrap *b, rlx_tree_timers *timers)
{
    return await(b, RLX_NOBODY, POLLIN, NULL, timers);
}

static rlxResult_t send_frame(rlx_bootstrap *b, int to, rlx_frame frame, const void *data,
                              size_t bytes)
{
    const int fd = socket_of(b, to);
    rlx_tree_timers timers = {0};
    for (size_t done = 0; done < sizeof frame + bytes;) {
        const size_t head = rlx_min(done, sizeof frame);
        struct iovec parts[] = {{(char *)&frame + head, sizeof frame - head},
                                {(char *)data + (done - head), bytes - (done - head)}};
        const ssize_t sent = rlx_socket_writev(fd, parts, 2);
        if (sent > 0) {
            done += sent;
            timers.since = 0;
        } else if (errno == EAGAIN || errno == EINTR) {
            RLX_TRY(await(b, to, POLLOUT, NULL, &timers));
        } else {
            return lose(b, to, NULL, errno == EPIPE ? ECONNRESET : errno);
        }
    }
    return rlxSuccess;
}

rlxResult_t rlx_tree_send(rlx_bootstrap *b, int to, const void *data, size_t bytes)
{
    return send_frame(b, to, (rlx_frame){RLX_FRAME_DATA, 0, bytes}, data, bytes);
}

static rlxResult_t receive(rlx_bootstrap *b, int from, rlx_listener *listener,
                           rlx_tree_timers *timers, void *data, size_t bytes)
{
    for (size_t done = 0, before = 0;; before = done) {
        const int errnum = rlx_socket_read(socket_of(b, from), data, bytes, &done);
        if (done > before)
            timers->since = 0;
        if (errnum != EAGAIN)
            return errnum ? lose(b, from, NULL, errnum) : rlxSuccess;
        RLX_TRY(await(b, from, POLLIN, listener, timers));
    }
}

/* A length from the wire is only ever compared with the one that is due. */
static rlxResult_t expect(rlx_bootstrap *b, int from, rlx_listener *listener,
                          rlx_tree_timers *timers, rlx_frame due)
{
    rlx_frame frame;
    for (;;) {
        RLX_TRY(receive(b, from, listener, timers, &frame, sizeof frame));
        if (frame.kind != RLX_FRAME_WAITING || frame.bytes)
            break;
        const bool changed = frame.awaited != timers->beyond;
        timers->beyond = frame.awaited;
        if (changed && timers->keepalives && timers->relays++ < RELAYS)
            send_keepalive(b, from, timers);
    }
    return frame.kind == due.kind && frame.bytes == due.bytes ? rlxSuccess
                                                              : lose(b, from, &frame, 0);
}

rlxResult_t rlx_tree_receive(rlx_bootstrap *b, int from, rlx_listener *listener, void *data,
                             size_t bytes)
{
    rlx_tree_timers timers = {0};
    RLX_TRY(expect(b, from, listener, &timers, (rlx_frame){RLX_FRAME_DATA, 0, bytes}));
    return receive(b, from, listener, &timers, data, bytes);
}

rlxResult_t rlx_tree_send_fd(rlx_bootstrap *b, int to, int passed)
{
    rlx_tree_timers timers = {0};
    int errnum;
    RLX_TRY(send_frame(b, to, (rlx_frame){RLX_FRAME_FD, 0, 1}, "", 0));
    while ((errnum = rlx_socket_send_fd(socket_of(b, to), passed, 0)) == ETIMEDOUT)
        RLX_TRY(await(b, to, POLLOUT, NULL, &timers));
    return errnum ? lose(b, to, NULL, errnum) : rlxSuccess;
}

rlxResult_t rlx_tree_receive_fd(rlx_bootstrap *b, int from, int *passed)
{
    rlx_tree_timers timers = {0};
    int errnum;
    RLX_TRY(expect(b, from, NULL, &timers, (rlx_frame){RLX_FRAME_FD, 0, 1}));
    while ((errnum = rlx_socket_receive_fd(socket_of(b, from), passed, 0)) == ETIMEDOUT)
        RLX_TRY(await(b, from, POLLIN, NULL, &timers));
    return errnum ? lose(b, from, NULL, errnum) : rlxSuccess;
}
