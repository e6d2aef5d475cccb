#include "transport/shm/writer.h"

#include "base/clock.h"

#include <string.h>

/* This is a prime, so that over time the trials fall on every slot and step. */
#define COPIES_PER_TRIAL 251

/* By then the receiver has timed the trial's slices. */
#define JUDGING_PHASE 16

/* It takes this many trials in a row to change a choice. */
#define VOTES 2

/* A swap buffer that is out of use always looks good, so one that has lost stays out for longer. */
#define VOTES_TO_SWAP_AGAIN 24

/* While a link copies, it cannot tell whether inputs still change. So now and then it sends
 * references until the next trial. */
#define FORGETTING_TRIALS 16

#define SMALLEST_PAGE 4096

#ifdef __x86_64__
#include <emmintrin.h>

static void stream(char *to, const char *from, size_t bytes)
{
    const size_t first = -(uintptr_t)to % 64, last = first + (bytes - first) / 64 * 64;
    memcpy(to, from, first);
    for (size_t line = first; line < last; line += 64) {
        const __m128i *in = (const __m128i *)(from + line);
        const __m128i parts[] = {_mm_loadu_si128(in), _mm_loadu_si128(in + 1),
                                 _mm_loadu_si128(in + 2), _mm_loadu_si128(in + 3)};
        for (int i = 0; i < 4; i++)
            _mm_stream_si128((__m128i *)(to + line) + i, parts[i]);
    }
    memcpy(to + last, from + last, bytes - last);
    _mm_sfence(); /* a release alone does not order streaming stores */
}

static void finish_accesses(void) { _mm_mfence(); }
#else
/* Arm's cores turn to streaming by themselves when they see whole lines being written. */
static void stream(char *to, const char *from, size_t bytes) { memcpy(to, from, bytes); }
static void finish_accesses(void) { __asm__ volatile("dsb ish" : : : "memory"); }
#endif

static void copy(bool streamed, void *to, const void *from, size_t bytes)
{
    if (streamed)
        stream(to, from, bytes);
    else
        memcpy(to, from, bytes);
}

static void read_every(size_t step, const volatile char *at, size_t bytes)
{
    for (size_t i = 0; i < bytes; i += step)
        (void)at[i];
    (void)at[bytes - 1];
    finish_accesses();
}

void rlx_writer_copy(rlx_writer *writer, void *to, const void *from, size_t bytes)
{
    const bool streamed = writer->way == RLX_WAY_STREAMED;
    if (!writer->is_timed) {
        copy(streamed, to, from, bytes);
        return;
    }
    /* Page faults and earlier stores stay out of the time. */
    for (size_t at = 0; at < bytes; at += SMALLEST_PAGE)
        ((volatile char *)to)[at] = ((volatile char *)to)[bytes - 1] = 0;
    if (writer->way == RLX_WAY_SWAPPED)
        read_every(64, to, bytes);
    finish_accesses();
    const double start = rlx_real_time();
    copy(streamed, to, from, bytes);
    finish_accesses();
    writer->write_costs[writer->way] = (float)((rlx_real_time() - start) / (double)bytes);
}

void rlx_time_reading(rlx_read_costs *reads, rlx_way way, const char *at, size_t bytes)
{
    read_every(SMALLEST_PAGE, at, bytes);
    const double start = rlx_real_time();
    read_every(64, at, bytes);
    atomic_store_explicit(&reads->by_way[way], (float)((rlx_real_time() - start) / (double)bytes),
                          memory_order_relaxed);
}

/* A count above 0 means yes. `most` is where it goes then. */
static void vote(int8_t *votes, bool yes, int most)
{
    if (yes && *votes < most)
        *votes = (int8_t)(*votes < 0 ? *votes + 1 : most);
    if (!yes && *votes > 1 - VOTES)
        --*votes;
}

static void judge(rlx_writer *writer, const rlx_read_costs *reads)
{
    const float *write = writer->write_costs;
    float read[RLX_WAYS];
    for (int way = 0; way < RLX_WAYS; way++)
        read[way] = atomic_load_explicit(&reads->by_way[way], memory_order_relaxed);

    /* A slot that is out of use is slow to write for any core, so only the reader can tell that the
     * two are far apart: the sender's cache is then hardly nearer than memory. */
    const bool is_far = read[RLX_WAY_CACHED] > 0.7F * read[RLX_WAY_STREAMED];
    const bool streams = is_far && write[RLX_WAY_CACHED] > 1.5F * write[RLX_WAY_STREAMED];
    const rlx_way slot = streams ? RLX_WAY_STREAMED : RLX_WAY_CACHED;
    vote(&writer->votes_for_far, is_far, VOTES);
    vote(&writer->votes_for_streaming, streams, VOTES);
    vote(&writer->votes_against_swapping,
         write[RLX_WAY_SWAPPED] + read[RLX_WAY_SWAPPED] > 1.15F * (write[slot] + read[slot]),
         VOTES_TO_SWAP_AGAIN);

    /* Lines that have not changed since the last call are still in the reader's cache. */
    const bool is_fresh =
        writer->fresh_inputs >= VOTES || read[RLX_WAY_BY_REF] > 0.7F * read[RLX_WAY_CACHED];
    writer->fresh_inputs = is_fresh ? writer->fresh_inputs + 1 : 0;
    if (writer->fresh_inputs == FORGETTING_TRIALS)
        writer->fresh_inputs = VOTES - 1;
}

static rlx_way find_best(const rlx_writer *writer, rlx_slice_options options)
{
    const bool streams = writer->votes_for_streaming > 0,
               swaps = options.can_swap && writer->votes_against_swapping <= 0;
    /* Streaming and swapping win where it is slow to take lines back. */
    const bool swap_is_faster = swaps && (writer->votes_for_far > 0 || !options.saves_two_copies);
    const bool copy_is_faster = writer->fresh_inputs >= VOTES && (streams || swap_is_faster);
    if (options.can_refer && !copy_is_faster)
        return RLX_WAY_BY_REF;
    return swaps ? RLX_WAY_SWAPPED : streams ? RLX_WAY_STREAMED : RLX_WAY_CACHED;
}

void rlx_writer_choose(rlx_writer *writer, rlx_slice_options options, const rlx_read_costs *reads)
{
    const unsigned phase = options.may_be_timed ? writer->phase : COPIES_PER_TRIAL;
    if (options.may_be_timed)
        writer->phase = (phase + 1) % COPIES_PER_TRIAL;
    if (phase == JUDGING_PHASE)
        judge(writer, reads);
    writer->is_timed = phase <= RLX_WAY_STREAMED ||
                       (phase == RLX_WAY_SWAPPED && options.can_swap) ||
                       (phase == RLX_WAY_BY_REF && options.can_refer);
    writer->way = writer->is_timed ? phase : find_best(writer, options);
}
