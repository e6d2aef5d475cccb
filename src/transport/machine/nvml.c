#include "transport/machine/nvml.h"

#include "transport/machine/machine.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

/* Not every toolkit has nvml.h. These are its types, which the functions' versions fix. Each
 * function returns 0 for success. */
typedef void *device;
typedef struct {
    char legacy_name[16];
    unsigned domain, bus, slot, ids[2];
    char name[32];
} pci_info;
enum { END_IS_SWITCH = 2 };

static struct {
    int (*DeviceGetHandleByPciBusId_v2)(const char *name, device *gpu);
    int (*DeviceGetMaxPcieLinkGeneration)(device gpu, unsigned *generation);
    int (*DeviceGetCurrPcieLinkWidth)(device gpu, unsigned *lanes);
    int (*DeviceGetNvLinkState)(device gpu, unsigned link, unsigned *is_active);
    int (*DeviceGetNvLinkRemoteDeviceType)(device gpu, unsigned link, unsigned *type);
    int (*DeviceGetNvLinkRemotePciInfo_v2)(device gpu, unsigned link, pci_info *pci);
    int (*Init_v2)(void);
} nvml;
static bool is_loaded;

/* It is never shut down, since starting it can take a second. */
static void load(void)
{
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
#define FIND(name) (nvml.name = (__typeof__(nvml.name))dlsym(library, "nvml" #name))
    is_loaded = library && FIND(DeviceGetHandleByPciBusId_v2) &&
                FIND(DeviceGetMaxPcieLinkGeneration) && FIND(DeviceGetCurrPcieLinkWidth) &&
                FIND(DeviceGetNvLinkState) && FIND(DeviceGetNvLinkRemoteDeviceType) &&
                FIND(DeviceGetNvLinkRemotePciInfo_v2) && FIND(Init_v2) && nvml.Init_v2() == 0;
}

/* An idle link drops to a lower generation, so this takes the highest that the slot allows. From
 * the third on, a lane carries 1 GB/s, and each generation doubles that. */
static double read_pcie(device gpu)
{
    unsigned generation = 0, lanes = 0;
    if (nvml.DeviceGetMaxPcieLinkGeneration(gpu, &generation) != 0 ||
        nvml.DeviceGetCurrPcieLinkWidth(gpu, &lanes) != 0 || generation > 16)
        return 0;
    return lanes * (1U << generation) / 8.0;
}

bool rlx_nvml_read(int64_t pci, rlx_gpu_ports *ports)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    char name[32];
    device gpu;
    pthread_once(&once, load);
    snprintf(name, sizeof name, "%08x:%02x:%02x.0", (unsigned)(pci >> 16),
             (unsigned)(pci >> 8 & 0xff), (unsigned)(pci & 0xff));
    if (!is_loaded || nvml.DeviceGetHandleByPciBusId_v2(name, &gpu) != 0)
        return false;

    *ports = (rlx_gpu_ports){.pcie = read_pcie(gpu)};
    for (unsigned link = 0; link < RLX_MAX_NVLINKS; link++) {
        unsigned is_active = 0, type = 0;
        pci_info end;
        if (nvml.DeviceGetNvLinkState(gpu, link, &is_active) != 0 || !is_active)
            continue;
        nvml.DeviceGetNvLinkRemoteDeviceType(gpu, link, &type);
        /* A switch that a virtual machine does not show has no address. */
        if (type == END_IS_SWITCH || nvml.DeviceGetNvLinkRemotePciInfo_v2(gpu, link, &end) != 0 ||
            end.bus == 0xff)
            ports->to_switches++;
        else
            ports->gpus[ports->to_gpus++] = rlx_pci_address(end.domain, end.bus, end.slot);
    }
    return ports->pcie > 0;
}
