#include "transport/shm/doorbell.h"

#include "base/error.h"
#include "transport/socket/address.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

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

void rlx_doorbell_share_futex(rlx_doorbell *doorbell, const rlx_doorbell *first, unsigned number)
{
    doorbell->futex_distance = (const char *)doorbell - (const char *)first;
    doorbell->futex_bit = number;
}

void rlx_wakes_deliver(rlx_wakes *wakes)
{
    atomic_fetch_add(wakes->futex, 1);
    syscall(SYS_futex, wakes->futex, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, wakes->bits);
    wakes->bits = 0;
}

static void add_wake(rlx_wakes *wakes, rlx_doorbell *doorbell)
{
    const uint64_t name = atomic_load(&doorbell->socket);
    if (name)
        wake_socket(name);
    if (wakes->bits && wakes->futex != rlx_doorbell_futex(doorbell))
        rlx_wakes_deliver(wakes);
    atomic_store_explicit(&doorbell->waker_cpu, sched_getcpu(), memory_order_relaxed);
    wakes->futex = rlx_doorbell_futex(doorbell);
    wakes->bits |= 1U << doorbell->futex_bit;
}

void rlx_doorbell_wake(rlx_doorbell *doorbell)
{
    rlx_wakes wakes = {0};
    add_wake(&wakes, doorbell);
    rlx_wakes_deliver(&wakes);
}

/* The first operation is a fence, and pairs with the exchange in rlx_waiter_idle(). */
void rlx_doorbell_tell_sleepers(rlx_doorbell *doorbell, rlx_ringers from, rlx_wakes *later)
{
    const rlx_ringers before = atomic_fetch_and(&doorbell->awaited, ~(from | RLX_ANYONE));
    if (!before || before & ~(from | RLX_ANYONE))
        return;
    if (later)
        add_wake(later, doorbell);
    else
        rlx_doorbell_wake(doorbell);
}
