/* Allocates memory for the current context's kernels. Any thread may call these functions, and none
 * waits for an rlx kernel. rlx_resource_defer_release() gives the memory back. After a failure
 * `*memory` is NULL. */
#pragma once

#include "device/resource.h"

/* The description of device memory that rlx_resource_suits() takes. */
rlxResult_t rlx_allocation_describe(size_t bytes, bool is_virtual, rlx_resource *wanted);

/* Device memory with any contents, from cuMemAlloc or as in virtual.h. If the GPU is full, it
 * sweeps and tries again, and then fails with a message that names `rank`. */
rlxResult_t rlx_allocate_device(size_t bytes, bool is_virtual, int rank, rlx_resource **memory);

/* Zeroed, pinned host memory, as rlx_numa_prefer() places it. */
rlxResult_t rlx_allocate_pinned(size_t bytes, int numa, rlx_resource **memory);

/* A pinned mapping of a shared file. */
rlxResult_t rlx_allocate_mapping(int fd, size_t bytes, rlx_resource **memory);
