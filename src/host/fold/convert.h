/* Between a register of elements and the one, two or four registers of their accumulators. */
#ifndef RLX_HOST_FOLD_CONVERT_H
#define RLX_HOST_FOLD_CONVERT_H

#include "host/fold/vector.h"

#include <float.h>

/* An element type and its accumulator. Always a constant. */
typedef struct {
    rlxDataType_t type, lane;
    unsigned bytes; /* of an element */
    unsigned parts; /* an accumulator's size in elements */
    double max;     /* floats: the largest finite value */
    /* Floats of 8 and 16 bits. */
    unsigned fraction_bits, bias;
} format;

/* Conversion instructions put the first half of the elements in part 0 and the rest in part 1.
 * Conversion by shifts needs no shuffle if it deals them out instead: element i to part i % parts.
 */
typedef struct {
    vec part[RLX_MAX_WIDENING];
} block;

#define FLOAT_BIAS 127U
#define FLOAT_FRACTION_BITS 23U
#define FLOAT_INFINITY 0x7F800000U

#if VECTOR_BYTES == 64
#define CONVERTS_FLOAT16 true
INLINE block widen_float16(vec v)
{
    return (block){{(vec)_mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)v)),
                    (vec)_mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)v, 1))}};
}

INLINE vec narrow_float16(block b)
{
    const __m256i low = _mm512_cvtps_ph((__m512)b.part[0], _MM_FROUND_TO_NEAREST_INT);
    const __m256i high = _mm512_cvtps_ph((__m512)b.part[1], _MM_FROUND_TO_NEAREST_INT);
    return (vec)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}
#elif VECTOR_BYTES == 32
#define CONVERTS_FLOAT16 true
INLINE block widen_float16(vec v)
{
    return (block){{(vec)_mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)v)),
                    (vec)_mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)v, 1))}};
}

INLINE vec narrow_float16(block b)
{
    return (vec)_mm256_set_m128i(_mm256_cvtps_ph((__m256)b.part[1], _MM_FROUND_TO_NEAREST_INT),
                                 _mm256_cvtps_ph((__m256)b.part[0], _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__aarch64__)
#define CONVERTS_FLOAT16 true
INLINE block widen_float16(vec v)
{
    return (block){
        {(vec)vcvt_f32_f16(vget_low_f16((float16x8_t)v)), (vec)vcvt_high_f32_f16((float16x8_t)v)}};
}

INLINE vec narrow_float16(block b)
{
    return (vec)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)b.part[0]), (float32x4_t)b.part[1]);
}
#else
#define CONVERTS_FLOAT16 false
#endif

typedef union {
    two_vec_f64 whole;
    vec half[2];
} doubles;

INLINE block widen_float32(vec v)
{
    const doubles d = {.whole = __builtin_convertvector((vec_f32)v, two_vec_f64)};
    return (block){{d.half[0], d.half[1]}};
}

INLINE vec narrow_float32(block b)
{
    const doubles d = {.half = {b.part[0], b.part[1]}};
    return (vec) __builtin_convertvector(d.whole, vec_f32);
}

INLINE block widen_bfloat16(vec v) { return (block){{v << 16, v & 0xFFFF0000}}; }

/* AVX512-BF16 has an instruction for this, but it flushes subnormals. A NaN needs no care: it is a
 * source's or the CPU's own, so its low half is zero (see load_accumulators). */
INLINE vec narrow_bfloat16(block b)
{
    const vec_u16 kept = (vec_u16)((b.part[0] >> 16) | (b.part[1] & 0xFFFF0000));
    const vec_u16 dropped = (vec_u16)((b.part[0] & 0xFFFF) | (b.part[1] << 16));
    return (vec)(kept - (vec_u16)((dropped | (kept & 1)) > 0x8000));
}

/* The bits of the float 2^exponent. */
INLINE vec power_of_two(int exponent)
{
    return repeat((uint32_t)(exponent + (int)FLOAT_BIAS) << FLOAT_FRACTION_BITS, 4);
}

/* From a narrow float in the top bits of each lane. No float subnormal appears on the way, as
 * some CPUs take a hundred cycles over one. */
INLINE vec decode_narrow(format f, vec top)
{
    const unsigned exponent_bits = 8 * f.bytes - 1 - f.fraction_bits;
    const vec fields = (top & 0x7FFFFFFF) >> (8 - exponent_bits);
    const vec least_normal = power_of_two(1 - (int)f.bias);

    const vec normal = fields + power_of_two(-(int)f.bias);
    const vec subnormal = (vec)((vec_f32)(fields + least_normal) - (vec_f32)least_normal);
    const vec finite = choose(less(rlxInt32, normal, least_normal), subnormal, normal);
    /* The codes above the largest value are NaN if they have a fraction, and else infinity. */
    const vec special = less(rlxInt32, repeat_float(rlxFloat32, f.max), normal) & FLOAT_INFINITY;
    return sign_of(rlxFloat32, top) | finite | special;
}

/* To a narrow float in the low bits of each lane. */
INLINE vec encode_narrow(format f, vec v)
{
    const unsigned dropped = FLOAT_FRACTION_BITS - f.fraction_bits, bits = 8 * f.bytes;
    /* The power of two above the largest value has infinity's code. */
    const vec limit =
        f.bytes == 1 ? repeat_float(rlxFloat32, f.max) : power_of_two((int)f.bias + 1);
    const vec magnitude = magnitude_of(rlxFloat32, v);
    const vec limited = choose(less(rlxInt32, magnitude, limit), magnitude, limit);

    const vec below_half = repeat((1U << (dropped - 1)) - 1, 4), odd = (limited >> dropped) & 1;
    const vec normal = (limited - power_of_two(-(int)f.bias) + below_half + odd) >> dropped;
    /* Adding a float whose last place is the least subnormal makes the CPU do the rounding. */
    const vec rounder = power_of_two(1 - (int)f.bias + (int)dropped);
    const vec subnormal = add(rlxFloat32, limited, rounder) - rounder;
    const vec finite =
        choose(less(rlxInt32, limited, power_of_two(1 - (int)f.bias)), subnormal, normal);
    return (sign_of(rlxFloat32, v) >> (32 - bits)) | finite |
           (is_nan(rlxFloat32, v) >> (33 - bits));
}

INLINE block widen(format f, vec elements)
{
    if (f.parts == 1)
        return (block){{elements}};
    if (f.type == rlxFloat32)
        return widen_float32(elements);
    if (f.type == rlxBfloat16)
        return widen_bfloat16(elements);
#if CONVERTS_FLOAT16
    if (f.type == rlxFloat16)
        return widen_float16(elements);
#endif
    const unsigned bits = 8 * f.bytes;
    block b = {0};
    UNROLLED
    for (unsigned p = 0; p < f.parts; p++)
        b.part[p] = decode_narrow(f, elements >> (p * bits) << (32 - bits));
    return b;
}

INLINE vec narrow(format f, block b)
{
    if (f.parts == 1)
        return b.part[0];
    if (f.type == rlxFloat32)
        return narrow_float32(b);
    if (f.type == rlxBfloat16)
        return narrow_bfloat16(b);
#if CONVERTS_FLOAT16
    if (f.type == rlxFloat16)
        return narrow_float16(b);
#endif
    vec elements = {0};
    UNROLLED
    for (unsigned p = 0; p < f.parts; p++)
        elements |= encode_narrow(f, b.part[p]) << (p * 8 * f.bytes);
    return elements;
}

/* Accumulators in memory are in the elements' order, so those that are dealt out get shuffled. */

#define LANES (VECTOR_BYTES / 4)
#define EVEN(i) (2 * (i))
#define ODD(i) (2 * (i) + 1)
#define ZIP_LOW(i) ((i) / 2 + (i) % 2 * LANES)
#define ZIP_HIGH(i) (ZIP_LOW(i) + LANES / 2)

INLINE bool is_dealt_out(format f)
{
    return f.lane == rlxFloat32 && !(f.type == rlxFloat16 && CONVERTS_FLOAT16);
}

/* Even lanes to the first half of the parts, odd ones to the second. Twice deals out to four. */
INLINE block unzip(format f, block b)
{
    block out = {0};
    UNROLLED
    for (unsigned p = 0; p < f.parts / 2; p++) {
        const vec low = b.part[2 * p], high = b.part[2 * p + 1];
        out.part[p] = __builtin_shufflevector(low, high, EACH_LANE(EVEN));
        out.part[p + f.parts / 2] = __builtin_shufflevector(low, high, EACH_LANE(ODD));
    }
    return out;
}

INLINE block zip(format f, block b)
{
    block out = {0};
    UNROLLED
    for (unsigned p = 0; p < f.parts / 2; p++) {
        const vec even = b.part[p], odd = b.part[p + f.parts / 2];
        out.part[2 * p] = __builtin_shufflevector(even, odd, EACH_LANE(ZIP_LOW));
        out.part[2 * p + 1] = __builtin_shufflevector(even, odd, EACH_LANE(ZIP_HIGH));
    }
    return out;
}

/* Pieces of accumulators are rare, and come in more sizes than load() and store() know. */
static __attribute__((noinline)) block load_partial_block(const char *from, size_t bytes)
{
    block b = {0};
    memcpy(&b, from, bytes);
    return b;
}

static __attribute__((noinline)) void store_partial_block(char *to, block b, size_t bytes)
{
    memcpy(to, &b, bytes);
}

/* For `bytes` of elements. */
INLINE block load_accumulators(format f, const char *from, size_t bytes)
{
    block b = bytes == VECTOR_BYTES ? (block){0} : load_partial_block(from, bytes * f.parts);
    UNROLLED
    for (unsigned p = 0; p < f.parts; p++) {
        if (bytes == VECTOR_BYTES)
            b.part[p] = load(from + p * VECTOR_BYTES, VECTOR_BYTES);
        /* Rounding could carry a NaN's payload into the sign, or leave only an infinity. */
        if (f.type == rlxBfloat16)
            b.part[p] = choose(is_nan(f.lane, b.part[p]), repeat(0x7FC00000, 4), b.part[p]);
    }
    if (!is_dealt_out(f))
        return b;
    return f.parts == 2 ? unzip(f, b) : unzip(f, unzip(f, b));
}

INLINE void store_accumulators(format f, char *to, block b, size_t bytes)
{
    if (is_dealt_out(f))
        b = f.parts == 2 ? zip(f, b) : zip(f, zip(f, b));
    if (bytes != VECTOR_BYTES) {
        store_partial_block(to, b, bytes * f.parts);
        return;
    }
    UNROLLED
    for (unsigned p = 0; p < f.parts; p++)
        store(to + p * VECTOR_BYTES, b.part[p], VECTOR_BYTES);
}

#endif
