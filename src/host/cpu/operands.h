/* The sources and destinations of one slice on this node, and the copy or reduction between them.
 * The executor and the fast path share this, on the thread that has the engine's claim. */
#pragma once

#include "algos/schedule/walk.h"
#include "host/reduce/reduce.h"
#include "transport/shm/slice.h"

#include <string.h>

typedef struct {
    rlx_reduction reduction;
    rlx_writer *writers[RLX_MAX_ENDS]; /* by destination; NULL for one that is simply stored to */
} rlx_operands;

RLX_INLINE void rlx_operands_add_destination(rlx_operands *p, void *at, rlx_writer *writer)
{
    p->writers[p->reduction.ndst] = writer;
    p->reduction.dst[p->reduction.ndst++] = at;
}

/* One reference is better than copies to several readers, or of what is too large for the cache. */
RLX_INLINE rlx_sending rlx_sending_of(const rlx_operation *op, const rlx_step *step,
                                      const rlx_slice *slice, bool is_large)
{
    return (rlx_sending){.ref = rlx_walk_ref(op, step, slice),
                         .direct_write = rlx_walk_direct_write(op, step, slice),
                         .is_copy = step->nsrc == 1,
                         .is_final = step->flags & RLX_STEP_FINAL,
                         .is_one_of_many = op->chunking.stride < op->chunking.total,
                         .prefers_ref = is_large || step->ndst > 2};
}

/* Opens a reserved link as a destination. A peer's output is written as this rank's own is. */
RLX_INLINE void rlx_operands_add_link(rlx_operands *p, const rlx_host_links *links,
                                      rlx_host_link *link, size_t bytes, const rlx_sending *sending,
                                      rlx_writer *for_output)
{
    void *at = rlx_link_open_destination(links, link, bytes, sending);
    if (at)
        rlx_operands_add_destination(p, at,
                                     link->place == RLX_IN_OUTPUT ? for_output : &link->writer);
}

/* Sets all of a reduction that does not depend on the buffers. */
RLX_INLINE void rlx_reduction_describe(rlx_reduction *f, const rlx_step *step, size_t count,
                                       int nranks)
{
    f->count = count;
    f->nsrc = step->nsrc;
    f->raw = step->raw;
    f->nranks = nranks;
    f->final = step->flags & RLX_STEP_FINAL;
    f->wide_src = step->flags & RLX_STEP_WIDE_SRC;
    f->wide_dst = step->flags & RLX_STEP_WIDE_DST;
}

RLX_INLINE void rlx_operands_copy(const rlx_operands *p, const void *from, size_t bytes)
{
    for (unsigned i = 0; i < p->reduction.ndst; i++) {
        if (p->reduction.dst[i] == from)
            continue;
        if (bytes >= RLX_LEAST_STREAMED && p->writers[i])
            rlx_writer_copy(p->writers[i], p->reduction.dst[i], from, bytes);
        else
            memcpy(p->reduction.dst[i], from, bytes);
    }
}

/* `staging` has room for the slice. */
RLX_INLINE void rlx_operands_reduce(rlx_operands *p, rlx_reduce_fn *loop, size_t bytes,
                                    char *staging)
{
    rlx_reduction *f = &p->reduction;
    f->streamed = false;
    for (unsigned i = 0; bytes >= RLX_LEAST_STREAMED && i < f->ndst; i++)
        f->streamed |= p->writers[i] && p->writers[i]->way == RLX_WAY_STREAMED;
    if (!f->streamed || f->ndst == 1) {
        loop(f);
        return;
    }

    /* The loops stream to only one destination, so the result is made locally and copied. */
    rlx_reduction local = *f;
    local.ndst = 1;
    local.streamed = false;
    local.dst[0] = p->writers[0] ? staging : f->dst[0];
    loop(&local);
    rlx_operands_copy(p, local.dst[0], bytes);
}
