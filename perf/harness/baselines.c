#include "baselines.h"

#include "fail.h"

#include <limits.h>
#include <rlx/rma.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

enum { MOST_PIPED_RANKS = 128 };

/* Rank 0 reads the first, which all others write. It answers each on that rank's own. */
static int pipes[MOST_PIPED_RANKS][2];

static _Atomic uint64_t *own_flag, *peer_flag;

void perf_baseline_open(const perf_options *o, const perf_collective *collective)
{
    const char *name = perf_rival_names[o->rival].key;
    if (collective->plan != rlxCollAllReduce || !o->type || o->type->type != rlxFloat32 || !o->op ||
        o->op->op != rlxSum || o->threads * o->ranks_per_thread > 1 || o->memory == PERF_DEVICE)
        PERF_REFUSE("--compare %s is for all_reduce_perf, with sums of floats in host memory and "
                    "one rank in each process",
                    name);
    if (o->rival == PERF_BARE && (!o->symmetric || o->memory != PERF_HOST))
        PERF_REFUSE("--compare bare needs --mem symmetric-host");
    if (o->rival == PERF_BARE)
        return;
    if (!o->processes || o->processes > MOST_PIPED_RANKS || o->max_bytes > PIPE_BUF)
        PERF_REFUSE("--compare pipes needs --ranks, up to %d, and sizes up to %d bytes",
                    MOST_PIPED_RANKS, PIPE_BUF);
    for (int rank = 0; rank < o->processes; rank++)
        if (pipe(pipes[rank]) != 0)
            PERF_FAIL("cannot make a pipe for rank %d", rank);
}

static void *at_peer(const perf_call *call, void *own)
{
    void *theirs = NULL;
    if (call->nranks == 2)
        perf_require(rlxSymPeerPointer(&theirs, own, 1 - call->rank, call->comm), call->comm);
    if (!theirs)
        PERF_FAIL("--compare bare needs two ranks on one node");
    return theirs;
}

void perf_bare_prepare(perf_call *call)
{
    if (!own_flag) {
        perf_require(rlxSymAlloc((void **)&own_flag, sizeof *own_flag, rlxMemHost, call->comm),
                     call->comm);
        *own_flag = 0;
        peer_flag = at_peer(call, (void *)own_flag);
    }
    call->peer_send = at_peer(call, call->send);
    call->peer_recv = at_peer(call, call->recv);
}

#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) /* whose runtime starts after the choice  \
                                                          */
__attribute__((target_clones("avx2", "default")))
#endif
static void
add(float *to, float *also_to, const float *a, const float *b, size_t count)
{
    typedef float floats __attribute__((vector_size(32), aligned(4)));
    size_t i = 0;
    for (; i + 8 <= count; i += 8)
        *(floats *)&to[i] = *(floats *)&also_to[i] = *(floats *)&a[i] + *(floats *)&b[i];
    for (; i < count; i++)
        to[i] = also_to[i] = a[i] + b[i];
}

/* Each rank waits for the other's flag, and adds its half of the inputs into both outputs. It does
 * not even wait for the other half, as a real call must. */
int perf_bare_all_reduce(const perf_call *call)
{
    static uint64_t calls;
    const size_t half = call->count / 2, first = call->rank * half;
    atomic_store_explicit(own_flag, ++calls, memory_order_release);
    while (atomic_load_explicit(peer_flag, memory_order_acquire) < calls)
        continue;
    add((float *)call->recv + first, (float *)call->peer_recv + first, (float *)call->send + first,
        (float *)call->peer_send + first, call->rank ? call->count - half : half);
    return 0;
}

static void require_all(ssize_t moved, const perf_call *call)
{
    if (moved != (ssize_t)call->bytes)
        PERF_FAIL("rank %d cannot use its pipe", call->rank);
}

int perf_pipes_all_reduce(const perf_call *call)
{
    float part[PIPE_BUF / sizeof(float)];
    if (call->rank != 0) {
        require_all(write(pipes[0][1], call->send, call->bytes), call);
        require_all(read(pipes[call->rank][0], call->recv, call->bytes), call);
        return 0;
    }
    memmove(call->recv, call->send, call->bytes);
    for (int rank = 1; rank < call->nranks; rank++) {
        require_all(read(pipes[0][0], part, call->bytes), call);
        add(call->recv, call->recv, call->recv, part, call->count);
    }
    for (int rank = 1; rank < call->nranks; rank++)
        require_all(write(pipes[rank][1], call->recv, call->bytes), call);
    return 0;
}
