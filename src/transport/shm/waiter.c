/* The waiter of doorbell.h: when a thread spins, yields and sleeps. */
#include "base/clock.h"
#include "base/progress_callbacks.h"
#include "base/thread.h"
#include "transport/shm/doorbell.h"

#include <linux/futex.h>
#include <math.h>
#include <poll.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Longer than a peer takes over any one slot, so a running transfer never sleeps. */
#define YIELD_SECONDS 1e-3
#define FIRST_NAP 100e-6

/* A yield that takes this long has given a whole time slice to a thread that does not yield back,
 * or has met a container's CPU quota. A sleeper would have been woken ahead of such a thread, and
 * would have spared the quota. So if that recurs within RELAPSE_YIELDS, the thread pauses its
 * yields, for longer each time. */
#define SLOW_YIELD 1e-3
#define MOST_TURNS 16 /* of other ranks on the core, each with as much work as this one has had */
#define RELAPSE_YIELDS 200
#define FIRST_PAUSE 20e-3
#define LONGEST_PAUSE 2.0

#define PAUSED_SPIN_SECONDS 10e-6 /* as long as a running peer takes over a slot */
#define PAUSED_NAP 20e-3          /* longer than a tick of the kernel */
#define SLEEPS_OFTEN (1U << 31)

/* A shorter wait is part of any call, and is not worth another library's time. */
#define PROGRESS_SECONDS 50e-6

RLX_THREAD_LOCAL bool rlx_waker_shares_cpu;

static void sleep_for(rlx_waiter *waiter, double seconds)
{
    _Atomic uint32_t *futex = rlx_doorbell_futex(waiter->doorbell);
    if (!waiter->arm) {
        const struct timespec until = rlx_timespec(rlx_real_time() + seconds);
        syscall(SYS_futex, futex, FUTEX_WAIT_BITSET, waiter->rings, &until, NULL,
                1U << waiter->doorbell->futex_bit);
        return;
    }
    const struct timespec nap = rlx_timespec(seconds);
    struct pollfd fds[] = {{waiter->arm(waiter->user), POLLIN, 0}, {waiter->socket, POLLIN, 0}};
    if (fds->fd < 0 || waiter->rings != atomic_load(futex)) {
        sched_yield();
        return;
    }
    ppoll(fds, RLX_COUNT_OF(fds), &nap, NULL);
    for (char byte; fds[1].revents && recv(waiter->socket, &byte, 1, 0) > 0;)
        continue;
}

static bool (*_Atomic side_work)(double now);

void rlx_waiter_set_side_work(bool (*work)(double now)) { side_work = work; }

static RLX_THREAD_LOCAL double yields_again_at, pause_seconds;
static RLX_THREAD_LOCAL unsigned yields_on_probation;
/* When the thread last came back from a yield, and how long it has run from then to this wait. */
static RLX_THREAD_LOCAL double yielded_until, worked_seconds;

static void yield(double now)
{
    sched_yield();
    const double after = yielded_until = rlx_now();
    const bool is_relapse = yields_on_probation > 0;
    yields_on_probation -= is_relapse;
    if (after - now < fmax(SLOW_YIELD, MOST_TURNS * worked_seconds))
        return;
    yields_on_probation = RELAPSE_YIELDS;
    pause_seconds = is_relapse ? fmin(fmax(4 * pause_seconds, FIRST_PAUSE), LONGEST_PAUSE) : 0;
    yields_again_at = after + pause_seconds;
}

static void stop_napping(rlx_waiter *waiter)
{
    if (waiter->nap != 0)
        atomic_fetch_sub(&waiter->doorbell->sleepers, 1);
    waiter->nap = 0;
}

void rlx_waiter_idle(rlx_waiter *waiter, double deadline)
{
    const unsigned spins = rlx_useful_spins(waiter->spins);
    if (waiter->spun < spins) {
        waiter->spun++;
        rlx_cpu_relax();
        return;
    }

    const double now = rlx_now();
    if (waiter->yielding_since == 0) {
        waiter->yielding_since = now;
        worked_seconds = yielded_until < yields_again_at ? 0 : now - yielded_until;
    }
    if (now - waiter->yielding_since > PROGRESS_SECONDS && rlx_progress_run())
        deadline = fmin(deadline, now + RLX_PROGRESS_NAP);
    bool (*const work)(double now) = rlx_thread_is_own ? NULL : side_work;
    if (work && work(now)) {
        stop_napping(waiter);
        if (!waiter->spins)
            sched_yield();
        return;
    }
    const bool is_paused = now < yields_again_at;
    rlx_doorbell *doorbell = waiter->doorbell;
    if (is_paused && spins && now - waiter->yielding_since < PAUSED_SPIN_SECONDS)
        return;
    if (!waiter->sleeps_at_once && !is_paused && now - waiter->yielding_since < YIELD_SECONDS) {
        if (atomic_load_explicit(&doorbell->sleepers, memory_order_relaxed) & SLEEPS_OFTEN)
            atomic_fetch_and(&doorbell->sleepers, ~SLEEPS_OFTEN);
        rlx_waker_shares_cpu = false;
        yield(now);
        return;
    }

    /* The caller polls once more between saying whom it awaits and sleeping. A short nap needs a
     * timer of its own, which is slow in a virtual machine. */
    const rlx_ringers missing = waiter->missing ? atomic_load(waiter->missing) : 0,
                      awaited = missing && missing < RLX_ANYONE ? missing : RLX_ANYONE;
    if (waiter->nap == 0) {
        const bool is_heard = atomic_fetch_add(&doorbell->sleepers, 1) & SLEEPS_OFTEN;
        if (is_paused && !is_heard)
            atomic_fetch_or(&doorbell->sleepers, SLEEPS_OFTEN);
        waiter->nap = is_heard && is_paused ? fmin(PAUSED_NAP, waiter->longest_nap) : FIRST_NAP;
    } else if (awaited == waiter->awaited) {
        sleep_for(waiter, fmax(0, fmin(waiter->nap, deadline - now)));
        rlx_waker_shares_cpu = is_paused && atomic_load(&doorbell->waker_cpu) == sched_getcpu();
        waiter->nap = fmin(2 * waiter->nap, waiter->longest_nap);
    }
    waiter->rings = atomic_load(rlx_doorbell_futex(doorbell));
    atomic_exchange(&doorbell->awaited, waiter->awaited = awaited);
}

void rlx_waiter_reset(rlx_waiter *waiter)
{
    stop_napping(waiter);
    waiter->spun = 0;
    waiter->yielding_since = 0;
}
