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

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static rlx_ucx_context *contexts;

static const struct {
    const char *name, *value;
} defaults[] = {
    /* rlx has its own shared memory, and gives UCX no GPU memory. */
    {"TLS", "^sm,self,cuda,rocm"},
    /* These lists name what may be absent. */
    {"WARN_INVALID_CONFIG", "n"},
    /* What is larger goes straight to its buffer, and what is smaller fits one fragment. */
    {"RNDV_THRESH", "8000"},
    /* rlx has its own heartbeat. And over verbs this adds a lane on which 1.13 fails an assertion,
     * and ends the process, if a peer has gone before the connection is made. */
    {"KEEPALIVE_INTERVAL", "inf"},
    /* Or connecting to an address that drops packets would block for minutes. */
    {"TCP_CONN_NB", "y"},
};

static const char *users_value(const char *name)
{
    char variable[64];
    snprintf(variable, sizeof variable, "RLX_UCX_%s", name);
    const char *value = getenv(variable);
    return value ? value : getenv(variable + strlen("RLX_"));
}

static void suggest(ucp_config_t *config, const char *name, const char *value)
{
    if (users_value(name))
        return;
    rlx_ucp.config_modify(config, name, value);
    /* Older versions know a transport's settings only without its prefix. */
    if (strncmp(name, "TCP_", 4) == 0)
        rlx_ucp.config_modify(config, name + 4, value);
}

static void add_device(rlx_ucx_context *c, const char *name, int name_length, const char *port)
{
    const size_t used = strlen(c->devices);
    snprintf(c->devices + used, sizeof c->devices - used, "%s%.*s%s%s", used ? "," : "",
             name_length, name, *port ? ":" : "", port);
}

static void add_rdma_devices(rlx_ucx_context *c)
{
    static const char folder[] = "/sys/class/infiniband/";
    glob_t ports;
    if (glob("/sys/class/infiniband/*/ports/*", 0, NULL, &ports) != 0)
        return;
    for (size_t i = 0; i < ports.gl_pathc; i++) {
        const char *name = ports.gl_pathv[i] + strlen(folder);
        add_device(c, name, (int)strcspn(name, "/"), strrchr(name, '/') + 1);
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

static rlxResult_t add_interfaces(rlx_ucx_context *c)
{
    rlx_settings settings = {0};
    rlx_address chosen;
    struct ifaddrs *all;

    snprintf(settings.ifname, sizeof settings.ifname, "%s", c->interfaces);
    RLX_TRY(rlx_address_choose(&settings, &chosen));
    if (getifaddrs(&all) != 0)
        return RLX_FAIL_ERRNO(errno, "cannot list the network interfaces");
    for (const struct ifaddrs *i = all; i; i = i->ifa_next)
        if (has_address(i, &chosen))
            add_device(c, i->ifa_name, (int)strcspn(i->ifa_name, ":"), "");
    freeifaddrs(all);
    return rlxSuccess;
}

static rlxResult_t start(rlx_ucx_context *c)
{
    const ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        .features = UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP,
        .mt_workers_shared = 1,
    };
    const char *devices = users_value("NET_DEVICES");
    ucp_config_t *config;

    if (devices) {
        snprintf(c->devices, sizeof c->devices, "%s", devices);
    } else {
        add_rdma_devices(c);
        RLX_TRY(add_interfaces(c));
    }
    RLX_TRACE("UCX may use %s", c->devices);
    RLX_TRY(rlx_ucx_check(rlx_ucp.config_read("RLX", NULL, &config), "read its settings"));
    suggest(config, "NET_DEVICES", c->devices);
    for (size_t i = 0; i < RLX_COUNT_OF(defaults); i++)
        suggest(config, defaults[i].name, defaults[i].value);

    const ucs_status_t status =
        rlx_ucp.init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &c->handle);
    rlx_ucp.config_release(config);
    return rlx_ucx_check(status, "start");
}

static rlxResult_t acquire(const char *interfaces, rlx_ucx_context **context)
{
    rlx_ucx_context *c = contexts;
    while (c && strcmp(c->interfaces, interfaces) != 0)
        c = c->next;
    if (!c) {
        if (!(c = calloc(1, sizeof *c)))
            return RLX_NO_MEMORY("UCX");
        snprintf(c->interfaces, sizeof c->interfaces, "%s", interfaces);
        const rlxResult_t result = start(c);
        if (result != rlxSuccess) {
            free(c);
            return result;
        }
        c->next = contexts;
        contexts = c;
    }
    c->users++;
    *context = c;
    return rlxSuccess;
}

rlxResult_t rlx_ucx_context_acquire(const char *interfaces, rlx_ucx_context **context)
{
    pthread_mutex_lock(&lock);
    const rlxResult_t result = acquire(interfaces, context);
    pthread_mutex_unlock(&lock);
    return result;
}

void rlx_ucx_context_release(rlx_ucx_context *context)
{
    pthread_mutex_lock(&lock);
    if (--context->users == 0) {
        rlx_ucx_context **at = &contexts;
        while (*at != context)
            at = &(*at)->next;
        *at = context->next;
        rlx_ucp.cleanup(context->handle);
        free(context);
    }
    pthread_mutex_unlock(&lock);
}
