/* The progress engine: it runs all of a communicator's host tasks, by the fast path or from queues.
 *
 * work.c and background.c call it. One thread at a time has the claim, which is an atomic flag and
 * the engine's only lock. That is a caller inside a call or a wait, the background thread, or the
 * network's progress thread. Functions take the claim themselves, unless they say that they need
 * it.
 */
#pragma once

#include "host/cpu/background.h"
#include "host/cpu/fast_path.h"
#include "transport/net/progress_thread.h"

#include <sched.h>

/* A sender waits until its buffer has been read, which a smaller chunk does not win back. */
#define RLX_LEAST_HOST_ZERO_COPY (4 * RLX_KIB)

typedef struct {
    rlx_cpu_task *head, *tail;
} rlx_queue;

/* What the engine needs of the RMA agent; see the functions of these names in host/rma/agent.h. */
struct rlx_agent;
typedef struct {
    rlxResult_t (*try_flush)(struct rlx_agent *agent, uint64_t *epoch);
    bool (*try_serve)(struct rlx_agent *agent, bool may_run_handlers);
    void (*halt)(struct rlx_agent *agent);
} rlx_agent_hooks;

typedef struct rlx_engine {
    rlx_comm_core *core;
    atomic_bool *claimed;
    rlx_doorbell *doorbell;
    int doorbell_socket;         /* with a network that can wake a sleeper; otherwise -1 */
    atomic_size_t open_handles;  /* unfinished works with a handle that have tasks here */
    atomic_size_t finishing;     /* those in their callbacks, which closing waits for */
    atomic_size_t nbusy;         /* written under the claim */
    _Atomic rlx_ringers missing; /* the same; see rlx_waiter */
    rlx_background background;
    rlx_net_thread net_thread;
    _Atomic(struct rlx_agent *) agent; /* or NULL */
    rlx_agent_hooks agent_hooks;

    /* These need the claim. */
    rlx_executor executor;
    rlx_queue *queues;
    rlx_queue **busy;  /* those with a task */
    double idle_since; /* when it last found nothing to do; 0 after a move */
    double *waited;    /* by rank */
    rlx_planner planner;
    rlx_fast_path fast_path;
} rlx_engine;

/* Collective. An engine of all zeros may be closed, and so may one whose opening failed. */
rlxResult_t rlx_engine_open(rlx_engine *engine, rlx_comm_core *core);
void rlx_engine_close(rlx_engine *engine);

/* See rlx_host_links_release(). */
void rlx_engine_release_links(rlx_engine *engine);

void rlx_engine_set_agent(rlx_engine *engine, struct rlx_agent *agent, rlx_agent_hooks hooks);

/* Lets the engine read segment `index` of its peers' heaps; see rlx_memory_share_segment(). */
void rlx_engine_map_segment(rlx_engine *engine, size_t index, const uint64_t *distances);

static inline bool rlx_engine_has_handles(const rlx_engine *engine)
{
    return atomic_load(&engine->open_handles) || atomic_load(&engine->finishing);
}

static inline size_t rlx_engine_count_busy(const rlx_engine *engine)
{
    return atomic_load_explicit(&engine->nbusy, memory_order_relaxed);
}

/* This is sequentially consistent, for wait_for_peers(). */
static inline bool rlx_engine_try_claim(rlx_engine *engine)
{
    return !atomic_exchange(engine->claimed, true);
}

static inline void rlx_engine_claim(rlx_engine *engine)
{
    while (!rlx_engine_try_claim(engine))
        sched_yield();
}

static inline void rlx_engine_release(rlx_engine *engine)
{
    atomic_store_explicit(engine->claimed, false, memory_order_release);
}

/* Needs the claim. Returns whether the task is done; if not, post it with `*at` before releasing
 * the claim. The fast path cannot flush puts, so a barrier that must do so is queued. It may pass
 * the tasks of other queues, but then does not spin. */
RLX_INLINE bool rlx_engine_try_fast_path(rlx_engine *engine, rlx_task *task, bool may_spin,
                                         rlx_fast_position *at)
{
    enum { POLLS_PER_SPIN = 3 }; /* it polls one slot only, which takes a third as long */
    const rlx_fast_call *call = rlx_fast_path_find(&engine->fast_path, task);
    const bool is_busy = rlx_engine_count_busy(engine);
    if (!call || (is_busy && engine->queues[rlx_task_queue(task)].head) ||
        rlx_health_is_stopped(&engine->core->health) ||
        (task->flushes && atomic_load(&engine->agent)))
        return false;
    task->op.chunking.zero_copy_flags = 0;
    if (task->op.send_region || task->op.recv_region) {
        task->schedule = call->schedule;
        task->op.chunking = call->chunking;
        rlx_task_choose_zero_copy(task, RLX_LEAST_HOST_ZERO_COPY);
    }
    return rlx_fast_call_run(
        call, &engine->executor, task,
        may_spin && !is_busy ? POLLS_PER_SPIN * rlx_useful_spins(engine->core->spins) : 0, at);
}

/* Needs the claim. Queues a task, which is then reported to its work exactly once. */
void rlx_engine_post(rlx_engine *engine, rlx_cpu_task *task, rlx_fast_position at);

/* Needs the claim. Advances every queue and the network once, and returns whether anything moved.
 * With `done`, it repeats that until the flag is set or spinning is no longer worth it. */
bool rlx_engine_progress(rlx_engine *engine, const atomic_bool *done);

typedef enum { RLX_POLL_IDLE, RLX_POLL_TAKEN, RLX_POLL_MOVED } rlx_poll;

/* Makes progress once, unless another thread has the claim. */
rlx_poll rlx_engine_poll(rlx_engine *engine);

/* For a thread that waits on this engine's doorbell. With `alone`, it waits for nothing else. */
rlx_waiter rlx_engine_waiter(rlx_engine *engine, bool alone);

/* Does what suits the outcome of a poll: nothing, a yield, or the next stage of waiting. */
void rlx_engine_pause(rlx_waiter *waiter, rlx_poll outcome, double deadline);

/* For destroy, once the rank's calls have ended. Reports a host send from this rank or to it that
 * will never be received. That fails no other rank, and is not looked for after a failure. */
rlxResult_t rlx_engine_find_unreceived(rlx_engine *engine);

void rlx_engine_read_traffic(rlx_engine *engine, rlx_traffic *by_rank);
