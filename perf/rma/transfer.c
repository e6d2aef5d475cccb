/* Latency and bandwidth of put and get, from rank 0 to the last rank. */
#include "bench.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The transfers between two flushes do not overlap, and are fewer if they would pass this. */
#define SPAN_BYTES ((size_t)16 << 20)
#define PAGE_BYTES 4096

enum { RLX, MPI, MEMCPY };

typedef struct {
    perf_bench bench;
    bool puts;
    int target;
    char *own, *sym;
    unsigned char *pattern, *seen; /* host memory, for checking */
    size_t bytes, window;
} transfer;

static size_t window_for(const perf_options *o, size_t bytes)
{
    const size_t fits = bytes < SPAN_BYTES ? SPAN_BYTES / bytes : 1;
    return fits < (size_t)o->agg_iters ? fits : (size_t)o->agg_iters;
}

static void run_rlx(void *subject, int iters)
{
    transfer *t = subject;
    const perf_bench *b = &t->bench;
    const size_t bytes = t->bytes, span = t->window * bytes;
    rlxStream_t stream = b->on_gpu ? b->gpu.stream : RLX_STREAM_HOST_DEFERRED;

    for (int i = 0; i < iters && b->rank == 0; i++) {
        for (size_t at = 0; at < span; at += bytes)
            perf_require(t->puts
                             ? rlxPut(t->sym + at, t->own + at, bytes, t->target, b->comm, stream)
                             : rlxGet(t->own + at, t->sym + at, bytes, t->target, b->comm, stream),
                         b->comm);
        if (b->on_gpu)
            perf_gpu_wait(&b->gpu);
        else
            perf_require(rlxFlush(b->comm, RLX_STREAM_HOST), b->comm);
    }
    perf_bench_end_rlx_turn(&t->bench);
}

#ifdef PERF_HAVE_MPI
static void run_mpi(void *subject, int iters)
{
    const transfer *t = subject;
    const perf_bench *b = &t->bench;
    const int bytes = (int)t->bytes;
    const MPI_Aint span = (MPI_Aint)(t->window * t->bytes);

    for (int i = 0; i < iters && b->rank == 0; i++) {
        for (MPI_Aint at = 0; at < span; at += bytes)
            if (t->puts)
                MPI_Put(t->own + at, bytes, MPI_BYTE, t->target, at, bytes, MPI_BYTE, b->window);
            else
                MPI_Get(t->own + at, bytes, MPI_BYTE, t->target, at, bytes, MPI_BYTE, b->window);
        MPI_Win_flush(t->target, b->window);
    }
    perf_bench_end_mpi_turn(b);
}
#endif

/* The same copies, with rank 0's own symmetric memory in place of the target's. */
static void run_memcpy(void *subject, int iters)
{
    const transfer *t = subject;
    const size_t bytes = t->bytes, span = t->window * bytes;
    char *to = t->puts ? t->sym : t->own, *from = t->puts ? t->own : t->sym;

    for (int i = 0; i < iters && t->bench.rank == 0; i++) {
        for (size_t at = 0; at < span; at += bytes)
            memcpy(to + at, from + at, bytes);
        __asm__ volatile("" : : : "memory"); /* or only the last iteration is needed */
    }
}

static void store(const perf_bench *b, void *to, const void *from, size_t bytes)
{
    if (b->on_gpu)
        perf_gpu_upload(&b->gpu, to, from, bytes);
    else
        memcpy(to, from, bytes);
}

/* Runs one iteration into a destination that is all wrong, and counts the bytes that still are. */
static size_t check(transfer *t, const perf_candidate *c, char *remote)
{
    const perf_bench *b = &t->bench;
    const size_t span = t->window * t->bytes;
    char *from = t->puts ? t->own : remote, *to = t->puts ? remote : t->own;
    const bool gives = b->rank == (t->puts ? 0 : t->target),
               takes = b->rank == (t->puts ? t->target : 0);
    size_t wrong = 0;

    for (size_t i = 0; i < span; i++)
        t->seen[i] = ~t->pattern[i];
    store(b, from, gives ? t->pattern : t->seen, span);
    store(b, to, t->seen, span);
    perf_bench_barrier(b);
    c->run(t, 1);
    perf_bench_barrier(b);
    if (takes && b->on_gpu)
        perf_gpu_download(&b->gpu, t->seen, to, span);
    const unsigned char *got = b->on_gpu ? t->seen : (unsigned char *)to;
    for (size_t i = 0; takes && i < span; i++)
        wrong += got[i] != t->pattern[i];
    return wrong;
}

/* Returns this rank's wrong bytes. */
static size_t measure(transfer *t, size_t window, perf_candidate c[PERF_MAX_CANDIDATES])
{
    const perf_bench *b = &t->bench;

    t->window = window;
    c[RLX].run = run_rlx;
    c[MPI].run = b->window_base ? PERF_IF_MPI(run_mpi) : NULL;
    size_t wrong = check(t, &c[RLX], t->sym);
    if (c[MPI].run)
        wrong += check(t, &c[MPI], b->window_base);
    perf_bench_compare(b, c, t);
    return wrong;
}

static void print_header(const perf_bench *b)
{
    printf("#\n#%11s %7s %11s %10s %10s %7s", "size", "window", "latency", "bandwidth", "memcpy",
           "#wrong");
    if (b->window_base)
        printf(" %11s %7s %10s %7s", "mpi_latency", "ratio", "mpi_bw", "ratio");
    printf("\n#%11s %7s %11s %10s %10s\n", "(B)", "", "(us)", "(GB/s)", "(GB/s)");
}

/* Returns the lower of its two ratios to MPI. */
static double measure_row(transfer *t)
{
    perf_bench *b = &t->bench;
    perf_candidate one[PERF_MAX_CANDIDATES] = {{0}}, many[PERF_MAX_CANDIDATES] = {{0}};

    many[MEMCPY].run = b->on_gpu ? NULL : run_memcpy;
    size_t own_wrong = measure(t, 1, one);
    own_wrong += measure(t, window_for(&b->options, t->bytes), many);
    const long long wrong = perf_bench_count_wrong(b, own_wrong);
    const double gigabytes = 1e-9 * (double)(t->window * t->bytes),
                 latency_ratio = one[MPI].seconds / one[RLX].seconds,
                 bandwidth_ratio = many[MPI].seconds / many[RLX].seconds;
    if (b->rank != 0)
        return 0;

    printf("%12zu %7zu %11.4f %10.3f", t->bytes, t->window, 1e6 * one[RLX].seconds,
           gigabytes / many[RLX].seconds);
    if (b->on_gpu)
        printf(" %10s %7lld", "N/A", wrong);
    else
        printf(" %10.3f %7lld", gigabytes / many[MEMCPY].seconds, wrong);
    if (b->window_base)
        printf(" %11.4f %7.2f %10.3f %7.2f", 1e6 * one[MPI].seconds, latency_ratio,
               gigabytes / many[MPI].seconds, bandwidth_ratio);
    printf("\n");
    fflush(stdout);
    return fmin(latency_ratio, bandwidth_ratio);
}

static void allocate(transfer *t, size_t room)
{
    perf_bench *b = &t->bench;
    const rlxMemKind_t kind = b->on_gpu ? rlxMemDevice : rlxMemHost;

    perf_require(rlxSymAlloc((void **)&t->sym, room, kind, b->comm), b->comm);
    if (b->options.symmetric)
        perf_require(rlxSymAlloc((void **)&t->own, room, kind, b->comm), b->comm);
    else
        t->own = b->on_gpu ? perf_gpu_alloc(&b->gpu, room) : aligned_alloc(PAGE_BYTES, room);
    if (!t->own)
        PERF_FAIL("no memory for %zu bytes", room);
    t->pattern = perf_calloc(room, 1);
    t->seen = perf_calloc(room, 1);
    for (size_t i = 0; i < room; i++)
        t->pattern[i] = (unsigned char)perf_scramble(0, i);
    perf_bench_open_window(b, room, 1);
}

static void release(transfer *t)
{
    perf_bench_close_window(&t->bench);
    if (!t->bench.options.symmetric && t->bench.on_gpu)
        perf_gpu_free(&t->bench.gpu, t->own);
    else if (!t->bench.options.symmetric)
        free(t->own);
    free(t->pattern);
    free(t->seen);
}

int perf_transfer_main(bool puts, int argc, char **argv)
{
    const perf_program program = {puts ? "rlxPut from rank 0 to the last rank"
                                       : "rlxGet by rank 0 from the last rank",
                                  "one transfer",
                                  "transfers between flushes, for bandwidth",
                                  {"-b8", "-e4M", "-f2", "-m64"},
                                  .has_target = true};
    transfer t = {.puts = puts};
    const perf_options *o = &t.bench.options;
    double lowest = INFINITY;
    size_t room = 0;

    perf_bench_open(&t.bench, &program, argc, argv);
    t.target = t.bench.nranks - 1;
    for (size_t bytes = o->min_bytes; bytes <= o->max_bytes;
         bytes = perf_options_next_size(o, bytes))
        if (bytes * window_for(o, bytes) > room)
            room = bytes * window_for(o, bytes);
    allocate(&t, (room / PAGE_BYTES + 1) * PAGE_BYTES);

    if (t.bench.rank == 0)
        print_header(&t.bench);
    for (t.bytes = o->min_bytes; t.bytes <= o->max_bytes;
         t.bytes = perf_options_next_size(o, t.bytes))
        lowest = fmin(lowest, measure_row(&t));
    if (t.bench.rank == 0 && o->rival == PERF_MPI)
        printf("# MPI's time / rlx's: minimum %.2f\n", lowest);
    release(&t);
    return perf_bench_close(&t.bench);
}
