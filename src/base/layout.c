#include "base/layout.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    uint64_t key;
    int rank;
} entry;

static int compare_entries(const void *left, const void *right)
{
    const entry *a = left, *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->rank - b->rank;
}

static void fill(rlx_layout *l, entry *entries)
{
    /* The first sort brings each node's ranks together, and the second orders the nodes. */
    qsort(entries, l->nranks, sizeof *entries, compare_entries);
    for (int i = 0; i < l->nranks;) {
        const entry lowest = entries[i];
        for (; i < l->nranks && entries[i].key == lowest.key; i++)
            entries[i].key = lowest.rank;
    }
    qsort(entries, l->nranks, sizeof *entries, compare_entries);

    for (int i = 0; i < l->nranks; i++) {
        const int rank = entries[i].rank;
        if (entries[i].key == (uint64_t)rank)
            l->first[l->nodes++] = i;
        l->node_of[rank] = l->nodes - 1;
        l->order[i] = rank;
        l->position[rank] = i;
    }
    l->first[l->nodes] = l->fewest = l->nranks;
    l->in_runs = true;
    for (int i = 0; i < l->nranks; i++)
        l->in_runs &= l->order[i] == i;
    for (int node = 0; node < l->nodes; node++) {
        l->fewest = (int)rlx_min(l->fewest, rlx_layout_size(l, node));
        l->most = (int)rlx_max(l->most, rlx_layout_size(l, node));
    }
}

/* Gives the layout its tables, and returns room to sort the ranks in, to be freed; or NULL. */
static entry *allocate(rlx_layout *layout, int nranks)
{
    const size_t n = nranks;
    entry *entries = malloc(n * sizeof *entries);
    int *tables = entries ? calloc((4 + RLX_DOMAINS) * n + 1, sizeof *tables) : NULL;
    *layout = (rlx_layout){0};
    if (!tables) {
        free(entries);
        return NULL;
    }
    *layout = (rlx_layout){nranks,         .node_of = tables, tables + n,
                           tables + 2 * n, tables + 3 * n,    (rlx_domains *)(tables + 4 * n + 1)};
    return entries;
}

/* Without `keys`, each run of `run` ranks is a node. */
static rlxResult_t make(rlx_layout *layout, int nranks, const uint64_t *keys, int run)
{
    entry *entries = allocate(layout, nranks);
    if (!entries)
        return RLX_NO_MEMORY("the list of ranks");
    for (int rank = 0; rank < nranks; rank++)
        entries[rank] = (entry){keys ? keys[rank] : (uint64_t)(rank / run), rank};
    fill(layout, entries);
    free(entries);
    return rlxSuccess;
}

rlxResult_t rlx_layout_make(rlx_layout *layout, int nranks, const uint64_t *keys)
{
    return make(layout, nranks, keys, 1);
}

rlxResult_t rlx_layout_make_even(rlx_layout *layout, int nodes, int ranks_per_node)
{
    return make(layout, nodes * ranks_per_node, NULL, ranks_per_node);
}

rlxResult_t rlx_layout_reorder(rlx_layout *layout, const rlx_layout *from, const uint32_t *keys)
{
    const size_t n = from->nranks;
    entry *entries = allocate(layout, from->nranks);
    if (!entries)
        return RLX_NO_MEMORY("the list of ranks");
    layout->nodes = from->nodes;
    layout->fewest = from->fewest;
    layout->most = from->most;
    layout->in_runs = from->in_runs;
    memcpy(layout->node_of, from->node_of, n * sizeof(int));
    memcpy(layout->first, from->first, (from->nodes + 1) * sizeof(int));

    for (int rank = 0; rank < from->nranks; rank++)
        entries[rank] = (entry){(uint64_t)from->node_of[rank] << 32 | keys[rank], rank};
    qsort(entries, n, sizeof *entries, compare_entries);
    for (int i = 0; i < from->nranks; i++) {
        layout->order[i] = entries[i].rank;
        layout->position[entries[i].rank] = i;
    }
    free(entries);
    return rlxSuccess;
}

void rlx_layout_set_domains(rlx_layout *layout, const rlx_domains *by_rank)
{
    memcpy(layout->domains, by_rank, layout->nranks * sizeof *by_rank);
    for (int i = 1; i < layout->nranks; i++) {
        const int rank = layout->order[i], before = layout->order[i - 1];
        layout->has_several_caches |=
            rlx_layout_together(layout, rank, before) && by_rank[rank][0] != by_rank[before][0];
    }
}

rlxResult_t rlx_layout_renumber(rlx_layout *layout, const int *nodes)
{
    const size_t n = layout->nranks;
    int *order = malloc((2 * n + 1) * sizeof *order);
    if (!order)
        return RLX_NO_MEMORY("the list of ranks");
    const int *first = memcpy(order + n, layout->first, (layout->nodes + 1) * sizeof *order);
    memcpy(order, layout->order, n * sizeof *order);
    for (int node = 0, next = 0; node < layout->nodes; node++) {
        layout->first[node] = next;
        for (int i = first[nodes[node]]; i < first[nodes[node] + 1]; i++) {
            layout->node_of[order[i]] = node;
            layout->position[order[i]] = next;
            layout->order[next++] = order[i];
        }
    }
    free(order);
    return rlxSuccess;
}

void rlx_layout_free(rlx_layout *layout)
{
    free(layout->node_of);
    *layout = (rlx_layout){0};
}
