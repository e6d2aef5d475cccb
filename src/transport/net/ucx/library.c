#include "transport/net/ucx/library.h"

#include "base/error.h"
#include "base/log.h"
#include "transport/net/exit_guard.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>

#include <stdlib.h>
#include <string.h>

#define OLDEST_MINOR 13

#define CURE "install UCX 1.13 or later (Debian: libucx0), or set RLX_NET=tcp"

rlx_ucp_functions rlx_ucp;
RLX_THREAD_LOCAL rlx_ucx_log *rlx_ucx_thread_log;

/* From <ucs/debug/log_def.h>, which in some versions is not standard C. */
typedef enum { LOG_STOP, LOG_CONTINUE } log_result;

static char version[32], problem[RLX_MESSAGE_BYTES];
static bool loaded_first;

bool rlx_ucx_enter(rlx_ucx_log *log)
{
    rlx_ucx_thread_log = log;
    return rlx_exit_guard_enter();
}

void rlx_ucx_leave(void)
{
    rlx_exit_guard_leave();
    rlx_ucx_thread_log = NULL;
}

static log_result divert_log(const char *file, unsigned line, const char *function,
                             ucs_log_level_t level, const void *config, const char *format,
                             va_list args)
{
    (void)file, (void)line, (void)function, (void)config;
    if ((level != UCS_LOG_LEVEL_ERROR && level != UCS_LOG_LEVEL_WARN) ||
        (!rlx_ucx_thread_log && !loaded_first))
        return LOG_CONTINUE;

    rlx_ucx_log log = {0};
    vsnprintf(log.text, sizeof log.text, format, args);
    /* An error may be no more than a peer that has finished: if it matters, it is reported. And
     * rlx suggests settings that a version or a machine may have no use for. */
    const bool error = level == UCS_LOG_LEVEL_ERROR;
    const bool minor = rlx_ucx_thread_log && (error || rlx_ucx_thread_log->expected ||
                                              strstr(log.text, "invalid configuration"));
    rlx_log(minor ? RLX_LOG_INFO : RLX_LOG_WARN, "UCX: %s", log.text);
    if (rlx_ucx_thread_log && error)
        memcpy(rlx_ucx_thread_log->text, log.text, sizeof log.text);
    return LOG_STOP;
}

static void install_handlers(void *library)
{
    void (*disable_signals)(void) = dlsym(library, "ucs_debug_disable_signals");
    void (*push_handler)(__typeof__(divert_log) *) = dlsym(library, "ucs_log_push_handler");

    /* Loading it has replaced the program's handlers of SIGHUP and of faults. */
    if (loaded_first && disable_signals)
        disable_signals();
    if (push_handler && !getenv("UCX_LOG_LEVEL") && !getenv("UCX_LOG_FILE"))
        push_handler(divert_log);
}

static void *find(void *library, const char *name)
{
    void *function = dlsym(library, name);
    if (!function)
        snprintf(problem, sizeof problem, "this UCX lacks %s: " CURE, name);
    return function;
}

/* UCX patches munmap() and starts a thread, so it is never unloaded. */
static void load(void)
{
    loaded_first = !dlopen("libucs.so.0", RTLD_LAZY | RTLD_NOLOAD);
    void *library = dlopen("libucp.so.0", RTLD_LAZY);
    if (!library) {
        snprintf(problem, sizeof problem, "cannot load UCX (%.200s): " CURE, dlerror());
        return;
    }
    rlx_exit_guard_start();
    install_handlers(library);

#define FIND(name) rlx_ucp.name = find(library, "ucp_" #name);
    RLX_UCP_FUNCTIONS(FIND)
    rlx_ucp.status_string = find(library, "ucs_status_string");
    if (*problem)
        return;

    unsigned major, minor, release;
    rlx_ucp.get_version(&major, &minor, &release);
    if (major == 1 && minor < OLDEST_MINOR)
        snprintf(problem, sizeof problem, "UCX is only version 1.%u: " CURE, minor);
    else
        snprintf(version, sizeof version, "%u.%u.%u", major, minor, release);
}

const char *rlx_ucx_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return *problem ? problem : NULL;
}

const char *rlx_ucx_version(void) { return version; }

rlx_ucx_description rlx_ucx_describe(ucs_status_t status)
{
    rlx_ucx_description description;
    char *log = rlx_ucx_thread_log->text;
    snprintf(description.text, sizeof description.text, "%s%s%s%s", rlx_ucp.status_string(status),
             *log ? " (" : "", log, *log ? ")" : "");
    *log = '\0';
    return description;
}

rlxResult_t rlx_ucx_check(ucs_status_t status, const char *what)
{
    if (status == UCS_OK)
        return rlxSuccess;
    return RLX_BLAME_STATUS(rlxSystemError, rlxErrorNetwork, RLX_NO_RANK, rlxOriginNetwork, status,
                            "UCX cannot %s: %s; check RLX_SOCKET_IFNAME, the UCX_* settings and "
                            "`ulimit -l`, or set RLX_NET=tcp",
                            what, rlx_ucx_describe(status).text);
}
