/* RLX_GPUDIRECT=1, on a network whose writes to a GPU stay back until they are flushed. */
#include "host/gpu/buffers.h"

#include <deque>
#include <map>
#include <mutex>
#include <rlx/net.h>

namespace rlxtest {
namespace {

RUN_IN("GpuDirect.*", env::simulated("gpudirect", "RLX_GPUDIRECT=1"));
ALSO_RUN_IN("*NoBulk*", env::simulated("gpudirect-weak", "RLX_GPUDIRECT=1 SIMGPU_WEAK=1"),
            env::simulated("gpudirect-ordered", "RLX_GPUDIRECT=1 SIMGPU_RDMA=ordered"));
RUN_IN("NoGpuDirect.*", env::simulated("no-rdma", "RLX_GPUDIRECT=1 SIMGPU_RDMA=none"));

/* Joins ranks in this process. As with RDMA, the receiver fetches a message from its sender's
 * memory, and it takes the newest first. */
class Fabric {
public:
    static rlxNet_t make()
    {
        rlxNet_t net = {};
        net.size = sizeof net;
        net.name = "fabric";
        net.open = open;
        net.connect = [](void *, int, const void *, size_t) { return rlxSuccess; };
        net.registerMemory = [](void *, void *, size_t, void **region, const void **, size_t *key) {
            *region = nullptr;
            *key = 0;
            return rlxSuccess;
        };
        net.registerMemoryOfKind = [](void *self, rlxMemKind_t kind, void *, size_t,
                                      void **region) {
            *region = kind == rlxMemDevice ? self : nullptr;
            return rlxSuccess;
        };
        net.send = send;
        net.progress = progress;
        net.close = close;
        return net;
    }

private:
    struct Message {
        Fabric *from;
        const void *header;
        rlxNetBuffer_t buffer;
    };
    using Name = std::pair<std::string, int>;

    static inline std::mutex lock;
    static inline std::map<Name, Fabric *> all;

    const rlxNetSetup_t *setup = nullptr;
    std::vector<Message> arrivals;
    std::vector<void *> sent;

    Name name(int rank) const { return {{setup->secret, setup->secret + 16}, rank}; }

    static rlxResult_t open(void *, const rlxNetSetup_t *setup, void **net, const void **address,
                            size_t *bytes)
    {
        const std::lock_guard held(lock);
        auto *self = new Fabric;
        self->setup = setup;
        *address = *net = all[self->name(setup->rank)] = self;
        *bytes = 1;
        return rlxSuccess;
    }

    static rlxResult_t send(void *net, int peer, const void *header, const rlxNetBuffer_t *buffer)
    {
        const std::lock_guard held(lock);
        auto *self = static_cast<Fabric *>(net);
        if (const auto found = all.find(self->name(peer)); found != all.end())
            found->second->arrivals.push_back({self, header, *buffer});
        return rlxSuccess;
    }

    void fetch(const Message &m) const
    {
        rlxNetBuffer_t to;
        std::vector<char> bytes(m.buffer.bytes + 1);
        if (setup->receive(setup->user, m.from->setup->rank, m.header, m.buffer.bytes, &to) != 0)
            return;
        if (m.buffer.region)
            simgpuRdmaRead(bytes.data(), m.buffer.data, m.buffer.bytes);
        else if (m.buffer.bytes)
            memcpy(bytes.data(), m.buffer.data, m.buffer.bytes);
        EXPECT_TRUE(m.buffer.region || !to.region);
        if (to.region)
            simgpuRdmaWrite(to.data, bytes.data(), m.buffer.bytes);
        else if (m.buffer.bytes)
            memcpy(to.data, bytes.data(), m.buffer.bytes);
        setup->done(setup->user, to.token);
        m.from->sent.push_back(m.buffer.token);
    }

    static rlxResult_t progress(void *net, int *moved)
    {
        const std::lock_guard held(lock);
        auto *self = static_cast<Fabric *>(net);
        *moved |= !self->arrivals.empty() || !self->sent.empty();
        for (; !self->arrivals.empty(); self->arrivals.pop_back())
            self->fetch(self->arrivals.back());
        for (void *token : std::exchange(self->sent, {}))
            self->setup->done(self->setup->user, token);
        return rlxSuccess;
    }

    static void close(void *net, double /*seconds*/)
    {
        const std::lock_guard held(lock);
        const std::unique_ptr<Fabric> self(static_cast<Fabric *>(net));
        all.erase(self->name(self->setup->rank));
        for (const auto &[name, other] : all) {
            auto &list = other->arrivals;
            list.erase(std::remove_if(list.begin(), list.end(),
                                      [&](const Message &m) { return m.from == net; }),
                       list.end());
        }
    }
};

const rlxNet_t fabric = Fabric::make();

Shape over_fabric(const char *nodes, const char *algorithm = nullptr)
{
    Shape shape(static_cast<int>(strlen(nodes)), Side::device);
    shape.nodes = nodes;
    shape.ends_together = true;
    shape.config.network = &fabric;
    shape.config.algo = algorithm;
    shape.config.netBuffBytes = 512 << 10;
    shape.config.deviceBuffBytes = 1 << 20;
    return shape;
}

struct Totals {
    uint64_t moved = 0, staged = 0;
};

Totals traffic_between_nodes(const World &world)
{
    Totals totals;
    for (const Rank &r : world.ranks) {
        for (int peer = 0; peer < world.shape.nranks; peer++) {
            rlxTraffic_t t = {};
            t.size = sizeof t;
            ASSERT_OK(rlxCommGetTraffic(r.comm, peer, rlxMemDevice, &t));
            if (world.shape.nodes[peer] != world.shape.nodes[r.rank]) {
                totals.moved += t.bytesSent + t.bytesReceived;
                totals.staged += t.bytesStaged;
            }
        }
    }
    return totals;
}

/* Its chunks are whole slices, of which none is small. */
constexpr Case large_sum = {Kind::allreduce, 4 * 18 * 1024};

TEST(GpuDirect, NoBulkPayloadIsInHostMemory)
{
    for (const char *algorithm : {"ring", "tree", "direct", "hierarchical"}) {
        SCOPED_TRACE(algorithm);
        World world(over_fabric("0011", algorithm));
        ASSERT_STREQ(paths_of(world.ranks[2]).withoutGpuDirect, nullptr);
        size_t flushes = 0;
        const size_t through_host = added_to(simgpuHostBytes, world, [&] {
            flushes = added_to(simgpuRdmaFlushes, world, [&] { check(world, {large_sum}); });
        });
        const Totals totals = traffic_between_nodes(world);
        EXPECT_EQ(through_host, 0U);
        EXPECT_EQ(totals.staged, 0U);
        EXPECT_GE(totals.moved, 4 * large_sum.count * sizeof(float));
        EXPECT_EQ(flushes == 0, getenv("SIMGPU_RDMA") != nullptr);
    }
}

TEST(GpuDirect, SmallSlicesStayInPinnedMemory)
{
    World world(over_fabric("01"));
    EXPECT_GT(added_to(simgpuHostBytes, world,
                       [&] {
                           check(world, {{Kind::allreduce, 500}});
                       }),
              0U);
    EXPECT_GE(traffic_between_nodes(world).staged, 2 * 500 * sizeof(float));
}

TEST(GpuDirect, RandomGroupsAreRight)
{
    std::mt19937_64 random(18);
    for (const char *nodes : {"012", "00112"}) {
        World world(over_fabric(nodes));
        std::vector<Case> cases(40);
        for (Case &c : cases)
            c = random_case(random, world.shape.nranks, 150000);
        check(world, cases);
    }
}

/* Rank 0 wants none of the slices until all have come, and its inbox holds only 24. */
TEST(GpuDirect, SlicesThatOverflowTheInboxPassThroughHostMemory)
{
    constexpr int senders = 15;
    constexpr size_t count = 2 * 4608;
    Shape shape = over_fabric("0111111122222222");
    shape.config.maxCTAs = 1;
    shape.config.netBuffBytes = 256 << 10;
    shape.config.deviceBuffBytes = 4 << 20;
    shape.memory = 1 << 20;
    World world(shape);
    Rank &root = world.ranks[0];
    for (int rank = 1; rank <= senders; rank++) {
        Rank &r = world.ranks[rank];
        ASSERT_OK(rlxSend(world.put(r, std::vector<int>(count, rank)), count, rlxInt, 0, r.comm,
                          r.stream));
        sync(r, r.stream);
    }
    for (int rank = senders; rank > 0; rank--) {
        ASSERT_OK(rlxRecv(root.memory, count, rlxInt, rank, root.comm, root.stream));
        EXPECT_TRUE(world.get(root, reinterpret_cast<int *>(root.memory), count) ==
                    std::vector<int>(count, rank));
    }
    EXPECT_EQ(traffic_between_nodes(world).staged, (2 * senders - 24) * count / 2 * sizeof(int));
}

TEST(GpuDirect, GraphsReplayAcrossASuspend)
{
    World world(over_fabric("011", "ring"));
    Call call(world, large_sum);
    const Graphs graphs(world, [&] { post_all(world, call); });
    for (int i = 0; i < 2; i++) {
        call.load();
        EXPECT_EQ(added_to(simgpuHostBytes, world, [&] { graphs.launch(); }), 0U);
        call.verify();
        world.grouped([](Rank &r) { ASSERT_OK(rlxCommSuspend(r.comm, RLX_SUSPEND_MEM)); });
        world.grouped([](Rank &r) { ASSERT_OK(rlxCommResume(r.comm)); });
    }
}

/* The sender's first slices have arrived, and it waits for a clear to send that will never come. */
TEST(GpuDirect, ASendFailsWhenItsReceiverLeaves)
{
    Shape shape = over_fabric("01");
    shape.ends_together = false;
    World world(shape);
    Rank &sender = world.ranks[0];
    ASSERT_OK(rlxSend(sender.memory, 1 << 20, rlxInt8, 1, sender.comm, sender.stream));
    nap(0.05);
    rlxCommDestroy(std::exchange(world.ranks[1].comm, nullptr));
    EXPECT_EQ(await_error(sender.comm), rlxRemoteError);
    EXPECT_EQ(details(sender.comm).rank, 1);
    ASSERT_OK(rlxCommAbort(sender.comm));
}

TEST(GpuDirect, LeavingTheFlushOutGivesWrongData)
{
    World world(over_fabric("01", "ring"));
    std::map<int, float *> sums;
    for (const bool flushes : {true, false}) {
        const float input = flushes ? 100 : 1; /* what the slots keep cannot pass for a result */
        simgpuIgnoreFlushes(!flushes);
        world.grouped([&](Rank &r) {
            sums[r.rank] = world.put(r, std::vector<float>(large_sum.count, input));
            ASSERT_OK(rlxAllReduce(sums[r.rank], sums[r.rank], large_sum.count, rlxFloat, rlxSum,
                                   r.comm, r.stream));
        });
        world.sync();
        simgpuIgnoreFlushes(false);
        bool is_right = true;
        for (Rank &r : world.ranks)
            is_right &= world.get(r, sums[r.rank], large_sum.count) ==
                        std::vector<float>(large_sum.count, 2 * input);
        EXPECT_EQ(is_right, flushes);
    }
}

void expect_fallback(const Shape &shape, const char *why)
{
    World world(shape);
    for (const Rank &r : world.ranks)
        EXPECT_TRUE(says(paths_of(r).withoutGpuDirect, why));
    check(world, {large_sum});
    EXPECT_GE(traffic_between_nodes(world).staged, 4 * large_sum.count * sizeof(float));
}

TEST(GpuDirect, InitFindsWritesThatDoNotLand)
{
    simgpuIgnoreFlushes(true);
    expect_fallback(over_fabric("001"), "arrived damaged");
    simgpuIgnoreFlushes(false);
}

TEST(GpuDirect, ANetworkFromBeforeMemoryKindsGoesOnWithoutIt)
{
    rlxNet_t old = fabric;
    old.size = offsetof(rlxNet_t, drain);
    Shape shape = over_fabric("01");
    shape.config.network = &old;
    expect_fallback(shape, "\"fabric\" cannot reach GPU memory");
}

TEST(NoGpuDirect, WhereTheGpuHasNone) { expect_fallback(over_fabric("01"), "the GPU does not"); }

} // namespace
} // namespace rlxtest
