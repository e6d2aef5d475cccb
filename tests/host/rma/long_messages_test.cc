/* Active messages that are too long for a batch. */
#include "support/failures.h"
#include "support/world.h"

#include <malloc.h>
#include <rlx/rma.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <numeric>
#include <thread>

namespace rlxtest {
namespace {

RUN_IN("*/nodes", EACH_NETWORK);
LABEL("*Gibibyte*:*Memory*", "heavy no-tsan");
LABEL("*Gibibyte*", "long");

using namespace std::chrono_literals;

constexpr int long_ranks = 3;

/* A sender's message number `n` has the words n, n + 1 and so on. */
struct Inbox {
    std::vector<size_t> lengths; /* in words, by number, over and over */
    std::atomic<size_t> requests[long_ranks] = {}, replies[long_ranks] = {};
    std::atomic<size_t> most_allocated{0};
    std::chrono::milliseconds delay{0};

    std::vector<uint64_t> message(size_t number) const
    {
        std::vector<uint64_t> words(lengths[number % lengths.size()]);
        std::iota(words.begin(), words.end(), number);
        return words;
    }

    void expect(const rlxActiveMessage_t *m, size_t number)
    {
        const auto *words = static_cast<const uint64_t *>(m->data);
        size_t wrong = reinterpret_cast<uintptr_t>(words) % 16;
        for (size_t i = 0; i < m->bytes / 8; i++)
            wrong += words[i] != number + i;
        EXPECT_EQ(wrong, 0U);
        EXPECT_EQ(m->bytes, 8 * lengths[number % lengths.size()]);
        std::this_thread::sleep_for(delay);
        most_allocated =
            std::max<size_t>(most_allocated, mallinfo2().hblkhd + mallinfo2().uordblks);
    }
};

enum { echo, echoed, swallow };

Inbox &inbox_of(const rlxActiveMessage_t *m) { return *static_cast<Inbox *>(m->user); }

const rlxHandler_t long_handlers[] = {
    [](const rlxActiveMessage_t *m) {
        inbox_of(m).expect(m, inbox_of(m).requests[m->sender]++);
        EXPECT_EQ(rlxActiveReply(m, echoed, m->data, m->bytes), rlxSuccess);
    },
    [](const rlxActiveMessage_t *m) { inbox_of(m).expect(m, inbox_of(m).replies[m->sender]++); },
    [](const rlxActiveMessage_t *m) { inbox_of(m).expect(m, 0); }};

/* The parameter is "threads", "processes", "unreadable" or "nodes". */
class LongMessages : public testing::TestWithParam<std::string> {
protected:
    static void on_all_ranks(const std::vector<size_t> &lengths,
                             const std::function<void(Rank &, rlxMailbox_t, Inbox &)> &body)
    {
        if (GetParam() == "processes" && run_in_processes(long_ranks))
            return;
        Shape shape(long_ranks, Side::host);
        shape.nodes = GetParam() == "nodes" ? "011" : "0";
        shape.config.zeroCopy = GetParam() != "unreadable";
        World world(shape);
        world.threaded([&](Rank &r) {
            Inbox inbox;
            rlxMailbox_t box;
            inbox.lengths = lengths;
            ASSERT_OK(rlxMailboxCreate(&box, long_handlers, 3, &inbox, r.comm));
            body(r, box, inbox);
            ASSERT_OK(rlxMailboxDestroy(box, r.comm));
        });
    }
};

TEST_P(LongMessages, AllRanksFloodEachOtherAndKeepTheOrderAmongShortOnes)
{
    constexpr size_t count = 44, batch = RLX_MAX_ACTIVE_BYTES / 8;
    on_all_ranks({1, batch + 1, batch, 8190, 8191, 3, 32768, 32769, 32769, 300001, 0},
                 [&](Rank &r, rlxMailbox_t box, Inbox &inbox) {
                     for (size_t number = 0; number < count; number++) {
                         std::vector<uint64_t> words = inbox.message(number);
                         ASSERT_OK(rlxActiveSend(echo, words.data(), 8 * words.size(),
                                                 RLX_ALL_RANKS, box, r.comm));
                         words.assign(words.size(), 0);
                     }
                     ASSERT_OK(rlxActiveWaitAll(r.comm));
                     for (const auto &replies : inbox.replies)
                         EXPECT_EQ(replies, count);
                 });
}

TEST_P(LongMessages, ASlowReceiversMemoryIsBounded)
{
    constexpr size_t bytes = 24 << 20, threads = 6;
    std::vector<uint64_t> words(bytes / 8);
    std::iota(words.begin(), words.end(), 0);
    on_all_ranks({words.size()}, [&](Rank &r, rlxMailbox_t box, Inbox &inbox) {
        const size_t before = mallinfo2().hblkhd + mallinfo2().uordblks;
        inbox.delay = 10ms;
        ASSERT_OK(rlxBarrier(r.comm, r.stream));
        std::vector<std::thread> senders;
        for (size_t i = 0; r.rank != 1 && i < threads; i++)
            senders.emplace_back([&] {
                EXPECT_EQ(rlxActiveSend(swallow, words.data(), bytes, 1, box, r.comm), rlxSuccess);
            });
        for (std::thread &sender : senders)
            sender.join();
        ASSERT_OK(rlxBarrier(r.comm, r.stream));
        /* libfabric and MPI allocate much of their own. */
        if (GetParam() != "nodes" || !strcmp(getenv("RLX_NET") ?: "", "tcp")) {
            EXPECT_LE(inbox.most_allocated, before + (64 << 20));
        }
    });
}

INSTANTIATE_TEST_SUITE_P(All, LongMessages,
                         testing::Values("threads", "processes", "unreadable", "nodes"),
                         [](const auto &layout) { return layout.param; });

TEST(LongMessage, OfMoreThanAGibibyteComesBackAsAReply)
{
    for (const char *nodes : {"0", "01"}) {
        Shape shape(2, Side::host);
        shape.nodes = nodes;
        World world(shape);
        world.threaded([&](Rank &r) {
            Inbox inbox;
            rlxMailbox_t box;
            inbox.lengths = {(1 << 27) + 1};
            ASSERT_OK(rlxMailboxCreate(&box, long_handlers, 3, &inbox, r.comm));
            if (r.rank == 0)
                ASSERT_OK(rlxActiveSend(echo, inbox.message(0).data(), 8 * inbox.lengths[0], 1, box,
                                        r.comm));
            ASSERT_OK(rlxMailboxDestroy(box, r.comm));
            EXPECT_EQ(inbox.replies[1], r.rank == 0);
        });
    }
}

TEST(LongMessage, ToARankThatHasLeftFailsAndNamesIt)
{
    for (const char *nodes : {"0", "01"}) {
        Shape shape(2, Side::host);
        shape.nodes = nodes;
        World world(shape);
        Inbox inbox;
        rlxMailbox_t box = 0;
        inbox.lengths = {1 << 18};
        world.threaded([&](Rank &r) {
            rlxMailbox_t own;
            ASSERT_OK(rlxMailboxCreate(r.rank ? &own : &box, long_handlers, 3, &inbox, r.comm));
        });
        const std::vector<uint64_t> words = inbox.message(0);
        std::thread leaver([&] {
            std::this_thread::sleep_for(20ms);
            EXPECT_EQ(rlxCommDestroy(std::exchange(world.ranks[1].comm, nullptr)), rlxSuccess);
        });
        rlxResult_t result = rlxSuccess;
        while (result == rlxSuccess)
            result =
                rlxActiveSend(swallow, words.data(), 8 * words.size(), 1, box, world.ranks[0].comm);
        EXPECT_TRUE(fails(result, rlxRemoteError, {"rank 1"}));
        leaver.join();
    }
}

/* The program may hold a lock of its own across a collective, which its handler takes too. */
TEST(WaitingInACollective, ServesGetsAndRunsNoHandler)
{
    static thread_local bool is_in_collective;
    static const rlxHandler_t handler = [](const rlxActiveMessage_t *) {
        EXPECT_FALSE(is_in_collective);
    };
    Shape shape(2, Side::host);
    shape.nodes = "01";
    shape.symmetric = true;
    World world(shape);
    world.threaded([&](Rank &r) {
        rlxMailbox_t box;
        int *word = world.put(r, std::vector<int>{7 * r.rank}), got = 0;
        ASSERT_OK(rlxMailboxCreate(&box, &handler, 1, nullptr, r.comm));
        for (int round = 0; r.rank == 0 && round < 5; round++) {
            for (int i = 0; i < 200; i++)
                ASSERT_OK(rlxGet(&got, word, sizeof got, 1, r.comm, r.stream));
            ASSERT_OK(rlxActiveSend(0, nullptr, 0, 1, box, r.comm));
            ASSERT_OK(rlxActiveWaitAll(r.comm));
            std::this_thread::sleep_for(25ms);
        }
        is_in_collective = true;
        ASSERT_OK(rlxAllReduce(&got, &got, 1, rlxInt, rlxSum, r.comm, r.stream));
        is_in_collective = false;
        EXPECT_EQ(got, 7);
    });
}

} // namespace
} // namespace rlxtest
