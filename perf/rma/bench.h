/* What the one-sided benchmarks share: a rank in each process, MPI's window, and timing. */
#pragma once

#include "../harness/fail.h"
#include "../harness/gpu.h"
#include "../harness/job.h"

#include <rlx/array.h>

typedef struct {
    const char *about; /* completes "Times and checks" */
    const char *size_help, *group_help;
    const char *defaults[7]; /* flags, up to a NULL */
    bool host_only;
    bool has_target; /* it takes --target */
} perf_program;

/* Ends the program after --help, or on a bad flag. */
perf_options perf_rma_parse(const perf_program *program, int argc, char **argv,
                            bool *target_computes);

/* It must not move in memory. */
typedef struct {
    perf_options options;
    perf_job job;
    perf_member me;
    int rank, nranks;
    rlxComm_t comm;
    bool on_gpu;
    perf_gpu gpu;
    bool target_computes;
    uint64_t *turns_ended, turns; /* a symmetric signal, and its next value */
    long long wrong;              /* on all ranks, so far */
#ifdef PERF_HAVE_MPI
    MPI_Win window;
#endif
    void *window_base; /* NULL without a window */
} perf_bench;

void perf_bench_open(perf_bench *b, const perf_program *program, int argc, char **argv);

/* Returns the exit status. */
int perf_bench_close(perf_bench *b);

/* All ranks call each of the rest together. */

/* With --compare mpi, a window from MPI_Win_allocate, locked for all; else nothing. */
void perf_bench_open_window(perf_bench *b, size_t bytes, int unit);
void perf_bench_close_window(perf_bench *b);

/* A barrier that also orders the rank's own loads and stores with calls on the window. */
void perf_bench_barrier(const perf_bench *b);

/* Rank 0 calls these at the end of its turn. The others meanwhile wait in an all-reduce of that
 * library's, or compute. A computing rank makes no rlx call, but calls MPI every 100 us, without
 * which MPI would never serve it. */
void perf_bench_end_rlx_turn(perf_bench *b);
void perf_bench_end_mpi_turn(const perf_bench *b);

/* Returns the sum over all ranks, which also counts toward the exit status. */
long long perf_bench_count_wrong(perf_bench *b, size_t wrong);

typedef struct {
    /* Does that many iterations, and completes them. */
    void (*run)(void *subject, int iters);
    double seconds; /* for one: the median of its rounds, each as long as its slowest rank */
} perf_candidate;

/* The candidates take turns. Those whose `run` is NULL are left out. */
enum { PERF_MAX_CANDIDATES = 3 };
void perf_bench_compare(const perf_bench *b, perf_candidate candidates[PERF_MAX_CANDIDATES],
                        void *subject);

/* Well-mixed bits, for data and indices. */
static inline uint64_t perf_scramble(uint64_t a, uint64_t b)
{
    uint64_t x = (a + 1) * 0x9e3779b97f4a7c15 + b;
    x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
    x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
    return x ^ x >> 32;
}

/* The whole programs. They return the exit status. */
int perf_transfer_main(bool puts, int argc, char **argv);
int perf_indexed_main(bool updates, int argc, char **argv);
