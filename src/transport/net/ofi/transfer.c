/* Messages and one-sided access over libfabric, from rlx's call to the completion. */
#include "transport/net/ofi/ofi.h"

#include "base/error.h"
#include "transport/net/exit_guard.h"

#define COMPLETIONS_AT_ONCE 16

/* The proof covers the packet's header and its receiver. It also serves as the tag of a large
 * message's bytes, which no outsider can guess. */
static uint64_t prove(const rlxNetSetup_t *setup, rlx_ofi_packet packet, int to)
{
    packet.proof = to;
    return rlx_net_proof(setup, &packet, sizeof packet);
}

static void report_done(const rlx_ofi *ofi, const rlx_ofi_peer *peer, void *token)
{
    if (!peer->error && !ofi->closing)
        ofi->setup->done(ofi->setup->user, token);
}

static rlxResult_t check_memory(const rlx_ofi *ofi)
{
    return ofi->starved ? RLX_NO_MEMORY("a libfabric transfer") : rlxSuccess;
}

/* Starting */

static void submit(rlx_ofi *ofi, rlx_ofi_transfer *transfer)
{
    if (rlx_exit_guard_enter())
        rlx_ofi_submit(ofi, transfer);
    rlx_exit_guard_leave();
}

/* Returns the tag for bytes that follow. */
static uint64_t send_packet(rlx_ofi *ofi, rlx_ofi_peer *peer, rlx_ofi_packet packet,
                            rlxNetBuffer_t carried)
{
    rlx_ofi_transfer *transfer = rlx_ofi_new_transfer(ofi, peer, RLX_OFI_SEND_PACKET, carried);
    packet.serial = peer->serial_out++;
    packet.from = ofi->setup->rank;
    packet.proof = prove(ofi->setup, packet, peer->rank);
    if (transfer) {
        transfer->packet = packet;
        submit(ofi, transfer);
    }
    return packet.proof;
}

void rlx_ofi_send_last(rlx_ofi *ofi, rlx_ofi_peer *peer)
{
    send_packet(ofi, peer, (rlx_ofi_packet){.is_last = 1}, (rlxNetBuffer_t){0});
}

rlxResult_t rlx_ofi_send(void *net, int rank, const void *header, const rlxNetBuffer_t *buffer)
{
    rlx_ofi *ofi = net;
    rlx_ofi_peer *peer = ofi->peers[rank];
    const bool is_large = buffer->bytes > RLX_OFI_MOST_IN_PACKET;
    rlx_ofi_packet packet = {.bytes = buffer->bytes};
    if (peer->error)
        return rlxSuccess;
    memcpy(packet.header, header, sizeof packet.header);
    const uint64_t tag = send_packet(ofi, peer, packet, is_large ? (rlxNetBuffer_t){0} : *buffer);
    rlx_ofi_transfer *bytes =
        is_large ? rlx_ofi_new_transfer(ofi, peer, RLX_OFI_SEND_BYTES, *buffer) : NULL;
    if (bytes) {
        bytes->tag_or_key = tag;
        submit(ofi, bytes);
    }
    return check_memory(ofi);
}

/* A flush is done when no put before it is left. */
static void retire_puts(rlx_ofi *ofi, rlx_ofi_peer *peer)
{
    for (rlx_ofi_transfer *first; (first = peer->first_put) && first->has_landed;) {
        peer->first_put = first->next_put;
        if (first->op == RLX_OFI_FLUSH)
            report_done(ofi, peer, first->buffer.token);
        rlx_ofi_free_transfer(ofi, first);
    }
}

static rlxResult_t access_memory(rlx_ofi *ofi, int rank, rlx_ofi_op op, const rlx_ofi_key *key,
                                 uint64_t there, const rlxNetBuffer_t *buffer)
{
    rlx_ofi_peer *peer = ofi->peers[rank];
    if (peer->error || (op != RLX_OFI_FLUSH && !buffer->bytes)) {
        report_done(ofi, peer, buffer->token);
        return rlxSuccess;
    }
    rlx_ofi_transfer *transfer = rlx_ofi_new_transfer(ofi, peer, op, *buffer);
    if (!transfer)
        return check_memory(ofi);
    if (op != RLX_OFI_GET) {
        *(peer->first_put ? &peer->last_put->next_put : &peer->first_put) = transfer;
        peer->last_put = transfer;
    }
    if (op == RLX_OFI_FLUSH) {
        transfer->has_landed = true;
        retire_puts(ofi, peer);
    } else {
        transfer->tag_or_key = key->key;
        transfer->there = there - key->origin;
        submit(ofi, transfer);
    }
    return rlxSuccess;
}

rlxResult_t rlx_ofi_put(void *net, int rank, void *remote, uint64_t to, const rlxNetBuffer_t *from)
{
    return access_memory(net, rank, RLX_OFI_PUT, remote, to, from);
}

rlxResult_t rlx_ofi_get(void *net, int rank, void *remote, uint64_t from, const rlxNetBuffer_t *to)
{
    return access_memory(net, rank, RLX_OFI_GET, remote, from, to);
}

rlxResult_t rlx_ofi_flush(void *net, int rank, void *token)
{
    return access_memory(net, rank, RLX_OFI_FLUSH, NULL, 0, &(rlxNetBuffer_t){.token = token});
}

/* Completing */

void rlx_ofi_read_packet(rlx_ofi *ofi, const char *slot, size_t bytes)
{
    const rlxNetSetup_t *setup = ofi->setup;
    rlxNetBuffer_t buffer = {0};
    rlx_ofi_packet packet;
    memcpy(&packet, slot, sizeof packet);
    const bool is_large = packet.bytes > RLX_OFI_MOST_IN_PACKET;
    if (bytes != sizeof packet + (is_large ? 0 : packet.bytes) ||
        packet.from >= (uint32_t)setup->nranks || packet.bytes > RLX_NET_MAX_MESSAGE_BYTES ||
        packet.proof != prove(setup, packet, setup->rank))
        return;
    rlx_ofi_peer *peer = rlx_ofi_find_peer(ofi, (int)packet.from);
    if (!peer || peer->lost || (peer->error && is_large) ||
        !rlx_net_take_serial(&peer->serials_in, packet.serial, &ofi->starved) || packet.is_last)
        return;
    const bool is_wanted = !ofi->closing && setup->receive(setup->user, peer->rank, packet.header,
                                                           packet.bytes, &buffer) == 0;
    if (!is_wanted && !is_large)
        return;
    buffer.bytes = packet.bytes;
    if (!is_large) {
        if (packet.bytes)
            memcpy(buffer.data, slot + sizeof packet, packet.bytes);
        setup->done(setup->user, buffer.token);
        return;
    }
    rlx_ofi_transfer *transfer = rlx_ofi_new_transfer(ofi, peer, RLX_OFI_RECEIVE_BYTES, buffer);
    if (transfer && !is_wanted)
        transfer->buffer =
            (rlxNetBuffer_t){transfer->scratch = malloc(packet.bytes), .bytes = packet.bytes};
    if (transfer && transfer->buffer.data) {
        transfer->tag_or_key = packet.proof;
        rlx_ofi_submit(ofi, transfer);
    }
}

/* `received` holds only for a receive. */
static void complete(rlx_ofi *ofi, rlx_ofi_transfer *t, size_t received)
{
    rlx_ofi_peer *peer = t->peer;
    t->is_posted = false;
    peer->posted -= t->op >= RLX_OFI_SEND_PACKET;
    if (t->op == RLX_OFI_RECEIVE_PACKET) {
        rlx_ofi_read_packet(ofi, t->buffer.data, received);
        rlx_ofi_submit(ofi, t);
        return;
    }

    peer->has_worked |= t->op != RLX_OFI_RECEIVE_BYTES;
    t->moved += t->op == RLX_OFI_RECEIVE_BYTES ? received
                : t->op == RLX_OFI_SEND_PACKET ? t->buffer.bytes
                                               : rlx_ofi_part(ofi, t);
    if (t->moved < t->buffer.bytes && !peer->error) {
        rlx_ofi_submit(ofi, t);
        return;
    }
    if (!t->scratch && (t->op != RLX_OFI_SEND_PACKET || t->packet.bytes <= RLX_OFI_MOST_IN_PACKET))
        report_done(ofi, peer, t->buffer.token);
    t->has_landed = true;
    if (t->op == RLX_OFI_PUT)
        retire_puts(ofi, peer);
    else
        rlx_ofi_free_transfer(ofi, t);
}

/* An error that names no transfer, or a packet's receipt, is about a connection that has ended or
 * an outsider's message. A peer that is still needed shows its own error at the next send. */
static rlxResult_t read_error(rlx_ofi *ofi)
{
    struct fi_cq_err_entry error = {0};
    char text[128] = "";
    const ssize_t status = fi_cq_readerr(ofi->cq, &error, 0);
    rlx_ofi_transfer *t = error.op_context;
    if (status <= 0 || !t || !t->is_posted)
        return status == -FI_EAGAIN ? rlxSuccess : rlx_ofi_check(status, "read an error");
    t->is_posted = false;
    if (t->op != RLX_OFI_RECEIVE_PACKET)
        rlx_ofi_fail(ofi, t->peer, abs(error.err),
                     error.prov_errno ? fi_cq_strerror(ofi->cq, error.prov_errno, error.err_data,
                                                       text, sizeof text)
                                      : NULL);
    complete(ofi, t, 0);
    return rlxSuccess;
}

static rlxResult_t poll_completions(rlx_ofi *ofi, int *moved)
{
    struct fi_cq_msg_entry entries[COMPLETIONS_AT_ONCE];
    const ssize_t count = fi_cq_read(ofi->cq, entries, COMPLETIONS_AT_ONCE);
    for (ssize_t i = 0; i < count; i++)
        complete(ofi, entries[i].op_context, entries[i].len);
    if (count == -FI_EAVAIL)
        RLX_TRY(read_error(ofi));
    else if (count != -FI_EAGAIN)
        RLX_TRY(rlx_ofi_check(count, "read its completions"));
    if (count > 0 || count == -FI_EAVAIL)
        *moved = 1;
    return rlx_ofi_retry(ofi);
}

rlxResult_t rlx_ofi_progress(void *net, int *moved)
{
    const rlxResult_t result = rlx_exit_guard_enter() ? poll_completions(net, moved) : rlxSuccess;
    rlx_exit_guard_leave();
    return result == rlxSuccess ? check_memory(net) : result;
}
