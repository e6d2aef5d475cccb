/* Usage: net_outage_test tcp|ucx|ofi [TEST...]
 *
 * A link that is down or slow. It is the loopback of a network namespace that this program makes.
 */
#include "net/rig.h"

#include "base/clock.h"
#include "transport/net/registry.h"

#include <net/if.h>
#include <rlx/rma.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define OUTAGE_SECONDS 0.6

static void configure_link(unsigned long request, struct ifreq value)
{
    const int fd = socket(AF_INET, SOCK_DGRAM, 0);
    snprintf(value.ifr_name, sizeof value.ifr_name, "lo");
    CHECK(fd >= 0 && ioctl(fd, request, &value) == 0);
    close(fd);
}

/* Without its address, a call fails at once. The kernel restores that when the link comes up. */
static void set_link(bool up)
{
    if (!up)
        configure_link(SIOCSIFADDR, (struct ifreq){.ifr_addr.sa_family = AF_INET});
    configure_link(SIOCSIFFLAGS, (struct ifreq){.ifr_flags = up ? IFF_UP : 0});
}

/* The network alone */

static end *a, *b;

static void open_pair(double outage_seconds)
{
    set_link(true);
    a = open_end(0, 2, 1);
    b = open_end(1, 2, 1);
    a->setup.outageSeconds = b->setup.outageSeconds = outage_seconds;
}

static void drive_for(double seconds)
{
    for (const double until = rlx_now() + seconds; rlx_now() < until;)
        drive_a_while();
}

TEST(connecting_outlasts_an_outage)
{
    for (int callers = 1; callers <= 2; callers++) {
        open_pair(100);
        set_link(false);
        connect_to(a, b);
        send_to(a, 1, 1, 100000);
        if (callers == 2)
            connect_to(b, a);
        drive_for(OUTAGE_SECONDS);
        set_link(true);
        AWAIT(b->received || a->losses);
        if (callers == 1)
            connect_to(b, a);
        send_to(b, 0, 2, 100000);
        AWAIT((a->received && a->sent && b->sent) || a->losses || b->losses);
        CHECK(!a->losses && !b->losses);
        close_end_gently(a);
        close_all();
    }
}

TEST(connecting_ends_with_the_timeout)
{
    open_pair(0.3);
    set_link(false);
    const double start = rlx_now();
    connect_to(a, b);
    send_to(a, 1, 1, 8);
    for (const double limit = deadline(); !a->losses; CHECK(in_time(limit)))
        drive_a_while();
    CHECK(rlx_now() - start >= 0.3 && !a->sent && strstr(a->reason, "cannot be reached"));
}

/* Both the end that has something to send and the one that only waits. */
static bool is_tcp(void) { return strcmp(tested->name, "tcp") == 0; }

TEST(a_connection_that_carries_nothing_is_lost, .applies = is_tcp)
{
    open_pair(0.1);
    connect_to(a, b);
    send_to(a, 1, 1, 8);
    AWAIT(b->received);
    set_link(false);
    send_to(a, 1, 2, 8);
    for (const double limit = deadline(); !a->losses || !b->losses; CHECK(in_time(limit))) {
        drive_all();
        rlx_sleep(0.02);
    }
    CHECK(b->received == 1);
}

/* Whole jobs. Rank 1 ends by _exit as soon as its function returns. */

enum { MESSAGE_BYTES = 512, CREDIT_LIMIT = 128 << 10 };

static rlxComm_t comm;
static int pipes[2]; /* from rank 0 to rank 1 */

static void run_job_with(void (*const ranks[2])(void), size_t net_bytes)
{
    rlxUniqueId id;
    pid_t children[2];

    set_link(true);
    CHECK(pipe(pipes) == 0);
    for (int rank = 0; rank < 2; rank++) {
        CHECK((children[rank] = fork()) >= 0);
        if (children[rank])
            continue;
        rlxConfig_t config = RLX_CONFIG_INITIALIZER;
        config.device = RLX_DEVICE_NONE;
        config.net = tested->name;
        config.netBuffBytes = net_bytes;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        setenv("RLX_HOSTID", rank ? "b" : "a", 1);
        CHECK(rank ? read(pipes[0], &id, sizeof id) == sizeof id
                   : rlxGetUniqueId(&id) == rlxSuccess &&
                         write(pipes[1], &id, sizeof id) == sizeof id);
        OK(rlxCommInitRankConfig(&comm, 2, id, rank, &config));
        ranks[rank]();
        _exit(0);
    }
    for (int left = 2, status; left > 0; left--)
        CHECK(wait(&status) > 0 && status == 0);
    close(pipes[0]);
    close(pipes[1]);
}

static void run_job(void (*const ranks[2])(void)) { run_job_with(ranks, 2 * (size_t)CREDIT_LIMIT); }

static void send_messages(int count)
{
    char data[MESSAGE_BYTES];
    for (int i = 0; i < count; i++) {
        fill(data, sizeof data, i);
        OK(rlxSend(data, sizeof data, rlxChar, 0, comm, RLX_STREAM_HOST));
    }
}

static void receive_messages(int count)
{
    char data[MESSAGE_BYTES];
    for (int i = 0; i < count; i++) {
        OK(rlxRecv(data, sizeof data, rlxChar, 1, comm, RLX_STREAM_HOST));
        CHECK(is_filled(data, sizeof data, i));
    }
}

/* They spend more than half of the credit limit, so credits return while some are on their way. */
#define SLOW_MESSAGES 110

/* A bare child holds the sockets that are open now, and so keeps this rank's end from rank 0, which
 * would otherwise return no credits. The child ends with the pipe. */
static void hide_own_end(void)
{
    close(pipes[1]);
    if (syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) != 0)
        return;
    syscall(SYS_read, pipes[0], &(char){0}, 1);
    syscall(SYS_exit, 0);
}

static void slow_down_sockets(void)
{
    for (int fd = 0; fd < 256; fd++) {
        setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){1 << 20}, sizeof(int));
        setsockopt(fd, SOL_SOCKET, SO_MAX_PACING_RATE, &(unsigned){200000}, sizeof(unsigned));
    }
}

static void send_slowly(void)
{
    hide_own_end();
    send_messages(1);
    slow_down_sockets();
    send_messages(SLOW_MESSAGES);
}

static void receive_slowly(void)
{
    receive_messages(1);
    receive_messages(SLOW_MESSAGES);
}

TEST(a_credit_to_an_ended_sender_loses_nothing)
{
    run_job((void (*const[])(void)){receive_slowly, send_slowly});
}

static void send_in_an_outage(void)
{
    char byte;
    OK(rlxBarrier(comm, RLX_STREAM_HOST));
    CHECK(read(pipes[0], &byte, 1) == 1);
    send_messages(3);
}

static void receive_after_an_outage(void)
{
    OK(rlxBarrier(comm, RLX_STREAM_HOST));
    set_link(false);
    CHECK(write(pipes[1], "", 1) == 1);
    rlx_sleep(OUTAGE_SECONDS);
    set_link(true);
    receive_messages(3);
}

TEST(a_sender_may_end_in_an_outage)
{
    run_job((void (*const[])(void)){receive_after_an_outage, send_in_an_outage});
}

/* Rank 1's last call falls in an outage. Rank 0 then sends what rank 1 does not wait for. */

static uint64_t *words;

static void meet_one_sided(int rank)
{
    OK(rlxSymAlloc((void **)&words, 2 * sizeof *words, rlxMemHost, comm));
    words[0] = words[1] = 0;
    OK(rlxBarrier(comm, RLX_STREAM_HOST));
    OK(rlxAtomic(words + 1, 1, NULL, rlxUint64, rlxAtomicAdd, !rank, comm, RLX_STREAM_HOST));
    OK(rlxBarrier(comm, RLX_STREAM_HOST));
}

static void signal_in_an_outage(void)
{
    meet_one_sided(1);
    CHECK(read(pipes[0], &(char){0}, 1) == 1);
    OK(rlxPutSignal(NULL, NULL, 0, words, 1, 0, comm, RLX_STREAM_HOST));
}

static void await_signal_after_an_outage(void)
{
    meet_one_sided(0);
    rlx_sleep(0.1); /* for rank 1 to leave the barrier */
    set_link(false);
    CHECK(write(pipes[1], "", 1) == 1);
    rlx_sleep(OUTAGE_SECONDS);
    set_link(true);
    OK(rlxPutSignal(NULL, NULL, 0, words, 1, 1, comm, RLX_STREAM_HOST_DEFERRED));
    OK(rlxWaitSignal(words, 1, comm, RLX_STREAM_HOST));
}

TEST(a_signal_outlasts_an_outage_and_its_sender)
{
    run_job((void (*const[])(void)){await_signal_after_an_outage, signal_in_an_outage});
}

/* With the least credit limit, the message goes by rendezvous, and none of that is spent. */

enum { TAGGED_BYTES = 60000 };

static rlxMailbox_t mailbox;
static char tagged[TAGGED_BYTES];

static void send_tagged_slowly(void)
{
    hide_own_end();
    OK(rlxMailboxCreate(&mailbox, NULL, 0, NULL, comm));
    meet_one_sided(1);
    slow_down_sockets();
    fill(tagged, sizeof tagged, 1);
    OK(rlxMessageSend(tagged, sizeof tagged, 0, 0, mailbox, comm));
}

static void receive_tagged_and_signal(void)
{
    OK(rlxMailboxCreate(&mailbox, NULL, 0, NULL, comm));
    meet_one_sided(0);
    rlxResult_t result;
    while ((result = rlxMessageProbe(1, 0, NULL, mailbox, comm)) == rlxInProgress) {
        OK(rlxPutSignal(NULL, NULL, 0, words, 1, 1, comm, RLX_STREAM_HOST_DEFERRED));
        rlx_sleep(0.01);
    }
    OK(result);
    OK(rlxMessageRecv(tagged, sizeof tagged, 1, 0, NULL, mailbox, comm));
    CHECK(is_filled(tagged, sizeof tagged, 1));
}

TEST(a_rendezvous_outlasts_its_sender)
{
    run_job_with((void (*const[])(void)){receive_tagged_and_signal, send_tagged_slowly}, 1);
}

int main(int argc, char **argv)
{
    CHECK(argc > 1 && rlx_net_registry_find(argv[1]));
    if (unshare(CLONE_NEWNET) != 0 && unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0)
        skip("namespaces are not allowed here");
    const rlx_loaded_net loaded = rlx_net_registry_find(argv[1])->load();
    if (!(tested = loaded.api))
        skip(loaded.why);
    setenv("RLX_SOCKET_IFNAME", "lo", 1);
    configure_link(SIOCSIFMTU, (struct ifreq){.ifr_mtu = 1500});
    return run_tests(argc - 1, argv + 1);
}
