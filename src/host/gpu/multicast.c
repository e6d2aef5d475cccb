/* Finds out at init whether a clique can reduce in its switch, and binds regions for that. */
#include "host/gpu/path.h"

#include "device/multicast.h"
#include "transport/socket/socket.h"

#include <string.h>

static rlxResult_t bind_own_part(const rlx_gpu_region *region, int local_rank)
{
    rlx_extent extent;
    if (!rlx_extent_find(&extent, region->mapped[local_rank], region->bytes))
        return RLX_FAIL(rlxUnhandledCudaError, "the driver does not describe its virtual memory");
    const rlxResult_t result = rlx_multicast_bind(region->multicast, &extent);
    rlx_extent_free(&extent);
    return result;
}

rlxResult_t rlx_gpu_bind_region(rlx_gpu_path *gpu, rlx_gpu_region *region)
{
    static const char stage[] = "binding memory to the switch";
    rlx_bootstrap *b = &gpu->core->bootstrap;
    int fd = -1;
    rlxResult_t result = rlx_bootstrap_agree(
        b, stage, b->rank ? rlxSuccess : rlx_multicast_create(b->nranks, region->bytes, &fd));
    if (result == rlxSuccess)
        result = rlx_bootstrap_share_fd(b, 0, &fd);
    if (result == rlxSuccess)
        result = rlx_bootstrap_agree(b, stage,
                                     rlx_multicast_join(fd, region->bytes, &region->multicast));
    rlx_socket_close(&fd);
    RLX_TRY(result);
    return rlx_bootstrap_agree(b, stage, bind_own_part(region, b->rank));
}

static rlxResult_t check_support(rlx_gpu_path *gpu, size_t *page)
{
    if (gpu->core->settings.reproducible)
        return RLX_FAIL(rlxUnsupported,
                        "RLX_REPRODUCIBLE is 1, and the switch picks the order of its additions");
    if (!gpu->links.geometry.inbox_bytes)
        return RLX_FAIL(rlxUnsupported,
                        "the ranks are not up to %d GPUs of one node that all have peer access",
                        RLX_MAX_CLIQUE);
    if (rlx_gpu_peers_share_a_gpu(&gpu->peers))
        return RLX_FAIL(rlxUnsupported, "two ranks share a GPU");
    RLX_TRY(rlx_multicast_check(gpu->core->team.nranks, page));
    if (!rlx_gpu_peers_take_virtual(&gpu->peers))
        return RLX_FAIL(rlxUnsupported, "the process does not see all the ranks' GPUs");
    if (!gpu->runner.module->has_sm_90_code)
        return RLX_FAIL(rlxUnsupported, "rlx's kernels were not compiled for sm_90 or later");
    return rlxSuccess;
}

/* Row 0 has a rank's input. Rank r writes the sum of those to row 1 + r, on all ranks. */
typedef float proof[1 + RLX_MAX_CLIQUE][4];

static void fill_row(float *row, int factor)
{
    for (int i = 0; i < 4; i++)
        row[i] = (float)(factor * (i + 1));
}

static rlxResult_t add_and_send(rlx_runner *runner, CUdeviceptr object)
{
    const rlx_copy_args args = {.to = object + (1 + runner->me.rank) * sizeof(float[4]),
                                .from = object,
                                .tests_multicast = true};
    RLX_TRY(rlx_launch_copy(runner, args, runner->module->stream));
    return RLX_CU(StreamSynchronize, runner->module->stream);
}

static rlxResult_t check_sums(rlx_runner *runner, CUdeviceptr own)
{
    const int n = runner->me.nranks;
    float sum[4];
    proof found;
    fill_row(sum, n * (n + 1) / 2);
    RLX_TRY(rlx_runner_read(runner, found, own, sizeof found));
    for (int i = 0; i < 4 * n; i++)
        if (found[1 + i / 4][i % 4] != sum[i % 4])
            return RLX_FAIL(rlxUnsupported, "a test sum in the switch came out wrong");
    return rlxSuccess;
}

static rlxResult_t prove(rlx_gpu_path *gpu, rlx_gpu_region *region)
{
    static const char stage[] = "testing the switch";
    rlx_bootstrap *b = &gpu->core->bootstrap;
    size_t page = 0;
    proof input = {0};
    fill_row(input[0], b->rank + 1);

    RLX_TRY(rlx_bootstrap_agree(b, stage, check_support(gpu, &page)));
    RLX_TRY(rlx_gpu_region_allocate(region, b, &gpu->peers, page, true));
    RLX_TRY(rlx_gpu_bind_region(gpu, region));
    const CUdeviceptr own = region->mapped[b->rank];
    RLX_TRY(
        rlx_bootstrap_agree(b, stage, rlx_runner_write(&gpu->runner, own, input, sizeof input)));
    RLX_TRY(rlx_bootstrap_agree(b, stage, add_and_send(&gpu->runner, region->multicast->device)));
    return rlx_bootstrap_agree(b, stage, check_sums(&gpu->runner, own));
}

rlxResult_t rlx_gpu_prove_multicast(rlx_gpu_path *gpu)
{
    rlx_gpu_region region = {0};
    const rlxResult_t result = prove(gpu, &region);
    rlx_gpu_region_close(&region, &gpu->peers);
    return result;
}
