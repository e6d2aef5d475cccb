/* Asks the driver about a caller's pointers and streams. */
#include "host/gpu/path.h"

#include <sys/uio.h>
#include <unistd.h>

typedef struct {
    unsigned type, managed, ordinary;
    int ordinal;
    CUdeviceptr address, start;
    size_t bytes;
} pointer_attributes;

/* Learns the first `count` facts. Memory that the driver does not know has type 0. */
static rlxResult_t query_pointer(uint64_t at, unsigned count, pointer_attributes *facts)
{
    CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                        CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                                        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                        CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                        CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    void *answers[] = {&facts->type,    &facts->managed, &facts->ordinary, &facts->ordinal,
                       &facts->address, &facts->start,   &facts->bytes};
    *facts = (pointer_attributes){0};
    return RLX_CU(PointerGetAttributes, rlx_min(count, RLX_COUNT_OF(attributes)), attributes,
                  answers, at);
}

rlxResult_t rlx_gpu_check_host_buffer(const char *function, const char *name, uint64_t at)
{
    pointer_attributes facts;
    RLX_TRY(query_pointer(at, 2, &facts));
    if (facts.type == CU_MEMORYTYPE_DEVICE && !facts.managed)
        return RLX_REFUSE_AS(rlxErrorWrongDevice,
                             "%s: %s (%p) is device memory, which the CPU cannot reach; device "
                             "buffers go with a CUDA stream",
                             function, name, (void *)at);
    return rlxSuccess;
}

/* A graph's allocation node has only reserved its addresses, which the driver need not know yet.
 * Unlike host memory, the CPU cannot read there. */
static bool may_be_graph_memory(uint64_t at, CUstream stream)
{
    CUstreamCaptureStatus status;
    char byte;
    const struct iovec to = {&byte, 1}, from = {(void *)at, 1};
    return rlx_cu.StreamGetCaptureInfo(stream, &status, NULL, NULL, NULL, NULL) == CUDA_SUCCESS &&
           status == CU_STREAM_CAPTURE_STATUS_ACTIVE &&
           process_vm_readv(getpid(), &to, 1, &from, 1, 0) != 1;
}

/* The rank's context is current. `*lasts` says whether the verdict holds for later calls too. */
static rlxResult_t check_with_driver(rlx_gpu_path *gpu, const char *function, const char *name,
                                     uint64_t *at, uint64_t bytes, CUstream stream, bool *ordinary,
                                     bool *lasts)
{
    pointer_attributes facts;
    RLX_TRY(query_pointer(*at, UINT_MAX, &facts));
    *lasts = facts.type ? facts.address == *at
                        : rlx_driver_attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS);
    if (!facts.type && (*lasts || may_be_graph_memory(*at, stream)))
        return rlxSuccess;

    const bool on_device = facts.type == CU_MEMORYTYPE_DEVICE && !facts.managed;
    if (on_device && !facts.address)
        return RLX_REFUSE_AS(
            rlxErrorWrongDevice,
            "%s: %s (%p) is on GPU %d, but rank %d is bound to GPU %d, which has no "
            "peer access to it",
            function, name, (void *)*at, facts.ordinal, gpu->core->team.rank,
            gpu->core->binding.ordinal);
    if (!facts.type || !facts.address)
        return RLX_REFUSE_AS(
            rlxErrorWrongDevice,
            "%s: %s (%p) is host memory that the GPU cannot reach; host buffers go "
            "with RLX_STREAM_HOST",
            function, name, (void *)*at);

    if (on_device && !facts.ordinary)
        facts.ordinary = rlx_gpu_find_allocation(*at, &facts.start, &facts.bytes);
    /* Other kinds of memory may be several mappings that lie end to end. */
    if (on_device && facts.ordinary && *at + bytes > facts.start + facts.bytes)
        return RLX_REFUSE_VALUE(rlxErrorInvalidBuffer, rlxQuantityBytes,
                                facts.start + facts.bytes - *at, bytes,
                                "%s: %s (%p) needs %llu bytes, but its allocation ends after %llu",
                                function, name, (void *)*at, (unsigned long long)bytes,
                                (unsigned long long)(facts.start + facts.bytes - *at));
    *ordinary = on_device && facts.ordinary && facts.ordinal == gpu->core->binding.ordinal;
    *at = facts.address;
    return rlxSuccess;
}

/* A buffer that passed is remembered as a hash of its address and size, with `ordinary` in the
 * lowest bit. The program may since have freed it, and got the same address for another kind of
 * memory. The kind matters only once that is registered, so each registration changes all hashes.
 */
rlxResult_t rlx_gpu_check_buffer(rlx_gpu_path *gpu, const char *function, const char *name,
                                 uint64_t *at, uint64_t bytes, rlxStream_t stream, bool *ordinary)
{
    *ordinary = rlx_heap_region(&gpu->memory->heaps[rlxMemDevice], *at, bytes) != RLX_REGION_NONE;
    if (*ordinary)
        return rlxSuccess;

    const uint64_t registrations = atomic_load(&gpu->memory->registrations_made);
    const uint64_t hash = rlx_mix(rlx_mix(rlx_mix(0, *at), bytes), registrations) | 1;
    _Atomic uint64_t *set = gpu->checked_buffers[(hash >> 32) % RLX_COUNT_OF(gpu->checked_buffers)];
    for (size_t way = 0; way < 2; way++) {
        const uint64_t entry = atomic_load_explicit(&set[way], memory_order_relaxed);
        if ((entry | 1) == hash) {
            *ordinary = entry & 1;
            return rlxSuccess;
        }
    }

    bool lasts = false;
    RLX_TRY(rlx_driver_enter(gpu->core->binding.context));
    RLX_TRY(rlx_driver_leave(
        check_with_driver(gpu, function, name, at, bytes, stream, ordinary, &lasts)));
    if (lasts)
        atomic_store(&set[1], atomic_exchange(&set[0], hash - !*ordinary));
    return rlxSuccess;
}

static rlxResult_t get_device(CUcontext context, CUdevice *device)
{
    RLX_TRY(rlx_driver_enter(context));
    return rlx_driver_leave(RLX_CU(CtxGetDevice, device));
}

static rlxResult_t refuse_stream(rlx_gpu_path *gpu, const char *function)
{
    return RLX_REFUSE_AS(
        rlxErrorWrongDevice,
        "%s: the stream does not belong to the context on GPU %d that rank %d is bound to",
        function, gpu->core->binding.ordinal, gpu->core->team.rank);
}

/* Green contexts share their modules and memory with their GPU's primary context, but have only
 * some of its multiprocessors. Those must hold all the blocks that wait for each other. */
static rlxResult_t check_other_context(rlx_gpu_path *gpu, const char *function, CUstream stream,
                                       CUcontext context)
{
    const rlx_module *module = gpu->runner.module;
    CUdevice theirs = 0, ours = 0;
    int processors = 0;
    if (!rlx_driver_is_green(stream) && !rlx_driver_is_green(module->stream))
        return refuse_stream(gpu, function);
    RLX_TRY(get_device(context, &theirs));
    RLX_TRY(get_device(gpu->core->binding.context, &ours));
    if (theirs != ours)
        return refuse_stream(gpu, function);

    RLX_TRY(rlx_driver_count_processors(context, theirs, &processors));
    const int room = processors * module->blocks_per_processor / gpu->context_sharers;
    if ((int)gpu->links.geometry.channels > room)
        return RLX_REFUSE_AS(rlxErrorWrongDevice,
                             "%s: the stream's green context holds %d blocks of rank %d, which may "
                             "need %u at once: lower RLX_MAX_CTAS, or give it more multiprocessors",
                             function, room, gpu->core->team.rank, gpu->links.geometry.channels);
    return rlxSuccess;
}

/* If the handle that passed last has gone to another context's stream, the launch fails instead. */
rlxResult_t rlx_gpu_check_stream(rlx_gpu_path *gpu, const char *function, rlxStream_t stream)
{
    CUcontext context = NULL;
    if (!stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD ||
        stream == atomic_load(&gpu->checked_stream))
        return rlxSuccess;
    if (rlx_cu.StreamGetCtx(stream, &context) != CUDA_SUCCESS)
        return refuse_stream(gpu, function);
    if (context != gpu->core->binding.context)
        RLX_TRY(check_other_context(gpu, function, stream, context));
    atomic_store(&gpu->checked_stream, stream);
    return rlxSuccess;
}

rlxResult_t rlx_gpu_check_not_capturing(rlx_gpu_path *gpu, const char *function, rlxStream_t stream)
{
    rlx_capture capture = {0};
    RLX_TRY(rlx_driver_enter(gpu->core->binding.context));
    RLX_TRY(rlx_driver_leave(rlx_launch_find_capture(&stream, 1, &capture)));
    if (capture.graph)
        return RLX_FAIL(rlxInvalidUsage,
                        "%s waits for its stream, so it cannot be captured in a graph", function);
    return rlxSuccess;
}
