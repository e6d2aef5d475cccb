/* For tests in C or C++ that fork beside rlx's threads, and then allocate in the child. */
#ifndef RLX_TESTS_SUPPORT_THREADS_ASLEEP_H
#define RLX_TESTS_SUPPORT_THREADS_ASLEEP_H

#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static inline int count_threads_awake(void)
{
    glob_t threads;
    int awake = 0;
    if (glob("/proc/self/task/*/stat", 0, NULL, &threads) != 0)
        return 0;
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        char line[128] = "";
        FILE *file = fopen(threads.gl_pathv[i], "re");
        if (!file)
            continue;
        awake += fgets(line, sizeof line, file) && !strstr(line, ") S ");
        fclose(file);
    }
    globfree(&threads);
    return awake;
}

/* glibc locks its allocator across a fork, and GCC's AddressSanitizer does not: a lock that another
 * thread holds just then, as a new thread does while it fills its caches, stays held in the child.
 * One look could miss a thread that waits for this one's own allocations, so it takes a few. */
static inline void await_other_threads_asleep(void)
{
    for (int quiet = 0; quiet < 3; usleep(1000))
        quiet = count_threads_awake() > 1 ? 0 : quiet + 1;
}

#endif
