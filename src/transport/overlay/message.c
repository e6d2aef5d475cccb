#include "transport/overlay/message.h"

#include <string.h>

static bool is_rank(int64_t rank, int nranks) { return rank >= 0 && rank < nranks; }

/* False for NaN. */
static bool is_duration(float seconds) { return seconds >= 0; }

static bool is_history(const rlx_history *h)
{
    return h->count <= RLX_RECENT && h->count <= h->begun;
}

static bool are_losses(const rlx_losses *l, int nranks)
{
    if (l->count > RLX_LOSSES)
        return false;
    for (const rlx_loss *loss = l->losses; loss < l->losses + l->count; loss++)
        if (loss->rank >= nranks ||
            (loss->peer_state != RLX_PEER_LEFT && !rlx_peer_state_is_lost(loss->peer_state)))
            return false;
    return true;
}

static bool is_failure(const rlx_error *error, int nranks)
{
    const rlx_cause *cause = &error->cause;
    const uint32_t result = error->result;
    return ((result > rlxSuccess && result <= rlxTimeout && result != rlxInProgress) ||
            (result >= rlxMismatch && result <= rlxUnsupported)) &&
           cause->kind <= rlxErrorFailedEarlier && cause->origin <= rlxOriginNetwork &&
           cause->quantity <= rlxQuantityIndex && cause->blamed <= (uint32_t)nranks &&
           cause->witness <= (uint32_t)nranks &&
           (cause->peer_state == RLX_PEER_PRESENT ||
            (rlx_peer_state_is_lost(cause->peer_state) && cause->blamed)) &&
           memchr(error->message, 0, sizeof error->message);
}

static bool is_query(const rlx_straggler_query *c, int nranks)
{
    if (c->path >= RLX_PATHS || c->count > RLX_ANSWERS || !is_duration(c->timeout) ||
        !is_duration(c->quiet) || !is_duration(c->collectives_quiet))
        return false;
    for (uint32_t i = 0; i < c->count; i++)
        if (!is_rank(c->answers[i].rank, nranks) || rlx_wait_peer(c->answers[i].wait) >= nranks ||
            !is_duration(c->answers[i].quiet))
            return false;
    return true;
}

static bool are_votes(const rlx_votes *b, int nranks)
{
    if (b->count > RLX_VOTES)
        return false;
    for (uint64_t i = 0; i < b->count; i++)
        if (b->votes[i].rank >= (uint64_t)nranks)
            return false;
    return true;
}

bool rlx_control_message_is_valid(const rlx_control_message *message, int nranks)
{
    switch (message->kind) {
    case RLX_CONTROL_STATUS:
    case RLX_CONTROL_GOODBYE:
        for (int path = 0; path < RLX_PATHS; path++)
            if (message->status.fewest[path].leaver > (uint64_t)nranks)
                return false;
        return message->status.outlived.leaver <= (uint64_t)nranks &&
               is_history(&message->status.histories[0]) &&
               is_history(&message->status.histories[1]);
    case RLX_CONTROL_LOSSES:
        return are_losses(&message->losses, nranks);
    case RLX_CONTROL_FAILURE:
        return is_failure(&message->failure, nranks);
    case RLX_CONTROL_QUERY:
        return is_query(&message->query, nranks);
    case RLX_CONTROL_VOTES:
        return are_votes(&message->votes, nranks);
    case RLX_CONTROL_GO:
        return is_rank(message->decision.author, nranks);
    case RLX_CONTROL_GROW:
    case RLX_CONTROL_GROWN:
        return is_rank(message->decision.author, nranks) &&
               (message->decision.error.result == rlxSuccess ||
                is_failure(&message->decision.error, RLX_MAX_RANKS));
    case RLX_CONTROL_VETO:
    case RLX_CONTROL_RECALL:
        return is_rank(message->decision.author, nranks) &&
               is_failure(&message->decision.error, nranks);
    default:
        return false;
    }
}
