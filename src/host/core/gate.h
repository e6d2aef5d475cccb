/* The gate counts the threads that are inside a communicator, so that an abort or a destroy can
 * refuse new callers and free the parts once the last has left. Every public call passes it, on any
 * thread, and it takes no lock. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

/* The low bits are the reasons to let no more callers in, and the count lies above them. */
enum {
    RLX_GATE_ABORTED = 1,
    RLX_GATE_CLOSING = 2,
    RLX_GATE_INHERITED = 4, /* this process is a rank's forked child */
    RLX_GATE_SHUT = 7,
    RLX_GATE_CALLER = 8
};

typedef struct {
    atomic_uint word;
    atomic_bool has_uncounted; /* see rlx_gate_try_enter_uncounted() */
} rlx_gate;

/* Returns those of `reasons` for which the gate is shut. */
static inline unsigned rlx_gate_is(const rlx_gate *gate, unsigned reasons)
{
    return atomic_load(&gate->word) & reasons;
}

static inline void rlx_gate_shut(rlx_gate *gate, unsigned reason)
{
    atomic_fetch_or(&gate->word, reason);
}

/* Adds a caller or a reason, unless the gate is shut. A refused caller is never counted, so it
 * cannot keep the parts from being freed. */
static inline bool rlx_gate_try_add(rlx_gate *gate, unsigned what)
{
    unsigned word = atomic_load_explicit(&gate->word, memory_order_acquire);
    while (!(word & RLX_GATE_SHUT))
        if (atomic_compare_exchange_weak(&gate->word, &word, word + what))
            return true;
    return false;
}

static inline bool rlx_gate_try_enter(rlx_gate *gate)
{
    return rlx_gate_try_add(gate, RLX_GATE_CALLER);
}

/* A thread that is inside may enter once more, even if the gate has been shut since. */
static inline void rlx_gate_reenter(rlx_gate *gate)
{
    atomic_fetch_add(&gate->word, RLX_GATE_CALLER);
}

static inline void rlx_gate_leave(rlx_gate *gate)
{
    atomic_fetch_sub_explicit(&gate->word, RLX_GATE_CALLER, memory_order_release);
}

/* How a caller has passed. It has no entry of its own while its thread's open group is inside. */
typedef enum { RLX_ENTRY_NONE, RLX_ENTRY_COUNTED, RLX_ENTRY_UNCOUNTED } rlx_gate_entry;

static inline void rlx_gate_end_entry(rlx_gate *gate, rlx_gate_entry entry)
{
    if (entry == RLX_ENTRY_UNCOUNTED)
        atomic_store_explicit(&gate->has_uncounted, false, memory_order_release);
    else if (entry == RLX_ENTRY_COUNTED)
        rlx_gate_leave(gate);
}

/* One caller at a time may enter by a flag, with one locked instruction where the count takes two.
 * Those are most of what a small put costs. This sets the flag and then reads the word, and whoever
 * shuts the gate then reads the flag, so one of them sees the other. */
static inline bool rlx_gate_try_enter_uncounted(rlx_gate *gate)
{
    if (atomic_load_explicit(&gate->word, memory_order_relaxed) & RLX_GATE_SHUT ||
        atomic_load_explicit(&gate->has_uncounted, memory_order_relaxed) ||
        atomic_exchange(&gate->has_uncounted, true))
        return false;
    if (!rlx_gate_is(gate, RLX_GATE_SHUT))
        return true;
    rlx_gate_end_entry(gate, RLX_ENTRY_UNCOUNTED);
    return false;
}

/* The flag is read first, since an uncounted call may have its group counted before it leaves. */
static inline bool rlx_gate_has_callers(const rlx_gate *gate)
{
    return atomic_load(&gate->has_uncounted) || atomic_load(&gate->word) >= RLX_GATE_CALLER;
}
