/* Active messages that are too long for a batch. All of this needs the RMA agent's lock.
 *
 * A record announces one, and its stream waits there until the receiver has room. On a node, the
 * receiver then reads the sender's memory. Otherwise fragments follow, which the network takes from
 * the sender's buffer and puts into the receiver's. An empty active record runs the handler.
 *
 * Requests and replies have separate room, and a reply needs nothing else, so no cycle can form. */
#pragma once

#include "host/rma/agent.h"

/* In the `segment` of the active record that ends a long message. */
#define RLX_ENDS_LONG 1

/* Sends a request, and waits until `data` is the caller's again. */
rlxResult_t rlx_long_send(rlx_agent *agent, int peer, uint64_t word, const void *data,
                          size_t bytes);

/* Keeps a copy, which later polls send. Until then the agent serves no request of `peer`'s. */
rlxResult_t rlx_long_reply(rlx_agent *agent, int peer, uint64_t word, const void *data,
                           size_t bytes);

/* Whether those copies leave room for another. */
bool rlx_long_may_reply(const rlx_agent *agent);

/* For each poll: writes what it can, and gives up on the ranks that have left. */
void rlx_long_advance(rlx_agent *agent, bool *moved);

/* For an announcement or a fragment. */
rlxResult_t rlx_long_read(rlx_agent *agent, int peer, rlx_link_class stream, rlx_record record,
                          const void *payload);

/* Where a fragment belongs, or NULL if its announcement has not been read. */
void *rlx_long_place(const rlx_agent *agent, int peer, rlx_link_class stream, rlx_record record);

/* Frees the message once its handler has run. */
void rlx_long_release(rlx_agent *agent, int peer, rlx_link_class stream);

/* Call it once the network is closed. */
void rlx_long_close(rlx_agent *agent);
