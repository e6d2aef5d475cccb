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

rlxResult_t rlx_pinned_open_private(rlx_pinned *pinned, size_t bytes)
{
    bytes = rlx_round_up(bytes, 64 * RLX_KIB);
    void *host = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (host == MAP_FAILED)
        return RLX_FAIL_ERRNO(errno, "cannot reserve %zu bytes of memory for the GPU", bytes);
    madvise(host, bytes, MADV_DONTFORK); /* a write after a fork must not move it from the GPU */
    *pinned = (rlx_pinned){.host = host, .bytes = bytes};
    return rlx_driver_pin(host, bytes, &pinned->device);
}

void rlx_pinned_close(rlx_pinned *pinned)
{
    if (pinned->device)
        rlx_cu.MemHostUnregister(pinned->host);
    if (pinned->host)
        munmap(pinned->host, pinned->bytes);
}
