#include "transport/gpu/exports.h"

#include "base/clock.h"
#include "base/log.h"
#include "device/multicast.h"

#include <sched.h>
#include <string.h>
#include <unistd.h>

/* How often the service thread looks for memory that has been freed, and for graphs that have gone;
 * and how often for a moment without launches, while something waits for one. */
#define CHECK_SECONDS 0.25
#define RETRY_SECONDS 0.01

/* The exports that one graph holds. The list is complete before the graph can be launched. */
typedef struct rlx_graph_exports {
    atomic_int holders; /* the exports and the graph */
    rlx_gpu_exports *owner;
    cuuint64_t capture;
    RLX_VECTOR(rlx_export *) held;
    _Atomic uint64_t replays, checked;
    struct rlx_graph_exports *next;
} rlx_graph_exports;

static CUcontext context_of(const rlx_gpu_exports *x)
{
    return x->peers->infos[x->peers->node->local_rank].context;
}

static rlx_export_row *row_at(const rlx_gpu_exports *x, uint32_t row)
{
    return (rlx_export_row *)x->table.host + row;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the builtin writes it */
static void store(uint64_t *word, uint64_t value)
{
    __atomic_store_n(word, value, __ATOMIC_SEQ_CST);
}

static void revoke_export(rlx_gpu_exports *x, rlx_export *e)
{
    atomic_store(&e->is_revoked, true);
    for (int rank = 0; rank < RLX_MAX_CLIQUE; rank++)
        store(&row_at(x, e->row)->to_peers[rank], 0);
}

/* Revokes an export if the memory under these of its bytes has been freed. */
static bool check(rlx_gpu_exports *x, rlx_export *e, uint64_t at, uint64_t bytes)
{
    if (!atomic_load(&e->is_revoked) && !rlx_extent_is_current(&e->extent, at, bytes))
        revoke_export(x, e);
    return !atomic_load(&e->is_revoked);
}

void rlx_gpu_exports_set_multicast(rlx_gpu_exports *exports, uint32_t row, uint64_t at,
                                   const rlx_resource *object, uint64_t number)
{
    store(&row_at(exports, row)->to_multicast, rlx_distance(at, object->device));
    store(&row_at(exports, row)->to_place, rlx_distance(at, rlx_multicast_place(number)));
}

static rlx_import_request make_request(const rlx_gpu_exports *x, rlx_import_request_kind kind,
                                       const rlx_export *e)
{
    return rlx_import_request_make(kind, x->peers->node->local_rank, e ? e->number : 0,
                                   e ? e->extent.bytes : 0);
}

/* A bit for each local rank. */
static unsigned other_processes(const rlx_gpu_exports *x)
{
    unsigned ranks = 0;
    for (int rank = 0; rank < x->peers->node->nlocal; rank++)
        ranks |= (unsigned)!x->peers->node->same_process[rank] << rank;
    return ranks;
}

/* Local rank 0 forgets an offer then. */
static void ask_to_unmap(rlx_gpu_exports *x, const rlx_export *e)
{
    const rlx_import_request request = make_request(x, RLX_IMPORT_UNMAP, e);
    rlx_service_ask(&x->service, other_processes(x) | x->has_multicast, &request, -1, NULL);
}

/* On the service thread */

/* The caller holds the lock. */
static void check_graphs(rlx_gpu_exports *x)
{
    for (rlx_graph_exports **link = &x->graphs, *g; (g = *link);) {
        const uint64_t replays = atomic_load(&g->replays);
        const bool is_gone = atomic_load(&g->holders) == 1;
        for (size_t i = 0; (is_gone || replays > g->checked) && i < g->held.count; i++) {
            check(x, g->held.at[i], 0, UINT64_MAX);
            g->held.at[i]->graphs -= is_gone;
        }
        atomic_store(&g->checked, replays);
        *link = is_gone ? g->next : g;
        link = is_gone ? link : &g->next;
        if (is_gone) {
            free((void *)g->held.at);
            rlx_holders_drop(g);
        }
    }
}

/* Without graph mixing, nothing tells of a replay. So only a registration vouches for the memory,
 * and a graph keeps it mapped. Returns whether the peers are to unmap it. The caller holds the
 * lock. */
static bool is_unwanted(rlx_gpu_exports *x, rlx_export *e, bool checks)
{
    const bool sees_replays = x->order->mixes_graphs;
    if (checks)
        check(x, e, 0, UINT64_MAX);
    if (!e->registrations && !(e->graphs && sees_replays))
        revoke_export(x, e);
    return atomic_load(&e->is_revoked) && !e->is_unmapped && (sees_replays || !e->graphs);
}

static void free_export(rlx_gpu_exports *x, rlx_export *e)
{
    x->by_row[e->row - RLX_FIRST_EXPORT_ROW] = NULL;
    while (x->rows_used && !x->by_row[x->rows_used - 1])
        x->rows_used--;
    store(&row_at(x, e->row)->to_multicast, 0);
    store(&row_at(x, e->row)->to_place, 0);
    rlx_extent_free(&e->extent);
    free(e);
}

/* Returns the seconds until it is due again. */
static double retire_exports(rlx_gpu_exports *x)
{
    const bool checks = rlx_now() >= x->next_check;
    bool waits = false;
    if (checks)
        x->next_check = rlx_now() + CHECK_SECONDS;
    pthread_mutex_lock(&x->lock);
    check_graphs(x);
    for (unsigned i = 0; i < x->rows_used; i++) {
        rlx_export *e = x->by_row[i];
        const bool unwanted = e && is_unwanted(x, e, checks);
        if (unwanted && rlx_launches_have_ended(&x->order->launches)) {
            e->is_unmapped = true;
            pthread_mutex_unlock(&x->lock);
            ask_to_unmap(x, e);
            rlx_gpu_imports_drop(&x->imports, e->multicast);
            e->multicast = NULL;
            pthread_mutex_lock(&x->lock);
        }
        waits |= unwanted && !e->is_unmapped;
        if (e && e->is_unmapped && !e->registrations && !e->graphs)
            free_export(x, e);
    }
    const bool has_any = x->rows_used || x->graphs;
    pthread_mutex_unlock(&x->lock);
    return waits ? RETRY_SECONDS : has_any ? CHECK_SECONDS : INFINITY;
}

static double tidy(rlx_gpu_exports *x)
{
    const double seconds = retire_exports(x);
    return rlx_gpu_imports_release(&x->imports) ? seconds : RETRY_SECONDS;
}

static double tick(void *exports)
{
    if (!rlx_driver_begin_background(context_of(exports)))
        return INFINITY;
    const double seconds = tidy(exports);
    rlx_driver_end_background();
    return seconds;
}

static uint64_t serve_multicast(rlx_gpu_exports *x, const rlx_import_request *request, int fd)
{
    rlx_export *e = NULL;
    pthread_mutex_lock(&x->lock);
    for (unsigned i = 0; i < x->rows_used; i++)
        if (x->by_row[i] && x->by_row[i]->number == request->members[x->peers->node->local_rank])
            e = x->by_row[i];
    pthread_mutex_unlock(&x->lock);
    if (!e || !check(x, e, 0, UINT64_MAX))
        return false;
    if (request->kind == RLX_IMPORT_JOIN)
        return rlx_multicast_join(fd, e->extent.bytes, &e->multicast) == rlxSuccess;
    if (!e->multicast || rlx_multicast_bind(e->multicast, &e->extent) != rlxSuccess)
        return false;
    rlx_gpu_exports_set_multicast(x, e->row, e->extent.address, e->multicast,
                                  RLX_FIRST_EXPORT_ROW + request->number);
    return true;
}

static uint64_t serve(void *exports, const void *bytes, int fd)
{
    rlx_gpu_exports *x = exports;
    const rlx_import_request *request = bytes;
    uint64_t answer = true;
    if (!rlx_driver_begin_background(context_of(x)))
        return false;
    if (request->kind == RLX_IMPORT_TIDY)
        tidy(x);
    else if (request->kind == RLX_IMPORT_JOIN || request->kind == RLX_IMPORT_BIND)
        answer = serve_multicast(x, request, fd);
    else
        answer = rlx_gpu_imports_serve(&x->imports, &x->service, request, fd);
    rlx_driver_end_background();
    return answer;
}

/* On the program's threads */

/* `addresses` gets the extent's, by local rank. */
static bool map_everywhere(rlx_gpu_exports *x, const rlx_export *e, uint64_t *addresses)
{
    const unsigned others = other_processes(x);
    rlx_import_request request = make_request(x, RLX_IMPORT_MAP, e);
    bool is_mapped = true;
    for (int rank = 0; rank < x->peers->node->nlocal; rank++) {
        addresses[rank] = e->extent.address;
        if (!(others >> rank & 1) && x->peers->mappable[rank])
            is_mapped &= rlx_extent_grant(&e->extent, x->peers->infos[rank].device);
    }
    for (size_t i = 0; is_mapped && others && i < e->extent.pieces.count; i++) {
        int fd;
        is_mapped = rlx_extent_export(&e->extent, i, &request.piece, &fd) &&
                    rlx_service_ask(&x->service, others, &request, fd, addresses);
        if (fd >= 0)
            close(fd);
    }
    return is_mapped;
}

/* An export that fails keeps its empty row, so that it is not tried again. The caller holds it. */
static void publish(rlx_gpu_exports *x, rlx_export *e)
{
    const rlx_node *node = x->peers->node;
    const rlx_import_request offer = make_request(x, RLX_IMPORT_OFFER, e);
    uint64_t addresses[RLX_MAX_CLIQUE];
    const bool is_mapped = map_everywhere(x, e, addresses);
    RLX_INFO("rank %d %s its %llu bytes at %#llx with its peers", node->team->rank,
             is_mapped ? "shares" : "cannot share", (unsigned long long)e->extent.bytes,
             (unsigned long long)e->extent.address);

    pthread_mutex_lock(&x->lock);
    for (int rank = 0; is_mapped && !atomic_load(&e->is_revoked) && rank < node->nlocal; rank++)
        store(&row_at(x, e->row)->to_peers[rank], rlx_distance(e->extent.address, addresses[rank]));
    pthread_mutex_unlock(&x->lock);
    if (is_mapped && x->has_multicast && e->extent.handle_type)
        rlx_service_ask(&x->service, 1, &offer, -1, addresses);
    rlx_service_wake(&x->service);
}

/* This function, add() and hold_for_graph() need the lock. */
static rlx_export *look_up(rlx_gpu_exports *x, uint64_t at, uint64_t bytes, bool is_registered)
{
    for (unsigned i = 0; i < x->rows_used; i++) {
        rlx_export *e = x->by_row[i];
        if (e && (e->registrations || !is_registered) && e->extent.address <= at &&
            at + bytes <= e->extent.address + e->extent.bytes && check(x, e, at, bytes))
            return e;
    }
    return NULL;
}

static rlx_export *add(rlx_gpu_exports *x, uint64_t at, uint64_t bytes)
{
    unsigned i = 0;
    while (i < RLX_MAX_EXPORTS && x->by_row[i])
        i++;
    rlx_export *e = i < RLX_MAX_EXPORTS ? calloc(1, sizeof *e) : NULL;
    if (!e || !rlx_extent_find(&e->extent, at, bytes)) {
        free(e);
        return NULL;
    }
    e->number = ++x->made;
    e->row = RLX_FIRST_EXPORT_ROW + i;
    x->rows_used = rlx_max(x->rows_used, i + 1);
    return x->by_row[i] = e;
}

/* A host node, ahead of a graph's calls. The program may have freed a buffer since the capture, and
 * got other memory at its address. A host function may not ask CUDA, so the service thread does. */
static void CUDA_CB check_replay(void *graph_exports)
{
    rlx_graph_exports *g = graph_exports;
    const uint64_t replay = atomic_fetch_add(&g->replays, 1) + 1;
    const double began = rlx_now();
    rlx_service_wake(&g->owner->service);
    while (atomic_load(&g->checked) < replay && rlx_now() < began + RLX_SERVICE_SECONDS) {
        if (rlx_now() < began + 1e-3)
            sched_yield();
        else
            rlx_sleep(1e-4);
    }
    for (size_t i = 0; atomic_load(&g->checked) < replay && i < g->held.count; i++)
        revoke_export(g->owner, g->held.at[i]);
}

/* The node depends on nothing, so it runs beside whatever the graph does before the call. */
static bool add_check(rlx_graph_exports *g, CUgraph graph, CUstream stream)
{
    CUgraphNode node;
    return rlx_cu.GraphAddHostNode(&node, graph, NULL, 0,
                                   &(CUDA_HOST_NODE_PARAMS){check_replay, g}) == CUDA_SUCCESS &&
           rlx_cu.StreamUpdateCaptureDependencies(
               stream, &node, 1, CU_STREAM_ADD_CAPTURE_DEPENDENCIES) == CUDA_SUCCESS;
}

static bool hold_for_graph(rlx_gpu_exports *x, rlx_export *e, rlx_capture capture, CUstream stream)
{
    rlx_graph_exports *g = x->graphs;
    while (g && g->capture != capture.number)
        g = g->next;
    if (!g) {
        if (!(g = malloc(sizeof *g)))
            return false;
        *g = (rlx_graph_exports){1, x, .next = x->graphs};
        x->graphs = g;
        if (rlx_holders_add_graph(&g->holders, capture.graph) != rlxSuccess ||
            (x->order->mixes_graphs && !add_check(g, capture.graph, stream)))
            return false;
        g->capture = capture.number;
    }
    for (size_t i = 0; i < g->held.count; i++)
        if (g->held.at[i] == e)
            return true;
    if (!RLX_PUSH(g->held, e))
        return false;
    e->graphs++;
    return true;
}

uint32_t rlx_gpu_exports_find(rlx_gpu_exports *exports, uint64_t at, uint64_t bytes,
                              rlx_capture capture, CUstream stream)
{
    const bool takes_any = capture.graph && exports->order->mixes_graphs;
    if (capture.graph && rlx_driver_begin_setup(context_of(exports)) != rlxSuccess)
        return 0;
    pthread_mutex_lock(&exports->lock);
    rlx_export *e = look_up(exports, at, bytes, !takes_any);
    const bool is_new = !e && takes_any && (e = add(exports, at, bytes));
    const uint32_t row =
        e && (!capture.graph || hold_for_graph(exports, e, capture, stream)) ? e->row : 0;
    pthread_mutex_unlock(&exports->lock);
    if (row && is_new)
        publish(exports, e);
    if (capture.graph)
        rlx_driver_end_setup(rlxSuccess);
    return row;
}

rlx_export *rlx_gpu_exports_register(rlx_gpu_exports *exports, uint64_t at, uint64_t bytes)
{
    if (rlx_driver_begin_setup(context_of(exports)) != rlxSuccess)
        return NULL;
    pthread_mutex_lock(&exports->lock);
    rlx_export *e = look_up(exports, at, bytes, false);
    const bool is_new = !e && (e = add(exports, at, bytes));
    if (e)
        e->registrations++;
    pthread_mutex_unlock(&exports->lock);
    if (is_new)
        publish(exports, e);
    rlx_driver_end_setup(rlxSuccess);
    return e;
}

/* CUDA wants mappings closed before their memory is freed, which the program may do next. So this
 * waits while this rank's thread sends the requests, and then while the peers' threads act. */
void rlx_gpu_exports_deregister(rlx_gpu_exports *exports, rlx_export *exported)
{
    const rlx_import_request request = make_request(exports, RLX_IMPORT_TIDY, NULL);
    uint64_t answers[RLX_MAX_CLIQUE];
    pthread_mutex_lock(&exports->lock);
    const bool is_last = --exported->registrations == 0;
    if (is_last)
        is_unwanted(exports, exported, false);
    pthread_mutex_unlock(&exports->lock);
    if (is_last && rlx_service_ask(&exports->service, 1U << exports->peers->node->local_rank,
                                   &request, -1, answers))
        rlx_service_ask(&exports->service, other_processes(exports), &request, -1, answers);
}

rlxResult_t rlx_gpu_exports_open(rlx_gpu_exports *exports, const rlx_gpu_peers *peers,
                                 const rlx_order *order, bool has_multicast)
{
    const rlx_node *node = peers->node;
    const size_t bytes = (RLX_FIRST_EXPORT_ROW + RLX_MAX_EXPORTS) * sizeof(rlx_export_row);
    exports->peers = peers;
    exports->order = order;
    exports->has_multicast = has_multicast;
    RLX_TRY(rlx_bootstrap_agree(
        node->bootstrap, "pinning host memory",
        rlx_pinned_open_private(&exports->table, bytes, &node->team->placement)));
    return rlx_service_open(&exports->service, node,
                            (rlx_service_hooks){serve, tick, exports, sizeof(rlx_import_request)});
}

void rlx_gpu_exports_close(rlx_gpu_exports *exports)
{
    rlx_service_stop(&exports->service);
    for (rlx_graph_exports *g; (g = exports->graphs);) {
        exports->graphs = g->next;
        free((void *)g->held.at);
        rlx_holders_drop(g);
    }
    while (exports->rows_used) {
        rlx_export *e = exports->by_row[exports->rows_used - 1];
        revoke_export(exports, e);
        if (!e->is_unmapped)
            ask_to_unmap(exports, e);
        rlx_resource_defer_release(e->multicast);
        free_export(exports, e);
    }
    rlx_service_close(&exports->service);
    rlx_gpu_imports_close(&exports->imports);
    rlx_pinned_close(&exports->table);
}
