/* The UCX network: its instances and their registered memory. */
#include "transport/net/ucx/ucx.h"

#include "base/clock.h"
#include "base/error.h"
#include "transport/net/registry.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/timerfd.h>
#include <unistd.h>

/* A forced close needs nothing from the peer, so this is only a guard. */
#define SECONDS_TO_FORCE 2

#define SECONDS_TO_NAP 1e-3

static rlxResult_t ucx_progress(void *net, int *moved)
{
    rlx_ucx *ucx = net;
    if (!rlx_ucx_enter(&ucx->log)) {
        rlx_ucx_leave();
        return rlxSuccess;
    }
    if (ucx->nretrying)
        rlx_ucx_retry(ucx);
    ucx->idle = !rlx_ucp.worker_progress(ucx->worker) && !ucx->changed;
    if (ucx->changed)
        rlx_ucx_handle_changes(ucx);
    rlx_ucx_leave();
    if (!ucx->idle)
        *moved = 1;
    return ucx->starved ? RLX_NO_MEMORY("a UCX transfer") : rlxSuccess;
}

static int ucx_arm(void *net)
{
    rlx_ucx *ucx = net;
    const bool armed =
        rlx_ucx_enter(&ucx->log) && ucx->idle && rlx_ucp.worker_arm(ucx->worker) == UCS_OK;
    rlx_ucx_leave();
    if (!armed || ucx->timer < 0)
        return armed ? ucx->events : -1;
    const struct itimerspec nap = {.it_value = rlx_timespec(SECONDS_TO_NAP)};
    timerfd_settime(ucx->timer, 0, &nap, NULL);
    return ucx->timer;
}

static rlxResult_t ucx_connect(void *net, int rank, const void *address, size_t address_bytes)
{
    (void)address_bytes;
    rlx_ucx *ucx = net;
    rlx_ucx_peer *peer = rlx_ucx_find_peer(ucx, rank);
    if (!peer)
        return RLX_NO_MEMORY("a UCX connection");
    peer->address = address;
    if (rlx_ucx_enter(&ucx->log))
        rlx_ucx_connect(peer);
    rlx_ucx_leave();
    return rlxSuccess;
}

static rlxResult_t map(rlx_ucx *ucx, rlxMemKind_t kind, void *data, size_t bytes, size_t *key_bytes)
{
    const ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = data,
        .length = bytes,
        .memory_type = kind == rlxMemDevice ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST,
    };
    ucp_mem_h memory;
    void *key;

    if (!RLX_RESERVE(ucx->regions, 1))
        return RLX_NO_MEMORY("a UCX region");
    RLX_TRY(
        rlx_ucx_check(rlx_ucp.mem_map(ucx->context->handle, &params, &memory), "register memory"));
    const ucs_status_t status = rlx_ucp.rkey_pack(ucx->context->handle, memory, &key, key_bytes);
    ucx->regions.at[ucx->regions.count++] = (rlx_ucx_region){memory, status ? NULL : key};
    return rlx_ucx_check(status, "make a key for memory");
}

static rlxResult_t ucx_register(void *net, void *data, size_t bytes, void **region,
                                const void **key, size_t *key_bytes)
{
    rlx_ucx *ucx = net;
    rlx_ucx_enter(&ucx->log);
    const rlxResult_t result = map(ucx, rlxMemHost, data, bytes, key_bytes);
    rlx_ucx_leave();
    RLX_TRY(result);
    *region = ucx->regions.at[ucx->regions.count - 1].memory;
    *key = ucx->regions.at[ucx->regions.count - 1].key;
    return rlxSuccess;
}

rlxResult_t rlx_ucx_register_kind(void *net, rlxMemKind_t kind, void *data, size_t bytes,
                                  void **region)
{
    rlx_ucx *ucx = net;
    size_t key_bytes;
    if (kind == rlxMemDevice && ucx->device_memory)
        return RLX_FAIL(rlxInternalError, "a UCX instance takes one region of GPU memory");
    rlx_ucx_enter(&ucx->log);
    const rlxResult_t result = map(ucx, kind, data, bytes, &key_bytes);
    rlx_ucx_leave();
    RLX_TRY(result);
    *region = ucx->regions.at[ucx->regions.count - 1].memory;
    if (kind == rlxMemDevice)
        ucx->device_memory = *region;
    return rlxSuccess;
}

static rlxResult_t ucx_register_kind(void *net, rlxMemKind_t kind, void *data, size_t bytes,
                                     void **region)
{
    rlx_ucx *ucx = net;
    ucx->log.expected = true;
    rlx_ucx_enter(&ucx->log);
    const bool reaches = kind == rlxMemHost || rlx_ucx_context_reaches_gpu(ucx->context);
    rlx_ucx_leave();
    ucx->log = (rlx_ucx_log){0};
    if (!reaches)
        return RLX_FAIL(
            rlxUnsupported,
            "UCX registers GPU memory with no RDMA adapter, which takes its CUDA module, "
            "and nvidia_peermem or dma-buf");
    return rlx_ucx_register_kind(net, kind, data, bytes, region);
}

static rlxResult_t ucx_import(void *net, int rank, const void *key, size_t key_bytes, void **remote)
{
    (void)rank;
    rlx_ucx *ucx = net;
    rlx_ucx_key *copy = calloc(1, sizeof *copy + key_bytes);
    if (!copy || !RLX_PUSH(ucx->remotes, copy)) {
        free(copy);
        return RLX_NO_MEMORY("a UCX key");
    }
    memcpy(copy->packed, key, key_bytes);
    *remote = copy;
    return rlxSuccess;
}

static void on_closing_request(void *request, ucs_status_t status, void *net)
{
    (void)status;
    ((rlx_ucx *)net)->closing_requests--;
    rlx_ucp.request_free(request);
}

/* A graceful close would hang on a frozen peer, and cannot be turned into a forced one.
 *
 * An endpoint that is not ready goes with the worker. If it went first, the worker would answer
 * the peer's wire-up from a second one, and over verbs UCX 1.13 would end the peer's process. */
static void end_endpoints(rlx_ucx *ucx, bool force, double seconds)
{
    const rlxNetSetup_t *setup = ucx->setup;
    const ucp_request_param_t param = {
        .op_attr_mask =
            UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS,
        .flags = force ? UCP_EP_CLOSE_FLAG_FORCE : 0,
        .cb.send = on_closing_request,
        .user_data = ucx,
    };
    for (int rank = 0; rank < setup->nranks; rank++) {
        const rlx_ucx_peer *peer = ucx->peers[rank];
        if (!peer || !peer->ready || (!force && (!peer->unflushed || peer->status != UCS_OK)))
            continue;
        ucs_status_ptr_t request =
            (force ? rlx_ucp.ep_close_nbx : rlx_ucp.ep_flush_nbx)(peer->endpoint, &param);
        ucx->closing_requests += UCS_PTR_IS_PTR(request);
    }
    const double deadline = rlx_now() + seconds;
    while (ucx->closing_requests > 0 && rlx_now() < deadline &&
           (force || !setup->abandoned || !setup->abandoned(setup->user)))
        if (!rlx_ucp.worker_progress(ucx->worker))
            rlx_sleep(100e-6);
}

/* Over TCP, UCX 1.13 says goodbye on each connection, and spins for as long as one is full, as it
 * is after a cut. This shuts those, which it finds in the worker's nested epoll sets. */
static void shut_full_sockets(int fd) /* NOLINT(misc-no-recursion) */
{
    static const char member[] = "tfd:";
    char text[256];
    struct pollfd room = {fd, .events = POLLOUT};
    struct tcp_info info;
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0) {
        if (info.tcpi_state != TCP_LISTEN && poll(&room, 1, 0) == 0)
            shutdown(fd, SHUT_RDWR);
        return;
    }
    snprintf(text, sizeof text, "/proc/self/fdinfo/%d", fd);
    FILE *file = fopen(text, "re");
    while (file && fgets(text, sizeof text, file))
        if (strncmp(text, member, strlen(member)) == 0)
            shut_full_sockets((int)strtol(text + strlen(member), NULL, 10));
    if (file)
        fclose(file);
}

static void stop_worker(rlx_ucx *ucx, double seconds)
{
    ucx->closing = true;
    if (seconds > 0)
        end_endpoints(ucx, false, seconds);
    /* UCX wants a key destroyed before its endpoint. */
    for (size_t i = 0; i < ucx->remotes.count; i++) {
        if (ucx->remotes.at[i]->unpacked)
            rlx_ucp.rkey_destroy(ucx->remotes.at[i]->unpacked);
        free(ucx->remotes.at[i]);
    }
    /* UCX 1.13 can end the process if it makes progress while it drops unfinished transfers. */
    const bool hurry =
        (seconds == 0 || ucx->closing_requests) && strncmp(rlx_ucx_version(), "1.13", 4) == 0;
    int events;
    if (hurry && rlx_ucp.worker_get_efd(ucx->worker, &events) == UCS_OK)
        shut_full_sockets(events);
    end_endpoints(ucx, true, hurry ? 0 : SECONDS_TO_FORCE);
    /* A forced close leaves tasks, one after another, that progress does not count. UCX 1.22 can
     * corrupt the heap if the worker goes first. */
    for (int i = 0; i < 16 && !hurry; i++)
        rlx_ucp.worker_progress(ucx->worker);
    if (ucx->address)
        rlx_ucp.worker_release_address(ucx->worker, ucx->address);
    rlx_ucp.worker_destroy(ucx->worker);
}

static void ucx_close(void *net, double seconds)
{
    rlx_ucx *ucx = net;
    ucx->log.expected = true; /* of the transfers that are dropped */
    if (!rlx_ucx_enter(&ucx->log)) {
        rlx_ucx_leave();
        return;
    }
    if (ucx->worker)
        stop_worker(ucx, seconds);
    for (size_t i = 0; i < ucx->regions.count; i++) {
        if (ucx->regions.at[i].key)
            rlx_ucp.rkey_buffer_release(ucx->regions.at[i].key);
        rlx_ucp.mem_unmap(ucx->context->handle, ucx->regions.at[i].memory);
    }
    if (ucx->context)
        rlx_ucx_context_release(ucx->context);
    rlx_ucx_leave();

    for (int rank = 0; ucx->peers && rank < ucx->setup->nranks; rank++) {
        if (ucx->peers[rank]) {
            free(ucx->peers[rank]->introduction);
            free(ucx->peers[rank]->serials_in.early.at);
        }
        free(ucx->peers[rank]);
    }
    for (size_t i = 0; i < ucx->transfers.count; i++)
        free(ucx->transfers.at[i]);
    if (ucx->timer >= 0)
        close(ucx->timer);
    free(ucx->transfers.at);
    free(ucx->regions.at);
    free(ucx->remotes.at);
    free(ucx->peers);
    free(ucx);
}

static rlxResult_t start_worker(rlx_ucx *ucx)
{
    const ucp_worker_params_t params = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_FLAGS,
        .thread_mode = UCS_THREAD_MODE_SERIALIZED,
        /* A rendezvous from a peer that has no endpoint here ends only with the worker. */
        .flags = UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK,
    };
    const ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = rlx_ucx_on_message,
        .arg = ucx,
    };
    ucp_worker_h worker;

    if (!(ucx->peers = calloc(ucx->setup->nranks, sizeof(rlx_ucx_peer *))))
        return RLX_NO_MEMORY("the UCX network");
    RLX_TRY(rlx_ucx_context_acquire(ucx->setup, &ucx->context));
    if (ucx->context->may_be_silent &&
        (ucx->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)) < 0)
        return RLX_FAIL_ERRNO(errno, "cannot make a timer for UCX");
    RLX_TRY(rlx_ucx_check(rlx_ucp.worker_create(ucx->context->handle, &params, &worker),
                          "make a worker"));
    ucx->worker = worker;
    RLX_TRY(rlx_ucx_check(rlx_ucp.worker_set_am_recv_handler(worker, &handler), "take messages"));
    RLX_TRY(rlx_ucx_check(rlx_ucp.worker_get_efd(worker, &ucx->events), "wake a thread"));
    return rlx_ucx_check(rlx_ucp.worker_get_address(worker, &ucx->address, &ucx->address_bytes),
                         "give its address");
}

static rlxResult_t ucx_open(void *context, const rlxNetSetup_t *setup, void **net,
                            const void **address, size_t *address_bytes)
{
    (void)context;
    rlx_ucx *ucx = calloc(1, sizeof *ucx);
    if (!ucx)
        return RLX_NO_MEMORY("the UCX network");
    ucx->setup = setup;
    ucx->timer = -1;

    rlx_ucx_enter(&ucx->log);
    const rlxResult_t result = start_worker(ucx);
    rlx_ucx_leave();
    if (result != rlxSuccess) {
        ucx_close(ucx, 0);
        return result;
    }
    *net = ucx;
    *address = ucx->address;
    *address_bytes = ucx->address_bytes;
    return rlxSuccess;
}

rlx_loaded_net rlx_net_load_ucx(void)
{
    static const rlxNet_t net = {
        .size = sizeof net,
        .name = "ucx",
        .open = ucx_open,
        .connect = ucx_connect,
        .registerMemory = ucx_register,
        .send = rlx_ucx_send,
        .progress = ucx_progress,
        .close = ucx_close,
        .arm = ucx_arm,
        .importKey = ucx_import,
        .put = rlx_ucx_put,
        .get = rlx_ucx_get,
        .flush = rlx_ucx_flush,
        .registerMemoryOfKind = ucx_register_kind,
    };
    const char *why = rlx_ucx_load();
    return (rlx_loaded_net){why ? NULL : &net, rlx_ucx_version(), why};
}
