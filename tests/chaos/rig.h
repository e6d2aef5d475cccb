/* What `chaos` and `random_programs` share: a job's layout, the processes that are its ranks, and
 * the loop that runs many jobs at once. Each job has a parent process, which starts and judges it.
 */
#ifndef RLX_TESTS_CHAOS_RIG_H
#define RLX_TESTS_CHAOS_RIG_H

#include "support/process.h"

#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

enum { MOST_RANKS = 8, MOST_NODES = 4, SWITCHES = 3 };

/* A job that takes this long hangs. Calls wait longer, so that no timeout hides a hang. */
#define HANG_SECONDS (2 * options.slack + 10 * options.heartbeat)
#define TIMEOUT_SECONDS 300

typedef enum { SHM, TCP, UCX, OFI, TRANSPORTS } transport;

typedef struct {
    int nranks, nodes, node_of[MOST_RANKS];
    transport transport;
    bool device;
    bool ipv6, decoy; /* a first interface that leads nowhere */
} layout;

typedef struct {
    int runs, jobs;
    uint64_t seed;
    double heartbeat, slack;
    int loopback, verbose;
    int ofi; /* every job is on several nodes, over libfabric */
    bool ucx, device, firewall;
} rig_options;

extern rig_options options;

static inline double now(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

static inline uint64_t mix(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

/* From 0 to `bound` - 1. C leaves the order of an expression's operands open, so a seed means the
 * same to every compiler only if each expression draws once. */
static inline int draw(uint64_t *state, int bound)
{
    return (int)(mix(*state += 0x9e3779b97f4a7c15) % bound);
}

#define DRAW_FROM(state, list) (list)[draw(state, sizeof(list) / sizeof *(list))]

/* rig.c, for the main process. */

/* Reads the flags into `options`, and finds out what this machine has. */
void rig_open(int argc, char **argv);

/* Calls `job` with 0 to `count` - 1, each in a process of its own, `options.jobs` at a time. */
void run_jobs(int count, void (*job)(int));

/* One layout in `device_odds` has GPUs, whose simulation takes most of the CPU time. */
layout draw_layout(uint64_t *state, int most_ranks, int device_odds);
void print_layout(FILE *out, const layout *l);

typedef struct {
    int all, device, transports[TRANSPORTS];
} layout_counts;

void count_layout(layout_counts *counts, const layout *l);
void print_layout_counts(const layout_counts *counts);

/* Sorts the `count` times, and prints their number, median and worst. */
void print_times(double *seconds, int count);

/* For a job's parent. From here on stderr is the job's log, and so are its ranks' stderr and
 * stdout.
 */
void job_open(const layout *l);
bool log_is_empty(void);

/* Empties the log. If `heading` is not NULL, prints that and the log first, in one piece. */
void log_flush(const char *heading);

/* Whether every process and file of the job has gone. */
bool job_left_nothing(void);

/* A job's processes keep their state in shared memory, and announce() each change to it. The parent
 * also wakes when a rank ends or stops. */
void announce(void);
unsigned count_announcements(void);
void await_announcement(unsigned seen, double deadline);

#define AWAIT(condition)                                                                           \
    for (unsigned seen_; seen_ = count_announcements(), !(condition);)                             \
    await_announcement(seen_, now() + HANG_SECONDS)

/* For a rank. */
void rank_open(const layout *l, int rank);
void sleep_until(double time);

/* Waits until this process has no thread, mapping or descriptor of rlx's. */
void rank_check_nothing_is_left(int rank);

/* network.c. A job's nodes are network namespaces, which start on switch 0. */

/* Moves this process into namespaces of its own; false if that is not allowed. */
bool network_make(const layout *l);
void network_enter(int node);

/* The node's link stays up, and its packets reach only the nodes on the same switch. */
void network_move(int node, int from_switch, int to_switch);

/* The node answers TCP with ICMP's "port unreachable", or stops that. False if nft fails. */
bool network_reject(int node, bool on);

#endif
