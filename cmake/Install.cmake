# What `cmake --install` puts in place. Every path in it is relative, so the tree can be moved.
# Each rule names a component, which Packages.cmake makes a .deb of.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

install(TARGETS rlx EXPORT rlx
        LIBRARY COMPONENT library NAMELINK_COMPONENT development
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/rlx TYPE INCLUDE COMPONENT development)

get_property(programs GLOBAL PROPERTY RLX_PROGRAMS)
if(programs)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  # The link path is where MPI was found, if that is not a system folder.
  set_target_properties(${programs} PROPERTIES
                        INSTALL_RPATH $ORIGIN/${bin_to_lib} INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS ${programs} COMPONENT tools)
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/rlx)
install(EXPORT rlx NAMESPACE rlx:: FILE rlxConfig.cmake DESTINATION ${package_dir}
        COMPONENT development)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/rlxConfigVersion.cmake
                                 COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/rlxConfigVersion.cmake DESTINATION ${package_dir}
        COMPONENT development)

file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/rlx.pc.in ${PROJECT_BINARY_DIR}/rlx.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/rlx.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
        COMPONENT development)

if(PROJECT_IS_TOP_LEVEL)
  # A tarball has no other place to name the optional dependencies.
  install(FILES README.md CHANGELOG.md TYPE DOC COMPONENT development)
  install(DIRECTORY docs TYPE DOC COMPONENT development)
  include(${CMAKE_CURRENT_LIST_DIR}/ManPages.cmake)
  include(${CMAKE_CURRENT_LIST_DIR}/Packages.cmake)
endif()
