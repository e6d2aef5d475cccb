#include "algos/check/dedicated_checker.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

#define CELL RLX_CHECKED_CELL
#define MAX_CHANNELS 4
#define MAX_SLICE_CELLS 32
#define MAX_CELLS 16384

/* A block's parts run side by side. Each cell of a slice of packets has a thread of its own. */
enum {
    FIRST_WARP,
    COPY_IN,
    REDUCE,
    COPY_OUT,
    FIRST_THREAD,
    PARTS = FIRST_THREAD + MAX_SLICE_CELLS
};

typedef struct {
    uint64_t value, flag;
} packet;

/* What a block has from one peer. */
typedef struct {
    uint64_t headers[2], signal;
    packet packets[2][MAX_SLICE_CELLS];
    uint64_t stages[RLX_STAGES][MAX_SLICE_CELLS];
    bool has_slot; /* the interpreter's, which lies in the first stage */
} inbox;

typedef struct {
    inbox from[RLX_MAX_CLIQUE];
    uint64_t epoch, hops, signals;
    uint32_t steps[PARTS]; /* that each part has taken in this call */
    bool has_headers;
} block;

typedef struct {
    block blocks[MAX_CHANNELS];
    uint64_t memory[2 * MAX_CELLS], *send, *recv;
    int call;
} rank_state;

typedef struct {
    const rlx_checked_call *calls;
    int nranks;
    rlx_flaw flaw;
    rank_state ranks[RLX_MAX_CLIQUE];
    bool touched_outside_call;
} world;

/* One part of one block, about to take a step. */
typedef struct {
    world *w;
    int rank;
    unsigned channel;
    block *own;
    const rlx_chunking *chunking;
    bool reduces, gathers, zero_copy;
} actor;

typedef enum { WAITS, MOVED, DONE } outcome;

static uint64_t input_symbol(int call, int rank, size_t cell)
{
    return rlx_mix(rlx_mix(call, rank), cell);
}

static inbox *inbox_at(const actor *a, int owner, int sender)
{
    return &a->w->ranks[owner].blocks[a->channel].from[sender];
}

static uint64_t slice_offset(const actor *a, uint32_t round)
{
    const rlx_chunking *chunking = a->chunking;
    return (uint64_t)chunking->slot_bytes * (a->channel * chunking->rounds + round);
}

static unsigned count_cells(const actor *a, int chunk, uint32_t round)
{
    return rlx_slice_bytes(rlx_chunk_bytes(a->chunking, chunk), slice_offset(a, round),
                           a->chunking->slot_bytes) /
           CELL;
}

/* A slice in one of `owner`'s buffers. */
static uint64_t *slice_of(const actor *a, int owner, unsigned buffer, int chunk, uint32_t round)
{
    const rank_state *r = &a->w->ranks[owner];
    a->w->touched_outside_call |= r->call != a->w->ranks[a->rank].call;
    return (buffer == RLX_CHUNKING_SEND_HAS_ALL ? r->send : r->recv) +
           (rlx_chunk_offset(a->chunking, buffer, chunk) + slice_offset(a, round)) / CELL;
}

static uint64_t *input(const actor *a, int owner, int chunk, uint32_t round)
{
    return slice_of(a, owner, RLX_CHUNKING_SEND_HAS_ALL, chunk, round);
}

static uint64_t *output(const actor *a, int owner, int chunk, uint32_t round)
{
    return slice_of(a, owner, RLX_CHUNKING_RECV_HAS_ALL, chunk, round);
}

static packet *packet_at(const actor *a, int owner, int sender, uint64_t hop, unsigned x)
{
    const unsigned buffer = a->w->flaw == RLX_FLAW_ONE_PACKET_BUFFER ? 0 : hop % 2;
    return &inbox_at(a, owner, sender)->packets[buffer][x];
}

/* The thread sends, reduces and gathers, in one step each. */
static outcome step_thread(const actor *a, unsigned x, uint32_t step)
{
    const bool one_shot = a->chunking->kernel == RLX_KERNEL_ONE_SHOT;
    const int n = a->w->nranks, me = a->rank, own = one_shot ? 0 : me;
    const uint64_t first = a->own->hops + 1, last = a->own->hops + rlx_packet_hops(a->chunking);
    const uint64_t hop = step == 1 ? first : last;
    const bool reduces = step == 1 && a->reduces && x < count_cells(a, own, 0);
    const bool gathers = step == 2 && a->gathers && !one_shot;
    uint64_t sum = 0;

    for (int p = 0; p < n; p++) {
        const int chunk = a->reduces && !one_shot ? p : own;
        if (step == 0 && x < count_cells(a, chunk, 0))
            *packet_at(a, p, me, first, x) = (packet){input(a, me, chunk, 0)[x], first};
        if ((reduces || (gathers && x < count_cells(a, p, 0))) &&
            packet_at(a, me, p, hop, x)->flag != hop)
            return WAITS;
        sum = rlx_mix(sum, packet_at(a, me, p, hop, x)->value);
    }
    for (int p = 0; p < n; p++) {
        if (reduces && first != last)
            *packet_at(a, p, me, last, x) = (packet){sum, last};
        else if (reduces)
            output(a, me, own, 0)[x] = sum;
        else if (gathers && x < count_cells(a, p, 0))
            output(a, me, p, 0)[x] = packet_at(a, me, p, hop, x)->value;
    }
    return step < 3 ? MOVED : DONE;
}

static bool has_signals(const actor *a, uint64_t count)
{
    for (int p = 0; p < a->w->nranks; p++)
        if (a->own->from[p].signal < a->own->signals + count)
            return false;
    return true;
}

static void send_signal(const actor *a, uint64_t count)
{
    for (int p = 0; p < a->w->nranks; p++)
        inbox_at(a, p, a->rank)->signal = a->own->signals + count;
}

static outcome step_copy(const actor *a, bool copies_in, uint32_t round)
{
    const rlx_flaw flaw = a->w->flaw;
    if (copies_in
            ? round >= a->own->steps[COPY_OUT] + RLX_STAGES + (flaw == RLX_FLAW_REUSES_STAGE_EARLY)
            : !has_signals(a, rlx_signals_to_copy_out(round) - (flaw == RLX_FLAW_COPIES_OUT_EARLY)))
        return WAITS;
    for (int p = 0; p < a->w->nranks && (copies_in ? a->reduces : a->gathers); p++) {
        uint64_t *stage = a->own->from[p].stages[round % RLX_STAGES];
        if (p != a->rank)
            memcpy(copies_in ? stage : output(a, a->rank, p, round),
                   copies_in ? input(a, a->rank, p, round) : stage,
                   count_cells(a, p, round) * sizeof *stage);
    }
    return MOVED;
}

static outcome step_reduce(const actor *a, uint32_t round)
{
    const int me = a->rank;
    if (a->zero_copy ? !a->own->has_headers
                     : !has_signals(a, rlx_signals_to_reduce(round) -
                                           (a->w->flaw == RLX_FLAW_REDUCES_EARLY)))
        return WAITS;
    for (unsigned x = 0; x < count_cells(a, me, round); x++) {
        uint64_t sum = a->reduces ? 0 : input(a, me, me, round)[x];
        for (int p = 0; p < a->w->nranks && a->reduces; p++)
            sum = rlx_mix(sum, a->zero_copy || p == me
                                   ? input(a, p, me, round)[x]
                                   : inbox_at(a, p, me)->stages[round % RLX_STAGES][x]);
        for (int p = 0; p < a->w->nranks; p++) {
            if (p == me || (a->gathers && a->zero_copy))
                output(a, p, me, round)[x] = sum;
            else if (a->gathers)
                inbox_at(a, p, me)->stages[round % RLX_STAGES][x] = sum;
        }
    }
    return MOVED;
}

/* `s` counts the first warp's steps after the headers. */
static outcome step_signals(const actor *a, uint32_t s)
{
    const uint32_t *steps = a->own->steps, rounds = a->chunking->rounds;
    const uint32_t last = a->zero_copy ? 0 : rlx_pipeline_signals(rounds) - 1;
    if (s > last)
        return !a->zero_copy || has_signals(a, 1) || a->w->flaw == RLX_FLAW_OWNER_LEAVES_EARLY
                   ? DONE
                   : WAITS;
    if (s == last ? steps[a->zero_copy ? REDUCE : COPY_OUT] < rounds
                  : (s < rounds && steps[COPY_IN] <= s) || steps[REDUCE] + RLX_REDUCE_LAG <= s)
        return WAITS;
    send_signal(a, s + 1);
    return MOVED;
}

/* The interpreter fills the peers' slots, and then empties its own. */
static outcome step_interpreter(const actor *a, uint32_t step)
{
    const int me = a->rank;
    if (step == 0 && !has_signals(a, 0) && a->w->flaw != RLX_FLAW_SENDS_INTO_STAGING)
        return WAITS;
    for (int p = 0; p < a->w->nranks && step < 2; p++)
        if (step == 0 ? inbox_at(a, p, me)->has_slot : !a->own->from[p].has_slot)
            return WAITS;
    for (int p = 0; p < a->w->nranks && step < 2; p++) {
        inbox *box = step == 0 ? inbox_at(a, p, me) : &a->own->from[p];
        box->has_slot = step == 0;
        if (step == 0)
            box->stages[0][0] = *input(a, me, me, 0);
        else
            *output(a, me, p, 0) = box->stages[0][0];
    }
    return step < 2 ? MOVED : DONE;
}

static outcome step_first_warp(const actor *a, uint32_t step)
{
    const unsigned place = a->w->flaw == RLX_FLAW_ONE_HEADER ? 0 : a->own->epoch % 2;
    for (int p = 0; p < a->w->nranks && step < 2; p++) {
        if (step == 0)
            inbox_at(a, p, a->rank)->headers[place] = a->own->epoch + 1;
        else if (a->own->from[p].headers[place] != a->own->epoch + 1)
            return WAITS;
    }
    a->own->has_headers = step > 0;
    return step < 2                                      ? MOVED
           : a->chunking->kernel == RLX_KERNEL_PIPELINED ? step_signals(a, step - 2)
                                                         : DONE;
}

static outcome take_step(const actor *a, unsigned part)
{
    const uint32_t step = a->own->steps[part];
    if (a->chunking->kernel == RLX_KERNEL_INTERPRETER)
        return part == FIRST_WARP ? step_interpreter(a, step) : DONE;
    if (part == FIRST_WARP)
        return step_first_warp(a, step);
    if (a->chunking->kernel != RLX_KERNEL_PIPELINED)
        return part >= FIRST_THREAD ? step_thread(a, part - FIRST_THREAD, step) : DONE;
    if (part >= FIRST_THREAD || step == a->chunking->rounds || (a->zero_copy && part != REDUCE))
        return DONE;
    return part == REDUCE ? step_reduce(a, step) : step_copy(a, part == COPY_IN, step);
}

static actor actor_of(world *w, int rank, unsigned channel)
{
    rank_state *r = &w->ranks[rank];
    const rlx_checked_call *call = &w->calls[r->call];
    return (actor){w,
                   rank,
                   channel,
                   &r->blocks[channel],
                   &call->chunking,
                   call->chunking.flags & RLX_CHUNKING_SEND_HAS_ALL,
                   call->chunking.flags & RLX_CHUNKING_RECV_HAS_ALL,
                   call->chunking.kernel == RLX_KERNEL_PIPELINED &&
                       !(~call->zero_copy_ranks & ((1U << w->nranks) - 1))};
}

static void begin_call(world *w, int rank)
{
    rank_state *r = &w->ranks[rank];
    const actor a = actor_of(w, rank, 0);
    const size_t own = rank * a.chunking->stride / CELL, cells = a.chunking->total / CELL;
    const bool in_place = w->calls[r->call].in_place;
    memset(r->memory, 0, 2 * cells * sizeof *r->memory);
    r->send = r->memory + (in_place && !a.reduces ? own : 0);
    r->recv = r->memory + (!in_place ? cells : a.gathers ? 0 : own);
    for (size_t i = 0; i < (a.reduces ? cells : a.chunking->stride / CELL); i++)
        r->send[i] = input_symbol(r->call, rank, i);
}

static rlxResult_t end_call(world *w, int rank)
{
    rank_state *r = &w->ranks[rank];
    const actor a = actor_of(w, rank, 0);
    const size_t chunk = a.chunking->stride / CELL;
    for (size_t i = 0; i < (a.gathers ? a.chunking->total / CELL : chunk); i++) {
        uint64_t want = a.reduces ? 0 : input_symbol(r->call, (int)(i / chunk), i % chunk);
        for (int p = 0; p < w->nranks && a.reduces; p++)
            want = rlx_mix(want, input_symbol(r->call, p, a.gathers ? i : rank * chunk + i));
        if (r->recv[i] != want)
            return RLX_FAIL(rlxInternalError, "rank %d: cell %zu of call %d is wrong", rank, i,
                            r->call);
    }
    for (block *b = r->blocks; b < r->blocks + a.chunking->channels; b++) {
        b->epoch += a.chunking->kernel != RLX_KERNEL_INTERPRETER;
        if (a.chunking->kernel == RLX_KERNEL_PIPELINED)
            b->signals += a.zero_copy ? 1 : rlx_pipeline_signals(a.chunking->rounds);
        else if (a.chunking->kernel != RLX_KERNEL_INTERPRETER)
            b->hops += rlx_packet_hops(a.chunking);
        memset(b->steps, 0, sizeof b->steps);
        b->has_headers = false;
    }
    r->call++;
    return rlxSuccess;
}

/* Gives each of a rank's parts one step, unless `delayed` holds that kind of part back. */
static outcome run_rank(world *w, int rank, uint64_t delayed)
{
    outcome all = DONE;
    for (unsigned channel = 0; channel < w->calls[w->ranks[rank].call].chunking.channels;
         channel++) {
        const actor a = actor_of(w, rank, channel);
        for (unsigned part = 0; part < PARTS; part++) {
            const outcome one =
                delayed >> rlx_min(part, FIRST_THREAD) & 1 ? WAITS : take_step(&a, part);
            a.own->steps[part] += one == MOVED;
            all = one == MOVED || all == DONE ? one : all;
        }
    }
    return all;
}

/* Some parts of some ranks are held back for a while, or until nothing else can move. */
static rlxResult_t run_all(world *w, int ncalls, uint64_t random)
{
    for (uint64_t delayed = 0;; random = rlx_mix(random, 1)) {
        bool moved = false;
        int unfinished = -1;
        for (int rank = 0; rank < w->nranks; rank++) {
            if (w->ranks[rank].call == ncalls)
                continue;
            const outcome result = run_rank(w, rank, delayed >> 8 * rank);
            unfinished = rank;
            moved |= result != WAITS;
            if (result == DONE)
                RLX_TRY(end_call(w, rank));
            if (result == DONE && w->ranks[rank].call < ncalls)
                begin_call(w, rank);
            if (w->touched_outside_call)
                return RLX_FAIL(rlxInternalError,
                                "rank %d touches a buffer outside its owner's call", rank);
        }
        if (unfinished < 0)
            return rlxSuccess;
        if (!moved && !delayed)
            return RLX_FAIL(rlxInternalError, "rank %d: deadlock in call %d", unfinished,
                            w->ranks[unfinished].call);
        if (!moved || random % 4 == 0)
            delayed = !moved && random % 2 ? 0 : random & rlx_mix(random, 2);
    }
}

rlxResult_t rlx_check_dedicated(const rlx_geometry *geometry, int nranks,
                                const rlx_checked_call *calls, int ncalls, uint64_t seed,
                                rlx_flaw flaw)
{
    bool fits = geometry->channels <= MAX_CHANNELS &&
                rlx_max(geometry->inbox_bytes, geometry->stage_bytes) <= MAX_SLICE_CELLS * CELL;
    for (int i = 0; i < ncalls; i++)
        fits &= calls[i].chunking.total <= MAX_CELLS * CELL;
    if (!fits)
        return RLX_REFUSE("the checker takes %d channels, slices of %d cells and calls of %d",
                          MAX_CHANNELS, MAX_SLICE_CELLS, MAX_CELLS);
    world *w = calloc(1, sizeof *w);
    if (!w)
        return RLX_NO_MEMORY("the checker");
    w->calls = calls;
    w->nranks = nranks;
    w->flaw = flaw;
    for (int rank = 0; rank < nranks; rank++)
        begin_call(w, rank);
    const rlxResult_t result = run_all(w, ncalls, rlx_mix(seed, 0));
    free(w);
    return result;
}
