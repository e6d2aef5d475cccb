#include "transport/host_link.h"

#include <stdlib.h>

/* A link is its credit on a line of its own, then its slots. */
static size_t link_bytes(const rlx_host_links *links)
{
    return RLX_LINE + links->depth * links->stride;
}

static rlx_host_link make_end(const rlx_host_links *links, const rlx_node *node, int from, int to,
                              int link_class)
{
    const int peer = from == node->rank ? to : from;
    const size_t pair = (size_t)to * (node->nranks - 1) + from - (from > to);
    char *base = links->segment->base + (pair * RLX_LINK_CLASSES + link_class) * link_bytes(links);
    return (rlx_host_link){
        .slots = base + RLX_LINE,
        .credit = (_Atomic uint64_t *)base,
        .bell = &node->board->seats[peer].bell,
        .next = rlx_first_slot(from, to),
        .returned = rlx_first_slot(from, to),
        .lends_from = node->same_process[peer] ? RLX_REGION_PRIVATE : RLX_REGION_HEAP,
    };
}

rlxResult_t rlx_host_links_open(rlx_host_links *links, rlx_bootstrap *b, const rlx_node *node,
                                const rlx_geometry *geometry)
{
    const size_t n = node->nranks, count = n * RLX_LINK_CLASSES;
    if (n == 1)
        return rlxSuccess;

    links->depth = geometry->depth;
    links->stride = rlx_round_up(sizeof(rlx_slot) + geometry->slot_bytes[RLX_LINK_MAIN], RLX_LINE);
    RLX_TRY(
        rlx_segment_share(b, "rlx-links", (n - 1) * count * link_bytes(links), &links->segment));
    links->in = calloc(2 * count, sizeof *links->in);
    if (!links->in)
        return RLX_NO_MEMORY("links");
    links->out = links->in + count;
    for (size_t i = 0; i < count; i++) {
        const int peer = (int)(i / RLX_LINK_CLASSES), link_class = i % RLX_LINK_CLASSES;
        if (peer == node->rank)
            continue;
        links->in[i] = make_end(links, node, peer, node->rank, link_class);
        links->out[i] = make_end(links, node, node->rank, peer, link_class);
    }
    return rlxSuccess;
}

void rlx_host_links_close(rlx_host_links *links)
{
    rlx_segment_release(links->segment);
    free(links->in);
}
