/* Opens and closes a net transport, and reports at the end what it has carried and what it has not.
 */
#include "transport/net/internal.h"

#include <unistd.h>

#define LEAST_CREDIT_LIMIT (2 * RLX_KIB)
#define MOST_CREDIT_LIMIT (4 * RLX_MIB)

/* Where every slice is acknowledged, closing waits only for control messages. A peer that misses
 * those hears from the watchdog instead. */
#define SECONDS_FOR_CONTROL 1

static int has_stopped(void *user)
{
    return atomic_load(((const rlx_net_transport *)user)->stop) != 0;
}

static int has_left(void *user, int rank)
{
    return rlx_node_has_left(((const rlx_net_transport *)user)->node, rank);
}

rlxResult_t rlx_net_open(rlx_net_transport *net, rlx_bootstrap *b, const rlx_node *node,
                         const rlx_settings *settings, const rlx_geometry *geometry)
{
    const size_t budget = settings->net_bytes / 2;
    const rlx_team *team = net->team = node->team;
    net->node = node;
    net->both_events = net->watched[0] = net->watched[1] = -1;
    net->stop = &node->control->stop;
    net->depth = geometry->depth;
    net->longest_slice = geometry->slot_bytes[RLX_LINK_MAIN];
    net->links_per_peer = RLX_LINK_CLASSES * geometry->channels;
    net->credit_limit =
        rlx_min(rlx_max(budget / (team->nranks - 1), LEAST_CREDIT_LIMIT), MOST_CREDIT_LIMIT);
    net->network.setup =
        (rlxNetSetup_t){.user = net,
                        .receive = rlx_net_on_receive,
                        .done = rlx_net_on_done,
                        .lost = rlx_net_on_lost,
                        .abandoned = has_stopped,
                        .hasLeft = has_left,
                        .memoryKind = net->has_device_memory ? rlxMemDevice : rlxMemHost};
    RLX_TRY(rlx_net_open_networks(net, b, settings));
    const rlxNet_t *api = net->network.api;
    net->has_rma = api->importKey && api->put && api->flush;

    net->peers = calloc(team->nranks, sizeof(rlx_net_peer *));
    if (!net->peers)
        return RLX_NO_MEMORY("links to other nodes");
    RLX_TRY(rlx_net_pool_open(&net->pool, geometry->slot_bytes[RLX_LINK_MAIN], budget));
    return rlx_net_register(net, net->pool.slots, net->pool.pool_bytes, &net->pool.region);
}

/* Adds up the slices of rlxSend calls that have gone to `peer`, or been consumed from it. */
static uint64_t count_p2p(const rlx_net_transport *net, const rlx_net_peer *peer, bool outgoing)
{
    uint64_t count = 0;
    for (unsigned i = RLX_LINK_P2P; i < net->links_per_peer; i += RLX_LINK_CLASSES)
        count += (outgoing ? peer->links[i].next_out : peer->links[i].next_in) - RLX_FIRST_NET_SLOT;
    return count;
}

int rlx_net_find_unreceived(rlx_net_transport *net, bool *sent_here)
{
    if (!rlx_net_is_open(net) || has_stopped(net) || rlx_net_catch_up(net) != rlxSuccess)
        return -1;
    for (int rank = 0; rank < net->team->nranks; rank++) {
        const rlx_net_peer *peer = net->peers[rank];
        if (!peer)
            continue;
        *sent_here = peer->said_goodbye && peer->consumed < count_p2p(net, peer, true);
        if (*sent_here)
            return rank;
        for (unsigned i = RLX_LINK_P2P; i < net->links_per_peer; i += RLX_LINK_CLASSES)
            if (peer->links[i].arrivals || peer->links[i].next_in < peer->links[i].announced)
                return rank;
    }
    return -1;
}

static void say_goodbye(rlx_net_transport *net)
{
    for (int rank = 0; rank < net->team->nranks; rank++) {
        rlx_net_peer *peer = net->peers[rank];
        if (peer && (peer->connected || peer->heard))
            rlx_net_queue_control(net, peer->links, RLX_NET_GOODBYE, count_p2p(net, peer, false));
    }
    rlx_net_flush(net);
}

void rlx_net_shut(rlx_net_transport *net)
{
    rlx_network_shut(&net->standby, 0);
    rlx_network_shut(&net->network, 0);
}

void rlx_net_close(rlx_net_transport *net)
{
    double seconds = 0;
    if (rlx_net_is_open(net) && net->peers && !has_stopped(net)) {
        say_goodbye(net);
        seconds = rlx_net_acks_all(net) ? SECONDS_FOR_CONTROL : net->network.setup.outageSeconds;
    }
    rlx_network_shut(&net->standby, 0);
    rlx_network_shut(&net->network, seconds);
    if (net->node && net->both_events >= 0)
        close(net->both_events);
    free(net->exposed.at);
    for (int rank = 0; net->peers && rank < net->team->nranks; rank++) {
        if (net->peers[rank])
            free(net->peers[rank]->reason);
        free(net->peers[rank]);
    }
    free(net->peers);
    rlx_net_pool_close(&net->pool);
}

rlxResult_t rlx_net_register(rlx_net_transport *net, void *data, size_t bytes, void **region)
{
    const void *key;
    size_t key_bytes;
    return net->network.api->registerMemory(net->network.instance, data, bytes, region, &key,
                                            &key_bytes);
}

void rlx_net_add_traffic(const rlx_net_transport *net, rlx_traffic *by_rank)
{
    for (int rank = 0; net->peers && rank < net->team->nranks; rank++) {
        if (!rlx_team_is_remote(net->team, rank))
            continue;
        const double waited = by_rank[rank].seconds_waited;
        by_rank[rank] = net->peers[rank] ? net->peers[rank]->traffic : (rlx_traffic){0};
        by_rank[rank].link = rlx_net_name(net);
        by_rank[rank].seconds_waited = waited;
    }
}
