// Which algorithm a call gets, and how its bytes are chunked to fit the links.
#include "algos/layouts.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <tuple>
#include <vector>

extern "C" {
#include "algos/coll/algorithm.h"
#include "algos/plan/planner.h"
#include "algos/schedule/chunking.h"
#include "algos/schedule/geometry.h"
#include "base/error.h"
}

namespace {

constexpr size_t host_budget = 16 * RLX_MIB, device_budget = 30 * RLX_MIB,
                 net_budget = 16 * RLX_MIB;
constexpr rlx_fabric fabrics[] = {RLX_FABRIC_HOST, RLX_FABRIC_GPU_PEER, RLX_FABRIC_GPU_PINNED};

rlx_settings with_budget(size_t bytes)
{
    rlx_settings settings = {};
    settings.host_bytes = settings.device_bytes = static_cast<int>(bytes);
    settings.net_bytes = net_budget;
    return settings;
}

rlx_geometry host_geometry(const rlx_layout *layout, size_t budget)
{
    const rlx_settings settings = with_budget(budget);
    return rlx_geometry_host(layout, &settings);
}

rlx_geometry device_geometry(const rlx_layout *layout, size_t budget, int channels)
{
    const rlx_settings settings = with_budget(budget);
    return rlx_geometry_device(layout, &settings, channels);
}

rlx_topology job(const rlx_layout *layout, rlx_fabric fabric = RLX_FABRIC_HOST, int crowding = 1)
{
    rlx_topology t = {};
    t.layout = *layout;
    t.crowding = crowding;
    t.fabric = fabric;
    t.geometry = fabric == RLX_FABRIC_HOST ? host_geometry(layout, host_budget)
                                           : device_geometry(layout, device_budget, 16);
    return t;
}

rlx_topology job(int nodes, int per_node, rlx_fabric fabric = RLX_FABRIC_HOST, int crowding = 1)
{
    return job(even(nodes, per_node), fabric, crowding);
}

std::vector<rlx_topology> jobs()
{
    std::vector<rlx_topology> all;
    for (const rlx_fabric fabric : fabrics)
        for (const int nodes : {1, 2, 7, 64, 512})
            for (const int per_node : {1, 2, 3, 8, 64})
                all.push_back(job(nodes, per_node, fabric));
    all.push_back(job(1, 8, RLX_FABRIC_HOST, 4));
    all.push_back(job(large_node(128, 8, 64)));
    all.push_back(job(of_sizes({1, 5})));
    all.push_back(job(round_robin(23, 3)));
    all.push_back(job(cabled({1, 1, 1, 1})));
    return all;
}

rlx_settings forcing(const char *algo, bool reproducible = false)
{
    rlx_settings settings = {};
    snprintf(settings.algo, sizeof settings.algo, "%s", algo);
    settings.reproducible = reproducible;
    return settings;
}

std::string choice(const rlx_topology &topology, rlx_call_kind kind, uint64_t bytes,
                   const rlx_settings &settings = forcing("auto"))
{
    const int index = rlx_planner_choose(&topology, &settings, kind, bytes, nullptr);
    return rlx_algorithm_at(rlx_calls[kind].collective, index)->name;
}

// Calls `visit(kind, algorithm)` for each algorithm of each collective.
template <typename Visit> void for_each_variant(const Visit &visit)
{
    for (int c = 0; c < RLX_COLLECTIVES; c++)
        for (int i = 0; const auto *a = rlx_algorithm_at(static_cast<rlxCollective_t>(c), i); i++)
            visit(static_cast<rlx_call_kind>(c), *a);
}

TEST(Planner, ObeysAForcedAlgorithm)
{
    for_each_variant([](rlx_call_kind kind, const rlx_algorithm &a) {
        const rlx_settings settings = forcing(a.name);
        EXPECT_EQ(rlx_planner_check(&settings), rlxSuccess);
        EXPECT_EQ(choice(job(1, 8), kind, 64, settings), a.name);
        if (!a.variants[kind].whole) {
            EXPECT_EQ(choice(job(1, 8), kind, 1 << 30, settings), a.name);
        }
    });
}

TEST(Planner, RefusesAnUnknownAlgorithmAndListsTheKnownOnes)
{
    const rlx_settings settings = forcing("rign");
    ASSERT_EQ(rlx_planner_check(&settings), rlxInvalidArgument);
    EXPECT_TRUE(strstr(rlx_error_last(), "RLX_ALGO") && strstr(rlx_error_last(), "rign"));
    for_each_variant([](rlx_call_kind, const rlx_algorithm &a) {
        EXPECT_TRUE(strstr(rlx_error_last(), a.name)) << a.name;
    });
}

TEST(Planner, TakesListsOfAlgorithmsForAllCollectivesOrForOne)
{
    const auto pick = [](const std::string &algo, rlx_call_kind kind = RLX_ALLREDUCE) {
        const rlx_settings settings = forcing(algo.c_str());
        EXPECT_EQ(rlx_planner_check(&settings), rlxSuccess) << algo;
        return choice(job(1, 8), kind, 64, settings);
    };
    const std::string best = pick("auto");
    EXPECT_EQ(pick("ring, " + best + ",tree"), best);
    EXPECT_NE(pick("^" + best), best);
    EXPECT_EQ(pick("^ring"), best);
    EXPECT_EQ(pick("ring;allreduce:tree"), "tree");
    EXPECT_EQ(pick("ring;allreduce:auto"), best);
    EXPECT_EQ(pick("ring;allreduce:tree", RLX_ALLGATHER), "ring");
    EXPECT_EQ(pick("allgather:ring"), best);
    EXPECT_EQ(pick("^direct", RLX_ALLTOALL), "direct"); // nothing else applies

    for (const char *bad :
         {"ring,", "^", "ring;tree", "ring;", "allreduce:", "sum:ring", "^auto"}) {
        const rlx_settings settings = forcing(bad);
        EXPECT_EQ(rlx_planner_check(&settings), rlxInvalidArgument) << bad;
    }
}

TEST(Planner, FallsBackWhereTheForcedAlgorithmDoesNotApply)
{
    const auto falls_back = [](const char *algo, const rlx_topology &t, rlx_call_kind kind,
                               uint64_t bytes) {
        const std::string got = choice(t, kind, bytes, forcing(algo));
        return got != algo && got == choice(t, kind, bytes);
    };
    const rlx_topology eight = job(1, 8);
    const uint64_t slot = eight.geometry.slot_bytes[RLX_LINK_MAIN];
    EXPECT_TRUE(falls_back("ring", eight, RLX_ALLTOALL, 64));
    EXPECT_FALSE(falls_back("oneshot", job(1, 64), RLX_ALLREDUCE, 64));
    EXPECT_TRUE(falls_back("oneshot", job(1, 65), RLX_ALLREDUCE, 64));
    EXPECT_FALSE(falls_back("halving", eight, RLX_ALLGATHER, slot));
    EXPECT_TRUE(falls_back("halving", eight, RLX_ALLGATHER, slot + 8));
    EXPECT_TRUE(falls_back("halving", eight, RLX_ALLGATHERV, 64));
    EXPECT_TRUE(falls_back("tree", eight, RLX_GATHERV, 64));
}

// In these calls only the root, or nobody, knows the size of every block.
TEST(Planner, ChoosesAlikeOnRanksThatSeeDifferentSizes)
{
    for (const rlx_topology &t : jobs())
        for (const rlx_call_kind kind : {RLX_ALLTOALLV, RLX_GATHERV, RLX_SCATTERV})
            for (uint64_t bytes = 1; bytes <= 1 << 30; bytes *= 32)
                ASSERT_EQ(choice(t, kind, bytes), choice(t, kind, 0));
}

TEST(Planner, ReducesInRankOrderInReproducibleMode)
{
    for (const char *forced : {"auto", "ring", "tree", "halving", "hierarchical"})
        for (const rlx_topology &t : jobs())
            for (const auto kind :
                 {RLX_ALLREDUCE, RLX_REDUCE, RLX_REDUCESCATTER, RLX_REDUCESCATTERV})
                for (uint64_t bytes = 1; bytes <= 1 << 30; bytes *= 32) {
                    const std::string name = choice(t, kind, bytes, forcing(forced, true));
                    const rlx_algorithm *a = rlx_algorithm_find(name.c_str());
                    ASSERT_TRUE(a->variants[rlx_calls[kind].collective].rank_order) << name;
                }
    EXPECT_EQ(choice(job(1, 8), RLX_BROADCAST, 64, forcing("ring", true)), "ring");
}

TEST(Planner, GoesFromLatencyToBandwidthAsMessagesGrow)
{
    for (const rlx_fabric fabric : fabrics) {
        SCOPED_TRACE(fabric);
        const std::string large = choice(job(1, 8, fabric), RLX_ALLREDUCE, 1 << 30);
        EXPECT_EQ(choice(job(1, 8, fabric), RLX_ALLREDUCE, 8), "oneshot");
        EXPECT_TRUE(large == "direct" || large == "ring") << large;

        const rlx_topology many = job(64, 8, fabric);
        for (const auto &[kind, small] : {std::pair{RLX_ALLREDUCE, "tree"},
                                          {RLX_BROADCAST, "tree"},
                                          {RLX_REDUCE, "tree"},
                                          {RLX_ALLGATHER, "halving"},
                                          {RLX_REDUCESCATTER, "halving"}}) {
            EXPECT_EQ(choice(many, kind, 4096), small) << rlx_calls[kind].function;
            const bool has_rails = rlx_algorithm_find("hierarchical")->variants[kind].describe;
            EXPECT_EQ(choice(many, kind, has_rails ? 16 * RLX_MIB : uint64_t{64} << 30),
                      has_rails ? "hierarchical" : "ring")
                << rlx_calls[kind].function;
        }
    }
}

// The algorithms that an all-reduce goes through as it grows from 8 bytes to 4 GiB.
std::string progression(const rlx_topology &t)
{
    std::string all, last;
    for (uint64_t bytes = 8; bytes <= uint64_t{4} << 30; bytes *= 2) {
        const std::string now = choice(t, RLX_ALLREDUCE, bytes);
        if (now != last)
            all += (all.empty() ? "" : " ") + now;
        last = now;
    }
    return all;
}

TEST(Planner, SuitsAnAllReduceToTheNodes)
{
    for (const rlx_fabric fabric : fabrics) {
        SCOPED_TRACE(fabric);
        const std::string eight = progression(job(8, 1, fabric));
        EXPECT_EQ(eight.substr(0, 4) + eight.substr(eight.size() - 5), "tree ring") << eight;
        EXPECT_EQ(choice(job(64, 1, fabric), RLX_ALLREDUCE, 64 * RLX_KIB), "tree");
        EXPECT_EQ(progression(job(16, 8, fabric)).substr(0, 17), "tree hierarchical");
        for (const rlx_layout *l : {even(2, 2), round_robin(4, 2), of_sizes({7, 8})})
            EXPECT_EQ(choice(job(l, fabric), RLX_ALLREDUCE, RLX_MIB), "hierarchical")
                << nodes_of(l);

        const rlx_topology pair = job(2, 1, fabric);
        EXPECT_EQ(choice(pair, RLX_ALLREDUCE, 16 * RLX_KIB), "oneshot");
        const std::string large = choice(pair, RLX_ALLREDUCE, 1 << 30);
        EXPECT_TRUE(large == "direct" || large == "ring") << large; // the same, with two ranks
    }
    // One rail would put a whole node's work on one rank.
    EXPECT_NE(choice(job(of_sizes({1, 64})), RLX_ALLREDUCE, 1 << 30), "hierarchical");
}

TEST(Planner, PricesHierarchicalOnlyWhereThereAreTwoLevels)
{
    const auto is_priced = [](const rlx_topology &t) {
        const rlx_settings settings = forcing("auto");
        rlxPlan_t plan = {};
        int index = 0;
        rlx_planner_choose(&t, &settings, RLX_ALLREDUCE, 1 << 20, &plan);
        while (rlx_algorithm_at(rlxCollAllReduce, index) != rlx_algorithm_find("hierarchical"))
            index++;
        return plan.microseconds[index] >= 0;
    };
    EXPECT_FALSE(is_priced(job(1, 8)));
    EXPECT_FALSE(is_priced(job(8, 1)));
    EXPECT_TRUE(is_priced(job(of_sizes({1, 2}))));
}

TEST(Planner, KnowsWhereSplitsByRankCrossBetweenNodes)
{
    const auto splits = [](const rlx_layout *l) {
        return rlx_splits_between_nodes(rlx_problem_make(l, 0));
    };
    EXPECT_EQ(splits(even(1, 12)), 0);
    EXPECT_EQ(splits(even(4, 8)), 2);
    EXPECT_EQ(splits(of_sizes({3, 2})), 1);
    EXPECT_EQ(splits(of_sizes({3, 13})), 2);
    EXPECT_EQ(splits(round_robin(24, 3)), 5);
}

// With a core for each rank the longest path counts, and on shared cores the work of all.
TEST(Planner, SavesWorkWhereNodesShareOneMachine)
{
    rlx_topology t = job(6, 1);
    EXPECT_EQ(choice(t, RLX_ALLREDUCE, 8), "oneshot");
    t.one_machine = true;
    t.crowding = 4;
    EXPECT_EQ(choice(t, RLX_ALLREDUCE, 8), "tree");
}

TEST(Planner, KeepsLargeMessagesOnTheCables)
{
    const auto load_of = [](const rlx_topology &t, rlx_call_kind kind) {
        const rlx_algorithm *a = rlx_algorithm_find(choice(t, kind, 16 * RLX_MIB).c_str());
        return a->variants[kind].load(rlx_problem_make(&t.layout, 16 * RLX_MIB));
    };
    for (const rlx_fabric fabric : fabrics) {
        for (const std::vector<int> &sizes :
             {std::vector{1, 1, 1, 1}, {2, 2, 2, 2}, {1, 2, 1, 3, 1}}) {
            const rlx_topology ring = job(cabled(sizes), fabric),
                               line = job(cabled(sizes, {true, 0.1, 3, 0.1}), fabric);
            SCOPED_TRACE(nodes_of(&ring.layout));
            for (int c = 0; c < RLX_COLLECTIVES; c++)
                EXPECT_GT(load_of(ring, static_cast<rlx_call_kind>(c)).cable_bytes, 0) << c;
            for (const rlx_call_kind kind : {RLX_ALLREDUCE, RLX_REDUCE, RLX_BROADCAST})
                EXPECT_TRUE(load_of(line, kind).in_line) << kind;
            EXPECT_EQ(choice(ring, RLX_ALLTOALLV, 16 * RLX_MIB), "direct");
        }
    }
}

TEST(Planner, SavesBytesOnASlowNetworkUnlessAFileHasItsRate)
{
    rlx_topology t = job(4, 1);
    const auto bandwidth = [&] { return rlx_cost_rates(&t).network.bandwidth; };
    EXPECT_EQ(choice(t, RLX_ALLREDUCE, 4 * RLX_KIB), "oneshot");
    t.layout.wiring.common = 0.01;
    EXPECT_NE(choice(t, RLX_ALLREDUCE, 4 * RLX_KIB), "oneshot");
    EXPECT_EQ(bandwidth(), 0.01);
    t.measured.network.bandwidth = 2;
    EXPECT_EQ(bandwidth(), 2);
}

TEST(Planner, HasAUseForEveryAlgorithm)
{
    for_each_variant([](rlx_call_kind kind, const rlx_algorithm &a) {
        std::set<std::string> chosen;
        for (const rlx_topology &t : jobs())
            for (uint64_t bytes = 8; t.layout.nranks > 1 && bytes <= uint64_t{8} << 30; bytes *= 4)
                chosen.insert(choice(t, kind, bytes));
        EXPECT_TRUE(chosen.count(a.name)) << a.name << " for " << rlx_calls[kind].function;
    });
}

TEST(Planner, ChoosesTheLowestOfEstimatesThatAreFiniteAndGrow)
{
    const rlx_settings settings = forcing("auto");
    for (const rlx_topology &t : jobs()) {
        for (int c = 0; c < RLX_COLLECTIVES; c++) {
            SCOPED_TRACE(std::string(rlx_collective_names[c]) + " on " +
                         std::to_string(t.layout.nranks));
            rlxPlan_t smaller = {}, plan = {};
            for (uint64_t bytes = 0; bytes <= uint64_t{1} << 40; bytes = bytes ? bytes * 4 : 1) {
                const int chosen =
                    rlx_planner_choose(&t, &settings, static_cast<rlx_call_kind>(c), bytes, &plan);
                ASSERT_GT(plan.microseconds[chosen], 0);
                for (int i = 0; i < plan.ncandidates; i++) {
                    const double time = plan.microseconds[i];
                    ASSERT_TRUE(std::isfinite(time));
                    ASSERT_TRUE(time == -1 || time >= plan.microseconds[chosen]);
                    ASSERT_TRUE(time == -1 || time >= smaller.microseconds[i]) << bytes;
                    ASSERT_TRUE(time == -1 || bytes < 1 << 30 || time > smaller.microseconds[i]);
                }
                smaller = plan;
            }
        }
    }
}

struct Planner {
    rlx_planner state = {};
    Planner(const rlx_topology &t, const rlx_settings &s) { rlx_planner_init(&state, &t, &s, 2); }
    Planner(const Planner &) = delete;
    ~Planner() { rlx_planner_free(&state); }
};

auto fields(const rlx_chunking &c)
{
    return std::tuple(c.total, c.stride, c.rounds, c.slot_bytes, c.packet_bytes, c.channels,
                      c.batch, c.zero_copy_flags, c.flags);
}

std::vector<uint32_t> contents(const rlx_schedule *s)
{
    std::vector<uint32_t> all(s->lane_start, s->lane_start + RLX_MAX_LANES + 1);
    for (unsigned i = 0; i < s->lane_start[RLX_MAX_LANES]; i++) {
        const rlx_step &one = rlx_schedule_steps(s)[i];
        const rlx_end *ends = rlx_step_ends(s, &one);
        all.insert(all.end(), {one.chunk, one.span, one.nsrc, one.raw, one.flags});
        all.insert(all.end(), ends, ends + one.nsrc + one.ndst);
    }
    return all;
}

TEST(Planner, CachedPlansEqualFreshOnes)
{
    const rlx_topology t = job(1, 5);
    const rlx_settings settings = forcing("auto");
    Planner warm(t, settings);
    std::mt19937 random(1);
    // More distinct calls than the cache holds, and few enough that many hit.
    for (int i = 0; i < 5000; i++) {
        const auto kind = static_cast<rlx_call_kind>(random() % RLX_CALL_KINDS);
        const bool rooted = rlx_calls[kind].only_root_sends || rlx_calls[kind].only_root_receives;
        const int root = rooted || rlx_is_p2p(kind) ? static_cast<int>(random() % 5) : 0;
        const uint64_t bytes = (uint64_t{1} << random() % 12 * 2) / 2 * 5;
        Planner cold(t, settings);
        const rlx_plan *cached;
        rlx_plan fresh;
        ASSERT_EQ(rlx_planner_get(&warm.state, kind, root, bytes, &cached), rlxSuccess);
        ASSERT_EQ(rlx_planner_fill(&cold.state, kind, root, bytes, &fresh), rlxSuccess);
        ASSERT_TRUE(fields(cached->chunking) == fields(fresh.chunking));
        ASSERT_EQ(cached->schedule->bytes, fresh.schedule->bytes);
        ASSERT_TRUE(contents(cached->schedule) == contents(fresh.schedule));
    }
}

using Range = std::pair<uint64_t, uint64_t>; // start and size

// Walks every channel of every lane, and gives each step's slices.
void walk(const rlx_schedule *s, const rlx_chunking &chunking, const rlx_geometry &g,
          const rlx_block *blocks, std::vector<std::vector<Range>> &slices)
{
    slices.resize(s->lane_start[RLX_MAX_LANES]);
    for (unsigned lane = 0; lane < s->nlanes; lane++) {
        for (unsigned channel = 0; channel < chunking.channels; channel++) {
            rlx_cursor at = rlx_walk_start(s, lane);
            rlx_slice slice = {};
            while (rlx_walk_seek(&at, s, lane, &chunking, blocks, channel, &slice) ==
                   RLX_WALK_MOVE) {
                const uint64_t start =
                    chunking.flags & RLX_CHUNKING_RECV_HAS_ALL ? slice.recv_at : slice.send_at;
                ASSERT_LE(slice.bytes,
                          slice.packets ? g.packet_bytes : g.slot_bytes[s->link_class]);
                ASSERT_LT(at.sub, g.depth / 2);
                slices[at.step].emplace_back(start, slice.bytes);
                rlx_walk_advance(&at, RLX_WALK_MOVE, &slice);
            }
        }
    }
}

void expect_tiling(std::vector<Range> &slices, Range chunk)
{
    // An empty chunk still sends one header, which is how ranks compare their calls.
    ASSERT_TRUE(chunk.second || slices.size() == 1);
    std::sort(slices.begin(), slices.end());
    uint64_t next = chunk.first;
    for (const Range &slice : slices) {
        ASSERT_EQ(slice.first, next);
        ASSERT_EQ((slice.first - chunk.first) % 64, 0U) << "a slice would split an element";
        ASSERT_TRUE(slice.second || !chunk.second);
        next += slice.second;
    }
    ASSERT_EQ(next, chunk.first + chunk.second);
}

std::vector<uint64_t> sizes_around_boundaries(const rlx_geometry &g, uint32_t slot)
{
    const uint64_t packets = g.packet_bytes, channels = g.channels;
    std::vector<uint64_t> sizes = {0};
    for (const uint64_t edge : {uint64_t{256}, packets / 2, packets, 2 * packets, uint64_t{slot},
                                uint64_t{slot} * g.depth + 1000})
        for (const uint64_t size : {edge, edge * channels})
            if (size)
                sizes.insert(sizes.end(), {size - 1, size, size + 1, size / 3 * 2});
    return sizes;
}

std::vector<rlx_geometry> geometries(int n)
{
    std::vector<rlx_geometry> all = {host_geometry(even(1, n), 1),
                                     host_geometry(even(1, n), host_budget)};
    for (const size_t budget : {size_t{1}, RLX_MIB, 5 * RLX_MIB, device_budget, 1024 * RLX_MIB})
        for (const int channels : {1, 3, 16, 64})
            all.push_back(device_geometry(even(1, n), budget, channels));
    return all;
}

void check_walk(rlx_call_kind kind, const rlx_schedule *s, const rlx_geometry &g, uint64_t total)
{
    const rlx_chunking chunking = rlx_chunking_make(kind, s, &g, total, 0);
    std::vector<std::vector<Range>> slices;
    ASSERT_GE(chunking.stride * s->nchunks, total);
    walk(s, chunking, g, nullptr, slices);
    for (size_t i = 0; i < slices.size(); i++) {
        const rlx_step &one = rlx_schedule_steps(s)[i];
        const uint64_t start = std::min(total, one.chunk * chunking.stride),
                       end = std::min(total, (one.chunk + one.span) * chunking.stride);
        expect_tiling(slices[i], {start, end - start});
    }
}

Schedule schedule_of(const rlx_algorithm &a, rlx_call_kind kind, int n)
{
    rlx_schedule *s = nullptr;
    EXPECT_EQ(rlx_algorithm_build(&a, rlx_calls[kind].collective, {0, n, 0, even(1, n)}, &s),
              rlxSuccess);
    return {s, free};
}

TEST(Walk, SlicesTileEachChunkOnceAndFitTheirSlots)
{
    constexpr int n = 3;
    for_each_variant([](rlx_call_kind kind, const rlx_algorithm &a) {
        const auto s = schedule_of(a, kind, n);
        const bool is_message = rlx_calls[kind].send == RLX_HOLDS_MESSAGE;
        for (const rlx_geometry &g : geometries(n)) {
            for (const uint64_t size : sizes_around_boundaries(g, g.slot_bytes[s->link_class])) {
                for (const uint64_t total : {size * s->nchunks, is_message ? size : size / n * n}) {
                    if (a.variants[kind].whole && total > g.slot_bytes[RLX_LINK_MAIN])
                        continue;
                    check_walk(kind, s.get(), g, total);
                    ASSERT_FALSE(testing::Test::HasFailure())
                        << a.name << ", " << rlx_calls[kind].function << ", " << total << " bytes, "
                        << g.channels << " channels, slots of " << g.slot_bytes[s->link_class];
                }
            }
        }
    });
}

TEST(Walk, SlicesTileBlocksOfDifferentSizes)
{
    constexpr int n = 5;
    const auto s = schedule_of(*rlx_algorithm_find("ring"), RLX_ALLGATHERV, n);
    std::mt19937 random(2);
    for (const rlx_geometry &g : geometries(n)) {
        const auto sizes = sizes_around_boundaries(g, g.slot_bytes[RLX_LINK_MAIN]);
        for (int round = 0; round < 50; round++) {
            rlx_block blocks[n];
            uint64_t total = 0, largest = 0;
            for (rlx_block &block : blocks) {
                const uint64_t bytes = sizes[random() % sizes.size()];
                block = {0, bytes, total, bytes};
                total += bytes;
                largest = std::max(largest, bytes);
            }
            std::vector<std::vector<Range>> slices;
            walk(s.get(), rlx_chunking_make(RLX_ALLGATHERV, s.get(), &g, total, largest), g, blocks,
                 slices);
            for (size_t i = 0; i < slices.size(); i++) {
                const rlx_block &block = blocks[rlx_schedule_steps(s.get())[i].chunk];
                expect_tiling(slices[i], {block.recv_at, block.recv_bytes});
            }
            ASSERT_FALSE(HasFailure()) << g.channels << " channels, round " << round;
        }
    }
}

// What one rank holds for its incoming links: each slot has a header line, packets and bulk.
uint64_t footprint(const rlx_geometry &g, int n)
{
    uint64_t bytes = 0;
    for (const uint32_t slot : g.slot_bytes)
        bytes += RLX_LINE + 2 * g.packet_bytes + slot;
    return bytes * g.depth * g.channels * (n - 1);
}

TEST(Geometry, FitsItsBudget)
{
    for (int n = 2; n <= 8; n++) {
        for (size_t budget = RLX_MIB / 4; budget <= 1024 * RLX_MIB; budget += budget / 7) {
            ASSERT_LE(footprint(host_geometry(even(1, n), budget), n), budget) << n << " ranks";
            for (const int channels : {1, 3, 16, 64}) {
                // Below what the smallest slots take, the budget is exceeded by design.
                const uint64_t least = footprint(device_geometry(even(1, n), 1, channels), n);
                ASSERT_LE(footprint(device_geometry(even(1, n), budget, channels), n),
                          std::max<uint64_t>(budget, least))
                    << n << " ranks, " << channels << " channels";
            }
        }
        EXPECT_LE(footprint(device_geometry(even(1, n), device_budget, 64), n), device_budget);
    }
}

// A schedule that uses main and twin links limits its slices to the twin's size.
TEST(Geometry, HasNoMainSlotSmallerThanATwin)
{
    for (int n = 1; n <= 256; n++)
        for (const rlx_geometry &g : geometries(n))
            ASSERT_LE(g.slot_bytes[RLX_LINK_TWIN], g.slot_bytes[RLX_LINK_MAIN]);
}

} // namespace
