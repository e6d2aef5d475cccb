# A stand-in libcuda.so.1 that executes kernels' PTX on the CPU. It is never installed.

# What runs for each instruction of a kernel. It checks the kernel's accesses itself, and is too slow
# with a sanitizer's checks as well. It is built for this machine's vector units.
add_library(simgpu_warps OBJECT
  access.cpp block.cpp weak.cpp ptx/control.cpp ptx/floats.cpp ptx/integers.cpp ptx/layout.cpp
  ptx/lexer.cpp ptx/loads_stores.cpp ptx/moves.cpp ptx/opcode.cpp ptx/parser.cpp ptx/program.cpp
  ptx/registers.cpp ptx/warp.cpp)
target_compile_options(simgpu_warps PRIVATE -O3 -march=native -fno-math-errno -fno-trapping-math
                       -fno-sanitize=all $<$<CXX_COMPILER_ID:GNU>:-fno-tree-loop-distribute-patterns>)

add_library(simgpu SHARED
  $<TARGET_OBJECTS:simgpu_warps> engine.cpp fatbin.cpp memory.cpp settings.cpp state.cpp stream.cpp
  api/allocation.cpp api/capture.cpp api/contexts.cpp api/copies.cpp api/devices.cpp
  api/entry_points.cpp api/errors.cpp api/graphs.cpp api/kernels.cpp api/streams.cpp
  api/stream_queries.cpp)
target_sources(simgpu PRIVATE api/green.cpp api/nodes.cpp api/pools.cpp api/rdma.cpp
               api/unsupported.cpp api/virtual_memory.cpp virtual.cpp)

# The driver loads its NVML, so a program that finds one by its run path has the other too.
add_library(simgpu_nvml SHARED nvml.cpp settings.cpp)
target_include_directories(simgpu_nvml SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_options(simgpu_nvml PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(simgpu_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(simgpu PRIVATE Threads::Threads -Wl,--no-as-needed simgpu_nvml)
target_compile_options(simgpu PRIVATE -O2)
foreach(target simgpu simgpu_warps)
  target_include_directories(${target} PUBLIC include)
  target_include_directories(${target} SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
  # -iquote, because memory.h is also a system header.
  target_compile_options(${target} PRIVATE -iquote${CMAKE_CURRENT_SOURCE_DIR}
                         -fno-semantic-interposition)
endforeach()
rlx_test_code(simgpu)

# Its thread outlives any dlclose.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(simgpu PRIVATE
                    LINKER:--version-script=${exports},-Bsymbolic-functions,-z,nodelete)
set_target_properties(simgpu PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LINK_DEPENDS ${exports}
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

if(RLX_SANITIZE MATCHES thread)
  # It tells ThreadSanitizer what to see; sanitizer.h says why.
  target_compile_options(simgpu PRIVATE -fno-sanitize=thread)
  target_compile_definitions(simgpu PRIVATE SIMGPU_TSAN)
  target_compile_definitions(simgpu_warps PRIVATE SIMGPU_TSAN)
elseif(RLX_SANITIZE MATCHES address)
  # With its checks, -O2 takes longer to compile than it saves.
  target_compile_options(simgpu PRIVATE -Og)
endif()
