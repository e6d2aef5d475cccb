#include "transport/gpu/region.h"

#include "base/clock.h"
#include "base/gpu_link.h"
#include "base/log.h"
#include "base/progress_callbacks.h"
#include "base/thread.h"
#include "device/allocation.h"
#include "device/sharing.h"
#include "device/virtual.h"
#include "transport/socket/socket.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define LEAVE_GRACE_SECONDS 0.2
#define SWEEP_PERIOD 0.1

/* What a rank tells the others of its part. */
typedef struct {
    uint64_t address, offset; /* of the part, and of that in its extent */
    uint64_t id, extent_bytes;
    uint64_t pieces; /* 0 if it cannot be shared */
    uint64_t is_virtual;
} part_info;

/* A part of a communicator that this rank has left. It can be reused once all ranks have left, and
 * freed once they have also closed their mappings of it, which they put off while they have a
 * kernel pending. So a part that is in use again keeps its record until then. */
typedef struct retired_part {
    rlx_segment *control;
    int nranks;
    rlx_resource *part;
    bool reused;
    struct retired_part *next;
} retired_part;

/* A mapping of another process's part. */
typedef struct {
    rlx_import import;
    rlx_segment *control; /* where it is counted, while its release is deferred */
    int local_rank;
} part_mapping;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static retired_part *retired;

/* Ranks marked in `ignored`, which may be NULL, do not count. */
static bool all_have_left(rlx_control_segment *control, int nranks, const bool *ignored,
                          bool and_unmapped)
{
    for (int rank = 0; rank < nranks; rank++) {
        rlx_control_entry *entry = &control->entries[rank];
        if (!(ignored && ignored[rank]) &&
            (!atomic_load(&entry->left_gpus) ||
             (and_unmapped && atomic_load(&entry->gpu_imports))) &&
            !rlx_control_has_died(entry))
            return false;
    }
    return true;
}

static bool is_abandoned(const retired_part *r, bool and_unmapped)
{
    return !atomic_load(&r->part->retains) &&
           all_have_left((rlx_control_segment *)r->control->base, r->nranks, NULL, and_unmapped);
}

static rlx_resource *reuse_retired(const rlx_resource *wanted)
{
    pthread_mutex_lock(&lock);
    retired_part *r = retired;
    while (r && (r->reused || !rlx_resource_suits(r->part, wanted) || !is_abandoned(r, false)))
        r = r->next;
    rlx_resource *part = r ? r->part : NULL;
    if (r)
        r->reused = true;
    pthread_mutex_unlock(&lock);
    return part;
}

/* For a part that its last communicator has no more use for. Returns it, to be released, or NULL if
 * an earlier one's record still has it. The caller holds the lock. */
static rlx_resource *give_up(rlx_resource *part)
{
    retired_part *r = retired;
    while (r && r->part != part)
        r = r->next;
    if (r)
        r->reused = false;
    return r ? NULL : part;
}

static void release_unmapped_parts(void)
{
    pthread_mutex_lock(&lock);
    for (retired_part **link = &retired, *r; (r = *link);) {
        if (!is_abandoned(r, true)) {
            link = &r->next;
            continue;
        }
        *link = r->next;
        if (!r->reused)
            rlx_resource_defer_release(give_up(r->part));
        rlx_segment_release(r->control);
        free(r);
    }
    pthread_mutex_unlock(&lock);
}

static rlxResult_t make_lists(rlx_gpu_region *region, const rlx_node *node, size_t bytes)
{
    region->bytes = bytes;
    region->mapped = calloc(2 * (size_t)node->nlocal, sizeof *region->mapped);
    region->parts = calloc(node->nlocal, sizeof(rlx_resource *));
    if (!region->mapped || !region->parts)
        return RLX_NO_MEMORY("a list of GPU addresses");
    region->theirs = region->mapped + node->nlocal;
    return rlxSuccess;
}

static rlxResult_t allocate(rlx_gpu_region *region, const rlx_node *node, size_t bytes,
                            bool is_virtual)
{
    RLX_TRY(make_lists(region, node, bytes));
    rlx_resource wanted, **own = &region->parts[node->local_rank];
    RLX_TRY(rlx_allocation_describe(rlx_round_up(bytes, RLX_GPU_PAGE), is_virtual, &wanted));
    *own = reuse_retired(&wanted);
    if (!*own) {
        release_unmapped_parts(); /* in case the GPU is full */
        RLX_TRY(rlx_allocate_device(wanted.bytes, is_virtual, node->team->rank, own));
    }
    region->mapped[node->local_rank] = (*own)->device;
    return rlxSuccess;
}

rlxResult_t rlx_gpu_region_allocate(rlx_gpu_region *region, rlx_bootstrap *b,
                                    const rlx_gpu_peers *peers, size_t bytes, bool is_virtual)
{
    const rlx_node *node = peers->node;
    const rlxResult_t result =
        rlx_bootstrap_agree(b, "allocating GPU memory", allocate(region, node, bytes, is_virtual));
    if (result != rlxSuccess && region->parts && region->parts[node->local_rank]) {
        pthread_mutex_lock(&lock);
        rlx_resource_defer_release(give_up(region->parts[node->local_rank]));
        pthread_mutex_unlock(&lock);
        region->parts[node->local_rank] = NULL;
        region->mapped[node->local_rank] = 0;
        rlx_resources_sweep(false);
    }
    return result;
}

rlxResult_t rlx_gpu_region_borrow(rlx_gpu_region *region, rlx_bootstrap *b,
                                  const rlx_gpu_peers *peers, uint64_t at, size_t bytes)
{
    RLX_TRY(rlx_bootstrap_agree(b, "listing GPU memory", make_lists(region, peers->node, bytes)));
    region->mapped[peers->node->local_rank] = at;
    return rlxSuccess;
}

static atomic_int *import_count(const part_mapping *mapping)
{
    return &((rlx_control_segment *)mapping->control->base)
                ->entries[mapping->local_rank]
                .gpu_imports;
}

static void stop_counting(part_mapping *mapping)
{
    atomic_fetch_sub(import_count(mapping), 1);
    rlx_segment_release(mapping->control);
}

static void close_import(rlx_resource *resource, bool alive)
{
    rlx_import_close(resource, alive);
    stop_counting((part_mapping *)resource);
}

static bool is_same_import(const rlx_resource *a, const rlx_resource *b)
{
    return ((const rlx_import *)a)->id == ((const rlx_import *)b)->id;
}

/* Gives a mapping of the part that is waiting for its release, or else an empty one, or NULL. */
static rlx_resource *begin_import(const part_info *theirs)
{
    part_mapping wanted = {
        .import = {{.release = close_import, .bytes = theirs->extent_bytes}, .id = theirs->id}};
    if (!theirs->pieces || rlx_context_get_current(&wanted.import.resource.context) != rlxSuccess)
        return NULL;
    part_mapping *mapping =
        (part_mapping *)rlx_resource_reuse(&wanted.import.resource, is_same_import);
    if (mapping)
        stop_counting(mapping);
    else if ((mapping = malloc(sizeof *mapping)))
        *mapping = wanted;
    return (rlx_resource *)mapping;
}

/* Collective: each rank that has a piece with this index hands it to the others. */
static rlxResult_t import_pieces(rlx_gpu_region *region, rlx_bootstrap *b, const rlx_extent *own,
                                 size_t index)
{
    rlx_piece_handle mine, *all = NULL;
    int own_fd = -1;
    if (index >= own->pieces.count || !rlx_extent_export(own, index, &mine, &own_fd))
        memset(&mine, 0, sizeof mine);
    rlxResult_t result = rlx_bootstrap_allgather(b, &mine, sizeof mine, &all);
    for (int rank = 0; result == rlxSuccess && rank < b->nranks; rank++) {
        rlx_import *import = rank == b->rank ? NULL : (rlx_import *)region->parts[rank];
        int fd = -1;
        if (all[rank].type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
            result = rlx_bootstrap_share_fd(b, rank, rank == b->rank ? &own_fd : &fd);
        if (result == rlxSuccess && import && all[rank].bytes && import->sizes.count == index)
            rlx_import_add(import, &all[rank], fd);
        rlx_socket_close(&fd);
    }
    rlx_socket_close(&own_fd);
    free(all);
    return result;
}

/* Returns this rank's address for a mappable peer's part, or 0. */
static CUdeviceptr find_part(const rlx_gpu_region *region, const rlx_node *node, int rank,
                             const part_info *theirs)
{
    const rlx_import *import = (const rlx_import *)region->parts[rank];
    if (!node->same_process[rank])
        return import && rlx_import_is_whole(import) ? import->resource.device + theirs->offset : 0;
    if (theirs->is_virtual &&
        rlx_virtual_grant(theirs->address - theirs->offset, theirs->extent_bytes,
                          rlx_driver_device()) != CUDA_SUCCESS)
        return 0;
    /* Memory that rlx has allocated needs no handle. */
    return theirs->pieces || region->parts[node->local_rank] ? theirs->address : 0;
}

static rlxResult_t map_parts(rlx_gpu_region *region, rlx_bootstrap *b, const rlx_gpu_peers *peers,
                             const rlx_extent *own, const part_info *all)
{
    const rlx_node *node = peers->node;
    uint64_t rounds = 0;
    bool is_one_process = true;
    for (int rank = 0; rank < node->nlocal; rank++) {
        rounds = rlx_max(rounds, all[rank].pieces);
        is_one_process &= node->same_process[rank];
        if (peers->mappable[rank] && !node->same_process[rank])
            region->parts[rank] = begin_import(&all[rank]);
    }
    for (size_t i = 0; !is_one_process && i < rounds; i++)
        RLX_TRY(import_pieces(region, b, own, i));

    for (int rank = 0; rank < node->nlocal; rank++) {
        region->theirs[rank] = all[rank].address;
        if (peers->mappable[rank] &&
            !(region->mapped[rank] = find_part(region, node, rank, &all[rank])))
            RLX_INFO("rank %d cannot open the GPU memory of rank %d", node->team->rank,
                     node->ranks[rank]);
    }
    return rlxSuccess;
}

rlxResult_t rlx_gpu_region_map(rlx_gpu_region *region, rlx_bootstrap *b, const rlx_gpu_peers *peers)
{
    const uint64_t at = region->mapped[peers->node->local_rank];
    rlx_extent own;
    rlx_extent_find(&own, at, region->bytes);
    part_info mine = {at,        at - own.address, rlx_mix(own.id, rlx_process_token()),
                      own.bytes, own.pieces.count, own.handle_type},
              *all;
    rlxResult_t result = rlx_bootstrap_allgather(b, &mine, sizeof mine, &all);
    if (result == rlxSuccess)
        result = map_parts(region, b, peers, &own, all);
    rlx_extent_free(&own);
    free(all);
    return result;
}

/* Without memory for the record, the part stays until the process ends. */
static void retire(rlx_resource *part, const rlx_node *node)
{
    retired_part *r = malloc(sizeof *r);
    if (!r)
        return;
    *r = (retired_part){rlx_segment_retain(node->segment), node->nlocal, part, false, NULL};
    pthread_mutex_lock(&lock);
    r->next = retired;
    retired = r;
    pthread_mutex_unlock(&lock);
}

/* Returns the mapping, to be released. */
static rlx_resource *count_import(rlx_resource *import, const rlx_node *node)
{
    part_mapping *mapping = (part_mapping *)import;
    mapping->control = rlx_segment_retain(node->segment);
    mapping->local_rank = node->local_rank;
    atomic_fetch_add(import_count(mapping), 1);
    return import;
}

void rlx_gpu_region_close(rlx_gpu_region *region, const rlx_gpu_peers *peers)
{
    const rlx_node *node = peers->node;
    rlx_resource_defer_release(region->multicast);
    for (int rank = 0; region->parts && rank < node->nlocal; rank++) {
        if (region->parts[rank] && rank == node->local_rank)
            retire(region->parts[rank], node);
        else if (region->parts[rank])
            rlx_resource_defer_release(count_import(region->parts[rank], node));
    }
    free(region->parts);
    free(region->mapped);
    *region = (rlx_gpu_region){0};
}

rlxResult_t rlx_gpu_region_free(rlx_gpu_region *region, rlx_bootstrap *b,
                                const rlx_gpu_peers *peers)
{
    const rlx_node *node = peers->node;
    rlx_resource *own = NULL;
    for (int rank = 0; region->parts && rank < node->nlocal; rank++) {
        if (region->parts[rank] && rank != node->local_rank) {
            rlx_resource_release(count_import(region->parts[rank], node));
            region->parts[rank] = NULL;
        }
    }
    RLX_TRY(rlx_bootstrap_agree(b, "unmapping GPU memory", rlxSuccess));
    if (region->parts && region->parts[node->local_rank]) {
        pthread_mutex_lock(&lock);
        own = give_up(region->parts[node->local_rank]);
        pthread_mutex_unlock(&lock);
        region->parts[node->local_rank] = NULL;
    }
    rlx_resource_release(own);
    rlx_gpu_region_close(region, peers);
    return rlxSuccess;
}

void rlx_gpu_regions_sweep(void)
{
    release_unmapped_parts();
    rlx_resources_sweep(false);
}

/* The sweeper is a thread that runs while something waits to be released and the process has no
 * communicator with a GPU. Beside one, a release could wait for a kernel of rlx's and keep the
 * program from launching that kernel's peer. */

static atomic_bool has_sweeper;

/* The caller holds `lock`, as it does to change `has_sweeper`, so no work is left unswept. */
static bool needs_sweeper(void)
{
    return !rlx_resources_have_users() && (retired || rlx_resources_are_deferred());
}

static bool sweeper_goes_on(void)
{
    rlx_sleep(SWEEP_PERIOD);
    pthread_mutex_lock(&lock);
    const bool goes_on = needs_sweeper();
    has_sweeper = goes_on;
    pthread_mutex_unlock(&lock);
    return goes_on;
}

static void *run_sweeper(void *unused)
{
    while (sweeper_goes_on() && rlx_driver_begin_background(NULL)) {
        release_unmapped_parts();
        rlx_resources_sweep_unused();
        rlx_driver_end_background();
    }
    return unused;
}

/* If no thread can be started, the next init or destroy sweeps. */
static void start_sweeper(void)
{
    pthread_t thread;
    pthread_mutex_lock(&lock);
    if (!has_sweeper && needs_sweeper() &&
        rlx_thread_start(&thread, "rlx-sweeper", run_sweeper, NULL) == rlxSuccess) {
        has_sweeper = true;
        pthread_detach(thread);
    }
    pthread_mutex_unlock(&lock);
}

void rlx_gpu_regions_join(void) { rlx_resources_add_user(); }

/* The first sweep closes this rank's mappings, so peers that see it leave can free their parts. */
void rlx_gpu_regions_leave(const rlx_node *node)
{
    rlx_resources_sweep(true);
    atomic_store(&node->control->entries[node->local_rank].left_gpus, true);
    const double deadline = rlx_now() + LEAVE_GRACE_SECONDS;
    while (!all_have_left(node->control, node->nlocal, node->same_process, false) &&
           rlx_now() < deadline)
        rlx_progress_sleep(200e-6);
    release_unmapped_parts();
    rlx_resources_sweep(true);
    rlx_resources_drop_user();
    start_sweeper();
}
