/* A rank is killed or stopped after the first message that it sends in init, then after the second,
 * and so on to the last. Every other rank must name it.
 *
 * Usage: losses_test kill|stop|split NODES VICTIM STRIDE
 *
 * NODES has a digit for each rank. With "split", the victim is killed in rlxCommSplit. */
#include "check.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/socket.h>

enum { MOST_RANKS = 16, AT_ONCE = 16, UNHARMED = 3 };

static const char *nodes;
static int nranks, victim, signal_number;
static bool in_split;

static atomic_int countdown;
static atomic_bool enrolled;

ssize_t __real_sendmsg(int fd, const struct msghdr *message, int flags);
ssize_t __wrap_sendmsg(int fd, const struct msghdr *message, int flags)
{
    const ssize_t sent = __real_sendmsg(fd, message, flags);
    /* Before its hello, which is its first long message, nobody knows of a rank. */
    if (sent >= 1024)
        enrolled = true;
    if (enrolled && countdown > 0 && --countdown == 0)
        kill(getpid(), signal_number);
    return sent;
}

typedef struct {
    rlxUniqueId id;
    atomic_int has_id, ready, returned, unharmed;
} board;

static void check_blame(rlxResult_t result)
{
    const int blamed = details_of(NULL).rank;
    char name[32];
    snprintf(name, sizeof name, "rank %d", victim);
    /* A rank that is stopped cannot be told from a late one. */
    CHECK(result == rlxRemoteError || (signal_number == SIGSTOP && result == rlxTimeout));
    if (victim == 0 && blamed == -1)
        CHECK(last_error_has("unique ID"));
    else
        CHECK(blamed == victim && last_error_has(name));
}

/* A child that lives on, as a data loader does. It is forked in the middle of init. */
static void *fork_a_loader(void *unused)
{
    while (!enrolled)
        usleep(100);
    if (fork() == 0) {
        sleep(60);
        _exit(0);
    }
    return unused;
}

static void be_rank(board *b, int rank, int step)
{
    rlxComm_t comm, parent = NULL;
    setenv("RLX_HOSTID", (char[]){nodes[rank], 0}, 1);
    if (rank == 0) {
        CHECK(rlxGetUniqueId(&b->id) == rlxSuccess);
        b->has_id = 1;
    }
    while (!b->has_id)
        usleep(200);
    if (in_split)
        CHECK(rlxCommInitRank(&parent, nranks, b->id, rank) == rlxSuccess);
    for (b->ready++; in_split && b->ready < nranks;)
        usleep(200);
    pthread_t forker;
    if (rank == victim) {
        countdown = step;
        CHECK(pthread_create(&forker, NULL, fork_a_loader, NULL) == 0);
    }
    const rlxResult_t result = in_split ? rlxCommSplit(parent, 0, rank, &comm, NULL)
                                        : rlxCommInitRank(&comm, nranks, b->id, rank);
    countdown = 0;
    /* The ID's maker stays, as it must. So do those that succeeded, or the others could rightly
     * say that they were lost. */
    b->returned += rank != victim;
    while ((rank == 0 || in_split || result == rlxSuccess) && b->returned < nranks - 1)
        usleep(1000);
    if (rank == victim)
        b->unharmed = result == rlxSuccess;
    else if (result != rlxSuccess)
        check_blame(result);
    _exit(0);
}

static int run(int step)
{
    board *b = shared_memory(sizeof *b);
    pid_t pids[MOST_RANKS] = {0};
    int failures = 0, status = 0;
    alarm(50);
    for (int rank = 0; rank < nranks; rank++) {
        if ((pids[rank] = spawn()) == 0) {
            setpgid(0, 0);
            be_rank(b, rank, step);
        }
    }
    for (int rank = 0; rank < nranks; rank++)
        failures += rank != victim && reap(pids[rank]) != 0;
    siginfo_t info; /* not reaped yet, so that the group's number is still its own */
    CHECK(waitid(P_PID, pids[victim], &info, WEXITED | WSTOPPED | WNOWAIT) == 0);
    kill(-pids[victim], SIGKILL);
    status = reap(pids[victim]);
    if (failures || (status != 128 + SIGKILL && !b->unharmed)) {
        fprintf(stderr, "that was with rank %d lost after its message %d\n", victim, step);
        return 1;
    }
    return b->unharmed ? UNHARMED : 0;
}

int main(int argc, char **argv)
{
    CHECK(argc == 5 && strlen(argv[2]) <= MOST_RANKS);
    signal_number = strcmp(argv[1], "stop") == 0 ? SIGSTOP : SIGKILL;
    in_split = strcmp(argv[1], "split") == 0;
    nodes = argv[2];
    nranks = (int)strlen(nodes);
    victim = atoi(argv[3]);
    const int stride = atoi(argv[4]);
    /* A death has to be noticed without any limit. */
    setenv("RLX_TIMEOUT", signal_number == SIGSTOP ? "5" : "never", 1);
    setenv("RLX_DEVICE", "none", 1);
    setenv("RLX_NET", "tcp", 1);
    setenv("RLX_DEBUG", "none", 0);

    int harmed = 0, failed = 0;
    for (int first = 1, unharmed = 0; !unharmed && !failed; first += AT_ONCE * stride) {
        pid_t pids[AT_ONCE];
        for (int i = 0; i < AT_ONCE; i++)
            if ((pids[i] = spawn()) == 0)
                _exit(run(first + i * stride));
        for (int i = 0; i < AT_ONCE; i++) {
            const int status = reap(pids[i]);
            harmed += status == 0;
            unharmed += status == UNHARMED;
            failed += status != 0 && status != UNHARMED;
        }
    }
    printf("named at %d points of init, and not at %d\n", harmed, failed);
    CHECK(!failed && harmed * stride >= 10);
    return 0;
}
