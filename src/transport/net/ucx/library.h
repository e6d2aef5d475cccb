/* UCX's functions, found at run time, and its contexts. The UCX network calls these on any thread,
 * and a private lock guards the list of contexts. UCX's exported data changes size between
 * versions, and its inline functions would link it, so neither is used. */
#pragma once

#include "base/settings.h"
#include "base/util.h"

#include <rlx/net.h>
#include <ucp/api/ucp.h>

/* clang-format off */
#define RLX_UCP_FUNCTIONS(X) \
    X(get_version) X(config_read) X(config_modify) X(config_release) X(init_version) X(cleanup) \
    X(worker_create) X(worker_destroy) X(worker_get_address) X(worker_release_address) \
    X(worker_set_am_recv_handler) X(worker_progress) X(worker_get_efd) X(worker_arm) \
    X(ep_create) X(ep_close_nbx) X(ep_flush_nbx) X(am_send_nbx) X(am_recv_data_nbx) \
    X(mem_map) X(mem_unmap) X(rkey_pack) X(rkey_buffer_release) X(ep_rkey_unpack) X(rkey_destroy) \
    X(put_nbx) X(get_nbx) X(request_free) X(context_print_info) X(mem_print_info)
/* clang-format on */

typedef struct {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): a member's name */
#define RLX_UCP_MEMBER(name) __typeof__(ucp_##name) *name;
    RLX_UCP_FUNCTIONS(RLX_UCP_MEMBER)
    __typeof__(ucs_status_string) *status_string;
} rlx_ucp_functions;

extern rlx_ucp_functions rlx_ucp;

/* Returns NULL, or the cause and the cure. */
const char *rlx_ucx_load(void);

/* The version that was loaded, or "". */
const char *rlx_ucx_version(void);

/* UCX gives the details of a failure only to its log, which goes to stdout. Between these two
 * calls, what it logs on this thread goes to rlx's log, and the last error to `log`. */
typedef struct {
    char text[200];
    bool expected; /* even warnings are worth no more than a line of info */
} rlx_ucx_log;

extern RLX_THREAD_LOCAL rlx_ucx_log *rlx_ucx_thread_log;

/* These also do what those of exit_guard.h do. */
bool rlx_ucx_enter(rlx_ucx_log *log);
void rlx_ucx_leave(void);

/* Only between those two calls: returns the status in words with the last logged error, and clears
 * that. */
typedef struct {
    char text[sizeof(rlx_ucx_log) + 64];
} rlx_ucx_description;

rlx_ucx_description rlx_ucx_describe(ucs_status_t status);

/* Reports "UCX cannot `what`" unless `status` is UCS_OK. */
rlxResult_t rlx_ucx_check(ucs_status_t status, const char *what);

#define RLX_UCX_DEVICES_BYTES 2048

/* A context opens all of its devices, so instances with the same settings share it. */
typedef struct rlx_ucx_context {
    struct rlx_ucx_context *next;
    ucp_context_h handle;
    int users;
    double timeout;
    bool has_cuda;
    bool may_be_silent; /* it has a transport whose messages wake no thread, as EFA's srd */
    char devices[RLX_UCX_DEVICES_BYTES]; /* those that it may use */
} rlx_ucx_context;

rlxResult_t rlx_ucx_context_acquire(const rlxNetSetup_t *setup, rlx_ucx_context **context);
void rlx_ucx_context_release(rlx_ucx_context *context);

/* Whether one of its RDMA adapters registers GPU memory. The GPU's context is current. */
bool rlx_ucx_context_reaches_gpu(const rlx_ucx_context *context);
