/* Making an rlx communicator from an MPI one.
 *
 * These functions are compiled into the program, against its own MPI, so librlx links none. */
#ifndef RLX_MPI_H
#define RLX_MPI_H

#include <mpi.h>
#include <rlx/rlx.h>

#ifdef __cplusplus
extern "C" {
#endif

static inline rlxResult_t rlxCheckMPI(MPI_Comm mpi)
{
    int started = 0, ended = 0, inter = 0;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (!started || ended)
        return rlxSetLastError(rlxInvalidUsage, "MPI is not running: call MPI_Init first");
    if (mpi == MPI_COMM_NULL || MPI_Comm_test_inter(mpi, &inter) != MPI_SUCCESS || inter)
        return rlxSetLastError(rlxInvalidArgument, "rlx needs an MPI intra-communicator");
    return rlxSuccess;
}

/** Join a communicator with the ranks of `mpi`, all of which call this. MPI carries only the ID.
 * `config` may be NULL. */
static inline rlxResult_t rlxCommInitMPI(rlxComm_t *comm, MPI_Comm mpi, const rlxConfig_t *config)
{
    struct {
        rlxUniqueId id;
        rlxResult_t result;
    } root = {{{0}}, rlxSuccess};
    int rank = 0, nranks = 0;
    const rlxResult_t usable = rlxCheckMPI(mpi);

    if (comm)
        *comm = RLX_COMM_NULL;
    if (usable != rlxSuccess)
        return usable;
    MPI_Comm_rank(mpi, &rank);
    MPI_Comm_size(mpi, &nranks);
    if (rank == 0)
        root.result = rlxGetUniqueId(&root.id);
    if (MPI_Bcast(&root, (int)sizeof root, MPI_BYTE, 0, mpi) != MPI_SUCCESS)
        return rlxSetLastError(rlxSystemError, "MPI_Bcast of the communicator's ID failed");
    if (root.result != rlxSuccess && rank != 0)
        return rlxSetLastError(rlxRemoteError, "rank 0 could not make the communicator's ID");
    if (root.result != rlxSuccess)
        return root.result;
    return rlxCommInitRankConfig(comm, nranks, root.id, rank, config);
}

/** This rank's place among the ranks of `mpi` on its node, to pick a GPU by. All of them call it.
 */
static inline rlxResult_t rlxGetLocalRankMPI(int *localRank, MPI_Comm mpi)
{
    MPI_Comm node;
    const rlxResult_t usable = rlxCheckMPI(mpi);

    if (usable != rlxSuccess)
        return usable;
    if (!localRank)
        return rlxSetLastError(rlxInvalidArgument, "rlxGetLocalRankMPI: localRank is NULL");
    if (MPI_Comm_split_type(mpi, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node) != MPI_SUCCESS)
        return rlxSetLastError(rlxSystemError, "MPI_Comm_split_type failed");
    MPI_Comm_rank(node, localRank);
    MPI_Comm_free(&node);
    return rlxSuccess;
}

#ifdef __cplusplus
}
#endif

#endif
