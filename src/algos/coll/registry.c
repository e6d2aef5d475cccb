#include "algos/coll/algorithm.h"

#include "base/error.h"

#include <stdio.h>
#include <string.h>

/* Among equal estimates, the earlier one is chosen. */
#define ALGORITHMS(X)                                                                              \
    X(oneshot)                                                                                     \
    X(direct) X(ring) X(tree) X(halving) X(hierarchical) X(relay) X(leaders) X(multilevel)

#define X(name) extern const rlx_algorithm rlx_##name;
ALGORITHMS(X)
#undef X

#define X(name) &rlx_##name,
static const rlx_algorithm *const registry[] = {ALGORITHMS(X) NULL};
#undef X

const rlx_algorithm *rlx_algorithm_at(rlxCollective_t collective, int index)
{
    for (const rlx_algorithm *const *a = registry; *a; a++)
        if ((*a)->variants[collective].describe && index-- == 0)
            return *a;
    return NULL;
}

void rlx_algorithm_list(char *out, size_t room)
{
    size_t used = snprintf(out, room, "auto");
    for (const rlx_algorithm *const *a = registry; *a && used < room; a++)
        used += snprintf(out + used, room - used, "%s%s", a[1] ? ", " : " or ", (*a)->name);
}

const rlx_algorithm *rlx_algorithm_find(const char *name)
{
    char names[128];
    for (const rlx_algorithm *const *a = registry; *a; a++)
        if (strcmp((*a)->name, name) == 0)
            return *a;
    rlx_algorithm_list(names, sizeof names);
    rlx_error_report(0, "RLX_ALGO or config.algo is \"%.64s\", but takes %s", name, names);
    return NULL;
}

static void copy(rlx_builder *b, rlx_place at)
{
    (void)at;
    step(b, 0, SRC(RLX_INPUT), DST(RLX_OUTPUT));
}

/* A pre-multiplied sum has to scale even a single input. */
static void reduce_alone(rlx_builder *b, rlx_place at)
{
    (void)at;
    final_step(b, 0, SRC(RLX_INPUT), DST(RLX_OUTPUT));
}

rlxResult_t rlx_algorithm_build(const rlx_algorithm *algorithm, rlxCollective_t collective,
                                rlx_place at, rlx_schedule **schedule)
{
    if (at.n == 1)
        return rlx_build(rlx_calls[collective].reduces ? reduce_alone : copy, at, schedule);
    return rlx_build(algorithm->variants[collective].describe, at, schedule);
}

static void send_to_root(rlx_builder *b, rlx_place at)
{
    rlx_build_shape(b, 1, RLX_LINK_P2P, 0);
    step(b, 0, SRC(RLX_INPUT), DST(rlx_link_end(at.root, RLX_LINK_P2P)));
}

static void receive_from_root(rlx_builder *b, rlx_place at)
{
    rlx_build_shape(b, 1, RLX_LINK_P2P, 0);
    step(b, 0, SRC(rlx_link_end(at.root, RLX_LINK_P2P)), DST(RLX_OUTPUT));
}

rlxResult_t rlx_p2p_build(rlx_call_kind kind, rlx_place at, rlx_schedule **schedule)
{
    if (at.root == at.me)
        return rlx_build(copy, at, schedule);
    return rlx_build(kind == RLX_SEND ? send_to_root : receive_from_root, at, schedule);
}
