/* The bootstrap: a binomial tree of sockets over which a communicator's ranks exchange what setup
 * needs. Init, split, shrink and symmetric allocation use it, one thread at a time.
 *
 * Every exchange is collective and blocks. A rank that cannot go on with one tells its neighbours
 * why and closes its sockets, and they do the same, so that all fail and name the same rank. */
#pragma once

#include "transport/bootstrap/root.h"

#define RLX_MAX_CHILDREN 15

typedef struct rlx_bootstrap {
    int rank, nranks;
    double timeout, heartbeat;
    char timeout_name[sizeof((rlx_settings *)0)->timeout_name];
    const _Atomic uint64_t *stop; /* or NULL; once it is not 0, waits end with rlxAborted */
    rlx_secret secret;            /* equal on all ranks, and this bootstrap's alone; never sent */
    uint64_t splits;              /* made from it so far */
    bool local; /* all ranks are on one node, so none need listen on the network */
    bool ready; /* see rlx_bootstrap_ready() */
    bool open;
    rlx_error failure; /* why it was closed */
    int parent;        /* a socket; -1 on rank 0 */
    int nchildren;
    int children[RLX_MAX_CHILDREN]; /* child i is rank + 2^i */
    struct rlx_failover *failover;  /* or NULL, if none of those connections has several paths */

    /* These last until rlx_bootstrap_ready(). */
    struct rlx_root_heartbeat *root_heartbeat; /* or NULL, if the root is no longer needed */
    int *old_ranks, old_nranks; /* or NULL: each rank's number in the parent, and their count */

    /* See rlx_bootstrap_branch(). */
    struct rlx_bootstrap *trunk, *branch;
    const int *trunk_ranks;
} rlx_bootstrap;

/* Joins through a root. With `waits_for_root`, a root that is not listening yet is waited for. `b`
 * comes as all zeros, but for `stop`. A bootstrap of all zeros may be closed, and so may one whose
 * making failed. */
rlxResult_t rlx_bootstrap_join(rlx_bootstrap *b, const rlx_unique_id *uid, int rank, int nranks,
                               const rlx_settings *settings, bool waits_for_root);

/* Starts a root, which is a local one if all its ranks will be on this node. A `secret` of NULL
 * stands for a random one. */
rlxResult_t rlx_bootstrap_issue(const rlx_secret *secret, bool local, const rlx_settings *settings,
                                rlx_unique_id *uid);

/* Joins the ranks of `parent` that are not `excluded`, through a root. The parent may be closed.
 * Its watchdog finds the ranks that fall silent, and sets `b->stop`. */
rlxResult_t rlx_bootstrap_shrink(rlx_bootstrap *b, const rlx_bootstrap *parent,
                                 const bool *excluded, const rlx_unique_id *uid,
                                 const rlx_settings *settings);

/* Says that the watchdog runs on this rank. Call it before the vote that precedes the hand-over. */
void rlx_bootstrap_note_watchdog(rlx_bootstrap *b);

/* Says that the watchdog runs on every rank, and takes over from the root in finding silent ones.
 * At least one exchange must follow before rlx_bootstrap_ready(). */
void rlx_bootstrap_hand_over(rlx_bootstrap *b);

/* Says that the communicator is complete. The watchdog times the waits from here on, and after a
 * split or a shrink, errors stop calling ranks by their numbers in the parent. */
void rlx_bootstrap_ready(rlx_bootstrap *b);

static inline void rlx_bootstrap_set_stop(rlx_bootstrap *b, const _Atomic uint64_t *stop)
{
    b->stop = stop;
}

/* What messages and causes call `rank`: its number in the communicator that the caller knows. */
static inline int rlx_bootstrap_name(const rlx_bootstrap *b, int rank)
{
    if (b->trunk) {
        rank = b->trunk_ranks[rank];
        b = b->trunk;
    }
    return b->old_ranks ? b->old_ranks[rank] : rank;
}

/* A secret that all ranks of `b` compute alike, so that none is ever sent. */
static inline rlx_secret rlx_bootstrap_derive(const rlx_bootstrap *b, const char *purpose,
                                              uint64_t nonce)
{
    return rlx_secret_derive(&b->secret, purpose, nonce);
}

/* Fails unless this process has the descriptors for a root and `nranks` ranks to join at once.
 * Running out half-way would leave none to tell the waiting ranks with. */
rlxResult_t rlx_bootstrap_check_room(int nranks);

/* Tells the root, if it can be reached, that this caller will not join, and the thread's last
 * error. */
void rlx_bootstrap_withdraw(const rlx_unique_id *uid, int rank, rlxResult_t result);

/* Ends a root that no rank has joined, if it can be reached. */
void rlx_bootstrap_dismiss(const rlx_unique_id *uid);

/* Joins the ranks of `parent` that have the same `color`, with no root. With a negative color, `b`
 * is left with no ranks. `so_far` is this rank's result up to here; all fail if one has. */
rlxResult_t rlx_bootstrap_split(rlx_bootstrap *b, rlx_bootstrap *parent, int color, int key,
                                const rlx_settings *settings, rlxResult_t so_far);

/* Splits `trunk`, in rank order, into groups that stay tied to it: its timeout and its stop word
 * apply, a failure closes both trees, and messages call rank i of `b` by its rank in the trunk,
 * `ranks[i]`. Neither tree may move in memory afterwards, and `b` is closed first. */
rlxResult_t rlx_bootstrap_branch(rlx_bootstrap *b, rlx_bootstrap *trunk, int color,
                                 const int *ranks, const rlx_settings *settings);

/* Before rlx_bootstrap_ready(), this tells the root of the thread's last error. */
void rlx_bootstrap_close(rlx_bootstrap *b);

/* Returns every rank's `bytes` in `*all`, in rank order, for the caller to free. */
rlxResult_t rlx_bootstrap_allgather(rlx_bootstrap *b, const void *mine, size_t bytes, void *all);

/* A barrier that succeeds only if every rank's `mine` is a success. A rank that failed gets its own
 * result back, and the others hear of the lowest such rank, or of the rank that it blames. `stage`
 * names the step, in a few words that are compared among the ranks. */
rlxResult_t rlx_bootstrap_agree(rlx_bootstrap *b, const char *stage, rlxResult_t mine);

/* Leaves `*holds` true only if it is true on all ranks. */
rlxResult_t rlx_bootstrap_all(rlx_bootstrap *b, bool *holds);

/* Gives every rank a copy of the descriptor that `root` has. All must be on one node. */
rlxResult_t rlx_bootstrap_share_fd(rlx_bootstrap *b, int root, int *fd);
