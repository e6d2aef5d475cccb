#include "host/rma/access.h"

#include <string.h>

/* Deferred transfers that the network may have with one peer before a caller waits for them. */
#define MOST_UNFINISHED 256

/* Up to here, a put and its signal go in batches, which saves waiting for the put to end. */
#define MOST_SIGNALLED_AS_RECORDS (256 * RLX_KIB)

typedef struct {
    uint64_t bytes;
    uint64_t number; /* among its origin's fetches from this target */
} get_request;

static rlx_record record_for(rlx_record_kind kind, rlx_sym_address address, size_t bytes)
{
    return (rlx_record){kind, address.memory, address.segment, .bytes = bytes,
                        .word = address.offset};
}

/* One whose caller waits for the reply leaves nothing for a flush to do. */
static rlxResult_t write_request(rlx_agent *agent, rlx_record_kind kind, rlx_sym_address address,
                                 const void *payload, size_t bytes, rlx_need need, bool awaited)
{
    void *room;
    RLX_TRY(rlx_agent_reserve(agent, address.rank, RLX_REQUESTS, bytes, &room));
    memcpy(room, payload, bytes);
    if (awaited)
        rlx_aggregator_commit(&agent->aggregator, address.rank, RLX_REQUESTS,
                              record_for(kind, address, bytes));
    else
        rlx_agent_request(agent, address.rank, record_for(kind, address, bytes), need);
    return rlxSuccess;
}

rlxResult_t rlx_access_expect_reply(rlx_agent *agent, int peer, rlx_fetch fetch)
{
    if (!RLX_PUSH(agent->targets[peer].fetches, fetch))
        return RLX_NO_MEMORY("a one-sided call");
    agent->targets[peer].fetches_made++;
    if (fetch.left)
        ++*fetch.left;
    return rlxSuccess;
}

/* A copy to or from a GPU passes through a batch. */
static size_t longest_record(const rlx_agent *agent, rlx_sym_address address)
{
    return address.memory == rlxMemHost
               ? rlx_aggregator_most_direct(&agent->aggregator, address.rank)
               : RLX_RECORD_ROOM;
}

/* A batch is of no use to a record that it has room for only once. */
static bool goes_direct(unsigned memory, size_t bytes)
{
    return memory == rlxMemHost && 2 * bytes > RLX_RECORD_ROOM;
}

typedef struct {
    rlx_agent *agent;
    int peer;
    rlx_record record;
    const void *payload;
    unsigned *unsent; /* or NULL for the next flush to wait for it */
    bool is_written;
} direct_put;

static bool try_direct_put(void *arg)
{
    direct_put *p = arg;
    rlx_target *target = &p->agent->targets[p->peer];
    p->is_written =
        p->is_written || rlx_aggregator_write_direct(
                             &p->agent->aggregator, p->peer, RLX_REQUESTS, p->record, p->payload,
                             p->unsent ? p->unsent : &target->unfinished[target->parity]);
    return p->is_written;
}

/* With `is_direct`, it may have to wait for the network to be done with the source. */
static rlxResult_t put_as_records(rlx_agent *agent, rlx_sym_address to, const char *from,
                                  size_t bytes, bool is_direct, rlx_need need, bool blocking)
{
    unsigned left = 0;
    for (size_t piece; bytes; from += piece, to.offset += piece, bytes -= piece) {
        piece = rlx_min(bytes, is_direct ? longest_record(agent, to) : RLX_RECORD_ROOM);
        if (!is_direct || !goes_direct(to.memory, piece)) {
            RLX_TRY(write_request(agent, RLX_RECORD_PUT, to, from, piece, need, false));
            continue;
        }
        direct_put p = {
            agent, to.rank, record_for(RLX_RECORD_PUT, to, piece), from, blocking ? &left : NULL,
            false};
        RLX_TRY(rlx_agent_check_target(agent, to.rank));
        RLX_TRY(rlx_agent_wait_for_peer(agent, try_direct_put, &p, to.rank, RLX_REQUESTS,
                                        "room to send"));
        rlx_agent_mark_dirty(agent, to.rank, need)->wrote_records = true;
    }
    return left ? rlx_agent_wait_for_zero(agent, &left, to.rank, "the end of a put") : rlxSuccess;
}

static rlxResult_t get_as_records(rlx_agent *agent, rlx_sym_address from, char *to, size_t bytes,
                                  bool blocking)
{
    unsigned left = 0;
    for (uint64_t piece; bytes; to += piece, from.offset += piece, bytes -= piece) {
        void *unused;
        piece = rlx_min(bytes, longest_record(agent, from));
        /* Other threads may make fetches while this one waits for room. */
        RLX_TRY(rlx_agent_reserve(agent, from.rank, RLX_REQUESTS, sizeof(get_request), &unused));
        const get_request request = {piece, agent->targets[from.rank].fetches_made};
        RLX_TRY(write_request(agent, RLX_RECORD_GET, from, &request, sizeof request,
                              RLX_NEED_ANSWER, blocking));
        RLX_TRY(rlx_access_expect_reply(agent, from.rank,
                                        (rlx_fetch){to, piece, blocking ? &left : NULL, NULL}));
    }
    return rlx_agent_wait_for_zero(agent, &left, from.rank, "a get");
}

static bool has_few_unfinished(void *arg)
{
    const rlx_target *target = arg;
    return target->unfinished[0] + target->unfinished[1] < MOST_UNFINISHED;
}

static rlxResult_t move_natively(rlx_agent *agent, rlx_net_kind kind, rlx_sym_address address,
                                 void *local, size_t bytes, bool blocking)
{
    const char *what = kind == RLX_NET_PUT ? "the end of a put" : "a get";
    rlx_target *target = &agent->targets[address.rank];
    unsigned left = 0;
    RLX_TRY(rlx_agent_check_target(agent, address.rank));
    RLX_TRY(rlx_agent_wait_for_peer(agent, has_few_unfinished, target, address.rank, RLX_REQUESTS,
                                    what));
    RLX_TRY(rlx_native_move(agent, kind, address, local, bytes,
                            blocking ? &left : &target->unfinished[target->parity]));
    if (kind == RLX_NET_PUT)
        rlx_agent_mark_dirty(agent, address.rank, RLX_NEED_WRITE)->put_natively = true;
    else if (!blocking)
        rlx_agent_mark_dirty(agent, address.rank, RLX_NEED_ANSWER);
    return rlx_agent_wait_for_zero(agent, &left, address.rank, what);
}

/* Without RDMA, the target's processor has to take part anyway, and batches are the quicker. */
static bool goes_natively(const rlx_agent *agent, rlx_sym_address address, size_t bytes)
{
    return rlx_native_reaches(agent, address) &&
           (!agent->aggregator.transport.network.lacks_rdma || goes_direct(address.memory, bytes));
}

rlxResult_t rlx_access_put(rlx_agent *agent, rlx_sym_address to, const void *from, size_t bytes,
                           bool blocking)
{
    RLX_TRY(rlx_agent_enter(agent));
    return rlx_agent_leave(
        agent, goes_natively(agent, to, bytes)
                   ? move_natively(agent, RLX_NET_PUT, to, (void *)from, bytes, blocking)
                   : put_as_records(agent, to, from, bytes, true, RLX_NEED_WRITE, blocking));
}

rlxResult_t rlx_access_get(rlx_agent *agent, rlx_sym_address from, void *to, size_t bytes,
                           bool blocking)
{
    RLX_TRY(rlx_agent_enter(agent));
    return rlx_agent_leave(agent, goes_natively(agent, from, bytes) &&
                                          rlx_net_has_get(&agent->aggregator.transport)
                                      ? move_natively(agent, RLX_NET_GET, from, to, bytes, blocking)
                                      : get_as_records(agent, from, to, bytes, blocking));
}

/* Nothing orders the network's put with what follows it, except a flush. */
static rlxResult_t put_signal(rlx_agent *agent, rlx_sym_address to, const void *from, size_t bytes,
                              rlx_sym_address signal, uint64_t value, bool blocking)
{
    unsigned left = 0;
    if (bytes > MOST_SIGNALLED_AS_RECORDS && rlx_native_reaches(agent, to)) {
        RLX_TRY(rlx_agent_check_target(agent, to.rank));
        RLX_TRY(rlx_native_move(agent, RLX_NET_PUT, to, (void *)from, bytes, &left));
        RLX_TRY(rlx_native_flush(agent, to.rank, &left));
        RLX_TRY(rlx_agent_wait_for_zero(agent, &left, to.rank, "the end of a put"));
    } else {
        RLX_TRY(put_as_records(agent, to, from, bytes, bytes > MOST_SIGNALLED_AS_RECORDS,
                               RLX_NEED_NONE, true));
    }
    RLX_TRY(write_request(agent, RLX_RECORD_SIGNAL, signal, &value, sizeof value, RLX_NEED_NONE,
                          false));
    if (blocking)
        return rlx_agent_deliver(agent, signal.rank, RLX_REQUESTS);
    rlx_aggregator_seal(&agent->aggregator);
    return rlxSuccess;
}

rlxResult_t rlx_access_put_signal(rlx_agent *agent, rlx_sym_address to, const void *from,
                                  size_t bytes, rlx_sym_address signal, uint64_t value,
                                  bool blocking)
{
    RLX_TRY(rlx_agent_enter(agent));
    return rlx_agent_leave(agent, put_signal(agent, to, from, bytes, signal, value, blocking));
}

/* Never the network's own atomics: those are not atomic against the target's processor. */
static rlxResult_t send_atomic(rlx_agent *agent, rlx_sym_address at, const rlx_atomic *atomic,
                               void *old, bool blocking)
{
    unsigned left = 0;
    RLX_TRY(write_request(agent, RLX_RECORD_ATOMIC, at, atomic, sizeof *atomic,
                          old ? RLX_NEED_ANSWER : RLX_NEED_NONE, blocking && old));
    if (old)
        RLX_TRY(rlx_access_expect_reply(
            agent, at.rank, (rlx_fetch){old, atomic->bytes, blocking ? &left : NULL, NULL}));
    return rlx_agent_wait_for_zero(agent, &left, at.rank, "an atomic's result");
}

rlxResult_t rlx_access_atomic(rlx_agent *agent, rlx_sym_address at, const rlx_atomic *atomic,
                              void *old, bool blocking)
{
    RLX_TRY(rlx_agent_enter(agent));
    return rlx_agent_leave(agent, send_atomic(agent, at, atomic, old, blocking));
}

static rlxResult_t relay(rlx_agent *agent, const rlx_gpu_transfer *t, char *piece)
{
    if (t->kind == RLX_GPU_GET)
        return rlx_access_get(agent, t->address, piece, t->bytes, true);
    RLX_TRY(t->kind == RLX_GPU_PUT
                ? rlx_access_put(agent, t->address, piece, t->bytes, true)
                : rlx_access_put_signal(agent, t->address, NULL, 0, t->address, t->own, false));
    return rlx_agent_flush(agent);
}

bool rlx_access_relay(rlx_agent *agent)
{
    char *piece;
    const rlx_gpu_transfer *t = agent->gpu ? rlx_gpu_take_relay(agent->gpu, &piece) : NULL;
    if (t && relay(agent, t, piece) == rlxSuccess)
        rlx_gpu_end_relay(agent->gpu);
    return t != NULL;
}

/* At the target */

static rlxResult_t find_range(rlx_agent *agent, int peer, rlx_record record, uint64_t bytes,
                              uint64_t alignment, uint64_t *at)
{
    if (record.memory > rlxMemDevice || record.word % alignment ||
        !rlx_heap_resolve(&agent->memory->heaps[record.memory], record.segment, record.word, bytes,
                          at))
        return rlx_agent_reject(agent, peer,
                                "a one-sided call on memory that it has freed, or never had,");
    return rlxSuccess;
}

static rlxResult_t serve_put(rlx_agent *agent, int peer, rlx_record record, const void *payload)
{
    uint64_t at = 0;
    RLX_TRY(find_range(agent, peer, record, record.bytes, 1, &at));
    if (record.memory == rlxMemDevice)
        return rlx_gpu_write(agent->gpu, at, payload, record.bytes);
    if ((void *)at != payload)
        memcpy((void *)at, payload, record.bytes);
    return rlxSuccess;
}

static rlxResult_t serve_signal(rlx_agent *agent, int peer, rlx_record record, uint64_t value)
{
    uint64_t at = 0;
    RLX_TRY(find_range(agent, peer, record, sizeof value, sizeof value, &at));
    if (record.memory == rlxMemDevice)
        return rlx_gpu_signal(agent->gpu, at, value);
    atomic_store_explicit((_Atomic uint64_t *)at, value, memory_order_release);
    return rlxSuccess;
}

static rlxResult_t serve_get(rlx_agent *agent, int peer, rlx_record record, const void *payload)
{
    get_request request;
    uint64_t at = 0;
    memcpy(&request, payload, sizeof request);
    const uint64_t bytes = request.bytes;
    if (bytes > longest_record(agent, (rlx_sym_address){peer, .memory = record.memory}))
        return rlx_agent_reject(agent, peer, "a damaged get");
    RLX_TRY(find_range(agent, peer, record, bytes, 1, &at));
    const rlx_record answer = {RLX_RECORD_GOT, .bytes = bytes, .word = request.number};
    if (goes_direct(record.memory, bytes))
        return rlx_aggregator_write_direct(&agent->aggregator, peer, RLX_REPLIES, answer,
                                           (const void *)at, NULL)
                   ? rlxSuccess
                   : rlxInProgress;
    void *reply = rlx_aggregator_reserve(&agent->aggregator, peer, RLX_REPLIES, bytes);
    if (!reply)
        return rlxInProgress;
    if (record.memory == rlxMemDevice)
        RLX_TRY(rlx_gpu_read(agent->gpu, reply, at, bytes));
    else
        memcpy(reply, (const void *)at, bytes);
    rlx_aggregator_commit(&agent->aggregator, peer, RLX_REPLIES, answer);
    return rlxSuccess;
}

static rlxResult_t serve_atomic(rlx_agent *agent, int peer, rlx_record record, const void *payload)
{
    rlx_atomic atomic;
    uint64_t at = 0;
    memcpy(&atomic, payload, sizeof atomic);
    if (record.memory != rlxMemHost || !rlx_atomic_is_sound(&atomic))
        return rlx_agent_reject(agent, peer, "a damaged atomic");
    void *reply = atomic.fetches
                      ? rlx_aggregator_reserve(&agent->aggregator, peer, RLX_REPLIES, atomic.bytes)
                      : NULL;
    if (atomic.fetches && !reply)
        return rlxInProgress;
    RLX_TRY(find_range(agent, peer, record, atomic.bytes, atomic.bytes, &at));
    rlx_atomic_apply(&atomic, (void *)at, reply);
    if (reply)
        rlx_aggregator_commit(&agent->aggregator, peer, RLX_REPLIES,
                              (rlx_record){RLX_RECORD_GOT, .bytes = atomic.bytes});
    return rlxSuccess;
}

rlxResult_t rlx_access_serve(rlx_agent *agent, int peer, rlx_record record, const void *payload)
{
    uint64_t word;
    if (record.kind == RLX_RECORD_PUT)
        return serve_put(agent, peer, record, payload);
    if (record.kind == RLX_RECORD_ATOMIC && record.bytes == sizeof(rlx_atomic))
        return serve_atomic(agent, peer, record, payload);
    if (record.kind == RLX_RECORD_GET && record.bytes == sizeof(get_request))
        return serve_get(agent, peer, record, payload);
    if (record.kind != RLX_RECORD_SIGNAL || record.bytes != sizeof word)
        return rlx_agent_reject(agent, peer, "a damaged request");
    memcpy(&word, payload, sizeof word);
    return serve_signal(agent, peer, record, word);
}

void *rlx_access_place(rlx_agent *agent, int peer, rlx_record record)
{
    const rlx_target *target = &agent->targets[peer];
    const uint64_t later = target->fetches_made - record.word; /* fetches, with this one */
    uint64_t at;
    if (record.kind == RLX_RECORD_PUT && record.memory == rlxMemHost &&
        rlx_heap_resolve(&agent->memory->heaps[rlxMemHost], record.segment, record.word,
                         record.bytes, &at))
        return (void *)at;
    if (record.kind != RLX_RECORD_GOT || !later || later > target->fetches.count - target->fetched)
        return NULL;
    const rlx_fetch *fetch = &target->fetches.at[target->fetches.count - later];
    return fetch->bytes == record.bytes ? fetch->to : NULL;
}

rlxResult_t rlx_access_collect(rlx_agent *agent, int peer, rlx_record record, const void *payload)
{
    rlx_target *target = &agent->targets[peer];
    const rlx_fetch *fetch =
        target->fetched < target->fetches.count ? &target->fetches.at[target->fetched++] : NULL;
    if (fetch && fetch->refuser && record.kind == RLX_RECORD_REFUSED)
        *fetch->refuser = peer;
    else if (!fetch || record.kind != RLX_RECORD_GOT || record.bytes != fetch->bytes)
        return rlx_agent_reject(agent, peer, "a reply that it had not asked for");
    else if (fetch->to && fetch->to != payload)
        memcpy(fetch->to, payload, record.bytes);
    if (fetch->left)
        --*fetch->left;
    if (2 * target->fetched >= target->fetches.count) {
        target->fetches.count -= target->fetched;
        memmove(target->fetches.at, target->fetches.at + target->fetched,
                target->fetches.count * sizeof *fetch);
        target->fetched = 0;
    }
    return rlxSuccess;
}
