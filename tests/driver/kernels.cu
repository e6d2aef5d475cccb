/* Small kernels for trying the driver, real or simulated. kernels.h says what each does. */
#include "kernels.h"

#include "device/kernel/target.cuh"

using namespace rlx;

namespace {

RLX_DEVICE void publish(Address flag, uint64_t value, Flaw flaw)
{
    if (flaw != Flaw::no_barrier_before_release)
        barrier();
    if (thread_index() != 0)
        return;
    if (flaw == Flaw::relaxed_release)
        store_relaxed(flag, value);
    else
        store_release(flag, value); /* acquired in consume() */
}

RLX_DEVICE void consume(Address flag, uint64_t value, Flaw flaw)
{
    if (thread_index() == 0) {
        while (load_relaxed(flag) < value)
            relax();
        if (flaw != Flaw::relaxed_acquire)
            load_acquire(flag);
    }
    if (flaw != Flaw::no_barrier_after_acquire)
        barrier();
}

} // namespace

RLX_KERNEL(test_wait, WaitArgs, max_test_threads)
{
    if (thread_index() != 0)
        return;
    const uint64_t start = now_ns();
    store_relaxed(args.arrived + 8 * block_index(), 1);
    while (!load_acquire(args.gate)) { /* released by Gate::open() */
        if (now_ns() - start > args.patience_ns) {
            store_relaxed(args.gave_up, 1);
            return;
        }
        relax();
    }
}

RLX_KERNEL(test_append, AppendArgs, max_test_threads)
{
    if (thread_index() == 0)
        global<uint64_t>(args.log) = global<uint64_t>(args.log) * 10 + args.digit;
}

RLX_KERNEL(test_copy, CopyArgs, max_test_threads)
{
    for (uint64_t i = thread_index(); i < args.packs; i += thread_count())
        store_pack(args.to + 16 * i, load_pack(args.from + 16 * i));
}

RLX_KERNEL(test_vote, VoteArgs, max_test_threads)
{
    uint64_t &limit = block_shared<uint64_t>();
    if (thread_index() == 0)
        limit = args.limit;
    barrier();
    const bool all = barrier_and(thread_index() < limit);
    const bool any = barrier_or(thread_index() < limit);
    global<uint64_t>(args.results + 8 * thread_index()) = 10 * all + any;
}

RLX_KERNEL(test_link, LinkArgs, max_test_threads)
{
    const unsigned me = thread_index();
    if (args.flaw == Flaw::early_return && me == 1)
        return;
    if (args.flaw == Flaw::split_barrier && me == 1)
        barrier();

    uint64_t sum = 0;
    for (uint64_t message = 1; message <= args.messages; message++) {
        if (args.sends) {
            consume(args.returned, message - 1, Flaw::none);
            store_pack(args.slot + 16 * me, {message, me});
            publish(args.sent, message, args.flaw);
        } else {
            consume(args.sent, message, args.flaw);
            const Pack got = load_pack(args.slot + 16 * me);
            sum += got.lo * got.hi;
            publish(args.returned, message, Flaw::none);
        }
    }
    if (!args.sends)
        global<uint64_t>(args.sums + 8 * me) = sum;
}

RLX_KERNEL(test_tear, TearArgs, max_test_threads)
{
    if (thread_index() != 0)
        return;
    if (block_index() == 0) {
        for (uint64_t i = 1; i <= args.stores; i++)
            store_relaxed_pair(args.pair, {i, i});
        return;
    }
    for (Pack seen = {0, 0}; seen.lo != args.stores || seen.hi != args.stores; relax()) {
        seen = load_relaxed_pair(args.pair);
        global<uint64_t>(args.torn) += seen.lo != seen.hi;
    }
}
