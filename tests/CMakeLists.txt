# Every *_test.c, *_test.cc and test_*.py under this folder is built and run. A folder needs a
# CMakeLists.txt only for what is special; docs/dev/contributing.md has the rules.
include(support/Functions.cmake)

if(RLX_HAVE_CUDA AND CMAKE_CXX_COMPILER)
  add_subdirectory(simgpu)
  add_subdirectory(simgpu/runtime)
endif()
if(NOT RLX_HAVE_GTEST)
  return()
endif()
include_directories(. ../src)

# C tests spend longer compiling than running. The few that fill large buffers ask for more.
add_compile_options($<$<COMPILE_LANGUAGE:C>:-Og>)

find_package(Python3 3.9 QUIET COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  message(STATUS "  Python:       no: the tests of the programs and the launchers are left out")
endif()

# Tests talk over loopback only.
set(RLX_TEST_ENV RLX_SOCKET_IFNAME=lo FI_PROVIDER=net,tcp)
if(RLX_SANITIZE MATCHES thread)
  list(APPEND RLX_TEST_ENV UCX_MEM_EVENTS=no) # its hooks on munmap fight the sanitizer's
endif()

# For C programs under mpirun. MPI does not free all that it allocates.
set(RLX_MPI_TEST_ENV ALLOW_RUN_AS_ROOT=1 ALLOW_RUN_AS_ROOT_CONFIRM=1 MCA_oob_tcp_if_include=lo
    MCA_pml=ob1 MCA_btl=self,vader MCA_rmaps_base_oversubscribe=1 MCA_mpi_yield_when_idle=1)
list(TRANSFORM RLX_MPI_TEST_ENV PREPEND OMPI_)
list(APPEND RLX_MPI_TEST_ENV PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
     ASAN_OPTIONS=detect_leaks=0)

# What the Python tests are told of this build.
set(RLX_PYTHON_TEST_ENV TEST_BUILD=${PROJECT_BINARY_DIR} TEST_SANITIZE=${RLX_SANITIZE}
    PYTHONPATH=${CMAKE_CURRENT_SOURCE_DIR}/support CC=${CMAKE_C_COMPILER})
if(RLX_SANITIZE MATCHES thread)
  list(APPEND RLX_PYTHON_TEST_ENV TEST_TSAN=1)
endif()
if(TARGET simgpu)
  list(APPEND RLX_PYTHON_TEST_ENV TEST_SIMGPU=$<TARGET_FILE_DIR:simgpu>)
endif()
if(RLX_HAVE_UCX)
  list(APPEND RLX_PYTHON_TEST_ENV TEST_UCX=1)
endif()
if(RLX_HAVE_OFI)
  list(APPEND RLX_PYTHON_TEST_ENV TEST_OFI=1)
endif()
if(RLX_HAVE_MPI AND MPIEXEC_EXECUTABLE)
  list(JOIN MPI_C_INCLUDE_DIRS ":" includes)
  list(APPEND RLX_PYTHON_TEST_ENV TEST_MPIRUN=${MPIEXEC_EXECUTABLE} TEST_MPI_INCLUDES=${includes})
endif()

# scripts/test-hardware chooses the tests of its stages by these.
set(RLX_GPU_LABELS gpu-driver gpu-kernels gpu-values gpu-ranks gpu-runtime gpu-ipc gpu-fused gpu-nccl)
foreach(label tsan ${RLX_GPU_LABELS})
  add_custom_target(tests-for-${label})
endforeach()

# tests/python has a runner of its own, and the consumer is another project.
file(GLOB_RECURSE folders RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS
     CMakeLists.txt *_test.c *_test.cc test_*.py)
list(TRANSFORM folders REPLACE "/?[^/]+$" "")
list(FILTER folders EXCLUDE REGEX "^(python(/.*)?|project/consumer|simgpu|simgpu/runtime|)$")
list(REMOVE_DUPLICATES folders)
list(SORT folders)
foreach(folder ${folders})
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()
foreach(folder ${folders})
  rlx_add_unclaimed(${CMAKE_CURRENT_SOURCE_DIR}/${folder})
endforeach()
