/* The order in which a lane goes through its steps and slices.
 *
 * The CPU executor, the kernel and the checker all walk with this code, so the order that the
 * checker proves is the one that runs.
 *
 * A chunk is split into slices that fit a slot, and the slices are dealt out to the channels in
 * turn. In each round every step moves a batch of its slices. After the last round, a lane that may
 * have sent references drains: it goes through its steps once more, and waits until their slots are
 * back. */
#pragma once

#include "algos/schedule/schedule.h"
#include "base/call.h"

/* Where blocks vary, a table has one of these for each: its place and size in either buffer. */
typedef struct {
    uint64_t send_at, send_bytes;
    uint64_t recv_at, recv_bytes;
} rlx_block;

/* What runs a call on a GPU. algos/schedule/dedicated.h describes all but the first. */
typedef enum {
    RLX_KERNEL_INTERPRETER,
    RLX_KERNEL_ONE_SHOT,
    RLX_KERNEL_TWO_SHOT,
    RLX_KERNEL_PIPELINED,
    RLX_KERNEL_SYMMETRIC,
    RLX_KERNELS
} rlx_kernel;

/* How one call's bytes fall into chunks and slices. */
typedef struct {
    uint64_t total;  /* bytes in all chunks */
    uint64_t stride; /* bytes in each chunk; the last ones may be short or empty */
    uint32_t rounds;
    uint32_t slot_bytes;
    uint16_t packet_bytes;
    uint8_t kernel; /* an rlx_kernel */
    uint8_t channels, batch;
    uint8_t zero_copy_flags; /* the RLX_STEP_*_BY_REF flags that hold for this call */
    uint8_t flags;
} rlx_chunking;

enum {
    RLX_CHUNKING_SEND_HAS_ALL = 1 << 0, /* otherwise the buffer is one chunk */
    RLX_CHUNKING_RECV_HAS_ALL = 1 << 1,
    RLX_CHUNKING_WHOLE = 1 << 2
};

typedef struct {
    uint32_t lap, step, sub; /* the round, the step in the schedule, the slice in the batch */
} rlx_cursor;

typedef struct {
    uint64_t send_at, recv_at;
    uint64_t chunk_bytes;
    uint32_t scratch_at;
    uint32_t bytes;
    bool packets; /* it crosses links with a flag in every word */
    bool last;    /* of its step's batch */
} rlx_slice;

typedef enum { RLX_WALK_DONE, RLX_WALK_MOVE, RLX_WALK_DRAIN } rlx_walk;

RLX_INLINE bool rlx_chunking_uses_packets(const rlx_chunking *chunking, uint64_t chunk_bytes)
{
    return chunk_bytes <= (uint64_t)chunking->packet_bytes * chunking->channels &&
           chunking->packet_bytes;
}

/* Depends on the chunk's size alone, which both ends of a link know. A small chunk is spread over
 * the channels, but not so thinly that a block has less than half a packet slot or two of bulk. */
RLX_INLINE uint32_t rlx_chunking_slice_bytes(const rlx_chunking *chunking, uint64_t chunk_bytes)
{
    if (chunking->channels == 1 ||
        chunk_bytes >= (uint64_t)chunking->slot_bytes * chunking->channels)
        return chunking->slot_bytes;
    const uint32_t share = ((uint32_t)chunk_bytes / chunking->channels + 256) & ~255U;
    if (rlx_chunking_uses_packets(chunking, chunk_bytes))
        return (uint32_t)rlx_min(rlx_max(share, chunking->packet_bytes / 2),
                                 chunking->packet_bytes);
    return (uint32_t)rlx_min(rlx_max(share, chunking->packet_bytes * 2), chunking->slot_bytes);
}

/* Whether the step has a slice at the cursor. An empty chunk has one, of no bytes. */
RLX_INLINE bool rlx_walk_locate(const rlx_cursor *at, const rlx_step *step,
                                const rlx_chunking *chunking, const rlx_block *blocks,
                                unsigned channel, rlx_slice *slice)
{
    uint64_t send_at, recv_at, bytes, start = 0;
    if (blocks) {
        const rlx_block *block = &blocks[step->chunk];
        send_at = block->send_at;
        recv_at = block->recv_at;
        bytes = step->flags & RLX_STEP_READS_INPUT ? block->send_bytes : block->recv_bytes;
    } else {
        start = rlx_min(step->chunk * chunking->stride, chunking->total);
        send_at = chunking->flags & RLX_CHUNKING_SEND_HAS_ALL ? start : 0;
        recv_at = chunking->flags & RLX_CHUNKING_RECV_HAS_ALL ? start : 0;
        bytes = rlx_min(step->span * chunking->stride, chunking->total - start);
    }

    const uint32_t slice_bytes = rlx_chunking_slice_bytes(chunking, bytes);
    const uint64_t index =
        ((uint64_t)at->lap * chunking->batch + at->sub) * chunking->channels + channel;
    const uint64_t offset = index * slice_bytes;
    if (offset >= bytes && index > 0)
        return false;

    slice->send_at = send_at + offset;
    slice->recv_at = recv_at + offset;
    slice->chunk_bytes = bytes;
    slice->scratch_at = chunking->flags & RLX_CHUNKING_WHOLE
                            ? (uint32_t)start
                            : at->sub * chunking->slot_bytes * RLX_MAX_WIDENING;
    slice->bytes = (uint32_t)rlx_min(slice_bytes, bytes - offset);
    slice->packets = rlx_chunking_uses_packets(chunking, bytes);
    slice->last = at->sub + 1 == chunking->batch ||
                  offset + (uint64_t)slice_bytes * chunking->channels >= bytes;
    return true;
}

RLX_INLINE rlx_cursor rlx_walk_start(const rlx_schedule *s, unsigned lane)
{
    const rlx_cursor at = {0, s->lane_start[lane], 0};
    return at;
}

/* Moves the cursor to the lane's next piece of work, or leaves it if it is on one. */
RLX_INLINE rlx_walk rlx_walk_seek(rlx_cursor *at, const rlx_schedule *s, unsigned lane,
                                  const rlx_chunking *chunking, const rlx_block *blocks,
                                  unsigned channel, rlx_slice *slice)
{
    const rlx_step *steps = rlx_schedule_steps(s);
    const uint32_t end = s->lane_start[lane + 1];

    for (; at->lap < chunking->rounds; at->lap++, at->step = s->lane_start[lane])
        for (; at->step < end; at->step++)
            if (rlx_walk_locate(at, &steps[at->step], chunking, blocks, channel, slice))
                return RLX_WALK_MOVE;
    if (chunking->zero_copy_flags)
        for (; at->step < end; at->step++)
            if (steps[at->step].flags & chunking->zero_copy_flags)
                return RLX_WALK_DRAIN;
    return RLX_WALK_DONE;
}

/* Moves past the work that rlx_walk_seek() found. */
RLX_INLINE void rlx_walk_advance(rlx_cursor *at, rlx_walk found, const rlx_slice *slice)
{
    if (found == RLX_WALK_DRAIN || slice->last) {
        at->step++;
        at->sub = 0;
    } else {
        at->sub++;
    }
}

/* The bytes from each buffer's start to the end of what a call touches. */
typedef struct {
    uint64_t send, recv;
} rlx_reach;

/* One call on one rank, with all that an executor needs beside the schedule and the blocks. */
typedef struct {
    uint64_t send, recv;
    uint64_t signed_bytes; /* for the signature, unless blocks vary */
    union {
        uint64_t scalar; /* of a pre-multiplied sum */
        struct {
            uint32_t send, recv;
        } rows; /* for the symmetric kernel, in the table of exports */
    };
    rlx_chunking chunking;
    uint32_t call; /* rlx_call_word() */
    uint8_t send_region, recv_region;
    uint8_t scalar_bytes; /* to read at `scalar`; 0 if that holds the bits */
} rlx_operation;

/* The reference that a step may send in place of this slice's bytes, or 0. */
RLX_INLINE uint64_t rlx_walk_ref(const rlx_operation *op, const rlx_step *step,
                                 const rlx_slice *slice)
{
    const unsigned zero_copy_flags = step->flags & op->chunking.zero_copy_flags;
    if (!zero_copy_flags || slice->packets || !slice->bytes)
        return 0;
    return zero_copy_flags & RLX_STEP_INPUT_BY_REF
               ? rlx_ref(op->send_region, op->send + slice->send_at)
               : rlx_ref(op->recv_region, op->recv + slice->recv_at);
}

RLX_INLINE bool rlx_walk_offers_output(const rlx_operation *op)
{
    return rlx_word_kind(op->call) == RLX_ALLREDUCE && op->recv_region >= RLX_REGION_HEAP;
}

/* In an all-reduce, a step that sends its input by reference also says where in its output
 * the slice's result belongs, and a receiver that computes the result writes it there directly.
 * Returns that place, or 0 unless the output is in the symmetric heap. */
RLX_INLINE uint64_t rlx_walk_direct_write(const rlx_operation *op, const rlx_step *step,
                                          const rlx_slice *slice)
{
    const bool applies = rlx_walk_offers_output(op) && step->flags & RLX_STEP_INPUT_BY_REF;
    return applies ? rlx_ref(op->recv_region, op->recv + slice->recv_at) : 0;
}
