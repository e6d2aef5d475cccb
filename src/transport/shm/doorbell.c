#include "transport/shm/doorbell.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/progress_callbacks.h"
#include "base/thread.h"
#include "transport/socket/address.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <math.h>
#include <poll.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Longer than a peer takes over any one slot, so a running transfer never sleeps. */
#define YIELD_SECONDS 1e-3
#define FIRST_NAP 100e-6

/* A shorter wait is part of any call, and is not worth another library's time. */
#define PROGRESS_SECONDS 50e-6

static int open_socket(void)
{
    return socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

rlxResult_t rlx_doorbell_add_socket(rlx_doorbell *doorbell, int *fd)
{
    uint64_t name;
    RLX_TRY(rlx_random(&name, sizeof name));
    const rlx_sockaddr at = rlx_local_sockaddr(name | 1);
    *fd = open_socket();
    if (*fd < 0 || bind(*fd, (const struct sockaddr *)&at.storage, at.bytes) != 0)
        return RLX_FAIL_ERRNO(errno, "cannot open a local socket");
    atomic_store(&doorbell->socket, name | 1);
    return rlxSuccess;
}

/* If this fails, the sleeper wakes when its nap ends. */
static void wake_socket(uint64_t name)
{
    const rlx_sockaddr to = rlx_local_sockaddr(name);
    const int fd = open_socket();
    if (fd < 0)
        return;
    sendto(fd, "", 1, MSG_NOSIGNAL, (const struct sockaddr *)&to.storage, to.bytes);
    close(fd);
}

static void sleep_for(rlx_waiter *waiter, double seconds)
{
    const struct timespec nap = rlx_timespec(seconds);
    if (!waiter->arm) {
        syscall(SYS_futex, &waiter->doorbell->rings, FUTEX_WAIT, waiter->rings, &nap, NULL, 0);
        return;
    }
    struct pollfd fds[] = {{waiter->arm(waiter->user), POLLIN, 0}, {waiter->socket, POLLIN, 0}};
    if (fds->fd < 0 || waiter->rings != atomic_load(&waiter->doorbell->rings)) {
        sched_yield();
        return;
    }
    ppoll(fds, RLX_COUNT_OF(fds), &nap, NULL);
    for (char byte; fds[1].revents && recv(waiter->socket, &byte, 1, 0) > 0;)
        continue;
}

void rlx_doorbell_wake(rlx_doorbell *doorbell)
{
    atomic_fetch_add(&doorbell->rings, 1);
    syscall(SYS_futex, &doorbell->rings, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    const uint64_t name = atomic_load(&doorbell->socket);
    if (name)
        wake_socket(name);
}

static bool (*_Atomic side_work)(double now);

void rlx_waiter_set_side_work(bool (*work)(double now)) { side_work = work; }

static void stop_napping(rlx_waiter *waiter)
{
    if (waiter->nap != 0)
        atomic_fetch_sub(&waiter->doorbell->sleepers, 1);
    waiter->nap = 0;
}

void rlx_waiter_idle(rlx_waiter *waiter, double deadline)
{
    if (waiter->spun < waiter->spins) {
        waiter->spun++;
        rlx_cpu_relax();
        return;
    }

    const double now = rlx_now();
    if (waiter->yielding_since == 0)
        waiter->yielding_since = now;
    if (now - waiter->yielding_since > PROGRESS_SECONDS && rlx_progress_run())
        deadline = fmin(deadline, now + RLX_PROGRESS_NAP);
    bool (*const work)(double now) = rlx_thread_is_own ? NULL : side_work;
    if (work && work(now)) {
        stop_napping(waiter);
        if (!waiter->spins)
            sched_yield();
        return;
    }
    if (!waiter->sleeps_at_once && now - waiter->yielding_since < YIELD_SECONDS) {
        sched_yield();
        return;
    }

    /* The caller polls once more between reading `rings` and sleeping on it. */
    if (waiter->nap == 0) {
        atomic_fetch_add(&waiter->doorbell->sleepers, 1);
        waiter->nap = FIRST_NAP;
    } else {
        sleep_for(waiter, fmax(0, fmin(waiter->nap, deadline - now)));
        waiter->nap = fmin(2 * waiter->nap, waiter->longest_nap);
    }
    waiter->rings = atomic_load(&waiter->doorbell->rings);
}

void rlx_waiter_reset(rlx_waiter *waiter)
{
    stop_napping(waiter);
    waiter->spun = 0;
    waiter->yielding_since = 0;
}
