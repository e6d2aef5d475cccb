/* Ranks that die, fall silent, abort or leave. */
#include "host/watch/state.h"

#include <math.h>
#include <stdio.h>

/* Of the heartbeat. The rest is for the tick, and for the news to spread. */
#define SILENCE 0.8

/* Time for what a rank sent before it left to arrive. */
#define LAST_DATA_SECONDS 1.5

/* Before a waiting rank makes sure that it would hear of its peer's end. */
#define REACH_SECONDS 0.25

/* A rank that is lost to the others has nothing to say of them. */
static bool is_out(const rlx_watch *w) { return w->leaving || w->fates[w->rank]; }

rlxResult_t rlx_watch_report_loss(const rlx_watch *w, int rank, rlx_fate fate, const char *more)
{
    char how[96];
    rlx_cause cause = rlx_cause_of(rlxErrorRank, rank, rlxOriginNone, 0);
    cause.fate = fate;
    if (fate == RLX_FATE_SILENT)
        snprintf(how, sizeof how,
                 "is lost: it is frozen or cut off, and missed its heartbeat (RLX_HEARTBEAT, %g s)",
                 w->comm->settings.heartbeat);
    else
        snprintf(how, sizeof how, "%s",
                 fate == RLX_FATE_ENDED     ? "is lost: its process ended, or its connection broke"
                 : fate == RLX_FATE_ABORTED ? "aborted the communicator"
                                            : "has destroyed the communicator, or ended");
    return RLX_FAIL_FOR(rlxRemoteError, cause, "rank %d on %s %s%s", rank, rlx_watch_host(w, rank),
                        how, more);
}

static rlx_note note_of(const rlx_watch *w, int rank)
{
    rlx_note note = {RLX_NOTE_LOSS, {{0}}};
    note.loss = (rlx_loss){rank, w->fates[rank]};
    return note;
}

static void lose(rlx_watch *w, int rank, rlx_fate fate, const char *more)
{
    if (rlx_fate_is_lost(w->fates[rank]))
        return;
    w->fates[rank] = fate;

    /* The rank itself is told too: it may only have been stopped. */
    const rlx_note note = note_of(w, rank);
    rlx_overlay_send(&w->overlay, &note);
    for (size_t i = 0; i < w->overlay.wires.count; i++)
        if (w->overlay.wires.at[i]->rank == rank)
            rlx_wire_close(w->overlay.wires.at[i]);
    if (!w->failed && fate != RLX_FATE_MISSED && !rlx_health_is_stopped(&w->comm->health))
        rlx_health_fail(&w->comm->health, rlx_watch_report_loss(w, rank, fate, more));
    rlx_shrink_lose(w, rank);
}

void rlx_watch_lose(rlx_watch *w, int rank, rlx_fate fate) { lose(w, rank, fate, ""); }

void rlx_losses_tell(const rlx_watch *w, rlx_wire *wire)
{
    for (int rank = 0; rank < w->nranks; rank++) {
        if (rlx_fate_is_lost(w->fates[rank])) {
            const rlx_note note = note_of(w, rank);
            rlx_wire_send(wire, &note);
        }
    }
}

void rlx_losses_broke(rlx_watch *w, rlx_wire *wire, int errnum)
{
    const bool nobody_there = errnum == ECONNREFUSED || errnum == EPROTO;
    const bool unanswered = errnum == ETIMEDOUT || errnum == EHOSTUNREACH || errnum == ENETUNREACH;
    if (is_out(w) || w->fates[wire->rank] != RLX_FATE_PRESENT)
        return;
    /* Its other end may have failed in init before it took the call. The bootstrap says why. */
    if (wire->regular && !wire->has_status)
        return;
    if (wire->has_status)
        rlx_watch_lose(w, wire->rank, unanswered ? RLX_FATE_SILENT : RLX_FATE_ENDED);
    else if (unanswered)
        rlx_watch_lose(w, wire->rank, RLX_FATE_SILENT);
    else if (nobody_there && w->failed)
        rlx_watch_lose(w, wire->rank, RLX_FATE_MISSED);
    else if (nobody_there) {
        w->fates[wire->rank] = RLX_FATE_LEFT; /* its goodbye went to its own neighbours */
        w->left_at = w->now;
    }
}

/* A neighbour that has yet to call, in init, may be held up by a third rank. */
static bool should_speak(const rlx_watch *w, const rlx_wire *wire)
{
    return wire->state == RLX_WIRE_OPEN ||
           (wire->state == RLX_WIRE_DUE && (!wire->regular || wire->rank == w->calling));
}

static void find_silent(rlx_watch *w)
{
    const double limit = SILENCE * w->comm->settings.heartbeat;
    size_t live = 0, quiet = 0;
    for (size_t i = 0; i < w->overlay.wires.count; i++) {
        const rlx_wire *wire = w->overlay.wires.at[i];
        live += should_speak(w, wire);
        quiet += should_speak(w, wire) && w->now - wire->heard > limit / 2;
    }
    char more[96] = "";
    if (quiet > 1 && quiet == live)
        snprintf(more, sizeof more, "; rank %d hears nobody, so it may be the one that is cut off",
                 w->rank);
    for (size_t i = 0; quiet && i < w->overlay.wires.count; i++) {
        const rlx_wire *wire = w->overlay.wires.at[i];
        if (should_speak(w, wire) && w->now - wire->heard > limit)
            lose(w, wire->rank, RLX_FATE_SILENT, more);
    }
}

/* Keeps the ring of ranks whole, which also finds a dead rank whose neighbours are all dead. */
static void bridge_losses(rlx_watch *w)
{
    int next = (w->rank + 1) % w->nranks;
    while (rlx_fate_is_lost(w->fates[next]) && next != w->rank)
        next = (next + 1) % w->nranks;
    if (w->fates[next] == RLX_FATE_PRESENT)
        rlx_watch_reach(w, next);
}

static void miss(rlx_watch *w, int rank, const char *what, const char *call)
{
    char more[256];
    snprintf(more, sizeof more, ", without making %s that rank %d has made%s%s", what, w->rank,
             *call ? ": " : "", call);
    rlx_health_fail(&w->comm->health, rlx_watch_report_loss(w, rank, RLX_FATE_MISSED, more));
}

/* Only a count of its calls shows that a rank has missed a collective: a wait may go on naming a
 * peer that has done its part. */
static void check_waits(rlx_watch *w, rlx_side side)
{
    const rlx_vigil *v = &w->vigils[side];
    const int peer = rlx_wait_peer(v->wait);
    const rlx_wait_kind kind = rlx_wait_kind_of(v->wait);
    if (v->fewest.leaver && v->fewest.begun < v->begun)
        miss(w, (int)v->fewest.leaver - 1, "a call",
             rlx_history_name(w, side, v->fewest.begun).text);
    if (w->failed || !v->wait || side == RLX_SIDE_SETUP)
        return;

    if (w->fates[peer] == RLX_FATE_PRESENT) {
        if (w->now - v->stuck_since > REACH_SECONDS)
            rlx_watch_reach(w, peer);
    } else if (kind != RLX_WAIT_COLLECTIVE &&
               w->now - fmax(v->stuck_since, w->left_at) > LAST_DATA_SECONDS) {
        miss(w, peer, kind == RLX_WAIT_SEND ? "the receive for a send" : "the send for a receive",
             "");
    }
}

void rlx_losses_tick(rlx_watch *w)
{
    if (is_out(w) || !w->overlay.contacts)
        return;
    find_silent(w);
    if (w->failed)
        bridge_losses(w);
    for (int side = 0; side < RLX_SIDES && w->thinned && !w->failed; side++)
        check_waits(w, side);
}
