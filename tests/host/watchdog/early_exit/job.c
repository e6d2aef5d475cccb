/* Usage: early_exit_test shm|tcp|ucx|ofi [TEST...] */
#include "job.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOST_RANKS 4
#define AWAIT(condition)                                                                           \
    while (!(condition))                                                                           \
    usleep(1000)

static struct {
    rlxUniqueId id;
    atomic_bool has_id, flag, ended[MOST_RANKS];
    atomic_int arrivals;
} * shared;

static int nranks;

rlxComm_t comm;
int rank;
int *data;
bool on_network;

static void name_rank(void) { fprintf(stderr, "on rank %d\n", rank); }

bool is_on_network(void) { return on_network; }

void await_end(int peer) { AWAIT(shared->ended[peer]); }
void raise_flag(void) { shared->flag = true; }
void await_flag(void) { AWAIT(shared->flag); }

void meet(void)
{
    const int goal = (shared->arrivals++ / nranks + 1) * nranks;
    AWAIT(shared->arrivals >= goal);
}

rlxResult_t destroy_now(void)
{
    const rlxResult_t result = rlxCommDestroy(comm);
    comm = NULL;
    return result;
}

bool fails(rlxResult_t got, rlxResult_t wanted, int peer, const char *words)
{
    rlxErrorDetails_t details = {.size = sizeof details};
    OK(rlxGetLastErrorDetails(NULL, &details));
    return got == wanted && details.rank == peer && strstr(rlxGetLastError(NULL), words);
}

void *allocate_zeros(size_t count, size_t element_bytes)
{
    void *at;
    OK(rlxSymAlloc(&at, count * element_bytes, rlxMemHost, comm));
    memset(at, 0, count * element_bytes);
    OK(rlxBarrier(comm, HOST));
    return at;
}

void fill(int *to, int count, int seed)
{
    for (int i = 0; i < count; i++)
        to[i] = seed * (i % 1000 + 1);
}

bool holds(const int *at, int count, int seed)
{
    for (int i = 0; i < count; i++)
        if (at[i] != seed * (i % 1000 + 1))
            return false;
    return true;
}

static _Noreturn void be_rank(const job *j, ending how)
{
    rlxConfig_t config = RLX_CONFIG_INITIALIZER;
    describe_failure = name_rank;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(60); /* which is sooner than any warning or timeout */
    config.device = RLX_DEVICE_NONE;
    config.hostBuffBytes = config.netBuffBytes = 1 << 20;
    if (on_network)
        setenv("RLX_HOSTID", (char[]){(char)('a' + rank), 0}, 1);
    CHECK((data = calloc(LARGE_COUNT, sizeof *data)));
    if (rank == 0) {
        OK(rlxGetUniqueId(&shared->id));
        shared->has_id = true;
    }
    AWAIT(shared->has_id);
    OK(rlxCommInitRankConfig(&comm, j->nranks, shared->id, rank, &config));

    j->be_rank();
    if (how == BY_DESTROY)
        OK(destroy_now());
    if (how == BY_QUICK_EXIT)
        _exit(0);
    exit(0);
}

static bool reap(pid_t *children, int count)
{
    bool passed = true;
    for (int left = count; left > 0; left--) {
        int status;
        const pid_t pid = wait(&status);
        for (int i = 0; i < count; i++) {
            if (children[i] == pid)
                shared->ended[i] = true;
            else if (status && !shared->ended[i])
                kill(children[i], SIGKILL);
            if (children[i] == pid && status && passed)
                printf("rank %d ended with status %#x\n", i, status);
        }
        passed &= status == 0;
    }
    return passed;
}

static bool passes(const job *j, ending how)
{
    pid_t children[MOST_RANKS];
    char printed[8192] = "";
    FILE *log = tmpfile();
    CHECK(log);
    memset(shared, 0, sizeof *shared);
    nranks = j->nranks;
    fflush(stdout);
    for (rank = 0; rank < j->nranks; rank++) {
        CHECK((children[rank] = fork()) >= 0);
        if (children[rank] == 0) {
            dup2(fileno(log), STDERR_FILENO);
            be_rank(j, how);
        }
    }
    bool passed = reap(children, j->nranks);
    CHECK(pread(fileno(log), printed, sizeof printed - 1, 0) >= 0);
    fclose(log);
    passed &= j->printed ? strstr(printed, j->printed) != NULL : !*printed;
    printf("%s, by %s\n%s", passed ? "passed" : "FAILED",
           how == BY_DESTROY ? "destroy"
           : how == BY_EXIT  ? "exit"
                             : "_exit",
           passed ? "" : printed);
    return passed;
}

void run_job(const job *j)
{
    int failures = 0;
    CHECK(j->endings);
    for (unsigned left = j->endings; left; left &= left - 1)
        failures += !passes(j, (ending)(left & -left));
    CHECK(!failures);
}

int main(int argc, char **argv)
{
    CHECK(argc > 1);
    on_network = strcmp(argv[1], "shm") != 0;
    if (on_network)
        setenv("RLX_NET", argv[1], 1);
    unsetenv("RLX_DEBUG");
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);
    return run_tests(argc - 1, argv + 1);
}
