/* What the files of the UCX network share. The net transport calls it through rlxNet_t, one thread
 * at a time. An instance is one worker, and a message is one active message: copied out of UCX's
 * buffer if it is small, and else received by rendezvous. */
#pragma once

#include "transport/net/proof.h"
#include "transport/net/ucx/library.h"

#include <rlx/net.h>

typedef struct rlx_ucx rlx_ucx;
typedef struct rlx_ucx_transfer rlx_ucx_transfer;

/* The first three are the steps of the handshake in peer.c. */
typedef enum {
    RLX_UCX_PROBE,
    RLX_UCX_INTRODUCE,
    RLX_UCX_CONFIRM,
    RLX_UCX_SEND,
    RLX_UCX_PUT,
    RLX_UCX_GET,
    RLX_UCX_FLUSH,
    RLX_UCX_RECEIVE
} rlx_ucx_op;

typedef struct rlx_ucx_peer {
    rlx_ucx *ucx;
    int rank;
    ucp_ep_h endpoint; /* NULL until either side connects, and between tries */

    const void *address; /* from connect(), or else `introduction` */
    void *introduction;
    double first_try, last_try, next_try; /* `next_try` is 0 unless it waits for that */

    uint64_t serial_out;
    rlx_net_serials serials_in;

    unsigned begun, said, heard; /* a bit for each step of the handshake */
    bool ready;
    rlx_ucx_transfer *first_held, *last_held; /* until it is ready */

    bool changed;
    struct rlx_ucx_peer *next_changed;
    ucs_status_t status; /* of the first failure */
    bool lost;           /* rlx has been told of that */
    bool unflushed;
} rlx_ucx_peer;

/* The header of an active message. Whoever reaches UCX's port can send one. */
typedef struct {
    uint64_t proof, serial;
    uint32_t from, op;
    char header[RLX_NET_HEADER_BYTES];
} rlx_ucx_am_header;

/* A peer's key. UCX can unpack it only once the endpoint is there to stay. */
typedef struct {
    ucp_rkey_h unpacked;
    char packed[];
} rlx_ucx_key;

struct rlx_ucx_transfer {
    rlx_ucx_transfer *next; /* that is free, or held */
    rlx_ucx_peer *peer;
    rlxNetBuffer_t buffer;
    rlx_ucx_key *key;
    uint64_t there;
    rlx_ucx_am_header am;
};

typedef struct {
    ucp_mem_h memory;
    void *key;
} rlx_ucx_region;

struct rlx_ucx {
    const rlxNetSetup_t *setup;
    rlx_ucx_context *context;
    ucp_worker_h worker;
    ucp_address_t *address;
    size_t address_bytes;
    int events;
    int timer;    /* stands in for `events` if the context may be silent; otherwise -1 */
    bool idle;    /* the worker had nothing to do, and has been given nothing since */
    bool closing; /* rlx hears no more */
    bool starved; /* memory ran out where no failure could be returned */
    int closing_requests;
    rlx_ucx_log log;

    rlx_ucx_peer **peers;  /* by rank; NULL until used */
    rlx_ucx_peer *changed; /* a list */
    int nretrying;         /* peers that have a `next_try` */

    RLX_VECTOR(rlx_ucx_transfer *) transfers;
    rlx_ucx_transfer *free_transfers;
    RLX_VECTOR(rlx_ucx_region) regions;
    ucp_mem_h device_memory; /* the one region that is a GPU's, or NULL */
    RLX_VECTOR(rlx_ucx_key *) remotes;
};

/* ucx.c */

/* The part of registerMemoryOfKind() that follows its check. UCX then moves the memory somehow. */
rlxResult_t rlx_ucx_register_kind(void *net, rlxMemKind_t kind, void *data, size_t bytes,
                                  void **region);

/* peer.c */

/* Makes it at first use; NULL if there is no memory. */
rlx_ucx_peer *rlx_ucx_find_peer(rlx_ucx *ucx, int rank);

/* Does nothing if it has been done, or has failed. */
void rlx_ucx_connect(rlx_ucx_peer *peer);

/* Connects again to the peers whose time for that has come. */
void rlx_ucx_retry(rlx_ucx *ucx);

/* UCX's callbacks only record a step of the handshake or a failure; progress() then acts on it. */
void rlx_ucx_mark_changed(rlx_ucx_peer *peer);
void rlx_ucx_fail(rlx_ucx_peer *peer, ucs_status_t status);
void rlx_ucx_handle_changes(rlx_ucx *ucx);

/* transfer.c */

ucs_status_t rlx_ucx_on_message(void *net, const void *header, size_t header_bytes, void *data,
                                size_t bytes, const ucp_am_recv_param_t *param);

/* Does nothing the second time. */
void rlx_ucx_send_handshake(rlx_ucx_peer *peer, rlx_ucx_op op);

/* Makes the peer ready, and starts the transfers that were held. */
void rlx_ucx_start_held(rlx_ucx_peer *peer);

rlxResult_t rlx_ucx_send(void *net, int rank, const void *header, const rlxNetBuffer_t *buffer);
rlxResult_t rlx_ucx_put(void *net, int rank, void *remote, uint64_t to, const rlxNetBuffer_t *from);
rlxResult_t rlx_ucx_get(void *net, int rank, void *remote, uint64_t from, const rlxNetBuffer_t *to);
rlxResult_t rlx_ucx_flush(void *net, int rank, void *token);
