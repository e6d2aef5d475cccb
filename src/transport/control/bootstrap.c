#include "transport/control/bootstrap.h"

#include "base/clock.h"
#include "transport/control/socket.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void rlx_bootstrap_close(rlx_bootstrap *b)
{
    if (!b->open)
        return;
    b->open = false;
    rlx_socket_close(&b->parent);
    for (int i = 0; i < b->nchildren; i++)
        rlx_socket_close(&b->children[i]);
}

static int child_rank(const rlx_bootstrap *b, int i) { return b->rank + (1 << i); }
static double deadline(const rlx_bootstrap *b) { return rlx_now() + b->timeout; }

static rlxResult_t check(rlx_bootstrap *b, int peer, int errnum)
{
    if (!errnum)
        return rlxSuccess;
    rlx_bootstrap_close(b);
    if (errnum == ETIMEDOUT)
        return RLX_FAIL(rlxTimeout,
                        "rank %d waited %g s (RLX_TIMEOUT) for rank %d, or a rank behind it, to "
                        "set something up",
                        b->rank, b->timeout, peer);
    rlx_error_report(errnum, "rank %d lost its connection to rank %d", b->rank, peer);
    return errnum == ECONNRESET ? rlxRemoteError : rlxSystemError;
}

static rlxResult_t from_child(rlx_bootstrap *b, int i, void *data, size_t bytes)
{
    return check(b, child_rank(b, i), rlx_socket_receive(b->children[i], data, bytes, deadline(b)));
}

/* Sends `up` to the parent, takes `down` from it, and hands that on to the children. */
static rlxResult_t up_and_down(rlx_bootstrap *b, const void *up, size_t up_bytes, void *down,
                               size_t down_bytes)
{
    if (b->rank > 0) {
        const int parent = rlx_tree_parent(b->rank);
        RLX_TRY(check(b, parent, rlx_socket_send(b->parent, up, up_bytes, deadline(b))));
        RLX_TRY(check(b, parent, rlx_socket_receive(b->parent, down, down_bytes, deadline(b))));
    }
    for (int i = b->nchildren - 1; i >= 0; i--)
        RLX_TRY(check(b, child_rank(b, i),
                      rlx_socket_send(b->children[i], down, down_bytes, deadline(b))));
    return rlxSuccess;
}

static rlxResult_t allgather(rlx_bootstrap *b, char *all, size_t bytes)
{
    size_t gathered = 1;
    for (int i = 0; i < b->nchildren; i++) {
        const size_t first = child_rank(b, i), count = rlx_min(1 << i, b->nranks - first);
        RLX_TRY(from_child(b, i, all + first * bytes, count * bytes));
        gathered += count;
    }
    return up_and_down(b, all + b->rank * bytes, gathered * bytes, all, b->nranks * bytes);
}

rlxResult_t rlx_bootstrap_allgather(rlx_bootstrap *b, const void *mine, size_t bytes, void *all)
{
    char *table = calloc(b->nranks, bytes);
    rlxResult_t result = table ? rlxSuccess : RLX_NO_MEMORY("an exchange among the ranks");
    if (table) {
        memcpy(table + b->rank * bytes, mine, bytes);
        result = allgather(b, table, bytes);
    }
    if (result != rlxSuccess) {
        rlx_bootstrap_close(b);
        free(table);
        table = NULL;
    }
    memcpy(all, &table, sizeof table);
    return result;
}

typedef struct {
    int rank;
    char stage[32];
    rlx_error error;
} vote;

rlxResult_t rlx_bootstrap_agree(rlx_bootstrap *b, const char *stage, rlxResult_t mine)
{
    if (!b->open)
        return mine != rlxSuccess
                   ? mine
                   : RLX_FAIL(rlxRemoteError, "rank %d has lost its connections to the other ranks",
                              b->rank);

    vote own = {.rank = b->rank}, first;
    snprintf(own.stage, sizeof own.stage, "%s", stage);
    rlx_error_keep(&own.error, mine);
    first = own;

    rlxResult_t result = rlxSuccess;
    for (int i = 0; i < b->nchildren && result == rlxSuccess; i++) {
        vote child;
        result = from_child(b, i, &child, sizeof child);
        if (result != rlxSuccess || first.error.result != rlxSuccess)
            continue;
        if (child.error.result != rlxSuccess)
            first = child;
        else if (strncmp(child.stage, own.stage, sizeof own.stage) != 0)
            rlx_error_keep(&first.error,
                           RLX_FAIL(rlxMismatch, "rank %d is in %s, but rank %d is in %.31s",
                                    b->rank, own.stage, child.rank, child.stage));
    }
    if (result == rlxSuccess)
        result = up_and_down(b, &first, sizeof first, &first, sizeof first);

    first.error.message[RLX_MESSAGE_BYTES - 1] = '\0';
    if (mine != rlxSuccess)
        return rlx_error_raise(&own.error);
    if (result != rlxSuccess)
        return result;
    if (first.error.result == rlxSuccess || first.error.result == rlxMismatch)
        return rlx_error_raise(&first.error);
    return RLX_FAIL(rlxRemoteError, "rank %d failed in %s: %.400s", first.rank, stage,
                    first.error.message);
}

rlxResult_t rlx_bootstrap_share_fd(rlx_bootstrap *b, int *fd)
{
    if (b->rank > 0)
        RLX_TRY(
            check(b, rlx_tree_parent(b->rank), rlx_socket_receive_fd(b->parent, fd, deadline(b))));
    for (int i = b->nchildren - 1; i >= 0; i--)
        RLX_TRY(check(b, child_rank(b, i), rlx_socket_send_fd(b->children[i], *fd, deadline(b))));
    return rlxSuccess;
}
