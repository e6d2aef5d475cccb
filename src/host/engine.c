#include "host/engine.h"

#include "algos/cut.h"
#include "algos/geometry.h"
#include "base/clock.h"
#include "base/log.h"
#include "host/background.h"
#include "host/comm.h"
#include "host/rma/station.h"
#include "host/work.h"

#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

/* Looks before a waiting thread starts to yield: a few microseconds. More gains nothing, and is all
 * lost when the scheduler has put the peer on the same core. */
#define SPINS 100

/* A routine looks at one slot only, which takes a third as long. */
#define LOOKS_PER_SPIN 3

/* A loan costs a wait for its return, which a smaller chunk does not win back. */
#define LEAST_LOAN (2 * RLX_KIB)

rlxResult_t rlx_engine_open(rlx_engine *engine, rlx_bootstrap *b, rlx_health *health,
                            const rlx_settings *settings)
{
    const rlx_node *node = health->node;
    const rlx_roster *roster = node->roster;
    const rlx_topology topology = {roster->routes[rlxMemHost], roster->crowding, RLX_FABRIC_HOST,
                                   .geometry = rlx_geometry_host(&roster->layout, settings)};

    engine->bell_socket = -1;
    engine->driven = &rlx_node_own_seat(node)->driven;
    engine->bell = &rlx_node_own_seat(node)->bell;
    engine->health = health;
    engine->spins = roster->shares_cores ? 0 : SPINS;
    rlx_background_init(&engine->background);
    rlx_planner_init(&engine->planner, &topology, settings, roster->rank);
    RLX_TRY(rlx_executor_open(&engine->executor, b, node, &topology.geometry, settings));
    if (roster->rank == 0 && roster->layout.most > 1)
        RLX_INFO("host links: shared memory, %u slots of %u bytes; %d ranks to a core",
                 topology.geometry.depth, topology.geometry.slot_bytes[RLX_LINK_MAIN],
                 roster->crowding);

    const rlxNet_t *net = engine->executor.messenger.network.api;
    if (net && roster->rank == 0)
        RLX_INFO("host links to other nodes: %s, slices of %u bytes; %d nodes", net->name,
                 topology.geometry.slot_bytes[RLX_LINK_MAIN], roster->layout.nodes);
    if (net && net->arm)
        RLX_TRY(rlx_bell_add_socket(engine->bell, &engine->bell_socket));

    engine->waited = calloc(roster->nranks, sizeof *engine->waited);
    engine->queues = calloc(rlx_queue_count(roster->nranks), sizeof *engine->queues);
    engine->busy = calloc(rlx_queue_count(roster->nranks), sizeof(rlx_queue *));
    return engine->waited && engine->queues && engine->busy ? rlxSuccess : RLX_NO_MEMORY("queues");
}

void rlx_engine_close(rlx_engine *engine)
{
    while (atomic_load(&engine->finishing))
        rlx_sleep(50e-6);
    rlx_background_stop(engine);
    rlx_executor_close(&engine->executor);
    if (engine->health && engine->bell_socket >= 0)
        close(engine->bell_socket);
    free(engine->waited);
    rlx_planner_free(&engine->planner);
    free(engine->queues);
    free(engine->busy);
}

/* Sequentially consistent, for wait_for_borrowers(). */
static bool try_claim(rlx_engine *engine) { return !atomic_exchange(engine->driven, true); }
static void release(rlx_engine *engine)
{
    atomic_store_explicit(engine->driven, false, memory_order_release);
}

static void claim(rlx_engine *engine)
{
    while (!try_claim(engine))
        sched_yield();
}

static size_t count_busy(const rlx_engine *engine)
{
    return atomic_load_explicit(&engine->nbusy, memory_order_relaxed);
}
static void set_busy(rlx_engine *engine, size_t count)
{
    atomic_store_explicit(&engine->nbusy, count, memory_order_relaxed);
}

static void enqueue(rlx_engine *engine, rlx_task *task)
{
    rlx_queue *queue = &engine->queues[rlx_task_queue(task)];
    task->next = NULL;
    if (queue->head) {
        queue->tail->next = task;
    } else {
        queue->head = task;
        engine->busy[count_busy(engine)] = queue;
        set_busy(engine, count_busy(engine) + 1);
    }
    queue->tail = task;
}

static void finish_head(rlx_queue *queue, rlxResult_t result)
{
    rlx_task *task = queue->head;
    queue->head = task->next;
    rlx_work_task_done(task->work, result);
}

/* Ranks in this process may be reading buffers that our caller is about to free. The stop word is
 * set, and a driver reads it after its claim and between turns, so a peer that is seen unclaimed
 * once will not read them again. Our own claim is not held: the peer may be here too. */
static void wait_for_borrowers(const rlx_node *node)
{
    for (int seat = 0; seat < node->nseats; seat++)
        while (node->same_process[seat] && atomic_load(&node->board->seats[seat].driven))
            sched_yield();
}

static void fail_queued_tasks(rlx_engine *engine)
{
    rlx_messenger_shut(&engine->executor.messenger);
    rlx_station_halt(atomic_load(&engine->station));
    release(engine);
    wait_for_borrowers(engine->health->node);
    claim(engine);
    for (size_t i = 0; i < count_busy(engine); i++)
        while (engine->busy[i]->head)
            finish_head(engine->busy[i], rlx_health_explain(engine->health));
    set_busy(engine, 0);
}

RLX_INLINE rlxResult_t advance(rlx_engine *engine, rlx_task *task, bool *moved)
{
    rlx_station *station = task->flushes && !task->started ? atomic_load(&engine->station) : NULL;
    const rlxResult_t flushed =
        station ? rlx_station_try_flush(station, &task->flush_ticket) : rlxSuccess;
    if (flushed != rlxSuccess)
        return flushed == rlxInProgress ? rlxSuccess : flushed;
    return rlx_executor_advance(&engine->executor, task, moved);
}

static rlxResult_t advance_queues(rlx_engine *engine, bool *moved)
{
    for (size_t i = 0; i < count_busy(engine);) {
        rlx_queue *queue = engine->busy[i];
        while (queue->head) {
            RLX_TRY(advance(engine, queue->head, moved));
            if (!rlx_task_is_done(queue->head))
                break;
            finish_head(queue, rlxSuccess);
            *moved = true;
        }
        if (queue->head) {
            i++;
        } else {
            set_busy(engine, count_busy(engine) - 1);
            engine->busy[i] = engine->busy[count_busy(engine)];
        }
    }
    return rlxSuccess;
}

/* The station keeps the time of a task that waits for a flush. */
static uint64_t wait_word(const rlx_task *task)
{
    if (!task->started)
        return 0;
    if (rlx_is_p2p(task->kind))
        return rlx_wait_word(task->kind == RLX_SEND ? RLX_WAIT_SEND : RLX_WAIT_RECV, 0, task->root);
    return rlx_wait_word(RLX_WAIT_COLLECTIVE, task->number - RLX_FIRST_CALL, task->awaited);
}

static void note_move(rlx_engine *engine)
{
    rlx_beat *own = engine->executor.pulse->beats;
    __atomic_store_n(&own->moves, own->moves + 1, __ATOMIC_RELAXED);
}

static void beat(rlx_engine *engine, bool moved)
{
    rlx_beat *own = engine->executor.pulse->beats;
    const double before = engine->looked_at;
    uint64_t wait = 0;

    engine->looked_at = 0;
    if (moved) {
        note_move(engine);
    } else if (count_busy(engine)) {
        wait = wait_word(engine->queues[0].head ? engine->queues[0].head : engine->busy[0]->head);
        engine->looked_at = rlx_now();
    }
    if (own->wait && before != 0)
        engine->waited[rlx_wait_peer(own->wait)] += (wait ? engine->looked_at : rlx_now()) - before;
    __atomic_store_n(&own->wait, wait, __ATOMIC_RELAXED);
}

static rlxResult_t drive_network(rlx_engine *engine, bool *moved)
{
    rlx_messenger *messenger = &engine->executor.messenger;
    return rlx_messenger_is_open(messenger) ? rlx_messenger_progress(messenger, moved) : rlxSuccess;
}

/* While there are tasks, some thread is on its way to drive them and the network with them. */
void rlx_engine_tend(rlx_engine *engine)
{
    rlx_messenger *messenger = &engine->executor.messenger;
    if (!messenger->roster || !try_claim(engine))
        return;
    if (!count_busy(engine) && rlx_messenger_is_open(messenger) &&
        !atomic_load(&engine->health->node->board->stop))
        rlx_health_fail(engine->health, rlx_messenger_catch_up(messenger));
    release(engine);
}

void rlx_engine_read_traffic(rlx_engine *engine, rlx_traffic *by_rank)
{
    claim(engine);
    for (int rank = 0; rank < engine->executor.nranks; rank++)
        by_rank[rank].seconds_waited = engine->waited[rank];
    rlx_host_links_add_traffic(&engine->executor.links, engine->health->node, by_rank);
    rlx_messenger_add_traffic(&engine->executor.messenger, by_rank);
    release(engine);
}

rlx_poll rlx_engine_poll(rlx_engine *engine)
{
    if (!try_claim(engine))
        return RLX_POLL_TAKEN;

    bool moved = false;
    rlxResult_t result = count_busy(engine) ? rlx_health_check(engine->health) : rlxSuccess;
    if (result == rlxSuccess)
        result = advance_queues(engine, &moved);
    if (result == rlxSuccess && count_busy(engine))
        result = drive_network(engine, &moved);
    if (rlx_health_fail(engine->health, result) != rlxSuccess) {
        fail_queued_tasks(engine);
        moved = true;
    }
    beat(engine, moved);
    release(engine);
    if (moved)
        rlx_bell_ring(engine->bell); /* another thread's work may be what finished */
    return moved ? RLX_POLL_MOVED : RLX_POLL_IDLE;
}

/* A task that cannot be planned fails the communicator, and is then reported by the next poll. */
static bool begin(rlx_engine *engine, rlx_task *task)
{
    const rlxResult_t result = rlx_task_plan(task, &engine->planner, LEAST_LOAN);
    if (result == rlxSuccess)
        rlx_executor_begin(&engine->executor, task);
    else
        rlx_health_fail(engine->health, result);
    return result == rlxSuccess;
}

void rlx_engine_post(rlx_engine *engine, rlx_task *task)
{
    claim(engine);
    begin(engine, task);
    enqueue(engine, task);
    release(engine);
}

/* Advances each unfinished task that no earlier one holds up, and counts those that are left. */
RLX_INLINE rlxResult_t advance_few(rlx_engine *engine, rlx_task *tasks, size_t count, size_t *left,
                                   bool *moved)
{
    size_t queues[RLX_FEW_TASKS];
    *left = 0;
    for (rlx_task *task = tasks; task < tasks + count; task++) {
        const size_t queue = rlx_task_queue(task);
        bool held_up = false;
        for (size_t i = 0; i < *left; i++)
            held_up |= queues[i] == queue;
        if (!held_up && !rlx_task_is_done(task))
            RLX_TRY(advance(engine, task, moved));
        if (held_up || !rlx_task_is_done(task))
            queues[(*left)++] = queue;
    }
    return rlxSuccess;
}

/* Runs tasks that have the engine to themselves, for as long as it is worth spinning. It takes no
 * atomic operation, each of which would wait for the stores to a peer's slots. */
RLX_INLINE bool sprint(rlx_engine *engine, rlx_task *tasks, size_t count)
{
    for (unsigned idle = 0; rlx_health_check(engine->health) == rlxSuccess;) {
        bool moved = false;
        size_t left;
        rlxResult_t result = advance_few(engine, tasks, count, &left, &moved);
        if (result == rlxSuccess && !left)
            return true;
        if (result == rlxSuccess)
            result = drive_network(engine, &moved);
        if (result != rlxSuccess) {
            rlx_health_fail(engine->health, result);
            break;
        }
        if (moved) {
            note_move(engine);
            idle = 0;
        } else if (idle++ >= engine->spins) {
            break;
        } else {
            rlx_cpu_relax();
        }
    }
    return false;
}

/* Gives up the claim. Tasks that are done only pass through their queues. */
static rlxResult_t queue_and_wait(rlx_engine *engine, rlx_task *tasks, size_t count)
{
    struct rlxWork work;
    rlx_work_init(&work, count, &engine, 1);
    for (size_t i = 0; i < count; i++) {
        tasks[i].work = &work;
        enqueue(engine, &tasks[i]);
    }
    release(engine);
    return rlx_work_drive(&work, INFINITY);
}

/* With the claim. A routine does not flush. */
RLX_INLINE const rlx_routine *find_routine(rlx_engine *engine, rlx_routine_key key)
{
    const rlx_routine *routine = rlx_routines_find(&engine->routines, key);
    if (!routine || count_busy(engine) || rlx_health_is_stopped(engine->health) ||
        (routine->task.flushes && atomic_load(&engine->station)))
        return NULL;
    return routine;
}

static bool may_lend(const rlx_routine *routine)
{
    return routine->task.op.cut.stride >= LEAST_LOAN;
}

/* Plays the routines of a group's first tasks, and returns how many are over. The rest have begun.
 * Only the last task may wait, for a slot or for a loan, as it holds up no other. */
static size_t begin_few(rlx_engine *engine, rlx_task *tasks, size_t count)
{
    rlx_routine_call call = {0};
    size_t over = 0;
    bool interrupted = false;

    for (; over < count; over++) {
        const rlx_task *task = &tasks[over];
        const rlx_routine *routine =
            task->blocks ? NULL : find_routine(engine, rlx_routine_key_of(task));
        if (!routine || (may_lend(routine) && (task->op.send_region || task->op.recv_region)))
            break;
        call = (rlx_routine_call){.send = task->op.send, .recv = task->op.recv};
        const unsigned looks = over == count - 1 ? LOOKS_PER_SPIN * engine->spins : 0;
        if ((interrupted = !rlx_routine_play(routine, &engine->executor, &call, looks)))
            break;
    }
    for (size_t i = over; i < count; i++)
        if (begin(engine, &tasks[i]))
            rlx_routines_learn(&engine->routines, &engine->executor, &tasks[i]);
    if (interrupted)
        rlx_executor_resume(&tasks[over], call.number, call.steps_done);
    return over;
}

rlxResult_t rlx_engine_run(rlx_engine *engine, rlx_task *tasks, size_t count)
{
    claim(engine);
    const size_t over = begin_few(engine, tasks, count);
    if (over < count && (count_busy(engine) || !sprint(engine, tasks + over, count - over)))
        return queue_and_wait(engine, tasks + over, count - over);
    release(engine);
    return rlxSuccess;
}

/* Whether validation would pass these buffers, as far as their addresses tell. */
RLX_INLINE bool suit(const rlx_routine *routine, uint64_t send, uint64_t recv, bool *in_place)
{
    const rlx_reach reach = routine->task.reach;
    *in_place = reach.send && reach.recv && send < recv + reach.recv && recv < send + reach.send;
    return (!reach.send || (send && !(send & routine->misaligned))) &&
           (!reach.recv || (recv && !(recv & routine->misaligned))) &&
           (!*in_place || send - recv == routine->in_place_at);
}

static __attribute__((noinline)) rlxResult_t take_over(rlx_engine *engine,
                                                       const rlx_routine *routine,
                                                       const rlx_routine_call *call, bool in_place)
{
    rlx_task task = routine->task;
    task.op.send = call->send;
    task.op.recv = call->recv;
    task.op.send_region = call->send_region;
    task.op.recv_region = call->recv_region;
    task.in_place = in_place;
    begin(engine, &task);
    rlx_executor_resume(&task, call->number, call->steps_done);
    return queue_and_wait(engine, &task, 1);
}

rlxResult_t rlx_engine_repeat(rlx_engine *engine, rlx_routine_key key, uint64_t send, uint64_t recv)
{
    rlx_routine_call call = {.send = send, .recv = recv};
    bool in_place;

    claim(engine);
    const rlx_routine *routine = find_routine(engine, key);
    if (!routine || !suit(routine, send, recv, &in_place)) {
        release(engine);
        return rlxInProgress;
    }
    if (may_lend(routine)) {
        const rlx_task *task = &routine->task;
        rlx_cut cut;
        call.send_region = rlx_memory_region(task->comm, rlxMemHost, send, task->reach.send, false);
        call.recv_region = rlx_memory_region(task->comm, rlxMemHost, recv, task->reach.recv, false);
        rlx_cut_allow_loans(&cut, task->schedule, call.send_region, call.recv_region, in_place);
        call.lends = cut.lends;
    }
    if (!rlx_routine_play(routine, &engine->executor, &call, LOOKS_PER_SPIN * engine->spins))
        return take_over(engine, routine, &call, in_place);
    release(engine);
    return rlxSuccess;
}

static int arm_network(void *user)
{
    rlx_engine *engine = user;
    const rlx_network *network = &engine->executor.messenger.network;
    if (!try_claim(engine))
        return -1;
    const int fd = network->instance ? network->api->arm(network->instance) : -1;
    release(engine);
    return fd;
}

rlx_waiter rlx_engine_waiter(rlx_engine *engine, bool alone)
{
    /* A kernel that stops the node rings no bell, and neither do another engine's peers or a
     * network that cannot be armed. */
    const bool armed = engine->bell_socket >= 0;
    const bool hears_all = alone && (armed || !engine->executor.messenger.roster);
    return (rlx_waiter){.bell = engine->bell,
                        .spins = engine->spins,
                        .longest_nap = hears_all ? 50e-3 : 1e-3,
                        .arm = armed ? arm_network : NULL,
                        .user = engine,
                        .socket = engine->bell_socket};
}

void rlx_engine_pause(rlx_waiter *waiter, rlx_poll outcome, double deadline)
{
    if (outcome == RLX_POLL_MOVED)
        rlx_waiter_reset(waiter);
    else if (outcome == RLX_POLL_TAKEN)
        sched_yield(); /* the driver may leave without having seen what we would sleep through */
    else
        rlx_waiter_idle(waiter, deadline);
}
