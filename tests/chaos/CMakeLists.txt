add_library(chaos_rig STATIC calls.c network.c rig.c)
target_link_libraries(chaos_rig PUBLIC rlx Threads::Threads ${CMAKE_DL_LIBS} m)
target_compile_options(chaos_rig PRIVATE -O2)
if(RLX_HAVE_UCX)
  target_compile_definitions(chaos_rig PRIVATE RLXTEST_UCX)
endif()
if(TARGET simgpu AND NOT RLX_TEST_HARDWARE)
  target_compile_definitions(chaos_rig PRIVATE RLXTEST_CUDA)
  target_link_libraries(chaos_rig PRIVATE simgpu)
endif()

add_executable(chaos chaos.c chaos_judge.c chaos_plan.c chaos_rank.c)
target_link_libraries(chaos PRIVATE chaos_rig)

add_executable(random_programs random_programs.c program_make.c program_rank.c)
target_link_libraries(random_programs PRIVATE chaos_rig)

# A quick share of each. docs/dev/contributing.md says how to run more.
rlx_add_test(chaos.faults COMMAND chaos --runs 64 --jobs 24 --heartbeat 4 LABELS heavy TIMEOUT 400)
rlx_add_test(chaos.programs COMMAND random_programs --runs 24 --jobs 12 LABELS heavy TIMEOUT 400)
if(RLX_HAVE_OFI)
  rlx_add_test(chaos.ofi.faults COMMAND chaos --ofi --runs 24 --jobs 8 --heartbeat 4 LABELS long
               TIMEOUT 400)
  rlx_add_test(chaos.ofi.programs COMMAND random_programs --ofi --runs 8 --jobs 4 LABELS long
               TIMEOUT 400)
endif()
