#include "transport/bell.h"

#include "base/clock.h"

#include <limits.h>
#include <linux/futex.h>
#include <math.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Longer than a peer takes over any one slot, so a running transfer never sleeps. */
#define YIELD_SECONDS 1e-3
#define FIRST_NAP 100e-6

void rlx_bell_wake(rlx_bell *bell)
{
    atomic_fetch_add(&bell->rings, 1);
    syscall(SYS_futex, &bell->rings, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void rlx_waiter_idle(rlx_waiter *waiter, double deadline)
{
    if (waiter->turns < waiter->spins) {
        waiter->turns++;
        rlx_cpu_relax();
        return;
    }

    const double now = rlx_now();
    if (waiter->yielding_since == 0)
        waiter->yielding_since = now;
    if (now - waiter->yielding_since < YIELD_SECONDS) {
        sched_yield();
        return;
    }

    /* The caller looks once more between reading `rings` and sleeping on it. */
    if (waiter->nap == 0) {
        atomic_fetch_add(&waiter->bell->sleepers, 1);
        waiter->nap = FIRST_NAP;
    } else {
        const struct timespec nap = rlx_timespec(fmax(0, fmin(waiter->nap, deadline - now)));
        syscall(SYS_futex, &waiter->bell->rings, FUTEX_WAIT, waiter->rings, &nap, NULL, 0);
        waiter->nap = fmin(2 * waiter->nap, waiter->longest_nap);
    }
    waiter->rings = atomic_load(&waiter->bell->rings);
}

void rlx_waiter_reset(rlx_waiter *waiter)
{
    if (waiter->nap != 0)
        atomic_fetch_sub(&waiter->bell->sleepers, 1);
    waiter->turns = 0;
    waiter->yielding_since = waiter->nap = 0;
}
