/* Puts into windows, and signals that count. */
#include "host/gpu/graphs.h"

#include <map>
#include <rlx/rma.h>

namespace rlxtest {
namespace {

LABEL("*", "no-tsan");
LABEL("*BetweenProcesses*", "gpu-ipc");
ALSO_RUN_IN("*Replays*", env::two_gpu_nodes, env::weak_memory, env::no_peers);

class Window : public testing::Test {
protected:
    static constexpr int nranks = 3;
    static constexpr size_t count = 5000;

    /* Rank r's window has r more elements. */
    void start()
    {
        world = std::make_unique<World>(Shape(nranks, Side::device));
        for (Rank &r : world->ranks) {
            sources[r.rank] = world->put(r, std::vector<int>(count));
            targets[r.rank] = world->put(r, std::vector<int>(count + r.rank));
            windows[r.rank] = nullptr;
        }
        world->grouped([&](Rank &r) {
            ASSERT_OK(rlxCommWindowRegister(r.comm, targets[r.rank], (count + r.rank) * sizeof(int),
                                            &windows[r.rank]));
        });
    }

    /* Each rank puts into the next one's, and sends two signals for one wait. */
    void replay()
    {
        const Graphs graphs(*world, [&] {
            for (Rank &r : world->ranks) {
                const int next = (r.rank + 1) % nranks, before = (r.rank + nranks - 1) % nranks;
                ASSERT_OK(rlxWindowSignal(5, next, r.comm, r.stream));
                ASSERT_OK(rlxWindowPut(windows[r.rank], next * sizeof(int), sources[r.rank],
                                       count * sizeof(int), next, r.comm, r.stream));
                ASSERT_OK(rlxWindowSignal(5, next, r.comm, r.stream));
                ASSERT_OK(rlxWindowWait(5, 2, before, r.comm, r.stream));
            }
        });
        for (int round = 1; round <= 3; round++) {
            for (Rank &r : world->ranks) {
                const std::vector<int> values(count, 10 * round + r.rank);
                world->write(r, sources[r.rank], values.data(), count * sizeof(int));
            }
            for (Rank &r : world->ranks)
                graphs.launch(r, r.stream);
            for (Rank &r : world->ranks) {
                sync(r, r.stream);
                std::vector<int> wanted(r.rank);
                wanted.resize(count + r.rank, 10 * round + (r.rank + nranks - 1) % nranks);
                EXPECT_EQ(world->get(r, targets[r.rank], wanted.size()), wanted);
            }
            world->grouped([](Rank &r) { ASSERT_OK(rlxBarrier(r.comm, r.stream)); });
            world->sync();
        }
    }

    std::unique_ptr<World> world;
    std::map<int, int *> sources, targets;
    std::map<int, rlxWindow_t> windows;
};

TEST_F(Window, ReplaysGoOnCounting)
{
    start();
    replay();
}

TEST_F(Window, BetweenProcesses)
{
    if (run_in_processes(nranks))
        return;
    start();
    replay();
}

TEST_F(Window, AWaitNeedsItsOwnPeersSignalAndIndex)
{
    start();
    std::vector<Rank> &r = world->ranks;
    ASSERT_OK(rlxWindowWait(0, 1, 1, r[0].comm, r[0].stream));
    ASSERT_OK(rlxWindowSignal(0, 0, r[2].comm, r[2].stream));
    ASSERT_OK(rlxWindowSignal(1, 0, r[1].comm, r[1].stream));
    sync(r[1], r[1].stream);
    sync(r[2], r[2].stream);
    usleep(20000);
    EXPECT_EQ(cuStreamQuery(r[0].stream), CUDA_ERROR_NOT_READY);
    ASSERT_OK(rlxWindowSignal(0, 0, r[1].comm, r[1].stream));
    world->sync();
}

TEST_F(Window, AWaitFailsWhenItsPeerLeaves)
{
    start();
    std::vector<Rank> &r = world->ranks;
    ASSERT_OK(rlxWindowWait(0, 1, 2, r[0].comm, r[0].stream));
    ASSERT_OK(rlxCommDestroy(std::exchange(r[2].comm, nullptr)));
    EXPECT_TRUE(fails(rlxCommFinalize(r[0].comm), rlxRemoteError, {"rank 2", "its signal"}));
    for (const Rank &rank : r)
        ASSERT_OK(rlxCommAbort(rank.comm));
}

TEST_F(Window, RefusesBadArguments)
{
    start();
    const Rank &r = world->ranks[0];
    const auto put = [&](size_t offset, int peer) {
        return rlxWindowPut(windows[0], offset, sources[0], count * sizeof(int), peer, r.comm,
                            r.stream);
    };
    EXPECT_TRUE(fails(put(8, 1), rlxInvalidArgument, {"do not fit rank 1's window"}));
    EXPECT_TRUE(fails(put(SIZE_MAX, 1), rlxInvalidArgument, {"do not fit"}));
    EXPECT_TRUE(fails(put(0, nranks), rlxInvalidArgument, {"peer 3"}));
    EXPECT_TRUE(fails(rlxWindowSignal(RLX_WINDOW_SIGNALS, 1, r.comm, r.stream), rlxInvalidArgument,
                      {"index"}));
    EXPECT_TRUE(fails(rlxWindowWait(0, 1, 1, r.comm, RLX_STREAM_HOST), rlxInvalidArgument,
                      {"CUDA stream"}));
    ASSERT_OK(put(0, 0));
    world->sync();
    ASSERT_OK(rlxCommWindowDeregister(r.comm, windows[0]));
    EXPECT_TRUE(fails(put(0, 1), rlxInvalidArgument, {"deregistered"}));
}

} // namespace
} // namespace rlxtest
