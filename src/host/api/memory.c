/* The public calls on a communicator's memory: symmetric and local allocations, and registrations.
 */
#include "host/api/comm.h"
#include "host/array/array.h"
#include "host/rma/access.h"
#include "host/rma/mailbox.h"

static rlxResult_t grow_on_host(rlxComm_t comm, size_t index, uint64_t bytes, uint64_t *base)
{
    const uint64_t *distances = NULL;
    rlxResult_t result =
        rlx_memory_share_segment(&comm->memory, &comm->core.node, index, bytes, base, &distances);

    /* No rank sends a reference into it before all can resolve one. */
    rlx_engine_map_segment(&comm->engine, index, distances);
    result = rlx_bootstrap_agree(&comm->core.bootstrap, "growing the heap", result);
    if (result != rlxSuccess)
        rlx_memory_drop_segment(&comm->memory, index);
    return result;
}

static rlxResult_t register_local(void *comm)
{
    rlx_agent *agent = ((rlxComm_t)comm)->agent;
    return agent ? rlx_native_register_local(agent) : rlxSuccess;
}

static rlxResult_t grow(rlxComm_t comm, rlxMemKind_t kind, size_t index, uint64_t bytes)
{
    uint64_t base = 0;
    const bool maps_all =
        kind == rlxMemHost ? comm->core.team.layout.nodes == 1 : rlx_gpu_maps_all(comm->gpu);
    if (!maps_all) {
        RLX_TRY(rlx_comm_open_agent(comm));
        RLX_TRY(
            rlx_bootstrap_agree(&comm->core.bootstrap, "registering memory", register_local(comm)));
    }
    RLX_TRY(kind == rlxMemHost ? grow_on_host(comm, index, bytes, &base)
                               : rlx_gpu_grow_heap(comm->gpu, index, bytes, &base));
    rlx_heap_add_segment(&comm->memory.heaps[kind], base, bytes);
    if (kind == rlxMemHost && !maps_all)
        return rlx_native_expose(comm->agent, index, base, bytes);
    return rlxSuccess;
}

typedef struct {
    uint64_t bytes, kind;
    rlx_allocation place;
} request;

static rlxResult_t plan(void **ptr, request *r, uint64_t *growth, rlxComm_t comm)
{
    if (!ptr)
        return RLX_REFUSE("rlxSymAlloc: ptr is NULL");
    RLX_TRY(rlx_comm_check_memory(comm, "rlxSymAlloc", r->kind));
    return rlx_heap_plan(&comm->memory.heaps[r->kind], "rlxSymAlloc", r->bytes,
                         comm->core.settings.heap_bytes, &r->place, growth);
}

static rlxResult_t compare_requests(const request *all, int nranks)
{
    static const char *const kinds[] = {"host", "device"};
    for (int rank = 1; rank < nranks; rank++) {
        const request *r = &all[rank];
        if (r->bytes != all->bytes || r->kind != all->kind)
            return RLX_REFUSE_VALUE(
                rlxErrorNone, rlxQuantityBytes, all->bytes, r->bytes,
                "rlxSymAlloc: rank 0 asks for %llu bytes of %s memory, but rank %d "
                "for %llu bytes of %s memory",
                (unsigned long long)all->bytes, kinds[all->kind & 1], rank,
                (unsigned long long)r->bytes, kinds[r->kind & 1]);
        if (r->place.segment != all->place.segment || r->place.offset != all->place.offset)
            return RLX_FAIL(rlxInvalidUsage,
                            "rlxSymAlloc: rank 0 and rank %d have not freed the same allocations",
                            rank);
    }
    return rlxSuccess;
}

rlxResult_t rlx_comm_allocate(void **ptr, size_t bytes, rlxMemKind_t kind, rlxComm_t comm)
{
    request mine = {.bytes = bytes, .kind = kind}, *all;
    uint64_t growth = 0;
    RLX_TRY(
        rlx_bootstrap_agree(&comm->core.bootstrap, "rlxSymAlloc", plan(ptr, &mine, &growth, comm)));
    RLX_TRY(rlx_bootstrap_allgather(&comm->core.bootstrap, &mine, sizeof mine, &all));
    const rlxResult_t result = compare_requests(all, comm->core.team.nranks);
    free(all);
    RLX_TRY(result);

    if (growth)
        RLX_TRY(grow(comm, kind, mine.place.segment, growth));
    void *taken = rlx_memory_take(&comm->memory, kind, mine.place);
    /* No rank names it to an RMA agent that does not know it yet. */
    if (comm->agent)
        RLX_TRY(rlx_bootstrap_agree(&comm->core.bootstrap, "rlxSymAlloc", rlxSuccess));
    if (ptr)
        *ptr = taken;
    return rlxSuccess;
}

rlxResult_t rlxSymAlloc(void **ptr, size_t bytes, rlxMemKind_t kind, rlxComm_t comm)
{
    if (ptr)
        *ptr = NULL;
    RLX_ENTER(comm);
    RLX_TRY(rlx_comm_check_may_wait(comm, __func__));
    rlx_comm_before_exchange(comm);
    return rlx_comm_after_exchange(comm, rlx_comm_allocate(ptr, bytes, kind, comm));
}

rlxResult_t rlxSymFree(void *ptr, rlxComm_t comm)
{
    RLX_ENTER(comm);
    if (ptr && rlx_array_starts_at(&comm->core, ptr))
        return RLX_REFUSE_AS(rlxErrorInvalidBuffer,
                             "rlxSymFree: %p is an array's memory, which rlxArrayDestroy frees",
                             ptr);
    if (!ptr || rlx_heap_give_back(&comm->memory.heaps[rlxMemHost], ptr) ||
        rlx_heap_give_back(&comm->memory.heaps[rlxMemDevice], ptr))
        return rlxSuccess;
    return RLX_REFUSE_AS(
        rlxErrorInvalidBuffer,
        "rlxSymFree: %p did not come from rlxSymAlloc on this communicator, or has been freed",
        ptr);
}

/* Offsets count the heap's segments one after the other. */
rlxResult_t rlxSymToOffset(uint64_t *offset, const void *sym, rlxComm_t comm)
{
    rlx_allocation a;
    RLX_NEED(offset);
    RLX_ENTER(comm);
    for (int kind = rlxMemHost; kind <= rlxMemDevice; kind++) {
        rlx_heap *heap = &comm->memory.heaps[kind];
        if (!rlx_heap_locate(heap, (uint64_t)sym, &a))
            continue;
        *offset = (uint64_t)sym - heap->segments[a.segment].base;
        for (size_t i = 0; i < a.segment; i++)
            *offset += heap->segments[i].bytes;
        return rlxSuccess;
    }
    return RLX_REFUSE_AS(rlxErrorInvalidBuffer,
                         "rlxSymToOffset: %p is not in this communicator's symmetric memory", sym);
}

rlxResult_t rlxSymFromOffset(void **sym, uint64_t offset, rlxMemKind_t kind, rlxComm_t comm)
{
    RLX_NEED(sym);
    *sym = NULL;
    RLX_ENTER(comm);
    RLX_TRY(rlx_comm_check_memory(comm, __func__, kind));
    rlx_heap *heap = &comm->memory.heaps[kind];
    uint64_t rest = offset, at;
    unsigned segment = 0;
    while (segment < atomic_load(&heap->nsegments) && rest >= heap->segments[segment].bytes)
        rest -= heap->segments[segment++].bytes;
    if (!rlx_heap_resolve(heap, segment, rest, 1, &at))
        return RLX_REFUSE_AS(rlxErrorInvalidBuffer,
                             "rlxSymFromOffset: no symmetric allocation has the offset %llu",
                             (unsigned long long)offset);
    *sym = (void *)at;
    return rlxSuccess;
}

/* One of the two is NULL. */
typedef struct {
    rlx_segment *segment;
    atomic_int *device_retains;
} retention;

rlxResult_t rlxSymRetain(void **handle, const void *ptr, rlxComm_t comm)
{
    rlx_allocation a;
    RLX_NEED(handle);
    *handle = NULL;
    RLX_ENTER(comm);
    const bool on_host = rlx_heap_locate(&comm->memory.heaps[rlxMemHost], (uint64_t)ptr, &a);
    if (!on_host && !rlx_heap_locate(&comm->memory.heaps[rlxMemDevice], (uint64_t)ptr, &a))
        return RLX_REFUSE_AS(rlxErrorInvalidBuffer,
                             "rlxSymRetain: %p is not in this communicator's symmetric memory",
                             ptr);
    retention *r = calloc(1, sizeof *r);
    if (!r)
        return RLX_NO_MEMORY("a handle");
    if (on_host)
        r->segment = rlx_segment_retain(comm->memory.host_segments[a.segment]);
    else
        r->device_retains = rlx_gpu_retain_heap(comm->gpu, a.segment);
    *handle = r;
    return rlxSuccess;
}

rlxResult_t rlxSymRelease(void *handle)
{
    retention *r = handle;
    if (r && r->device_retains)
        atomic_fetch_sub(r->device_retains, 1);
    else if (r)
        rlx_segment_release(r->segment);
    free(r);
    return rlxSuccess;
}

rlxResult_t rlxLocalAlloc(void **ptr, size_t bytes, rlxComm_t comm)
{
    RLX_NEED(ptr);
    *ptr = NULL;
    RLX_ENTER(comm);
    RLX_TRY(rlx_comm_check_usable(comm, __func__));
    return rlx_memory_allocate_local(&comm->memory, bytes, comm->core.settings.heap_bytes,
                                     register_local, comm, ptr);
}

rlxResult_t rlxLocalFree(void *ptr, rlxComm_t comm)
{
    RLX_ENTER(comm);
    rlx_agent *agent = comm->agent;
    const bool locks = agent && !rlx_active_is_running(agent); /* see host/rma/handles.h */
    if (locks)
        pthread_mutex_lock(&agent->lock);
    const bool is_freed = !ptr || rlx_heap_give_back(&comm->memory.local, ptr);
    if (locks)
        pthread_mutex_unlock(&agent->lock);
    if (is_freed)
        return rlxSuccess;
    return RLX_REFUSE_AS(
        rlxErrorInvalidBuffer,
        "rlxLocalFree: %p did not come from rlxLocalAlloc on this communicator, or has been freed",
        ptr);
}

rlxResult_t rlxCommRegister(rlxComm_t comm, void *buffer, size_t bytes, void **handle)
{
    RLX_ENTER(comm);
    RLX_NEED(handle);
    RLX_NEED(buffer);
    if (bytes > RLX_MAX_BYTES)
        return RLX_REFUSE_AS(rlxErrorInvalidBuffer,
                             "rlxCommRegister: %zu bytes is over the limit of 1 TiB", bytes);
    void *exported = comm->gpu ? rlx_gpu_register(comm->gpu, (uint64_t)buffer, bytes) : NULL;
    const rlxResult_t result =
        rlx_memory_register(&comm->memory, (uint64_t)buffer, bytes, exported, handle);
    if (result != rlxSuccess && exported)
        rlx_gpu_deregister(comm->gpu, exported);
    return result;
}

rlxResult_t rlxCommDeregister(rlxComm_t comm, void *handle)
{
    void *exported = NULL;
    RLX_ENTER(comm);
    if (handle && !rlx_memory_deregister(&comm->memory, handle, &exported))
        return RLX_REFUSE("rlxCommDeregister: the handle is not registered with this communicator");
    if (exported)
        rlx_gpu_deregister(comm->gpu, exported);
    return rlxSuccess;
}
