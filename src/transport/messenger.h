/* Links between nodes: ordered streams of slices, made from a network's messages.
 *
 * No slots are set aside for a peer. A sender has an allowance of bytes that it may send unasked;
 * beyond that it offers a slice, and the receiver fetches it when it wants that link. So what
 * arrives early is bounded, and one link never holds up another. One thread uses it at a time. */
#ifndef RLX_TRANSPORT_MESSENGER_H
#define RLX_TRANSPORT_MESSENGER_H

#include "base/link.h"
#include "base/traffic.h"
#include "transport/network.h"
#include "transport/node.h"
#include "transport/parcel.h"

typedef struct {
    rlx_parcel *head, *tail;
} rlx_parcel_queue;

/* Both directions of one link with one peer. */
typedef struct rlx_net_link {
    struct rlx_net_peer *peer;
    unsigned index;

    uint64_t next_out, finished;
    rlx_parcel_queue offers; /* made, and not yet fetched */

    uint64_t next_in, offered, fetched;
    rlx_parcel *arrivals; /* by number */
    rlxNetBuffer_t
        landing; /* if it has data: where slice `next_in` should go, and the room there */

    bool in_news;
    struct rlx_net_link *next_news;
} rlx_net_link;

typedef struct rlx_net_peer {
    int rank;
    bool connected, lost;
    int status; /* why it is lost */
    char *reason;
    unsigned unfinished;      /* slices to it, and accesses */
    uint64_t spent, refunded; /* of this rank's allowance */
    uint64_t freed, reported; /* of the peer's */
    rlx_traffic traffic;
    rlx_net_link links[];
} rlx_net_peer;

/* For a driver that does not know which links to look at. Each may be NULL. */
typedef struct {
    void (*arriving)(void *user, rlx_net_link *link); /* the last moment to set its landing */
    void (*finished)(void *user, rlx_net_link *link); /* its count of that name has risen */
    void *user;
} rlx_messenger_hooks;

typedef struct {
    rlx_network network;
    rlx_depot depot;
    const rlx_roster *roster;
    const _Atomic uint64_t *stop; /* the board's */
    rlx_messenger_hooks hooks;
    unsigned links_per_peer;
    unsigned depth; /* slices of one link that may be fetched and not yet consumed */
    uint64_t allowance;
    double patience; /* for closing */

    rlx_net_peer **peers;   /* by rank, each made on first use */
    rlx_parcel_queue ready; /* for the network */
    size_t unfinished;      /* slices to all peers */
    bool moved;

    /* Links that something has arrived or been offered on, or whose peer is lost. */
    rlx_net_link *news;

    rlx_error failure;          /* found where it could not be returned */
    const rlx_net_peer *needed; /* though it is lost */
    double needed_since;
} rlx_messenger;

/* Collective. A messenger of all zeros may be closed, and so may one whose opening failed. It must
 * not move in memory. */
rlxResult_t rlx_messenger_open(rlx_messenger *m, rlx_bootstrap *b, const rlx_node *node,
                               const rlx_settings *settings, const rlx_geometry *geometry);

/* Gives what has been sent the time to get away, unless the node stops. */
void rlx_messenger_close(rlx_messenger *m);

/* Drops everything. The network touches no borrowed memory after this, and only closing is left. */
void rlx_messenger_shut(rlx_messenger *m);

static inline bool rlx_messenger_is_open(const rlx_messenger *m) { return m->network.instance; }

rlxResult_t rlx_messenger_register(rlx_messenger *m, void *data, size_t bytes, void **region);

/* NULL, having reported it, if there is no memory. */
rlx_net_link *rlx_messenger_link(rlx_messenger *m, int peer, unsigned index);

/* Sends a parcel from the depot as the link's next slice. Its signature and scalar are set, and its
 * `unsent` may be. Callers bound `next_out - finished`. */
rlxResult_t rlx_messenger_send(rlx_messenger *m, rlx_net_link *link, rlx_parcel *parcel);

/* Says that the link's next slice is wanted, and returns it if it is here. */
const rlx_parcel *rlx_messenger_peek(rlx_messenger *m, rlx_net_link *link);

/* Frees that slice. */
void rlx_messenger_consume(rlx_messenger *m, rlx_net_link *link);

/* Sends what the two calls above owe to peers. */
rlxResult_t rlx_messenger_flush(rlx_messenger *m);

/* Says that something is due from a peer, so that progress fails if it is lost. */
void rlx_messenger_need(rlx_messenger *m, const rlx_net_peer *peer);

static inline bool rlx_net_link_has_news(const rlx_net_link *link)
{
    return link->arrivals || link->fetched < link->offered;
}

/* A driver goes through the news with these: the second returns the next link, and puts this one
 * back if it is to be kept. */
rlx_net_link *rlx_messenger_take_news(rlx_messenger *m);
rlx_net_link *rlx_messenger_pass_news(rlx_messenger *m, rlx_net_link *link, bool keep);

/* For a network with put and get. The parcel has its kind and `unsent`, and borrows its buffer. */
rlxResult_t rlx_messenger_import_key(rlx_messenger *m, int peer, const void *key, size_t bytes,
                                     void **imported);
rlxResult_t rlx_messenger_access(rlx_messenger *m, rlx_net_link *link, rlx_parcel *parcel,
                                 void *imported, uint64_t at);

/* Sets `*moved` if anything happened. */
rlxResult_t rlx_messenger_progress(rlx_messenger *m, bool *moved);

/* Makes progress for as long as it comes at once, within reason. */
rlxResult_t rlx_messenger_catch_up(rlx_messenger *m);

void rlx_messenger_add_traffic(const rlx_messenger *m, rlx_traffic *by_rank);

#endif
