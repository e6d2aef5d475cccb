#include "transport/control/root.h"

#include <string.h>

#define MAGIC 0x49584c52 /* "RLXI" */

typedef struct {
    uint32_t magic;
    int32_t version;
    uint64_t checksum;
    rlx_ticket ticket;
} id_layout;

_Static_assert(sizeof(id_layout) == RLX_UNIQUE_ID_BYTES, "every byte of an ID is checked");

static uint64_t checksum(const id_layout *id)
{
    return rlx_mix_bytes(id->version, &id->ticket, sizeof id->ticket);
}

rlxResult_t rlx_ticket_issue(const rlx_settings *settings, rlx_ticket *ticket)
{
    RLX_TRY(rlx_random(&ticket->secret, sizeof ticket->secret));
    RLX_TRY(rlx_address_choose(settings, &ticket->root));
    ticket->root.node = rlx_node_key(settings);
    return rlx_root_start(ticket, ticket->root.node);
}

void rlx_ticket_encode(const rlx_ticket *ticket, rlxUniqueId *id)
{
    id_layout layout = {.magic = MAGIC, .version = RLX_VERSION_CODE, .ticket = *ticket};
    layout.checksum = checksum(&layout);
    memcpy(id, &layout, sizeof layout);
}

rlxResult_t rlx_ticket_decode(const rlxUniqueId *id, rlx_ticket *ticket)
{
    id_layout layout;
    memcpy(&layout, id, sizeof layout);
    if (layout.magic != MAGIC || layout.checksum != checksum(&layout))
        return RLX_REFUSE("the unique ID is damaged, or did not come from rlxGetUniqueId: pass on "
                          "all %d of its bytes",
                          RLX_UNIQUE_ID_BYTES);
    if (layout.version != RLX_VERSION_CODE)
        return RLX_FAIL(
            rlxMismatch,
            "the unique ID comes from rlx version %d and this is %d: use one version on all ranks",
            layout.version, RLX_VERSION_CODE);
    *ticket = layout.ticket;
    return rlxSuccess;
}
