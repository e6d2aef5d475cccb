/* A failure is described once, where it is found, and its result is passed up. */
#pragma once

#include "base/util.h"

#include <errno.h>
#include <rlx/rlx.h>

#define RLX_MESSAGE_BYTES 480

/* What has become of a rank. */
typedef enum {
    RLX_PEER_PRESENT,
    RLX_PEER_LEFT,   /* it has destroyed the communicator, which is no loss */
    RLX_PEER_MISSED, /* until another rank needs it */
    RLX_PEER_ENDED,
    RLX_PEER_SILENT,
    RLX_PEER_ABORTED
} rlx_peer_state;

static inline bool rlx_peer_state_is_lost(uint32_t peer_state)
{
    return peer_state >= RLX_PEER_MISSED && peer_state <= RLX_PEER_ABORTED;
}

/* What a program may want to know beside the message. All zeros says nothing. Ranks of any version
 * tell each other that their versions differ in an rlx_error, so its size is fixed. */
typedef struct __attribute__((packed, aligned(4))) {
    uint16_t kind : 4;       /* rlxErrorKind_t; with rlxErrorNone it follows from the result */
    uint16_t origin : 4;     /* rlxErrorOrigin_t */
    uint16_t quantity : 4;   /* rlxQuantity_t */
    uint16_t peer_state : 4; /* if the rank at fault is lost, how */
    uint16_t witness;        /* where two ranks disagree, the other one, plus 1 */
    uint32_t blamed;         /* the rank at fault, plus 1 */
    uint64_t expected;       /* with an origin, this is its status */
    uint64_t actual;
} rlx_cause;

static inline int rlx_cause_status(const rlx_cause *cause)
{
    return cause->origin ? (int)cause->expected : 0;
}

/* A failure on its way to another thread or rank. */
typedef struct {
    rlxResult_t result;
    rlx_cause cause;
    char message[RLX_MESSAGE_BYTES];
} rlx_error;

#define RLX_NO_RANK (-1)

/* A status of 0 has no origin. */
static inline rlx_cause rlx_cause_of(rlxErrorKind_t kind, int rank, rlxErrorOrigin_t origin,
                                     int status)
{
    const rlx_cause cause = {(uint16_t)kind,
                             (uint16_t)(status ? origin : rlxOriginNone),
                             0,
                             0,
                             0,
                             (uint32_t)rank + 1,
                             (uint32_t)status,
                             0};
    return cause;
}

static inline rlx_cause rlx_cause_with(rlx_cause cause, rlxQuantity_t quantity, uint64_t expected,
                                       uint64_t actual)
{
    cause.quantity = quantity;
    cause.expected = expected;
    cause.actual = actual;
    return cause;
}

/* For passing on `theirs`, which happened on `rank`: that rank is at fault, and the status stays.
 */
static inline rlx_cause rlx_cause_from(int rank, const rlx_error *theirs)
{
    return rlx_cause_of(rlxErrorRank, rank, (rlxErrorOrigin_t)theirs->cause.origin,
                        rlx_cause_status(&theirs->cause));
}

/* Makes this the thread's last error, and logs it. The description of an errno follows the text. */
void rlx_error_state(rlxResult_t result, rlx_cause cause, const char *format, ...) RLX_PRINTF(3, 4)
    __attribute__((cold));

/* Each of these reports a failure and yields its result, which must have no side effect. */
#define RLX_FAIL_FOR(result, cause, ...) (rlx_error_state(result, cause, __VA_ARGS__), (result))
#define RLX_BLAME_STATUS(result, kind, rank, origin, status, ...)                                  \
    RLX_FAIL_FOR(result, rlx_cause_of(kind, rank, origin, status), __VA_ARGS__)
#define RLX_BLAME(result, kind, rank, ...)                                                         \
    RLX_BLAME_STATUS(result, kind, rank, rlxOriginNone, 0, __VA_ARGS__)
#define RLX_FAIL(result, ...) RLX_BLAME(result, rlxErrorNone, RLX_NO_RANK, __VA_ARGS__)
#define RLX_FAIL_ERRNO(errnum, ...)                                                                \
    RLX_BLAME_STATUS(rlxSystemError, rlxErrorNone, RLX_NO_RANK, rlxOriginErrno, errnum, __VA_ARGS__)
#define RLX_REFUSE_AS(kind, ...) RLX_BLAME(rlxInvalidArgument, kind, RLX_NO_RANK, __VA_ARGS__)
#define RLX_REFUSE_VALUE(kind, quantity, expected, actual, ...)                                    \
    RLX_FAIL_FOR(rlxInvalidArgument,                                                               \
                 rlx_cause_with(rlx_cause_of(kind, RLX_NO_RANK, rlxOriginNone, 0), quantity,       \
                                expected, actual),                                                 \
                 __VA_ARGS__)
#define RLX_REFUSE(...) RLX_FAIL(rlxInvalidArgument, __VA_ARGS__)
#define RLX_NO_MEMORY(what) RLX_FAIL_ERRNO(ENOMEM, "out of memory for %s", what)

/* For a caller that chooses the result afterwards. */
#define rlx_error_report(errnum, ...) ((void)RLX_FAIL_ERRNO(errnum, __VA_ARGS__))

/* Returns from the calling function unless `call` succeeds. */
#define RLX_TRY(call)                                                                              \
    do {                                                                                           \
        const rlxResult_t rlx_tried = (call);                                                      \
        if (rlx_tried != rlxSuccess)                                                               \
            return rlx_tried;                                                                      \
    } while (0)

/* Refuses a NULL argument of a public function. */
#define RLX_NEED(pointer)                                                                          \
    do {                                                                                           \
        if (!(pointer))                                                                            \
            return RLX_REFUSE("%s: %s is NULL", __func__, #pointer);                               \
    } while (0)

const char *rlx_error_last(void);

/* While this is on, the thread logs no errors. It is for an answer that is no fault. */
void rlx_error_set_quiet(bool quiet);

/* Makes a message that was logged before this thread's last error. Returns `result`. */
rlxResult_t rlx_error_repeat(rlxResult_t result, const char *message);

/* Changes the kind of this thread's last error. Returns `result`. */
rlxResult_t rlx_error_classify(rlxResult_t result, rlxErrorKind_t kind);

/* With NULL, of this thread's last error. */
void rlx_error_explain(const rlx_error *error, rlxErrorDetails_t *details);

/* Keeps `result` and this thread's last message and cause, unless `error` already holds a failure.
 */
void rlx_error_keep(rlx_error *error, rlxResult_t result);

/* These save the thread's last error, or that it has none, and put it back. */
void rlx_error_keep_last(rlx_error *error);
void rlx_error_restore(const rlx_error *error);

/* Returns the kept result; a failure becomes this thread's last error. */
rlxResult_t rlx_error_raise(const rlx_error *error);
