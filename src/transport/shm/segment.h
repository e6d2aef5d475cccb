/* Zeroed memory that all ranks on a node share: the control segment, links and the symmetric heap.
 * Any thread may call these functions, which lock the process's list of mappings.
 *
 * It is a memfd, so it needs no room in /dev/shm, has no name that another user could open, and
 * goes away however the job ends. Pages cost nothing until they are touched. */
#pragma once

#include "transport/bootstrap/bootstrap.h"

/* Ranks in one process share one of these, and so see the memory at one address. */
typedef struct rlx_segment {
    char *base;
    size_t bytes;
    int fd;
    uint64_t device, inode;
    int users;
    struct rlx_segment *next;
} rlx_segment;

/* Collective: it succeeds on all ranks or on none. */
rlxResult_t rlx_segment_share(rlx_bootstrap *b, const char *name, size_t bytes,
                              rlx_segment **segment);

/* Commits the huge pages that a range touches, if the system has any to give. That spares misses in
 * the TLB, and prefetchers do not cross pages. The contents stay, and may be in use meanwhile. */
void rlx_segment_use_huge_pages(const rlx_segment *segment, const char *at, size_t bytes);

/* Gives this process a copy of its own of the pages that a range in some segment touches. No store
 * of its threads is lost, and from then on it sees none of another process's there. */
void rlx_segment_make_private(void *at, size_t bytes);

/* Another reference, to be released too. */
rlx_segment *rlx_segment_retain(rlx_segment *segment);

/* Accepts NULL. */
void rlx_segment_release(rlx_segment *segment);
