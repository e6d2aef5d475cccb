#include "host/cpu/fast_path.h"

#include "host/cpu/operands.h"

#define NO_INPUT RLX_MAX_ENDS

/* One lane, whose steps each move one slice, and none of it left to the time of the call. */
static bool is_small_and_plain(const rlx_executor *x, const rlx_task *task)
{
    const rlx_schedule *s = task->schedule;
    return task->op.chunking.stride <= task->op.chunking.slot_bytes && s->nlanes == 1 &&
           s->lane_start[1] <= RLX_FAST_STEPS && !task->blocks &&
           rlx_word_op(task->op.call) != RLX_OP_PREMUL &&
           !(rlx_is_p2p(task->kind) && task->root == x->rank);
}

/* False if the step has an end other than links, the input as a source, and the output as the first
 * destination. */
static bool record_ends(rlx_fast_call *r, rlx_fast_step *to, rlx_executor *x, size_t *nlinks)
{
    const rlx_step *step = to->step;
    const rlx_end *ends = rlx_step_ends(r->schedule, step);
    for (unsigned i = 0; i < step->nsrc + step->ndst; i++) {
        const bool is_source = i < step->nsrc;
        if (is_source && ends[i] == RLX_INPUT) {
            to->input = i;
        } else if (i == step->nsrc && ends[i] == RLX_OUTPUT) {
            to->writes_output = true;
        } else if (rlx_end_is_link(ends[i]) && !step->remote && *nlinks < RLX_FAST_LINKS) {
            r->links[(*nlinks)++] =
                &(is_source ? x->links.in : x->links.out)[rlx_end_link(ends[i])];
            to->nout += !is_source;
        } else {
            return false;
        }
    }
    return true;
}

static bool record(rlx_fast_call *r, rlx_executor *x, const rlx_task *task)
{
    const rlxDataType_t type = rlx_word_type(task->op.call);
    rlx_reduce_fn *loop = rlx_reduce_select(type, rlx_word_op(task->op.call), x->reproducible);
    size_t nlinks = 0;

    r->schedule = task->schedule;
    r->chunking = task->op.chunking;
    r->chunking.zero_copy_flags = 0;
    r->nsteps = task->schedule->lane_start[1];
    for (unsigned i = 0; i < r->nsteps; i++) {
        const rlx_step *step = &rlx_schedule_steps(task->schedule)[i];
        rlx_slice slice = {0};
        rlx_walk_locate(&(rlx_cursor){0}, step, &task->op.chunking, NULL, 0, &slice);
        if (slice.send_at > UINT32_MAX || slice.recv_at > UINT32_MAX)
            return false;
        r->steps[i] = (rlx_fast_step){step->nsrc > 1 ? loop : NULL,
                                      step,
                                      slice.send_at,
                                      slice.recv_at,
                                      slice.bytes,
                                      slice.bytes / rlx_types[type].bytes,
                                      .input = NO_INPUT};
        if (!record_ends(r, &r->steps[i], x, &nlinks))
            return false;
    }
    return true;
}

void rlx_fast_path_learn(rlx_fast_path *table, rlx_executor *x, const rlx_task *task)
{
    if (!is_small_and_plain(x, task))
        return;
    const rlx_fast_key key = rlx_fast_key_of(task);
    rlx_fast_call *r = rlx_fast_path_entry(table, key);
    if (rlx_fast_keys_match(r->key, key))
        return;
    if (!rlx_fast_keys_match(r->missed, key)) {
        r->missed = key;
        r->refused = false;
    } else if (!r->refused) {
        r->refused = !record(r, x, task);
        r->key = r->refused ? (rlx_fast_key){0} : key;
    }
}

RLX_INLINE bool poll_again(unsigned *polls)
{
    if (!*polls)
        return false;
    --*polls;
    rlx_cpu_relax();
    return true;
}

RLX_INLINE bool await_source(const rlx_host_link *link, rlx_signature signature, size_t bytes,
                             unsigned *polls)
{
    bool by_ref;
    const rlx_slot *slot;
    for (;;) {
        rlx_link_prefetch(link, bytes);
        if ((slot = rlx_link_peek(link, &by_ref)))
            return slot->signature.bytes == signature.bytes &&
                   slot->signature.call == signature.call;
        if (!poll_again(polls))
            return false;
    }
}

/* Returns the next step's links, or NULL if this one has to wait, having changed nothing. */
RLX_INLINE rlx_host_link *const *run_step(const rlx_fast_step *s, rlx_host_link *const *in,
                                          rlx_executor *x, const rlx_operation *op,
                                          rlx_signature signature, unsigned *polls)
{
    const unsigned nsrc = s->step->nsrc, nout = s->nout;
    const size_t bytes = s->bytes;
    const rlx_slice slice = {s->send_at, s->recv_at, .bytes = s->bytes};
    const rlx_sending sending =
        bytes < RLX_LEAST_PLACED ? (rlx_sending){0} : rlx_sending_of(op, s->step, &slice, false);
    void *const output = (void *)(op->recv + s->recv_at);
    rlx_host_link *const *out = in + nsrc - (s->input != NO_INPUT), *const * link;
    rlx_operands p;

    for (link = in; link < out; link++)
        if (!await_source(*link, signature, bytes, polls))
            return NULL;
    for (unsigned i = 0; i < nout; i++)
        while (!rlx_link_reserve(&x->links, out[i]))
            if (!poll_again(polls))
                return NULL;

    link = in;
    p.reduction.src[0] = (const void *)(op->send + s->send_at);
    for (unsigned i = 0; i < nsrc; i++)
        p.reduction.src[i] = i == s->input
                                 ? (const void *)(op->send + s->send_at)
                                 : rlx_link_open_source(&x->links, *link++, bytes, output);
    p.reduction.ndst = 0;
    if (s->writes_output)
        rlx_operands_add_destination(&p, output, NULL);
    for (unsigned i = 0; i < nout; i++)
        rlx_operands_add_link(&p, &x->links, out[i], bytes, &sending, NULL);

    if (bytes && s->loop && p.reduction.ndst) {
        rlx_reduction_describe(&p.reduction, s->step, s->count, x->nranks);
        rlx_operands_reduce(&p, s->loop, bytes, x->staging);
    } else if (bytes) {
        rlx_operands_copy(&p, p.reduction.src[0], bytes);
    }

    rlx_wakes wakes = {0};
    for (unsigned i = 0; i < nout; i++)
        rlx_link_send(&x->links, out[i], signature, bytes, &sending, &wakes);
    for (; in < out; in++)
        rlx_link_consume(&x->links, *in, bytes);
    if (wakes.bits)
        rlx_wakes_deliver(&wakes);
    return out + nout;
}

/* A link that only receives has no reference to wait for. */
static bool refs_are_released(rlx_host_link *const *link, rlx_host_link *const *end, unsigned polls)
{
    for (; link < end; link++)
        while (!rlx_link_has_credit(*link, (*link)->refs_until))
            if (!poll_again(&polls))
                return false;
    return true;
}

bool rlx_fast_call_run(const rlx_fast_call *call, rlx_executor *x, const rlx_task *task,
                       unsigned polls, rlx_fast_position *at)
{
    const rlx_signature signature = rlx_executor_announce(x, task);
    rlx_host_link *const *links = call->links;
    unsigned done = 0;

    while (done < call->nsteps &&
           (links = run_step(&call->steps[done], links, x, &task->op, signature, &polls)))
        done++;
    if (links &&
        (!task->op.chunking.zero_copy_flags || refs_are_released(call->links, links, polls)))
        return true;
    *at = (rlx_fast_position){signature.call >> 32, done, true};
    return false;
}
