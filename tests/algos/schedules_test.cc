// The checker on every algorithm and on schedules that are broken on purpose; the builder's rules.
#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>
#include <memory>
#include <string>
#include <vector>

extern "C" {
#include "algos/algorithm.h"
#include "algos/checker.h"
#include "base/error.h"
#include "base/log.h"
}

namespace {

using Schedule = std::unique_ptr<rlx_schedule, decltype(&free)>;
using Schedules = std::vector<Schedule>;
using Describe = std::function<void(rlx_builder *, rlx_place)>;

Schedules build(const rlx_algorithm *algorithm, rlxCollective_t collective, int n, int root)
{
    Schedules all;
    for (int me = 0; me < n; me++) {
        rlx_schedule *s = nullptr;
        EXPECT_EQ(rlx_algorithm_build(algorithm, collective, {me, n, root}, &s), rlxSuccess);
        all.emplace_back(s, free);
    }
    return all;
}

// The first fault, or "" if there is none.
std::string fault(const rlx_check &check, const Schedules &schedules)
{
    std::vector<const rlx_schedule *> plain;
    for (const Schedule &s : schedules) {
        if (!s)
            return std::string("not built: ") + rlx_error_last();
        plain.push_back(s.get());
    }
    return rlx_check_schedules(&check, plain.data()) == rlxSuccess ? "" : rlx_error_last();
}

testing::AssertionResult says(const std::string &message, const char *words)
{
    if (message.find(words) != std::string::npos)
        return testing::AssertionSuccess();
    return testing::AssertionFailure() << '"' << message << "\" lacks \"" << words << '"';
}

struct Variant {
    const rlx_algorithm *algorithm;
    rlxCollective_t collective;

    const rlx_variant &row() const { return algorithm->variants[collective]; }
    bool takes(int n) const { return !row().max_ranks || n <= row().max_ranks; }
    bool has_in_place() const { return collective != rlxCollAlltoAll; }
    bool has_root() const
    {
        return rlx_calls[collective].only_root_sends || rlx_calls[collective].only_root_receives;
    }
    rlx_check check(int n, int root, int depth, bool in_place, bool zero_copy) const
    {
        const uint64_t seed = rlx_mix(rlx_mix(n, root), depth * 4 + in_place * 2 + zero_copy);
        return {collective, n, root, depth, depth + 1, in_place, zero_copy, row().rank_order, seed};
    }
};

std::vector<Variant> variants_for(int n)
{
    std::vector<Variant> all;
    for (int c = 0; c < RLX_COLLECTIVES; c++) {
        const auto collective = static_cast<rlxCollective_t>(c);
        for (int i = 0; const rlx_algorithm *algorithm = rlx_algorithm_at(collective, i); i++)
            if (Variant{algorithm, collective}.takes(n))
                all.push_back({algorithm, collective});
    }
    return all;
}

std::string name_of(const testing::TestParamInfo<Variant> &info)
{
    return std::string(rlx_collective_names[info.param.collective]) + "_" +
           info.param.algorithm->name;
}

std::vector<int> roots_to_try(const Variant &v, int n)
{
    if (!v.has_root())
        return {0};
    if (n > 9)
        return {0, n / 2 - 1, n - 1};
    std::vector<int> all(n);
    for (int root = 0; root < n; root++)
        all[root] = root;
    return all;
}

void check_every_form(const Variant &v, int first, int last)
{
    for (int n = first; n <= last && v.takes(n); n++) {
        for (const int root : roots_to_try(v, n)) {
            const Schedules schedules = build(v.algorithm, v.collective, n, root);
            for (int form = 0; form < (v.has_in_place() ? 8 : 4); form++) {
                const rlx_check check = v.check(n, root, form & 1 ? 8 : 2, form & 4, form & 2);
                ASSERT_EQ(fault(check, schedules), "")
                    << n << " ranks, root " << root << ", depth " << check.depth << ", in place "
                    << check.in_place << ", zero-copy " << check.zero_copy;
            }
        }
    }
}

using FewRanks = testing::TestWithParam<Variant>;
using ManyRanks = testing::TestWithParam<Variant>;
using ThousandRanks = testing::TestWithParam<Variant>;

TEST_P(FewRanks, Passes) { check_every_form(GetParam(), 1, 24); }
TEST_P(FewRanks, PassesOnTheDeepestLinks)
{
    const Variant &v = GetParam();
    for (int n = 2; n <= 6; n++) {
        const int root = v.has_root() ? n - 1 : 0;
        const Schedules schedules = build(v.algorithm, v.collective, n, root);
        EXPECT_EQ(fault(v.check(n, root, 64, v.has_in_place(), true), schedules), "") << n;
    }
}

TEST_P(ManyRanks, Passes) { check_every_form(GetParam(), 25, 64); }

TEST_P(ThousandRanks, Passes)
{
    const Variant &v = GetParam();
    const int n = 1000, root = v.has_root() ? 617 : 0;
    rlx_check check = v.check(n, root, 2, v.has_in_place(), true);
    // The checker's time and memory grow with ranks * chunks * slices.
    const Schedules schedules = build(v.algorithm, v.collective, n, root);
    ASSERT_TRUE(schedules[0]);
    if (schedules[0]->nchunks == n)
        check.slices = 1;
    EXPECT_EQ(fault(check, schedules), "");
}

INSTANTIATE_TEST_SUITE_P(Quick, FewRanks, testing::ValuesIn(variants_for(1)), name_of);
INSTANTIATE_TEST_SUITE_P(Heavy, ManyRanks, testing::ValuesIn(variants_for(25)), name_of);
INSTANTIATE_TEST_SUITE_P(Heavy, ThousandRanks, testing::ValuesIn(variants_for(1000)), name_of);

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
    const rlxResult_t result =
        rlx_build([](rlx_builder *b, rlx_place at) { (*current)(b, at); }, {me, n, 0}, &s);
    current = nullptr;
    EXPECT_EQ(result, s ? rlxSuccess : rlxInternalError);
    return {s, free};
}

rlx_check plain_check(int n, rlxCollective_t collective = rlxCollAllReduce)
{
    return {collective, n, 0, 2, 3, false, false, false, 1};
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

TEST(Checker, FindsOneShotLendingItsInputInPlace)
{
    const Schedules schedules = build(rlx_algorithm_find("oneshot"), rlxCollAllReduce, 3, 0);
    rlx_check check = plain_check(3);
    for (const Schedule &s : schedules)
        s->flags &= ~RLX_SCHEDULE_OVERWRITES;
    check.zero_copy = true;
    EXPECT_EQ(fault(check, schedules), "");
    check.in_place = true;
    EXPECT_TRUE(says(fault(check, schedules), "overwritten while it is on loan"));
}

TEST(Checker, FindsThatARingIsNotInRankOrder)
{
    rlx_check check = plain_check(3);
    check.rank_order = true;
    EXPECT_TRUE(says(fault(check, build(rlx_algorithm_find("ring"), rlxCollAllReduce, 3, 0)),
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

TEST(Builder, SplitsWideStepsToFitTheExecutors)
{
    for (const Variant &v : variants_for(40)) {
        for (const Schedule &s : build(v.algorithm, v.collective, 40, 0)) {
            ASSERT_TRUE(s);
            for (unsigned i = 0; i < s->lane_start[RLX_MAX_LANES]; i++) {
                const rlx_step &one = rlx_schedule_steps(s.get())[i];
                ASSERT_LE(rlx_max(one.nsrc, one.ndst), uint64_t{RLX_MAX_ENDS});
                const void *end = rlx_step_ends(s.get(), &one) + one.nsrc + one.ndst;
                ASSERT_LE(end, reinterpret_cast<const char *>(s.get()) + s->bytes);
            }
        }
    }
}

} // namespace
