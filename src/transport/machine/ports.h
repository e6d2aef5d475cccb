/* Lists this node's RDMA ports. Placement and the networks call it, on any thread and without a
 * lock. */
#pragma once

#include "base/error.h"
#include "transport/socket/interfaces.h"

/* Lists the ports that RLX_IB_HCA allows, that are up and that this process may open, named as in
 * "mlx5_0:1". Returns true if there are ports but none of those, and then says why in `why`, which
 * may be NULL. */
bool rlx_rdma_list_ports(rlx_net_devices *ports, char why[RLX_MESSAGE_BYTES]);

/* Whether the port's card has NVIDIA's mlx5 driver. */
bool rlx_rdma_port_is_mlx5(const rlx_device_name *port);

/* The provider of libfabric that is the native interface of this node's fabric: "cxi" for HPE's
 * Slingshot, "efa" for AWS's EFA, or NULL. */
const char *rlx_fabric_find_provider(void);
