/* One-sided calls on a stream.
 *
 * To a GPU that this one has mapped, a put is a copy, and a get or a signal is a kernel. Any
 * other goes piece by piece through a pinned buffer: the stream wakes the RMA agent's thread with a
 * host function, and a kernel hands it the request and waits until it has been carried out. */
#include "host/gpu/path.h"

#include <string.h>

#define PIECE_BYTES (4 * RLX_MIB)

/* At the start of the pinned buffer. A rank's stream calls never overlap, so one is enough. */
typedef struct {
    rlx_gpu_transfer transfer;
    _Alignas(RLX_LINE) _Atomic uint64_t posted;
    _Alignas(RLX_LINE) _Atomic uint64_t done;
    _Alignas(RLX_LINE) char piece[];
} bounce_buffer;

_Static_assert(sizeof(rlx_gpu_transfer) <= sizeof((rlx_signal_args *)0)->request,
               "a kernel carries the request");

rlxResult_t rlx_gpu_open_bounce_buffer(rlx_gpu_path *gpu)
{
    rlx_pinned *memory = &gpu->bounce_buffer;
    if (memory->device)
        return rlxSuccess;
    return rlx_pinned_open_private(memory, sizeof(bounce_buffer) + PIECE_BYTES,
                                   &gpu->core->team.placement);
}

/* On the origin's stream */

static void CUDA_CB announce(void *arg)
{
    rlx_gpu_path *gpu = arg;
    atomic_fetch_add(&gpu->announced, 1);
    rlx_doorbell_ring(&rlx_node_own_entry(&gpu->core->node)->service_doorbell);
}

static rlxResult_t hand_over(rlx_gpu_path *gpu, const rlx_gpu_transfer *t, CUstream stream)
{
    const CUdeviceptr at = gpu->bounce_buffer.device;
    rlx_signal_args args = {.request_at = at,
                            .counter_at = t->counter,
                            .addend = t->own,
                            .total_at = at + offsetof(bounce_buffer, transfer.own),
                            .store_at = at + offsetof(bounce_buffer, posted),
                            .store = 1,
                            .wait_at = at + offsetof(bounce_buffer, done),
                            .wait_for = 1};
    memcpy(args.request, t, sizeof *t);
    RLX_TRY(RLX_CU(LaunchHostFunc, stream, announce, gpu));
    return rlx_launch_signal(&gpu->runner, args, stream);
}

/* Ends one of a relayed get's pieces. */
static rlxResult_t copy_in(rlx_gpu_path *gpu, uint64_t to, uint64_t from, uint64_t bytes,
                           uint64_t earlier_bytes, CUstream stream)
{
    const rlx_copy_args args = {
        .to = to, .from = from, .count = bytes, .owner = -1, .earlier_bytes = earlier_bytes};
    return rlx_launch_copy(&gpu->runner, args, stream);
}

static rlxResult_t relay_in_pieces(rlx_gpu_path *gpu, rlx_gpu_transfer t, CUstream stream)
{
    const CUdeviceptr piece = gpu->bounce_buffer.device + offsetof(bounce_buffer, piece);
    const uint64_t first = t.own;
    for (uint64_t left = t.bytes; left;
         left -= t.bytes, t.own += t.bytes, t.address.offset += t.bytes) {
        t.bytes = rlx_min(left, PIECE_BYTES);
        if (t.kind == RLX_GPU_PUT)
            RLX_TRY(RLX_CU(MemcpyAsync, piece, t.own, t.bytes, stream));
        RLX_TRY(hand_over(gpu, &t, stream));
        if (t.kind == RLX_GPU_GET)
            RLX_TRY(
                copy_in(gpu, t.own, piece, t.bytes, left == t.bytes ? t.own - first : 0, stream));
    }
    return rlxSuccess;
}

static rlxResult_t get_mapped(rlx_gpu_path *gpu, const rlx_gpu_transfer *t, CUdeviceptr mapped,
                              CUstream stream)
{
    const int local_rank = rlx_layout_local(&gpu->core->team.layout, t->address.rank);
    const rlx_copy_args args = {
        .to = t->own,
        .from = mapped,
        .count = t->bytes,
        .owner = gpu->core->node.same_process[local_rank] ? -1 : t->address.rank};
    return rlx_launch_copy(&gpu->runner, args, stream);
}

static rlxResult_t queue_transfer(rlx_gpu_path *gpu, const rlx_gpu_transfer *t, CUdeviceptr mapped,
                                  CUstream stream)
{
    rlx_signal_args args = {
        .counter_at = t->counter, .addend = t->own, .store = t->own, .wait_for = t->own};
    if (t->kind == RLX_GPU_WAIT) {
        rlx_gpu_show_timeout(gpu);
        args.wait_at = mapped;
        args.signaller = t->counter ? t->address.rank + 1 : 0;
        return rlx_launch_signal(&gpu->runner, args, stream);
    }
    args.store_at = mapped;
    if (t->kind == RLX_GPU_SIGNAL)
        return mapped ? rlx_launch_signal(&gpu->runner, args, stream) : hand_over(gpu, t, stream);
    if (!mapped)
        return relay_in_pieces(gpu, *t, stream);
    return t->kind == RLX_GPU_PUT ? RLX_CU(MemcpyAsync, mapped, t->own, t->bytes, stream)
                                  : get_mapped(gpu, t, mapped, stream);
}

/* The target's copy has to pass the kernels there that may be waiting for it, one for each rank in
 * the context, so it needs a hardware queue beyond theirs. This rank's context stands in for the
 * target's. */
static rlxResult_t check_relay(rlx_gpu_path *gpu, int peer)
{
    const char *blocking = getenv("CUDA_LAUNCH_BLOCKING");
    const int sharers = gpu->context_sharers, queues = rlx_driver_hardware_queues();
    if (blocking && strcmp(blocking, "1") == 0)
        return RLX_FAIL(rlxInvalidUsage,
                        "rank %d cannot map the GPU of rank %d, and one-sided calls to such a GPU "
                        "would deadlock under CUDA_LAUNCH_BLOCKING=1: unset it",
                        gpu->core->team.rank, peer);
    if (sharers >= queues)
        return RLX_FAIL(rlxInvalidUsage,
                        "rank %d cannot map the GPU of rank %d, and one-sided calls to such a GPU "
                        "would deadlock under CUDA_DEVICE_MAX_CONNECTIONS=%d: set it to %d or more",
                        gpu->core->team.rank, peer, queues, sharers + 1);
    return rlxSuccess;
}

/* For such a call, following the last one is all that it takes. */
static bool has_no_work(const rlx_gpu_transfer *t, CUdeviceptr mapped)
{
    return t->kind == RLX_GPU_FLUSH ||
           ((t->kind == RLX_GPU_PUT || t->kind == RLX_GPU_GET) && (t->own == mapped || !t->bytes));
}

static rlxResult_t queue_in_order(rlx_gpu_path *gpu, const rlx_gpu_transfer *t, CUstream stream)
{
    rlx_order *order = &gpu->runner.order;
    rlx_capture capture;
    rlx_sym_address address = t->address;
    if (t->kind == RLX_GPU_WAIT)
        address.rank = gpu->core->team.rank;
    const CUdeviceptr mapped = t->kind == RLX_GPU_FLUSH ? 0 : rlx_gpu_map(gpu, address);
    RLX_TRY(rlx_launch_find_capture(&stream, 1, &capture));
    if (has_no_work(t, mapped))
        return rlx_order_wait(order, stream, capture);
    if (!mapped)
        RLX_TRY(check_relay(gpu, t->address.rank));
    /* CUDA does not say what is left of the memory of a process that has ended. The get's kernel
     * checks again. */
    if (t->kind == RLX_GPU_GET &&
        atomic_load(&gpu->core->node.departures[t->address.rank]) == RLX_PEER_ENDED)
        return rlx_node_report_left(&gpu->core->node, t->address.rank,
                                    "its memory in rlxGet on a stream");
    RLX_TRY(rlx_order_follow_last(order, stream, capture));
    RLX_TRY(queue_transfer(gpu, t, mapped, stream));
    return rlx_order_become_last(order, stream, capture);
}

rlxResult_t rlx_gpu_access(rlx_gpu_path *gpu, const rlx_gpu_transfer *transfer, rlxStream_t stream)
{
    rlxResult_t result = rlx_driver_enter(gpu->core->binding.context);
    if (result == rlxSuccess)
        result = rlx_driver_leave(queue_in_order(gpu, transfer, stream));
    return result == rlxInvalidUsage ? result : rlx_health_fail(&gpu->core->health, result);
}

/* On the origin's RMA agent */

bool rlx_gpu_expects_relay(rlx_gpu_path *gpu) { return atomic_load(&gpu->announced) > 0; }

const rlx_gpu_transfer *rlx_gpu_take_relay(rlx_gpu_path *gpu, char **piece)
{
    bounce_buffer *d = rlx_gpu_expects_relay(gpu) ? gpu->bounce_buffer.host : NULL;
    if (!d || !atomic_load_explicit(&d->posted, memory_order_acquire))
        return NULL;
    atomic_store(&d->posted, 0);
    atomic_fetch_sub(&gpu->announced, 1);
    *piece = d->piece;
    return &d->transfer;
}

/* After a failure the kernel sees the stop word instead. */
void rlx_gpu_end_relay(rlx_gpu_path *gpu)
{
    bounce_buffer *d = gpu->bounce_buffer.host;
    atomic_store_explicit(&d->done, 1, memory_order_release);
}

/* On the target's RMA agent. These wait for no stream of the application's. */

rlxResult_t rlx_gpu_write(rlx_gpu_path *gpu, uint64_t to, const void *from, size_t bytes)
{
    RLX_TRY(rlx_driver_begin_setup(gpu->core->binding.context));
    return rlx_driver_end_setup(rlx_runner_write(&gpu->runner, to, from, bytes));
}

rlxResult_t rlx_gpu_read(rlx_gpu_path *gpu, void *to, uint64_t from, size_t bytes)
{
    RLX_TRY(rlx_driver_begin_setup(gpu->core->binding.context));
    return rlx_driver_end_setup(rlx_runner_read(&gpu->runner, to, from, bytes));
}

rlxResult_t rlx_gpu_signal(rlx_gpu_path *gpu, uint64_t at, uint64_t value)
{
    RLX_TRY(rlx_driver_begin_setup(gpu->core->binding.context));
    return rlx_driver_end_setup(
        rlx_launch_signal_now(&gpu->runner, (rlx_signal_args){.store_at = at, .store = value}));
}

/* Strided copies, for arrays */

static rlxResult_t copy_in_order(rlx_runner *runner, rlx_copy_args args, CUstream stream)
{
    rlx_capture capture;
    RLX_TRY(rlx_launch_find_capture(&stream, 1, &capture));
    RLX_TRY(rlx_order_follow_last(&runner->order, stream, capture));
    RLX_TRY(rlx_launch_copy(runner, args, stream));
    return rlx_order_become_last(&runner->order, stream, capture);
}

rlxResult_t rlx_gpu_copy_strided(rlx_gpu_path *gpu, void *to, size_t to_step, const void *from,
                                 size_t from_step, size_t count, size_t element_bytes,
                                 rlxStream_t stream)
{
    const rlx_copy_args args = {.to = (uint64_t)to,
                                .to_stride = to_step * element_bytes,
                                .from = (uint64_t)from,
                                .from_stride = from_step * element_bytes,
                                .count = count,
                                .element_bytes = element_bytes};
    rlxResult_t result = rlx_driver_enter(gpu->core->binding.context);
    if (result == rlxSuccess)
        result = rlx_driver_leave(copy_in_order(&gpu->runner, args, stream));
    return result == rlxInvalidUsage ? result : rlx_health_fail(&gpu->core->health, result);
}
