# Every network passes the suite in tests/net.
add_library(net_rig STATIC ../../net/rig.c)
target_link_libraries(net_rig PUBLIC rlx_core)
target_compile_options(net_rig PRIVATE -O2)
add_library(net_suite OBJECT ../../net/suite.c)
target_link_libraries(net_suite PUBLIC net_rig)

rlx_claim(file mpi_test.c)
if(RLX_HAVE_MPI AND MPIEXEC_EXECUTABLE)
  add_executable(net_mpi_test ${file})
  target_link_libraries(net_mpi_test PRIVATE net_suite MPI::MPI_C)
  rlx_add_test(net.mpi ENV ${RLX_MPI_TEST_ENV}
               COMMAND ${MPIEXEC_EXECUTABLE} -np 2 $<TARGET_FILE:net_mpi_test>)
  rlx_add_test(net.mpi_thread_level ENV ${RLX_MPI_TEST_ENV}
               COMMAND ${MPIEXEC_EXECUTABLE} -np 1 $<TARGET_FILE:net_mpi_test> --funneled)
endif()

rlx_claim(file outage_test.c)
add_executable(net_outage_test ${file})
target_link_libraries(net_outage_test PRIVATE net_rig)
rlx_discover_tests(net.tcp.outage COMMAND net_outage_test tcp)
rlx_discover_tests(net.ucx.outage COMMAND net_outage_test ucx ENV UCX_TLS=tcp)
rlx_discover_tests(net.ofi.outage COMMAND net_outage_test ofi LABELS long)

# Each other file is a network, whose tests share a process. ThreadSanitizer does not see the locks
# of UCX or any other library.
rlx_claim(files *_test.c)
set(tcp_options TSAN)
foreach(file ${files})
  string(REGEX REPLACE ".*/(.+)_test.c" "\\1" net ${file})
  add_executable(net_${net}_test ${file})
  target_link_libraries(net_${net}_test PRIVATE net_suite)
  rlx_add_test(net.${net} COMMAND net_${net}_test ${${net}_options})
endforeach()
# Before libfabric 1.18, rlx prefers "net" to this provider.
rlx_add_test(net.ofi.tcp COMMAND net_ofi_test ENV FI_PROVIDER=tcp LABELS long)
foreach(net ucx ofi)
  string(TOUPPER ${net} library)
  if(RLX_HAVE_${library})
    target_compile_definitions(net_${net}_test PRIVATE RLX_HAVE_${library})
    target_include_directories(net_${net}_test SYSTEM PRIVATE ${RLX_${library}_INCLUDE_DIR})
  endif()
endforeach()

rlx_claim(file test_gpu_memory.py)
if(RLX_HAVE_UCX AND TARGET simgpu AND NOT RLX_TEST_HARDWARE AND RLX_BUILD_PROGRAMS)
  add_executable(net_gpu_memory gpu_memory.c)
  target_link_libraries(net_gpu_memory PRIVATE rlx_core simgpu)
  target_include_directories(net_gpu_memory SYSTEM PRIVATE ${RLX_UCX_INCLUDE_DIR})
  rlx_add_python_test(${file})
endif()
