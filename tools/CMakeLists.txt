add_executable(rlx-info info/main.c info/plan.c info/settings.c info/system.c
  info/check/check.c info/check/gpu.c info/check/join.c info/check/links.c info/check/report.c)
target_link_libraries(rlx-info PRIVATE rlx ${CMAKE_DL_LIBS})
if(RLX_HAVE_MPI)
  target_compile_definitions(rlx-info PRIVATE CHECK_HAVE_MPI)
  target_link_libraries(rlx-info PRIVATE MPI::MPI_C)
endif()
set_target_properties(rlx-info PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set_property(GLOBAL APPEND PROPERTY RLX_PROGRAMS rlx-info)
