/* The aggregator batches small records into ordered streams to every rank, this one too.
 *
 * Records are written straight into a link's next slot, which goes when it is full or sealed. Each
 * pair has one stream for each link class. Between nodes, a large record can be direct: a slice of
 * its own, which the network takes from where the payload is. Only the RMA agent uses it, under its
 * lock. */
#pragma once

#include "transport/net/transport.h"
#include "transport/shm/link.h"

/* The payload follows, padded to the size of this header. Only `bytes` concerns the aggregator. */
typedef struct {
    uint8_t kind, memory;
    uint16_t segment;
    uint32_t bytes;
    uint64_t word;
} rlx_record;

#define RLX_BATCH_BYTES (64 * RLX_KIB)
#define RLX_RECORD_ROOM (RLX_BATCH_BYTES - sizeof(rlx_record))

#define RLX_DIRECT_BYTES (256 * RLX_KIB)

typedef struct {
    char *batch; /* being written, or NULL */
    rlx_net_request *request;
    uint32_t written, read;
    bool listed;
} rlx_record_stream;

typedef struct {
    const rlx_node *node;
    rlx_host_links links;
    rlx_net_transport transport;
    rlx_record_stream *streams; /* by peer and class */
    uint32_t *unsealed;         /* those that may have a batch */
    size_t nunsealed;
    char *discard; /* the batch of every stream to a rank that has left */
    bool can_lend; /* the ranks on this node can read each other's memory */
    rlx_error failure;
} rlx_aggregator;

/* Collective. It rings the local ranks' service doorbells. An aggregator of all zeros may be
 * closed, and so may one whose opening failed. It must not move in memory. */
rlxResult_t rlx_aggregator_open(rlx_aggregator *a, rlx_bootstrap *b, const rlx_node *node,
                                const rlx_settings *settings);
void rlx_aggregator_close(rlx_aggregator *a);

/* Where up to `bytes` of payload can be written, or NULL if the link is full. The place lasts until
 * the next call that is not rlx_aggregator_commit(). A failure is reported by the next poll. */
void *rlx_aggregator_reserve(rlx_aggregator *a, int peer, rlx_link_class stream, size_t bytes);
void rlx_aggregator_commit(rlx_aggregator *a, int peer, rlx_link_class stream, rlx_record record);

/* Both at once. Returns false if the link is full. */
bool rlx_aggregator_write(rlx_aggregator *a, int peer, rlx_link_class stream, rlx_record record,
                          const void *payload);

/* The same, as a direct record if `peer` is on another node. `*unsent`, unless that is NULL, then
 * counts it until the payload is no longer needed. */
bool rlx_aggregator_write_direct(rlx_aggregator *a, int peer, rlx_link_class stream,
                                 rlx_record record, const void *payload, unsigned *unsent);

static inline size_t rlx_aggregator_most_direct(const rlx_aggregator *a, int peer)
{
    return rlx_team_is_remote(a->node->team, peer) ? RLX_DIRECT_BYTES : RLX_RECORD_ROOM;
}

/* Whether a slice that is arriving is a direct record. A reader may be given its payload in the
 * place that the net transport's hook has chosen. */
bool rlx_aggregator_is_direct(const rlx_net_header *header, size_t bytes, rlx_record *record);

/* Whether a record may name memory of this process for `peer` to read. Call the second function
 * just after writing one, and pass its result to the third until that says yes. 0 always has. */
static inline bool rlx_aggregator_can_lend(const rlx_aggregator *a, int peer)
{
    return a->can_lend && !rlx_team_is_remote(a->node->team, peer);
}
uint64_t rlx_aggregator_lend(rlx_aggregator *a, int peer, rlx_link_class stream);
bool rlx_aggregator_was_read(rlx_aggregator *a, int peer, rlx_link_class stream, uint64_t position);

/* Sends every batch that has a record. */
void rlx_aggregator_seal(rlx_aggregator *a);

/* Returns rlxInProgress to be given the record again at a later poll. It may write records. */
typedef rlxResult_t rlx_record_reader(void *user, int peer, rlx_link_class stream,
                                      rlx_record record, const void *payload);

/* Reads what has come, then seals. Sets `*moved` if anything happened. */
rlxResult_t rlx_aggregator_poll(rlx_aggregator *a, rlx_record_reader *reader, void *user,
                                bool *moved);

/* Says that a record is due from `peer`. This or a later poll fails if the network has lost a peer
 * that is alive. A peer that has left fails nothing here, and records for it are dropped. */
rlxResult_t rlx_aggregator_expect(rlx_aggregator *a, int peer);

/* Whether `peer` has left, and the reader has had every record that will come on `stream`. */
bool rlx_aggregator_has_ended(rlx_aggregator *a, int peer, rlx_link_class stream);

/* Call in place of rlx_aggregator_seal(), just after a commit to `stream`. It has `peer`
 * acknowledge the stream up to that record, and returns the position for the next function. */
uint64_t rlx_aggregator_deliver(rlx_aggregator *a, int peer, rlx_link_class stream);

/* Whether those records will reach `peer` even if this process ends at once, or it has left. */
bool rlx_aggregator_has_delivered(rlx_aggregator *a, int peer, rlx_link_class stream,
                                  uint64_t position);
