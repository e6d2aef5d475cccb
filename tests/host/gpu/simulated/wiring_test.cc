/* Rings, trees and kernels on described machines. */
#include "host/gpu/buffers.h"

#include <set>

namespace rlxtest {
namespace {

/* Rank r has the GPU that is r-th in the list. Bridges join GPUs 2k and 2k + 1, so ranks r and r
 * + 4. */
#define SHUFFLED "CUDA_VISIBLE_DEVICES=0,2,4,6,1,3,5,7 "
RUN_IN("Wiring.Switched*", env::simulated("switched", SHUFFLED));
RUN_IN("Wiring.Bridged*", env::simulated("bridges", SHUFFLED "SIMGPU_NVLINK=bridges"),
       env::simulated("only-bridges", SHUFFLED "SIMGPU_PEER=pairs"));
RUN_IN("Wiring.Pcie*", env::simulated("pcie", SHUFFLED "SIMGPU_NVLINK=none"));
RUN_IN("Wiring.NoPeer*", env::no_peers);
RUN_IN("Wiring.Unknown*", env::simulated("no-nvml", "SIMGPU_NVLINK=unknown"));

using Pairs = std::set<std::pair<int, int>>;

Pairs pairs_that_talk(const char *algorithm, const char *nodes = "")
{
    Shape shape(8, Side::device);
    shape.config.algo = algorithm;
    shape.config.net = "tcp";
    shape.nodes = nodes;
    World world(shape);
    Pairs pairs;
    check(world, {{Kind::allreduce, 4000, rlxInt32}});
    for (const Rank &r : world.ranks) {
        for (int peer = 0; peer < 8; peer++) {
            rlxTraffic_t t = {};
            t.size = sizeof t;
            ASSERT_OK(rlxCommGetTraffic(r.comm, peer, rlxMemDevice, &t));
            if (t.bytesSent)
                pairs.insert(std::minmax(r.rank, peer));
        }
    }
    return pairs;
}

size_t count_bridges(const Pairs &pairs)
{
    return std::count_if(pairs.begin(), pairs.end(),
                         [](const auto &pair) { return pair.second == pair.first + 4; });
}

/* The slowest link, then what runs an all-reduce of 1 KiB and one of 256 MiB. */
std::string choices(int nranks)
{
    Shape shape(nranks, Side::device);
    shape.default_links = true;
    const World world(shape);
    std::string text = paths_of(world.ranks[0]).slowestLink;
    for (const size_t bytes : {1 << 10, 256 << 20}) {
        const char *kernel;
        rlxPlan_t plan = {};
        plan.size = sizeof plan;
        rlxComm_t comm = world.ranks[0].comm;
        ASSERT_OK(
            rlxCommGetKernelName(comm, rlxCollAllReduce, bytes, rlxFloat, rlxSum, 0, &kernel));
        ASSERT_OK(rlxCommGetPlan(comm, rlxCollAllReduce, bytes, rlxMemDevice, &plan));
        text += std::string(", ") + (strcmp(kernel, "interpreter") ? kernel : plan.algorithm);
    }
    return text;
}

TEST(Wiring, SwitchedGpusKeepTheirOrderAndAllTalkAtOnce)
{
    EXPECT_EQ(count_bridges(pairs_that_talk("ring")), 0U);
    EXPECT_EQ(choices(8), "NVLink, one-shot, pipelined");
}

TEST(Wiring, BridgedPairsAreNeighboursInRingsAndTrees)
{
    EXPECT_EQ(pairs_that_talk("ring").size(), 8U);
    EXPECT_EQ(count_bridges(pairs_that_talk("ring")), 4U);
    EXPECT_EQ(count_bridges(pairs_that_talk("ring", "0011")), 4U);
    EXPECT_EQ(count_bridges(pairs_that_talk("tree")), 4U);
    EXPECT_EQ(choices(8),
              getenv("SIMGPU_PEER") ? "host memory, oneshot, direct" : "PCIe, one-shot, ring");
}

TEST(Wiring, PcieCarriesLargeCallsRoundARingUnlessThereAreTwoGpus)
{
    EXPECT_EQ(choices(4), "PCIe, one-shot, ring");
    EXPECT_EQ(choices(2), "PCIe, one-shot, pipelined");
}

TEST(Wiring, NoPeerAccessMeansNoDedicatedKernel)
{
    EXPECT_EQ(choices(4), "host memory, oneshot, direct");
}

TEST(Wiring, UnknownLinksCountAsFastOnes) { EXPECT_EQ(choices(4), "unknown, one-shot, pipelined"); }

} // namespace
} // namespace rlxtest
