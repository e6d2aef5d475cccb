/* Driver objects whose release waits for running kernels: memory, mappings and modules.
 *
 * An rlx kernel may be waiting for the very thread that wants to release one. So owners defer the
 * release. A later communicator can reuse the resource meanwhile, and a sweep releases it when no
 * rlx kernel is pending. That holds for the whole process, because with peer access a free may wait
 * for other GPUs too. Any thread may call these functions, which take a process-wide lock. */
#pragma once

#include "device/driver.h"

#include <stdatomic.h>
#include <stdbool.h>

/* A reset keeps a context's handle and changes its ID. */
typedef struct {
    CUcontext handle;
    unsigned long long id;
} rlx_context;

rlxResult_t rlx_context_get_current(rlx_context *context);

/* A resource is the first member of an object from malloc. */
typedef struct rlx_resource {
    /* Also tells kinds apart. If `alive`, the context is current; otherwise it has been reset or
     * destroyed, and only the host's part is left to release. The caller frees the object. */
    void (*release)(struct rlx_resource *resource, bool alive);
    rlx_context context;
    CUdeviceptr device;
    void *host;
    size_t bytes;
    atomic_int retains; /* by rlxSymRetain(), which keep a retired part from reuse and release */
    struct rlx_resource *next;
} rlx_resource;

/* Accepts NULL. It makes no driver call. */
void rlx_resource_defer_release(rlx_resource *resource);

/* Releases it now, which may wait for any kernel in the process. Accepts NULL. */
void rlx_resource_release(rlx_resource *resource);

/* Whether `resource` can stand in for `wanted`: it is of that kind and context, and has at least
 * its bytes but under twice as many. */
bool rlx_resource_suits(const rlx_resource *resource, const rlx_resource *wanted);

/* Takes a deferred resource that suits `wanted`, by `suits` too if that is given. Returns NULL if
 * there is none. */
rlx_resource *rlx_resource_reuse(const rlx_resource *wanted,
                                 bool (*suits)(const rlx_resource *, const rlx_resource *));

/* Releases deferred resources, for as long as no rlx kernel is pending. Call it between
 * rlx_driver_begin_setup() and its end. If another thread is at it, this waits only with `wait`. */
void rlx_resources_sweep(bool wait);

bool rlx_resources_are_deferred(void);

/* A communicator is a user from before its first driver call until after its last. */
void rlx_resources_add_user(void);
void rlx_resources_drop_user(void);
bool rlx_resources_have_users(void);

/* Releases deferred resources while there is no user. The sweeper thread calls it at moments that
 * the program does not choose, so it takes no lock that a launch or a sweep waits for. */
void rlx_resources_sweep_unused(void);

/* For an object from malloc that starts with a count of its holders. A graph is one until it is
 * destroyed, which may be after the object's owner has gone. The last to let go frees it. */
rlxResult_t rlx_holders_add_graph(atomic_int *holders, CUgraph graph);
void rlx_holders_drop(void *holders);

/* One rank's launches, as a sweep sees them. */
typedef struct rlx_launches {
    rlx_context context;
    CUevent last;              /* recorded after each */
    atomic_int *graph_holders; /* above 1 while a graph has some */
    atomic_bool in_progress;   /* one has begun, and `last` does not cover it yet */
    struct rlx_launches *next;
} rlx_launches;

void rlx_launches_register(rlx_launches *launches);
/* Accepts one that is not registered. */
void rlx_launches_unregister(rlx_launches *launches);

/* These see a graph's replays only with graph mixing. The second is for all ranks in the process.
 */
bool rlx_launches_have_ended(const rlx_launches *launches);
bool rlx_launches_have_all_ended(void);

/* These bracket a launch and the record of `last`. The first waits while another thread's
 * rlx_resources_sweep() releases in the same context, as that would wait for the new kernel. */
void rlx_launches_begin(rlx_launches *launches);
void rlx_launches_end(rlx_launches *launches);
