/* The simulated machine's shape, from the environment, and how it reports a broken rule. */
#ifndef RLX_SIMGPU_SETTINGS_H
#define RLX_SIMGPU_SETTINGS_H

#include <cstddef>
#include <cstdint>
#include <vector>

namespace simgpu {

constexpr int max_devices = 64;

/* Each multiprocessor holds one block, however small. */
constexpr unsigned multiprocessors = 128, max_block_threads = 1024;
constexpr size_t max_shared_bytes = 227 << 10;

/* Fills fresh memory. As a counter it is far ahead, and as any float it is huge. */
constexpr int poison = 0xfb;

constexpr unsigned first_pci_bus = 0x10;

enum class Peers { all, none, pairs, broken };
enum class Nvlink { switched, bridges, none, unknown };
enum class Multicast { works, none, no_daemon, broken };
enum class Rdma { flushed, ordered, none };

struct Settings {
    std::vector<int> visible; /* the physical GPU behind each ordinal */
    int physical_count;
    Peers peers;
    Nvlink nvlink;
    Multicast multicast;
    Rdma rdma;
    bool virtual_memory;
    bool mapping_waits; /* for the device's kernels */
    size_t memory_bytes;
    int architecture; /* such as 90 for sm_90 */
    bool weak_memory;
    uint64_t seed;
    uint64_t watchdog_ns; /* 0: never */
    bool blocking_launches;
    unsigned hardware_queues; /* of each device */
    bool pageable_access;     /* kernels reach all host memory, as on Grace Hopper */
    bool strict_ipc;          /* no kernel may read the memory of a process that has ended */
    int driver_version;
};

/* Read at the first call, which cuInit makes. */
const Settings &settings();

/* Whether one physical GPU offers to map the memory of a different one. */
bool are_peers(int a, int b);

/* Prints the message and aborts, so that a debugger stops at the culprit. */
[[noreturn, gnu::format(printf, 1, 2)]] void die(const char *format, ...);

} // namespace simgpu

#endif
