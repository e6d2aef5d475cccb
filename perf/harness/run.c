#include "run.h"

#include "baselines.h"
#include "fail.h"

#include <string.h>

typedef struct {
    perf_library library;
    int iters, calls_per_iter, graph_launches;
    bool timed; /* so its results are not checked */
} workload;

/* As after a computation, each input is then dirty in its own rank's cache and in no other. The
 * bytes make a normal number of every type. */
static void rewrite_inputs(const perf_worker *w, const perf_call *by_rank)
{
    for (int i = 0; i < w->count; i++)
        memset(by_rank[i].send, 0x3c, by_rank[i].input_bytes);
}

static void post_group(const perf_worker *w, const perf_call *by_rank, int calls)
{
    const perf_api *api = by_rank->api;

    perf_api_require(api, api->GroupStart(), NULL);
    for (int n = 0; n < calls; n++)
        for (int i = 0; i < w->count; i++)
            perf_api_require(api, w->collective->run(&by_rank[i]), by_rank[i].comm);
    perf_api_require(api, api->GroupEnd(), NULL);
}

static void wait_for_gpus(const perf_worker *w)
{
    for (int i = 0; i < w->ngpus; i++)
        perf_gpu_wait(&w->gpus[i]);
}

/* The timed loop. A small call takes a few hundred cycles, so all else is decided beforehand. */
static void post(const perf_worker *w, workload load)
{
    const perf_collective *c = w->collective;
    const perf_call *call = perf_worker_calls(w, load.library);
    int (*const foreign[PERF_LIBRARIES])(const perf_call *) = {[PERF_MPI] = c->run_mpi,
                                                               [PERF_BARE] = perf_bare_all_reduce,
                                                               [PERF_PIPES] =
                                                                   perf_pipes_all_reduce};
    const bool grouped = load.calls_per_iter > 1 || w->count > 1;
    const int blocking = w->options->blocking;
    const bool rewrite = load.timed && w->options->rewrite;

    for (int iter = 0; iter < load.iters; iter++) {
        if (rewrite)
            rewrite_inputs(w, call);
        if (foreign[load.library]) {
            for (int n = 0; n < load.calls_per_iter; n++)
                foreign[load.library](call); /* it ends the job on an error */
        } else if (grouped) {
            post_group(w, call, load.calls_per_iter);
        } else {
            perf_api_require(call->api, c->run(call), call->comm);
        }
        if (blocking == PERF_NO_WAIT)
            continue;
        wait_for_gpus(w);
        if (blocking != PERF_WAIT_ALONE)
            perf_job_barrier(&w->member);
    }
}

static void replay(const perf_worker *w, int launches)
{
    for (int n = 0; n < launches; n++)
        for (int i = 0; i < w->ngpus; i++)
            perf_gpu_launch(&w->gpus[i], w->graphs[i]);
}

static void capture(const perf_worker *w, workload load)
{
    for (int i = 0; i < w->ngpus; i++)
        perf_gpu_begin_capture(&w->gpus[i]);
    post(w, load);
    for (int i = 0; i < w->ngpus; i++)
        w->graphs[i] = perf_gpu_end_capture(&w->gpus[i]);
}

/* A stream moves on after a failure, so its being idle proves nothing. */
static void require_health(const perf_worker *w, const perf_call *by_rank)
{
    for (const perf_call *c = by_rank; c < by_rank + w->count; c++) {
        rlxResult_t error = rlxSuccess;
        perf_api_require(c->api, c->api->CommGetAsyncError(c->comm, &error), c->comm);
        perf_api_require(c->api, error, c->comm);
    }
}

/* The barriers also keep copies and graph building, which may wait for every kernel on their GPU,
 * away from a kernel that waits for this thread's. */
static double run(const perf_worker *w, workload load, bool warm_graph)
{
    if (load.graph_launches)
        capture(w, load);
    perf_job_barrier(&w->member);
    if (load.graph_launches && warm_graph) { /* the first launch uploads the graph */
        replay(w, 1);
        wait_for_gpus(w);
    }
    perf_job_barrier(&w->member); /* whoever slept in the first barrier is awake for this one */

    const double start = perf_seconds();
    if (load.graph_launches)
        replay(w, load.graph_launches);
    else
        post(w, load);
    wait_for_gpus(w);
    const double seconds = perf_seconds() - start;

    require_health(w, perf_worker_calls(w, load.library));
    perf_job_barrier(&w->member);
    for (int i = 0; load.graph_launches && i < w->ngpus; i++)
        perf_gpu_destroy_graph(&w->gpus[i], w->graphs[i]);
    return seconds;
}

perf_summary perf_run_timed(const perf_worker *w, perf_library library, int iters)
{
    const perf_options *o = w->options;
    const double seconds = run(w, (workload){library, iters, o->agg_iters, o->graph_launches, true},
                               o->warmup_iters > 0);
    const double calls = (double)iters * o->agg_iters * (o->graph_launches ? o->graph_launches : 1);

    return perf_job_summarize(&w->member, seconds / calls);
}

void perf_run_once(const perf_worker *w, perf_library library)
{
    run(w, (workload){library, 1, 1, w->options->graph_launches > 0, false}, false);
}
