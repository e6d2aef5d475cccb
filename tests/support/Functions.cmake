# The functions with which the folders build their programs and hand them to CTest.

# For a target of C++ that tests the library. Its headers take most of the time to compile, and
# undefined behaviour is looked for in the library, not here.
function(rlx_test_code target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${RLX_UNITY_TESTS} UNITY_BUILD_BATCH_SIZE 0)
  if(RLX_UNITY_TESTS) # GCC takes the included files for headers
    target_compile_options(${target} PRIVATE
                           $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
  endif()
  if(RLX_SANITIZE MATCHES undefined)
    target_compile_options(${target} PRIVATE -fno-sanitize=undefined)
  endif()
endfunction()

# rlx_claim(<variable> <glob>...) finds test files that no folder has claimed yet. The caller builds
# and registers them, or leaves them out of this build. rlx_add_unclaimed() takes all the others.
function(rlx_claim variable)
  file(GLOB files CONFIGURE_DEPENDS ${ARGN})
  get_property(claimed GLOBAL PROPERTY RLX_CLAIMED)
  list(REMOVE_ITEM files "" ${claimed})
  set_property(GLOBAL APPEND PROPERTY RLX_CLAIMED ${files})
  set(${variable} ${files} PARENT_SCOPE)
endfunction()

# Sets `variable` to "folder.file", such as bootstrap.join for transport/bootstrap/join_test.c.
function(rlx_test_name variable file)
  string(REGEX MATCH "([^/]+)/(test_)?([^/.]+)\\.[a-z]+$" name ${file})
  set(folder ${CMAKE_MATCH_1})
  string(REGEX REPLACE "_test$" "" stem ${CMAKE_MATCH_3})
  set(name ${folder} ${stem})
  list(REMOVE_DUPLICATES name)
  list(JOIN name . name)
  set(${variable} ${name} PARENT_SCOPE)
endfunction()

# rlx_add_c_program(<name> <source>...) builds a program of runner.h's tests.
function(rlx_add_c_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE rlx_test_main)
endfunction()

# rlx_add_gtest(<name> SOURCES <file>... [LIBRARIES <target>...]) builds a GoogleTest program.
# Tests compile slowly and run briefly, so they are hardly optimised.
function(rlx_add_gtest name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_compile_options(${name} PRIVATE -Og)
  rlx_test_code(${name})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} rlx_gtest_main)
endfunction()

# Reads the arguments that rlx_add_test() and rlx_discover_tests() share. The target tests-for-tsan
# builds the programs that say TSAN, and tests-for-gpu-* those that have tests with that label.
macro(rlx_read_test_options)
  if(NOT arg_TIMEOUT)
    set(arg_TIMEOUT 240)
  endif()
  list(PREPEND arg_ENV ${RLX_TEST_ENV})
  list(GET arg_COMMAND 0 program)
  if(arg_TSAN)
    add_dependencies(tests-for-tsan ${program})
  else()
    list(APPEND arg_LABELS no-tsan)
  endif()
  foreach(label ${RLX_GPU_LABELS})
    if(label IN_LIST arg_LABELS OR label IN_LIST arg_MAY_HAVE)
      add_dependencies(tests-for-${label} ${program})
    endif()
  endforeach()
endmacro()

# rlx_add_test(<name> COMMAND <word>... [LABELS <label>...] [ENV <NAME=value>...] [TIMEOUT <s>]
#              [TSAN]) adds a command as one test.
# Exit status 77 means that hardware, a privilege or an optional dependency is absent.
function(rlx_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg TSAN TIMEOUT "COMMAND;LABELS;ENV")
  rlx_read_test_options()
  add_test(NAME ${name} COMMAND ${arg_COMMAND})
  set_tests_properties(${name} PROPERTIES TIMEOUT ${arg_TIMEOUT} SKIP_RETURN_CODE 77
                       LABELS "${arg_LABELS}" ENVIRONMENT "${arg_ENV}")
  if(heavy IN_LIST arg_LABELS) # these start first, so that no core is idle at the end
    set_tests_properties(${name} PROPERTIES COST 100)
  endif()
endfunction()

# rlx_discover_tests(<prefix> COMMAND <target> [<word>...] [LAUNCHER <word>...] [MAY_HAVE <label>...]
#                    [<option of rlx_add_test>...]) adds each test that the program lists.
# MAY_HAVE names the gpu-* labels that only some of them have.
function(rlx_discover_tests prefix)
  cmake_parse_arguments(PARSE_ARGV 1 arg TSAN TIMEOUT "COMMAND;LAUNCHER;LABELS;MAY_HAVE;ENV")
  rlx_read_test_options()
  list(TRANSFORM arg_COMMAND REPLACE .+ "$<TARGET_FILE:${program}>" AT 0)
  list(PREPEND arg_COMMAND ${CMAKE_CROSSCOMPILING_EMULATOR})
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${program}.${prefix}.cmake)
  file(GENERATE OUTPUT ${script} CONTENT
       "include([=[${CMAKE_CURRENT_FUNCTION_LIST_DIR}/Discover.cmake]=])
rlx_discover(${prefix} [=[${arg_LAUNCHER}]=] [=[${arg_COMMAND}]=] [=[${arg_LABELS}]=]
             [=[${arg_MAY_HAVE}]=] [=[${arg_ENV}]=] ${arg_TIMEOUT})\n")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${script})
endfunction()

# rlx_add_python_test(<file> [NAME <name>] [LAUNCHER <word>...] [ARGS <word>...]
#                     [<option of rlx_add_test>...])
# A line "# Labels: heavy" in the file gives it labels.
function(rlx_add_python_test file)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "NAME;TIMEOUT" "LAUNCHER;ARGS;LABELS;ENV")
  if(NOT Python3_FOUND)
    return()
  endif()
  if(NOT arg_NAME)
    rlx_test_name(arg_NAME ${file})
  endif()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(STRINGS ${file} labels REGEX "^# Labels: ")
  string(REGEX REPLACE "^# Labels: " "" labels "${labels}")
  separate_arguments(labels)
  list(TRANSFORM arg_TIMEOUT PREPEND "TIMEOUT;")
  rlx_add_test(${arg_NAME} COMMAND ${arg_LAUNCHER} ${Python3_EXECUTABLE} -B ${file} ${arg_ARGS}
               LABELS ${labels} ${arg_LABELS} ENV ${RLX_PYTHON_TEST_ENV} ${arg_ENV} ${arg_TIMEOUT})
endfunction()

# rlx_add_c_test(<file> [<option of rlx_discover_tests>...]) builds one file against the library's
# objects, as the target that has its name. A file without any TEST is one test.
function(rlx_add_c_test file)
  rlx_test_name(name ${file})
  cmake_path(GET file STEM target)
  if(TARGET ${target})
    string(REPLACE . _ target ${name}_test)
  endif()
  rlx_add_c_program(${target} ${file})
  target_link_libraries(${target} PRIVATE rlx_checker)
  rlx_put_beside(${target} ${file})
  file(STRINGS ${file} tests REGEX "^TEST\\(")
  if(tests)
    rlx_discover_tests(${name} COMMAND ${target} ${ARGN})
  else()
    rlx_add_test(${name} COMMAND ${target} ${ARGN})
  endif()
endfunction()

# Makes the program's folder in the build mirror that of its source file.
function(rlx_put_beside target file)
  cmake_path(GET file PARENT_PATH folder)
  cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
endfunction()

# What a test file in `folder` gets if no CMakeLists.txt has claimed it.
function(rlx_add_unclaimed folder)
  rlx_claim(files ${folder}/*_test.c)
  foreach(file ${files})
    rlx_add_c_test(${file})
  endforeach()

  rlx_claim(files ${folder}/*_test.cc)
  if(files)
    cmake_path(GET folder FILENAME name)
    rlx_add_gtest(${name}_gtest SOURCES ${files} LIBRARIES rlx_checker)
    rlx_put_beside(${name}_gtest ${folder}/.)
    rlx_discover_tests(${name} COMMAND ${name}_gtest)
  endif()

  rlx_claim(files ${folder}/test_*.py)
  if(RLX_BUILD_PROGRAMS)
    foreach(file ${files})
      rlx_add_python_test(${file})
    endforeach()
  endif()
endfunction()
