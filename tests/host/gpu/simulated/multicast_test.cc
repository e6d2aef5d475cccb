/* RLX_MULTICAST=1, on the simulated switch. */
#include "host/gpu/buffers.h"

#include <deque>
#include <map>
#include <set>

namespace rlxtest {
namespace {

RUN_IN("Multicast.*", env::simulated("multicast", "RLX_MULTICAST=1"));
ALSO_RUN_IN("*EveryCall*:*Processes*",
            env::simulated("multicast-weak", "RLX_MULTICAST=1 SIMGPU_WEAK=1"));
RUN_IN("NoMulticast.Hardware",
       env::simulated("no-switch", "RLX_MULTICAST=1 SIMGPU_NVLINK=bridges RLXTEST_WHY=NVLink"),
       env::simulated("no-daemon",
                      "RLX_MULTICAST=1 SIMGPU_MULTICAST=no-daemon RLXTEST_WHY=NOT_READY"),
       env::simulated("bad-switch", "RLX_MULTICAST=1 SIMGPU_MULTICAST=broken RLXTEST_WHY=wrong"));

constexpr size_t chunk = 8192;

Shape switched(int nranks, bool on_heap = true)
{
    Shape shape = symmetric.shape(nranks);
    shape.symmetric = on_heap;
    shape.memory = 2 << 20;
    return shape;
}

/* The bytes that the process's ranks load from the switch and store to it, in a checked call. */
std::pair<size_t, size_t> through_switch(World &world, const Case &c, bool in_group = false)
{
    size_t loaded = 0;
    world.forget();
    const Call call(world, c);
    const auto post = [&](Rank &r) {
        call.post(r);
        if (in_group)
            ASSERT_OK(rlxBarrier(r.comm, r.stream));
    };
    const size_t stored = added_to(simgpuMulticastBytesStored, world, [&] {
        loaded = added_to(simgpuMulticastBytesLoaded, world, [&] { world.grouped(post); });
    });
    call.verify();
    return {loaded, stored};
}

std::pair<size_t, size_t> both(size_t bytes) { return {bytes, bytes}; }

TEST(Multicast, EveryCallAndTypeCrossesTheSwitchOnce)
{
    for (const int n : {2, 5, 8}) {
        World world(switched(n));
        EXPECT_STREQ(paths_of(world.ranks[0]).withoutMulticast, nullptr);
        for (const rlxDataType_t type : {rlxFloat, rlxFloat16, rlxBfloat16}) {
            const size_t bytes = n * chunk * (type == rlxFloat ? 4 : 2);
            const bool in_place = type == rlxFloat16, in_group = type == rlxBfloat16;
            const auto run = [&](Kind kind, size_t count) {
                return through_switch(world, {kind, count, type, rlxSum, 0, in_place}, in_group);
            };
            EXPECT_EQ(run(Kind::allreduce, n * chunk), both(bytes));
            EXPECT_EQ(run(Kind::reducescatter, chunk), std::pair(bytes, size_t{0}));
            EXPECT_EQ(run(Kind::allgather, chunk), std::pair(size_t{0}, bytes));
        }
    }
}

TEST(Multicast, WhatIsNotWholePacksOrASumGoesWithoutIt)
{
    World world(switched(3));
    Case shifted = {Kind::allreduce, 30000};
    shifted.shifted = true;
    EXPECT_EQ(through_switch(world, {Kind::allreduce, 30003}), both(120000));
    EXPECT_EQ(through_switch(world, shifted), both(0));
    EXPECT_EQ(through_switch(world, {Kind::allgather, 10001}), both(0));
    EXPECT_EQ(through_switch(world, {Kind::allreduce, 30000, rlxFloat, rlxMax}), both(0));
}

TEST(Multicast, BuffersAtDifferentOffsetsGoWithoutIt)
{
    World world(switched(3));
    world.ranks[1].memory += 256;
    EXPECT_EQ(through_switch(world, {Kind::allreduce, 3 * chunk}), both(0));
}

/* The simulated switch adds in another order for each load, which rough values show. */
TEST(Multicast, AllRanksGetTheSameBits)
{
    Case c = {Kind::allreduce, 8 * chunk};
    c.values = Values::rough;
    World world(switched(8));
    Call call(world, c);
    std::set<Bytes> results;
    for (int i = 0; i < 2; i++) {
        call.load();
        post_all(world, call);
        world.sync();
        for (int rank = 1; rank < 8; rank++)
            EXPECT_TRUE(call.output(rank) == call.output(0));
        results.insert(call.output(0));
    }
    EXPECT_EQ(results.size(), 2U);
}

TEST(Multicast, ReproducibleModeNeverUsesIt)
{
    Shape shape = switched(4);
    shape.config.reproducible = 1;
    World world(shape);
    Case c = {Kind::allreduce, 4 * chunk, rlxBfloat16};
    c.values = Values::rough;
    EXPECT_TRUE(says(paths_of(world.ranks[3]).withoutMulticast, "RLX_REPRODUCIBLE"));
    EXPECT_EQ(through_switch(world, c), both(0));
}

TEST(Multicast, RanksThatShareAGpuOrSpanNodesGoWithoutIt)
{
    Shape fused = switched(2), apart = switched(4);
    fused.fused = true;
    apart.nodes = "0011";
    apart.config.net = "tcp";
    EXPECT_TRUE(says(paths_of(World(fused).ranks[0]).withoutMulticast, "share a GPU"));
    EXPECT_TRUE(says(paths_of(World(apart).ranks[0]).withoutMulticast, "one node"));
}

struct Loads {
    std::set<unsigned> blocks;
    std::map<std::tuple<int, unsigned, unsigned>, unsigned> in_flight; /* by warp */
    unsigned most = 0;
};

TEST(Multicast, ItTakesEightBlocksWithEightLoadsInFlight)
{
    constexpr size_t bytes = 8 << 20;
    Shape shape(4, Side::device);
    shape.symmetric = shape.default_links = true;
    shape.memory = bytes;
    World world(shape);
    Loads loads;
    const auto follow = [](const simgpuInstruction *i, void *user) {
        Loads &l = *static_cast<Loads *>(user);
        unsigned &count = l.in_flight[{i->device, i->block, i->warp}];
        l.blocks.insert(i->block);
        if (strstr(i->name, "multimem.ld_reduce") && i->lanes)
            l.most = std::max(l.most, ++count);
        else if (strstr(i->name, "multimem.st"))
            count = 0;
    };
    for (Rank &r : world.ranks) {
        use(r);
        ASSERT_OK(cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(r.memory), 0, bytes, r.stream));
    }
    world.sync();
    simgpuTrace(follow, &loads);
    const size_t fences = added_to(simgpuFences, world, [&] {
        world.grouped([&](Rank &r) {
            ASSERT_OK(
                rlxAllReduce(r.memory, r.memory, bytes / 4, rlxFloat, rlxSum, r.comm, r.stream));
        });
    });
    simgpuTrace(nullptr, nullptr);
    EXPECT_EQ(loads.blocks.size(), 8U);
    EXPECT_EQ(loads.most, 8U);
    EXPECT_EQ(fences, 4 * 8U);
}

void expect_registered_buffers_use_it(Allocator allocator)
{
    constexpr int n = 3;
    World world(switched(n, false));
    const size_t bytes = world.ranks.size() * chunk * sizeof(float);
    std::deque<Buffer> buffers;
    for (Rank &r : world.ranks)
        buffers.emplace_back(r, allocator).register_it();
    meet(world);
    /* A multicast object binds only virtual memory. */
    const bool binds = allocator != Allocator::malloc;
    EXPECT_EQ(through_switch(world, {Kind::allreduce, n * chunk}), both(binds ? bytes : 0));

    world.forget();
    Call call(world, {Kind::allreduce, n * chunk});
    const Graphs graphs(world, [&] { post_all(world, call); });
    for (const bool is_replaced : {false, true}) {
        if (is_replaced && world.ranks[0].rank == 0)
            buffers[0].replace();
        call.load();
        EXPECT_EQ(added_to(simgpuMulticastBytesLoaded, world, [&] { graphs.launch(); }),
                  binds && !is_replaced ? bytes : 0);
        call.verify();
    }
}

TEST(Multicast, RegisteredBuffersUseIt)
{
    for (const Allocator allocator : {Allocator::rlx, Allocator::segments, Allocator::malloc})
        expect_registered_buffers_use_it(allocator);
}

TEST(Multicast, TheSameBetweenProcesses)
{
    if (run_in_processes(3))
        return;
    expect_registered_buffers_use_it(Allocator::segments);
}

TEST(Multicast, TheHeapUsesItBetweenProcesses)
{
    if (run_in_processes(3))
        return;
    World world(switched(3));
    EXPECT_EQ(through_switch(world, {Kind::allreduce, 3 * chunk}), both(chunk * sizeof(float)));
}

/* Each rank's first buffer is bound to one object, and its second to another. */
TEST(Multicast, BuffersThatWereBoundToDifferentObjectsGoWithoutIt)
{
    World world(switched(2, false));
    Buffer first(world.ranks[0], Allocator::rlx), second(world.ranks[0], Allocator::rlx);
    Buffer third(world.ranks[1], Allocator::rlx), fourth(world.ranks[1], Allocator::rlx);
    for (Buffer *buffer : {&first, &second, &fourth, &third})
        buffer->register_it();
    EXPECT_EQ(through_switch(world, {Kind::allreduce, 2 * chunk}), both(0));
}

TEST(NoMulticast, Hardware)
{
    World world(switched(4));
    for (const Rank &r : world.ranks)
        EXPECT_TRUE(says(paths_of(r).withoutMulticast, getenv("RLXTEST_WHY")));
    EXPECT_EQ(through_switch(world, {Kind::allreduce, 4 * chunk}), both(0));
}

TEST(NoMulticast, ByDefault)
{
    World world(switched(4));
    EXPECT_STREQ(paths_of(world.ranks[0]).withoutMulticast, "RLX_MULTICAST is 0");
    EXPECT_EQ(through_switch(world, {Kind::allreduce, 4 * chunk}), both(0));
}

} // namespace
} // namespace rlxtest
