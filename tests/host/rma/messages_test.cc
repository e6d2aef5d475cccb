/* Tagged and active messages, within a node and between nodes. RLX_NET picks the network. */
#include "support/world.h"

#include <rlx/rma.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>

namespace rlxtest {
namespace {

RUN_IN("*/nodes", EACH_NETWORK);

using namespace std::chrono_literals;

constexpr int message_ranks = 4;

struct Tally {
    rlxComm_t comm = nullptr;
    /* Atomic, as ThreadSanitizer cannot follow an order that runs through another process. */
    std::atomic<uint64_t> next_request[message_ranks] = {}, next_reply[message_ranks] = {};
    std::atomic<int> notifications{0};
    std::atomic<bool> holding{false};
};

enum { request, reply, notification, misbehave };

Tally &tally_of(const rlxActiveMessage_t *m) { return *static_cast<Tally *>(m->user); }

/* A message is its number, over and over. */
std::vector<uint64_t> numbered(uint64_t number)
{
    std::vector<uint64_t> words(number % 50 ? 1 + number % 7 : RLX_MAX_ACTIVE_BYTES / 8, number);
    return words;
}

void expect_next(const rlxActiveMessage_t *m, std::atomic<uint64_t> &next)
{
    const std::vector<uint64_t> wanted = numbered(next++);
    EXPECT_TRUE(m->bytes == 8 * wanted.size() && memcmp(m->data, wanted.data(), m->bytes) == 0);
}

const rlxHandler_t handlers[] = {
    [](const rlxActiveMessage_t *m) {
        expect_next(m, tally_of(m).next_request[m->sender]);
        EXPECT_EQ(rlxActiveReply(m, reply, m->data, m->bytes), rlxSuccess);
        EXPECT_EQ(tally_of(m).next_request[m->sender] > 1 ? rlxInvalidUsage
                                                          : rlxActiveReply(m, reply, nullptr, 0),
                  rlxInvalidUsage);
    },
    [](const rlxActiveMessage_t *m) { expect_next(m, tally_of(m).next_reply[m->sender]); },
    [](const rlxActiveMessage_t *m) {
        while (tally_of(m).holding)
            std::this_thread::sleep_for(1ms);
        tally_of(m).notifications++;
    },
    [](const rlxActiveMessage_t *m) {
        EXPECT_TRUE(
            fails(rlxBarrier(tally_of(m).comm, RLX_STREAM_HOST), rlxInvalidUsage, {"handler"}));
        EXPECT_TRUE(fails(rlxActiveWaitAll(tally_of(m).comm), rlxInvalidUsage, {"handler"}));
        EXPECT_TRUE(
            fails(rlxActiveReply(m, 4, nullptr, 0), rlxInvalidArgument, {"handler 4 is unknown"}));
        tally_of(m).notifications++;
    }};

/* The parameter is each rank's node, or "processes". */
class Messages : public testing::TestWithParam<std::string> {
protected:
    static void on_all_ranks(const std::function<void(Rank &, rlxMailbox_t, Tally &)> &body)
    {
        if (GetParam() == "processes" && run_in_processes(message_ranks))
            return;
        Shape shape(message_ranks, Side::host);
        shape.nodes = GetParam() == "processes" ? "0" : GetParam();
        World world(shape);
        world.threaded([&](Rank &r) {
            Tally tally;
            rlxMailbox_t box;
            tally.comm = r.comm;
            ASSERT_OK(rlxMailboxCreate(&box, handlers, 4, &tally, r.comm));
            body(r, box, tally);
            ASSERT_OK(rlxMailboxDestroy(box, r.comm));
        });
    }

    static rlxMessageInfo_t blank() { return {sizeof(rlxMessageInfo_t), 0, -5, -5}; }
};

TEST_P(Messages, AllRanksFloodEachOtherWithRequestsAndGetEveryReplyInOrder)
{
    on_all_ranks([](Rank &r, rlxMailbox_t box, Tally &tally) {
        const uint64_t count = 5000;
        for (uint64_t i = 0; i < count; i++) {
            const std::vector<uint64_t> words = numbered(i);
            ASSERT_OK(
                rlxActiveSend(request, words.data(), 8 * words.size(), RLX_ALL_RANKS, box, r.comm));
        }
        ASSERT_OK(rlxActiveWaitAll(r.comm));
        for (const uint64_t replies : tally.next_reply)
            EXPECT_EQ(replies, count);
        ASSERT_OK(rlxBarrier(r.comm, r.stream));
        for (const uint64_t requests : tally.next_request)
            EXPECT_EQ(requests, count);
    });
}

TEST_P(Messages, ALoneActiveMessageArrivesThoughNobodyCalls)
{
    on_all_ranks([](Rank &r, rlxMailbox_t box, Tally &tally) {
        std::this_thread::sleep_for(20ms);
        ASSERT_OK(rlxActiveSend(misbehave, nullptr, 0, (r.rank + 1) % message_ranks, box, r.comm));
        for (int i = 0; i < 20000 && !tally.notifications; i++)
            std::this_thread::sleep_for(1ms);
        EXPECT_EQ(tally.notifications, 1);
    });
}

TEST_P(Messages, ABusyReceiverHoldsTheSenderBack)
{
    on_all_ranks([](Rank &r, rlxMailbox_t box, Tally &tally) {
        const Bytes payload(RLX_MAX_ACTIVE_BYTES);
        const int count = 600;
        std::atomic<int> sent{0};
        int token = 0;
        tally.holding = r.rank == 3;
        ASSERT_OK(rlxAllReduce(&token, &token, 1, rlxInt, rlxSum, r.comm, r.stream));
        std::thread sender([&] {
            for (; r.rank == 0 && sent < count; sent++)
                EXPECT_EQ(
                    rlxActiveSend(notification, payload.data(), payload.size(), 3, box, r.comm),
                    rlxSuccess);
        });
        std::this_thread::sleep_for(150ms);
        EXPECT_LT(sent, 100);
        ASSERT_OK(rlxAllReduce(&token, &token, 1, rlxInt, rlxSum, r.comm, r.stream));
        tally.holding = false;
        sender.join();
        ASSERT_OK(rlxBarrier(r.comm, r.stream));
        EXPECT_EQ(tally.notifications, r.rank == 3 ? count : 0);
    });
}

TEST_P(Messages, TagsPickMessagesAndLengthsAreLearntOnArrival)
{
    on_all_ranks([](Rank &r, rlxMailbox_t box, Tally & /*tally*/) {
        const std::vector<size_t> sizes = {0, 1, 65520, 65521, 1000000};
        const auto message = [&](int sender, int tag) {
            return Bytes(sizes[tag], 16 * sender + tag);
        };
        for (int peer = 0; peer < message_ranks; peer++)
            for (int tag = 0; tag < 5; tag++)
                ASSERT_OK(rlxMessageSend(message(r.rank, tag).data(), sizes[tag], peer, tag, box,
                                         r.comm));

        Bytes got(1000001);
        rlxMessageInfo_t info = blank();
        int next_tag[message_ranks] = {};
        for (int peer = 0; peer < message_ranks; peer++) {
            ASSERT_OK(rlxMessageRecv(got.data(), got.size(), peer, 4, &info, box, r.comm));
            EXPECT_TRUE(Bytes(got.data(), &got[info.bytes]) == message(peer, 4));
        }
        for (int i = 0; i < 4 * message_ranks; i++) {
            ASSERT_OK(rlxMessageRecv(got.data(), got.size(), RLX_ANY_RANK, RLX_ANY_TAG, &info, box,
                                     r.comm));
            EXPECT_EQ(info.tag, next_tag[info.sender]++);
            EXPECT_TRUE(Bytes(got.data(), &got[info.bytes]) == message(info.sender, info.tag));
        }
        EXPECT_EQ(rlxMessageProbe(RLX_ANY_RANK, RLX_ANY_TAG, &info, box, r.comm), rlxInProgress);
    });
}

TEST_P(Messages, AWaitEndsWithItsMessageOrItsTimeAndFailsNothing)
{
    on_all_ranks([](Rank &r, rlxMailbox_t box, Tally & /*tally*/) {
        rlxMessageInfo_t info = blank();
        int word = 41;
        if (r.rank == 3) {
            EXPECT_TRUE(fails(rlxMessageWait(0, 5, -2, &info, box, r.comm), rlxInvalidArgument,
                              {"seconds"}));
            EXPECT_EQ(rlxMessageWait(0, 5, 0.02, &info, box, r.comm), rlxInProgress);
        }
        ASSERT_OK(rlxBarrier(r.comm, RLX_STREAM_HOST));
        if (r.rank == 0)
            ASSERT_OK(rlxMessageSend(&word, sizeof word, 3, 5, box, r.comm));
        if (r.rank != 3)
            return;
        ASSERT_OK(rlxMessageWait(RLX_ANY_RANK, RLX_ANY_TAG, RLX_WAIT_FOREVER, &info, box, r.comm));
        EXPECT_TRUE(info.sender == 0 && info.tag == 5 && info.bytes == sizeof word);
        word = 0;
        ASSERT_OK(rlxMessageRecv(&word, sizeof word, 0, 5, nullptr, box, r.comm));
        EXPECT_EQ(word, 41);
    });
}

TEST_P(Messages, OneTooLargeToKeepWaitsForItsReceiveAndAShortBufferLosesNothing)
{
    on_all_ranks([](Rank &r, rlxMailbox_t box, Tally & /*tally*/) {
        const size_t bytes = 65 << 20;
        if (r.rank == 0)
            ASSERT_OK(rlxMessageSend(Bytes(bytes, 3).data(), bytes, 3, 9, box, r.comm));
        if (r.rank != 3)
            return;
        Bytes got(bytes, 1);
        rlxMessageInfo_t info = blank();
        while (rlxMessageProbe(0, 9, &info, box, r.comm) == rlxInProgress)
            std::this_thread::sleep_for(1ms);
        EXPECT_EQ(info.bytes, bytes);
        info = blank();
        EXPECT_TRUE(fails(rlxMessageRecv(got.data(), bytes - 1, 0, 9, &info, box, r.comm),
                          rlxInvalidArgument, {"rank 0", "68157440 bytes"}));
        EXPECT_EQ(info.bytes, bytes);
        EXPECT_EQ(got[0], 1);
        ASSERT_OK(rlxMessageRecv(got.data(), bytes, 0, 9, nullptr, box, r.comm));
        EXPECT_TRUE(got[0] == 3 && memcmp(got.data(), &got[1], bytes - 1) == 0);
    });
}

TEST_P(Messages, MailboxesAreSeparateAndMisuseIsRefused)
{
    on_all_ranks([](Rank &r, rlxMailbox_t box, Tally & /*tally*/) {
        const Bytes data(7);
        rlxMailbox_t gone, other;
        rlxMessageInfo_t info = blank();
        ASSERT_OK(rlxMailboxCreate(&gone, nullptr, 0, nullptr, r.comm));
        ASSERT_OK(rlxMessageSend(data.data(), 5, 3, 0, gone, r.comm));
        ASSERT_OK(rlxMailboxDestroy(gone, r.comm));
        ASSERT_OK(rlxMailboxCreate(&other, nullptr, 0, nullptr, r.comm));
        ASSERT_OK(rlxMessageSend(data.data(), 6, 3, 0, box, r.comm));
        ASSERT_OK(rlxMessageSend(data.data(), 7, 3, 0, other, r.comm));
        for (int i = 0; r.rank == 3 && i < message_ranks; i++) {
            Bytes got(7);
            ASSERT_OK(rlxMessageRecv(got.data(), 7, RLX_ANY_RANK, 0, &info, other, r.comm));
            EXPECT_EQ(info.bytes, 7U);
        }

        EXPECT_TRUE(fails(rlxMessageSend(data.data(), 1, 0, 0, gone, r.comm), rlxInvalidArgument,
                          {"has been destroyed"}));
        EXPECT_TRUE(fails(rlxMessageSend(data.data(), 1, 0, -1, box, r.comm), rlxInvalidArgument,
                          {"tag is -1"}));
        EXPECT_TRUE(fails(rlxMessageSend(data.data(), 1, RLX_ANY_RANK, 0, box, r.comm),
                          rlxInvalidArgument, {"peer -1"}));
        EXPECT_TRUE(fails(rlxActiveSend(4, nullptr, 0, 0, box, r.comm), rlxInvalidArgument,
                          {"handler 4 is unknown"}));
        EXPECT_TRUE(fails(
            rlxActiveSend(notification, data.data(), RLX_MAX_LONG_ACTIVE_BYTES + 1, 0, box, r.comm),
            rlxInvalidArgument, {"over the limit"}));
        EXPECT_TRUE(
            fails(rlxActiveReply(nullptr, 0, nullptr, 0), rlxInvalidUsage, {"only a handler"}));
        EXPECT_TRUE(fails(rlxMailboxCreate(&gone, handlers, r.rank == 2 ? 1 : 2, nullptr, r.comm),
                          rlxInvalidArgument, {"2 on rank 0, but 1 on rank 2"}));
    });
}

INSTANTIATE_TEST_SUITE_P(All, Messages, testing::Values("0", "processes", "0011"),
                         [](const testing::TestParamInfo<std::string> &p) {
                             return p.param == "0"      ? "threads"
                                    : p.param == "0011" ? "nodes"
                                                        : p.param;
                         });

} // namespace
} // namespace rlxtest
