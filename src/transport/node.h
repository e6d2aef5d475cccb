/* The ranks on this node, and the board: shared memory where they see each other's state. */
#ifndef RLX_TRANSPORT_NODE_H
#define RLX_TRANSPORT_NODE_H

#include "base/gpu_link.h"
#include "transport/bell.h"
#include "transport/segment.h"

#define RLX_MAX_NODE_RANKS 1024

/* One rank's place on the board. */
typedef struct {
    _Alignas(RLX_LINE) rlx_bell bell;
    _Alignas(RLX_LINE) atomic_bool driven;    /* a thread is running its host calls */
    _Alignas(RLX_LINE) atomic_bool left_gpus; /* it no longer touches other ranks' GPU memory */
    rlx_error failure;
    rlx_fault faults[RLX_MAX_CHANNELS];
} rlx_seat;

typedef struct {
    /* 0 while all is well. Every wait, on a CPU or a GPU, watches it. See rlx_stop_word(). */
    _Alignas(RLX_LINE) _Atomic uint64_t stop;
    rlx_seat seats[];
} rlx_board;

typedef struct {
    int rank, nranks;
    int crowding; /* ranks for each core that they may run on, rounded up */
    bool all_have_gpus;
    bool has_housemates; /* other ranks in this process */
    bool *same_process;  /* by rank */
    rlx_segment *segment;
    rlx_board *board;
} rlx_node;

/* Collective. Fails on all ranks if they are not on one node or differ in a shared setting. A node
 * of all zeros may be closed, and so may one whose opening failed. */
rlxResult_t rlx_node_open(rlx_node *node, rlx_bootstrap *b, const rlx_settings *settings,
                          bool has_gpu);
void rlx_node_close(rlx_node *node);

#endif
