/* Chooses the way in which a link's large slices cross between two cores. A writer belongs to the
 * thread that sends on the link.
 *
 * The topology does not say which way is best, since threads move and a hypervisor hides it. So now
 * and then a link makes a trial: it sends one slice each way, and both ends time their part. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
    /* Ordinary stores to the slot. Each takes its line back from the reader, which is quick only
     * between cores that share a cache. */
    RLX_WAY_CACHED,
    /* Stores to the slot that pass the cache, so that the reader goes to memory. */
    RLX_WAY_STREAMED,
    /* Ordinary stores to a swap buffer (link.h). They are local on processors where a read takes a
     * line out of its writer's cache, as AMD's do. */
    RLX_WAY_SWAPPED,
    /* No copy. But the program's next store to that buffer has to take its lines back. */
    RLX_WAY_BY_REF,
    RLX_WAYS
} rlx_way;

/* Smaller slices are never streamed or timed. */
#define RLX_LEAST_STREAMED 4096

/* The receiver's seconds for each byte, by way, in shared memory. */
typedef struct {
    _Atomic float by_way[RLX_WAYS];
} rlx_read_costs;

/* A count of votes above 0 stands for what the last few trials have favoured. */
typedef struct {
    uint8_t way;   /* of the slice that is being sent */
    bool is_timed; /* and that slice is part of a trial */
    uint8_t phase; /* copies since the last trial began */
    int8_t votes_for_far, votes_for_streaming, votes_against_swapping;
    uint8_t fresh_inputs; /* trials since a reference last led to lines that the reader had */
    float write_costs[RLX_WAYS];
} rlx_writer;

#define RLX_NEW_WRITER                                                                             \
    {                                                                                              \
        .votes_for_far = -1, .votes_against_swapping = -1                                          \
    }

/* What can be done with a slice. */
typedef struct {
    bool may_be_timed; /* it is a copy, of at least RLX_LEAST_STREAMED bytes */
    bool can_swap, can_refer;
    bool saves_two_copies; /* by reference, because the reader writes the result directly */
} rlx_slice_options;

/* Sets `way` and `is_timed`. */
void rlx_writer_choose(rlx_writer *writer, rlx_slice_options options, const rlx_read_costs *reads);

/* Copies in the chosen way. A release store that follows orders all of the bytes. */
void rlx_writer_copy(rlx_writer *writer, void *to, const void *from, size_t bytes);

/* For the receiver of a timed slice, before it reads that. */
void rlx_time_reading(rlx_read_costs *reads, rlx_way way, const char *at, size_t bytes);
