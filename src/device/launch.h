/* Puts programs on streams, as one kernel. The streams' context must be current. */
#ifndef RLX_DEVICE_LAUNCH_H
#define RLX_DEVICE_LAUNCH_H

#include "device/runner.h"

#define RLX_MAX_JOBS RLX_COUNT_OF(((rlx_kernel_args *)0)->jobs)

/* The graph is NULL, and the number 0, if the stream is not being captured. */
typedef struct {
    CUgraph graph;
    cuuint64_t number;
    unsigned long long
        stream_mark; /* outside a capture: tells the first stream from all others, ever; or 0 */
} rlx_capture;

/* Refuses streams that are not all in the same capture, or all in none. */
rlxResult_t rlx_launch_find_capture(const CUstream *streams, size_t nstreams, rlx_capture *capture);

/* Runs each runner's finished program after all that the streams hold, and before all that they get
 * later. */
rlxResult_t rlx_launch(rlx_runner *const *runners, size_t nrunners, const CUstream *streams,
                       size_t nstreams, rlx_capture capture);

/* These bracket other work on a stream, to give it a place in the order of the rank's launches. */
rlxResult_t rlx_launch_follow_last(rlx_runner *runner, CUstream stream, rlx_capture capture);
rlxResult_t rlx_launch_become_last(rlx_runner *runner, CUstream stream, rlx_capture capture);

/* They fill in what concerns stopping. The second runs it on the runner's own stream, and waits. */
rlxResult_t rlx_launch_signal(const rlx_runner *runner, rlx_signal_args args, CUstream stream);
rlxResult_t rlx_launch_signal_now(const rlx_runner *runner, rlx_signal_args args);

#endif
