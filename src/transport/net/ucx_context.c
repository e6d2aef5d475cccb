/* UCX's contexts, and the settings that rlx gives them where the user has given none. */
#include "transport/net/ucx_library.h"

#include "base/error.h"
#include "base/log.h"
#include "transport/control/address.h"

#include <errno.h>
#include <glob.h>
#include <ifaddrs.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define DEVICES_BYTES 2048

typedef struct shared {
    struct shared *next;
    ucp_context_h context;
    int users;
    char interfaces[RLX_SETTING_TEXT];
} shared;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static shared *contexts;

static const struct {
    const char *name, *value;
} defaults[] = {
    /* rlx has its own shared memory, and gives UCX no GPU memory. */
    {"TLS", "^sm,self,cuda,rocm"},
    /* These lists name what may be absent. */
    {"WARN_INVALID_CONFIG", "n"},
    /* What is larger goes straight to its buffer, and what is smaller fits one fragment. */
    {"RNDV_THRESH", "8000"},
    /* Or connecting to an address that drops packets would block for minutes. */
    {"TCP_CONN_NB", "y"},
};

static bool user_has_set(const char *name)
{
    char variable[64];
    snprintf(variable, sizeof variable, "RLX_UCX_%s", name);
    return getenv(variable) || getenv(variable + strlen("RLX_"));
}

static void suggest(ucp_config_t *config, const char *name, const char *value)
{
    if (user_has_set(name))
        return;
    rlx_ucp.config_modify(config, name, value);
    /* Older versions know a transport's settings only without its prefix. */
    if (strncmp(name, "TCP_", 4) == 0)
        rlx_ucp.config_modify(config, name + 4, value);
}

static void add_device(char *list, const char *name, int name_length, const char *port)
{
    const size_t used = strlen(list);
    snprintf(list + used, DEVICES_BYTES - used, "%s%.*s%s%s", used ? "," : "", name_length, name,
             *port ? ":" : "", port);
}

static void add_rdma_devices(char *list)
{
    static const char folder[] = "/sys/class/infiniband/";
    glob_t ports;
    if (glob("/sys/class/infiniband/*/ports/*", 0, NULL, &ports) != 0)
        return;
    for (size_t i = 0; i < ports.gl_pathc; i++) {
        const char *name = ports.gl_pathv[i] + strlen(folder);
        add_device(list, name, (int)strcspn(name, "/"), strrchr(name, '/') + 1);
    }
    globfree(&ports);
}

static bool has_address(const struct ifaddrs *interface, const rlx_address *chosen)
{
    const struct sockaddr *address = interface->ifa_addr;
    if (!address || (address->sa_family != AF_INET && address->sa_family != AF_INET6))
        return false;
    const rlx_endpoint endpoint = rlx_endpoint_from_sockaddr(address);
    for (int i = 0; i < RLX_MAX_ENDPOINTS; i++)
        if (memcmp(&endpoint, &chosen->endpoints[i], sizeof endpoint) == 0)
            return true;
    return false;
}

static rlxResult_t add_interfaces(char *list, const char *interfaces)
{
    rlx_settings settings = {0};
    rlx_address chosen;
    struct ifaddrs *all;

    snprintf(settings.ifname, sizeof settings.ifname, "%s", interfaces);
    RLX_TRY(rlx_address_choose(&settings, &chosen));
    if (getifaddrs(&all) != 0)
        return RLX_FAIL_ERRNO(errno, "cannot list the network interfaces");
    for (const struct ifaddrs *i = all; i; i = i->ifa_next)
        if (has_address(i, &chosen))
            add_device(list, i->ifa_name, (int)strcspn(i->ifa_name, ":"), "");
    freeifaddrs(all);
    return rlxSuccess;
}

static rlxResult_t make_context(const char *interfaces, ucp_context_h *context)
{
    const ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        .features = UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP,
        .mt_workers_shared = 1,
    };
    char devices[DEVICES_BYTES] = "";
    ucp_config_t *config;

    if (!user_has_set("NET_DEVICES")) {
        add_rdma_devices(devices);
        RLX_TRY(add_interfaces(devices, interfaces));
        RLX_TRACE("UCX may use %s", devices);
    }
    RLX_TRY(rlx_ucx_check(rlx_ucp.config_read("RLX", NULL, &config), "read its settings"));
    suggest(config, "NET_DEVICES", devices);
    for (size_t i = 0; i < RLX_COUNT_OF(defaults); i++)
        suggest(config, defaults[i].name, defaults[i].value);

    const ucs_status_t status =
        rlx_ucp.init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, context);
    rlx_ucp.config_release(config);
    return rlx_ucx_check(status, "start");
}

static rlxResult_t acquire(const char *interfaces, ucp_context_h *context)
{
    shared *s = contexts;
    while (s && strcmp(s->interfaces, interfaces) != 0)
        s = s->next;
    if (!s) {
        if (!(s = calloc(1, sizeof *s)))
            return RLX_NO_MEMORY("UCX");
        const rlxResult_t result = make_context(interfaces, &s->context);
        if (result != rlxSuccess) {
            free(s);
            return result;
        }
        snprintf(s->interfaces, sizeof s->interfaces, "%s", interfaces);
        s->next = contexts;
        contexts = s;
    }
    s->users++;
    *context = s->context;
    return rlxSuccess;
}

rlxResult_t rlx_ucx_context_acquire(const char *interfaces, ucp_context_h *context)
{
    pthread_mutex_lock(&lock);
    const rlxResult_t result = acquire(interfaces, context);
    pthread_mutex_unlock(&lock);
    return result;
}

void rlx_ucx_context_release(ucp_context_h context)
{
    pthread_mutex_lock(&lock);
    shared **at = &contexts;
    while ((*at)->context != context)
        at = &(*at)->next;
    shared *s = *at;
    if (--s->users == 0) {
        *at = s->next;
        rlx_ucp.cleanup(context);
        free(s);
    }
    pthread_mutex_unlock(&lock);
}
