/* The RMA agent carries out the one-sided calls that loads and stores cannot, and delivers
 * messages. It is both the origin of this rank's calls and the target of other ranks'.
 *
 * host/api/, arrays and the engine call it, and one lock guards all of it. A caller that waits here
 * serves the other ranks meanwhile, and the agent's own thread does so the rest of the time.
 * Requests and replies have separate streams, and reading a reply never needs room, so ranks that
 * flood each other slow down and do not deadlock. */
#pragma once

#include "host/gpu/gpu.h"
#include "host/rma/aggregator.h"

#include <rlx/rma.h>

#define RLX_REQUESTS RLX_LINK_MAIN
#define RLX_REPLIES RLX_LINK_TWIN
#define RLX_TAGGED RLX_LINK_P2P

typedef enum {
    /* Requests. In the first four, `word` is an offset in a heap's segment. */
    RLX_RECORD_PUT,
    RLX_RECORD_SIGNAL,
    RLX_RECORD_GET,
    RLX_RECORD_ATOMIC,
    RLX_RECORD_SYNC,
    RLX_RECORD_ACTIVE, /* these two are replies too */
    RLX_RECORD_LONG,
    /* Replies */
    RLX_RECORD_GOT, /* if it is direct, `word` is the number of its fetch */
    RLX_RECORD_REFUSED,
    RLX_RECORD_SYNCED,
    RLX_RECORD_EMPTY, /* has the replies before it acknowledged */
    /* A tagged message: its header, and then its bytes */
    RLX_RECORD_TAGGED,
    RLX_RECORD_FRAGMENT /* of a long active message too */
} rlx_record_kind;

/* Where the bytes of a reply go. */
typedef struct {
    void *to;
    uint32_t bytes;
    unsigned *left; /* its caller's count, or NULL */
    int *refuser;   /* gets the target's rank if that refuses; NULL if it may not */
} rlx_fetch;

/* A long active message that is arriving. Fragments count their bytes over all such messages. */
typedef struct {
    char *data;
    uint64_t start, bytes, filled;
} rlx_long_arrival;

typedef struct {
    uint64_t held;
    int next; /* the rank whose message waits to be let in first, plus 1 */
} rlx_long_room;

/* Whether a flush can do without a target that has left. Each level includes those before it. */
typedef enum {
    RLX_NEED_NONE,   /* a signal or an atomic, which may be what told the target that it could go */
    RLX_NEED_WRITE,  /* a put or an active message, which matters no more once this rank ends too */
    RLX_NEED_ANSWER, /* a get */
} rlx_need;

/* What this rank has under way with one other. Epochs count the flushes, from 1. */
typedef struct {
    uint64_t dirty;   /* the epoch of the first call that no sync covers, or 0 */
    uint64_t syncing; /* that of the first which the sync under way covers, or 0 */
    rlx_need dirty_need, syncing_need;
    bool wrote_records, put_natively, sync_is_due;
    unsigned unfinished[2],
        parity; /* native and direct transfers: those after the last sync count in `parity` */
    RLX_VECTOR(rlx_fetch) fetches;
    size_t fetched;
    uint64_t fetches_made;
    struct rlx_long_send *long_send[2]; /* these three are by stream */
    uint64_t long_written[2];
    rlx_long_arrival long_arrival[2];
    bool writing_tagged;
    struct rlx_tagged *reading;
    bool replied; /* a handler has replied to it since the last rlx_agent_drain() */

    /* Counts what shows that the peer takes this rank's requests, and its tagged messages, by
     * stream. */
    uint64_t moves[RLX_LINK_CLASSES];
    uint64_t flush_moves; /* those of the requests, when the flush was last checked */
    double flush_since;   /* when it last saw them change, or 0 */
} rlx_target;

typedef struct rlx_agent {
    rlx_comm_core *core;
    rlx_memory *memory;
    rlx_gpu_path *gpu; /* or NULL */
    pthread_mutex_t lock;
    pthread_t thread;
    bool started;
    atomic_bool closing;
    atomic_uint calls; /* changes while callers are at work, so that the thread backs off */
    int doorbell_socket;

    rlx_aggregator aggregator;
    rlx_target *targets; /* by rank */
    int *unflushed;      /* the ranks that are dirty or syncing */
    size_t nunflushed;
    uint64_t epoch, flushed;
    uint64_t drained; /* the last epoch that rlx_agent_drain() ended */
    double last_poll, last_check;
    bool warned; /* of the flush that is stuck */

    /* See helping.h. A wait that helps leaves handlers and GPU copies to the agent's thread, and
     * while those keep coming, all else too. */
    struct rlx_agent *next_helped;
    _Atomic double busy_until;
    double threads_turn_until;
    bool is_helped; /* in this poll */

    struct rlx_window *windows[RLX_MAX_SEGMENTS];
    void *local_regions[RLX_MAX_SEGMENTS]; /* the network's, for the local heap's segments */
    RLX_VECTOR(struct rlx_mailbox *) mailboxes;
    _Atomic uint32_t mailboxes_made;
    int refuser; /* of a call by a handle that nothing has reported yet, or RLX_NO_RANK */
    struct rlx_long_send *long_sends, *abandoned_replies;
    rlx_long_room long_room[2]; /* by stream */
    uint64_t long_reply_bytes;
    struct rlx_tagged *unreceived, **last_unreceived;
    size_t unreceived_bytes;
} rlx_agent;

/* Collective. It succeeds on all ranks or on none. */
rlxResult_t rlx_agent_open(rlx_comm_core *core, rlx_memory *memory, rlx_gpu_path *gpu,
                           rlx_agent **opened);

/* Drains the agent, unless the communicator has failed. Accepts NULL. */
void rlx_agent_close(rlx_agent *agent);

/* Returns the communicator's failure, or else takes the lock. */
rlxResult_t rlx_agent_enter(rlx_agent *agent);

/* Gives up the lock. A `result` that is not a refusal fails the communicator. Passes it on. */
rlxResult_t rlx_agent_leave(rlx_agent *agent, rlxResult_t result);

/* For a call that is about to report the communicator's failure: after this, no earlier call's
 * buffer is touched. Accepts NULL. */
void rlx_agent_halt(rlx_agent *agent);

/* Completes all earlier calls. */
rlxResult_t rlx_agent_flush(rlx_agent *agent);

/* The same for the program's own flush, which also hears of a handle that was refused. */
rlxResult_t rlx_agent_flush_and_report(rlx_agent *agent);

/* The same without waiting: call it with the same `*epoch`, at first 0, while it says
 * rlxInProgress. The engine's doorbell rings when that is worth doing again. */
rlxResult_t rlx_agent_try_flush(rlx_agent *agent, uint64_t *epoch);

/* Polls once for a thread that waits for something else, unless another thread has the lock.
 * Returns whether anything moved. */
bool rlx_agent_try_serve(rlx_agent *agent, bool may_run_handlers);

/* A flush for a rank that has made its last call, which does not mind if a put's target has left.
 * It also waits until the replies that this rank has written are safe. */
rlxResult_t rlx_agent_drain(rlx_agent *agent);

/* The rest need the lock. Those that wait let go of it meanwhile. */

rlxResult_t rlx_agent_poll(rlx_agent *agent, bool *moved);

/* Serves until `is_over(arg)`, which `peer` brings about through `stream`. It fails once that rank
 * has left and can no longer do so. `peer` may be RLX_ANY_RANK, or RLX_ALL_RANKS for a flush, which
 * rlx_flushes_advance() and rlx_flushes_check() fail. `what` is as in host/rma/waits.h.
 * The timeout runs from the last change of `*moves`, or from the start if that is NULL. */
rlxResult_t rlx_agent_wait(rlx_agent *agent, bool (*is_over)(void *arg), void *arg, int peer,
                           rlx_link_class stream, const uint64_t *moves, const char *what);

/* The same for a wait that ends once `peer` has taken enough of what this rank writes to `stream`.
 */
rlxResult_t rlx_agent_wait_for_peer(rlx_agent *agent, bool (*is_over)(void *arg), void *arg,
                                    int peer, rlx_link_class stream, const char *what);
rlxResult_t rlx_agent_wait_for_zero(rlx_agent *agent, unsigned *count, int peer, const char *what);

/* Call just after a commit to `stream`. It waits until that record, and those before it, would
 * arrive even if this process ended. */
rlxResult_t rlx_agent_deliver(rlx_agent *agent, int peer, rlx_link_class stream);

/* A wait that polls at least once, and that neither the timeout nor a departure fails. It returns
 * rlxInProgress at the deadline, or once `*can_never_come` is set. */
rlxResult_t rlx_agent_wait_until(rlx_agent *agent, bool (*is_over)(void *arg), void *arg, int peer,
                                 rlx_link_class stream, double deadline, bool *can_never_come);

/* For a call that is about to send to `peer`. Fails if that has left. */
rlxResult_t rlx_agent_check_target(const rlx_agent *agent, int peer);

/* Waits for room for a record's payload, to be followed by rlx_aggregator_commit(). Except for a
 * reply, it fails if `peer` has left. */
rlxResult_t rlx_agent_reserve(rlx_agent *agent, int peer, rlx_link_class stream, size_t bytes,
                              void **payload);

/* Makes the next flush cover `peer`. */
rlx_target *rlx_agent_mark_dirty(rlx_agent *agent, int peer, rlx_need need);

/* Commits a request, for the next flush to complete. */
void rlx_agent_request(rlx_agent *agent, int peer, rlx_record record, rlx_need need);

/* For the RMA agent's poll: advancing flushes, failing one that is stuck, and serving a peer's. */
rlxResult_t rlx_flushes_advance(rlx_agent *agent, bool *moved);
rlxResult_t rlx_flushes_check(rlx_agent *agent, double now);
rlxResult_t rlx_flushes_answer(rlx_agent *agent, int peer);

/* Reports, and returns the result. */
static inline rlxResult_t rlx_agent_reject(const rlx_agent *agent, int peer, const char *what)
{
    return RLX_BLAME(rlxRemoteError, rlxErrorBadData, peer, "rank %d got %s from rank %d",
                     agent->aggregator.node->team->rank, what, peer);
}
