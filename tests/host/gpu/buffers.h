/* Device memory as programs allocate it, in place of a world's own. */
#ifndef RLX_TESTS_HOST_GPU_BUFFERS_H
#define RLX_TESTS_HOST_GPU_BUFFERS_H

#include "host/gpu/kernels.h"
#include "support/failures.h"

#ifdef RLXTEST_SIMULATED
#include <simgpu.h>
#endif

namespace rlxtest {

/* Segments are PyTorch's expandable ones, with a descriptor, a fabric handle, or no way to share.
 */
enum class Allocator { malloc, rlx, segments, fabric_segments, private_segments, pool, managed };

/* While it lives, the rank's calls use it. Their buffers straddle the end of its first page. */
class Buffer {
public:
    static constexpr size_t page = 2 << 20, bytes = 2 * page;

    Buffer(Rank &rank, Allocator allocator)
        : rank_(rank), allocator_(allocator), original_(rank.memory)
    {
        use(rank);
        if (is_segments())
            ASSERT_OK(cuMemAddressReserve(&at_, 2 * bytes, 0, 0, 0));
        allocate();
        rank.memory = data() + page - (32 << 10);
        rank.used = 0;
    }

    ~Buffer()
    {
        catching(rank_.rank, [&] {
            deregister();
            release();
            if (is_segments())
                ASSERT_OK(cuMemAddressFree(at_, 2 * bytes));
        });
        rank_.memory = original_;
    }

    Buffer(const Buffer &) = delete;
    Buffer &operator=(const Buffer &) = delete;

    char *data() const { return reinterpret_cast<char *>(at_); }

    void register_it() { ASSERT_OK(rlxCommRegister(rank_.comm, data(), bytes, &handle_)); }

    void deregister()
    {
        if (handle_)
            ASSERT_OK(rlxCommDeregister(rank_.comm, std::exchange(handle_, nullptr)));
    }

    /* Frees the memory, and gets other memory at its address. Peers keep theirs meanwhile. */
    void replace()
    {
        const CUdeviceptr before = at_;
        release();
        allocate();
        if (at_ != before)
            throw std::runtime_error("the driver has not given the address out again");
    }

private:
    Rank &rank_;
    const Allocator allocator_;
    char *const original_;
    CUdeviceptr at_ = 0;
    void *handle_ = nullptr;

    bool is_segments() const
    {
        return allocator_ >= Allocator::segments && allocator_ <= Allocator::private_segments;
    }

    void map_segments() const
    {
        CUmemAllocationProp properties = {};
        properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, rank_.device};
        properties.requestedHandleTypes =
            static_cast<CUmemAllocationHandleType>(allocator_ == Allocator::segments          ? 1
                                                   : allocator_ == Allocator::fabric_segments ? 8
                                                                                              : 0);
        for (size_t offset = 0; offset < bytes; offset += page) {
            CUmemGenericAllocationHandle handle;
            ASSERT_OK(cuMemCreate(&handle, page, &properties, 0));
            ASSERT_OK(cuMemMap(at_ + offset, page, 0, handle, 0));
            ASSERT_OK(cuMemRelease(handle));
        }
        const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        ASSERT_OK(cuMemSetAccess(at_, bytes, &access, 1));
    }

    void allocate()
    {
        if (is_segments())
            map_segments();
        else if (allocator_ == Allocator::rlx)
            ASSERT_OK(rlxMemAlloc(reinterpret_cast<void **>(&at_), bytes));
        else if (allocator_ == Allocator::pool)
            ASSERT_OK(cuMemAllocAsync(&at_, bytes, rank_.stream));
        else if (allocator_ == Allocator::managed)
            ASSERT_OK(cuMemAllocManaged(&at_, bytes, CU_MEM_ATTACH_GLOBAL));
        else
            ASSERT_OK(cuMemAlloc(&at_, bytes));
    }

    void release() const
    {
        sync(rank_, rank_.stream);
        for (size_t offset = 0; is_segments() && offset < bytes; offset += page)
            ASSERT_OK(cuMemUnmap(at_ + offset, page));
        if (allocator_ == Allocator::rlx)
            ASSERT_OK(rlxMemFree(data()));
        else if (!is_segments())
            ASSERT_OK(cuMemFree(at_));
    }
};

inline void meet(World &world)
{
    world.grouped([](Rank &r) { ASSERT_OK(rlxBarrier(r.comm, RLX_STREAM_HOST)); });
}

inline rlxGpuPaths_t paths_of(const Rank &r)
{
    rlxGpuPaths_t found = {};
    found.size = sizeof found;
    ASSERT_OK(rlxCommGetGpuPaths(r.comm, &found));
    return found;
}

inline testing::AssertionResult says(const char *text, const char *words)
{
    if (text && strstr(text, words))
        return testing::AssertionSuccess();
    return testing::AssertionFailure() << "no \"" << words << "\" in: " << (text ? text : "NULL");
}

#ifdef RLXTEST_SIMULATED
/* What `body` and the kernels that it launches add to a counter. */
inline size_t added_to(simgpuCounter counter, World &world, const std::function<void()> &body)
{
    world.sync();
    const auto before = simgpuCount(counter);
    body();
    world.sync();
    return simgpuCount(counter) - before;
}
#endif

} // namespace rlxtest

#endif
