#include "block.h"

#include "device.h"
#include "memory.h"
#include "settings.h"

#include <chrono>

namespace simgpu {
namespace {

/* In a pass, each warp that can run does so once. */
constexpr unsigned max_passes_per_turn = 8;

enum BarrierKind { sync_kind, arrive_kind, count_kind, all_kind, any_kind };

} // namespace

void Block::begin(const Launch &what, unsigned number, WeakMemory *view, Order &before,
                  Order &after)
{
    launch = &what;
    index = number;
    weak = view;
    has_unfenced_acquire = has_unfenced_multicast = false;
    exit_order = &after;
    const unsigned count = (what.threads() + warp_size - 1) / warp_size;
    live_warps = runnable = ~Warps{0} >> (32 - count);
    barriers = {};
    shared.resize(std::max(shared.size(), max_static_shared_bytes + what.dynamic_shared_bytes));
    memset(shared.data(), poison, what.kernel->shared_bytes);
    memset(shared.data() + max_static_shared_bytes, poison, what.dynamic_shared_bytes);
    while (warps.size() < count)
        warps.push_back(std::make_unique<Warp>(*this, warps.size()));
    for (unsigned w = 0; w < count; w++) {
        warps[w]->begin();
        warps[w]->identity.run([&] {
            reuse_order.observe();
            before.observe();
        });
    }
    if (weak)
        weak->acquire(Scope::system);
}

void Block::try_to_open(Barrier &barrier)
{
    const unsigned arrived = warp_size * __builtin_popcount(barrier.arrived);
    if (!arrived || (barrier.threads ? arrived < barrier.threads : barrier.arrived != live_warps))
        return;
    tally(simgpuBarriers, 1);
    each_lane(barrier.waiting, [&](unsigned w) {
        Warp &warp = *warps[w];
        const Instruction &i = warp.barrier();
        const int kind = i.operation->options[0];
        const bool verdict = kind == all_kind ? !barrier.noes : barrier.ayes;
        if (kind == count_kind)
            warp.set(i.operands[0], warp.live, [&](unsigned) { return barrier.ayes; });
        else if (kind != sync_kind)
            warp.set_predicate(i.operands[0], warp.live, verdict ? all_lanes : 0);
        warp.identity.run([&] { barrier.order.observe(); });
        warp.leave_barrier();
    });
    runnable |= barrier.waiting;
    barrier = {};
}

void Block::arrive(Warp &warp)
{
    const Instruction &i = warp.barrier();
    const int kind = i.operation->options[0];
    const unsigned lane = first_lane(warp.live), sources = i.count - i.results;
    const auto number = warp.get<unsigned>(i.operands[i.results], lane);
    const unsigned threads =
        sources > 1U + i.results ? warp.get<unsigned>(i.operands[i.results + 1], lane) : 0;
    const Warps self = Warps{1} << warp.index;
    if (number >= barriers.size() || threads % warp_size)
        warp.fault(i, warp.live, "names a barrier above 15, or a part of a warp");
    Barrier &barrier = barriers[number];
    if (barrier.arrived & self)
        warp.fault(i, warp.live, "arrives again at a barrier that has not opened");
    if (barrier.arrived && barrier.threads != threads)
        warp.fault(i, warp.live, "expects another number of threads at a barrier than others do");

    barrier.arrived |= self;
    barrier.threads = threads;
    if (i.results) {
        const Mask ayes = warp.predicate(i, i.operands[i.count - 1]);
        barrier.ayes += __builtin_popcount(warp.live & ayes);
        barrier.noes += __builtin_popcount(warp.live & ~ayes);
    }
    warp.identity.run([&] { barrier.order.publish(); });
    if (kind == arrive_kind) {
        warp.leave_barrier();
    } else {
        barrier.waiting |= self;
        runnable &= ~self;
    }
    try_to_open(barrier);
}

/* As on a GPU, a barrier for the whole block does not wait for a warp that has exited. */
void Block::retire(Warp &warp)
{
    live_warps &= ~(Warps{1} << warp.index);
    runnable &= live_warps;
    warp.identity.run([&] {
        exit_order->publish();
        reuse_order.publish();
    });
    for (Barrier &barrier : barriers)
        try_to_open(barrier);
}

/* Returns whether the warp got anything done. If it only waits, it is idle for this turn. */
bool Block::run(Warp &warp, Warps &idle)
{
    const Pause pause = warp.run();
    if (pause == Pause::waits)
        idle |= Warps{1} << warp.index;
    else if (pause == Pause::is_at_barrier)
        arrive(warp);
    else if (pause == Pause::has_exited)
        retire(warp);
    return pause == Pause::is_busy || pause == Pause::has_exited || warp.has_stored;
}

/* A random start and direction put any two warps in either order, for less than a shuffle. */
bool Block::turn()
{
    turns++;
    bool progressed = false;
    Warps idle = 0;
    const unsigned count = (launch->threads() + warp_size - 1) / warp_size;
    /* A turn may end in the middle of a pass, so that other blocks see only a part of it. */
    for (unsigned left = 1 + random.below(max_passes_per_turn * count); left && runnable & ~idle;) {
        const unsigned step = random.below(2) ? 1 : count - 1;
        for (unsigned i = 0, w = random.below(count); i < count && left; i++) {
            if ((runnable & ~idle) >> w & 1) {
                progressed |= run(*warps[w], idle);
                left--;
            }
            w += w + step < count ? step : step - count;
        }
    }
    if (live_warps && !runnable) {
        const Warp &stuck = *warps[first_lane(live_warps)];
        stuck.fault(stuck.barrier(), stuck.live, "waits at a barrier that no other warp can reach");
    }
    is_storing = weak && weak->tick(!live_warps);
    return progressed || is_storing || !idle;
}

std::string Block::name() const
{
    return launch->kernel->name + " on device " + std::to_string(launch->device->ordinal) +
           ", block " + std::to_string(index);
}

/* Names the first few warps that poll. */
std::string Block::describe_wait() const
{
    constexpr int most = 3;
    std::string text = name();
    int pollers = 0;
    each_lane(runnable, [&](unsigned w) {
        const Warp &warp = *warps[w];
        if (!warp.waiting_line || pollers++ >= most)
            return;
        text += "; warp " + std::to_string(w) + " waits at line " +
                std::to_string(warp.waiting_line) + " of the PTX";
        if (warp.polled_address)
            text += ", and polled " + describe_word(warp.polled_address & ~7ULL);
    });
    return text;
}

uint64_t now_ns()
{
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

} // namespace simgpu
