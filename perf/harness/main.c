/* The sweep over types, operators, roots and sizes, in every thread of every process. */
#include "baselines.h"
#include "compare.h"
#include "fail.h"
#include "json.h"
#include "table.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct {
    pthread_t handle;
    const perf_collective *collective;
    const perf_options *options;
    perf_member member;
    long long wrong;
} thread;

static bool is_reporter(const perf_worker *w) { return w->member.index == 0; }

static void restart_deadline(const perf_member *me, int seconds)
{
    if (me->thread == 0)
        perf_set_deadline(seconds);
}

static const char *show_plan(const perf_worker *w, const perf_test *test)
{
    rlxComm_t comm = w->ranks[0].comm;
    const char *kernel = NULL;
    const rlxMemKind_t kind = w->ngpus ? rlxMemDevice : rlxMemHost;
    rlxPlan_t plan = {.size = sizeof plan};

    if (!w->options->show_plan || w->collective->plan == rlxMaxCollective)
        return NULL;
    perf_require(rlxCommGetPlan(comm, w->collective->plan, test->bytes, kind, &plan), comm);
    if (w->ngpus)
        perf_require(rlxCommGetKernelName(comm, w->collective->plan, test->bytes, test->type->type,
                                          test->op ? test->op->op : rlxSum, w->options->symmetric,
                                          &kernel),
                     comm);
    perf_table_plan(w, test->bytes, &plan, kernel);
    return plan.algorithm;
}

static void sweep_sizes(perf_worker *w, perf_test test, perf_results *results)
{
    const perf_options *o = w->options;

    for (size_t size = o->min_bytes; size <= o->max_bytes; size = perf_options_next_size(o, size)) {
        restart_deadline(&w->member, o->timeout);
        perf_test_resize(&test, w, size);
        perf_row row = perf_measure(w, &test);
        if (is_reporter(w)) {
            row.algorithm = show_plan(w, &test);
            perf_table_row(&row);
            perf_results_add(results, &row);
        }
    }
}

/* A type that -d names is left for NCCL to refuse, in its own words. `op` may be NULL. */
static bool rival_has(const perf_worker *w, const perf_type *type, const perf_op *op)
{
    const bool fp8 = type->precision && type->bytes == 1;

    if (w->options->rival == PERF_NCCL)
        return !(op && op->integers_only) && (!fp8 || w->nccl_has_fp8 || w->options->type);
    return w->options->rival != PERF_MPI || perf_compare_can(type, op);
}

/* Lists the types and operators that were asked for and that go together. Returns how many. */
static int list_tests(const perf_worker *w, perf_test tests[static PERF_TYPES * PERF_OPS])
{
    const perf_options *o = w->options;
    const bool reduces = w->collective->reduces;
    int count = 0;

    for (const perf_type *type = perf_types; type < perf_types + PERF_TYPES; type++) {
        for (int i = 0; i < (reduces ? PERF_OPS : 1); i++) {
            const perf_op *op = reduces ? &perf_ops[i] : NULL;
            const bool asked = (!o->type || o->type == type) && (!op || !o->op || o->op == op);
            const bool legal = !op || !op->integers_only || !type->precision;
            if (asked && legal && rival_has(w, type, op))
                tests[count++] = (perf_test){.type = type, .op = op};
        }
    }
    return count;
}

static void sweep(perf_worker *w, perf_results *results)
{
    const perf_options *o = w->options;
    const bool rooted = perf_is_rooted(w->collective), every_root = o->root == PERF_EVERY_ROOT;
    const int first_root = !rooted ? -1 : every_root ? 0 : o->root;
    const int last_root = rooted && every_root ? w->nranks - 1 : first_root;
    perf_test tests[PERF_TYPES * PERF_OPS] = {{0}};
    const int count = list_tests(w, tests);

    tests[0].root = first_root;
    perf_measure_warm_up(w, tests[0]);
    for (long long cycle = 0; cycle < o->cycles || o->cycles == 0; cycle++)
        for (perf_test *test = tests; test < tests + count; test++)
            for (test->root = first_root; test->root <= last_root; test->root++)
                sweep_sizes(w, *test, results);
}

static void *run_thread(void *argument)
{
    thread *t = argument;
    const char *json_path = t->member.index == 0 ? t->options->json_path : NULL;
    FILE *json = json_path ? perf_json_open(json_path) : NULL;

    restart_deadline(&t->member, t->options->timeout);
    perf_worker w = perf_worker_open(t->collective, t->options, t->member);
    perf_results results = perf_results_open(&w);
    if (is_reporter(&w))
        perf_table_header(&results);
    sweep(&w, &results);

    restart_deadline(&t->member, t->options->timeout);
    if (is_reporter(&w))
        perf_table_footer(&results);
    if (json)
        perf_json_write(json, &results);
    t->wrong = perf_results_wrong(&results);
    perf_results_close(&results);
    perf_worker_close(&w);
    restart_deadline(&t->member, 0);
    return NULL;
}

int perf_main(const perf_collective *collective, int argc, char **argv)
{
    const perf_options options = perf_options_parse(collective, argc, argv);
    if (options.rival == PERF_BARE || options.rival == PERF_PIPES)
        perf_baseline_open(&options, collective);
    perf_job job = perf_job_start(&options);
    thread *threads = perf_calloc(job.threads, sizeof *threads);

    if (options.rival == PERF_NCCL)
        perf_nccl_load();
    for (int i = 0; i < job.threads; i++) {
        threads[i] = (thread){
            .collective = collective, .options = &options, .member = perf_job_member(&job, i)};
        if (i > 0 && pthread_create(&threads[i].handle, NULL, run_thread, &threads[i]) != 0)
            PERF_FAIL("cannot start thread %d", i);
    }
    run_thread(&threads[0]);
    for (int i = 1; i < job.threads; i++)
        pthread_join(threads[i].handle, NULL);

    const long long wrong = threads[0].wrong;
    free(threads);
    perf_job_end(&job);
    if (wrong)
        PERF_FAIL("%lld elements were wrong", wrong);
    return 0;
}
