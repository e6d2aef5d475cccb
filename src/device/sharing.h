/* Hands device memory to another process, whoever has allocated it.
 *
 * A handle stands for a whole allocation, called a piece here. Memory from cudaMalloc is one piece,
 * and goes by IPC. Virtual memory may be many pieces end to end, as PyTorch's expandable segments
 * are, and each has a descriptor or a fabric handle. Any thread may call these functions, with the
 * GPU's context current. They report nothing, since data can always be copied instead. */
#pragma once

#include "base/vector.h"
#include "device/resource.h"

typedef struct {
    uint64_t address, bytes;
    uint64_t id; /* changes if the address gets other memory */
} rlx_piece;

/* The pieces that hold a buffer. */
typedef struct {
    uint64_t address, bytes;
    uint64_t id;
    CUmemAllocationHandleType handle_type; /* none for IPC */
    RLX_VECTOR(rlx_piece) pieces;
} rlx_extent;

/* Returns false, and leaves zeros, unless the buffer is the current GPU's and can be shared. */
bool rlx_extent_find(rlx_extent *extent, uint64_t at, uint64_t bytes);
void rlx_extent_free(rlx_extent *extent);

/* Whether the pieces that hold these of its bytes are still there. It needs no context. */
bool rlx_extent_is_current(const rlx_extent *extent, uint64_t at, uint64_t bytes);

/* Lets a GPU of this process, which has peer access to this one, use the memory where it is. */
bool rlx_extent_grant(const rlx_extent *extent, CUdevice device);

/* What another process needs to map one piece, beside a descriptor if `type` says so. */
typedef struct {
    uint64_t bytes, extent_bytes;
    uint32_t type;
    CUipcMemHandle opaque; /* or a fabric handle, which is as long */
} rlx_piece_handle;

/* `*fd` gets a descriptor for the caller to close, or -1. */
bool rlx_extent_export(const rlx_extent *extent, size_t piece, rlx_piece_handle *handle, int *fd);

/* Another process's extent, at `resource.device` here. It starts as zeros. */
typedef struct {
    rlx_resource resource;
    uint64_t id; /* for its holder to know it by */
    bool is_virtual;
    RLX_VECTOR(size_t) sizes; /* of the pieces that are mapped so far */
    size_t mapped_bytes;
} rlx_import;

/* Maps the extent's next piece. */
bool rlx_import_add(rlx_import *import, const rlx_piece_handle *handle, int fd);

static inline bool rlx_import_is_whole(const rlx_import *import)
{
    return import->mapped_bytes && import->mapped_bytes == import->resource.bytes;
}

/* For `resource.release`. */
void rlx_import_close(rlx_resource *import, bool alive);
