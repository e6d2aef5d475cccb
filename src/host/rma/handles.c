#include "host/rma/handles.h"

#include "host/rma/access.h"

#include <string.h>

#define SEGMENT_SHIFT 56

/* Its size keeps what follows it aligned. */
typedef struct {
    uint64_t token, bytes;
} prefix;

#define PIECE_BYTES (RLX_RECORD_ROOM - sizeof(prefix))
#define STALE "refused a handle: that memory has been freed, or the handle is damaged"

rlxLocalHandle_t rlx_handle_make(int rank, const rlx_allocation *a)
{
    return (rlxLocalHandle_t){rank, a->bytes, {a->segment << SEGMENT_SHIFT | a->offset, a->serial}};
}

static uint64_t token_of(const rlxLocalHandle_t *handle)
{
    return rlx_mix(rlx_mix(handle->opaque[1], handle->opaque[0]), handle->bytes);
}

static rlxResult_t write_piece(rlx_agent *agent, const rlx_handle_access *a, uint64_t done,
                               rlx_fetch fetch)
{
    const int peer = (int)a->handle->rank;
    const uint64_t place = a->handle->opaque[0];
    const prefix first = {token_of(a->handle), rlx_min(a->bytes - done, PIECE_BYTES)};
    const bool puts = a->kind == RLX_RECORD_PUT;
    const size_t carried = puts ? first.bytes : a->atomic ? sizeof *a->atomic : 0;
    char *own = a->own ? (char *)a->own + done : NULL, *room;

    RLX_TRY(rlx_agent_reserve(agent, peer, RLX_REQUESTS, sizeof first + carried, (void **)&room));
    memcpy(room, &first, sizeof first);
    const void *payload = puts ? own : (const void *)a->atomic;
    if (payload)
        memcpy(room + sizeof first, payload, carried);
    const rlx_record record = {a->kind, RLX_MEM_LOCAL, place >> SEGMENT_SHIFT,
                               sizeof first + carried,
                               place % ((uint64_t)1 << SEGMENT_SHIFT) + a->offset + done};
    if (fetch.left)
        rlx_aggregator_commit(&agent->aggregator, peer, RLX_REQUESTS, record);
    else
        rlx_agent_request(agent, peer, record, own && !puts ? RLX_NEED_ANSWER : RLX_NEED_WRITE);
    fetch.to = puts ? NULL : own;
    fetch.bytes = puts ? 0 : first.bytes;
    return rlx_access_expect_reply(agent, peer, fetch);
}

static rlxResult_t start(rlx_agent *agent, const char *function, const rlx_handle_access *access,
                         bool blocking)
{
    unsigned left = 0;
    int refuser = RLX_NO_RANK;
    const rlx_fetch fetch = {.left = blocking ? &left : NULL,
                             .refuser = blocking ? &refuser : &agent->refuser};
    for (uint64_t done = 0; done < access->bytes; done += PIECE_BYTES)
        RLX_TRY(write_piece(agent, access, done, fetch));
    RLX_TRY(rlx_agent_wait_for_zero(agent, &left, (int)access->handle->rank, "an answer"));
    if (refuser == RLX_NO_RANK)
        return rlxSuccess;
    return RLX_REFUSE_AS(rlxErrorInvalidBuffer, "%s: rank %d " STALE, function, refuser);
}

rlxResult_t rlx_handle_start(rlx_agent *agent, const char *function,
                             const rlx_handle_access *access, bool blocking)
{
    RLX_TRY(rlx_agent_enter(agent));
    return rlx_agent_leave(agent, start(agent, function, access, blocking));
}

rlxResult_t rlx_handle_report_refusal(rlx_agent *agent, bool is_final)
{
    const int refuser = agent->refuser;
    const rlxResult_t result = is_final ? rlxRemoteError : rlxInvalidArgument;
    if (refuser == RLX_NO_RANK)
        return rlxSuccess;
    agent->refuser = RLX_NO_RANK;
    return RLX_BLAME(result, rlxErrorInvalidBuffer, is_final ? agent->core->team.rank : RLX_NO_RANK,
                     "for an earlier call of rank %d's, rank %d " STALE, agent->core->team.rank,
                     refuser);
}

/* NULL unless the token is that of the allocation in which the whole range lies. */
static void *find_range(rlx_agent *agent, rlx_record record, prefix first)
{
    rlx_heap *heap = &agent->memory->local;
    rlx_allocation allocation;
    uint64_t at;
    if (record.segment >= RLX_MAX_SEGMENTS ||
        !rlx_heap_resolve(heap, record.segment, record.word, first.bytes, &at) ||
        !rlx_heap_locate(heap, at, &allocation))
        return NULL;
    const rlxLocalHandle_t handle = rlx_handle_make(agent->core->team.rank, &allocation);
    return token_of(&handle) == first.token ? (void *)at : NULL;
}

static bool is_sound(rlx_record record, const void *payload, prefix *first, rlx_atomic *atomic)
{
    if (record.bytes < sizeof *first)
        return false;
    const size_t carried = record.bytes - sizeof *first;
    memcpy(first, payload, sizeof *first);
    if (record.kind == RLX_RECORD_PUT)
        return carried == first->bytes;
    if (record.kind == RLX_RECORD_GET)
        return first->bytes <= PIECE_BYTES;
    if (record.kind != RLX_RECORD_ATOMIC || carried != sizeof *atomic)
        return false;
    memcpy(atomic, (const char *)payload + sizeof *first, sizeof *atomic);
    return rlx_atomic_is_sound(atomic) && atomic->bytes == first->bytes;
}

rlxResult_t rlx_handle_serve(rlx_agent *agent, int peer, rlx_record record, const void *payload)
{
    prefix first;
    rlx_atomic atomic;
    if (!is_sound(record, payload, &first, &atomic))
        return rlx_agent_reject(agent, peer, "a damaged request");
    rlx_record answer = {RLX_RECORD_GOT, .bytes = record.kind == RLX_RECORD_PUT ? 0 : first.bytes};
    void *reply = rlx_aggregator_reserve(&agent->aggregator, peer, RLX_REPLIES, answer.bytes);
    if (!reply)
        return rlxInProgress;

    void *at = find_range(agent, record, first);
    if (!at || (record.kind == RLX_RECORD_ATOMIC && (uint64_t)at % atomic.bytes))
        answer = (rlx_record){.kind = RLX_RECORD_REFUSED};
    else if (record.kind == RLX_RECORD_PUT)
        memcpy(at, (const char *)payload + sizeof first, first.bytes);
    else if (record.kind == RLX_RECORD_GET)
        memcpy(reply, at, first.bytes);
    else
        rlx_atomic_apply(&atomic, at, reply);
    rlx_aggregator_commit(&agent->aggregator, peer, RLX_REPLIES, answer);
    return rlxSuccess;
}
