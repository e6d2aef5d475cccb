/* The one kernel: it interprets schedules.
 *
 * A block is one channel of one rank, and depends only on the same channel of its peers. (The one
 * exception is a gate: a collective that touches an earlier one's buffers in the same program waits
 * for all the rank's blocks.) It goes round its lanes and takes a turn on one that is ready:
 *
 *   look      the first threads each examine one end of the lane's next step
 *   barrier   with a vote; unless every end is ready, the block tries the next lane
 *   move      all threads move the slice, and the first ones advance the counters
 *   barrier
 *   signal    the last threads publish and return the slots, while the first look again
 *
 * Lanes and counters change only between the two barriers, so all threads agree on them outside. */
#include "device/kernel/link.cuh"
#include "device/kernel/move.cuh"

namespace rlx {

/* A longer program is read where it is, across the bus. */
constexpr unsigned program_words = 2560;
constexpr unsigned max_lanes = RLX_MAX_LANES + 2 * RLX_MAX_GPU_RANKS;

/* The first RLX_MAX_LANES serve the current collective, and each of the rest a queue of messages.
 */
struct Lane {
    uint32_t item; /* its offset in the program; 0 if the lane is idle */
    rlx_cursor at;
};

/* What is owed to a link's other end when the slice has moved. */
struct Signal {
    Address to; /* a slot or a credit; 0 if the end is no link */
    uint64_t number, loan;
};

struct Turn {
    rlx_walk found;
    rlx_cursor after;
    rlx_signature signature;
    uint64_t scalar;
    Move move;
    Signal signals[2 * RLX_MAX_ENDS];
};

struct Shared {
    uint64_t program[program_words];
    Lane lanes[max_lanes];
    Turn turns[2];                         /* one is being signalled while the other is prepared */
    rlx_fault obstacles[2 * RLX_MAX_ENDS]; /* what holds up each end, if its result is set */
    uint64_t calls;                        /* this channel's count */
    uint64_t gate_base;                    /* channel 0's, at the start */
    uint64_t gate; /* what every block must reach before the collective begins; 0 once they have */
    unsigned busy_lanes, busy_collective_lanes;
};

class Block {
public:
    RLX_DEVICE Block(Shared &shared, const char *program, unsigned channel)
        : shared_(shared), program_(program), channel_(channel)
    {
    }

    RLX_DEVICE void run()
    {
        if (thread_index() == 0)
            start_lanes();
        barrier();

        const unsigned nlanes = RLX_MAX_LANES + at<rlx_program>(0).nqueues;
        unsigned lane = 0, parity = 0, polls = 0;
        uint64_t since = 0;
        while (shared_.busy_lanes) {
            Turn &turn = shared_.turns[parity];
            if (!shared_.lanes[lane].item) {
                lane = lane + 1 < nlanes ? lane + 1 : 0;
            } else if (barrier_and(thread_index() >= RLX_MIN_THREADS || look(lane, turn))) {
                if (!take(lane, turn))
                    return give_up();
                parity ^= 1;
                polls = since = 0;
            } else if (++polls % polls_per_check == 0 && barrier_or(should_give_up(since))) {
                return give_up();
            } else {
                lane = lane + 1 < nlanes ? lane + 1 : 0;
                relax();
            }
        }
        if (thread_index() == 0 && channel_ == 0)
            global<rlx_channel>(state_address()).calls = shared_.calls;
    }

private:
    Shared &shared_;
    const char *program_;
    unsigned channel_;

    template <class T> RLX_DEVICE const T &at(uint32_t offset) const
    {
        return *reinterpret_cast<const T *>(program_ + offset);
    }
    RLX_DEVICE const rlx_gpu_rank &me() const { return at<rlx_program>(0).me; }
    RLX_DEVICE Address state_address() const
    {
        return me().channels + channel_ * me().channel_stride;
    }

    RLX_DEVICE Address reached_address(unsigned channel) const
    {
        return me().channels + channel * me().channel_stride + offsetof(rlx_channel, reached);
    }

    RLX_DEVICE rlx_gpu_link &link_of(rlx_end end, bool outgoing) const
    {
        const unsigned index = rlx_end_link(end) + (outgoing ? me().nranks * RLX_LINK_CLASSES : 0);
        return global<rlx_gpu_link>(state_address() + sizeof(rlx_channel) +
                                    index * sizeof(rlx_gpu_link));
    }

    /* Thread 0 alone changes lanes. */

    RLX_DEVICE void start_collective(uint32_t item)
    {
        const rlx_schedule *schedule =
            item ? &at<rlx_schedule>(at<rlx_item>(item).schedule) : nullptr;
        const unsigned count = schedule ? schedule->nlanes : 0;
        for (unsigned i = 0; i < RLX_MAX_LANES; i++)
            shared_.lanes[i] = i < count ? Lane{item, rlx_walk_start(schedule, i)} : Lane{};
        shared_.busy_collective_lanes = count;
        shared_.busy_lanes += count;

        const uint32_t gate = item && at<rlx_program>(0).gated_blocks ? at<rlx_item>(item).gate : 0;
        shared_.gate = gate ? shared_.gate_base + gate : 0;
        if (gate) /* released for gate_is_open() */
            store_release(reached_address(channel_), shared_.gate);
    }

    RLX_DEVICE void start_lanes()
    {
        const rlx_program &header = at<rlx_program>(0);
        const rlx_channel &state = global<rlx_channel>(state_address());
        shared_.calls = state.calls;
        /* Channel 0 changes its count only after every block has been through the gates. */
        shared_.gate_base = header.gated_blocks ? global<rlx_channel>(me().channels).calls : 0;
        shared_.busy_lanes = header.nqueues;
        start_collective(header.first_collective);
        for (unsigned i = 0; i < header.nqueues; i++)
            shared_.lanes[RLX_MAX_LANES + i] = {at<uint32_t>(header.queues + i * sizeof(uint32_t)),
                                                {}};
        for (rlx_fault &obstacle : shared_.obstacles)
            obstacle.result = rlxSuccess;
        /* A rank that has failed may have freed what it lent. */
        if (state.failed || (header.may_borrow && load_relaxed(me().stop)))
            shared_.busy_lanes = 0;
    }

    RLX_DEVICE void finish_item(unsigned lane)
    {
        const uint32_t next = at<rlx_item>(shared_.lanes[lane].item).next;
        const bool collective = lane < RLX_MAX_LANES;
        shared_.lanes[lane] = {collective ? 0 : next, {}};
        shared_.busy_lanes -= collective || !next;
        if (collective && --shared_.busy_collective_lanes == 0) {
            shared_.calls += channel_ == 0;
            start_collective(next);
        }
    }

    /* Looking: thread i has end i. */

    RLX_DEVICE bool saw_mismatch() const
    {
        return shared_.obstacles[thread_index()].result == rlxMismatch;
    }

    RLX_DEVICE bool blocked(uint32_t why, rlx_end end, rlx_signature mine,
                            rlx_signature theirs = {})
    {
        if (!saw_mismatch())
            shared_.obstacles[thread_index()] = {why, rlx_end_peer(end), mine, theirs,
                                                 me().timeout_ns};
        return false;
    }

    RLX_DEVICE Address local_address(const rlx_operation &op, rlx_end end,
                                     const rlx_slice &slice) const
    {
        if (end == RLX_SCRATCH)
            return me().scratch + channel_ * me().scratch_stride + slice.scratch_at;
        return end == RLX_INPUT ? op.send + slice.send_at : op.recv + slice.recv_at;
    }

    static RLX_DEVICE Address payload(Address slot, const rlx_operation &op, const rlx_slice &slice)
    {
        return slice.packets ? rlx_gpu_slot_packets(slot)
                             : rlx_gpu_slot_bulk(slot, op.cut.packet_bytes);
    }

    static RLX_DEVICE uint64_t own_scalar(const rlx_operation &op)
    {
        return op.scalar_bytes ? load_bytes(op.scalar, op.scalar_bytes).lo : op.scalar;
    }

    RLX_DEVICE bool look_at_source(const rlx_operation &op, rlx_end end, const rlx_slice &slice,
                                   rlx_signature signature, Turn &turn)
    {
        const rlx_gpu_link &link = link_of(end, false);
        const Address slot = next_slot(link, me().depth);
        Header h;
        if (!read_header(slot, link.next, !slice.packets, h))
            return blocked(rlxTimeout, end, signature);
        if (h.signature.bytes != signature.bytes || h.signature.call != signature.call)
            return blocked(rlxMismatch, end, signature, h.signature);

        Address from = payload(slot, op, slice);
        if (h.loan) {
            const unsigned entry = rlx_loan_region(h.loan) * me().nranks + rlx_end_peer(end);
            from = rlx_loan_address(h.loan) +
                   global<uint64_t>(me().distances + entry * sizeof(uint64_t));
        }
        turn.move.ends[thread_index()] = {from, h.scalar, slice.packets};
        turn.signals[thread_index()] = {link.credit, link.next, 0};
        return true;
    }

    RLX_DEVICE bool look_at_destination(const rlx_operation &op, const rlx_step &step, rlx_end end,
                                        const rlx_slice &slice, rlx_signature signature, Turn &turn)
    {
        rlx_gpu_link &link = link_of(end, true);
        if (!has_credit(link, link.next + 1 - me().depth))
            return blocked(rlxTimeout, end, signature);

        const Address slot = next_slot(link, me().depth);
        const uint64_t loan = rlx_walk_loan(&op, &step, &slice);
        const bool lends = rlx_loan_region(loan) >= link.lends_from;
        turn.move.ends[thread_index()] = {lends ? 0 : payload(slot, op, slice), 0, slice.packets};
        turn.signals[thread_index()] = {slot, link.next, lends ? loan : 0};
        return true;
    }

    RLX_DEVICE bool gate_is_open(uint32_t call)
    {
        RLX_NO_UNROLL
        for (unsigned c = thread_index(); c < at<rlx_program>(0).gated_blocks;
             c += RLX_MIN_THREADS) {
            if (load_relaxed(reached_address(c)) < shared_.gate)
                return blocked(rlxTimeout, rlx_link_end(me().rank, RLX_LINK_MAIN), {0, call});
            load_acquire(reached_address(c));
        }
        return true;
    }

    /* Returns whether this thread's end is ready, and fills in its part of the turn. */
    RLX_DEVICE bool look(unsigned lane, Turn &turn)
    {
        const rlx_item &item = at<rlx_item>(shared_.lanes[lane].item);
        const rlx_operation &op = item.op;
        const rlx_schedule &schedule = at<rlx_schedule>(item.schedule);
        const rlx_block *blocks = item.blocks ? &at<rlx_block>(item.blocks) : nullptr;
        const unsigned i = thread_index(), first = item.first_channel;
        const unsigned channel =
            channel_ >= first ? channel_ - first : channel_ + op.cut.channels - first;
        const bool collective = lane < RLX_MAX_LANES;

        rlx_cursor cursor = shared_.lanes[lane].at;
        if (collective && shared_.gate) {
            if (i == 0) {
                turn.found = RLX_WALK_DRAIN; /* a turn that moves nothing */
                turn.after = cursor;
            }
            return gate_is_open(op.call);
        }

        rlx_slice slice = {};
        const rlx_walk found = channel < op.cut.channels
                                   ? rlx_walk_seek(&cursor, &schedule, collective ? lane : 0,
                                                   &op.cut, blocks, channel, &slice)
                                   : RLX_WALK_DONE;
        if (i == 0)
            turn.found = found;
        if (found == RLX_WALK_DONE)
            return true;

        const rlx_step &step = rlx_schedule_steps(&schedule)[cursor.step];
        const uint64_t number = collective ? shared_.calls + RLX_FIRST_CALL : 0;
        const rlx_signature signature = {blocks ? slice.chunk_bytes : op.signed_bytes,
                                         number << 32 | op.call};
        const uint64_t scalar = own_scalar(op);
        if (i == 0) {
            rlx_walk_advance(&cursor, found, &slice);
            turn.after = cursor;
            turn.signature = signature;
            turn.scalar = scalar;
            turn.move.bytes = slice.bytes;
            turn.move.call = op.call;
            turn.move.step = step;
        }

        turn.signals[i].to = 0;
        if (i >= step.nsrc + step.ndst)
            return true;
        const rlx_end end = rlx_step_ends(&schedule, &step)[i];
        if (!rlx_end_is_link(end)) {
            turn.move.ends[i] = {local_address(op, end, slice), scalar, false};
            return true;
        }
        if (found == RLX_WALK_MOVE)
            return i < step.nsrc ? look_at_source(op, end, slice, signature, turn)
                                 : look_at_destination(op, step, end, slice, signature, turn);
        if (i < step.nsrc)
            return true;
        rlx_gpu_link &link = link_of(end, true);
        return has_credit(link, link.lent_until) || blocked(rlxTimeout, end, signature);
    }

    /* Taking a turn. */

    RLX_DEVICE void advance_link(unsigned lane_item, const Turn &turn)
    {
        const Signal &signal = turn.signals[thread_index()];
        if (!signal.to)
            return;
        const rlx_end end = rlx_step_ends(&at<rlx_schedule>(at<rlx_item>(lane_item).schedule),
                                          &turn.move.step)[thread_index()];
        rlx_gpu_link &link = link_of(end, thread_index() >= turn.move.step.nsrc);
        link.next = signal.number + 1;
        if (signal.loan)
            link.lent_until = signal.number + 1;
        /* If its packets then fail to come, this is who owed them. */
        if (thread_index() < turn.move.step.nsrc)
            blocked(rlxTimeout, end, turn.signature);
    }

    /* The last threads do this, so that their fence does not hold up the next look. */
    static RLX_DEVICE void send_signal(const Turn &turn, bool moved)
    {
        const unsigned i = thread_count() - 1 - thread_index();
        if (i >= RLX_MIN_THREADS || !turn.signals[i].to)
            return;
        const Signal &signal = turn.signals[i];
        const bool bulk = !turn.move.ends[i].packets;
        if (i >= turn.move.step.nsrc && bulk == moved)
            write_header(signal.to, signal.number, {turn.signature, turn.scalar, signal.loan},
                         bulk);
        else if (i < turn.move.step.nsrc && moved)
            return_slot(signal.to, signal.number);
    }

    RLX_DEVICE bool take(unsigned lane, const Turn &turn)
    {
        const bool moves = turn.found == RLX_WALK_MOVE, looks = thread_index() < RLX_MIN_THREADS;
        if (moves)
            send_signal(turn, false);
        if (moves && looks)
            advance_link(shared_.lanes[lane].item, turn);
        if (thread_index() == 0 && lane < RLX_MAX_LANES)
            shared_.gate = 0;
        if (thread_index() == 0 && turn.found == RLX_WALK_DONE)
            finish_item(lane);
        else if (thread_index() == 0)
            shared_.lanes[lane].at = turn.after;

        if (barrier_or(moves && turn.move.bytes && !move(turn.move, me())))
            return false;
        if (moves)
            send_signal(turn, true);
        if (looks && !saw_mismatch())
            shared_.obstacles[thread_index()].result = rlxSuccess;
        return true;
    }

    /* Giving up. */

    RLX_DEVICE bool should_give_up(uint64_t &since) const
    {
        return (thread_index() < RLX_MIN_THREADS && saw_mismatch()) ||
               (thread_index() == 0 && must_stop(me(), since));
    }

    /* Unless the node has been stopped already, says why and stops it. Released for the host. */
    RLX_DEVICE void give_up() const
    {
        if (thread_index() != 0)
            return;
        global<rlx_channel>(state_address()).failed = 1;
        const rlx_fault *worst = nullptr;
        for (const rlx_fault &obstacle : shared_.obstacles)
            if (obstacle.result == rlxMismatch || (obstacle.result != rlxSuccess && !worst))
                worst = &obstacle;
        if (!worst || load_relaxed(me().stop))
            return;
        global<rlx_fault>(me().faults + channel_ * sizeof(rlx_fault)) = *worst;
        store_release(me().stop, rlx_stop_word(me().rank, static_cast<int>(channel_)));
    }
};

RLX_DEVICE void run_job(const rlx_kernel_args &args)
{
    unsigned index = 0, first_block = 0;
    RLX_NO_UNROLL
    for (; args.jobs[index].end_block <= block_index(); index++)
        first_block = args.jobs[index].end_block;
    const rlx_job &job = args.jobs[index];
    const unsigned channel = block_index() - first_block, words = job.bytes / sizeof(uint64_t);

    Shared &shared = block_shared<Shared>();
    const uint64_t *program = job.pinned ? &global<uint64_t>(job.pinned) : &args.words[job.word];
    if (words <= program_words) {
        for (unsigned i = thread_index(); i < words; i += thread_count())
            shared.program[i] = program[i];
        program = shared.program;
        barrier();
    }
    Block(shared, reinterpret_cast<const char *>(program), channel).run();

    if (job.pinned) {
        barrier();
        if (thread_index() == 0) /* released for the host's pool */
            store_release(job.pinned - RLX_RECEIPT_BYTES + channel * sizeof(uint64_t), 1);
    }
}

} // namespace rlx

RLX_KERNEL(rlx_collective, rlx_kernel_args, RLX_MAX_THREADS) { rlx::run_job(args); }
