/* An all-reduce on host memory, among four ranks that one thread drives.
 *
 *     cc all_reduce_host.c $(pkg-config --cflags --libs rlx)
 *
 * With a process for each rank, make the communicator with rlxCommInitEnv() or rlxCommInitMPI(),
 * and leave out the group. */
#include <rlx/rlx.h>
#include <stdio.h>
#include <stdlib.h>

enum { RANKS = 4, COUNT = 1000 };

static void check(rlxResult_t result)
{
    if (result != rlxSuccess) {
        fprintf(stderr, "%s: %s\n", rlxGetErrorString(result), rlxGetLastError(NULL));
        exit(1);
    }
}

int main(void)
{
    static float data[RANKS][COUNT];
    rlxComm_t comms[RANKS];
    int devices[RANKS];

    for (int rank = 0; rank < RANKS; rank++) {
        devices[rank] = RLX_DEVICE_NONE;
        for (int i = 0; i < COUNT; i++)
            data[rank][i] = (float)(rank + 1);
    }
    check(rlxCommInitAll(comms, RANKS, devices));

    /* Each call needs the other ranks' calls, so the group starts them together. */
    check(rlxGroupStart());
    for (int rank = 0; rank < RANKS; rank++)
        check(rlxAllReduce(data[rank], data[rank], COUNT, rlxFloat, rlxSum, comms[rank],
                           RLX_STREAM_HOST));
    check(rlxGroupEnd());

    for (int rank = 0; rank < RANKS; rank++) {
        printf("rank %d: 1 + 2 + 3 + 4 = %g\n", rank, data[rank][COUNT - 1]);
        check(rlxCommDestroy(comms[rank]));
    }
    return 0;
}
