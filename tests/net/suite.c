/* What <rlx/net.h> promises. */
#include "rig.h"
#include "support/process.h"

#include "base/clock.h"

#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* More than the kernel's buffers hold, so one side cannot send it alone. */
#define HUGE_BYTES (16 * RLX_MIB + 1)

static end *a, *b;
static bool expects_losses;
bool can_only_nap;

static bool notices_loss(void) { return expects_losses; }
static bool can_sleep(void) { return tested->arm != NULL; }
static bool is_one_sided(void) { return tested->put != NULL; }

static void open_pair(void)
{
    a = open_end(0, 2, 1);
    b = open_end(1, 2, 1);
}

static void connect_pair(void)
{
    open_pair();
    connect_to(a, b);
    connect_to(b, a);
    send_to(a, 1, 0, 1);
    send_to(b, 0, 0, 1);
    AWAIT(a->received && b->received && a->sent && b->sent);
    a->begun = a->received = a->sent = b->begun = b->received = b->sent = 0;
}

TEST(every_size)
{
    /* Around UCX's rendezvous and TCP's read-ahead. */
    static const size_t sizes[] = {0,    1,     7,     64,    1000,  7900,  7999,   8000,
                                   8001, 16384, 16455, 16456, 16457, 65536, 300007, HUGE_BYTES};
    connect_pair();
    for (int i = 0; i < (int)RLX_COUNT_OF(sizes); i++) {
        send_to(a, 1, i, sizes[i]);
        AWAIT(b->received == i + 1 && a->sent == i + 1);
    }
    CHECK(!a->received && !a->losses && !b->losses);
}

TEST(either_side_alone_connects)
{
    for (int from = 0; from < 2; from++) {
        open_pair();
        end *sender = from ? b : a, *receiver = from ? a : b;
        connect_to(sender, receiver);
        send_to(sender, !from, 1, 100000);
        AWAIT(receiver->received == 1);
        connect_to(receiver, sender);
        send_to(receiver, from, 2, 100000);
        AWAIT(sender->received == 1 && sender->sent == 1 && receiver->sent == 1);
        CHECK(!a->losses && !b->losses);
    }
}

/* The seed decides how the two sides' steps interleave. */
TEST(both_connect_at_once)
{
    for (uint64_t seed = 0; seed < 12; seed++) {
        open_pair();
        for (uint64_t step = 0, started = 0; step < 12 || started != 3; step++) {
            const int side = rlx_mix(seed, step) & 1;
            end *e = side ? b : a;
            if (started & 1 << side) {
                drive(e);
                continue;
            }
            started |= 1 << side;
            connect_to(e, side ? a : b);
            send_to(e, !side, seed, 10);
        }
        AWAIT(a->received == 1 && b->received == 1 && a->sent == 1 && b->sent == 1);
        CHECK(!a->losses && !b->losses);
        close_all();
    }
}

TEST(floods_in_both_directions)
{
    enum { COUNT = 1500 };
    open_pair();
    connect_to(a, b);
    connect_to(b, a);
    for (uint64_t id = 1; id <= COUNT; id++) {
        const size_t bytes = id == COUNT / 2 ? HUGE_BYTES : rlx_mix(0, id) % (2 << id % 16);
        send_to(a, 1, id, bytes);
        send_to(b, 0, id, bytes);
        if (id % 100 == 0)
            drive_all();
    }
    AWAIT(a->received == COUNT && b->received == COUNT && a->sent == COUNT && b->sent == COUNT);
    drive_a_while();
    CHECK(a->id_sum == COUNT * (COUNT + 1) / 2 && b->id_sum == a->id_sum);
}

TEST(many_peers)
{
    enum { COUNT = 12, SPREAD = 1000 };
    end *all[COUNT];
    for (int i = 0; i < COUNT; i++)
        all[i] = open_end(i * SPREAD, COUNT * SPREAD, 1);
    for (int i = 0; i < COUNT; i++)
        for (int j = 0; j < COUNT; j++) {
            if (i == j)
                continue;
            connect_to(all[i], all[j]);
            send_to(all[i], j * SPREAD, i, 8);
            send_to(all[i], j * SPREAD, i, i == 0 && j == 1 ? HUGE_BYTES : 40000);
        }
    for (int i = 0; i < COUNT; i++) {
        AWAIT(all[i]->received == 2 * (COUNT - 1) && all[i]->sent == 2 * (COUNT - 1));
        CHECK(all[i]->id_sum == (uint64_t)(COUNT * (COUNT - 1) - 2 * i) && !all[i]->losses);
    }
}

TEST(a_rejected_message_harms_no_other_peer)
{
    for (size_t bytes = 8; bytes < RLX_MIB; bytes *= 20000) {
        a = open_end(0, 3, 1);
        b = open_end(1, 3, 1);
        end *c = open_end(2, 3, 1);
        a->rejects = true;
        connect_to(b, a);
        send_to(b, 0, 1, bytes);
        AWAIT(a->rejected);
        a->rejects = false;
        connect_to(c, a);
        send_to(c, 0, 2, bytes);
        AWAIT(a->received);
        drive_a_while();
        CHECK(a->id_sum == 2 && a->begun == 1 && a->rejected == 1);
    }
}

TEST(another_secret_gets_nothing_through)
{
    open_pair();
    end *outsider = open_end(1, 2, 2);
    connect_to(outsider, a);
    send_to(outsider, 0, 1, 8);
    send_to(outsider, 0, 1, 100000);
    drive_a_while();
    connect_to(b, a);
    send_to(b, 0, 5, 8);
    AWAIT(a->received);
    drive_a_while();
    CHECK(a->begun == 1 && a->id_sum == 5 && !a->losses);
}

static rlxNetBuffer_t make_region(end *e, size_t bytes, const void **key, size_t *key_bytes)
{
    rlxNetBuffer_t buffer = {.data = calloc(1, bytes), .bytes = bytes};
    CHECK(buffer.data);
    OK(tested->registerMemory(e->instance, buffer.data, bytes, &buffer.region, key, key_bytes));
    CHECK((*key_bytes > 0) == (tested->put != NULL));
    return buffer;
}

static rlxNetBuffer_t part(end *e, rlxNetBuffer_t whole, size_t at, size_t bytes)
{
    return (rlxNetBuffer_t){(char *)whole.data + at, bytes, whole.region, make_token(e)};
}

TEST(registered_memory)
{
    const void *key;
    size_t key_bytes;
    connect_pair();
    const rlxNetBuffer_t from = make_region(a, RLX_MIB, &key, &key_bytes);
    const rlxNetBuffer_t to = make_region(b, RLX_MIB, &key, &key_bytes);

    b->arena = part(b, to, 3, 0);
    for (int i = 0; i < 7; i++) {
        send_from(a, 1, i, part(a, from, 5, ((size_t)1 << 3 * i) - 1));
        AWAIT(b->received == i + 1 && a->sent == i + 1);
    }
    close_all();
    free(from.data);
    free(to.data);
}

TEST(put_flush_and_get, .applies = is_one_sided)
{
    const void *key;
    size_t key_bytes;
    void *remote;
    open_pair();
    const rlxNetBuffer_t here = make_region(a, RLX_MIB, &key, &key_bytes);
    const rlxNetBuffer_t there = make_region(b, RLX_MIB, &key, &key_bytes);
    const char *target = (char *)there.data + 9;

    connect_to(a, b);
    OK(tested->importKey(a->instance, 1, key, key_bytes, &remote));
    for (size_t bytes = 0; bytes < RLX_MIB; bytes = 9 * bytes + 1) {
        const rlxNetBuffer_t from = part(a, here, 0, bytes);
        rlxNetBuffer_t to = part(a, here, 1, bytes);
        a->sent = 0;
        fill(from.data, bytes, bytes);
        OK(tested->put(a->instance, 1, remote, (uintptr_t)target, &from));
        AWAIT(a->sent == 1);
        memset(from.data, 0, bytes);
        OK(tested->flush(a->instance, 1, make_token(a)));
        AWAIT(a->sent == 2);
        CHECK(is_filled(target, bytes, bytes) && !target[-1] && !target[bytes]);

        if (!tested->get)
            continue;
        if (bytes % 2)
            to.region = NULL;
        OK(tested->get(a->instance, 1, remote, (uintptr_t)target, &to));
        AWAIT(a->sent == 3);
        CHECK(is_filled(to.data, bytes, bytes));
    }
    close_all();
    free(here.data);
    free(there.data);
}

static bool is_readable(int fd, int milliseconds)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds) > 0;
}

/* An end is driven only when its descriptor says so: a missed wake-up hangs. */
TEST(wakes_up, .applies = can_sleep)
{
    open_pair();
    end *both[2] = {a, b};
    const double limit = deadline();
    int fds[2] = {-1, -1}, fd;

    connect_to(a, b);
    for (int i = 0; i < 3; i++) {
        send_to(a, 1, i, i == 1 ? HUGE_BYTES : 8);
        for (fds[0] = -1; b->received <= i || a->sent <= i; CHECK(in_time(limit)))
            for (int side = 0; side < 2; side++)
                if (fds[side] < 0 || is_readable(fds[side], 0))
                    fds[side] = drive(both[side]) ? -1 : tested->arm(both[side]->instance);
    }
    /* And an idle one can sleep. */
    AWAIT((fd = tested->arm(b->instance)) >= 0 && !is_readable(fd, can_only_nap ? 0 : 20));
}

TEST(closing_keeps_what_was_sent)
{
    connect_pair();
    for (int i = 0; i < 40; i++)
        send_to(a, 1, i, i % 2 ? 7000 : 60000);
    AWAIT(a->sent);
    for (int i = 0; i < 100; i++)
        drive(a);
    /* Input that is never read makes a kernel reset the connection. */
    send_to(b, 0, 1, 1000);
    const int done = a->sent;
    close_end_gently(a);
    AWAIT(b->received >= done);
}

TEST(closing_waits_for_no_idle_peer)
{
    for (int lingers = 0; lingers < 2; lingers++) {
        connect_pair();
        send_to(a, 1, 1, 8);
        send_to(a, 1, 2, HUGE_BYTES);
        send_to(b, 0, 3, HUGE_BYTES);
        drive_all();
        const double limit = deadline();
        close_end(a, lingers * 0.05);
        CHECK(in_time(limit));
        drive_a_while();
        close_all();
    }
}

static int is_abandoned(void *user)
{
    static int asked;
    CHECK(user == a);
    return asked++ > 10;
}

TEST(closing_ends_when_the_job_has_failed)
{
    connect_pair();
    for (int i = 0; i < 40; i++)
        send_to(a, 1, i, i ? 200000 : 8);
    drive(a);
    a->setup.abandoned = is_abandoned;
    const double limit = deadline();
    close_end(a, 1e6);
    CHECK(in_time(limit));
}

/* Wherever the two are in their handshake, and however much is queued behind it. */
TEST(a_peer_may_go_at_any_step)
{
    for (int steps = 0; steps < 20; steps++) {
        open_pair();
        for (int step = 0; step <= steps; step++) {
            end *e = step % 2 ? b : a;
            if (step < 2) {
                connect_to(e, step ? a : b);
                send_to(e, !step, 1, 100000);
            }
            drive(e);
        }
        close_end(steps % 4 < 2 ? a : b, 0);
        drive_all();
        drive_all();
        close_all();
    }
}

TEST(closing_gives_up_on_a_peer_that_is_gone)
{
    open_pair();
    close_end(b, 0);
    connect_to(a, b);
    send_to(a, 1, 1, 8);
    send_to(a, 1, 2, 100000);
    drive_all();
    const double limit = deadline();
    close_end(a, 0.05);
    CHECK(in_time(limit));
}

TEST(leaves_no_descriptor)
{
    connect_pair();
    close_all();
    const int before = count_entries("/proc/self/fd");
    connect_pair();
    close_all();
    open_pair();
    connect_to(a, b);
    drive_all();
    close_all();
    CHECK(count_entries("/proc/self/fd") == before);
}

TEST(a_peer_that_closes_is_lost_once, .applies = notices_loss)
{
    connect_pair();
    send_to(b, 0, 7, 8);
    AWAIT(b->sent);
    close_end_gently(b);
    send_to(a, 1, 1, HUGE_BYTES);
    AWAIT(a->losses);
    send_to(a, 1, 2, 8);
    drive_a_while();
    CHECK(a->losses == 1 && a->lost_peer == 1 && a->id_sum == 7 && !a->sent);
}

TEST(a_peer_that_is_gone_is_lost, .applies = notices_loss)
{
    open_pair();
    close_end(b, 0);
    connect_to(a, b);
    send_to(a, 1, 1, 100000);
    AWAIT(a->losses);
    CHECK(a->lost_peer == 1 && !a->sent && strstr(a->reason, "RLX_SOCKET_IFNAME"));
}

static void swap_addresses(int fd, const end *own, char theirs[RLX_NET_MAX_ADDRESS_BYTES])
{
    CHECK(send(fd, own->address, sizeof own->address, 0) == sizeof own->address);
    CHECK(recv(fd, theirs, sizeof own->address, MSG_WAITALL) == sizeof own->address);
}

/* Rank 1, in a process of its own: sends until it is killed. */
static _Noreturn void be_victim(void)
{
    static char address[RLX_NET_MAX_ADDRESS_BYTES];
    b = open_end(1, 2, 1);
    swap_addresses(STDIN_FILENO, b, address);
    OK(tested->connect(b->instance, 0, address, sizeof address));
    for (int i = 0; !b->losses; i++) {
        send_to(b, 0, i, i ? HUGE_BYTES : 8);
        AWAIT(b->sent > i || b->losses);
    }
    _Exit(1);
}

TEST(a_peer_killed_in_a_message_is_lost, .applies = notices_loss)
{
    static char address[RLX_NET_MAX_ADDRESS_BYTES];
    posix_spawn_file_actions_t actions;
    int ends[2];
    pid_t child;

    a = open_end(0, 2, 1);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[0], STDIN_FILENO);
    CHECK(posix_spawn(&child, "/proc/self/exe", &actions, NULL,
                      (char *[]){"victim", "--victim", NULL}, environ) == 0);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[0]);
    swap_addresses(ends[1], a, address);
    close(ends[1]);

    AWAIT(a->received && a->begun > a->received);
    CHECK(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
    /* Over verbs or libfabric, only a sender notices, and perhaps not at its first try. */
    OK(tested->connect(a->instance, 1, address, sizeof address));
    for (const double limit = deadline(); !a->losses; CHECK(in_time(limit))) {
        send_to(a, 1, 1, 8);
        drive_a_while();
    }
    CHECK(a->lost_peer == 1);
}

void run_suite(bool reports_losses, int argc, char **argv)
{
    expects_losses = reports_losses;
    if (argc == 2 && strcmp(argv[1], "--victim") == 0)
        be_victim();
    run_tests_of(__FILE__, argc, argv);
}
