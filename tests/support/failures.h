#ifndef RLX_TESTS_SUPPORT_FAILURES_H
#define RLX_TESTS_SUPPORT_FAILURES_H

#include "support/world.h"

#include <chrono>
#include <thread>
#include <utility>

namespace rlxtest {

using Ranks = std::vector<int>;

inline void nap(double seconds)
{
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

/* Far sooner than the timeouts and heartbeats that would also make it true. */
inline bool soon(const std::function<bool()> &condition)
{
    for (int i = 0; i < 5000 && !condition(); i++)
        nap(0.002);
    return condition();
}

inline rlxResult_t async_error(rlxComm_t comm)
{
    rlxResult_t error = rlxInternalError;
    ASSERT_OK(rlxCommGetAsyncError(comm, &error));
    return error;
}

inline rlxResult_t await_error(rlxComm_t comm)
{
    soon([&] { return async_error(comm) != rlxSuccess; });
    return async_error(comm);
}

/* A call's result, once its stream has passed it. */
inline rlxResult_t finish(const Rank &r, rlxResult_t posted)
{
    sync(r, r.stream);
    return posted != rlxSuccess || r.stream == RLX_STREAM_HOST ? posted : async_error(r.comm);
}

inline rlxResult_t sum(const Rank &r, size_t count)
{
    return rlxAllReduce(r.memory, r.memory, count, rlxInt, rlxSum, r.comm, r.stream);
}

inline rlxResult_t destroy(Rank &r) { return rlxCommDestroy(std::exchange(r.comm, nullptr)); }

inline rlxErrorDetails_t details(rlxComm_t comm = nullptr)
{
    rlxErrorDetails_t d = {};
    d.size = sizeof d;
    ASSERT_OK(rlxGetLastErrorDetails(comm, &d));
    return d;
}

inline testing::AssertionResult has_values(rlxQuantity_t quantity, uint64_t expected,
                                           uint64_t actual)
{
    const rlxErrorDetails_t d = details();
    if (d.quantity == quantity && d.expected == expected && d.actual == actual && !d.status)
        return testing::AssertionSuccess();
    return testing::AssertionFailure()
           << "quantity " << d.quantity << ": expected " << d.expected << ", actual " << d.actual;
}

inline Ranks lost(rlxComm_t comm)
{
    Ranks ranks(64);
    int count = -1;
    ASSERT_OK(rlxCommGetLostRanks(comm, ranks.data(), 64, &count));
    ranks.resize(count);
    return ranks;
}

inline rlxResult_t shrink(rlxComm_t comm, const Ranks &excluded, rlxComm_t *smaller,
                          int flags = RLX_SHRINK_DEFAULT)
{
    return rlxCommShrink(comm, excluded.data(), static_cast<int>(excluded.size()), smaller, nullptr,
                         flags);
}

/* Collective. That `comm` has just the ranks `old`, in that order; then it is destroyed. */
inline void expect_members(rlxComm_t comm, int me, const Ranks &old)
{
    int count = 0;
    ASSERT_OK(rlxCommCount(comm, &count));
    Ranks got(count);
    ASSERT_OK(rlxAllGather(&me, got.data(), 1, rlxInt, comm, RLX_STREAM_HOST));
    EXPECT_EQ(got, old);
    ASSERT_OK(rlxCommDestroy(comm));
}

/* One node or several, on either side. */
struct Place {
    Side side;
    const char *nodes;

    Shape shape(int nranks) const
    {
        Shape s(nranks, side);
        s.nodes = nodes;
        s.memory = 1 << 20;
        s.config.net = "tcp";
        return s;
    }
};

inline std::vector<Place> places()
{
    std::vector<Place> all = {{Side::host, "0"}, {Side::host, "0123"}};
    if (sides().size() > 1)
        all.push_back({Side::device, "001"});
    return all;
}

inline std::string place_name(const testing::TestParamInfo<Place> &info)
{
    return (info.param.side == Side::host ? "host_" : "device_") + std::string(info.param.nodes);
}

} // namespace rlxtest

#endif
