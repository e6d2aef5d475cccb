/* How a thread waits for a peer: it spins, then yields, then sleeps until its rank's doorbell
 * rings. On a busy machine it leaves out the yields. Any thread of any process on the node may ring
 * a doorbell, with no lock. A waiter belongs to one thread. */
#pragma once

#include "base/util.h"

#include <rlx/rlx.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A set of local ranks. Those that have no bit of their own count as anyone. */
typedef uint64_t rlx_ringers;
#define RLX_ANYONE ((rlx_ringers)1 << 63)
static inline rlx_ringers rlx_ringer(int local_rank)
{
    return local_rank < 63 ? (rlx_ringers)1 << local_rank : RLX_ANYONE;
}

/* All zeros is a doorbell with a futex of its own. */
typedef struct {
    _Atomic uint32_t sleepers; /* their count, and a bit for a rank that sleeps in most waits */
    _Atomic uint32_t rings;
    _Atomic rlx_ringers awaited; /* a sleeper needs all of them, or anyone; 0 once it is woken */
    _Atomic uint64_t socket;     /* the name of a socket that wakes its sleepers too, or 0 */
    uint32_t futex_distance;     /* back to the doorbell whose `rings` it sleeps on */
    uint32_t futex_bit;
    atomic_int waker_cpu;
} rlx_doorbell;

/* So many doorbells can share a futex, and then be woken by one system call. Beside busy processes
 * that is twice as fast, since a waker loses its core to the first thread that it wakes. The owner
 * calls this before it waits. `first` is number 0, at a lower address in the same mapping. */
#define RLX_DOORBELLS_PER_FUTEX 32
void rlx_doorbell_share_futex(rlx_doorbell *doorbell, const rlx_doorbell *first, unsigned number);

static inline _Atomic uint32_t *rlx_doorbell_futex(rlx_doorbell *doorbell)
{
    return &((rlx_doorbell *)((char *)doorbell - doorbell->futex_distance))->rings;
}

/* A futex cannot be waited for together with a network, so such a rank's doorbell gets a socket. */
rlxResult_t rlx_doorbell_add_socket(rlx_doorbell *doorbell, int *fd);

/* Sleepers that are yet to be woken. It starts as all zeros. */
typedef struct {
    _Atomic uint32_t *futex;
    uint32_t bits;
} rlx_wakes;

void rlx_wakes_deliver(rlx_wakes *wakes);
void rlx_doorbell_wake(rlx_doorbell *doorbell);
void rlx_doorbell_tell_sleepers(rlx_doorbell *doorbell, rlx_ringers from, rlx_wakes *later);

/* Call after a store that the doorbell's rank may be waiting for. Unless `later` is NULL, the
 * caller then calls rlx_wakes_deliver() if that has any bits.
 *
 * There is no fence between that store and the load here, to keep one out of every message. So a
 * thread that has just said it will sleep can be missed; its first nap is short for that reason.
 * A rank that sleeps often stays among the sleepers, so that its peers always take a fence. */
static inline void rlx_doorbell_ring_from(rlx_doorbell *doorbell, rlx_ringers from,
                                          rlx_wakes *later)
{
    atomic_signal_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&doorbell->sleepers, memory_order_relaxed))
        rlx_doorbell_tell_sleepers(doorbell, from, later);
}

/* This wakes a sleeper whomever it awaits. */
static inline void rlx_doorbell_ring(rlx_doorbell *doorbell)
{
    rlx_doorbell_ring_from(doorbell, ~(rlx_ringers)0, NULL);
}

static inline void rlx_cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* On a busy machine, the scheduler may run two ranks on one CPU though there is one for each. This
 * thread's last waker ran on its own, so a spin would only hold that rank up. */
extern RLX_THREAD_LOCAL bool rlx_waker_shares_cpu;

static inline unsigned rlx_useful_spins(unsigned spins) { return rlx_waker_shares_cpu ? 0 : spins; }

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

    /* Optional. Each poll leaves there the ranks without all of which nothing can move. */
    const _Atomic rlx_ringers *missing;

    unsigned spun;
    double yielding_since;
    double nap; /* not 0 while it counts among the sleepers */
    uint32_t rings;
    rlx_ringers awaited;
} rlx_waiter;

/* Call each time a poll finds nothing to do. It does not sleep much past `deadline`. */
void rlx_waiter_idle(rlx_waiter *waiter, double deadline);

/* Call when a poll finds something, and when the wait is over. */
void rlx_waiter_reset(rlx_waiter *waiter);

/* Gives the program's threads something to do between polls, in all waits of this process.
 * `work(now)` returns whether more is likely to come soon, and the waiter then does not sleep. */
void rlx_waiter_set_side_work(bool (*work)(double now));
