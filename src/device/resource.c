#include "device/resource.h"

#include "base/clock.h"
#include "base/error.h"

#include <pthread.h>
#include <stdlib.h>

/* Another thread may launch a graph at any moment, unseen by rlx, so a live graph counts as a
 * pending kernel. A graph may live as long as the process, so beyond this much only a replay that
 * has really been launched counts. Each resource counts as 1 MiB at least. */
#define MOST_DEFERRED_FOR_GRAPHS (256 * RLX_MIB)

/* How long a new communicator waits for the release that rlx_resources_sweep_unused() has begun. */
#define RELEASE_TIMEOUT_SECONDS 1.0

/* Held for a whole sweep, and taken before `lock`. */
static pthread_mutex_t sweep_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(CUcontext) releasing_in;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static rlx_resource *deferred;
static size_t deferred_bytes;
static rlx_launches *registered;
static atomic_int users; /* rises only under `lock` */
static atomic_bool is_releasing_unused;

rlxResult_t rlx_context_get_current(rlx_context *context)
{
    RLX_TRY(RLX_CU(CtxGetCurrent, &context->handle));
    return RLX_CU(CtxGetId, context->handle, &context->id);
}

static bool is_alive(rlx_context context)
{
    unsigned long long id = 0;
    return rlx_cu.CtxGetId(context.handle, &id) == CUDA_SUCCESS && id == context.id;
}

static size_t weight(const rlx_resource *resource) { return rlx_max(resource->bytes, RLX_MIB); }

void rlx_resource_defer_release(rlx_resource *resource)
{
    if (!resource)
        return;
    pthread_mutex_lock(&lock);
    resource->next = deferred;
    deferred = resource;
    deferred_bytes += weight(resource);
    pthread_mutex_unlock(&lock);
}

/* The caller holds the lock. */
static rlx_resource *take(rlx_resource **link)
{
    rlx_resource *taken = *link;
    if (taken) {
        *link = taken->next;
        deferred_bytes -= weight(taken);
    }
    return taken;
}

bool rlx_resource_suits(const rlx_resource *resource, const rlx_resource *wanted)
{
    return resource->release == wanted->release && resource->context.id == wanted->context.id &&
           resource->bytes >= wanted->bytes && resource->bytes / 2 < rlx_max(wanted->bytes, 1);
}

rlx_resource *rlx_resource_reuse(const rlx_resource *wanted,
                                 bool (*suits)(const rlx_resource *, const rlx_resource *))
{
    pthread_mutex_lock(&lock);
    rlx_resource **link = &deferred;
    while (*link && !(rlx_resource_suits(*link, wanted) && (!suits || suits(*link, wanted))))
        link = &(*link)->next;
    rlx_resource *found = take(link);
    pthread_mutex_unlock(&lock);
    return found;
}

bool rlx_launches_have_ended(const rlx_launches *launches)
{
    return !is_alive(launches->context) ||
           (!atomic_load(&launches->in_progress) &&
            rlx_cu.EventQuery(launches->last) != CUDA_ERROR_NOT_READY);
}

/* The caller holds the lock. */
static bool may_have_kernels(bool counts_graphs)
{
    for (const rlx_launches *each = registered; each; each = each->next)
        if ((counts_graphs && atomic_load(each->graph_holders) > 1 && is_alive(each->context)) ||
            !rlx_launches_have_ended(each))
            return true;
    return false;
}

bool rlx_launches_have_all_ended(void)
{
    pthread_mutex_lock(&lock);
    const bool have_ended = !may_have_kernels(false);
    pthread_mutex_unlock(&lock);
    return have_ended;
}

/* It stores `releasing_in` and then loads `in_progress`, and rlx_launches_begin() does the reverse,
 * so at least one of them sees the other. */
static rlx_resource *take_if_idle(void)
{
    pthread_mutex_lock(&lock);
    atomic_store(&releasing_in, deferred ? deferred->context.handle : NULL);
    rlx_resource *taken = deferred && !may_have_kernels(deferred_bytes <= MOST_DEFERRED_FOR_GRAPHS)
                              ? take(&deferred)
                              : NULL;
    if (!taken)
        atomic_store(&releasing_in, NULL);
    pthread_mutex_unlock(&lock);
    return taken;
}

void rlx_resource_release(rlx_resource *resource)
{
    CUcontext popped;
    if (!resource)
        return;
    const bool alive = is_alive(resource->context) &&
                       rlx_cu.CtxPushCurrent(resource->context.handle) == CUDA_SUCCESS;
    resource->release(resource, alive);
    if (alive)
        rlx_cu.CtxPopCurrent(&popped);
    free(resource);
}

void rlx_resources_sweep(bool wait)
{
    if ((wait ? pthread_mutex_lock(&sweep_lock) : pthread_mutex_trylock(&sweep_lock)) != 0)
        return;
    for (rlx_resource *resource; (resource = take_if_idle());)
        rlx_resource_release(resource);
    pthread_mutex_unlock(&sweep_lock);
}

/* A release that takes longer is waiting for one of the program's kernels, which in turn may be
 * waiting for this communicator. */
void rlx_resources_add_user(void)
{
    pthread_mutex_lock(&lock);
    users++;
    pthread_mutex_unlock(&lock);
    for (const double began = rlx_now();
         is_releasing_unused && rlx_now() < began + RELEASE_TIMEOUT_SECONDS;)
        rlx_sleep(200e-6);
}

void rlx_resources_drop_user(void) { users--; }

bool rlx_resources_have_users(void) { return users; }

static rlx_resource *take_if_unused(void)
{
    pthread_mutex_lock(&lock);
    rlx_resource *taken = users ? NULL : take(&deferred);
    is_releasing_unused = taken != NULL;
    pthread_mutex_unlock(&lock);
    return taken;
}

void rlx_resources_sweep_unused(void)
{
    for (rlx_resource *resource; (resource = take_if_unused());)
        rlx_resource_release(resource);
}

bool rlx_resources_are_deferred(void)
{
    pthread_mutex_lock(&lock);
    const bool any = deferred;
    pthread_mutex_unlock(&lock);
    return any;
}

/* Also a graph's destructor, so it calls nothing of CUDA's. */
void rlx_holders_drop(void *holders)
{
    if (holders && atomic_fetch_sub((atomic_int *)holders, 1) == 1)
        free(holders);
}

rlxResult_t rlx_holders_add_graph(atomic_int *holders, CUgraph graph)
{
    CUuserObject object;
    RLX_TRY(RLX_CU(UserObjectCreate, &object, (void *)holders, rlx_holders_drop, 1,
                   CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    atomic_fetch_add(holders, 1);
    const rlxResult_t result =
        RLX_CU(GraphRetainUserObject, graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
    if (result != rlxSuccess)
        rlx_cu.UserObjectRelease(object, 1);
    return result;
}

void rlx_launches_register(rlx_launches *launches)
{
    pthread_mutex_lock(&lock);
    launches->next = registered;
    registered = launches;
    pthread_mutex_unlock(&lock);
}

void rlx_launches_unregister(rlx_launches *launches)
{
    pthread_mutex_lock(&lock);
    rlx_launches **link = &registered;
    while (*link && *link != launches)
        link = &(*link)->next;
    if (*link)
        *link = launches->next;
    pthread_mutex_unlock(&lock);
}

void rlx_launches_begin(rlx_launches *launches)
{
    atomic_store(&launches->in_progress, true);
    while (atomic_load(&releasing_in) == launches->context.handle)
        rlx_sleep(20e-6);
}

/* A sweep that acquires this finds the launch in `last`. */
void rlx_launches_end(rlx_launches *launches)
{
    atomic_store_explicit(&launches->in_progress, false, memory_order_release);
}
