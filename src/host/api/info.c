/* The public calls that need no communicator. */
#include "algos/coll/algorithm.h"
#include "base/log.h"
#include "base/progress_callbacks.h"
#include "base/sized.h"
#include "host/api/arguments.h"
#include "host/gpu/gpu.h"
#include "host/reduce/reduce.h"
#include "transport/launch/launcher.h"
#include "transport/machine/placement.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

const char *rlxGetErrorString(rlxResult_t result)
{
    switch (result) {
    case rlxSuccess:
        return "no error";
    case rlxUnhandledCudaError:
        return "a CUDA call failed";
    case rlxSystemError:
        return "a system call failed";
    case rlxInternalError:
        return "internal error";
    case rlxInvalidArgument:
        return "invalid argument";
    case rlxInvalidUsage:
        return "invalid usage";
    case rlxRemoteError:
        return "another rank failed";
    case rlxInProgress:
        return "still in progress";
    case rlxTimeout:
        return "timed out";
    case rlxMismatch:
        return "ranks disagree";
    case rlxAborted:
        return "aborted";
    case rlxUnsupported:
        return "not supported";
    case rlxMaxResult:
        break;
    }
    return "unknown result";
}

rlxResult_t rlxSetLastError(rlxResult_t result, const char *message)
{
    return RLX_FAIL(result, "%s", message ? message : "");
}

rlxResult_t rlxProgressRegister(rlxProgressCallback_t callback, void *user, int flags)
{
    RLX_NEED(callback);
    if (flags != RLX_PROGRESS_THIS_THREAD && flags != RLX_PROGRESS_ANY_THREAD)
        return RLX_REFUSE("%s: unknown flags %d", __func__, flags);
    return rlx_progress_add(callback, user, flags == RLX_PROGRESS_ANY_THREAD);
}

rlxResult_t rlxProgressDeregister(rlxProgressCallback_t callback, void *user)
{
    rlx_progress_remove(callback, user);
    return rlxSuccess;
}

rlxResult_t rlxGetVersion(int *version)
{
    RLX_NEED(version);
    *version = RLX_VERSION_CODE;
    return rlxSuccess;
}

static char build_info[512];

static void describe_build(void)
{
    snprintf(build_info, sizeof build_info,
             "version: %d.%d.%d\ncompiler: %s\nCUDA: %s\nCPU loops: %s\n", RLX_MAJOR, RLX_MINOR,
             RLX_PATCH, RLX_BUILD_COMPILER, RLX_BUILD_CUDA, rlx_reduce_isa());
}

const char *rlxGetBuildInfo(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, describe_build);
    return build_info;
}

rlxResult_t rlxGetDeviceCount(int *count)
{
    const char *why = "";
    RLX_NEED(count);
    *count = rlx_gpu_count(&why);
    return *count ? rlxSuccess : rlx_error_repeat(rlxSuccess, why);
}

rlxResult_t rlxGetDeviceInfo(int device, rlxDeviceInfo_t *info)
{
    rlxDeviceInfo_t own = {.size = sizeof own};
    RLX_TRY(RLX_SIZED_CHECK(__func__, info));
    RLX_TRY(rlx_gpu_describe(device, &own));
    rlx_sized_copy(info, &own);
    return rlxSuccess;
}

rlxResult_t rlxGetNetVersion(const char *name, const char **version)
{
    RLX_NEED(name);
    RLX_NEED(version);
    const rlx_builtin_net *net = rlx_net_registry_find(name);
    if (!net)
        return RLX_REFUSE("rlxGetNetVersion: rlx has no network \"%.64s\"", name);
    const rlx_loaded_net loaded = net->load();
    *version = loaded.version;
    return loaded.api ? rlxSuccess : rlx_error_repeat(rlxSuccess, loaded.why);
}

rlxResult_t rlxGetUcxVersion(const char **version) { return rlxGetNetVersion("ucx", version); }

rlxResult_t rlxGetLocalRank(int *localRank)
{
    RLX_NEED(localRank);
    return rlx_launcher_local_rank(localRank);
}

rlxResult_t rlxGetSettingCount(int *count)
{
    RLX_NEED(count);
    *count = rlx_settings_count();
    return rlxSuccess;
}

rlxResult_t rlxGetSettingInfo(int index, rlxSettingInfo_t *info)
{
    rlx_settings settings = {0};
    rlxSettingInfo_t own = {.size = sizeof own};
    RLX_TRY(RLX_SIZED_CHECK(__func__, info));
    if (index < 0 || index >= rlx_settings_count())
        return RLX_REFUSE("rlxGetSettingInfo: there is no setting number %d", index);

    const rlxResult_t result = rlx_settings_describe(index, &own, &settings);
    const bool is_algo = strcmp(own.name, "RLX_ALGO") == 0,
               is_net = strcmp(own.name, "RLX_NET") == 0;
    if (is_algo || is_net)
        (is_algo ? rlx_algorithm_list : rlx_net_registry_list)(own.accepts, sizeof own.accepts);
    rlx_sized_copy(info, &own);
    RLX_TRY(result);
    return is_algo  ? rlx_planner_check(&settings)
           : is_net ? rlx_net_registry_check(&settings)
                    : result;
}

rlxResult_t rlxLogMessage(int isWarning, const char *message)
{
    RLX_NEED(message);
    rlx_log(isWarning ? RLX_LOG_WARN : RLX_LOG_INFO, "%s", message);
    return rlxSuccess;
}

rlxResult_t rlxSetSettingDefault(const char *name, const char *value)
{
    RLX_NEED(name);
    return rlx_settings_set_default(name, value, rlx_check_setting_names);
}

const char *rlxGetCollectiveName(rlxCollective_t collective)
{
    return (unsigned)collective < RLX_COLLECTIVES ? rlx_collective_names[collective] : NULL;
}

const char *rlxGetAlgorithmName(rlxCollective_t collective, int index)
{
    const rlx_algorithm *algorithm =
        rlxGetCollectiveName(collective) && index >= 0 ? rlx_algorithm_at(collective, index) : NULL;
    return algorithm ? algorithm->name : NULL;
}

rlxResult_t rlxGetPlacement(int device, rlxPlacement_t *placement)
{
    rlx_settings settings;
    rlxDeviceInfo_t exists;
    RLX_TRY(RLX_SIZED_CHECK(__func__, placement));
    RLX_TRY(rlx_settings_load(&settings));
    if (device != RLX_DEVICE_NONE)
        RLX_TRY(rlx_gpu_describe(device, &exists));

    const rlx_machine *machine = rlx_this_machine(true);
    const rlx_affinity here = rlx_affinity_here(rlx_gpu_pci(device));
    rlx_placement found = rlx_placement_anywhere(&here);
    rlx_placement_locate(&found, machine, &here);
    RLX_TRY(rlx_placement_choose_devices(&found, &here, 1, settings.ifname));
    rlxPlacement_t own = {sizeof own, machine->source, .position = found.parts[rlxMemDevice],
                          .numaNode = found.numa[rlxMemDevice]};
    snprintf(own.interfaceName, sizeof own.interfaceName, "%s", found.interface.text);
    snprintf(own.rdmaPort, sizeof own.rdmaPort, "%s", found.port.text);
    rlx_sized_copy(placement, &own);
    return rlxSuccess;
}
