#include "host/executor.h"

#include "host/fold/fold.h"

#include <stdlib.h>
#include <string.h>

/* A step whose slots have all been found. */
typedef struct {
    const rlx_step *step;
    const rlx_end *src, *dst;
    rlx_slice slice;
    rlx_signature signature;
    rlx_slot *outgoing[RLX_MAX_ENDS];
    rlx_fold fold;
    rlx_writer *writers[RLX_MAX_ENDS]; /* for each of the fold's destinations that is a slot */
} move;

rlxResult_t rlx_executor_open(rlx_executor *x, const rlx_node *node, const rlx_geometry *geometry,
                              bool reproducible)
{
    x->rank = node->roster->rank;
    x->nranks = node->roster->nranks;
    x->reproducible = reproducible;
    x->pulse = &rlx_node_own_seat(node)->pulses[rlxMemHost];
    RLX_TRY(rlx_host_links_open(&x->links, node, geometry));
    x->scratch = aligned_alloc(RLX_LINE, geometry->slot_bytes[RLX_LINK_MAIN] *
                                             rlx_geometry_batch(geometry) * RLX_MAX_WIDENING);
    x->staging = aligned_alloc(RLX_LINE, geometry->slot_bytes[RLX_LINK_MAIN]);
    return x->scratch && x->staging ? rlxSuccess : RLX_NO_MEMORY("scratch");
}

void rlx_executor_close(rlx_executor *x)
{
    rlx_host_links_close(&x->links);
    free(x->scratch);
    free(x->staging);
}

static rlx_signature sign(const rlx_task *task, uint64_t chunk_bytes)
{
    return (rlx_signature){task->blocks ? chunk_bytes : task->op.signed_bytes,
                           (uint64_t)task->number << 32 | task->op.call};
}

RLX_INLINE void remember(rlx_executor *x, rlx_signature signature)
{
    rlx_past_call *entry = &x->pulse->calls[x->begun % RLX_HISTORY];
    x->hash = rlx_history_hash(x->hash, signature);
    /* A reader that acquires one of these also sees that the entry's old call is out of date. */
    __atomic_store_n(&entry->signature.bytes, signature.bytes, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->signature.call, signature.call, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->hash, x->hash, __ATOMIC_RELEASE);
    __atomic_store_n(&x->pulse->begun, ++x->begun, __ATOMIC_RELEASE);
}

void rlx_executor_begin(rlx_executor *x, rlx_task *task)
{
    for (unsigned lane = 0; lane < task->schedule->nlanes; lane++)
        task->cursors[lane] = rlx_walk_start(task->schedule, lane);
    task->unfinished_lanes = (1U << task->schedule->nlanes) - 1;
    task->number = 0;
    if (!rlx_is_p2p(task->kind)) {
        task->number = (uint32_t)x->begun + RLX_FIRST_CALL;
        remember(x, sign(task, 0));
    }
}

RLX_INLINE char *local_address(const rlx_executor *x, const rlx_task *task, rlx_end end,
                               const rlx_slice *slice)
{
    if (end == RLX_INPUT)
        return (char *)(task->op.send + slice->send_at);
    return end == RLX_OUTPUT ? (char *)(task->op.recv + slice->recv_at)
                             : x->scratch + slice->scratch_at;
}

/* Returns rlxInProgress if a slot has not come. */
RLX_INLINE rlxResult_t find_sources(rlx_executor *x, rlx_task *task, move *m)
{
    for (unsigned i = 0; i < m->step->nsrc; i++) {
        const rlx_end end = m->src[i];
        if (!rlx_end_is_link(end)) {
            m->fold.src[i] = local_address(x, task, end, &m->slice);
            m->fold.scalar[i] = task->op.scalar;
            continue;
        }
        bool lent;
        rlx_slot *slot = rlx_link_peek(&x->links, &x->links.in[rlx_end_link(end)], &lent);
        if (!slot) {
            task->awaited = rlx_end_peer(end);
            return rlxInProgress;
        }
        if (slot->signature.bytes != m->signature.bytes ||
            slot->signature.call != m->signature.call)
            return rlx_report_mismatch(x->rank, m->signature, rlx_end_peer(end), slot->signature);
        m->fold.src[i] =
            lent ? rlx_link_borrow(&x->links, &x->links.in[rlx_end_link(end)], slot->loan)
                 : rlx_slot_payload(slot, m->slice.bytes);
        m->fold.scalar[i] = slot->scalar;
    }
    return rlxSuccess;
}

RLX_INLINE bool lends(const rlx_host_link *link, uint64_t loan)
{
    return rlx_loan_region(loan) >= link->lends_from;
}

/* Lists those that need the bytes. Returns false if a link is full. */
RLX_INLINE bool find_destinations(rlx_executor *x, rlx_task *task, move *m, uint64_t loan)
{
    m->fold.ndst = 0;
    for (unsigned i = 0; i < m->step->ndst; i++) {
        const rlx_end end = m->dst[i];
        if (!rlx_end_is_link(end)) {
            m->writers[m->fold.ndst] = NULL;
            m->fold.dst[m->fold.ndst++] = local_address(x, task, end, &m->slice);
            continue;
        }
        rlx_host_link *link = &x->links.out[rlx_end_link(end)];
        m->outgoing[i] = rlx_link_reserve(&x->links, link);
        if (!m->outgoing[i]) {
            task->awaited = rlx_end_peer(end);
            return false;
        }
        if (!lends(link, loan)) {
            m->writers[m->fold.ndst] = &link->writer;
            m->fold.dst[m->fold.ndst++] = rlx_slot_payload(m->outgoing[i], m->slice.bytes);
        }
    }
    return true;
}

RLX_INLINE void copy_to_all(const move *m, const void *from)
{
    const bool large = m->slice.bytes >= RLX_LEAST_STREAMED;
    for (unsigned i = 0; i < m->fold.ndst; i++) {
        if (large && m->writers[i])
            rlx_writer_copy(m->writers[i], m->fold.dst[i], from, m->slice.bytes);
        else if (m->fold.dst[i] != from)
            memcpy(m->fold.dst[i], from, m->slice.bytes);
    }
}

RLX_INLINE bool any_link_streams(const move *m)
{
    for (unsigned i = 0; m->slice.bytes >= RLX_LEAST_STREAMED && i < m->fold.ndst; i++)
        if (m->writers[i] && rlx_writer_streams(m->writers[i]))
            return true;
    return false;
}

RLX_INLINE void move_bytes(const rlx_executor *x, const rlx_task *task, move *m)
{
    const rlx_step *step = m->step;
    const rlx_op op = rlx_word_op(task->op.call);
    rlx_fold *f = &m->fold;

    if (step->nsrc == 1 && !(step->flags & RLX_STEP_REDUCES && op == RLX_OP_PREMUL)) {
        copy_to_all(m, f->src[0]);
        return;
    }
    const rlxDataType_t type = rlx_word_type(task->op.call);
    rlx_fold_fn *fold = rlx_fold_select(type, op, x->reproducible);
    f->count = m->slice.bytes >> __builtin_ctz(rlx_types[type].bytes);
    f->nsrc = step->nsrc;
    f->raw = step->raw;
    f->nranks = x->nranks;
    f->final = step->flags & RLX_STEP_FINAL;
    f->wide_src = step->flags & RLX_STEP_WIDE_SRC;
    f->wide_dst = step->flags & RLX_STEP_WIDE_DST;
    if (!any_link_streams(m)) {
        fold(f);
        return;
    }

    /* The loops store through the cache, so the result goes to one local place and on from there.
     */
    rlx_fold local = *f;
    local.ndst = 1;
    local.dst[0] = m->writers[0] ? x->staging : f->dst[0];
    fold(&local);
    copy_to_all(m, local.dst[0]);
}

RLX_INLINE void pass_slots_on(rlx_executor *x, const rlx_task *task, const move *m, uint64_t loan)
{
    for (unsigned i = 0; i < m->step->ndst; i++) {
        if (!rlx_end_is_link(m->dst[i]))
            continue;
        rlx_host_link *link = &x->links.out[rlx_end_link(m->dst[i])];
        rlx_slot *slot = m->outgoing[i];
        slot->signature = m->signature;
        slot->scalar = task->op.scalar;
        if (lends(link, loan))
            slot->loan = loan;
        rlx_link_publish(link, slot, lends(link, loan));
    }
    for (unsigned i = 0; i < m->step->nsrc; i++)
        if (rlx_end_is_link(m->src[i]))
            rlx_link_return(&x->links.in[rlx_end_link(m->src[i])]);
}

RLX_INLINE rlxResult_t try_move(rlx_executor *x, rlx_task *task, move *m)
{
    const uint64_t loan = rlx_walk_loan(&task->op, m->step, &m->slice);
    m->signature = sign(task, m->slice.chunk_bytes);
    RLX_TRY(find_sources(x, task, m));
    if (!find_destinations(x, task, m, loan))
        return rlxInProgress;
    if (m->slice.bytes && m->fold.ndst)
        move_bytes(x, task, m);
    pass_slots_on(x, task, m, loan);
    return rlxSuccess;
}

static rlxResult_t try_drain(rlx_executor *x, rlx_task *task, const move *m)
{
    for (unsigned i = 0; i < m->step->ndst; i++) {
        if (!rlx_end_is_link(m->dst[i]))
            continue;
        rlx_host_link *link = &x->links.out[rlx_end_link(m->dst[i])];
        if (!rlx_link_has_credit(link, link->lent_until)) {
            task->awaited = rlx_end_peer(m->dst[i]);
            return rlxInProgress;
        }
    }
    return rlxSuccess;
}

/* Returns rlxInProgress if the lane has to wait, or has had a fair turn. */
RLX_INLINE rlxResult_t advance_lane(rlx_executor *x, rlx_task *task, unsigned lane, bool *moved)
{
    enum { TURN = 64 }; /* slices */
    const rlx_schedule *s = task->schedule;
    rlx_cursor *at = &task->cursors[lane];
    move m;

    for (int i = 0; i < TURN; i++) {
        const rlx_walk found = rlx_walk_seek(at, s, lane, &task->op.cut, task->blocks, 0, &m.slice);
        if (found == RLX_WALK_DONE)
            return rlxSuccess;
        m.step = &rlx_schedule_steps(s)[at->step];
        m.src = rlx_step_ends(s, m.step);
        m.dst = m.src + m.step->nsrc;
        RLX_TRY(found == RLX_WALK_MOVE ? try_move(x, task, &m) : try_drain(x, task, &m));
        rlx_walk_advance(at, found, &m.slice);
        *moved = true;
    }
    return rlxInProgress;
}

rlxResult_t rlx_executor_advance(rlx_executor *x, rlx_task *task, bool *moved)
{
    /* A scalar in memory may be the output of an earlier call, so it is read no sooner than this.
     */
    if (task->op.scalar_bytes) {
        uint64_t bits = 0;
        memcpy(&bits, (const void *)task->op.scalar, task->op.scalar_bytes);
        task->op.scalar = bits;
        task->op.scalar_bytes = 0;
    }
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

rlxResult_t rlx_executor_report_timeout(const rlx_executor *x, const rlx_task *task, double seconds)
{
    const rlx_block *block = task->blocks ? &task->blocks[task->awaited] : NULL;
    return rlx_report_timeout(x->rank,
                              sign(task, block ? rlx_max(block->send_bytes, block->recv_bytes) : 0),
                              task->awaited, seconds);
}
