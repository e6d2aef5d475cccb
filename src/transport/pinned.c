#include "transport/pinned.h"

#include <errno.h>
#include <sys/mman.h>

rlxResult_t rlx_pinned_open(rlx_pinned *pinned, const rlx_segment *segment)
{
    void *host = mmap(NULL, segment->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, segment->fd, 0);
    if (host == MAP_FAILED)
        return RLX_FAIL_ERRNO(errno, "cannot map %zu bytes of shared memory for the GPU",
                              segment->bytes);
    *pinned = (rlx_pinned){.host = host, .bytes = segment->bytes};
    return rlx_driver_pin(host, segment->bytes, &pinned->device);
}

rlxResult_t rlx_pinned_open_private(rlx_pinned *pinned, size_t bytes, const rlx_placement *near)
{
    pinned->bytes = bytes;
    return rlx_driver_pin_new(&pinned->host, &pinned->bytes, rlx_placement_numa(near, rlxMemDevice),
                              &pinned->device);
}

void rlx_pinned_close(rlx_pinned *pinned)
{
    if (pinned->device)
        rlx_cu.MemHostUnregister(pinned->host);
    if (pinned->host)
        munmap(pinned->host, pinned->bytes);
}
