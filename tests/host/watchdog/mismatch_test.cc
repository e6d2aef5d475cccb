/* Ranks that make different calls, or make them late, and what a program is told of errors. */
#include "support/failures.h"

#include <rlx/array.h>
#include <rlx/net.h>
#include <rlx/rma.h>

#include <array>
#include <cmath>
#include <deque>
#include <mutex>
#include <unistd.h>

namespace rlxtest {
namespace {

LABEL("*device*", "no-tsan");
LABEL("Minute.*", "long");
LABEL("Scale.*", "heavy");

using Words = std::vector<std::string>;

std::string on_this_host(int rank)
{
    char name[41] = "";
    gethostname(name, sizeof name - 1);
    return "rank " + std::to_string(rank) + " on " + name;
}

size_t occurrences(const std::string &text, const std::string &words)
{
    size_t count = 0;
    for (size_t at = 0; (at = text.find(words, at)) != std::string::npos; at++)
        count++;
    return count;
}

/* Each rank makes its calls. Then every one of them has `wanted`. */
void expect_all(World &world, const std::function<void(Rank &)> &calls, rlxResult_t wanted,
                const Words &words)
{
    world.threaded([&](Rank &r) {
        calls(r);
        sync(r, r.stream);
    });
    for (const Rank &r : world.ranks)
        EXPECT_TRUE(fails(await_error(r.comm), wanted, words)) << "on rank " << r.rank;
}

class Mismatch : public testing::TestWithParam<Place> {};

TEST_P(Mismatch, OfRanksThatWaitForEachOtherInSilence)
{
    World world(GetParam().shape(2));
    expect_all(world,
               [](Rank &r) {
                   EXPECT_EQ(finish(r, rlxBcast(r.memory, 4, rlxInt, 1 - r.rank, r.comm, r.stream)),
                             rlxMismatch);
               },
               rlxMismatch,
               {"rank 0 called rlxBroadcast(count 4, int32, root 1)",
                "rank 1 called rlxBroadcast(count 4, int32, root 0)"});
    for (const Rank &r : world.ranks) {
        EXPECT_EQ(details(r.comm).rank, 1 - r.rank);
        EXPECT_EQ(lost(r.comm), Ranks{});
    }
}

TEST_P(Mismatch, OfRanksThatOnlySendAndThenDoNothing)
{
    World world(GetParam().shape(2));
    expect_all(world, [](Rank &r) { rlxBcast(r.memory, 4, rlxInt, r.rank, r.comm, r.stream); },
               rlxMismatch, {"root 0", "root 1"});
}

TEST_P(Mismatch, IsReturnedByDestroyToARankThatOnlySent)
{
    World world(GetParam().shape(2));
    rlxResult_t posted[2];
    world.threaded([&](Rank &r) {
        posted[r.rank] = rlxBcast(r.memory, 4, rlxInt, r.rank, r.comm, r.stream);
        sync(r, r.stream);
    });
    /* Once in a while the watchdog is quicker than the call, and then that has reported it. */
    for (Rank &r : world.ranks)
        EXPECT_TRUE(posted[r.rank] == rlxMismatch
                        ? fails(destroy(r), rlxSuccess, {})
                        : fails(destroy(r), rlxMismatch, {"root 0", "root 1"}));
}

TEST_P(Mismatch, OfCountsThatChooseDifferentAlgorithms)
{
    Shape shape = GetParam().shape(4);
    shape.nodes = shape.side == Side::host ? shape.nodes : "";
    World world(shape);
    const rlxMemKind_t kind = GetParam().side == Side::host ? rlxMemHost : rlxMemDevice;
    rlxPlan_t small = {}, large = {};
    small.size = large.size = sizeof small;
    ASSERT_OK(rlxCommGetPlan(world.ranks[0].comm, rlxCollAllReduce, 8, kind, &small));
    ASSERT_OK(rlxCommGetPlan(world.ranks[0].comm, rlxCollAllReduce, 1 << 20, kind, &large));
    ASSERT_STRNE(small.algorithm, large.algorithm);
    expect_all(world,
               [](Rank &r) { EXPECT_EQ(finish(r, sum(r, r.rank ? 1 << 18 : 2)), rlxMismatch); },
               rlxMismatch, {"rank 0 called rlxAllReduce(count 2,", "count 262144"});
}

TEST_P(Mismatch, EarlyInALongGroup)
{
    World world(GetParam().shape(2));
    expect_all(world,
               [](Rank &r) {
                   ASSERT_OK(rlxGroupStart());
                   for (int i = 0; i < 100; i++)
                       ASSERT_OK(i == 3
                                     ? rlxBcast(r.memory, 7, rlxInt, 1 - r.rank, r.comm, r.stream)
                                     : sum(r, 1));
                   rlxGroupEnd();
               },
               rlxMismatch, {"count 7, int32, root 0", "count 7, int32, root 1"});
}

INSTANTIATE_TEST_SUITE_P(All, Mismatch, testing::ValuesIn(places()), place_name);

TEST(DistantMismatch, OfARankThatTheRootHasLeftFarBehind)
{
    Shape shape(3, Side::host);
    shape.default_links = true;
    shape.config.algo = "direct";
    World world(shape);
    expect_all(world,
               [](Rank &r) {
                   while (rlxBcast(r.memory, 1, rlxInt, r.rank == 1 ? 2 : 0, r.comm, r.stream) == 0)
                       continue;
               },
               rlxMismatch, {"root 0", "rank 1 called rlxBroadcast(count 1, int32, root 2)"});
}

TEST(TotalsMismatch, ACallThatNobodyReceivedIsReportedAtDestroy)
{
    World world(Shape(2, Side::host));
    Rank &root = world.ranks[0];
    ASSERT_OK(rlxBcast(root.memory, 4, rlxInt, 0, root.comm, root.stream));
    ASSERT_OK(destroy(root));
    EXPECT_TRUE(fails(destroy(world.ranks[1]), rlxMismatch,
                      {"rank 1 made 0 host collectives", "rank 0 made 1", "rlxBroadcast(count 4"}));
}

#ifdef RLXTEST_CUDA
TEST(MemoryMismatch, OfHostAgainst_device)
{
    World world(Shape(2, Side::device));
    int on_host[5] = {};
    expect_all(world,
               [&](Rank &r) {
                   ASSERT_OK(rlxCommSetTimeout(r.comm, r.rank ? 60 : 2));
                   if (r.rank)
                       sum(r, 5);
                   else
                       rlxAllReduce(on_host, on_host, 5, rlxInt, rlxSum, r.comm, RLX_STREAM_HOST);
               },
               rlxTimeout, {"not arrived: rank 1", "count 5", "waits in a call on other memory"});
}

/* Each rank has a thread for either side, and a different one is late. */
TEST(MemoryMismatch, IsNotGuessedFromEqualCallsInOppositeOrders_device)
{
    World world(Shape(2, Side::device));
    world.threaded([](Rank &r) {
        std::thread host([&] {
            nap(r.rank ? 2 : 0);
            ASSERT_OK(rlxBarrier(r.comm, RLX_STREAM_HOST));
        });
        nap(r.rank ? 0 : 2);
        ASSERT_OK(finish(r, rlxBarrier(r.comm, r.stream)));
        host.join();
    });
}
#endif

class Lateness : public testing::TestWithParam<Place> {};

TEST_P(Lateness, WarnsOnceAndThenNamesWhoHasNotArrived)
{
    Shape shape = GetParam().shape(4);
    shape.config.algo = "ring"; /* in which most ranks wait for one that has arrived */
    World world(shape);
    world.grouped([](Rank &r) { ASSERT_OK(sum(r, 3)); });
    world.sync();
    const Words words = {"rlxAllReduce(count 6", "not arrived: " + on_this_host(1), on_this_host(2),
                         "last call: rlxAllReduce(count 3"};

    testing::internal::CaptureStderr();
    rlxWork_t work;
    ASSERT_OK(rlxGroupStart());
    ASSERT_OK(sum(world.ranks[3], 6));
    ASSERT_OK(rlxGroupEndAsync(&work));
    rlxWorkWait(work, 0);
    ASSERT_OK(rlxWorkFree(work));
    ASSERT_OK(rlxCommSetTimeout(world.ranks[0].comm, 2));
    finish(world.ranks[0], sum(world.ranks[0], 6));
    for (const Rank &r : world.ranks)
        await_error(r.comm);
    const std::string log = testing::internal::GetCapturedStderr();

    for (const Rank &r : world.ranks) {
        EXPECT_TRUE(fails(async_error(r.comm), rlxTimeout, words));
        EXPECT_EQ(details(r.comm).rank, 1);
        EXPECT_EQ(occurrences(log, "rank " + std::to_string(r.rank) + "'s last"), 1U) << log;
    }
    ASSERT_EQ(occurrences(log, "is still waiting"), 1U) << log;
    const size_t start = log.find("rank 0 is still waiting");
    const std::string warning = log.substr(start, log.find('\n', start) - start);
    for (const std::string &word : words)
        EXPECT_EQ(occurrences(warning, word), 1U) << warning;
    EXPECT_EQ(occurrences(warning, "rank 3"), 0U) << warning;
    EXPECT_EQ(occurrences(log, "1: rlxAllReduce(count 3, int32, sum); 2: rlxAllReduce(count 6"),
              2U);
}

TEST_P(Lateness, OfASendNamesThePeer)
{
    Shape shape = GetParam().shape(3);
    World world(shape);
    Rank &r = world.ranks[0];
    ASSERT_OK(rlxCommSetTimeout(r.comm, 0.1));
    use(r);
    EXPECT_TRUE(fails(finish(r, rlxRecv(r.memory, 1, rlxInt, 2, r.comm, r.stream)), rlxTimeout,
                      {"for rank 2 in a", "rlxRecv"}));
    EXPECT_EQ(details().rank, 2);
    for (const Rank &other : world.ranks)
        EXPECT_EQ(await_error(other.comm), rlxTimeout);
}

INSTANTIATE_TEST_SUITE_P(All, Lateness, testing::ValuesIn(places()), place_name);

TEST(TimedLateness, CanBeNeverAndCanChangeDuringACall)
{
    World world(Shape(2, Side::host));
    Rank &r = world.ranks[0];
    for (const double bad : {0.0, -2.0, static_cast<double>(NAN)})
        EXPECT_TRUE(fails(rlxCommSetTimeout(r.comm, bad), rlxInvalidArgument, {"seconds is"}));
    ASSERT_OK(rlxCommSetTimeout(r.comm, 0.05));
    ASSERT_OK(rlxCommSetTimeout(r.comm, RLX_WAIT_FOREVER));
    std::thread waiter(
        [&] { EXPECT_TRUE(fails(sum(r, 1), rlxTimeout, {"waited 0.1 s (rlxCommSetTimeout)"})); });
    nap(0.3);
    EXPECT_EQ(async_error(r.comm), rlxSuccess);
    ASSERT_OK(rlxCommSetTimeout(r.comm, 0.1));
    waiter.join();
    EXPECT_EQ(await_error(world.ranks[1].comm), rlxTimeout);
}

TEST(TimedLateness, NamesWhatSetTheTimeout)
{
    for (const char *name : {"config.timeout", "the deadline= of a binding"}) {
        Shape shape(1, Side::host);
        shape.config.timeout = 0.05;
        shape.config.timeoutName = *name == 'c' ? nullptr : name;
        World world(shape);
        rlxComm_t child;
        void *signal;
        ASSERT_OK(rlxCommSplit(world.ranks[0].comm, 0, 0, &child, nullptr));
        ASSERT_OK(rlxSymAlloc(&signal, 8, rlxMemHost, child));
        *static_cast<uint64_t *>(signal) = 0;
        EXPECT_TRUE(fails(rlxWaitSignal(static_cast<uint64_t *>(signal), 1, child, RLX_STREAM_HOST),
                          rlxTimeout, {name}));
        ASSERT_OK(rlxCommDestroy(child));
    }
}

/* It takes the real 60 s, since a shorter warning needs a timeout. */
TEST(Minute, WithoutATimeoutEveryWaitSaysWhomItWaitsFor)
{
    Shape shape(4, Side::host);
    shape.config.timeout = RLX_WAIT_FOREVER;
    World world(shape), other(shape);
    testing::internal::CaptureStderr();
    std::thread shrinking([&] {
        other.threaded([](Rank &r) {
            rlxComm_t same;
            nap(r.rank == 2 ? 70 : 0);
            ASSERT_OK(shrink(r.comm, {}, &same));
            ASSERT_OK(rlxCommDestroy(same));
        });
    });
    world.threaded([](Rank &r) {
        nap(r.rank == 3 ? 70 : 0);
        ASSERT_OK(sum(r, 1));
    });
    shrinking.join();
    const std::string log = testing::internal::GetCapturedStderr();
    EXPECT_EQ(occurrences(log, "collective 1; not arrived: " + on_this_host(3)), 3U) << log;
    EXPECT_EQ(occurrences(log, "rlxCommShrink; not arrived: " + on_this_host(2)), 3U) << log;
}

TEST(TimedLateness, AppliesToSymAlloc)
{
    World world(Shape(3, Side::host));
    expect_all(world,
               [](Rank &r) {
                   void *memory;
                   ASSERT_OK(rlxCommSetTimeout(r.comm, r.rank == 0 ? 0.4 : 60));
                   if (r.rank != 1) {
                       EXPECT_EQ(rlxSymAlloc(&memory, 64, rlxMemHost, r.comm), rlxTimeout);
                   }
               },
               rlxTimeout, {"rlxSymAlloc", "not arrived: " + on_this_host(1)});
}

#ifdef RLXTEST_CUDA
TEST(TimedLateness, AppliesToAGraphThatWasCapturedEarlier_device)
{
    World world(Shape(2, Side::device));
    Rank &r = world.ranks[0];
    CUgraph graph;
    CUgraphExec replay;
    use(r);
    ASSERT_OK(cuStreamBeginCapture(r.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    ASSERT_OK(sum(r, 9));
    ASSERT_OK(cuStreamEndCapture(r.stream, &graph));
    ASSERT_OK(cuGraphInstantiate(&replay, graph, 0));
    ASSERT_OK(rlxCommSetTimeout(r.comm, 0.1));
    ASSERT_OK(cuGraphLaunch(replay, r.stream));
    EXPECT_TRUE(fails(finish(r, rlxSuccess), rlxTimeout, {"count 9", on_this_host(1)}));
    EXPECT_EQ(await_error(world.ranks[1].comm), rlxTimeout);
    ASSERT_OK(cuGraphExecDestroy(replay));
    ASSERT_OK(cuGraphDestroy(graph));
}
#endif

/* A network inside this process. It takes `gap` seconds for each byte, or else says that the peer
 * cannot be reached. */
class SlowNetwork {
public:
    static constexpr int unreachable = -77;

    SlowNetwork(double gap, bool works) : gap_(gap), works_(works)
    {
        api.size = sizeof api;
        api.name = "slow";
        api.context = this;
        api.open = [](void *context, const rlxNetSetup_t *setup, void **net, const void **address,
                      size_t *bytes) {
            auto *owner = static_cast<SlowNetwork *>(context);
            End &end = owner->ends_.at(setup->rank);
            end.owner = owner;
            end.setup = setup;
            *net = &end;
            *address = &setup->rank;
            *bytes = sizeof setup->rank;
            return rlxSuccess;
        };
        api.connect = [](void *, int, const void *, size_t) { return rlxSuccess; };
        api.registerMemory = [](void *, void *, size_t, void **region, const void **,
                                size_t *bytes) {
            *region = nullptr;
            *bytes = 0;
            return rlxSuccess;
        };
        api.send = send;
        api.progress = progress;
        api.close = [](void *, double) {};
    }

    rlxNet_t api = {};

private:
    using Clock = std::chrono::steady_clock;

    struct Message {
        int from;
        Bytes header, data;
    };

    struct End {
        SlowNetwork *owner = nullptr;
        const rlxNetSetup_t *setup = nullptr;
        std::deque<Message> inbox;
        Clock::time_point last;
    };

    double gap_;
    bool works_;
    std::mutex lock_;
    std::array<End, 4> ends_;

    static rlxResult_t send(void *net, int peer, const void *header, const rlxNetBuffer_t *buffer)
    {
        const End &end = *static_cast<End *>(net);
        const auto *head = static_cast<const uint8_t *>(header);
        const auto *data = static_cast<const uint8_t *>(buffer->data);
        if (!end.owner->works_) {
            end.setup->lost(end.setup->user, peer, unreachable, "no cable");
            return rlxSuccess;
        }
        const std::lock_guard<std::mutex> guard(end.owner->lock_);
        end.owner->ends_.at(peer).inbox.push_back(
            {end.setup->rank, {head, head + RLX_NET_HEADER_BYTES}, {data, data + buffer->bytes}});
        end.setup->done(end.setup->user, buffer->token);
        return rlxSuccess;
    }

    static rlxResult_t progress(void *net, int *moved)
    {
        End &end = *static_cast<End *>(net);
        const std::lock_guard<std::mutex> guard(end.owner->lock_);
        if (end.inbox.empty() ||
            Clock::now() - end.last <
                std::chrono::duration<double>(end.owner->gap_ *
                                              static_cast<double>(end.inbox.front().data.size())))
            return rlxSuccess;
        const Message &m = end.inbox.front();
        rlxNetBuffer_t to;
        if (end.setup->receive(end.setup->user, m.from, m.header.data(), m.data.size(), &to) == 0) {
            std::copy(m.data.begin(), m.data.end(), static_cast<uint8_t *>(to.data));
            end.setup->done(end.setup->user, to.token);
        }
        end.inbox.pop_front();
        end.last = Clock::now();
        *moved = 1;
        return rlxSuccess;
    }
};

Shape over(const SlowNetwork &network, int nranks)
{
    Shape shape(nranks, Side::host);
    shape.nodes = "012";
    shape.config.network = &network.api;
    shape.config.zeroCopy = 0;
    return shape;
}

/* Rank 2 sends to rank 0 for longer than the timeout, while rank 1 has nothing to do but wait. */
void expect_no_timeout(const std::function<void(Rank &, size_t)> &calls)
{
    constexpr double timeout = 2;
    SlowNetwork network(4e-5, true);
    World world(over(network, 3));
    const auto start = std::chrono::steady_clock::now();
    world.threaded([&](Rank &r) {
        ASSERT_OK(rlxCommSetTimeout(r.comm, timeout));
        calls(r, 100 << 10);
        ASSERT_OK(rlxBarrier(r.comm, r.stream));
        EXPECT_GT(std::chrono::steady_clock::now() - start,
                  std::chrono::duration<double>(1.5 * timeout));
    });
}

TEST(SlowLateness, ACollectiveThatMovesKeepsLaterOnesAlive)
{
    expect_no_timeout([](Rank &r, size_t bytes) {
        const size_t counts[] = {0, 0, bytes};
        ASSERT_OK(rlxGatherv(r.memory, counts[r.rank], r.memory, counts, nullptr, rlxChar, 0,
                             r.comm, r.stream));
    });
}

TEST(SlowLateness, AReceiveWaitsItsTurn)
{
    expect_no_timeout([](Rank &r, size_t bytes) {
        if (r.rank == 2)
            ASSERT_OK(rlxSend(r.memory, bytes, rlxChar, 0, r.comm, r.stream));
        else
            ASSERT_OK(
                rlxRecv(r.memory, r.rank ? 1 : bytes, rlxChar, r.rank ? 0 : 2, r.comm, r.stream));
        if (r.rank == 0)
            ASSERT_OK(rlxSend(r.memory, 1, rlxChar, 1, r.comm, r.stream));
    });
}

TEST(SlowLateness, OtherRanksTrafficDoesNotHideAnIdlePeer)
{
    World world(Shape(4, Side::host));
    ASSERT_OK(rlxCommSetTimeout(world.ranks[0].comm, 0.2));
    expect_all(
        world,
        [](Rank &r) {
            if (r.rank == 0)
                rlxRecv(r.memory, 1, rlxInt, 1, r.comm, r.stream);
            while (r.rank == 2 && rlxSend(r.memory, 1 << 16, rlxInt, 3, r.comm, r.stream) == 0)
                nap(1e-3);
            while (r.rank == 3 && rlxRecv(r.memory, 1 << 16, rlxInt, 2, r.comm, r.stream) == 0)
                continue;
        },
        rlxTimeout, {"rank 0 waited", "for rank 1"});
}

TEST(Scale, TheStragglerQueryFindsOneLateRankAmongMoreThanAMessageHolds)
{
    Shape shape(40, Side::host);
    shape.memory = 256;
    shape.config.algo = "ring";
    World world(shape);
    rlxWork_t work;
    ASSERT_OK(rlxGroupStart());
    for (Rank &r : world.ranks) {
        ASSERT_OK(rlxCommSetTimeout(r.comm, 0.6));
        if (r.rank != 37)
            ASSERT_OK(sum(r, 64));
    }
    ASSERT_OK(rlxGroupEndAsync(&work));
    EXPECT_TRUE(fails(rlxWorkWait(work, RLX_WAIT_FOREVER), rlxTimeout,
                      {"not arrived: " + on_this_host(37) + " (no host collective yet)"}));
    ASSERT_OK(rlxWorkFree(work));
    for (const Rank &r : world.ranks)
        EXPECT_EQ(await_error(r.comm), rlxTimeout);
}

testing::AssertionResult is(rlxResult_t got, rlxErrorKind_t kind, int rank = -1)
{
    const rlxErrorDetails_t d = details();
    if (got != rlxSuccess && d.result == got && d.kind == kind && d.rank == rank)
        return testing::AssertionSuccess();
    return testing::AssertionFailure()
           << got << " has result " << d.result << ", kind " << d.kind << " and rank " << d.rank
           << ": " << rlxGetLastError(nullptr);
}

TEST(Details, OfRefusals)
{
    World world(Shape(2, Side::host));
    const Rank &r = world.ranks[0];
    const auto reduce = [&](void *at, rlxDataType_t type, rlxRedOp_t op, int root = 0) {
        return rlxReduce(at, at, 1, type, op, root, r.comm, r.stream);
    };
    float scalar = 1;
    rlxRedOp_t scaled;
    rlxComm_t none;
    rlxWork_t work;
    void *memory;
    ASSERT_OK(rlxRedOpCreatePreMulSum(&scaled, &scalar, rlxFloat, rlxScalarHostImmediate, r.comm));
    ASSERT_OK(rlxGroupStart());
    ASSERT_OK(rlxGroupEndAsync(&work));

    EXPECT_TRUE(is(reduce(r.memory, rlxNumTypes, rlxSum), rlxErrorUnsupportedType));
    EXPECT_TRUE(is(reduce(r.memory, rlxFloat, rlxBitOr), rlxErrorUnsupportedType));
    EXPECT_TRUE(is(reduce(r.memory, rlxInt, scaled), rlxErrorTypeMismatch));
    EXPECT_TRUE(has_values(rlxQuantityType, rlxFloat, rlxInt));
    EXPECT_TRUE(is(reduce(nullptr, rlxInt, rlxSum), rlxErrorInvalidBuffer));
    EXPECT_TRUE(has_values(rlxQuantityNone, 0, 0));
    EXPECT_TRUE(is(reduce(r.memory, rlxInt, rlxNumOps), rlxErrorInvalidOperation));
    EXPECT_TRUE(is(reduce(r.memory, rlxInt, rlxSum, 2), rlxErrorRank));
    EXPECT_TRUE(is(rlxCommInitRank(&none, 2, {}, 0), rlxErrorBadData));
    EXPECT_TRUE(is(rlxCommInitAll(&none, 1 << 20, nullptr), rlxErrorTopology));
    EXPECT_TRUE(is(rlxWorkWait(work, -5), rlxErrorWork));
    ASSERT_OK(rlxWorkFree(work));
    world.threaded([&](Rank &each) {
        void *unused;
        const rlxResult_t result = rlxSymAlloc(&unused, 1, rlxMemDevice, each.comm);
        EXPECT_TRUE(is(result, rlxErrorWrongDevice));
    });

    EXPECT_TRUE(is(rlxMemAlloc(&memory, SIZE_MAX), rlxErrorInvalidBuffer));
    EXPECT_EQ(details(r.comm).kind, rlxErrorInvalidBuffer);
    std::thread([] { EXPECT_EQ(details().result, rlxSuccess); }).join();
    rlxErrorDetails_t unsized = {};
    EXPECT_TRUE(fails(rlxGetLastErrorDetails(nullptr, &unsized), rlxInvalidArgument, {"size"}));
}

TEST(Details, GiveEachRankItsOwnTypeOrCountAsTheExpectedOne)
{
    for (const char *nodes : {"0", "01"}) {
        for (const rlxQuantity_t quantity : {rlxQuantityType, rlxQuantityCount}) {
            Shape shape(2, Side::host);
            shape.nodes = nodes;
            World world(shape);
            world.threaded([&](Rank &r) {
                const bool by_type = quantity == rlxQuantityType;
                const uint64_t types[] = {rlxInt, rlxDouble}, counts[] = {3, 70},
                               *values = by_type ? types : counts;
                EXPECT_EQ(rlxAllReduce(r.memory, r.memory, by_type ? 5 : counts[r.rank],
                                       static_cast<rlxDataType_t>(types[by_type ? r.rank : 0]),
                                       rlxSum, r.comm, r.stream),
                          rlxMismatch);
                EXPECT_TRUE(has_values(quantity, values[r.rank], values[!r.rank]));
            });
        }
    }
}

TEST(Details, GiveTheRoomAndTheLengthThatDidNotFit)
{
    World world(Shape(1, Side::host));
    const Rank &r = world.ranks[0];
    char bytes[200] = "";
    void *sym;
    rlxMailbox_t box;
    rlxArray_t array;
    const size_t index = 12;
    ASSERT_OK(rlxSymAlloc(&sym, 100, rlxMemHost, r.comm));
    ASSERT_OK(rlxMailboxCreate(&box, nullptr, 0, nullptr, r.comm));
    ASSERT_OK(rlxArrayCreate(&array, 10, rlxInt8, rlxLayoutBlock, rlxMemHost, r.comm));
    ASSERT_OK(rlxMessageSend(bytes, 9, 0, 0, box, r.comm));

    EXPECT_EQ(rlxPut(static_cast<char *>(sym) + 1, bytes, 200, 0, r.comm, r.stream),
              rlxInvalidArgument);
    EXPECT_TRUE(has_values(rlxQuantityBytes, 99, 200));
    EXPECT_EQ(rlxMessageRecv(bytes, 4, 0, 0, nullptr, box, r.comm), rlxInvalidArgument);
    EXPECT_TRUE(has_values(rlxQuantityBytes, 4, 9));
    EXPECT_EQ(rlxArrayGather(bytes, &index, 1, array, r.stream), rlxInvalidArgument);
    EXPECT_TRUE(has_values(rlxQuantityIndex, 10, index));
    EXPECT_EQ(rlxArrayGet(bytes, 7, 5, array, r.stream), rlxInvalidArgument);
    EXPECT_TRUE(has_values(rlxQuantityCount, 3, 5));
    ASSERT_OK(rlxArrayDestroy(array));
    ASSERT_OK(rlxMailboxDestroy(box, r.comm));
}

TEST(Details, OfAMismatchAndOfTheCallsAfterIt)
{
    World world(Shape(2, Side::host));
    world.threaded([](Rank &r) {
        const rlxDataType_t type = r.rank ? rlxInt : rlxFloat;
        EXPECT_TRUE(is(rlxAllReduce(r.memory, r.memory, 1, type, rlxSum, r.comm, r.stream),
                       rlxErrorTypeMismatch, 1 - r.rank));
        EXPECT_TRUE(is(sum(r, 1), rlxErrorFailedEarlier, 1 - r.rank));
        EXPECT_EQ(details(r.comm).kind, rlxErrorTypeMismatch);
        EXPECT_EQ(details().kind, rlxErrorFailedEarlier);
    });
}

TEST(Details, OfTheNetworkReachOtherRanks)
{
    SlowNetwork network(0, false);
    Shape shape = over(network, 3);
    shape.config.heartbeat = 3;
    World world(shape);
    const Rank &r = world.ranks[0];
    EXPECT_TRUE(is(rlxSend(r.memory, 1 << 20, rlxChar, 1, r.comm, r.stream), rlxErrorNetwork, 1));
    for (const Rank &each : world.ranks) {
        EXPECT_TRUE(fails(await_error(each.comm), rlxRemoteError, {"no cable"}));
        EXPECT_EQ(details(each.comm).origin, rlxOriginNetwork);
        EXPECT_EQ(details(each.comm).status, SlowNetwork::unreachable);
    }
}

#ifdef RLXTEST_CUDA
TEST(Details, OfTheDriver_device)
{
    World world(Shape(1, Side::device));
    void *memory;
    int on_host = 0;
    use(world.ranks[0]);
    EXPECT_TRUE(is(rlxMemAlloc(&memory, size_t{1} << 40), rlxErrorExecution));
    EXPECT_EQ(details().origin, rlxOriginCuda);
    EXPECT_EQ(details().status, CUDA_ERROR_OUT_OF_MEMORY);
    EXPECT_TRUE(is(rlxBcast(&on_host, 1, rlxInt, 0, world.ranks[0].comm, world.ranks[0].stream),
                   rlxErrorWrongDevice));
}
#endif

} // namespace
} // namespace rlxtest
