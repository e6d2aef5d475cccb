/* The command line. */
#pragma once

#include "collective.h"
#include "types.h"

typedef enum { PERF_ANY_MEMORY, PERF_HOST, PERF_DEVICE } perf_memory;
/* Who makes a call. A plain one is rlx's on aligned floats that fill whole cache lines. */
typedef enum {
    PERF_RLX,
    PERF_MPI,
    PERF_NCCL,
    PERF_PLAIN,
    PERF_BARE,
    PERF_PIPES,
    PERF_LIBRARIES
} perf_library;
enum { PERF_RANK0, PERF_MEAN, PERF_MIN, PERF_MAX };
enum { PERF_NO_WAIT = 0, PERF_WAIT_ALONE = 2 }; /* -z 1 and 3 wait, then meet the others */
enum { PERF_EVERY_ROOT = -1 };

typedef struct {
    size_t min_bytes, max_bytes, step_bytes;
    int step_factor;
    int iters; /* 0: as many as it takes to measure */
    int warmup_iters, agg_iters, cycles, checks;
    const perf_type *type; /* NULL: all */
    const perf_op *op;     /* NULL: all */
    int root;
    int processes; /* to fork; 0: none */
    int threads, ranks_per_thread;
    int average, blocking, timeout, unalign, graph_launches;
    perf_memory memory;
    bool symmetric, registered, share_gpu, show_plan, rewrite, out_of_place_only;
    perf_library rival; /* PERF_RLX: none */
    const char *net;    /* NULL: the library's choice */
    const char *json_path;
    int argc;
    char **argv;
} perf_options;

/* A rival's name, as --compare and the JSON file spell it, and as the table does. */
extern const struct perf_rival_name {
    const char *key, *title;
} perf_rival_names[PERF_LIBRARIES];

/* Ends the program after --help, or on a bad flag. */
perf_options perf_options_parse(const perf_collective *collective, int argc, char **argv);

/* The size after `bytes`; beyond max_bytes if that was the last. */
size_t perf_options_next_size(const perf_options *o, size_t bytes);
