// The checker on the dedicated kernels' protocols, and the planner's choice of those kernels.
#include "algos/layouts.h"

#include <random>

extern "C" {
#include "algos/check/dedicated_checker.h"
#include "algos/plan/planner.h"
#include "algos/schedule/geometry.h"
#include "base/error.h"
#include "base/log.h"
}

namespace {

// Runs 40 random calls, and returns the first fault or "".
std::string check_series(int n, uint64_t seed, rlx_flaw flaw)
{
    constexpr uint64_t cell = RLX_CHECKED_CELL;
    std::mt19937_64 random(seed);
    const rlx_geometry geometry = {
        {1024, 1024, 1024}, 0, 2, static_cast<uint32_t>(1 + seed % 3), 1024, 1024, 1536, false};
    std::vector<rlx_checked_call> calls;
    while (calls.size() < 40) {
        const rlx_call_kind kinds[] = {RLX_ALLREDUCE, RLX_ALLREDUCE, RLX_REDUCESCATTER,
                                       RLX_ALLGATHER};
        const uint64_t form = random() % 5, cells = random() % (random() % 2 ? 20 : 500);
        rlx_chunking chunking = {
            n * cell, cell, 1, cell, 0, RLX_KERNEL_INTERPRETER, 1, 1, 0, RLX_CHUNKING_RECV_HAS_ALL};
        if (form < 4)
            chunking = rlx_dedicated_chunking(
                form ? RLX_KERNEL_TWO_SHOT : RLX_KERNEL_ONE_SHOT, kinds[form], &geometry, n,
                (form ? n * cells + (form == 1) * (random() % n) : cells) * cell);
        if (chunking.channels)
            calls.push_back({chunking, random() % 2 ? ~0U : static_cast<unsigned>(random()),
                             random() % 2 == 0});
    }
    const rlxResult_t result =
        rlx_check_dedicated(&geometry, n, calls.data(), calls.size(), seed, flaw);
    return result == rlxSuccess ? "" : rlx_error_last();
}

TEST(Dedicated, AnySeriesOfCallsPassesTheChecker)
{
    for (int n = 2; n <= RLX_MAX_CLIQUE; n++)
        for (uint64_t seed = 0; seed < 12; seed++)
            ASSERT_EQ(check_series(n, seed, RLX_FLAW_NONE), "") << n << " ranks, seed " << seed;
}

TEST(Dedicated, TheCheckerNoticesEachBrokenRule)
{
    for (int flaw = 1; flaw < RLX_FLAWS; flaw++) {
        std::string fault;
        for (uint64_t seed = 0; seed < 50 && fault.empty(); seed++)
            fault = check_series(3, seed, static_cast<rlx_flaw>(flaw));
        const char *wanted = flaw <= RLX_FLAW_ONE_HEADER ? "deadlock" : "rank ";
        EXPECT_NE(fault.find(wanted), std::string::npos) << "flaw " << flaw << ": " << fault;
    }
}

std::string kernel_for(const rlx_layout *layout, rlx_call_kind kind, uint64_t bytes)
{
    rlx_settings settings;
    EXPECT_EQ(rlx_settings_load(&settings), rlxSuccess);
    rlx_topology topology = {};
    topology.layout = *layout;
    topology.crowding = 1;
    topology.fabric = RLX_FABRIC_GPU_PEER;
    topology.geometry = rlx_geometry_device(layout, &settings, settings.max_ctas);
    const int chosen = rlx_planner_choose(&topology, &settings, kind, bytes, nullptr);
    return rlx_kernel_names[rlx_planner_dedicate(&topology, kind, chosen, bytes).kernel];
}

TEST(Dedicated, ThePlannerChoosesThemAtEverySizeInAClique)
{
    for (int n = 2; n <= RLX_MAX_CLIQUE; n++)
        for (const rlx_call_kind kind : {RLX_ALLREDUCE, RLX_REDUCESCATTER, RLX_ALLGATHER})
            for (uint64_t bytes = 4 * n; bytes < 1ULL << 36; bytes *= 2)
                EXPECT_NE(kernel_for(even(1, n), kind, bytes), "interpreter")
                    << n << " ranks, kind " << kind << ", " << bytes << " bytes";
    EXPECT_EQ(kernel_for(even(1, 8), RLX_ALLREDUCE, 32 << 10), "one-shot");
    EXPECT_EQ(kernel_for(even(1, 8), RLX_ALLREDUCE, 64 << 10), "two-shot");
    EXPECT_EQ(kernel_for(even(1, 8), RLX_ALLREDUCE, 896 << 10), "two-shot");
    EXPECT_EQ(kernel_for(even(1, 8), RLX_ALLREDUCE, 2 << 20), "pipelined");
    for (const rlx_layout *layout : {even(1, 1), even(1, 9), even(2, 4)})
        EXPECT_EQ(kernel_for(layout, RLX_ALLREDUCE, 1024), "interpreter");
    EXPECT_EQ(kernel_for(even(1, 8), RLX_ALLGATHERV, 1024), "interpreter");
}

} // namespace
