#include "transport/bootstrap/tree.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Sends `up` to the parent, takes `down` from it, and hands that on to the children. */
static rlxResult_t up_and_down(rlx_bootstrap *b, rlx_listener *listener, const void *up,
                               size_t up_bytes, void *down, size_t down_bytes)
{
    if (b->rank > 0) {
        RLX_TRY(rlx_tree_send(b, RLX_PARENT, up, up_bytes));
        RLX_TRY(rlx_tree_receive(b, RLX_PARENT, listener, down, down_bytes));
    }
    for (int i = b->nchildren - 1; i >= 0; i--)
        RLX_TRY(rlx_tree_send(b, i, down, down_bytes));
    rlx_failover_flush(b->failover);
    return rlxSuccess;
}

static rlxResult_t allgather(rlx_bootstrap *b, char *all, size_t bytes)
{
    size_t gathered = 1;
    for (int i = 0; i < b->nchildren; i++) {
        const size_t first = rlx_tree_neighbour(b, i), count = rlx_min(1 << i, b->nranks - first);
        RLX_TRY(rlx_tree_receive(b, i, NULL, all + first * bytes, count * bytes));
        gathered += count;
    }
    return up_and_down(b, NULL, all + b->rank * bytes, gathered * bytes, all, b->nranks * bytes);
}

static rlxResult_t check_open(const rlx_bootstrap *b)
{
    if (b->open)
        return rlxSuccess;
    RLX_TRY(rlx_error_raise(&b->failure));
    return RLX_FAIL(rlxInternalError, "rank %d has no connections to the other ranks", b->rank);
}

rlxResult_t rlx_bootstrap_allgather(rlx_bootstrap *b, const void *mine, size_t bytes, void *all)
{
    char *table = NULL;
    rlxResult_t result = check_open(b);
    if (result == rlxSuccess && !(table = calloc(b->nranks, bytes)))
        result = rlx_tree_fail(b, RLX_NO_MEMORY("an exchange among the ranks"));
    if (table) {
        memcpy(table + b->rank * bytes, mine, bytes);
        result = allgather(b, table, bytes);
    }
    if (result != rlxSuccess) {
        free(table);
        table = NULL;
    }
    memcpy(all, &table, sizeof table);
    return result;
}

typedef struct {
    char stage[32];
    rlx_error error; /* as the other ranks are to hear it */
} vote;

static rlxResult_t count_votes(rlx_bootstrap *b, rlx_listener *listener, vote *first)
{
    const int nranks = rlx_tree_name_limit(b);
    for (int i = 0; i < b->nchildren; i++) {
        vote child;
        RLX_TRY(rlx_tree_receive(b, i, listener, &child, sizeof child));
        if (first->error.result != rlxSuccess)
            continue;
        first->error = child.error;
        rlx_error_bound(&first->error, nranks);
        if (strncmp(child.stage, first->stage, sizeof child.stage) != 0 &&
            first->error.result == rlxSuccess)
            rlx_error_keep(&first->error,
                           RLX_FAIL(rlxMismatch, "rank %d is in %s, but rank %d is in %.31s",
                                    rlx_bootstrap_name(b, b->rank), first->stage,
                                    rlx_tree_neighbour_name(b, i), child.stage));
    }
    RLX_TRY(up_and_down(b, listener, first, sizeof *first, first, sizeof *first));
    rlx_error_bound(&first->error, nranks);
    return rlxSuccess;
}

rlxResult_t rlx_tree_agree(rlx_bootstrap *b, rlx_listener *listener, const char *stage,
                           rlxResult_t mine)
{
    if (!b->open)
        return mine != rlxSuccess ? mine : check_open(b);

    rlx_error own = {0};
    rlx_error_keep(&own, mine);
    vote first = {.error = rlx_error_for_others(&own, rlx_bootstrap_name(b, b->rank), stage)};
    snprintf(first.stage, sizeof first.stage, "%s", stage);
    const rlxResult_t result = count_votes(b, listener, &first);

    /* If this rank blamed another, that may only be an effect of what broke the tree. */
    if (result != rlxSuccess && (mine == rlxSuccess || mine == rlxRemoteError))
        return result;
    return mine != rlxSuccess ? rlx_error_raise(&own)
                              : rlx_error_pass_on(&first.error, rlx_bootstrap_name(b, b->rank));
}

rlxResult_t rlx_bootstrap_agree(rlx_bootstrap *b, const char *stage, rlxResult_t mine)
{
    return rlx_tree_agree(b, NULL, stage, mine);
}

void rlx_bootstrap_note_watchdog(rlx_bootstrap *b)
{
    if (b->root_heartbeat)
        atomic_store(&b->root_heartbeat->has_watchdog, true);
}

void rlx_bootstrap_hand_over(rlx_bootstrap *b)
{
    rlx_root_heartbeat_hand_over(b->root_heartbeat, b->stop);
}

void rlx_bootstrap_ready(rlx_bootstrap *b)
{
    b->ready = true;
    b->timeout = INFINITY;
    rlx_tree_end_init(b, NULL);
}

rlxResult_t rlx_bootstrap_all(rlx_bootstrap *b, bool *holds)
{
    bool *each;
    RLX_TRY(rlx_bootstrap_allgather(b, holds, sizeof *holds, &each));
    for (int rank = 0; rank < b->nranks; rank++)
        *holds &= each[rank];
    free(each);
    return rlxSuccess;
}

rlxResult_t rlx_bootstrap_share_fd(rlx_bootstrap *b, int root, int *fd)
{
    int source = RLX_PARENT;
    RLX_TRY(check_open(b));
    for (int i = 0; i < b->nchildren; i++)
        if (root >= rlx_tree_neighbour(b, i) && root < rlx_tree_neighbour(b, i) + (1 << i))
            source = i;
    if (b->rank != root)
        RLX_TRY(rlx_tree_receive_fd(b, source, fd));
    if (b->rank > 0 && (b->rank == root || source != RLX_PARENT))
        RLX_TRY(rlx_tree_send_fd(b, RLX_PARENT, *fd));
    for (int i = b->nchildren - 1; i >= 0; i--)
        if (i != source)
            RLX_TRY(rlx_tree_send_fd(b, i, *fd));
    return rlxSuccess;
}
