#include "print.h"

#include <stdio.h>

enum { FIRST_BYTES = 8, LAST_BYTES = 1 << 30 };

static void print_header(const plan_query *q, const rlxPlan_t *plan)
{
    printf("# %s on %s memory; nodes: %d, ranks per node: %d\n",
           rlxGetCollectiveName(q->collective), q->kind == rlxMemHost ? "host" : "device", q->nodes,
           q->ranks_per_node);
    printf("# Times are the cost model's estimates in microseconds, not measurements.\n");
    printf("# A dash marks an algorithm that does not apply.\n");
    printf("#%11s %13s", "bytes", "choice");
    for (int i = 0; i < plan->ncandidates; i++)
        printf(" %13s", rlxGetAlgorithmName(q->collective, i));
    printf("\n");
}

static void print_row(size_t bytes, const rlxPlan_t *plan)
{
    printf("%12zu %13s", bytes, plan->algorithm);
    for (int i = 0; i < plan->ncandidates; i++) {
        if (plan->microseconds[i] < 0)
            printf(" %13s", "-");
        else
            printf(" %13.2f", plan->microseconds[i]);
    }
    printf("\n");
}

rlxResult_t print_plan(const plan_query *q)
{
    for (size_t bytes = FIRST_BYTES; bytes <= LAST_BYTES; bytes *= 2) {
        rlxPlan_t plan = {.size = sizeof plan};
        const rlxResult_t result =
            rlxGetPlan(q->nodes, q->ranks_per_node, q->collective, bytes, q->kind, &plan);

        if (result != rlxSuccess)
            return result;
        if (bytes == FIRST_BYTES)
            print_header(q, &plan);
        print_row(bytes, &plan);
    }
    return rlxSuccess;
}
