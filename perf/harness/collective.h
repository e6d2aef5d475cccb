/* What a benchmark program tells the harness about its collective. */
#pragma once

#include "api.h"

#include <rlx/info.h>
#include <stdbool.h>

#ifdef PERF_HAVE_MPI
#include <mpi.h>
#define PERF_IF_MPI(function) function
#else
#define PERF_IF_MPI(function) NULL
#endif

/* One rank's arguments, made ready before the clock starts. */
typedef struct {
    void *send, *recv;
    void *peer_send, *peer_recv; /* for the bare loop */
    size_t count, bytes;         /* of one block */
    size_t input_bytes;          /* that this rank has at `send` */
    rlxDataType_t type;
    rlxRedOp_t op;
    int root, rank, nranks;
    bool in_place;
    const perf_api *api;
    rlxComm_t comm; /* that library's */
    rlxStream_t stream;
#ifdef PERF_HAVE_MPI
    MPI_Datatype mpi_type;
    MPI_Op mpi_op;
#endif
} perf_call;

/* A block of a rank's input; with PERF_EVERY_RANK, the reduction of that block over all ranks. */
typedef struct {
    int rank, block;
} perf_origin;
#define PERF_EVERY_RANK (-1)

/* A buffer. In place, a single block lies at its rank's position in the other buffer. */
typedef struct {
    bool block_per_rank; /* else it is one block */
    bool root_only;
} perf_shape;

typedef struct {
    const char *name;
    rlxCollective_t plan; /* rlxMaxCollective if the planner has no part in it */
    perf_shape send, recv;
    bool reduces, no_in_place;
    bool mpi_in_place_differs; /* MPI puts its result elsewhere, so that is not checked */
    /* busbw / algbw is this many times (n-1)/n, or 1 if this is 0. */
    int bus_laps;
    /* What belongs in a block of the output. */
    perf_origin (*origin)(const perf_call *call, int block);
    rlxResult_t (*run)(const perf_call *call);
    int (*run_mpi)(const perf_call *call);
} perf_collective;

static inline bool perf_is_rooted(const perf_collective *c)
{
    return c->send.root_only || c->recv.root_only;
}

/* The whole program. Returns its exit status. */
int perf_main(const perf_collective *collective, int argc, char **argv);
