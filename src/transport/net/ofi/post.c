/* Hands transfers to the provider, and finds the peers that it cannot reach.
 *
 * A provider that is full refuses a transfer for now, and so does one that is still connecting,
 * even to a peer that has gone. Only the time tells those apart. */
#include "transport/net/ofi/ofi.h"

#include "base/clock.h"
#include "base/error.h"

#include <math.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>

/* A provider ends most transfers when their connection fails, but not those that only wait for the
 * peer's answer. After this long, no others are left. */
#define SECONDS_TO_END 0.25

#define SECONDS_TO_CONNECT 2
#define MOST_BETWEEN_TRIES 0.1

rlx_ofi_peer *rlx_ofi_find_peer(rlx_ofi *ofi, int rank)
{
    rlx_ofi_peer **peer = &ofi->peers[rank];
    if (!*peer && (*peer = malloc(sizeof **peer)))
        **peer = (rlx_ofi_peer){rank, .address = FI_ADDR_NOTAVAIL};
    ofi->starved |= !*peer;
    return *peer;
}

rlx_ofi_transfer *rlx_ofi_new_transfer(rlx_ofi *ofi, rlx_ofi_peer *peer, rlx_ofi_op op,
                                       rlxNetBuffer_t buffer)
{
    rlx_ofi_transfer *transfer = ofi->free_transfers;
    if (transfer) {
        ofi->free_transfers = transfer->next;
    } else if (!(transfer = malloc(sizeof *transfer)) || !RLX_PUSH(ofi->transfers, transfer)) {
        free(transfer);
        ofi->starved = true;
        return NULL;
    }
    *transfer = (rlx_ofi_transfer){.op = op, .peer = peer, .buffer = buffer};
    return transfer;
}

void rlx_ofi_free_transfer(rlx_ofi *ofi, rlx_ofi_transfer *transfer)
{
    if (transfer->own_mr)
        fi_close(&transfer->own_mr->fid);
    if (transfer->slot)
        ofi->free_slots[ofi->nfree_slots++] = transfer->slot;
    free(transfer->scratch);
    transfer->scratch = NULL;
    transfer->own_mr = NULL;
    transfer->next = ofi->free_transfers;
    ofi->free_transfers = transfer;
}

static ssize_t post_packet(rlx_ofi *ofi, rlx_ofi_transfer *t)
{
    if (!ofi->nfree_slots)
        return -FI_EAGAIN;
    char *slot = ofi->free_slots[ofi->nfree_slots - 1];
    void *descriptor = fi_mr_desc(ofi->slots_region->mr);
    const struct iovec whole = {slot, sizeof t->packet + t->buffer.bytes};
    memcpy(slot, &t->packet, sizeof t->packet);
    if (t->buffer.bytes)
        memcpy(slot + sizeof t->packet, t->buffer.data, t->buffer.bytes);
    const ssize_t status =
        fi_sendmsg(ofi->endpoint, &(struct fi_msg){&whole, &descriptor, 1, t->peer->address, t, 0},
                   FI_COMPLETION | (t->packet.is_last ? FI_DELIVERY_COMPLETE : FI_INJECT_COMPLETE));
    if (status == 0)
        t->slot = ofi->free_slots[--ofi->nfree_slots];
    return status;
}

/* The source of a large send may be read by the receiver, and must work if it is read-only. */
static int register_own(rlx_ofi *ofi, rlx_ofi_transfer *t)
{
    if (t->buffer.region || t->own_mr || !(ofi->info->domain_attr->mr_mode & FI_MR_LOCAL))
        return 0;
    const uint64_t access = t->op == RLX_OFI_SEND_BYTES ? FI_SEND | FI_REMOTE_READ
                            : t->op == RLX_OFI_PUT      ? FI_WRITE
                                                        : FI_RECV | FI_READ;
    return rlx_ofi_register(ofi, t->buffer.data, t->buffer.bytes, access, &t->own_mr);
}

static ssize_t post_bytes(rlx_ofi *ofi, rlx_ofi_transfer *t)
{
    const int status = register_own(ofi, t);
    if (status)
        return status;
    struct fid_mr *mr = t->buffer.region ? ((rlx_ofi_region *)t->buffer.region)->mr : t->own_mr;
    void *descriptor = mr ? fi_mr_desc(mr) : NULL;
    const struct iovec here = {(char *)t->buffer.data + t->moved, rlx_ofi_part(ofi, t)};
    /* Parts may overtake each other, so each has a tag of its own. */
    const uint64_t tag = (t->tag_or_key + t->moved) & ofi->tag_mask;
    if (t->op == RLX_OFI_RECEIVE_PACKET)
        return fi_recv(ofi->endpoint, here.iov_base, here.iov_len, descriptor, FI_ADDR_UNSPEC, t);
    if (t->op == RLX_OFI_RECEIVE_BYTES)
        return fi_trecv(ofi->endpoint, here.iov_base, here.iov_len, descriptor, FI_ADDR_UNSPEC, tag,
                        0, t);
    if (t->op == RLX_OFI_SEND_BYTES)
        return fi_tsendmsg(
            ofi->endpoint,
            &(struct fi_msg_tagged){&here, &descriptor, 1, t->peer->address, tag, 0, t, 0},
            FI_COMPLETION | FI_INJECT_COMPLETE);

    const struct fi_rma_iov there = {t->there + t->moved, here.iov_len, t->tag_or_key};
    const struct fi_msg_rma access = {&here, &descriptor, 1, t->peer->address, &there, 1, t, 0};
    return t->op == RLX_OFI_PUT
               ? fi_writemsg(ofi->endpoint, &access, FI_COMPLETION | FI_DELIVERY_COMPLETE)
               : fi_readmsg(ofi->endpoint, &access, FI_COMPLETION);
}

/* Returns the status of the first transfer that the provider does not take, or 0. */
static ssize_t post_all(rlx_ofi *ofi, rlx_ofi_queue *queue)
{
    for (rlx_ofi_transfer *t; (t = queue->head); queue->head = t->next) {
        if (t->peer->error)
            continue;
        const ssize_t status = (t->op == RLX_OFI_SEND_PACKET ? post_packet : post_bytes)(ofi, t);
        if (status)
            return status;
        t->is_posted = true;
        if (t->op >= RLX_OFI_SEND_PACKET) {
            t->peer->posted++;
            t->peer->refused_since = 0;
        }
    }
    return 0;
}

static void list(rlx_ofi *ofi, rlx_ofi_peer *peer)
{
    if (peer->is_listed)
        return;
    peer->is_listed = true;
    peer->next_listed = ofi->listed;
    ofi->listed = peer;
}

void rlx_ofi_submit(rlx_ofi *ofi, rlx_ofi_transfer *transfer)
{
    const bool receives = transfer->op <= RLX_OFI_RECEIVE_BYTES;
    rlx_ofi_queue *queue = receives ? &ofi->receives : &transfer->peer->waiting;
    const bool is_first = !queue->head;
    transfer->next = NULL;
    *(is_first ? &queue->head : &queue->tail->next) = transfer;
    queue->tail = transfer;
    if (is_first && post_all(ofi, queue) && !receives)
        list(ofi, transfer->peer);
}

void rlx_ofi_fail(rlx_ofi *ofi, rlx_ofi_peer *peer, int error, const char *detail)
{
    if (peer->error)
        return;
    peer->error = error ? error : FI_EOTHER;
    peer->detail = detail ? strdup(detail) : NULL;
    peer->failed_at = rlx_now();
    peer->waiting.head = NULL;
    list(ofi, peer);
    for (size_t i = 0; i < ofi->transfers.count; i++) {
        rlx_ofi_transfer *t = ofi->transfers.at[i];
        if (t->is_posted && t->peer == peer && t->op == RLX_OFI_RECEIVE_BYTES)
            fi_cancel(&ofi->endpoint->fid, t);
    }
}

/* Before a first connection, any error may be an outage. Each try may open a socket, so they grow
 * further apart. */
static void retry_peer(rlx_ofi *ofi, rlx_ofi_peer *peer)
{
    const rlxNetSetup_t *setup = ofi->setup;
    const double now = rlx_now();
    if (now < peer->next_try)
        return;
    const ssize_t status = post_all(ofi, &peer->waiting);
    if (!status || (status == -FI_EAGAIN && peer->posted))
        return;
    if (peer->refused_since == 0)
        peer->refused_since = now;
    peer->next_try = now + fmin((now - peer->refused_since) / 8, MOST_BETWEEN_TRIES);
    if ((status != -FI_EAGAIN && peer->has_worked) ||
        now - peer->refused_since > setup->outageSeconds + SECONDS_TO_CONNECT ||
        (setup->hasLeft && setup->hasLeft(setup->user, peer->rank)))
        rlx_ofi_fail(ofi, peer, status == -FI_EAGAIN ? FI_ETIMEDOUT : (int)-status, NULL);
}

static void report_loss(rlx_ofi *ofi, rlx_ofi_peer *peer)
{
    char reason[RLX_MESSAGE_BYTES];
    snprintf(reason, sizeof reason,
             "it cannot be reached through %.64s of libfabric's provider %.32s (if it is running, "
             "choose another device with RLX_SOCKET_IFNAME or RLX_IB_HCA, or set RLX_NET=tcp): "
             "%.64s%s%.128s",
             ofi->info->domain_attr->name, ofi->info->fabric_attr->prov_name,
             rlx_fi.strerror(peer->error), peer->detail ? ": " : "",
             peer->detail ? peer->detail : "");
    peer->lost = true;
    if (!ofi->closing)
        ofi->setup->lost(ofi->setup->user, peer->rank, peer->error, reason);
}

rlxResult_t rlx_ofi_retry(rlx_ofi *ofi)
{
    for (rlx_ofi_peer **place = &ofi->listed, *peer; (peer = *place);) {
        retry_peer(ofi, peer);
        if (peer->error && rlx_now() - peer->failed_at > SECONDS_TO_END)
            report_loss(ofi, peer);
        peer->is_listed = peer->error ? !peer->lost : peer->waiting.head != NULL;
        if (peer->is_listed)
            place = &peer->next_listed;
        else
            *place = peer->next_listed;
    }
    const ssize_t status = post_all(ofi, &ofi->receives);
    return status == -FI_EAGAIN ? rlxSuccess : rlx_ofi_check(status, "post a receive");
}
