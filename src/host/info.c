/* <rlx/info.h>, and the other calls that need no communicator. */
#include "algos/algorithm.h"
#include "host/comm.h"
#include "host/fold/fold.h"
#include "transport/net/builtin.h"

#include <stdio.h>
#include <string.h>

rlxResult_t rlxSetLastError(rlxResult_t result, const char *message)
{
    return RLX_FAIL(result, "%s", message ? message : "");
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
             RLX_PATCH, RLX_BUILD_COMPILER, RLX_BUILD_CUDA, rlx_fold_isa());
}

const char *rlxGetBuildInfo(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, describe_build);
    return build_info;
}

/* A later release's structs may be longer, never shorter. */
#define CHECK_STRUCT(pointer)                                                                      \
    do {                                                                                           \
        RLX_NEED(pointer);                                                                         \
        if ((pointer)->size < sizeof *(pointer))                                                   \
            return RLX_REFUSE("%s: set %s->size to the struct's size", __func__, #pointer);        \
    } while (0)

rlxResult_t rlxGetDeviceCount(int *count)
{
    const char *why = "";
    RLX_NEED(count);
    *count = rlx_gpu_count(&why);
    return *count ? rlxSuccess : rlx_error_repeat(rlxSuccess, why);
}

rlxResult_t rlxGetDeviceInfo(int device, rlxDeviceInfo_t *info)
{
    CHECK_STRUCT(info);
    return rlx_gpu_describe(device, info);
}

rlxResult_t rlxGetUcxVersion(const char **version)
{
    const char *why = "";
    RLX_NEED(version);
    const bool loaded = rlx_net_ucx(&why);
    *version = loaded ? rlx_net_ucx_version() : "";
    return loaded ? rlxSuccess : rlx_error_repeat(rlxSuccess, why);
}

rlxResult_t rlxGetSettingCount(int *count)
{
    RLX_NEED(count);
    *count = rlx_settings_count();
    return rlxSuccess;
}

rlxResult_t rlxGetSettingInfo(int index, rlxSettingInfo_t *info)
{
    rlx_settings settings;
    CHECK_STRUCT(info);
    if (index < 0 || index >= rlx_settings_count())
        return RLX_REFUSE("rlxGetSettingInfo: there is no setting number %d", index);

    const rlxResult_t result = rlx_settings_describe(index, info, &settings);
    if (strcmp(info->name, "RLX_ALGO") != 0)
        return result;
    rlx_algorithm_list(info->accepts, sizeof info->accepts);
    return result != rlxSuccess ? result : rlx_planner_check(&settings);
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

rlxResult_t rlxCommGetPlan(rlxComm_t comm, rlxCollective_t collective, size_t bytes,
                           rlxMemKind_t kind, rlxPlan_t *plan)
{
    const rlx_topology *topology;
    RLX_ENTER(comm);
    RLX_TRY(rlx_check_collective(__func__, collective));
    CHECK_STRUCT(plan);
    RLX_TRY(rlx_comm_topology(comm, __func__, kind, &topology));
    rlx_planner_choose(topology, &comm->settings, (rlx_call_kind)collective, bytes, plan);
    return rlxSuccess;
}
