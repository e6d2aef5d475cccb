#include "launch.h"

#include "fail.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* A process that has been reaped is 0 in `children`: its ID may already be someone else's. */
static void end_all(const pid_t *children, int count)
{
    for (int i = 0; i < count; i++)
        if (children[i])
            kill(children[i], SIGKILL);
    for (int i = 0; i < count; i++)
        if (children[i])
            waitpid(children[i], NULL, 0);
}

static int supervise(pid_t *children, int count)
{
    for (int running = count; running > 0;) {
        int status, index = 0;
        const pid_t ended = wait(&status);

        if (ended < 0)
            PERF_FAIL("cannot wait for the ranks: %s", strerror(errno));
        while (index < count && children[index] != ended)
            index++;
        if (index == count)
            continue; /* inherited through an exec */
        children[index] = 0;
        running--;
        if (status == 0)
            continue;
        end_all(children, count);
        if (WIFSIGNALED(status))
            PERF_FAIL("process %d died: %s", index, strsignal(WTERMSIG(status)));
        return WEXITSTATUS(status);
    }
    return 0;
}

int perf_launch(int count)
{
    pid_t *children = perf_calloc(count, sizeof *children);
    const pid_t parent = getpid();

    signal(SIGCHLD, SIG_DFL); /* if it is inherited as ignored, exit statuses are lost */
    fflush(NULL);
    for (int i = 0; i < count; i++) {
        const pid_t child = fork();
        if (child < 0)
            PERF_FAIL("cannot start process %d: %s", i, strerror(errno));
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            if (getppid() != parent)
                _exit(PERF_EXIT_FAILURE);
            free(children);
            return i;
        }
        children[i] = child;
    }
    const int status = supervise(children, count);
    free(children);
    exit(status);
}
