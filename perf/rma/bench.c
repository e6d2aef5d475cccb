#include "bench.h"

#include <stdio.h>
#include <stdlib.h>

enum { ROUNDS = 9 };
#define ROUND_SECONDS 5e-3

static void join(perf_bench *b)
{
    rlxConfig_t config = RLX_CONFIG_INITIALIZER;
    rlxUniqueId id = {{0}}, *ids = perf_calloc(b->nranks, sizeof *ids);
    int gpus = 0;

    config.device = RLX_DEVICE_NONE;
    config.network = b->job.network;
    config.net = config.network ? NULL : b->options.net;
    if (b->on_gpu) {
        perf_require(rlxGetDeviceCount(&gpus), NULL);
        if (!gpus)
            PERF_FAIL("--mem asks for device memory, but there is no GPU");
        config.device = b->job.local_process % gpus;
        b->gpu = perf_gpu_open(config.device);
    }
    if (b->rank == 0)
        perf_require(rlxGetUniqueId(&id), NULL);
    perf_job_exchange(&b->me, &id, sizeof id, ids);
    perf_require(rlxCommInitRankConfig(&b->comm, b->nranks, ids[0], b->rank, &config), NULL);
    free(ids);
}

void perf_bench_open(perf_bench *b, const perf_program *program, int argc, char **argv)
{
    *b = (perf_bench){0};
    b->options = perf_rma_parse(program, argc, argv, &b->target_computes);
    b->job = perf_job_start(&b->options);
    b->me = perf_job_member(&b->job, 0);
    b->rank = b->me.index;
    b->nranks = b->me.count;
    b->on_gpu = b->options.memory == PERF_DEVICE;
    join(b);
    if (b->target_computes) {
        perf_require(rlxSymAlloc((void **)&b->turns_ended, sizeof b->turns, rlxMemHost, b->comm),
                     b->comm);
        *b->turns_ended = 0;
    }
    if (b->rank == 0)
        printf("# Times and checks %s\n# Ranks: %d (launcher: %s)\n# Memory: %s%s\n",
               program->about, b->nranks, b->job.launcher, b->options.symmetric ? "symmetric-" : "",
               b->on_gpu ? "device" : "host");
}

int perf_bench_close(perf_bench *b)
{
    if (b->rank == 0)
        printf("# Out of bounds values : %lld %s\n", b->wrong, b->wrong ? "FAILED" : "OK");
    perf_flush_table();
    perf_job_barrier(&b->me);
    perf_require(rlxCommDestroy(b->comm), NULL);
    if (b->on_gpu)
        perf_gpu_close(&b->gpu);
    perf_job_end(&b->job);
    if (b->wrong)
        PERF_FAIL("%lld values were wrong", b->wrong);
    return 0;
}

void perf_bench_end_rlx_turn(perf_bench *b)
{
    int token = 0;
    b->turns++;
    if (!b->target_computes)
        perf_require(rlxAllReduce(&token, &token, 1, rlxInt, rlxSum, b->comm, RLX_STREAM_HOST),
                     b->comm);
    for (int rank = 1; b->target_computes && b->rank == 0 && rank < b->nranks; rank++)
        perf_require(rlxPutSignal(NULL, NULL, 0, b->turns_ended, b->turns, rank, b->comm,
                                  RLX_STREAM_HOST_DEFERRED),
                     b->comm);
    while (b->target_computes && b->rank != 0 &&
           __atomic_load_n(b->turns_ended, __ATOMIC_ACQUIRE) < b->turns)
        continue;
}

#ifdef PERF_HAVE_MPI
void perf_bench_end_mpi_turn(const perf_bench *b)
{
    MPI_Request request;
    int token = 0;
    if (!b->target_computes) {
        MPI_Allreduce(MPI_IN_PLACE, &token, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        return;
    }
    MPI_Ibcast(&token, 1, MPI_INT, 0, MPI_COMM_WORLD, &request);
    for (int is_over = 0; !is_over; MPI_Test(&request, &is_over, MPI_STATUS_IGNORE))
        for (const double start = perf_seconds(); b->rank != 0 && perf_seconds() - start < 100e-6;)
            continue;
    MPI_Wait(&request, MPI_STATUS_IGNORE); /* it is over; this tells the linter so */
}

/* The hints grant MPI the freedoms that rlx has. */
void perf_bench_open_window(perf_bench *b, size_t bytes, int unit)
{
    MPI_Info hints;

    if (b->options.rival != PERF_MPI)
        return;
    MPI_Info_create(&hints);
    MPI_Info_set(hints, "accumulate_ordering", "none");
    MPI_Info_set(hints, "accumulate_ops", "same_op");
    MPI_Info_set(hints, "same_size", "true");
    MPI_Info_set(hints, "same_disp_unit", "true");
    MPI_Info_set(hints, "alloc_shared_noncontig", "true");
    MPI_Win_allocate((MPI_Aint)bytes, unit, hints, MPI_COMM_WORLD, &b->window_base, &b->window);
    MPI_Info_free(&hints);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, b->window);
}

void perf_bench_close_window(perf_bench *b)
{
    if (!b->window_base)
        return;
    MPI_Win_unlock_all(b->window);
    MPI_Win_free(&b->window);
    b->window_base = NULL;
}

static void sync_window(const perf_bench *b)
{
    if (b->window_base)
        MPI_Win_sync(b->window);
}
#else
void perf_bench_open_window(perf_bench *b, size_t bytes, int unit)
{
    (void)b, (void)bytes, (void)unit;
}
void perf_bench_close_window(perf_bench *b) { (void)b; }
static void sync_window(const perf_bench *b) { (void)b; }
#endif

void perf_bench_barrier(const perf_bench *b)
{
    sync_window(b);
    perf_job_barrier(&b->me);
    sync_window(b);
}

long long perf_bench_count_wrong(perf_bench *b, size_t wrong)
{
    const long long sum = (long long)perf_job_summarize(&b->me, (double)wrong).sum;
    b->wrong += sum;
    return sum;
}

static double time_round(const perf_bench *b, const perf_candidate *c, void *subject, int iters)
{
    perf_job_barrier(&b->me);
    const double start = perf_seconds();
    c->run(subject, iters);
    return perf_job_summarize(&b->me, perf_seconds() - start).max;
}

static int choose_iters(const perf_bench *b, const perf_candidate *c, void *subject)
{
    int iters = 1;

    time_round(b, c, subject, b->options.warmup_iters);
    if (b->options.iters)
        return b->options.iters;
    while (iters < 1 << 24 && time_round(b, c, subject, iters) < ROUND_SECONDS)
        iters *= 2;
    return iters;
}

void perf_bench_compare(const perf_bench *b, perf_candidate candidates[PERF_MAX_CANDIDATES],
                        void *subject)
{
    double times[PERF_MAX_CANDIDATES][ROUNDS] = {{0}};
    int iters[PERF_MAX_CANDIDATES];

    for (int i = 0; i < PERF_MAX_CANDIDATES; i++)
        iters[i] = candidates[i].run ? choose_iters(b, &candidates[i], subject) : 0;
    for (int round = 0; round < ROUNDS; round++)
        for (int i = 0; i < PERF_MAX_CANDIDATES; i++)
            if (iters[i])
                times[i][round] = time_round(b, &candidates[i], subject, iters[i]) / iters[i];
    for (int i = 0; i < PERF_MAX_CANDIDATES; i++)
        candidates[i].seconds = perf_median(times[i], ROUNDS);
}
