#include "base/numa.h"

#include "base/log.h"

#include <errno.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_NUMA 1024

void rlx_numa_prefer(void *at, size_t bytes, int numa)
{
    int policy = MPOL_DEFAULT;
    if (numa < 0 || numa >= MAX_NUMA ||
        syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) != 0 || policy != MPOL_DEFAULT)
        return;

    const uint64_t page = sysconf(_SC_PAGESIZE);
    const uint64_t begin = rlx_round_up((uint64_t)at, page),
                   end = ((uint64_t)at + bytes) / page * page;
    uint64_t mask[MAX_NUMA / 64] = {0};
    mask[numa / 64] = (uint64_t)1 << numa % 64;
    /* The kernel reads one bit fewer than it is told. */
    if (begin < end && syscall(SYS_mbind, begin, end - begin, (long)MPOL_PREFERRED, mask,
                               MAX_NUMA + 1UL, 0UL) != 0)
        RLX_TRACE("memory cannot be put on NUMA node %d: errno %d", numa, errno);
}
