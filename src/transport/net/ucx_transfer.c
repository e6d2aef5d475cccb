/* Messages and one-sided access over UCX. */
#include "transport/net/ucx.h"

#include "base/error.h"
#include "transport/net/proof.h"

#include <string.h>

static rlx_ucx_transfer *begin(rlx_ucx_peer *peer, void *token)
{
    rlx_ucx *ucx = peer->ucx;
    rlx_ucx_transfer *transfer = ucx->free_transfers;
    if (transfer) {
        ucx->free_transfers = transfer->next_free;
    } else if (!(transfer = calloc(1, sizeof *transfer)) || !RLX_PUSH(ucx->transfers, transfer)) {
        free(transfer);
        return NULL;
    }
    transfer->peer = peer;
    transfer->token = token;
    transfer->envelope.introduces = false;
    ucx->idle = false;
    return transfer;
}

static void finish(rlx_ucx_transfer *transfer, ucs_status_t status)
{
    rlx_ucx_peer *peer = transfer->peer;
    rlx_ucx *ucx = peer->ucx;

    transfer->next_free = ucx->free_transfers;
    ucx->free_transfers = transfer;
    if (status != UCS_OK) {
        rlx_ucx_fail(peer, status);
    } else if (!transfer->envelope.introduces && !peer->lost && !ucx->closing) {
        /* After a rendezvous the receiver too has sent something: that it is over. */
        peer->unflushed = true;
        ucx->setup->done(ucx->setup->user, transfer->token);
    }
}

static void on_sent(void *request, ucs_status_t status, void *transfer)
{
    finish(transfer, status);
    rlx_ucp.request_free(request);
}

static void on_fetched(void *request, ucs_status_t status, size_t bytes, void *transfer)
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

static ucp_request_param_t describe(rlx_ucx_transfer *transfer, const rlxNetBuffer_t *buffer)
{
    const bool registered = buffer->region && buffer->bytes;
    return (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_MEMORY_TYPE | (registered ? UCP_OP_ATTR_FIELD_MEMH : 0),
        .cb.send = on_sent,
        .user_data = transfer,
        .memory_type = UCS_MEMORY_TYPE_HOST,
        .memh = buffer->region,
    };
}

static ucs_status_t fetch(rlx_ucx_peer *peer, void *rendezvous, const rlxNetBuffer_t *buffer)
{
    rlx_ucx_transfer *transfer = begin(peer, buffer->token);
    if (!transfer) {
        peer->ucx->starved = true;
        return UCS_OK;
    }
    ucp_request_param_t param = describe(transfer, buffer);
    param.cb.recv_am = on_fetched;
    follow(transfer, rlx_ucp.am_recv_data_nbx(peer->ucx->worker, rendezvous, buffer->data,
                                              buffer->bytes, &param));
    return UCS_INPROGRESS;
}

static void keep_address(rlx_ucx_peer *peer, const void *address, size_t bytes)
{
    if (peer->endpoint || peer->address || peer->status != UCS_OK)
        return;
    if (!(peer->address = malloc(bytes))) {
        peer->ucx->starved = true;
        return;
    }
    memcpy(peer->address, address, bytes);
    rlx_ucx_note_change(peer);
}

/* NULL for a stranger. */
static rlx_ucx_peer *identify(rlx_ucx *ucx, const rlx_ucx_envelope *envelope)
{
    if (envelope->from >= (uint32_t)ucx->setup->nranks)
        return NULL;
    rlx_ucx_peer *peer = ucx->peers[envelope->from];
    if (peer)
        return envelope->proof == peer->proof_from ? peer : NULL;
    if (envelope->proof != rlx_net_proof(ucx->setup, 0, envelope->from, ucx->setup->rank))
        return NULL;
    peer = rlx_ucx_find_peer(ucx, (int)envelope->from);
    ucx->starved |= !peer;
    return peer;
}

/* Returning UCS_OK without fetching a rendezvous drops it. */
ucs_status_t rlx_ucx_on_message(void *net, const void *header, size_t header_bytes, void *data,
                                size_t bytes, const ucp_am_recv_param_t *param)
{
    rlx_ucx *ucx = net;
    const rlxNetSetup_t *setup = ucx->setup;
    const bool rendezvous = param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV;
    rlx_ucx_envelope envelope;
    rlxNetBuffer_t buffer = {0};

    if (ucx->closing || header_bytes != sizeof envelope || bytes > RLX_NET_MAX_MESSAGE_BYTES)
        return UCS_OK;
    memcpy(&envelope, header, sizeof envelope);
    rlx_ucx_peer *peer = identify(ucx, &envelope);
    if (!peer || peer->lost)
        return UCS_OK;
    if (envelope.introduces) {
        if (!rendezvous && bytes)
            keep_address(peer, data, bytes);
        return UCS_OK;
    }
    if (setup->receive(setup->user, peer->rank, envelope.header, bytes, &buffer))
        return UCS_OK;
    buffer.bytes = bytes;
    if (rendezvous)
        return fetch(peer, data, &buffer);
    if (bytes)
        memcpy(buffer.data, data, bytes);
    setup->done(setup->user, buffer.token);
    return UCS_OK;
}

static ucs_status_ptr_t post(rlx_ucx_transfer *transfer, const rlxNetBuffer_t *buffer)
{
    const rlx_ucx_peer *peer = transfer->peer;
    ucp_request_param_t param = describe(transfer, buffer);

    if (transfer->envelope.introduces || !buffer->bytes) {
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        param.flags = UCP_AM_SEND_FLAG_EAGER;
    }
    transfer->envelope.proof = peer->proof_to;
    transfer->envelope.from = peer->ucx->setup->rank;
    return rlx_ucp.am_send_nbx(peer->endpoint, 0, &transfer->envelope, sizeof transfer->envelope,
                               buffer->data, buffer->bytes, &param);
}

/* Only an endpoint of its own lets the other side hear of a failure, or flush before it closes. */
rlxResult_t rlx_ucx_introduce(rlx_ucx_peer *peer)
{
    const rlxNetBuffer_t address = {.data = peer->ucx->address, .bytes = peer->ucx->address_bytes};
    rlx_ucx_transfer *transfer = begin(peer, NULL);
    if (!transfer)
        return RLX_NO_MEMORY("a UCX transfer");
    transfer->envelope.introduces = true;
    follow(transfer, post(transfer, &address));
    return rlxSuccess;
}

typedef enum { SEND, PUT, GET, FLUSH } verb;

/* `what` is the header of a send, or the key of a put or get. */
RLX_INLINE rlxResult_t start(rlx_ucx *ucx, int rank, verb v, const void *what, uint64_t there,
                             const rlxNetBuffer_t *buffer)
{
    rlx_ucx_peer *peer = ucx->peers[rank];
    if (peer->status != UCS_OK)
        return rlxSuccess;
    rlx_ucx_transfer *transfer = begin(peer, buffer->token);
    if (!transfer)
        return RLX_NO_MEMORY("a UCX transfer");

    ucp_request_param_t param = describe(transfer, buffer);
    ucp_ep_h to = peer->endpoint;
    ucp_rkey_h key = (ucp_rkey_h)what;

    rlx_ucx_enter(&ucx->complaint);
    switch (v) {
    case SEND:
        memcpy(transfer->envelope.header, what, RLX_NET_HEADER_BYTES);
        follow(transfer, post(transfer, buffer));
        break;
    case PUT:
        follow(transfer, rlx_ucp.put_nbx(to, buffer->data, buffer->bytes, there, key, &param));
        break;
    case GET:
        follow(transfer, rlx_ucp.get_nbx(to, buffer->data, buffer->bytes, there, key, &param));
        break;
    case FLUSH:
        follow(transfer, rlx_ucp.ep_flush_nbx(to, &param));
        break;
    }
    rlx_ucx_leave();
    return rlxSuccess;
}

rlxResult_t rlx_ucx_send(void *net, int rank, const void *header, const rlxNetBuffer_t *buffer)
{
    return start(net, rank, SEND, header, 0, buffer);
}

rlxResult_t rlx_ucx_put(void *net, int rank, void *remote, uint64_t to, const rlxNetBuffer_t *from)
{
    return start(net, rank, PUT, remote, to, from);
}

rlxResult_t rlx_ucx_get(void *net, int rank, void *remote, uint64_t from, const rlxNetBuffer_t *to)
{
    return start(net, rank, GET, remote, from, to);
}

rlxResult_t rlx_ucx_flush(void *net, int rank, void *token)
{
    return start(net, rank, FLUSH, NULL, 0, &(rlxNetBuffer_t){.token = token});
}
