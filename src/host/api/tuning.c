/* The calls that ask about a communicator's plans and rates, and that record new ones. */
#include "host/api/tuning.h"

#include "algos/schedule/dedicated.h"
#include "base/sized.h"
#include "host/api/comm.h"
#include "host/tuning/file.h"

#include <string.h>

rlxResult_t rlxCommGetPlan(rlxComm_t comm, rlxCollective_t collective, size_t bytes,
                           rlxMemKind_t kind, rlxPlan_t *plan)
{
    rlxPlan_t own = {.size = sizeof own};
    RLX_ENTER(comm);
    RLX_TRY(rlx_check_collective(collective, __func__));
    RLX_TRY(RLX_SIZED_CHECK(__func__, plan));
    RLX_TRY(rlx_comm_check_memory(comm, __func__, kind));
    rlx_planner_choose(comm->core.topologies[kind], &comm->core.settings, (rlx_call_kind)collective,
                       bytes, &own);
    rlx_sized_copy(plan, &own);
    return rlxSuccess;
}

rlxResult_t rlxCommGetKernelName(rlxComm_t comm, rlxCollective_t collective, size_t bytes,
                                 rlxDataType_t type, rlxRedOp_t op, int symmetric,
                                 const char **name)
{
    RLX_ENTER(comm);
    RLX_NEED(name);
    RLX_TRY(rlx_check_collective(collective, __func__));
    RLX_TRY(rlx_check_type(type, __func__));
    RLX_TRY(rlx_comm_check_memory(comm, __func__, rlxMemDevice));
    const rlx_call_kind kind = (rlx_call_kind)collective;
    const rlx_topology *topology = comm->core.topologies[rlxMemDevice];
    rlx_chunking chunking = rlx_planner_dedicate(
        topology, kind, rlx_planner_choose(topology, &comm->core.settings, kind, bytes, NULL),
        bytes);
    chunking.zero_copy_flags = symmetric && comm->core.settings.zero_copy;
    const uint32_t call = rlx_call_word(kind, type, op == rlxSum ? RLX_OP_SUM : RLX_OP_PROD, 0);
    *name = rlx_kernel_names[rlx_dedicated_computes(call, comm->core.settings.reproducible)
                                 ? rlx_chunking_kernel(&chunking)
                                 : RLX_KERNEL_INTERPRETER];
    return rlxSuccess;
}

rlxResult_t rlxCommGetGpuPaths(rlxComm_t comm, rlxGpuPaths_t *paths)
{
    RLX_ENTER(comm);
    RLX_TRY(RLX_SIZED_CHECK(__func__, paths));
    RLX_TRY(rlx_comm_check_gpu(comm, __func__));
    rlxGpuPaths_t own;
    rlx_gpu_describe_paths(comm->gpu, &own);
    rlx_sized_copy(paths, &own);
    return rlxSuccess;
}

rlxResult_t rlxCommGetRates(rlxComm_t comm, rlxMemKind_t kind, rlxRates_t *rates)
{
    RLX_ENTER(comm);
    RLX_TRY(RLX_SIZED_CHECK(__func__, rates));
    RLX_TRY(rlx_comm_check_memory(comm, __func__, kind));
    const rlxRates_t own = rlx_cost_rates(comm->core.topologies[kind]);
    rlx_sized_copy(rates, &own);
    return rlxSuccess;
}

rlxResult_t rlx_rates_read(const char *function, rlxRates_t *own, const rlxRates_t *rates)
{
    *own = (rlxRates_t){.size = sizeof *own};
    if (rates)
        RLX_TRY(RLX_SIZED_READ(function, own, rates));
    for (const rlx_rate *rate = rlx_rates; rate->name; rate++) {
        const double value = rlx_rate_get(rate, own);
        if (value != 0 && !rlx_rate_is_valid(value))
            return RLX_REFUSE("%s: %s is %g, but takes " RLX_RATE_RANGE " %s", function, rate->name,
                              value, rate->unit);
    }
    return rlxSuccess;
}

/* The caller's list has its own stride, which is the size of its first entry. */
static rlxResult_t read_choices(const char *function, rlxChoice_t *own, const rlxChoice_t *choices,
                                int count)
{
    for (int i = 0; i < count; i++) {
        const rlxChoice_t *choice = (const void *)((const char *)choices + i * choices->size);
        if (choice->size != choices->size)
            return RLX_REFUSE("%s: choice %d has another `size` than the first", function, i);
        RLX_TRY(RLX_SIZED_READ(function, &own[i], choice));
        RLX_TRY(rlx_check_collective(own[i].collective, function));
        if (!own[i].algorithm || own[i].algorithm[strcspn(own[i].algorithm, " #\n")])
            return RLX_REFUSE("%s: choice %d has no algorithm's name", function, i);
    }
    return rlxSuccess;
}

static rlxResult_t save(const char *function, const char *path, const rlx_shape *shape,
                        const rlxTuning_t *tuning, double timeout)
{
    rlxTuning_t own;
    rlxRates_t rates;
    RLX_TRY(RLX_SIZED_READ(function, &own, tuning));
    RLX_TRY(rlx_rates_read(function, &rates, own.rates));
    if (own.nchoices < 0 || (own.nchoices > 0 && !own.choices))
        return RLX_REFUSE("%s: nchoices is %d%s", function, own.nchoices,
                          own.nchoices < 0 ? "" : ", but choices is NULL");

    rlxChoice_t *choices = calloc((size_t)own.nchoices + 1, sizeof *choices);
    if (!choices)
        return RLX_NO_MEMORY("a tuning file");
    rlxResult_t result = read_choices(function, choices, own.choices, own.nchoices);
    own.rates = &rates;
    own.choices = choices;
    if (result == rlxSuccess)
        result = rlx_tuning_write(path, shape, &own, timeout);
    free(choices);
    return result;
}

rlxResult_t rlxCommSaveTuning(rlxComm_t comm, rlxMemKind_t kind, const rlxTuning_t *tuning,
                              const char *path)
{
    RLX_ENTER(comm);
    RLX_TRY(rlx_comm_check_memory(comm, __func__, kind));
    if (!path || !*path)
        return RLX_REFUSE("%s: path is %s", __func__, path ? "empty" : "NULL");
    const rlx_shape shape = rlx_shape_of(comm->core.topologies[kind]);
    const double timeout = atomic_load(&comm->core.timeout);
    return tuning ? save(__func__, path, &shape, tuning, timeout)
                  : rlx_tuning_write(path, &shape, NULL, timeout);
}
