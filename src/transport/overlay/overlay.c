#include "transport/overlay/overlay.h"

#include "base/clock.h"
#include "transport/control/socket.h"

#include <math.h>
#include <string.h>
#include <sys/epoll.h>

/* Notes that are read from one wire before the others have their turn. */
#define TURN 64

static bool is_power_of_two(int n) { return n > 0 && !(n & (n - 1)); }
static int distance(const rlx_overlay *o, int from, int to)
{
    return (to - from + o->nranks) % o->nranks;
}

bool rlx_overlay_calls(const rlx_overlay *o, int peer)
{
    return is_power_of_two(distance(o, o->rank, peer)) &&
           (o->rank < peer || !is_power_of_two(distance(o, peer, o->rank)));
}

static rlx_wire *add_wire(rlx_overlay *o, int peer, bool regular)
{
    rlx_wire *wire = malloc(sizeof *wire);
    if (!wire || !RLX_PUSH(o->wires, wire)) {
        free(wire);
        return NULL;
    }
    *wire = (rlx_wire){o, peer, .regular = regular, .fd = -1};
    return wire;
}

rlxResult_t rlx_overlay_open(rlx_overlay *o, const rlx_settings *settings)
{
    for (int step = 1; step < o->nranks; step *= 2)
        if (!add_wire(o, (o->rank + step) % o->nranks, true) ||
            (!is_power_of_two(o->nranks - step) && !add_wire(o, distance(o, step, o->rank), true)))
            return RLX_NO_MEMORY("the list of neighbours");

    RLX_TRY(rlx_random(&o->own.secret, sizeof o->own.secret));
    RLX_TRY(rlx_address_choose(settings, &o->own.address));
    o->own.address.node = rlx_node_key(settings);
    RLX_TRY(rlx_listener_open(&o->own.address, &o->own.secret, &o->listener));
    const int errnum = rlx_socket_check_room((int)o->wires.count);
    if (errnum)
        return RLX_FAIL_ERRNO(errnum, "init needs %zu more descriptors (ulimit -n)",
                              o->wires.count);
    return rlxSuccess;
}

/* Returns 0 or an errno value. */
static int enrol(rlx_wire *wire, int fd)
{
    struct epoll_event event = {EPOLLIN, {wire}};
    if (epoll_ctl(wire->overlay->epoll, EPOLL_CTL_ADD, fd, &event) != 0)
        return errno;
    wire->fd = fd;
    wire->state = RLX_WIRE_OPEN;
    return 0;
}

static void withdraw(rlx_wire *wire)
{
    if (wire->state == RLX_WIRE_OPEN)
        epoll_ctl(wire->overlay->epoll, EPOLL_CTL_DEL, wire->fd, NULL);
    wire->state = RLX_WIRE_CLOSED;
}

rlxResult_t rlx_overlay_start(rlx_overlay *o, int epoll)
{
    o->epoll = epoll;
    o->door.overlay = o;
    const int errnum = enrol(&o->door, rlx_listener_fd(o->listener));
    return errnum ? RLX_FAIL_ERRNO(errnum, "cannot watch a socket") : rlxSuccess;
}

static void end_dial(rlx_wire *wire)
{
    if (wire->dial)
        rlx_dial_cancel(wire->dial);
    free(wire->dial);
    wire->dial = NULL;
}

void rlx_wire_close(rlx_wire *wire)
{
    end_dial(wire);
    withdraw(wire);
    rlx_socket_close(&wire->fd);
    wire->backlog.count = 0;
}

void rlx_overlay_close(rlx_overlay *o)
{
    withdraw(&o->door);
    rlx_listener_close(o->listener);
    for (size_t i = 0; i < o->wires.count; i++) {
        rlx_wire_close(o->wires.at[i]);
        free(o->wires.at[i]->backlog.at);
        free(o->wires.at[i]);
    }
    free(o->wires.at);
    free(o->contacts);
}

static void start_dial(const rlx_overlay *o, int peer, bool regular, rlx_dial *dial)
{
    const rlx_greeting greeting = {
        o->contacts[peer].secret, RLX_VERSION_CODE, RLX_GREET_WATCH, o->rank, o->nranks,
        .payload = {regular}};
    rlx_dial_start(dial, &o->contacts[peer].address, o->own.address.node, &greeting);
}

int rlx_overlay_call(const rlx_overlay *o, int peer, double deadline, bool (*go_on)(void *),
                     void *user, int *fd)
{
    rlx_dial dial;
    int errnum;
    start_dial(o, peer, true, &dial);
    do {
        errnum = rlx_dial_advance(&dial, -1, fmin(deadline, rlx_now() + 0.05), fd);
        if (errnum == EINPROGRESS && rlx_now() >= deadline)
            errnum = ETIMEDOUT;
        else if (errnum == EINPROGRESS && !go_on(user))
            errnum = ECANCELED;
    } while (errnum == EINPROGRESS);
    rlx_dial_cancel(&dial);
    return errnum;
}

static void open_wire(rlx_overlay *o, rlx_wire *wire, int fd)
{
    if (wire && enrol(wire, fd) == 0)
        o->events->opened(o->user, wire);
    else
        rlx_socket_close(&fd);
}

void rlx_overlay_attach(rlx_overlay *o, int peer, int fd)
{
    rlx_wire *due = NULL;
    for (size_t i = 0; i < o->wires.count; i++) {
        rlx_wire *wire = o->wires.at[i];
        if (wire->rank == peer && wire->regular && wire->state == RLX_WIRE_DUE)
            due = wire;
    }
    open_wire(o, due, fd);
}

rlx_wire *rlx_overlay_reach(rlx_overlay *o, int peer)
{
    rlx_wire *wire = NULL;
    for (size_t i = 0; i < o->wires.count; i++) {
        if (o->wires.at[i]->rank == peer && o->wires.at[i]->state != RLX_WIRE_CLOSED)
            return NULL;
        if (o->wires.at[i]->rank == peer && !o->wires.at[i]->regular)
            wire = o->wires.at[i];
    }
    rlx_dial *dial = o->contacts && peer != o->rank ? malloc(sizeof *dial) : NULL;
    if (dial && !wire)
        wire = add_wire(o, peer, false);
    if (!dial || !wire) {
        free(dial);
        return NULL;
    }
    start_dial(o, peer, false, dial);
    wire->dial = dial;
    wire->state = RLX_WIRE_DUE;
    wire->received = 0;
    return wire;
}

static void break_wire(rlx_overlay *o, rlx_wire *wire, int errnum)
{
    rlx_wire_close(wire);
    o->events->broke(o->user, wire, errnum);
}

static void accept_callers(rlx_overlay *o)
{
    rlx_greeting call;
    int fd, errnum;
    while (!(errnum = rlx_listener_accept(o->listener, 0, &call, &fd))) {
        if (call.kind != RLX_GREET_WATCH || call.rank < 0 || call.rank >= o->nranks ||
            call.rank == o->rank)
            rlx_socket_close(&fd);
        else if (call.payload[0])
            rlx_overlay_attach(o, call.rank, fd);
        else
            open_wire(o, add_wire(o, call.rank, false), fd);
    }
    o->deaf = errnum == ETIMEDOUT ? 0 : errnum;
    if (o->deaf)
        withdraw(&o->door);
    else if (o->door.state != RLX_WIRE_OPEN)
        o->deaf = enrol(&o->door, o->door.fd);
}

/* What was sent before a connection broke may still be unread, so only reading finds it broken. */
static void flush(rlx_wire *wire)
{
    const ssize_t sent = send(wire->fd, wire->backlog.at, wire->backlog.count, MSG_NOSIGNAL);
    if (sent > 0) {
        wire->backlog.count -= sent;
        memmove(wire->backlog.at, wire->backlog.at + sent, wire->backlog.count);
    } else if (errno == EPIPE || errno == ECONNRESET) {
        wire->backlog.count = 0;
    }
}

bool rlx_overlay_retry(rlx_overlay *o)
{
    bool dialling = false;
    if (o->deaf)
        accept_callers(o);
    for (size_t i = 0; i < o->wires.count; i++) {
        rlx_wire *wire = o->wires.at[i];
        int fd;
        if (wire->backlog.count)
            flush(wire);
        if (!wire->dial)
            continue;
        const int errnum = rlx_dial_advance(wire->dial, -1, 0, &fd);
        if (errnum == EINPROGRESS) {
            dialling = true;
        } else if (errnum) {
            break_wire(o, wire, errnum);
        } else {
            end_dial(wire);
            open_wire(o, wire, fd);
        }
    }
    return dialling;
}

void rlx_wire_send(rlx_wire *wire, const rlx_note *note)
{
    if (wire->state != RLX_WIRE_OPEN || !RLX_RESERVE(wire->backlog, sizeof *note))
        return;
    memcpy(wire->backlog.at + wire->backlog.count, note, sizeof *note);
    wire->backlog.count += sizeof *note;
    flush(wire);
}

void rlx_overlay_send(rlx_overlay *o, const rlx_note *note)
{
    for (size_t i = 0; i < o->wires.count; i++)
        rlx_wire_send(o->wires.at[i], note);
}

void rlx_overlay_offer(rlx_overlay *o, const rlx_note *note)
{
    for (size_t i = 0; i < o->wires.count; i++)
        if (!o->wires.at[i]->backlog.count)
            rlx_wire_send(o->wires.at[i], note);
}

static void read_notes(rlx_overlay *o, rlx_wire *wire)
{
    for (int i = 0; i < TURN && wire->state == RLX_WIRE_OPEN; i++) {
        int errnum =
            rlx_socket_read(wire->fd, &wire->incoming, sizeof wire->incoming, &wire->received);
        if (errnum == EAGAIN)
            return;
        if (!errnum && !rlx_note_is_valid(&wire->incoming, o->nranks))
            errnum = EPROTO;
        wire->received = 0;
        if (errnum)
            break_wire(o, wire, errnum);
        else
            o->events->heard(o->user, wire, &wire->incoming);
    }
}

void rlx_wire_serve(rlx_wire *wire)
{
    if (wire == &wire->overlay->door)
        accept_callers(wire->overlay);
    else
        read_notes(wire->overlay, wire);
}
