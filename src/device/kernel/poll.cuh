/* Finds out whether a step of a schedule can move now. Each thread of the controller polls one of
 * the step's sources or destinations. */
#pragma once

#include "device/kernel/turn.cuh"

namespace rlx {

/* One end of one slice of a step. */
class EndPoll {
public:
    RLX_DEVICE EndPoll(const Channel &channel, const rlx_operation &op, const rlx_step &step,
                       const rlx_end *ends, unsigned index, const rlx_slice &slice,
                       rlx_signature signature)
        : channel_(channel), op_(op), step_(step), ends_(ends), slice_(slice), index_(index),
          end_(index < step.nsrc + step.ndst ? ends[index] : no_end)
    {
        signal.header = {signature,
                         op.scalar_bytes ? load_bytes(op.scalar, op.scalar_bytes) //
                                         : op.scalar,
                         0};
    }

    MoveEnd move_end = {};
    Signal signal = {};
    rlx_signature theirs = {};
    bool differs = false;

    /* A thread with no end to poll calls this. */
    RLX_DEVICE void skip() { end_ = no_end; }

    RLX_DEVICE int peer() const { return rlx_end_peer(end_); }
    RLX_DEVICE bool is_source() const { return index_ < step_.nsrc; }

    /* A message is one step, from the input to a link or from a link to the output. */
    RLX_DEVICE uint32_t wait_word() const
    {
        return rlx_wait_word(!rlx_is_p2p(rlx_word_kind(op_.call)) ? RLX_WAIT_COLLECTIVE
                             : is_source()                        ? RLX_WAIT_RECV
                                                                  : RLX_WAIT_SEND,
                             peer());
    }

    /* Whether the receiver has released all the references that this end has sent. */
    RLX_DEVICE bool is_drained() const
    {
        return !is_link() || is_source() || has_credit(link(), link().refs_until);
    }

    /* For the whole warp. Returns whether this end is ready, and fills in its part of the turn. */
    RLX_DEVICE bool is_ready()
    {
        if (end_ != no_end && !is_link())
            move_end = {local_address(), signal.header.scalar, 0};
        const bool has_come = !is_link() || !is_source() || poll_source();
        /* A step that finishes a result is the only one in its turn, so thread i has end i. */
        uint64_t direct_write = 0;
#pragma unroll 1
        for (unsigned targets = __ballot_sync(all_lanes, signal.direct_write != 0); targets;
             targets &= targets - 1) {
            const unsigned source = __ffs(targets) - 1;
            const uint64_t found = __shfl_sync(all_lanes, signal.direct_write, source);
            direct_write = ends_[source] == end_ ? found : direct_write;
        }
        return !is_link() || is_source() ? has_come : poll_destination(direct_write);
    }

    /* Reports a peer that has left, if the end still needs it. The proxy checks those on
     * other nodes that are to send. */
    RLX_DEVICE void check_peer(bool drains) const
    {
        if (is_remote() && is_source())
            return;
        check_departure(channel_.me, wait_word(), [&] {
            rlx_gpu_link &l = link();
            Header h;
            return is_source()
                       ? read_header(slot_, l.next, false, h)
                       : has_credit(l, drains ? l.refs_until : l.next + 1 - channel_.me.depth);
        });
    }

    /* Returns false if the end has a reference that its sender has revoked: see await_reader(). */
    RLX_DEVICE bool claim_ref() const
    {
        if (!source_region_)
            return true;
        store_relaxed(signal.to + RLX_CLAIM, signal.number + 1);
        return load_relaxed(slot_) >> 32 == rlx_gpu_packet_flag(signal.number);
    }

    RLX_DEVICE void withdraw_claim() const
    {
        if (source_region_)
            store_relaxed(signal.to + RLX_CLAIM, signal.number);
    }

    /* Takes the slot, before the slice moves. Packets need not wait for that, nor their header. */
    RLX_DEVICE void take()
    {
        if (!is_link())
            return;
        const uint64_t number = link().next++;
        link().bytes += slice_.bytes;
        if (is_source())
            return;
        if (is_remote()) {
            store_relaxed(slot_ + RLX_OUTBOX_LINKS + remote_before(index_) * sizeof(uint64_t),
                          rlx_end_link(end_));
            if (signal.to)
                outbox().next++;
            return;
        }
        if (rlx_ref_region(signal.header.ref))
            link().refs_until = number + 1;
        if (rlx_gpu_clears_flags(number, channel_.me.depth))
            clear_old_flags(slot_, move_end.flag ? slice_.bytes : 0, channel_.me.packet_bytes);
        if (move_end.flag) {
            write_header<false>(slot_, number, signal.header);
            signal.to = 0;
        }
    }

private:
    static constexpr rlx_end no_end = UINT32_MAX;

    const Channel &channel_;
    const rlx_operation &op_;
    const rlx_step &step_;
    const rlx_end *ends_;
    const rlx_slice &slice_;
    unsigned index_, source_region_ = 0;
    rlx_end end_;
    Address slot_ = 0;

    RLX_DEVICE bool is_link() const { return end_ != no_end && rlx_end_is_link(end_); }
    RLX_DEVICE bool is_remote() const { return step_.remote >> index_ & 1; }
    RLX_DEVICE rlx_gpu_link &link() const { return channel_.link(end_, !is_source()); }
    RLX_DEVICE rlx_gpu_link &outbox() const
    {
        return channel_.link(rlx_link_end(channel_.me.rank, RLX_LINK_MAIN), true);
    }

    RLX_DEVICE Address local_address() const
    {
        const rlx_gpu_rank &me = channel_.me;
        if (end_ == RLX_SCRATCH)
            return me.scratch + channel_.index * me.scratch_stride + slice_.scratch_at;
        return end_ == RLX_INPUT ? op_.send + slice_.send_at : op_.recv + slice_.recv_at;
    }

    RLX_DEVICE MoveEnd payload(const rlx_gpu_link &l, bool packets) const
    {
        if (packets)
            return {rlx_gpu_slot_packets(slot_), 0, rlx_gpu_packet_flag(l.next)};
        return {next_bulk(l, channel_.me.depth), 0, 0};
    }

    RLX_DEVICE bool poll_source()
    {
        rlx_gpu_link &l = link();
        const bool packets = slice_.packets && !is_remote();
        Header h;
        slot_ = next_slot(l, channel_.me.depth);
        if (is_remote())
            ask_proxy(l);
        if (!read_header(slot_, l.next, !packets, h))
            return false;
        theirs = h.signature;
        differs = theirs.bytes != signal.header.signature.bytes ||
                  theirs.call != signal.header.signature.call;
        if (differs)
            return false;

        source_region_ = rlx_ref_region(h.ref);
        move_end = h.ref ? MoveEnd{channel_.resolve_ref(h.ref, peer()), 0, 0} : payload(l, packets);
        move_end.scalar = h.scalar;
        move_end.wait = wait_word();
        signal.to = l.credit;
        signal.is_credit = true;
        signal.number = l.next;
        if (source_region_ && step_.flags & RLX_STEP_FINAL)
            signal.direct_write = load_relaxed(slot_ + RLX_SLOT_DIRECT_WRITE);
        return true;
    }

    /* How many of the step's destinations before end `i` are on other nodes. */
    RLX_DEVICE unsigned remote_before(unsigned i) const
    {
        return __popc((step_.remote & ((1U << i) - 1)) >> step_.nsrc);
    }

    /* All of a step's destinations on other nodes share one slot, which the first fills. */
    RLX_DEVICE bool poll_outbox()
    {
        rlx_gpu_link &box = outbox();
        slot_ = next_slot(box, RLX_OUTBOX_SLOTS);
        if (remote_before(index_))
            return true;
        move_end.at = box.bulk && slice_.bytes > RLX_MOST_PINNED_SLICE
                          ? next_bulk(box, RLX_OUTBOX_SLOTS)
                          : slot_ + RLX_LINE;
        signal.to = slot_;
        signal.number = box.next;
        signal.header.ref = uint64_t{remote_before(2 * RLX_MAX_ENDS)} << 32 | slice_.bytes;
        return has_credit(box, box.next + 1 - RLX_OUTBOX_SLOTS);
    }

    RLX_DEVICE bool poll_destination(uint64_t direct_write)
    {
        rlx_gpu_link &l = link();
        if (!has_credit(l, l.next + 1 - channel_.me.depth))
            return false;
        if (is_remote())
            return poll_outbox();

        const uint64_t ref = rlx_walk_ref(&op_, &step_, &slice_);
        signal.to = slot_ = next_slot(l, channel_.me.depth);
        signal.number = l.next;
        if (direct_write) {
            move_end.at = channel_.resolve_ref(direct_write, peer());
            signal.header.ref = rlx_ref_address(direct_write);
        } else if (rlx_ref_region(ref) >= l.first_mapped_region) {
            signal.header.ref = ref;
            signal.direct_write = rlx_walk_direct_write(&op_, &step_, &slice_);
        } else {
            move_end = payload(l, slice_.packets);
        }
        return true;
    }
};

} // namespace rlx
