/* The net transport makes links between nodes, which are ordered streams of slices, from a
 * network's messages. The CPU engine, the proxy and the RMA agent each own one. It has no lock of
 * its own: every call is made under its owner's.
 *
 * No slots are set aside for a peer. A sender may send eagerly up to its credit limit. Beyond that
 * it uses a rendezvous: it sends a request to send, and the receiver answers with a clear to send
 * when it wants that link. So what arrives early is bounded, and one link never holds up another.
 *
 * A slice is finished when it will arrive even if this process ends at once. On most networks that
 * takes an acknowledgement. TCP's kernel goes on sending for a process that has ended, unless a
 * message comes for it. Between matched calls, the only message that comes unasked returns credits.
 * So on TCP a slice needs an acknowledgement only while enough is spent that credits may return, or
 * if its owner asks for one because the peer may send anything. */
#pragma once

#include "base/link.h"
#include "base/traffic.h"
#include "transport/net/network.h"
#include "transport/net/request.h"
#include "transport/shm/node.h"

typedef struct {
    rlx_net_request *head, *tail;
} rlx_net_request_queue;

/* Both directions of one link with one peer. */
typedef struct rlx_net_link {
    struct rlx_net_peer *peer;
    unsigned index;

    uint64_t next_out, finished;
    uint64_t clear_until;               /* the number in the peer's last clear to send */
    rlx_net_request_queue awaiting_cts; /* announced to the peer, and not yet cleared */
    rlx_net_request *in_flight;         /* given to the network, and not finished */

    uint64_t next_in, announced, cleared;
    bool came_by_rendezvous;       /* the last slice that was consumed */
    rlx_net_request *arrivals;     /* by number */
    rlxNetBuffer_t receive_buffer; /* see rlx_net_post_receive() */

    bool in_events;
    struct rlx_net_link *next_event;
} rlx_net_link;

/* What fallback.c knows of the path to a peer, while there is a standby network. */
typedef struct {
    bool has_worked, has_answered; /* something has come from the peer: ever, and in this tick */
    bool unconfirmed;              /* a control message has gone that nothing acknowledges */
    bool pinged;                   /* so a ping has followed it, and has no answer yet */
    bool failed;                   /* the network has lost the peer, which may just have finished */
    unsigned ticks;                /* of silence */

    /* These are about the standby. */
    bool connected, standby_lost;
    bool asked, is_owed_answer;
    unsigned asked_at; /* the tick of silence */
    unsigned answers;
    unsigned excused; /* answers that show nothing, as they follow an outage of both networks */
} rlx_net_liveness;

typedef struct rlx_net_peer {
    int rank;
    bool connected;      /* connect() has been called */
    bool reached, heard; /* a transfer is done; a message has come */

    bool left, broken, lost; /* the watchdog says so; the network says so; either does */
    double lost_since;       /* see mark_lost() in losses.c */
    int status;              /* why it is broken */
    char *reason;
    struct rlx_net_peer *next_lost;

    bool said_goodbye;
    uint64_t consumed; /* the number in its goodbye */

    unsigned unfinished;            /* slices to it, and accesses */
    uint64_t spent, credited;       /* of this rank's credit limit */
    uint64_t freed, reported;       /* of the peer's */
    rlx_net_request_queue accesses; /* given to the network, and not finished */
    uint64_t next_access;
    rlx_net_liveness liveness;
    rlx_traffic traffic;
    rlx_net_link links[];
} rlx_net_peer;

/* Callbacks for an owner that does not know which links to poll. Each may be NULL. */
typedef struct {
    void (*arriving)(void *user, rlx_net_link *link); /* the last moment to post a receive */
    void (*finished)(void *user, rlx_net_link *link); /* a slice or an access is, or is cleared */
    void *user;
    /* Where any slice is to arrive, before `arriving` is asked; NULL data for no preference. */
    rlxNetBuffer_t (*place)(void *user, rlx_net_link *link, const rlx_net_header *header,
                            size_t bytes);
} rlx_net_hooks;

typedef struct {
    rlx_network network;
    rlx_net_pool pool;
    const rlx_node *node;
    const rlx_team *team;
    const _Atomic uint64_t *stop; /* the control segment's */
    rlx_net_hooks hooks;
    unsigned links_per_peer;
    unsigned depth; /* slices of one link that may be cleared and not yet consumed */
    uint64_t credit_limit;
    size_t longest_slice; /* a slot of the pool, unless the owner raises it after opening */

    bool has_device_memory; /* see rlx_net_use_device_memory() */

    /* see rlx_net_drop_for_departed() */
    bool drops_for_departed;

    rlx_net_peer **peers;        /* by rank, each made on first use */
    rlx_net_request_queue ready; /* for the network */
    size_t unfinished;           /* slices to all peers */
    bool moved;

    /* The links on which a slice has arrived or been announced, or whose peer is lost. A peer that
     * has left is among them only once it has been used. */
    rlx_net_link *events;

    rlx_net_peer *lost; /* a list */
    int nleft;          /* rlx_node_count_left(), when it last looked */
    rlx_error failure;  /* found where it could not be returned */

    bool has_rma;
    RLX_VECTOR(rlxNetBuffer_t) exposed; /* the memory that peers may access */

    /* See fallback.c. After a fallback, `network` has the standby's instance. */
    rlx_network standby;
    bool fell_back;
    bool polls_standby, awaits_answers, owes_answers;
    double next_tick;
    int both_events, watched[2]; /* an epoll descriptor, and the networks' own in it */

    /* For the progress thread, which reads them without a lock. */
    atomic_uint moves; /* counts the calls of rlx_net_progress() in which anything moved */
    atomic_int wake;   /* see rlx_net_catch_up() */
} rlx_net_transport;

/* Collective. A net transport of all zeros may be closed, and so may one whose opening failed. It
 * must not move in memory. */
rlxResult_t rlx_net_open(rlx_net_transport *net, rlx_bootstrap *b, const rlx_node *node,
                         const rlx_settings *settings, const rlx_geometry *geometry);

/* Call it before opening, for slices that the CPU cannot copy. There are then no credits: a
 * receiver always has a link's next `depth` slices cleared, and the owner sends no others. Nor is
 * there a standby, as TCP could not send those slices again. */
static inline void rlx_net_use_device_memory(rlx_net_transport *net)
{
    net->has_device_memory = true;
}

/* Call before closing, when no other thread uses it. Returns a rank with which a slice of an
 * rlxSend is certain never to be consumed, or -1. `*sent_here` says which of the two sent it. */
int rlx_net_find_unreceived(rlx_net_transport *net, bool *sent_here);

/* Sends each peer a goodbye, and waits for it to be sent unless the node stops. */
void rlx_net_close(rlx_net_transport *net);

/* Drops everything. The network touches no caller's buffer after this, and only closing is left. */
void rlx_net_shut(rlx_net_transport *net);

static inline bool rlx_net_is_open(const rlx_net_transport *net) { return net->network.instance; }

/* The network's name, or NULL if the transport was never opened, as on a single node. */
static inline const char *rlx_net_name(const rlx_net_transport *net)
{
    return net->network.api ? net->network.api->name : NULL;
}

/* Whether the network can wake a sleeping thread. Only then may rlx_net_arm() be called. */
static inline bool rlx_net_can_arm(const rlx_net_transport *net)
{
    return net->network.api && net->network.api->arm;
}

/* Returns a descriptor to sleep on, or -1 if there is work to do or the transport is shut. */
int rlx_net_arm(rlx_net_transport *net);

/* Call it before the first progress. */
static inline void rlx_net_set_hooks(rlx_net_transport *net, rlx_net_hooks hooks)
{
    net->hooks = hooks;
}

/* From here on, what is sent to a peer that has left is dropped and fails nothing: the aggregator's
 * user decides whether that peer is still needed. Such a request's `unsent` count never falls. */
static inline void rlx_net_drop_for_departed(rlx_net_transport *net)
{
    net->drops_for_departed = true;
}

rlxResult_t rlx_net_register(rlx_net_transport *net, void *data, size_t bytes, void **region);

/* Returns a request for rlx_net_send(), or NULL if there is no memory. If `buffer.data` is NULL,
 * the pool finds room for the bytes. `*unsent`, unless that is NULL, counts the request from when
 * it is sent until its bytes are no longer needed. */
rlx_net_request *rlx_net_new_request(rlx_net_transport *net, rlxNetBuffer_t buffer,
                                     unsigned *unsent);

/* Frees a request that has not been sent. */
static inline void rlx_net_cancel_request(rlx_net_transport *net, rlx_net_request *request)
{
    rlx_net_request_free(&net->pool, request);
}

/* If the request still waits for its peer's clear to send and `unsent` counts it, this copies its
 * bytes aside, so that their owner may reuse them. Returns false if there is no memory. */
static inline bool rlx_net_spill(rlx_net_transport *net, rlx_net_request *request,
                                 const unsigned *unsent)
{
    return request->unsent != unsent || !request->pending ||
           rlx_net_request_copy_in(&net->pool, request);
}

/* Whether the pool has overflowed to the heap by its own size. */
static inline bool rlx_net_pool_is_overfull(const rlx_net_transport *net)
{
    return net->pool.heap_bytes >= net->pool.pool_bytes;
}

/* Lets the link's next slice arrive straight in `buffer`, if it fits and has not begun to arrive.
 * The buffer stays posted until rlx_net_consume(). */
static inline void rlx_net_post_receive(rlx_net_link *link, rlxNetBuffer_t buffer)
{
    link->receive_buffer = buffer;
}

/* That buffer's address, or NULL. */
static inline void *rlx_net_posted_receive(const rlx_net_link *link)
{
    return link->receive_buffer.data;
}

/* NULL, having reported it, if there is no memory. */
rlx_net_link *rlx_net_find_link(rlx_net_transport *net, int peer, unsigned index);

/* Sends a request as the link's next slice. The caller has filled in its signature and scalar, and
 * may have set `awaits_ack` or shortened its buffer. Callers bound `next_out - finished`. This call
 * or a later progress fails if the slice cannot reach a peer that is lost. If `awaits_ack` is set,
 * then once the slices up to this one are finished they have all arrived. */
rlxResult_t rlx_net_send(rlx_net_transport *net, rlx_net_link *link, rlx_net_request *request);

/* Whether all of the link's slices before `number` are finished. */
bool rlx_net_link_has_finished(const rlx_net_link *link, uint64_t number);

/* Says that the link's next slice is wanted, and returns it if it is here. */
const rlx_net_request *rlx_net_try_receive(rlx_net_transport *net, rlx_net_link *link);

/* The same for a call that needs the slice: the next flush fails if it can no longer come. */
const rlx_net_request *rlx_net_peek(rlx_net_transport *net, rlx_net_link *link);

/* Frees that slice. */
void rlx_net_consume(rlx_net_transport *net, rlx_net_link *link);

/* Sends the control messages that the three calls above have queued. */
rlxResult_t rlx_net_flush(rlx_net_transport *net);

/* Says that something is due from a peer. The next flush fails if the network has lost a peer that
 * is alive. */
void rlx_net_expect(rlx_net_transport *net, const rlx_net_peer *peer);

/* Whether the peer has left, and all the slices that it finished are among the arrivals. */
bool rlx_net_has_drained(const rlx_net_transport *net, const rlx_net_peer *peer);

/* The link's next slice, if it is here. */
static inline const rlx_net_request *rlx_net_link_next(const rlx_net_link *link)
{
    const rlx_net_request *first = link->arrivals;
    return first && first->header.number == link->next_in && !first->pending ? first : NULL;
}

static inline bool rlx_net_link_has_events(const rlx_net_link *link)
{
    return link->arrivals || link->cleared < link->announced;
}

/* The owner walks the links that have events with these. The second returns the next link, and with
 * `keep` leaves this one listed. */
rlx_net_link *rlx_net_take_events(rlx_net_transport *net);
rlx_net_link *rlx_net_next_event(rlx_net_transport *net, rlx_net_link *link, bool keep);

/* Whether the network has its own put, which the next three functions need, and its own get. */
static inline bool rlx_net_has_rma(const rlx_net_transport *net) { return net->has_rma; }
static inline bool rlx_net_has_get(const rlx_net_transport *net) { return net->network.api->get; }

/* Registers memory for peers to access, and copies its key, since a failure frees the network's. */
rlxResult_t rlx_net_expose(rlx_net_transport *net, void *data, size_t bytes, void **region,
                           char key[RLX_NET_MAX_ADDRESS_BYTES], size_t *key_bytes);

/* Starts an RLX_NET_PUT, RLX_NET_GET or RLX_NET_FLUSH, which `*unfinished` counts until it ends. */
rlxResult_t rlx_net_rma(rlx_net_transport *net, int peer, rlx_net_kind kind, void *imported,
                        uint64_t at, rlxNetBuffer_t buffer, unsigned *unfinished);
rlxResult_t rlx_net_import_key(rlx_net_transport *net, int peer, const void *key, size_t bytes,
                               void **imported);

/* Sets `*moved` if anything happened. */
rlxResult_t rlx_net_progress(rlx_net_transport *net, bool *moved);

/* Polls until nothing moves, at most 64 times. If the network can then wake a thread, `wake` gets
 * the descriptor to sleep on. */
rlxResult_t rlx_net_catch_up(rlx_net_transport *net);

void rlx_net_add_traffic(const rlx_net_transport *net, rlx_traffic *by_rank);
