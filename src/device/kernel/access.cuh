/* Reading and writing 16 bytes at an end of a step, whatever its alignment or protocol. */
#ifndef RLX_DEVICE_KERNEL_ACCESS_CUH
#define RLX_DEVICE_KERNEL_ACCESS_CUH

#include "device/kernel/target.cuh"

namespace rlx {

constexpr unsigned pack_bytes = sizeof(Pack);

/* 64 bits as two packets: words that carry a flag above 32 bits of data. */
RLX_DEVICE Pack to_packets(uint64_t data, uint32_t flag)
{
    const uint64_t high = uint64_t{flag} << 32;
    return {high | static_cast<uint32_t>(data), high | data >> 32};
}

RLX_DEVICE bool have_flag(Pack packets, uint32_t flag)
{
    return packets.lo >> 32 == flag && packets.hi >> 32 == flag;
}
RLX_DEVICE uint64_t from_packets(Pack packets)
{
    return packets.hi << 32 | static_cast<uint32_t>(packets.lo);
}

/* The receiver clears payload packets as it takes them, so one flag value serves for ever. */
constexpr uint32_t payload_flag = 1;

RLX_DEVICE void store_packets(Address at, Pack p)
{
    store_relaxed_pair(at, to_packets(p.lo, payload_flag));
    store_relaxed_pair(at + pack_bytes, to_packets(p.hi, payload_flag));
}

RLX_DEVICE void insert_bits(Pack &p, unsigned byte, uint64_t bits)
{
    (byte < 8 ? p.lo : p.hi) |= bits << byte % 8 * 8;
}

RLX_DEVICE uint64_t bits_at(const Pack &p, unsigned byte)
{
    return (byte < 8 ? p.lo : p.hi) >> byte % 8 * 8;
}

/* Unrolled, so that all the loads are in flight together. */
template <class Word> RLX_DEVICE Pack load_words(Address at)
{
    Pack p = {0, 0};
    RLX_UNROLL
    for (unsigned i = 0; i < pack_bytes; i += sizeof(Word))
        insert_bits(p, i, global<Word>(at + i));
    return p;
}

template <class Word> RLX_DEVICE void store_words(Address at, Pack p)
{
    RLX_UNROLL
    for (unsigned i = 0; i < pack_bytes; i += sizeof(Word))
        global<Word>(at + i) = static_cast<Word>(bits_at(p, i));
}

RLX_DEVICE Pack load_bytes(Address at, unsigned bytes)
{
    Pack p = {0, 0};
    RLX_NO_UNROLL
    for (unsigned i = 0; i < bytes; i++) {
        const uint64_t bits = uint64_t{global<uint8_t>(at + i)} << i % 8 * 8;
        p.lo |= i < 8 ? bits : 0;
        p.hi |= i < 8 ? 0 : bits;
    }
    return p;
}

/* Touches exactly `bytes`, 1 to 16, in the widest pieces that `at` allows. */
RLX_DEVICE Pack load_any(Address at, unsigned bytes)
{
    const unsigned odd = (at | bytes) % pack_bytes;
    if (odd == 0)
        return load_pack(at);
    if (bytes < pack_bytes || odd % 2)
        return load_bytes(at, bytes);
    return odd % 4 ? load_words<uint16_t>(at) : load_words<uint32_t>(at);
}

RLX_DEVICE void store_any(Address at, unsigned bytes, Pack p)
{
    const unsigned odd = (at | bytes) % pack_bytes;
    if (odd == 0) {
        store_pack(at, p);
    } else if (bytes < pack_bytes || odd % 2) {
        RLX_NO_UNROLL
        for (unsigned i = 0; i < bytes; i++)
            global<uint8_t>(at + i) = static_cast<uint8_t>(bits_at(p, i));
    } else if (odd % 4) {
        store_words<uint16_t>(at, p);
    } else {
        store_words<uint32_t>(at, p);
    }
}

} // namespace rlx

#endif
