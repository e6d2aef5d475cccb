# Where Doxygen is installed, it makes a manual page of each public call, header and struct.

find_package(Doxygen QUIET)
if(NOT DOXYGEN_FOUND)
  message(STATUS "  Doxygen:      no: there are no manual pages")
  return()
endif()

file(GLOB headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/rlx/*.h)
list(FILTER headers EXCLUDE REGEX "/mpi_net.h$")
set(filter ${CMAKE_CURRENT_LIST_DIR}/man_pages.awk)
set(DOXYGEN_INPUT_FILTER "awk -f '${filter}'")
foreach(name GENERATE_MAN OPTIMIZE_OUTPUT_FOR_C TYPEDEF_HIDES_STRUCT EXTRACT_ALL QUIET)
  set(DOXYGEN_${name} YES)
endforeach()
foreach(name GENERATE_HTML FULL_PATH_NAMES HAVE_DOT REPEAT_BRIEF SHOW_INCLUDE_FILES
             WARN_IF_INCOMPLETE_DOC)
  set(DOXYGEN_${name} NO)
endforeach()
set(DOXYGEN_EXCLUDE_SYMBOLS RLX_API RLX_*_H)
set(DOXYGEN_MAN_OUTPUT ${PROJECT_BINARY_DIR}/man)
doxygen_add_docs(man_pages ${headers} ALL USE_STAMP_FILE)
add_custom_command(OUTPUT ${PROJECT_BINARY_DIR}/man_pages.stamp APPEND DEPENDS ${filter})

install(DIRECTORY ${PROJECT_BINARY_DIR}/man/man3 TYPE MAN COMPONENT development
        FILES_MATCHING PATTERN "rlx*.3" PATTERN "*.h.3" EXCLUDE)
