/* Moves one slice: the whole block reads the sources, reduces them and writes the destinations.
 *
 * hot.cuh has the common cases. For the rest there are two loops for each type. The wide one takes
 * aligned bulk data, several packs per thread, and loads the next source while it reduces the
 * current one. The general one takes whatever is left: packets, tails, unaligned buffers, scratch
 * that holds accumulators. */
#ifndef RLX_DEVICE_KERNEL_MOVE_CUH
#define RLX_DEVICE_KERNEL_MOVE_CUH

#include "device/kernel/hot.cuh"

namespace rlx {

/* The reduction of `Packs` packs in one thread's registers. */
template <class F, int Packs> struct Fold {
    using Acc = typename F::Acc;
    static constexpr int count = Packs * per_pack<F>;

    Acc acc[count] = {};
    uint32_t infinite = 0; /* bit i: some source's element i was */

    RLX_DEVICE void absorb(const Move &m, unsigned op, Acc share, unsigned source,
                           Acc (&next)[count])
    {
        if constexpr (is_float<F>) {
            if (op == RLX_OP_AVG) {
                RLX_UNROLL
                for (int i = 0; i < count; i++)
                    infinite |= uint32_t{next[i] == Acc(INFINITY) || next[i] == -Acc(INFINITY)}
                                << i;
            }
        }
        if (m.step.raw >> source & 1 &&
            (op == RLX_OP_PREMUL || (op == RLX_OP_AVG && is_float<F>))) {
            const Acc scale = op == RLX_OP_AVG ? share : element<F>({m.ends[source].scalar, 0}, 0);
            RLX_UNROLL
            for (int i = 0; i < count; i++)
                next[i] = multiply(next[i], scale);
        }
        if (source > 0) {
            combine(op, acc, next);
        } else {
            RLX_UNROLL
            for (int i = 0; i < count; i++)
                acc[i] = next[i];
        }
    }

    /* Rounding can carry an average of finite values just past the largest one. */
    RLX_DEVICE void keep_finite(unsigned op)
    {
        if constexpr (is_float<F>) {
            constexpr Acc largest = F::largest;
            if (op != RLX_OP_AVG)
                return;
            RLX_UNROLL
            for (int i = 0; i < count; i++)
                if (!(infinite >> i & 1))
                    acc[i] = acc[i] > largest ? largest : acc[i] < -largest ? -largest : acc[i];
        }
    }
};

template <class F>
RLX_DEVICE void move_wide(const Move &m, unsigned op, typename F::Acc share, uint32_t end)
{
    /* As many as the registers hold. */
    constexpr size_t acc_bytes = per_pack<F> * sizeof(typename F::Acc);
    constexpr int packs = 8 < per_pack<F> ? 1 : 4 < per_pack<F> || acc_bytes > pack_bytes ? 2 : 4;
    const uint32_t stride = thread_count() * pack_bytes;
    const unsigned nsrc = m.step.nsrc;

    RLX_NO_UNROLL
    for (uint32_t first = thread_index() * pack_bytes; first < end; first += packs * stride) {
        Fold<F, packs> fold;
        Pack tile[packs];
        load_tile(tile, m.ends[0].at, first, end);
        RLX_NO_UNROLL
        for (unsigned s = 0; s < nsrc; s++) {
            Pack ahead[packs];
            typename F::Acc values[Fold<F, packs>::count];
            load_tile(ahead, m.ends[s + 1].at, first, s + 1 < nsrc ? end : 0);
            unpack<F, packs>(tile, values);
            fold.absorb(m, op, share, s, values);
            RLX_UNROLL
            for (int u = 0; u < packs; u++)
                tile[u] = ahead[u];
        }
        fold.keep_finite(op);

        RLX_UNROLL
        for (int u = 0; u < packs; u++)
            tile[u] = pack_of<F>(fold.acc + u * per_pack<F>);
        store_tile(m, tile, first, end);
    }
}

/* Returns false if it gave up waiting for a packet. */
template <class F>
RLX_DEVICE bool move_general(const Move &m, unsigned op, typename F::Acc share, uint32_t start,
                             const rlx_gpu_rank &me)
{
    using Acc = typename F::Acc;
    constexpr int count = per_pack<F>;
    const unsigned nsrc = m.step.nsrc, wide_src = m.step.flags & RLX_STEP_WIDE_SRC ? 1 : 0;

    RLX_NO_UNROLL
    for (uint32_t offset = start + thread_index() * pack_bytes; offset < m.bytes;
         offset += thread_count() * pack_bytes) {
        const unsigned bytes = rlx_min(pack_bytes, m.bytes - offset);
        const uint32_t wide_offset = offset / sizeof(typename F::Bits) * sizeof(Acc);
        Fold<F, 1> fold;
        Fetch current, ahead;

        /* Turn s starts loading source s and reduces the one before it. */
        RLX_NO_UNROLL
        for (unsigned s = wide_src; s <= nsrc; s++, current = ahead) {
            Acc values[count];
            if (s < nsrc)
                ahead.begin(m.ends[s], offset, bytes);
            if (s == 0)
                continue;
            if (s == wide_src) {
                RLX_UNROLL
                for (int i = 0; i < count; i++)
                    values[i] = global<Acc>(m.ends[0].at + wide_offset + i * sizeof(Acc));
            } else if (current.finish(m.ends[s - 1], offset, me)) {
                unpack<F, 1>(&current.first, values);
            } else {
                return false;
            }
            fold.absorb(m, op, share, s - 1, values);
        }
        fold.keep_finite(op);

        if constexpr (!is_float<F>) {
            if (op == RLX_OP_AVG && m.step.flags & RLX_STEP_FINAL) {
                using Divisor = std::conditional_t<std::is_signed_v<Acc>, int, unsigned>;
                RLX_UNROLL
                for (int i = 0; i < count; i++)
                    fold.acc[i] = static_cast<Acc>(fold.acc[i] / static_cast<Divisor>(me.nranks));
            }
        }
        if (m.step.flags & RLX_STEP_WIDE_DST) {
            RLX_UNROLL
            for (int i = 0; i < count; i++)
                global<Acc>(m.ends[nsrc].at + wide_offset + i * sizeof(Acc)) = fold.acc[i];
        } else {
            store_to_all(m, offset, bytes, pack_of<F>(fold.acc));
        }
    }
    return true;
}

/* A copy is the sum of one source of these. */
using Bytes = Integer<uint64_t>;

/* What all of a slice's ends allow. */
enum class Fit { narrow, packets, bulk };

template <class F>
RLX_DEVICE bool move_as(const Move &m, unsigned op, Fit fit, const rlx_gpu_rank &me)
{
    using Acc = typename F::Acc;
    Acc share = 0;
    if constexpr (is_float<F>)
        share = op == RLX_OP_AVG ? Acc(1) / Acc(me.nranks) : 0;
    else if (op == RLX_OP_AVG && m.step.flags & RLX_STEP_FINAL)
        fit = Fit::narrow; /* division is long code */

    const uint32_t whole = m.bytes / pack_bytes * pack_bytes;
    uint32_t done = 0;
    if constexpr (is_hot<F>) {
        done = op == RLX_OP_SUM && fit != Fit::narrow ? whole : 0;
        if (fit == Fit::bulk)
            sum_bulk<F>(m, done);
        else if (!sum_packets<F>(m, done, me))
            return false;
    } else if constexpr (std::is_same_v<F, Bytes>) {
        done = m.step.nsrc == 1 && op == RLX_OP_SUM && fit == Fit::bulk ? whole : 0;
        copy_bulk(m, done);
    }
    if (fit == Fit::bulk && !done) {
        move_wide<F>(m, op, share, whole);
        done = whole;
    }
    return move_general<F>(m, op, share, done, me);
}

RLX_DEVICE bool move(const Move &m, const rlx_gpu_rank &me)
{
    Address low_bits = 0;
    bool packets = false, writes = false;
    RLX_NO_UNROLL
    for (unsigned i = 0; i < m.step.nsrc + m.step.ndst; i++) {
        low_bits |= m.ends[i].at % pack_bytes;
        packets |= m.ends[i].packets;
        writes |= i >= m.step.nsrc && m.ends[i].at &&
                  (m.ends[i].at != m.ends[0].at || m.step.flags & RLX_STEP_REDUCES);
    }
    if (!writes)
        return true;

    const bool copies = m.step.nsrc == 1 &&
                        !(m.step.flags & RLX_STEP_REDUCES && rlx_word_op(m.call) == RLX_OP_PREMUL);
    const unsigned op = copies ? unsigned{RLX_OP_SUM} : rlx_word_op(m.call);
    const bool narrow = low_bits || m.step.flags & (RLX_STEP_WIDE_SRC | RLX_STEP_WIDE_DST);
    const Fit fit = narrow ? Fit::narrow : packets ? Fit::packets : Fit::bulk;

    switch (copies ? unsigned{rlxUint64} : rlx_word_type(m.call)) {
    case rlxInt8:
        return move_as<Integer<int8_t>>(m, op, fit, me);
    case rlxUint8:
        return move_as<Integer<uint8_t>>(m, op, fit, me);
    case rlxInt32:
        return move_as<Integer<int32_t>>(m, op, fit, me);
    case rlxUint32:
        return move_as<Integer<uint32_t>>(m, op, fit, me);
    case rlxInt64:
        return move_as<Integer<int64_t>>(m, op, fit, me);
    case rlxUint64:
        return move_as<Integer<uint64_t>>(m, op, fit, me);
    case rlxFloat16:
        return move_as<Float16>(m, op, fit, me);
    case rlxBfloat16:
        return move_as<Bfloat16>(m, op, fit, me);
    case rlxFloat32:
        return me.reproducible ? move_as<Float32<double>>(m, op, fit, me)
                               : move_as<Float32<float>>(m, op, fit, me);
    case rlxFloat64:
        return move_as<Float64>(m, op, fit, me);
    case rlxFloat8e4m3:
        return move_as<Float8<3>>(m, op, fit, me);
    default:
        static_assert(rlxFloat8e5m2 + 1 == rlxNumTypes, "a new type needs its case");
        return move_as<Float8<2>>(m, op, fit, me);
    }
}

} // namespace rlx

#endif
