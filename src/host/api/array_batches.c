/* Updates and gathers by a list of indices. Elements on this node are reached directly, and the
 * others are sorted into a bucket for each owner. */
#include "host/api/array.h"
#include "host/array/elements.h"
#include "host/array/remote.h"

/* An atomic instruction waits for its cache line alone, so this many are asked for beforehand. */
#define RUN 64

typedef struct {
    rlxArray_t array;
    const size_t *indices;
    size_t count;
    const char *values; /* in an update */
    rlxAtomicOp_t op;
    char *dst;            /* in a gather */
    rlx_bucket **buckets; /* by owner; NULL until an element is on another node */
} batch;

static rlxResult_t check_indices(const rlx_api_call *c, const batch *b)
{
    const size_t *indices = b->indices, count = b->count;
    const size_t limit = b->array->count;
    if (b->array->kind != rlxMemHost)
        return RLX_REFUSE_AS(rlxErrorWrongDevice, "%s works on arrays in host memory only",
                             c->function);
    if (count > RLX_MAX_BYTES / sizeof *indices)
        return RLX_REFUSE_AS(rlxErrorInvalidBuffer,
                             "%s: %zu indices are over the limit of 1 TiB for a buffer",
                             c->function, count);
    RLX_TRY(rlx_array_check_buffer(c, "indices", indices, count, rlxUint64));

    /* The top bit tells, as the limit is far below it. Without a branch the loop is vectorised. */
    size_t signs = 0;
    for (size_t i = 0; i < count; i++)
        signs |= indices[i] | (limit - 1 - indices[i]);
    for (size_t i = 0; signs > SIZE_MAX / 2 && i < count; i++)
        if (indices[i] >= limit)
            return RLX_REFUSE_VALUE(
                rlxErrorNone, rlxQuantityIndex, limit, indices[i],
                "%s: indices[%zu] is %zu, which is out of range for %zu elements", c->function, i,
                indices[i], limit);
    return rlxSuccess;
}

static rlxResult_t dispatch(const batch *b, size_t owner)
{
    rlx_bucket *bucket = b->buckets[owner];
    if (b->values)
        return rlx_remote_update(b->array, bucket, b->op);
    b->buckets[owner] = NULL;
    return rlx_remote_gather(b->array, bucket);
}

static rlx_bucket *open_bucket(batch *b, size_t owner, size_t left)
{
    if (!b->buckets && !(b->buckets = calloc(b->array->nranks, sizeof(rlx_bucket *))))
        return NULL;
    return b->buckets[owner] = rlx_bucket_make((int)owner, rlx_min(left, RLX_BUCKET_ROOM), b->dst);
}

/* `word` is the value of the batch's element `i`, or its place in `dst`. */
RLX_INLINE rlxResult_t add_to_bucket(batch *b, size_t i, rlx_location location, uint64_t word,
                                     size_t bytes)
{
    rlx_bucket *bucket = b->buckets ? b->buckets[location.rank] : NULL;
    if (!bucket && !(bucket = open_bucket(b, location.rank, b->count - i)))
        return rlx_remote_lack_memory(b->array);
    const size_t at = bucket->header.count++;
    bucket->offsets[at] = location.offset;
    rlx_element_store((char *)(bucket->offsets + bucket->room) + at * bytes, word, bytes);
    return at + 1 == bucket->room ? dispatch(b, location.rank) : rlxSuccess;
}

/* Sends what is left in the buckets, unless `result` is a failure, and frees them. */
static rlxResult_t finish(const rlx_api_call *c, batch *b, rlxResult_t result)
{
    const bool fetches = b->buckets && !b->values;
    for (int owner = 0; b->buckets && owner < b->array->nranks; owner++) {
        if (result == rlxSuccess && b->buckets[owner] && b->buckets[owner]->header.count)
            result = dispatch(b, owner);
        free(b->buckets[owner]);
    }
    free(b->buckets);
    return result == rlxSuccess ? rlx_array_complete(c, fetches) : result;
}

/* The copy lets the layout stay in registers across stores. */
RLX_INLINE rlxResult_t update_each(batch *b, size_t bytes)
{
    const rlx_distribution distribution = b->array->distribution;
    char *const *mapped = b->array->mapped;
    void *places[RUN];
    uint64_t values[RUN];
    for (size_t i = 0; i < b->count;) {
        size_t near = 0;
        for (const size_t end = rlx_min(i + RUN, b->count); i < end; i++) {
            const rlx_location location = rlx_distribution_locate(distribution, b->indices[i]);
            const uint64_t value = rlx_element_load(b->values + i * bytes, bytes);
            if (!mapped[location.rank]) {
                RLX_TRY(add_to_bucket(b, i, location, value, bytes));
                continue;
            }
            places[near] = mapped[location.rank] + location.offset * bytes;
            rlx_element_prefetch(places[near]);
            rlx_element_store((char *)values + near++ * bytes, value, bytes);
        }
        rlx_elements_update(places, values, near, b->array->type, b->op);
    }
    return rlxSuccess;
}

RLX_INLINE rlxResult_t gather_each(batch *b, size_t bytes)
{
    const rlx_distribution distribution = b->array->distribution;
    char *const *mapped = b->array->mapped;
    const size_t *indices = b->indices, count = b->count;
    char *dst = b->dst;
    for (size_t i = 0; i < count; i++) {
        const rlx_location location = rlx_distribution_locate(distribution, indices[i]);
        const char *part = mapped[location.rank];
        if (part)
            rlx_element_store(dst + i * bytes,
                              rlx_element_load(part + location.offset * bytes, bytes), bytes);
        else
            RLX_TRY(add_to_bucket(b, i, location, i, sizeof i));
    }
    return rlxSuccess;
}

static rlxResult_t update(const rlx_api_call *c, batch *b)
{
#define UPDATE(T) update_each(b, sizeof(T))
    const size_t bytes = b->array->element_bytes;
    RLX_TRY(check_indices(c, b));
    RLX_TRY(rlx_elements_check_op(b->array->type, b->op));
    RLX_TRY(rlx_array_check_buffer(c, "values", b->values, b->count, b->array->type));
    rlx_byte_counter_add(&b->array->comm->bytes_put, b->count * bytes, false);
    return finish(c, b, RLX_BY_WIDTH(bytes, UPDATE));
}

static rlxResult_t gather(const rlx_api_call *c, batch *b)
{
#define GATHER(T) gather_each(b, sizeof(T))
    const size_t bytes = b->array->element_bytes;
    RLX_TRY(check_indices(c, b));
    RLX_TRY(rlx_array_check_buffer(c, "dst", b->dst, b->count, b->array->type));
    rlx_byte_counter_add(&b->array->comm->bytes_got, b->count * bytes, false);
    return finish(c, b, RLX_BY_WIDTH(bytes, GATHER));
}

rlxResult_t rlxArrayUpdate(const size_t *indices, const void *values, size_t count,
                           rlxAtomicOp_t op, rlxArray_t array, rlxStream_t stream)
{
    rlx_api_call c;
    RLX_TRY(rlx_array_begin(&c, __func__, array, stream));
    return rlx_call_leave(&c, update(&c, &(batch){array, indices, count, values, .op = op}));
}

rlxResult_t rlxArrayGather(void *dst, const size_t *indices, size_t count, rlxArray_t array,
                           rlxStream_t stream)
{
    rlx_api_call c;
    RLX_TRY(rlx_array_begin(&c, __func__, array, stream));
    return rlx_call_leave(&c, gather(&c, &(batch){array, indices, count, .dst = dst}));
}
