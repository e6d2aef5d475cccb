/* The public calls that make and end an array, and what all calls on one share. */
#include "host/api/array.h"

#include "host/array/remote.h"

#include <stdio.h>
#include <string.h>

#define ZEROS_BYTES (4 * RLX_MIB)
#define STAGING_COUNT ((size_t)1 << 17)

static rlxResult_t check_handle(rlxArray_t a, const char *function)
{
    if (!a || a->magic != RLX_ARRAY_MAGIC)
        return RLX_REFUSE("%s: array is %s", function, a ? "not an array" : "NULL");
    return rlxSuccess;
}

static rlxResult_t check_handles(rlxArray_t a, const char *function)
{
    RLX_TRY(check_handle(a, function));
    if (!rlx_comm_is_handle(a->comm))
        return RLX_FAIL(rlxInvalidUsage, "%s: the array's communicator has been destroyed",
                        function);
    return rlxSuccess;
}

static rlxResult_t enter(rlxArray_t a, const char *function)
{
    RLX_TRY(check_handles(a, function));
    return rlx_comm_enter(a->comm, function);
}

static rlxResult_t check_stream(rlx_api_call *c, rlxArray_t a)
{
    RLX_TRY(rlx_comm_check_usable(a->comm, c->function));
    const bool on_host =
        rlx_call_is_on_host(c) || (!c->stream && a->core->binding.ordinal == RLX_DEVICE_NONE);
    if (on_host != (a->kind == rlxMemHost))
        return RLX_REFUSE_AS(rlxErrorWrongDevice, "%s: the array is in %s", c->function,
                             on_host ? "device memory, which goes with a CUDA stream"
                                     : "host memory, which goes with RLX_STREAM_HOST");
    return rlx_call_choose_path(c);
}

rlxResult_t rlx_array_begin(rlx_api_call *c, const char *function, rlxArray_t a, rlxStream_t stream)
{
    RLX_TRY(rlx_group_note(check_handles(a, function)));
    *c = (rlx_api_call){function, a->comm, .stream = stream};
    RLX_TRY(rlx_call_enter(c));
    const rlxResult_t result = check_stream(c, a);
    return result == rlxSuccess ? result : rlx_call_leave(c, result);
}

rlxResult_t rlx_array_complete(const rlx_api_call *c, bool fetches)
{
    if (c->stream == RLX_STREAM_HOST_DEFERRED)
        return rlxSuccess;
    return fetches || rlx_group_is_open() ? rlxFlush(c->comm, RLX_STREAM_HOST) : rlxSuccess;
}

/* What a rank asks for, in words that other ranks can compare and quote. */
typedef struct {
    char text[96];
} description;

static rlxResult_t compare_descriptions(rlxComm_t comm, const char *function,
                                        const description *mine)
{
    description *all;
    int other = 0;
    RLX_TRY(rlx_bootstrap_allgather(&comm->core.bootstrap, mine, sizeof *mine, &all));
    while (other < comm->core.team.nranks && !memcmp(&all[other], all, sizeof *all))
        other++;
    const rlxResult_t result = other == comm->core.team.nranks
                                   ? rlxSuccess
                                   : RLX_REFUSE("%s: rank 0 names %.95s, but rank %d names %.95s",
                                                function, all->text, other, all[other].text);
    free(all);
    return result;
}

/* Collective: succeeds if all ranks have, and have equal descriptions, unless that is NULL. */
static rlxResult_t agree(rlxComm_t comm, const char *function, rlxResult_t result,
                         const description *mine)
{
    rlx_comm_before_exchange(comm);
    result = rlx_comm_agree(comm, function, result);
    if (result == rlxSuccess && mine)
        result = compare_descriptions(comm, function, mine);
    return rlx_comm_after_exchange(comm, result);
}

static rlxResult_t check_shape(const struct rlxArray *a)
{
    RLX_TRY(rlx_check_type(a->type, "rlxArrayCreate"));
    if (a->layout != rlxLayoutBlock && a->layout != rlxLayoutCyclic)
        return RLX_REFUSE("rlxArrayCreate: unknown layout %d", (int)a->layout);
    RLX_TRY(rlx_check_memory_kind(a->kind, "rlxArrayCreate"));
    if (!a->count || a->count > RLX_MAX_BYTES / rlx_types[a->type].bytes * a->nranks)
        return RLX_REFUSE_AS(rlxErrorInvalidBuffer,
                             "rlxArrayCreate: count is %zu, but takes 1 element to 1 TiB a rank",
                             a->count);
    return a->kind == rlxMemDevice ? rlx_comm_check_gpu(a->comm, "rlxArrayCreate") : rlxSuccess;
}

static rlxResult_t make_handle(const struct rlxArray *shape, rlxArray_t *made, description *mine)
{
    RLX_TRY(check_shape(shape));
    rlxArray_t a = malloc(sizeof *a);
    char **mapped = calloc(shape->nranks, sizeof *mapped);
    if (!a || !mapped) {
        free(a);
        free(mapped);
        return RLX_NO_MEMORY("an array");
    }
    *a = *shape;
    a->element_bytes = rlx_types[a->type].bytes;
    const bool cyclic = a->layout == rlxLayoutCyclic;
    const size_t divisor = cyclic ? (size_t)a->nranks : rlx_div_up(a->count, a->nranks);
    a->distribution = (rlx_distribution){divisor, UINT64_MAX / divisor, cyclic};
    a->owned = rlx_array_owned(a, a->rank);
    a->mapped = mapped;
    pthread_mutex_init(&a->lock, NULL);
    rlx_array_enlist(a);
    *made = a;
    snprintf(mine->text, sizeof mine->text, "%zu %s elements, %s, in %s memory", a->count,
             rlx_types[a->type].name, cyclic ? "cyclic" : "in blocks",
             a->kind == rlxMemHost ? "host" : "device");
    return rlxSuccess;
}

static rlxResult_t clear_on_device(rlxArray_t a)
{
    const size_t bytes = a->owned * a->element_bytes;
    void *zeros = calloc(1, ZEROS_BYTES);
    rlxResult_t result = zeros ? rlxSuccess : RLX_NO_MEMORY("an array");
    for (size_t at = 0; at < bytes && result == rlxSuccess; at += ZEROS_BYTES)
        result = rlx_gpu_write(a->comm->gpu, (uint64_t)a->base + at, zeros,
                               rlx_min(ZEROS_BYTES, bytes - at));
    free(zeros);
    return result;
}

static rlxResult_t prepare_on_host(rlxArray_t a)
{
    memset(a->base, 0, a->owned * a->element_bytes);
    for (int rank = 0; rank < a->nranks; rank++)
        RLX_TRY(rlxSymPeerPointer((void **)&a->mapped[rank], a->base, rank, a->comm));
    return rlxSuccess;
}

/* No rank returns before all have cleared their part. */
static rlxResult_t open_parts(rlxArray_t a)
{
    const bool on_host = a->kind == rlxMemHost;
    const size_t most = rlx_array_owned(a, 0);
    if (!on_host && a->layout == rlxLayoutCyclic)
        a->staging_count = rlx_min(most, STAGING_COUNT);
    RLX_TRY(rlxSymAlloc((void **)&a->base, (most + a->staging_count) * a->element_bytes, a->kind,
                        a->comm));
    a->staging = a->base + most * a->element_bytes;
    rlxResult_t result =
        agree(a->comm, "rlxArrayCreate", on_host ? prepare_on_host(a) : clear_on_device(a), NULL);
    if (result == rlxSuccess && on_host && a->core->team.layout.nodes > 1) {
        result = rlxMailboxCreate(&a->mailbox, rlx_remote_handlers, RLX_ARRAY_HANDLERS,
                                  (void *)a->serial, a->comm);
        a->agent = a->comm->agent;
    }
    if (result != rlxSuccess)
        rlx_heap_give_back(&a->comm->memory.heaps[a->kind], a->base);
    return result;
}

rlxResult_t rlxArrayCreate(rlxArray_t *array, size_t count, rlxDataType_t type, rlxLayout_t layout,
                           rlxMemKind_t kind, rlxComm_t comm)
{
    if (array)
        *array = NULL;
    RLX_ENTER(comm);
    RLX_TRY(rlx_comm_check_may_wait(comm, __func__));

    const struct rlxArray shape = {RLX_ARRAY_MAGIC,
                                   &comm->core,
                                   comm,
                                   .count = count,
                                   .type = type,
                                   .layout = layout,
                                   .kind = kind,
                                   .rank = comm->core.team.rank,
                                   .nranks = comm->core.team.nranks,
                                   .references = 1};
    rlxArray_t a = NULL;
    description mine = {{0}};
    rlxResult_t result =
        array ? make_handle(&shape, &a, &mine) : RLX_REFUSE("rlxArrayCreate: array is NULL");
    result = agree(comm, __func__, result, &mine);
    if (result == rlxSuccess && a)
        result = open_parts(a);
    if (result == rlxSuccess && a)
        *array = a;
    else
        rlx_array_delist(a);
    return result;
}

static rlxResult_t close_parts(rlxArray_t a)
{
    static const char function[] = "rlxArrayDestroy";
    rlxComm_t comm = a->comm;
    rlx_allocation place = {0};
    description mine = {{0}};
    RLX_TRY(rlx_comm_check_may_wait(comm, function));
    rlx_heap_locate(&comm->memory.heaps[a->kind], (uint64_t)a->base, &place);
    snprintf(mine.text, sizeof mine.text, "the array of %zu at %d:%u:%llu in the heap", a->count,
             (int)a->kind, (unsigned)place.segment, (unsigned long long)place.offset);

    const rlxResult_t flushed =
        a->kind == rlxMemHost ? rlxFlush(comm, RLX_STREAM_HOST) : rlx_gpu_drain(comm->gpu);
    RLX_TRY(agree(comm, function, flushed, &mine));
    if (a->mailbox)
        RLX_TRY(rlxMailboxDestroy(a->mailbox, comm));
    rlx_heap_give_back(&comm->memory.heaps[a->kind], a->base);
    return rlxSuccess;
}

rlxResult_t rlxArrayDestroy(rlxArray_t array)
{
    rlxResult_t result = rlxSuccess;
    if (!array)
        return rlxSuccess;
    RLX_TRY(check_handle(array, __func__));
    if (rlx_comm_is_handle(array->comm) && rlx_comm_try_enter(array->comm)) {
        result = close_parts(array);
        rlx_comm_leave(array->comm);
    }
    if (result != rlxInvalidArgument && result != rlxInvalidUsage)
        rlx_array_delist(array);
    return result;
}

rlxResult_t rlxArrayLocal(void **ptr, size_t *count, rlxArray_t array)
{
    RLX_NEED(ptr);
    RLX_NEED(count);
    RLX_TRY(enter(array, __func__));
    *ptr = array->base;
    *count = array->owned;
    rlx_comm_leave(array->comm);
    return rlxSuccess;
}

rlxResult_t rlxArrayLocate(int *rank, size_t *offset, size_t index, rlxArray_t array)
{
    RLX_NEED(rank);
    RLX_NEED(offset);
    RLX_TRY(enter(array, __func__));
    rlx_comm_leave(array->comm);
    if (index >= array->count)
        return RLX_REFUSE_VALUE(rlxErrorNone, rlxQuantityIndex, array->count, index,
                                "%s: index %zu is out of range for %zu elements", __func__, index,
                                array->count);
    const rlx_location location = rlx_distribution_locate(array->distribution, index);
    *rank = (int)location.rank;
    *offset = location.offset;
    return rlxSuccess;
}
