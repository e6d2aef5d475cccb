cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES C)

find_package(rlx 0.1 REQUIRED)
add_executable(consumer ../../../examples/all_reduce_host.c)
target_link_libraries(consumer PRIVATE rlx::rlx)
