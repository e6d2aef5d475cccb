#include "pattern.h"

#include "fail.h"

#include <stdlib.h>
#include <string.h>

/* Values repeat within a block, so that a large one is filled and checked at the speed of memory.
 * The period is prime, so data that is out of place by some slots or chunks still shows. */
enum { PERIOD = 16381 };

static size_t in_period(size_t count) { return count < PERIOD ? count : PERIOD; }

static size_t position(perf_origin origin, size_t i) { return (size_t)origin.block * PERIOD + i; }

static uint64_t expected(const perf_values *v, perf_origin origin, size_t i)
{
    return origin.rank == PERF_EVERY_RANK ? perf_values_reduced(v, position(origin, i))
                                          : perf_values_input(v, origin.rank, position(origin, i));
}

static void generate(const perf_values *v, perf_origin origin, uint64_t flip, char *block,
                     size_t count)
{
    const size_t size = v->type->bytes;

    for (size_t i = 0; i < in_period(count); i++)
        perf_type_store(v->type, block, i, expected(v, origin, i) ^ flip);
    for (size_t at = PERIOD; at < count; at += PERIOD)
        memcpy(block + at * size, block, in_period(count - at) * size);
}

void perf_pattern_fill(const perf_values *v, perf_origin origin, void *block, size_t count)
{
    generate(v, origin, 0, block, count);
}

void perf_pattern_poison(const perf_values *v, perf_origin origin, void *block, size_t count)
{
    if (perf_values_are_rounded(v))
        memset(block, 0xff, count * v->type->bytes); /* NaN in every float type */
    else
        generate(v, origin, UINT64_MAX, block, count);
}

static size_t count_out_of_bounds(const perf_values *v, perf_origin origin, const void *block,
                                  size_t count)
{
    perf_interval *right = perf_calloc(in_period(count), sizeof *right);
    size_t wrong = 0;

    for (size_t i = 0; i < in_period(count); i++)
        right[i] = perf_values_average(v, position(origin, i));
    for (size_t i = 0; i < count; i++) {
        const double got = perf_type_decode(v->type, perf_type_load(v->type, block, i));
        wrong += got < right[i % PERIOD].low || got > right[i % PERIOD].high;
    }
    free(right);
    return wrong;
}

static size_t count_unequal(const perf_values *v, perf_origin origin, const char *block,
                            size_t count)
{
    const size_t size = v->type->bytes;
    char *right = perf_calloc(in_period(count), size);
    size_t wrong = 0;

    generate(v, origin, 0, right, in_period(count));
    for (size_t at = 0; at < count; at += PERIOD) {
        const size_t length = in_period(count - at);
        if (memcmp(block + at * size, right, length * size) == 0)
            continue;
        for (size_t i = 0; i < length; i++)
            wrong += perf_type_load(v->type, block, at + i) != perf_type_load(v->type, right, i);
    }
    free(right);
    return wrong;
}

size_t perf_pattern_count_wrong(const perf_values *v, perf_origin origin, const void *block,
                                size_t count)
{
    return perf_values_are_rounded(v) ? count_out_of_bounds(v, origin, block, count)
                                      : count_unequal(v, origin, block, count);
}
