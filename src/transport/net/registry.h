/* The registry of built-in networks: each is a folder beside this file and a row below. Init and
 * the queries about settings use it. Any thread may call these functions, without a lock. */
#pragma once

#include "base/settings.h"
#include "transport/machine/ports.h"

#include <math.h>

/* It depends on this node's devices and on the user's settings, and loads no library. */
double rlx_ucx_rendezvous_bytes(void);

/* The rows are in the order in which RLX_NET=auto prefers them, and the last suits every rank.
 * The folder `name` defines rlx_net_load_<name>(). */
#define RLX_BUILTIN_NETS(ROW)                                                                      \
    ROW(ofi, .title = "libfabric", .native_provider = rlx_fabric_find_provider)                    \
    ROW(ucx, .title = "UCX", .needs_rdma = true, .eager_bytes = rlx_ucx_rendezvous_bytes)          \
    ROW(tcp, .title = "TCP", .can_encrypt = true)

typedef struct {
    const rlxNet_t *api; /* NULL if the network cannot be used */
    const char *version; /* not empty if it can; ranks with different ones cannot talk */
    const char *why;     /* the cause and the cure, if it cannot */
} rlx_loaded_net;

typedef struct {
    const char *name;             /* as RLX_NET takes it */
    rlx_loaded_net (*load)(void); /* loads its library at the first call, and logs nothing */
    const char *title;            /* for messages */
    bool needs_rdma;              /* auto takes it only where every rank has a usable RDMA port */
    bool can_encrypt;             /* as in rlxNet_t, but known before its library is loaded */
    double (*eager_bytes)(void);  /* its rendezvous threshold on this node; NULL if it has none */
    /* If it is set, auto takes the network only where this names a provider, and its version does
     * too. */
    const char *(*native_provider)(void);
} rlx_builtin_net;

#define RLX_DECLARE_NET(name, ...) rlx_loaded_net rlx_net_load_##name(void);
#define RLX_NUMBER_NET(name, ...) RLX_BUILTIN_NET_##name,
RLX_BUILTIN_NETS(RLX_DECLARE_NET)
enum { RLX_BUILTIN_NETS(RLX_NUMBER_NET) RLX_BUILTIN_NET_COUNT };

extern const rlx_builtin_net rlx_builtin_nets[RLX_BUILTIN_NET_COUNT];

/* Returns NULL if no built-in network has that name. */
const rlx_builtin_net *rlx_net_registry_find(const char *name);

/* Writes the values that RLX_NET takes. */
void rlx_net_registry_list(char *out, size_t room);

/* Refuses any other value. It accepts a blank one, and the name of the caller's own network. */
rlxResult_t rlx_net_registry_check(const rlx_settings *settings);

/* For the cost model: a message of this size costs a round trip more. It may be INFINITY. */
double rlx_net_eager_bytes(const char *name);
