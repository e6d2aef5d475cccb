#include "host/cpu/executor.h"

#include "base/cache.h"
#include "host/cpu/operands.h"

#include <stdio.h>
#include <stdlib.h>

/* About as many share a last-level cache. */
#define CORES_PER_CACHE 8

/* A step whose slots have all been found. */
typedef struct {
    const rlx_step *step;
    const rlx_end *src, *dst;
    rlx_slice slice;
    rlx_signature signature;
    rlx_sending sending;
    rlx_net_request *requests[RLX_MAX_ENDS];   /* by destination, for other nodes */
    rlx_net_link *net_links[2 * RLX_MAX_ENDS]; /* by end */
    rlx_operands operands;
} move;

rlxResult_t rlx_executor_open(rlx_executor *x, rlx_bootstrap *b, const rlx_node *node,
                              const rlx_geometry *geometry, const rlx_settings *settings)
{
    x->rank = node->team->rank;
    x->nranks = node->team->nranks;
    x->reproducible = settings->reproducible;
    x->zero_copy = settings->zero_copy;
    x->depth = geometry->depth;
    x->cache_bytes = rlx_cache_bytes(RLX_CACHE_SIZE_FILE) / rlx_min(node->nlocal, CORES_PER_CACHE);
    x->past_cache = (rlx_writer){.way = RLX_WAY_STREAMED};
    x->progress = &rlx_node_own_entry(node)->progress[rlxMemHost];
    rlxResult_t result =
        rlx_host_links_open(&x->links, node, geometry, settings->host_bytes, false);
    if (node->team->layout.nodes > 1)
        result = rlx_bootstrap_agree(b, "sharing memory", result);
    if (node->team->layout.nodes > 1 && result == rlxSuccess)
        result = rlx_net_open(&x->transport, b, node, settings, geometry);
    RLX_TRY(result);
    x->scratch = aligned_alloc(RLX_LINE, geometry->slot_bytes[RLX_LINK_MAIN] *
                                             rlx_geometry_batch(geometry) * RLX_MAX_WIDENING);
    x->staging = aligned_alloc(RLX_LINE, geometry->slot_bytes[RLX_LINK_MAIN]);
    return x->scratch && x->staging ? rlxSuccess : RLX_NO_MEMORY("scratch");
}

void rlx_executor_close(rlx_executor *x)
{
    rlx_net_close(&x->transport);
    rlx_host_links_close(&x->links);
    free(x->scratch);
    free(x->staging);
}

static rlx_signature sign(const rlx_cpu_task *task, uint64_t chunk_bytes)
{
    return (rlx_signature){task->call.blocks ? chunk_bytes : task->call.op.signed_bytes,
                           (uint64_t)task->number << 32 | task->call.op.call};
}

void rlx_executor_begin(rlx_executor *x, rlx_cpu_task *task, rlx_fast_position at)
{
    for (unsigned lane = 0; lane < task->call.schedule->nlanes; lane++)
        task->cursors[lane] = rlx_walk_start(task->call.schedule, lane);
    task->unfinished_lanes = (1U << task->call.schedule->nlanes) - 1;
    task->unsent = 0;
    task->awaited = x->rank;
    task->number = at.number;
    task->started = at.has_begun;
    if (at.has_begun)
        task->cursors->step = at.steps_done;
    task->flush_epoch = 0;

    task->outgrows_cache = task->call.reach.send + task->call.reach.recv >= x->cache_bytes;
}

/* When the task comes to the head of its queue. */
RLX_INLINE void start(rlx_executor *x, rlx_cpu_task *task)
{
    task->started = true;
    task->number = rlx_executor_announce(x, &task->call).call >> 32;
    /* A scalar in memory may be the output of an earlier call, so it is read only now. */
    if (task->call.op.scalar_bytes) {
        uint64_t bits = 0;
        memcpy(&bits, (const void *)task->call.op.scalar, task->call.op.scalar_bytes);
        task->call.op.scalar = bits;
    }
}

RLX_INLINE char *local_address(const rlx_executor *x, const rlx_cpu_task *task, rlx_end end,
                               const rlx_slice *slice)
{
    if (end == RLX_INPUT)
        return (char *)(task->call.op.send + slice->send_at);
    return end == RLX_OUTPUT ? (char *)(task->call.op.recv + slice->recv_at)
                             : x->scratch + slice->scratch_at;
}

RLX_INLINE rlxResult_t wait_for(rlx_cpu_task *task, rlx_end end)
{
    task->awaited = rlx_end_peer(end);
    return rlxInProgress;
}

RLX_INLINE rlxResult_t check_signature(const rlx_executor *x, const move *m, rlx_end end,
                                       rlx_signature theirs)
{
    if (theirs.bytes != m->signature.bytes || theirs.call != m->signature.call)
        return rlx_report_mismatch(x->rank, m->signature, rlx_end_peer(end), theirs);
    return rlxSuccess;
}

/* `i` counts the sources and then the destinations. */
static rlxResult_t find_net_link(rlx_executor *x, move *m, unsigned i)
{
    m->net_links[i] = rlx_net_find_link(&x->transport, rlx_end_peer(m->src[i]),
                                        rlx_end_link(m->src[i]) % RLX_LINK_CLASSES);
    return m->net_links[i] ? rlxSuccess : rlxSystemError;
}

static rlxResult_t find_request(rlx_executor *x, rlx_cpu_task *task, move *m, unsigned i)
{
    RLX_TRY(find_net_link(x, m, i));
    const rlx_net_request *request = rlx_net_peek(&x->transport, m->net_links[i]);
    if (!request) {
        /* What is only to be copied to the output can arrive there. */
        if (!(m->step->flags & RLX_STEP_REDUCES) && m->dst[0] == RLX_OUTPUT && m->slice.bytes)
            rlx_net_post_receive(m->net_links[i],
                                 (rlxNetBuffer_t){local_address(x, task, RLX_OUTPUT, &m->slice),
                                                  .bytes = m->slice.bytes});
        return wait_for(task, m->src[i]);
    }
    RLX_TRY(check_signature(x, m, m->src[i], request->header.signature));
    if (request->buffer.bytes != m->slice.bytes)
        return RLX_BLAME(rlxRemoteError, rlxErrorBadData, rlx_end_peer(m->src[i]),
                         "rank %d got %zu bytes from rank %d where it expected %u", x->rank,
                         request->buffer.bytes, rlx_end_peer(m->src[i]), m->slice.bytes);
    m->operands.reduction.src[i] = request->buffer.data;
    m->operands.reduction.scalar[i] = request->header.scalar;
    return rlxSuccess;
}

/* `remote`, here and below, is the step's. A constant 0 leaves out the code for other nodes.
 * Returns rlxInProgress if a slot has not come. */
RLX_INLINE rlxResult_t await_sources(rlx_executor *x, rlx_cpu_task *task, move *m, unsigned remote)
{
    for (unsigned i = 0; i < m->step->nsrc; i++) {
        const rlx_end end = m->src[i];
        if (remote >> i & 1) {
            RLX_TRY(find_request(x, task, m, i));
        } else if (rlx_end_is_link(end)) {
            bool by_ref;
            const rlx_slot *slot = rlx_link_peek(&x->links.in[rlx_end_link(end)], &by_ref);
            RLX_TRY(slot ? check_signature(x, m, end, slot->signature) : wait_for(task, end));
        }
    }
    return rlxSuccess;
}

/* Returns rlxInProgress if a link is full. */
RLX_INLINE rlxResult_t await_destinations(rlx_executor *x, rlx_cpu_task *task, move *m,
                                          unsigned remote)
{
    for (unsigned i = 0; i < m->step->ndst; i++) {
        const rlx_end end = m->dst[i];
        if (remote >> (m->step->nsrc + i) & 1) {
            RLX_TRY(find_net_link(x, m, m->step->nsrc + i));
            const rlx_net_link *link = m->net_links[m->step->nsrc + i];
            if (link->next_out - link->finished == x->depth)
                return wait_for(task, end);
        } else if (rlx_end_is_link(end) &&
                   !rlx_link_reserve(&x->links, &x->links.out[rlx_end_link(end)])) {
            return wait_for(task, end);
        }
    }
    return rlxSuccess;
}

/* Finds the sources on this node, and lists the destinations there that need the bytes. */
RLX_INLINE void open_ends(rlx_executor *x, const rlx_cpu_task *task, move *m, unsigned remote)
{
    rlx_reduction *f = &m->operands.reduction;
    /* In place, the output has just been read, and so is in the cache already. */
    rlx_writer *for_output = task->outgrows_cache && !task->call.in_place ? &x->past_cache : NULL;
    m->sending = rlx_sending_of(&task->call.op, m->step, &m->slice, task->outgrows_cache);
    for (unsigned i = 0; i < m->step->nsrc; i++) {
        if (!rlx_end_is_link(m->src[i])) {
            f->src[i] = local_address(x, task, m->src[i], &m->slice);
            f->scalar[i] = task->call.op.scalar;
        } else if (!(remote >> i & 1)) {
            rlx_host_link *link = &x->links.in[rlx_end_link(m->src[i])];
            f->src[i] = rlx_link_open_source(&x->links, link, m->slice.bytes,
                                             local_address(x, task, RLX_OUTPUT, &m->slice));
            f->scalar[i] = link->slot->scalar;
        }
    }
    f->ndst = 0;
    for (unsigned i = 0; i < m->step->ndst; i++) {
        const rlx_end end = m->dst[i];
        if (!rlx_end_is_link(end))
            rlx_operands_add_destination(&m->operands, local_address(x, task, end, &m->slice),
                                         end == RLX_OUTPUT ? for_output : NULL);
        else if (!(remote >> (m->step->nsrc + i) & 1))
            rlx_operands_add_link(&m->operands, &x->links, &x->links.out[rlx_end_link(end)],
                                  m->slice.bytes, &m->sending, for_output);
    }
}

/* The network can read any memory, so it sends in place whatever a peer on this node could read. */
static void *find_network_ref(const rlx_executor *x, const rlx_cpu_task *task, const move *m)
{
    rlx_chunking chunking;
    rlx_chunking_allow_zero_copy(&chunking, task->call.schedule, x->zero_copy, x->zero_copy,
                                 task->call.in_place);
    const unsigned may_be_ref = m->slice.bytes ? m->step->flags & chunking.zero_copy_flags : 0;
    if (!may_be_ref)
        return NULL;
    return local_address(x, task, may_be_ref & RLX_STEP_INPUT_BY_REF ? RLX_INPUT : RLX_OUTPUT,
                         &m->slice);
}

static rlxResult_t make_requests(rlx_executor *x, rlx_cpu_task *task, move *m)
{
    void *by_ref = find_network_ref(x, task, m);
    for (unsigned left = m->step->remote >> m->step->nsrc; left; left &= left - 1) {
        rlx_net_request *request = rlx_net_new_request(
            &x->transport, (rlxNetBuffer_t){by_ref, .bytes = m->slice.bytes}, &task->unsent);
        if (!request)
            return RLX_NO_MEMORY("a message");
        request->header.signature = m->signature;
        request->header.scalar = task->call.op.scalar;
        m->requests[__builtin_ctz(left)] = request;
        if (!by_ref)
            rlx_operands_add_destination(&m->operands, request->buffer.data, NULL);
    }
    return rlxSuccess;
}

RLX_INLINE void move_bytes(const rlx_executor *x, const rlx_cpu_task *task, move *m)
{
    const rlx_op op = rlx_word_op(task->call.op.call);
    const rlxDataType_t type = rlx_word_type(task->call.op.call);
    const size_t bytes = m->slice.bytes;

    if (m->step->nsrc == 1 && !(m->step->flags & RLX_STEP_REDUCES && op == RLX_OP_PREMUL)) {
        rlx_operands_copy(&m->operands, m->operands.reduction.src[0], bytes);
        return;
    }
    rlx_reduction_describe(&m->operands.reduction, m->step,
                           bytes >> __builtin_ctz(rlx_types[type].bytes), x->nranks);
    rlx_operands_reduce(&m->operands, rlx_reduce_select(type, op, x->reproducible), bytes,
                        x->staging);
}

RLX_INLINE void pass_slots_on(rlx_executor *x, const rlx_cpu_task *task, const move *m,
                              unsigned remote)
{
    rlx_wakes wakes = {0};
    for (unsigned i = 0; i < m->step->ndst; i++) {
        if (!rlx_end_is_link(m->dst[i]) || remote >> (m->step->nsrc + i) & 1)
            continue;
        rlx_host_link *link = &x->links.out[rlx_end_link(m->dst[i])];
        link->slot->scalar = task->call.op.scalar;
        rlx_link_send(&x->links, link, m->signature, m->slice.bytes, &m->sending, &wakes);
    }
    for (unsigned i = 0; i < m->step->nsrc; i++)
        if (rlx_end_is_link(m->src[i]) && !(remote >> i & 1))
            rlx_link_consume(&x->links, &x->links.in[rlx_end_link(m->src[i])], m->slice.bytes);
    if (wakes.bits)
        rlx_wakes_deliver(&wakes);
}

static rlxResult_t pass_requests_on(rlx_executor *x, rlx_cpu_task *task, const move *m)
{
    for (unsigned left = m->step->remote; left; left &= left - 1) {
        const unsigned i = __builtin_ctz(left);
        if (i < m->step->nsrc) {
            rlx_net_consume(&x->transport, m->net_links[i]);
            continue;
        }
        task->awaited = rlx_end_peer(m->src[i]);
        RLX_TRY(rlx_net_send(&x->transport, m->net_links[i], m->requests[i - m->step->nsrc]));
    }
    return rlx_net_flush(&x->transport);
}

RLX_INLINE rlxResult_t try_move(rlx_executor *x, rlx_cpu_task *task, move *m, unsigned remote)
{
    m->signature = sign(task, m->slice.chunk_bytes);
    RLX_TRY(await_sources(x, task, m, remote));
    RLX_TRY(await_destinations(x, task, m, remote));
    open_ends(x, task, m, remote);
    if (remote)
        RLX_TRY(make_requests(x, task, m));
    if (m->slice.bytes && m->operands.reduction.ndst)
        move_bytes(x, task, m);
    pass_slots_on(x, task, m, remote);
    return remote ? pass_requests_on(x, task, m) : rlxSuccess;
}

static __attribute__((noinline)) rlxResult_t try_move_between_nodes(rlx_executor *x,
                                                                    rlx_cpu_task *task, move *m)
{
    return try_move(x, task, m, m->step->remote);
}

/* What the network sends in place is in the task's count of unsent slices. */
static rlxResult_t try_drain(rlx_executor *x, rlx_cpu_task *task, const move *m)
{
    for (unsigned i = 0; i < m->step->ndst; i++) {
        if (!rlx_end_is_link(m->dst[i]) || m->step->remote >> (m->step->nsrc + i) & 1)
            continue;
        rlx_host_link *link = &x->links.out[rlx_end_link(m->dst[i])];
        if (!rlx_link_has_credit(link, link->refs_until))
            return wait_for(task, m->dst[i]);
    }
    return rlxSuccess;
}

/* Returns rlxInProgress if the lane has to wait, or has had a fair turn. */
RLX_INLINE rlxResult_t advance_lane(rlx_executor *x, rlx_cpu_task *task, unsigned lane, bool *moved)
{
    /* A short turn keeps a send from using up the swap buffers that a receive would bring back. */
    enum { TURN_SLICES = 64, TURN_BYTES = 64 * RLX_KIB };
    const rlx_schedule *s = task->call.schedule;
    rlx_cursor *at = &task->cursors[lane];
    move m;

    for (size_t slices = 0, bytes = 0; slices < TURN_SLICES; slices++) {
        const rlx_walk found =
            rlx_walk_seek(at, s, lane, &task->call.op.chunking, task->call.blocks, 0, &m.slice);
        if (found == RLX_WALK_DONE)
            return rlxSuccess;
        if (bytes >= TURN_BYTES)
            break;
        bytes += found == RLX_WALK_MOVE ? m.slice.bytes : 0;
        m.step = &rlx_schedule_steps(s)[at->step];
        m.src = rlx_step_ends(s, m.step);
        m.dst = m.src + m.step->nsrc;
        if (found == RLX_WALK_DRAIN)
            RLX_TRY(try_drain(x, task, &m));
        else
            RLX_TRY(m.step->remote ? try_move_between_nodes(x, task, &m)
                                   : try_move(x, task, &m, 0));
        rlx_walk_advance(at, found, &m.slice);
        *moved = true;
    }
    return rlxInProgress;
}

rlxResult_t rlx_executor_advance(rlx_executor *x, rlx_cpu_task *task, bool *moved)
{
    if (!task->started)
        start(x, task);
    for (unsigned left = task->unfinished_lanes; left; left &= left - 1) {
        const unsigned lane = __builtin_ctz(left);
        const rlxResult_t result = advance_lane(x, task, lane, moved);
        if (result == rlxSuccess)
            task->unfinished_lanes &= ~(1U << lane);
        else if (result != rlxInProgress)
            return result;
    }
    return rlxSuccess;
}

rlx_ringers rlx_executor_find_missing(const rlx_executor *x, const rlx_cpu_task *task)
{
    const rlx_schedule *s = task->call.schedule;
    const unsigned lanes = task->unfinished_lanes;
    if (!task->started || __builtin_popcount(lanes) != 1)
        return 0;
    const unsigned lane = __builtin_ctz(lanes);
    rlx_cursor at = task->cursors[lane];
    rlx_slice slice;
    if (rlx_walk_seek(&at, s, lane, &task->call.op.chunking, task->call.blocks, 0, &slice) !=
        RLX_WALK_MOVE)
        return 0;

    /* A step that was too wide goes on in the next ones. */
    rlx_ringers missing = 0;
    for (const rlx_step *step = &rlx_schedule_steps(s)[at.step]; !step->remote; step++) {
        const rlx_end *src = rlx_step_ends(s, step);
        for (unsigned i = 0; i < step->nsrc; i++) {
            bool by_ref;
            const rlx_host_link *link =
                rlx_end_is_link(src[i]) ? &x->links.in[rlx_end_link(src[i])] : NULL;
            if (link && !rlx_link_peek(link, &by_ref))
                missing |= rlx_ringer(link->local_rank);
        }
        if (!(step->flags & RLX_STEP_WIDE_DST))
            break;
    }
    return missing;
}

/* These two are for a peer that has left. It changes its links no more, so the answers hold for a
 * step that is still to come. */

static bool may_receive(rlx_executor *x, rlx_end end, bool remote)
{
    bool by_ref;
    if (!remote)
        return rlx_link_peek(&x->links.in[rlx_end_link(end)], &by_ref);
    const rlx_net_link *link =
        rlx_net_find_link(&x->transport, rlx_end_peer(end), rlx_end_link(end) % RLX_LINK_CLASSES);
    return !link || !rlx_net_has_drained(&x->transport, link->peer) || rlx_net_link_next(link);
}

static bool may_send(rlx_executor *x, rlx_end end, rlx_walk work)
{
    rlx_host_link *link = &x->links.out[rlx_end_link(end)];
    return rlx_link_has_credit(link, link->refs_until) &&
           (work == RLX_WALK_DRAIN || rlx_link_reserve(&x->links, link));
}

/* Returns a rank that has left, and from which `step` lacks a slice, a free slot or a release; or
 * -1. */
static int find_departed(rlx_executor *x, const rlx_node *node, const rlx_schedule *s,
                         const rlx_step *step, rlx_walk work)
{
    const rlx_end *ends = rlx_step_ends(s, step);
    for (unsigned i = work == RLX_WALK_DRAIN ? step->nsrc : 0; i < step->nsrc + step->ndst; i++) {
        const bool remote = step->remote >> i & 1;
        if (rlx_end_is_link(ends[i]) && rlx_node_has_left(node, rlx_end_peer(ends[i])) &&
            !(i < step->nsrc ? may_receive(x, ends[i], remote)
                             : remote || may_send(x, ends[i], work)))
            return rlx_end_peer(ends[i]);
    }
    return -1;
}

static rlxResult_t report_departed(const rlx_node *node, const rlx_cpu_task *task, int peer)
{
    char what[sizeof(rlx_call_name) + 32];
    if (rlx_is_p2p(task->call.kind))
        return rlx_node_report_left(node, peer,
                                    task->call.kind == RLX_SEND ? "the receive for its rlxSend"
                                                                : "the send for its rlxRecv");
    snprintf(what, sizeof what, "it in %s", rlx_name_collective(sign(task, 0)).text);
    return rlx_node_report_left(node, peer, what);
}

/* It looks a round ahead, so that a rank that is merely late does not hide one that has left. */
rlxResult_t rlx_executor_check_peers(rlx_executor *x, const rlx_node *node,
                                     const rlx_cpu_task *task)
{
    const rlx_schedule *s = task->call.schedule;
    for (unsigned left = task->unfinished_lanes; left; left &= left - 1) {
        const unsigned lane = __builtin_ctz(left);
        rlx_cursor at = task->cursors[lane];
        rlx_slice slice;
        rlx_walk work;
        while ((work = rlx_walk_seek(&at, s, lane, &task->call.op.chunking, task->call.blocks, 0,
                                     &slice)) != RLX_WALK_DONE &&
               at.lap <= task->cursors[lane].lap + 1) {
            const int peer = find_departed(x, node, s, &rlx_schedule_steps(s)[at.step], work);
            if (peer >= 0)
                return report_departed(node, task, peer);
            rlx_walk_advance(&at, work, &slice);
        }
    }
    return rlxSuccess;
}
