/* What one rank does in a chaos run. chaos_judge.c says whether what it sees is right. */
#include "calls.h"
#include "chaos_judge.h"

#include <math.h>
#include <pthread.h>
#include <rlx/info.h>
#include <rlx/rma.h>

enum { MOST_BYTES = 1 << 17, MOST_DEVICE_BYTES = 1 << 14, WINDOW_BYTES = 4096 };
enum { ROOM = 2 * MOST_RANKS * MOST_BYTES };

static const plan *p;
static shared_state *job_state;
static int rank;
static char *memory, *ordinary_memory; /* for the buffers of one call */

static rlxComm_t failed_on_stream; /* until judged() has judged that */
static team world;       /* its communicator is NULL before init, and once this rank is out */
static const fault *own; /* of which this rank is the victim, or NULL */
static pthread_t striker;
static bool has_striker, has_insisted;
static char *window;        /* symmetric memory: a signal, and an inbox behind it */
static double init_seconds; /* of the last init that succeeded */

static void doing(const char *what) { job_state->ranks[rank].doing = what; }
static void enter(moment m) { job_state->ranks[rank].moment = m; }

static rlxResult_t finish(rlxResult_t result)
{
    enter(BETWEEN);
    return result;
}

static void pass(stage s, const char *what)
{
    doing(what);
    job_state->ranks[rank].stage = s;
    announce();
    AWAIT(job_state->stage >= (int)s);
}

static rlxResult_t async_error(rlxComm_t comm)
{
    rlxResult_t error;
    CHECK(rlxCommGetAsyncError(comm, &error) == rlxSuccess);
    return error;
}

static rlxResult_t stream_error(rlxComm_t comm)
{
    const rlxResult_t error = async_error(comm);
    failed_on_stream = error ? comm : NULL;
    return error;
}

/* Faults */

static int own_index(void) { return (int)(own - p->faults); }

static void land(void)
{
    job_state->faults[own_index()].landed = now();
    announce();
}

static void *strike(void *comm)
{
    sleep_until(job_state->faults[own_index()].due);
    if (own->loader) {
        const pid_t pid = fork();
        if (pid == 0) {
            sleep(TIMEOUT_SECONDS);
            _exit(0);
        }
        job_state->faults[own_index()].loader = pid;
    }
    record_beginning(p, job_state, own_index());
    if (own->kind == KILL)
        kill(getpid(), SIGKILL);
    if (own->kind == EXIT)
        exit(0);
    CHECK(rlxCommAbort(comm) == rlxSuccess);
    land();
    return NULL;
}

/* Sets the time of this rank's fault, somewhere in the next `seconds`. */
static void arm(bool in_recovery, double seconds)
{
    if (!own || own->in_recovery != in_recovery || job_state->faults[own_index()].due)
        return;
    job_state->faults[own_index()].due =
        now() + (p->joined ? options.heartbeat / 4 : seconds * own->delay);
    announce();
    has_striker = own->kind == KILL || own->kind == EXIT || own->kind == ABORT;
    CHECK(!has_striker || pthread_create(&striker, NULL, strike, world.comm) == 0);
}

/* Waits for a fault that this rank brings on itself. Returns whether the rank is out. */
static bool inject_own_fault(void)
{
    if (!own || !job_state->faults[own_index()].due)
        return false;
    if (has_striker)
        CHECK(pthread_join(striker, NULL) == 0);
    has_striker = false;
    if (own->kind == LEAVE && world.comm) {
        record_beginning(p, job_state, own_index());
        if (own->way == BY_EXIT)
            exit(0);
        if (own->way == BY_UNDERSCORE_EXIT)
            _exit(0);
        rlxCommDestroy(world.comm);
        world.comm = NULL;
        land();
    }
    return own->kind == LEAVE || own->kind == ABORT;
}

static bool have_landed(bool in_recovery_too)
{
    for (int i = 0; i < p->nfaults; i++)
        if (!job_state->faults[i].landed && (in_recovery_too || !p->faults[i].in_recovery))
            return false;
    return true;
}

/* Calls */

static call pick(const team *t, call_kind kind, uint64_t number)
{
    const bool device = p->layout.device;
    uint64_t state = mix(p->seed) + number;
    if (kind == CALL_KINDS)
        kind = draw(&state, SEND);
    return draw_call(&state, kind, t->count, device, device ? MOST_DEVICE_BYTES : MOST_BYTES);
}

/* A stream call that was queued has either the right output or all-ones bytes. */
static rlxResult_t complete(const team *t, const part *mine, rlxResult_t result)
{
    const bool was_queued = mine->call.device && result == rlxSuccess;
    stream_wait(mine->call.device);
    enter(BETWEEN);
    if (was_queued)
        result = stream_error(t->comm);
    if (was_queued || result == rlxSuccess)
        call_check(mine, result != rlxSuccess);
    return result;
}

static rlxResult_t make_call(const team *t, call c)
{
    const part mine = call_prepare(&c, t->rank, memory);
    enter(CALL);
    return complete(t, &mine, call_post(&mine, t->comm));
}

static rlxResult_t make_odd_call(call c)
{
    const int way_to_differ = (int)(c.salt % 5);
    if (way_to_differ == 0)
        c.count++;
    else if (way_to_differ == 1)
        c.count = c.count > 64 ? 1 : MOST_DEVICE_BYTES;
    else if (way_to_differ == 2)
        c.type = c.type == rlxInt32 ? rlxUint32 : rlxInt32;
    else if (way_to_differ == 3)
        c.op = c.op == rlxMax ? rlxMin : rlxMax;
    else
        c.kind = c.in_place ? BARRIER : BROADCAST;
    const part mine = call_prepare(&c, rank, memory);
    enter(CALL);
    record_beginning(p, job_state, own_index());
    land();
    const rlxResult_t result = call_post(&mine, world.comm);
    stream_wait(c.device);
    return finish(result ? result : stream_error(world.comm));
}

/* Judges the result of a call on the team's communicator. */
static rlxResult_t judged(const team *t, rlxResult_t result)
{
    if (result == rlxSuccess)
        return result;
    if (!job_state->ranks[rank].noticed)
        job_state->ranks[rank].noticed = now();
    memory = ordinary_memory;
    job_state->ranks[rank].timed_out |= result == rlxTimeout;
    judge_failure(t, result, failed_on_stream);
    failed_on_stream = NULL;
    return result;
}

static rlxResult_t init(void)
{
    rlxConfig_t config = RLX_CONFIG_INITIALIZER;
    /* Where no rank falls silent, the faults must be found without a heartbeat's help. */
    if (is_silence(&p->faults[0]) || is_silence(&p->faults[p->nfaults - 1]))
        config.heartbeat = options.heartbeat;
    if (p->moment == INIT && does_harm(p))
        config.timeout = init_timeout();
    doing("in init");
    enter(INIT);
    const double began = now();
    const rlxResult_t result =
        finish(rlxCommInitRankConfig(&world.comm, world.count, job_state->id, rank, &config));
    if (result == rlxSuccess && p->moment != INIT)
        init_seconds = fmin(now() - began, 0.1);
    CHECK(result != rlxSuccess || rlxCommSetTimeout(world.comm, TIMEOUT_SECONDS) == rlxSuccess);
    return result;
}

/* The children number their ranks backwards, so that a number from the wrong one is noticed. */
static rlxResult_t split(int turn)
{
    const int colors = 1 + (int)(mix(p->seed + turn) % 2);
    team child = {0};
    for (int other = world.count - 1; other >= 0; other--) {
        if (other == rank)
            child.rank = child.count;
        if (other % colors == rank % colors)
            child.members[child.count++] = other;
    }
    enter(SPLIT);
    rlxResult_t result =
        judged(&world, finish(rlxCommSplit(world.comm, rank % colors, -rank, &child.comm, NULL)));
    if (result != rlxSuccess)
        return result;
    result = judged(&child, make_call(&child, pick(&child, ALL_REDUCE, turn)));
    enter(DESTROY);
    const rlxResult_t destroyed = finish(rlxCommDestroy(child.comm));
    child.comm = NULL;
    if (result == rlxSuccess)
        judged(&child, destroyed);
    return rlxSuccess; /* the other child's ranks are in the next split, so this one goes there */
}

static rlxMemKind_t memory_kind(void) { return p->layout.device ? rlxMemDevice : rlxMemHost; }

/* The first turns make the heap grow, and the later ones reuse it. */
static rlxResult_t allocate(int turn)
{
    void *piece;
    enter(ALLOC);
    const rlxResult_t result = finish(
        rlxSymAlloc(&piece, turn < 3 ? (2 << 20 << turn) - 4096 : 4096, memory_kind(), world.comm));
    return result ? result : rlxSymFree(piece, world.comm);
}

static void open_window(void)
{
    const uint64_t zero = 0;
    CHECK(rlxSymAlloc((void **)&window, 256 + WINDOW_BYTES, memory_kind(), world.comm) == 0);
    memory_write(window, &zero, sizeof zero, p->layout.device);
    CHECK(make_call(&world, pick(&world, BARRIER, 0)) == rlxSuccess);
}

/* A shift by puts and signals. A wait for a signal names no sender, so it cannot tell that it needs
 * a rank that has died. The barrier can, and the bystander gets there without such a wait. */
static rlxResult_t exchange(int turn)
{
    call c = pick(&world, SHIFT, turn);
    c.count = 1 + c.count % (WINDOW_BYTES / 8);
    const part mine = call_prepare(&c, rank, memory);
    const size_t bytes = c.count * element_bytes(&c);
    rlxStream_t stream = stream_for(c.device);
    uint64_t *signal = (uint64_t *)window;
    enter(ONE_SIDED);
    rlxResult_t result = rlxPutSignal(window + 256, mine.in, bytes, signal, turn + 1,
                                      (rank + 1) % world.count, world.comm, stream);
    if (!result && (rank != p->bystander || world.count == 2))
        result = rlxWaitSignal(signal, turn + 1, world.comm, stream);
    result = result ? result : rlxBarrier(world.comm, stream);
    result = result ? result : rlxGet(mine.out, window + 256, bytes, rank, world.comm, stream);
    result = result ? result : rlxBarrier(world.comm, stream);
    stream_wait(c.device);
    result = finish(result ? result : stream_error(world.comm));
    if (result == rlxSuccess)
        call_check(&mine, false);
    return result;
}

static rlxResult_t take_turn(int turn)
{
    if (p->moment == SPLIT)
        return split(turn);
    if (p->moment == ALLOC)
        return judged(&world, allocate(turn));
    if (p->moment == ONE_SIDED)
        return judged(&world, exchange(turn));
    if (p->faults[0].kind != MISMATCH || turn == 0)
        return judged(&world, make_call(&world, pick(&world, CALL_KINDS, turn)));
    const call c = pick(&world, ALL_REDUCE, turn);
    return judged(&world, own && turn == 1 ? make_odd_call(c) : make_call(&world, c));
}

/* All ranks take the same number of turns: the first to reach one decides whether it is taken. */
static bool has_turn(int turn)
{
    int before = turn - 1;
    atomic_compare_exchange_strong(&job_state->turns, &before,
                                   turn > 1 && have_landed(false) ? -before : turn);
    return turn <= abs(atomic_load(&job_state->turns));
}

static rlxResult_t take_turns(void)
{
    rlxResult_t result = rlxSuccess;
    for (int turn = 1; result == rlxSuccess && has_turn(turn); turn++) {
        if (own && own->kind == LEAVE && turn > 3 * own->delay && inject_own_fault())
            break;
        result = take_turn(turn);
    }
    return result;
}

/* Going on */

/* One attempt, as in docs/failures.md. */
static rlxResult_t try_shrink(team *next)
{
    int lost[MOST_RANKS] = {p->faults[0].victim}, count = 1, as;
    const rlxResult_t listed = p->faults[0].kind == MISMATCH
                                   ? rlxSuccess
                                   : rlxCommGetLostRanks(world.comm, lost, MOST_RANKS, &count);
    if (listed != rlxSuccess) {
        CHECK(listed == rlxAborted && own && own->kind == ABORT);
        *next = (team){.rank = -1};
        return listed;
    }
    *next = team_without(&world, lost, count);
    judge_lost_ranks(&world, next);
    if (next->rank < 0)
        return rlxRemoteError;

    const int flags = (job_state->ranks[rank].noticed ? RLX_SHRINK_ABORT : RLX_SHRINK_DEFAULT) |
                      (has_insisted ? RLX_SHRINK_MINORITY : 0);
    enter(SHRINK);
    const rlxResult_t result =
        finish(rlxCommShrink(world.comm, lost, count, &next->comm, NULL, flags));
    if (result == rlxSuccess) {
        CHECK(rlxCommCount(next->comm, &count) == rlxSuccess && count == next->count);
        CHECK(rlxCommUserRank(next->comm, &as) == rlxSuccess && as == next->rank);
    } else if (!job_state->ranks[rank].noticed) {
        job_state->ranks[rank].noticed = now();
    }
    judge_shrink(&world, next, result, has_insisted);
    return result;
}

/* Returns whether this rank goes on. A rank that was stopped only shows that it cannot. After a cut
 * has healed it is open who goes on, so a rank may wait in vain for one that is out. */
static bool shrink(void)
{
    doing("shrinking");
    for (int tries = 0;; tries++) {
        const bool was_woken = job_state->ranks[rank].woken, heals = p->faults[0].heals;
        team next;
        CHECK(tries < 10);
        CHECK(!(was_woken || heals) || !rlxCommSetTimeout(world.comm, 2 * options.heartbeat));
        if (own && own->kind == LEAVE && inject_own_fault())
            return false;
        const rlxResult_t result = try_shrink(&next);
        const bool refused = is_refusal(result);
        const bool is_out = (own && own->kind == ABORT && inject_own_fault()) || next.rank < 0 ||
                            result == rlxTimeout;
        if (result == rlxSuccess) {
            CHECK(rlxCommSetTimeout(next.comm, TIMEOUT_SECONDS) == rlxSuccess);
            CHECK(!is_out || rlxCommAbort(next.comm) == rlxSuccess);
            rlxCommDestroy(world.comm);
            world = next;
            if ((was_woken || heals) && !has_insisted)
                judge_heirs(&world);
        }
        job_state->refusals += refused && !was_woken;
        if (is_out || (was_woken && !heals) || (refused && !p->insists))
            return false;
        if (result == rlxSuccess)
            return true;
        has_insisted |= refused;
    }
}

/* A false alarm can come after the silence has ended, at any time within the heartbeat. */
static void outlast_silences(void)
{
    doing("waiting for a false alarm");
    for (int i = 0; i < p->nfaults; i++) {
        if (is_harmless(&p->faults[i])) {
            AWAIT(job_state->faults[i].ended);
            sleep_until(job_state->faults[i].began + 1.1 * options.heartbeat);
        }
    }
}

/* Makes a call that needs every rank, once the faults have landed, and shrinks until one succeeds.
 * Returns whether this rank is among those that go on. */
static bool settle(rlxResult_t result)
{
    for (int shrinks = 0;; shrinks++) {
        if (inject_own_fault())
            return false;
        if (result == rlxSuccess || async_error(world.comm) == rlxSuccess) {
            doing("waiting for the faults");
            AWAIT(have_landed(shrinks > 0));
            doing("reducing");
            result = judged(&world, make_call(&world, pick(&world, ALL_REDUCE, -1 - shrinks)));
        }
        if (result == rlxSuccess)
            break;
        if (p->moment == INIT || (own && own->kind == MISMATCH)) /* no shrink would include it */
            return false;
        arm(true, init_seconds);
        if (!shrink())
            return false;
        result = rlxSuccess;
    }
    if (job_state->ranks[rank].woken ||
        p->faults[0].heals) /* the others may have given it up by now */
        return false;
    job_state->ranks[rank].went_on = now();
    judge_survivors(&world);
    if (!has_insisted)
        judge_heirs(&world);
    outlast_silences();
    doing("reducing again");
    CHECK(make_call(&world, pick(&world, ALL_REDUCE, -100)) == rlxSuccess);
    return true;
}

static void destroy_under_fire(void)
{
    const rlxResult_t result = judged(&world, make_call(&world, pick(&world, CALL_KINDS, 1)));
    doing("destroying");
    arm(false, 0.002);
    enter(DESTROY);
    const rlxResult_t destroyed = finish(rlxCommDestroy(world.comm));
    world.comm = NULL;
    if (result == rlxSuccess)
        judged(&world, destroyed);
}

/* Returns whether this rank ends up with a healthy communicator. */
static bool face_faults(double turn_seconds)
{
    doing("facing the faults");
    if (p->moment == DESTROY) {
        destroy_under_fire();
        return false;
    }
    arm(false, p->moment == INIT || p->moment == SHRINK ? init_seconds : 2 * turn_seconds);
    if (p->moment == SHRINK)
        return shrink() && settle(rlxSuccess);
    if (p->moment != INIT)
        return settle(take_turns());
    if (p->joined && rank == p->bystander)
        AWAIT(have_landed(false));
    return judged(&world, init()) == rlxSuccess && settle(rlxSuccess);
}

/* Loads the network and the kernels, which would otherwise count against a short timeout in init.
 */
void warm_up(const layout *l, int rank_)
{
    const char *version;
    rlxComm_t single;
    rank_open(l, rank_);
    ordinary_memory = memory_get(ROOM, l->device);
    CHECK(l->transport < UCX || rlxGetNetVersion(getenv("RLX_NET"), &version) == rlxSuccess);
    CHECK(!l->device || (!rlxCommInitAll(&single, 1, (int[]){0}) && !rlxCommDestroy(single)));
    init_seconds = l->transport == SHM ? 0.01 : 0.03;
}

void take_part(const plan *plan_, shared_state *job_state_, int rank_)
{
    p = plan_, job_state = job_state_, rank = rank_;
    judge_open(p, job_state, rank);
    own = NULL;
    for (int i = 0; i < p->nfaults; i++)
        if (p->faults[i].victim == rank)
            own = &p->faults[i];
    world = (team){.count = p->layout.nranks, .rank = rank};
    for (int i = 0; i < world.count; i++)
        world.members[i] = i;
    has_insisted = false;
    memory = ordinary_memory;

    enter(BETWEEN);
    doing("waiting for the ID");
    if (rank == 0) {
        CHECK(rlxGetUniqueId(&job_state->id) == rlxSuccess);
        job_state->has_id = true;
        announce();
    }
    AWAIT(job_state->has_id);

    /* A first turn shows how long one takes. */
    CHECK(p->moment == INIT || init() == rlxSuccess);
    if (p->moment == ONE_SIDED)
        open_window();
    CHECK(!p->symmetric || rlxSymAlloc((void **)&memory, ROOM, memory_kind(), world.comm) == 0);
    const double began = now();
    CHECK(p->moment == INIT || take_turn(0) == rlxSuccess);
    const double turn_seconds = fmin(now() - began, 0.1);
    pass(READY, "waiting to begin");

    const bool healthy = face_faults(turn_seconds);
    inject_own_fault();
    doing("waiting for the faults");
    AWAIT(have_landed(true));
    pass(DONE, "waiting for the others");
    doing("destroying at the end");
    const rlxResult_t destroyed = rlxCommDestroy(world.comm);
    CHECK(destroyed == rlxSuccess || !healthy);
    pass(DESTROYED, "waiting for the others to destroy");
    doing("waiting for its threads, memory and descriptors to go");
    rank_check_nothing_is_left(rank);
    job_state->ranks[rank].stage = CLEAN;
    announce();
}
