/* Joins the job in whichever way its launcher allows. */
#include "check.h"

#include <stdlib.h>
#include <string.h>

#ifdef CHECK_HAVE_MPI
#include <rlx/mpi.h>
#endif

/* A check should not take ten minutes to say that a rank is missing. */
#define DEFAULT_TIMEOUT 60

static bool is_set(const char *name)
{
    const char *value = getenv(name);
    return value && *value;
}

#ifdef CHECK_HAVE_MPI
static bool in_mpi;

/* mpirun gives each process its rank, but not rank 0's address. */
static bool needs_mpi(void)
{
    return (is_set("OMPI_COMM_WORLD_SIZE") || is_set("PMI_SIZE")) && !is_set("RLX_COMM_ID") &&
           !is_set("MASTER_ADDR");
}

static rlxResult_t join_through_mpi(rlxComm_t *comm, const rlxConfig_t *config)
{
    const char *launched =
        getenv(is_set("OMPI_COMM_WORLD_SIZE") ? "OMPI_COMM_WORLD_SIZE" : "PMI_SIZE");
    int size = 0;

    in_mpi = MPI_Init(NULL, NULL) == MPI_SUCCESS;
    if (in_mpi)
        MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (!launched || size != strtol(launched, NULL, 10))
        return rlxSetLastError(rlxInvalidUsage,
                               "this launcher does not belong to the MPI that rlx-info was built "
                               "with: set RLX_COMM_ID to rank 0's host:port");
    return rlxCommInitMPI(comm, MPI_COMM_WORLD, config);
}
#endif

/* Each of a node's ranks takes the next GPU, as most programs have it. */
static rlxResult_t pick_device(rlxConfig_t *config)
{
    const char *wanted = getenv("RLX_DEVICE");
    int gpus = 0, local_rank = 0;

    if (wanted && *wanted && !strcasestr(wanted, "auto"))
        return rlxSuccess;
    rlxResult_t result = rlxGetDeviceCount(&gpus);
    if (result == rlxSuccess)
        result = rlxGetLocalRank(&local_rank);
    config->device = gpus > 0 ? local_rank % gpus : RLX_DEVICE_NONE;
    return result;
}

rlxResult_t check_join(rlxComm_t *comm)
{
    rlxConfig_t config = RLX_CONFIG_INITIALIZER;
    const rlxResult_t result = pick_device(&config);

    if (result != rlxSuccess)
        return result;
    if (!is_set("RLX_TIMEOUT"))
        config.timeout = DEFAULT_TIMEOUT;
#ifdef CHECK_HAVE_MPI
    if (needs_mpi())
        return join_through_mpi(comm, &config);
#endif
    return rlxCommInitEnv(comm, &config);
}

void check_leave(rlxComm_t comm)
{
    rlxCommDestroy(comm);
#ifdef CHECK_HAVE_MPI
    if (in_mpi)
        MPI_Finalize();
#endif
}
