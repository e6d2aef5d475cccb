/* Lets a rank ask another on its node to do something now, whatever that one's program is doing.
 *
 * Each rank has a thread that answers, and a socket to it that all ranks got at init. A request is
 * a new connection, which is passed over that socket. So there is no address to find or to guard,
 * and one rank's requests are served in the order in which it made them. Any thread may ask. */
#pragma once

#include "transport/shm/node.h"

#include <pthread.h>

#define RLX_SERVICE_RANKS RLX_MAX_CLIQUE
#define RLX_MAX_REQUEST_BYTES 256

/* Only the thread calls these. */
typedef struct {
    /* Returns the answer, which is 0 for a failure. `fd` is -1, or lasts until this returns. */
    uint64_t (*serve)(void *user, const void *request, int fd);
    /* Called at the start, after each request or wake, and when the seconds that it returned have
     * passed. Those may be INFINITY. */
    double (*tick)(void *user);
    void *user;
    size_t request_bytes;
} rlx_service_hooks;

typedef struct {
    const rlx_node *node;
    rlx_service_hooks hooks;
    int incoming, wake;
    int outgoing[RLX_SERVICE_RANKS]; /* by local rank */
    pthread_t thread;
    bool has_thread;
    atomic_bool stops;
} rlx_service;

/* Collective on a node of up to RLX_SERVICE_RANKS. A service of all zeros may be closed, and so may
 * one whose opening failed. It must not move in memory. */
rlxResult_t rlx_service_open(rlx_service *service, const rlx_node *node, rlx_service_hooks hooks);
void rlx_service_close(rlx_service *service);

/* Ends the thread, as closing does. The rank can still ask others. */
void rlx_service_stop(rlx_service *service);

/* Makes the thread tick. It takes no lock. */
void rlx_service_wake(rlx_service *service);

/* Sends `request`, and `fd` unless that is -1, to each local rank that has a bit in `ranks`.
 *
 * With `answers`, which is by local rank, it waits for them and returns whether all are successes.
 * It gives up after RLX_SERVICE_SECONDS, since a rank may be frozen or in a call that waits for
 * this one. Of the answering threads, only that of local rank 0 may wait in this way. */
#define RLX_SERVICE_SECONDS 2.0
bool rlx_service_ask(rlx_service *service, unsigned ranks, const void *request, int fd,
                     uint64_t *answers);
