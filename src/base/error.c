#include "base/error.h"

#include "base/log.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The text is on the heap: a library that is opened with dlopen gets little static TLS. */
static pthread_key_t last_key;
static pthread_once_t last_once = PTHREAD_ONCE_INIT;

static void make_key(void) { pthread_key_create(&last_key, free); }

static char *last_message(void)
{
    pthread_once(&last_once, make_key);
    return pthread_getspecific(last_key);
}

const char *rlx_error_last(void)
{
    const char *message = last_message();
    return message ? message : "";
}

rlxResult_t rlx_error_repeat(rlxResult_t result, const char *message)
{
    char *last = last_message();
    if (!last) {
        last = malloc(RLX_MESSAGE_BYTES);
        if (!last || pthread_setspecific(last_key, last) != 0) {
            free(last);
            return result;
        }
    }
    const size_t length = strnlen(message, RLX_MESSAGE_BYTES - 1);
    memmove(last, message, length);
    last[length] = '\0';
    return result;
}

void rlx_error_report(int errnum, const char *format, ...)
{
    char text[RLX_MESSAGE_BYTES], reason[128];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    if (errnum) {
        const size_t used = strlen(text);
        snprintf(text + used, sizeof text - used, ": %s",
                 strerror_r(errnum, reason, sizeof reason));
    }
    rlx_error_repeat(rlxInternalError, text);
    RLX_WARN("%s", text);
}

void rlx_error_keep(rlx_error *error, rlxResult_t result)
{
    if (result == rlxSuccess || error->result != rlxSuccess)
        return;
    error->result = result;
    snprintf(error->message, sizeof error->message, "%s", rlx_error_last());
}

rlxResult_t rlx_error_raise(const rlx_error *error)
{
    if (error->result == rlxSuccess)
        return rlxSuccess;
    return rlx_error_repeat(error->result, error->message);
}

const char *rlxGetErrorString(rlxResult_t result)
{
    switch (result) {
    case rlxSuccess:
        return "no error";
    case rlxUnhandledCudaError:
        return "a CUDA call failed";
    case rlxSystemError:
        return "a system call failed";
    case rlxInternalError:
        return "internal error";
    case rlxInvalidArgument:
        return "invalid argument";
    case rlxInvalidUsage:
        return "invalid usage";
    case rlxRemoteError:
        return "another rank failed";
    case rlxInProgress:
        return "still in progress";
    case rlxTimeout:
        return "timed out";
    case rlxMismatch:
        return "ranks disagree";
    case rlxAborted:
        return "aborted";
    case rlxUnsupported:
        return "not supported";
    }
    return "unknown result";
}
