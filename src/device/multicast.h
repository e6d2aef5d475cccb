/* Multicast objects. One address of such an object stands for the same offset in memory that each
 * of several GPUs has bound to it.
 *
 * One rank creates the object, all join it, and then all bind. A bind blocks until the last rank
 * has joined, so callers make sure of that first. Any thread may call these functions, with the
 * GPU's context current. */
#pragma once

#include "device/sharing.h"

/* Fails unless the current GPU, its driver and this build have them. `*page` gets the unit of an
 * object's size. */
rlxResult_t rlx_multicast_check(int ranks, size_t *page);

/* The caller closes the descriptor, once all have joined. */
rlxResult_t rlx_multicast_create(int ranks, size_t bytes, int *fd);

/* If `*object` is set, the caller releases it, even after a failure. */
rlxResult_t rlx_multicast_join(int fd, size_t bytes, rlx_resource **object);

/* Binds the start of `extent`, and maps the object at `object->device`. */
rlxResult_t rlx_multicast_bind(rlx_resource *object, const rlx_extent *extent);
