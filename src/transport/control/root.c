#include "transport/control/root.h"

#include "base/clock.h"
#include "base/thread.h"
#include "transport/control/socket.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* For one rank to take a message. */
#define REPLY_SECONDS 10

/* For a process whose init call was refused to call again, before the waiting ranks are told. */
#define RETRY_SECONDS 2

typedef struct {
    rlx_address address;
    uint64_t process;
    bool here;
} member;

typedef struct {
    rlx_listener *listener;
    rlx_secret secret;
    uint64_t node;
    int nranks, first_rank; /* as the first to arrive has it; 0 ranks until then */
    int heard;
    int awaited; /* the highest count that any rank has given */
    member *members;
    double deadline, timeout;
    rlx_error failure;
    rlx_greeting refusal; /* in force while its error is set */
    double refusal_deadline;
} root;

static int tell(const root *r, int rank)
{
    rlx_greeting verdict = {r->secret, RLX_VERSION_CODE, RLX_GREET_VERDICT, .error = r->failure};
    int fd;
    verdict.address = r->members[rlx_tree_parent(rank)].address;
    const int errnum =
        rlx_greet(&r->members[rank].address, r->node, &verdict, rlx_now() + REPLY_SECONDS, &fd);
    rlx_socket_close(&fd);
    return errnum;
}

/* Ranks in this process come last: once told, they may exit and take this thread with them. */
static void tell_everyone(root *r)
{
    for (int last = 0; last < 2; last++) {
        for (int rank = 0; rank < r->nranks; rank++) {
            const member *m = &r->members[rank];
            const int errnum =
                m->here && (m->process == rlx_process_token()) == last ? tell(r, rank) : 0;
            if (errnum && r->failure.result == rlxSuccess) {
                rlx_error_report(errnum, "rank %d joined and then could not be reached", rank);
                rlx_error_keep(&r->failure, rlxRemoteError);
                tell_everyone(r);
                return;
            }
        }
    }
}

static void fail(root *r, rlxResult_t result)
{
    if (result == rlxSuccess || r->failure.result != rlxSuccess)
        return;
    rlx_error_keep(&r->failure, result);
    tell_everyone(r);
}

static rlxResult_t enrol(root *r, const rlx_greeting *hello)
{
    if (hello->version != RLX_VERSION_CODE)
        return RLX_FAIL(
            rlxMismatch,
            "rank %d has rlx version %d and the root has %d: use one version on all ranks",
            hello->rank, hello->version, RLX_VERSION_CODE);
    if (hello->nranks > RLX_MAX_RANKS || hello->rank < 0 || hello->rank >= hello->nranks)
        return RLX_REFUSE("a rank joined as rank %d of %d", hello->rank, hello->nranks);
    if (!r->members) {
        r->members = calloc(hello->nranks, sizeof *r->members);
        if (!r->members)
            return RLX_NO_MEMORY("the list of ranks");
        r->nranks = hello->nranks;
        r->first_rank = hello->rank;
    }
    if (hello->nranks != r->nranks)
        return RLX_FAIL(rlxMismatch,
                        "rank %d joined a communicator of %d ranks, but rank %d one of %d",
                        hello->rank, hello->nranks, r->first_rank, r->nranks);
    if (r->members[hello->rank].here)
        return RLX_REFUSE("two callers joined as rank %d: give each a rank of its own, and use an "
                          "ID for one communicator only",
                          hello->rank);
    r->members[hello->rank] = (member){hello->address, hello->process, true};
    return rlxSuccess;
}

static void stop_listening(root *r)
{
    rlx_listener_close(r->listener);
    r->listener = NULL;
}

static void hear_hello(root *r, const rlx_greeting *hello, int fd)
{
    const double now = rlx_now();
    r->heard++;
    if (hello->nranks > r->awaited)
        r->awaited = hello->nranks;
    /* Before any rank can return, so that the port is free and a reused ID fails at once. */
    if (r->heard >= r->awaited)
        stop_listening(r);
    if (r->failure.result == rlxSuccess)
        fail(r, enrol(r, hello));
    if (hello->process == r->refusal.process && hello->rank == r->refusal.rank)
        r->refusal.error.result = rlxSuccess;
    r->timeout = fmin(r->timeout, hello->timeout);
    r->deadline = now + r->timeout;
    r->refusal_deadline = now + RETRY_SECONDS;
    rlx_socket_send(fd, &r->failure, sizeof r->failure, now + REPLY_SECONDS);
}

static rlxResult_t report_missing(const root *r)
{
    char list[200] = "";
    size_t used = 0;
    for (int rank = 0; rank < r->nranks && used < sizeof list; rank++)
        if (!r->members[rank].here)
            used += snprintf(list + used, sizeof list - used, "%srank %d", used ? ", " : "", rank);
    return RLX_FAIL(rlxTimeout, "%d of %d ranks did not join within %g s (RLX_TIMEOUT): %s%s",
                    r->nranks - r->heard, r->nranks, r->timeout, list,
                    used < sizeof list ? "" : "...");
}

/* After a failure it stays until the deadline, to give latecomers the reason. */
static void serve(root *r)
{
    while (r->heard < r->awaited || r->heard == 0) {
        const bool refused =
            r->heard && r->refusal.error.result != rlxSuccess && r->failure.result == rlxSuccess;
        rlx_greeting greeting;
        int fd = -1;
        const int errnum = rlx_listener_accept(
            r->listener, refused ? fmin(r->deadline, r->refusal_deadline) : r->deadline, &greeting,
            &fd);

        if (errnum == ETIMEDOUT && refused) {
            if (++r->heard >= r->awaited)
                stop_listening(r);
            fail(r, RLX_FAIL(rlxRemoteError, "rank %d could not join: %.400s", r->refusal.rank,
                             r->refusal.error.message));
        } else if (errnum) {
            /* If descriptors ran out, telling the ranks needs the listener's. */
            stop_listening(r);
            if (r->failure.result == rlxSuccess)
                fail(r, errnum == ETIMEDOUT
                            ? report_missing(r)
                            : RLX_FAIL_ERRNO(errnum, "the root cannot accept ranks"));
            return;
        } else if (greeting.kind == RLX_GREET_HELLO) {
            hear_hello(r, &greeting, fd);
        } else if (greeting.kind == RLX_GREET_REFUSED) {
            r->refusal = greeting;
            r->refusal_deadline = rlx_now() + RETRY_SECONDS;
        }
        rlx_socket_close(&fd);
    }
    if (r->failure.result == rlxSuccess)
        tell_everyone(r);
}

static void release(root *r)
{
    rlx_listener_close(r->listener);
    free(r->members);
    free(r);
}

static void *run(void *arg)
{
    serve(arg);
    release(arg);
    return NULL;
}

rlxResult_t rlx_root_start(rlx_ticket *ticket, uint64_t node)
{
    root *r = malloc(sizeof *r);
    if (!r)
        return RLX_NO_MEMORY("the root");
    *r = (root){.secret = ticket->secret, .node = node, .deadline = INFINITY, .timeout = INFINITY};

    pthread_t thread;
    rlxResult_t result = rlx_listener_open(&ticket->root, &ticket->secret, &r->listener);
    if (result == rlxSuccess)
        result = rlx_thread_start(&thread, "rlx-root", run, r);
    if (result == rlxSuccess)
        pthread_detach(thread);
    else
        release(r);
    return result;
}
