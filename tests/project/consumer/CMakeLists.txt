# Another project that uses rlx. The tests copy it elsewhere, with examples/all_reduce_host.c.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES C)

if(REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(rlx GIT_REPOSITORY ${REPOSITORY} GIT_TAG main)
  FetchContent_MakeAvailable(rlx)
else()
  find_package(rlx 0.1 REQUIRED)
endif()

add_executable(consumer all_reduce_host.c)
target_link_libraries(consumer PRIVATE rlx::rlx)
