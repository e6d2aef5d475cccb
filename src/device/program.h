/* What the host hands to the kernel.
 *
 * A launch has one job for each rank that it serves. A job's program is one run of bytes with
 * offsets for pointers: a header, the items, their schedules and their tables of blocks. */
#ifndef RLX_DEVICE_PROGRAM_H
#define RLX_DEVICE_PROGRAM_H

#include "algos/walk.h"
#include "base/gpu_link.h"
#include "base/pulse.h"

#define RLX_KERNEL_NAME "rlx_collective"
#define RLX_SIGNAL_KERNEL_NAME "rlx_signal"
#define RLX_MAX_THREADS 512

/* A thread looks after each end of a step. */
#define RLX_MIN_THREADS (2 * RLX_MAX_ENDS)

/* In device memory, one for each channel. Its incoming links follow it, then its outgoing ones. */
typedef struct {
    uint64_t calls; /* collectives finished; only channel 0, which is in all of them, counts */
    uint64_t hash;  /* of those, as in the pulse */
    uint64_t moves;
    uint64_t failed;  /* later launches leave at once */
    uint64_t reached; /* the last gate that this channel's block came to */
} rlx_channel;

/* What is the same in all of a rank's programs. */
typedef struct {
    uint64_t channels, scratch;   /* addresses of the first channel's */
    uint64_t stop, faults, pulse; /* on the node's board */
    uint64_t distances;           /* [region][rank]: add to that rank's address to get ours */
    uint32_t channel_stride, scratch_stride;
    uint16_t rank, nranks;
    uint16_t depth;
    uint16_t reproducible;
} rlx_gpu_rank;

/* An offset of 0 means none. */
typedef struct {
    rlx_gpu_rank me;
    uint64_t ticket; /* for each block to show when it ends */
    uint32_t first_collective;
    uint16_t gated_blocks;    /* how many meet at a gate; 0 if no gate is needed */
    uint16_t may_borrow;      /* some item is large enough to be lent to this rank */
    uint32_t nqueues, queues; /* of sends or of receives: an array of their first items */
} rlx_program;

typedef struct {
    rlx_operation op;
    uint32_t schedule, blocks;
    uint32_t next;          /* in its queue */
    uint32_t first_channel; /* the one that takes its first slice */
    /* Blocks own different bytes of different calls. So a collective that touches the buffers of an
     * earlier one waits until all blocks have finished this many. Otherwise 0. */
    uint32_t gate;
} rlx_item;

/* A program in pinned memory comes after a word for each channel, which that block sets when it has
 * finished with the program. */
#define RLX_RECEIPT_BYTES (RLX_MAX_CHANNELS * sizeof(uint64_t))

typedef struct {
    uint64_t pinned; /* the program's address, or 0 if it is in the arguments */
    uint32_t bytes;
    uint16_t word;      /* where it starts in rlx_kernel_args.words */
    uint16_t end_block; /* one past its last */
} rlx_job;

/* The jobs come first, and short programs fill the rest. A launch passes only what it has filled.
 */
typedef union {
    rlx_job jobs[128];
    uint64_t words[512];
} rlx_kernel_args;

/* The signal kernel takes these steps in order. An address of 0 leaves one out. */
typedef struct {
    uint64_t request_at,
        request[5]; /* writes a request, and clears the word that it will wait for */
    uint64_t store_at, store;
    uint64_t wait_at, wait_for;
    uint64_t patience_at; /* where it finds the wait's limit in nanoseconds */
    uint64_t stop, stop_word, fault;
} rlx_signal_args;

#endif
