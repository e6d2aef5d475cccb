/* Memory that one rank allocates alone, and offsets of symmetric memory. */
#include "support/failures.h"
#include "support/world.h"

#include <rlx/rma.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace rlxtest {
namespace {

RUN_IN("*/nodes", EACH_NETWORK);

constexpr int handle_ranks = 3;

/* The parameter is each rank's node, or "processes". */
class Handles : public testing::TestWithParam<std::string> {
protected:
    /* Rank r has `bytes` + r of zeros, and is given the handle of the next rank's. */
    static void on_all_ranks(size_t bytes,
                             const std::function<void(Rank &, void *own, rlxLocalHandle_t)> &body)
    {
        if (GetParam() == "processes" && run_in_processes(handle_ranks))
            return;
        Shape shape(handle_ranks, Side::host);
        shape.nodes = GetParam() == "processes" ? "0" : GetParam();
        World world(shape);
        world.threaded([&](Rank &r) {
            rlxMailbox_t box;
            rlxLocalHandle_t handle;
            void *own, *before;
            ASSERT_OK(rlxLocalAlloc(&before, 1 + 1000 * r.rank, r.comm));
            ASSERT_OK(rlxLocalAlloc(&own, bytes + r.rank, r.comm));
            memset(own, 0, bytes + r.rank);
            EXPECT_TRUE(fails(rlxLocalGetHandle(&handle, own, r.comm), rlxInvalidUsage,
                              {"rlxMailboxCreate"}));
            ASSERT_OK(rlxMailboxCreate(&box, nullptr, 0, nullptr, r.comm));
            ASSERT_OK(rlxLocalGetHandle(&handle, own, r.comm));
            ASSERT_OK(rlxMessageSend(&handle, sizeof handle,
                                     (r.rank + handle_ranks - 1) % handle_ranks, 0, box, r.comm));
            ASSERT_OK(
                rlxMessageRecv(&handle, sizeof handle, RLX_ANY_RANK, 0, nullptr, box, r.comm));
            EXPECT_EQ(handle.rank, (r.rank + 1) % handle_ranks);
            EXPECT_EQ(handle.bytes, bytes + handle.rank);
            body(r, own, handle);
        });
    }
};

TEST_P(Handles, PutsAndGetsOfAnyLengthCompleteInEachWay)
{
    constexpr size_t count = 50001, bytes = count * sizeof(int);
    on_all_ranks(3 * bytes, [&](Rank &r, void *own, rlxLocalHandle_t next) {
        std::vector<int> sent(count), got(3 * count);
        std::iota(sent.begin(), sent.end(), static_cast<int>(next.rank));
        ASSERT_OK(rlxHandlePut(next, 0, sent.data(), bytes, r.comm, RLX_STREAM_HOST));
        ASSERT_OK(rlxHandlePut(next, bytes, sent.data(), bytes, r.comm, RLX_STREAM_HOST_DEFERRED));
        ASSERT_OK(rlxFlush(r.comm, r.stream));
        ASSERT_OK(rlxGroupStart());
        ASSERT_OK(rlxHandlePut(next, 2 * bytes, sent.data(), bytes, r.comm, r.stream));
        ASSERT_OK(rlxGroupEnd());
        ASSERT_OK(rlxHandleGet(got.data(), next, 0, 2 * bytes, r.comm, RLX_STREAM_HOST_DEFERRED));
        ASSERT_OK(rlxHandleGet(&got[2 * count], next, 2 * bytes, bytes, r.comm, r.stream));
        ASSERT_OK(rlxBarrier(r.comm, r.stream));
        for (size_t part = 0; part < 3; part++) {
            EXPECT_TRUE(std::equal(sent.begin(), sent.end(), &got[part * count]));
            EXPECT_EQ(static_cast<int *>(own)[part * count + count - 1], r.rank + count - 1);
        }
    });
}

TEST_P(Handles, AtomicsFromAllRanksYieldEveryValueOnce)
{
    constexpr size_t each = 3000;
    on_all_ranks(16, [&](Rank &r, void * /*own*/, rlxLocalHandle_t handle) {
        std::vector<uint32_t> mine(each), all(handle_ranks * each), wanted(all.size());
        ASSERT_OK(rlxBroadcast(&handle, &handle, sizeof handle, rlxUint8, 0, r.comm, r.stream));
        for (uint32_t &old : mine)
            ASSERT_OK(rlxHandleAtomic(handle, 4, 1, &old, rlxUint32, rlxAtomicAdd, r.comm,
                                      RLX_STREAM_HOST_DEFERRED));
        ASSERT_OK(
            rlxHandleAtomic(handle, 8, -r.rank, nullptr, rlxInt64, rlxAtomicMin, r.comm, r.stream));
        ASSERT_OK(rlxBarrier(r.comm, r.stream));
        ASSERT_OK(rlxAllGather(mine.data(), all.data(), each, rlxUint32, r.comm, r.stream));
        std::sort(all.begin(), all.end());
        std::iota(wanted.begin(), wanted.end(), 0);
        EXPECT_TRUE(all == wanted);

        int64_t old = 0;
        ASSERT_OK(
            rlxHandleCompareSwap(handle, 8, 1 - handle_ranks, 7, &old, rlxInt64, r.comm, r.stream));
        int winners = old == 1 - handle_ranks;
        ASSERT_OK(rlxAllReduce(&winners, &winners, 1, rlxInt, rlxSum, r.comm, r.stream));
        EXPECT_EQ(winners, 1);
        ASSERT_OK(rlxBarrier(r.comm, r.stream));
    });
}

TEST_P(Handles, OneThatIsStaleDamagedOrTooShortTouchesNothing)
{
    constexpr size_t bytes = 200000;
    on_all_ranks(bytes, [&](Rank &r, void *own, const rlxLocalHandle_t next) {
        Bytes ones(2 * bytes, 1);
        const auto put = [&](rlxLocalHandle_t to, size_t offset, size_t length,
                             rlxStream_t stream = RLX_STREAM_HOST) {
            return rlxHandlePut(to, offset, ones.data(), length, r.comm, stream);
        };
        EXPECT_TRUE(fails(put(next, next.bytes - 4, 5), rlxInvalidArgument, {"do not fit"}));
        EXPECT_TRUE(has_values(rlxQuantityBytes, 4, 5));
        EXPECT_TRUE(fails(put(next, SIZE_MAX, 2), rlxInvalidArgument, {"do not fit"}));
        EXPECT_TRUE(fails(put({}, 0, 1), rlxInvalidArgument, {"did not come from"}));
        EXPECT_TRUE(
            fails(rlxHandleAtomic(next, 4, 1, nullptr, rlxInt64, rlxAtomicAdd, r.comm, r.stream),
                  rlxInvalidArgument, {"not aligned"}));
        for (int field = 0; field < 4; field++) {
            rlxLocalHandle_t damaged = next;
            damaged.rank = field == 0 ? r.rank : next.rank;
            damaged.bytes += field == 1 ? bytes : 0;
            damaged.opaque[0] += field == 2 ? 256 : 0;
            damaged.opaque[1] -= field == 3;
            EXPECT_TRUE(fails(put(damaged, 0, bytes), rlxInvalidArgument, {"damaged"})) << field;
        }
        ASSERT_OK(rlxBarrier(r.comm, r.stream));

        void *again;
        ASSERT_OK(rlxLocalFree(own, r.comm));
        ASSERT_OK(rlxLocalAlloc(&again, bytes + r.rank, r.comm));
        EXPECT_EQ(again, own);
        ASSERT_OK(rlxBarrier(r.comm, r.stream));
        EXPECT_TRUE(fails(put(next, 0, bytes), rlxInvalidArgument, {"has been freed"}));
        EXPECT_TRUE(fails(rlxHandleGet(ones.data(), next, 0, bytes, r.comm, r.stream),
                          rlxInvalidArgument, {"has been freed"}));
        EXPECT_TRUE(fails(
            rlxHandleAtomic(next, 0, 1, ones.data(), rlxInt64, rlxAtomicAdd, r.comm, r.stream),
            rlxInvalidArgument, {"has been freed"}));
        ASSERT_OK(put(next, 0, 8, RLX_STREAM_HOST_DEFERRED));
        EXPECT_TRUE(fails(rlxFlush(r.comm, r.stream), rlxInvalidArgument, {"an earlier call"}));
        ASSERT_OK(rlxBarrier(r.comm, r.stream));
        const auto *memory = static_cast<const char *>(own);
        EXPECT_EQ(std::count(memory, memory + bytes, 0), bytes);
        EXPECT_EQ(std::count(ones.begin(), ones.end(), 1), ones.size());
    });
}

INSTANTIATE_TEST_SUITE_P(All, Handles, testing::Values("0", "processes", "001"),
                         [](const auto &layout) {
                             return layout.param == "0"     ? "threads"
                                    : layout.param == "001" ? "nodes"
                                                            : layout.param;
                         });

TEST(StaleHandle, FailsTheBarrierThatWouldVouchForItsPut)
{
    World world(Shape(2, Side::host));
    world.threaded([&](Rank &r) {
        rlxMailbox_t box;
        rlxLocalHandle_t handle;
        void *own;
        ASSERT_OK(rlxMailboxCreate(&box, nullptr, 0, nullptr, r.comm));
        if (r.rank == 0) {
            ASSERT_OK(rlxLocalAlloc(&own, 8, r.comm));
            ASSERT_OK(rlxLocalGetHandle(&handle, own, r.comm));
            ASSERT_OK(rlxLocalFree(own, r.comm));
            ASSERT_OK(rlxMessageRecv(nullptr, 0, 1, 0, nullptr, box, r.comm));
            ASSERT_OK(rlxHandlePut(handle, 0, &box, 1, r.comm, RLX_STREAM_HOST_DEFERRED));
        } else {
            rlxMessageSend(nullptr, 0, 0, 0, box, r.comm);
        }
        EXPECT_TRUE(fails(rlxBarrier(r.comm, r.stream), rlxRemoteError, {"refused a handle"}));
    });
}

TEST(SymmetricOffsets, NameTheSamePlaceOnAllRanksAndInEachSegment)
{
    for (const Side side : sides()) {
        World world(Shape(2, side));
        const rlxMemKind_t kind = side == Side::host ? rlxMemHost : rlxMemDevice;
        uint64_t offsets[2][3];
        world.threaded([&](Rank &r) {
            char *sym = nullptr;
            void *back;
            for (uint64_t &offset : offsets[r.rank]) {
                ASSERT_OK(rlxSymAlloc(reinterpret_cast<void **>(&sym), 3 << 20, kind, r.comm));
                ASSERT_OK(rlxSymToOffset(&offset, sym + 5, r.comm));
                ASSERT_OK(rlxSymFromOffset(&back, offset + 1, kind, r.comm));
                EXPECT_EQ(back, sym + 6);
            }
            ASSERT_OK(rlxSymFree(sym, r.comm));
            for (const uint64_t offset : {offsets[r.rank][2], UINT64_MAX})
                EXPECT_TRUE(fails(rlxSymFromOffset(&back, offset, kind, r.comm), rlxInvalidArgument,
                                  {"no symmetric allocation"}));
            uint64_t unused;
            EXPECT_TRUE(fails(rlxSymToOffset(&unused, &back, r.comm), rlxInvalidArgument,
                              {"not in this communicator's symmetric memory"}));
        });
        EXPECT_TRUE(std::equal(offsets[0], offsets[0] + 3, offsets[1]));
    }
}

} // namespace
} // namespace rlxtest
