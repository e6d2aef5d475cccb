/* Loads, stores, atomics and fences.
 *
 * A warp's lanes mostly touch one address or neighbouring ones, so each run of neighbours is
 * checked and copied as one. */
#include "access.h"
#include "block.h"
#include "memory.h"
#include "ptx/lanewise.h"

#include <algorithm>

namespace simgpu {
namespace {

struct Addresses {
    Addresses(const Warp &warp, const Instruction &i, Operand base)
        : row(warp.source(base)), offset(i.offset),
          is_wide(i.space == Space::generic || i.space == Space::global)
    {
    }

    uint64_t of(unsigned lane) const
    {
        return is_wide ? lane_value<uint64_t>(row, lane) + offset
                       : static_cast<uint32_t>(row[lane] + offset);
    }

    /* The lanes whose address is lane `first`'s, plus `stride` for each lane after that. */
    Mask following(unsigned first, uint32_t stride) const
    {
        const uint32_t origin = row[first] - first * stride;
        const uint32_t *high = is_wide ? row + warp_size : row, care = is_wide ? ~0U : 0;
        const uint32_t first_high = high[first];
        return Warp::where([&](unsigned lane) {
            return ((row[lane] ^ (origin + lane * stride)) | ((high[lane] ^ first_high) & care)) ==
                   0;
        });
    }

    const uint32_t *row;
    int64_t offset;
    bool is_wide;
};

/* Calls `visit(access, data)` for each run. `data` has `bytes` for each lane. */
template <class Visit>
void each_run(Warp &warp, const Instruction &i, Mask lanes, const Addresses &at, unsigned bytes,
              char *data, const Visit &visit)
{
    const bool is_private =
        i.space == Space::local || at.of(first_lane(lanes)) >> 32 == window_of(Space::local) >> 32;
    for (bool is_scattered = is_private; lanes;) {
        const unsigned first = first_lane(lanes);
        const uint64_t neighbours =
            is_scattered ? 1 : (at.following(first, bytes) & lanes) >> first;
        unsigned count = __builtin_ctzll(~neighbours);
        is_scattered = count == 1;
        /* Another mapping may begin with the next granule. */
        if (const unsigned room = granule - at.of(first) % granule; count * bytes > room)
            count = std::max(1U, room / bytes);
        visit(Access{warp, i, first, count, at.of(first), bytes}, data + first * bytes);
        lanes &= ~static_cast<Mask>(((1ULL << count) - 1) << first);
    }
}

/* The type that holds the registers of a load or store, as rows see it. */
template <class T> using Word = std::conditional_t<sizeof(T) == 8, uint32_t, T>;
template <class T, unsigned count> constexpr unsigned words = count * sizeof(T) / sizeof(Word<T>);

template <class T> Operand row_of(const Operand *registers, unsigned word)
{
    return sizeof(T) == 8 ? registers[word / 2] + word % 2 * sizeof(Row) : registers[word];
}

template <class T, unsigned count> void load(Warp &warp, const Instruction &i, Mask lanes)
{
    constexpr unsigned n = words<T, count>, bytes = count * sizeof(T);
    const Addresses at(warp, i, i.operands[count]);
    const unsigned first = first_lane(lanes);
    alignas(64) Word<T> data[warp_size][n];

    if (i.space != Space::local && at.of(first) >> 32 != window_of(Space::local) >> 32 &&
        (i.operands[count] < 0 || !(lanes & ~at.following(first, 0)))) {
        read({warp, i, first, 1, at.of(first), bytes}, reinterpret_cast<char *>(data));
        for (unsigned w = 0; w < n; w++)
            warp.set(row_of<T>(i.operands, w), lanes,
                     [word = data[0][w]](unsigned) { return word; });
    } else {
        Row rows[n];
        if (lanes != all_lanes)
            memset(data, 0, sizeof data);
        each_run(warp, i, lanes, at, bytes, reinterpret_cast<char *>(data), read);
        for (unsigned lane = 0; lane < warp_size; lane++)
            for (unsigned w = 0; w < n; w++)
                rows[w][lane] = +data[lane][w];
        for (unsigned w = 0; w < n; w++)
            Warp::set_row(warp.result(row_of<T>(i.operands, w)), lanes, rows[w]);
    }
    for (unsigned r = 0; sizeof(T) < 8 && i.wide_result && r < count; r++)
        warp.extend(i.operands[r], lanes, std::is_signed_v<T>);
    if (i.operation->ordering == Ordering::acquire)
        acquire(warp, i.operation->scope);
}

template <class T, unsigned count, auto *put = write>
void store(Warp &warp, const Instruction &i, Mask lanes)
{
    constexpr unsigned n = words<T, count>;
    alignas(64) Word<T> data[warp_size][n];
    Row rows[n];
    for (unsigned w = 0; w < n; w++)
        copy_row(rows[w].data(), warp.source(row_of<T>(i.operands + 1, w)));
    for (unsigned lane = 0; lane < warp_size; lane++)
        for (unsigned w = 0; w < n; w++)
            data[lane][w] = static_cast<Word<T>>(rows[w][lane]);
    if (i.operation->ordering == Ordering::release)
        release(warp, i.operation->scope);
    each_run(warp, i, lanes, Addresses(warp, i, i.operands[0]), count * sizeof(T),
             reinterpret_cast<char *>(data), put);
}

enum MultimemOption { multimem_kind, multimem_bytes, multimem_widens };

/* multimem.ld_reduce of four words of floats. */
void load_sum(Warp &warp, const Instruction &i, Mask lanes)
{
    const auto &options = i.operation->options;
    const Type type = {Type::Kind(options[multimem_kind]), options[multimem_bytes]};
    uint32_t data[warp_size][4] = {};
    const auto add_up = [&](const Access &a, char *to) {
        const std::vector<const char *> copies = read_all_copies(a);
        for (size_t at = 0; at < a.bytes(); at += type.bytes) {
            float sum = -0.0F;
            for (const char *copy : copies) {
                uint32_t bits = 0;
                memcpy(&bits, copy + at, type.bytes);
                sum += static_cast<float>(decode_float_bits(type, bits));
                if (!options[multimem_widens])
                    sum = static_cast<float>(decode_float_bits(type, encode_float_bits(type, sum)));
            }
            const uint64_t result = encode_float_bits(type, sum);
            memcpy(to + at, &result, type.bytes);
        }
    };
    each_run(warp, i, lanes, Addresses(warp, i, i.operands[4]), sizeof *data,
             reinterpret_cast<char *>(data), add_up);
    for (unsigned w = 0; w < 4; w++)
        warp.set(i.operands[w], lanes, [&](unsigned lane) { return data[lane][w]; });
}

void fence_aliases(Warp &warp, const Instruction &, Mask)
{
    warp.block.has_unfenced_acquire = warp.block.has_unfenced_multicast = false;
}

enum AtomicOption { atomic_function, atomic_kind, atomic_bytes, atomic_paired };
enum Function { add, least, most, increment, decrement, both, either, differ, exchange, swap_if };

uint64_t combine(const Operation &operation, uint64_t old, uint64_t b, uint64_t c)
{
    const auto &options = operation.options;
    const Type type = {Type::Kind(options[atomic_kind]), options[atomic_bytes]};
    const unsigned spare = 64 - 8 * type.bytes;
    const auto add_floats = [&](unsigned shift) {
        return encode_float_bits(type, decode_float_bits(type, old >> shift) +
                                           decode_float_bits(type, b >> shift))
               << shift;
    };
    if (type.is_float() && options[atomic_function] == add)
        return add_floats(0) | (options[atomic_paired] ? add_floats(16) : 0);
    const bool below = type.kind == Type::signed_integer
                           ? static_cast<int64_t>(old << spare) < static_cast<int64_t>(b << spare)
                           : old < b;
    const uint64_t results[] = {old + b,
                                below ? old : b,
                                below ? b : old,
                                below ? old + 1 : 0,
                                old == 0 || old > b ? b : old - 1,
                                old & b,
                                old | b,
                                old ^ b,
                                b,
                                old == b ? c : old};
    return results[options[atomic_function]];
}

void fence(Warp &warp, const Instruction &i, Mask)
{
    if (i.operation->ordering != Ordering::acquire)
        release(warp, i.operation->scope);
    if (i.operation->ordering != Ordering::release)
        acquire(warp, i.operation->scope);
}

template <class T> void atomic(Warp &warp, const Instruction &i, Mask lanes)
{
    const Operation &operation = *i.operation;
    const Addresses at(warp, i, i.operands[i.results]);
    std::array<T, warp_size> found = {};
    if (operation.ordering == Ordering::release || operation.ordering == Ordering::acquire_release)
        release(warp, operation.scope);
    each_lane(lanes, [&](unsigned lane) {
        const T b = warp.get<T>(i.operands[i.results + 1], lane),
                c = warp.get<T>(i.operands[i.count - 1], lane);
        update({warp, i, lane, 1, at.of(lane), sizeof(T)}, [&](char *bytes) {
            T *word = reinterpret_cast<T *>(bytes), &old = found[lane], next;
            do
                next = static_cast<T>(combine(operation, old, b, c));
            while (!__atomic_compare_exchange_n(word, &old, next, false, __ATOMIC_SEQ_CST,
                                                __ATOMIC_SEQ_CST));
            return next != old;
        });
    });
    if (i.results)
        warp.set(i.operands[0], lanes, [&](unsigned lane) { return found[lane]; });
    if (operation.ordering == Ordering::acquire || operation.ordering == Ordering::acquire_release)
        acquire(warp, operation.scope);
}

void take_ordering(Opcode &op, Ordering otherwise)
{
    const int ordering =
        op.take_one_of({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel"});
    const int scope = op.take_one_of({"cta", "gpu", "sys", "cluster", "gl"});
    op.operation.ordering = ordering < 0 ? otherwise : Ordering(ordering);
    op.operation.scope = scope < 0 || scope > 2 ? Scope::gpu : Scope(scope);
}

template <class T> Handler by_count(bool loads, int vector)
{
    if (vector < 0)
        return loads ? load<T, 1> : store<std::make_unsigned_t<T>, 1>;
    if (vector == 0)
        return loads ? load<T, 2> : store<std::make_unsigned_t<T>, 2>;
    return loads ? load<T, 4> : store<std::make_unsigned_t<T>, 4>;
}

Handler decode_transfer(Opcode &op)
{
    const int vector = op.take_one_of({"v2", "v4"});
    take_ordering(op, Ordering::weak);
    /* Hints about caches promise nothing, except that "cv" fetches again. */
    if (op.take("cv"))
        op.operation.ordering = Ordering::as_volatile;
    while (op.take_one_of({"nc", "ca", "cg", "cs", "lu", "wb", "wt", "L1::no_allocate",
                           "L1::evict_first", "L1::evict_last", "L2::64B", "L2::128B",
                           "L2::256B"}) >= 0)
        continue;
    const bool is_signed = op.type.kind == Type::signed_integer && op.type.bytes < 8;
    const Type bits = {is_signed ? Type::signed_integer : Type::unsigned_integer,
                       static_cast<uint8_t>(op.type.bytes << op.type.paired)};
    return by_integer_or_byte(
        bits, [&](auto t) { return by_count<decltype(t)>(op.stem != "st", vector); });
}

Handler decode_atomic(Opcode &op)
{
    const int function =
        op.take_one_of({"add", "min", "max", "inc", "dec", "and", "or", "xor", "exch", "cas"});
    take_ordering(op, Ordering::relaxed);
    op.take("noftz");
    op.operation.options = {uint8_t(function), op.type.kind, op.type.bytes, op.type.paired};
    if (function < 0 || (op.type.is_float() && function != add))
        return nullptr;
    return by_size(op.type, [](auto t) -> Handler { return atomic<decltype(t)>; });
}

Handler decode_multimem(Opcode &op)
{
    take_ordering(op, Ordering::relaxed);
    if (!op.take("v4") || !op.type.is_float() || op.type.bytes << op.type.paired != 4 ||
        op.operation.ordering > Ordering::relaxed)
        return nullptr;
    if (op.take("st"))
        return store<uint32_t, 4, write_all_copies>;
    op.operation.options = {op.type.kind, op.type.bytes, op.take("acc::f32") || !op.type.paired};
    return op.take("ld_reduce") && op.take("add") ? load_sum : nullptr;
}

} // namespace

Handler decode_memory(Opcode &op)
{
    op.operation.space = take_space(op);
    if (op.stem == "ld" || op.stem == "ldu" || op.stem == "st")
        return decode_transfer(op);
    if (op.stem == "atom" || op.stem == "red")
        return decode_atomic(op);
    if (op.stem == "multimem")
        return decode_multimem(op);
    if (op.stem == "fence" && op.take("proxy"))
        return op.take("alias") ? fence_aliases : nullptr;
    if (op.stem != "fence" && op.stem != "membar")
        return nullptr;
    op.take("sc");
    take_ordering(op, Ordering::acquire_release);
    return fence;
}

} // namespace simgpu
