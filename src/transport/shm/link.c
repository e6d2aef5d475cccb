#include "transport/shm/link.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* A link is its credit and its receiver's state, each on a line of its own, then its slots, then
 * the swap buffers that its sender starts with. */
#define HEADER_BYTES ((size_t)2 * RLX_LINE)

static size_t ring_bytes(const rlx_host_links *links)
{
    return rlx_round_up(HEADER_BYTES + links->depth * links->stride, 4 * RLX_KIB);
}

static size_t link_bytes(const rlx_host_links *links)
{
    return ring_bytes(links) + links->swap_buffers * links->swap_stride;
}

/* A copy whose destination is a few bytes further into a page than its source can be three times
 * as slow. Programs' large buffers tend to start just past a page's edge, so these start far from
 * it. */
#define SWAP_OFFSET (2 * RLX_KIB)

/* Here and below, `from` and `to` are local ranks. */
static char *find_link(const rlx_host_links *links, const rlx_node *node, int from, int to,
                       int link_class)
{
    const size_t pair = (size_t)to * node->nlocal + from;
    return links->segment->base + (pair * RLX_LINK_CLASSES + link_class) * link_bytes(links);
}

static rlx_host_link make_end(const rlx_host_links *links, const rlx_node *node, int from, int to,
                              int link_class, bool for_service)
{
    const int peer = from == node->local_rank ? to : from;
    const int low = from < to ? from : to, high = from + to - low;
    char *base = find_link(links, node, from, to, link_class);
    rlx_host_link link = {
        .slots = base + HEADER_BYTES,
        .credit = (_Atomic uint64_t *)base,
        .doorbell = for_service ? &node->control->entries[peer].service_doorbell
                                : &node->control->entries[peer].doorbell,
        .next = rlx_first_slot(from, to),
        .returned = rlx_first_slot(from, to),
        .first_mapped_region = node->same_process[peer] ? RLX_REGION_PRIVATE : RLX_REGION_HEAP,
        .local_rank = peer,
        .writer = RLX_NEW_WRITER,
        .swap_buffers = {find_link(links, node, low, high, link_class) + ring_bytes(links) +
                             SWAP_OFFSET,
                         find_link(links, node, high, low, link_class) + ring_bytes(links) +
                             SWAP_OFFSET},
    };
    link.slot = rlx_link_slot(links, &link, link.next);
    link.nspare = links->swap_buffers;
    for (unsigned i = 0; i < RLX_MOST_SWAP_BUFFERS; i++)
        link.spare[i] = 2 * i + (from == high);
    return link;
}

rlxResult_t rlx_host_links_open(rlx_host_links *links, const rlx_node *node,
                                const rlx_geometry *geometry, size_t budget, bool for_service)
{
    const size_t n = node->nlocal, count = (size_t)node->team->nranks * RLX_LINK_CLASSES;
    if (n == 1 && !for_service)
        return rlxSuccess;

    links->depth = geometry->depth;
    links->is_for_a_pair = n <= 2;
    links->ringer = rlx_ringer(node->local_rank);
    /* A schedule needs two batches of slots. Where there are twice as many, a quarter can wait. */
    if (!for_service && geometry->depth >= 4 * rlx_geometry_batch(geometry))
        links->credit_mask = geometry->depth / 4 - 1;
    links->stride = rlx_round_up(sizeof(rlx_slot) + geometry->slot_bytes[RLX_LINK_MAIN], RLX_LINE);
    /* The gap keeps a reader's prefetcher out of the next buffer, which the peer may be filling. */
    links->swap_stride = geometry->slot_bytes[RLX_LINK_MAIN] + 4 * RLX_KIB;
    const size_t room = budget / (rlx_max(1, n - 1) * RLX_LINK_CLASSES);
    links->swap_buffers = rlx_min((room - rlx_min(room, ring_bytes(links))) / links->swap_stride,
                                  RLX_MOST_SWAP_BUFFERS);
    RLX_TRY(rlx_segment_share(node->bootstrap, "rlx-links",
                              n * n * RLX_LINK_CLASSES * link_bytes(links), &links->segment));
    const size_t incoming = links->segment->bytes / n;
    rlx_numa_prefer(links->segment->base + node->local_rank * incoming, incoming,
                    rlx_placement_numa(&node->team->placement, rlxMemHost));
    links->in = calloc(2 * count, sizeof *links->in);
    if (!links->in)
        return RLX_NO_MEMORY("links");
    links->out = links->in + count;
    for (int local_rank = 0; local_rank < node->nlocal; local_rank++) {
        for (int link_class = 0; link_class < RLX_LINK_CLASSES; link_class++) {
            const size_t i = (size_t)node->ranks[local_rank] * RLX_LINK_CLASSES + link_class;
            links->in[i] =
                make_end(links, node, local_rank, node->local_rank, link_class, for_service);
            links->out[i] =
                make_end(links, node, node->local_rank, local_rank, link_class, for_service);
            links->in[i].reverse = &links->out[i];
        }
    }
    return rlxSuccess;
}

/* Moving to huge pages takes about a millisecond and commits the whole link, so it is for one that
 * has been round a few times. If the other end is at it too, one of them fails, hence two tries.
 * Among more than two ranks a huge page would also commit other pairs' links. */
void rlx_link_count_copied(const rlx_host_links *links, rlx_host_link *link, size_t bytes)
{
    const uint64_t period = 2 * link_bytes(links), before = link->copied;
    if (!links->is_for_a_pair || before >= 2 * period)
        return;
    link->copied += bytes;
    if (link->copied / period != before / period)
        rlx_segment_use_huge_pages(links->segment, link->slots, link_bytes(links) - HEADER_BYTES);
}

int rlx_host_links_find_unreceived(rlx_host_links *links, const rlx_node *node, bool *sent_here)
{
    int found = -1;
    for (int local_rank = 0; local_rank < node->nlocal; local_rank++) {
        if (local_rank == node->local_rank)
            continue;
        const int peer = node->ranks[local_rank];
        const size_t i = (size_t)peer * RLX_LINK_CLASSES + RLX_LINK_P2P;
        const rlx_receiver_state *theirs = rlx_link_receiver_state(&links->out[i]);

        /* Both ranks write their flag and then read the other's, so one of them finds both set, and
         * has then acquired all of the other's slots and counts. */
        atomic_store(&rlx_link_receiver_state(&links->in[i])->closed, true);
        const bool over = atomic_load(&theirs->closed) || rlx_node_has_left(node, peer);
        const uint64_t consumed =
            rlx_max(atomic_load(&theirs->next), rlx_first_slot(node->local_rank, local_rank));
        bool by_ref;
        if (found < 0 && ((*sent_here = over && consumed < links->out[i].next) ||
                          rlx_link_peek(&links->in[i], &by_ref)))
            found = peer;
    }
    return found;
}

static void release_pages(const char *at, size_t bytes)
{
    const size_t page = sysconf(_SC_PAGESIZE);
    const uintptr_t first = rlx_round_up((uintptr_t)at, page),
                    end = ((uintptr_t)at + bytes) / page * page;
    if (first < end)
        madvise((void *)first, end - first, MADV_REMOVE);
}

void rlx_host_links_release(rlx_host_links *links, const rlx_node *node)
{
    for (size_t i = 0; links->in && i < (size_t)node->team->nranks * RLX_LINK_CLASSES; i++) {
        rlx_host_link *in = &links->in[i], *out = &links->out[i];
        bool by_ref;
        if (in->slots && !rlx_link_peek(in, &by_ref))
            release_pages(in->slots, ring_bytes(links) - HEADER_BYTES);
        for (unsigned j = 0; j < out->nspare; j++)
            release_pages(rlx_link_swap_buffer(links, out, out->spare[j]) - SWAP_OFFSET,
                          links->swap_stride);
        in->copied = out->copied = 0;
    }
}

void rlx_host_links_close(rlx_host_links *links)
{
    rlx_segment_release(links->segment);
    free(links->in);
}

void rlx_host_links_add_traffic(const rlx_host_links *links, const rlx_node *node,
                                rlx_traffic *by_rank)
{
    for (int local_rank = 0; local_rank < node->nlocal; local_rank++) {
        rlx_traffic *t = &by_rank[node->ranks[local_rank]];
        for (int link_class = 0; local_rank != node->local_rank && link_class < RLX_LINK_CLASSES;
             link_class++) {
            const size_t i = (size_t)node->ranks[local_rank] * RLX_LINK_CLASSES + link_class;
            t->link = "shared memory";
            t->bytes_sent += links->out[i].bytes;
            t->bytes_received += links->in[i].bytes;
            t->slots_sent += links->out[i].next - rlx_first_slot(node->local_rank, local_rank);
            t->slots_received += links->in[i].next - rlx_first_slot(local_rank, node->local_rank);
        }
    }
}
