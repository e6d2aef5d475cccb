/* Takes the place of the libfabric network in a build without its headers. */
#include "transport/net/registry.h"

rlx_loaded_net rlx_net_load_ofi(void)
{
    return (rlx_loaded_net){NULL, "",
                            "rlx was built without libfabric's headers: install them "
                            "(libfabric-dev) and build it again, or set RLX_NET=tcp"};
}
