# The library's code is an archive first, so that unit tests can reach inside it.
add_library(rlx_core STATIC base/types.c)
target_include_directories(rlx_core PUBLIC . ${PROJECT_SOURCE_DIR}/include)
set_target_properties(rlx_core PROPERTIES C_VISIBILITY_PRESET hidden)
target_link_libraries(rlx_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS} m)
include(host/fold/Sources.cmake OPTIONAL)

add_library(rlx SHARED base/types.c)
add_library(rlx::rlx ALIAS rlx)
target_include_directories(rlx PRIVATE .)
target_include_directories(rlx PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(rlx PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
