#include "transport/gpu/imports.h"

#include "base/log.h"
#include "device/multicast.h"

#include <string.h>
#include <unistd.h>

/* An object's number has to fit rlx_multicast_place(). */
#define MOST_OBJECTS (1 << 23)

rlx_import_request rlx_import_request_make(rlx_import_request_kind kind, int from, uint64_t number,
                                           uint64_t bytes)
{
    rlx_import_request request;
    memset(&request, 0, sizeof request); /* its padding is sent too */
    request.kind = kind;
    request.from = from;
    request.number = number;
    request.bytes = bytes;
    return request;
}

static uint64_t id_of(const rlx_import_request *request)
{
    return request->number * RLX_MAX_CLIQUE + request->from;
}

/* Returns the count if there is none. */
static size_t find(const rlx_gpu_imports *imports, const rlx_import_request *request)
{
    size_t i = 0;
    while (i < imports->mapped.count && imports->mapped.at[i]->id != id_of(request))
        i++;
    return i;
}

static uint64_t map(rlx_gpu_imports *imports, const rlx_import_request *request, int fd)
{
    const size_t i = find(imports, request);
    if (i == imports->mapped.count) {
        rlx_import *made = calloc(1, sizeof *made);
        if (!made || rlx_context_get_current(&made->resource.context) != rlxSuccess ||
            !RLX_PUSH(imports->mapped, made)) {
            free(made);
            return 0;
        }
        made->resource.release = rlx_import_close;
        made->id = id_of(request);
    }
    rlx_import *import = imports->mapped.at[i];
    return rlx_import_add(import, &request->piece, fd) ? import->resource.device : 0;
}

static void withdraw_offer(rlx_gpu_imports *imports, int from, uint64_t number)
{
    size_t kept = 0;
    for (size_t i = 0; i < imports->offers.count; i++)
        if (imports->offers.at[i].from != from || imports->offers.at[i].number != number)
            imports->offers.at[kept++] = imports->offers.at[i];
    imports->offers.count = kept;
}

static void unmap(rlx_gpu_imports *imports, const rlx_import_request *request)
{
    const size_t i = find(imports, request);
    withdraw_offer(imports, request->from, request->number);
    if (i == imports->mapped.count)
        return;
    rlx_gpu_imports_drop(imports, &imports->mapped.at[i]->resource);
    imports->mapped.at[i] = imports->mapped.at[--imports->mapped.count];
}

static void make_object(rlx_service *service, rlx_import_request *request)
{
    const int n = service->node->nlocal;
    uint64_t answers[RLX_MAX_CLIQUE];
    int fd = -1;
    bool is_made = rlx_multicast_create(n, request->bytes, &fd) == rlxSuccess &&
                   rlx_service_ask(service, (1U << n) - 1, request, fd, answers);
    request->kind = RLX_IMPORT_BIND;
    is_made = is_made && rlx_service_ask(service, (1U << n) - 1, request, -1, answers);
    if (fd >= 0)
        close(fd);
    RLX_INFO("the ranks' buffers of %llu bytes %s", (unsigned long long)request->bytes,
             is_made ? "have a multicast object" : "go without the switch, as binding them failed");
}

static void offer(rlx_gpu_imports *imports, rlx_service *service, const rlx_import_request *offered)
{
    const int n = service->node->nlocal;
    rlx_import_request join =
        rlx_import_request_make(RLX_IMPORT_JOIN, 0, imports->objects_made, offered->bytes);
    int found = 0;
    if (!RLX_PUSH(imports->offers, ((rlx_offer){offered->from, offered->number, offered->bytes})))
        return;
    for (size_t i = 0; i < imports->offers.count; i++) {
        const rlx_offer *o = &imports->offers.at[i];
        if (o->bytes == offered->bytes && !join.members[o->from]) {
            join.members[o->from] = o->number;
            found++;
        }
    }
    if (found < n || imports->objects_made == MOST_OBJECTS)
        return;
    for (int rank = 0; rank < n; rank++)
        withdraw_offer(imports, rank, join.members[rank]);
    imports->objects_made++;
    make_object(service, &join);
}

uint64_t rlx_gpu_imports_serve(rlx_gpu_imports *imports, rlx_service *service,
                               const rlx_import_request *request, int fd)
{
    if (request->kind == RLX_IMPORT_MAP)
        return map(imports, request, fd);
    if (request->kind == RLX_IMPORT_UNMAP)
        unmap(imports, request);
    else
        offer(imports, service, request);
    return true;
}

void rlx_gpu_imports_drop(rlx_gpu_imports *imports, rlx_resource *resource)
{
    if (!resource)
        return;
    resource->next = imports->dropped;
    imports->dropped = resource;
}

/* A launch may come in between. The release then waits for it, but no launch waits for the release.
 */
bool rlx_gpu_imports_release(rlx_gpu_imports *imports)
{
    for (rlx_resource *first; (first = imports->dropped) && rlx_launches_have_all_ended();) {
        imports->dropped = first->next;
        rlx_resource_release(first);
    }
    return !imports->dropped;
}

void rlx_gpu_imports_close(rlx_gpu_imports *imports)
{
    for (size_t i = 0; i < imports->mapped.count; i++)
        rlx_resource_defer_release(&imports->mapped.at[i]->resource);
    for (rlx_resource *first; (first = imports->dropped);) {
        imports->dropped = first->next;
        rlx_resource_defer_release(first);
    }
    free((void *)imports->mapped.at);
    free(imports->offers.at);
}
