/* The host's half of NCCL's device-side API (nccl_device.h). Its kernels read NCCL's own
 * structures, so whatever would prepare those fails. The queries have no way to fail, and describe
 * ranks of which none can load from or store to another. */
#include "comm.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters) */

/* Rank i of a team is (i - rank) * stride ranks on from the caller. */
typedef struct {
    int nranks, rank, stride;
} team;

static ncclResult_t refuse(const char *function)
{
    return NCCL_FAIL(ncclInvalidUsage,
                     "%s: this libnccl.so.2 is rlx's, which does not have NCCL's device-side API",
                     function);
}

NCCL_EXPORT(ncclResult_t, ncclDevCommCreate, ncclComm_t comm, const void *requirements, void *made)
{
    return refuse(__func__);
}

NCCL_EXPORT(ncclResult_t, ncclDevCommDestroy, ncclComm_t comm, const void *made)
{
    return refuse(__func__);
}

NCCL_EXPORT(ncclResult_t, ncclLsaBarrierCreateRequirement, team members, int barriers, void *handle,
            void *requirement)
{
    return refuse(__func__);
}

NCCL_EXPORT(ncclResult_t, ncclGinBarrierCreateRequirement, ncclComm_t comm, team members,
            int barriers, void *handle, void *requirement)
{
    return refuse(__func__);
}

NCCL_EXPORT(ncclResult_t, ncclLLA2ACreateRequirement, int blocks, int slots, void *handle,
            void *requirement)
{
    return refuse(__func__);
}

/* A slot carries 8 bytes. */
NCCL_EXPORT(int, ncclLLA2ACalcSlots, int elements, int element_bytes)
{
    return elements * ((element_bytes + 7) / 8);
}

/* It is empty if `comm` is not ready. */
static team world(ncclComm_t comm, const char *function)
{
    team all = {.stride = 1};
    if (nccl_comm_enter(comm, function, NCCL_NEEDS_RANKS) == ncclSuccess) {
        rlxCommCount(comm->rlx, &all.nranks);
        nccl_comm_leave(comm, rlxCommUserRank(comm->rlx, &all.rank));
    }
    return all;
}

NCCL_EXPORT(team, ncclTeamWorld, ncclComm_t comm) { return world(comm, __func__); }
NCCL_EXPORT(team, ncclTeamRail, ncclComm_t comm) { return world(comm, __func__); }
NCCL_EXPORT(team, ncclTeamLsa, ncclComm_t comm) { return (team){1, 0, 1}; }

NCCL_EXPORT(int, ncclTeamRankToWorld, ncclComm_t comm, team members, int rank)
{
    return world(comm, __func__).rank + (rank - members.rank) * members.stride;
}

NCCL_EXPORT(int, ncclTeamRankToLsa, ncclComm_t comm, team members, int rank)
{
    return (rank - members.rank) * members.stride;
}

/* NOLINTEND(misc-unused-parameters) */
