/* One rank of a job without MPI, so that every rank lives to say how a checked all-reduce ended. */
#include <rlx/rlx.h>
#include <stdio.h>

enum { COUNT = 1 << 18 };

static rlxResult_t reduce(rlxComm_t comm, int *wrong)
{
    static int values[COUNT];
    int rank = 0, nranks = 0;

    rlxCommUserRank(comm, &rank);
    rlxCommCount(comm, &nranks);
    for (int i = 0; i < COUNT; i++)
        values[i] = i + rank;
    const rlxResult_t result =
        rlxAllReduce(values, values, COUNT, rlxInt32, rlxSum, comm, RLX_STREAM_HOST);
    for (int i = 0; i < COUNT; i++)
        *wrong += values[i] != i * nranks + nranks * (nranks - 1) / 2;
    return result;
}

int main(void)
{
    rlxConfig_t config = RLX_CONFIG_INITIALIZER;
    rlxComm_t comm = RLX_COMM_NULL;
    int wrong = 0;

    config.device = RLX_DEVICE_NONE;
    if (rlxCommInitEnv(&comm, &config) != rlxSuccess || reduce(comm, &wrong) != rlxSuccess)
        printf("failed: %s\n", rlxGetLastError(NULL));
    else
        printf("%s\n", wrong ? "wrong" : "right");
    if (comm)
        rlxCommDestroy(comm);
    return 0;
}
