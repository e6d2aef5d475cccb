/* Several instances of a network in one thread, with checks in place of rlx. */
#ifndef RLX_TESTS_NET_RIG_H
#define RLX_TESTS_NET_RIG_H

#include "../support/runner.h"
#include "base/util.h"

#include <rlx/net.h>

/* Drives every open end until `condition` holds. */
#define AWAIT(condition)                                                                           \
    for (const double awaited = deadline(); !(condition); drive_all())                             \
    CHECK(in_time(awaited) && #condition)

double deadline(void);
bool in_time(double limit);

extern const rlxNet_t *tested;

/* For suite.c: arm() gives a timer, as the network has nothing to wait on. */
extern bool can_only_nap;

typedef struct transfer transfer;

typedef struct {
    rlxNetSetup_t setup;
    void *instance; /* NULL once closed */
    char address[RLX_NET_MAX_ADDRESS_BYTES];
    size_t address_bytes;

    int begun, received, sent, rejected, losses; /* `sent` counts puts, gets and flushes too */
    int lost_peer;
    char reason[512];
    uint64_t id_sum; /* of the messages received, whose bytes have all been checked */
    bool rejects;
    rlxNetBuffer_t arena; /* if it has data, messages arrive there */
    transfer *transfers;
} end;

/* Ends with the same `job` share a secret. */
end *open_end(int rank, int nranks, int job);
void connect_to(end *from, const end *to);

/* Frees the buffers of unfinished transfers, so a network that still uses one is caught. */
void close_end(end *e, double seconds);

/* Closes in another thread while the other ends are driven. */
void close_end_gently(end *e);

/* Closes and frees every end. */
void close_all(void);

/* Sends `bytes` that follow from `id`. */
void send_to(end *from, int peer, uint64_t id, size_t bytes);
void send_from(end *from, int peer, uint64_t id, rlxNetBuffer_t buffer);

/* Counts as `sent` when it is done. */
void *make_token(end *e);

void fill(void *data, size_t bytes, uint64_t id);
bool is_filled(const void *data, size_t bytes, uint64_t id);

/* Whether anything moved. */
bool drive(end *e);
void drive_all(void);

/* Long enough for what should not happen to show. */
void drive_a_while(void);

/* Runs the tests of suite.c that `argv` names, or all, and closes every end after each. Only a
 * network that `reports_losses` has to notice a peer that has gone. */
void run_suite(bool reports_losses, int argc, char **argv);

#endif
