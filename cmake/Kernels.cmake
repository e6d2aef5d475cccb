# Compiles CUDA sources to a fatbin and embeds it, so that nothing links the CUDA runtime.

set(RLX_NVCC_FLAGS -std=c++17 -fmad=false
    -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include)
if(RLX_WERROR)
  list(APPEND RLX_NVCC_FLAGS -Werror=all-warnings)
endif()

# RLX_KERNEL_ARCHS: those of RLX_CUDA_ARCHS that this toolkit has.
execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known_archs)
set(RLX_KERNEL_ARCHS "")
foreach(arch ${RLX_CUDA_ARCHS})
  if(known_archs MATCHES "sm_${arch}\n")
    list(APPEND RLX_KERNEL_ARCHS ${arch})
  endif()
endforeach()

# PTX takes longest to make, and the kernels use nothing that came after sm_80.
set(RLX_FATBIN_FLAGS -fatbin -gencode=arch=compute_75,code=compute_75)
foreach(arch ${RLX_KERNEL_ARCHS})
  set(ptx 80)
  if(arch LESS 80)
    set(ptx 75)
  endif()
  list(APPEND RLX_FATBIN_FLAGS -gencode=arch=compute_${ptx},code=sm_${arch})
endforeach()
# Machine code must keep everything in registers.
if(RLX_WERROR)
  list(APPEND RLX_FATBIN_FLAGS
       -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
endif()

# Adds `const unsigned char <symbol>[]`, the fatbin of `source`, to `target`.
function(rlx_embed_kernel target symbol source)
  get_filename_component(source ${source} ABSOLUTE)
  set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/${symbol}.fatbin)
  if(RLX_KERNELS_FROM)
    file(RELATIVE_PATH fatbin ${PROJECT_BINARY_DIR} ${fatbin})
    set(fatbin ${RLX_KERNELS_FROM}/${fatbin})
  else()
    add_custom_command(
      OUTPUT ${fatbin}
      COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${RLX_NVCC_FLAGS} ${RLX_FATBIN_FLAGS}
              -MD -MF ${fatbin}.d -o ${fatbin} ${source}
      DEPENDS ${source}
      DEPFILE ${fatbin}.d
      VERBATIM)
  endif()

  set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/${symbol}.c)
  configure_file(${PROJECT_SOURCE_DIR}/cmake/embed.c.in ${wrapper} @ONLY)
  set_source_files_properties(${wrapper} PROPERTIES OBJECT_DEPENDS ${fatbin})
  target_sources(${target} PRIVATE ${wrapper})
endfunction()
