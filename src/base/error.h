/* A failure is described once, where it is found, and its result is passed up. */
#ifndef RLX_BASE_ERROR_H
#define RLX_BASE_ERROR_H

#include "base/util.h"

#include <rlx/rlx.h>

#define RLX_MESSAGE_BYTES 480

/* A failure on its way to another thread or rank. */
typedef struct {
    rlxResult_t result;
    char message[RLX_MESSAGE_BYTES];
} rlx_error;

/* Makes this the thread's last error, and logs it. With an `errnum`, its description follows. */
void rlx_error_report(int errnum, const char *format, ...) RLX_PRINTF(2, 3) __attribute__((cold));

#define RLX_FAIL(result, ...) (rlx_error_report(0, __VA_ARGS__), (result))
#define RLX_FAIL_ERRNO(errnum, ...) (rlx_error_report(errnum, __VA_ARGS__), rlxSystemError)
#define RLX_REFUSE(...) RLX_FAIL(rlxInvalidArgument, __VA_ARGS__)
#define RLX_NO_MEMORY(what) RLX_FAIL(rlxSystemError, "out of memory for %s", what)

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

/* Makes a message that was logged before this thread's last error. Returns `result`. */
rlxResult_t rlx_error_repeat(rlxResult_t result, const char *message);

/* Keeps `result` and this thread's last message, unless `error` already holds a failure. */
void rlx_error_keep(rlx_error *error, rlxResult_t result);

/* Returns the kept result; a failure becomes this thread's last error. */
rlxResult_t rlx_error_raise(const rlx_error *error);

#endif
