#include "host/mem/memory.h"

#include <sys/mman.h>
#include <unistd.h>

/* Host allocations that get huge pages at once. A smaller one would waste most of a page, and a
 * larger one may well be sparse. */
#define LEAST_HUGE (256 * RLX_KIB)
#define MOST_HUGE (1024 * RLX_MIB)

void rlx_memory_allow_zero_copy(rlx_memory *memory, const rlx_node *node)
{
    memory->zero_copy = true;
    memory->shares_process = node->shares_process;
}

void rlx_memory_close(rlx_memory *memory)
{
    for (size_t i = 0; i < RLX_MAX_SEGMENTS; i++)
        rlx_memory_drop_segment(memory, i);
    for (size_t i = 0; i < atomic_load(&memory->local.nsegments); i++)
        munmap((void *)memory->local.segments[i].base, memory->local.segments[i].bytes);
    rlx_heap_close(&memory->heaps[rlxMemHost]);
    rlx_heap_close(&memory->heaps[rlxMemDevice]);
    rlx_heap_close(&memory->local);
    while (memory->registrations) {
        rlx_registration *first = memory->registrations;
        memory->registrations = first->next;
        free(first);
    }
}

/* One segment holds the parts of all the node's ranks, one after the other. */
rlxResult_t rlx_memory_share_segment(rlx_memory *memory, const rlx_node *node, size_t index,
                                     uint64_t bytes, uint64_t *base, const uint64_t **distances)
{
    rlx_segment **segment = &memory->host_segments[index];
    uint64_t **own = &memory->host_distances[index];
    const uint64_t installed = (uint64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    if (bytes > installed / node->nlocal)
        return RLX_FAIL(
            rlxSystemError,
            "rlxSymAlloc: %llu bytes for each of %d ranks is more memory than this node has",
            (unsigned long long)bytes, node->nlocal);

    RLX_TRY(rlx_segment_share(node->bootstrap, "rlx-heap", bytes * node->nlocal, segment));
    const uint64_t mapped_at = (uint64_t)(*segment)->base;
    RLX_TRY(rlx_bootstrap_allgather(node->bootstrap, &mapped_at, sizeof mapped_at, own));
    for (int local_rank = 0; local_rank < node->nlocal; local_rank++)
        (*own)[local_rank] = mapped_at - (*own)[local_rank];
    *base = mapped_at + node->local_rank * bytes;
    *distances = *own;
    return rlxSuccess;
}

void rlx_memory_drop_segment(rlx_memory *memory, size_t index)
{
    rlx_segment_release(memory->host_segments[index]);
    free(memory->host_distances[index]);
    memory->host_segments[index] = NULL;
    memory->host_distances[index] = NULL;
}

void *rlx_memory_take(rlx_memory *memory, rlxMemKind_t kind, rlx_allocation place)
{
    void *taken = rlx_heap_take(&memory->heaps[kind], place);
    if (kind == rlxMemHost && place.bytes >= LEAST_HUGE && place.bytes <= MOST_HUGE)
        rlx_segment_use_huge_pages(memory->host_segments[place.segment], taken, place.bytes);
    return taken;
}

static rlxResult_t grow_local(rlx_heap *heap, uint64_t growth, size_t wanted)
{
    /* A handle from another rank or communicator then fits no allocation here. */
    if (!heap->last_serial)
        RLX_TRY(rlx_random(&heap->last_serial, sizeof heap->last_serial));
    void *base = mmap(NULL, growth, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED)
        return RLX_FAIL_ERRNO(errno, "rlxLocalAlloc: no room for %zu bytes", wanted);
    madvise(base, growth, MADV_HUGEPAGE);
    rlx_heap_add_segment(heap, (uint64_t)base, growth);
    return rlxSuccess;
}

rlxResult_t rlx_memory_allocate_local(rlx_memory *memory, size_t bytes, uint64_t limit,
                                      rlxResult_t (*on_growth)(void *user), void *user, void **ptr)
{
    rlx_allocation place;
    uint64_t growth = 0;
    pthread_mutex_lock(&memory->local_lock);
    rlxResult_t result =
        rlx_heap_plan(&memory->local, "rlxLocalAlloc", bytes, limit, &place, &growth);
    if (result == rlxSuccess && growth)
        result = grow_local(&memory->local, growth, bytes);
    if (result == rlxSuccess && growth)
        result = on_growth(user);
    if (result == rlxSuccess)
        *ptr = rlx_heap_take(&memory->local, place);
    pthread_mutex_unlock(&memory->local_lock);
    return result;
}

rlxResult_t rlx_memory_register(rlx_memory *memory, uint64_t at, uint64_t bytes, void *exported,
                                void **handle)
{
    rlx_registration *r = malloc(sizeof *r);
    if (!r)
        return RLX_NO_MEMORY("a registration");
    pthread_mutex_lock(&memory->lock);
    *r = (rlx_registration){at, bytes, exported, memory->registrations};
    *handle = memory->registrations = r;
    atomic_fetch_add(&memory->registrations_made, 1);
    pthread_mutex_unlock(&memory->lock);
    return rlxSuccess;
}

bool rlx_memory_deregister(rlx_memory *memory, void *handle, void **exported)
{
    pthread_mutex_lock(&memory->lock);
    rlx_registration **link = &memory->registrations;
    while (*link && *link != handle)
        link = &(*link)->next;
    rlx_registration *found = *link;
    const bool is_known = found;
    *exported = found ? found->exported : NULL;
    if (found)
        *link = found->next;
    pthread_mutex_unlock(&memory->lock);
    free(found);
    return is_known;
}

bool rlx_memory_is_registered(rlx_memory *memory, uint64_t at, uint64_t bytes)
{
    pthread_mutex_lock(&memory->lock);
    const rlx_registration *r = memory->registrations;
    while (r && !(at >= r->at && at + bytes <= r->at + r->bytes))
        r = r->next;
    pthread_mutex_unlock(&memory->lock);
    return r != NULL;
}
