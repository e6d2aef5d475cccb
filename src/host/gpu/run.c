/* Turns stream tasks into launches.
 *
 * Each rank's tasks become one program. Ranks whose tasks share a stream, or that share a
 * communicator and a GPU, are fused into one launch: as separate kernels they might be run
 * one after the other, and the first would wait for the second for ever. */
#include "host/gpu/path.h"

#include "base/log.h"
#include "base/thread.h"

#include <string.h>

typedef struct {
    rlx_gpu_path *gpu;
    size_t fusion;
    CUstream stream; /* of its first task */
} member;

typedef struct {
    CUcontext context;
    CUstream stream;
    size_t fusion;
} used_stream;

typedef struct {
    RLX_VECTOR(member) members;
    RLX_VECTOR(used_stream) streams;
} grouping;

typedef struct {
    CUcontext context;
    const member *members;
    size_t nmembers;
    CUstream *streams;
    size_t nstreams;
    rlx_capture capture;
    rlx_error error;
} fusion;

static unsigned first_channel(const rlx_task *task)
{
    const rlx_team *team = &task->core->team;
    if (!rlx_is_p2p(task->kind) || task->root == team->rank)
        return 0;
    const bool sends = task->kind == RLX_SEND;
    return rlx_gpu_first_channel(sends ? team->rank : task->root, sends ? task->root : team->rank,
                                 team->nranks, task->op.chunking.channels);
}

/* Returns whether all peers can use the buffer in place. */
static bool share_buffer(const fusion *b, rlx_gpu_path *gpu, uint64_t at, uint64_t bytes,
                         uint8_t *region, uint32_t *row)
{
    const bool is_mapped = *region >= gpu->clique_first_mapped_region;
    if (*region >= RLX_REGION_HEAP)
        *row = gpu->multicast.is_on ? rlx_gpu_heap_row(*region - RLX_REGION_HEAP) : 0;
    else if (rlx_gpu_exports_are_open(&gpu->exports) && gpu->memory->zero_copy &&
             (*row = rlx_gpu_exports_find(&gpu->exports, at, bytes, b->capture, b->streams[0])))
        *region = RLX_REGION_EXPORTED;
    return is_mapped || *row;
}

/* The symmetric kernel needs the buffers that peers touch: an input that is reduced, and an output
 * that is gathered. */
static void share_with_clique(const fusion *b, rlx_task *task)
{
    rlx_operation *op = &task->op;
    const bool input = op->chunking.flags & RLX_CHUNKING_SEND_HAS_ALL,
               output = op->chunking.flags & RLX_CHUNKING_RECV_HAS_ALL;
    if ((!input || share_buffer(b, task->gpu, op->send, task->reach.send, &op->send_region,
                                &op->rows.send)) &&
        (!output ||
         share_buffer(b, task->gpu, op->recv, task->reach.recv, &op->recv_region, &op->rows.recv)))
        op->chunking.zero_copy_flags =
            (input ? RLX_STEP_INPUT_BY_REF : 0) | (output ? RLX_STEP_OUTPUT_BY_REF : 0);
}

static rlxResult_t encode(const fusion *b, rlx_gpu_path *gpu, rlx_task *tasks, size_t count)
{
    rlx_gpu_status *status = rlx_gpu_status_of(&gpu->core->node, gpu->core->node.local_rank);
    /* A chunk that goes as packets is never sent by reference. */
    const uint64_t least_zero_copy =
        (uint64_t)gpu->links.geometry.packet_bytes * gpu->links.geometry.channels + 1;

    RLX_TRY(rlx_encoder_begin(&gpu->runner.encoder, &gpu->runner.me));
    for (rlx_task *task = tasks; task < tasks + count; task++) {
        if (task->gpu != gpu)
            continue;
        RLX_TRY(rlx_task_plan(task, &gpu->planner, least_zero_copy));
        gpu->hides_calls |= task->op.chunking.kernel != RLX_KERNEL_INTERPRETER;
        if (task->kind == RLX_SEND && !status->has_sent)
            __atomic_store_n(&status->has_sent, true, __ATOMIC_SEQ_CST);
        if (task->op.chunking.kernel == RLX_KERNEL_PIPELINED)
            share_with_clique(b, task);
        const rlx_gpu_call call = {&task->op,           task->schedule,
                                   task->blocks,        rlx_task_queue(task),
                                   first_channel(task), task->reach};
        RLX_TRY(rlx_encoder_add(&gpu->runner.encoder, &call));
    }
    return rlx_encoder_end(&gpu->runner.encoder);
}

static rlxResult_t find_capture(fusion *b)
{
    RLX_TRY(rlx_driver_enter(b->context));
    return rlx_driver_leave(rlx_launch_find_capture(b->streams, b->nstreams, &b->capture));
}

/* The same on all ranks of a communicator. */
static uint64_t identity(rlx_gpu_path *gpu) { return gpu->core->team.identity; }

/* Before the launch, which may not return until the proxy has served it. */
static rlxResult_t alert_proxy(rlx_gpu_path *gpu, rlx_capture capture)
{
    rlx_encoder *encoder = &gpu->runner.encoder;
    if (!gpu->proxy.attached)
        return rlxSuccess;
    if (capture.graph)
        RLX_TRY(rlx_order_add_graph(&gpu->runner.order, capture));
    rlx_encoder_set_launch_number(
        encoder, rlx_proxy_expect(&gpu->proxy, capture.graph ? 0 : encoder->channels));
    return rlxSuccess;
}

/* More blocks than the GPU holds go as several launches. Those split between communicators, which
 * all ranks have in the same order, so that none waits for one that is queued behind it. */
static rlxResult_t launch_in_parts(const fusion *b)
{
    const unsigned room = b->members->gpu->runner.module->resident_blocks;
    rlx_runner *runners[RLX_MAX_JOBS];

    for (size_t first = 0, fitting; first < b->nmembers; first += fitting) {
        const member *m = b->members + first;
        unsigned blocks = 0;
        fitting = 0;
        for (size_t i = 0; i < rlx_min(b->nmembers - first, RLX_MAX_JOBS); i++) {
            runners[i] = &m[i].gpu->runner;
            blocks += runners[i]->encoder.channels;
            if (blocks <= room &&
                (first + i + 1 == b->nmembers || identity(m[i + 1].gpu) != identity(m[i].gpu)))
                fitting = i + 1;
        }
        if (!fitting)
            return RLX_FAIL(
                rlxUnsupported,
                "one stream has more ranks of a communicator than a launch can hold (%u)",
                (unsigned)rlx_min(room, RLX_MAX_JOBS));
        for (size_t i = 0; i < fitting; i++)
            RLX_TRY(alert_proxy(m[i].gpu, b->capture));
        RLX_TRY(rlx_launch(runners, fitting, b->streams, b->nstreams, b->capture));
    }
    return rlxSuccess;
}

static void launch(void *item)
{
    fusion *b = item;
    const rlxResult_t entered = rlx_driver_enter(b->context);
    rlx_error_keep(&b->error,
                   entered == rlxSuccess ? rlx_driver_leave(launch_in_parts(b)) : entered);
}

/* Another thread is about to launch, and CU_STREAM_PER_THREAD will be a different stream there. */
static rlxResult_t drain_own_stream(const fusion *b)
{
    for (size_t i = 0; i < b->nstreams; i++) {
        if (b->streams[i] == CU_STREAM_PER_THREAD) {
            RLX_TRY(rlx_driver_enter(b->context));
            RLX_TRY(rlx_driver_leave(RLX_CU(StreamSynchronize, b->streams[i])));
        }
    }
    return rlxSuccess;
}

static rlxResult_t launch_all(fusion *fusions, size_t count)
{
    /* Where a launch waits for its kernel, one thread cannot start two that need each other. */
    const char *blocking = count > 1 ? getenv("CUDA_LAUNCH_BLOCKING") : NULL;
    bool at_once = blocking && strcmp(blocking, "1") == 0;
    for (size_t i = 0; i < count; i++)
        at_once &= !fusions[i].capture.graph;

    for (size_t i = 0; i < count; i++) {
        if (at_once)
            RLX_TRY(drain_own_stream(&fusions[i]));
        else
            launch(&fusions[i]);
    }
    if (at_once)
        RLX_TRY(rlx_thread_each(launch, fusions, count, sizeof *fusions));
    for (size_t i = 0; i < count; i++)
        RLX_TRY(rlx_error_raise(&fusions[i].error));
    return rlxSuccess;
}

static bool has_collective(rlx_gpu_path *gpu, const rlx_task *tasks, size_t count)
{
    for (const rlx_task *task = tasks; task < tasks + count; task++)
        if (task->gpu == gpu && !rlx_is_p2p(task->kind))
            return true;
    return false;
}

/* A collective needs the launches of all ranks in a context to run at once, each in a hardware
 * queue of its own. This takes the other launches to have as many ranks as this one. Sends and
 * receives may concern only some ranks, so they get a warning. */
static rlxResult_t check_queues(const fusion *b, rlx_gpu_path *gpu, const rlx_task *tasks,
                                size_t count)
{
    int fused = 0;
    if (gpu->context_sharers <= gpu->hardware_queues)
        return rlxSuccess;
    for (size_t i = 0; i < b->nmembers; i++)
        fused += identity(b->members[i].gpu) == identity(gpu);
    if (gpu->context_sharers <= fused * gpu->hardware_queues)
        return rlxSuccess;

    static const char *const advice =
        "post their calls in one group, or raise CUDA_DEVICE_MAX_CONNECTIONS (32 at most)";
    if (has_collective(gpu, tasks, count))
        return RLX_FAIL(rlxInvalidUsage,
                        "%d ranks share GPU %d in this process, and their separate launches would "
                        "deadlock in its %d hardware queues: %s",
                        gpu->context_sharers, gpu->core->binding.ordinal, gpu->hardware_queues,
                        advice);
    if (!gpu->warned_of_queues)
        RLX_WARN(
            "%d ranks share GPU %d in this process, and they will deadlock if more than %d wait "
            "in separate launches: %s",
            gpu->context_sharers, gpu->core->binding.ordinal, gpu->hardware_queues, advice);
    gpu->warned_of_queues = true;
    return rlxSuccess;
}

static rlxResult_t encode_fusion(const fusion *b, rlx_task *tasks, size_t count)
{
    for (size_t i = 0; i < b->nmembers; i++) {
        RLX_TRY(check_queues(b, b->members[i].gpu, tasks, count));
        RLX_TRY(encode(b, b->members[i].gpu, tasks, count));
    }
    return rlxSuccess;
}

static rlxResult_t run_fusions(fusion *fusions, size_t nfusions, rlx_task *tasks, size_t count)
{
    for (fusion *b = fusions; b < fusions + nfusions; b++) {
        RLX_TRY(find_capture(b));
        RLX_TRY(encode_fusion(b, tasks, count));
    }
    return launch_all(fusions, nfusions);
}

static void merge(grouping *s, size_t kept, size_t merged)
{
    for (size_t i = 0; kept != merged && i < s->members.count; i++)
        if (s->members.at[i].fusion == merged)
            s->members.at[i].fusion = kept;
    for (size_t i = 0; kept != merged && i < s->streams.count; i++)
        if (s->streams.at[i].fusion == merged)
            s->streams.at[i].fusion = kept;
}

/* Ranks that are captured into different graphs have to stay apart. */
static rlxResult_t fuse_same_gpu(grouping *s, member *m)
{
    for (member *other = s->members.at; other < m; other++) {
        fusion mine = {m->gpu->core->binding.context, .streams = &m->stream, .nstreams = 1};
        fusion theirs = {other->gpu->core->binding.context, .streams = &other->stream,
                         .nstreams = 1};
        if (mine.context != theirs.context || identity(m->gpu) != identity(other->gpu) ||
            m->fusion == other->fusion)
            continue;
        RLX_TRY(find_capture(&mine));
        RLX_TRY(find_capture(&theirs));
        if (mine.capture.graph == theirs.capture.graph)
            merge(s, other->fusion, m->fusion);
    }
    return rlxSuccess;
}

static rlxResult_t add_task(grouping *s, const rlx_task *task)
{
    const member new_member = {task->gpu, s->members.count, task->stream};
    size_t m = 0, o = 0;
    while (m < s->members.count && s->members.at[m].gpu != task->gpu)
        m++;
    const bool is_new = m == s->members.count;
    if (is_new && !RLX_PUSH(s->members, new_member))
        return RLX_NO_MEMORY("a group");

    const used_stream new_stream = {task->core->binding.context,
                                    task->stream ? task->stream : CU_STREAM_LEGACY,
                                    s->members.at[m].fusion};
    while (o < s->streams.count && (s->streams.at[o].context != new_stream.context ||
                                    s->streams.at[o].stream != new_stream.stream))
        o++;
    if (o == s->streams.count && !RLX_PUSH(s->streams, new_stream))
        return RLX_NO_MEMORY("a group");
    merge(s, s->streams.at[o].fusion, new_stream.fusion);
    return is_new ? fuse_same_gpu(s, &s->members.at[m]) : rlxSuccess;
}

static int compare_members(const void *left, const void *right)
{
    const member *a = left, *b = right;
    if (a->fusion != b->fusion)
        return a->fusion < b->fusion ? -1 : 1;
    if (identity(a->gpu) != identity(b->gpu))
        return identity(a->gpu) < identity(b->gpu) ? -1 : 1;
    return a->gpu->core->team.rank - b->gpu->core->team.rank;
}

/* In the order of their first communicators, which matters where streams share a hardware queue. */
static int compare_fusions(const void *left, const void *right)
{
    const uint64_t a = identity(((const fusion *)left)->members->gpu),
                   b = identity(((const fusion *)right)->members->gpu);
    return (a > b) - (a < b);
}

static size_t form_fusions(grouping *s, fusion *fusions, CUstream *streams)
{
    size_t count = 0;
    qsort(s->members.at, s->members.count, sizeof(member), compare_members);
    for (const member *m = s->members.at; m < s->members.at + s->members.count; m++) {
        if (count == 0 || m->fusion != m[-1].fusion) {
            fusion *b = &fusions[count++];
            *b = (fusion){
                .context = m->gpu->core->binding.context, .members = m, .streams = streams};
            for (size_t i = 0; i < s->streams.count; i++)
                if (s->streams.at[i].fusion == m->fusion)
                    b->streams[b->nstreams++] = s->streams.at[i].stream;
            streams += b->nstreams;
        }
        fusions[count - 1].nmembers++;
    }
    qsort(fusions, count, sizeof *fusions, compare_fusions);
    return count;
}

static rlxResult_t run_many(grouping *s, rlx_task *tasks, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (tasks[i].stream != RLX_STREAM_HOST)
            RLX_TRY(add_task(s, &tasks[i]));
    if (!s->members.count || !s->streams.count)
        return rlxSuccess;

    fusion *fusions = malloc(s->members.count * sizeof *fusions);
    CUstream *streams = malloc(s->streams.count * sizeof(CUstream));
    const rlxResult_t result =
        fusions && streams ? run_fusions(fusions, form_fusions(s, fusions, streams), tasks, count)
                           : RLX_NO_MEMORY("a group");
    free(fusions);
    free(streams);
    return result;
}

/* Lists the ranks of tasks that plainly are one fusion: they have one stream, and ranks of one
 * communicator in rising order. For any others it returns 0. */
static size_t list_plain_fusion(const rlx_task *tasks, size_t count, member *members)
{
    size_t listed = 1;
    if (rlx_task_is_on_host(tasks))
        return 0;
    members[0] = (member){tasks->gpu, 0, tasks->stream};
    for (const rlx_task *task = tasks + 1; task < tasks + count; task++) {
        rlx_gpu_path *gpu = task->gpu, *last = members[listed - 1].gpu;
        if (task->stream != tasks->stream)
            return 0;
        if (gpu == last)
            continue;
        if (listed == RLX_MAX_JOBS || gpu->core->binding.context != last->core->binding.context ||
            identity(gpu) != identity(last) || gpu->core->team.rank < last->core->team.rank)
            return 0;
        members[listed++] = (member){gpu, 0, task->stream};
    }
    return listed;
}

static rlxResult_t queue_plain_fusion(const fusion *b, rlx_task *tasks, size_t count)
{
    RLX_TRY(encode_fusion(b, tasks, count));
    return launch_in_parts(b);
}

static rlxResult_t run_plain_fusion(const member *members, size_t nmembers, rlx_task *tasks,
                                    size_t count)
{
    fusion b; /* not cleared, as its error is large and is not used */
    b.members = members;
    b.nmembers = nmembers;
    b.streams = &tasks->stream;
    b.nstreams = 1;
    if (rlx_launch_is_repeat(&tasks->gpu->runner, tasks->stream, &b.capture))
        return queue_plain_fusion(&b, tasks, count);
    RLX_TRY(rlx_driver_enter(tasks->core->binding.context));
    const rlxResult_t found = rlx_launch_find_capture(b.streams, 1, &b.capture);
    return rlx_driver_leave(found == rlxSuccess ? queue_plain_fusion(&b, tasks, count) : found);
}

rlxResult_t rlx_gpu_run(rlx_task *tasks, size_t count)
{
    member members[RLX_MAX_JOBS];
    const size_t nmembers = list_plain_fusion(tasks, count, members);
    rlxResult_t result;
    if (nmembers) {
        result = run_plain_fusion(members, nmembers, tasks, count);
    } else {
        grouping s = {0};
        result = run_many(&s, tasks, count);
        free(s.members.at);
        free(s.streams.at);
    }

    /* Unless nothing was queued because of misuse, the peers are left waiting for these calls. */
    for (size_t i = 0; result != rlxSuccess && result != rlxInvalidUsage && i < count; i++)
        rlx_health_fail(&tasks[i].core->health, result);
    return result;
}
