#include "host/api/group.h"

#include "base/sized.h"
#include "host/api/comm.h"
#include "host/api/self_messages.h"
#include "host/cpu/work.h"

#include <math.h>
#include <pthread.h>

#define MAX_CALLS 1000000

typedef struct {
    rlxComm_t comm;
    rlx_gate_entry entry;
} entered_comm;

/* It lives on the heap. */
typedef struct rlx_group {
    int depth;
    RLX_VECTOR(rlx_task) tasks;
    RLX_VECTOR(rlx_init) inits;
    RLX_VECTOR(entered_comm) comms; /* those of both; the group is a caller inside each */
    rlx_error refusal;
} group;

RLX_THREAD_LOCAL group *rlx_open_group;

/* Each thread keeps its last group, since allocating would be a third of a small exchange. */
static RLX_THREAD_LOCAL group *spare;
static pthread_key_t spare_key;
static bool has_spare_key;

static void free_spare(void *unused)
{
    (void)unused;
    if (spare) {
        free(spare->tasks.at);
        free(spare->comms.at);
        free(spare);
    }
    spare = NULL;
}

__attribute__((constructor)) static void make_spare_key(void)
{
    has_spare_key = pthread_key_create(&spare_key, free_spare) == 0;
}

static group *new_group(void)
{
    group *g = spare;
    spare = NULL;
    if (!g && (g = calloc(1, sizeof *g)) && has_spare_key)
        pthread_setspecific(spare_key, &spare);
    return g;
}

static void retire(group *g)
{
    free_spare(NULL); /* that of a group which this one started */
    free(g->inits.at);
    g->inits.at = NULL;
    g->inits.room = g->inits.count = g->tasks.count = g->comms.count = 0;
    g->refusal.result = rlxSuccess;
    spare = g;
    if (!has_spare_key || g->tasks.room > RLX_FEW_TASKS)
        free_spare(NULL);
}

bool rlx_group_uses(rlxComm_t comm)
{
    for (size_t i = rlx_open_group ? rlx_open_group->comms.count : 0; i > 0; i--)
        if (rlx_open_group->comms.at[i - 1].comm == comm)
            return true;
    return false;
}

/* This thread is inside `comm`, so the group may be too, even if the gate has been shut since.
 * Without an `entry` to take over, it makes one. */
static bool stay_inside(rlxComm_t comm, rlx_gate_entry *entry)
{
    if (!comm || rlx_group_uses(comm))
        return true;
    const entered_comm entered = {comm, entry ? *entry : RLX_ENTRY_COUNTED};
    if (!RLX_PUSH(rlx_open_group->comms, entered))
        return false;
    if (entry)
        *entry = RLX_ENTRY_NONE;
    else
        rlx_gate_reenter(&comm->core.gate);
    return true;
}

/* A communicator may have been aborted while the group held its calls, and streams would not say
 * so. */
static rlxResult_t leave_all(group *g, rlxResult_t result, bool has_handle)
{
    for (size_t i = 0; i < g->comms.count; i++) {
        rlxComm_t comm = g->comms.at[i].comm;
        if (result == rlxSuccess && !has_handle &&
            rlx_gate_is(&comm->core.gate, RLX_GATE_ABORTED) && !g->inits.count)
            result = rlx_comm_refuse_entry(comm, "rlxGroupEnd");
        rlx_health_report(&comm->core.health, result);
        rlx_gate_end_entry(&comm->core.gate, g->comms.at[i].entry);
    }
    return result;
}

rlxResult_t rlx_group_note(rlxResult_t result)
{
    if (result != rlxSuccess && rlx_open_group && !rlx_in_callback)
        rlx_error_keep(&rlx_open_group->refusal, result);
    return result;
}

rlxResult_t rlx_group_add(rlx_task *task, rlx_gate_entry *entry)
{
    if (rlx_open_group->tasks.count == MAX_CALLS)
        return RLX_FAIL(rlxInvalidUsage, "a group takes at most %d calls", MAX_CALLS);
    if (!stay_inside(task->core->handle, entry) || !RLX_PUSH(rlx_open_group->tasks, *task))
        return RLX_NO_MEMORY("a group");
    task->blocks = NULL;
    return rlxSuccess;
}

/* It is an empty send to the rank itself, so it holds up no collective. */
rlxResult_t rlx_group_add_flush(rlxComm_t comm)
{
    if (rlx_open_group->tasks.count) {
        const rlx_task *last = &rlx_open_group->tasks.at[rlx_open_group->tasks.count - 1];
        if (last->core == &comm->core && last->flushes && rlx_task_is_on_host(last))
            return rlxSuccess;
    }
    rlx_task flush = {&comm->core, RLX_STREAM_HOST,      {&comm->engine},
                      RLX_SEND,    comm->core.team.rank, .flushes = true};
    flush.op.call = rlx_call_word(RLX_SEND, rlxUint8, RLX_OP_SUM, 0);
    return rlx_group_add(&flush, NULL);
}

rlxResult_t rlx_group_submit_init(rlx_init *init)
{
    if (!rlx_open_group)
        return rlx_init_run(init, 1);
    if (stay_inside(init->parent, NULL) && RLX_PUSH(rlx_open_group->inits, *init))
        return rlxSuccess;
    const rlxResult_t result = rlx_group_note(RLX_NO_MEMORY("a group"));
    rlx_init_cancel(init, 1, result);
    return result;
}

static rlxResult_t queue_stream_tasks(group *g)
{
    size_t kept = 0;
    while (kept < g->tasks.count && rlx_task_is_on_host(&g->tasks.at[kept]))
        kept++;
    if (kept == g->tasks.count)
        return rlxSuccess;

    RLX_TRY(rlx_tracing() ? rlx_trace_launch(rlx_gpu_run, g->tasks.at, g->tasks.count)
                          : rlx_gpu_run(g->tasks.at, g->tasks.count));
    for (size_t i = kept; i < g->tasks.count; i++) {
        if (rlx_task_is_on_host(&g->tasks.at[i]))
            g->tasks.at[kept++] = g->tasks.at[i];
        else
            free(g->tasks.at[i].blocks);
    }
    g->tasks.count = kept;
    return rlxSuccess;
}

/* Those have started already, and their buffers are about to be the caller's again. */
static void finish_one_sided(const group *g)
{
    rlx_error last = {0};
    rlx_error_keep_last(&last);
    for (size_t i = 0; i < g->tasks.count; i++) {
        const rlx_task *task = &g->tasks.at[i];
        if (task->flushes && rlx_is_p2p(task->kind) && task->core->handle->agent)
            rlx_agent_flush(task->core->handle->agent);
    }
    rlx_error_restore(&last);
}

static void free_blocks(const group *g)
{
    for (size_t i = 0; i < g->tasks.count; i++)
        free(g->tasks.at[i].blocks);
}

/* Inits come first: they make driver calls that may wait for a kernel that is waiting. */
static rlxResult_t start(group *g, rlxWork_t *work, double seconds)
{
    rlxResult_t result = rlx_error_raise(&g->refusal);
    if (result == rlxSuccess)
        result = rlx_self_messages_pair(g->tasks.at, g->tasks.count);
    if (result != rlxSuccess)
        rlx_init_cancel(g->inits.at, g->inits.count, result);
    if (result == rlxSuccess && g->inits.count)
        result = rlx_init_run(g->inits.at, g->inits.count);
    if (result == rlxSuccess)
        result = queue_stream_tasks(g);

    if (result != rlxSuccess) {
        finish_one_sided(g);
    } else {
        rlx_spans *spans =
            rlx_tracing() ? rlx_trace_begin(g->tasks.at, g->tasks.count, true) : NULL;
        result = rlx_work_run(g->tasks.at, g->tasks.count, spans, seconds, work);
    }
    free_blocks(g);
    return result;
}

static rlxResult_t check_open(const char *function)
{
    RLX_TRY(rlx_check_not_in_callback(function));
    if (!rlx_open_group)
        return RLX_FAIL(rlxInvalidUsage,
                        "%s: this thread has no open group; call rlxGroupStart first", function);
    return rlxSuccess;
}

static rlxResult_t end(const char *function, rlxWork_t *work, double seconds)
{
    group *g = rlx_open_group;
    RLX_TRY(check_open(function));
    if (work && g->depth > 1)
        return RLX_FAIL(
            rlxInvalidUsage,
            "%s: only the outermost group gives a work handle; end the %d inside it first",
            function, g->depth - 1);
    if (--g->depth > 0)
        return rlxSuccess;

    rlx_open_group = NULL;
    const rlxResult_t result = leave_all(g, start(g, work, seconds), work != NULL);
    retire(g);
    return result;
}

rlxResult_t rlxGroupStart(void)
{
    RLX_TRY(rlx_check_not_in_callback(__func__));
    if (!rlx_open_group && !(rlx_open_group = new_group()))
        return RLX_NO_MEMORY("a group");
    rlx_open_group->depth++;
    return rlxSuccess;
}

rlxResult_t rlxGroupEnd(void) { return end(__func__, NULL, INFINITY); }

/* An end with a bad argument still ends the group. Left open, it would swallow the thread's later
 * calls, each with rlxSuccess. */
static rlxResult_t refuse_end(rlxResult_t result)
{
    if (rlx_group_is_open() && !rlx_in_callback) {
        rlx_group_note(result);
        rlxGroupDiscard();
    }
    return result;
}

rlxResult_t rlxGroupEndAsync(rlxWork_t *work)
{
    if (!work)
        return refuse_end(RLX_REFUSE("%s: work is NULL", __func__));
    *work = NULL;
    return end(__func__, work, -INFINITY);
}

rlxResult_t rlxGroupEndWait(rlxWork_t *work, double seconds)
{
    if (!work)
        return refuse_end(RLX_REFUSE("%s: work is NULL", __func__));
    *work = NULL;
    const rlxResult_t checked = rlx_check_seconds(__func__, &seconds);
    if (checked != rlxSuccess)
        return refuse_end(checked);
    RLX_TRY(end(__func__, work, seconds));
    if (!*work)
        return rlxSuccess;
    const rlxResult_t result = rlxWorkTest(*work);
    if (result != rlxInProgress) {
        rlxWorkFree(*work);
        *work = NULL;
    }
    return result;
}

/* Ranks that wait for this one's inits are told. The caller may be dropping the group because of
 * the thread's last error, so that stays. */
static void drop(group *g)
{
    static const rlx_error dropped = {rlxInvalidUsage, {0}, "its group was discarded"};
    rlx_error last = {0};

    rlx_open_group = NULL;
    if (g->inits.count) {
        rlx_error_keep_last(&last);
        rlx_init_cancel(g->inits.at, g->inits.count,
                        rlx_error_raise(g->refusal.result != rlxSuccess ? &g->refusal : &dropped));
        rlx_error_restore(&last);
    }
    finish_one_sided(g);
    free_blocks(g);
    for (size_t i = 0; i < g->comms.count; i++)
        rlx_gate_end_entry(&g->comms.at[i].comm->core.gate, g->comms.at[i].entry);
    retire(g);
}

rlxResult_t rlxGroupDiscard(void)
{
    static const rlx_error inner = {rlxInvalidUsage, {0}, "a group inside this one was discarded"};
    group *g = rlx_open_group;
    RLX_TRY(check_open(__func__));
    if (--g->depth == 0)
        drop(g);
    else if (g->refusal.result == rlxSuccess)
        g->refusal = inner;
    return rlxSuccess;
}

/* The cost model's microseconds for the group's collectives on `comm`. */
static double estimate_on(const group *g, rlxComm_t comm)
{
    double sum = 0;
    for (const rlx_task *task = g->tasks.at; task < g->tasks.at + g->tasks.count; task++) {
        if (task->core != &comm->core || rlx_is_p2p(task->kind))
            continue;
        rlxPlan_t plan;
        const int chosen = rlx_planner_choose(rlx_task_topology(task), &comm->core.settings,
                                              task->kind, task->total, &plan);
        sum += plan.microseconds[chosen];
    }
    return sum;
}

static void estimate(const group *g, rlxSimInfo_t *info)
{
    double longest = 0;
    for (size_t i = 0; i < g->comms.count; i++)
        longest = fmax(longest, estimate_on(g, g->comms.at[i].comm));
    rlx_sized_copy(info, &(rlxSimInfo_t){sizeof *info, (float)longest});
}

rlxResult_t rlxGroupSimulateEnd(rlxSimInfo_t *info)
{
    group *g = rlx_open_group;
    const rlxResult_t checked = RLX_SIZED_CHECK(__func__, info);
    if (checked != rlxSuccess)
        return refuse_end(checked);
    RLX_TRY(check_open(__func__));
    if (g->depth > 1 || g->refusal.result != rlxSuccess)
        return end(__func__, NULL, INFINITY);
    estimate(g, info);
    return rlxGroupDiscard();
}
