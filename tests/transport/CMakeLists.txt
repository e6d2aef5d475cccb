# The script builds the fuzzer, with clang. This target only lets the linter see it.
add_library(fuzz_objects OBJECT EXCLUDE_FROM_ALL fuzz.c fuzz_between_nodes.c)
target_link_libraries(fuzz_objects PRIVATE rlx_core)
rlx_add_test(transport.fuzz LABELS heavy long
             COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/fuzz.sh ${CMAKE_CURRENT_BINARY_DIR}/fuzz)

# Making communicators, through the public API. The manual gives users the name `life`.
rlx_claim(sources bootstrap/*_test.cc launch/*_test.cc)
rlx_add_gtest(init_test SOURCES ${sources} LIBRARIES rlx)
# The test for leaks reads malloc's figures, which count the blocks in glibc's caches as in use.
rlx_discover_tests(life COMMAND init_test
                   ENV GLIBC_TUNABLES=glibc.malloc.tcache_count=0:glibc.pthread.stack_cache_size=0)
