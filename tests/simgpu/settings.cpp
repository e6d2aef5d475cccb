#include "settings.h"

#include <algorithm>
#include <cctype>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <cuda.h>
#include <string>

namespace simgpu {
namespace {

/* A whole number, with an optional K, M or G for powers of 1024. */
uint64_t number(const char *name, uint64_t otherwise, uint64_t least, uint64_t most)
{
    const char *text = getenv(name);
    if (!text || !*text)
        return otherwise;
    char *end;
    const uint64_t value = strtoull(text, &end, 10);
    const int shift = *end == 'K' ? 10 : *end == 'M' ? 20 : *end == 'G' ? 30 : 0;
    if (!isdigit(*text) || end[shift ? 1 : 0] || value > most >> shift || value << shift < least)
        die("%s=%s: expected a number from %lu to %lu", name, text, least, most);
    return value << shift;
}

bool is_one(const char *name)
{
    const char *text = getenv(name);
    return text && strcmp(text, "1") == 0;
}

/* `words` are in the order of the enumeration. */
template <class Choice>
Choice choice(const char *name, Choice otherwise, std::initializer_list<std::string> words)
{
    const char *text = getenv(name);
    std::string expected;
    if (!text || !*text)
        return otherwise;
    for (const std::string &word : words) {
        if (word == text)
            return static_cast<Choice>(&word - words.begin());
        expected += (expected.empty() ? "" : &word + 1 == words.end() ? " or " : ", ") + word;
    }
    die("%s=%s: expected %s", name, text, expected.c_str());
}

/* As in the real driver, the list ends at its first entry that names no GPU. */
std::vector<int> read_visible(int physical)
{
    std::vector<int> visible;
    const char *text = getenv("CUDA_VISIBLE_DEVICES");
    for (int gpu = 0; !text && gpu < physical; gpu++)
        visible.push_back(gpu);
    while (text && isdigit(*text)) {
        char *end;
        const long gpu = strtol(text, &end, 10);
        if (gpu >= physical || std::count(visible.begin(), visible.end(), gpu))
            break;
        visible.push_back(static_cast<int>(gpu));
        text = *end == ',' ? end + 1 : nullptr;
    }
    return visible;
}

Settings read_settings()
{
    Settings s;
    s.physical_count = static_cast<int>(number("SIMGPU_DEVICES", 9, 0, max_devices));
    s.visible = read_visible(s.physical_count);
    s.peers = choice("SIMGPU_PEER", Peers::all, {"all", "none", "pairs", "broken"});
    s.nvlink = choice("SIMGPU_NVLINK",
                      s.peers == Peers::none    ? Nvlink::none
                      : s.peers == Peers::pairs ? Nvlink::bridges
                                                : Nvlink::switched,
                      {"switch", "bridges", "none", "unknown"});
    s.memory_bytes = number("SIMGPU_MEMORY", 8ULL << 30, 1, 128ULL << 30);
    s.architecture = static_cast<int>(number("SIMGPU_ARCH", 90, 75, 90));
    s.virtual_memory = number("SIMGPU_VMM", 1, 0, 1);
    s.mapping_waits = is_one("SIMGPU_MAPPING_WAITS");
    s.multicast = choice("SIMGPU_MULTICAST",
                         s.nvlink == Nvlink::switched && s.architecture >= 90 && s.virtual_memory
                             ? Multicast::works
                             : Multicast::none,
                         {"works", "none", "no-daemon", "broken"});
    s.rdma = choice("SIMGPU_RDMA", Rdma::flushed, {"flushed", "ordered", "none"});
    s.weak_memory = number("SIMGPU_WEAK", 0, 0, 1);
    s.seed = number("SIMGPU_SEED", 1, 0, UINT64_MAX);
    s.watchdog_ns = number("SIMGPU_WATCHDOG_MS", 10'000, 0, UINT32_MAX) * 1'000'000;
    s.blocking_launches = is_one("CUDA_LAUNCH_BLOCKING");
    s.hardware_queues = number("CUDA_DEVICE_MAX_CONNECTIONS", 8, 1, 32);
    s.pageable_access = is_one("SIMGPU_PAGEABLE");
    s.strict_ipc = is_one("SIMGPU_STRICT_IPC");
    s.driver_version = static_cast<int>(number("SIMGPU_DRIVER", CUDA_VERSION, 1000, 99990));
    return s;
}

} // namespace

const Settings &settings()
{
    /* Never destroyed: kernels may run while the process exits. */
    static const Settings *const all = new Settings(read_settings());
    return *all;
}

bool are_peers(int a, int b)
{
    const Peers peers = settings().peers;
    return a != b && peers != Peers::none && (peers != Peers::pairs || a / 2 == b / 2);
}

void die(const char *format, ...)
{
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "simgpu: %s\n", message);
    abort();
}

} // namespace simgpu
