/* The seeded source of the engine's choices: SplitMix64, cheap enough to ask at every barrier. */
#ifndef RLX_SIMGPU_RANDOM_H
#define RLX_SIMGPU_RANDOM_H

#include <cstdint>
#include <utility>
#include <vector>

namespace simgpu {

class Random {
public:
    explicit Random(uint64_t seed) : state(seed) {}

    uint64_t next()
    {
        uint64_t z = state += 0x9e3779b97f4a7c15;
        z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
        z = (z ^ z >> 27) * 0x94d049bb133111eb;
        return z ^ z >> 31;
    }

    unsigned below(unsigned limit) { return (next() >> 32) * limit >> 32; }

    template <class T> void shuffle(std::vector<T> &items)
    {
        for (unsigned left = items.size(); left > 1; left--)
            std::swap(items[left - 1], items[below(left)]);
    }

private:
    uint64_t state;
};

} // namespace simgpu

#endif
