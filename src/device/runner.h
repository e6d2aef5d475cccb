/* One rank's means of running the kernel. Its functions need the rank's context to be current. */
#ifndef RLX_DEVICE_RUNNER_H
#define RLX_DEVICE_RUNNER_H

#include "base/settings.h"
#include "device/encoder.h"
#include "device/pool.h"

/* How many captures may take turns with one rank's calls. */
#define RLX_OPEN_CAPTURES 8

typedef struct {
    CUevent event;
    cuuint64_t capture;
    bool recorded;
} rlx_captured_launch;

typedef struct {
    rlx_gpu_rank me;
    CUmodule module;
    CUfunction kernel, signal_kernel;
    int threads;
    int resident_blocks; /* that the GPU holds at once */
    CUstream stream;     /* for setting up; it waits for none of the application's */
    CUdeviceptr memory;  /* the channels, the distances and the scratch */
    rlx_pool pool;
    rlx_encoder encoder;

    /* A rank's launches never overlap, whichever streams or graphs they are in. */
    CUevent last_launch;
    unsigned long long last_stream; /* its mark, if it had one */
    bool in_graphs;                 /* so a replay on any stream may be the last launch */
    rlx_captured_launch last_captured[RLX_OPEN_CAPTURES]; /* the most recent capture first */
    CUevent relay;                                        /* from one stream to another */
} rlx_runner;

/* Loads the kernel and does everything else that could wait behind a running one. A runner of all
 * zeros may be closed, and so may one whose opening failed. */
rlxResult_t rlx_runner_open(rlx_runner *runner, CUdevice device, const rlx_settings *settings,
                            int numa);
void rlx_runner_close(rlx_runner *runner);

/* Allocates the channels. Local copies can run after this; other steps need the links. `me` has all
 * but the addresses and strides of what is allocated here. */
rlxResult_t rlx_runner_prepare(rlx_runner *runner, const rlx_gpu_rank *me,
                               const rlx_geometry *geometry);

/* `links` has one channel's incoming links, then its outgoing ones. */
rlxResult_t rlx_runner_set_links(rlx_runner *runner, unsigned channel, const rlx_gpu_link *links);
rlxResult_t rlx_runner_get_links(rlx_runner *runner, unsigned channel, rlx_gpu_link *links);

rlxResult_t rlx_runner_set_distances(rlx_runner *runner, unsigned region, const uint64_t *by_rank);

/* These wait until the copy is done. */
rlxResult_t rlx_runner_write(rlx_runner *runner, CUdeviceptr to, const void *from, size_t bytes);
rlxResult_t rlx_runner_read(rlx_runner *runner, void *to, CUdeviceptr from, size_t bytes);

#endif
