#include "transport/gpu_region.h"

#include "base/clock.h"
#include "base/log.h"

#include <pthread.h>
#include <stdlib.h>

/* The driver shares memory in pages of this size, so a part must fill whole ones. */
#define SHARING_UNIT (2 * RLX_MIB)

#define LEAVE_GRACE_SECONDS 0.2

typedef struct {
    CUdeviceptr address;
    CUipcMemHandle handle;
    int exported;
} offer;

/* A part that waits for every rank of its communicator to leave. */
typedef struct retired {
    rlx_segment *board;
    int nranks;
    CUcontext context;
    CUdeviceptr address;
    unsigned long long buffer_id;
    struct retired *next;
} retired;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static retired *retirees;

static rlxResult_t allocate(rlx_gpu_region *region, const rlx_node *node, size_t bytes)
{
    region->mapped = calloc(2 * (size_t)node->nseats, sizeof *region->mapped);
    if (!region->mapped)
        return RLX_NO_MEMORY("a list of GPU addresses");
    region->theirs = region->mapped + node->nseats;

    CUdeviceptr own;
    bytes = rlx_round_up(bytes, SHARING_UNIT);
    const CUresult result = rlx_cu.MemAlloc(&own, bytes);
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return RLX_FAIL(rlxUnhandledCudaError,
                        "rank %d is out of GPU memory: it needs %zu bytes more", node->roster->rank,
                        bytes);
    RLX_TRY(rlx_driver_check(result, "cuMemAlloc"));
    region->mapped[node->seat] = own;
    return rlxSuccess;
}

rlxResult_t rlx_gpu_region_allocate(rlx_gpu_region *region, rlx_bootstrap *b,
                                    const rlx_gpu_peers *peers, size_t bytes)
{
    const rlx_node *node = peers->node;
    const rlxResult_t result =
        rlx_bootstrap_agree(b, "allocating GPU memory", allocate(region, node, bytes));
    if (result != rlxSuccess && region->mapped && region->mapped[node->seat]) {
        rlx_cu.MemFree(region->mapped[node->seat]);
        region->mapped[node->seat] = 0;
    }
    return result;
}

rlxResult_t rlx_gpu_region_map(rlx_gpu_region *region, rlx_bootstrap *b, const rlx_gpu_peers *peers)
{
    const rlx_node *node = peers->node;
    offer mine = {.address = region->mapped[node->seat]}, *all;
    bool wanted = false;
    for (int rank = 0; rank < node->nseats; rank++)
        wanted |= peers->mappable[rank] && !node->same_process[rank];
    mine.exported = wanted && rlx_cu.IpcGetMemHandle(&mine.handle, mine.address) == CUDA_SUCCESS;
    RLX_TRY(rlx_bootstrap_allgather(b, &mine, sizeof mine, &all));

    for (int rank = 0; rank < node->nseats; rank++) {
        CUdeviceptr opened = all[rank].address;
        region->theirs[rank] = all[rank].address;
        if (!peers->mappable[rank])
            continue;
        if (node->same_process[rank] ||
            (all[rank].exported &&
             rlx_cu.IpcOpenMemHandle(&opened, all[rank].handle,
                                     CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) == CUDA_SUCCESS))
            region->mapped[rank] = opened;
        else
            RLX_INFO("rank %d cannot open the GPU memory of rank %d", node->roster->rank,
                     node->ranks[rank]);
    }
    free(all);
    return rlxSuccess;
}

static unsigned long long buffer_id(CUdeviceptr address)
{
    CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_BUFFER_ID;
    unsigned long long id = 0;
    void *data = &id;
    rlx_cu.PointerGetAttributes(1, &attribute, &data, address);
    return id;
}

void rlx_gpu_region_close(rlx_gpu_region *region, const rlx_gpu_peers *peers)
{
    if (!region->mapped)
        return;
    const rlx_node *node = peers->node;
    for (int rank = 0; rank < node->nseats; rank++)
        if (region->mapped[rank] && !node->same_process[rank])
            rlx_cu.IpcCloseMemHandle(region->mapped[rank]);

    /* Without memory for the record, the part stays until the process ends. */
    const CUdeviceptr own = region->mapped[node->seat];
    retired *r = own ? malloc(sizeof *r) : NULL;
    if (r) {
        *r = (retired){rlx_segment_retain(node->segment),
                       node->nseats,
                       peers->cards[node->seat].context,
                       own,
                       buffer_id(own),
                       NULL};
        pthread_mutex_lock(&lock);
        r->next = retirees;
        retirees = r;
        pthread_mutex_unlock(&lock);
    }
    free(region->mapped);
    *region = (rlx_gpu_region){0};
}

/* Ranks marked in `ignored`, which may be NULL, do not count. */
static bool all_have_left(rlx_board *board, int nranks, const bool *ignored)
{
    for (int rank = 0; rank < nranks; rank++)
        if (!(ignored && ignored[rank]) && !atomic_load(&board->seats[rank].left_gpus) &&
            !rlx_seat_has_died(&board->seats[rank]))
            return false;
    return true;
}

static retired *take_abandoned(void)
{
    pthread_mutex_lock(&lock);
    retired **link = &retirees;
    while (*link && !all_have_left((rlx_board *)(*link)->board->base, (*link)->nranks, NULL))
        link = &(*link)->next;
    retired *found = *link;
    if (found)
        *link = found->next;
    pthread_mutex_unlock(&lock);
    return found;
}

void rlx_gpu_regions_sweep(void)
{
    for (retired *r; (r = take_abandoned()); free(r)) {
        /* After a device reset, the address may be someone else's. */
        if (buffer_id(r->address) == r->buffer_id &&
            rlx_cu.CtxPushCurrent(r->context) == CUDA_SUCCESS) {
            rlx_cu.MemFree(r->address);
            rlx_cu.CtxPopCurrent(&r->context);
        }
        rlx_segment_release(r->board);
    }
}

void rlx_gpu_regions_leave(const rlx_node *node)
{
    atomic_store(&node->board->seats[node->seat].left_gpus, true);
    const double deadline = rlx_now() + LEAVE_GRACE_SECONDS;
    while (!all_have_left(node->board, node->nseats, node->same_process) && rlx_now() < deadline)
        rlx_sleep(200e-6);
    rlx_gpu_regions_sweep();
}
