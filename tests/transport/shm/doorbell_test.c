/* When a doorbell wakes its sleepers, and when a waiter stops yielding. */
#include "base/clock.h"
#include "support/process.h"
#include "support/runner.h"
#include "transport/shm/doorbell.h"

#include <sched.h>

/* The waiter is then where it would poll once more and sleep. */
static rlx_waiter about_to_sleep(rlx_doorbell *doorbell, const _Atomic rlx_ringers *missing)
{
    rlx_waiter waiter = {doorbell, .sleeps_at_once = true, .longest_nap = 1, .missing = missing};
    rlx_waiter_idle(&waiter, INFINITY);
    return waiter;
}

TEST(a_sleeper_is_woken_once_by_the_last_rank_that_it_awaits)
{
    rlx_doorbell doorbell = {0};
    const _Atomic rlx_ringers missing = rlx_ringer(1) | rlx_ringer(5);
    about_to_sleep(&doorbell, &missing);
    rlx_doorbell_ring_from(&doorbell, rlx_ringer(5), NULL);
    rlx_doorbell_ring_from(&doorbell, rlx_ringer(2), NULL);
    rlx_doorbell_ring_from(&doorbell, rlx_ringer(100), NULL);
    CHECK(doorbell.rings == 0);
    rlx_doorbell_ring_from(&doorbell, rlx_ringer(1), NULL);
    rlx_doorbell_ring_from(&doorbell, rlx_ringer(1), NULL);
    CHECK(doorbell.rings == 1);

    about_to_sleep(&doorbell, &missing);
    rlx_doorbell_ring(&doorbell);
    CHECK(doorbell.rings == 2);
}

TEST(a_sleeper_that_awaits_a_rank_without_a_bit_is_woken_by_any)
{
    rlx_doorbell doorbell = {0};
    const _Atomic rlx_ringers missing = rlx_ringer(1) | rlx_ringer(100);
    about_to_sleep(&doorbell, &missing);
    rlx_doorbell_ring_from(&doorbell, rlx_ringer(100), NULL);
    CHECK(doorbell.rings == 1);
}

TEST(doorbells_that_share_a_futex_are_woken_together)
{
    rlx_doorbell doorbells[3] = {0};
    rlx_wakes wakes = {0};
    for (unsigned i = 0; i < 3; i++) {
        rlx_doorbell_share_futex(&doorbells[i], doorbells, i);
        if (i != 1)
            about_to_sleep(&doorbells[i], NULL);
        rlx_doorbell_ring_from(&doorbells[i], rlx_ringer(7), &wakes);
    }
    CHECK(wakes.bits == 5 && doorbells->rings == 0);
    rlx_wakes_deliver(&wakes);
    CHECK(wakes.bits == 0 && doorbells->rings == 1);
}

/* A waiter that yields comes to sleep only after a millisecond, and so never in its first turn. */
TEST(a_waiter_beside_a_busy_process_sleeps_without_yielding)
{
    rlx_doorbell doorbell = {0};
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
    const pid_t busy = spawn();
    if (busy == 0)
        for (;;)
            rlx_cpu_relax();

    bool sleeps = false;
    for (const double end = rlx_real_time() + 20; !sleeps && rlx_real_time() < end;) {
        rlx_waiter waiter = {&doorbell, .longest_nap = 1};
        rlx_waiter_idle(&waiter, INFINITY);
        sleeps = waiter.nap != 0;
        rlx_waiter_reset(&waiter);
    }
    kill(busy, SIGKILL);
    reap(busy);
    CHECK(sleeps);
}
