/* The fold, written once. Each instruction set's file includes it and gets a loop for every type
 * and operator. Whole registers and the pieces at an array's ends go through the same code, so an
 * element's position cannot change its result. */
#ifndef RLX_HOST_FOLD_LOOPS_H
#define RLX_HOST_FOLD_LOOPS_H

#include "host/fold/convert.h"
#include "host/fold/float_mode.h"
#include "host/fold/isa.h"

#include <math.h>

/* From this size on, it pays to start with pieces until the stores are aligned. */
#define ALIGN_FROM_BYTES 2048

INLINE bool is_float(format f) { return f.lane == rlxFloat32 || f.lane == rlxFloat64; }

INLINE bool scales(format f, rlx_op op)
{
    return op == RLX_OP_PREMUL || (op == RLX_OP_AVG && is_float(f));
}

INLINE vec extreme(format f, rlx_op op, vec a, vec b)
{
    const vec b_wins = op == RLX_OP_MAX ? less(f.lane, a, b) : less(f.lane, b, a);
    if (!is_float(f))
        return choose(b_wins, b, a);

    /* Equal floats differ at most in the sign of a zero. */
    const vec winner = choose(b_wins | is_nan(f.lane, a), b, a), tie = equal_floats(f.lane, a, b);
    return op == RLX_OP_MAX ? winner & (b | ~tie) : winner | (b & tie);
}

INLINE vec combine(format f, rlx_op op, vec a, vec b)
{
    switch (op) {
    case RLX_OP_PROD:
        return multiply(f.lane, a, b);
    case RLX_OP_MAX:
    case RLX_OP_MIN:
        return extreme(f, op, a, b);
    case RLX_OP_AND:
        return a & b;
    case RLX_OP_OR:
        return a | b;
    case RLX_OP_XOR:
        return a ^ b;
    default:
        return add(f.lane, a, b);
    }
}

INLINE vec factor_of(format f, rlx_op op, const rlx_fold *fold, unsigned i)
{
    if (op == RLX_OP_PREMUL)
        return widen(f, repeat(fold->scalar[i], f.bytes)).part[0];
    if (f.lane == rlxFloat32)
        return repeat_float(f.lane, 1.0F / (float)fold->nranks);
    return repeat_float(f.lane, 1.0 / fold->nranks);
}

/* From here on, `at` and `bytes` measure an array of elements, even where it is accumulators. */
INLINE block load_source(format f, const rlx_fold *fold, unsigned i, size_t at, size_t bytes)
{
    if (f.parts > 1 && i == 0 && fold->wide_src)
        return load_accumulators(f, (const char *)fold->src[0] + at * f.parts, bytes);
    return widen(f, load((const char *)fold->src[i] + at, bytes));
}

INLINE block load_term(format f, rlx_op op, const rlx_fold *fold, const vec *factors, unsigned i,
                       size_t at, size_t bytes)
{
    block term = load_source(f, fold, i, at, bytes);
    if (scales(f, op) && (fold->raw >> i & 1)) {
        UNROLLED
        for (unsigned p = 0; p < f.parts; p++)
            term.part[p] = multiply(f.lane, term.part[p], factors[i]);
    }
    return term;
}

/* Rounding can lift an average of finite values above the largest one. That is rare, so the
 * sources are searched for infinities only once it has happened. */
INLINE block keep_finite(format f, const rlx_fold *fold, block sum, size_t at, size_t bytes)
{
    const vec max = repeat_float(f.lane, f.max), infinity = repeat_float(f.lane, INFINITY);
    block over = {0};
    vec any_over = {0};

    UNROLLED
    for (unsigned p = 0; p < f.parts; p++) {
        over.part[p] = less(f.lane, max, magnitude_of(f.lane, sum.part[p]));
        any_over |= over.part[p];
    }
    if (__builtin_expect(!any(any_over), 1))
        return sum;

    for (unsigned i = 0; i < fold->nsrc; i++) {
        const block source = load_source(f, fold, i, at, bytes);
        UNROLLED
        for (unsigned p = 0; p < f.parts; p++)
            over.part[p] &= less(f.lane, magnitude_of(f.lane, source.part[p]), infinity);
    }
    UNROLLED
    for (unsigned p = 0; p < f.parts; p++)
        sum.part[p] = choose(over.part[p], sign_of(f.lane, sum.part[p]) | max, sum.part[p]);
    return sum;
}

/* Every load comes before the first store, which is what allows a fold in place. */
INLINE void fold_block(format f, rlx_op op, const rlx_fold *fold, const vec *factors, size_t at,
                       size_t bytes)
{
    block result = load_term(f, op, fold, factors, 0, at, bytes);
    for (unsigned i = 1; i < fold->nsrc; i++) {
        const block term = load_term(f, op, fold, factors, i, at, bytes);
        UNROLLED
        for (unsigned p = 0; p < f.parts; p++)
            result.part[p] = combine(f, op, result.part[p], term.part[p]);
    }

    if (op == RLX_OP_AVG && is_float(f))
        result = keep_finite(f, fold, result, at, bytes);
    else if (op == RLX_OP_AVG && fold->final)
        result.part[0] = divide(f.lane, result.part[0], fold->nranks);

    if (f.parts > 1 && fold->wide_dst) {
        store_accumulators(f, (char *)fold->dst[0] + at * f.parts, result, bytes);
        return;
    }
    const vec elements = narrow(f, result);
    store((char *)fold->dst[0] + at, elements, bytes);
    for (unsigned i = 1; i < fold->ndst; i++)
        store((char *)fold->dst[i] + at, elements, bytes);
}

INLINE size_t largest_piece(size_t bytes)
{
    return bytes >= MAX_PIECE ? MAX_PIECE : (size_t)1 << (63 - __builtin_clzll(bytes));
}

INLINE void fold_arrays(format f, rlx_op op, const rlx_fold *fold)
{
    vec factors[RLX_MAX_ENDS];
    if (scales(f, op))
        for (unsigned i = 0; i < fold->nsrc; i++)
            factors[i] = factor_of(f, op, fold, i);

    const size_t end = fold->count * f.bytes;
    size_t at = 0, pieces_end = end;
    if (end >= VECTOR_BYTES)
        pieces_end = end < ALIGN_FROM_BYTES ? 0 : -(uintptr_t)fold->dst[0] % VECTOR_BYTES;

    /* Pieces, whole registers, pieces: as a loop, so that the code for pieces is there once. */
    for (;;) {
        while (at < pieces_end) {
            const size_t bytes = largest_piece((pieces_end - at + f.bytes - 1) & -(size_t)f.bytes);
            fold_block(f, op, fold, factors, at, bytes);
            at += bytes;
        }
        if (at == end)
            return;
        for (; end - at >= VECTOR_BYTES; at += VECTOR_BYTES)
            fold_block(f, op, fold, factors, at, VECTOR_BYTES);
        pieces_end = end;
    }
}

INLINE bool is_pair(const rlx_fold *fold)
{
    return fold->nsrc == 2 && fold->ndst <= 2 && !fold->wide_src && !fold->wide_dst;
}

/* Rings, trees and two-rank jobs make only these steps. In a private copy with a constant shape,
 * the compiler keeps the pointers in registers and drops the loop over sources. */
INLINE void fold_pair(format f, rlx_op op, const rlx_fold *fold)
{
    const rlx_fold pair = {.count = fold->count,
                           .nsrc = 2,
                           .ndst = fold->ndst == 1 ? 1 : 2,
                           .raw = fold->raw,
                           .nranks = fold->nranks,
                           .final = fold->final,
                           .src = {fold->src[0], fold->src[1]},
                           .dst = {fold->dst[0], fold->dst[fold->ndst - 1]},
                           .scalar = {fold->scalar[0], fold->scalar[1]}};
    fold_arrays(f, op, &pair);
}

/* Only the operators that move gradients are worth a second copy of the loop. */
INLINE bool favours_pairs(format f, rlx_op op)
{
    return op == RLX_OP_SUM || (op == RLX_OP_AVG && is_float(f));
}

/* The general loop is a function of its own, so that a pair does not pay for its stack frame. */
#define LOOP(name, op)                                                                             \
    __attribute__((noinline)) static void name##_##op##_any(const rlx_fold *fold)                  \
    {                                                                                              \
        fold_arrays(name##_format, RLX_OP_##op, fold);                                             \
    }                                                                                              \
    static void name##_##op(const rlx_fold *fold)                                                  \
    {                                                                                              \
        if (is_float(name##_format) && !rlx_float_mode_is_default())                               \
            rlx_fold_in_default_mode(name##_##op, fold);                                           \
        else if (favours_pairs(name##_format, RLX_OP_##op) && is_pair(fold))                       \
            fold_pair(name##_format, RLX_OP_##op, fold);                                           \
        else                                                                                       \
            name##_##op##_any(fold);                                                               \
    }

/* A signed type borrows the unsigned one's loops wherever the sign makes no difference. */
#define SIGNED(name, ...)                                                                          \
    static const format name##_format = {__VA_ARGS__};                                             \
    LOOP(name, MAX) LOOP(name, MIN) LOOP(name, AVG)
#define FLOAT(name, ...)                                                                           \
    SIGNED(name, __VA_ARGS__) LOOP(name, SUM) LOOP(name, PROD) LOOP(name, PREMUL)
#define UNSIGNED(name, ...) FLOAT(name, __VA_ARGS__) LOOP(name, AND) LOOP(name, OR) LOOP(name, XOR)

SIGNED(i8, rlxInt8, rlxInt8, 1, .parts = 1)
SIGNED(i32, rlxInt32, rlxInt32, 4, .parts = 1)
SIGNED(i64, rlxInt64, rlxInt64, 8, .parts = 1)
UNSIGNED(u8, rlxUint8, rlxUint8, 1, .parts = 1)
UNSIGNED(u32, rlxUint32, rlxUint32, 4, .parts = 1)
UNSIGNED(u64, rlxUint64, rlxUint64, 8, .parts = 1)
FLOAT(e4m3, rlxFloat8e4m3, rlxFloat32, 1, .parts = 4, .max = 448, .fraction_bits = 3, .bias = 7)
FLOAT(e5m2, rlxFloat8e5m2, rlxFloat32, 1, .parts = 4, .max = 57344, .fraction_bits = 2, .bias = 15)
FLOAT(f16, rlxFloat16, rlxFloat32, 2, .parts = 2, .max = 65504, .fraction_bits = 10, .bias = 15)
FLOAT(bf16, rlxBfloat16, rlxFloat32, 2, .parts = 2, .max = 0x1.FEp127)
FLOAT(f32, rlxFloat32, rlxFloat32, 4, .parts = 1, .max = FLT_MAX)
FLOAT(f64, rlxFloat64, rlxFloat64, 8, .parts = 1, .max = DBL_MAX)
FLOAT(f32_in_f64, rlxFloat32, rlxFloat64, 4, .parts = 2, .max = FLT_MAX)

/* A double has over twice a float's precision, so one addition or multiplication that is rounded
 * to double and then to float gives just what float arithmetic gives. */
static void f32_reproducible_sum(const rlx_fold *fold)
{
    (fold->nsrc <= 2 && !fold->wide_src && !fold->wide_dst ? f32_SUM : f32_in_f64_SUM)(fold);
}

#define ORDERED_ROW(name)                                                                          \
    [RLX_OP_MAX] = name##_MAX, [RLX_OP_MIN] = name##_MIN, [RLX_OP_AVG] = name##_AVG
#define PRODUCT_ROW(name) [RLX_OP_PROD] = name##_PROD, [RLX_OP_PREMUL] = name##_PREMUL
#define FLOAT_ROW(name, sum) ORDERED_ROW(name), PRODUCT_ROW(name), [RLX_OP_SUM] = (sum)
#define INTEGER_ROW(name, bits)                                                                    \
    ORDERED_ROW(name), PRODUCT_ROW(bits), [RLX_OP_SUM] = bits##_SUM, [RLX_OP_AND] = bits##_AND,    \
                                          [RLX_OP_OR] = bits##_OR, [RLX_OP_XOR] = bits##_XOR

#define ALL_LOOPS(isa)                                                                             \
    {                                                                                              \
        .name = (isa),                                                                             \
        .by_type = {[rlxInt8] = {INTEGER_ROW(i8, u8)},                                             \
                    [rlxUint8] = {INTEGER_ROW(u8, u8)},                                            \
                    [rlxInt32] = {INTEGER_ROW(i32, u32)},                                          \
                    [rlxUint32] = {INTEGER_ROW(u32, u32)},                                         \
                    [rlxInt64] = {INTEGER_ROW(i64, u64)},                                          \
                    [rlxUint64] = {INTEGER_ROW(u64, u64)},                                         \
                    [rlxFloat8e4m3] = {FLOAT_ROW(e4m3, e4m3_SUM)},                                 \
                    [rlxFloat8e5m2] = {FLOAT_ROW(e5m2, e5m2_SUM)},                                 \
                    [rlxFloat16] = {FLOAT_ROW(f16, f16_SUM)},                                      \
                    [rlxBfloat16] = {FLOAT_ROW(bf16, bf16_SUM)},                                   \
                    [rlxFloat32] = {FLOAT_ROW(f32, f32_SUM)},                                      \
                    [rlxFloat64] = {FLOAT_ROW(f64, f64_SUM)}},                                     \
        .reproducible_float32 = {FLOAT_ROW(f32_in_f64, f32_reproducible_sum)},                     \
    }

#endif
