/* Captures and replays calls on all of a world's ranks. */
#ifndef RLX_TESTS_HOST_GPU_GRAPHS_H
#define RLX_TESTS_HOST_GPU_GRAPHS_H

#include "support/call.h"

namespace rlxtest {

/* What each rank's stream gets from `body`, as a graph for each. */
class Graphs {
public:
    Graphs(World &world, const std::function<void()> &body)
        : world_(world), execs_(world.shape.fused ? 1 : world.ranks.size())
    {
        for (size_t i = 0; i < execs_.size(); i++) {
            use(world.ranks[i]);
            ASSERT_OK(cuStreamBeginCapture(world.ranks[i].stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
        }
        body();
        std::vector<CUgraph> graphs(execs_.size());
        for (size_t i = 0; i < execs_.size(); i++)
            ASSERT_OK(cuStreamEndCapture(world.ranks[i].stream, &graphs[i]));
        for (size_t i = 0; i < execs_.size(); i++) {
            use(world.ranks[i]);
            ASSERT_OK(cuGraphInstantiate(&execs_[i], graphs[i], 0));
            ASSERT_OK(cuGraphDestroy(graphs[i]));
        }
    }
    ~Graphs()
    {
        for (CUgraphExec exec : execs_)
            cuGraphExecDestroy(exec);
    }
    Graphs(const Graphs &) = delete;
    Graphs &operator=(const Graphs &) = delete;

    void launch(const Rank &rank, rlxStream_t stream) const
    {
        use(rank);
        ASSERT_OK(cuGraphLaunch(execs_[rank.rank - world_.ranks[0].rank], stream));
    }
    void launch() const
    {
        for (size_t i = 0; i < execs_.size(); i++)
            launch(world_.ranks[i], world_.ranks[i].stream);
    }

private:
    World &world_;
    std::vector<CUgraphExec> execs_;
};

inline void post_all(World &world, const Call &call)
{
    world.grouped([&](Rank &r) { call.post(r); });
}

} // namespace rlxtest

#endif
