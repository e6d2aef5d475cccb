add_library(rlx_test_reference STATIC reference.cc)
target_include_directories(rlx_test_reference PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_compile_options(rlx_test_reference PRIVATE -O2)

add_library(rlx_test_support STATIC world.cc call.cc)
target_compile_options(rlx_test_support PRIVATE -O2)
target_link_libraries(rlx_test_support PUBLIC rlx rlx_test_reference GTest::gtest)
rlx_test_code(rlx_test_support)

# They make inputs and expected outputs in buffers of their own. What the library sees of those
# goes through world.cc, which is instrumented.
if(RLX_SANITIZE)
  set_source_files_properties(reference.cc call.cc PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
endif()

if(RLX_HAVE_CUDA AND RLX_TEST_HARDWARE)
  target_compile_definitions(rlx_test_support PUBLIC RLXTEST_CUDA)
  target_link_libraries(rlx_test_support PUBLIC CUDA::cuda_driver)
elseif(RLX_HAVE_CUDA)
  target_compile_definitions(rlx_test_support PUBLIC RLXTEST_CUDA RLXTEST_SIMULATED)
  target_link_libraries(rlx_test_support PUBLIC simgpu)
endif()
if(RLX_HAVE_MPI)
  target_compile_definitions(rlx_test_support PRIVATE RLXTEST_MPI OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  target_link_libraries(rlx_test_support PRIVATE MPI::MPI_C)
endif()

add_library(rlx_gtest_main STATIC runs.cc)
target_compile_definitions(rlx_gtest_main PRIVATE
  RLXTEST_HAS_SIMULATOR=$<AND:$<BOOL:${RLX_HAVE_CUDA}>,$<NOT:$<BOOL:${RLX_TEST_HARDWARE}>>>
  RLXTEST_HAS_UCX=$<BOOL:${RLX_HAVE_UCX}> RLXTEST_HAS_OFI=$<BOOL:${RLX_HAVE_OFI}> RLXTEST_HAS_MPI=$<BOOL:${RLX_HAVE_MPI}>)
target_compile_options(rlx_gtest_main PRIVATE -O0 -fno-sanitize=all)
target_link_libraries(rlx_gtest_main PUBLIC GTest::gtest)

add_library(rlx_test_main STATIC main.c)
target_include_directories(rlx_test_main PRIVATE ${PROJECT_SOURCE_DIR}/include)

add_library(corrupt_rlx MODULE corrupt_rlx.c corrupt_rma.c)
target_include_directories(corrupt_rlx PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(corrupt_rlx PRIVATE ${CMAKE_DL_LIBS})
