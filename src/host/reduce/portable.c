/* The loops for the vectors that every CPU has: SSE2 on x86-64, NEON on aarch64. */
#define VECTOR_BYTES 16
#include "host/reduce/loops.h"

#ifdef __aarch64__
const rlx_reduce_loops rlx_reduce_portable = ALL_LOOPS("neon");
#else
const rlx_reduce_loops rlx_reduce_portable = ALL_LOOPS("portable");
#endif
