#include "transport/gpu/gpudirect.h"

#include "base/gpu_link.h"
#include "device/allocation.h"

#include <string.h>

/* A channel has twice its pinned slots. The inbox's hold three slices from each of the double
 * tree's six links, or from every rank at the size of rlx_geometry.spread_bytes. */
#define CHANNEL_SLOTS (2 * (RLX_OUTBOX_SLOTS + RLX_INBOX_SLOTS))
#define ALIGNMENT 256

static rlxResult_t check_support(rlx_gpudirect *d, const rlx_net_transport *net)
{
    if (!net->network.api->registerMemoryOfKind)
        return RLX_FAIL(rlxUnsupported, "the network \"%.32s\" cannot reach GPU memory",
                        rlx_net_name(net));
    if (!rlx_driver_attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED))
        return RLX_FAIL(rlxUnsupported, "the GPU does not let a network card reach its memory");
    d->needs_flush = rlx_driver_attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) <
                     CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
    if (d->needs_flush &&
        !(rlx_driver_attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) &
          CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST))
        return RLX_FAIL(rlxUnsupported, "the driver cannot flush a network card's writes");
    if (d->slot_bytes <= RLX_MOST_PINNED_SLICE)
        return RLX_FAIL(rlxUnsupported,
                        "slices of %zu bytes stay in pinned memory: raise RLX_NET_BUFFSIZE",
                        d->slot_bytes);
    return rlxSuccess;
}

rlxResult_t rlx_gpudirect_open(rlx_gpudirect *d, rlx_net_transport *net,
                               const rlx_geometry *geometry)
{
    d->slot_bytes = geometry->slot_bytes[RLX_LINK_MAIN];
    RLX_TRY(check_support(d, net));
    if (!(d->inboxes = calloc(geometry->channels, sizeof *d->inboxes)))
        return RLX_NO_MEMORY("GPU links to other nodes");
    d->channels = geometry->channels;
    const size_t bytes = rlx_round_up(d->slot_bytes * d->channels * CHANNEL_SLOTS, RLX_GPU_PAGE);
    RLX_TRY(rlx_allocate_device(bytes, false, net->team->rank, &d->memory));
    return net->network.api->registerMemoryOfKind(net->network.instance, rlxMemDevice,
                                                  (void *)d->memory->device, bytes, &d->region);
}

void rlx_gpudirect_close(rlx_gpudirect *d)
{
    rlx_resource_defer_release(d->memory);
    for (unsigned i = 0; i < d->channels; i++)
        free(d->inboxes[i].at);
    free(d->inboxes);
}

static rlxNetBuffer_t buffer_at(const rlx_gpudirect *d, unsigned channel, size_t offset,
                                size_t bytes)
{
    const uint64_t at = d->memory->device + d->slot_bytes * channel * CHANNEL_SLOTS + offset;
    return (rlxNetBuffer_t){(void *)at, bytes, d->region, NULL};
}

rlxNetBuffer_t rlx_gpudirect_outbox_slot(const rlx_gpudirect *d, unsigned channel, size_t slot,
                                         size_t bytes)
{
    return buffer_at(d, channel, slot * d->slot_bytes, bytes);
}

/* Acquires the kernel's return_slot(). */
static void drop_returned(rlx_gpudirect_inbox *inbox)
{
    size_t kept = 0;
    for (size_t i = 0; i < inbox->count; i++)
        if (atomic_load_explicit(inbox->at[i].returned, memory_order_acquire) <=
            inbox->at[i].number)
            inbox->at[kept++] = inbox->at[i];
    inbox->count = kept;
}

rlxNetBuffer_t rlx_gpudirect_place(rlx_gpudirect *d, unsigned channel, rlx_gpudirect_slice slice)
{
    rlx_gpudirect_inbox *inbox = &d->inboxes[channel];
    size_t i = 0;
    drop_returned(inbox);
    slice.offset = RLX_OUTBOX_SLOTS * d->slot_bytes;
    for (; i < inbox->count && inbox->at[i].offset < slice.offset + slice.bytes; i++)
        slice.offset = rlx_round_up(inbox->at[i].offset + inbox->at[i].bytes, ALIGNMENT);
    if (slice.offset + slice.bytes > d->slot_bytes * CHANNEL_SLOTS || !RLX_RESERVE(*inbox, 1))
        return (rlxNetBuffer_t){0};
    memmove(&inbox->at[i + 1], &inbox->at[i], (inbox->count++ - i) * sizeof slice);
    inbox->at[i] = slice;
    return buffer_at(d, channel, slice.offset, slice.bytes);
}

/* This is the proxy's one call of CUDA's. It waits for no kernel. */
rlxResult_t rlx_gpudirect_flush(const rlx_gpudirect *d)
{
    if (!d->needs_flush)
        return rlxSuccess;
    RLX_TRY(rlx_driver_begin_setup(d->memory->context.handle));
    return rlx_driver_end_setup(rlx_driver_check(
        rlx_cu.FlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                        CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER),
        "flushing the network's writes"));
}
