/* Collectives, sends and receives. */
#include "job.h"

#include <signal.h>
#include <unistd.h>

static void sum(int *at, int count)
{
    fill(at, count, rank + 1);
    OK(rlxAllReduce(at, at, count, rlxInt, rlxSum, comm, HOST));
    CHECK(holds(at, count, 10));
}

JOB_TEST(one_all_reduce, 4, ALL_WAYS) { sum(data, 100); }
JOB_TEST(large_all_reduce, 4, BY_QUICK_EXIT) { sum(data, LARGE_COUNT); }
JOB_TEST(zero_copy_all_reduce, 4, BY_QUICK_EXIT)
{
    sum(allocate_zeros(LARGE_COUNT, sizeof(int)), LARGE_COUNT);
}

static void broadcast(int count)
{
    fill(data, count, rank == 0);
    OK(rlxBcast(data, count, rlxInt, 0, comm, HOST));
    CHECK(holds(data, count, 1));
}

JOB_TEST(broadcast_after_root_has_gone, 3, ALL_WAYS)
{
    if (rank != 0)
        await_end(0);
    broadcast(100);
}

JOB_TEST(large_broadcast_to_late_ranks, 3, BY_QUICK_EXIT)
{
    usleep(rank * 20000);
    broadcast(LARGE_COUNT);
}

static void pass(int count, int from, int to)
{
    fill(data, count, rank == from ? count : 0);
    OK(rank == from ? rlxSend(data, count, rlxInt, to, comm, HOST)
                    : rlxRecv(data, count, rlxInt, from, comm, HOST));
    CHECK(holds(data, count, count));
}

JOB_TEST(receives_after_sender_has_gone, 2, ALL_WAYS)
{
    if (rank == 1)
        await_end(0);
    pass(100, 0, 1);
    pass(200, 0, 1);
}

JOB_TEST(others_go_on_without_a_rank, 3, BY_QUICK_EXIT)
{
    if (rank == 2)
        return;
    await_end(2);
    usleep(rank * 300000); /* so rank 0 is waiting when it learns of the exit */
    pass(100, 1, 0);
    pass(1000, 0, 1);
}

/* In the rest, rank 1 leaves too early. */

JOB_TEST(receive_is_never_matched, 2, BY_DESTROY | BY_QUICK_EXIT, .printed = "rank 1")
{
    if (rank == 0)
        CHECK(fails(rlxRecv(data, 1, rlxInt, 1, comm, HOST), rlxRemoteError, 1, "rank 1"));
}

JOB_TEST(work_is_never_matched, 2, BY_QUICK_EXIT, .printed = "rank 1")
{
    rlxWork_t work;
    if (rank == 1) {
        await_flag();
        return;
    }
    OK(rlxGroupStart());
    OK(rlxRecv(data, 1, rlxInt, 1, comm, HOST));
    OK(rlxGroupEndAsync(&work));
    raise_flag();
    rlxResult_t result;
    while ((result = rlxWorkTest(work)) == rlxInProgress)
        usleep(1000);
    CHECK(fails(result, rlxRemoteError, 1, "rank 1"));
    OK(rlxWorkFree(work));
}

JOB_TEST(send_finds_no_room, 2, BY_QUICK_EXIT, .printed = "rank 1")
{
    if (rank == 0)
        CHECK(
            fails(rlxSend(data, LARGE_COUNT, rlxInt, 1, comm, HOST), rlxRemoteError, 1, "rank 1"));
}

static void end_at_once(int number)
{
    (void)number;
    _exit(0);
}

/* Rank 1 is stopped during the send, and then ends. Its child keeps UCX's sockets open, so the
 * network never reports the loss. The send may have arrived, so either result will do. */
NETWORK_JOB_TEST(send_ends_though_a_child_holds_the_sockets, 2, BY_QUICK_EXIT, .printed = "")
{
    const pid_t parent = getpid();
    rlxWork_t work;
    pass(10, 0, 1);
    meet();
    if (rank == 1) {
        signal(SIGUSR1, end_at_once);
        const pid_t child = fork();
        CHECK(child >= 0);
        if (child)
            await_end(1);
        kill(parent, SIGSTOP);
        meet();
        await_flag();
        kill(parent, SIGUSR1);
        kill(parent, SIGCONT);
        alarm(30);
        await_end(0);
        _exit(0);
    }
    meet();
    OK(rlxGroupStart());
    OK(rlxSend(data, 20000, rlxInt, 1, comm, HOST));
    OK(rlxGroupEndAsync(&work));
    usleep(50000);
    raise_flag();
    const rlxResult_t result = rlxWorkWait(work, 15); /* half the heartbeat */
    CHECK(result == rlxSuccess || fails(result, rlxRemoteError, 1, "rank 1"));
}

JOB_TEST(reference_is_never_released, 2, BY_QUICK_EXIT, .printed = "")
{
    enum { COUNT = 1 << 16 }; /* more than the slices that a link's first trial copies */
    const int *symmetric = allocate_zeros(COUNT, sizeof(int));
    if (rank == 0 && !on_network)
        CHECK(
            fails(rlxSend(symmetric, COUNT, rlxInt, 1, comm, HOST), rlxRemoteError, 1, "rlxSend"));
}

JOB_TEST(late_rank_does_not_hide_one_that_left, 3, BY_QUICK_EXIT, .printed = "rank 1")
{
    if (rank == 0)
        await_flag();
    if (rank == 1)
        return;
    CHECK(fails(rlxAllReduce(data, data, 4, rlxInt, rlxSum, comm, HOST), rlxRemoteError, 1,
                "rank 1"));
    raise_flag();
}

/* Rank 0 sends twice, and rank 1 receives once. */

static void send_once_too_often(void)
{
    pass(10, 0, 1);
    if (rank == 0) {
        OK(rlxSend(data, 10, rlxInt, 1, comm, HOST));
        raise_flag();
    }
    await_flag();
}

JOB_TEST(receiver_reports_unreceived_send, 2, BY_DESTROY | BY_QUICK_EXIT, .printed = "rlxSend")
{
    send_once_too_often();
    if (rank == 0)
        return;
    await_end(0);
    CHECK(fails(destroy_now(), rlxMismatch, 0, "rank 0 made an rlxSend to rank 1"));
}

JOB_TEST(sender_reports_unreceived_send, 2, BY_DESTROY, .printed = "rlxSend")
{
    send_once_too_often();
    if (rank == 1) {
        destroy_now(); /* the send may still be on its way */
        return;
    }
    await_end(1);
    CHECK(fails(destroy_now(), rlxMismatch, 1, "rank 0 made an rlxSend to rank 1"));
}

/* A receiver returns slots a few at a time, which must not make its last ones look unreceived. */
JOB_TEST(received_send_is_not_reported, 2, BY_DESTROY | BY_QUICK_EXIT)
{
    pass(10, 0, 1);
    if (rank == 1)
        return;
    await_end(1);
    usleep(200000); /* until the exit is known */
    OK(destroy_now());
}
