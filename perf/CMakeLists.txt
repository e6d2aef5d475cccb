add_library(rlx_perf STATIC
  harness/api.c harness/baselines.c harness/buffers.c harness/compare.c harness/fail.c harness/gpu.c
  harness/job.c harness/json.c harness/launch.c harness/main.c harness/measure.c
  harness/nccl_ranks.c harness/options.c harness/pattern.c harness/results.c harness/run.c
  harness/table.c harness/test.c harness/types.c harness/values.c harness/worker.c
  rma/bench.c rma/flags.c rma/indexed.c rma/transfer.c)
target_link_libraries(rlx_perf PUBLIC rlx_tools_driver Threads::Threads ${CMAKE_DL_LIBS} m)
if(RLX_HAVE_MPI)
  target_compile_definitions(rlx_perf PUBLIC PERF_HAVE_MPI)
  target_link_libraries(rlx_perf PUBLIC MPI::MPI_C)
  # scripts/compare builds this against oneCCL. The target only lets the linter see it.
  add_library(oneccl_objects OBJECT EXCLUDE_FROM_ALL peers/oneccl.c)
  target_link_libraries(oneccl_objects PRIVATE MPI::MPI_C)
endif()

add_custom_target(perf)
foreach(path all_reduce all_gather reduce_scatter broadcast reduce alltoall gather scatter sendrecv
             overlap rma/put rma/get rma/fetch_add rma/histogram rma/index_gather)
  get_filename_component(name ${path} NAME)
  add_executable(${name}_perf ${path}.c)
  target_link_libraries(${name}_perf PRIVATE rlx_perf)
  set_target_properties(${name}_perf PROPERTIES
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/perf)
  add_dependencies(perf ${name}_perf)
  set_property(GLOBAL APPEND PROPERTY RLX_PROGRAMS ${name}_perf)
endforeach()

# It has a kernel of its own and links the driver, so it needs the toolkit.
if(RLX_HAVE_CUDA AND TARGET CUDA::cuda_driver)
  add_executable(gpu_perf gpu/limits.c)
  rlx_embed_kernel(gpu_perf perf_busy_image gpu/busy.cu)
  target_link_libraries(gpu_perf PRIVATE rlx_perf CUDA::cuda_driver)
  set_target_properties(gpu_perf PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/perf)
  add_dependencies(perf gpu_perf)
endif()
