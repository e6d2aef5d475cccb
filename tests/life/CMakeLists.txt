rlx_add_gtest(life_test SOURCES init_test.cc processes_test.cc LIBRARIES rlx)
rlx_add_test(life COMMAND life_test)
