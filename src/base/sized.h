/* Checks and copies the public structs that start with their size, as <rlx/types.h> describes them.
 * Entry points call this, on any thread.
 *
 * The caller's struct may be shorter or longer than the library's, so the library works on a copy
 * of its own. A new field starts at the struct's old sizeof, never in its padding, and leaves no
 * padding itself, as an earlier library wants every byte that it does not know to be 0. */
#pragma once

#include "base/util.h"

#include <rlx/net.h>
#include <rlx/rma.h>
#include <rlx/tune.h>

/* A larger `size` means that the caller has not set it. */
#define RLX_MAX_STRUCT_BYTES 4096

/* Each struct's sizeof in the release that brought it. These never change. */
#define RLX_FIRST_SIZE(pointer)                                                                    \
    _Generic(*(pointer), rlxChoice_t : 32, rlxConfig_t : 128, rlxDeviceInfo_t : 176,               \
             rlxGpuPaths_t : 40, rlxErrorDetails_t : 32, rlxJob_t : 32, rlxMessageInfo_t : 24,     \
             rlxNet_t : 112, rlxPath_t : 128, rlxPlacement_t : 168, rlxPlan_t : 160,               \
             rlxRates_t : 72, rlxSettingInfo_t : 176, rlxSimInfo_t : 16, rlxTraffic_t : 56,        \
             rlxTuning_t : 32)

/* Refuses NULL, and a size that no release has. */
#define RLX_SIZED_CHECK(function, theirs)                                                          \
    rlx_sized_check(function, #theirs, theirs, RLX_FIRST_SIZE(theirs))

/* Checks `theirs`, and copies it to `own`. It refuses a field that is set and that `own` lacks. */
#define RLX_SIZED_READ(function, own, theirs)                                                      \
    rlx_sized_read(function, #theirs, own, sizeof *(own), theirs, RLX_FIRST_SIZE(theirs))

/* For two structs of one type, whose sizes are set or checked. `to` keeps its size, and gets zeros
 * for the fields that `from` lacks. */
void rlx_sized_copy(void *to, const void *from);

rlxResult_t rlx_sized_check(const char *function, const char *name, const void *theirs,
                            size_t first_size);
rlxResult_t rlx_sized_read(const char *function, const char *name, void *own, size_t own_size,
                           const void *theirs, size_t first_size);
