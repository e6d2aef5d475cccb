/* GPUs apart from any communicator: counting, describing, choosing and allocating. */
#include "base/error.h"
#include "device/virtual.h"
#include "host/gpu/path.h"
#include "transport/machine/machine.h"

#include <string.h>

int rlx_gpu_count(const char **why) { return rlx_driver_devices(why); }

static rlxResult_t find_device(int ordinal, CUdevice *device)
{
    const char *why = "";
    const int count = rlx_driver_devices(&why);
    if (count == 0)
        return RLX_REFUSE("there is no GPU %d: %s", ordinal, why);
    if (ordinal < 0 || ordinal >= count)
        return RLX_REFUSE("there is no GPU %d: this process sees %d", ordinal, count);
    return RLX_CU(DeviceGet, device, ordinal);
}

rlxResult_t rlx_gpu_describe(int ordinal, rlxDeviceInfo_t *info)
{
    CUdevice device = 0;
    CUuuid uuid;
    RLX_TRY(find_device(ordinal, &device));
    RLX_TRY(RLX_CU(DeviceGetName, info->name, sizeof info->name, device));
    RLX_TRY(RLX_CU(DeviceGetUuid, &uuid, device));
    memcpy(info->uuid, &uuid, sizeof info->uuid);
    RLX_TRY(RLX_CU(DeviceTotalMem, &info->memoryBytes, device));
    RLX_TRY(RLX_CU(DeviceGetAttribute, &info->computeMajor,
                   CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    RLX_TRY(RLX_CU(DeviceGetAttribute, &info->computeMinor,
                   CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
    return RLX_CU(DeviceGetAttribute, &info->multiprocessors,
                  CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
}

int64_t rlx_gpu_pci(int ordinal)
{
    CUdevice device = 0;
    int domain = 0, bus = 0, slot = 0;
    if (ordinal == RLX_DEVICE_NONE)
        return RLX_NO_PCI;
    /* What a driver does not tell leaves an address that no GPU has. */
    rlx_cu.DeviceGet(&device, ordinal);
    rlx_cu.DeviceGetAttribute(&domain, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, device);
    rlx_cu.DeviceGetAttribute(&bus, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device);
    rlx_cu.DeviceGetAttribute(&slot, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, device);
    return rlx_pci_address(domain, bus, slot);
}

static rlxResult_t find_current(rlx_binding *current)
{
    CUdevice active, device;
    RLX_TRY(RLX_CU(CtxGetCurrent, &current->context));
    if (!current->context)
        return rlxSuccess;
    RLX_TRY(RLX_CU(CtxGetDevice, &active));
    for (;; current->ordinal++) {
        RLX_TRY(find_device(current->ordinal, &device));
        if (device == active)
            return rlxSuccess;
    }
}

rlxResult_t rlx_gpu_bind(int wanted, rlx_binding *binding)
{
    rlx_binding current = {0};
    CUdevice device = 0;

    *binding = (rlx_binding){.ordinal = RLX_DEVICE_NONE};
    if (wanted == RLX_DEVICE_NONE || (wanted == RLX_DEVICE_AUTO && rlx_driver_devices(NULL) == 0))
        return rlxSuccess;
    RLX_TRY(find_device(wanted == RLX_DEVICE_AUTO ? 0 : wanted, &device));
    RLX_TRY(find_current(&current));
    if (current.context && (wanted == RLX_DEVICE_AUTO || wanted == current.ordinal)) {
        *binding = current;
        return rlxSuccess;
    }
    /* Never released, as with the CUDA runtime: the application's memory may live in it. */
    RLX_TRY(RLX_CU(DevicePrimaryCtxRetain, &binding->context, device));
    binding->ordinal = wanted == RLX_DEVICE_AUTO ? 0 : wanted;
    return rlxSuccess;
}

typedef struct {
    CUdeviceptr at;
    size_t bytes, mapped_bytes;
} virtual_allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static RLX_VECTOR(virtual_allocation) allocations;

/* Enabling peer access does not cover virtual memory. */
static bool grant_to_peers(const virtual_allocation *a)
{
    const CUdevice own = rlx_driver_device();
    for (int i = 0; i < rlx_driver_devices(NULL); i++) {
        CUdevice other = own;
        int can = 0;
        rlx_cu.DeviceGet(&other, i);
        if (other != own && rlx_cu.DeviceCanAccessPeer(&can, other, own) == CUDA_SUCCESS && can &&
            rlx_virtual_grant(a->at, a->mapped_bytes, other) != CUDA_SUCCESS)
            return false;
    }
    return true;
}

static bool allocate_virtual(CUdeviceptr *at, size_t bytes)
{
    virtual_allocation a = {0, bytes, bytes};
    if (!rlx_virtual_is_supported() || rlx_virtual_allocate(&a.mapped_bytes, &a.at) != CUDA_SUCCESS)
        return false;
    bool is_made = grant_to_peers(&a);
    pthread_mutex_lock(&lock);
    is_made = is_made && RLX_PUSH(allocations, a);
    pthread_mutex_unlock(&lock);
    if (is_made)
        *at = a.at;
    else
        rlx_virtual_free(a.at, a.mapped_bytes, false);
    return is_made;
}

rlxResult_t rlx_gpu_allocate(const rlx_binding *binding, void **ptr, size_t bytes)
{
    CUdeviceptr at = 0;
    RLX_TRY(rlx_driver_begin_setup(binding->context));
    const rlxResult_t result =
        allocate_virtual(&at, bytes) ? rlxSuccess : RLX_CU(MemAlloc, &at, bytes);
    *ptr = (void *)at;
    return rlx_driver_end_setup(result);
}

/* Gives zeros if there is none. */
static virtual_allocation find_virtual(uint64_t at, bool removes)
{
    virtual_allocation found = {0};
    pthread_mutex_lock(&lock);
    for (size_t i = 0; !found.at && i < allocations.count; i++) {
        if (at - allocations.at[i].at >= allocations.at[i].bytes)
            continue;
        found = allocations.at[i];
        if (removes)
            allocations.at[i] = allocations.at[--allocations.count];
    }
    pthread_mutex_unlock(&lock);
    return found;
}

bool rlx_gpu_find_allocation(uint64_t at, CUdeviceptr *start, size_t *bytes)
{
    const virtual_allocation found = find_virtual(at, false);
    *start = found.at;
    *bytes = found.bytes;
    return found.at;
}

rlxResult_t rlx_gpu_free(const rlx_binding *binding, void *ptr)
{
    RLX_TRY(rlx_driver_begin_setup(binding->context));
    const virtual_allocation found = find_virtual((uint64_t)ptr, true);
    if (found.at)
        rlx_virtual_free(found.at, found.mapped_bytes, true);
    return rlx_driver_end_setup(found.at ? rlxSuccess : RLX_CU(MemFree, (CUdeviceptr)ptr));
}
