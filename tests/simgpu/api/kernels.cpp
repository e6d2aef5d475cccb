/* Modules, functions and launches. A module's image is not run: kernels are compiled for the CPU
 * and found by name. */
#include "settings.h"
#include "stream.h"

#include <algorithm>
#include <cstring>

using namespace simgpu;

namespace {

std::map<std::string, Kernel> &kernels()
{
    static auto *const all = new std::map<std::string, Kernel>;
    return *all;
}

bool is_fatbin(const void *image) { return memcmp(image, "\x50\xed\x55\xba", 4) == 0; }

unsigned max_threads(const Kernel &kernel)
{
    return std::min(kernel.max_threads, settings().threads);
}

/* `extra` may give just the start of the arguments. */
std::vector<char> freeze(const Kernel &kernel, void **parameters, void **extra)
{
    const void *from = parameters ? parameters[0] : nullptr;
    size_t bytes = kernel.argument_bytes;
    require(!parameters || !extra);
    for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER)
            from = extra[1];
        else
            bytes = *static_cast<const size_t *>(extra[1]);
    }
    require(from && bytes <= kernel.argument_bytes);
    std::vector<char> arguments(kernel.argument_bytes, static_cast<char>(poison));
    memcpy(arguments.data(), from, bytes);
    tally(simgpuArgumentBytes, bytes);
    return arguments;
}

} // namespace

bool simgpu::add_kernel(const Kernel &kernel)
{
    const Hidden hidden;
    if (!kernels().emplace(kernel.name, kernel).second)
        die("two kernels are called %s", kernel.name);
    return true;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    return call([&] {
        Device &device = stall_device("cuModuleLoadData");
        require(module && image);
        require(is_fatbin(image), CUDA_ERROR_INVALID_IMAGE);
        *module = state().modules.add(std::make_shared<Module>(Module{device, {}}));
    });
}

CUresult cuModuleUnload(CUmodule hmod)
{
    return call([&] {
        stall_device("cuModuleUnload");
        const auto module = state().modules[hmod];
        for (const auto &[kernel, function] : module->functions)
            state().functions.remove(function);
        state().modules.remove(hmod);
    });
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name)
{
    return call([&] {
        require(hfunc && name);
        const auto found = kernels().find(name);
        require(found != kernels().end(), CUDA_ERROR_NOT_FOUND);
        const Kernel &kernel = found->second;
        if (!state().modules[hmod]->functions.count(&kernel))
            wait_for_device(current_device(), "cuModuleGetFunction");

        Module &module = *state().modules[hmod];
        CUfunction &loaded = module.functions[&kernel];
        if (!loaded)
            loaded =
                state().functions.add(std::make_shared<Function>(Function{module, kernel, false}));
        *hfunc = loaded;
    });
}

CUresult cuFuncGetAttribute(int *pi, CUfunction_attribute attrib, CUfunction hfunc)
{
    return call([&] {
        const Kernel &kernel = state().functions[hfunc]->kernel;
        require(attrib < CU_FUNC_ATTRIBUTE_MAX);
        output(pi) = attrib == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? max_threads(kernel) : 0;
    });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function,
                                                     int blockSize, size_t /*dynamic_shared_bytes*/)
{
    return call([&] {
        const int most = max_threads(state().functions[function]->kernel);
        require(blockSize > 0);
        output(blocks) = blockSize <= most ? blocks_per_multiprocessor : 0;
    });
}

CUresult cuLaunchKernel(CUfunction function_handle, unsigned gridDimX, unsigned gridDimY,
                        unsigned gridDimZ, unsigned blockDimX, unsigned blockDimY,
                        unsigned blockDimZ, unsigned sharedMemBytes, CUstream hStream,
                        void **kernelParams, void **extra)
{
    return call([&] {
        Device &device = current_device();
        const auto function = state().functions[function_handle];
        const auto stream = find_stream(hStream);
        require(&function->module.device == &device && &stream->device == &device,
                CUDA_ERROR_INVALID_HANDLE);
        require(gridDimY == 1 && gridDimZ == 1 && blockDimY == 1 && blockDimZ == 1 &&
                    sharedMemBytes == 0,
                CUDA_ERROR_NOT_SUPPORTED);
        require(gridDimX > 0 && blockDimX > 0 && blockDimX <= max_threads(function->kernel));
        const auto launch =
            std::make_shared<const Launch>(Launch{&function->kernel, &device, gridDimX, blockDimX,
                                                  freeze(function->kernel, kernelParams, extra)});

        /* The driver may put off loading a kernel until its first launch. */
        if (!std::exchange(function->launched, true))
            wait_for_device(device, "a kernel's first launch");
        const OpPtr op = enqueue(*stream, {launch, nullptr, nullptr});
        if (settings().blocking_launches)
            wait_for(op, "cuLaunchKernel");
    });
}
