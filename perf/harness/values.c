#include "values.h"

#include <math.h>

static uint64_t mix(uint64_t x)
{
    for (int round = 0; round < 3; round++)
        x = (x ^ (x >> 31)) * 0x9e3779b97f4a7c15u + 1;
    return x ^ (x >> 29);
}

/* Noise that all ranks share, and noise of one rank's own. */
static uint64_t common(const perf_values *v, size_t position)
{
    return mix(v->seed << 32 ^ position);
}

static uint64_t own(const perf_values *v, int rank, size_t position)
{
    return mix(common(v, position) + (uint64_t)rank + 1);
}

/* Integers wrap, so any values are exact. */

static uint64_t integer_scalar(int rank) { return (uint64_t)rank + 2; }

static uint64_t integer_input(const perf_values *v, int rank, size_t position)
{
    const uint64_t noise = own(v, rank, position);

    switch (v->op->op) {
    case rlxProd: /* even factors would soon leave only zeros */
        return noise | 1;
    case rlxBitAnd:
    case rlxBitOr: /* unrelated words would soon leave only zeros, or only ones */
        return common(v, position) ^ 1ull << noise % (8 * v->type->bytes);
    default:
        return noise;
    }
}

/* Cuts a word to the type's width, and extends it again by the type's sign. */
static uint64_t wrap(const perf_type *type, uint64_t word)
{
    const uint64_t top = 1ull << (8 * type->bytes - 1), kept = word & (2 * top - 1);
    return type->is_signed ? (kept ^ top) - top : kept;
}

static bool less(const perf_type *type, uint64_t a, uint64_t b)
{
    return type->is_signed ? (int64_t)a < (int64_t)b : a < b;
}

static uint64_t integer_combine(const perf_values *v, uint64_t a, uint64_t b)
{
    switch (v->op->op) {
    case rlxProd:
        return a * b;
    case rlxMax:
        return less(v->type, a, b) ? b : a;
    case rlxMin:
        return less(v->type, a, b) ? a : b;
    case rlxBitAnd:
        return a & b;
    case rlxBitOr:
        return a | b;
    case rlxBitXor:
        return a ^ b;
    default:
        return a + b;
    }
}

static uint64_t integer_reduced(const perf_values *v, size_t position)
{
    uint64_t result = 0;

    for (int rank = 0; rank < v->nranks; rank++) {
        uint64_t x = wrap(v->type, integer_input(v, rank, position));
        if (v->op->op == PERF_MULSUM)
            x *= integer_scalar(rank);
        result = wrap(v->type, rank ? integer_combine(v, result, x) : x);
    }
    if (v->op->op != rlxAvg)
        return result;
    return v->type->is_signed ? (uint64_t)((int64_t)result / v->nranks)
                              : result / (uint64_t)v->nranks;
}

/* A float with p bits holds every integer up to 2^p, so sums are exact while the magnitudes add up
 * to no more. That leaves a narrow type room for only a few terms: ranks then take turns, by
 * position, and the others give zero. */

static double float_scalar(int rank) { return (const double[]){2, -1, 1}[rank % 3]; }

static uint64_t terms(const perf_values *v)
{
    const int p = v->type->precision;
    const uint64_t room = 1ull << (v->op->op == rlxAvg ? p / 2 : p - 2);
    return room < (uint64_t)v->nranks ? room : (uint64_t)v->nranks;
}

static double float_input(const perf_values *v, int rank, size_t position)
{
    const uint64_t noise = own(v, rank, position), range = 1ull << v->type->precision;
    const uint64_t turn = ((common(v, position) >> 1) + (uint64_t)rank) % (uint64_t)v->nranks;
    const double sign = noise >> 63 ? -1 : 1;

    switch (v->op->op) {
    case rlxMax:
    case rlxMin:
        return sign * (double)(1 + noise % range);
    case rlxProd: /* one full significand, a few powers of two, and signs */
        if (turn == 0)
            return sign * (1 + 2 * (double)(noise % (range / 2)) / (double)range);
        return turn > 4 ? sign : sign * (noise & 1 ? 2 : 0.5);
    case rlxAvg: /* nothing cancels, so the error is relative to the result */
        return turn < terms(v) ? (double)(1 + noise % (range / terms(v))) : 0;
    case PERF_MULSUM:
        return turn < terms(v) ? sign * (double)(1 + noise % (range / 2 / terms(v))) : 0;
    default:
        return turn < terms(v) ? sign * (double)(1 + noise % (range / terms(v))) : 0;
    }
}

static double float_combine(const perf_values *v, double a, double b)
{
    switch (v->op->op) {
    case rlxProd:
        return a * b;
    case rlxMax:
        return a < b ? b : a;
    case rlxMin:
        return a < b ? a : b;
    default:
        return a + b;
    }
}

static double float_reduced(const perf_values *v, size_t position)
{
    double result = 0;

    for (int rank = 0; rank < v->nranks; rank++) {
        double x = float_input(v, rank, position);
        if (v->op->op == PERF_MULSUM)
            x *= float_scalar(rank);
        result = rank ? float_combine(v, result, x) : x;
    }
    return result;
}

uint64_t perf_values_input(const perf_values *v, int rank, size_t position)
{
    if (!v->op)
        return own(v, rank, position);
    return v->type->precision ? perf_type_encode(v->type, float_input(v, rank, position))
                              : integer_input(v, rank, position);
}

uint64_t perf_values_scalar(const perf_type *type, int rank)
{
    return type->precision ? perf_type_encode(type, float_scalar(rank)) : integer_scalar(rank);
}

bool perf_values_are_rounded(const perf_values *v)
{
    return v->op && v->op->op == rlxAvg && v->type->precision;
}

uint64_t perf_values_reduced(const perf_values *v, size_t position)
{
    return v->type->precision ? perf_type_encode(v->type, float_reduced(v, position))
                              : integer_reduced(v, position);
}

/* A term is rounded when 1/n is, when it is scaled, and at each of the other terms' additions; one
 * rounding more covers this function's own. Each is off by at most 2^-p of the result, or by half
 * the smallest subnormal. */
perf_interval perf_values_average(const perf_values *v, size_t position)
{
    const double mean = float_reduced(v, position) / v->nranks;
    const double smallest = perf_type_decode(v->type, 1);
    const bool exact = (v->nranks & (v->nranks - 1)) == 0 && 1.0 / v->nranks >= smallest;
    const double rounding = fmax(ldexp(mean, -v->type->precision), smallest / 2);
    const double bound = exact ? 0 : (double)(terms(v) + 2) * rounding;
    return (perf_interval){mean - bound, mean + bound};
}
