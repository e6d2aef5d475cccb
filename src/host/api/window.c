/* The public calls on windows: buffers of the program's own that other ranks' GPUs put into, and
 * signals that count. A put goes through the RMA agent where the origin cannot map the window. */
#include "host/api/call.h"
#include "host/api/init.h"

/* Each rank has these words for each peer and index. The last two count in device memory, so that a
 * replayed graph goes on counting. */
enum { ARRIVED, SENT, AWAITED, SIGNAL_WORDS };

static rlxResult_t open_signals(rlxComm_t comm)
{
    const size_t bytes =
        (size_t)comm->core.team.nranks * RLX_WINDOW_SIGNALS * SIGNAL_WORDS * sizeof(uint64_t);
    void *signals;
    RLX_TRY(rlx_comm_allocate(&signals, bytes, rlxMemDevice, comm));
    void *zeros = calloc(1, bytes);
    rlxResult_t result = zeros ? rlx_gpu_write(comm->gpu, (uint64_t)signals, zeros, bytes)
                               : RLX_NO_MEMORY("the windows' signals");
    free(zeros);
    result = rlx_comm_agree(comm, "clearing the windows' signals", result);
    if (result == rlxSuccess)
        comm->window_signals = (uint64_t)signals;
    else
        rlx_heap_give_back(&comm->memory.heaps[rlxMemDevice], signals);
    return result;
}

static rlxResult_t check_window(rlxComm_t comm, rlx_heap_window *window, const rlxWindow_t *handle)
{
    static const char function[] = "rlxCommWindowRegister";
    const rlx_api_call c = {function, comm, .stream = NULL};
    if (!handle)
        return RLX_REFUSE("%s: the pointer for the window is NULL", function);
    RLX_TRY(rlx_comm_check_gpu(comm, function));
    if (window->bytes >= RLX_MAX_WINDOW_BYTES || window->number >= RLX_MAX_WINDOWS)
        return RLX_REFUSE("%s: a window has under 1 TiB, and a communicator makes under %d of them",
                          function, RLX_MAX_WINDOWS);
    return rlx_call_check_buffer(&c, "buffer", &window->base, window->bytes, rlxUint8, NULL);
}

static rlxResult_t map_window(rlxComm_t comm, const rlx_heap_window *window)
{
    bool maps_all = false;
    RLX_TRY(
        rlx_comm_agree(comm, "mapping a window", rlx_gpu_map_window(comm->gpu, window, &maps_all)));
    RLX_TRY(rlx_bootstrap_all(&comm->core.bootstrap, &maps_all));
    return maps_all ? rlxSuccess : rlx_comm_open_agent(comm);
}

static rlxResult_t add_window(rlxComm_t comm, rlx_heap_window window, rlxWindow_t *handle)
{
    rlx_heap *heap = &comm->memory.heaps[rlxMemDevice];
    RLX_TRY(rlx_comm_agree(comm, "rlxCommWindowRegister", check_window(comm, &window, handle)));
    if (!comm->window_signals)
        RLX_TRY(open_signals(comm));
    RLX_TRY(rlx_bootstrap_allgather(&comm->core.bootstrap, &window.bytes, sizeof window.bytes,
                                    &window.sizes));
    /* No rank names it to an RMA agent that does not know it yet. */
    rlxResult_t result =
        rlx_comm_agree(comm, "rlxCommWindowRegister", rlx_heap_add_window(heap, window));
    if (result == rlxSuccess)
        result = map_window(comm, &window);
    if (result != rlxSuccess) {
        rlx_gpu_unmap_window(comm->gpu, window.number);
        rlx_heap_remove_window(heap, window.number);
        return result;
    }
    comm->windows_made++;
    if (handle)
        *handle = (rlxWindow_t)(uintptr_t)window.number;
    return rlxSuccess;
}

static rlxResult_t run_register(rlx_init *init)
{
    rlxComm_t comm = init->parent;
    const rlx_heap_window window = {comm->windows_made + 1, (uint64_t)init->window.buffer,
                                    .bytes = init->window.bytes};
    RLX_TRY(rlx_comm_check_usable(comm, "rlxCommWindowRegister"));
    rlx_comm_before_exchange(comm);
    return rlx_comm_after_exchange(comm, add_window(comm, window, init->window.handle));
}

rlxResult_t rlxCommWindowRegister(rlxComm_t comm, void *buffer, size_t bytes, rlxWindow_t *window)
{
    rlx_init init = {.parent = comm, .window = {buffer, bytes, window}, .run = run_register};
    if (window)
        *window = NULL;
    return rlx_init_submit_setup(&init, __func__);
}

static rlxResult_t refuse_window(const char *function)
{
    return RLX_REFUSE("%s: the window is not one of this communicator's, or has been deregistered",
                      function);
}

rlxResult_t rlxCommWindowDeregister(rlxComm_t comm, rlxWindow_t window)
{
    RLX_ENTER(comm);
    if (window && !rlx_heap_remove_window(&comm->memory.heaps[rlxMemDevice], (uintptr_t)window))
        return refuse_window(__func__);
    if (window)
        rlx_gpu_unmap_window(comm->gpu, (uintptr_t)window);
    return rlxSuccess;
}

static rlxResult_t begin(rlx_api_call *c, int peer)
{
    RLX_TRY(rlx_comm_check_usable(c->comm, c->function));
    RLX_TRY(rlx_call_choose_path(c));
    if (rlx_call_is_on_host(c))
        return RLX_REFUSE_AS(rlxErrorWrongDevice, "%s needs a CUDA stream", c->function);
    if (!c->comm->window_signals)
        return RLX_FAIL(rlxInvalidUsage,
                        "%s: the communicator has never had a window; register one", c->function);
    return rlx_comm_check_peer(c->comm, c->function, peer);
}

static rlxResult_t put(rlx_api_call *c, uint64_t from, size_t bytes, int peer, uint64_t number,
                       size_t offset)
{
    uint64_t size;
    RLX_TRY(begin(c, peer));
    if (!rlx_heap_find_window(&c->comm->memory.heaps[rlxMemDevice], number, peer, &size))
        return refuse_window(c->function);
    if (offset > size || bytes > size - offset)
        return RLX_REFUSE_VALUE(rlxErrorInvalidBuffer, rlxQuantityBytes,
                                size - rlx_min(offset, size), bytes,
                                "%s: %zu bytes at offset %zu do not fit rank %d's window of %llu",
                                c->function, bytes, offset, peer, (unsigned long long)size);
    RLX_TRY(rlx_call_check_buffer(c, "src", &from, bytes, rlxUint8, NULL));
    const rlx_gpu_transfer transfer = {RLX_GPU_PUT, rlx_window_address(peer, number, offset), from,
                                       .bytes = bytes};
    rlx_byte_counter_add(&c->comm->bytes_put, bytes, c->entry);
    return rlx_gpu_access(c->comm->gpu, &transfer, c->stream);
}

rlxResult_t rlxWindowPut(rlxWindow_t window, size_t offset, const void *src, size_t bytes, int peer,
                         rlxComm_t comm, rlxStream_t stream)
{
    rlx_api_call c = {__func__, comm, .stream = stream};
    RLX_TRY(rlx_call_enter(&c));
    return rlx_call_leave(&c, put(&c, (uint64_t)src, bytes, peer, (uintptr_t)window, offset));
}

static uint64_t signal_word(rlxComm_t comm, int peer, int index, int word)
{
    return comm->window_signals +
           (((size_t)peer * RLX_WINDOW_SIGNALS + index) * SIGNAL_WORDS + word) * sizeof(uint64_t);
}

/* A signal raises the peer's word for this rank, and a wait watches this rank's for the peer. */
static rlxResult_t count_signals(rlx_api_call *c, bool waits, int peer, int index, int count)
{
    rlx_allocation place;
    RLX_TRY(begin(c, peer));
    if (index < 0 || index >= RLX_WINDOW_SIGNALS)
        return RLX_REFUSE("%s: index is %d, but takes 0 to %d", c->function, index,
                          RLX_WINDOW_SIGNALS - 1);
    if (count < 0)
        return RLX_REFUSE("%s: count is %d, but takes 0 or more", c->function, count);

    rlx_heap *heap = &c->comm->memory.heaps[rlxMemDevice];
    const int rank = c->comm->core.team.rank;
    const uint64_t word = signal_word(c->comm, waits ? peer : rank, index, ARRIVED);
    if (!rlx_heap_locate(heap, word, &place))
        return RLX_FAIL(rlxInternalError, "%s: the signals have been freed", c->function);
    const rlx_gpu_transfer transfer = {
        waits ? RLX_GPU_WAIT : RLX_GPU_SIGNAL,
        {peer, rlxMemDevice, place.segment, word - heap->segments[place.segment].base},
        count,
        .counter = signal_word(c->comm, peer, index, waits ? AWAITED : SENT)};
    return rlx_gpu_access(c->comm->gpu, &transfer, c->stream);
}

rlxResult_t rlxWindowSignal(int index, int peer, rlxComm_t comm, rlxStream_t stream)
{
    rlx_api_call c = {__func__, comm, .stream = stream};
    RLX_TRY(rlx_call_enter(&c));
    return rlx_call_leave(&c, count_signals(&c, false, peer, index, 1));
}

rlxResult_t rlxWindowWait(int index, int count, int peer, rlxComm_t comm, rlxStream_t stream)
{
    rlx_api_call c = {__func__, comm, .stream = stream};
    RLX_TRY(rlx_call_enter(&c));
    return rlx_call_leave(&c, count_signals(&c, true, peer, index, count));
}
