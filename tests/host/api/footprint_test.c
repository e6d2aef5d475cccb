/* A communicator adds under 32 MiB to a rank's resident memory, however many ranks share a node. */
#include "support/process.h"
#include "support/runner.h"

enum { LIMIT_MIB = 32, BYTES = 8 << 20 };

/* All ranks share the buffers, whose contents do not matter. This goes round every link. */
static void use(rlxComm_t comm, int nranks, const char *in, char *out)
{
    const size_t block = BYTES / nranks;
    for (int i = 0; i < 2; i++) {
        rlxGroupStart();
        rlxAlltoAll(in, out, block, rlxUint8, comm, RLX_STREAM_HOST);
        rlxAllReduce(in, out, BYTES / 4, rlxUint8, rlxSum, comm, RLX_STREAM_HOST);
        for (int peer = 0; peer < nranks; peer++) {
            rlxSend(in, block, rlxUint8, peer, comm, RLX_STREAM_HOST);
            rlxRecv(out, block, rlxUint8, peer, comm, RLX_STREAM_HOST);
        }
        CHECK(rlxGroupEnd() == rlxSuccess);
    }
}

static void measure(int nranks)
{
    char *in = shared_memory(BYTES), *out = shared_memory(BYTES);
    long *grown_kib = shared_memory(nranks * sizeof(long)), most = 0;
    pid_t *pids = calloc(nranks, sizeof *pids);
    rlxConfig_t config = RLX_CONFIG_INITIALIZER;
    rlxUniqueId id;
    config.device = RLX_DEVICE_NONE;
    config.algo = "tree"; /* it alone uses the twin links */

    CHECK(pids && rlxGetUniqueId(&id) == rlxSuccess);
    for (int rank = 0; rank < nranks; rank++) {
        if ((pids[rank] = spawn()))
            continue;
        rlxComm_t comm;
        memset(in, 1, BYTES);
        memset(out, 1, BYTES);
        const long before = status_kib("VmRSS:");
        CHECK(rlxCommInitRankConfig(&comm, nranks, id, rank, &config) == rlxSuccess);
        use(comm, nranks, in, out);
        grown_kib[rank] = status_kib("VmRSS:") - before;
        CHECK(rlxCommDestroy(comm) == rlxSuccess);
        _exit(0);
    }
    for (int rank = 0; rank < nranks; rank++) {
        CHECK(reap(pids[rank]) == 0);
        most = grown_kib[rank] > most ? grown_kib[rank] : most;
    }
    free(pids);
    printf("%d ranks: at most %.1f MiB each\n", nranks, (double)most / 1024);
    CHECK(most > 0 && most < LIMIT_MIB * 1024L);
}

TEST(with_few_ranks)
{
    for (int nranks = 2; nranks <= 16; nranks += nranks / 2)
        measure(nranks);
}

TEST(with_128_ranks, .labels = "heavy long") { measure(128); }
