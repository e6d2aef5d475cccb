/* The device path's state, for the files of this folder. gpu.h says which threads use it. */
#pragma once

#include "device/launch.h"
#include "host/gpu/gpu.h"
#include "transport/gpu/exports.h"
#include "transport/gpu/link.h"
#include "transport/gpu/proxy.h"

/* The watchdog's thread times a kernel's wait for a signal with this. */
typedef struct {
    uint64_t wait; /* as the kernel shows it */
    double since;
    bool warned;
} rlx_signal_timer;

/* A path that has to prove itself at init. All ranks agree on it. */
typedef struct {
    bool is_on;
    char why_not[RLX_MESSAGE_BYTES];
} rlx_gpu_option;

typedef struct {
    uint64_t number;
    rlx_gpu_region region;
} rlx_gpu_window;

struct rlx_gpu_path {
    rlx_comm_core *core;
    const rlx_memory *memory;
    rlx_runner runner;
    rlx_planner planner;
    rlx_gpu_peers peers;
    rlx_gpu_links links;
    unsigned clique_first_mapped_region; /* the lowest region that all peers have mapped */
    bool hides_calls; /* a dedicated kernel may have run, and not shown its call */
    bool is_suspended;
    rlx_pinned control;
    rlx_gpu_region heap[RLX_MAX_SEGMENTS];
    RLX_VECTOR(rlx_gpu_window) windows;
    rlx_gpu_exports exports; /* only in a clique that has several processes, or multicast */
    rlx_gpu_option multicast, gpudirect;

    rlx_signal_timer signal_timer;
    atomic_int drainers;      /* threads in rlx_gpu_drain() */
    atomic_bool has_given_up; /* since rlx_gpu_release_streams() */

    int context_sharers; /* ranks of this communicator in this rank's context, itself included */
    int hardware_queues;
    bool warned_of_queues;

    /* What has passed the checks, so that a repeated call need not ask the driver again. */
    _Atomic(CUstream) checked_stream;
    _Atomic uint64_t checked_buffers[64][2];

    /* Only if there are other nodes. */
    rlx_proxy_fifo fifo;
    rlx_proxy_client proxy;

    /* Only for one-sided calls to GPUs that are not mapped. */
    rlx_pinned bounce_buffer;
    atomic_int announced; /* requests that are on the bounce buffer, or about to be */
};

/* Zeroed room for one channel's links, to be freed; or NULL. */
rlx_gpu_link *rlx_gpu_new_link_table(rlx_gpu_path *gpu);

rlxResult_t rlx_gpu_wait_for_kernels(rlx_gpu_path *gpu);

/* The steps that init and resume share. The first two are collective: on the node, and among all.
 * The rank's context is current. */
rlxResult_t rlx_gpu_open_arenas(rlx_gpu_path *gpu);
rlxResult_t rlx_gpu_open_fifo(rlx_gpu_path *gpu);
rlxResult_t rlx_gpu_install_links(rlx_gpu_path *gpu);

/* Collective: runs `change` with the rank's context current, on all ranks or on none. */
rlxResult_t rlx_gpu_in_context(rlx_gpu_path *gpu, rlxResult_t (*change)(rlx_gpu_path *));

/* These three are collective too, need the context, and fail on all ranks if they do on one. The
 * last gives a clique's region of virtual memory a multicast object. */
rlxResult_t rlx_gpu_prove_multicast(rlx_gpu_path *gpu);
rlxResult_t rlx_gpu_prove_gpudirect(rlx_gpu_path *gpu);
rlxResult_t rlx_gpu_bind_region(rlx_gpu_path *gpu, rlx_gpu_region *region);

static inline uint32_t rlx_gpu_heap_row(size_t segment) { return 1 + segment; }

/* Whether the address lies in memory from rlxMemAlloc(), which every peer GPU in this process may
 * use. If so, it gives the allocation. */
bool rlx_gpu_find_allocation(uint64_t at, CUdeviceptr *start, size_t *bytes);

/* Fails if a mappable peer's part of the region, which messages call `what`, is not mapped. */
rlxResult_t rlx_gpu_check_mapped(rlx_gpu_path *gpu, const rlx_gpu_region *region, const char *what);

/* Opens the bounce buffer, if it is not open yet. The rank's context is current. */
rlxResult_t rlx_gpu_open_bounce_buffer(rlx_gpu_path *gpu);

static inline rlx_gpu_status *rlx_gpu_status_of(const rlx_node *node, int local_rank)
{
    return &node->control->entries[local_rank].progress[rlxMemDevice].status;
}

/* Lets kernels see the communicator's present timeout. */
void rlx_gpu_show_timeout(rlx_gpu_path *gpu);

/* Messages to different peers start on different channels, so that small ones do not queue up. */
static inline unsigned rlx_gpu_first_channel(int from, int to, int nranks, unsigned channels)
{
    return (unsigned)(to - from - 1 + nranks) % nranks % channels;
}

/* Collective: runs the kernel once, to write to and read from each mapped arena, and marks the
 * peers for which that did not work as not mappable. Advertised peer access is sometimes broken. */
rlxResult_t rlx_gpu_prove_links(rlx_gpu_path *gpu);
