/* rlxCommSuspend and rlxCommResume on the GPU. */
#include "host/gpu/graphs.h"
#include "host/gpu/kernels.h"

#include <algorithm>
#include <map>

namespace rlxtest {
namespace {

LABEL("*", "no-tsan");
LABEL("*BetweenProcesses*", "gpu-ipc");
ALSO_RUN_IN("*Graphs*", env::two_gpu_nodes, env::paired_peers);

class Suspend : public testing::Test {
protected:
    static constexpr int nranks = 4;

    void start(bool default_links = false)
    {
        Shape shape = pipelined.shape(nranks);
        shape.default_links = default_links;
        world = std::make_unique<World>(shape);
    }

    rlxResult_t change(bool suspends) const
    {
        ASSERT_OK(rlxGroupStart());
        for (Rank &r : world->ranks)
            ASSERT_OK(suspends ? rlxCommSuspend(r.comm, RLX_SUSPEND_MEM) : rlxCommResume(r.comm));
        return rlxGroupEnd();
    }

    uint64_t stat(rlxCommMemStat_t which) const
    {
        uint64_t value = 0;
        ASSERT_OK(rlxCommMemStats(world->ranks[0].comm, which, &value));
        return value;
    }

    size_t free_bytes() const
    {
        size_t free = 0, total = 0;
        use(world->ranks[0]);
        ASSERT_OK(cuMemGetInfo(&free, &total));
        return free;
    }

    /* Sums in the two-shot and the pipelined kernel, and a ring of sends in the interpreter. */
    void replay_across_suspends()
    {
        const size_t counts[] = {3, 70000};
        std::map<int, float *> in, out;
        for (Rank &r : world->ranks) {
            in[r.rank] = world->put(r, std::vector<float>(counts[1]));
            out[r.rank] = world->put(r, std::vector<float>(3 * counts[1]));
        }
        const auto post = [&] {
            for (size_t i = 0; i < 2; i++)
                world->grouped([&](Rank &r) {
                    ASSERT_OK(rlxAllReduce(in[r.rank], out[r.rank] + i * counts[1], counts[i],
                                           rlxFloat, rlxSum, r.comm, r.stream));
                });
            world->grouped([&](Rank &r) {
                ASSERT_OK(
                    rlxSend(in[r.rank], 999, rlxFloat, (r.rank + 1) % nranks, r.comm, r.stream));
                ASSERT_OK(rlxRecv(out[r.rank] + 2 * counts[1], 999, rlxFloat,
                                  (r.rank + nranks - 1) % nranks, r.comm, r.stream));
            });
        };
        const Graphs graphs(*world, post);
        std::vector<CUdeviceptr> squatters;

        for (int round = 1; round <= 4; round++) {
            for (Rank &r : world->ranks) {
                const std::vector<float> values(counts[1], float(round * (r.rank + 1)));
                world->write(r, in[r.rank], values.data(), values.size() * sizeof(float));
            }
            if (round == 3)
                post();
            else
                graphs.launch();
            world->sync();
            for (Rank &r : world->ranks) {
                const std::vector<float> got = world->get(r, out[r.rank], 3 * counts[1]);
                EXPECT_EQ(got[2], 10 * round);
                EXPECT_EQ(std::count(&got[counts[1]], &got[2 * counts[1]], 10 * round), counts[1]);
                EXPECT_EQ(got[2 * counts[1] + 998], round * ((r.rank + nranks - 1) % nranks + 1));
            }

            const size_t before = free_bytes(), suspendable = stat(rlxStatGpuMemSuspend);
            ASSERT_OK(change(true));
            EXPECT_GT(suspendable, 0U);
            EXPECT_GE(free_bytes(), before + suspendable);
            EXPECT_EQ(stat(rlxStatGpuMemTotal), stat(rlxStatGpuMemPersist));
            /* The links have to come back elsewhere. */
            ASSERT_OK(cuMemAlloc(&squatters.emplace_back(), suspendable));
            ASSERT_OK(change(false));
            EXPECT_EQ(stat(rlxStatGpuMemSuspend), suspendable);
        }
        use(world->ranks[0]);
        for (const CUdeviceptr squatter : squatters)
            ASSERT_OK(cuMemFree(squatter));
    }

    std::unique_ptr<World> world;
};

TEST_F(Suspend, GraphsAndCallsWorkAfterwards)
{
    start();
    const char *kernel = "";
    ASSERT_OK(rlxCommGetKernelName(world->ranks[0].comm, rlxCollAllReduce, 70000 * sizeof(float),
                                   rlxFloat, rlxSum, 0, &kernel));
    if (!getenv("RLXTEST_NODES") && !getenv("SIMGPU_PEER")) {
        EXPECT_STREQ(kernel, "pipelined");
    }
    replay_across_suspends();
}

TEST_F(Suspend, BetweenProcesses)
{
    if (run_in_processes(nranks))
        return;
    start();
    replay_across_suspends();
}

TEST_F(Suspend, IsRefusedWhileASendWaitsForItsReceive)
{
    start();
    Rank &from = world->ranks[0], &to = world->ranks[1];
    int *sent = world->put(from, std::vector<int>{7}), *received = world->put(to, std::vector{0});
    ASSERT_OK(rlxSend(sent, 1, rlxInt, 1, from.comm, from.stream));
    EXPECT_TRUE(fails(change(true), rlxInvalidUsage, {"has not been received"}));
    ASSERT_OK(rlxRecv(received, 1, rlxInt, 0, to.comm, to.stream));
    ASSERT_OK(change(true));
    EXPECT_EQ(world->get(to, received, 1)[0], 7);
    EXPECT_TRUE(fails(rlxBarrier(from.comm, from.stream), rlxInvalidUsage, {"suspended"}));
}

TEST_F(Suspend, AFullGpuLeavesItSuspended)
{
    start(true);
    ASSERT_OK(change(true));
    CUdeviceptr all;
    ASSERT_OK(cuMemAlloc(&all, free_bytes() - (8 << 20)));
    EXPECT_TRUE(fails(change(false), rlxUnhandledCudaError, {"out of GPU memory"}));
    EXPECT_EQ(stat(rlxStatGpuMemSuspended), 1U);
    ASSERT_OK(cuMemFree(all));
    ASSERT_OK(change(false));
    world->grouped([](Rank &r) { ASSERT_OK(rlxBarrier(r.comm, r.stream)); });
    world->sync();
}

} // namespace
} // namespace rlxtest
