#include "base/layout.h"

#include "base/error.h"

#include <stdlib.h>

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
    /* Once to bring each node's ranks together, and again with its lowest rank for a key. */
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
    for (int node = 0; node < l->nodes; node++) {
        l->fewest = (int)rlx_min(l->fewest, rlx_layout_size(l, node));
        l->most = (int)rlx_max(l->most, rlx_layout_size(l, node));
    }
}

/* Without `keys`, each run of `run` ranks is a node. */
static rlxResult_t make(rlx_layout *layout, int nranks, const uint64_t *keys, int run)
{
    const size_t n = nranks;
    entry *entries = malloc(n * sizeof *entries);
    int *tables = entries ? calloc(4 * n + 1, sizeof *tables) : NULL;
    *layout = (rlx_layout){0};
    if (tables) {
        *layout =
            (rlx_layout){nranks, .node_of = tables, tables + n, tables + 2 * n, tables + 3 * n};
        for (int rank = 0; rank < nranks; rank++)
            entries[rank] = (entry){keys ? keys[rank] : (uint64_t)(rank / run), rank};
        fill(layout, entries);
    }
    free(entries);
    return tables ? rlxSuccess : RLX_NO_MEMORY("the list of ranks");
}

rlxResult_t rlx_layout_make(rlx_layout *layout, int nranks, const uint64_t *keys)
{
    return make(layout, nranks, keys, 1);
}

rlxResult_t rlx_layout_make_even(rlx_layout *layout, int nodes, int ranks_per_node)
{
    return make(layout, nodes * ranks_per_node, NULL, ranks_per_node);
}

void rlx_layout_free(rlx_layout *layout)
{
    free(layout->node_of);
    *layout = (rlx_layout){0};
}
