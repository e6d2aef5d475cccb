#include "base/error.h"

#include "base/log.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* It is on the heap: a library that is opened with dlopen gets little static TLS. */
static pthread_key_t last_key;
static pthread_once_t last_once = PTHREAD_ONCE_INIT;

static void make_key(void) { pthread_key_create(&last_key, free); }

static rlx_error *own_error(void)
{
    pthread_once(&last_once, make_key);
    return pthread_getspecific(last_key);
}

static const rlx_error *last_error(void)
{
    static const rlx_error none;
    const rlx_error *own = own_error();
    return own ? own : &none;
}

const char *rlx_error_last(void) { return last_error()->message; }

static rlxResult_t set_last(rlxResult_t result, rlx_cause cause, const char *message)
{
    rlx_error *last = own_error();
    if (!last) {
        last = malloc(sizeof *last);
        if (!last || pthread_setspecific(last_key, last) != 0) {
            free(last);
            return result;
        }
    }
    const size_t length = strnlen(message, RLX_MESSAGE_BYTES - 1);
    memmove(last->message, message, length);
    last->message[length] = '\0';
    last->result = result;
    last->cause = cause;
    return result;
}

rlxResult_t rlx_error_repeat(rlxResult_t result, const char *message)
{
    return set_last(result, (rlx_cause){0}, message);
}

static RLX_THREAD_LOCAL bool is_quiet;

void rlx_error_set_quiet(bool quiet) { is_quiet = quiet; }

void rlx_error_state(rlxResult_t result, rlx_cause cause, const char *format, ...)
{
    char text[RLX_MESSAGE_BYTES], buffer[128];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    if (cause.origin == rlxOriginErrno) {
        /* A message that is being passed on has it already. */
        const char *reason = strerror_r(rlx_cause_status(&cause), buffer, sizeof buffer);
        const size_t used = strlen(text);
        if (!strstr(text, reason))
            snprintf(text + used, sizeof text - used, ": %s", reason);
    }
    set_last(result, cause, text);
    if (!is_quiet)
        RLX_WARN("%s", text);
}

rlxResult_t rlx_error_classify(rlxResult_t result, rlxErrorKind_t kind)
{
    rlx_error *last = own_error();
    if (last && result != rlxSuccess)
        last->cause.kind = kind;
    return result;
}

void rlx_error_keep(rlx_error *error, rlxResult_t result)
{
    if (result == rlxSuccess || error->result != rlxSuccess)
        return;
    error->result = result;
    error->cause = last_error()->cause;
    memcpy(error->message, rlx_error_last(), strlen(rlx_error_last()) + 1);
}

void rlx_error_keep_last(rlx_error *error) { rlx_error_keep(error, last_error()->result); }

void rlx_error_restore(const rlx_error *error)
{
    set_last(error->result, error->cause, error->message);
}

rlxResult_t rlx_error_raise(const rlx_error *error)
{
    if (error->result == rlxSuccess)
        return rlxSuccess;
    return set_last(error->result, error->cause, error->message);
}

static rlxErrorKind_t usual_kind(rlxResult_t result)
{
    switch (result) {
    case rlxSuccess:
    case rlxInProgress:
        return rlxErrorNone;
    case rlxInvalidArgument:
    case rlxInvalidUsage:
    case rlxMismatch:
    case rlxUnsupported:
        return rlxErrorInvalidOperation;
    case rlxRemoteError:
    case rlxTimeout:
    case rlxAborted:
        return rlxErrorRank;
    default:
        return rlxErrorExecution;
    }
}

void rlx_error_explain(const rlx_error *error, rlxErrorDetails_t *details)
{
    if (!error)
        error = last_error();
    const rlx_cause *cause = &error->cause;
    details->result = error->result;
    details->kind = cause->kind ? (rlxErrorKind_t)cause->kind : usual_kind(error->result);
    details->rank = (int)(cause->blamed - 1);
    details->origin = (rlxErrorOrigin_t)cause->origin;
    details->status = rlx_cause_status(cause);
    details->expected = cause->quantity ? cause->expected : 0;
    details->actual = cause->actual;
    details->quantity = cause->quantity;
}
