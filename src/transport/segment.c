#include "transport/segment.h"

#include "transport/control/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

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
    *fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd < 0 || fchmod(*fd, 0600) != 0 || ftruncate(*fd, (off_t)bytes) != 0 ||
        fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0)
        return RLX_FAIL_ERRNO(errno, "cannot create %zu bytes of shared memory", bytes);
    return rlxSuccess;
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
    void *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, *fd, 0);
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
        result = rlx_bootstrap_share_fd(b, &fd);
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
