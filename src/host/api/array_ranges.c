/* Put and get of consecutive elements, split by owner. */
#include "host/api/array.h"
#include "host/array/elements.h"
#include "host/array/remote.h"

typedef struct {
    rlxArray_t array;
    bool puts;
    char *buffer;
    size_t count;
    rlx_api_call call;
} transfer;

static rlxResult_t check_buffer(const transfer *t)
{
    return rlx_array_check_buffer(&t->call, t->puts ? "src" : "dst", t->buffer, t->count,
                                  t->array->type);
}

/* `count` elements that follow each other on both sides. */
static rlxResult_t move(const transfer *t, rlx_location first, char *buffer, size_t count)
{
    rlxArray_t a = t->array;
    char *sym = a->base + first.offset * a->element_bytes;
    const size_t bytes = count * a->element_bytes;
    return t->puts ? rlxPut(sym, buffer, bytes, (int)first.rank, a->comm, t->call.stream)
                   : rlxGet(buffer, sym, bytes, (int)first.rank, a->comm, t->call.stream);
}

static rlxResult_t move_blocks(const transfer *t, size_t index)
{
    rlxArray_t a = t->array;
    for (size_t done = 0, count; done < t->count; done += count) {
        const rlx_location first = rlx_distribution_locate(a->distribution, index + done);
        count = rlx_min(t->count - done, rlx_array_owned(a, (int)first.rank) - first.offset);
        RLX_TRY(move(t, first, t->buffer + done * a->element_bytes, count));
    }
    return rlxSuccess;
}

/* These two move `count` elements from `first` on, which are nranks apart in the buffer. */

static rlxResult_t move_spaced_on_host(const transfer *t, rlx_location first, char *buffer,
                                       size_t count, bool *fetches)
{
    rlxArray_t a = t->array;
    const size_t bytes = a->element_bytes;
    char *part = a->mapped[first.rank];
    rlx_byte_counter_add(t->puts ? &a->comm->bytes_put : &a->comm->bytes_got, count * bytes, false);
    *fetches |= !part && !t->puts;
    if (!part)
        return t->puts ? rlx_remote_write(a, first, buffer, count)
                       : rlx_remote_read(a, first, buffer, count);
    if (t->puts)
        rlx_elements_copy(part + first.offset * bytes, 1, buffer, a->nranks, count, bytes);
    else
        rlx_elements_copy(buffer, a->nranks, part + first.offset * bytes, 1, count, bytes);
    return rlxSuccess;
}

static rlxResult_t move_spaced_on_device(const transfer *t, rlx_location first, char *buffer,
                                         size_t count)
{
    rlxArray_t a = t->array;
    const size_t bytes = a->element_bytes, step = a->nranks;
    for (size_t n; count; count -= n, first.offset += n, buffer += n * step * bytes) {
        n = rlx_min(count, a->staging_count);
        if (t->puts)
            RLX_TRY(rlx_gpu_copy_strided(a->comm->gpu, a->staging, 1, buffer, step, n, bytes,
                                         t->call.stream));
        RLX_TRY(move(t, first, a->staging, n));
        if (!t->puts)
            RLX_TRY(rlx_gpu_copy_strided(a->comm->gpu, buffer, step, a->staging, 1, n, bytes,
                                         t->call.stream));
    }
    return rlxSuccess;
}

static rlxResult_t move_cycles(const transfer *t, size_t index)
{
    rlxArray_t a = t->array;
    bool fetches = false;
    for (size_t i = 0; i < rlx_min(t->count, a->nranks); i++) {
        const rlx_location first = rlx_distribution_locate(a->distribution, index + i);
        const size_t count = rlx_div_up(t->count - i, a->nranks);
        char *buffer = t->buffer + i * a->element_bytes;
        RLX_TRY(a->kind == rlxMemHost ? move_spaced_on_host(t, first, buffer, count, &fetches)
                                      : move_spaced_on_device(t, first, buffer, count));
    }
    return a->kind == rlxMemHost ? rlx_array_complete(&t->call, fetches) : rlxSuccess;
}

static rlxResult_t move_by_index(const transfer *t, size_t index)
{
    rlxArray_t a = t->array;
    if (index > a->count || t->count > a->count - index)
        return RLX_REFUSE_VALUE(rlxErrorNone, rlxQuantityCount, a->count - rlx_min(index, a->count),
                                t->count,
                                "%s: %zu elements from index %zu are out of range for %zu elements",
                                t->call.function, t->count, index, a->count);
    RLX_TRY(check_buffer(t));
    if (t->count == 1 || a->nranks == 1)
        return move(t, rlx_distribution_locate(a->distribution, index), t->buffer, t->count);
    return a->layout == rlxLayoutBlock ? move_blocks(t, index) : move_cycles(t, index);
}

static rlxResult_t check_part(const transfer *t, int rank, size_t offset)
{
    RLX_TRY(rlx_comm_check_peer(t->array->comm, t->call.function, rank));
    const size_t owned = rlx_array_owned(t->array, rank);
    if (offset > owned || t->count > owned - offset)
        return RLX_REFUSE_VALUE(
            rlxErrorNone, rlxQuantityCount, owned - rlx_min(offset, owned), t->count,
            "%s: %zu elements from offset %zu are out of range: rank %d owns %zu", t->call.function,
            t->count, offset, rank, owned);
    return check_buffer(t);
}

static rlxResult_t move_by_offset(const transfer *t, int rank, size_t offset)
{
    RLX_TRY(check_part(t, rank, offset));
    return move(t, (rlx_location){rank, offset}, t->buffer, t->count);
}

static rlxResult_t put_to_all(const transfer *t, size_t offset)
{
    rlxArray_t a = t->array;
    RLX_TRY(check_part(t, a->nranks - 1, offset));
    return rlxPutAll(a->base + offset * a->element_bytes, t->buffer, t->count * a->element_bytes,
                     a->comm, t->call.stream);
}

rlxResult_t rlxArrayPut(size_t index, const void *src, size_t count, rlxArray_t array,
                        rlxStream_t stream)
{
    transfer t = {array, true, (char *)src, .count = count};
    RLX_TRY(rlx_array_begin(&t.call, __func__, array, stream));
    return rlx_call_leave(&t.call, move_by_index(&t, index));
}

rlxResult_t rlxArrayGet(void *dst, size_t index, size_t count, rlxArray_t array, rlxStream_t stream)
{
    transfer t = {array, false, dst, .count = count};
    RLX_TRY(rlx_array_begin(&t.call, __func__, array, stream));
    return rlx_call_leave(&t.call, move_by_index(&t, index));
}

rlxResult_t rlxArrayPutAt(int rank, size_t offset, const void *src, size_t count, rlxArray_t array,
                          rlxStream_t stream)
{
    transfer t = {array, true, (char *)src, .count = count};
    RLX_TRY(rlx_array_begin(&t.call, __func__, array, stream));
    return rlx_call_leave(&t.call, move_by_offset(&t, rank, offset));
}

rlxResult_t rlxArrayGetAt(void *dst, int rank, size_t offset, size_t count, rlxArray_t array,
                          rlxStream_t stream)
{
    transfer t = {array, false, dst, .count = count};
    RLX_TRY(rlx_array_begin(&t.call, __func__, array, stream));
    return rlx_call_leave(&t.call, move_by_offset(&t, rank, offset));
}

rlxResult_t rlxArrayPutAll(size_t offset, const void *src, size_t count, rlxArray_t array,
                           rlxStream_t stream)
{
    transfer t = {array, true, (char *)src, .count = count};
    RLX_TRY(rlx_array_begin(&t.call, __func__, array, stream));
    return rlx_call_leave(&t.call, put_to_all(&t, offset));
}
