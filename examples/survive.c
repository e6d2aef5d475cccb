/* Four processes add up numbers, step by step. One is killed on the way, and the others go on.
 *
 *     cc survive.c $(pkg-config --cflags --libs rlx) */
#include <rlx/rlx.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS = 4, STEPS = 10 };

static void check(rlxResult_t result)
{
    if (result != rlxSuccess) {
        fprintf(stderr, "%s: %s\n", rlxGetErrorString(result), rlxGetLastError(NULL));
        exit(1);
    }
}

/* Replaces a failed communicator with one of the ranks that are left. */
static void shrink(rlxComm_t *comm)
{
    rlxComm_t smaller;
    rlxResult_t result;
    int lost[RANKS], count, tries = 0;
    /* It fails on all ranks if their lists differ, as when news of a second loss is on its way. */
    do {
        check(rlxCommGetLostRanks(*comm, lost, RANKS, &count));
        result = rlxCommShrink(*comm, lost, count, &smaller, NULL, RLX_SHRINK_ABORT);
    } while ((result == rlxMismatch || result == rlxRemoteError) && ++tries < RANKS);
    check(result);
    rlxCommDestroy(*comm);
    *comm = smaller;
}

static void work(rlxUniqueId id, int rank)
{
    rlxConfig_t config = RLX_CONFIG_INITIALIZER;
    rlxComm_t comm;
    int sum = 0;
    config.device = RLX_DEVICE_NONE;
    check(rlxCommInitRankConfig(&comm, RANKS, id, rank, &config));

    for (int step = 0; step < STEPS;) {
        const int mine = rank + 1;
        if (rank == 2 && step == 5)
            raise(SIGKILL);
        rlxResult_t result = rlxAllReduce(&mine, &sum, 1, rlxInt, rlxSum, comm, RLX_STREAM_HOST);
        step += result == rlxSuccess;

        /* A call may succeed on some ranks only, so they go back to the earliest step. */
        while (result == rlxRemoteError) {
            const int own_step = step;
            shrink(&comm);
            result = rlxAllReduce(&own_step, &step, 1, rlxInt, rlxMin, comm, RLX_STREAM_HOST);
            step = result == rlxSuccess ? step : own_step;
        }
        check(result);
    }
    printf("rank %d: 1 + 2 + 4 = %d\n", rank, sum);
    check(rlxCommDestroy(comm));
}

/* This process stands in for a launcher: it starts the ranks, and hands them an ID. */
int main(void)
{
    rlxUniqueId id;
    int ends[2], status, finished = 0;
    if (pipe(ends) != 0)
        return 1;
    for (int rank = 0; rank < RANKS; rank++) {
        if (fork() == 0) {
            close(ends[1]);
            if (read(ends[0], &id, sizeof id) != sizeof id)
                return 1;
            work(id, rank);
            return 0;
        }
    }
    check(rlxGetUniqueId(&id));
    for (int rank = 0; rank < RANKS; rank++)
        if (write(ends[1], &id, sizeof id) != sizeof id)
            return 1;
    while (wait(&status) > 0)
        finished += status == 0;
    return finished != RANKS - 1;
}
