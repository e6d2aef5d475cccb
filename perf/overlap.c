/* Shows how much of a non-blocking all-reduce on host memory hides behind a computation.
 *
 * Rank 0 starts the call, computes for four times as long as the call takes alone, and waits. The
 * other ranks only make the call. Start it with mpirun, and no flags. */
#include "harness/fail.h"
#include "harness/job.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROUNDS = 15, LEAST_BYTES = 1 << 20, MOST_BYTES = 16 << 20 };

typedef struct {
    rlxComm_t comm;
    int rank;
    float *data;
} member;

static void compute(long steps)
{
    volatile double value = 1;
    for (long i = 0; i < steps; i++)
        value = value * 0.5 + 1;
}

/* Returns the seconds that this rank takes. Without `bytes`, it makes no call. */
static double time_once(const member *m, size_t bytes, long steps)
{
    rlxWork_t work = NULL;
    perf_require(rlxBarrier(m->comm, RLX_STREAM_HOST), m->comm);
    const double start = perf_seconds();
    rlxGroupStart();
    if (bytes)
        rlxAllReduce(m->data, m->data, bytes / sizeof(float), rlxFloat32, rlxSum, m->comm,
                     RLX_STREAM_HOST);
    perf_require(m->rank == 0 && steps ? rlxGroupEndAsync(&work) : rlxGroupEnd(), m->comm);
    if (work) {
        compute(steps);
        perf_require(rlxWorkWait(work, INFINITY), m->comm);
        rlxWorkFree(work);
    }
    return perf_seconds() - start;
}

static void measure(const member *m, size_t bytes)
{
    enum { CALL, COMPUTATION, BOTH, KINDS, SAMPLE_STEPS = 1000000 };
    double times[KINDS][ROUNDS], median[KINDS];
    for (int round = 0; round < ROUNDS; round++)
        time_once(m, bytes, 0);
    const long steps =
        1 + (long)(4 * SAMPLE_STEPS * time_once(m, bytes, 0) / time_once(m, 0, SAMPLE_STEPS));
    for (int round = 0; round < ROUNDS; round++)
        for (int kind = 0; kind < KINDS; kind++)
            times[kind][round] =
                time_once(m, kind == COMPUTATION ? 0 : bytes, kind == CALL ? 0 : steps);
    for (int kind = 0; kind < KINDS; kind++)
        median[kind] = 1e6 * perf_median(times[kind], ROUNDS);
    if (m->rank == 0)
        printf("%12zu %12.0f %12.0f %12.0f %9.0f%%\n", bytes, median[CALL], median[COMPUTATION],
               median[BOTH], 100 * (1 - (median[BOTH] - median[COMPUTATION]) / median[CALL]));
}

int main(int argc, char **argv)
{
    rlxConfig_t config = RLX_CONFIG_INITIALIZER;
    member m = {.data = perf_calloc(MOST_BYTES, 1)};
    if (argc > 1)
        PERF_REFUSE("%s takes no flags: start it with mpirun -np 2", argv[0]);
    config.device = RLX_DEVICE_NONE;
    perf_require(rlxCommInitEnv(&m.comm, &config), NULL);
    perf_require(rlxCommUserRank(m.comm, &m.rank), m.comm);
    if (m.rank == 0)
        printf("# %10s %12s %12s %12s %10s\n", "size (B)", "call (us)", "compute (us)", "both (us)",
               "hidden");
    for (size_t bytes = LEAST_BYTES; bytes <= MOST_BYTES; bytes *= 4)
        measure(&m, bytes);
    perf_require(rlxCommDestroy(m.comm), NULL);
    free(m.data);
    return 0;
}
