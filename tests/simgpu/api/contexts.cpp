/* Primary contexts, each thread's stack of them, and peer access. */
#include "memory.h"
#include "settings.h"
#include "stream.h"

using namespace simgpu;

namespace {

/* The last release of a context takes all that was made in it. */
void reset(Device &device)
{
    State &all = state();
    for (Region *region : regions_of(device))
        if (!region->allocation) /* a mapping belongs to no context */
            release(*region);
    all.streams.remove_if([&](const Stream &stream) { return &stream.device == &device; });
    all.events.remove_if([&](const Event &event) { return &event.device == &device; });
    all.functions.remove_if([&](const Function &each) { return &each.module.device == &device; });
    all.modules.remove_if([&](const Module &module) { return &module.device == &device; });
    all.default_streams.erase(all.default_streams.lower_bound({&device, 0}),
                              all.default_streams.upper_bound({&device, UINT64_MAX}));
    device.enabled_peers = 0;
    device.resets++;
    for (Device &other : all.devices)
        other.enabled_peers &= ~(1ULL << device.ordinal);
}

void push(Device &device)
{
    ThreadState &thread = this_thread();
    if (thread.depth == ThreadState::max_depth)
        die("%d contexts are pushed: a pop is missing", thread.depth);
    thread.contexts[thread.depth++] = &device;
}

} // namespace

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev)
{
    return call([&] {
        Device &device = device_at(dev);
        output(pctx) = context_of(&device);
        device.retains++;
    });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice ordinal)
{
    return call([&] {
        Device &device = device_at(ordinal);
        if (device.retains == 1)
            synchronize_device(device, "cuDevicePrimaryCtxRelease");
        require(device.retains > 0, CUDA_ERROR_INVALID_CONTEXT);
        if (--device.retains == 0)
            reset(device);
    });
}

CUresult cuDevicePrimaryCtxReset(CUdevice dev)
{
    return call([&] {
        synchronize_device(device_at(dev), "cuDevicePrimaryCtxReset");
        reset(device_at(dev));
    });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned *flags, int *active)
{
    return call([&] {
        output(active) = device_at(dev).retains > 0;
        output(flags) = 0;
    });
}

CUresult cuCtxGetCurrent(CUcontext *pctx)
{
    return call([&] {
        const ThreadState &thread = this_thread();
        output(pctx) = thread.depth ? context_of(thread.contexts[thread.depth - 1]) : nullptr;
    });
}

CUresult cuCtxGetId(CUcontext ctx, unsigned long long *ctxId)
{
    return call([&] {
        const Device &device = ctx ? device_of(ctx) : current_device();
        require(device.retains > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED);
        output(ctxId) = 1 + device.ordinal + device.resets * max_devices;
    });
}

CUresult cuCtxSetCurrent(CUcontext ctx)
{
    return call([&] {
        Device *device = ctx ? &device_of(ctx) : nullptr;
        if (this_thread().depth)
            this_thread().depth--;
        if (device)
            push(*device);
    });
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    return call([&] { push(device_of(context)); });
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    return call([&] {
        ThreadState &thread = this_thread();
        require(thread.depth > 0, CUDA_ERROR_INVALID_CONTEXT);
        thread.depth--;
        if (context)
            *context = context_of(thread.contexts[thread.depth]);
    });
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    return call([&] { output(device) = current_device().ordinal; });
}

#if CUDA_VERSION >= 12020
/* UCX sets this flag, which concerns only synchronous copies. */
CUresult cuCtxSetFlags(unsigned flags)
{
    return call([&] {
        current_device();
        require(flags == CU_CTX_SYNC_MEMOPS, CUDA_ERROR_NOT_SUPPORTED);
    });
}
#endif

CUresult cuCtxSynchronize(void)
{
    return call([&] {
        Device &device = current_device();
        for (const auto &capture : state().captures)
            for (const auto &stream : capture->streams)
                if (&stream->device == &device)
                    invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        synchronize_device(device, "cuCtxSynchronize");
    });
}

CUresult cuCtxEnablePeerAccess(CUcontext context, unsigned flags)
{
    return call([&] {
        Device &device = current_device();
        const Device &peer = device_of(context);
        const uint64_t bit = 1ULL << peer.ordinal;
        require(flags == 0);
        require(peer.retains > 0, CUDA_ERROR_INVALID_CONTEXT);
        require(are_peers(device.physical, peer.physical), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
        require(!(device.enabled_peers.fetch_or(bit) & bit),
                CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    });
}

CUresult cuCtxDisablePeerAccess(CUcontext context)
{
    return call([&] {
        const uint64_t bit = 1ULL << device_of(context).ordinal;
        require(current_device().enabled_peers.fetch_and(~bit) & bit,
                CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
    });
}
