/* Copies and memsets.
 *
 * They return as early as CUDA allows. Without "Async", a memset, a copy between devices and a copy
 * from pageable memory are still only queued, on the legacy stream, when the call returns. */
#include "memory.h"
#include "stream.h"

#include <cstring>

using namespace simgpu;

namespace {

/* Memory that CUDA knows. */
uint64_t known(uint64_t at, size_t bytes)
{
    require(bytes == 0 || is_one_run(at, bytes));
    return at;
}

/* Any memory of the host's. */
uint64_t on_host(const void *pointer, size_t bytes)
{
    require(bytes == 0 || (pointer && !is_device_address(address(pointer))));
    return address(pointer);
}

uint64_t anywhere(uint64_t at, size_t bytes)
{
    return is_device_address(at) ? known(at, bytes) : on_host(reinterpret_cast<void *>(at), bytes);
}

bool is_pageable(uint64_t at) { return !find_region(at); }

Work copy_work(uint64_t to, uint64_t from, size_t bytes)
{
    return {nullptr, [=] { copy_bytes(to, from, bytes); }, nullptr};
}

Work staged_copy_work(uint64_t to, uint64_t from, size_t bytes)
{
    const std::shared_ptr<char[]> staged(new char[bytes]);
    {
        const Shown shown;
        memcpy(staged.get(), reinterpret_cast<void *>(from), bytes);
    }
    return {nullptr, [=] { copy_bytes(to, address(staged.get()), bytes); }, nullptr};
}

OpPtr copy_async(uint64_t to, uint64_t from, size_t bytes, CUstream handle)
{
    const auto stream = find_stream(handle);
    current_device();
    if (bytes == 0)
        return nullptr;
    const bool staged = is_pageable(from) && !stream->captured.capture;
    OpPtr op = enqueue(*stream, (staged ? staged_copy_work : copy_work)(to, from, bytes));
    if (is_pageable(to))
        wait_for(op, "a copy to pageable memory");
    return op;
}

void copy_sync(uint64_t to, uint64_t from, size_t bytes)
{
    const char *caller = "a synchronous copy";
    wait_for_device(current_device(), caller);
    const bool only_queued =
        is_device_address(to) && (is_device_address(from) || is_pageable(from));
    const OpPtr op = copy_async(to, from, bytes, CU_STREAM_LEGACY);
    if (!only_queued)
        wait_for(op, caller);
}

template <class T> CUresult fill(CUdeviceptr to, T value, size_t count, CUstream handle)
{
    return call([&] {
        const auto stream = find_stream(handle);
        current_device();
        require(to % sizeof(T) == 0 && count <= SIZE_MAX / sizeof(T));
        known(to, count * sizeof(T));
        if (count)
            enqueue(*stream, {nullptr, [=] { fill_bytes(to, value, sizeof(T), count); }, nullptr});
    });
}

} // namespace

CUresult cuMemcpy(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount)
{
    return call([&] { copy_sync(anywhere(dst, ByteCount), anywhere(src, ByteCount), ByteCount); });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes)
{
    return call([&] { copy_sync(known(to, bytes), on_host(from, bytes), bytes); });
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes)
{
    return call([&] { copy_sync(on_host(to, bytes), known(from, bytes), bytes); });
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes)
{
    return call([&] { copy_sync(known(to, bytes), known(from, bytes), bytes); });
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream stream)
{
    return call(
        [&] { copy_async(anywhere(dst, ByteCount), anywhere(src, ByteCount), ByteCount, stream); });
}

/* Only whole rows of memory that CUDA knows, by unified address. Within a device, the driver may
 * refuse a pitch that cuMemAllocPitch would not give, and here it always does. */
CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *copy, CUstream handle)
{
    return call([&] {
        const auto stream = find_stream(handle);
        current_device();
        require(copy && copy->srcMemoryType == CU_MEMORYTYPE_UNIFIED &&
                copy->dstMemoryType == CU_MEMORYTYPE_UNIFIED);
        const CUDA_MEMCPY2D c = *copy;
        require(!c.srcXInBytes && !c.srcY && !c.dstXInBytes && !c.dstY);
        require(c.srcPitch >= c.WidthInBytes && c.dstPitch >= c.WidthInBytes);
        if (!c.Height || !c.WidthInBytes)
            return;
        if (is_device_address(c.srcDevice) && is_device_address(c.dstDevice))
            require(c.srcPitch % 512 == 0 && c.dstPitch % 512 == 0);
        known(c.srcDevice, (c.Height - 1) * c.srcPitch + c.WidthInBytes);
        known(c.dstDevice, (c.Height - 1) * c.dstPitch + c.WidthInBytes);
        const auto copy_rows = [c] {
            for (size_t row = 0; row < c.Height; row++)
                copy_bytes(c.dstDevice + row * c.dstPitch, c.srcDevice + row * c.srcPitch,
                           c.WidthInBytes);
        };
        enqueue(*stream, {nullptr, copy_rows, nullptr});
    });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream)
{
    return call([&] { copy_async(known(to, bytes), on_host(from, bytes), bytes, stream); });
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    return call([&] { copy_async(on_host(to, bytes), known(from, bytes), bytes, stream); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    return call([&] { copy_async(known(to, bytes), known(from, bytes), bytes, stream); });
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t count)
{
    return fill(to, value, count, CU_STREAM_LEGACY);
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream stream)
{
    return fill(dstDevice, uc, N, stream);
}

CUresult cuMemsetD16(CUdeviceptr to, unsigned short value, size_t count)
{
    return fill(to, value, count, CU_STREAM_LEGACY);
}

CUresult cuMemsetD16Async(CUdeviceptr dstDevice, unsigned short us, size_t N, CUstream stream)
{
    return fill(dstDevice, us, N, stream);
}

CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t count)
{
    return fill(to, value, count, CU_STREAM_LEGACY);
}

CUresult cuMemsetD32Async(CUdeviceptr dstDevice, unsigned ui, size_t N, CUstream stream)
{
    return fill(dstDevice, ui, N, stream);
}
