/* What the simulated GPU can tell a test and a real one cannot. Totals are for this process. */
#ifndef RLX_SIMGPU_H
#define RLX_SIMGPU_H

#ifdef __cplusplus
extern "C" {
#endif

/* Kernels queued so far, by a launch or by a graph's replay. */
unsigned long long simgpuLaunchCount(void);

/* Bytes of another device's memory that kernels have touched, polls included. Accesses through
 * global<T>() are left out, since a reference does not say whether it is read or written. */
unsigned long long simgpuPeerBytesRead(void);
unsigned long long simgpuPeerBytesWritten(void);

typedef enum {
    simgpuBytesLoaded, /* by load_pack(), from any memory */
    simgpuBytesStored, /* by store_pack() */
    simgpuBarriers,    /* each counts once for its block */
    simgpuFailedVotes, /* those barriers that were a barrier_and() and gave false */
    simgpuReleases,
    simgpuDriverCalls,
    simgpuArgumentBytes, /* given to cuLaunchKernel */
    simgpuCounters
} simgpuCounter;

unsigned long long simgpuCount(simgpuCounter counter);

/* Host memory that is pinned now, by all contexts. A file that several have pinned counts once. */
unsigned long long simgpuPinnedBytes(void);

#ifdef __cplusplus
}
#endif

#endif
