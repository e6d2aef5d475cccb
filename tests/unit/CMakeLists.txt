rlx_add_gtest(unit_test SOURCES heap_shim.c unit_test.cc LIBRARIES rlx_core)
rlx_add_test(unit COMMAND unit_test LABELS unit)
