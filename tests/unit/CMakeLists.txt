rlx_add_gtest(unit_test SOURCES heap_shim.c unit_test.cc LIBRARIES rlx_core)
rlx_add_test(unit COMMAND unit_test LABELS unit)

add_executable(writer_test writer_test.c)
target_link_libraries(writer_test PRIVATE rlx_core)
rlx_add_test(unit.writer COMMAND writer_test LABELS unit)
