/* A communicator: one rank's parts, each with its own state. */
#ifndef RLX_HOST_COMM_H
#define RLX_HOST_COMM_H

#include "host/gpu.h"
#include "host/memory.h"
#include "host/operators.h"
#include "host/work.h"

/* The most in one buffer. It keeps every count of slices within 32 bits. */
#define RLX_MAX_BYTES ((uint64_t)1 << 40)

#define RLX_COMM_MAGIC 0x6d6d6f63786c72

struct rlxComm {
    uint64_t magic;
    rlx_binding binding;
    rlx_gpu_side *gpu; /* NULL unless every rank has a GPU */
    rlx_roster roster;
    rlx_node node;
    rlx_engine engine;
    rlx_health health;
    rlx_memory memory;
    rlx_operators operators;
    rlx_bootstrap bootstrap;
    rlx_settings settings;
};

/* Collective. Makes a communicator of ranks that have joined `bootstrap`, and takes that over. */
rlxResult_t rlx_comm_create(rlx_bootstrap *bootstrap, const rlx_settings *settings,
                            const rlx_binding *binding, rlxComm_t *comm);

static inline rlxResult_t rlx_comm_check(rlxComm_t comm, const char *function)
{
    if (!comm || comm->magic != RLX_COMM_MAGIC)
        return RLX_REFUSE("%s: comm is %s", function, comm ? "not a communicator" : "NULL");
    return rlxSuccess;
}

/* For calls that communicate. */
static inline rlxResult_t rlx_comm_check_usable(rlxComm_t comm, const char *function)
{
    RLX_TRY(rlx_comm_check(comm, function));
    RLX_TRY(rlx_check_not_in_callback(function));
    return rlx_health_check(&comm->health);
}

/* Refuses, with the reason, if the communicator has no device side. */
rlxResult_t rlx_comm_check_gpu(rlxComm_t comm, const char *function);

/* Passes on the result of a use of the bootstrap. If that lost its sockets, the communicator fails.
 */
rlxResult_t rlx_comm_after_exchange(rlxComm_t comm, rlxResult_t result);

static inline rlxResult_t rlx_check_type(rlxDataType_t type, const char *function)
{
    return (unsigned)type < rlxNumTypes
               ? rlxSuccess
               : RLX_REFUSE_AS(rlxErrorUnsupportedType, "%s: unknown data type %d", function,
                               (int)type);
}

#endif
