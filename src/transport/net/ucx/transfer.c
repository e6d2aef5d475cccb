/* Messages and one-sided access over UCX. */
#include "transport/net/ucx/ucx.h"

#include "base/error.h"

#include <string.h>

/* NULL if there is no memory. */
static rlx_ucx_transfer *begin(rlx_ucx_peer *peer, rlx_ucx_op op, const rlxNetBuffer_t *buffer)
{
    rlx_ucx *ucx = peer->ucx;
    rlx_ucx_transfer *transfer = ucx->free_transfers;
    if (transfer) {
        ucx->free_transfers = transfer->next;
    } else if (!(transfer = calloc(1, sizeof *transfer)) || !RLX_PUSH(ucx->transfers, transfer)) {
        free(transfer);
        ucx->starved = true;
        return NULL;
    }
    transfer->next = NULL;
    transfer->peer = peer;
    transfer->buffer = *buffer;
    transfer->am.from = ucx->setup->rank;
    transfer->am.op = op;
    ucx->idle = false;
    return transfer;
}

static void finish(rlx_ucx_transfer *transfer, ucs_status_t status)
{
    rlx_ucx_peer *peer = transfer->peer;
    rlx_ucx *ucx = peer->ucx;

    transfer->next = ucx->free_transfers;
    ucx->free_transfers = transfer;
    if (status != UCS_OK) {
        rlx_ucx_fail(peer, status);
    } else if (transfer->am.op < RLX_UCX_SEND) {
        peer->said |= 1u << transfer->am.op;
        rlx_ucx_mark_changed(peer);
    } else if (!peer->lost && !ucx->closing) {
        /* After a rendezvous the receiver too has sent something: that it is over. */
        peer->unflushed = true;
        ucx->setup->done(ucx->setup->user, transfer->buffer.token);
    }
}

static void on_sent(void *request, ucs_status_t status, void *transfer)
{
    finish(transfer, status);
    rlx_ucp.request_free(request);
}

static void on_received(void *request, ucs_status_t status, size_t bytes, void *transfer)
{
    (void)bytes; /* the same that the rendezvous announced */
    on_sent(request, status, transfer);
}

/* A request ends in its callback, which may have run already. */
static void follow(rlx_ucx_transfer *transfer, ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request))
        finish(transfer, UCS_PTR_STATUS(request));
}

static bool is_on_device(const rlx_ucx_transfer *transfer)
{
    return transfer->buffer.region && transfer->buffer.region == transfer->peer->ucx->device_memory;
}

static ucp_request_param_t describe(rlx_ucx_transfer *transfer)
{
    const rlxNetBuffer_t *buffer = &transfer->buffer;
    const bool registered = buffer->region && buffer->bytes;
    return (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_MEMORY_TYPE | (registered ? UCP_OP_ATTR_FIELD_MEMH : 0),
        .cb.send = on_sent,
        .user_data = transfer,
        .memory_type = is_on_device(transfer) ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST,
        .memh = buffer->region,
    };
}

static ucs_status_t receive_rendezvous(rlx_ucx_peer *peer, void *rendezvous,
                                       const rlxNetBuffer_t *buffer)
{
    rlx_ucx_transfer *transfer = begin(peer, RLX_UCX_RECEIVE, buffer);
    if (!transfer)
        return UCS_OK;
    ucp_request_param_t param = describe(transfer);
    param.cb.recv_am = on_received;
    follow(transfer, rlx_ucp.am_recv_data_nbx(peer->ucx->worker, rendezvous, buffer->data,
                                              buffer->bytes, &param));
    return UCS_INPROGRESS;
}

static void handle_handshake(rlx_ucx_peer *peer, rlx_ucx_op op, const void *address, size_t bytes)
{
    if (bytes && !peer->address) {
        if ((peer->address = peer->introduction = malloc(bytes)))
            memcpy(peer->introduction, address, bytes);
        peer->ucx->starved |= !peer->address;
    }
    peer->heard |= 1u << op;
    rlx_ucx_mark_changed(peer);
}

/* The proof covers the header, its receiver, and the address that a handshake carries. */
static uint64_t prove(const rlxNetSetup_t *setup, rlx_ucx_am_header am, int to, const void *data,
                      size_t bytes)
{
    am.proof = to;
    if (am.op < RLX_UCX_SEND && bytes)
        am.proof ^= rlx_net_proof(setup, data, bytes);
    return rlx_net_proof(setup, &am, sizeof am);
}

/* Returns NULL for a message that is forged or replayed. */
static rlx_ucx_peer *identify(rlx_ucx *ucx, const rlx_ucx_am_header *am, const void *data,
                              size_t bytes)
{
    if (am->from >= (uint32_t)ucx->setup->nranks ||
        am->proof != prove(ucx->setup, *am, ucx->setup->rank, data, bytes))
        return NULL;
    rlx_ucx_peer *peer = rlx_ucx_find_peer(ucx, (int)am->from);
    ucx->starved |= !peer;
    return peer && rlx_net_take_serial(&peer->serials_in, am->serial, &ucx->starved) ? peer : NULL;
}

/* Returning UCS_OK without receiving a rendezvous drops it. */
ucs_status_t rlx_ucx_on_message(void *net, const void *header, size_t header_bytes, void *data,
                                size_t bytes, const ucp_am_recv_param_t *param)
{
    rlx_ucx *ucx = net;
    const rlxNetSetup_t *setup = ucx->setup;
    const bool rendezvous = param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV;
    rlx_ucx_am_header am;
    rlxNetBuffer_t buffer = {0};

    if (ucx->closing || header_bytes != sizeof am || bytes > RLX_NET_MAX_MESSAGE_BYTES)
        return UCS_OK;
    memcpy(&am, header, sizeof am);
    rlx_ucx_peer *peer = identify(ucx, &am, data, rendezvous ? 0 : bytes);
    if (!peer || peer->lost)
        return UCS_OK;
    if (am.op < RLX_UCX_SEND) {
        if (!rendezvous)
            handle_handshake(peer, am.op, data, bytes);
        return UCS_OK;
    }
    if (setup->receive(setup->user, peer->rank, am.header, bytes, &buffer))
        return UCS_OK;
    buffer.bytes = bytes;
    if (rendezvous)
        return receive_rendezvous(peer, data, &buffer);
    if (bytes)
        memcpy(buffer.data, data, bytes);
    setup->done(setup->user, buffer.token);
    return UCS_OK;
}

static ucs_status_ptr_t post(rlx_ucx_transfer *t)
{
    const rlx_ucx_op op = t->am.op;
    ucp_request_param_t param = describe(t);
    ucp_ep_h to = t->peer->endpoint;

    if (op == RLX_UCX_PUT || op == RLX_UCX_GET) {
        ucp_rkey_h *key = &t->key->unpacked;
        const ucs_status_t status = *key ? UCS_OK : rlx_ucp.ep_rkey_unpack(to, t->key->packed, key);
        if (status != UCS_OK)
            return UCS_STATUS_PTR(status);
        if (op == RLX_UCX_PUT)
            return rlx_ucp.put_nbx(to, t->buffer.data, t->buffer.bytes, t->there, *key, &param);
        return rlx_ucp.get_nbx(to, t->buffer.data, t->buffer.bytes, t->there, *key, &param);
    }
    if (op == RLX_UCX_FLUSH || op == RLX_UCX_PROBE)
        return rlx_ucp.ep_flush_nbx(to, &param);
    if (op != RLX_UCX_SEND || !t->buffer.bytes) {
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        /* To name the endpoint for a reply, UCX has to wire it up. */
        param.flags = UCP_AM_SEND_FLAG_EAGER | (op == RLX_UCX_CONFIRM ? UCP_AM_SEND_FLAG_REPLY : 0);
    } else if (is_on_device(t)) { /* the receiver's CPU could not copy it to its place */
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        param.flags = UCP_AM_SEND_FLAG_RNDV;
    }
    t->am.serial = t->peer->serial_out++;
    t->am.proof = prove(t->peer->ucx->setup, t->am, t->peer->rank, t->buffer.data, t->buffer.bytes);
    return rlx_ucp.am_send_nbx(to, 0, &t->am, sizeof t->am, t->buffer.data, t->buffer.bytes,
                               &param);
}

void rlx_ucx_send_handshake(rlx_ucx_peer *peer, rlx_ucx_op op)
{
    const rlxNetBuffer_t address = {.data = peer->ucx->address,
                                    .bytes =
                                        op == RLX_UCX_INTRODUCE ? peer->ucx->address_bytes : 0};
    if (peer->begun & 1u << op)
        return;
    peer->begun |= 1u << op;
    rlx_ucx_transfer *transfer = begin(peer, op, &address);
    if (transfer)
        follow(transfer, post(transfer));
}

void rlx_ucx_start_held(rlx_ucx_peer *peer)
{
    peer->ready = true;
    for (rlx_ucx_transfer *transfer; peer->status == UCS_OK && (transfer = peer->first_held);) {
        peer->first_held = transfer->next;
        follow(transfer, post(transfer));
    }
}

/* `what` is the header of a send, or the key of a put or get. */
static rlxResult_t start(rlx_ucx *ucx, int rank, rlx_ucx_op op, const void *what, uint64_t there,
                         const rlxNetBuffer_t *buffer)
{
    rlx_ucx_peer *peer = ucx->peers[rank];
    if (peer->ready ? peer->status != UCS_OK : peer->lost)
        return rlxSuccess;
    rlx_ucx_transfer *transfer = begin(peer, op, buffer);
    if (!transfer)
        return RLX_NO_MEMORY("a UCX transfer");
    if (op == RLX_UCX_SEND)
        memcpy(transfer->am.header, what, RLX_NET_HEADER_BYTES);
    else
        transfer->key = (rlx_ucx_key *)what;
    transfer->there = there;

    if (peer->ready) {
        if (rlx_ucx_enter(&ucx->log))
            follow(transfer, post(transfer));
        rlx_ucx_leave();
    } else {
        *(peer->first_held ? &peer->last_held->next : &peer->first_held) = transfer;
        peer->last_held = transfer;
    }
    return rlxSuccess;
}

rlxResult_t rlx_ucx_send(void *net, int rank, const void *header, const rlxNetBuffer_t *buffer)
{
    return start(net, rank, RLX_UCX_SEND, header, 0, buffer);
}

rlxResult_t rlx_ucx_put(void *net, int rank, void *remote, uint64_t to, const rlxNetBuffer_t *from)
{
    return start(net, rank, RLX_UCX_PUT, remote, to, from);
}

rlxResult_t rlx_ucx_get(void *net, int rank, void *remote, uint64_t from, const rlxNetBuffer_t *to)
{
    return start(net, rank, RLX_UCX_GET, remote, from, to);
}

rlxResult_t rlx_ucx_flush(void *net, int rank, void *token)
{
    return start(net, rank, RLX_UCX_FLUSH, NULL, 0, &(rlxNetBuffer_t){.token = token});
}
