/* One thread's handling of one end of a link.
 *
 * A slot's header is always packets, flagged with the slot's number. Ahead of packet payload it
 * goes with no ordering, since the payload has flags of its own. After bulk payload its first word
 * is a release, and that is the slot's one fence. */
#ifndef RLX_DEVICE_KERNEL_LINK_CUH
#define RLX_DEVICE_KERNEL_LINK_CUH

#include "base/gpu_link.h"
#include "device/kernel/access.cuh"

namespace rlx {

struct Header {
    rlx_signature signature;
    uint64_t scalar, loan;
};

RLX_DEVICE Address next_slot(const rlx_gpu_link &link, unsigned depth)
{
    return link.slots + (link.next & (depth - 1)) * link.stride;
}

/* With `bulk`, the block has written the payload and passed a barrier. Released for read_header().
 */
RLX_DEVICE void write_header(Address slot, uint64_t number, const Header &h, bool bulk)
{
    const uint32_t flag = rlx_gpu_header_flag(number);
    const Pack first = to_packets(h.signature.bytes, flag);
    store_relaxed_pair(slot + pack_bytes, to_packets(h.signature.call, flag));
    store_relaxed_pair(slot + 2 * pack_bytes, to_packets(h.scalar, flag));
    store_relaxed_pair(slot + 3 * pack_bytes, to_packets(h.loan, flag));
    store_relaxed(slot + sizeof(uint64_t), first.hi);
    if (bulk)
        store_release(slot, first.lo);
    else
        store_relaxed(slot, first.lo);
}

/* False if it has not all come. Acquires write_header(). */
RLX_DEVICE bool read_header(Address slot, uint64_t number, bool bulk, Header &h)
{
    const uint32_t flag = rlx_gpu_header_flag(number);
    const Pack bytes = load_relaxed_pair(slot), call = load_relaxed_pair(slot + pack_bytes);
    const Pack scalar = load_relaxed_pair(slot + 2 * pack_bytes),
               loan = load_relaxed_pair(slot + 3 * pack_bytes);
    if (!have_flag(bytes, flag) || !have_flag(call, flag) || !have_flag(scalar, flag) ||
        !have_flag(loan, flag))
        return false;
    if (bulk)
        load_acquire(slot);
    h = {{from_packets(bytes), from_packets(call)}, from_packets(scalar), from_packets(loan)};
    return true;
}

/* The same, for a slot of bulk. It leaves `offer` alone unless the slot has a loan. */
RLX_DEVICE bool read_offer(Address slot, uint64_t number, uint64_t &offer)
{
    Header h;
    if (!read_header(slot, number, true, h))
        return false;
    if (h.loan)
        offer = load_relaxed(slot + RLX_SLOT_OFFER);
    return true;
}

/* The block has read slot `number` and passed a barrier. Released for has_credit(). */
RLX_DEVICE void return_slot(Address credit, uint64_t number) { store_release(credit, number + 1); }

/* Whether the receiver has returned every slot before `number`. Acquires return_slot(). */
RLX_DEVICE bool has_credit(rlx_gpu_link &link, uint64_t number)
{
    if (link.returned >= number)
        return true;
    if (load_relaxed(link.credit) < number)
        return false;
    link.returned = load_acquire(link.credit);
    return true;
}

/* Tells the proxy, once, that the next slice from another node is wanted. */
RLX_DEVICE void ask_proxy(rlx_gpu_link &link)
{
    if (link.returned > link.next)
        return;
    link.returned = link.next + 1;
    store_relaxed(link.slots + RLX_CELL_WANTED, link.returned);
}

} // namespace rlx

#endif
