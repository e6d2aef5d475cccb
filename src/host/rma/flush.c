/* Flushes. Each ends an epoch, and is complete when every peer that was used in it has answered a
 * sync and the network has finished that peer's transfers. */
#include "host/rma/access.h"
#include "host/rma/handles.h"
#include "host/rma/waits.h"

#define WHAT "the end of a flush"

rlx_target *rlx_agent_mark_dirty(rlx_agent *agent, int peer, rlx_need need)
{
    rlx_target *target = &agent->targets[peer];
    if (!target->dirty && !target->syncing)
        agent->unflushed[agent->nunflushed++] = peer;
    if (!target->dirty)
        target->dirty = agent->epoch;
    target->dirty_need = rlx_max(target->dirty_need, need);
    return target;
}

void rlx_agent_request(rlx_agent *agent, int peer, rlx_record record, rlx_need need)
{
    rlx_aggregator_commit(&agent->aggregator, peer, RLX_REQUESTS, record);
    rlx_agent_mark_dirty(agent, peer, need)->wrote_records = true;
}

/* Its reply comes after those to all earlier requests. If there is no room, the next poll tries. */
static rlxResult_t start_sync(rlx_agent *agent, int peer)
{
    rlx_target *target = &agent->targets[peer];
    if (target->wrote_records && !rlx_aggregator_reserve(&agent->aggregator, peer, RLX_REQUESTS, 0))
        return rlxSuccess;
    if (target->wrote_records)
        rlx_aggregator_commit(&agent->aggregator, peer, RLX_REQUESTS,
                              (rlx_record){.kind = RLX_RECORD_SYNC});
    if (target->put_natively)
        RLX_TRY(rlx_native_flush(agent, peer, &target->unfinished[target->parity]));
    target->sync_is_due = target->wrote_records;
    target->wrote_records = target->put_natively = false;
    target->parity ^= 1;
    target->syncing = target->dirty;
    target->syncing_need = target->dirty_need;
    target->dirty = 0;
    target->dirty_need = RLX_NEED_NONE;
    return rlxSuccess;
}

/* Ends the sync under way if it is complete, or if its target has left and can be done without. */
static rlxResult_t end_sync(rlx_agent *agent, int peer)
{
    rlx_target *target = &agent->targets[peer];
    const bool complete = !target->sync_is_due && !target->unfinished[target->parity ^ 1];
    if (!complete && !(rlx_node_count_left(&agent->core->node) &&
                       rlx_aggregator_has_ended(&agent->aggregator, peer, RLX_REPLIES)))
        return rlxSuccess;
    if (!complete &&
        target->syncing_need > (target->syncing <= agent->drained ? RLX_NEED_WRITE : RLX_NEED_NONE))
        return rlx_wait_report_left(&agent->core->node, peer, WHAT);
    target->syncing = 0;
    target->sync_is_due = false;
    target->flush_since = 0;
    return rlxSuccess;
}

rlxResult_t rlx_flushes_advance(rlx_agent *agent, bool *moved)
{
    uint64_t oldest = agent->epoch;
    for (size_t i = 0; agent->flushed + 1 < agent->epoch && i < agent->nunflushed;) {
        rlx_target *target = &agent->targets[agent->unflushed[i]];
        if (target->syncing)
            RLX_TRY(end_sync(agent, agent->unflushed[i]));
        if (!target->syncing && target->dirty && target->dirty < agent->epoch)
            RLX_TRY(start_sync(agent, agent->unflushed[i]));
        if (target->syncing || target->dirty) {
            oldest = rlx_min(oldest, target->syncing ? target->syncing : target->dirty);
            i++;
        } else {
            agent->unflushed[i] = agent->unflushed[--agent->nunflushed];
        }
    }
    if (oldest - 1 > agent->flushed) {
        agent->flushed = oldest - 1;
        *moved = true;
        rlx_doorbell_ring(&rlx_node_own_entry(&agent->core->node)->doorbell);
    }
    return rlxSuccess;
}

rlxResult_t rlx_flushes_check(rlx_agent *agent, double now)
{
    double longest = 0;
    int slowest = RLX_NO_RANK;
    for (size_t i = 0; agent->flushed + 1 < agent->epoch && i < agent->nunflushed; i++) {
        rlx_target *target = &agent->targets[agent->unflushed[i]];
        if (!target->syncing && target->dirty == agent->epoch)
            continue;
        RLX_TRY(rlx_aggregator_expect(&agent->aggregator, agent->unflushed[i]));
        if (target->flush_since == 0 || target->flush_moves != target->moves[RLX_REQUESTS])
            target->flush_since = now;
        target->flush_moves = target->moves[RLX_REQUESTS];
        if (now - target->flush_since > longest) {
            longest = now - target->flush_since;
            slowest = agent->unflushed[i];
        }
    }
    if (longest > 0)
        return rlx_wait_check_time(agent->core, longest, &agent->warned, slowest, WHAT);
    agent->warned = false;
    return rlxSuccess;
}

rlxResult_t rlx_flushes_answer(rlx_agent *agent, int peer)
{
    if (!rlx_aggregator_reserve(&agent->aggregator, peer, RLX_REPLIES, 0))
        return rlxInProgress;
    rlx_aggregator_commit(&agent->aggregator, peer, RLX_REPLIES,
                          (rlx_record){.kind = RLX_RECORD_SYNCED});
    return rlxSuccess;
}

static uint64_t end_epoch(rlx_agent *agent)
{
    if (!agent->nunflushed)
        return agent->flushed = agent->epoch++;
    return agent->epoch++;
}

typedef struct {
    const rlx_agent *agent;
    uint64_t epoch;
} flush;

static bool is_flushed(void *arg)
{
    const flush *f = arg;
    return f->agent->flushed >= f->epoch;
}

static rlxResult_t wait_for_flush(rlx_agent *agent)
{
    flush f = {agent, end_epoch(agent)};
    RLX_TRY(rlx_flushes_advance(agent, &(bool){false}));
    rlx_aggregator_seal(&agent->aggregator); /* a poll would read first */
    return rlx_agent_wait(agent, is_flushed, &f, RLX_ALL_RANKS, RLX_REPLIES, NULL, WHAT);
}

rlxResult_t rlx_agent_flush(rlx_agent *agent)
{
    RLX_TRY(rlx_agent_enter(agent));
    return rlx_agent_leave(agent, wait_for_flush(agent));
}

rlxResult_t rlx_agent_flush_and_report(rlx_agent *agent)
{
    RLX_TRY(rlx_agent_enter(agent));
    const rlxResult_t result = wait_for_flush(agent);
    return rlx_agent_leave(agent,
                           result == rlxSuccess ? rlx_handle_report_refusal(agent, false) : result);
}

typedef struct {
    const rlx_agent *agent;
    int peer;
} replier;

static bool has_replied(void *arg)
{
    const replier *r = arg;
    return !r->agent->targets[r->peer].long_send[RLX_REPLIES] ||
           rlx_node_has_left(&r->agent->core->node, r->peer);
}

/* The receiver of a handler's reply may send more meanwhile, so even TCP must acknowledge it. */
static rlxResult_t deliver_replies(rlx_agent *agent, int peer)
{
    void *room;
    RLX_TRY(rlx_agent_wait_for_peer(agent, has_replied, &(replier){agent, peer}, peer, RLX_REPLIES,
                                    "room for a long reply"));
    if (agent->targets[peer].replied && rlx_team_is_remote(&agent->core->team, peer)) {
        agent->targets[peer].replied = false;
        RLX_TRY(rlx_agent_reserve(agent, peer, RLX_REPLIES, 0, &room));
        rlx_aggregator_commit(&agent->aggregator, peer, RLX_REPLIES,
                              (rlx_record){.kind = RLX_RECORD_EMPTY});
    }
    return rlx_agent_deliver(agent, peer, RLX_REPLIES);
}

rlxResult_t rlx_agent_drain(rlx_agent *agent)
{
    RLX_TRY(rlx_agent_enter(agent));
    agent->drained = agent->epoch;
    rlxResult_t result = wait_for_flush(agent);
    if (result == rlxSuccess)
        result = rlx_handle_report_refusal(agent, true);
    for (int rank = 0; result == rlxSuccess && rank < agent->core->team.nranks; rank++)
        result = deliver_replies(agent, rank);
    return rlx_agent_leave(agent, result);
}

rlxResult_t rlx_agent_try_flush(rlx_agent *agent, uint64_t *epoch)
{
    bool moved = false;
    pthread_mutex_lock(&agent->lock);
    const bool is_new = *epoch == 0;
    if (is_new)
        *epoch = end_epoch(agent);
    rlxResult_t result = agent->flushed < *epoch ? rlx_agent_poll(agent, &moved) : rlxSuccess;
    if (result == rlxSuccess)
        result = agent->flushed < *epoch ? rlxInProgress : rlx_handle_report_refusal(agent, true);
    if (is_new)
        return rlx_agent_leave(agent, result);
    pthread_mutex_unlock(&agent->lock);
    return result;
}
