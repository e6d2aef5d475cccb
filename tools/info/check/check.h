/* rlx-info --check: tries every link of a job, and says what to fix. */
#ifndef RLX_INFO_CHECK_H
#define RLX_INFO_CHECK_H

#include <rlx/info.h>
#include <stdbool.h>

/* Returns the program's exit status. */
int check_job(void);

/* One rank's part in the check. */
typedef struct {
    rlxComm_t comm;
    int rank, nranks;
    int device;     /* or RLX_DEVICE_NONE */
    int sides;      /* 1 for host memory alone; 2 if every rank has a GPU */
    bool *wrong[2]; /* by memory kind and peer: what came from it was damaged */
    bool failed;
} check;

/* join.c */

rlxResult_t check_join(rlxComm_t *comm);
void check_leave(rlxComm_t comm);

/* links.c. After an error, it has said what failed and what to do. */

rlxResult_t check_links(check *c, rlxMemKind_t kind);

/* report.c */

/* Collective: rank 0 prints every rank's links, and advice on the slow ones. */
rlxResult_t check_report(const check *c);

/* Prints what this rank was doing, why it failed, and the usual cure. `comm` may be NULL. */
__attribute__((format(printf, 2, 3))) void check_explain(rlxComm_t comm, const char *format, ...);

/* Zeroed memory. Without it the program ends, which the other ranks are told of. */
void *check_allocate(size_t count, size_t size);

/* gpu.c: the little of CUDA that the check needs, for one GPU. Failures become the last error. */

rlxResult_t gpu_open(int ordinal, size_t bytes, void **memory, rlxStream_t *stream);
void gpu_close(void *memory, rlxStream_t stream);

/* Copies in the stream's order, and waits for it. */
rlxResult_t gpu_upload(void *to, const void *host, size_t bytes, rlxStream_t stream);
rlxResult_t gpu_download(void *host, const void *from, size_t bytes, rlxStream_t stream);

#endif
