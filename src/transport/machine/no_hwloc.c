#include "transport/machine/machine.h"

void rlx_machine_read(rlx_machine *machine, bool with_pci)
{
    (void)with_pci;
    *machine = (rlx_machine){.source = "this rlx was built without hwloc's headers"};
}
