/* What the parts of the chaos program share. chaos.c says what it does. */
#ifndef RLX_TESTS_CHAOS_CHAOS_H
#define RLX_TESTS_CHAOS_CHAOS_H

#include "rig.h"

enum { MOST_FAULTS = SWITCHES - 1 };

typedef enum {
    KILL,
    EXIT,  /* one thread calls exit() whatever the other is doing */
    LEAVE, /* between two calls, by exit(), _exit() or destroy */
    ABORT,
    MISMATCH,
    STOP,
    CUT,
    PAUSE,  /* a stop that ends within 80% of the heartbeat */
    OUTAGE, /* such a cut */
    FAULT_KINDS
} fault_kind;

typedef enum {
    INIT,
    CALL,
    SPLIT,
    SHRINK,
    ALLOC,
    ONE_SIDED,
    DESTROY,
    MOMENTS,
    BETWEEN = MOMENTS /* for a rank that is in none of those */
} moment;

typedef enum { BY_DESTROY, BY_EXIT, BY_UNDERSCORE_EXIT, WAYS } way;

typedef struct {
    fault_kind kind;
    int victim;
    unsigned nodes;   /* a bit for each that a cut takes, the victim's among them */
    bool in_recovery; /* it comes while the ranks shrink after the first fault */
    bool loader;      /* a killed victim has a forked child that lives on */
    bool rejects;     /* an outage is a firewall's, which refuses packets */
    bool heals;       /* a cut ends while the ranks are giving each other up */
    bool resumes;     /* a stopped victim, once the others are done */
    way way;
    double delay;   /* from 0 to 1: how far into its moment it comes */
    double seconds; /* of a pause, an outage, or a cut that heals */
} fault;

/* All of a run that its seed decides. */
typedef struct {
    uint64_t seed;
    layout layout;
    moment moment;
    int nfaults;
    fault faults[MOST_FAULTS];
    int bystander;  /* no fault's victim */
    bool joined;    /* in init, the faults come when all ranks but the bystander have joined */
    bool symmetric; /* the calls have symmetric buffers, until one fails */
    bool insists;   /* a side that may not go on then passes RLX_SHRINK_MINORITY */
} plan;

/* How far a rank is with a run. The parent lets all pass from one to the next together. */
typedef enum { STARTED, READY, DONE, DESTROYED, CLEAN } stage;

/* Shared by a run's processes. Times are those of now(), and 0 until they happen. */
typedef struct {
    rlxUniqueId id;
    atomic_bool has_id;
    atomic_int stage;
    atomic_int turns;  /* that ranks have begun of the moment's loop, negated when it is over */
    atomic_uint heirs; /* a bit for each rank of the side that went on without insisting */
    atomic_int refusals;
    struct {
        _Atomic double due, began, landed, ended; /* it has taken full effect when it has landed */
        atomic_int moment, loader;
    } faults[MOST_FAULTS];
    struct {
        atomic_int stage, moment;
        _Atomic double noticed, went_on;
        atomic_bool timed_out;
        atomic_bool woken; /* its stop or its cut has ended, so any rank may have given it up */
        const char *_Atomic doing;
    } ranks[MOST_RANKS];
} shared_state;

static inline bool is_harmless(const fault *f) { return f->kind == PAUSE || f->kind == OUTAGE; }
static inline bool is_silence(const fault *f) { return f->kind >= STOP; }
static inline bool is_cut(const fault *f) { return f->kind == CUT || f->kind == OUTAGE; }

static inline bool ends_process(const fault *f)
{
    return f->kind == KILL || f->kind == EXIT || (f->kind == LEAVE && f->way != BY_DESTROY);
}

static inline bool does_harm(const plan *p)
{
    return !is_harmless(&p->faults[0]) || !is_harmless(&p->faults[p->nfaults - 1]);
}

/* After a short outage, UCX or libfabric may be so slow to send again that the ranks go on over
 * TCP. */
static inline bool may_warn(const plan *p)
{
    return does_harm(p) || (p->layout.transport >= UCX &&
                            (is_cut(&p->faults[0]) || is_cut(&p->faults[p->nfaults - 1])));
}

static inline double init_timeout(void) { return 2 * options.heartbeat; }

static inline void record_beginning(const plan *p, shared_state *job_state, int index)
{
    job_state->faults[index].moment = job_state->ranks[p->faults[index].victim].moment;
    job_state->faults[index].began = now();
}

/* chaos_plan.c. Runs whose seeds differ by a multiple of LAYOUTS have the same layout. */
enum { LAYOUTS = 500 };
extern const char *const fault_names[], *const moment_names[];
plan make_plan(uint64_t seed);
void print_plan(FILE *out, const plan *p);

/* chaos_rank.c. A rank ends with status 1 if anything is not as promised. */
void warm_up(const layout *l, int rank);
void take_part(const plan *p, shared_state *job_state, int rank);

#endif
