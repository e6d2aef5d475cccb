#include "host/cpu/engine.h"

#include "algos/schedule/geometry.h"
#include "base/log.h"
#include "host/cpu/work.h"

#include <stdlib.h>
#include <unistd.h>

/* For the network's progress thread. While there are tasks, another thread is about to poll. */
static void progress_network(void *user)
{
    rlx_engine *engine = user;
    rlx_net_transport *transport = &engine->executor.transport;
    if (rlx_engine_count_busy(engine) || !rlx_engine_try_claim(engine))
        return;
    if (!rlx_engine_count_busy(engine) && rlx_net_is_open(transport) &&
        !rlx_health_is_stopped(&engine->core->health))
        rlx_health_fail(&engine->core->health, rlx_net_catch_up(transport));
    rlx_engine_release(engine);
}

rlxResult_t rlx_engine_open(rlx_engine *engine, rlx_comm_core *core)
{
    const rlx_settings *settings = &core->settings;
    const rlx_node *node = &core->node;
    const rlx_team *team = node->team;
    const rlx_topology topology = {team->routes[rlxMemHost], team->crowding, RLX_FABRIC_HOST,
                                   .geometry = rlx_geometry_host(&team->layout, settings)};

    engine->doorbell_socket = -1;
    engine->claimed = &rlx_node_own_entry(node)->claimed;
    engine->doorbell = &rlx_node_own_entry(node)->doorbell;
    engine->core = core;
    rlx_planner_init(&engine->planner, &topology, settings, team->rank);
    rlx_core_set_topology(core, rlxMemHost, &engine->planner.topology);
    RLX_TRY(
        rlx_executor_open(&engine->executor, &core->bootstrap, node, &topology.geometry, settings));
    if (team->rank == 0 && team->layout.most > 1)
        RLX_INFO("host links: shared memory, %u slots of %u bytes; %d ranks to a core",
                 topology.geometry.depth, topology.geometry.slot_bytes[RLX_LINK_MAIN],
                 team->crowding);

    const char *net = rlx_net_name(&engine->executor.transport);
    if (net && team->rank == 0)
        RLX_INFO("host links to other nodes: %s, slices of %u bytes; %d nodes", net,
                 topology.geometry.slot_bytes[RLX_LINK_MAIN], team->layout.nodes);
    if (rlx_net_can_arm(&engine->executor.transport))
        RLX_TRY(rlx_doorbell_add_socket(engine->doorbell, &engine->doorbell_socket));
    if (net)
        RLX_TRY(rlx_net_thread_start(&engine->net_thread, &engine->executor.transport,
                                     progress_network, engine));

    engine->waited = calloc(team->nranks, sizeof *engine->waited);
    engine->queues = calloc(rlx_queue_count(team->nranks), sizeof *engine->queues);
    engine->busy = calloc(rlx_queue_count(team->nranks), sizeof(rlx_queue *));
    return engine->waited && engine->queues && engine->busy ? rlxSuccess : RLX_NO_MEMORY("queues");
}

void rlx_engine_close(rlx_engine *engine)
{
    while (atomic_load(&engine->finishing))
        rlx_sleep(50e-6);
    rlx_background_stop(engine);
    rlx_net_thread_stop(&engine->net_thread);
    rlx_executor_close(&engine->executor);
    if (engine->core && engine->doorbell_socket >= 0)
        close(engine->doorbell_socket);
    free(engine->waited);
    rlx_planner_free(&engine->planner);
    free(engine->queues);
    free(engine->busy);
}

void rlx_engine_set_agent(rlx_engine *engine, struct rlx_agent *agent, rlx_agent_hooks hooks)
{
    engine->agent_hooks = hooks;
    atomic_store(&engine->agent, agent);
}

void rlx_engine_map_segment(rlx_engine *engine, size_t index, const uint64_t *distances)
{
    rlx_host_links_set_distances(&engine->executor.links, RLX_REGION_HEAP + index, distances);
}

static void set_busy(rlx_engine *engine, size_t count)
{
    atomic_store_explicit(&engine->nbusy, count, memory_order_relaxed);
}

/* A task that cannot be planned fails the communicator, and is then reported by the next poll. */
void rlx_engine_post(rlx_engine *engine, rlx_cpu_task *task, rlx_fast_position at)
{
    const rlxResult_t result =
        rlx_task_plan(&task->call, &engine->planner, RLX_LEAST_HOST_ZERO_COPY);
    if (result == rlxSuccess) {
        rlx_executor_begin(&engine->executor, task, at);
        rlx_fast_path_learn(&engine->fast_path, &engine->executor, &task->call);
    } else {
        rlx_health_fail(&engine->core->health, result);
    }

    rlx_queue *queue = &engine->queues[rlx_task_queue(&task->call)];
    task->next = NULL;
    if (queue->head) {
        queue->tail->next = task;
    } else {
        queue->head = task;
        /* A send goes first, so that its peer has work while this rank receives. */
        const size_t count = rlx_engine_count_busy(engine),
                     place = task->call.kind == RLX_SEND ? 0 : count;
        engine->busy[count] = engine->busy[place];
        engine->busy[place] = queue;
        set_busy(engine, count + 1);
    }
    queue->tail = task;
}

static void finish_head(rlx_queue *queue, rlxResult_t result)
{
    rlx_cpu_task *task = queue->head;
    queue->head = task->next;
    rlx_work_task_done(task->work, result);
}

/* Returns whether the rank was seen without its claim, or dead, before the deadline. */
static bool await_release(const rlx_control_entry *peer, double deadline)
{
    while (atomic_load(&peer->claimed) && !rlx_control_has_died(peer)) {
        if (rlx_real_time() >= deadline)
            return false;
        sched_yield();
    }
    return true;
}

/* Peers may be using buffers that our caller is about to take back. The stop word is set, and a
 * thread reads it after its claim and between turns, so a peer that is seen unclaimed once will not
 * use them again. Our own claim is not held: the peer may be here too.
 *
 * A rank in another process may be frozen, and can only do harm by a direct write. So this rank
 * does not wait long for it, and takes that `output` out of its reach instead. */
static void wait_for_peers(const rlx_node *node, void *output, size_t bytes)
{
    const double deadline = rlx_real_time() + 50e-3;
    bool is_safe = true;
    for (int local_rank = 0; local_rank < node->nlocal; local_rank++) {
        const rlx_control_entry *peer = &node->control->entries[local_rank];
        if (node->same_process[local_rank])
            await_release(peer, INFINITY);
        else if (bytes)
            is_safe &= await_release(peer, deadline);
    }
    if (!is_safe)
        rlx_segment_make_private(output, bytes);
}

static void fail_queued_tasks(rlx_engine *engine)
{
    struct rlx_agent *agent = atomic_load(&engine->agent);
    const rlx_cpu_task *head = engine->queues[0].head;
    const bool has_offered = head && head->started && rlx_walk_offers_output(&head->call.op);
    void *output = has_offered ? (void *)head->call.op.recv : NULL;
    const size_t bytes = has_offered ? head->call.reach.recv : 0;

    rlx_net_shut(&engine->executor.transport);
    if (agent)
        engine->agent_hooks.halt(agent);
    rlx_engine_release(engine);
    wait_for_peers(&engine->core->node, output, bytes);
    rlx_engine_claim(engine);
    for (size_t i = 0; i < rlx_engine_count_busy(engine); i++)
        while (engine->busy[i]->head)
            finish_head(engine->busy[i], rlx_health_explain(&engine->core->health));
    set_busy(engine, 0);
}

static rlxResult_t advance(rlx_engine *engine, rlx_cpu_task *task, bool *moved)
{
    struct rlx_agent *agent =
        task->call.flushes && !task->started ? atomic_load(&engine->agent) : NULL;
    const rlxResult_t flushed =
        agent ? engine->agent_hooks.try_flush(agent, &task->flush_epoch) : rlxSuccess;
    if (flushed != rlxSuccess)
        return flushed == rlxInProgress ? rlxSuccess : flushed;
    return rlx_executor_advance(&engine->executor, task, moved);
}

static rlxResult_t advance_queues(rlx_engine *engine, bool *moved)
{
    for (size_t i = 0; i < rlx_engine_count_busy(engine);) {
        rlx_queue *queue = engine->busy[i];
        while (queue->head) {
            RLX_TRY(advance(engine, queue->head, moved));
            if (!rlx_cpu_task_is_done(queue->head))
                break;
            finish_head(queue, rlxSuccess);
            *moved = true;
        }
        if (queue->head) {
            i++;
        } else {
            set_busy(engine, rlx_engine_count_busy(engine) - 1);
            engine->busy[i] = engine->busy[rlx_engine_count_busy(engine)];
        }
    }
    return rlxSuccess;
}

static rlxResult_t check_peers(rlx_engine *engine)
{
    const rlx_node *node = &engine->core->node;
    for (size_t i = 0; rlx_node_count_left(node) && i < rlx_engine_count_busy(engine); i++)
        if (engine->busy[i]->head->started)
            RLX_TRY(rlx_executor_check_peers(&engine->executor, node, engine->busy[i]->head));
    return rlxSuccess;
}

/* The RMA agent keeps the time of a task that waits for a flush. */
static uint64_t wait_word(const rlx_cpu_task *task)
{
    if (!task->started)
        return 0;
    if (rlx_is_p2p(task->call.kind))
        return rlx_wait_word(task->call.kind == RLX_SEND ? RLX_WAIT_SEND : RLX_WAIT_RECV,
                             task->call.root);
    return rlx_wait_word(RLX_WAIT_COLLECTIVE, task->awaited);
}

/* Shows the watchdog that data moves, or whom the engine waits for. */
static void report_activity(rlx_engine *engine, bool moved)
{
    rlx_activity *own = engine->executor.progress->activity;
    const double before = engine->idle_since;
    uint64_t wait = 0;

    engine->idle_since = 0;
    if (moved) {
        __atomic_store_n(&own->moves, own->moves + 1, __ATOMIC_RELAXED);
    } else if (rlx_engine_count_busy(engine)) {
        wait = wait_word(engine->queues[0].head ? engine->queues[0].head : engine->busy[0]->head);
        engine->idle_since = rlx_now();
    }
    if (own->wait && before != 0)
        engine->waited[rlx_wait_peer(own->wait)] +=
            (wait ? engine->idle_since : rlx_now()) - before;
    __atomic_store_n(&own->wait, wait, __ATOMIC_RELAXED);
}

rlxResult_t rlx_engine_find_unreceived(rlx_engine *engine)
{
    const rlx_node *node = &engine->core->node;
    bool sent_here = false;
    if (rlx_health_is_stopped(&engine->core->health))
        return rlxSuccess;
    rlx_net_thread_stop(&engine->net_thread); /* so that nothing is acknowledged after this look */
    rlx_engine_claim(engine);
    int peer = rlx_host_links_find_unreceived(&engine->executor.links, node, &sent_here);
    if (peer < 0)
        peer = rlx_net_find_unreceived(&engine->executor.transport, &sent_here);
    rlx_engine_release(engine);
    return peer < 0 ? rlxSuccess : rlx_report_unreceived(node, peer, sent_here);
}

void rlx_engine_release_links(rlx_engine *engine)
{
    rlx_engine_claim(engine);
    rlx_host_links_release(&engine->executor.links, &engine->core->node);
    rlx_engine_release(engine);
}

void rlx_engine_read_traffic(rlx_engine *engine, rlx_traffic *by_rank)
{
    rlx_engine_claim(engine);
    for (int rank = 0; rank < engine->executor.nranks; rank++)
        by_rank[rank].seconds_waited = engine->waited[rank];
    rlx_host_links_add_traffic(&engine->executor.links, &engine->core->node, by_rank);
    rlx_net_add_traffic(&engine->executor.transport, by_rank);
    rlx_engine_release(engine);
}

static bool progress_once(rlx_engine *engine)
{
    rlx_net_transport *transport = &engine->executor.transport;
    bool moved = false;
    rlxResult_t result =
        rlx_engine_count_busy(engine) ? rlx_health_check(&engine->core->health) : rlxSuccess;
    if (result == rlxSuccess)
        result = advance_queues(engine, &moved);
    if (result == rlxSuccess && rlx_engine_count_busy(engine) && rlx_net_is_open(transport))
        result = rlx_net_progress(transport, &moved);
    if (result == rlxSuccess && !moved)
        result = check_peers(engine);
    if (result == rlxSuccess)
        return moved;
    rlx_health_fail(&engine->core->health, result);
    fail_queued_tasks(engine);
    return true;
}

/* A barrier may run handlers, unlike the other waits that serve one-sided calls. */
static bool serve_agent(rlx_engine *engine)
{
    const rlx_cpu_task *head = engine->queues[0].head;
    struct rlx_agent *agent = head && head->call.flushes ? atomic_load(&engine->agent) : NULL;
    return agent && engine->core->team.layout.nodes > 1 &&
           engine->agent_hooks.try_serve(agent, true);
}

/* A spin takes no locked instruction, each of which would wait for the stores to a peer's slots. */
bool rlx_engine_progress(rlx_engine *engine, const atomic_bool *done)
{
    bool served = false;
    for (unsigned idle = 0;;) {
        const bool moved = progress_once(engine);
        served |= !moved && serve_agent(engine);
        idle = moved ? 0 : idle + 1;
        const bool stops =
            !done || atomic_load(done) || idle > rlx_useful_spins(engine->core->spins);
        if (moved || stops)
            report_activity(engine, moved);
        if (moved)
            rlx_doorbell_ring(engine->doorbell); /* another thread's work may be what finished */
        if (stops)
            return moved || served;
        if (!moved)
            rlx_cpu_relax();
    }
}

rlx_poll rlx_engine_poll(rlx_engine *engine)
{
    if (!rlx_engine_try_claim(engine))
        return RLX_POLL_TAKEN;
    const bool moved = rlx_engine_progress(engine, NULL);
    const bool waits_for_one_task = !moved && rlx_engine_count_busy(engine) == 1;
    atomic_store_explicit(&engine->missing,
                          waits_for_one_task
                              ? rlx_executor_find_missing(&engine->executor, engine->busy[0]->head)
                              : 0,
                          memory_order_relaxed);
    rlx_engine_release(engine);
    return moved ? RLX_POLL_MOVED : RLX_POLL_IDLE;
}

static int arm_network(void *user)
{
    rlx_engine *engine = user;
    if (!rlx_engine_try_claim(engine))
        return -1;
    const int fd = rlx_net_arm(&engine->executor.transport);
    rlx_engine_release(engine);
    return fd;
}

rlx_waiter rlx_engine_waiter(rlx_engine *engine, bool alone)
{
    /* A kernel that stops the node rings no doorbell, and neither do another engine's peers or a
     * network that cannot be armed. */
    const bool armed = engine->doorbell_socket >= 0;
    const bool hears_all = alone && (armed || engine->core->team.layout.nodes == 1);
    return (rlx_waiter){.doorbell = engine->doorbell,
                        .spins = engine->core->spins,
                        .longest_nap = hears_all ? 50e-3 : 1e-3,
                        .arm = armed ? arm_network : NULL,
                        .user = engine,
                        .socket = engine->doorbell_socket,
                        .missing = &engine->missing};
}

void rlx_engine_pause(rlx_waiter *waiter, rlx_poll outcome, double deadline)
{
    if (outcome == RLX_POLL_MOVED)
        rlx_waiter_reset(waiter);
    else if (outcome == RLX_POLL_TAKEN)
        sched_yield(); /* the other thread may leave without having seen what we would sleep through
                        */
    else
        rlx_waiter_idle(waiter, deadline);
}
