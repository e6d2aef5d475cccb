add_library(rlx_perf STATIC
  harness/buffers.c harness/compare.c harness/fail.c harness/gpu.c harness/job.c harness/json.c
  harness/launch.c harness/main.c harness/measure.c harness/options.c harness/pattern.c
  harness/results.c harness/run.c harness/table.c harness/test.c harness/types.c harness/values.c
  harness/worker.c rma/bench.c rma/flags.c rma/indexed.c rma/transfer.c)
target_link_libraries(rlx_perf PUBLIC rlx Threads::Threads ${CMAKE_DL_LIBS} m)
if(RLX_HAVE_MPI)
  target_compile_definitions(rlx_perf PUBLIC PERF_HAVE_MPI)
  target_link_libraries(rlx_perf PUBLIC MPI::MPI_C)
endif()

add_custom_target(perf)
foreach(path all_reduce all_gather reduce_scatter broadcast reduce alltoall gather scatter sendrecv
             rma/put rma/get rma/histogram rma/index_gather)
  get_filename_component(name ${path} NAME)
  add_executable(${name}_perf ${path}.c)
  target_link_libraries(${name}_perf PRIVATE rlx_perf)
  set_target_properties(${name}_perf PROPERTIES
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/perf)
  add_dependencies(perf ${name}_perf)
  set_property(GLOBAL APPEND PROPERTY RLX_PROGRAMS ${name}_perf)
endforeach()
