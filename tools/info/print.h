/* rlx-info's reports. After a failure, rlxGetLastError(NULL) says why. */
#ifndef RLX_INFO_PRINT_H
#define RLX_INFO_PRINT_H

#include <rlx/info.h>

rlxResult_t print_system(void);

/* Prints them all, even if one has a bad value. */
rlxResult_t print_settings(void);

/* The same whatever the environment holds. */
rlxResult_t print_settings_markdown(void);

typedef struct {
    rlxCollective_t collective;
    int nodes, ranks_per_node;
    rlxMemKind_t kind;
} plan_query;

rlxResult_t print_plan(const plan_query *query);

#endif
