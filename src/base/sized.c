#include "base/sized.h"

#include "base/error.h"

#include <string.h>

static size_t size_of(const void *sized) { return *(const size_t *)sized; }

void rlx_sized_copy(void *to, const void *from)
{
    const size_t size = size_of(to), common = rlx_min(size, size_of(from));
    memcpy((size_t *)to + 1, (const size_t *)from + 1, common - sizeof size);
    memset((char *)to + common, 0, size - common);
}

rlxResult_t rlx_sized_check(const char *function, const char *name, const void *theirs,
                            size_t first_size)
{
    if (!theirs)
        return RLX_REFUSE("%s: %s is NULL", function, name);
    const size_t size = size_of(theirs);
    if (size < first_size || size > RLX_MAX_STRUCT_BYTES || size % sizeof size)
        return RLX_REFUSE("%s: %s->size is %zu; set it to the struct's sizeof, or start from its "
                          "RLX_*_INITIALIZER if it has one",
                          function, name, size);
    return rlxSuccess;
}

rlxResult_t rlx_sized_read(const char *function, const char *name, void *own, size_t own_size,
                           const void *theirs, size_t first_size)
{
    RLX_TRY(rlx_sized_check(function, name, theirs, first_size));
    for (size_t at = own_size; at < size_of(theirs); at++)
        if (((const char *)theirs)[at])
            return RLX_REFUSE(
                "%s: %s sets a field, at byte %zu, that rlx %d.%d.%d lacks; leave it 0, "
                "or run with the release that the program was built for",
                function, name, at, RLX_MAJOR, RLX_MINOR, RLX_PATCH);
    *(size_t *)own = own_size;
    rlx_sized_copy(own, theirs);
    return rlxSuccess;
}
