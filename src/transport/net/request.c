#include "transport/net/request.h"

#include "base/error.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#define MOST_SLOTS 256

rlxResult_t rlx_net_pool_open(rlx_net_pool *pool, size_t slot_bytes, size_t budget)
{
    const size_t count = rlx_min(rlx_max(budget / slot_bytes, 2), MOST_SLOTS);
    void *slots =
        mmap(NULL, count * slot_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (slots == MAP_FAILED)
        return RLX_FAIL_ERRNO(errno, "cannot reserve %zu bytes (RLX_NET_BUFFSIZE)",
                              count * slot_bytes);
    *pool = (rlx_net_pool){slots, count * slot_bytes, .slot_bytes = slot_bytes};
    madvise(slots, pool->pool_bytes, MADV_DONTFORK); /* a fork must not move it from the adapter */

    if (!RLX_RESERVE(pool->free_slots, count))
        return RLX_NO_MEMORY("network slots");
    for (size_t i = 0; i < count; i++)
        pool->free_slots.at[pool->free_slots.count++] = pool->slots + i * slot_bytes;
    return rlxSuccess;
}

void rlx_net_pool_close(rlx_net_pool *pool)
{
    for (size_t i = 0; i < pool->all.count; i++) {
        if (pool->all.at[i]->storage == RLX_HELD_ON_HEAP)
            free(pool->all.at[i]->buffer.data);
        free(pool->all.at[i]);
    }
    free(pool->all.at);
    free(pool->free_slots.at);
    if (pool->slots)
        munmap(pool->slots, pool->pool_bytes);
}

static bool find_room(rlx_net_pool *pool, rlx_net_request *request)
{
    rlxNetBuffer_t *buffer = &request->buffer;
    if (buffer->bytes <= sizeof request->small) {
        buffer->data = request->small;
        buffer->region = NULL;
    } else if (pool->free_slots.count && buffer->bytes <= pool->slot_bytes) {
        buffer->data = pool->free_slots.at[--pool->free_slots.count];
        buffer->region = pool->region;
        request->storage = RLX_HELD_IN_POOL;
    } else {
        void *data = aligned_alloc(64, rlx_round_up(buffer->bytes, 64));
        if (!data)
            return false;
        buffer->data = data;
        buffer->region = NULL;
        request->storage = RLX_HELD_ON_HEAP;
        request->heap_bytes = buffer->bytes;
        pool->heap_bytes += buffer->bytes;
    }
    return true;
}

static rlx_net_request *take_spare(rlx_net_pool *pool)
{
    rlx_net_request *request = pool->spare;
    if (request)
        pool->spare = request->next;
    else if (RLX_RESERVE(pool->all, 1) && (request = aligned_alloc(64, sizeof *request)))
        pool->all.at[pool->all.count++] = request;
    return request;
}

rlx_net_request *rlx_net_request_new(rlx_net_pool *pool, void *data, size_t bytes)
{
    rlx_net_request *request = take_spare(pool);
    if (!request)
        return NULL;
    memset(request, 0, offsetof(rlx_net_request, small));
    request->buffer = (rlxNetBuffer_t){data, bytes, .token = request};
    if (data || find_room(pool, request))
        return request;
    rlx_net_request_free(pool, request);
    return NULL;
}

void rlx_net_request_free(rlx_net_pool *pool, rlx_net_request *request)
{
    if (request->storage == RLX_HELD_IN_POOL)
        pool->free_slots.at[pool->free_slots.count++] = request->buffer.data;
    if (request->storage == RLX_HELD_ON_HEAP) {
        pool->heap_bytes -= request->heap_bytes;
        free(request->buffer.data);
    }
    request->storage = RLX_HELD_ELSEWHERE;
    request->unsent = NULL;
    request->next = pool->spare;
    pool->spare = request;
}

bool rlx_net_request_copy_in(rlx_net_pool *pool, rlx_net_request *request)
{
    const void *original = request->buffer.data;
    if (!find_room(pool, request))
        return false;
    memcpy(request->buffer.data, original, request->buffer.bytes);
    --*request->unsent;
    request->unsent = NULL;
    return true;
}
