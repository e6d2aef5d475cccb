/* rlxGetPlacement(). */
#include "base/error.h"
#include "host/gpu.h"
#include "transport/machine/placement.h"

#include <stdio.h>

rlxResult_t rlxGetPlacement(int device, rlxPlacement_t *placement)
{
    rlx_settings settings;
    rlxDeviceInfo_t exists;
    RLX_NEED(placement);
    if (placement->size < sizeof *placement)
        return RLX_REFUSE("%s: set placement->size to the struct's size", __func__);
    RLX_TRY(rlx_settings_load(&settings));
    if (device != RLX_DEVICE_NONE)
        RLX_TRY(rlx_gpu_describe(device, &exists));

    const rlx_machine *machine = rlx_this_machine(true);
    const rlx_whereabouts here = rlx_whereabouts_here(rlx_gpu_pci(device));
    rlx_placement found = rlx_placement_anywhere(&here);
    rlx_placement_locate(&found, machine, &here);
    RLX_TRY(rlx_placement_choose_devices(&found, &here, 1, settings.ifname));
    placement->source = machine->source;
    placement->position = found.parts[rlxMemDevice];
    placement->numaNode = found.numa[rlxMemDevice];
    snprintf(placement->interfaceName, sizeof placement->interfaceName, "%s", found.interface.text);
    snprintf(placement->rdmaPort, sizeof placement->rdmaPort, "%s", found.port.text);
    return rlxSuccess;
}
