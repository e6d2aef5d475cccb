/* What the net transport's own files share. The rules of transport.h hold here too. */
#pragma once

#include "transport/net/transport.h"

/* A network that cannot tell when a peer's last data has arrived has every slice acknowledged. So
 * does the standby, on which messages come unasked, as they do with device memory. */
static inline bool rlx_net_acks_all(const rlx_net_transport *net)
{
    return !net->network.api->drain || net->fell_back || net->has_device_memory;
}

static inline bool rlx_net_has_standby(const rlx_net_transport *net)
{
    return net->standby.instance;
}

static inline void rlx_net_queue_push(rlx_net_request_queue *queue, rlx_net_request *request)
{
    request->next = NULL;
    *(queue->head ? &queue->tail->next : &queue->head) = request;
    queue->tail = request;
}

static inline rlx_net_request *rlx_net_queue_pop(rlx_net_request_queue *queue)
{
    rlx_net_request *request = queue->head;
    queue->head = request->next;
    return request;
}

static inline bool rlx_net_is_access(const rlx_net_header *header)
{
    return header->kind >= RLX_NET_ACCESSED;
}

static inline bool rlx_net_drops_for(const rlx_net_transport *net, const rlx_net_peer *peer)
{
    return peer->left && net->drops_for_departed;
}

/* The network's callbacks, which only queue what has to be sent. */
int rlx_net_on_receive(void *user, int rank, const void *raw_header, size_t bytes,
                       rlxNetBuffer_t *buffer);
void rlx_net_on_done(void *user, void *token);
void rlx_net_on_lost(void *user, int rank, int status, const char *reason);

rlxResult_t rlx_net_connect_once(rlx_net_transport *net, rlx_net_peer *peer);
void rlx_net_add_event(rlx_net_transport *net, rlx_net_link *link);

/* Queues a message that has no payload, for the next flush. */
void rlx_net_queue_control(rlx_net_transport *net, rlx_net_link *link, rlx_net_kind kind,
                           uint64_t number);

/* An outgoing request counts as unfinished from the first of these calls to the second. */
void rlx_net_count_unfinished(rlx_net_transport *net, rlx_net_link *link, rlx_net_request *request);
void rlx_net_finish(rlx_net_transport *net, rlx_net_request *request);

/* Marks the peers whose departure the watchdog has found since the last call. */
void rlx_net_mark_departures(rlx_net_transport *net);

/* Fails the net transport, as this rank still waits for `what`. */
void rlx_net_report_left(rlx_net_transport *net, const rlx_net_peer *peer, const char *what);

/* Finishes or fails the slices for a peer that is lost. */
void rlx_net_settle_sends(rlx_net_transport *net, rlx_net_peer *peer);

/* rma.c */

/* Returns a request for an access's message that is arriving, or NULL if that is not valid. */
rlx_net_request *rlx_net_admit_access(rlx_net_transport *net, rlx_net_link *link,
                                      const rlx_net_header *header, size_t bytes);

/* For a request of that kind that the network reports as done, whichever way it goes. */
void rlx_net_on_access_done(rlx_net_transport *net, rlx_net_request *request);

/* fallback.c */

/* Collective. Opens the network, and the standby if it needs one. */
rlxResult_t rlx_net_open_networks(rlx_net_transport *net, rlx_bootstrap *b,
                                  const rlx_settings *settings);

/* These two need a standby. The second serves it, and falls back if a path has failed. */
int rlx_net_arm_both(rlx_net_transport *net);
rlxResult_t rlx_net_watch_paths(rlx_net_transport *net);
