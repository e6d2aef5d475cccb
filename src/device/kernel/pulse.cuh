/* A block's part in its rank's pulse. Thread 0 keeps it.
 *
 * The pulse is across the bus, so it is written seldom, and with a fence only where the block has
 * nothing better to do. */
#ifndef RLX_DEVICE_KERNEL_PULSE_CUH
#define RLX_DEVICE_KERNEL_PULSE_CUH

#include "device/kernel/target.cuh"
#include "device/program.h"

namespace rlx {

RLX_DEVICE Address beat_address(const rlx_gpu_rank &me, unsigned channel)
{
    return me.pulse + offsetof(rlx_pulse, beats) + channel * sizeof(rlx_beat);
}

class Pulse {
public:
    RLX_DEVICE void start(const rlx_channel &state)
    {
        hash_ = state.hash;
        moves_ = state.moves;
        unshown_ = wait_ = 0;
    }

    RLX_DEVICE void end(rlx_channel &state) const
    {
        state.hash = hash_;
        state.moves = moves_;
    }

    RLX_DEVICE void begin_call(const rlx_gpu_rank &me, uint64_t index, rlx_signature signature)
    {
        const Address entry =
            me.pulse + offsetof(rlx_pulse, calls) + index % RLX_HISTORY * sizeof(rlx_past_call);
        hash_ = rlx_history_hash(hash_, signature);
        store_relaxed(entry + offsetof(rlx_signature, bytes), signature.bytes);
        store_relaxed(entry + offsetof(rlx_signature, call), signature.call);
        store_relaxed(entry + offsetof(rlx_past_call, hash), hash_);
        unshown_ = index + 1;
    }

    /* When the call ends, waits or turns out to be long. Released for the host. */
    RLX_DEVICE void show_call(const rlx_gpu_rank &me)
    {
        if (unshown_)
            store_release(me.pulse + offsetof(rlx_pulse, begun), unshown_);
        unshown_ = 0;
    }

    RLX_DEVICE void moved(const rlx_gpu_rank &me, unsigned channel)
    {
        if (++moves_ % moves_per_beat != 0 && !wait_)
            return;
        wait_ = 0;
        show(me, channel);
    }

    /* Of lanes that wait, it shows one until something moves, and a collective's before others.
     * Returns the nanoseconds since it was last called in this wait. */
    RLX_DEVICE uint64_t wait(const rlx_gpu_rank &me, unsigned channel, uint64_t word)
    {
        const uint64_t now = now_ns(), waited = wait_ && now > looked_at_ ? now - looked_at_ : 0;
        looked_at_ = now;
        if (word != wait_ && (!wait_ || rlx_wait_kind_of(word) < rlx_wait_kind_of(wait_))) {
            wait_ = word;
            show(me, channel);
        }
        return waited;
    }

private:
    static constexpr unsigned moves_per_beat = 64;

    uint64_t hash_, moves_;
    uint64_t unshown_; /* the count of calls begun, if the host has not been told it */
    uint64_t wait_, looked_at_;

    RLX_DEVICE void show(const rlx_gpu_rank &me, unsigned channel)
    {
        show_call(me);
        store_relaxed(beat_address(me, channel) + offsetof(rlx_beat, moves), moves_);
        store_relaxed(beat_address(me, channel) + offsetof(rlx_beat, wait), wait_);
    }
};

} // namespace rlx

#endif
