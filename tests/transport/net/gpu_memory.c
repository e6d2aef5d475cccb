/* A job whose GPU memory goes through UCX's CUDA module, over the simulated driver. Without an RDMA
 * card UCX copies such memory, for which rlx would refuse it. So this network leaves out that
 * check. */
#include "../../support/check.h"
#include "transport/net/registry.h"
#include "transport/net/ucx/ucx.h"

#include <cuda.h>

enum { COUNT = 1 << 20 };

static float values[COUNT];

static uint64_t count_staged(rlxComm_t comm, int peer)
{
    rlxTraffic_t traffic = {.size = sizeof traffic};
    CHECK(rlxCommGetTraffic(comm, peer, rlxMemDevice, &traffic) == rlxSuccess);
    CHECK(traffic.bytesSent == sizeof values);
    return traffic.bytesStaged;
}

int main(void)
{
    rlxNet_t net = *rlx_net_load_ucx().api;
    rlxConfig_t config = RLX_CONFIG_INITIALIZER;
    rlxGpuPaths_t paths = {.size = sizeof paths};
    rlxComm_t comm;
    CUcontext context;
    CUstream stream;
    CUdeviceptr buffer;
    int rank;

    net.name = "copying-ucx";
    net.registerMemoryOfKind = rlx_ucx_register_kind;
    config.network = &net;
    CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
    CHECK(!cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) && !cuMemAlloc(&buffer, sizeof values));
    CHECK(rlxCommInitEnv(&comm, &config) == rlxSuccess);
    CHECK(rlxCommGetGpuPaths(comm, &paths) == rlxSuccess && !paths.withoutGpuDirect);
    rlxCommUserRank(comm, &rank);

    for (int i = 0; i < COUNT; i++)
        values[i] = (float)(i % 1009 * (rank + 1));
    CHECK(!cuMemcpyHtoDAsync(buffer, values, sizeof values, stream));
    CHECK(rlxAllReduce((void *)buffer, (void *)buffer, COUNT, rlxFloat, rlxSum, comm, stream) ==
          rlxSuccess);
    CHECK(!cuMemcpyDtoHAsync(values, buffer, sizeof values, stream) &&
          !cuStreamSynchronize(stream));
    for (int i = 0; i < COUNT; i++)
        CHECK(values[i] == (float)(i % 1009 * 3));
    CHECK(count_staged(comm, 1 - rank) < sizeof values / 16);
    CHECK(rlxCommDestroy(comm) == rlxSuccess);
    return 0;
}
