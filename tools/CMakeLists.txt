add_executable(rlx-info info/main.c info/plan.c info/settings.c info/system.c)
target_link_libraries(rlx-info PRIVATE rlx)
set_target_properties(rlx-info PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set_property(GLOBAL APPEND PROPERTY RLX_PROGRAMS rlx-info)
