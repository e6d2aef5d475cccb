/* Several instances of a network in one thread, with rlx's part played by checks. */
#ifndef RLX_TESTS_NET_RIG_H
#define RLX_TESTS_NET_RIG_H

#include "base/util.h"

#include <rlx/net.h>

#define CHECK(condition) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == rlxSuccess)

/* Drives every open end until `condition` holds. */
#define AWAIT(condition)                                                                           \
    for (const double awaited = deadline(); !(condition); drive_all())                             \
    CHECK(in_time(awaited) && #condition)

_Noreturn void fail_at(const char *file, int line, const char *what);
double deadline(void);
bool in_time(double limit);

extern const rlxNet_t *tested;

typedef struct parcel parcel;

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
    parcel *parcels;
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

typedef struct {
    const char *name;
    void (*run)(void);
} test_case;

#define CASE(name) ((test_case){#name, name})

/* Runs those that `argv` names, or all. */
void run_cases(const test_case *cases, size_t count, int argc, char **argv);

/* suite.c. Only a network that `notices_loss` has to report a peer that has gone. */
void run_suite(bool notices_loss, int argc, char **argv);

#endif
