/* Functions that the driver exports and that newer toolkits no longer declare. */
#ifndef RLX_SIMGPU_API_VERSIONS_H
#define RLX_SIMGPU_API_VERSIONS_H

#include <cuda.h>

#if CUDA_VERSION >= 13000
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus *status,
                                              cuuint64_t *id, CUgraph *graph,
                                              const CUgraphNode **dependencies,
                                              size_t *dependency_count);
#endif

namespace simgpu {

/* cuGraphAddDependencies without edge data, whose name newer toolkits give to a later version. */
CUresult add_dependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                          size_t count);

/* The same for cuStreamUpdateCaptureDependencies. */
CUresult update_capture_dependencies(CUstream handle, CUgraphNode *dependencies, size_t count,
                                     unsigned flags);

} // namespace simgpu

#endif
