#include "algos/geometry.h"

#define MIN_SLOT RLX_KIB

/* Where the budget allows, a link is twice a core's second-level cache. A slot has then left its
 * reader's cache before it is written again, which more than doubles the bandwidth. */
#define HOST_SLOT (32 * RLX_KIB)
#define HOST_MIN_DEPTH 8
#define HOST_MAX_DEPTH 64

/* A block pays for a system-wide fence on each slot, so the GPU has few and large ones. */
#define DEVICE_SLOT (256 * RLX_KIB)
#define DEVICE_DEPTH 2
#define DEVICE_PACKETS (4 * RLX_KIB)

static uint32_t fit(size_t room, size_t most)
{
    return rlx_min(most, rlx_max(MIN_SLOT, room / MIN_SLOT * MIN_SLOT));
}

rlx_geometry rlx_geometry_host(int nranks, size_t budget)
{
    const size_t link = budget / (rlx_max(1, nranks - 1) * RLX_LINK_CLASSES);
    uint32_t depth = HOST_MAX_DEPTH;
    while (depth > HOST_MIN_DEPTH && link / depth < HOST_SLOT + 2 * RLX_LINE)
        depth /= 2;
    const uint32_t slot = fit(link / depth - rlx_min(link / depth, 2 * RLX_LINE), HOST_SLOT);
    return (rlx_geometry){{slot, slot, slot}, .depth = depth, .channels = 1};
}

rlx_geometry rlx_geometry_device(int nranks, size_t budget, int channels)
{
    /* One slot of each class shares `room`. Packets take twice their payload, and what they leave
     * goes 4 : 1 : 2, as the twin links serve only trees, which are chosen for small messages. */
    const size_t room = budget / (rlx_max(1, nranks - 1) * channels * DEVICE_DEPTH);
    const uint32_t packets = fit(room / 32, DEVICE_PACKETS);
    const size_t overhead = RLX_LINK_CLASSES * (2 * packets + 2 * RLX_LINE);
    const size_t part = (room - rlx_min(room, overhead)) / 7;
    return (rlx_geometry){
        {fit(4 * part, DEVICE_SLOT), fit(part, DEVICE_SLOT / 4), fit(2 * part, DEVICE_SLOT)},
        .packet_bytes = packets,
        .depth = DEVICE_DEPTH,
        .channels = channels,
    };
}
