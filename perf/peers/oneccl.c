/* Puts oneCCL under MPI's collectives, as Open MPI puts UCC there, so that --compare mpi times it.
 * scripts/compare preloads this into benchmarks that were built for Intel MPI.
 *
 * Only calls on floats go to oneCCL. The others, which the benchmarks make to meet and to gather
 * their times, go on to MPI by its profiling interface. */
#include <mpi.h>
#include <stddef.h>
#include <stdio.h>

/* oneCCL's C interface, whose own header compiles only as C++. */
typedef struct {
    char bytes[4096];
} unique_id;
enum { SUM = 0, FLOAT = 7 };
int onecclGetUniqueId(unique_id *id);
int onecclCommInitRank(void **comm, size_t nranks, unique_id id, int rank);
int onecclCommDestroy(void *comm);
const char *onecclGetErrorString(int result);
typedef int reducing_fn(const void *, void *, size_t, int type, int op, void *comm, void *stream);
typedef int copying_fn(const void *, void *, size_t, int type, void *comm, void *stream);
reducing_fn onecclAllReduce, onecclReduceScatter;
copying_fn onecclAllGather, onecclAllToAll;
int onecclBroadcast(const void *, void *, size_t, int type, int root, void *comm, void *stream);
int onecclReduce(const void *, void *, size_t, int type, int op, int root, void *comm,
                 void *stream);

static void *world;

static int require(int result)
{
    if (result != 0) {
        fprintf(stderr, "oneCCL failed: %s\n", onecclGetErrorString(result));
        PMPI_Abort(MPI_COMM_WORLD, 1);
    }
    return MPI_SUCCESS;
}

/* oneCCL makes MPI calls from a thread of its own, unless it is told to use the caller's. */
int MPI_Init_thread(int *argc, char ***argv, int required, int *provided)
{
    unique_id id = {0};
    int rank, nranks;
    (void)required;
    PMPI_Init_thread(argc, argv, MPI_THREAD_MULTIPLE, provided);
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &nranks);
    if (rank == 0)
        require(onecclGetUniqueId(&id));
    PMPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    return require(onecclCommInitRank(&world, nranks, id, rank));
}

int MPI_Finalize(void)
{
    require(onecclCommDestroy(world));
    return PMPI_Finalize();
}

int MPI_Allreduce(const void *sendbuf, void *recvbuf, int count, MPI_Datatype datatype, MPI_Op op,
                  MPI_Comm comm)
{
    if (datatype != MPI_FLOAT || op != MPI_SUM || sendbuf == MPI_IN_PLACE)
        return PMPI_Allreduce(sendbuf, recvbuf, count, datatype, op, comm);
    return require(onecclAllReduce(sendbuf, recvbuf, count, FLOAT, SUM, world, NULL));
}

int MPI_Reduce(const void *sendbuf, void *recvbuf, int count, MPI_Datatype datatype, MPI_Op op,
               int root, MPI_Comm comm)
{
    if (datatype != MPI_FLOAT || op != MPI_SUM)
        return PMPI_Reduce(sendbuf, recvbuf, count, datatype, op, root, comm);
    return require(onecclReduce(sendbuf == MPI_IN_PLACE ? recvbuf : sendbuf, recvbuf, count, FLOAT,
                                SUM, root, world, NULL));
}

int MPI_Reduce_scatter_block(const void *sendbuf, void *recvbuf, int recvcount,
                             MPI_Datatype datatype, MPI_Op op, MPI_Comm comm)
{
    if (datatype != MPI_FLOAT || op != MPI_SUM || sendbuf == MPI_IN_PLACE)
        return PMPI_Reduce_scatter_block(sendbuf, recvbuf, recvcount, datatype, op, comm);
    return require(onecclReduceScatter(sendbuf, recvbuf, recvcount, FLOAT, SUM, world, NULL));
}

int MPI_Bcast(void *buffer, int count, MPI_Datatype datatype, int root, MPI_Comm comm)
{
    if (datatype != MPI_FLOAT)
        return PMPI_Bcast(buffer, count, datatype, root, comm);
    return require(onecclBroadcast(buffer, buffer, count, FLOAT, root, world, NULL));
}

int MPI_Allgather(const void *sendbuf, int sendcount, MPI_Datatype sendtype, void *recvbuf,
                  int recvcount, MPI_Datatype recvtype, MPI_Comm comm)
{
    if (recvtype != MPI_FLOAT || sendbuf == MPI_IN_PLACE)
        return PMPI_Allgather(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, comm);
    return require(onecclAllGather(sendbuf, recvbuf, recvcount, FLOAT, world, NULL));
}

int MPI_Alltoall(const void *sendbuf, int sendcount, MPI_Datatype sendtype, void *recvbuf,
                 int recvcount, MPI_Datatype recvtype, MPI_Comm comm)
{
    if (recvtype != MPI_FLOAT || sendbuf == MPI_IN_PLACE)
        return PMPI_Alltoall(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, comm);
    return require(onecclAllToAll(sendbuf, recvbuf, recvcount, FLOAT, world, NULL));
}
