// Layouts for the tests, and schedules built on them.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <map>
#include <memory>
#include <string>
#include <vector>

extern "C" {
#include "algos/coll/algorithm.h"
}

// The layout in which rank r is on node `nodes[r]`. It lasts as long as the program.
inline const rlx_layout *placed(const std::vector<uint64_t> &nodes)
{
    static std::vector<std::shared_ptr<rlx_layout>> kept;
    kept.emplace_back(new rlx_layout, [](rlx_layout *layout) {
        rlx_layout_free(layout);
        delete layout;
    });
    EXPECT_EQ(rlx_layout_make(kept.back().get(), static_cast<int>(nodes.size()), nodes.data()),
              rlxSuccess);
    return kept.back().get();
}

inline const rlx_layout *of_sizes(const std::vector<int> &sizes)
{
    std::vector<uint64_t> nodes;
    for (size_t node = 0; node < sizes.size(); node++)
        nodes.insert(nodes.end(), sizes[node], node);
    return placed(nodes);
}

inline const rlx_layout *even(int nodes, int per_node)
{
    static std::map<std::pair<int, int>, const rlx_layout *> known;
    const rlx_layout *&layout = known[{nodes, per_node}];
    if (!layout)
        layout = of_sizes(std::vector<int>(nodes, per_node));
    return layout;
}

inline const rlx_layout *round_robin(int nranks, int nnodes)
{
    std::vector<uint64_t> nodes(nranks);
    for (int rank = 0; rank < nranks; rank++)
        nodes[rank] = rank % nnodes;
    return placed(nodes);
}

// One node, with so many ranks to a last-level cache and to a socket.
inline const rlx_layout *large_node(int nranks, int per_cache, int per_socket)
{
    auto *layout = const_cast<rlx_layout *>(of_sizes({nranks}));
    const auto domains = std::make_unique<rlx_domains[]>(nranks);
    for (int rank = 0; rank < nranks; rank++) {
        domains[rank][0] = rank / per_cache;
        domains[rank][1] = rank / per_socket;
    }
    rlx_layout_set_domains(layout, domains.get());
    return layout;
}

// Nodes of these sizes, cabled in a ring that takes the even ones first. Rates are in GB/s.
inline const rlx_layout *cabled(const std::vector<int> &sizes,
                                rlx_wiring wiring = {true, 0.1, 3, 3})
{
    auto *layout = const_cast<rlx_layout *>(of_sizes(sizes));
    std::vector<int> nodes;
    for (int first = 0; first < 2; first++)
        for (int node = first; node < layout->nodes; node += 2)
            nodes.push_back(node);
    EXPECT_EQ(rlx_layout_renumber(layout, nodes.data()), rlxSuccess);
    layout->wiring = wiring;
    return layout;
}

inline std::string nodes_of(const rlx_layout *layout)
{
    std::string text = "ranks on nodes";
    for (int rank = 0; rank < layout->nranks; rank++)
        text += " " + std::to_string(layout->node_of[rank]);
    return text;
}

using Schedule = std::unique_ptr<rlx_schedule, decltype(&free)>;
using Schedules = std::vector<Schedule>;

inline Schedules build(const rlx_algorithm *algorithm, rlxCollective_t collective,
                       const rlx_layout *layout, int root)
{
    Schedules all;
    for (int me = 0; me < layout->nranks; me++) {
        rlx_schedule *s = nullptr;
        EXPECT_EQ(
            rlx_algorithm_build(algorithm, collective, {me, layout->nranks, root, layout}, &s),
            rlxSuccess);
        all.emplace_back(s, free);
    }
    return all;
}
