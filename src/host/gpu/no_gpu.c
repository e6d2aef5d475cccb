/* A build without CUDA. Nothing binds to a GPU, so only the first four functions are called. */
#include "base/error.h"
#include "host/gpu/gpu.h"
#include "transport/machine/machine.h"

#include <rlx/info.h>

#ifndef __clang__
#pragma GCC diagnostic ignored "-Wattribute-alias"
#endif

static const char reason[] = "this rlx was built without the CUDA toolkit";

int rlx_gpu_count(const char **why)
{
    *why = reason;
    return 0;
}

rlxResult_t rlx_gpu_describe(int ordinal, rlxDeviceInfo_t *info)
{
    (void)info;
    return RLX_REFUSE("there is no GPU %d: %s", ordinal, reason);
}

int64_t rlx_gpu_pci(int ordinal)
{
    (void)ordinal;
    return RLX_NO_PCI;
}

rlxResult_t rlx_gpu_bind(int wanted, rlx_binding *binding)
{
    *binding = (rlx_binding){.ordinal = RLX_DEVICE_NONE};
    return wanted < 0 ? rlxSuccess : rlx_gpu_describe(wanted, NULL);
}

static void unreachable(void) { abort(); }

#define UNREACHABLE(name)                                                                          \
    __typeof__(rlx_gpu_##name) rlx_gpu_##name __attribute__((alias("unreachable")));
/* clang-format off */
UNREACHABLE(allocate) UNREACHABLE(free) UNREACHABLE(check_host_buffer) UNREACHABLE(open)
UNREACHABLE(close) UNREACHABLE(drain) UNREACHABLE(find_unreceived) UNREACHABLE(read_traffic)
UNREACHABLE(release_streams) UNREACHABLE(poll) UNREACHABLE(hold_failed_streams)
UNREACHABLE(topology) UNREACHABLE(check_stream) UNREACHABLE(check_not_capturing)
UNREACHABLE(check_buffer) UNREACHABLE(retain_heap) UNREACHABLE(grow_heap) UNREACHABLE(run)
UNREACHABLE(maps_all) UNREACHABLE(map) UNREACHABLE(access) UNREACHABLE(copy_strided)
UNREACHABLE(expects_relay) UNREACHABLE(take_relay) UNREACHABLE(end_relay) UNREACHABLE(write)
UNREACHABLE(read) UNREACHABLE(signal) UNREACHABLE(map_window) UNREACHABLE(suspend)
UNREACHABLE(resume) UNREACHABLE(count_memory) UNREACHABLE(unmap_window) UNREACHABLE(register)
UNREACHABLE(deregister) UNREACHABLE(describe_paths)
    /* clang-format on */
