// Counts what the planner's choices cost on nodes with many cores, and prints the counts.
#include "algos/layouts.h"

#include <algorithm>
#include <cstdio>
#include <set>

extern "C" {
#include "algos/plan/planner.h"
#include "algos/schedule/chunking.h"
#include "algos/schedule/geometry.h"
}

namespace {

// Cache lines that one call moves, counting a slot's header as one, and a rank's most flags.
struct LineCounts {
    std::string algorithm;
    double between_cores = 0, between_caches = 0, between_sockets = 0;
    size_t flags = 0;
};

LineCounts count_lines(const rlx_layout *l, rlx_call_kind kind, uint64_t bytes)
{
    rlx_settings settings = {};
    settings.host_bytes = 16 * RLX_MIB;
    snprintf(settings.algo, sizeof settings.algo, "auto");
    rlx_topology topology = {};
    topology.layout = *l;
    topology.crowding = 1;
    topology.geometry = rlx_geometry_host(l, &settings);
    const rlxCollective_t collective = rlx_calls[kind].collective;
    const rlx_algorithm *algorithm = rlx_algorithm_at(
        collective, rlx_planner_choose(&topology, &settings, kind, bytes, nullptr));

    LineCounts counts{algorithm->name};
    const Schedules schedules = build(algorithm, collective, l, 0);
    for (int rank = 0; rank < l->nranks; rank++) {
        const rlx_schedule *s = schedules[rank].get();
        const rlx_chunking chunking = rlx_chunking_make(kind, s, &topology.geometry, bytes, 0);
        std::set<rlx_end> polled;
        for (unsigned lane = 0; lane < s->nlanes; lane++) {
            rlx_slice slice;
            for (rlx_cursor at = rlx_walk_start(s, lane);
                 rlx_walk_seek(&at, s, lane, &chunking, nullptr, 0, &slice) == RLX_WALK_MOVE;
                 rlx_walk_advance(&at, RLX_WALK_MOVE, &slice)) {
                const rlx_step *one = &rlx_schedule_steps(s)[at.step];
                const double lines = 1 + (slice.bytes > 32 ? rlx_div_up(slice.bytes, 64) : 0);
                for (const rlx_end *end = rlx_step_ends(s, one), *last = end + one->nsrc;
                     end < last; end++) {
                    if (!rlx_end_is_link(*end))
                        continue;
                    const int *own = l->domains[rank], *theirs = l->domains[rlx_end_peer(*end)];
                    polled.insert(*end);
                    counts.between_cores += lines;
                    counts.between_caches += own[0] != theirs[0] ? lines : 0;
                    counts.between_sockets += own[1] != theirs[1] ? lines : 0;
                }
            }
        }
        counts.flags = std::max(counts.flags, polled.size());
    }
    return counts;
}

// Among g groups, a message crosses g - 1 times to be reduced or to reach all, and an all-reduce
// does both. An all-gather's blocks each do the second.
TEST(LargeNodes, FewLinesCrossBetweenCachesAndSockets)
{
    const struct {
        int ranks, per_cache, per_socket;
    } nodes[] = {{16, 8, 16}, {64, 8, 32}, {96, 48, 48}, {128, 8, 64}};
    printf("ranks caches sockets call bytes algorithm: lines between cores, caches and sockets, "
           "over the least possible; flags\n");
    for (const auto &node : nodes) {
        const rlx_layout *l = large_node(node.ranks, node.per_cache, node.per_socket);
        const int caches = node.ranks / node.per_cache, sockets = node.ranks / node.per_socket;
        for (const rlx_call_kind kind : {RLX_ALLREDUCE, RLX_BROADCAST, RLX_REDUCE, RLX_ALLGATHER}) {
            for (const uint64_t bytes : {size_t{8}, 48 * RLX_KIB, 12 * RLX_MIB}) {
                if (kind == RLX_ALLGATHER && bytes == 8)
                    continue;
                const LineCounts c = count_lines(l, kind, bytes);
                const double each = (kind == RLX_ALLREDUCE ? 2.0 : 1.0) * rlx_div_up(bytes, 64);
                const double cores = c.between_cores / each / (node.ranks - 1),
                             far = c.between_caches / each / (caches - 1),
                             farthest = c.between_sockets / each / std::max(1, sockets - 1);
                printf("%3d %2d %d %-13s %8zu %-10s: %.2f %.2f %.2f; %zu\n", node.ranks, caches,
                       sockets, rlx_calls[kind].function, bytes, c.algorithm.c_str(), cores, far,
                       farthest, c.flags);
                const bool is_in_levels = c.algorithm == "leaders" || c.algorithm == "multilevel";
                EXPECT_TRUE(is_in_levels || bytes == 48 * RLX_KIB ||
                            (bytes > 8 && kind != RLX_ALLREDUCE && kind != RLX_ALLGATHER));
                EXPECT_LE(cores, 1.2);
                EXPECT_LE(std::max(far, farthest), is_in_levels ? 1.2 : 3.6);
                EXPECT_LE(c.flags, 15U);
            }
        }
    }
}

} // namespace
