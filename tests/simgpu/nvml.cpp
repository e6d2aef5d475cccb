/* A stand-in libnvidia-ml.so.1, which describes the simulated machine's NVLinks and PCIe. Not every
 * toolkit has nvml.h, so the types are spelt out. */
#include "settings.h"

#include <cstdio>

using namespace simgpu;

namespace {

enum Result { success = 0, invalid_argument = 2, not_supported = 3, not_found = 6, no_driver = 9 };

struct PciInfo {
    char legacy_name[16];
    unsigned domain, bus, device, ids[2];
    char name[32];
};

/* A handle points to its physical GPU's entry. */
using Handle = const char *;
const char gpus[max_devices] = {};

/* As an H100's: all go to the switches, and a bridge takes 12. */
constexpr unsigned link_count = 18, bridged_links = 12;

int partner_of(Handle gpu) { return static_cast<int>(gpu - gpus) ^ 1; }

bool is_up(Handle gpu, unsigned link)
{
    return settings().nvlink == Nvlink::switched ||
           (settings().nvlink == Nvlink::bridges && link < bridged_links &&
            partner_of(gpu) < settings().physical_count);
}

Result answer(Handle gpu, unsigned link, unsigned *to, unsigned value)
{
    if (link >= link_count)
        return invalid_argument;
    *to = value;
    return is_up(gpu, link) ? success : not_supported;
}

Result describe(PciInfo *pci, unsigned domain, unsigned bus, unsigned device)
{
    *pci = {"", domain, bus, device, {}, ""};
    snprintf(pci->name, sizeof pci->name, "%08X:%02X:%02X.0", domain, bus, device);
    return success;
}

} // namespace

extern "C" {

Result nvmlInit_v2() { return settings().nvlink == Nvlink::unknown ? no_driver : success; }
Result nvmlShutdown() { return success; }
const char *nvmlErrorString(Result result) { return result ? "Not Supported" : "Success"; }

Result nvmlDeviceGetCount_v2(unsigned *count)
{
    *count = settings().physical_count;
    return success;
}

Result nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *gpu)
{
    if (index >= static_cast<unsigned>(settings().physical_count))
        return invalid_argument;
    *gpu = gpus + index;
    return success;
}

Result nvmlDeviceGetHandleByPciBusId_v2(const char *name, Handle *gpu)
{
    unsigned bus = 0;
    sscanf(name, "%*x:%x", &bus);
    return nvmlDeviceGetHandleByIndex_v2(bus - first_pci_bus, gpu) ? not_found : success;
}

Result nvmlDeviceGetPciInfo_v3(Handle gpu, PciInfo *pci)
{
    return describe(pci, 0, first_pci_bus + (gpu - gpus), 0);
}

Result nvmlDeviceGetMaxPcieLinkGeneration(Handle /*gpu*/, unsigned *generation)
{
    *generation = 4;
    return success;
}

Result nvmlDeviceGetCurrPcieLinkWidth(Handle /*gpu*/, unsigned *lanes)
{
    *lanes = 16;
    return success;
}

Result nvmlDeviceGetNvLinkState(Handle gpu, unsigned link, unsigned *is_active)
{
    return answer(gpu, link, is_active, 1);
}

Result nvmlDeviceGetNvLinkRemoteDeviceType(Handle gpu, unsigned link, unsigned *type)
{
    return answer(gpu, link, type, settings().nvlink == Nvlink::switched ? 2 : 0);
}

/* As in a virtual machine, a switch has no address. */
Result nvmlDeviceGetNvLinkRemotePciInfo_v2(Handle gpu, unsigned link, PciInfo *pci)
{
    if (!is_up(gpu, link))
        return not_supported;
    return settings().nvlink == Nvlink::switched
               ? describe(pci, ~0U, 0xff, 0xff)
               : describe(pci, 0, first_pci_bus + partner_of(gpu), 0);
}

/* UCX asks these. */
Result nvmlDeviceGetFieldValues(Handle /*gpu*/, int /*count*/, void * /*values*/)
{
    return not_supported;
}

Result nvmlDeviceGetGpuFabricInfo(Handle /*gpu*/, void * /*info*/) { return not_supported; }
}
