#include "transport/gpu/link.h"

static size_t slot_stride(const rlx_geometry *g)
{
    return rlx_gpu_slot_packets(0) + 2 * g->packet_bytes;
}

/* For one peer and channel, each class has a line for its credit and then its slots. */
static size_t class_offset(const rlx_geometry *g, int link_class)
{
    return link_class * (RLX_LINE + g->depth * slot_stride(g));
}

/* All classes' bulk follows, in one piece, which the pipeline also stages its data in. */
static size_t bulk_offset(const rlx_geometry *g, int link_class)
{
    size_t offset = class_offset(g, RLX_LINK_CLASSES);
    for (int i = 0; i < link_class; i++)
        offset += (size_t)g->depth * g->slot_bytes[i];
    return offset;
}

static size_t inbox_stride(const rlx_geometry *g)
{
    return g->inbox_bytes ? RLX_INBOX_PACKETS + 4 * g->inbox_bytes : 0;
}

size_t rlx_gpu_inboxes_bytes(const rlx_geometry *geometry, int nranks)
{
    return inbox_stride(geometry) * nranks * geometry->channels;
}

size_t rlx_gpu_arena_bytes(const rlx_geometry *geometry, int nranks)
{
    const size_t links =
        (size_t)(nranks - 1) * geometry->channels * bulk_offset(geometry, RLX_LINK_CLASSES);
    return rlx_round_up(rlx_gpu_probe_bytes(nranks) + links, 64 * RLX_KIB);
}

rlxResult_t rlx_gpu_links_add_pinned(rlx_gpu_links *links, const rlx_node *node)
{
    rlx_bootstrap *b = node->bootstrap;
    const size_t arena = rlx_gpu_arena_bytes(&links->geometry, node->nlocal);
    links->has_pinned = true;
    RLX_TRY(rlx_segment_share(b, "rlx-gpu-links", node->nlocal * arena, &links->segment));
    rlx_numa_prefer(links->segment->base + node->local_rank * arena, arena,
                    rlx_placement_numa(&node->team->placement, rlxMemDevice));
    /* The first rank to pin them gives all the pages their place. */
    RLX_TRY(rlx_bootstrap_agree(b, "placing host memory", rlxSuccess));
    return rlx_bootstrap_agree(b, "pinning host memory",
                               rlx_pinned_open(&links->pinned, links->segment));
}

/* The part of `owner`'s arena that concerns `other`. */
static uint64_t place(const rlx_gpu_links *links, int nranks, bool mapped, int owner, int other,
                      unsigned channel)
{
    const rlx_geometry *g = &links->geometry;
    const uint64_t arena = mapped ? links->arenas.mapped[owner]
                                  : links->pinned.device + owner * rlx_gpu_arena_bytes(g, nranks);
    const size_t index = (size_t)(other - (other > owner)) * g->channels + channel;
    return arena + rlx_gpu_probe_bytes(nranks) + index * bulk_offset(g, RLX_LINK_CLASSES);
}

static unsigned lowest_mapped_region(const rlx_gpu_peers *peers, int peer)
{
    if (!peers->mappable[peer])
        return RLX_REGIONS;
    if (!peers->node->same_process[peer])
        return RLX_REGION_HEAP;
    return peers->infos[peer].context == peers->infos[peers->node->local_rank].context
               ? RLX_REGION_PRIVATE
               : RLX_REGION_REGISTERED;
}

static rlx_gpu_link make_end(const rlx_gpu_links *links, const rlx_gpu_peers *peers, int from,
                             int to, unsigned channel, int link_class)
{
    const int n = peers->node->nlocal, peer = from == peers->node->local_rank ? to : from;
    const bool mapped = peers->mappable[peer];
    const rlx_geometry *g = &links->geometry;
    const uint64_t receiver = place(links, n, mapped, to, from, channel);
    return (rlx_gpu_link){
        .slots = receiver + class_offset(g, link_class) + RLX_LINE,
        .credit = place(links, n, mapped, from, to, channel) + class_offset(g, link_class),
        .bulk = receiver + bulk_offset(g, link_class),
        .bulk_stride = g->slot_bytes[link_class],
        .next = rlx_first_slot(from, to),
        .returned = rlx_first_slot(from, to),
        .stride = slot_stride(g),
        .first_mapped_region = lowest_mapped_region(peers, peer),
    };
}

void rlx_gpu_links_describe(const rlx_gpu_links *links, const rlx_gpu_peers *peers,
                            unsigned channel, rlx_gpu_link *table)
{
    const rlx_node *node = peers->node;
    rlx_gpu_link *outgoing = table + (size_t)node->team->nranks * RLX_LINK_CLASSES;
    for (int local_rank = 0; local_rank < node->nlocal; local_rank++) {
        for (int link_class = 0; local_rank != node->local_rank && link_class < RLX_LINK_CLASSES;
             link_class++) {
            const size_t i = (size_t)node->ranks[local_rank] * RLX_LINK_CLASSES + link_class;
            table[i] = make_end(links, peers, local_rank, node->local_rank, channel, link_class);
            outgoing[i] = make_end(links, peers, node->local_rank, local_rank, channel, link_class);
        }
    }
}

rlx_clique rlx_gpu_links_describe_clique(const rlx_gpu_links *links, const rlx_gpu_peers *peers,
                                         unsigned *first_mapped_region)
{
    const rlx_geometry *g = &links->geometry;
    const int me = peers->node->local_rank, n = peers->node->nlocal;
    const size_t each = bulk_offset(g, RLX_LINK_CLASSES);
    rlx_clique clique = {.inboxes = links->inboxes.mapped[me],
                         .inbox_stride = inbox_stride(g),
                         .inboxes_stride = inbox_stride(g) * n,
                         .inbox_bytes = g->inbox_bytes,
                         .peer_stride = each * g->channels,
                         .channel_stride = each,
                         .stage_bytes = g->stage_bytes,
                         .has_multicast = g->has_multicast};
    *first_mapped_region = RLX_REGION_PRIVATE;
    for (int i = 0; i < n; i++) {
        clique.outboxes[i] = links->inboxes.mapped[(me + 1 + i) % n] + me * inbox_stride(g);
        clique.staging[i] = links->arenas.mapped[i] + rlx_gpu_probe_bytes(n) + bulk_offset(g, 0);
        if (i != me)
            *first_mapped_region = rlx_max(*first_mapped_region, lowest_mapped_region(peers, i));
    }
    return clique;
}

const char *rlx_gpu_link_kind(const rlx_gpu_peers *peers, int local_rank)
{
    if (!peers->mappable[local_rank])
        return "pinned host memory";
    return peers->node->same_process[local_rank] ? "peer pointers" : "IPC";
}

rlxResult_t rlx_gpu_links_free(rlx_gpu_links *links, const rlx_gpu_peers *peers)
{
    rlx_resource_release(links->pinned.memory);
    rlx_segment_release(links->segment);
    links->pinned = (rlx_pinned){0};
    links->segment = NULL;
    return rlx_gpu_region_free(&links->arenas, peers->node->bootstrap, peers);
}

void rlx_gpu_links_close(rlx_gpu_links *links, const rlx_gpu_peers *peers)
{
    rlx_gpu_region_close(&links->inboxes, peers);
    rlx_gpu_region_close(&links->arenas, peers);
    rlx_pinned_close(&links->pinned);
    rlx_segment_release(links->segment);
}
