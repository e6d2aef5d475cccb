#include "host/rma/atomics.h"

#include <stdatomic.h>
#include <string.h>

/* Flipping the sign bit of both sides makes an unsigned comparison a signed one. */
#define DEFINE_APPLY(bits)                                                                         \
    static void apply_##bits(const rlx_atomic *a, _Atomic uint##bits##_t *element, void *old)      \
    {                                                                                              \
        const uint##bits##_t value = a->value, sign = (uint##bits##_t)(a->is_signed != 0)          \
                                                      << ((bits)-1);                               \
        uint##bits##_t before = a->expected;                                                       \
        switch (a->op) {                                                                           \
        case rlxAtomicAdd:                                                                         \
            before = atomic_fetch_add(element, value);                                             \
            break;                                                                                 \
        case rlxAtomicSwap:                                                                        \
            before = atomic_exchange(element, value);                                              \
            break;                                                                                 \
        case rlxAtomicAnd:                                                                         \
            before = atomic_fetch_and(element, value);                                             \
            break;                                                                                 \
        case rlxAtomicOr:                                                                          \
            before = atomic_fetch_or(element, value);                                              \
            break;                                                                                 \
        case rlxAtomicXor:                                                                         \
            before = atomic_fetch_xor(element, value);                                             \
            break;                                                                                 \
        case RLX_COMPARE_SWAP:                                                                     \
            atomic_compare_exchange_strong(element, &before, value);                               \
            break;                                                                                 \
        default:                                                                                   \
            before = atomic_load(element);                                                         \
            while (((value ^ sign) < (before ^ sign)) == (a->op == rlxAtomicMin) &&                \
                   !atomic_compare_exchange_weak(element, &before, value))                         \
                continue;                                                                          \
        }                                                                                          \
        if (old)                                                                                   \
            memcpy(old, &before, sizeof before);                                                   \
    }

DEFINE_APPLY(32)
DEFINE_APPLY(64)

void rlx_atomic_apply(const rlx_atomic *a, void *element, void *old)
{
    if (a->bytes == sizeof(uint32_t))
        apply_32(a, element, old);
    else
        apply_64(a, element, old);
}
