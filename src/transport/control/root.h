/* The root introduces a communicator's ranks to each other, and then ends.
 *
 * It is a thread in the process that made the ID. Each rank tells it where it listens. Once all
 * have, it calls each one back with its parent's address, so it never holds many connections. Until
 * the tree is whole it is the judge: it probes the ranks, hears their complaints, and tells all of
 * them the first failure. */
#ifndef RLX_TRANSPORT_CONTROL_ROOT_H
#define RLX_TRANSPORT_CONTROL_ROOT_H

#include "transport/control/listener.h"

/* Between probes for a listener that has gone. */
#define RLX_PROBE_SECONDS 0.25

/* What a unique ID holds. */
typedef struct {
    rlx_secret secret;
    rlx_address root;
} rlx_ticket;

/* The root's reply to a hello. Like a greeting's first fields, it is the same in every version. */
typedef struct {
    uint64_t process;
    int32_t creator; /* a rank in that process, if one has come yet, or RLX_NO_RANK */
    rlx_error error;
} rlx_welcome;

/* Listens at `ticket->root`, which is completed as by rlx_listener_open(). */
rlxResult_t rlx_root_start(rlx_ticket *ticket, uint64_t node);

/* Makes a secret and starts a root on this machine's interfaces. */
rlxResult_t rlx_ticket_issue(const rlx_settings *settings, rlx_ticket *ticket);

/* A ticket that was made from an address has none until rank 0 starts it. */
static inline bool rlx_ticket_has_root(const rlx_ticket *ticket) { return ticket->root.node != 0; }

void rlx_ticket_encode(const rlx_ticket *ticket, rlxUniqueId *id);

/* An ID from another version of rlx gives rlxMismatch, and a ticket to tell its root with. */
rlxResult_t rlx_ticket_decode(const rlxUniqueId *id, rlx_ticket *ticket);

/* In the ranks' binomial tree. A subtree is a run of ranks that starts at its top. */
static inline int rlx_tree_parent(int rank) { return rank & (rank - 1); }

#endif
