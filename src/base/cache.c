#include "base/cache.h"

#include "base/settings.h"
#include "base/util.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#define TYPICAL_CACHE (32 * RLX_MIB)

uint64_t rlx_cache_bytes(const char *path)
{
    char text[16] = "";
    double bytes;
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return TYPICAL_CACHE;
    const bool was_read = read(fd, text, sizeof text - 1) > 0;
    close(fd);
    text[strcspn(text, "\n")] = '\0';
    return was_read && rlx_parse_size(text, &bytes) && bytes >= 1 ? (uint64_t)bytes : TYPICAL_CACHE;
}
