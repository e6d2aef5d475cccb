/* Green contexts, as far as their streams go. They share all objects with the primary context, and
 * their kernels are not held to their multiprocessors. */
#include "settings.h"
#include "stream.h"

#if CUDA_VERSION >= 12050

using namespace simgpu;

namespace {

constexpr unsigned partition_unit = 2;

CUdevResource multiprocessors_as_resource(unsigned count)
{
    CUdevResource resource = {};
    resource.type = CU_DEV_RESOURCE_TYPE_SM;
    resource.sm.smCount = count;
    return resource;
}

} // namespace

CUresult cuDeviceGetDevResource(CUdevice device, CUdevResource *resource, CUdevResourceType type)
{
    return call([&] {
        device_at(device);
        require(type == CU_DEV_RESOURCE_TYPE_SM, CUDA_ERROR_INVALID_RESOURCE_TYPE);
        output(resource) = multiprocessors_as_resource(multiprocessors);
    });
}

CUresult cuCtxGetDevResource(CUcontext hCtx, CUdevResource *resource, CUdevResourceType type)
{
    return call([&] {
        const bool primary = context_of(&device_of(hCtx)) == hCtx;
        require(type == CU_DEV_RESOURCE_TYPE_SM, CUDA_ERROR_INVALID_RESOURCE_TYPE);
        output(resource) = multiprocessors_as_resource(
            primary ? multiprocessors
                    : state().green_contexts[reinterpret_cast<CUgreenCtx>(hCtx)]->multiprocessors);
    });
}

CUresult cuDevSmResourceSplitByCount(CUdevResource *result, unsigned *nbGroups,
                                     const CUdevResource *input, CUdevResource *remaining,
                                     unsigned /*useFlags*/, unsigned minCount)
{
    return call([&] {
        require(nbGroups && input && input->type == CU_DEV_RESOURCE_TYPE_SM);
        const unsigned all = input->sm.smCount,
                       each = (std::max(minCount, 1U) + partition_unit - 1) / partition_unit *
                              partition_unit;
        require(each <= all, CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION);
        *nbGroups = result ? std::min(*nbGroups, all / each) : all / each;
        for (unsigned i = 0; result && i < *nbGroups; i++)
            result[i] = multiprocessors_as_resource(each);
        if (remaining)
            *remaining = multiprocessors_as_resource(all - *nbGroups * each);
    });
}

/* The descriptor is the number of multiprocessors. */
CUresult cuDevResourceGenerateDesc(CUdevResourceDesc *phDesc, CUdevResource *resources,
                                   unsigned nbResources)
{
    return call([&] {
        uintptr_t count = 0;
        require(resources && nbResources > 0);
        for (unsigned i = 0; i < nbResources; i++)
            count += resources[i].sm.smCount;
        output(phDesc) = reinterpret_cast<CUdevResourceDesc>(count);
    });
}

CUresult cuGreenCtxCreate(CUgreenCtx *phCtx, CUdevResourceDesc desc, CUdevice dev, unsigned flags)
{
    return call([&] {
        const auto count = static_cast<unsigned>(reinterpret_cast<uintptr_t>(desc));
        require(count > 0 && count <= multiprocessors && flags == CU_GREEN_CTX_DEFAULT_STREAM);
        require(device_at(dev).retains > 0, CUDA_ERROR_NOT_SUPPORTED);
        output(phCtx) = state().green_contexts.add(
            std::make_shared<GreenContext>(GreenContext{device_at(dev), count}));
    });
}

CUresult cuGreenCtxDestroy(CUgreenCtx hCtx)
{
    return call([&] { state().green_contexts.remove(hCtx); });
}

CUresult cuGreenCtxStreamCreate(CUstream *phStream, CUgreenCtx greenCtx, unsigned flags,
                                int /*priority*/)
{
    return call([&] {
        require(phStream && flags == CU_STREAM_NON_BLOCKING);
        *phStream =
            create_stream(state().green_contexts[greenCtx]->device, Stream::Type::non_blocking);
        state().streams[*phStream]->green = greenCtx;
    });
}

CUresult cuStreamGetGreenCtx(CUstream hStream, CUgreenCtx *phCtx)
{
    return call([&] { output(phCtx) = find_stream(hStream)->green; });
}

#endif
