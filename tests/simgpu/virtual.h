/* What cuMemCreate and cuMulticastCreate make.
 *
 * Each is a memfd of its own, so it lasts until every process has dropped its handles, descriptors
 * and mappings. Callers hold the driver's lock, except for a kernel's accesses. */
#ifndef RLX_SIMGPU_VIRTUAL_H
#define RLX_SIMGPU_VIRTUAL_H

#include "memory.h"

#include <map>

namespace simgpu {

/* The granularity of allocations, mappings and multicast objects. */
constexpr uint64_t page_bytes = 2 << 20;

/* Memory that one device has bound to a multicast object. */
struct Binding {
    std::atomic<bool> is_live;
    uint64_t offset;
    Backing memory;
};

/* The start of the memfd. The granules' states and the bytes follow it. */
struct Description {
    uint64_t bytes;
    int physical; /* -1 for a multicast object */
    unsigned handle_types;

    unsigned devices;
    std::atomic<uint64_t> added; /* a bit for each physical GPU */
    std::atomic<unsigned> binding_count;
    Binding bindings[2048];
};

class Allocation : Immovable {
public:
    /* These return null on failure. The second leaves `fd` to the caller. */
    static std::shared_ptr<Allocation> create(uint64_t bytes, int physical, unsigned handle_types);
    static std::shared_ptr<Allocation> open(int fd);
    static std::shared_ptr<Allocation> open(const Backing &backing);
    ~Allocation();

    Description &description() const { return *static_cast<Description *>(mapping); }
    bool is_multicast() const { return description().physical < 0; }
    uint8_t *states() const;
    Backing backing() const;

    /* For a multicast object, on the engine's thread: where the CPU finds each device's copy of
     * these bytes. Returns false if a device has bound nothing there. The copy of a process that
     * has ended may be left out. */
    bool find_copies(uint64_t offset, size_t bytes, std::vector<char *> &copies);

    const uint64_t id = new_buffer_id();
    Device *payer = nullptr;                              /* whose free memory it counts against */
    std::map<Binding *, std::shared_ptr<Allocation>> own; /* the bindings of this process */

private:
    int fd = -1;
    void *mapping = nullptr;
    size_t file_bytes = 0;
    std::map<uint64_t, std::shared_ptr<Allocation>> copies_by_inode;
};

} // namespace simgpu

#endif
