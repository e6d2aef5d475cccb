/* With CORRUPT=short, the one-sided calls leave out their last byte or element, or add 1 less. */
#include <dlfcn.h>
#include <rlx/array.h>
#include <stdlib.h>
#include <string.h>

#define REAL(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))

static size_t shortened(size_t count)
{
    const char *mode = getenv("CORRUPT");
    return count - (count && mode && strcmp(mode, "short") == 0);
}

rlxResult_t rlxPut(void *sym, const void *src, size_t bytes, int peer, rlxComm_t comm,
                   rlxStream_t stream)
{
    return REAL(rlxPut)(sym, src, shortened(bytes), peer, comm, stream);
}

rlxResult_t rlxGet(void *dst, const void *sym, size_t bytes, int peer, rlxComm_t comm,
                   rlxStream_t stream)
{
    return REAL(rlxGet)(dst, sym, shortened(bytes), peer, comm, stream);
}

rlxResult_t rlxAtomic(void *sym, uint64_t value, void *old, rlxDataType_t type, rlxAtomicOp_t op,
                      int peer, rlxComm_t comm, rlxStream_t stream)
{
    return REAL(rlxAtomic)(sym, shortened(value), old, type, op, peer, comm, stream);
}

rlxResult_t rlxArrayUpdate(const size_t *indices, const void *values, size_t count,
                           rlxAtomicOp_t op, rlxArray_t array, rlxStream_t stream)
{
    return REAL(rlxArrayUpdate)(indices, values, shortened(count), op, array, stream);
}

rlxResult_t rlxArrayGather(void *dst, const size_t *indices, size_t count, rlxArray_t array,
                           rlxStream_t stream)
{
    return REAL(rlxArrayGather)(dst, indices, shortened(count), array, stream);
}
