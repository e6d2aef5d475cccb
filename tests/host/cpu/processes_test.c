/* What the progress engine does between two processes on a node. */
#include "host/api/comm.h"
#include "support/process.h"
#include "support/runner.h"

#include <rlx/rma.h>

enum { COUNT = 1 << 16, BYTES = COUNT * sizeof(int) };

static struct {
    atomic_bool is_stuck, may_go_on, has_returned;
} * shared;

static void on_two_ranks(void (*run)(rlxComm_t comm, int rank))
{
    rlxConfig_t config = RLX_CONFIG_INITIALIZER;
    rlxUniqueId id;
    pid_t pids[2];
    config.device = RLX_DEVICE_NONE;
    config.algo = "direct";
    shared = shared_memory(sizeof *shared);
    CHECK(rlxGetUniqueId(&id) == rlxSuccess);
    for (int rank = 0; rank < 2; rank++) {
        if ((pids[rank] = spawn()))
            continue;
        rlxComm_t comm;
        CHECK(rlxCommInitRankConfig(&comm, 2, id, rank, &config) == rlxSuccess);
        run(comm, rank);
        rlxCommDestroy(comm);
        _exit(0);
    }
    CHECK(reap(pids[0]) == 0 && reap(pids[1]) == 0);
}

static void await(const atomic_bool *flag)
{
    while (!*flag)
        usleep(1000);
}

static rlx_host_link *link_to_peer(rlxComm_t comm, int rank)
{
    return &comm->engine.executor.links.out[(1 - rank) * RLX_LINK_CLASSES + RLX_LINK_MAIN];
}

static void swap_buffers(rlxComm_t comm, int rank)
{
    static int data[COUNT];
    rlx_host_link *link = link_to_peer(comm, rank);
    link->writer.votes_against_swapping = INT8_MIN;
    const int each = link->nspare;
    CHECK(each > 0);

    CHECK(rlxBcast(data, COUNT, rlxInt32, 0, comm, RLX_STREAM_HOST) == rlxSuccess);
    CHECK(link->nspare == 2 * each * rank);
    for (int count = 200; count <= COUNT; count += count / 2) {
        for (int i = 0; i < count; i++)
            data[i] = (i + count) << rank;
        CHECK(rlxAllReduce(data, data, count, rlxInt32, rlxSum, comm, RLX_STREAM_HOST) ==
              rlxSuccess);
        for (int i = 0; i < count; i++)
            CHECK(data[i] == 3 * (i + count));
    }
    int spare = link->nspare;
    CHECK(spare > 0);
    CHECK(rlxAllReduce(&spare, &spare, 1, rlxInt32, rlxSum, comm, RLX_STREAM_HOST) == rlxSuccess);
    CHECK(spare == 2 * each);
}

TEST(swap_buffers_go_with_the_data_and_none_is_lost) { on_two_ranks(swap_buffers); }

static char *guarded;

static void stall(int number)
{
    (void)number;
    shared->is_stuck = true;
    await(&shared->may_go_on);
    mprotect(guarded, BYTES / 2, PROT_READ | PROT_WRITE);
}

/* Rank 1 stalls in the step that writes to rank 0's output, until that rank has given up. */
static void write_late(rlxComm_t comm, int rank)
{
    char *memory;
    CHECK(rlxSymAlloc((void **)&memory, 2 * BYTES + (1 << 16), rlxMemHost, comm) == rlxSuccess);
    char *in = (char *)rlx_round_up((uintptr_t)memory, 1 << 16), *out = in + BYTES;
    memset(in, 1, BYTES);
    link_to_peer(comm, rank)->writer.phase = 100; /* no trial copies a slice */
    if (rank == 1) {
        CHECK(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = stall}, NULL) == 0);
        CHECK(mprotect(guarded = in + BYTES / 2, BYTES / 2, PROT_NONE) == 0);
        rlxAllReduce(in, out, COUNT, rlxInt32, rlxSum, comm, RLX_STREAM_HOST);
        shared->has_returned = true;
        return;
    }

    rlxWork_t work;
    void *as_peers_see_it = mremap(out, 0, BYTES, MREMAP_MAYMOVE);
    rlxGroupStart();
    rlxAllReduce(in, out, COUNT, rlxInt32, rlxSum, comm, RLX_STREAM_HOST);
    CHECK(rlxGroupEndAsync(&work) == rlxSuccess);
    await(&shared->is_stuck);
    CHECK(rlxCommRevoke(comm, 0) == rlxSuccess);
    CHECK(rlxWorkWait(work, INFINITY) == rlxAborted);
    rlxWorkFree(work);
    memset(out, 7, BYTES);
    shared->may_go_on = true;
    await(&shared->has_returned);
    CHECK(as_peers_see_it == MAP_FAILED || ((char *)as_peers_see_it)[BYTES / 2] == 2);
    for (size_t i = 0; i < BYTES; i++)
        CHECK(out[i] == 7);
}

TEST(a_frozen_peer_cannot_write_into_the_output_of_a_call_that_has_failed)
{
    on_two_ranks(write_late);
}

static void start_progress_thread(rlxComm_t comm, int rank)
{
    cpu_set_t launcher, own, threads;
    rlxWork_t work;
    (void)rank;
    CHECK(sched_getaffinity(0, sizeof launcher, &launcher) == 0);
    CPU_ZERO(&own);
    CPU_SET(sched_getcpu(), &own);
    CHECK(sched_setaffinity(0, sizeof own, &own) == 0);

    rlxGroupStart();
    rlxBarrier(comm, RLX_STREAM_HOST);
    CHECK(rlxGroupEndAsync(&work) == rlxSuccess && rlxWorkWait(work, INFINITY) == rlxSuccess);
    rlxWorkFree(work);
    CHECK(pthread_getaffinity_np(comm->engine.background.thread, sizeof threads, &threads) == 0);
    if (CPU_COUNT(&launcher) > 1)
        CPU_CLR(sched_getcpu(), &launcher);
    CHECK(CPU_EQUAL(&threads, &launcher));
}

TEST(the_progress_thread_of_a_bound_rank_uses_the_launchers_other_cores)
{
    on_two_ranks(start_progress_thread);
}
