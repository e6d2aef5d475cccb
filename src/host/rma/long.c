#include "host/rma/long.h"

#include "transport/shm/reading.h"

#include <string.h>

/* For each of requests that arrive, replies that arrive, and replies that wait to go. One longer
 * message is allowed too. */
#define MOST_HELD (64 * RLX_MIB)

typedef struct {
    uint64_t bytes;
    uint64_t at; /* in the sender's process, or 0 if fragments follow */
} announcement;

typedef struct rlx_long_send {
    enum { ANNOUNCING, FRAGMENTING, ENDING, RELEASING, OVER } stage;
    int peer;
    rlx_link_class stream;
    uint64_t word, bytes, written;
    const char *data;
    unsigned unsent;     /* fragments that the network has */
    uint64_t read_until; /* see rlx_aggregator_lend() */
    struct rlx_long_send *next;
    _Alignas(16) char copy[]; /* a reply's bytes */
} long_send;

/* Sending */

static bool announce(rlx_agent *agent, long_send *s)
{
    rlx_aggregator *a = &agent->aggregator;
    const bool lends = rlx_aggregator_can_lend(a, s->peer);
    const announcement message = {s->bytes, lends ? (uint64_t)s->data : 0};
    if (!rlx_aggregator_write(a, s->peer, s->stream,
                              (rlx_record){RLX_RECORD_LONG, .bytes = sizeof message}, &message))
        return false;
    if (lends)
        s->read_until = rlx_aggregator_lend(a, s->peer, s->stream);
    s->stage = lends ? ENDING : FRAGMENTING;
    return true;
}

static bool write_fragment(rlx_agent *agent, long_send *s)
{
    rlx_aggregator *a = &agent->aggregator;
    uint64_t *position = &agent->targets[s->peer].long_written[s->stream];
    const rlx_record record = {
        RLX_RECORD_FRAGMENT, .word = *position,
        .bytes = rlx_min(s->bytes - s->written, rlx_aggregator_most_direct(a, s->peer))};
    if (!rlx_aggregator_write_direct(a, s->peer, s->stream, record, s->data + s->written,
                                     &s->unsent))
        return false;
    *position += record.bytes;
    if ((s->written += record.bytes) == s->bytes)
        s->stage = ENDING;
    return true;
}

static bool take_step(rlx_agent *agent, long_send *s)
{
    rlx_aggregator *a = &agent->aggregator;
    const rlx_record end = {RLX_RECORD_ACTIVE, .segment = RLX_ENDS_LONG, .word = s->word};
    if (s->stage == ANNOUNCING)
        return announce(agent, s);
    if (s->stage == FRAGMENTING)
        return write_fragment(agent, s);
    if (s->stage == ENDING ? !rlx_aggregator_write(a, s->peer, s->stream, end, NULL)
                           : s->stage == OVER || s->unsent ||
                                 !rlx_aggregator_was_read(a, s->peer, s->stream, s->read_until))
        return false;
    s->stage++;
    return true;
}

static void enlist(rlx_agent *agent, long_send *s)
{
    s->next = agent->long_sends;
    agent->long_sends = agent->targets[s->peer].long_send[s->stream] = s;
}

static void delist(rlx_agent *agent, const long_send *s)
{
    long_send **place = &agent->long_sends;
    while (*place != s)
        place = &(*place)->next;
    *place = s->next;
    agent->targets[s->peer].long_send[s->stream] = NULL;
}

static bool is_null(void *send) { return !*(long_send **)send; }
static bool is_over(void *send) { return ((long_send *)send)->stage == OVER; }

rlxResult_t rlx_long_send(rlx_agent *agent, int peer, uint64_t word, const void *data, size_t bytes)
{
    long_send s = {ANNOUNCING, peer, RLX_REQUESTS, word, bytes, .data = data};
    RLX_TRY(rlx_agent_wait_for_peer(agent, is_null, &agent->targets[peer].long_send[RLX_REQUESTS],
                                    peer, RLX_REQUESTS, "room to send"));
    RLX_TRY(rlx_agent_check_target(agent, peer));
    enlist(agent, &s);
    const rlxResult_t result =
        rlx_agent_wait_for_peer(agent, is_over, &s, peer, RLX_REQUESTS, "room for a long message");
    delist(agent, &s);
    return result;
}

rlxResult_t rlx_long_reply(rlx_agent *agent, int peer, uint64_t word, const void *data,
                           size_t bytes)
{
    long_send *s = malloc(sizeof *s + bytes);
    if (!s)
        return RLX_NO_MEMORY("a long reply");
    *s = (long_send){ANNOUNCING, peer, RLX_REPLIES, word, bytes, .data = s->copy};
    memcpy(s->copy, data, bytes);
    agent->long_reply_bytes += bytes;
    enlist(agent, s);
    return rlxSuccess;
}

bool rlx_long_may_reply(const rlx_agent *agent) { return agent->long_reply_bytes < MOST_HELD; }

/* The network may still hold fragments for a rank that has left, so those stay until it closes. */
static void end_reply(rlx_agent *agent, long_send *s)
{
    delist(agent, s);
    agent->long_reply_bytes -= s->bytes;
    if (!s->unsent) {
        free(s);
        return;
    }
    s->next = agent->abandoned_replies;
    agent->abandoned_replies = s;
}

/* The same holds for the room of a message that will never be whole. */
static void abandon_arrivals(rlx_agent *agent, rlx_link_class stream, bool *moved)
{
    for (int peer = 0; peer < agent->core->team.nranks; peer++) {
        rlx_long_arrival *arrival = &agent->targets[peer].long_arrival[stream];
        if (arrival->bytes && rlx_aggregator_has_ended(&agent->aggregator, peer, stream)) {
            agent->long_room[stream].held -= arrival->bytes;
            arrival->bytes = 0;
            *moved = true;
        }
    }
}

void rlx_long_advance(rlx_agent *agent, bool *moved)
{
    const rlx_node *node = &agent->core->node;
    for (long_send *s = agent->long_sends, *next; s; s = next) {
        next = s->next;
        for (; take_step(agent, s); *moved = true)
            agent->targets[s->peer].moves[s->stream]++;
        if (s->stream == RLX_REPLIES && (s->stage == OVER || rlx_node_has_left(node, s->peer))) {
            end_reply(agent, s);
            *moved = true;
        }
    }
    for (rlx_link_class stream = RLX_REQUESTS; stream <= RLX_REPLIES; stream++)
        if (agent->long_room[stream].next && rlx_node_count_left(node))
            abandon_arrivals(agent, stream, moved);
}

/* Receiving */

/* The first message that does not fit is the next to be let in, so that shorter ones cannot keep it
 * out. */
static bool admit(rlx_long_room *room, int peer, uint64_t bytes)
{
    if (room->next && room->next != peer + 1)
        return false;
    const bool fits = !room->held || room->held + bytes <= MOST_HELD;
    room->next = fits ? 0 : peer + 1;
    room->held += fits ? bytes : 0;
    return fits;
}

/* A sender takes its buffer back early only after a failure, which then shows here too. The message
 * of one that has ended stays unfilled, and is dropped. */
static rlxResult_t read_from_sender(rlx_agent *agent, int peer, rlx_long_arrival *arrival,
                                    uint64_t at)
{
    const rlx_node *node = &agent->core->node;
    if (rlx_node_has_left(node, peer))
        return rlxSuccess;
    const int error = rlx_node_read(node, rlx_layout_local(&node->team->layout, peer),
                                    arrival->data, at, arrival->bytes);
    RLX_TRY(rlx_health_check(&agent->core->health));
    if (error == ESRCH)
        return rlxInProgress;
    if (error)
        return RLX_FAIL_ERRNO(error, "rank %d cannot read a long message of rank %d's",
                              node->team->rank, peer);
    arrival->filled = arrival->bytes;
    return rlxSuccess;
}

static rlxResult_t read_announcement(rlx_agent *agent, int peer, rlx_link_class stream,
                                     rlx_record record, const void *payload)
{
    rlx_long_arrival *arrival = &agent->targets[peer].long_arrival[stream];
    announcement message = {0};
    if (record.bytes == sizeof message)
        memcpy(&message, payload, sizeof message);
    if (!message.bytes || message.bytes > RLX_MAX_LONG_ACTIVE_BYTES ||
        (message.at ? !rlx_aggregator_can_lend(&agent->aggregator, peer) : arrival->data != NULL))
        return rlx_agent_reject(agent, peer, "a damaged message");
    if (!arrival->data) {
        if (!admit(&agent->long_room[stream], peer, message.bytes))
            return rlxInProgress;
        arrival->bytes = message.bytes;
        if (!(arrival->data = malloc(message.bytes)))
            return RLX_NO_MEMORY("a long active message");
    }
    return message.at ? read_from_sender(agent, peer, arrival, message.at) : rlxSuccess;
}

void *rlx_long_place(const rlx_agent *agent, int peer, rlx_link_class stream, rlx_record record)
{
    const rlx_long_arrival *arrival = &agent->targets[peer].long_arrival[stream];
    const uint64_t offset = record.word - arrival->start;
    return offset < arrival->bytes && record.bytes <= arrival->bytes - offset
               ? arrival->data + offset
               : NULL;
}

rlxResult_t rlx_long_read(rlx_agent *agent, int peer, rlx_link_class stream, rlx_record record,
                          const void *payload)
{
    if (record.kind == RLX_RECORD_LONG)
        return read_announcement(agent, peer, stream, record, payload);
    void *place = rlx_long_place(agent, peer, stream, record);
    if (!place)
        return rlx_agent_reject(agent, peer, "a damaged message");
    if (place != payload)
        memcpy(place, payload, record.bytes);
    agent->targets[peer].long_arrival[stream].filled += record.bytes;
    return rlxSuccess;
}

void rlx_long_release(rlx_agent *agent, int peer, rlx_link_class stream)
{
    rlx_long_arrival *arrival = &agent->targets[peer].long_arrival[stream];
    agent->long_room[stream].held -= arrival->bytes;
    free(arrival->data);
    *arrival = (rlx_long_arrival){.start = arrival->start + arrival->bytes};
}

void rlx_long_close(rlx_agent *agent)
{
    long_send *const lists[] = {agent->long_sends, agent->abandoned_replies};
    for (size_t i = 0; i < RLX_COUNT_OF(lists); i++) {
        for (long_send *s = lists[i], *next; s; s = next) {
            next = s->next;
            free(s);
        }
    }
    for (int peer = 0; agent->targets && peer < agent->core->team.nranks; peer++)
        for (rlx_link_class stream = RLX_REQUESTS; stream <= RLX_REPLIES; stream++)
            free(agent->targets[peer].long_arrival[stream].data);
}
