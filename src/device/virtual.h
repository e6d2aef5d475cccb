/* CUDA's virtual memory calls, as far as rlx needs them: memory that another process maps through a
 * descriptor, and that a multicast object can bind. Any thread may call these functions, with the
 * GPU's context current. They report nothing, since callers can often do without them. */
#pragma once

#include "device/driver.h"

/* Whether the current GPU has those calls, and can share their memory. */
bool rlx_virtual_is_supported(void);

/* Rounds `*bytes` up to whole pages. Only the current GPU has access at first. */
CUresult rlx_virtual_allocate(size_t *bytes, CUdeviceptr *at);

/* It first waits for the current context's work, as cuMemFree does, if the context is `alive`. */
void rlx_virtual_free(CUdeviceptr at, size_t bytes, bool alive);

/* Reserves addresses that start on a page. */
CUresult rlx_virtual_reserve(size_t bytes, CUdeviceptr *at);

/* Maps `handle` for the current GPU. The mapping keeps the memory, so the handle may be released.
 */
CUresult rlx_virtual_map(CUdeviceptr at, size_t bytes, CUmemGenericAllocationHandle handle);

/* Lets another GPU of this process use whole mappings. */
CUresult rlx_virtual_grant(CUdeviceptr at, size_t bytes, CUdevice device);
