#include "measure.h"

#include "nccl_ranks.h"
#include "run.h"

#include <math.h>

/* Long against the clock's cost and the skew after a barrier; short against a time slice. */
static const double MEASURABLE_SECONDS = 1e-3;
/* Long enough for the scheduler to have given each rank a core. */
static const double SETTLING_SECONDS = 20e-3;
enum { LEAST_ITERS_IN_A_ROUND = 3 };

static double reported(const perf_worker *w, perf_summary seconds)
{
    const double by_average[] = {[PERF_RANK0] = seconds.first,
                                 [PERF_MEAN] = seconds.sum / w->member.count,
                                 [PERF_MIN] = seconds.min,
                                 [PERF_MAX] = seconds.max};
    return 1e6 * by_average[w->options->average];
}

/* Runs more and more iterations until they last `seconds`. Returns the last run's times, and its
 * count in `iters`. All threads see the same times, so they stop together. */
static perf_summary run_for(const perf_worker *w, perf_library library, double seconds, int *iters)
{
    for (;;) {
        const perf_summary call = perf_run_timed(w, library, *iters);
        const double each = fmax(call.max * w->options->agg_iters, 1e-9);
        /* A graph is to be as long as the user thinks it is. */
        if (each * *iters >= seconds || w->options->graph_launches)
            return call;
        *iters = (int)ceil(1.5 * seconds / each);
    }
}

static void begin(perf_worker *w, const perf_test *test, bool in_place)
{
    perf_test_begin(w, test, in_place);
    perf_test_prepare(w, test, PERF_RLX, 0);
    if (w->nccl_ranks && perf_nccl_has_own_buffers(w->options))
        perf_test_prepare(w, test, PERF_NCCL, 0);
}

void perf_measure_warm_up(perf_worker *w, perf_test test)
{
    const perf_options *o = w->options;
    const size_t sizes[] = {o->max_bytes, o->min_bytes};

    for (int i = 0; i < 2 && o->warmup_iters; i++) {
        perf_test_resize(&test, w, sizes[i]);
        begin(w, &test, false);
        run_for(w, PERF_RLX, SETTLING_SECONDS, &(int){1});
        if (w->nccl_ranks)
            run_for(w, PERF_NCCL, SETTLING_SECONDS, &(int){1});
        perf_test_end(w, &test);
    }
}

static void time_alone(const perf_worker *w, perf_timing *t)
{
    const perf_options *o = w->options;

    t->iters = o->iters ? o->iters : PERF_DEFAULT_ITERS;
    t->microseconds =
        reported(w, run_for(w, PERF_RLX, o->iters ? 0 : MEASURABLE_SECONDS, &t->iters));
}

/* The libraries take turns, so that whatever else the machine is doing falls on both. */
static void time_in_turns(const perf_worker *w, perf_timing *t)
{
    const perf_options *o = w->options;
    double times[2][PERF_COMPARE_ROUNDS];

    if (o->warmup_iters)
        perf_run_timed(w, o->rival, o->warmup_iters);
    t->iters = o->iters ? o->iters : LEAST_ITERS_IN_A_ROUND;
    /* One interruption can make a few calls seem to last long enough; two in a row are rare. */
    run_for(w, PERF_RLX, MEASURABLE_SECONDS, &t->iters);
    run_for(w, PERF_RLX, MEASURABLE_SECONDS, &t->iters);
    for (int round = 0; round < PERF_COMPARE_ROUNDS; round++) {
        for (int turn = 0; turn < 2; turn++) {
            const perf_library library = turn ? o->rival : PERF_RLX;
            perf_run_once(w, library); /* neither pays for the caches that the other left */
            times[turn][round] = reported(w, perf_run_timed(w, library, t->iters));
        }
    }
    t->microseconds = perf_median(times[0], PERF_COMPARE_ROUNDS);
    t->rival_microseconds = perf_median(times[1], PERF_COMPARE_ROUNDS);
}

static long long check(const perf_worker *w, const perf_test *test, perf_library library)
{
    size_t wrong = 0;

    if (w->options->checks == 0)
        return -1;
    for (int i = 0; i < w->options->checks; i++) {
        const uint64_t seed = (uint64_t)i + 1; /* the timed calls have 0 */
        perf_test_prepare(w, test, library, seed);
        perf_run_once(w, library);
        wrong += perf_test_count_wrong(w, test, library, seed);
    }
    return (long long)perf_job_summarize(&w->member, (double)wrong).sum;
}

static perf_timing measure(perf_worker *w, const perf_test *test, bool in_place, bool checked)
{
    const perf_options *o = w->options;
    const int laps = w->collective->bus_laps;
    perf_timing t = {.wrong = -1, .rival_wrong = -1};

    begin(w, test, in_place);
    if (o->warmup_iters && !o->graph_launches)
        perf_run_timed(w, PERF_RLX, o->warmup_iters);
    if (o->rival)
        time_in_turns(w, &t);
    else
        time_alone(w, &t);
    if (checked)
        t.wrong = check(w, test, PERF_RLX);
    if (checked && (o->rival == PERF_NCCL ||
                    (o->rival == PERF_MPI && !(in_place && w->collective->mpi_in_place_differs))))
        t.rival_wrong = check(w, test, o->rival);
    perf_test_end(w, test);

    t.microseconds = fmax(t.microseconds, 1e-6); /* a coarse clock may not have ticked */
    t.algbw = (double)test->bytes / t.microseconds / 1e3;
    t.busbw = laps ? t.algbw * laps * (w->nranks - 1) / w->nranks : t.algbw;
    return t;
}

perf_row perf_measure(perf_worker *w, const perf_test *test)
{
    const bool has_in_place = !w->collective->no_in_place;
    perf_row row = {.test = *test};

    row.out_of_place = measure(w, test, false, true);
    /* Programs that read nccl-tests' table expect numbers in both halves. */
    row.in_place = w->options->out_of_place_only ? row.out_of_place
                                                 : measure(w, test, has_in_place, has_in_place);
    if (w->options->out_of_place_only)
        row.in_place.wrong = row.in_place.rival_wrong = -1;
    return row;
}
