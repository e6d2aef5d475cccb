/* A bootstrap's sockets: frames between a rank and its neighbours in the tree, with timeouts and
 * the spreading of failures. The files that build a bootstrap or make exchanges on it call this, on
 * the one thread that uses that bootstrap. */
#pragma once

#include "base/clock.h"
#include "transport/bootstrap/bootstrap.h"
#include "transport/bootstrap/failover.h"
#include "transport/bootstrap/root_heartbeat.h"

#include <stdatomic.h>

/* A neighbour is a child's index, or one of these. */
#define RLX_PARENT (-1)
#define RLX_NOBODY (-2)

typedef enum {
    RLX_FRAME_DATA = 1,
    RLX_FRAME_FD,      /* one byte, with a descriptor */
    RLX_FRAME_WAITING, /* no bytes: I am alive, and wait for somebody else */
    RLX_FRAME_FAILURE  /* an rlx_error, and the last that is sent */
} rlx_frame_kind;

typedef struct {
    uint32_t kind;
    uint32_t awaited; /* of RLX_FRAME_WAITING: the name of that rank plus 1, or 0 */
    uint64_t bytes;
} rlx_frame;

/* The timers of one wait for a neighbour. All zeros starts them. */
typedef struct {
    double began, since, next_keepalive, probed;
    int keepalives, relays;
    uint32_t beyond; /* `awaited` of the neighbour's latest keepalive */
    bool warned;
} rlx_tree_timers;

/* Makes `b` open, with no sockets yet. */
void rlx_tree_init(rlx_bootstrap *b, int rank, int nranks, const rlx_settings *settings);

/* Drops what only init needs. `error` is why init failed, or NULL. */
void rlx_tree_end_init(rlx_bootstrap *b, const rlx_error *error);

/* Starts the dial to the parent. `own` is this rank's handshake, here and in the next two. */
void rlx_tree_dial_parent(const rlx_bootstrap *b, const rlx_handshake *own,
                          const rlx_address *parent, rlx_dial *dial);

/* Call it when that dial has put its connection in `b->parent`. */
rlxResult_t rlx_tree_take_parent(rlx_bootstrap *b, const rlx_handshake *own, const rlx_dial *dial);

/* Takes a call from a child that was missing, or one that renews a connection, and closes any
 * other. `*child` is the socket of a child that is new, or else -1. */
rlxResult_t rlx_tree_take_call(rlx_bootstrap *b, const rlx_handshake *own,
                               const rlx_handshake *call, int fd, int *child);

/* The index of the first child that has not connected, or RLX_NOBODY. */
int rlx_tree_missing_child(const rlx_bootstrap *b);

/* Tells the neighbours of this thread's last error, closes the sockets, and returns `result`. */
rlxResult_t rlx_tree_fail(rlx_bootstrap *b, rlxResult_t result);

/* If these fail, they have closed the tree. `listener`, which may be NULL, is served meanwhile. */
rlxResult_t rlx_tree_send(rlx_bootstrap *b, int to, const void *data, size_t bytes);
rlxResult_t rlx_tree_receive(rlx_bootstrap *b, int from, rlx_listener *listener, void *data,
                             size_t bytes);
rlxResult_t rlx_tree_send_fd(rlx_bootstrap *b, int to, int passed);
rlxResult_t rlx_tree_receive_fd(rlx_bootstrap *b, int from, int *passed);
rlxResult_t rlx_tree_agree(rlx_bootstrap *b, rlx_listener *listener, const char *stage,
                           rlxResult_t mine);

/* Sends keepalives and notices failures, without blocking, for a rank that waits for something else
 * while an exchange is due. */
rlxResult_t rlx_tree_poll(rlx_bootstrap *b, rlx_tree_timers *timers);

/* Sends a frame of no bytes. Returns 0 or an errno value. */
int rlx_tree_send_empty(int fd, rlx_frame_kind kind);

/* These only report. `frame` is what `from` sent in place of what was due, or NULL if the
 * connection ended with `errnum`. */
rlxResult_t rlx_tree_explain(const rlx_bootstrap *b, int from, const rlx_frame *frame, int errnum);
rlxResult_t rlx_tree_report_late(const rlx_bootstrap *b, int neighbour);
rlxResult_t rlx_tree_report_unreached(int rank, int peer, const rlx_dial *dial, int errnum);

/* Fails once the stop word is set, or the root has found a failure. */
rlxResult_t rlx_tree_check_stop(const rlx_bootstrap *b);

/* Listens for a rank's children, on the network only if `on_network`, and fills in who it is. Fails
 * unless there is room for `connections` more descriptors. */
rlxResult_t rlx_tree_listen(const rlx_secret *secret, const rlx_settings *settings, bool on_network,
                            int connections, rlx_handshake *handshake, rlx_listener **listener);

static inline const rlx_bootstrap *rlx_tree_trunk(const rlx_bootstrap *b)
{
    return b->trunk ? b->trunk : b;
}

static inline bool rlx_tree_is_stopped(const rlx_bootstrap *b)
{
    const _Atomic uint64_t *stop = rlx_tree_trunk(b)->stop;
    return stop && atomic_load(stop);
}

static inline int rlx_tree_neighbour(const rlx_bootstrap *b, int neighbour)
{
    return neighbour < 0 ? rlx_tree_parent(b->rank) : b->rank + (1 << neighbour);
}

static inline int rlx_tree_neighbour_name(const rlx_bootstrap *b, int neighbour)
{
    return rlx_bootstrap_name(b, rlx_tree_neighbour(b, neighbour));
}

/* Every rank that an error may name is below this. */
static inline int rlx_tree_name_limit(const rlx_bootstrap *b)
{
    b = rlx_tree_trunk(b);
    return b->old_ranks ? b->old_nranks : b->nranks;
}

/* The time after which a wait warns, and says whom it waits for. */
static inline double rlx_tree_warning_seconds(const rlx_bootstrap *b)
{
    return rlx_warning_seconds(rlx_tree_trunk(b)->timeout);
}
