/* Latency and rate of a 64-bit fetch-and-add, from rank 0 to the last rank. */
#include "bench.h"

#include <stdio.h>
#include <stdlib.h>

enum { RLX, MPI };

typedef struct {
    perf_bench bench;
    uint64_t *counter, *fetched;
    int window;
    uint64_t added[2]; /* by each library so far, which is what its counter holds */
    size_t wrong;
} adder;

/* In any order, the values of a window's calls add up to those of a run of numbers. */
static void check(adder *a, int library)
{
    const uint64_t n = a->window;
    uint64_t sum = 0;
    for (uint64_t i = 0; i < n; i++)
        sum += a->fetched[i];
    a->wrong += sum != n * a->added[library] + n * (n - 1) / 2;
    a->added[library] += n;
}

static void run_rlx(void *subject, int iters)
{
    adder *a = subject;
    perf_bench *b = &a->bench;
    rlxStream_t stream = a->window == 1 ? RLX_STREAM_HOST : RLX_STREAM_HOST_DEFERRED;

    for (int i = 0; i < iters && b->rank == 0; i++) {
        for (int at = 0; at < a->window; at++)
            perf_require(rlxAtomic(a->counter, 1, &a->fetched[at], rlxUint64, rlxAtomicAdd,
                                   b->nranks - 1, b->comm, stream),
                         b->comm);
        if (a->window > 1)
            perf_require(rlxFlush(b->comm, RLX_STREAM_HOST), b->comm);
        check(a, RLX);
    }
    perf_bench_end_rlx_turn(b);
}

#ifdef PERF_HAVE_MPI
static void run_mpi(void *subject, int iters)
{
    static const uint64_t one = 1;
    adder *a = subject;
    const perf_bench *b = &a->bench;

    for (int i = 0; i < iters && b->rank == 0; i++) {
        for (int at = 0; at < a->window; at++)
            MPI_Fetch_and_op(&one, &a->fetched[at], MPI_UINT64_T, b->nranks - 1, 0, MPI_SUM,
                             b->window);
        MPI_Win_flush_local(b->nranks - 1, b->window);
        check(a, MPI);
    }
    perf_bench_end_mpi_turn(b);
}
#endif

static void measure_row(adder *a, int window)
{
    perf_bench *b = &a->bench;
    perf_candidate c[PERF_MAX_CANDIDATES] = {{.run = run_rlx}};

    c[MPI].run = b->window_base ? PERF_IF_MPI(run_mpi) : NULL;
    a->window = window;
    a->wrong = 0;
    perf_bench_compare(b, c, a);
    const long long wrong = perf_bench_count_wrong(b, a->wrong);
    if (b->rank != 0)
        return;
    printf("%8d %11.4f %7lld", window, 1e6 * c[RLX].seconds / window, wrong);
    if (b->window_base)
        printf(" %11.4f %7.2f", 1e6 * c[MPI].seconds / window, c[MPI].seconds / c[RLX].seconds);
    printf("\n");
}

int main(int argc, char **argv)
{
    const perf_program program = {"a 64-bit fetch-and-add by rank 0 on the last rank",
                                  "not used",
                                  "calls between flushes, in the second row",
                                  {"-b8", "-e8", "-m64"},
                                  .host_only = true,
                                  .has_target = true};
    adder a = {0};
    perf_bench *b = &a.bench;

    perf_bench_open(b, &program, argc, argv);
    perf_require(rlxSymAlloc((void **)&a.counter, sizeof *a.counter, rlxMemHost, b->comm), b->comm);
    perf_bench_open_window(b, sizeof *a.counter, 1);
    *a.counter = 0;
    if (b->window_base)
        *(uint64_t *)b->window_base = 0;
    a.fetched = perf_calloc(b->options.agg_iters, sizeof *a.fetched);
    perf_bench_barrier(b);

    if (b->rank == 0)
        printf("#\n#%7s %11s %7s%s\n#%7s %11s\n", "window", "time", "#wrong",
               b->window_base ? "    mpi_time   ratio" : "", "", "(us a call)");
    measure_row(&a, 1);
    measure_row(&a, b->options.agg_iters);
    perf_bench_close_window(b);
    free(a.fetched);
    return perf_bench_close(b);
}
