/* What the simulated GPU can tell a test and a real one cannot. Totals are for this process. */
#ifndef RLX_SIMGPU_H
#define RLX_SIMGPU_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Kernels queued so far, by a launch or by a graph's replay. */
unsigned long long simgpuLaunchCount(void);

/* Bytes of another device's memory that kernels have touched, polls included. */
unsigned long long simgpuPeerBytesRead(void);
unsigned long long simgpuPeerBytesWritten(void);

typedef enum {
    simgpuBytesLoaded, /* from global memory, by neighbouring lanes that take 16 bytes each */
    simgpuBytesStored,
    simgpuBarriers,     /* each counts once for all the warps that meet at it */
    simgpuFences,       /* at system scope; a warp's release is one, however many lanes take part */
    simgpuHostAccesses, /* by kernels, to pinned memory */
    simgpuDriverCalls,
    simgpuArgumentBytes, /* given to a launch */
    simgpuHostBytes,     /* that kernels have moved to or from pinned memory by ordinary accesses */
    simgpuMulticastBytesLoaded, /* of results; they count among simgpuBytesLoaded too */
    simgpuMulticastBytesStored,
    simgpuRdmaFlushes,
    simgpuCounters
} simgpuCounter;

unsigned long long simgpuCount(simgpuCounter counter);

/* Host memory that is pinned now, by all contexts. A file that several have pinned counts once. */
unsigned long long simgpuPinnedBytes(void);

/* What this process has mapped through a handle, and so keeps from being freed. */
unsigned long long simgpuImportedBytes(void);

/* A network card's accesses to memory from cuMemAlloc. SIMGPU_RDMA says when a write lands. */
void simgpuRdmaRead(void *to, const void *from, size_t bytes);
void simgpuRdmaWrite(void *to, const void *from, size_t bytes);

/* While this is not 0, cuFlushGPUDirectRDMAWrites lands nothing, as if it had been left out. */
void simgpuIgnoreFlushes(int ignores);

/* Global memory, in rising order of distance. */
typedef enum { simgpuNoMemory, simgpuOwnMemory, simgpuPeerMemory, simgpuHostMemory } simgpuMemory;

/* One instruction, as one warp has executed it. The names last as long as the module. */
typedef struct {
    const char *kernel;
    const char *name; /* with its qualifiers, such as "ld.global.v4.u32" */
    int device;
    unsigned block, warp;
    unsigned line;       /* of the PTX */
    unsigned lanes;      /* a bit for each whose predicate held */
    simgpuMemory memory; /* the furthest that it touched */
    unsigned bytes;      /* of global memory */
    int barrier;         /* its number, or -1 */
    unsigned results, count;
    int registers[8]; /* the results, then the sources; numbers are used again */
} simgpuInstruction;

/* From now on `call` gets every instruction, on the simulator's thread. NULL ends that. Call it
 * while no kernel runs. */
void simgpuTrace(void (*call)(const simgpuInstruction *instruction, void *user), void *user);

#ifdef __cplusplus
}
#endif

#endif
