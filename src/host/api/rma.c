/* The public put, get, signal and atomic calls. What this rank has mapped is a load or a store. */
#include "host/api/one_sided.h"
#include "host/rma/access.h"
#include "host/rma/waits.h"

#include <string.h>

RLX_INLINE bool is_in_group(const rlx_api_call *c)
{
    return rlx_group_is_open() && c->stream != RLX_STREAM_HOST_DEFERRED;
}

static __attribute__((cold)) rlxResult_t refuse_pointer(rlx_api_call call, const char *name,
                                                        const void *sym)
{
    const rlx_api_call *c = &call;
    rlx_allocation other;
    if (rlx_heap_locate(&c->comm->memory.heaps[rlx_call_is_on_host(c) ? rlxMemDevice : rlxMemHost],
                        (uint64_t)sym, &other))
        return RLX_REFUSE_AS(rlxErrorWrongDevice, "%s: %s (%p) is %s", c->function, name, sym,
                             rlx_call_is_on_host(c)
                                 ? "device memory, which goes with a CUDA stream"
                                 : "host memory, which goes with RLX_STREAM_HOST");
    return RLX_REFUSE_AS(rlxErrorInvalidBuffer,
                         "%s: %s (%p) is not in memory from rlxSymAlloc on this communicator, or "
                         "that has been freed",
                         c->function, name, sym);
}

RLX_INLINE rlxResult_t find_address(const rlx_api_call *c, const char *name, const void *sym,
                                    size_t bytes, int peer, rlx_sym_address *address)
{
    const rlxMemKind_t kind = rlx_call_is_on_host(c) ? rlxMemHost : rlxMemDevice;
    rlx_heap *heap = &c->comm->memory.heaps[kind];
    const rlx_allocation *a = &rlx_heap_last.allocation;
    RLX_TRY(rlx_comm_check_peer(c->comm, c->function, peer));
    if (!rlx_heap_recall(heap, (uint64_t)sym))
        return refuse_pointer(*c, name, sym);
    const uint64_t inside = (uint64_t)sym - rlx_heap_last.at, left = a->bytes - inside;
    *address = (rlx_sym_address){peer, kind, a->segment, a->offset + inside};
    if (bytes > left)
        return RLX_REFUSE_VALUE(rlxErrorInvalidBuffer, rlxQuantityBytes, left, bytes,
                                "%s: %s (%p) needs %zu bytes, but its allocation ends after %llu",
                                c->function, name, sym, bytes, (unsigned long long)left);
    return rlxSuccess;
}

RLX_INLINE rlxResult_t find_word(const rlx_api_call *c, const char *name, const void *sym,
                                 size_t bytes, int peer, rlx_sym_address *address)
{
    RLX_TRY(find_address(c, name, sym, bytes, peer, address));
    if ((uint64_t)sym & (bytes - 1))
        return RLX_REFUSE_AS(rlxErrorInvalidBuffer, "%s: %s (%p) is not aligned to %zu bytes",
                             c->function, name, sym, bytes);
    return rlxSuccess;
}

/* NULL if the rank is on another node. A segment has the node's parts one after the other. */
RLX_INLINE void *map_on_host(rlxComm_t comm, rlx_sym_address address)
{
    const rlx_heap_segment *own = &comm->memory.heaps[rlxMemHost].segments[address.segment];
    const uint64_t distance =
        address.rank == comm->core.team.rank
            ? 0
            : rlx_layout_local(&comm->core.team.layout, address.rank) - comm->core.node.local_rank;
    return rlx_team_is_remote(&comm->core.team, address.rank)
               ? NULL
               : (void *)(own->base + distance * own->bytes + address.offset);
}

/* A GPU's copy does not allow for it. */
RLX_INLINE rlxResult_t check_overlap(const rlx_api_call *c, const void *sym, uint64_t own,
                                     size_t bytes)
{
    if (own != (uint64_t)sym && own < (uint64_t)sym + bytes && (uint64_t)sym < own + bytes)
        return RLX_REFUSE_AS(rlxErrorInvalidBuffer,
                             "%s: the source and the destination partly overlap", c->function);
    return rlxSuccess;
}

/* Does nothing with an empty range, whose pointers may be anything. */
RLX_INLINE rlxResult_t check_transfer(const rlx_api_call *c, const void *sym, const char *name,
                                      uint64_t *own, size_t bytes, int peer,
                                      rlx_sym_address *address)
{
    *address = (rlx_sym_address){.rank = peer};
    if (!bytes)
        return rlx_comm_check_peer(c->comm, c->function, peer);
    RLX_TRY(find_address(c, "sym", sym, bytes, peer, address));
    RLX_TRY(rlx_call_check_buffer(c, name, own, bytes, rlxUint8, NULL));
    return peer == c->comm->core.team.rank ? check_overlap(c, sym, *own, bytes) : rlxSuccess;
}

RLX_INLINE rlxResult_t put(const rlx_api_call *c, rlx_sym_address to, uint64_t from, size_t bytes)
{
    if (!bytes)
        return rlxSuccess;
    rlx_byte_counter_add(&c->comm->bytes_put, bytes, c->entry);
    if (!rlx_call_is_on_host(c))
        return rlx_gpu_access(
            c->comm->gpu, &(rlx_gpu_transfer){RLX_GPU_PUT, to, from, .bytes = bytes}, c->stream);
    void *mapped = map_on_host(c->comm, to);
    if (!mapped)
        return rlx_access_put(c->comm->agent, to, (const void *)from, bytes,
                              rlx_one_sided_is_blocking(c));
    memmove(mapped, (const void *)from, bytes);
    return rlxSuccess;
}

/* With `to_all`, ranks start at different peers, and end with themselves. */
RLX_INLINE rlxResult_t put_checked(rlx_api_call *c, void *sym, uint64_t from, size_t bytes,
                                   int peer, bool to_all)
{
    const rlx_team *team = &c->comm->core.team;
    rlx_sym_address to;
    RLX_TRY(rlx_one_sided_begin(c));
    RLX_TRY(check_transfer(c, sym, "src", &from, bytes, peer, &to));
    for (int i = 1; to_all && i < team->nranks; i++) {
        const rlx_sym_address other = {(peer + i) % team->nranks, to.memory, to.segment, to.offset};
        RLX_TRY(put(c, other, from, bytes));
    }
    return put(c, to, from, bytes);
}

rlxResult_t rlxPut(void *sym, const void *src, size_t bytes, int peer, rlxComm_t comm,
                   rlxStream_t stream)
{
    rlx_api_call c = {__func__, comm, .stream = stream};
    RLX_TRY(rlx_call_enter(&c));
    return rlx_one_sided_end(&c, put_checked(&c, sym, (uint64_t)src, bytes, peer, false));
}

rlxResult_t rlxPutAll(void *sym, const void *src, size_t bytes, rlxComm_t comm, rlxStream_t stream)
{
    rlx_api_call c = {__func__, comm, .stream = stream};
    RLX_TRY(rlx_call_enter(&c));
    return rlx_one_sided_end(
        &c, put_checked(&c, sym, (uint64_t)src, bytes, comm->core.team.rank, true));
}

RLX_INLINE rlxResult_t get(rlx_api_call *c, uint64_t to, const void *sym, size_t bytes, int peer)
{
    rlx_sym_address from;
    RLX_TRY(rlx_one_sided_begin(c));
    RLX_TRY(check_transfer(c, sym, "dst", &to, bytes, peer, &from));
    if (!bytes)
        return rlxSuccess;
    rlx_byte_counter_add(&c->comm->bytes_got, bytes, c->entry);
    if (!rlx_call_is_on_host(c))
        return rlx_gpu_access(
            c->comm->gpu, &(rlx_gpu_transfer){RLX_GPU_GET, from, to, .bytes = bytes}, c->stream);
    const void *mapped = map_on_host(c->comm, from);
    if (!mapped)
        return rlx_access_get(c->comm->agent, from, (void *)to, bytes,
                              rlx_one_sided_is_blocking(c));
    memmove((void *)to, mapped, bytes);
    return rlxSuccess;
}

rlxResult_t rlxGet(void *dst, const void *sym, size_t bytes, int peer, rlxComm_t comm,
                   rlxStream_t stream)
{
    rlx_api_call c = {__func__, comm, .stream = stream};
    RLX_TRY(rlx_call_enter(&c));
    return rlx_one_sided_end(&c, get(&c, (uint64_t)dst, sym, bytes, peer));
}

static void ring_access_doorbell(rlxComm_t comm, int rank)
{
    rlx_doorbell_ring(
        &comm->core.node.control->entries[rlx_layout_local(&comm->core.team.layout, rank)]
             .access_doorbell);
}

static rlxResult_t put_signal(rlx_api_call *c, void *sym, uint64_t from, size_t bytes,
                              uint64_t *signal, uint64_t value, int peer)
{
    rlx_sym_address to, word;
    RLX_TRY(rlx_one_sided_begin(c));
    RLX_TRY(check_transfer(c, sym, "src", &from, bytes, peer, &to));
    RLX_TRY(find_word(c, "signal", signal, sizeof *signal, peer, &word));
    _Atomic uint64_t *mapped = rlx_call_is_on_host(c) ? map_on_host(c->comm, word) : NULL;
    if (rlx_call_is_on_host(c) && !mapped) {
        rlx_byte_counter_add(&c->comm->bytes_put, bytes, c->entry);
        return rlx_access_put_signal(c->comm->agent, to, (const void *)from, bytes, word, value,
                                     rlx_one_sided_is_blocking(c));
    }
    RLX_TRY(put(c, to, from, bytes));
    if (!mapped)
        return rlx_gpu_access(c->comm->gpu, &(rlx_gpu_transfer){RLX_GPU_SIGNAL, word, .own = value},
                              c->stream);
    atomic_store_explicit(mapped, value, memory_order_release); /* for has_risen() */
    ring_access_doorbell(c->comm, peer);
    return rlxSuccess;
}

rlxResult_t rlxPutSignal(void *sym, const void *src, size_t bytes, uint64_t *signal, uint64_t value,
                         int peer, rlxComm_t comm, rlxStream_t stream)
{
    rlx_api_call c = {__func__, comm, .stream = stream};
    RLX_TRY(rlx_call_enter(&c));
    return rlx_one_sided_end(&c, put_signal(&c, sym, (uint64_t)src, bytes, signal, value, peer));
}

typedef struct {
    const _Atomic uint64_t *word;
    uint64_t value;
} level;

static bool has_risen(void *arg)
{
    const level *l = arg;
    return atomic_load_explicit(l->word, memory_order_acquire) >= l->value;
}

static rlxResult_t wait_signal(rlx_api_call *c, const uint64_t *signal, uint64_t value)
{
    level wanted = {(const _Atomic uint64_t *)signal, value};
    rlx_sym_address word;
    RLX_TRY(rlx_one_sided_begin(c));
    RLX_TRY(find_word(c, "signal", signal, sizeof *signal, c->comm->core.team.rank, &word));
    if (!rlx_call_is_on_host(c))
        return rlx_gpu_access(c->comm->gpu, &(rlx_gpu_transfer){RLX_GPU_WAIT, word, .own = value},
                              c->stream);
    if (!rlx_one_sided_is_blocking(c))
        return RLX_FAIL(rlxInvalidUsage, "rlxWaitSignal blocks on the host, so it has no deferred "
                                         "form and cannot be in a group");
    rlx_agent *agent = c->comm->agent;
    if (!agent)
        return rlx_wait_for_signal(&c->comm->core, has_risen, &wanted);
    RLX_TRY(rlx_agent_enter(agent));
    return rlx_agent_leave(agent, rlx_agent_wait(agent, has_risen, &wanted, RLX_ANY_RANK,
                                                 RLX_REQUESTS, NULL, "a signal"));
}

rlxResult_t rlxWaitSignal(const uint64_t *signal, uint64_t value, rlxComm_t comm,
                          rlxStream_t stream)
{
    rlx_api_call c = {__func__, comm, .stream = stream};
    RLX_TRY(rlx_call_enter(&c));
    return rlx_one_sided_end(&c, wait_signal(&c, signal, value));
}

/* Stores to mapped memory need no more than the release that any later message or signal is. */
RLX_INLINE rlxResult_t flush(rlx_api_call *c)
{
    RLX_TRY(rlx_one_sided_begin(c));
    if (!rlx_call_is_on_host(c))
        return rlx_gpu_access(c->comm->gpu, &(rlx_gpu_transfer){.kind = RLX_GPU_FLUSH}, c->stream);
    rlx_agent *agent = is_in_group(c) ? NULL : c->comm->agent;
    return agent ? rlx_agent_flush_and_report(agent) : rlxSuccess;
}

rlxResult_t rlxFlush(rlxComm_t comm, rlxStream_t stream)
{
    rlx_api_call c = {__func__, comm, .stream = stream};
    RLX_TRY(rlx_call_enter(&c));
    return rlx_one_sided_end(&c, flush(&c));
}

RLX_INLINE rlxResult_t apply(rlx_api_call *c, void *sym, rlx_atomic atomic, void *old,
                             rlxDataType_t type, int peer)
{
    rlx_sym_address at;
    RLX_TRY(rlx_one_sided_begin(c));
    RLX_TRY(rlx_one_sided_set_type(c, &atomic, type));
    if (!rlx_call_is_on_host(c))
        return rlx_one_sided_refuse_stream(c);
    atomic.fetches = old != NULL;
    RLX_TRY(find_word(c, "sym", sym, atomic.bytes, peer, &at));
    if (old)
        RLX_TRY(rlx_check_host_bytes(c->comm, c->function, "old", old, atomic.bytes));

    void *mapped = map_on_host(c->comm, at);
    if (!mapped)
        return rlx_access_atomic(c->comm->agent, at, &atomic, old, rlx_one_sided_is_blocking(c));
    rlx_atomic_apply(&atomic, mapped, old);
    ring_access_doorbell(c->comm, peer); /* the element may serve as a signal */
    return rlxSuccess;
}

rlxResult_t rlxAtomic(void *sym, uint64_t value, void *old, rlxDataType_t type, rlxAtomicOp_t op,
                      int peer, rlxComm_t comm, rlxStream_t stream)
{
    rlx_api_call c = {__func__, comm, .stream = stream};
    RLX_TRY(rlx_call_enter(&c));
    const rlxResult_t checked = rlx_atomic_check_op(__func__, op);
    return rlx_one_sided_end(
        &c, checked != rlxSuccess ? checked
                                  : apply(&c, sym, (rlx_atomic){value, .op = op}, old, type, peer));
}

rlxResult_t rlxAtomicCompareSwap(void *sym, uint64_t expected, uint64_t value, void *old,
                                 rlxDataType_t type, int peer, rlxComm_t comm, rlxStream_t stream)
{
    rlx_api_call c = {__func__, comm, .stream = stream};
    RLX_TRY(rlx_call_enter(&c));
    return rlx_one_sided_end(
        &c, apply(&c, sym, (rlx_atomic){value, expected, .op = RLX_COMPARE_SWAP}, old, type, peer));
}

rlxResult_t rlxSymPeerPointer(void **ptr, const void *sym, int peer, rlxComm_t comm)
{
    rlx_allocation a;
    rlx_sym_address address;
    RLX_NEED(ptr);
    *ptr = NULL;
    RLX_ENTER(comm);
    const bool on_device = rlx_heap_locate(&comm->memory.heaps[rlxMemDevice], (uint64_t)sym, &a);
    const rlx_api_call c = {__func__, comm, .stream = on_device ? NULL : RLX_STREAM_HOST};
    RLX_TRY(find_address(&c, "sym", sym, 0, peer, &address));
    *ptr = on_device ? (void *)rlx_gpu_map(comm->gpu, address) : map_on_host(comm, address);
    return rlxSuccess;
}

rlxResult_t rlxCommGetRmaBytes(rlxComm_t comm, uint64_t *put, uint64_t *got)
{
    RLX_ENTER(comm);
    RLX_NEED(put);
    RLX_NEED(got);
    *put = comm->bytes_put.uncounted + comm->bytes_put.others;
    *got = comm->bytes_got.uncounted + comm->bytes_got.others;
    return rlxSuccess;
}
