/* What the files of the libfabric network share. The net transport calls it through rlxNet_t, one
 * thread at a time. An instance is one reliable, connectionless endpoint in a domain of its own.
 *
 * A message begins as a packet, which is copied through registered slots on both sides. A small one
 * has its bytes in the packet. A large one's follow as a tagged message, for which the receiver
 * posts their final place when it reads the packet. */
#pragma once

#include "transport/net/ofi/library.h"
#include "transport/net/proof.h"

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#define RLX_OFI_SLOT_BYTES (8 * RLX_KIB)
#define RLX_OFI_RECEIVE_SLOTS 64
#define RLX_OFI_SEND_SLOTS 128

/* The start of a slot. Whoever reaches the endpoint can send one. */
typedef struct {
    uint64_t proof, serial;
    uint32_t from;
    uint32_t is_last; /* it is no message: its delivery shows that the others have arrived */
    uint64_t bytes;
    char header[RLX_NET_HEADER_BYTES];
} rlx_ofi_packet;

#define RLX_OFI_MOST_IN_PACKET (RLX_OFI_SLOT_BYTES - sizeof(rlx_ofi_packet))

typedef enum {
    RLX_OFI_RECEIVE_PACKET,
    RLX_OFI_RECEIVE_BYTES,
    RLX_OFI_SEND_PACKET,
    RLX_OFI_SEND_BYTES,
    RLX_OFI_PUT,
    RLX_OFI_GET,
    RLX_OFI_FLUSH
} rlx_ofi_op;

/* What a peer needs to reach a region. */
typedef struct {
    uint64_t key;
    uint64_t origin; /* what to take from an address: the region's start, or 0 */
} rlx_ofi_key;

typedef struct {
    struct fid_mr *mr;
    rlx_ofi_key key;
} rlx_ofi_region;

typedef struct rlx_ofi_transfer {
    struct fi_context2 context; /* the provider's while it is posted */
    rlx_ofi_op op;
    struct rlx_ofi_peer *peer;
    rlxNetBuffer_t buffer;
    size_t moved;          /* a provider may take only a part at a time */
    struct fid_mr *own_mr; /* for bytes outside any region, where the provider demands that */
    uint64_t tag_or_key, there;
    rlx_ofi_packet packet;
    char *slot;
    void *scratch; /* for bytes that rlx does not want, which need a receive all the same */
    bool is_posted, has_landed;
    struct rlx_ofi_transfer *next;     /* that is free, or waits to be posted */
    struct rlx_ofi_transfer *next_put; /* or flush */
} rlx_ofi_transfer;

typedef struct {
    rlx_ofi_transfer *head, *tail;
} rlx_ofi_queue;

typedef struct rlx_ofi_peer {
    int rank;
    fi_addr_t address;
    uint64_t serial_out;
    rlx_net_serials serials_in;
    rlx_ofi_queue waiting;                  /* the provider has no room, or is connecting */
    rlx_ofi_transfer *first_put, *last_put; /* with the flushes, in order, until they have landed */
    unsigned posted;                        /* sends, puts and gets */
    bool has_worked;                        /* something has been sent to it */
    double refused_since; /* when the provider began to take nothing for it, or 0 */
    double next_try;

    bool is_listed;
    struct rlx_ofi_peer *next_listed;
    int error; /* of the first failure: a positive FI_ code */
    char *detail;
    double failed_at;
    bool lost; /* rlx has been told of that */
} rlx_ofi_peer;

typedef struct {
    const rlxNetSetup_t *setup;
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *endpoint;
    struct {
        uint32_t format;
        char name[124];
    } address;
    uint64_t tag_mask, keys_made;
    size_t most_sent; /* in one tagged message, beside the provider's own limit */

    int events,
        timer; /* an epoll descriptor, with the timer and any descriptor of the provider's */
    bool can_wake, timer_runs;
    bool closing; /* rlx hears no more */
    bool starved; /* memory ran out where no failure could be returned */

    char *slots;
    rlx_ofi_region *slots_region;
    char *free_slots[RLX_OFI_SEND_SLOTS];
    int nfree_slots;

    rlx_ofi_peer anyone;    /* for the receipt of packets; it never fails */
    rlx_ofi_peer **peers;   /* by rank; NULL until used */
    rlx_ofi_peer *listed;   /* those with transfers that wait, or a failure to report */
    rlx_ofi_queue receives; /* that wait to be posted, behind no send */
    RLX_VECTOR(rlx_ofi_transfer *) transfers;
    rlx_ofi_transfer *free_transfers;
    RLX_VECTOR(rlx_ofi_region *) regions; /* a peer's has only its key */
} rlx_ofi;

/* ofi.c. It returns libfabric's status. */
int rlx_ofi_register(rlx_ofi *ofi, void *data, size_t bytes, uint64_t access, struct fid_mr **mr);

/* post.c. The functions that make something return NULL if there is no memory. */

rlx_ofi_peer *rlx_ofi_find_peer(rlx_ofi *ofi, int rank);
rlx_ofi_transfer *rlx_ofi_new_transfer(rlx_ofi *ofi, rlx_ofi_peer *peer, rlx_ofi_op op,
                                       rlxNetBuffer_t buffer);
void rlx_ofi_free_transfer(rlx_ofi *ofi, rlx_ofi_transfer *transfer);

/* Posts the transfer's next part, now or once the provider takes it. */
void rlx_ofi_submit(rlx_ofi *ofi, rlx_ofi_transfer *transfer);

/* The bytes of that part. */
static inline size_t rlx_ofi_part(const rlx_ofi *ofi, const rlx_ofi_transfer *t)
{
    const size_t part = rlx_min(t->buffer.bytes - t->moved, ofi->info->ep_attr->max_msg_size);
    return t->op < RLX_OFI_PUT ? rlx_min(part, ofi->most_sent) : part;
}

/* Posts what waits, and reports the peers that have failed. */
rlxResult_t rlx_ofi_retry(rlx_ofi *ofi);

/* `detail` is the provider's own text, or NULL. */
void rlx_ofi_fail(rlx_ofi *ofi, rlx_ofi_peer *peer, int error, const char *detail);

/* transfer.c */

rlxResult_t rlx_ofi_send(void *net, int rank, const void *header, const rlxNetBuffer_t *buffer);
rlxResult_t rlx_ofi_put(void *net, int rank, void *remote, uint64_t to, const rlxNetBuffer_t *from);
rlxResult_t rlx_ofi_get(void *net, int rank, void *remote, uint64_t from, const rlxNetBuffer_t *to);
rlxResult_t rlx_ofi_flush(void *net, int rank, void *token);
rlxResult_t rlx_ofi_progress(void *net, int *moved);
void rlx_ofi_send_last(rlx_ofi *ofi, rlx_ofi_peer *peer);

/* Hands a message to rlx, unless it is forged or replayed. */
void rlx_ofi_read_packet(rlx_ofi *ofi, const char *slot, size_t bytes);
