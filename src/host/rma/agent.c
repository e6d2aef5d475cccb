#include "host/rma/agent.h"

#include "base/clock.h"
#include "base/thread.h"
#include "host/rma/access.h"
#include "host/rma/handles.h"
#include "host/rma/helping.h"
#include "host/rma/long.h"
#include "host/rma/mailbox.h"
#include "host/rma/waits.h"

#include <math.h>
#include <unistd.h>

/* While callers are at work, the thread polls only this often. That also sends their batches. */
#define BACK_OFF_SECONDS 1e-3

#define CHECK_SECONDS 20e-3
#define THREADS_TURN_SECONDS 20e-3

static rlx_control_entry *own_entry(const rlx_agent *agent)
{
    return rlx_node_own_entry(&agent->core->node);
}

/* Serving */

static rlxResult_t read_request_or_reply(rlx_agent *agent, int peer, rlx_link_class stream,
                                         rlx_record record, const void *payload)
{
    if (record.kind == RLX_RECORD_EMPTY)
        return rlxSuccess;
    if (record.kind == RLX_RECORD_ACTIVE)
        return rlx_active_read(agent, peer, stream, record, payload);
    if (record.kind == RLX_RECORD_LONG || record.kind == RLX_RECORD_FRAGMENT)
        return rlx_long_read(agent, peer, stream, record, payload);
    if (stream == RLX_REQUESTS && record.memory == RLX_MEM_LOCAL)
        return rlx_handle_serve(agent, peer, record, payload);
    if (stream == RLX_REQUESTS)
        return record.kind == RLX_RECORD_SYNC ? rlx_flushes_answer(agent, peer)
                                              : rlx_access_serve(agent, peer, record, payload);
    if (record.kind != RLX_RECORD_SYNCED)
        return rlx_access_collect(agent, peer, record, payload);
    agent->targets[peer].sync_is_due = false;
    return rlxSuccess;
}

static rlxResult_t read_record(void *user, int peer, rlx_link_class stream, rlx_record record,
                               const void *payload)
{
    rlx_agent *agent = user;
    if (stream == RLX_TAGGED)
        return rlx_tagged_read(agent, peer, record, payload);
    if (stream == RLX_REQUESTS && agent->targets[peer].long_send[RLX_REPLIES])
        return rlxInProgress; /* its answer would overtake that reply */
    if (record.kind == RLX_RECORD_ACTIVE || record.memory == rlxMemDevice) {
        agent->threads_turn_until = agent->last_poll + THREADS_TURN_SECONDS;
        if (agent->is_helped)
            return rlxInProgress;
    }
    const rlxResult_t result = read_request_or_reply(agent, peer, stream, record, payload);
    agent->targets[peer].moves[RLX_REQUESTS] += stream == RLX_REPLIES && result == rlxSuccess;
    return result;
}

static rlxNetBuffer_t place_direct(void *user, rlx_net_link *link, const rlx_net_header *header,
                                   size_t bytes)
{
    const int peer = link->peer->rank;
    rlx_record record;
    if (link->index == RLX_TAGGED || !rlx_aggregator_is_direct(header, bytes, &record))
        return (rlxNetBuffer_t){0};
    return (rlxNetBuffer_t){.data = record.kind == RLX_RECORD_FRAGMENT
                                        ? rlx_long_place(user, peer, link->index, record)
                                        : rlx_access_place(user, peer, record)};
}

static void count_finished(void *user, rlx_net_link *link)
{
    ((rlx_agent *)user)->targets[link->peer->rank].moves[link->index]++;
}

static rlxResult_t serve(rlx_agent *agent, bool *moved)
{
    RLX_TRY(rlx_flushes_advance(agent, moved));
    RLX_TRY(rlx_aggregator_poll(&agent->aggregator, read_record, agent, moved));
    if (*moved)
        RLX_TRY(rlx_flushes_advance(agent, moved));
    rlx_long_advance(agent, moved);
    rlx_aggregator_seal(&agent->aggregator);

    if (*moved)
        rlx_doorbell_ring(&own_entry(agent)->access_doorbell);
    agent->last_poll = rlx_now();
    if (agent->last_poll - agent->last_check < CHECK_SECONDS)
        return rlxSuccess;
    agent->last_check = agent->last_poll;
    return rlx_flushes_check(agent, agent->last_poll);
}

/* After a failure nothing is read or sent, so callers' buffers and counts are theirs again. */
static rlxResult_t fail_and_shut(rlx_agent *agent, rlxResult_t result)
{
    result = rlx_health_fail(&agent->core->health, result);
    if (result != rlxSuccess)
        rlx_net_shut(&agent->aggregator.transport);
    return result;
}

void rlx_agent_halt(rlx_agent *agent)
{
    if (!agent)
        return;
    pthread_mutex_lock(&agent->lock);
    rlx_net_shut(&agent->aggregator.transport);
    pthread_mutex_unlock(&agent->lock);
}

rlxResult_t rlx_agent_poll(rlx_agent *agent, bool *moved)
{
    const rlxResult_t result = rlx_health_check(&agent->core->health);
    return fail_and_shut(agent, result == rlxSuccess ? serve(agent, moved) : result);
}

/* Calling */

static void count_call(rlx_agent *agent)
{
    atomic_store_explicit(&agent->calls,
                          atomic_load_explicit(&agent->calls, memory_order_relaxed) + 1,
                          memory_order_relaxed);
}

rlxResult_t rlx_agent_enter(rlx_agent *agent)
{
    pthread_mutex_lock(&agent->lock);
    const rlxResult_t result = rlx_health_check(&agent->core->health);
    if (result != rlxSuccess)
        return rlx_agent_leave(agent, result);
    count_call(agent);
    return rlxSuccess;
}

bool rlx_agent_try_serve(rlx_agent *agent, bool may_run_handlers)
{
    bool moved = false;
    if (pthread_mutex_trylock(&agent->lock) != 0)
        return false;
    const double turn = agent->threads_turn_until;
    agent->is_helped = !may_run_handlers;
    const bool has_served = rlx_agent_poll(agent, &moved) == rlxSuccess && moved,
               needs_thread = agent->is_helped && agent->threads_turn_until != turn;
    agent->is_helped = false;
    if (needs_thread) {
        atomic_store_explicit(&agent->busy_until, 0, memory_order_relaxed);
        rlx_doorbell_wake(&own_entry(agent)->service_doorbell);
    }
    if (has_served && !needs_thread) {
        count_call(agent);
        rlx_helping_note_work(agent);
        rlx_agent_leave(agent, rlxSuccess);
    } else {
        pthread_mutex_unlock(&agent->lock);
    }
    return moved;
}

rlxResult_t rlx_agent_leave(rlx_agent *agent, rlxResult_t result)
{
    const bool left_work = agent->aggregator.nunsealed || agent->aggregator.transport.unfinished ||
                           agent->flushed + 1 < agent->epoch || agent->long_sends;
    if (result != rlxSuccess && result != rlxInProgress && result != rlxInvalidArgument &&
        result != rlxInvalidUsage)
        result = fail_and_shut(agent, result);
    pthread_mutex_unlock(&agent->lock);
    if (left_work)
        rlx_doorbell_ring(&own_entry(agent)->service_doorbell);
    return result;
}

/* Whether nothing more can come on `stream` from `peer`, after a poll that has `moved` or not.
 * Until a poll finds nothing, this rank's messages to itself may be on their way. */
static bool has_ended(rlx_agent *agent, int peer, rlx_link_class stream, bool moved)
{
    const rlx_node *node = &agent->core->node;
    if (peer == RLX_ALL_RANKS || !rlx_node_count_left(node))
        return false;
    if (peer != RLX_ANY_RANK)
        return rlx_aggregator_has_ended(&agent->aggregator, peer, stream);
    bool ended = !moved && rlx_wait_is_alone(node);
    for (int rank = 0; ended && rank < node->team->nranks; rank++)
        ended =
            rank == node->team->rank || rlx_aggregator_has_ended(&agent->aggregator, rank, stream);
    return ended;
}

static rlx_waiter make_waiter(const rlx_agent *agent)
{
    return (rlx_waiter){.doorbell = &own_entry(agent)->access_doorbell,
                        .spins = agent->core->spins,
                        .longest_nap = 50e-3};
}

static rlxResult_t poll_in_wait(rlx_agent *agent, const rlx_waiter *waiter, bool *moved)
{
    if (waiter->nap == 0)
        count_call(agent);
    return rlx_agent_poll(agent, moved);
}

/* Another thread may shut the network meanwhile, so this returns the communicator's failure. */
static rlxResult_t pause_unlocked(rlx_agent *agent, rlx_waiter *waiter, bool moved, double deadline)
{
    pthread_mutex_unlock(&agent->lock);
    if (moved)
        rlx_waiter_reset(waiter);
    else
        rlx_waiter_idle(waiter, deadline);
    pthread_mutex_lock(&agent->lock);
    return rlx_health_check(&agent->core->health);
}

rlxResult_t rlx_agent_wait_until(rlx_agent *agent, bool (*is_over)(void *arg), void *arg, int peer,
                                 rlx_link_class stream, double deadline, bool *can_never_come)
{
    rlx_waiter waiter = make_waiter(agent);
    rlxResult_t result;
    do {
        bool moved = false;
        if ((result = poll_in_wait(agent, &waiter, &moved)) != rlxSuccess || is_over(arg))
            break;
        *can_never_come = has_ended(agent, peer, stream, moved);
        if (*can_never_come || agent->last_poll >= deadline)
            result = rlxInProgress;
        else if (peer == RLX_ANY_RANK ||
                 (result = rlx_aggregator_expect(&agent->aggregator, peer)) == rlxSuccess)
            result = pause_unlocked(agent, &waiter, moved, deadline);
    } while (result == rlxSuccess);
    rlx_waiter_reset(&waiter);
    return result;
}

rlxResult_t rlx_agent_wait(rlx_agent *agent, bool (*is_over)(void *arg), void *arg, int peer,
                           rlx_link_class stream, const uint64_t *moves, const char *what)
{
    rlx_waiter waiter = make_waiter(agent);
    rlxResult_t result = rlxSuccess;
    double since = 0;
    uint64_t seen = 0;
    bool warned = false;

    while (result == rlxSuccess && !is_over(arg)) {
        bool moved = false;
        result = poll_in_wait(agent, &waiter, &moved);
        const bool ended = result == rlxSuccess && has_ended(agent, peer, stream, moved);
        if (result != rlxSuccess || is_over(arg))
            break;
        if (ended) {
            result = rlx_wait_report_left(&agent->core->node, peer, what);
        } else if (since == 0 || (moves && *moves != seen)) {
            since = agent->last_poll;
            seen = moves ? *moves : 0;
            warned = false;
        } else if (agent->last_poll - since > CHECK_SECONDS && peer != RLX_ALL_RANKS) {
            result =
                rlx_wait_check_time(agent->core, agent->last_poll - since, &warned, peer, what);
            if (result == rlxSuccess && peer != RLX_ANY_RANK)
                result = rlx_aggregator_expect(&agent->aggregator, peer);
        }
        if (result == rlxSuccess)
            result = pause_unlocked(agent, &waiter, moved, INFINITY);
    }
    rlx_waiter_reset(&waiter);
    return result == rlxSuccess ? rlx_health_check(&agent->core->health) : result;
}

rlxResult_t rlx_agent_wait_for_peer(rlx_agent *agent, bool (*is_over)(void *arg), void *arg,
                                    int peer, rlx_link_class stream, const char *what)
{
    return rlx_agent_wait(agent, is_over, arg, peer, RLX_REPLIES,
                          &agent->targets[peer].moves[stream], what);
}

static bool is_zero(void *count) { return *(const unsigned *)count == 0; }

rlxResult_t rlx_agent_wait_for_zero(rlx_agent *agent, unsigned *count, int peer, const char *what)
{
    if (*count)
        rlx_aggregator_seal(&agent->aggregator); /* a poll would read first */
    return rlx_agent_wait_for_peer(agent, is_zero, count, peer, RLX_REQUESTS, what);
}

rlxResult_t rlx_agent_check_target(const rlx_agent *agent, int peer)
{
    return rlx_node_has_left(&agent->core->node, peer)
               ? rlx_node_report_left(&agent->core->node, peer, "it to take a one-sided call")
               : rlxSuccess;
}

typedef struct {
    rlx_aggregator *aggregator;
    int peer;
    rlx_link_class stream;
    size_t bytes;
    void **payload;
} room_request;

static bool has_room(void *arg)
{
    const room_request *r = arg;
    return (*r->payload = rlx_aggregator_reserve(r->aggregator, r->peer, r->stream, r->bytes)) !=
           NULL;
}

rlxResult_t rlx_agent_reserve(rlx_agent *agent, int peer, rlx_link_class stream, size_t bytes,
                              void **payload)
{
    room_request request = {&agent->aggregator, peer, stream, bytes, payload};
    if (!has_room(&request))
        RLX_TRY(rlx_agent_wait_for_peer(agent, has_room, &request, peer, stream, "room to send"));
    agent->targets[peer].moves[stream]++;
    return stream == RLX_REPLIES ? rlxSuccess : rlx_agent_check_target(agent, peer);
}

typedef struct {
    rlx_aggregator *aggregator;
    int peer;
    rlx_link_class stream;
    uint64_t epoch;
} delivery;

static bool is_delivered(void *arg)
{
    const delivery *d = arg;
    return rlx_aggregator_has_delivered(d->aggregator, d->peer, d->stream, d->epoch);
}

rlxResult_t rlx_agent_deliver(rlx_agent *agent, int peer, rlx_link_class stream)
{
    delivery d = {&agent->aggregator, peer, stream,
                  rlx_aggregator_deliver(&agent->aggregator, peer, stream)};
    return rlx_agent_wait_for_peer(agent, is_delivered, &d, peer, stream, "an acknowledgement");
}

/* The thread */

static int arm_network(void *user)
{
    rlx_agent *agent = user;
    pthread_mutex_lock(&agent->lock);
    const int fd = rlx_net_arm(&agent->aggregator.transport);
    pthread_mutex_unlock(&agent->lock);
    return fd;
}

static void *run(void *arg)
{
    rlx_agent *agent = arg;
    const bool armed = agent->doorbell_socket >= 0,
               hears_all = armed || agent->core->team.layout.nodes == 1;
    rlx_waiter waiter = {.doorbell = &own_entry(agent)->service_doorbell,
                         .sleeps_at_once = hears_all,
                         .longest_nap = hears_all ? 50e-3 : 1e-3,
                         .arm = armed ? arm_network : NULL,
                         .user = agent,
                         .socket = agent->doorbell_socket};
    rlxResult_t result = rlxSuccess;

    for (unsigned seen = 0; result == rlxSuccess && !atomic_load(&agent->closing);) {
        bool moved = rlx_access_relay(agent);
        pthread_mutex_lock(&agent->lock);
        result = rlx_agent_poll(agent, &moved);
        if (moved)
            rlx_helping_note_work(agent);
        pthread_mutex_unlock(&agent->lock);

        const unsigned calls = atomic_load_explicit(&agent->calls, memory_order_relaxed);
        if (moved || calls != seen)
            rlx_waiter_reset(&waiter);
        if (calls != seen && !moved)
            rlx_sleep(BACK_OFF_SECONDS);
        else if (!moved)
            rlx_waiter_idle(&waiter, agent->gpu && rlx_gpu_expects_relay(agent->gpu)
                                         ? rlx_now() + 50e-6
                                         : INFINITY);
        seen = calls;
    }
    rlx_waiter_reset(&waiter);
    return NULL;
}

static rlxResult_t open_parts(rlx_agent *agent)
{
    rlx_comm_core *core = agent->core;
    RLX_TRY(
        rlx_aggregator_open(&agent->aggregator, &core->bootstrap, &core->node, &core->settings));
    if (rlx_net_can_arm(&agent->aggregator.transport))
        RLX_TRY(
            rlx_doorbell_add_socket(&own_entry(agent)->service_doorbell, &agent->doorbell_socket));
    agent->targets = calloc(core->team.nranks, sizeof *agent->targets);
    agent->unflushed = calloc(core->team.nranks, sizeof *agent->unflushed);
    if (!agent->targets || !agent->unflushed)
        return RLX_NO_MEMORY("one-sided calls");
    rlx_net_set_hooks(
        &agent->aggregator.transport,
        (rlx_net_hooks){.finished = count_finished, .place = place_direct, .user = agent});
    RLX_TRY(rlx_thread_start(&agent->thread, "rlx-rma-agent", run, agent));
    agent->started = true;
    rlx_helping_add(agent);
    return rlxSuccess;
}

rlxResult_t rlx_agent_open(rlx_comm_core *core, rlx_memory *memory, rlx_gpu_path *gpu,
                           rlx_agent **opened)
{
    rlx_agent *agent = malloc(sizeof *agent);
    rlxResult_t result = rlx_bootstrap_agree(&core->bootstrap, "starting one-sided calls",
                                             agent ? rlxSuccess : RLX_NO_MEMORY("one-sided calls"));
    if (!agent || result != rlxSuccess) {
        free(agent);
        return result;
    }
    *agent = (rlx_agent){core,
                         memory,
                         gpu,
                         PTHREAD_MUTEX_INITIALIZER,
                         .doorbell_socket = -1,
                         .epoch = 1,
                         .refuser = RLX_NO_RANK,
                         .last_unreceived = &agent->unreceived};
    result = rlx_bootstrap_agree(&core->bootstrap, "starting one-sided calls", open_parts(agent));
    if (result == rlxSuccess)
        *opened = agent;
    else
        rlx_agent_close(agent);
    return result;
}

void rlx_agent_close(rlx_agent *agent)
{
    if (!agent)
        return;
    rlx_helping_remove(agent);
    if (agent->started) {
        rlx_agent_drain(agent);
        atomic_store(&agent->closing, true);
        rlx_doorbell_wake(&own_entry(agent)->service_doorbell);
        pthread_join(agent->thread, NULL);
    }
    rlx_aggregator_close(&agent->aggregator);
    rlx_native_close(agent);
    rlx_long_close(agent);
    rlx_mailboxes_close(agent);
    if (agent->doorbell_socket >= 0)
        close(agent->doorbell_socket);
    for (int rank = 0; agent->targets && rank < agent->core->team.nranks; rank++)
        free(agent->targets[rank].fetches.at);
    free(agent->targets);
    free(agent->unflushed);
    free(agent);
}
