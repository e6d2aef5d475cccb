/* What the dedicated kernels share: a block's part in one call, and the header that begins it.
 *
 * Block b deals only with its peers' block b. Warp 0 sends each of them the call's signature, and
 * compares theirs, while the other warps move data. Calls are numbered by an epoch, which flags the
 * header and picks one of two places for it. The counters are in device memory, so that a graph's
 * replay needs no help. The interpreter runs the same code for a call in a group. */
#pragma once

#include "algos/schedule/dedicated.h"
#include "device/kernel/access.cuh"
#include "device/kernel/failure.cuh"

namespace rlx {

/* References to a peer's buffers, or 0 if its call is not zero-copy; and their places in multicast
 * objects, or 0. */
struct Refs {
    uint64_t send, recv;
    uint64_t send_place, recv_place;
};

class Call {
public:
    /* It loads the counters but does not wait for them, so that the data's loads can start. */
    RLX_DEVICE Call(const Channel &own, const rlx_clique &peers, const rlx_operation &operation)
        : channel(own), clique(peers), op(operation), nranks_(own.me.nranks),
          boxes_offset_(uint64_t{own.index} * peers.inboxes_stride)
    {
        load_counters();
    }

    /* They stay as they are until finish(), so loading them again can free their registers. */
    RLX_DEVICE void load_counters()
    {
        const Pack p = load_pack(channel.address() + offsetof(rlx_channel, epoch));
        epoch_ = p.x;
        hops_ = p.y;
        has_failed_ = p.z;
    }

    const Channel channel;
    const rlx_clique &clique;
    const rlx_operation &op;

    RLX_DEVICE unsigned rank() const { return channel.me.rank; }
    RLX_DEVICE unsigned nranks() const { return nranks_; }
    RLX_DEVICE uint32_t first_hop() const { return hops_; }
    RLX_DEVICE bool has_failed_before() const { return has_failed_; }

    /* An input that holds all chunks is reduced, and an output that holds them all is gathered. */
    RLX_DEVICE bool reduces() const { return op.chunking.flags & RLX_CHUNKING_SEND_HAS_ALL; }
    RLX_DEVICE bool gathers() const { return op.chunking.flags & RLX_CHUNKING_RECV_HAS_ALL; }
    RLX_DEVICE uint64_t output_bytes() const
    {
        return gathers() ? op.chunking.total : rlx_min(op.chunking.stride, op.chunking.total);
    }

    /* Each rank starts with the next, so that no GPU gets all ranks' stores at once. */
    RLX_DEVICE unsigned peer_after(unsigned i) const
    {
        const unsigned peer = rank() + 1 + i;
        return peer < nranks() ? peer : peer - nranks();
    }

    /* Where this block receives from `peer`, and where peer_after(i) receives from it. */
    RLX_DEVICE uint64_t boxes_offset() const { return boxes_offset_; }
    RLX_DEVICE Address inbox(unsigned peer) const
    {
        return clique.inboxes + boxes_offset_ + peer * clique.inbox_stride;
    }
    RLX_DEVICE Address outbox_after(unsigned i) const { return clique.outboxes[i] + boxes_offset_; }

    RLX_DEVICE uint64_t wait_word(unsigned peer) const
    {
        return rlx_wait_word(RLX_WAIT_COLLECTIVE, static_cast<int>(peer));
    }

    /* The rest, down to finish(), is for all of warp 0. Its lane p deals with rank p. */

    RLX_DEVICE unsigned own_peer() const { return min(lane_index(), nranks() - 1); }

    /* The stores of earlier kernels need no release. Those of this one do, if peers are to read
     * this rank's buffers. */
    template <bool with_refs, bool releases> RLX_DEVICE void send_header() const
    {
        if (lane_index() >= nranks() || has_failed_before())
            return;
        const Address at = outbox_after(lane_index()) + header_offset();
        const rlx_signature mine = channel.sign_collective(op, op.signed_bytes);
        store_packets(at + 16, halves_of(mine.call), flag());
        if (!with_refs)
            return store_packets(at, halves_of(mine.bytes), flag());
        const Refs refs = find_own_refs();
        store_packets(at + 32, halves_of(refs.send), flag());
        store_packets(at + 48, halves_of(refs.recv), flag());
        if (clique.has_multicast) {
            const Address places = outbox_after(lane_index()) + places_offset();
            store_packets(places, halves_of(refs.send_place), flag());
            store_packets(places + 16, halves_of(refs.recv_place), flag());
        }
        store_relaxed(at + 8, bits_of({halves_of(mine.bytes).y, flag()}));
        if (releases && op.chunking.zero_copy_flags) /* acquired in Pipeline::resolve_buffers() */
            store_release(at, bits_of({halves_of(mine.bytes).x, flag()}));
        else
            store_relaxed(at, bits_of({halves_of(mine.bytes).x, flag()}));
    }

    /* A peer that has not read the header by now will not follow this rank's references. */
    RLX_DEVICE void revoke_header() const
    {
        if (lane_index() < nranks())
            store_relaxed(outbox_after(lane_index()) + header_offset(), 0);
    }

    /* Acquires send_header(). False if the peer has revoked it since. */
    RLX_DEVICE bool acquire_header() const
    {
        return load_acquire(header_from(own_peer())) >> 32 == flag();
    }

    /* These two are false if their part of the header has not come. */
    RLX_DEVICE bool read_signature(rlx_signature &theirs) const
    {
        return read_two(header_from(own_peer()), theirs.bytes, theirs.call);
    }
    RLX_DEVICE bool read_refs(Refs &refs) const
    {
        return read_two(header_from(own_peer()) + 32, refs.send, refs.recv) &&
               (!clique.has_multicast ||
                read_two(inbox(own_peer()) + places_offset(), refs.send_place, refs.recv_place));
    }

    /* Returns whether all ranks are in this same call. `refs` is null unless they are wanted. */
    RLX_DEVICE bool await_headers(Refs *refs) const
    {
        const rlx_signature mine = channel.sign_collective(op, op.signed_bytes);
        rlx_signature theirs;
        Wait wait;
        unsigned missing, differing, late = 0;
        for (;;) {
            const bool is_signed = read_signature(theirs);
            differing = __ballot_sync(
                all_lanes, is_signed && (theirs.bytes != mine.bytes || theirs.call != mine.call));
            missing = __ballot_sync(all_lanes, !is_signed || (refs && !read_refs(*refs)));
            if (!missing || differing || has_failed_before())
                break;
            late = min(__ffs(missing) - 1U, nranks() - 1);
            if (!wait.is_long())
                continue;
            check_departure(channel.me, wait_word(own_peer()),
                            [&] { return read_signature(theirs) && (!refs || read_refs(*refs)); });
            if (!__all_sync(all_lanes, wait.check(channel, &op, wait_word(late))))
                break;
        }
        if (const uint64_t waited = wait.end(channel); waited && lane_index() == 0)
            channel.link(rlx_link_end(late, RLX_LINK_MAIN), false).waited_ns += waited;
        if (differing && lane_index() == __ffs(differing) - 1U) {
            channel.show_calls(&op, RLX_CHANNEL_HISTORY);
            channel.report_mismatch(lane_index(), mine, theirs);
        }
        return !missing && !differing && !has_failed_before();
    }

    /* Channel 0 counts the whole call's traffic, which is the same in both directions. */
    RLX_DEVICE void count_traffic() const
    {
        const unsigned peer = lane_index();
        if (channel.index != 0 || peer >= nranks())
            return;
        const bool twice = op.chunking.kernel != RLX_KERNEL_ONE_SHOT && reduces() && gathers();
        rlx_clique_traffic &traffic = channel.state().traffic[peer];
        traffic.bytes +=
            twice ? rlx_chunk_bytes(&op.chunking, peer) + rlx_chunk_bytes(&op.chunking, rank())
                  : op.chunking.stride;
        traffic.slices += uint64_t{op.chunking.rounds} * op.chunking.channels << twice;
    }

    /* For the whole block. The barrier keeps the counters as they are while any warp may read them.
     * Returns whether all threads have succeeded. */
    RLX_DEVICE bool finish(bool succeeded, unsigned hops) const
    {
        rlx_past_call call = {};
        if (threadIdx.x == 0)
            call = channel.present_call(op);
        const bool failed = __syncthreads_or(!succeeded);
        if (threadIdx.x != 0)
            return !failed;
        store_pack(channel.address() + offsetof(rlx_channel, epoch),
                   {epoch_ + 1, hops_ + hops, failed, 0});
        if (const uint64_t calls = channel.count_call(call); !failed)
            channel.state().begun_by_all = calls;
        if (epoch_ % calls_per_report == calls_per_report - 1)
            channel.show_moves();
        return !failed;
    }

private:
    /* A rank whose calls never wait long shows only this often that it is busy. */
    static constexpr unsigned calls_per_report = 64;

    uint32_t epoch_, hops_, has_failed_;
    const unsigned nranks_;
    const uint64_t boxes_offset_;

    RLX_DEVICE uint32_t flag() const { return rlx_gpu_packet_flag(epoch_); }
    RLX_DEVICE unsigned header_offset() const { return epoch_ % 2 * RLX_INBOX_HEADER_BYTES; }
    RLX_DEVICE Address header_from(unsigned peer) const { return inbox(peer) + header_offset(); }

    RLX_DEVICE unsigned places_offset() const { return RLX_INBOX_PLACES + header_offset() / 2; }

    RLX_DEVICE uint64_t follow(Address at, uint32_t row, size_t word) const
    {
        return rlx_follow(at, load_relaxed(clique.exports + row * sizeof(rlx_export_row) + word));
    }

    /* For the lanes that send headers, each for its own peer. Either all get references or none. */
    RLX_DEVICE Refs find_own_refs() const
    {
        if (!op.chunking.zero_copy_flags)
            return {};
        Refs refs = {reduces() ? rlx_ref(op.send_region, op.send) : 0,
                     gathers() ? rlx_ref(op.recv_region, op.recv) : 0};
        if (!(op.rows.send | op.rows.recv))
            return refs;

        const size_t to_peer = peer_after(lane_index()) * sizeof(uint64_t);
        const Address send = follow(op.send, op.rows.send, to_peer),
                      recv = follow(op.recv, op.rows.recv, to_peer);
        const unsigned lanes = (1U << nranks()) - 1;
        if (clique.has_multicast)
            find_places(refs);
        if (op.send_region == RLX_REGION_EXPORTED)
            refs.send = send ? rlx_ref(RLX_REGION_EXPORTED, send) : 0;
        if (op.recv_region == RLX_REGION_EXPORTED)
            refs.recv = recv ? rlx_ref(RLX_REGION_EXPORTED, recv) : 0;
        if (!__all_sync(lanes, refs.send_place || refs.recv_place))
            refs.send_place = refs.recv_place = 0;
        return __all_sync(lanes, (refs.send || !reduces()) && (refs.recv || !gathers())) ? refs
                                                                                         : Refs{};
    }

    RLX_DEVICE void find_places(Refs &refs) const
    {
        constexpr size_t to_multicast = offsetof(rlx_export_row, to_multicast),
                         to_place = offsetof(rlx_export_row, to_place);
        const Address send = follow(op.send, op.rows.send, to_multicast),
                      recv = follow(op.recv, op.rows.recv, to_multicast);
        const uint64_t send_place = follow(op.send, op.rows.send, to_place),
                       recv_place = follow(op.recv, op.rows.recv, to_place);
        if ((op.send | op.recv | op.chunking.stride) % pack_bytes ||
            (reduces() && !(send && send_place)) || (gathers() && !(recv && recv_place)))
            return;
        refs.send_place = send_place;
        refs.recv_place = recv_place;
        if (lane_index() == 0) {
            channel.state().multicast_send = reduces() ? send : op.send;
            channel.state().multicast_recv = gathers() ? recv : op.recv;
        }
    }

    RLX_DEVICE bool read_two(Address at, uint64_t &first, uint64_t &second) const
    {
        const Packets a = load_packets(at), b = load_packets(at + 16);
        first = bits_of(a.data);
        second = bits_of(b.data);
        return a.have(flag()) & b.have(flag());
    }
};

} // namespace rlx
