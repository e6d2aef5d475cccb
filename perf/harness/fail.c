#include "fail.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void perf_exit_with(int status, const char *format, ...)
{
    char message[1024];
    va_list args;

    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    fflush(stdout);
    fprintf(stderr, "%s: %s\n", program_invocation_short_name, message);
    /* Other threads may be inside the driver or MPI, so no exit handler may run. */
    _exit(status);
}

void *perf_calloc(size_t count, size_t size)
{
    void *memory = calloc(count ? count : 1, size);
    if (!memory)
        PERF_FAIL("no memory for %zu items of %zu bytes", count, size);
    return memory;
}

static void on_deadline(int signal_number)
{
    static const char message[] = "timeout: a test took longer than -T allows\n";
    const ssize_t written = write(STDERR_FILENO, message, sizeof message - 1);

    (void)signal_number;
    (void)written;
    _exit(PERF_EXIT_FAILURE);
}

void perf_set_deadline(int seconds)
{
    if (seconds)
        sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_deadline}, NULL);
    alarm((unsigned)seconds);
}

void perf_flush_table(void)
{
    if (fflush(stdout) != 0 || ferror(stdout))
        PERF_FAIL("cannot write the table to stdout");
}
