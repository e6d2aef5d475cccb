/* One thread, and the ranks that it drives. */
#ifndef PERF_WORKER_H
#define PERF_WORKER_H

#include "gpu.h"
#include "job.h"

typedef struct {
    int rank;
    int device; /* or RLX_DEVICE_NONE */
    rlxComm_t comm;
    const perf_gpu *gpu; /* NULL on host memory */
    struct {
        void *memory, *registration;
    } buffers[2];
} perf_rank;
enum { PERF_SEND, PERF_RECV };

typedef struct {
    const perf_collective *collective;
    const perf_options *options;
    perf_member member;
    int nranks; /* in the whole job */
    int count;  /* in this thread */
    perf_rank *ranks;
    perf_call *calls;    /* the current test's, for each rank; then as many plain ones */
    double init_seconds; /* from before the ID is made until the last rank has joined */
    int ngpus;           /* 0 on host memory; 1 with --share-gpu; else one for each rank */
    perf_gpu *gpus;
    perf_graph *graphs;
    void *staging; /* host memory through which device buffers are filled and checked */
} perf_worker;

/* All threads of the job call each of these together. */
perf_worker perf_worker_open(const perf_collective *collective, const perf_options *options,
                             perf_member member);
void perf_worker_close(perf_worker *w);

#endif
