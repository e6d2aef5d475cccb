#include "base/clock.h"
#include "base/thread.h"
#include "host/cpu/engine.h"

#define TICK 200e-6

static bool is_needed(rlx_engine *engine)
{
    return atomic_load(&engine->background.callers) == 0 && atomic_load(&engine->nbusy) > 0;
}

static void poll_while_needed(rlx_engine *engine)
{
    rlx_waiter waiter = rlx_engine_waiter(engine, true);
    waiter.spins = 0; /* it shares its CPU with the application */
    while (is_needed(engine))
        rlx_engine_pause(&waiter, rlx_engine_poll(engine), INFINITY);
    rlx_waiter_reset(&waiter);
}

/* The second store and the next look at `callers` pair with rlx_background_leave(), in reverse. */
static void sleep_for_a_tick(rlx_background *b)
{
    const struct timespec until = rlx_timespec(rlx_real_time() + TICK);
    atomic_store(&b->is_ticking, true);
    pthread_cond_clockwait(&b->changed, &b->lock, CLOCK_MONOTONIC, &until);
    atomic_store(&b->is_ticking, false);
}

static void *run(void *arg)
{
    rlx_engine *engine = arg;
    rlx_background *b = &engine->background;

    pthread_mutex_lock(&b->lock);
    while (!b->closing) {
        if (!is_needed(engine)) {
            if (atomic_exchange(&b->was_spared, false))
                sleep_for_a_tick(b);
            else
                pthread_cond_wait(&b->changed, &b->lock);
            continue;
        }
        pthread_mutex_unlock(&b->lock);
        poll_while_needed(engine);
        pthread_mutex_lock(&b->lock);
    }
    pthread_mutex_unlock(&b->lock);
    return NULL;
}

rlxResult_t rlx_background_start(rlx_engine *engine)
{
    rlx_background *b = &engine->background;
    pthread_mutex_lock(&b->lock);
    const rlxResult_t result =
        b->started ? rlxSuccess : rlx_thread_start(&b->thread, "rlx-progress", run, engine);
    if (result == rlxSuccess && !b->started)
        rlx_thread_unbind(b->thread);
    b->started = result == rlxSuccess;
    pthread_mutex_unlock(&b->lock);
    return result;
}

void rlx_background_stop(rlx_engine *engine)
{
    rlx_background *b = &engine->background;
    if (!b->started)
        return;
    pthread_mutex_lock(&b->lock);
    b->closing = true;
    pthread_cond_signal(&b->changed);
    pthread_mutex_unlock(&b->lock);
    rlx_doorbell_wake(engine->doorbell);
    pthread_join(b->thread, NULL);
}

void rlx_background_enter(rlx_engine *engine) { atomic_fetch_add(&engine->background.callers, 1); }

void rlx_background_leave(rlx_engine *engine, bool is_urgent)
{
    rlx_background *b = &engine->background;
    is_urgent = rlx_engine_count_busy(engine) &&
                (is_urgent || atomic_load_explicit(&b->is_urgent, memory_order_relaxed));
    atomic_store_explicit(&b->is_urgent, is_urgent, memory_order_relaxed);
    atomic_fetch_sub(&b->callers, 1);
    if (!is_needed(engine))
        return;
    if (!is_urgent) {
        atomic_store_explicit(&b->was_spared, true, memory_order_relaxed);
        if (atomic_load(&b->is_ticking))
            return;
    }
    pthread_mutex_lock(&b->lock);
    pthread_cond_signal(&b->changed);
    pthread_mutex_unlock(&b->lock);
    rlx_doorbell_ring(engine->doorbell); /* it may be asleep over older tasks */
}
