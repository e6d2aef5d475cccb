#include "host/comm.h"

#include "base/clock.h"
#include "base/log.h"
#include "host/group.h"

#include <rlx/info.h>

static void release(rlxComm_t comm)
{
    /* First, as its thread may still be in a callback that looks at the communicator. */
    rlx_engine_close(&comm->engine);
    if (comm->gpu)
        rlx_gpu_close(comm);
    rlx_memory_close(&comm->memory);
    rlx_operators_close(&comm->operators);
    rlx_node_close(&comm->node);
    rlx_roster_close(&comm->roster);
    rlx_bootstrap_close(&comm->bootstrap);
    *(volatile uint64_t *)&comm->magic = 0;
    free(comm);
}

static rlxResult_t open_parts(rlxComm_t comm)
{
    rlx_bootstrap *b = &comm->bootstrap;
    RLX_TRY(rlx_roster_open(&comm->roster, b, &comm->settings,
                            comm->binding.ordinal != RLX_DEVICE_NONE));
    RLX_TRY(rlx_bootstrap_agree(b, "meeting on the nodes",
                                rlx_node_open(&comm->node, &comm->roster, b, &comm->settings)));
    rlx_health_init(&comm->health, &comm->node);
    RLX_TRY(rlx_bootstrap_agree(b, "opening host links",
                                rlx_engine_open(&comm->engine, b, &comm->health, &comm->settings)));
    if (!comm->roster.all_have_gpus)
        return rlxSuccess;
    /* This barrier also keeps any rank from launching a kernel that waits, while another still
     * makes driver calls that would wait for that kernel. */
    return rlx_bootstrap_agree(b, "opening GPU links", rlx_gpu_open(comm));
}

rlxResult_t rlx_comm_create(rlx_bootstrap *bootstrap, const rlx_settings *settings,
                            const rlx_binding *binding, rlxComm_t *comm)
{
    rlxComm_t c = calloc(1, sizeof *c);
    if (!c) {
        const rlxResult_t result =
            rlx_bootstrap_agree(bootstrap, "init", RLX_NO_MEMORY("a communicator"));
        rlx_bootstrap_close(bootstrap);
        return result;
    }
    c->bootstrap = *bootstrap;
    c->settings = *settings;
    c->binding = *binding;
    rlx_memory_init(&c->memory);
    rlx_operators_init(&c->operators);

    const rlxResult_t result = open_parts(c);
    if (result != rlxSuccess) {
        rlx_error error = {0};
        rlx_error_keep(&error, result);
        release(c);
        return rlx_error_raise(&error);
    }
    RLX_INFO("rank %d of %d is ready, on GPU %d (-1 is none)", c->roster.rank, c->roster.nranks,
             binding->ordinal);
    c->magic = RLX_COMM_MAGIC;
    *comm = c;
    return rlxSuccess;
}

rlxResult_t rlx_comm_check_gpu(rlxComm_t comm, const char *function)
{
    const char *why = "the communicator was made without one";
    if (comm->gpu)
        return rlxSuccess;
    if (comm->binding.ordinal != RLX_DEVICE_NONE)
        why = "some rank of the communicator has none";
    else if (comm->settings.device != RLX_DEVICE_NONE)
        rlx_gpu_count(&why);
    return RLX_REFUSE_AS(
        rlxErrorWrongDevice,
        "%s: this needs a GPU, but %s; for host memory, pass RLX_STREAM_HOST or rlxMemHost",
        function, why);
}

rlxResult_t rlx_comm_after_exchange(rlxComm_t comm, rlxResult_t result)
{
    return comm->bootstrap.open && comm->node.bootstrap->open
               ? result
               : rlx_health_fail(&comm->health, result);
}

rlxResult_t rlxCommFinalize(rlxComm_t comm)
{
    RLX_TRY(rlx_comm_check(comm, __func__));
    RLX_TRY(rlx_check_not_in_callback(__func__));
    while (atomic_load(&comm->engine.open_handles) || atomic_load(&comm->engine.finishing))
        rlx_sleep(100e-6);
    if (comm->gpu)
        RLX_TRY(rlx_health_fail(&comm->health, rlx_gpu_drain(comm)));
    return rlx_health_check(&comm->health);
}

rlxResult_t rlxCommDestroy(rlxComm_t comm)
{
    if (!comm)
        return rlxSuccess;
    RLX_TRY(rlx_comm_check(comm, __func__));
    RLX_TRY(rlx_check_not_in_callback(__func__));

    const size_t unfinished = atomic_load(&comm->engine.open_handles);
    if (unfinished)
        return RLX_BLAME(rlxInvalidUsage, rlxErrorWork, RLX_NO_RANK,
                         "rlxCommDestroy: rank %d has %zu unfinished work handle%s; wait for the "
                         "work, or call rlxCommFinalize, first",
                         comm->roster.rank, unfinished, unfinished == 1 ? "" : "s");
    if (rlx_group_uses(comm))
        return RLX_FAIL(
            rlxInvalidUsage,
            "rlxCommDestroy: the open group has a call on this communicator; end the group first");
    release(comm);
    return rlxSuccess;
}

rlxResult_t rlxCommGetAsyncError(rlxComm_t comm, rlxResult_t *error)
{
    RLX_TRY(rlx_comm_check(comm, __func__));
    RLX_NEED(error);
    *error = rlx_health_check(&comm->health);
    return rlxSuccess;
}

const char *rlxGetLastError(rlxComm_t comm)
{
    if (comm && comm->magic == RLX_COMM_MAGIC && rlx_health_check(&comm->health) != rlxSuccess)
        return comm->health.failure.message;
    return rlx_error_last();
}

rlxResult_t rlxGetLastErrorDetails(rlxComm_t comm, rlxErrorDetails_t *details)
{
    RLX_NEED(details);
    if (details->size < sizeof *details)
        return RLX_REFUSE("%s: set details->size to the struct's size", __func__);
    const bool failed =
        comm && comm->magic == RLX_COMM_MAGIC && rlx_health_check(&comm->health) != rlxSuccess;
    rlx_error_explain(failed ? &comm->health.failure : NULL, details);
    return rlxSuccess;
}

rlxResult_t rlxCommCount(rlxComm_t comm, int *nranks)
{
    RLX_TRY(rlx_comm_check(comm, __func__));
    RLX_NEED(nranks);
    *nranks = comm->roster.nranks;
    return rlxSuccess;
}

rlxResult_t rlxCommUserRank(rlxComm_t comm, int *rank)
{
    RLX_TRY(rlx_comm_check(comm, __func__));
    RLX_NEED(rank);
    *rank = comm->roster.rank;
    return rlxSuccess;
}

rlxResult_t rlxCommCuDevice(rlxComm_t comm, int *device)
{
    RLX_TRY(rlx_comm_check(comm, __func__));
    RLX_NEED(device);
    *device = comm->binding.ordinal;
    return rlxSuccess;
}
