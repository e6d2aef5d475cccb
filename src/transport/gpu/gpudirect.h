/* The proxy FIFO's slots in device memory, which the network reads and writes itself (GPUDirect
 * RDMA). The rules of proxy_fifo.h hold here too.
 *
 * The CPU cannot copy a slice out of such a slot, so none may have to wait there for its receiver.
 * A kernel therefore fills one only when the receiver has cleared the slice, as it does for a
 * link's next few. The receiver then takes it whenever it comes: into its channel's inbox here, or
 * into host memory if that is full. */
#pragma once

#include "base/vector.h"
#include "device/resource.h"
#include "transport/net/transport.h"

typedef struct {
    size_t offset, bytes;
    const _Atomic uint64_t *returned; /* the link's cell's word */
    uint64_t number;
} rlx_gpudirect_slice;

typedef RLX_VECTOR(rlx_gpudirect_slice) rlx_gpudirect_inbox; /* in order of offset */

typedef struct {
    rlx_resource *memory; /* NULL unless it is in use */
    void *region;
    size_t slot_bytes;
    unsigned channels;
    rlx_gpudirect_inbox *inboxes; /* by channel */
    bool needs_flush;
} rlx_gpudirect;

/* With the rank's context current. It fails, and says why, if the GPU or the network cannot do it.
 * One of all zeros may be closed, and so may one whose opening failed. The network is closed first.
 */
rlxResult_t rlx_gpudirect_open(rlx_gpudirect *d, rlx_net_transport *net,
                               const rlx_geometry *geometry);
void rlx_gpudirect_close(rlx_gpudirect *d);

rlxNetBuffer_t rlx_gpudirect_outbox_slot(const rlx_gpudirect *d, unsigned channel, size_t slot,
                                         size_t bytes);

/* Finds room for a slice until `*returned` has passed its number. Returns NULL data if there is
 * none. */
rlxNetBuffer_t rlx_gpudirect_place(rlx_gpudirect *d, unsigned channel, rlx_gpudirect_slice slice);

static inline bool rlx_gpudirect_holds(const rlx_gpudirect *d, const rlxNetBuffer_t *buffer)
{
    return d->memory && (uint64_t)buffer->data - d->memory->device < d->memory->bytes;
}

/* A network reports a write as done before a running kernel is sure to see it. After this, it is.
 */
rlxResult_t rlx_gpudirect_flush(const rlx_gpudirect *d);
