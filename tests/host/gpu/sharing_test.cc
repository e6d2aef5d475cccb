/* Registered and captured buffers, between processes. Any GPU shows the results, and the simulated
 * one also whether they were made in place. */
#include "host/gpu/buffers.h"

#include <rlx/rma.h>
#include <unistd.h>

namespace rlxtest {
namespace {

LABEL("*", "gpu-ipc no-tsan");
ALSO_RUN_IN("*Registered*:*Captured*", env::weak_memory);
ALSO_RUN_IN("*Captured*:*Heap*:*Window*",
            env::simulated("one-queue", "CUDA_DEVICE_MAX_CONNECTIONS=1"));
ALSO_RUN_IN("*Heap*", env::simulated("no-vmm", "SIMGPU_VMM=0"));
RUN_IN("*WaitsForKernels*", env::simulated("mapping-waits", "SIMGPU_MAPPING_WAITS=1"));

constexpr int sharing_ranks = 3;
constexpr size_t shared_chunk = 8192, message_bytes = sharing_ranks * shared_chunk * sizeof(float);

Shape sharing_shape()
{
    Shape shape = pipelined.shape(sharing_ranks);
    shape.config.zeroCopy = 1;
    shape.memory = 1 << 20;
    return shape;
}

enum class Way { in_place, staged };

/* Runs `launch`, which makes one all-reduce of `call`, or the like. */
void expect_way(World &world, Call &call, [[maybe_unused]] Way way,
                const std::function<void()> &launch, [[maybe_unused]] size_t loads = message_bytes,
                [[maybe_unused]] size_t stores = message_bytes)
{
    call.load();
#ifdef RLXTEST_SIMULATED
    size_t loaded = 0;
    const size_t stored = added_to(simgpuBytesStored, world,
                                   [&] { loaded = added_to(simgpuBytesLoaded, world, launch); });
    if (way == Way::in_place) {
        EXPECT_EQ(loaded, loads);
        EXPECT_EQ(stored, stores);
    } else {
        EXPECT_GT(stored, stores);
    }
#else
    launch();
    world.sync();
#endif
    call.verify();
}

void expect_sum(World &world, Way way, uint64_t seed = 1)
{
    Case c = {Kind::allreduce, sharing_ranks * shared_chunk};
    c.seed = seed;
    world.forget();
    Call call(world, c);
    expect_way(world, call, way, [&] { post_all(world, call); });
}

/* What this process keeps its peers from getting back. */
size_t imported_bytes()
{
#ifdef RLXTEST_SIMULATED
    return simgpuImportedBytes();
#else
    return 0;
#endif
}

TEST(Sharing, RegisteredBuffersAreReadOnceAndWrittenOnce)
{
    if (run_in_processes(sharing_ranks))
        return;
    World world(sharing_shape());
    Rank &r = world.ranks[0];
    const size_t links = imported_bytes();
    meet(world);
    for (const Allocator allocator : {Allocator::malloc, Allocator::rlx, Allocator::segments,
#ifdef RLXTEST_SIMULATED /* few machines have fabric handles */
                                      Allocator::fabric_segments
#endif
         }) {
        SCOPED_TRACE(static_cast<int>(allocator));
        Buffer buffer(r, allocator);
        expect_sum(world, Way::staged);
        buffer.register_it();
        expect_sum(world, Way::in_place);
        for (const Kind kind : {Kind::reducescatter, Kind::allgather}) {
            Call call(world, {kind, shared_chunk, rlxFloat, rlxSum, 0, kind == Kind::allgather});
            const size_t part = message_bytes / sharing_ranks;
            expect_way(
                world, call, Way::in_place, [&] { post_all(world, call); },
                kind == Kind::allgather ? part : message_bytes,
                kind == Kind::allgather ? message_bytes : part);
        }
        Case odd = {Kind::allreduce, 20011, rlxBfloat16};
        odd.shifted = true;
        check(world, {odd, {Kind::barrier}, {Kind::allreduce, 20000, rlxFloat, rlxSum, 0, true}});

        buffer.deregister();
        expect_sum(world, Way::staged);
        EXPECT_TRUE(soon([&] { return imported_bytes() == links; }));
        meet(world);
    }
}

TEST(Sharing, WhatCannotBeSharedOrOnlyOnSomeRanksIsCopiedOnAll)
{
    if (run_in_processes(sharing_ranks))
        return;
    World world(sharing_shape());
    Rank &r = world.ranks[0];
    for (const Allocator odd :
         {Allocator::private_segments, Allocator::pool, Allocator::managed, Allocator::malloc}) {
        Buffer buffer(r, r.rank == 1 ? odd : Allocator::segments);
        if (r.rank != 1 || odd != Allocator::malloc)
            buffer.register_it();
        expect_sum(world, Way::staged);
    }
}

TEST(Sharing, ARegistrationThatOutlivesItsMemoryIsNotUsed)
{
    if (run_in_processes(sharing_ranks))
        return;
    World world(sharing_shape());
    Rank &r = world.ranks[0];
    for (const Allocator allocator : {Allocator::segments, Allocator::malloc}) {
        Buffer buffer(r, allocator);
        void *stale;
        ASSERT_OK(rlxCommRegister(r.comm, buffer.data(), Buffer::bytes, &stale));
        expect_sum(world, Way::in_place);
        if (r.rank == 2)
            buffer.replace();
        expect_sum(world, Way::staged, 2);
        buffer.register_it();
        expect_sum(world, Way::in_place, 3);
        ASSERT_OK(rlxCommDeregister(r.comm, stale));
        expect_sum(world, Way::in_place, 4);
    }
}

TEST(Sharing, ADeregistrationDoesNotSpoilAQueuedCall)
{
    if (run_in_processes(sharing_ranks))
        return;
    World world(sharing_shape());
    Rank &r = world.ranks[0];
    Buffer buffer(r, Allocator::segments);
    for (int i = 0; i < 10; i++) {
        world.forget();
        buffer.register_it();
        const Call call(world, {Kind::allreduce, sharing_ranks * shared_chunk});
        if (r.rank == 0) /* the others' kernels have sent their references by then */
            meet(world);
        post_all(world, call);
        pause_for_ms(i % 2 * 3);
        buffer.deregister();
        if (r.rank != 0)
            meet(world);
        world.sync();
        call.verify();
    }
}

TEST(Sharing, CapturedBuffersAreUsedInPlaceUntilTheirMemoryIsReplaced)
{
    if (run_in_processes(sharing_ranks))
        return;
    World world(sharing_shape());
    Rank &r = world.ranks[0];
    const size_t links = imported_bytes();
    meet(world);
    for (const Allocator allocator : {Allocator::segments, Allocator::malloc}) {
        Buffer buffer(r, allocator);
        Call call(world, {Kind::allreduce, sharing_ranks * shared_chunk});
        for (const bool replaces : {false, true}) {
            const Graphs graphs(world, [&] { post_all(world, call); });
            expect_way(world, call, Way::in_place, [&] { graphs.launch(); });
            if (replaces && r.rank != 0)
                buffer.replace();
            expect_way(world, call, replaces ? Way::staged : Way::in_place,
                       [&] { graphs.launch(); });
            /* The graph lives on, and keeps none of the memory that was freed. */
            if (replaces && r.rank == 0) {
                EXPECT_TRUE(soon([&] { return imported_bytes() == links; }));
            }
        }
        EXPECT_TRUE(soon([&] { return imported_bytes() == links; }));
        meet(world);
    }
}

TEST(Sharing, WithoutGraphMixingACaptureSharesOnlyWhatIsRegistered)
{
    if (run_in_processes(sharing_ranks))
        return;
    setenv("RLX_GRAPH_MIXING", "0", 1);
    World world(sharing_shape());
    Buffer buffer(world.ranks[0], Allocator::segments);
    Call call(world, {Kind::allreduce, sharing_ranks * shared_chunk});
    const Graphs before(world, [&] { post_all(world, call); });
    buffer.register_it();
    const Graphs after(world, [&] { post_all(world, call); });
    expect_way(world, call, Way::staged, [&] { before.launch(); });
    expect_way(world, call, Way::in_place, [&] { after.launch(); });
    buffer.deregister();
    buffer.replace();
    expect_way(world, call, Way::staged, [&] { after.launch(); });
}

/* Rank 0 cannot map anything until rank 1 has sent, which it does only after it has registered. */
TEST(Sharing, APeerWhoseMappingWaitsForKernelsHoldsNobodyUp)
{
    if (run_in_processes(sharing_ranks))
        return;
    World world(sharing_shape());
    Rank &r = world.ranks[0];
    Buffer buffer(r, Allocator::malloc);
    if (r.rank != 1)
        buffer.register_it();
    meet(world);
    if (r.rank == 0)
        ASSERT_OK(rlxRecv(r.memory, 1, rlxInt, 1, r.comm, r.stream));
    meet(world);
    if (r.rank == 1) {
        buffer.register_it();
        ASSERT_OK(rlxSend(r.memory, 1, rlxInt, 0, r.comm, r.stream));
    }
    expect_sum(world, Way::staged);
}

TEST(Sharing, RegisteringGoesOnAfterAPeerHasEnded)
{
    if (run_in_processes(sharing_ranks))
        return;
    World world(sharing_shape());
    Rank &r = world.ranks[0];
    Buffer buffer(r, Allocator::segments);
    buffer.register_it();
    expect_sum(world, Way::in_place);
    meet(world);
    if (r.rank == 2)
        _exit(testing::Test::HasFailure());
    const rlxResult_t posted = rlxAllReduce(r.memory, r.memory, sharing_ranks * shared_chunk,
                                            rlxFloat, rlxSum, r.comm, r.stream);
    EXPECT_EQ(finish(r, posted), rlxRemoteError);
    buffer.deregister();
    buffer.register_it();
    rlxCommFinalize(r.comm);
}

bool is_virtual(void *memory)
{
    CUmemGenericAllocationHandle handle;
    return cuMemRetainAllocationHandle(&handle, memory) == CUDA_SUCCESS &&
           cuMemRelease(handle) == CUDA_SUCCESS;
}

void expect_heap(bool sees_all_gpus)
{
    Shape shape = sharing_shape();
    shape.symmetric = true;
    World world(shape);
    int has_virtual = 0;
    void *own;
    ASSERT_OK(cuDeviceGetAttribute(&has_virtual,
                                   CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                                   world.ranks[0].device));
    EXPECT_EQ(is_virtual(world.ranks[0].memory), has_virtual && sees_all_gpus);
    expect_sum(world, Way::in_place);
    ASSERT_OK(rlxMemAlloc(&own, 1));
    EXPECT_EQ(is_virtual(own), has_virtual);
    ASSERT_OK(rlxMemFree(own));
}

TEST(Sharing, TheHeapIsVirtualMemoryWhereTheGpuHasThat)
{
    if (!run_in_processes(sharing_ranks))
        expect_heap(true);
}

#ifdef RLXTEST_SIMULATED
TEST(Sharing, TheHeapGoesByIpcWhereEachProcessSeesOneGpu)
{
    if (run_in_processes(sharing_ranks))
        return;
    setenv("CUDA_VISIBLE_DEVICES", getenv("RLXTEST_RANK"), 1);
    expect_heap(false);
}
#endif

/* A put through host memory is refused where there is only one hardware queue. */
TEST(Sharing, APutGoesStraightIntoAWindowThatCanBeMapped)
{
    if (run_in_processes(sharing_ranks))
        return;
    World world(sharing_shape());
    Rank &r = world.ranks[0];
    const int next = (r.rank + 1) % sharing_ranks,
              before = (r.rank + sharing_ranks - 1) % sharing_ranks;
    const char *queues = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    const bool has_one_queue = queues && strcmp(queues, "1") == 0;
    for (const Allocator allocator :
         {Allocator::malloc, Allocator::rlx, Allocator::segments, Allocator::private_segments}) {
        const Buffer buffer(r, allocator);
        const int *target = world.put(r, std::vector<int>(2 * shared_chunk)),
                  *source = world.put(r, std::vector<int>(2 * shared_chunk, r.rank + 1));
        rlxWindow_t window;
        world.sync();
        ASSERT_OK(rlxCommWindowRegister(r.comm, r.memory, 2 * shared_chunk * sizeof(int), &window));
        const rlxResult_t put =
            rlxWindowPut(window, 0, source, 2 * shared_chunk * sizeof(int), next, r.comm, r.stream);
        if (has_one_queue && allocator == Allocator::private_segments) {
            EXPECT_TRUE(fails(put, rlxInvalidUsage, {"CUDA_DEVICE_MAX_CONNECTIONS=1"}));
            continue;
        }
        ASSERT_OK(put);
        ASSERT_OK(rlxWindowSignal(0, next, r.comm, r.stream));
        ASSERT_OK(rlxWindowWait(0, 1, before, r.comm, r.stream));
        EXPECT_EQ(world.get(r, target, 2 * shared_chunk),
                  std::vector<int>(2 * shared_chunk, before + 1));
        [[maybe_unused]] const size_t mapped = imported_bytes();
        ASSERT_OK(rlxCommWindowDeregister(r.comm, window));
#ifdef RLXTEST_SIMULATED
        EXPECT_EQ(mapped - imported_bytes(),
                  allocator == Allocator::private_segments ? 0 : 2 * Buffer::bytes);
#endif
        meet(world);
    }
}

} // namespace
} // namespace rlxtest
