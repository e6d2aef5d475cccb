#include "transport/net/network.h"

#include "base/log.h"
#include "transport/machine/ports.h"
#include "transport/net/registry.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Without a heartbeat, this tells a broken network from an outage. */
#define TIMEOUT_WITHOUT_HEARTBEAT 60

typedef struct {
    char versions[RLX_BUILTIN_NET_COUNT][24]; /* empty for a network that the rank will not use */
    double eager_bytes[RLX_BUILTIN_NET_COUNT];
    uint32_t has_ports;   /* for RDMA, which look usable */
    uint32_t wastes_rdma; /* it has such hardware, and cannot use it */
    uint64_t nonce;       /* rank 0's gives the instance a secret of its own */
} rank_info;

/* The first rank that cannot use its RDMA hardware speaks for the job, and only once. */
static void report_waste(const rlx_bootstrap *b, const rank_info *all, const char *why)
{
    static atomic_bool warned;
    int first = 0;
    if (!all[b->rank].wastes_rdma)
        return;
    while (!all[first].wastes_rdma)
        first++;
    rlx_log(first == b->rank && !atomic_exchange(&warned, true) ? RLX_LOG_WARN : RLX_LOG_INFO,
            "rank %d has RDMA hardware and cannot use it, so data between nodes goes over TCP: %s",
            rlx_bootstrap_name(b, b->rank), why);
}

/* Whether this node has what auto wants the network for. Elsewhere it would run over TCP, and have
 * every send acknowledged there. */
static bool suits_node(const rlx_builtin_net *net, rank_info *mine, char why[RLX_MESSAGE_BYTES])
{
    rlx_net_devices ports = {0};
    if (!net->needs_rdma && !net->native_provider)
        return true;
    if (net->needs_rdma)
        mine->wastes_rdma |= rlx_rdma_list_ports(&ports, why);
    const bool suits = net->needs_rdma ? ports.count > 0 : net->native_provider() != NULL;
    mine->has_ports |= suits;
    return suits;
}

/* `why` gets the reason for `wastes_rdma`. */
static rlxResult_t load_candidates(rank_info *mine, const rlx_settings *settings, int rank,
                                   char why[RLX_MESSAGE_BYTES])
{
    const rlx_builtin_net *forced = rlx_net_registry_find(settings->net);
    if (settings->encrypt &&
        (settings->network.size ? !settings->network.canEncrypt : forced && !forced->can_encrypt))
        return RLX_FAIL(rlxUnsupported,
                        "RLX_ENCRYPT is 1, but the network \"%.32s\" cannot encrypt: leave the "
                        "choice of a network to rlx (RLX_NET=auto)",
                        settings->net);
    for (int i = 0; i < RLX_BUILTIN_NET_COUNT && !settings->network.size; i++) {
        const rlx_builtin_net *net = &rlx_builtin_nets[i];
        if ((settings->encrypt && !net->can_encrypt) || (forced && net != forced) ||
            (!suits_node(net, mine, why) && !forced))
            continue;
        const rlx_loaded_net loaded = net->load();
        const char *native = net->native_provider && !forced ? net->native_provider() : "";
        mine->eager_bytes[i] = rlx_net_eager_bytes(net->name);
        if (loaded.api && strstr(loaded.version, native))
            snprintf(mine->versions[i], sizeof mine->versions[i], "%s", loaded.version);
        else if (forced)
            return RLX_BLAME(rlxUnsupported, rlxErrorNetwork, rank,
                             "RLX_NET is %s, but rank %d cannot use %s: %s", net->name, rank,
                             net->title, loaded.why);
        else if (loaded.api)
            mine->wastes_rdma = snprintf(why, RLX_MESSAGE_BYTES,
                                         "%s offers %s, and not its provider %s: see FI_PROVIDER",
                                         net->title, loaded.version, native) > 0;
        else
            mine->wastes_rdma = snprintf(why, RLX_MESSAGE_BYTES, "%s", loaded.why) > 0;
    }
    /* One network that can use the hardware is enough. */
    for (int i = 0; i < RLX_BUILTIN_NET_COUNT - 1 && !forced; i++)
        mine->wastes_rdma &= !*mine->versions[i];
    return rlx_random(&mine->nonce, sizeof mine->nonce);
}

/* Takes the first network that every rank has loaded, or else the caller's own. */
static rlxResult_t choose(rlx_network *network, const rank_info *all, const rlx_settings *settings)
{
    const int nranks = network->setup.nranks;
    network->api = &settings->network;
    for (int i = 0; i < RLX_BUILTIN_NET_COUNT; i++) {
        const rlx_builtin_net *net = &rlx_builtin_nets[i];
        int rank = 0;
        while (rank < nranks && *all[rank].versions[i])
            rank++;
        if (rank < nranks)
            continue;
        for (rank = 1; rank < nranks; rank++)
            if (memcmp(all->versions[i], all[rank].versions[i], sizeof all->versions[i]) != 0)
                return RLX_FAIL(rlxMismatch,
                                "rank 0 has %s %.23s and rank %d has %s %.23s: install one version "
                                "on all nodes, or set RLX_NET=%s",
                                net->title, all->versions[i], rank, net->title,
                                all[rank].versions[i],
                                rlx_builtin_nets[RLX_BUILTIN_NET_COUNT - 1].name);
        network->api = net->load().api;
        network->eager_bytes = all->eager_bytes[i];
        for (rank = 1; rank < nranks; rank++)
            network->eager_bytes = fmin(network->eager_bytes, all[rank].eager_bytes[i]);
        return rlxSuccess;
    }
    /* A program's own network may have a built-in one's name, and so pass for it in the settings.
     */
    return settings->network.size
               ? rlxSuccess
               : RLX_FAIL(rlxMismatch,
                          "only some ranks have a network of their own (config.network)");
}

static rlxResult_t start(rlx_network *network, const void **address, uint64_t *address_bytes)
{
    void *instance = NULL;
    size_t bytes = 0;
    RLX_TRY(network->api->open(network->api->context, &network->setup, &instance, address, &bytes));
    network->instance = instance;
    *address_bytes = bytes;
    if (!instance || !*address || !bytes || bytes > RLX_NET_MAX_ADDRESS_BYTES)
        return RLX_FAIL(
            rlxInternalError,
            "the network \"%.32s\" must open an instance with an address of 1 to %d bytes",
            network->api->name, RLX_NET_MAX_ADDRESS_BYTES);
    return rlxSuccess;
}

rlxResult_t rlx_network_share(rlx_bootstrap *b, const void *mine, uint64_t bytes, char **all,
                              size_t *stride)
{
    char padded[RLX_NET_MAX_ADDRESS_BYTES] = {0};
    uint64_t *sizes;
    RLX_TRY(rlx_bootstrap_allgather(b, &bytes, sizeof bytes, &sizes));
    *stride = 8;
    for (int rank = 0; rank < b->nranks; rank++)
        *stride = rlx_max(*stride, rlx_round_up(rlx_min(sizes[rank], sizeof padded), 8));
    free(sizes);
    if (mine)
        memcpy(padded, mine, bytes);
    return rlx_bootstrap_allgather(b, padded, *stride, all);
}

static void complete_setup(rlxNetSetup_t *setup, const rlx_bootstrap *b,
                           const rlx_settings *settings, const rlx_placement *placement,
                           rlx_secret secret)
{
    setup->size = sizeof *setup;
    setup->rank = b->rank;
    setup->nranks = b->nranks;
    setup->interfaces = settings->ifname;
    setup->outageSeconds =
        isfinite(settings->heartbeat) ? settings->heartbeat : TIMEOUT_WITHOUT_HEARTBEAT;
    setup->nearInterface = *placement->interface.text ? placement->interface.text : NULL;
    setup->nearPort = *placement->port.text ? placement->port.text : NULL;
    setup->nearPorts = *placement->ports ? placement->ports : NULL;
    memcpy(setup->secret, secret.bytes, sizeof setup->secret);
    setup->encrypt = settings->encrypt;
}

/* A network that does not open on every rank's RDMA ports gives way to `last`. */
static rlxResult_t try_rdma(rlx_network *network, rlx_bootstrap *b, const rlxNet_t *last,
                            const void **address, uint64_t *bytes)
{
    rlx_error_set_quiet(true);
    rank_info mine = {.wastes_rdma = start(network, address, bytes) != rlxSuccess}, *all;
    rlx_error_set_quiet(false);
    char why[RLX_MESSAGE_BYTES];
    snprintf(why, sizeof why, "%s", rlxGetLastError(NULL));
    RLX_TRY(rlx_bootstrap_allgather(b, &mine, sizeof mine, &all));
    report_waste(b, all, why);
    for (int rank = 0; rank < b->nranks && network->api != last; rank++) {
        if (all[rank].wastes_rdma) {
            rlx_network_shut(network, 0);
            network->api = last;
            network->eager_bytes = 0;
        }
    }
    free(all);
    return rlxSuccess;
}

/* `address` is that of an instance which is open already. */
static rlxResult_t open_and_share(rlx_network *network, rlx_bootstrap *b, const void *address,
                                  uint64_t bytes)
{
    if (!network->instance)
        RLX_TRY(rlx_bootstrap_agree(b, "opening the network", start(network, &address, &bytes)));
    return rlx_network_share(b, address, bytes, &network->addresses, &network->address_bytes);
}

rlxResult_t rlx_network_open(rlx_network *network, rlx_network *standby, rlx_bootstrap *b,
                             const rlx_settings *settings, const rlx_placement *placement)
{
    const rlxNet_t *last = rlx_builtin_nets[RLX_BUILTIN_NET_COUNT - 1].load().api;
    rank_info mine = {0}, *all;
    char why[RLX_MESSAGE_BYTES];

    RLX_TRY(
        rlx_bootstrap_agree(b, "choosing a network",
                            load_candidates(&mine, settings, rlx_bootstrap_name(b, b->rank), why)));
    RLX_TRY(rlx_bootstrap_allgather(b, &mine, sizeof mine, &all));
    complete_setup(&network->setup, b, settings, placement,
                   rlx_bootstrap_derive(b, "network", all->nonce));
    complete_setup(&standby->setup, b, settings, placement,
                   rlx_bootstrap_derive(b, "standby", all->nonce));
    report_waste(b, all, why);
    bool has_ports = false;
    for (int rank = 0; rank < b->nranks; rank++)
        has_ports |= all[rank].has_ports;
    const rlxResult_t chosen = choose(network, all, settings);
    free(all);
    RLX_TRY(chosen);

    const bool is_builtin = !settings->network.size;
    const void *address = NULL;
    uint64_t bytes = 0;
    if (is_builtin && network->api != last && has_ports)
        RLX_TRY(try_rdma(network, b, last, &address, &bytes));
    RLX_TRY(open_and_share(network, b, address, bytes));
    if (!is_builtin || network->api == last)
        return rlxSuccess;
    rlx_net_devices ports;
    rlx_rdma_list_ports(&ports, NULL);
    network->lacks_rdma = !ports.count && !rlx_fabric_find_provider();
    standby->api = last;
    return open_and_share(standby, b, NULL, 0);
}

rlxResult_t rlx_network_connect(rlx_network *network, int peer)
{
    return network->api->connect(network->instance, peer,
                                 network->addresses + peer * network->address_bytes,
                                 network->address_bytes);
}

void rlx_network_shut(rlx_network *network, double seconds)
{
    if (network->instance)
        network->api->close(network->instance, seconds);
    free(network->addresses);
    network->instance = NULL;
    network->addresses = NULL;
}
