/* Four threads count the bytes of a text in one distributed array, each taking a quarter of it.
 *
 *     cc histogram.c -pthread $(pkg-config --cflags --libs rlx) */
#include <pthread.h>
#include <rlx/array.h>
#include <stdio.h>
#include <stdlib.h>

enum { RANKS = 4, BINS = 256 };

static const char text[] = "the target need not be in a call for its elements to be updated";

static void check(rlxResult_t result)
{
    if (result != rlxSuccess) {
        fprintf(stderr, "%s: %s\n", rlxGetErrorString(result), rlxGetLastError(NULL));
        exit(1);
    }
}

static void *run_rank(void *comm)
{
    size_t indices[sizeof text], count = 0;
    uint64_t ones[sizeof text], total, letter_e;
    rlxArray_t bins;
    int rank;

    check(rlxCommUserRank(comm, &rank));
    check(rlxArrayCreate(&bins, BINS, rlxUint64, rlxLayoutCyclic, rlxMemHost, comm));
    for (size_t i = rank; i < sizeof text - 1; i += RANKS) {
        indices[count] = (unsigned char)text[i];
        ones[count++] = 1;
    }
    check(rlxArrayUpdate(indices, ones, count, rlxAtomicAdd, bins, RLX_STREAM_HOST));

    /* A reduction begins with a barrier, so after it every rank's updates have landed. */
    check(rlxArrayReduce(&total, rlxSum, bins, RLX_STREAM_HOST));
    if (rank == 0) {
        check(rlxArrayGet(&letter_e, 'e', 1, bins, RLX_STREAM_HOST));
        printf("%d of %d bytes are the letter e\n", (int)letter_e, (int)total);
    }
    check(rlxArrayDestroy(bins));
    check(rlxCommDestroy(comm));
    return NULL;
}

int main(void)
{
    rlxComm_t comms[RANKS];
    pthread_t threads[RANKS];
    int devices[RANKS];

    for (int rank = 0; rank < RANKS; rank++)
        devices[rank] = RLX_DEVICE_NONE;
    check(rlxCommInitAll(comms, RANKS, devices));
    for (int rank = 0; rank < RANKS; rank++)
        if (pthread_create(&threads[rank], NULL, run_rank, comms[rank]) != 0)
            return 1;
    for (int rank = 0; rank < RANKS; rank++)
        pthread_join(threads[rank], NULL);
    return 0;
}
