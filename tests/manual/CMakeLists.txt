if(RLX_SANITIZE) # the manual's own commands cannot load a sanitized library
  rlx_claim(left_out test_blocks.py test_concepts.py test_text.py)
endif()
if(NOT RLX_BUILD_PROGRAMS)
  return()
endif()

# example(<program> <what it prints, as a regular expression> [<option of rlx_add_test>...])
function(example program output)
  rlx_add_test(example.${program} COMMAND ${program} ${ARGN})
  set_tests_properties(example.${program} PROPERTIES PASS_REGULAR_EXPRESSION "^${output}$")
endfunction()

example(all_reduce_host "(rank [0-3]: 1 . 2 . 3 . 4 = 10\n)+")
example(histogram "10 of 63 bytes are the letter e\n")
if(TARGET survive)
  string(REPEAT "rank [013]: 1 . 2 . 4 = 7\n" 3 output)
  example(survive ${output} TIMEOUT 60 ENV RLX_DEBUG=none)
endif()
if(TARGET cuda_example)
  # Unlike rlx_add_test(), this takes the example's "there is no GPU" for a failure.
  add_test(NAME example.all_reduce_cuda COMMAND ${PROJECT_BINARY_DIR}/examples/all_reduce_cuda)
  set_tests_properties(example.all_reduce_cuda PROPERTIES TIMEOUT 120 LABELS no-tsan
    ENVIRONMENT "${RLX_TEST_ENV};LD_LIBRARY_PATH=$<TARGET_FILE_DIR:simgpu>;SIMGPU_DEVICES=4")
endif()
