/* Operators beyond the plain ones: the bitwise ones, and pre-multiplied sums. */
#include "host/api/call.h"

#include <string.h>

/* Handles are not reused for a billion calls, so one that is stale or foreign is recognised. */
#define FIRST_HANDLE (1 << 30)
static atomic_uint handles_made;

/* With `remove`, the operator is forgotten. */
static bool find(rlxComm_t comm, rlxRedOp_t handle, bool remove, rlx_premul *found)
{
    bool known = false;
    pthread_mutex_lock(&comm->operators_lock);
    for (size_t i = 0; i < comm->operators.count && !known; i++) {
        *found = comm->operators.at[i];
        known = found->handle == handle;
        if (known && remove)
            comm->operators.at[i] = comm->operators.at[--comm->operators.count];
    }
    pthread_mutex_unlock(&comm->operators_lock);
    return known;
}

rlxResult_t rlx_comm_find_operator(rlxComm_t comm, const char *function, rlxRedOp_t handle,
                                   rlxDataType_t type, rlx_op *op, rlx_operation *operation)
{
    if (handle >= rlxBitAnd && handle <= rlxBitXor) {
        *op = RLX_OP_AND + (handle - rlxBitAnd);
        if (rlx_types[type].is_float)
            return RLX_REFUSE_AS(rlxErrorUnsupportedType, "%s: %s takes integers, not %s", function,
                                 rlx_op_names[*op], rlx_types[type].name);
        return rlxSuccess;
    }

    rlx_premul premul;
    if (!find(comm, handle, false, &premul))
        return RLX_REFUSE("%s: unknown operator %d; one that was made must be this communicator's, "
                          "and not destroyed",
                          function, (int)handle);
    if (premul.type != type)
        return RLX_REFUSE_VALUE(rlxErrorTypeMismatch, rlxQuantityType, premul.type, type,
                                "%s: the operator was made for %s, not %s", function,
                                rlx_types[premul.type].name, rlx_types[type].name);
    *op = RLX_OP_PREMUL;
    operation->scalar = premul.scalar;
    operation->scalar_bytes = premul.is_address ? rlx_types[type].bytes : 0;
    return rlxSuccess;
}

rlxResult_t rlxRedOpCreatePreMulSum(rlxRedOp_t *op, void *scalar, rlxDataType_t type,
                                    rlxScalarResidence_t residence, rlxComm_t comm)
{
    RLX_ENTER(comm);
    RLX_NEED(op);
    RLX_NEED(scalar);
    RLX_TRY(rlx_check_type(type, __func__));
    if (residence != rlxScalarDevice && residence != rlxScalarHostImmediate)
        return RLX_REFUSE("%s: unknown residence %d", __func__, (int)residence);

    rlx_premul premul = {FIRST_HANDLE + atomic_fetch_add(&handles_made, 1) % FIRST_HANDLE, type, 0,
                         residence == rlxScalarDevice};
    if (premul.is_address) {
        premul.scalar = (uint64_t)scalar;
    } else {
        RLX_TRY(rlx_check_host_bytes(comm, __func__, "scalar", scalar, rlx_types[type].bytes));
        memcpy(&premul.scalar, scalar, rlx_types[type].bytes);
    }

    pthread_mutex_lock(&comm->operators_lock);
    const bool kept = RLX_PUSH(comm->operators, premul);
    pthread_mutex_unlock(&comm->operators_lock);
    if (!kept)
        return RLX_NO_MEMORY("an operator");
    *op = premul.handle;
    return rlxSuccess;
}

rlxResult_t rlxRedOpDestroy(rlxRedOp_t op, rlxComm_t comm)
{
    rlx_premul unused;
    RLX_ENTER(comm);
    if (!find(comm, op, true, &unused))
        return RLX_REFUSE(
            "rlxRedOpDestroy: operator %d was not made on this communicator, or has been destroyed",
            (int)op);
    return rlxSuccess;
}
