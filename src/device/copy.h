/* The arguments that the host hands to the copy kernel. */
#pragma once

#include "device/program.h"

/* The kernel copies elements with strides or, for a get, a run of bytes. */
typedef struct {
    uint64_t to, to_stride, from, from_stride; /* the strides are in bytes */
    uint64_t count;
    uint32_t element_bytes; /* 1, 2, 4 or 8, to which both addresses are aligned; 0 for a get */

    uint32_t tests_multicast; /* it only sums four floats in the switch, and sends them to all */

    /* The rest is for a get. If the rank has failed, that fills its bytes with ones instead, and as
     * many before them as its earlier pieces have written. */
    int32_t owner; /* the rank whose memory `from` is, if that is in another process; or -1 */
    uint64_t earlier_bytes;
    rlx_gpu_rank me;
} rlx_copy_args;
