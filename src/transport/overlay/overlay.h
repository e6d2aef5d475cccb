/* A communicator's lasting sockets, which carry news and no data.
 *
 * Rank r has a wire to each of r + 2^k and r - 2^k, so news reaches all ranks in log n hops,
 * whichever one is lost. More wires are added where losses call for them. Nothing here blocks,
 * unless it says so, and one thread uses an overlay at a time. */
#ifndef RLX_TRANSPORT_OVERLAY_OVERLAY_H
#define RLX_TRANSPORT_OVERLAY_OVERLAY_H

#include "base/vector.h"
#include "transport/control/bootstrap.h"
#include "transport/overlay/note.h"

typedef struct rlx_overlay rlx_overlay;

typedef struct {
    rlx_overlay *overlay;
    int rank;
    enum { RLX_WIRE_DUE, RLX_WIRE_OPEN, RLX_WIRE_CLOSED } state;
    bool regular; /* made at init */
    int fd;
    rlx_dial *dial; /* while this end makes an added wire */
    rlx_note incoming;
    size_t received;
    RLX_VECTOR(char) backlog;

    /* For the overlay's user. */
    bool has_status, said_goodbye;
    rlx_status status;
    double heard;
    uint64_t rounds[RLX_SIDES];
} rlx_wire;

typedef struct {
    void (*opened)(void *user, rlx_wire *wire);
    void (*heard)(void *user, rlx_wire *wire, const rlx_note *note);
    void (*broke)(void *user, rlx_wire *wire, int errnum); /* it is closed by now */
} rlx_overlay_events;

typedef struct {
    rlx_secret secret;
    rlx_address address;
} rlx_contact;

struct rlx_overlay {
    int rank, nranks;
    const rlx_overlay_events *events;
    void *user;
    rlx_contact own;
    rlx_contact *contacts; /* by rank; the user gathers them, and the overlay frees them */
    rlx_listener *listener;
    int epoll;
    rlx_wire door; /* stands for the listener there */
    int deaf;      /* the errno with which accepting has failed; it is tried again only by
                      rlx_overlay_retry() */
    RLX_VECTOR(rlx_wire *) wires;
};

/* Whether an errno value is about this process, and says nothing of the peer. */
static inline bool rlx_is_shortage(int errnum)
{
    return errnum == EMFILE || errnum == ENFILE || errnum == ENOMEM || errnum == ENOBUFS;
}

/* Listens, and lists the regular wires as due. Set the first four fields and zero the rest; it may
 * be closed from then on. */
rlxResult_t rlx_overlay_open(rlx_overlay *o, const rlx_settings *settings);
void rlx_overlay_close(rlx_overlay *o);

/* Of a regular wire's two ends, this one calls the other. */
bool rlx_overlay_calls(const rlx_overlay *o, int peer);

/* Blocks. It reads only the contacts, so it may run beside the overlay's other uses. Returns 0 or
 * an errno value, which is ECANCELED if `go_on`, which is asked now and then, says no. */
int rlx_overlay_call(const rlx_overlay *o, int peer, double deadline, bool (*go_on)(void *),
                     void *user, int *fd);

/* Takes a connection to `peer`. */
void rlx_overlay_attach(rlx_overlay *o, int peer, int fd);

/* Starts to add a wire, unless one to `peer` is open or due. Returns the new one, or NULL. */
rlx_wire *rlx_overlay_reach(rlx_overlay *o, int peer);

/* From here until it is closed, an overlay's descriptors are in `epoll`, each with its wire. */
rlxResult_t rlx_overlay_start(rlx_overlay *o, int epoll);

/* For a wire that `epoll` has as readable. */
void rlx_wire_serve(rlx_wire *wire);

/* Advances what `epoll` does not watch. Returns whether a wire is still in the making. */
bool rlx_overlay_retry(rlx_overlay *o);

/* A wire that is not open takes nothing. A broken one shows when it is next read. */
void rlx_wire_send(rlx_wire *wire, const rlx_note *note);
void rlx_overlay_send(rlx_overlay *o, const rlx_note *note);

/* For notes that come again: they are not piled up for a neighbour that does not read. */
void rlx_overlay_offer(rlx_overlay *o, const rlx_note *note);

void rlx_wire_close(rlx_wire *wire);

#endif
