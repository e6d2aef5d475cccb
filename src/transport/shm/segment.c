#include "transport/shm/segment.h"

#include "base/log.h"
#include "transport/socket/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define HUGE_PAGE (2 * RLX_MIB)
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* since Linux 6.1 */
#endif

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static rlx_segment *mapped;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }

/* A forked child may become a rank, so it must not inherit the lock held. */
__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(take_lock, drop_lock, drop_lock);
}

static rlxResult_t create(const char *name, size_t bytes, int *fd)
{
    /* Going past this limit would raise SIGXFSZ. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes)
        return RLX_FAIL(
            rlxSystemError,
            "%zu bytes of shared memory are more than the limit on file size (ulimit -f)", bytes);
    rlx_reserve_standard_descriptors();
    *fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd < 0 || fchmod(*fd, 0600) != 0 || ftruncate(*fd, (off_t)bytes) != 0 ||
        fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0)
        return RLX_FAIL_ERRNO(errno, "cannot create %zu bytes of shared memory", bytes);
    return rlxSuccess;
}

/* Like mmap(), at an address where huge pages fit. */
static void *map_aligned(int fd, size_t bytes)
{
    const size_t page = sysconf(_SC_PAGESIZE), size = rlx_round_up(bytes, page);
    char *room =
        mmap(NULL, size + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED)
        return room;
    const size_t skip = -(uintptr_t)room % HUGE_PAGE;
    void *base = mmap(room + skip, size, PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_NORESERVE | MAP_FIXED, fd, 0);
    if (skip)
        munmap(room, skip);
    munmap(room + skip + size, HUGE_PAGE - skip);
    if (base == MAP_FAILED)
        munmap(room + skip, size);
    return base;
}

/* Takes `*fd` if it makes a new mapping. */
static rlxResult_t map(int *fd, size_t bytes, rlx_segment **out)
{
    struct stat file;
    if (fstat(*fd, &file) != 0 || (size_t)file.st_size != bytes)
        return RLX_FAIL(rlxInternalError, "rank 0 shared memory of another size than %zu bytes",
                        bytes);

    for (rlx_segment *s = mapped; s; s = s->next) {
        if (s->device == file.st_dev && s->inode == file.st_ino) {
            s->users++;
            *out = s;
            return rlxSuccess;
        }
    }

    rlx_segment *s = malloc(sizeof *s);
    if (!s)
        return RLX_NO_MEMORY("shared memory");
    void *base = map_aligned(*fd, bytes);
    if (base == MAP_FAILED) {
        const int errnum = errno;
        free(s);
        return RLX_FAIL_ERRNO(errnum, "cannot map %zu bytes of shared memory", bytes);
    }
    madvise(base, bytes, MADV_HUGEPAGE);
    *s = (rlx_segment){base, bytes, *fd, file.st_dev, file.st_ino, 1, mapped};
    *out = mapped = s;
    *fd = -1;
    return rlxSuccess;
}

rlxResult_t rlx_segment_share(rlx_bootstrap *b, const char *name, size_t bytes,
                              rlx_segment **segment)
{
    int fd = -1;
    *segment = NULL;
    rlxResult_t result = rlx_bootstrap_agree(b, "creating shared memory",
                                             b->rank == 0 ? create(name, bytes, &fd) : rlxSuccess);
    if (result == rlxSuccess)
        result = rlx_bootstrap_share_fd(b, 0, &fd);
    if (result == rlxSuccess) {
        pthread_mutex_lock(&lock);
        result = map(&fd, bytes, segment);
        pthread_mutex_unlock(&lock);
        result = rlx_bootstrap_agree(b, "mapping shared memory", result);
    }
    rlx_socket_close(&fd);
    if (result != rlxSuccess) {
        rlx_segment_release(*segment);
        *segment = NULL;
    }
    return result;
}

/* Most systems give shared memory huge pages only when asked in this way, and only where it has a
 * page already. The first refusal ends it, since the rest would fare no better. */
void rlx_segment_use_huge_pages(const rlx_segment *segment, const char *at, size_t bytes)
{
    const size_t start = at - segment->base;
    for (size_t page = start / HUGE_PAGE * HUGE_PAGE;
         page < start + bytes && page + HUGE_PAGE <= segment->bytes; page += HUGE_PAGE)
        if (madvise(segment->base + page, 1, MADV_POPULATE_WRITE) != 0 ||
            madvise(segment->base + page, HUGE_PAGE, MADV_COLLAPSE) != 0)
            return;
}

void rlx_segment_make_private(void *at, size_t bytes)
{
    const size_t page = sysconf(_SC_PAGESIZE), skip = (uintptr_t)at % page;
    char *const first = (char *)at - skip, *const end = (char *)at + bytes;
    pthread_mutex_lock(&lock);
    const rlx_segment *s = mapped;
    while (first < s->base || first >= s->base + s->bytes)
        s = s->next;
    const bool is_private = mmap(first, end - first, PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_FIXED, s->fd, first - s->base) != MAP_FAILED;
    pthread_mutex_unlock(&lock);
    /* A page is copied at its first store. The range itself is the caller's alone. */
    for (volatile char *byte = at; is_private && byte < end; byte += page - (uintptr_t)byte % page)
        *byte = *byte;
}

rlx_segment *rlx_segment_retain(rlx_segment *segment)
{
    pthread_mutex_lock(&lock);
    segment->users++;
    pthread_mutex_unlock(&lock);
    return segment;
}

void rlx_segment_release(rlx_segment *segment)
{
    if (!segment)
        return;
    pthread_mutex_lock(&lock);
    if (--segment->users == 0) {
        rlx_segment **link = &mapped;
        while (*link != segment)
            link = &(*link)->next;
        *link = segment->next;
        munmap(segment->base, segment->bytes);
        close(segment->fd);
        free(segment);
    }
    pthread_mutex_unlock(&lock);
}
