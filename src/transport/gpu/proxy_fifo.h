/* The proxy FIFO joins one rank's kernels to the network, through pinned memory of a fixed size.
 * Init opens it, and from then on it is used only under the proxy's lock.
 *
 * On each channel the kernel puts slices for any peer in one outbox, and they are sent from there.
 * When it wants a slice it says so in that link's cell, and gets it in a slot of the channel's
 * inbox. base/gpu_link.h has the layout. With GPUDirect, all but small slices lie
 * in device memory instead. Apart from that, opening and closing, this makes no CUDA call. A
 * slice is safe once it would arrive even if this process ended. */
#pragma once

#include "base/gpu_link.h"
#include "base/vector.h"
#include "transport/gpu/gpudirect.h"
#include "transport/gpu/pinned.h"
#include "transport/net/transport.h"

typedef struct {
    unsigned unsent;
    rlx_net_request *requests[RLX_MAX_ENDS]; /* perhaps finished, and in other use by now */
    unsigned nrequests;
} rlx_outbox_slot;

typedef struct {
    const rlx_net_link *link; /* NULL if it is free */
    uint64_t number;
} rlx_inbox_slot;

typedef struct {
    uint64_t taken, returned;
    double full_since;
    RLX_VECTOR(const rlx_net_link *) unsafe; /* the links that have unfinished slices */
    rlx_outbox_slot outbox[RLX_OUTBOX_SLOTS];
    rlx_inbox_slot inbox[RLX_INBOX_SLOTS];
} rlx_proxy_fifo_channel;

typedef struct {
    rlx_net_transport transport;
    rlx_geometry geometry;
    rlx_pinned memory;
    void *region;
    rlx_gpudirect direct;
    size_t channel_bytes;
    rlx_proxy_fifo_channel *channels;
    int last_checked; /* the last rank that was checked for having left */
} rlx_proxy_fifo;

/* Collective, with the rank's context current. A proxy FIFO of all zeros may be closed, and so may
 * one whose opening failed. It must not move in memory. */
rlxResult_t rlx_proxy_fifo_open(rlx_proxy_fifo *f, rlx_bootstrap *b, const rlx_node *node,
                                const rlx_settings *settings, const rlx_geometry *geometry,
                                bool has_gpudirect);
void rlx_proxy_fifo_close(rlx_proxy_fifo *f);

/* Adds the links to other nodes, and the outbox, to one channel's table. */
void rlx_proxy_fifo_describe(const rlx_proxy_fifo *f, unsigned channel, rlx_gpu_link *table);

/* Sets `*moved` if anything happened. Afterwards the net transport has every slice that the kernel
 * had put in an outbox before. */
rlxResult_t rlx_proxy_fifo_poll(rlx_proxy_fifo *f, bool *moved);
