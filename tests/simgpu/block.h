/* A resident block: its warps, its barriers and its shared memory. Only the engine's thread runs
 * blocks. */
#ifndef RLX_SIMGPU_BLOCK_H
#define RLX_SIMGPU_BLOCK_H

#include "access.h"
#include "random.h"
#include "weak.h"

namespace simgpu {

struct Device;

using Shape = std::array<unsigned, 3>;

inline uint64_t volume(const Shape &s) { return uint64_t{s[0]} * s[1] * s[2]; }
inline Shape place_in(const Shape &s, unsigned index)
{
    return {index % s[0], index / s[0] % s[1], index / s[0] / s[1]};
}

/* A kernel with its shape and its frozen arguments. */
struct Launch {
    std::shared_ptr<const Kernel> kernel;
    Device *device;
    Shape grid, block;
    unsigned dynamic_shared_bytes;
    std::vector<char> arguments;

    unsigned blocks() const { return volume(grid); }
    unsigned threads() const { return volume(block); }
};

uint64_t now_ns();

class Block : Immovable {
public:
    explicit Block(Random &source) : random(source) {}

    /* Each warp observes `before` first and publishes `after` last. `view` is null unless memory is
     * weak. */
    void begin(const Launch &what, unsigned number, WeakMemory *view, Order &before, Order &after);

    /* Runs for a short while. False if the block only waited. */
    bool turn();
    static inline uint64_t turns; /* how many have begun, of all blocks */
    bool finished() const { return !live_warps && !is_storing; }

    std::string name() const;
    std::string describe_wait() const;
    char *shared_memory() { return shared.data(); }

    const Launch *launch = nullptr;
    unsigned index = 0;
    Random &random;
    WeakMemory *weak = nullptr;

    /* A multicast address is an alias, and only fence.proxy.alias orders it with other addresses.
     */
    bool has_unfenced_acquire = false, has_unfenced_multicast = false;

private:
    /* A bit for each warp. */
    using Warps = uint32_t;

    struct Barrier {
        Warps arrived = 0, waiting = 0;
        unsigned threads = 0; /* that it waits for; 0 for all that have not exited */
        unsigned ayes = 0, noes = 0;
        Order order;
    };

    bool run(Warp &warp, Warps &idle);
    void arrive(Warp &warp);
    void try_to_open(Barrier &barrier);
    void retire(Warp &warp);

    std::vector<std::unique_ptr<Warp>> warps;
    std::vector<char> shared;
    std::array<Barrier, 16> barriers;
    Warps live_warps = 0, runnable = 0;
    bool is_storing = false;
    Order reuse_order, *exit_order = nullptr;
};

} // namespace simgpu

#endif
