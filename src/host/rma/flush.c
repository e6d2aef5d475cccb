/* Flushes. Each ends an epoch, and is complete when every peer that was used in it has answered a
 * sync and the network has finished that peer's transfers. */
#include "base/clock.h"
#include "host/comm.h"
#include "host/rma/access.h"

rlx_contact *rlx_station_touch(rlx_station *s, int peer)
{
    rlx_contact *c = &s->contacts[peer];
    if (!c->dirty && !c->syncing)
        s->unflushed[s->nunflushed++] = peer;
    if (!c->dirty)
        c->dirty = s->epoch;
    return c;
}

void rlx_station_request(rlx_station *s, int peer, rlx_record record)
{
    rlx_courier_commit(&s->courier, peer, RLX_REQUESTS, record);
    rlx_station_touch(s, peer)->wrote_records = true;
}

/* Its reply comes after those to all earlier requests. If there is no room, the next poll tries. */
static rlxResult_t start_sync(rlx_station *s, int peer)
{
    rlx_contact *c = &s->contacts[peer];
    if (c->wrote_records && !rlx_courier_reserve(&s->courier, peer, RLX_REQUESTS, 0))
        return rlxSuccess;
    if (c->wrote_records)
        rlx_courier_commit(&s->courier, peer, RLX_REQUESTS, (rlx_record){.kind = RLX_RECORD_SYNC});
    if (c->put_natively)
        RLX_TRY(rlx_native_flush(s, peer, &c->unfinished[c->turn]));
    c->sync_is_due = c->wrote_records;
    c->wrote_records = c->put_natively = false;
    c->turn ^= 1;
    c->syncing = c->dirty;
    c->dirty = 0;
    return rlxSuccess;
}

rlxResult_t rlx_flushes_advance(rlx_station *s, bool *moved)
{
    uint64_t oldest = s->epoch;
    for (size_t i = 0; s->flushed + 1 < s->epoch && i < s->nunflushed;) {
        rlx_contact *c = &s->contacts[s->unflushed[i]];
        if (!c->sync_is_due && !c->unfinished[c->turn ^ 1])
            c->syncing = 0;
        if (!c->syncing && c->dirty && c->dirty < s->epoch)
            RLX_TRY(start_sync(s, s->unflushed[i]));
        if (c->syncing || c->dirty) {
            oldest = rlx_min(oldest, c->syncing ? c->syncing : c->dirty);
            i++;
        } else {
            s->unflushed[i] = s->unflushed[--s->nunflushed];
        }
    }
    if (oldest - 1 > s->flushed) {
        s->flushed = oldest - 1;
        *moved = true;
        rlx_bell_ring(&rlx_node_own_seat(&s->comm->node)->bell);
    }
    return rlxSuccess;
}

rlxResult_t rlx_flushes_check(rlx_station *s, double now)
{
    for (size_t i = 0; s->flushed + 1 < s->epoch && i < s->nunflushed; i++) {
        const rlx_contact *c = &s->contacts[s->unflushed[i]];
        if (!c->syncing && c->dirty == s->epoch)
            continue;
        RLX_TRY(rlx_courier_expect(&s->courier, s->unflushed[i]));
        if (now - s->last_move > s->comm->timeout)
            return rlx_station_time_out(s, s->unflushed[i], "the end of a flush");
    }
    return rlxSuccess;
}

rlxResult_t rlx_flushes_answer(rlx_station *s, int peer)
{
    if (!rlx_courier_reserve(&s->courier, peer, RLX_REPLIES, 0))
        return rlxInProgress;
    rlx_courier_commit(&s->courier, peer, RLX_REPLIES, (rlx_record){.kind = RLX_RECORD_SYNCED});
    return rlxSuccess;
}

static uint64_t take_ticket(rlx_station *s)
{
    if (!s->nunflushed)
        return s->flushed = s->epoch++;
    if (s->flushed + 1 == s->epoch)
        s->last_move = rlx_now();
    return s->epoch++;
}

typedef struct {
    const rlx_station *station;
    uint64_t ticket;
} flush;

static bool is_flushed(void *arg)
{
    const flush *f = arg;
    return f->station->flushed >= f->ticket;
}

rlxResult_t rlx_station_flush(rlx_station *s)
{
    RLX_TRY(rlx_station_enter(s));
    flush f = {s, take_ticket(s)};
    return rlx_station_leave(
        s, rlx_station_wait(s, is_flushed, &f, RLX_ANY_RANK, "the end of a flush"));
}

rlxResult_t rlx_station_try_flush(rlx_station *s, uint64_t *ticket)
{
    bool moved = false;
    pthread_mutex_lock(&s->lock);
    const bool is_new = *ticket == 0;
    if (is_new)
        *ticket = take_ticket(s);
    rlxResult_t result = s->flushed < *ticket ? rlx_station_poll(s, &moved) : rlxSuccess;
    if (result == rlxSuccess && s->flushed < *ticket)
        result = rlxInProgress;
    if (is_new)
        return rlx_station_leave(s, result);
    pthread_mutex_unlock(&s->lock);
    return result;
}
