/* A communicator: one rank's parts, each with its own state. Only this folder sees the struct.
 *
 * Public calls use these functions on the application's threads. A call that uses the parts does so
 * inside the gate, between rlx_comm_enter() and rlx_comm_leave(). */
#pragma once

#include "host/api/arguments.h"
#include "host/cpu/engine.h"
#include "host/gpu/gpu.h"
#include "host/rma/agent.h"
#include "host/tuning/tuning.h"
#include "host/watchdog/watchdog.h"

#define RLX_COMM_MAGIC 0x6d6d6f63786c72

enum { RLX_REAPING, RLX_REAPED, RLX_NO_REAPER };

/* Only the gate's uncounted caller adds to `uncounted`, so that takes no locked instruction. */
typedef struct {
    _Atomic uint64_t uncounted, others;
} rlx_byte_counter;

/* An operator from rlxRedOpCreatePreMulSum(). */
typedef struct {
    rlxRedOp_t handle;
    rlxDataType_t type;
    uint64_t scalar;
    bool is_address;
} rlx_premul;

/* Its parts are closed once the gate is shut and the callers have left. The struct itself lasts
 * until nothing refers to its core. */
struct rlxComm {
    _Atomic uint64_t magic;
    rlx_comm_core core;
    atomic_int reaping; /* after an abort */
    bool has_parent;    /* until init is over: errors then have the parent's rank numbers */
    atomic_bool suspended;
    rlx_watchdog *watchdog;     /* NULL with one rank */
    rlx_gpu_path *gpu;          /* NULL unless every rank has a GPU */
    _Atomic(rlx_agent *) agent; /* NULL until something needs one */
    rlx_tuning_file *tuning;    /* or NULL */
    rlx_engine engine;
    rlx_memory memory;
    rlx_byte_counter bytes_put, bytes_got;
    uint64_t window_signals; /* their address, or 0 before the first window */
    uint64_t windows_made;
    pthread_mutex_t operators_lock;
    RLX_VECTOR(rlx_premul) operators;
};

/* Collective. Makes a communicator of ranks that have joined `bootstrap`, and takes that over. */
rlxResult_t rlx_comm_create(rlx_bootstrap *bootstrap, const rlx_settings *settings,
                            const rlx_binding *binding, rlxComm_t parent, rlxComm_t *comm);
void rlx_comm_close(rlxComm_t comm);

/* Collective: gives the communicator an RMA agent, unless it has one. */
rlxResult_t rlx_comm_open_agent(rlxComm_t comm);

/* rlxSymAlloc(), for a call that is in an exchange already. */
rlxResult_t rlx_comm_allocate(void **ptr, size_t bytes, rlxMemKind_t kind, rlxComm_t comm);

static inline bool rlx_comm_is_handle(rlxComm_t comm)
{
    return comm && comm->magic == RLX_COMM_MAGIC;
}

static inline rlxResult_t rlx_comm_check(rlxComm_t comm, const char *function)
{
    if (!rlx_comm_is_handle(comm))
        return RLX_REFUSE("%s: comm is %s", function, comm ? "not a communicator" : "NULL");
    return rlxSuccess;
}

/* Reports why the gate is shut. */
rlxResult_t rlx_comm_refuse_entry(rlxComm_t comm, const char *function);

static inline bool rlx_comm_try_enter(rlxComm_t comm)
{
    return rlx_gate_try_enter(&comm->core.gate);
}
static inline void rlx_comm_leave(rlxComm_t comm) { rlx_gate_leave(&comm->core.gate); }
static inline void rlx_comm_leave_at(const rlxComm_t *comm) { rlx_comm_leave(*comm); }

static inline rlxResult_t rlx_comm_enter(rlxComm_t comm, const char *function)
{
    RLX_TRY(rlx_comm_check(comm, function));
    return rlx_comm_try_enter(comm) ? rlxSuccess : rlx_comm_refuse_entry(comm, function);
}

/* Returns from the calling function unless it can enter, and leaves when that returns. */
#define RLX_ENTER(comm)                                                                            \
    RLX_TRY(rlx_comm_enter(comm, __func__));                                                       \
    __attribute__((cleanup(rlx_comm_leave_at), unused)) rlxComm_t rlx_entered = (comm)

/* Returns the failure to a call that came after it. */
rlxResult_t rlx_comm_refuse_failed(rlxComm_t comm);

/* For calls that communicate, once they have entered. */
static inline rlxResult_t rlx_comm_check_usable(rlxComm_t comm, const char *function)
{
    RLX_TRY(rlx_check_not_in_callback(function));
    if (rlx_health_is_stopped(&comm->core.health))
        return rlx_comm_refuse_failed(comm);
    if (atomic_load_explicit(&comm->suspended, memory_order_relaxed))
        return RLX_FAIL(rlxInvalidUsage, "%s: the communicator is suspended; resume it first",
                        function);
    return rlxSuccess;
}

/* The same for a call that waits for the other ranks at once, which it must not do in a group. */
rlxResult_t rlx_comm_check_may_wait(rlxComm_t comm, const char *function);

/* Refuses, with the reason, if the communicator has no GPU path. */
rlxResult_t rlx_comm_check_gpu(rlxComm_t comm, const char *function);

/* Refuses a kind of memory that is unknown, or that the communicator has no path for. */
rlxResult_t rlx_comm_check_memory(rlxComm_t comm, const char *function, rlxMemKind_t kind);

static inline rlxResult_t rlx_comm_check_peer(rlxComm_t comm, const char *function, int peer)
{
    if (peer < 0 || peer >= comm->core.team.nranks)
        return RLX_REFUSE_AS(rlxErrorRank, "%s: peer %d is out of range for %d ranks", function,
                             peer, comm->core.team.nranks);
    return rlxSuccess;
}

/* Waits until this rank's queued calls are done, and returns the failure if there is one. */
rlxResult_t rlx_comm_drain(rlxComm_t comm);

/* rlx_core_revoke(), which also lets a failed launch end. */
void rlx_comm_revoke(rlxComm_t comm);

/* These bracket a use of the bootstrap, and pass on its result. If that lost its sockets, the
 * communicator fails. */
void rlx_comm_before_exchange(rlxComm_t comm);
rlxResult_t rlx_comm_after_exchange(rlxComm_t comm, rlxResult_t result);

/* rlx_bootstrap_agree(), for a result that may be the communicator's failure. That is left to the
 * watchdog to spread: a vote could outrun it, and a rank would return an error yet seem healthy. */
rlxResult_t rlx_comm_agree(rlxComm_t comm, const char *function, rlxResult_t mine);

/* For a bitwise operator or a pre-multiplied sum: sets `*op`, and the operation's scalar. */
rlxResult_t rlx_comm_find_operator(rlxComm_t comm, const char *function, rlxRedOp_t handle,
                                   rlxDataType_t type, rlx_op *op, rlx_operation *operation);

static inline void rlx_byte_counter_add(rlx_byte_counter *counter, uint64_t bytes,
                                        rlx_gate_entry entry)
{
    if (entry == RLX_ENTRY_UNCOUNTED)
        atomic_store_explicit(&counter->uncounted,
                              atomic_load_explicit(&counter->uncounted, memory_order_relaxed) +
                                  bytes,
                              memory_order_relaxed);
    else
        atomic_fetch_add_explicit(&counter->others, bytes, memory_order_relaxed);
}
