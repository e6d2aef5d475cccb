#include "algos/schedule/builder.h"

#include "base/error.h"
#include "base/vector.h"

#include <string.h>

struct rlx_builder {
    rlx_place at;
    rlxResult_t result;
    rlx_schedule head;
    RLX_VECTOR(rlx_step) steps;
    RLX_VECTOR(rlx_end) ends;
    int chunk, span; /* of the step being described */
    RLX_VECTOR(rlx_end) src, dst;
};

static void require(rlx_builder *b, bool holds, const char *rule)
{
    if (!holds && b->result == rlxSuccess)
        b->result = RLX_FAIL(rlxInternalError, "a schedule breaks a rule: %s", rule);
}

static void require_memory(rlx_builder *b, bool got)
{
    if (!got && b->result == rlxSuccess)
        b->result = RLX_NO_MEMORY("a schedule");
}

void rlx_build_shape(rlx_builder *b, int nchunks, rlx_link_class link_class, unsigned flags)
{
    require(b, b->steps.count == 0, "its shape comes before its steps");
    b->head.nchunks = nchunks;
    b->head.link_class = link_class;
    b->head.flags = flags;
}

void rlx_build_lane(rlx_builder *b)
{
    if (b->steps.count == b->head.lane_start[b->head.nlanes])
        return;
    require(b, b->head.nlanes < RLX_MAX_LANES, "it has at most RLX_MAX_LANES lanes");
    if (b->result != rlxSuccess)
        return;
    for (int i = ++b->head.nlanes; i <= RLX_MAX_LANES; i++)
        b->head.lane_start[i] = b->steps.count;
}

void rlx_build_begin(rlx_builder *b, int chunk, int span)
{
    require(b, chunk >= 0 && span > 0 && chunk + span <= b->head.nchunks, "steps name its chunks");
    require(b, span == 1 || b->head.flags & RLX_SCHEDULE_WHOLE, "only whole schedules have spans");
    b->chunk = chunk;
    b->span = span;
    b->src.count = b->dst.count = 0;
}

static void check_end(rlx_builder *b, rlx_end end)
{
    if (rlx_end_is_link(end))
        require(b, rlx_end_peer(end) < b->at.n && rlx_end_peer(end) != b->at.me,
                "links lead to other ranks");
    if (end == RLX_SCRATCH)
        require(b, b->head.nlanes == 0, "only the first lane has scratch");
}

void rlx_build_source(rlx_builder *b, rlx_end end)
{
    if (end == NOWHERE)
        return;
    check_end(b, end & ~RAW_BIT);
    require_memory(b, RLX_PUSH(b->src, raw_if(end == RLX_INPUT, end)));
}

void rlx_build_destination(rlx_builder *b, rlx_end end)
{
    if (end == NOWHERE)
        return;
    check_end(b, end);
    require(b, end != RLX_INPUT, "the input is never written");
    /* A GPU has room for no more, unless the job is large enough for wide steps. */
    require(b, end != RLX_SCRATCH || b->head.flags & RLX_SCHEDULE_WHOLE,
            "only whole schedules store to scratch");
    require_memory(b, RLX_PUSH(b->dst, end));
}

void rlx_build_to_all(rlx_builder *b)
{
    for (int i = 1; i < b->at.n; i++)
        rlx_build_destination(b, peer(wrap(b->at.me + i, b->at.n)));
}

void rlx_build_from_all(rlx_builder *b)
{
    for (int rank = 0; rank < b->at.n; rank++)
        rlx_build_source(b, rank == b->at.me ? RLX_INPUT : raw_if(true, peer(rank)));
}

static bool contains(const rlx_end *ends, size_t count, rlx_end end)
{
    for (size_t i = 0; i < count; i++)
        if ((ends[i] & ~RAW_BIT) == end)
            return true;
    return false;
}

/* A step may send by reference if a copy of what it sends stays in one of the user's buffers. */
static unsigned ref_flag(const rlx_end *src, size_t nsrc, const rlx_end *dst, size_t ndst)
{
    bool sends = false;
    for (size_t i = 0; i < ndst; i++)
        sends |= rlx_end_is_link(dst[i]);
    if (sends && nsrc == 1 && contains(src, 1, RLX_INPUT))
        return RLX_STEP_INPUT_BY_REF;
    if (sends && (contains(dst, ndst, RLX_OUTPUT) || (nsrc == 1 && src[0] == RLX_OUTPUT)))
        return RLX_STEP_OUTPUT_BY_REF;
    return 0;
}

static bool is_remote(const rlx_builder *b, rlx_end end)
{
    return rlx_end_is_link(end) && !rlx_layout_together(b->at.layout, b->at.me, rlx_end_peer(end));
}

/* Whether the step only copies between `buffer` and a link on this node. */
static bool is_plain_copy(const rlx_builder *b, const rlx_step *s, rlx_end buffer)
{
    const rlx_end *ends = b->ends.at + s->first_end;
    return s->nsrc == 1 && s->ndst == 1 && !s->remote && !(s->flags & RLX_STEP_REDUCES) &&
           ends[buffer == RLX_OUTPUT] == buffer && rlx_end_is_link(ends[buffer != RLX_OUTPUT]);
}

/* `s` is about to become the lane's next step. */
static bool joins(const rlx_builder *b, const rlx_step *s)
{
    const size_t in_lane = b->steps.count - b->head.lane_start[b->head.nlanes];
    const rlx_end buffer = s->flags & RLX_STEP_READS_INPUT ? RLX_INPUT : RLX_OUTPUT;
    const unsigned link = buffer != RLX_OUTPUT;
    if (!in_lane || b->head.flags & RLX_SCHEDULE_WHOLE || !is_plain_copy(b, s, buffer))
        return false;
    for (size_t back = 1; back < RLX_MAX_JOINED; back++) {
        const rlx_step *earlier = &b->steps.at[b->steps.count - back];
        if (!is_plain_copy(b, earlier, buffer) || earlier->chunk == s->chunk ||
            b->ends.at[earlier->first_end + link] == b->ends.at[s->first_end + link])
            return false;
        if (!(earlier->flags & RLX_STEP_JOINS))
            break;
    }
    return true;
}

static void emit(rlx_builder *b, const rlx_end *src, size_t nsrc, const rlx_end *dst, size_t ndst,
                 unsigned flags)
{
    require_memory(b, RLX_RESERVE(b->steps, 1) && RLX_RESERVE(b->ends, nsrc + ndst));
    if (b->result != rlxSuccess)
        return;

    rlx_step s = {
        .first_end = b->ends.count, .chunk = b->chunk, .span = b->span, .nsrc = nsrc, .ndst = ndst};
    s.flags = flags | ref_flag(src, nsrc, dst, ndst);
    if (nsrc > 1 || flags & RLX_STEP_FINAL)
        s.flags |= RLX_STEP_REDUCES;
    if (contains(src, nsrc, RLX_INPUT))
        s.flags |= RLX_STEP_READS_INPUT;
    for (size_t i = 0; i < nsrc; i++) {
        s.raw |= (src[i] & RAW_BIT ? 1 : 0) << i;
        b->ends.at[b->ends.count++] = src[i] & ~RAW_BIT;
    }
    for (size_t i = 0; i < ndst; i++)
        b->ends.at[b->ends.count++] = dst[i];
    for (size_t i = 0; i < nsrc + ndst; i++)
        s.remote |= is_remote(b, b->ends.at[s.first_end + i]) << i;
    s.flags |= joins(b, &s) ? RLX_STEP_JOINS : 0;
    b->steps.at[b->steps.count++] = s;
}

void rlx_build_end(rlx_builder *b, unsigned flags)
{
    static const rlx_end scratch = RLX_SCRATCH;
    require(b, b->src.count && b->dst.count, "a step has a source and a destination");
    if (b->result != rlxSuccess)
        return;

    /* With too many sources, it reduces from the left and keeps the unrounded result in scratch. */
    rlx_end *src = b->src.at;
    size_t nsrc = b->src.count;
    unsigned wide = 0;
    /* Where blocks vary, this flag picks the chunk's size, which all the parts have to share. */
    const unsigned sized = contains(src, nsrc, RLX_INPUT) ? RLX_STEP_READS_INPUT : 0;
    for (; nsrc > RLX_MAX_ENDS; nsrc -= RLX_MAX_ENDS - 1) {
        check_end(b, RLX_SCRATCH);
        require(b, !(b->head.flags & RLX_SCHEDULE_WHOLE), "whole schedules have narrow steps");
        emit(b, src, RLX_MAX_ENDS, &scratch, 1, sized | wide | RLX_STEP_WIDE_DST);
        src += RLX_MAX_ENDS - 1;
        src[0] = RLX_SCRATCH;
        wide = RLX_STEP_WIDE_SRC;
    }
    const size_t first = rlx_min(b->dst.count, RLX_MAX_ENDS);
    emit(b, src, nsrc, b->dst.at, first, sized | wide | flags);

    /* With too many destinations, the rest get a copy of the source, or else of the output. */
    const rlx_end again = nsrc == 1 && contains(src, 1, RLX_INPUT) ? src[0] : RLX_OUTPUT;
    for (size_t i = first; i < b->dst.count; i += RLX_MAX_ENDS) {
        require(b, again != RLX_OUTPUT || contains(b->dst.at, first, RLX_OUTPUT),
                "a wide step writes the output first");
        emit(b, &again, 1, b->dst.at + i, rlx_min(b->dst.count - i, RLX_MAX_ENDS), 0);
    }
}

void rlx_build_step(rlx_builder *b, int chunk, int span, rlx_ends src, rlx_ends dst, unsigned flags)
{
    rlx_build_begin(b, chunk, span);
    for (size_t i = 0; i < src.count; i++)
        rlx_build_source(b, src.ends[i]);
    for (size_t i = 0; i < dst.count; i++)
        rlx_build_destination(b, dst.ends[i]);
    rlx_build_end(b, flags);
}

static rlx_schedule *assemble(rlx_builder *b)
{
    const size_t step_bytes = b->steps.count * sizeof(rlx_step),
                 end_bytes = b->ends.count * sizeof(rlx_end);
    b->head.bytes = sizeof b->head + step_bytes + end_bytes;
    rlx_schedule *schedule = malloc(b->head.bytes);
    require_memory(b, schedule);
    if (schedule) {
        *schedule = b->head;
        memcpy(schedule + 1, b->steps.at, step_bytes);
        memcpy((char *)(schedule + 1) + step_bytes, b->ends.at, end_bytes);
    }
    return schedule;
}

rlxResult_t rlx_build(rlx_describe_fn *describe, rlx_place at, rlx_schedule **schedule)
{
    rlx_builder b = {.at = at, .head = {.nchunks = 1, .link_class = RLX_LINK_MAIN}};
    describe(&b, at);
    rlx_build_lane(&b);
    require(&b, b.steps.count, "it has a step");
    *schedule = b.result == rlxSuccess ? assemble(&b) : NULL;
    free(b.steps.at);
    free(b.ends.at);
    free(b.src.at);
    free(b.dst.at);
    return b.result;
}
