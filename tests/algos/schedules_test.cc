// Every algorithm's schedules: that they pass the checker, and what they send where.
#include "algos/faults.h"
#include "support/runs.h"

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

extern "C" {
#include "algos/coll/algorithm.h"
}

namespace {

LABEL("Heavy/*", "heavy");
RUN_IN("Heavy/*", rlxtest::env::huge_pages);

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
        return {collective,       n,    root,     depth, depth + 1, in_place, zero_copy,
                row().rank_order, seed, zero_copy};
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

// A form's bits choose the depth, zero-copy and in place.
void check_forms(const Variant &v, const rlx_layout *layout, int root,
                 const std::vector<int> &forms)
{
    const Schedules schedules = build(v.algorithm, v.collective, layout, root);
    for (const int form : forms) {
        const rlx_check check = v.check(layout->nranks, root, form & 1 ? 8 : 2, form & 4, form & 2);
        if (check.in_place && !v.has_in_place())
            continue;
        ASSERT_EQ(fault(check, schedules), "")
            << nodes_of(layout) << ", root " << root << ", depth " << check.depth << ", in place "
            << check.in_place << ", zero-copy " << check.zero_copy;
    }
}

void check_every_form(const Variant &v, int first, int last, int stride = 1)
{
    for (int n = first; n <= last && v.takes(n); n += stride)
        for (const int root : roots_to_try(v, n))
            ASSERT_NO_FATAL_FAILURE(check_forms(v, even(1, n), root, {0, 1, 2, 3, 4, 5, 6, 7}));
}

std::vector<const rlx_layout *> make_clusters()
{
    std::vector<const rlx_layout *> all = {
        even(2, 1),           even(3, 1),        even(8, 1),        even(2, 2),
        even(3, 4),           even(7, 2),        even(2, 9),        of_sizes({3, 2}),
        of_sizes({7, 8}),     of_sizes({1, 5}),  of_sizes({5, 1}),  of_sizes({1, 17, 1}),
        of_sizes({2, 16, 9}), round_robin(4, 2), round_robin(7, 3), round_robin(20, 5)};
    std::mt19937 random(3);
    for (int i = 0; i < 24; i++) {
        std::vector<uint64_t> nodes(3 + random() % 20);
        const uint64_t spread = 2 + random() % 6;
        std::generate(nodes.begin(), nodes.end(), [&] { return random() % spread; });
        nodes.back() = (nodes.front() + 1) % spread;
        all.push_back(placed(nodes));
    }
    return all;
}

const std::vector<const rlx_layout *> &clusters()
{
    static const auto all = make_clusters();
    return all;
}

const std::vector<const rlx_layout *> &rings()
{
    static const std::vector<const rlx_layout *> all = {
        cabled({1, 1, 1}),    cabled({1, 1, 1, 1}),    cabled({2, 2, 2, 2}),
        cabled({3, 1, 2, 4}), cabled({2, 1, 1, 1, 2}), cabled({1, 1, 1, 1, 1, 1, 1, 1})};
    return all;
}

using FewRanks = testing::TestWithParam<Variant>;
using ManyRanks = testing::TestWithParam<Variant>;
using HundredsOfRanks = testing::TestWithParam<Variant>;

TEST_P(FewRanks, Passes) { check_every_form(GetParam(), 1, 24); }
TEST_P(FewRanks, PassesOnTheDeepestLinks)
{
    const Variant &v = GetParam();
    for (int n = 2; n <= 6; n++) {
        const int root = v.has_root() ? n - 1 : 0;
        const Schedules schedules = build(v.algorithm, v.collective, even(1, n), root);
        EXPECT_EQ(fault(v.check(n, root, 64, v.has_in_place(), true), schedules), "") << n;
    }
}

TEST_P(FewRanks, PassesOnSeveralNodes)
{
    const Variant &v = GetParam();
    for (const rlx_layout *layout : clusters())
        for (const int root : roots_to_try(v, layout->nranks))
            ASSERT_NO_FATAL_FAILURE(check_forms(v, layout, root, {0, 3, 6}));
}

TEST_P(FewRanks, PassesOnCabledNodes)
{
    const Variant &v = GetParam();
    for (const rlx_layout *layout : rings())
        for (const int root : roots_to_try(v, layout->nranks))
            ASSERT_NO_FATAL_FAILURE(check_forms(v, layout, root, {0, 3, 6}));
}

TEST_P(FewRanks, PassesOnCachesAndSockets)
{
    const Variant &v = GetParam();
    for (const rlx_layout *layout :
         {large_node(5, 1, 2), large_node(13, 3, 6), large_node(21, 10, 20), large_node(24, 4, 12)})
        for (const int root : roots_to_try(v, layout->nranks))
            ASSERT_NO_FATAL_FAILURE(check_forms(v, layout, root, {0, 3, 6}));
}

TEST_P(ManyRanks, Passes) { check_every_form(GetParam(), 25, 64, 13); }

TEST_P(HundredsOfRanks, Passes)
{
    const Variant &v = GetParam();
    // Steps grow with the square of the ranks, except in the few algorithms that have one chunk or
    // two.
    const bool has_few_chunks = build(v.algorithm, v.collective, even(1, 3), 0)[0]->nchunks <= 2;
    const int n = has_few_chunks ? 1000 : 300, root = v.has_root() ? 217 : 0;
    rlx_check check = v.check(n, root, 2, v.has_in_place(), true);
    // The checker's time and memory grow with ranks * chunks * slices.
    const Schedules schedules = build(v.algorithm, v.collective, round_robin(n, n / 9), root);
    ASSERT_TRUE(schedules[0]);
    if (!has_few_chunks)
        check.slices = 1;
    EXPECT_EQ(fault(check, schedules), "");
}

INSTANTIATE_TEST_SUITE_P(Quick, FewRanks, testing::ValuesIn(variants_for(1)), name_of);
INSTANTIATE_TEST_SUITE_P(Heavy, ManyRanks, testing::ValuesIn(variants_for(25)), name_of);
INSTANTIATE_TEST_SUITE_P(Heavy, HundredsOfRanks, testing::ValuesIn(variants_for(1000)), name_of);

// Calls `visit(rank, step, its ends)` for every step of every rank.
template <typename Visit> void for_each_step(const Schedules &schedules, const Visit &visit)
{
    for (size_t rank = 0; rank < schedules.size(); rank++) {
        const rlx_schedule *s = schedules[rank].get();
        for (unsigned i = 0; i < s->lane_start[RLX_MAX_LANES]; i++) {
            const rlx_step &one = rlx_schedule_steps(s)[i];
            visit(static_cast<int>(rank), one, rlx_step_ends(s, &one));
        }
    }
}

// What crosses between nodes, in chunks.
struct Crossings {
    std::set<std::tuple<int, rlx_end>> links;
    std::vector<int> sent, received; // by node
    int nchunks;

    Crossings(const char *name, rlxCollective_t collective, const rlx_layout *l, int root = 0)
        : sent(l->nodes), received(l->nodes)
    {
        const Schedules schedules = build(rlx_algorithm_find(name), collective, l, root);
        nchunks = schedules[0]->nchunks;
        for_each_step(schedules, [&](int rank, const rlx_step &one, const rlx_end *ends) {
            for (unsigned i = 0; i < one.nsrc + one.ndst; i++) {
                const bool remote = rlx_end_is_link(ends[i]) &&
                                    !rlx_layout_together(l, rank, rlx_end_peer(ends[i]));
                EXPECT_EQ(one.remote >> i & 1, remote);
                if (remote)
                    (i < one.nsrc ? received : sent)[l->node_of[rank]] += one.span;
                if (remote && i >= one.nsrc)
                    links.emplace(rank, ends[i]);
            }
        });
    }

    int count() const { return static_cast<int>(links.size()); }
    int busiest() const
    {
        return std::max(*std::max_element(sent.begin(), sent.end()),
                        *std::max_element(received.begin(), received.end()));
    }
};

TEST(Nodes, RingsAndTreesCrossAsSeldomAsTheyCan)
{
    for (const rlx_layout *l : clusters()) {
        SCOPED_TRACE(nodes_of(l));
        for (const auto lap : {rlxCollAllReduce, rlxCollAllGather, rlxCollReduceScatter})
            ASSERT_EQ(Crossings("ring", lap, l).count(), l->nodes);
        ASSERT_EQ(Crossings("tree", rlxCollAllReduce, l).count(), 4 * (l->nodes - 1));
        ASSERT_LE(Crossings("tree", rlxCollAllReduce, l).busiest(), 4);
        for (int root = 0; root < l->nranks; root++)
            for (const char *name : {"ring", "tree"})
                for (const auto rooted : {rlxCollBroadcast, rlxCollReduce})
                    ASSERT_EQ(Crossings(name, rooted, l, root).count(), l->nodes - 1)
                        << name << ", root " << root;
    }
}

TEST(Nodes, HierarchicalMovesNoMoreThanItMust)
{
    for (const rlx_layout *l : clusters()) {
        SCOPED_TRACE(nodes_of(l));
        const Crossings all("hierarchical", rlxCollAllReduce, l),
            gather("hierarchical", rlxCollAllGather, l),
            scatter("hierarchical", rlxCollReduceScatter, l);
        ASSERT_EQ(all.count(), l->nodes * l->fewest);
        for (int node = 0; node < l->nodes; node++) {
            ASSERT_EQ(all.sent[node] * l->nodes, 2 * (l->nodes - 1) * all.nchunks);
            ASSERT_EQ(gather.received[node], l->nranks - rlx_layout_size(l, node));
            ASSERT_EQ(scatter.sent[node], l->nranks - rlx_layout_size(l, node));
        }
    }
}

TEST(Nodes, EstimatesCountTheBytesThatReallyCross)
{
    for (const rlx_layout *l : clusters()) {
        for (const Variant &v : variants_for(l->nranks)) {
            if (v.row().whole || v.row().for_large_nodes) // which never competes between nodes
                continue;
            double worst = 0;
            for (int root = 0; root < (v.has_root() ? l->nranks : 1); root++) {
                const Crossings c(v.algorithm->name, v.collective, l, root);
                worst = std::max(worst, static_cast<double>(c.busiest()) / c.nchunks);
            }
            ASSERT_NEAR(v.row().load(rlx_problem_make(l, 1)).net_bytes, worst, 1e-9)
                << v.algorithm->name << " " << rlx_collective_names[v.collective] << ", "
                << nodes_of(l);
        }
    }
}

TEST(Nodes, EstimatesCountTheBytesOnTheBusiestCable)
{
    for (const rlx_layout *l : rings()) {
        for (const Variant &v : variants_for(l->nranks)) {
            const rlx_load load = v.row().load(rlx_problem_make(l, 1));
            SCOPED_TRACE(name_of({v, 0}) + ", " + nodes_of(l));
            double worst = 0;
            for (int root = 0; load.cable_bytes > 0 && root < (v.has_root() ? l->nranks : 1);
                 root++) {
                const Schedules schedules = build(v.algorithm, v.collective, l, root);
                std::map<std::pair<int, int>, double> sent;
                for_each_step(schedules, [&](int rank, const rlx_step &one, const rlx_end *ends) {
                    for (unsigned i = one.nsrc; i < one.nsrc + one.ndst; i++)
                        if (one.remote >> i & 1)
                            sent[{l->node_of[rank], l->node_of[rlx_end_peer(ends[i])]}] += one.span;
                });
                for (const auto &[pair, chunks] : sent) {
                    const int distance = std::abs(pair.first - pair.second);
                    ASSERT_TRUE(distance == 1 || (!load.in_line && distance == l->nodes - 1));
                    worst = std::max(worst, chunks / schedules[0]->nchunks);
                }
            }
            ASSERT_NEAR(load.cable_bytes, worst, 1e-9);
        }
    }
}

// How many hops between nodes follow one another, if links never fill and nothing else takes time.
int network_rounds(const Schedules &schedules)
{
    std::map<std::pair<int, int>, std::deque<int>> arrivals;
    std::vector<int> now(schedules.size());
    std::vector<unsigned> next(schedules.size());
    const auto try_step = [&](int rank) {
        const rlx_schedule *s = schedules[rank].get();
        if (next[rank] == s->lane_start[RLX_MAX_LANES])
            return false;
        const rlx_step &one = rlx_schedule_steps(s)[next[rank]];
        const rlx_end *ends = rlx_step_ends(s, &one);
        for (unsigned i = 0; i < one.nsrc; i++)
            if (rlx_end_is_link(ends[i]) && arrivals[{rlx_end_peer(ends[i]), rank}].empty())
                return false;
        for (unsigned i = 0; i < one.nsrc + one.ndst; i++) {
            if (rlx_end_is_link(ends[i]) && i < one.nsrc) {
                auto &queue = arrivals[{rlx_end_peer(ends[i]), rank}];
                now[rank] = std::max(now[rank], queue.front());
                queue.pop_front();
            } else if (rlx_end_is_link(ends[i])) {
                arrivals[{rank, rlx_end_peer(ends[i])}].push_back(now[rank] +
                                                                  (one.remote >> i & 1));
            }
        }
        next[rank]++;
        return true;
    };
    for (bool moved = true; std::exchange(moved, false);)
        for (size_t rank = 0; rank < schedules.size(); rank++)
            moved |= try_step(static_cast<int>(rank));
    return *std::max_element(now.begin(), now.end());
}

TEST(Nodes, RailsCrossAtTheSameTime)
{
    const rlx_algorithm *a = rlx_algorithm_find("hierarchical");
    for (const rlx_layout *l : {even(2, 2), even(5, 4), even(3, 10), round_robin(12, 4)}) {
        EXPECT_EQ(network_rounds(build(a, rlxCollAllReduce, l, 0)), 2 * (l->nodes - 1));
        EXPECT_EQ(network_rounds(build(a, rlxCollAllGather, l, 0)), l->nodes - 1);
        EXPECT_EQ(network_rounds(build(a, rlxCollReduceScatter, l, 0)), l->nodes - 1);
    }
}

// Where blocks vary, only one of the two buffers knows the size of another rank's block.
TEST(Nodes, StepsTakeABlocksSizeFromTheBufferThatHasIt)
{
    for (const rlx_layout *l : clusters())
        for (const Variant &v : variants_for(l->nranks)) {
            const bool scatters = v.collective == rlxCollReduceScatter;
            if (v.row().whole || (!scatters && v.collective != rlxCollAllGather))
                continue;
            for_each_step(build(v.algorithm, v.collective, l, 0),
                          [&](int rank, const rlx_step &one, const rlx_end *) {
                              const bool from_send = one.flags & RLX_STEP_READS_INPUT;
                              ASSERT_TRUE(one.chunk == rank || from_send == scatters);
                          });
            ASSERT_FALSE(HasFailure()) << v.algorithm->name << ", " << nodes_of(l);
        }
}

TEST(Builder, SplitsWideStepsToFitTheExecutors)
{
    for (const Variant &v : variants_for(40)) {
        for (const Schedule &s : build(v.algorithm, v.collective, even(1, 40), 0)) {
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
