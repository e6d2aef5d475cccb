#include "transport/net/ofi/library.h"

#include "transport/machine/ports.h"
#include "transport/net/exit_guard.h"

#include <dlfcn.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#define API_VERSION FI_VERSION(1, 11)
#define CURE "install libfabric 1.11 or later (Debian: libfabric1), or set RLX_NET=tcp"

rlx_fi_functions rlx_fi;

/* What a provider's domains are named after. */
typedef enum { OWN_DEVICES, RDMA_PORTS, INTERFACES } device_kind;

/* In the order of preference. libfabric's own order decides among the others, which come last.
 * "net" is what became "tcp" in 1.18. */
static const struct {
    const char *name;
    device_kind kind;
} known[] = {{"cxi", OWN_DEVICES},  {"efa", RDMA_PORTS},     {"opx", OWN_DEVICES},
             {"psm2", OWN_DEVICES}, {"verbs", RDMA_PORTS},   {"net", INTERFACES},
             {"tcp", INTERFACES},   {"sockets", INTERFACES}, {"udp", INTERFACES}};

static char provider[64], version[80], problem[RLX_MESSAGE_BYTES];
static device_kind kind;

/* Its place in `known`, which goes by the core provider, as the "tcp" of "tcp;ofi_rxm". */
static size_t preference(const char *name)
{
    const size_t length = strcspn(name, ";");
    size_t i = 0;
    while (i < RLX_COUNT_OF(known) &&
           (strncmp(name, known[i].name, length) != 0 || known[i].name[length]))
        i++;
    return i;
}

/* Lists what meets rlx's needs. The modes are the demands that rlx lets a provider make. */
static int list_offers(struct fi_info **offers)
{
    struct fi_info *hints = rlx_fi.dupinfo(NULL);
    if (!hints)
        return -FI_ENOMEM;
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode =
        FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE; /* each call has flags of its own */
    const int status = rlx_fi.getinfo(API_VERSION, NULL, NULL, 0, hints, offers);
    rlx_fi.freeinfo(hints);
    return status;
}

static void choose_provider(void)
{
    const char *users = getenv("FI_PROVIDER");
    struct fi_info *offers = NULL;
    rlx_net_devices ports;
    size_t best = SIZE_MAX;
    const int status = list_offers(&offers);
    rlx_rdma_list_ports(&ports, NULL);
    for (const struct fi_info *offer = offers; offer; offer = offer->next) {
        const size_t place = preference(offer->fabric_attr->prov_name);
        const device_kind its_kind = place < RLX_COUNT_OF(known) ? known[place].kind : OWN_DEVICES;
        /* A core provider is better alone than under a layer. */
        const size_t order = 2 * place + (strchr(offer->fabric_attr->prov_name, ';') != NULL);
        if (order >= best || (its_kind == RDMA_PORTS && !ports.count) ||
            (its_kind == OWN_DEVICES && !(offer->caps & FI_REMOTE_COMM)))
            continue;
        best = order;
        kind = its_kind;
        snprintf(provider, sizeof provider, "%s", offer->fabric_attr->prov_name);
    }
    rlx_fi.freeinfo(offers);
    if (*provider)
        snprintf(version, sizeof version, "%u.%u %s", FI_MAJOR(rlx_fi.version()),
                 FI_MINOR(rlx_fi.version()), provider);
    else
        snprintf(problem, sizeof problem,
                 "libfabric has no provider of reliable messages and remote memory access here "
                 "(%s)%s%.64s: see fi_info, or set RLX_NET=tcp",
                 status ? rlx_fi.strerror(-status) : "no RDMA port is up and allowed",
                 users ? ", and FI_PROVIDER is " : "", users ? users : "");
}

static void open_library(void)
{
    void *library = dlopen("libfabric.so.1", RTLD_LAZY);
    if (!library) {
        snprintf(problem, sizeof problem, "cannot load libfabric (%.200s): " CURE, dlerror());
        return;
    }
    rlx_exit_guard_start();
    bool has_all = true;
#define FIND(name) has_all &= (rlx_fi.name = dlsym(library, "fi_" #name)) != NULL;
    RLX_OFI_FUNCTIONS(FIND)
    if (has_all && rlx_fi.version() >= API_VERSION)
        choose_provider();
    else
        snprintf(problem, sizeof problem, "this libfabric is too old: " CURE);
}

/* Some providers' libraries replace the program's signal handlers as they are loaded. */
static void load(void)
{
    static const int signals[] = {SIGINT,  SIGTERM, SIGHUP, SIGABRT,
                                  SIGSEGV, SIGBUS,  SIGILL, SIGFPE};
    struct sigaction programs[RLX_COUNT_OF(signals)];
    for (size_t i = 0; i < RLX_COUNT_OF(signals); i++)
        sigaction(signals[i], NULL, &programs[i]);
    open_library();
    for (size_t i = 0; i < RLX_COUNT_OF(signals); i++)
        sigaction(signals[i], &programs[i], NULL);
}

const char *rlx_ofi_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return *problem ? problem : NULL;
}

const char *rlx_ofi_version(void) { return version; }

bool rlx_ofi_can_read(void)
{
    return rlx_fi.version() >= FI_VERSION(1, 18) || strcmp(provider, "tcp;ofi_rxm") != 0;
}

/* The port "mlx5_0:1" has the domain "mlx5_0", and "rdmap0:1" has "rdmap0-rdm". */
static bool has_domain(const char *device, const char *domain)
{
    if (kind == INTERFACES)
        return strcmp(device, domain) == 0;
    const size_t length = strcspn(device, ":");
    return strncmp(device, domain, length) == 0 && (!domain[length] || domain[length] == '-');
}

/* Lower is better, and -1 rules an offer out. IPv4 comes first, so that ranks agree on a family. */
static int grade(const struct fi_info *offer, const rlx_net_devices *allowed, const char *nearest)
{
    const struct sockaddr_in6 *at = offer->src_addr;
    const bool is_ipv6 = offer->addr_format == FI_SOCKADDR_IN6 && at;
    if (strcmp(offer->fabric_attr->prov_name, provider) != 0 ||
        (is_ipv6 && IN6_IS_ADDR_LINKLOCAL(&at->sin6_addr)))
        return -1;
    for (int i = 0; kind != OWN_DEVICES && i < allowed->count; i++)
        if (has_domain(allowed->names[i].text, offer->domain_attr->name))
            return is_ipv6 * 2 * RLX_MAX_NET_DEVICES +
                   (rlx_net_device_is(&allowed->names[i], nearest) ? 0 : i + 1);
    return kind == OWN_DEVICES ? 0 : -1;
}

/* A provider lists a device once for each variant, with the best first. Ranks take the devices that
 * rlx knows nothing of in turn. */
static const struct fi_info *take_in_turn(const struct fi_info *first, int rank)
{
    const struct fi_info *devices[RLX_MAX_NET_DEVICES] = {first};
    int count = 1;
    for (const struct fi_info *o = first->next; o && count < RLX_MAX_NET_DEVICES; o = o->next) {
        bool is_new = strcmp(o->fabric_attr->prov_name, provider) == 0;
        for (int i = 0; i < count; i++)
            is_new &= strcmp(o->domain_attr->name, devices[i]->domain_attr->name) != 0;
        if (is_new)
            devices[count++] = o;
    }
    return devices[rank % count];
}

rlxResult_t rlx_ofi_choose_device(const rlxNetSetup_t *setup, struct fi_info **chosen)
{
    const char *nearest = kind == INTERFACES ? setup->nearInterface : setup->nearPort;
    rlx_net_devices allowed;
    rlx_address unused;
    struct fi_info *offers = NULL;
    const struct fi_info *best = NULL;

    if (kind == INTERFACES)
        RLX_TRY(rlx_net_list_interfaces(setup->interfaces, &unused, &allowed));
    else
        rlx_rdma_list_ports(&allowed, NULL);
    RLX_TRY(rlx_ofi_check(list_offers(&offers), "list its devices"));
    for (const struct fi_info *offer = offers; offer; offer = offer->next) {
        const int own = grade(offer, &allowed, nearest);
        if (own >= 0 && (!best || own < grade(best, &allowed, nearest)))
            best = offer;
    }
    if (best)
        *chosen = rlx_fi.dupinfo(kind == OWN_DEVICES ? take_in_turn(best, setup->rank) : best);
    rlx_fi.freeinfo(offers);
    if (best)
        return *chosen ? rlxSuccess : RLX_NO_MEMORY("libfabric");
    return RLX_BLAME(rlxSystemError, rlxErrorNetwork, RLX_NO_RANK,
                     "libfabric's provider %s has no device that %s allows, or only with a "
                     "link-local address: see fi_info, or set RLX_NET=tcp",
                     provider, kind == INTERFACES ? "RLX_SOCKET_IFNAME" : "RLX_IB_HCA");
}

rlxResult_t rlx_ofi_check(long status, const char *what)
{
    if (status >= 0)
        return rlxSuccess;
    return RLX_BLAME_STATUS(rlxSystemError, rlxErrorNetwork, RLX_NO_RANK, rlxOriginNetwork,
                            (int)-status,
                            "libfabric's provider %s cannot %s: %s; check the FI_* settings and "
                            "`ulimit -l`, see why with FI_LOG_LEVEL=warn, or set RLX_NET=tcp",
                            provider, what, rlx_fi.strerror((int)-status));
}
