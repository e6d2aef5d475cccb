/* Builds the bootstrap's tree, through a root or through a parent communicator. */
#include "transport/control/bootstrap.h"

#include "base/clock.h"
#include "transport/control/socket.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

#define EXCUSE_SECONDS 1

/* The root knows who is missing, so it gets the time to say so. */
#define VERDICT_GRACE_SECONDS 2

typedef struct {
    rlx_listener *listener;
    rlx_greeting greeting; /* this rank's, with its address */
} joiner;

static void init(rlx_bootstrap *b, int rank, int nranks, const rlx_settings *settings)
{
    *b = (rlx_bootstrap){
        .rank = rank, .nranks = nranks, .timeout = settings->timeout, .open = true, .parent = -1};
    for (int step = 1; !(rank & step) && rank + step < nranks; step *= 2)
        b->children[b->nchildren++] = -1;
}

static rlxResult_t check_room(int count)
{
    const int errnum = rlx_socket_check_room(count);
    if (errnum)
        return RLX_FAIL_ERRNO(errnum, "init needs %d more descriptors (ulimit -n)", count);
    return rlxSuccess;
}

rlxResult_t rlx_bootstrap_check_room(int nranks, const rlx_settings *settings)
{
    rlx_address address;
    int doors = 1;
    RLX_TRY(rlx_address_choose(settings, &address));
    for (int i = 0; i < RLX_MAX_ENDPOINTS; i++)
        doors += address.endpoints[i].family != 0;
    /* The root and each rank listen. Both ends of a rank's connections are here: the one to its
     * parent, and one at a time with the root. */
    return check_room((nranks + 1) * (doors + 4));
}

/* A rank that ran out of descriptors for its `connections` later on could tell nobody, and its
 * neighbours in the tree would wait for it. */
static rlxResult_t start_listening(joiner *j, const rlx_secret *secret,
                                   const rlx_settings *settings, int connections)
{
    j->greeting = (rlx_greeting){*secret, RLX_VERSION_CODE, .process = rlx_process_token(),
                                 .timeout = settings->timeout};
    RLX_TRY(rlx_address_choose(settings, &j->greeting.address));
    j->greeting.address.node = rlx_node_key(settings);
    RLX_TRY(rlx_listener_open(&j->greeting.address, secret, &j->listener));
    const rlxResult_t result = check_room(connections);
    if (result != rlxSuccess) {
        rlx_listener_close(j->listener);
        j->listener = NULL;
    }
    return result;
}

static rlxResult_t call_parent(rlx_bootstrap *b, joiner *j, const rlx_address *parent)
{
    if (b->rank == 0)
        return rlxSuccess;
    j->greeting.kind = RLX_GREET_CHILD;
    j->greeting.rank = b->rank;
    const int errnum = rlx_greet(parent, j->greeting.address.node, &j->greeting,
                                 rlx_now() + b->timeout, &b->parent);
    if (!errnum)
        return rlxSuccess;
    rlx_error_report(errnum, "rank %d cannot reach rank %d", b->rank, rlx_tree_parent(b->rank));
    return rlxRemoteError;
}

static int missing_child(const rlx_bootstrap *b)
{
    for (int i = 0; i < b->nchildren; i++)
        if (b->children[i] < 0)
            return b->rank + (1 << i);
    return -1;
}

/* A child may call before the root's verdict has come. */
static rlxResult_t take_calls(rlx_bootstrap *b, joiner *j, bool need_verdict)
{
    /* The root's own limit starts again with each rank that arrives. */
    double deadline =
        rlx_now() + b->timeout * (need_verdict ? b->nranks : 1) + VERDICT_GRACE_SECONDS;
    while (need_verdict || missing_child(b) >= 0) {
        rlx_greeting call;
        int fd = -1;
        const int errnum = rlx_listener_accept(j->listener, deadline, &call, &fd);
        if (errnum == ETIMEDOUT && need_verdict)
            return RLX_FAIL(
                rlxTimeout,
                "rank %d heard no more from the process that made the unique ID (RLX_TIMEOUT)",
                b->rank);
        if (errnum == ETIMEDOUT)
            return RLX_FAIL(rlxTimeout, "rank %d waited %g s (RLX_TIMEOUT) for rank %d to connect",
                            b->rank, b->timeout, missing_child(b));
        if (errnum)
            return RLX_FAIL_ERRNO(errnum, "rank %d cannot accept connections", b->rank);

        for (int i = 0; call.kind == RLX_GREET_CHILD && i < b->nchildren; i++) {
            if (call.rank == b->rank + (1 << i) && b->children[i] < 0) {
                b->children[i] = fd;
                fd = -1;
            }
        }
        rlx_socket_close(&fd);
        if (call.kind == RLX_GREET_VERDICT)
            RLX_TRY(rlx_error_raise(&call.error));
        if (call.kind == RLX_GREET_VERDICT && need_verdict) {
            need_verdict = false;
            deadline = rlx_now() + b->timeout;
            RLX_TRY(call_parent(b, j, &call.address));
        }
    }
    return rlxSuccess;
}

static int say_hello(const joiner *j, const rlx_address *root, double deadline, rlx_error *answer)
{
    int fd;
    int errnum = rlx_greet(root, j->greeting.address.node, &j->greeting, deadline, &fd);
    if (!errnum)
        errnum = rlx_socket_receive(fd, answer, sizeof *answer, deadline);
    rlx_socket_close(&fd);
    answer->message[RLX_MESSAGE_BYTES - 1] = '\0';
    return errnum;
}

static rlxResult_t enrol(const rlx_bootstrap *b, joiner *j, const rlx_address *root, bool patient)
{
    const double deadline = rlx_now() + b->timeout;
    rlx_error answer;
    int errnum;

    j->greeting.kind = RLX_GREET_HELLO;
    j->greeting.rank = b->rank;
    j->greeting.nranks = b->nranks;
    for (int tries = 1;
         (errnum = say_hello(j, root, deadline, &answer)) && patient && rlx_now() < deadline;
         tries++)
        rlx_sleep(fmin(0.2, 1e-3 * tries));
    if (!errnum)
        return rlx_error_raise(&answer);

    const rlx_endpoint_name where = rlx_endpoint_describe(root->endpoints);
    if (patient)
        rlx_error_report(errnum,
                         "rank %d was not let in by rank 0 at %s within %g s (RLX_TIMEOUT); check "
                         "the address, and that RLX_SECRET is the same",
                         b->rank, where.text, b->timeout);
    else if (root->node == j->greeting.address.node)
        rlx_error_report(errnum,
                         "rank %d cannot join: the unique ID has been used, or the process that "
                         "made it has ended",
                         b->rank);
    else
        rlx_error_report(errnum,
                         "rank %d cannot reach the maker of the unique ID at %s; check "
                         "RLX_SOCKET_IFNAME there, and that the ID is unused",
                         b->rank, where.text);
    return patient || errnum == ETIMEDOUT ? rlxTimeout : rlxRemoteError;
}

rlxResult_t rlx_bootstrap_join(rlx_bootstrap *b, const rlx_ticket *ticket, int rank, int nranks,
                               const rlx_settings *settings, bool patient)
{
    joiner j = {0};
    init(b, rank, nranks, settings);
    /* Beside its children, a rank talks to its parent and the root. */
    rlxResult_t result = start_listening(&j, &ticket->secret, settings, b->nchildren + 2);
    if (result != rlxSuccess)
        rlx_bootstrap_excuse(ticket, rank, result);
    if (result == rlxSuccess)
        result = enrol(b, &j, &ticket->root, patient);
    if (result == rlxSuccess)
        result = take_calls(b, &j, true);
    rlx_listener_close(j.listener);
    return result;
}

void rlx_bootstrap_excuse(const rlx_ticket *ticket, int rank, rlxResult_t result)
{
    /* The settings may be what was refused. RLX_HOSTID is then unknown, and the network is used. */
    static const rlx_settings plain;
    rlx_greeting excuse = {ticket->secret, RLX_VERSION_CODE, RLX_GREET_REFUSED, rank,
                           .process = rlx_process_token()};
    int fd;
    rlx_error_keep(&excuse.error, result);
    rlx_greet(&ticket->root, rlx_node_key(&plain), &excuse, rlx_now() + EXCUSE_SECONDS, &fd);
    rlx_socket_close(&fd);
}

typedef struct {
    int color, key, rank;
    rlx_secret secret; /* of its own listener */
    rlx_address address;
} applicant;

static int compare_applicants(const void *left, const void *right)
{
    const applicant *a = left, *b = right;
    if (a->color != b->color)
        return a->color < b->color ? -1 : 1;
    if (a->key != b->key)
        return a->key < b->key ? -1 : 1;
    return a->rank - b->rank;
}

static rlxResult_t join_team(rlx_bootstrap *b, joiner *j, applicant *all, int count,
                             const applicant *me, const rlx_settings *settings)
{
    int first = 0, size = 0, rank = 0;
    qsort(all, count, sizeof *all, compare_applicants);
    while (all[first].color != me->color)
        first++;
    for (; first + size < count && all[first + size].color == me->color; size++)
        if (all[first + size].rank == me->rank)
            rank = size;

    const applicant *parent = &all[first + rlx_tree_parent(rank)];
    init(b, rank, size, settings);
    j->greeting.secret = parent->secret;
    RLX_TRY(call_parent(b, j, &parent->address));
    return take_calls(b, j, false);
}

rlxResult_t rlx_bootstrap_split(rlx_bootstrap *b, rlx_bootstrap *parent, int color, int key,
                                const rlx_settings *settings, rlxResult_t so_far)
{
    applicant me = {.color = color, .key = key, .rank = parent->rank}, *all = NULL;
    joiner j = {0};
    rlxResult_t result = so_far;

    if (result == rlxSuccess)
        result = rlx_random(&me.secret, sizeof me.secret);
    if (result == rlxSuccess && color >= 0)
        result = start_listening(&j, &me.secret, settings, 1 + (int)log2(parent->nranks));
    me.address = j.greeting.address;
    result = rlx_bootstrap_agree(parent, "rlxCommSplit", result);
    if (result == rlxSuccess)
        result = rlx_bootstrap_allgather(parent, &me, sizeof me, &all);
    if (result == rlxSuccess && color >= 0)
        result = join_team(b, &j, all, parent->nranks, &me, settings);
    rlx_listener_close(j.listener);
    free(all);
    return result;
}
