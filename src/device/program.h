/* The arguments that the host hands to the kernels, and the state that kernels keep on the GPU.
 *
 * A launch has one job for each rank that it serves. For the interpreter, that is a program: one
 * run of bytes, with offsets in place of pointers. It has a header, an item for each call, and the
 * items' schedules and tables of blocks. */
#pragma once

#include "algos/schedule/walk.h"
#include "base/gpu_link.h"
#include "base/progress_record.h"

/* The most threads in a block. */
#define RLX_MAX_THREADS 512

#define RLX_CHANNEL_HISTORY 8

typedef struct {
    uint64_t bytes, slices;
} rlx_clique_traffic;

/* In device memory, one for each channel. Its incoming links follow it, then its outgoing ones. */
typedef struct {
    /* A dedicated kernel loads these four words at once. */
    uint32_t epoch, hops; /* its calls so far, and their hops of packets */
    uint32_t failed;      /* later launches wait for no peer */
    uint32_t unused;
    /* Only channel 0, which is in all collectives, counts and hashes those that have ended. */
    uint64_t calls, hash;

    uint64_t signals;    /* that the pipeline has sent to each peer */
    uint64_t has_staged; /* peers may not have sent the last of theirs */
    uint64_t reached;    /* the last grid sync that this channel's block came to */

    uint64_t multicast_send, multicast_recv; /* addresses for the call that it has announced */

    /* The rest is channel 0's too. */
    uint64_t synced_calls; /* collectives in the programs that had a grid sync */
    uint64_t begun_by_all;
    uint64_t endings;         /* of the present launch's blocks: see kernel/failure.cuh */
    uint64_t rank_has_failed; /* and all channels say so */
    rlx_past_call recent[RLX_CHANNEL_HISTORY];
    rlx_clique_traffic traffic[RLX_MAX_CLIQUE]; /* of the dedicated kernels, by peer */
} rlx_channel;

/* What is the same in all of a rank's programs. */
typedef struct {
    uint64_t channels, scratch;      /* addresses of the first channel's */
    uint64_t stop, faults, progress; /* on the node's control segment */
    uint64_t distances; /* after the channels; [region][rank]: add to its address to get ours */
    uint64_t clique;    /* the address of its rlx_clique, for the interpreter */
    uint32_t channel_stride, scratch_stride;
    uint16_t rank, nranks;
    uint16_t packet_bytes;
    uint8_t depth, reproducible;
} rlx_gpu_rank;

/* An offset of 0 means none. */
typedef struct {
    rlx_gpu_rank me;
    uint64_t launch_number; /* for each block to show when it ends */
    uint32_t first_collective;
    uint16_t blocks;
    uint16_t sync_blocks;     /* how many meet at a grid sync; 0 if there is none */
    uint32_t nqueues, queues; /* of sends or of receives: an array of their first items */
} rlx_program;

typedef struct {
    rlx_operation op;
    uint64_t recv_bytes;       /* of the output, unless blocks vary */
    uint32_t schedule, blocks; /* a dedicated kernel's call has no schedule */
    uint32_t next;             /* in its queue */
    uint32_t first_channel;    /* the one that takes its first slice */
    /* Blocks own different bytes of different calls. So a collective that touches the buffers of an
     * earlier one waits until all blocks have finished this many. Otherwise 0. */
    uint32_t grid_sync;
} rlx_item;

/* A program in pinned memory comes after a done flag for each channel, which that block sets when
 * it has finished with the program. */
#define RLX_DONE_FLAG_BYTES (RLX_MAX_CHANNELS * sizeof(uint64_t))

typedef struct {
    uint64_t pinned; /* the program's address, or 0 if it is in the arguments */
    uint32_t bytes;
    uint16_t word;      /* where it starts in rlx_kernel_args.words */
    uint16_t end_block; /* one past its last */
} rlx_job;

/* The jobs come first, and short programs fill the rest. A launch passes only what is filled. */
typedef union {
    rlx_job jobs[128];
    uint64_t words[512];
} rlx_kernel_args;

/* A dedicated kernel runs one call, for each of the ranks that share its launch. A launch passes
 * only the jobs that it has. */
typedef struct {
    rlx_gpu_rank me;
    rlx_clique clique;
    rlx_operation op;
} rlx_dedicated_job;

typedef struct {
    rlx_dedicated_job jobs[RLX_MAX_CLIQUE];
} rlx_dedicated_args;

/* The signal kernel takes these steps in order. An address of 0 leaves one out. */
typedef struct {
    uint64_t request_at, request[6]; /* it also clears the word that it will wait for */
    /* It adds to this counter. The total goes to `total_at`, or else is the next steps' value. */
    uint64_t counter_at, addend, total_at;
    uint64_t store_at, store;
    uint64_t wait_at, wait_for;
    uint64_t signaller;   /* the only rank that can end the wait, plus 1; or 0 */
    uint64_t never_holds; /* after a failure, it does not block its stream */
    rlx_gpu_rank me;
} rlx_signal_args;
