#include "transport/net/exit_guard.h"

#include "base/clock.h"
#include "base/util.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#define SECONDS_TO_LEAVE 1

static _Atomic pid_t loader; /* a child of fork() has none of the callers */
static atomic_int callers;
static atomic_bool is_exiting;
static RLX_THREAD_LOCAL int own_calls;
static RLX_THREAD_LOCAL bool exits_here;

void rlx_exit_guard_start(void) { loader = getpid(); }

bool rlx_exit_guard_enter(void)
{
    own_calls++;
    callers++;
    return !is_exiting || exits_here;
}

void rlx_exit_guard_leave(void)
{
    callers--;
    own_calls--;
}

static void shut_out_other_threads(void)
{
    is_exiting = exits_here = true;
    if (loader != getpid())
        return;
    for (const double limit = rlx_real_time() + SECONDS_TO_LEAVE;
         callers > own_calls && rlx_real_time() < limit;)
        rlx_sleep(100e-6);
}

/* Registered this early, the handler runs after the program's own, which may still use rlx. */
__attribute__((constructor(101))) static void await_exit(void) { atexit(shut_out_other_threads); }
