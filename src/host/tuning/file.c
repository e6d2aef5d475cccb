#include "host/tuning/file.h"

#include "algos/tuning_text.h"
#include "base/error.h"
#include "transport/control/bootstrap.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    char *text; /* NULL if there is no such file */
    size_t bytes;
    mode_t mode;
} contents;

/* Reads at most one byte past the limit, which is enough for the parser to refuse it. */
static rlxResult_t read_open_file(const char *path, int fd, contents *c)
{
    struct stat status;
    if (fstat(fd, &status) != 0)
        return RLX_FAIL_ERRNO(errno, "cannot read tuning file %s", path);
    if (!S_ISREG(status.st_mode))
        return RLX_REFUSE("tuning file %s is %s; name a file", path,
                          S_ISDIR(status.st_mode) ? "a folder" : "a device or a pipe");
    const size_t room = rlx_min(status.st_size, RLX_TUNING_MAX_BYTES) + 1;
    c->mode = status.st_mode & ACCESSPERMS;
    c->text = malloc(room);
    if (!c->text)
        return RLX_NO_MEMORY("a tuning file");
    for (ssize_t got; (got = TEMP_FAILURE_RETRY(read(fd, c->text + c->bytes, room - c->bytes)));) {
        if (got < 0)
            return RLX_FAIL_ERRNO(errno, "cannot read tuning file %s", path);
        c->bytes += got;
    }
    return rlxSuccess;
}

static rlxResult_t read_contents(const char *path, contents *c)
{
    const int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* or a pipe would hang it */
    *c = (contents){0};
    if (fd < 0)
        return errno == ENOENT ? rlxSuccess
                               : RLX_FAIL_ERRNO(errno, "cannot open tuning file %s", path);
    const rlxResult_t result = read_open_file(path, fd, c);
    close(fd);
    return result;
}

rlxResult_t rlx_tuning_read(const char *path, rlx_tuning *tuning)
{
    contents c;
    *tuning = (rlx_tuning){0};
    rlxResult_t result = read_contents(path, &c);
    if (result == rlxSuccess && !c.text)
        result = RLX_REFUSE("tuning file %s does not exist; make it with rlx-tune where every node "
                            "can read it, or unset RLX_TUNE_FILE",
                            path);
    if (result == rlxSuccess)
        result = rlx_tuning_parse(path, c.text, c.bytes, tuning);
    free(c.text);
    return result;
}

/* Writes beside `path`, and with `commit` renames the result over it. */
static rlxResult_t replace(const char *path, const contents *old, const char *text, bool commit)
{
    char draft[PATH_MAX + 32];
    unsigned long long random;
    RLX_TRY(rlx_random(&random, sizeof random));
    snprintf(draft, sizeof draft, "%s.%llx", path, random);

    FILE *out = fopen(draft, "wxe");
    if (!out)
        return RLX_FAIL_ERRNO(errno, "cannot write tuning file %s", path);
    bool done = (!old->text || fchmod(fileno(out), old->mode) == 0) && fputs(text, out) >= 0 &&
                fflush(out) == 0 && fsync(fileno(out)) == 0;
    int error = errno;
    if (fclose(out) != 0 || (done && commit && rename(draft, path) != 0)) {
        error = errno;
        done = false;
    }
    if (!done || !commit)
        unlink(draft);
    return done ? rlxSuccess : RLX_FAIL_ERRNO(error, "cannot write tuning file %s", path);
}

rlxResult_t rlx_tuning_write(const char *path, const rlx_shape *shape, const rlxTuning_t *news)
{
    static const rlxTuning_t nothing;
    char target[PATH_MAX], *text = NULL;
    contents old;

    rlxResult_t result = read_contents(path, &old);
    if (result == rlxSuccess) /* an empty file, as mktemp leaves, has nothing to lose */
        result = rlx_tuning_update(path, old.bytes ? old.text : NULL, old.bytes, shape,
                                   news ? news : &nothing, &text);
    if (result == rlxSuccess) /* a symbolic link stays one */
        result = replace(realpath(path, target) ? target : path, &old, text, news != NULL);
    free(text);
    free(old.text);
    return result;
}
