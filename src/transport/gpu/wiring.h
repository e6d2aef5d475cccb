/* How the GPUs of each node are wired, by the driver's peer access and NVML's links, and the ring
 * order that follows. host/gpu calls this once at init. */
#pragma once

#include "transport/gpu/peers.h"

/* Collective among all ranks, once `peers` knows which pairs are mappable. It puts the ranks of
 * each node of `route` in the order that has the fastest links between neighbours, and otherwise
 * keeps their order. It also fills in `route->gpus`. `pci` is this rank's GPU's. */
rlxResult_t rlx_gpu_wiring_apply(rlx_layout *route, rlx_bootstrap *b, const rlx_gpu_peers *peers,
                                 int64_t pci);
