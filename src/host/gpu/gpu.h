/* A communicator's device path: all that host/api/ and the RMA agent ask of a GPU. This folder
 * provides it, or no_gpu.c alone in a build without CUDA.
 *
 * It has no lock. As in NCCL, one application thread at a time queues a communicator's stream
 * calls. The functions that the watchdog's thread or the agent's calls say so. */
#pragma once

#include "base/traffic.h"
#include "host/core/task.h"
#include "host/mem/memory.h"

typedef struct rlx_gpu_path rlx_gpu_path;

/* With none, `why` gets the reason. */
int rlx_gpu_count(const char **why);
rlxResult_t rlx_gpu_describe(int ordinal, rlxDeviceInfo_t *info);

/* As rlx_pci_address(), for an ordinal that exists; or RLX_NO_PCI for RLX_DEVICE_NONE. */
int64_t rlx_gpu_pci(int ordinal);

/* `wanted` is an ordinal, RLX_DEVICE_NONE or RLX_DEVICE_AUTO. It looks at the thread's context. */
rlxResult_t rlx_gpu_bind(int wanted, rlx_binding *binding);

rlxResult_t rlx_gpu_allocate(const rlx_binding *binding, void **ptr, size_t bytes);
rlxResult_t rlx_gpu_free(const rlx_binding *binding, void *ptr);

/* Refuses memory that only a GPU can reach. */
rlxResult_t rlx_gpu_check_host_buffer(const char *function, const char *name, uint64_t at);

/* Collective, where every rank has a GPU. `*path` is to be closed even if this fails, unless it is
 * NULL. */
rlxResult_t rlx_gpu_open(rlx_comm_core *core, const rlx_memory *memory, rlx_gpu_path **path);
void rlx_gpu_close(rlx_gpu_path *gpu);

/* Collective, while no rank has a call queued or a send unreceived. */
rlxResult_t rlx_gpu_suspend(rlx_gpu_path *gpu);
rlxResult_t rlx_gpu_resume(rlx_gpu_path *gpu);

/* The bytes of device memory that suspending would free, and those that it would not. */
void rlx_gpu_count_memory(rlx_gpu_path *gpu, uint64_t *suspendable, uint64_t *persistent);

/* Waits for everything that was queued. A failed launch is let end, since the caller will report
 * it.
 */
rlxResult_t rlx_gpu_drain(rlx_gpu_path *gpu);

/* If the communicator has failed, its launches end soon, whatever would hold them. */
void rlx_gpu_release_streams(rlx_gpu_path *gpu);

/* As rlx_engine_find_unreceived(), for sends on streams. Only closing may follow. */
rlxResult_t rlx_gpu_find_unreceived(rlx_gpu_path *gpu);

rlxResult_t rlx_gpu_read_traffic(rlx_gpu_path *gpu, rlx_traffic *by_rank);

/* For the watchdog's tick. It makes no driver call. */
void rlx_gpu_poll(void *path);

/* See rlxCommHoldFailedStreams(). */
void rlx_gpu_hold_failed_streams(rlx_gpu_path *gpu);

rlx_topology *rlx_gpu_topology(rlx_gpu_path *gpu);
void rlx_gpu_describe_paths(rlx_gpu_path *gpu, rlxGpuPaths_t *paths);

rlxResult_t rlx_gpu_check_stream(rlx_gpu_path *gpu, const char *function, rlxStream_t stream);

/* For a call that waits for its stream: refuses one that is being captured. */
rlxResult_t rlx_gpu_check_not_capturing(rlx_gpu_path *gpu, const char *function,
                                        rlxStream_t stream);

/* Refuses memory that the GPU cannot reach, makes `*at` the GPU's address for it, and says whether
 * it is an ordinary allocation, which a peer GPU in this process can read. */
rlxResult_t rlx_gpu_check_buffer(rlx_gpu_path *gpu, const char *function, const char *name,
                                 uint64_t *at, uint64_t bytes, rlxStream_t stream, bool *ordinary);

/* Collective: adds segment `index` to the device heap, on all ranks or on none. */
rlxResult_t rlx_gpu_grow_heap(rlx_gpu_path *gpu, size_t index, uint64_t bytes, uint64_t *base);

/* Keeps this rank's part of segment `index` allocated until the caller takes 1 from the result. */
atomic_int *rlx_gpu_retain_heap(rlx_gpu_path *gpu, size_t index);

/* Has the ranks in other processes map a registered buffer, if they can and it is worth it. Any
 * thread may call these. Unless the first returns NULL, its result goes to the second. */
void *rlx_gpu_register(rlx_gpu_path *gpu, uint64_t at, uint64_t bytes);
void rlx_gpu_deregister(rlx_gpu_path *gpu, void *exported);

/* Queues those of the tasks that have a stream. */
rlxResult_t rlx_gpu_run(rlx_task *tasks, size_t count);

/* One-sided calls */

typedef struct {
    enum { RLX_GPU_PUT, RLX_GPU_GET, RLX_GPU_SIGNAL, RLX_GPU_WAIT, RLX_GPU_FLUSH } kind;
    rlx_sym_address address;
    uint64_t own; /* this rank's buffer, or the signal's value */
    uint64_t bytes;
    /* For a signal or a wait: 0, or a word to which `own` is added to give the value. Such a wait
     * is for the rank in `address`, on this rank's copy of the signal. */
    uint64_t counter;
} rlx_gpu_transfer;

/* Whether every rank's GPU has every other's memory mapped. Otherwise they need an RMA agent. */
bool rlx_gpu_maps_all(rlx_gpu_path *gpu);

/* The GPU's address for `address`, or 0. */
uint64_t rlx_gpu_map(rlx_gpu_path *gpu, rlx_sym_address address);

/* Collective: maps the node's parts of a window, where they can be. Unless `*maps_all` is then true
 * on every rank, puts need an RMA agent. Unmapping accepts a window that is not mapped. */
rlxResult_t rlx_gpu_map_window(rlx_gpu_path *gpu, const rlx_heap_window *window, bool *maps_all);
void rlx_gpu_unmap_window(rlx_gpu_path *gpu, uint64_t number);

rlxResult_t rlx_gpu_access(rlx_gpu_path *gpu, const rlx_gpu_transfer *transfer, rlxStream_t stream);

/* Queues a copy of `count` elements within this rank, in the order of its stream calls. The steps
 * are in elements. */
rlxResult_t rlx_gpu_copy_strided(rlx_gpu_path *gpu, void *to, size_t to_step, const void *from,
                                 size_t from_step, size_t count, size_t element_bytes,
                                 rlxStream_t stream);

/* For the RMA agent's thread, without the agent's lock. These say whether a stream is about to ask
 * for a transfer through the bounce buffer; take one that it has asked for, if any; and let the
 * stream go on after a success. */
bool rlx_gpu_expects_relay(rlx_gpu_path *gpu);
const rlx_gpu_transfer *rlx_gpu_take_relay(rlx_gpu_path *gpu, char **piece);
void rlx_gpu_end_relay(rlx_gpu_path *gpu);

/* For serving other ranks, on any thread. They return when the copy or the store is done. */
rlxResult_t rlx_gpu_write(rlx_gpu_path *gpu, uint64_t to, const void *from, size_t bytes);
rlxResult_t rlx_gpu_read(rlx_gpu_path *gpu, void *to, uint64_t from, size_t bytes);
rlxResult_t rlx_gpu_signal(rlx_gpu_path *gpu, uint64_t at, uint64_t value);
