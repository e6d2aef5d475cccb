#include "transport/net/proof.h"

bool rlx_net_take_serial(rlx_net_serials *seen, uint64_t serial, bool *starved)
{
    for (size_t i = 0; i < seen->early.count; i++)
        if (seen->early.at[i] == serial)
            return false;
    if (serial < seen->next)
        return false;
    if (serial > seen->next) {
        *starved |= !RLX_PUSH(seen->early, serial);
        return true;
    }
    seen->next++;
    for (size_t i = 0; i < seen->early.count;) {
        if (seen->early.at[i] != seen->next) {
            i++;
            continue;
        }
        seen->early.at[i] = seen->early.at[--seen->early.count];
        seen->next++;
        i = 0;
    }
    return true;
}
