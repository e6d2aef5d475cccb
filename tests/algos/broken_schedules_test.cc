// Schedules that are broken on purpose, which the checker or the builder has to refuse.
#include "algos/faults.h"
#include "support/runs.h"

#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

extern "C" {
#include "algos/coll/algorithm.h"
#include "base/log.h"
}

namespace {

using Describe = std::function<void(rlx_builder *, rlx_place)>;

testing::AssertionResult says(const std::string &message, const char *words)
{
    if (message.find(words) != std::string::npos)
        return testing::AssertionSuccess();
    return testing::AssertionFailure() << '"' << message << "\" lacks \"" << words << '"';
}

void add(rlx_builder *b, const std::vector<rlx_end> &src, const std::vector<rlx_end> &dst,
         unsigned flags = 0, int chunk = 0, int span = 1)
{
    rlx_build_step(b, chunk, span, {src.data(), src.size()}, {dst.data(), dst.size()}, flags);
}

rlx_end raw(int rank) { return raw_if(true, peer(rank)); }

// NULL if the builder refuses.
Schedule build_one(const Describe &describe, int me, int n)
{
    static const Describe *current;
    rlx_schedule *s = nullptr;
    rlx_log_set_level(RLX_LOG_NONE);
    current = &describe;
    const rlxResult_t result = rlx_build([](rlx_builder *b, rlx_place at) { (*current)(b, at); },
                                         {me, n, 0, even(1, n)}, &s);
    current = nullptr;
    EXPECT_EQ(result, s ? rlxSuccess : rlxInternalError);
    return {s, free};
}

rlx_check plain_check(int n, rlxCollective_t collective = rlxCollAllReduce)
{
    return {collective, n, 0, 2, 3, false, false, false, 1, false};
}

std::string fault_of(const Describe &describe, const rlx_check &check)
{
    Schedules all;
    for (int me = 0; me < check.nranks; me++)
        all.push_back(build_one(describe, me, check.nranks));
    return fault(check, all);
}

// A one-shot all-reduce of three ranks, in which rank 1 ends with `last` in place of its own step.
std::string fault_with_last_step(const std::function<void(rlx_builder *)> &last)
{
    return fault_of(
        [&](rlx_builder *b, rlx_place at) {
            rlx_build_shape(b, 1, RLX_LINK_MAIN, RLX_SCHEDULE_WHOLE); // `last` may use scratch
            add(b, {RLX_INPUT}, {peer((at.me + 1) % 3), peer((at.me + 2) % 3)});
            if (at.me == 1)
                return last(b);
            std::vector<rlx_end> sources = {raw(0), raw(1), raw(2)};
            sources[at.me] = RLX_INPUT;
            add(b, sources, {RLX_OUTPUT}, RLX_STEP_FINAL);
        },
        plain_check(3));
}

std::string fault_with_sources(const std::vector<rlx_end> &src, unsigned flags = RLX_STEP_FINAL)
{
    return fault_with_last_step([&](rlx_builder *b) { add(b, src, {RLX_OUTPUT}, flags); });
}

TEST(Checker, PassesTheScheduleThatTheOthersBreak)
{
    EXPECT_EQ(fault_with_sources({raw(0), RLX_INPUT, raw(2)}), "");
}

// Rank 1 reduces. Rank 0 copies its input to its output before it takes the result, which is
// harmless unless rank 1 has already written that there.
TEST(Checker, FindsAnOutputThatIsWrittenOverAPeersResult)
{
    const Describe describe = [](rlx_builder *b, rlx_place at) {
        rlx_build_shape(b, 1, RLX_LINK_MAIN, RLX_SCHEDULE_WHOLE);
        if (at.me == 1) {
            add(b, {raw(0), RLX_INPUT}, {RLX_OUTPUT, peer(0)}, RLX_STEP_FINAL);
            return add(b, {RLX_OUTPUT}, {rlx_link_end(0, RLX_LINK_TWIN)});
        }
        add(b, {RLX_INPUT}, {peer(1)});
        add(b, {rlx_link_end(1, RLX_LINK_TWIN)}, {RLX_SCRATCH});
        add(b, {RLX_INPUT}, {RLX_OUTPUT});
        add(b, {peer(1)}, {RLX_OUTPUT});
    };
    rlx_check check = plain_check(2);
    check.zero_copy = true;
    EXPECT_EQ(fault_of(describe, check), "");
    check.direct_writes = true;
    EXPECT_TRUE(says(fault_of(describe, check), "rank 0: chunk 0 is overwritten"));
}

TEST(Checker, FindsAMissingOrDoubledInput)
{
    const char *reason = "rank 1: cell 0 does not hold every input exactly once";
    EXPECT_EQ(fault_with_sources({raw(0), raw(2)}), reason);
    EXPECT_EQ(fault_with_sources({raw(0), RLX_INPUT, RLX_INPUT, raw(2)}), reason);
}

TEST(Checker, FindsAWrongRawMark)
{
    EXPECT_EQ(fault_with_sources({raw(0), RLX_INPUT, peer(2)}),
              "rank 1: source 2 of chunk 0 is scaled wrongly");
    EXPECT_EQ(fault_with_last_step([](rlx_builder *b) {
                  add(b, {raw(0), RLX_INPUT}, {RLX_SCRATCH});
                  add(b, {raw_if(true, RLX_SCRATCH), raw(2)}, {RLX_OUTPUT}, RLX_STEP_FINAL);
              }),
              "rank 1: source 0 of chunk 0 is scaled wrongly");
}

TEST(Checker, FindsAMissingOrEarlyFinalStep)
{
    EXPECT_EQ(fault_with_sources({raw(0), RLX_INPUT, raw(2)}, 0),
              "rank 1: cell 0 had no final step");
    EXPECT_EQ(fault_with_last_step([](rlx_builder *b) {
                  add(b, {raw(0), RLX_INPUT}, {RLX_OUTPUT}, RLX_STEP_FINAL);
                  add(b, {RLX_OUTPUT, raw(2)}, {RLX_OUTPUT}, RLX_STEP_FINAL);
              }),
              "rank 1: chunk 0 is reduced after its final step");
}

TEST(Checker, FindsAnotherOrderOrRoundingOnOneRank)
{
    EXPECT_TRUE(says(fault_with_sources({raw(0), raw(2), RLX_INPUT}), "in another order"));
    EXPECT_TRUE(says(fault_with_last_step([](rlx_builder *b) {
                         add(b, {raw(0), RLX_INPUT}, {RLX_SCRATCH});
                         add(b, {RLX_SCRATCH, raw(2)}, {RLX_OUTPUT}, RLX_STEP_FINAL);
                     }),
                     "in another order"));
}

TEST(Checker, FindsAReadOfWhatWasNeverWritten)
{
    EXPECT_EQ(fault_with_sources({RLX_SCRATCH, raw(0), RLX_INPUT, raw(2)}),
              "rank 1: chunk 0 is read before it is written");
}

TEST(Checker, FindsTheDeadlockOfReceivingBeforeSending)
{
    const auto describe = [](rlx_builder *b, rlx_place at) {
        add(b, {RLX_INPUT, raw(1 - at.me)}, {RLX_OUTPUT}, RLX_STEP_FINAL);
        add(b, {RLX_INPUT}, {peer(1 - at.me)});
    };
    EXPECT_TRUE(says(fault_of(describe, plain_check(2)), "deadlock in call 0"));
}

TEST(Checker, FindsASlotThatIsNeverReceived)
{
    const auto describe = [](rlx_builder *b, rlx_place at) {
        if (at.me == 0)
            add(b, {RLX_INPUT}, {RLX_OUTPUT, peer(1)});
        else
            add(b, {peer(0)}, {RLX_OUTPUT, peer(0)});
    };
    rlx_check check = plain_check(2, rlxCollBroadcast);
    check.depth = 8; // room for both calls' slices, or the sender would be stuck instead
    EXPECT_EQ(fault_of(describe, check), "rank 1: a slot to rank 0 is never received");
}

TEST(Checker, FindsLanesThatShareALink)
{
    const auto describe = [](rlx_builder *b, rlx_place at) {
        rlx_build_shape(b, 2, RLX_LINK_MAIN, 0);
        for (int half = 0; half < 2; half++) {
            add(b, {at.me ? peer(0) : rlx_end{RLX_INPUT}}, {RLX_OUTPUT, at.me ? NOWHERE : peer(1)},
                0, half);
            rlx_build_lane(b);
        }
    };
    EXPECT_EQ(fault_of(describe, plain_check(2, rlxCollBroadcast)),
              "rank 0: two lanes share a link with rank 1");
}

TEST(Checker, FindsABlockFromTheWrongRank)
{
    const auto describe = [](rlx_builder *b, rlx_place at) {
        rlx_build_shape(b, 3, RLX_LINK_MAIN, 0);
        add(b, {RLX_INPUT}, {at.me ? peer(0) : rlx_end{RLX_OUTPUT}}, 0, at.me);
        for (int from = 1; at.me == 0 && from < 3; from++)
            add(b, {peer(from)}, {RLX_OUTPUT}, 0, 3 - from);
    };
    EXPECT_EQ(fault_of(describe, plain_check(3, rlxCollGather)),
              "rank 0: cell 3 is not the copy that it should be");
}

TEST(Checker, FindsOneShotPassingItsInputByReferenceInPlace)
{
    const Schedules schedules =
        build(rlx_algorithm_find("oneshot"), rlxCollAllReduce, even(1, 3), 0);
    rlx_check check = plain_check(3);
    for (const Schedule &s : schedules)
        s->flags &= ~RLX_SCHEDULE_OVERWRITES;
    check.zero_copy = true;
    EXPECT_EQ(fault(check, schedules), "");
    check.in_place = true;
    EXPECT_TRUE(says(fault(check, schedules), "overwritten while a peer has a reference to it"));
}

TEST(Checker, FindsThatARingIsNotInRankOrder)
{
    rlx_check check = plain_check(3);
    check.rank_order = true;
    EXPECT_TRUE(
        says(fault(check, build(rlx_algorithm_find("ring"), rlxCollAllReduce, even(1, 3), 0)),
             "in another order"));
}

// The rule that rank 0 of 20 breaks, or "".
std::string broken_rule(const std::function<void(rlx_builder *)> &describe)
{
    return build_one([&](rlx_builder *b, rlx_place) { describe(b); }, 0, 20) ? ""
                                                                             : rlx_error_last();
}

std::string broken_by_step(const std::vector<rlx_end> &src, const std::vector<rlx_end> &dst,
                           int chunk = 0, int span = 1, unsigned shape = 0)
{
    return broken_rule([&](rlx_builder *b) {
        rlx_build_shape(b, 2, RLX_LINK_MAIN, shape);
        add(b, src, dst, 0, chunk, span);
    });
}

std::vector<rlx_end> peers(int count)
{
    std::vector<rlx_end> ends(count);
    for (int i = 0; i < count; i++)
        ends[i] = peer(i + 1);
    return ends;
}

TEST(Builder, RefusesBadSteps)
{
    EXPECT_EQ(broken_by_step({RLX_INPUT, NOWHERE}, {peer(19)}, 0, 2, RLX_SCHEDULE_WHOLE), "");
    EXPECT_TRUE(says(broken_by_step({NOWHERE}, {RLX_OUTPUT}), "a source and a destination"));
    EXPECT_TRUE(says(broken_by_step({RLX_INPUT}, {}), "a source and a destination"));
    EXPECT_TRUE(says(broken_by_step({peer(1)}, {RLX_INPUT}), "input is never written"));
    EXPECT_TRUE(says(broken_by_step({RLX_INPUT}, {peer(0)}), "lead to other ranks"));
    EXPECT_TRUE(says(broken_by_step({raw(20)}, {RLX_OUTPUT}), "lead to other ranks"));
    EXPECT_TRUE(says(broken_by_step({RLX_INPUT}, {RLX_OUTPUT}, 2), "name its chunks"));
    EXPECT_TRUE(says(broken_by_step({RLX_INPUT}, {RLX_OUTPUT}, -1), "name its chunks"));
    EXPECT_TRUE(says(broken_by_step({RLX_INPUT}, {RLX_OUTPUT}, 0, 2), "only whole schedules"));
    EXPECT_TRUE(says(broken_by_step({RLX_INPUT}, {RLX_SCRATCH}), "store to scratch"));
    EXPECT_TRUE(says(broken_by_step({peer(19)}, peers(9)), "writes the output first"));
    EXPECT_TRUE(
        says(broken_by_step(peers(9), {RLX_OUTPUT}, 0, 1, RLX_SCHEDULE_WHOLE), "narrow steps"));
}

TEST(Builder, RefusesBadShapesAndKeepsItsFirstError)
{
    const auto lanes = [](int count, rlx_end last) {
        return broken_rule([=](rlx_builder *b) {
            for (int lane = 0; lane < count; lane++) {
                add(b, {RLX_INPUT}, {lane == count - 1 ? last : peer(lane + 1)});
                rlx_build_lane(b);
                rlx_build_lane(b);
            }
        });
    };
    EXPECT_TRUE(says(lanes(0, RLX_OUTPUT), "it has a step"));
    EXPECT_EQ(lanes(RLX_MAX_LANES, RLX_OUTPUT), "");
    EXPECT_TRUE(says(lanes(RLX_MAX_LANES + 1, RLX_OUTPUT), "at most RLX_MAX_LANES"));
    EXPECT_TRUE(says(lanes(2, RLX_SCRATCH), "only the first lane has scratch"));
    EXPECT_TRUE(says(broken_rule([](rlx_builder *b) {
                         add(b, {RLX_INPUT}, {RLX_OUTPUT});
                         rlx_build_shape(b, 2, RLX_LINK_MAIN, 0);
                         add(b, {RLX_OUTPUT}, {RLX_INPUT});
                     }),
                     "shape comes before"));
}

} // namespace
