#include "test.h"

#include "baselines.h"
#include "compare.h"
#include "fail.h"
#include "pattern.h"

/* How many blocks of such a buffer the call's rank uses. */
static int blocks(perf_shape shape, const perf_call *call)
{
    if (shape.root_only && call->rank != call->root)
        return 0;
    return shape.block_per_rank ? call->nranks : 1;
}

void perf_test_resize(perf_test *test, const perf_worker *w, size_t bytes)
{
    const perf_collective *c = w->collective;
    const size_t most_blocks = c->send.block_per_rank || c->recv.block_per_rank ? w->nranks : 1;

    test->count = bytes / test->type->bytes / most_blocks;
    test->bytes = test->count * test->type->bytes * most_blocks;
}

static void place_buffers(const perf_worker *w, const perf_rank *r, size_t skip, perf_call *call)
{
    const perf_collective *c = w->collective;
    char *send = (char *)r->buffers[call->in_place ? PERF_RECV : PERF_SEND].memory + skip;
    char *recv = (char *)r->buffers[PERF_RECV].memory + skip;

    if (call->in_place && c->recv.block_per_rank && !c->send.block_per_rank)
        send += r->rank * call->bytes;
    if (call->in_place && c->send.block_per_rank && !c->recv.block_per_rank)
        recv += r->rank * call->bytes;
    call->send = send;
    call->recv = recv;
    call->input_bytes = blocks(c->send, call) * call->bytes;
}

static perf_call make_plain(const perf_worker *w, const perf_rank *r, perf_call call)
{
    const size_t line = 64;

    call.type = rlxFloat32;
    call.op = rlxSum;
    call.bytes -= call.bytes % (call.bytes < line ? sizeof(float) : line);
    call.count = call.bytes / sizeof(float);
    place_buffers(w, r, 0, &call);
    return call;
}

static bool is_mulsum(const perf_test *test) { return test->op && test->op->op == PERF_MULSUM; }

static perf_call make_call(const perf_worker *w, const perf_test *test, bool in_place,
                           perf_library library, int i)
{
    const bool nccl = library == PERF_NCCL;
    const perf_rank *r = nccl ? &w->nccl_ranks[i] : &w->ranks[i];
    perf_call call = {.count = test->count,
                      .bytes = test->count * test->type->bytes,
                      .type = test->type->type,
                      .op = test->op ? test->op->op : rlxSum,
                      .root = test->root,
                      .rank = r->rank,
                      .nranks = w->nranks,
                      .in_place = in_place,
                      .api = nccl ? &perf_nccl.api : &perf_rlx,
                      .comm = r->comm,
                      .stream = r->gpu ? r->gpu->stream : RLX_STREAM_HOST};

    place_buffers(w, r, w->options->unalign * test->type->bytes, &call);
    if (library == PERF_PLAIN)
        return make_plain(w, r, call);
    if (library == PERF_BARE)
        perf_bare_prepare(&call);
    if (library == PERF_MPI)
        perf_compare_translate(&call);
    if (is_mulsum(test)) {
        uint64_t scalar = perf_values_scalar(test->type, r->rank);
        perf_api_require(call.api,
                         call.api->RedOpCreatePreMulSum(&call.op, &scalar, call.type,
                                                        rlxScalarHostImmediate, r->comm),
                         r->comm);
    }
    return call;
}

void perf_test_begin(perf_worker *w, const perf_test *test, bool in_place)
{
    const perf_library rival = w->options->rival;

    for (int i = 0; i < w->count; i++) {
        perf_worker_calls(w, PERF_RLX)[i] = make_call(w, test, in_place, PERF_RLX, i);
        if (rival)
            perf_worker_calls(w, rival)[i] = make_call(w, test, in_place, rival, i);
    }
}

void perf_test_end(perf_worker *w, const perf_test *test)
{
    const int calls = w->nccl_ranks ? 2 * w->count : w->count; /* no other rival has mulsum */

    for (const perf_call *c = w->calls; is_mulsum(test) && c < w->calls + calls; c++)
        perf_api_require(c->api, c->api->RedOpDestroy(c->op, c->comm), c->comm);
}

void perf_test_prepare(const perf_worker *w, const perf_test *test, perf_library library,
                       uint64_t seed)
{
    const perf_values values = {test->type, test->op, w->nranks, seed};

    for (int i = 0; i < w->count; i++) {
        const perf_call *call = &perf_worker_calls(w, library)[i];
        const perf_gpu *gpu = w->ranks[i].gpu;
        const int inputs = blocks(w->collective->send, call);
        const int outputs = blocks(w->collective->recv, call);
        char *send = gpu ? w->staging : call->send, *recv = gpu ? w->staging : call->recv;

        /* In place they overlap, and the input must win. */
        for (int b = 0; b < outputs; b++)
            perf_pattern_poison(&values, w->collective->origin(call, b), recv + b * call->bytes,
                                call->count);
        if (gpu)
            perf_gpu_upload(gpu, call->recv, recv, outputs * call->bytes);
        for (int b = 0; b < inputs; b++)
            perf_pattern_fill(&values, (perf_origin){call->rank, b}, send + b * call->bytes,
                              call->count);
        if (gpu)
            perf_gpu_upload(gpu, call->send, send, inputs * call->bytes);
    }
}

size_t perf_test_count_wrong(const perf_worker *w, const perf_test *test, perf_library library,
                             uint64_t seed)
{
    const perf_values values = {test->type, test->op, w->nranks, seed};
    size_t wrong = 0;

    for (int i = 0; i < w->count; i++) {
        const perf_call *call = &perf_worker_calls(w, library)[i];
        const perf_gpu *gpu = w->ranks[i].gpu;
        const int outputs = blocks(w->collective->recv, call);
        char *recv = gpu ? w->staging : call->recv;

        if (gpu)
            perf_gpu_download(gpu, recv, call->recv, outputs * call->bytes);
        for (int b = 0; b < outputs; b++)
            wrong += perf_pattern_count_wrong(&values, w->collective->origin(call, b),
                                              recv + b * call->bytes, call->count);
    }
    return wrong;
}
