/* How near an all-reduce comes to what one GPU can do, with 2, 4 and 8 ranks in one launch on it.
 * docs/dev/contributing.md explains the figures. */
#include "../harness/fail.h"
#include "../harness/job.h"
#include "busy.h"

#include <cuda.h>
#include <pthread.h>
#include <rlx/info.h>
#include <rlx/rma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define USAGE "usage: gpu_perf [BYTES [REPEATS]], by default 268435456 and 20"

enum { MOST_RANKS = 8, MOST_BLOCKS = 64, MOST_REPEATS = 1000, SMALL_BYTES = 1024 };

enum { GOAL_US = 5, GOAL_PERCENT = 85, GOAL_H100_GB_PER_S = 370 };

/* Far fewer launches than a stream holds before the host has to wait. */
enum { CALLS_FOR_EACH_REPEAT = 5, MOST_CALLS_IN_A_ROW = 100 };

extern const unsigned char perf_busy_image[];

typedef struct {
    rlxComm_t comm;
    size_t bytes;
    float *send, *recv;
} rank;

typedef struct {
    size_t bytes;
    int repeats, calls_in_a_row;
    bool simulated;
    CUstream stream, compute_stream;

    CUfunction busy;
    int busy_blocks, busy_threads;
    uint64_t busy_rounds;

    int nranks;
    rank ranks[MOST_RANKS];
    CUgraphExec graph;
} bench;

static void require(CUresult result, const char *call)
{
    const char *name = "an unknown error";
    if (result == CUDA_SUCCESS)
        return;
    cuGetErrorName(result, &name);
    PERF_FAIL("%s failed with %s", call, name);
}
#define CU(call) require(call, #call)

static void open_gpu(bench *b)
{
    CUdevice device;
    CUcontext context;
    CUmodule module;
    char name[128];
    int multiprocessors;

    CU(cuInit(0));
    CU(cuDeviceGet(&device, 0));
    CU(cuDeviceGetName(name, sizeof name, device));
    CU(cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    CU(cuDevicePrimaryCtxRetain(&context, device));
    CU(cuCtxSetCurrent(context));
    CU(cuStreamCreateWithPriority(&b->stream, CU_STREAM_NON_BLOCKING, -1));
    CU(cuStreamCreate(&b->compute_stream, CU_STREAM_NON_BLOCKING));
    CU(cuModuleLoadData(&module, perf_busy_image));
    CU(cuModuleGetFunction(&b->busy, module, "perf_busy"));
    CU(cuFuncGetAttribute(&b->busy_threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, b->busy));

    b->simulated = strstr(name, "simulated") != NULL;
    /* Many waves, so that it takes up whatever room the all-reduce leaves. */
    b->busy_blocks = multiprocessors * (b->simulated ? 1 : 256);
    printf("# %s, %d multiprocessors. Ranks share it, so no link between GPUs is timed.\n", name,
           multiprocessors);
    if (b->simulated)
        printf("# This is no GPU: results are checked, and every figure is withheld.\n");
}

static void *allocate(void *item)
{
    rank *r = item;
    perf_require(rlxSymAlloc((void **)&r->send, 2 * r->bytes, rlxMemDevice, r->comm), r->comm);
    r->recv = r->send + r->bytes / sizeof(float);
    return NULL;
}

static void open_ranks(bench *b, int nranks, int block_limit)
{
    pthread_t threads[MOST_RANKS];
    rlxConfig_t config = RLX_CONFIG_INITIALIZER;
    rlxUniqueId id;

    b->nranks = nranks;
    config.device = 0;
    config.maxCTAs = block_limit;
    perf_require(rlxGetUniqueId(&id), NULL);
    perf_require(rlxGroupStart(), NULL);
    for (int i = 0; i < nranks; i++)
        perf_require(rlxCommInitRankConfig(&b->ranks[i].comm, nranks, id, i, &config), NULL);
    perf_require(rlxGroupEnd(), NULL);

    for (int i = 0; i < nranks; i++) {
        b->ranks[i].bytes = b->bytes;
        if (pthread_create(&threads[i], NULL, allocate, &b->ranks[i]) != 0)
            PERF_FAIL("cannot start a thread");
    }
    for (int i = 0; i < nranks; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < nranks; i++) {
        const float value = (float)(i + 1);
        unsigned bits;
        memcpy(&bits, &value, sizeof bits);
        CU(cuMemsetD32Async((CUdeviceptr)b->ranks[i].send, bits, b->bytes / sizeof(float),
                            b->stream));
        CU(cuMemsetD8Async((CUdeviceptr)b->ranks[i].recv, 0, b->bytes, b->stream));
    }
}

static void close_ranks(const bench *b)
{
    for (int i = 0; i < b->nranks; i++)
        perf_require(rlxCommDestroy(b->ranks[i].comm), NULL);
}

/* Checks the first `bytes` of every output, and clears them. */
static void check(const bench *b, size_t bytes)
{
    const float sum = 0.5F * (float)(b->nranks * (b->nranks + 1));
    float *output = perf_calloc(bytes, 1);
    for (int i = 0; i < b->nranks; i++) {
        CU(cuMemcpyDtoHAsync(output, (CUdeviceptr)b->ranks[i].recv, bytes, b->stream));
        CU(cuMemsetD8Async((CUdeviceptr)b->ranks[i].recv, 0, bytes, b->stream));
        CU(cuStreamSynchronize(b->stream));
        for (size_t k = 0; k < bytes / sizeof(float); k++)
            if (output[k] != sum)
                PERF_FAIL("element %zu of rank %d is %g, not %g", k, i, output[k], sum);
    }
    free(output);
}

static void all_reduce(const bench *b, size_t bytes)
{
    perf_require(rlxGroupStart(), NULL);
    for (const rank *r = b->ranks; r < b->ranks + b->nranks; r++)
        perf_require(rlxAllReduce(r->send, r->recv, bytes / sizeof(float), rlxFloat, rlxSum,
                                  r->comm, b->stream),
                     r->comm);
    perf_require(rlxGroupEnd(), NULL);
}

/* What is timed. Each returns when the part that counts is over. */

static void copy_each_input(const bench *b)
{
    for (const rank *r = b->ranks; r < b->ranks + b->nranks; r++)
        CU(cuMemcpyDtoDAsync((CUdeviceptr)r->recv, (CUdeviceptr)r->send, b->bytes, b->stream));
    CU(cuStreamSynchronize(b->stream));
}

static void reduce_large(const bench *b)
{
    all_reduce(b, b->bytes);
    CU(cuStreamSynchronize(b->stream));
}

static void enqueue_small(const bench *b)
{
    for (int i = 0; i < b->calls_in_a_row; i++)
        all_reduce(b, SMALL_BYTES);
}

static void replay(const bench *b)
{
    CU(cuGraphLaunch(b->graph, b->stream));
    CU(cuStreamSynchronize(b->stream));
}

static void compute(const bench *b)
{
    perf_busy_args args = {b->busy_rounds, (uint64_t)b->ranks->recv};
    void *parameters[] = {&args};
    CU(cuLaunchKernel(b->busy, b->busy_blocks, 1, 1, b->busy_threads, 1, 1, 0, b->compute_stream,
                      parameters, NULL));
    CU(cuStreamSynchronize(b->compute_stream));
}

static void compute_beside_reduce(const bench *b)
{
    all_reduce(b, b->bytes);
    compute(b);
}

/* Each repeat starts on an idle GPU, after one that does not count. */
static double median_us(const bench *b, void (*body)(const bench *))
{
    double times[MOST_REPEATS + 1];
    for (int i = 0; i <= b->repeats; i++) {
        CU(cuStreamSynchronize(b->stream));
        times[i] = -perf_seconds();
        body(b);
        times[i] += perf_seconds();
    }
    return 1e6 * perf_median(times + 1, b->repeats);
}

/* Every figure goes through this, which withholds it on a simulated GPU. */
static void print_row(const bench *b, int label, const double *figures, int count)
{
    printf("%7d", label);
    for (int i = 0; i < count; i++) {
        if (b->simulated)
            printf(" %14s", "-");
        else
            printf(" %14.2f", figures[i]);
    }
    printf("\n");
    fflush(stdout);
}

static double replayed_us(bench *b)
{
    CUgraph graph;
    CU(cuStreamBeginCapture(b->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    enqueue_small(b);
    CU(cuStreamEndCapture(b->stream, &graph));
    CU(cuGraphInstantiateWithFlags(&b->graph, graph, 0));
    const double us = median_us(b, replay) / b->calls_in_a_row;
    CU(cuGraphExecDestroy(b->graph));
    CU(cuGraphDestroy(graph));
    return us;
}

static void measure_alone(bench *b, int nranks)
{
    open_ranks(b, nranks, MOST_BLOCKS);
    const double copies = median_us(b, copy_each_input), large = median_us(b, reduce_large);
    check(b, b->bytes);
    const double enqueue = median_us(b, enqueue_small) / b->calls_in_a_row;
    check(b, SMALL_BYTES);
    const double replayed = replayed_us(b);
    check(b, SMALL_BYTES);
    close_ranks(b);

    const double copy_rate = (double)b->bytes * nranks / copies / 1e3;
    print_row(b, nranks, (double[]){copy_rate, large, 100 * copies / large, replayed, enqueue}, 5);
}

static void measure_overlap(bench *b, int nranks, int block_limit)
{
    open_ranks(b, nranks, block_limit);
    const double reduce = median_us(b, reduce_large);
    check(b, b->bytes);

    /* Long enough to cover the all-reduce. */
    double alone;
    for (b->busy_rounds = 16; (alone = median_us(b, compute)) < 2 * reduce && !b->simulated;)
        b->busy_rounds *= 2;
    const double beside = median_us(b, compute_beside_reduce);
    check(b, b->bytes);
    close_ranks(b);
    print_row(b, block_limit, (double[]){reduce, alone, beside, 100 * (beside - alone) / reduce},
              4);
}

static long long parse(const char *text, long long least, long long most)
{
    char *end;
    const long long value = strtoll(text, &end, 10);
    if (*end || value < least || value > most)
        PERF_REFUSE("\"%s\" is not a number from %lld to %lld; " USAGE, text, least, most);
    return value;
}

int main(int argc, char **argv)
{
    if (argc > 3)
        PERF_REFUSE(USAGE);
    bench b = {.bytes = argc > 1 ? parse(argv[1], SMALL_BYTES, 1LL << 36) / 16 * 16 : 256 << 20,
               .repeats = argc > 2 ? (int)parse(argv[2], 1, MOST_REPEATS) : 20};
    b.calls_in_a_row = b.repeats * CALLS_FOR_EACH_REPEAT;
    if (b.calls_in_a_row > MOST_CALLS_IN_A_ROW)
        b.calls_in_a_row = MOST_CALLS_IN_A_ROW;
    open_gpu(&b);

    printf("#\n# Float sums of %zu and of %d bytes on symmetric buffers; medians of %d.\n", b.bytes,
           SMALL_BYTES, b.repeats);
    printf("# The goals with %d ranks are %d%% of the copy rate at 256 MiB, and %d us in a graph.\n"
           "# On 8 H100s, which all_reduce_perf times, they are under %d us, and %d GB/s of bus "
           "bandwidth.\n",
           MOST_RANKS, GOAL_PERCENT, GOAL_US, GOAL_US, GOAL_H100_GB_PER_S);
    printf("#%6s %14s %14s %14s %14s %14s\n", "ranks", "copy GB/s", "large us", "% of limit",
           "in graph us", "enqueue us");
    for (int nranks = 2; nranks <= MOST_RANKS; nranks *= 2)
        measure_alone(&b, nranks);

    for (int nranks = 2; nranks <= MOST_RANKS; nranks *= 2) {
        printf(
            "#\n# %d ranks' large sum beside a compute kernel, by each rank's limit on blocks.\n",
            nranks);
        printf("#%6s %14s %14s %14s %14s\n", "blocks", "sum us", "compute us", "beside us",
               "% of GPU lost");
        for (int limit = 2; limit * nranks <= MOST_BLOCKS; limit *= 2)
            measure_overlap(&b, nranks, limit);
    }
    return 0;
}
