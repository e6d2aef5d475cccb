/* The dedicated kernels: which calls they take, and the order in which they move a call's bytes.
 *
 * They run `oneshot` and `direct` without a schedule, among up to 8 GPUs that all map each other,
 * which is called a clique. The kernels and the checker both follow this file. Everything here is a
 * pure function of what is equal on all ranks. */
#pragma once

#include "algos/schedule/walk.h"
#include "base/call.h"

/* A rank reduces the chunk with its own number. Slice `channel * rounds + round` of every chunk
 * is that channel's work in that round, with or without zero-copy, so channels need not agree on
 * that. One-shot has one chunk, and packets take one round. */
RLX_INLINE uint64_t rlx_chunk_bytes(const rlx_chunking *chunking, unsigned rank)
{
    return rlx_min(chunking->stride,
                   chunking->total - rlx_min(chunking->total, rank * chunking->stride));
}

RLX_INLINE uint32_t rlx_slice_bytes(uint64_t chunk_bytes, uint64_t offset, uint32_t most)
{
    return offset < chunk_bytes ? (uint32_t)rlx_min(chunk_bytes - offset, most) : 0;
}

/* Where a rank's chunk starts in a buffer, which may hold only that one. */
RLX_INLINE uint64_t rlx_chunk_offset(const rlx_chunking *chunking, unsigned has_all_flag,
                                     unsigned rank)
{
    return chunking->flags & has_all_flag ? rank * chunking->stride : 0;
}

/* Packets. A channel numbers its hops, and hop h goes to buffer h % 2 with h in its flag. No credit
 * is needed: a rank sends hop h + 2 only when it has heard that each peer has read hop h. */
RLX_INLINE unsigned rlx_packet_hops(const rlx_chunking *chunking)
{
    const unsigned both = RLX_CHUNKING_SEND_HAS_ALL | RLX_CHUNKING_RECV_HAS_ALL;
    return chunking->kernel == RLX_KERNEL_TWO_SHOT && (chunking->flags & both) == both ? 2 : 1;
}

/* The pipeline. Round r uses stage r % RLX_STAGES of a rank's staging memory, which has room for a
 * slice of each peer's chunk. The rank copies its input in. Each peer reads its slice there, and
 * writes its result in the same place. The rank copies the results out, and the stage is free.
 *
 * One signal, and so one fence, says both that round s has been copied in and that round
 * s - RLX_REDUCE_LAG has been reduced. With a lag of 1, reducing would wait for each fence. */
#define RLX_STAGES 4
#define RLX_REDUCE_LAG 2

RLX_INLINE uint32_t rlx_signals_to_reduce(uint32_t round) { return round + 1; }
RLX_INLINE uint32_t rlx_signals_to_copy_out(uint32_t round) { return round + RLX_REDUCE_LAG + 1; }

/* The last signal frees the staging memory, which is also the slots of the interpreter's links. */
RLX_INLINE uint32_t rlx_pipeline_signals(uint32_t rounds) { return rounds + RLX_REDUCE_LAG + 1; }

/* The reductions that have fast loops, and the only ones that dedicated kernels do. Reproducible
 * mode adds floats as doubles. The narrow types are added as floats in either mode. */
RLX_INLINE bool rlx_is_common_sum(uint32_t call, bool reproducible)
{
    const unsigned type = rlx_word_type(call);
    return rlx_word_op(call) == RLX_OP_SUM &&
           (type == rlxFloat16 || type == rlxBfloat16 || (type == rlxFloat32 && !reproducible));
}

#ifndef __CUDACC__

/* Such as "one-shot". */
extern const char *const rlx_kernel_names[RLX_KERNELS];

/* The chunking of a call for the first kernel from `first` on that has room for it, which `.kernel`
 * names. That is the interpreter if there is none. */
rlx_chunking rlx_dedicated_chunking(rlx_kernel first, rlx_call_kind kind,
                                    const rlx_geometry *geometry, int nranks, uint64_t total);

/* Whether a dedicated kernel does the arithmetic of a call with this rlx_call_word(). */
static inline bool rlx_dedicated_computes(uint32_t call, bool reproducible)
{
    return !rlx_calls[rlx_word_kind(call)].reduces || rlx_is_common_sum(call, reproducible);
}

/* A zero-copy call runs the symmetric kernel, with the pipelined one's chunking. */
static inline rlx_kernel rlx_chunking_kernel(const rlx_chunking *chunking)
{
    return chunking->kernel == RLX_KERNEL_PIPELINED && chunking->zero_copy_flags
               ? RLX_KERNEL_SYMMETRIC
               : (rlx_kernel)chunking->kernel;
}

#endif
