#include "base/thread.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/progress_callbacks.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct {
    pthread_mutex_t start_lock; /* held until every thread exists */
    bool cancelled;
    void (*run)(void *item);
} thread_set;

typedef struct {
    pthread_t thread;
    thread_set *set;
    void *item;
} worker;

typedef struct {
    void *(*run)(void *);
    void *arg;
} thread_args;

RLX_THREAD_LOCAL bool rlx_thread_is_own;

static void *run_thread(void *arg)
{
    const thread_args args = *(thread_args *)arg;
    free(arg);
    rlx_thread_is_own = true;
    return args.run(args.arg);
}

rlxResult_t rlx_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *arg)
{
    thread_args *args = malloc(sizeof *args);
    if (!args)
        return RLX_NO_MEMORY("a thread");
    *args = (thread_args){run, arg};

    sigset_t blocked, before;
    sigfillset(&blocked);
    /* A blocked fault would kill the process without running its crash handler. */
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    const int errnum = pthread_create(thread, NULL, run_thread, args);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (errnum) {
        free(args);
        return RLX_FAIL_ERRNO(errnum, "cannot start the thread %s", name);
    }
    pthread_setname_np(*thread, name);
    return rlxSuccess;
}

void rlx_thread_unbind(pthread_t thread)
{
    cpu_set_t own, launcher;
    if (sched_getaffinity(0, sizeof own, &own) != 0 || CPU_COUNT(&own) > 1 ||
        sched_getaffinity(getppid(), sizeof launcher, &launcher) != 0)
        return;
    CPU_OR(&launcher, &launcher, &own);
    CPU_XOR(&launcher, &launcher, &own);
    if (CPU_COUNT(&launcher))
        pthread_setaffinity_np(thread, sizeof launcher, &launcher);
}

static void *run_worker(void *arg)
{
    const worker *w = arg;
    pthread_mutex_lock(&w->set->start_lock);
    pthread_mutex_unlock(&w->set->start_lock);
    if (!w->set->cancelled)
        w->set->run(w->item);
    return NULL;
}

static void join(pthread_t thread)
{
    while (pthread_tryjoin_np(thread, NULL) != 0) {
        if (!rlx_progress_run()) {
            pthread_join(thread, NULL);
            return;
        }
        rlx_sleep(RLX_PROGRESS_NAP);
    }
}

rlxResult_t rlx_thread_each(void (*run)(void *item), void *items, size_t count, size_t item_bytes)
{
    if (count <= 1) {
        if (count)
            run(items);
        return rlxSuccess;
    }
    worker *workers = calloc(count, sizeof *workers);
    if (!workers)
        return RLX_NO_MEMORY("threads");

    thread_set set = {.start_lock = PTHREAD_MUTEX_INITIALIZER, .run = run};
    rlxResult_t result = rlxSuccess;
    size_t started = 0;
    pthread_mutex_lock(&set.start_lock);
    for (; started < count; started++) {
        worker *w = &workers[started];
        *w = (worker){.set = &set, .item = (char *)items + started * item_bytes};
        result = rlx_thread_start(&w->thread, "rlx-group", run_worker, w);
        if (result != rlxSuccess)
            break;
    }
    set.cancelled = result != rlxSuccess;
    pthread_mutex_unlock(&set.start_lock);
    for (size_t i = 0; i < started; i++)
        join(workers[i].thread);
    free(workers);
    return result;
}
