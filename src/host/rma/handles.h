/* Access to memory from rlxLocalAlloc(), by a handle. host/api/ starts it, and the RMA agent of the
 * memory's owner serves it.
 *
 * Only the owner knows whether the memory still exists. So every access is a record, which starts
 * with a token made of the handle's fields, and is answered or refused. The owner checks the token
 * and copies under its agent's lock, which freeing takes too. */
#pragma once

#include "host/rma/agent.h"
#include "host/rma/atomics.h"

/* As a record's `memory`. */
#define RLX_MEM_LOCAL (rlxMemDevice + 1)

rlxLocalHandle_t rlx_handle_make(int rank, const rlx_allocation *allocation);

/* The caller has checked the handle's rank, and the range against its size. */
typedef struct {
    rlx_record_kind kind; /* a put, a get or an atomic */
    const rlxLocalHandle_t *handle;
    uint64_t offset, bytes;
    void *own; /* the source, the destination, or NULL or where an atomic's old value goes */
    const rlx_atomic *atomic;
} rlx_handle_access;

/* It takes the lock. With `blocking`, it waits for the owner's answer. */
rlxResult_t rlx_handle_start(rlx_agent *agent, const char *function,
                             const rlx_handle_access *access, bool blocking);

/* The RMA agent's reader for such requests. */
rlxResult_t rlx_handle_serve(rlx_agent *agent, int peer, rlx_record record, const void *payload);

/* Reports, once, that an access was refused which no call waited for. That `is_final` where other
 * ranks are about to rely on it. It needs the lock. */
rlxResult_t rlx_handle_report_refusal(rlx_agent *agent, bool is_final);
