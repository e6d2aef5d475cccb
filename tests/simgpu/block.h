/* A resident block: a fiber per CUDA thread, its barrier and its shared memory.
 *
 * Threads run in passes. In a pass each runnable thread runs until it reaches a barrier, relaxes
 * or returns, and then switches straight to the next. Only the engine's thread runs blocks. */
#ifndef RLX_SIMGPU_BLOCK_H
#define RLX_SIMGPU_BLOCK_H

#include "fiber.h"
#include "random.h"

#include <memory>
#include <simgpu_machine.h>
#include <string>
#include <vector>

namespace simgpu {

struct Device;

/* A kernel with its shape and its frozen arguments. */
struct Launch {
    const Kernel *kernel;
    Device *device;
    unsigned blocks, threads;
    std::vector<char> arguments;
};

class Block : Immovable {
public:
    /* `engine` is the fiber that calls turn(). */
    Block(Fiber &engine, Random &source);
    ~Block();

    /* Each thread observes `before` first and publishes `after` last. */
    void begin(const Launch &what, unsigned block, Order &before, Order &after);

    /* Runs for a short while. False if the block only waited. */
    bool turn();
    static inline uint64_t turns; /* how many have begun, of all blocks */
    bool finished() const { return returned == launch->threads; }

    std::string name() const;
    std::string describe_wait() const;

    /* The rest is for the block's own threads. */
    static Block &running() { return *current; }
    [[noreturn]] void fault(const std::string &what) const;
    unsigned barrier(bool vote, Site site);
    void relax(Site site);
    void pause();
    void *shared_memory(size_t bytes);
    void note_store() { progressed = true; }
    void note_poll(uint64_t at) { thread->polled = at; }

    const Launch *launch = nullptr;
    unsigned index = 0;
    Random &random;

    struct Thread {
        Fiber fiber;
        unsigned index;
        uint64_t polled = 0;
        Site relaxed_at{};
    };
    Thread *thread = nullptr; /* the one that runs, or that paused */

private:
    static void thread_main();
    void add_thread();
    void begin_pass(const std::vector<Thread *> &runnable);
    void end_pass();
    void switch_onward();

    static Block *current;

    Fiber &home;
    char *mapping;
    std::vector<std::unique_ptr<Thread>> threads;
    std::vector<Thread *> members; /* this launch's threads, shuffled */
    std::vector<Thread *> pass, spinning;
    unsigned cursor = 0, spinners = 0, left_in_pass = 0, pass_size = 0;
    bool backward = false, paused = false, relaxed = false, progressed = false;
    bool shared_is_poisoned = false;

    unsigned arrived = 0, returned = 0, votes = 0, tally = 0;
    Site barrier_site{};

    /* Two of each, used in turn: with one, a thread that runs ahead to the next would lend what it
     * did since to a thread that has yet to leave the last. */
    Order barrier_orders[2], reuse_orders[2];
    unsigned barriers = 0, uses = 0;
    Order *launch_order = nullptr, *exit_order = nullptr;
};

} // namespace simgpu

#endif
