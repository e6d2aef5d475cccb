/* How a thread waits for a peer: it spins, then yields, then sleeps until its rank's doorbell
 * rings. Any thread of any process on the node may ring a doorbell, with no lock. A waiter belongs
 * to one thread. */
#pragma once

#include <rlx/rlx.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    _Atomic uint32_t sleepers, rings;
    _Atomic uint64_t socket; /* the name of a socket that wakes its sleepers too, or 0 */
} rlx_doorbell;

/* A futex cannot be waited for together with a network, so such a rank's doorbell gets a socket. */
rlxResult_t rlx_doorbell_add_socket(rlx_doorbell *doorbell, int *fd);

void rlx_doorbell_wake(rlx_doorbell *doorbell);

/* Call after a store that the doorbell's rank may be waiting for.
 *
 * There is no fence between that store and the load here, to keep one out of every message. So a
 * thread that has just said it will sleep can be missed; its first nap is short for that reason. */
static inline void rlx_doorbell_ring(rlx_doorbell *doorbell)
{
    atomic_signal_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&doorbell->sleepers, memory_order_relaxed))
        rlx_doorbell_wake(doorbell);
}

static inline void rlx_cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Set the fields before `spun`, and zero the rest. */
typedef struct {
    rlx_doorbell *doorbell;
    unsigned spins;      /* 0 where threads outnumber cores */
    bool sleeps_at_once; /* for a thread that shares its core: a yield would cost its time slice */
    double longest_nap;  /* bounds the delay for events that do not ring this doorbell */

    /* Optional. Returns a descriptor to sleep on beside `socket`, or -1 not to sleep. */
    int (*arm)(void *user);
    void *user;
    int socket;

    unsigned spun;
    double yielding_since;
    double nap; /* not 0 while it counts among the sleepers */
    uint32_t rings;
} rlx_waiter;

/* Call each time a poll finds nothing to do. It does not sleep much past `deadline`. */
void rlx_waiter_idle(rlx_waiter *waiter, double deadline);

/* Call when a poll finds something, and when the wait is over. */
void rlx_waiter_reset(rlx_waiter *waiter);

/* Gives the program's threads something to do between polls, in all waits of this process.
 * `work(now)` returns whether more is likely to come soon, and the waiter then does not sleep. */
void rlx_waiter_set_side_work(bool (*work)(double now));
