cmake_minimum_required(VERSION 3.22)

file(STRINGS include/rlx/rlx.h version_lines REGEX "^#define RLX_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts "." version)
project(rlx VERSION ${version} LANGUAGES C
        DESCRIPTION "Collective communication on GPU and host memory")

include(cmake/Options.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(src)
add_subdirectory(compat/nccl)
if(RLX_BUILD_PROGRAMS)
  foreach(folder perf tools examples)
    add_subdirectory(${folder})
  endforeach()
endif()
if(RLX_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
include(cmake/Install.cmake)
