#include "block.h"

#include "device.h"
#include "memory.h"
#include "settings.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <sys/mman.h>

namespace simgpu {
namespace {

/* Sanitizers print their reports on the stack of the fiber at fault. */
#if defined(SIMGPU_ASAN) || defined(SIMGPU_TSAN)
constexpr size_t stack_bytes = 256 << 10;
#else
constexpr size_t stack_bytes = 64 << 10;
#endif

/* The odd cache lines keep the tops of the stacks in different cache sets. */
constexpr size_t stack_stride = stack_bytes + 7 * 64;

/* A block's mapping is a guard, the stacks and the shared memory. A guard under every stack would
 * use up the process's mappings, and thread 0 runs the same code as the others. */
constexpr size_t guard_bytes = 64 << 10;
size_t shared_offset() { return guard_bytes + settings().threads * stack_stride; }
size_t mapping_bytes() { return shared_offset() + max_shared_bytes; }

constexpr unsigned max_passes_per_turn = 16;

std::string place(Site site) { return std::string(site.file) + ":" + std::to_string(site.line); }

} // namespace

Block *Block::current;

Block::Block(Fiber &engine, Random &source)
    : random(source), home(engine),
      mapping(static_cast<char *>(mmap(nullptr, mapping_bytes(), PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))),
      pass(settings().threads), spinning(settings().threads)
{
    if (mapping == MAP_FAILED)
        die("no memory for a block's stacks");
    mprotect(mapping, guard_bytes, PROT_NONE);
    madvise(mapping, mapping_bytes(), MADV_NOHUGEPAGE);
}

Block::~Block() { munmap(mapping, mapping_bytes()); }

void Block::add_thread()
{
    const unsigned number = threads.size();
    const std::string label = "CUDA thread " + std::to_string(number);
    char *stack = mapping + guard_bytes + number * stack_stride;
    threads.emplace_back(new Thread{{thread_main, stack, stack_stride, label.c_str()}, number});
}

void Block::begin(const Launch &what, unsigned block, Order &before, Order &after)
{
    launch = &what;
    index = block;
    launch_order = &before;
    exit_order = &after;
    returned = 0;
    uses++;
    shared_is_poisoned = false;

    while (threads.size() < what.threads)
        add_thread();
    members.clear();
    for (unsigned t = 0; t < what.threads; t++) {
        threads[t]->polled = 0;
        threads[t]->relaxed_at = {};
        members.push_back(threads[t].get());
    }
    random.shuffle(members);
    pass_size = what.threads;
    begin_pass(members);
}

/* Fibers outlive kernels, so that a launch sets up no stack. */
void Block::thread_main()
{
    Block &block = running();
    for (;;) {
        block.reuse_orders[(block.uses + 1) % 2].observe();
        block.launch_order->observe();
        block.launch->kernel->body(block.launch->arguments.data());
        block.exit_order->publish();
        block.reuse_orders[block.uses % 2].publish();
        block.returned++;
        block.progressed = true;
        block.switch_onward();
    }
}

/* A random start and direction put any two threads in either order, for less than a shuffle. */
void Block::begin_pass(const std::vector<Thread *> &runnable)
{
    std::copy_n(runnable.begin(), pass_size, pass.begin());
    cursor = random.below(pass_size);
    backward = random.next() & 1;
    left_in_pass = pass_size - 1;
    thread = pass[cursor];
}

void Block::switch_onward()
{
    Fiber &self = thread->fiber;
    if (left_in_pass == 0) {
        self.switch_to(home);
        return;
    }
    left_in_pass--;
    if (backward)
        cursor = (cursor ? cursor : pass_size) - 1;
    else
        cursor = cursor + 1 == pass_size ? 0 : cursor + 1;
    thread = pass[cursor];
    self.switch_to(thread->fiber);
}

void Block::end_pass()
{
    if (spinners) {
        pass_size = std::exchange(spinners, 0);
        begin_pass(spinning);
    } else if (arrived == launch->threads) {
        pass_size = std::exchange(arrived, 0);
        tally = std::exchange(votes, 0);
        barriers++;
        simgpu::tally(simgpuBarriers, 1);
        begin_pass(members);
    } else if (arrived) {
        die("%s: %u threads returned while %u wait at the barrier at %s", name().c_str(), returned,
            arrived, place(barrier_site).c_str());
    }
}

bool Block::turn()
{
    current = this;
    turns++;
    paused = relaxed = progressed = false;
    for (unsigned passes = 0; passes < max_passes_per_turn; passes++) {
        home.switch_to(thread->fiber);
        if (paused)
            return true;
        end_pass();
        if (relaxed || finished())
            return progressed;
    }
    return true;
}

unsigned Block::barrier(bool vote, Site site)
{
    if (arrived++ == 0)
        barrier_site = site;
    else if (site.line != barrier_site.line)
        fault("is at the barrier at " + place(site) + ", and others at " + place(barrier_site));
    votes += vote;

    Order &order = barrier_orders[barriers % 2];
    order.publish();
    switch_onward();
    order.observe();
    return tally;
}

void Block::relax(Site site)
{
    relaxed = true;
    thread->relaxed_at = site;
    spinning[spinners++] = thread;
    switch_onward();
}

void Block::pause()
{
    paused = true;
    thread->fiber.switch_to(home);
}

void *Block::shared_memory(size_t bytes)
{
    char *shared = mapping + shared_offset();
    if (!std::exchange(shared_is_poisoned, true)) {
        const Hidden hidden;
        memset(shared, poison, bytes);
    }
    return shared;
}

std::string Block::name() const
{
    return std::string(launch->kernel->name) + " on device " +
           std::to_string(launch->device->ordinal) + ", block " + std::to_string(index);
}

/* Names the first few threads that poll; in a loop with barriers that may be all of them. */
std::string Block::describe_wait() const
{
    constexpr int most = 3;
    std::string text = name(), polls;
    Site site{};
    int pollers = 0;
    for (unsigned t = 0; t < launch->threads; t++) {
        const Thread &each = *threads[t];
        if (!site.file)
            site = each.relaxed_at;
        if (each.polled && pollers++ < most)
            polls += "; thread " + std::to_string(t) + " polled " + describe_word(each.polled);
    }
    return text + (site.file ? " waits at " + place(site) : " runs") + polls;
}

void Block::fault(const std::string &what) const
{
    die("%s, thread %u %s", name().c_str(), thread->index, what.c_str());
}

unsigned thread_index() { return Block::running().thread->index; }
unsigned thread_count() { return Block::running().launch->threads; }
unsigned block_index() { return Block::running().index; }
unsigned barrier(bool vote, Site site) { return Block::running().barrier(vote, site); }
void relax(Site site) { Block::running().relax(site); }
void *shared_memory(size_t bytes) { return Block::running().shared_memory(bytes); }
bool coin() { return Block::running().random.next() & 1; }

void maybe_pause(unsigned odds)
{
    Block &block = Block::running();
    if ((block.random.next() & (odds - 1)) == 0)
        block.pause();
}

uint64_t now_ns()
{
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

} // namespace simgpu
