/* What rlx assumes of any driver about memory, and about kernels that share it. */
#include "link.h"

#include <iterator>
#include <sys/mman.h>
#include <unistd.h>

namespace {

struct Attributes {
    unsigned type = 99, managed = 0, ipc_capable = 0;
    int ordinal = 99;
    CUdeviceptr device_pointer = 99, begin = 0;
    size_t bytes = 0;
    unsigned long long id = 0;
};

Attributes attributes_of(CUdeviceptr pointer)
{
    Attributes a;
    CUpointer_attribute which[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,     CU_POINTER_ATTRIBUTE_BUFFER_ID};
    void *answers[] = {&a.type,           &a.managed, &a.ordinal, &a.ipc_capable,
                       &a.device_pointer, &a.begin,   &a.bytes,   &a.id};
    ASSERT_OK(cuPointerGetAttributes(std::size(which), which, answers, pointer));
    return a;
}

constexpr size_t arena_bytes = 2 << 20;

} // namespace

TEST(Pointers, AnInnerPointerNamesItsAllocation)
{
    const Gpu gpu;
    const CUdeviceptr base = gpu.zeroed_words(arena_bytes / 8);
    const Attributes a = attributes_of(base + 1000);
    EXPECT_EQ(a.type, CU_MEMORYTYPE_DEVICE);
    EXPECT_EQ(a.ordinal, 0);
    EXPECT_EQ(a.device_pointer, base + 1000);
    EXPECT_EQ(a.begin, base);
    EXPECT_EQ(a.bytes, arena_bytes);
    EXPECT_TRUE(a.ipc_capable);
    EXPECT_FALSE(a.managed);

    ASSERT_OK(cuMemFree(base));
    EXPECT_NE(attributes_of(gpu.zeroed_words(arena_bytes / 8)).id, a.id);
}

TEST(Pointers, PageablePinnedAndManagedMemoryDiffer)
{
    const Gpu gpu;
    const Attributes pageable = attributes_of(address(&gpu));
    EXPECT_EQ(pageable.type, 0U);
    EXPECT_EQ(attributes_of(address(gpu.pinned_words(1))).type, CU_MEMORYTYPE_HOST);

    CUdeviceptr managed;
    ASSERT_OK(cuMemAllocManaged(&managed, 8, CU_MEM_ATTACH_GLOBAL));
    EXPECT_TRUE(attributes_of(managed).managed);
    EXPECT_FALSE(attributes_of(managed).ipc_capable);
}

/* A graph's replay relies on this to notice that PyTorch has mapped other memory at an address. */
TEST(Pointers, VirtualMemoryHasAnIdAndARangeForEachMapping)
{
    const Gpu gpu;
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu.device};
    CUdeviceptr base, begin;
    size_t bytes;
    ASSERT_OK(cuMemAddressReserve(&base, 4 * arena_bytes, 0, 0, 0));
    const auto map = [&](CUdeviceptr at) {
        CUmemGenericAllocationHandle handle;
        unsigned long long block = 0;
        const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        ASSERT_OK(cuMemCreate(&handle, arena_bytes, &properties, 0));
        ASSERT_OK(cuMemMap(at, arena_bytes, 0, handle, 0));
        ASSERT_OK(cuMemSetAccess(at, arena_bytes, &access, 1));
        ASSERT_OK(cuMemRelease(handle));
        ASSERT_OK(cuPointerGetAttribute(&block, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, at));
        return std::pair(attributes_of(at).id, block);
    };
    const auto first = map(base);
    map(base + arena_bytes);
    ASSERT_OK(cuMemGetAddressRange(&begin, &bytes, base + arena_bytes + 1000));
    EXPECT_EQ(std::pair(begin, bytes), std::pair(base + arena_bytes, arena_bytes));
    EXPECT_FALSE(attributes_of(base).ipc_capable);
    gpu.run(CopyArgs{base + arena_bytes - 32, gpu.zeroed_words(8), 4});

    ASSERT_OK(cuMemUnmap(base, arena_bytes));
    EXPECT_NE(map(base), first);
    for (const CUdeviceptr at : {base, base + arena_bytes})
        ASSERT_OK(cuMemUnmap(at, arena_bytes));
    ASSERT_OK(cuMemAddressFree(base, 4 * arena_bytes));
}

TEST(Copies, MemsetsAndCopiesMoveTheRightBytes)
{
    const Gpu gpu;
    constexpr size_t count = 100'001;
    const CUdeviceptr a = gpu.zeroed_words(count), b = gpu.zeroed_words(count);
    std::vector<uint32_t> expected(count, 0x01020304), got(count);
    expected.front() = 7;
    expected.back() = 0;
    ASSERT_OK(cuMemsetD32(a, 0x01020304, count - 1));
    ASSERT_OK(cuMemcpyHtoD(a, expected.data(), 4));
    ASSERT_OK(cuMemcpyDtoD(b, a, 4 * count));
    ASSERT_OK(cuMemcpyDtoH(got.data(), b, 4 * count));
    EXPECT_TRUE(got == expected);
}

TEST(Pinning, KernelsWriteToARegisteredMemfd)
{
    const Gpu gpu;
    const int fd = memfd_create("test", 0);
    ASSERT_EQ(ftruncate(fd, arena_bytes), 0);
    void *memory = mmap(nullptr, arena_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    const unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    CUdeviceptr mapped;
    ASSERT_OK(cuMemHostRegister(memory, arena_bytes, flags));
    EXPECT_EQ(cuMemHostRegister(memory, 4096, flags), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    ASSERT_OK(cuMemHostGetDevicePointer(&mapped, memory, 0));

    gpu.run(AppendArgs{mapped + 8, 7});
    EXPECT_EQ(static_cast<uint64_t *>(memory)[1], 7U);
    ASSERT_OK(cuMemHostUnregister(memory));
    munmap(memory, arena_bytes);
    close(fd);
}

TEST(Ipc, AProcessCannotOpenItsOwnHandle)
{
    const Gpu gpu;
    CUipcMemHandle handle;
    CUdeviceptr opened;
    ASSERT_OK(cuIpcGetMemHandle(&handle, gpu.zeroed_words(arena_bytes / 8)));
    EXPECT_NE(cuIpcOpenMemHandle(&opened, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
              CUDA_SUCCESS);
}

TEST(Ipc, AnotherProcessWritesThroughAHandle)
{
    /* The new process repeats these lines, and keeps the value that it inherits. */
    const Gpu gpu;
    const CUdeviceptr arena = gpu.zeroed_words(arena_bytes / 8);
    CUipcMemHandle handle;
    ASSERT_OK(cuIpcGetMemHandle(&handle, arena));
    std::ostringstream text;
    for (const char byte : handle.reserved)
        text << +byte << ' ';
    setenv("DRIVER_TEST_HANDLE", text.str().c_str(), 0);
    gpu.run(AppendArgs{arena + 8, 1});

    expect_passes_in_new_process([&] {
        const char *setting = getenv("DRIVER_TEST_HANDLE");
        std::istringstream inherited(setting ? setting : "");
        for (char &byte : handle.reserved)
            byte = static_cast<char>(*std::istream_iterator<int>(inherited));
        CUdeviceptr opened;
        ASSERT_OK(cuIpcOpenMemHandle(&opened, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
        gpu.run(AppendArgs{opened + 8, 2});
        ASSERT_OK(cuIpcCloseMemHandle(opened));
    });
    unsetenv("DRIVER_TEST_HANDLE");
    EXPECT_EQ(gpu.read(arena + 8), 12U);
}

/* CUDA does not promise this. A receiver returns its slots to a sender that may have ended. */
TEST(Ipc, AStoreToTheMemoryOfAProcessThatHasEndedIsHarmless)
{
    expect_passes_in_new_process([] {
        const Exporter exporter;
        const Gpu gpu;
        const CUdeviceptr own = gpu.zeroed_words(2), theirs = exporter.open_and_outlive();
        gpu.run(CopyArgs{theirs, own, 1});
        gpu.run(AppendArgs{own, 1});
        EXPECT_EQ(gpu.read(own), 1U);
        ASSERT_OK(cuIpcCloseMemHandle(theirs));
    });
}

TEST(Kernels, BarriersCountEveryVote)
{
    const Gpu gpu;
    const uint64_t *results = gpu.pinned_words(test_threads);
    const std::pair<uint64_t, uint64_t> cases[] = {
        {0, 0}, {1, 1}, {test_threads - 1, 1}, {test_threads, 11}};
    for (const auto &[limit, expected] : cases) {
        gpu.run(VoteArgs{address(results), limit});
        for (unsigned thread = 0; thread < test_threads; thread++)
            EXPECT_EQ(results[thread], expected) << "limit " << limit << ", thread " << thread;
    }
}

TEST(Kernels, TwoStreamsOfOneGpuPassMessages)
{
    const Gpu gpu;
    EXPECT_TRUE(send_messages(gpu, gpu, 1000, Flaw::none));
}

TEST(Kernels, ASpinningKernelSeesTheHostsStore)
{
    const Gpu gpu;
    const Gate gate(gpu);
    gate.close(gpu.stream);
    ASSERT_TRUE(eventually([&] { return gate.arrivals() == 1; }));
    EXPECT_EQ(cuStreamQuery(gpu.stream), CUDA_ERROR_NOT_READY);
    gate.open();
    ASSERT_OK(cuStreamSynchronize(gpu.stream));
    EXPECT_FALSE(gate.gave_up());
}
