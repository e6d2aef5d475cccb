#include "algos/schedule/dedicated.h"

#include "algos/schedule/chunking.h"
#include "base/gpu_link.h"

/* A warp moves this much bulk in one access. */
#define SLICE_UNIT 512

/* A further block is not worth starting for less. */
#define LEAST_SLICE RLX_KIB

const char *const rlx_kernel_names[RLX_KERNELS] = {"interpreter", "one-shot", "two-shot",
                                                   "pipelined", "symmetric"};

rlx_chunking rlx_dedicated_chunking(rlx_kernel first, rlx_call_kind kind,
                                    const rlx_geometry *geometry, int nranks, uint64_t total)
{
    const rlx_schedule shape = {.nchunks = first == RLX_KERNEL_ONE_SHOT ? 1 : nranks};
    if (first == RLX_KERNEL_INTERPRETER || !geometry->stage_bytes || kind >= RLX_COLLECTIVES)
        return (rlx_chunking){0};

    rlx_chunking chunking = rlx_chunking_make(kind, &shape, geometry, total, 0);
    const bool fits = chunking.stride <= (uint64_t)geometry->inbox_bytes * geometry->channels;
    if (!fits && first == RLX_KERNEL_ONE_SHOT)
        return (rlx_chunking){0};

    const uint64_t room = fits ? geometry->inbox_bytes : geometry->stage_bytes;
    const uint64_t bytes = rlx_max(chunking.stride, 1);
    /* Ranks have to choose alike whatever their buffers, so staged calls have as few blocks. */
    const uint64_t channels = !fits && geometry->has_multicast
                                  ? rlx_min(geometry->channels, RLX_MULTICAST_CHANNELS)
                                  : geometry->channels;
    chunking.kernel = fits ? first : RLX_KERNEL_PIPELINED;
    chunking.rounds = rlx_div_up(bytes, room * channels);
    const uint64_t even = rlx_div_up(bytes, chunking.rounds * channels);
    chunking.slot_bytes = rlx_min(room, rlx_max(LEAST_SLICE, rlx_round_up(even, SLICE_UNIT)));
    chunking.channels = rlx_min(channels, rlx_div_up(bytes, chunking.slot_bytes));
    return chunking;
}
