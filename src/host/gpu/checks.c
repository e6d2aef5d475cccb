/* Asks the driver about a caller's pointers and streams. */
#include "host/gpu/side.h"

typedef struct {
    unsigned type, managed, ordinary;
    int ordinal;
    CUdeviceptr address, start;
    size_t bytes;
} pointer_facts;

/* Learns the first `count` facts. Memory that the driver does not know has type 0. */
static rlxResult_t ask(uint64_t at, unsigned count, pointer_facts *facts)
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
    *facts = (pointer_facts){0};
    return RLX_CU(PointerGetAttributes, rlx_min(count, RLX_COUNT_OF(attributes)), attributes,
                  answers, at);
}

rlxResult_t rlx_gpu_check_host_buffer(const char *function, const char *name, uint64_t at)
{
    pointer_facts facts;
    RLX_TRY(ask(at, 2, &facts));
    if (facts.type == CU_MEMORYTYPE_DEVICE && !facts.managed)
        return RLX_REFUSE_AS(rlxErrorWrongDevice,
                             "%s: %s (%p) is device memory, which the CPU cannot reach; device "
                             "buffers go with a CUDA stream",
                             function, name, (void *)at);
    return rlxSuccess;
}

rlxResult_t rlx_gpu_check_buffer(rlxComm_t comm, const char *function, const char *name,
                                 uint64_t *at, uint64_t bytes, bool *ordinary)
{
    pointer_facts facts;
    *ordinary = rlx_heap_region(&comm->memory.heaps[rlxMemDevice], *at, bytes) != RLX_REGION_NONE;
    if (*ordinary)
        return rlxSuccess;
    RLX_TRY(rlx_driver_enter(comm->binding.context));
    RLX_TRY(rlx_driver_leave(ask(*at, UINT_MAX, &facts)));

    const bool on_device = facts.type == CU_MEMORYTYPE_DEVICE && !facts.managed;
    if (on_device && facts.ordinal != comm->binding.ordinal)
        return RLX_REFUSE_AS(
            rlxErrorWrongDevice, "%s: %s (%p) is on GPU %d, but rank %d is bound to GPU %d",
            function, name, (void *)*at, facts.ordinal, comm->roster.rank, comm->binding.ordinal);
    if (!facts.type || !facts.address)
        return RLX_REFUSE_AS(
            rlxErrorWrongDevice,
            "%s: %s (%p) is host memory that the GPU cannot reach; host buffers go "
            "with RLX_STREAM_HOST",
            function, name, (void *)*at);

    /* Other kinds of memory may be several mappings that lie end to end. */
    *ordinary = on_device && facts.ordinary;
    if (*ordinary && *at + bytes > facts.start + facts.bytes)
        return RLX_REFUSE_AS(rlxErrorInvalidBuffer,
                             "%s: %s (%p) needs %llu bytes, but its allocation ends after %llu",
                             function, name, (void *)*at, (unsigned long long)bytes,
                             (unsigned long long)(facts.start + facts.bytes - *at));
    *at = facts.address;
    return rlxSuccess;
}

rlxResult_t rlx_gpu_check_stream(rlxComm_t comm, const char *function, rlxStream_t stream)
{
    CUcontext context = NULL;
    if (!stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD)
        return rlxSuccess;
    if (rlx_cu.StreamGetCtx(stream, &context) != CUDA_SUCCESS || context != comm->binding.context)
        return RLX_REFUSE_AS(
            rlxErrorWrongDevice,
            "%s: the stream does not belong to the context on GPU %d that rank %d is bound to",
            function, comm->binding.ordinal, comm->roster.rank);
    return rlxSuccess;
}

rlxResult_t rlx_gpu_check_not_capturing(rlxComm_t comm, const char *function, rlxStream_t stream)
{
    rlx_capture capture = {0};
    RLX_TRY(rlx_driver_enter(comm->binding.context));
    RLX_TRY(rlx_driver_leave(rlx_launch_find_capture(&stream, 1, &capture)));
    if (capture.graph)
        return RLX_FAIL(rlxInvalidUsage,
                        "%s waits for its stream, so it cannot be captured in a graph", function);
    return rlxSuccess;
}
