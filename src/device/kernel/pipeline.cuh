/* The pipelined and symmetric kernels, which move bulk data.
 *
 * A rank reads its chunk from all ranks, sums it in rank order, and writes the result to all. If
 * every rank's call is zero-copy, that is done on the buffers themselves, with one fence at the
 * end, and by the switch if they all have the same place in a multicast object. Otherwise it is
 * done on staging memory, in the rounds that algos/schedule/dedicated.h describes: some warps copy
 * in, some reduce, some copy out, and warp 0 signals, so that only it waits for fences. Ranks learn
 * from the headers which it is, so they need not agree beforehand. */
#pragma once

#include "device/kernel/bulk.cuh"
#include "device/kernel/dedicated.cuh"
#include "device/kernel/multicast.cuh"

namespace rlx {

constexpr unsigned block_warps = RLX_MAX_THREADS / warp_size;

struct PipelineShared {
    Spans spans[block_warps];
    Address sends[RLX_MAX_CLIQUE], recvs[RLX_MAX_CLIQUE]; /* all ranks' buffers, for zero-copy */
    volatile unsigned has_failed;
    bool multicasts; /* only a zero-copy call sets this */
};

/* `in_group` says that the kernel has other calls before and after this one. Outside a group, a
 * kernel that may send references always does. */
template <bool may_use_refs, bool in_group> class Pipeline {
public:
    RLX_DEVICE Pipeline(const Call &call, PipelineShared &shared)
        : call_(call), chunking_(call.op.chunking), shared_(shared),
          base_(call.channel.state().signals),
          own_signal_(call.inbox(call.own_peer()) + RLX_INBOX_SIGNAL)
    {
    }

    /* The whole block calls this, and learns whether the call has succeeded. In a group, the
     * interpreter has sent the header. */
    RLX_DEVICE bool run()
    {
        /* The block's own signal, which keeps its warps in step, still says that it has failed. */
        if (call_.has_failed_before())
            return false;
        const unsigned warp = threadIdx.x / warp_size;
        const bool sends_refs = may_use_refs && (!in_group || chunking_.zero_copy_flags);
        bool all_send_refs = false;
        if (threadIdx.x == 0)
            shared_.has_failed = false;
        if (warp == 0 && !in_group)
            call_.send_header<true, false>();
        if (warp == 0)
            call_.count_traffic();
        if (warp == 0 && sends_refs)
            all_send_refs = resolve_buffers();
        zero_copy_ = __syncthreads_or(all_send_refs) && may_use_refs;

        if (multicasts())
            multicast_packs();
        if (zero_copy_ || warp > 0)
            work(zero_copy_               ? Role::zero_copy
                 : warp >= first_reducer  ? Role::reduce
                 : warp >= first_copy_out ? Role::copy_out
                                          : Role::copy_in);
        else
            send_signals(sends_refs);
        __syncthreads();
        call_.load_counters();
        if (warp == 0)
            end_signals(sends_refs);
        return call_.finish(!shared_.has_failed, 0);
    }

private:
    enum class Role { copy_in, reduce, copy_out, zero_copy };

    /* Half the warps reduce, since their loads cross the links. */
    static constexpr unsigned first_copy_out = 4, first_reducer = 8;
    static constexpr unsigned copy_in_threads = (first_copy_out - 1) * warp_size,
                              copy_out_threads = (first_reducer - first_copy_out) * warp_size,
                              reduce_threads = (block_warps - first_reducer) * warp_size;

    /* Each stage has one of each of these barriers. The interpreter has those below. */
    static constexpr unsigned copied_in = 4, reduced = copied_in + RLX_STAGES,
                              copied_out = reduced + RLX_STAGES;

    /* In place of a count of signals, from a block that has given up. It ends every wait. */
    static constexpr uint64_t failure_signal = UINT64_MAX;

    /* Without staging, a block tells the host after this many bytes that it is not stuck. */
    static constexpr uint32_t longest_round = 1U << 24;

    Call call_;
    const rlx_chunking &chunking_;
    PipelineShared &shared_;
    const uint64_t base_;      /* the signals of earlier calls */
    const Address own_signal_; /* from the peer that this thread deals with */
    bool zero_copy_ = false;

    RLX_DEVICE Address signal_to_peer() const
    {
        return call_.outbox_after(lane_index()) + RLX_INBOX_SIGNAL;
    }

    RLX_DEVICE bool multicasts() const { return zero_copy_ && shared_.multicasts; }

    /* Where this block's share of each chunk begins. */
    RLX_DEVICE uint64_t share_begin(unsigned channel) const
    {
        return uint64_t{channel} * chunking_.rounds * chunking_.slot_bytes;
    }

    /* Moves the share's whole packs, and leaves the rest to work(). */
    RLX_DEVICE void multicast_packs() const
    {
        const rlx_channel &state = call_.channel.state();
        const unsigned rank = call_.rank(), index = call_.channel.index;
        const uint64_t end = rlx_min(rlx_chunk_bytes(&chunking_, rank), share_begin(index + 1)) /
                             pack_bytes * pack_bytes;
        const Address from = state.multicast_send +
                             rlx_chunk_offset(&chunking_, RLX_CHUNKING_SEND_HAS_ALL, rank),
                      to = state.multicast_recv +
                           rlx_chunk_offset(&chunking_, RLX_CHUNKING_RECV_HAS_ALL, rank);
#pragma unroll 1
        for (uint64_t at = share_begin(index); at < end; at += longest_round) {
            move_by_multicast(from + at, to + at, rlx_slice_bytes(end, at, longest_round),
                              call_.reduces(), call_.gathers(), rlx_word_type(call_.op.call));
            if (at + longest_round < end && threadIdx.x == 0)
                call_.channel.show_moves();
        }
    }

    /* For warp 0. Returns whether all ranks have sent references. */
    RLX_DEVICE bool resolve_buffers()
    {
        Refs refs = {};
        __syncwarp();
        if (!call_.await_headers(&refs)) {
            shared_.has_failed = true;
            return false;
        }
        if (!__all_sync(all_lanes, refs.send || refs.recv))
            return false;
        if (lane_index() < call_.nranks()) {
            store_relaxed(signal_to_peer() + RLX_CLAIM, base_ + 1);
            shared_.sends[lane_index()] = call_.channel.resolve_ref(refs.send, lane_index());
            shared_.recvs[lane_index()] = call_.channel.resolve_ref(refs.recv, lane_index());
        }
        const bool multicasts =
            call_.clique.has_multicast &&
            __all_sync(all_lanes,
                       (refs.send_place == __shfl_sync(all_lanes, refs.send_place, 0)) &
                           (refs.recv_place == __shfl_sync(all_lanes, refs.recv_place, 0)) &
                           ((refs.send_place | refs.recv_place) != 0));
        if (lane_index() == 0)
            shared_.multicasts = multicasts;
        __syncwarp();
        if (!__all_sync(all_lanes, call_.acquire_header())) {
            shared_.has_failed = true;
            return false;
        }
        if (multicasts)
            fence_aliases();
        return true;
    }

    /* Polls until every rank has sent `count` signals. After a failure it waits only for this
     * rank's, which keep the block's warps in step. */
    RLX_DEVICE void poll_signals(uint64_t count)
    {
        for (Wait wait;;) {
            const uint64_t seen = load_relaxed(own_signal_);
            const bool ignored = shared_.has_failed && call_.own_peer() != call_.rank();
            const unsigned missing = __ballot_sync(all_lanes, seen < count && !ignored);
            if (seen == failure_signal)
                shared_.has_failed = true;
            if (missing && wait.is_long()) {
                check_departure(call_.channel.me, call_.wait_word(call_.own_peer()),
                                [&] { return load_relaxed(own_signal_) >= count; });
                if (!wait.check(call_.channel, &call_.op, call_.wait_word(__ffs(missing) - 1)))
                    shared_.has_failed = true;
            }
            if (!missing) {
                wait.end(call_.channel);
                return;
            }
        }
    }

    /* For a whole warp. Returns false if the block has failed. Acquires the peers' signals. */
    RLX_DEVICE bool await_signals(uint64_t count)
    {
        for (;;) {
            const uint64_t seen = load_acquire(own_signal_);
            if (__all_sync(all_lanes, seen >= count && seen != failure_signal))
                break;
            poll_signals(count);
            if (__any_sync(all_lanes, shared_.has_failed))
                return false;
        }
        __syncwarp();
        return true;
    }

    /* What `owner` has staged for `peer`. A captured launch's own copy of that address is stale
     * once the communicator has been suspended. */
    RLX_DEVICE Address staging(unsigned owner, unsigned peer) const
    {
        const rlx_clique &c = call_.clique;
        return global<rlx_clique>(call_.channel.me.clique).staging[owner] +
               (peer - (peer > owner)) * c.peer_stride + call_.channel.index * c.channel_stride;
    }

    /* A source or a destination, through all rounds. */
    struct End {
        Address at;
        unsigned chunk;
        bool is_staged;
    };

    RLX_DEVICE End find_end(Role role, bool is_source, unsigned index) const
    {
        const unsigned rank = call_.rank();
        const bool copies = role == Role::copy_in || role == Role::copy_out;
        const unsigned peer = copies      ? call_.peer_after(index)
                              : is_source ? (call_.reduces() ? index : rank)
                                          : (call_.gathers() ? call_.peer_after(index) : rank);
        const unsigned chunk = copies ? peer : rank, in_range = peer % RLX_MAX_CLIQUE;
        if (copies ? is_source == (role == Role::copy_out) : role == Role::reduce && peer != rank)
            return {copies ? staging(rank, peer) : staging(in_range, rank), chunk, true};
        const Address buffer = role == Role::zero_copy && peer != rank
                                   ? (is_source ? shared_.sends : shared_.recvs)[in_range]
                               : is_source ? call_.op.send
                                           : call_.op.recv;
        return {buffer + rlx_chunk_offset(&chunking_,
                                          is_source ? RLX_CHUNKING_SEND_HAS_ALL //
                                                    : RLX_CHUNKING_RECV_HAS_ALL,
                                          chunk),
                chunk, false};
    }

    static RLX_DEVICE ThreadSet thread_set_of(Role role)
    {
        if (role == Role::zero_copy)
            return {threadIdx.x, RLX_MAX_THREADS};
        if (role == Role::reduce)
            return {threadIdx.x - first_reducer * warp_size, reduce_threads};
        if (role == Role::copy_out)
            return {threadIdx.x - first_copy_out * warp_size, copy_out_threads};
        return {threadIdx.x - warp_size, copy_in_threads};
    }

    /* All roles share one loop, since each copy of the bulk loops takes seconds to compile. */
    RLX_DEVICE void work(Role role)
    {
        const unsigned n = call_.nranks();
        const bool copies = role == Role::copy_in || role == Role::copy_out;
        const Bulk bulk(shared_.spans[threadIdx.x / warp_size], thread_set_of(role),
                        copies            ? n - 1
                        : call_.reduces() ? n
                                          : 1,
                        copies            ? 0
                        : call_.gathers() ? n
                                          : 1,
                        rlx_word_type(call_.op.call));
        const End end = find_end(role, Bulk::is_source(), bulk.end());
        const bool is_idle = role == Role::copy_in ? !call_.reduces() //
                                                   : role == Role::copy_out && !call_.gathers();

        uint32_t rounds = chunking_.rounds, slice = chunking_.slot_bytes;
        uint64_t offset = share_begin(call_.channel.index);
        uint64_t chunk_bytes = rlx_chunk_bytes(&chunking_, end.chunk);
        if (role == Role::zero_copy) {
            const uint64_t share = multicasts() ? pack_bytes : share_begin(1);
            chunk_bytes = rlx_min(chunk_bytes, offset + share_begin(1));
            if (multicasts())
                offset = rlx_max(offset, chunk_bytes / pack_bytes * pack_bytes);
            slice = rlx_min(share, longest_round);
            rounds = rlx_div_up(share, longest_round);
        }

        const uint64_t first_signal = base_ + (role == Role::reduce ? rlx_signals_to_reduce(0) //
                                                                    : rlx_signals_to_copy_out(0));
        const unsigned barrier = role == Role::copy_in  ? copied_in
                                 : role == Role::reduce ? reduced
                                                        : copied_out;
        const unsigned participants =
            thread_set_of(role).threads + (role == Role::copy_out ? copy_in_threads : warp_size);
        const uint32_t arrivals = role == Role::zero_copy ? 0
                                  : role == Role::copy_out
                                      ? max(rounds, unsigned{RLX_STAGES}) - RLX_STAGES
                                      : rounds;
#pragma unroll 1
        for (uint32_t round = 0; round < rounds; round++, offset += slice) {
            const unsigned stage = round % RLX_STAGES;
            bool moves = !is_idle;
            if (role == Role::reduce || role == Role::copy_out) {
                moves &= await_signals(first_signal + round);
            } else if (role == Role::copy_in && round >= RLX_STAGES) {
                await(copied_out + stage, copy_in_threads + copy_out_threads);
                moves &= !__any_sync(all_lanes, shared_.has_failed);
            }
            if (moves)
                bulk.run(end.at + (end.is_staged ? stage * call_.clique.stage_bytes : offset),
                         rlx_slice_bytes(chunk_bytes, offset, slice), slice);
            if (round < arrivals)
                arrive(barrier + stage, participants);
            else if (role == Role::zero_copy && round + 1 < rounds && threadIdx.x == 0)
                call_.channel.show_moves();
        }
    }

    /* For warp 0. A signal that says nothing new is left out. Released for await_signals(). */
    RLX_DEVICE void send_signals(bool has_headers)
    {
        if (!has_headers && !call_.await_headers(nullptr))
            shared_.has_failed = true;
#pragma unroll 1
        for (uint32_t s = 0; s < chunking_.rounds + RLX_REDUCE_LAG; s++) {
            if (s < chunking_.rounds)
                await(copied_in + s % RLX_STAGES, copy_in_threads + warp_size);
            if (s >= RLX_REDUCE_LAG)
                await(reduced + (s - RLX_REDUCE_LAG) % RLX_STAGES, reduce_threads + warp_size);
            const bool to_self = lane_index() + 1 == call_.nranks();
            if ((s < chunking_.rounds || s >= RLX_REDUCE_LAG) && lane_index() < call_.nranks() &&
                (to_self || !shared_.has_failed))
                store_release(signal_to_peer(), base_ + s + 1);
        }
    }

    /* For warp 0, when the block has done its work. */
    RLX_DEVICE void end_signals(bool sends_refs)
    {
        const uint64_t count = base_ + (zero_copy_ ? 1 : rlx_pipeline_signals(chunking_.rounds));
        const bool has_failed = __any_sync(all_lanes, shared_.has_failed);
        if (multicasts())
            fence_aliases();
        if (lane_index() < call_.nranks() && zero_copy_)
            store_release(signal_to_peer(), count);
        else if (lane_index() < call_.nranks())
            store_relaxed(signal_to_peer(), has_failed ? failure_signal : count);
        if (lane_index() == 0) {
            call_.channel.state().signals = count;
            call_.channel.state().has_staged = !zero_copy_;
        }
        /* Alone, the kernel ends here, and the next one sees what peers have written. */
        if (zero_copy_ && in_group)
            await_signals(count);
        else if (zero_copy_)
            poll_signals(count);
        if (sends_refs && __any_sync(all_lanes, shared_.has_failed))
            revoke_refs();
        __syncwarp();
    }

    /* After a failure the output is filled, and then the caller may free its buffers. So this stops
     * peers that have yet to begin, fails those that have, and waits for them. They wait for
     * nothing before their signal. Another process gets references only to exports and the heap. */
    RLX_DEVICE void revoke_refs() const
    {
        const bool may_be_other_process =
            (!call_.reduces() || call_.op.send_region >= RLX_REGION_EXPORTED) &&
            (!call_.gathers() || call_.op.recv_region >= RLX_REGION_EXPORTED);
        call_.revoke_header();
        if (lane_index() < call_.nranks())
            store_relaxed(signal_to_peer(), failure_signal);
        outwait_stores(call_.channel.me);
        await_reader(call_.channel.me, call_.own_peer(), may_be_other_process, [&] {
            return load_relaxed(own_signal_ + RLX_CLAIM) > base_ &&
                   load_relaxed(own_signal_) <= base_;
        });
    }
};

} // namespace rlx
