rlx_add_gtest(api_test SOURCES collectives_test.cc groups_test.cc values_test.cc LIBRARIES rlx_test_support)
