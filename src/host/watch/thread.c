/* The one thread that serves every watch of this process, for as long as there is one. */
#include "host/watch/state.h"

#include "base/clock.h"
#include "base/thread.h"
#include "transport/control/socket.h"

#include <math.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define DIAL_PERIOD 0.01

/* Taken first, by whoever may start or end the thread. */
static pthread_mutex_t shift_lock = PTHREAD_MUTEX_INITIALIZER;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t happened = PTHREAD_COND_INITIALIZER;
static RLX_THREAD_LOCAL int depth;

/* For the list of tended watches. Tending takes locks under which a communicator may fail, so it is
 * done without `lock`. */
static pthread_mutex_t tend_lock = PTHREAD_MUTEX_INITIALIZER;
static rlx_watch *tended;

static rlx_watch *watches;
static pthread_t thread;
static int waker = -1;
static RLX_VECTOR(struct pollfd) fds;

void rlx_watch_lock(void)
{
    if (depth++ == 0)
        pthread_mutex_lock(&lock);
}

void rlx_watch_unlock(void)
{
    if (--depth == 0)
        pthread_mutex_unlock(&lock);
}

void rlx_watch_pause(double seconds)
{
    const struct timespec until = rlx_timespec(rlx_now() + seconds);
    pthread_cond_clockwait(&happened, &lock, CLOCK_MONOTONIC, &until);
}

void rlx_watch_wake(void)
{
    if (waker >= 0)
        eventfd_write(waker, 1);
}

void rlx_watch_tend(rlx_watch *w, bool on)
{
    if (!w)
        return;
    pthread_mutex_lock(&tend_lock);
    rlx_watch **link = &tended;
    while (*link && *link != w)
        link = &(*link)->next_tended;
    if (on || *link)
        *link = on ? w : w->next_tended;
    pthread_mutex_unlock(&tend_lock);
}

static void tend_all(void)
{
    pthread_mutex_lock(&tend_lock);
    for (const rlx_watch *w = tended; w; w = w->next_tended) {
        rlx_engine_tend(&w->comm->engine);
        if (w->comm->gpu)
            rlx_gpu_tend(w->comm);
    }
    pthread_mutex_unlock(&tend_lock);
}

/* Returns the time between ticks, or 0 if there is no memory for the list. */
static double list_descriptors(void)
{
    double period = INFINITY;
    size_t needed = 1;
    for (const rlx_watch *w = watches; w; w = w->next)
        needed += 1 + w->overlay.wires.count;
    fds.count = 0;
    if (!RLX_RESERVE(fds, needed))
        return 0;
    fds.at[fds.count++] = (struct pollfd){waker, .events = POLLIN};
    for (rlx_watch *w = watches; w; w = w->next) {
        rlx_overlay_list(&w->overlay, fds.at, &fds.count);
        period = fmin(period, w->dialling ? fmin(w->period, DIAL_PERIOD) : w->period);
    }
    return period;
}

/* Notes are read before the tick, which would take unread ones for silence. */
static void serve(bool ticks)
{
    eventfd_t unused;
    if (fds.at->revents)
        eventfd_read(waker, &unused);
    for (rlx_watch *w = watches; w; w = w->next) {
        rlx_watch_read_clock(w);
        rlx_overlay_serve(&w->overlay, fds.at);
        if (ticks)
            rlx_watch_tick(w);
        rlx_watch_flush(w);
    }
    pthread_cond_broadcast(&happened);
}

static void *run(void *unused)
{
    double ticked = rlx_now();
    rlx_watch_lock();
    while (watches) {
        const double period = list_descriptors();
        if (period == 0) {
            rlx_watch_pause(0.1);
            continue;
        }
        rlx_watch_unlock();
        poll(fds.at, fds.count, rlx_milliseconds_until(ticked + period));
        const double now = rlx_now();
        const bool ticks = now >= ticked + period;
        if (ticks) {
            ticked = now;
            tend_all();
        }
        rlx_watch_lock();
        serve(ticks);
    }
    rlx_watch_unlock();
    return unused;
}

static void close_waker(void)
{
    if (waker >= 0)
        close(waker);
    waker = -1;
}

static void before_fork(void)
{
    pthread_mutex_lock(&shift_lock);
    rlx_watch_lock();
}

static void after_fork(void)
{
    rlx_watch_unlock();
    pthread_mutex_unlock(&shift_lock);
}

/* The child is no rank, and has no thread. It may make communicators of its own. */
static void in_child(void)
{
    for (; watches; watches = watches->next)
        atomic_fetch_or(&watches->comm->gate, RLX_GATE_INHERITED);
    close_waker();
    tended = NULL;
    tend_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    happened = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    after_fork();
}

static void prepare_for_forks(void) { pthread_atfork(before_fork, after_fork, in_child); }

static rlxResult_t start(void)
{
    waker = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (waker < 0)
        return RLX_FAIL_ERRNO(errno, "init needs one more descriptor (ulimit -n)");
    const rlxResult_t result = rlx_thread_start(&thread, "rlx-watch", run, NULL);
    if (result != rlxSuccess)
        close_waker();
    return result;
}

rlxResult_t rlx_watch_enlist(rlx_watch *w)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare_for_forks);

    pthread_mutex_lock(&shift_lock);
    rlx_watch_lock();
    const rlxResult_t result = watches ? rlxSuccess : start();
    if (result == rlxSuccess) {
        w->next = watches;
        w->listed = true;
        watches = w;
        rlx_watch_wake();
    }
    rlx_watch_unlock();
    pthread_mutex_unlock(&shift_lock);
    return result;
}

void rlx_watch_delist(rlx_watch *w)
{
    pthread_mutex_lock(&shift_lock);
    rlx_watch_lock();
    rlx_watch **link = &watches;
    while (*link != w)
        link = &(*link)->next;
    *link = w->next;
    const bool was_last = !watches;
    rlx_watch_wake(); /* a socket stays open while it is being polled */
    rlx_watch_unlock();

    if (was_last) {
        pthread_join(thread, NULL);
        close_waker();
        free(fds.at);
        fds.at = NULL;
        fds.room = 0;
    }
    pthread_mutex_unlock(&shift_lock);
}
