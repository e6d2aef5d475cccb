/* libfabric's few exported functions, found at run time, and the choice of a provider and a device.
 * All its other calls are inline, and go through an object's table. Any thread may call these. */
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>
#include <rlx/net.h>
#include <stdbool.h>

#define RLX_OFI_FUNCTIONS(X) X(version) X(getinfo) X(freeinfo) X(dupinfo) X(fabric) X(strerror)

typedef struct {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): a member's name */
#define RLX_OFI_MEMBER(name) __typeof__(fi_##name) *name;
    RLX_OFI_FUNCTIONS(RLX_OFI_MEMBER)
} rlx_fi_functions;

extern rlx_fi_functions rlx_fi;

/* Loads it, and chooses the process's provider. Returns NULL, or the cause and the cure. */
const char *rlx_ofi_load(void);

/* Its version and that provider, as in "2.1 verbs;ofi_rxm", or "". */
const char *rlx_ofi_version(void);

/* Before 1.18, the tcp provider ends the process if a connection closes in the middle of a read. */
bool rlx_ofi_can_read(void);

/* Describes an endpoint on the provider's device that suits this rank best. */
rlxResult_t rlx_ofi_choose_device(const rlxNetSetup_t *setup, struct fi_info **chosen);

/* Reports "libfabric cannot `what`" if `status` is negative. */
rlxResult_t rlx_ofi_check(long status, const char *what);
