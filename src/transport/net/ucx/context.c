/* UCX's contexts, and the settings that rlx gives them where the user has given none. */
#include "transport/net/ucx/library.h"

#include "base/error.h"
#include "base/log.h"
#include "transport/machine/ports.h"
#include "transport/net/registry.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define LONGEST_PAUSE 3600 /* seconds; the kernel and the cards take little more */

/* Where a rendezvous is zero-copy, it is used for all that does not fit one fragment. Elsewhere it
 * saves only the copy out of the buffer in which UCX assembles the fragments. */
#define ZERO_COPY_THRESHOLD 8000
#define COPY_THRESHOLD (256 * RLX_KIB)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static rlx_ucx_context *contexts;

static const struct {
    const char *name, *value;
} defaults[] = {
    /* The lists of transports and devices name what may be absent. */
    {"WARN_INVALID_CONFIG", "n"},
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
    if (strncmp(name, "TCP_", 4) == 0 || strncmp(name, "IB_", 3) == 0)
        rlx_ucp.config_modify(config, strchr(name, '_') + 1, value);
}

static void suggest_seconds(ucp_config_t *config, const char *name, double seconds)
{
    char value[16];
    snprintf(value, sizeof value, "%.0fs", ceil(fmin(seconds, LONGEST_PAUSE)));
    suggest(config, name, value);
}

/* With handling of a peer's failure, zero-copy needs memory invalidation, which only mlx5 has. */
double rlx_ucx_rendezvous_bytes(void)
{
    const char *users = users_value("RNDV_THRESH"), *inter = users ? strstr(users, "inter:") : NULL;
    char *unit = NULL;
    const double number = users ? strtod(inter ? inter + strlen("inter:") : users, &unit) : 0;
    if (users && unit != users && strncasecmp(unit, "auto", 4) != 0) {
        const char *units = "kmg", *found = *unit ? strchr(units, *unit | ' ') : NULL;
        return fmax(1, ldexp(number, found ? 10 * (int)(found - units + 1) : 0));
    }
    rlx_net_devices ports;
    rlx_rdma_list_ports(&ports, NULL);
    return ports.count && rlx_rdma_port_is_mlx5(ports.names) ? ZERO_COPY_THRESHOLD : COPY_THRESHOLD;
}

static void add_device(char *list, const char *name)
{
    const size_t used = strlen(list), length = strlen(name);
    for (const char *at = list; *at; at += strcspn(at, ","), at += *at == ',')
        if (strcspn(at, ",") == length && strncmp(at, name, length) == 0)
            return;
    snprintf(list + used, RLX_UCX_DEVICES_BYTES - used, "%s%s", used ? "," : "", name);
}

/* UCX picks among interfaces without trying them, so it gets those for a node's containers only if
 * there are no others. It cannot use a link-local address. */
static rlxResult_t list_interfaces(const rlxNetSetup_t *setup, char *list)
{
    rlx_net_devices names;
    rlx_address address;
    rlx_interfaces all;
    RLX_TRY(rlx_net_list_interfaces(setup->interfaces, &address, &names));
    rlx_interfaces_read(&all);
    for (int pass = 0; pass < 2 && !*list; pass++) {
        for (int i = 0; i < names.count; i++) {
            const rlx_interface *one = rlx_interfaces_find(&all, &address.endpoints[i]);
            const bool is_good = one && !one->is_inner && !rlx_endpoint_is_link_local(&one->at);
            if (pass || (is_good && (!setup->nearInterface ||
                                     rlx_net_device_is(&names.names[i], setup->nearInterface))))
                add_device(list, names.names[i].text);
        }
    }
    free(all.at);
    return rlxSuccess;
}

/* Beside RDMA ports, UCX gets no interface: if they do not work, rlx's own TCP takes over. */
static rlxResult_t list_devices(const rlxNetSetup_t *setup, char *list)
{
    const char *users = users_value("NET_DEVICES"), *given = users ? users : setup->nearPorts;
    rlx_net_devices ports;
    snprintf(list, RLX_UCX_DEVICES_BYTES, "%s", given ? given : "");
    if (given)
        return rlxSuccess;
    rlx_rdma_list_ports(&ports, NULL);
    for (int i = 0; i < ports.count; i++)
        add_device(list, ports.names[i].text);
    return ports.count ? rlxSuccess : list_interfaces(setup, list);
}

/* `name` is as UCX prints a resource, which is the only way to ask it. */
static bool has_transport(ucp_context_h context, const char *name)
{
    char *text = NULL;
    size_t bytes;
    FILE *stream = open_memstream(&text, &bytes);
    if (!stream)
        return false;
    rlx_ucp.context_print_info(context, stream);
    fclose(stream);
    const bool found = text && strstr(text, name);
    free(text);
    return found;
}

/* UCX tells where it has registered memory only as it prints a trial allocation. */
bool rlx_ucx_context_reaches_gpu(const rlx_ucx_context *context)
{
    char *text = NULL;
    size_t bytes;
    rlx_net_devices ports;
    FILE *stream =
        has_transport(context->handle, " cuda_copy/") ? open_memstream(&text, &bytes) : NULL;
    if (!stream)
        return false;
    rlx_ucp.mem_print_info("4096,cuda", context->handle, stream);
    fclose(stream);
    RLX_TRACE("UCX says: %s", text ? text : "");
    const char *domains = text ? strstr(text, "registered on:") : NULL;
    bool found = false;
    rlx_rdma_list_ports(&ports, NULL);
    for (int i = 0; domains && i < ports.count; i++) {
        const char *port = ports.names[i].text;
        found |= memmem(domains, strlen(domains), port, strcspn(port, ":")) != NULL;
    }
    free(text);
    return found;
}

static rlxResult_t start(rlx_ucx_context *c)
{
    const ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        .features = UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP,
        .mt_workers_shared = 1,
    };
    ucp_config_t *config;

    RLX_INFO("UCX may use %s", c->devices);
    RLX_TRY(rlx_ucx_check(rlx_ucp.config_read("RLX", NULL, &config), "read its settings"));
    suggest(config, "NET_DEVICES", c->devices);
    /* rlx has its own links inside a node. UCX takes GPU memory only if it has cuda_copy. */
    suggest(config, "TLS", c->has_cuda ? "^sm,self,cuda_ipc,rocm" : "^sm,self,cuda,rocm");
    for (size_t i = 0; i < RLX_COUNT_OF(defaults); i++)
        suggest(config, defaults[i].name, defaults[i].value);

    char number[16];
    snprintf(number, sizeof number, "%.0f", rlx_ucx_rendezvous_bytes());
    suggest(config, "RNDV_THRESH", number);

    /* Over TCP, 1.13 fails an assertion if a peer goes during a zero-copy send to it. Copies in
     * larger segments are as fast. */
    rlx_net_devices ports;
    rlx_rdma_list_ports(&ports, NULL);
    if (!ports.count && strncmp(rlx_ucx_version(), "1.13", 4) == 0) {
        suggest(config, "ZCOPY_THRESH", "inf");
        suggest(config, "TCP_TX_SEG_SIZE", "64k");
    }

    rlx_settings settings;
    if (rlx_settings_load(&settings) == rlxSuccess && settings.gid_index >= 0) {
        snprintf(number, sizeof number, "%d", settings.gid_index);
        suggest(config, "IB_GID_INDEX", number);
    }

    /* UCX would stripe over only two ports. 1.13 has six lanes, and needs some for other things. */
    if (ports.count)
        suggest(config, "MAX_RNDV_RAILS", "4");

    /* The kernel drops an idle connection after nine probes, and an RDMA card gives up after seven
     * retries. UCX has either only a second or two apart, which is too little for an outage. */
    suggest_seconds(config, "TCP_KEEPINTVL", fmax(c->timeout / 4, 2));
    suggest_seconds(config, "RC_TIMEOUT", fmax(c->timeout / 7, 1));

    const ucs_status_t status =
        rlx_ucp.init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &c->handle);
    rlx_ucp.config_release(config);
    c->may_be_silent = status == UCS_OK && has_transport(c->handle, " srd/");
    return rlx_ucx_check(status, "start");
}

static rlxResult_t acquire(const char *devices, const rlxNetSetup_t *setup,
                           rlx_ucx_context **context)
{
    const double timeout = setup->outageSeconds;
    const bool has_cuda = setup->memoryKind == rlxMemDevice;
    rlx_ucx_context *c = contexts;
    while (c &&
           (strcmp(c->devices, devices) != 0 || c->timeout != timeout || c->has_cuda != has_cuda))
        c = c->next;
    if (!c) {
        if (!(c = calloc(1, sizeof *c)))
            return RLX_NO_MEMORY("UCX");
        snprintf(c->devices, sizeof c->devices, "%s", devices);
        c->timeout = timeout;
        c->has_cuda = has_cuda;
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

rlxResult_t rlx_ucx_context_acquire(const rlxNetSetup_t *setup, rlx_ucx_context **context)
{
    char devices[RLX_UCX_DEVICES_BYTES];
    RLX_TRY(list_devices(setup, devices));
    pthread_mutex_lock(&lock);
    const rlxResult_t result = acquire(devices, setup, context);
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
