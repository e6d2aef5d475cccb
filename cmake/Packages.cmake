# What `cpack` makes: a tarball of the whole installed tree, and a .deb for each component of it.

set(CPACK_GENERATOR TGZ)
find_program(RLX_DPKG_SHLIBDEPS dpkg-shlibdeps)
if(RLX_DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()

# A .deb must have this field.
set(CPACK_PACKAGE_CONTACT "unspecified" CACHE STRING "Who maintains the packages: Name <address>")
set(CPACK_PACKAGE_FILE_NAME rlx-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/packages)
set(CPACK_VERBATIM_VARIABLES ON)
foreach(generator TBZ2 TGZ TXZ TZ)
  set(CPACK_SOURCE_${generator} OFF) # `git archive` does that
endforeach()

set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS_PRIVATE_DIRS ${PROJECT_BINARY_DIR}/lib)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
    OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

set(library_package librlx${PROJECT_VERSION_MAJOR})
macro(rlx_deb component name section description)
  set(CPACK_DEBIAN_${component}_PACKAGE_NAME ${name})
  set(CPACK_DEBIAN_${component}_PACKAGE_SECTION ${section})
  set(CPACK_DEBIAN_${component}_DESCRIPTION ${description})
  if(NOT ${name} STREQUAL library_package)
    set(CPACK_DEBIAN_${component}_PACKAGE_DEPENDS "${library_package} (= ${PROJECT_VERSION})")
  endif()
endmacro()
rlx_deb(LIBRARY ${library_package} libs "The shared library.")
rlx_deb(DEVELOPMENT librlx-dev libdevel "Headers, the manual, and files for CMake and pkg-config.")
rlx_deb(TOOLS rlx-tools utils "The benchmarks and the rlx-* programs.")
rlx_deb(NCCL librlx-nccl libs "A libnccl.so.2 that runs on rlx, outside the loader's path.")

# CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS would also declare the drop-in a provider of libnccl.so.2.
set(control ${PROJECT_BINARY_DIR}/debian)
file(WRITE ${control}/shlibs
     "librlx ${PROJECT_VERSION_MAJOR} ${library_package} (>= ${PROJECT_VERSION})\n")
file(WRITE ${control}/triggers "activate-noawait ldconfig\n")
set(CPACK_DEBIAN_LIBRARY_PACKAGE_CONTROL_EXTRA ${control}/shlibs ${control}/triggers)
# These are loaded at run time if they are there, so dpkg-shlibdeps does not see them.
set(CPACK_DEBIAN_LIBRARY_PACKAGE_RECOMMENDS "libssl3 | libssl1.1")
if(RLX_HAVE_HWLOC)
  string(APPEND CPACK_DEBIAN_LIBRARY_PACKAGE_RECOMMENDS ", libhwloc15")
endif()
set(CPACK_DEBIAN_LIBRARY_PACKAGE_SUGGESTS "libpmix2, libpmi0, libpmi2-0")
if(RLX_HAVE_CUDA) # Debian's packages of NVIDIA's driver provide these names
  string(APPEND CPACK_DEBIAN_LIBRARY_PACKAGE_SUGGESTS ", libcuda.so.1, libnvidia-ml.so.1")
endif()
if(RLX_HAVE_UCX)
  string(APPEND CPACK_DEBIAN_LIBRARY_PACKAGE_SUGGESTS ", libucx0 (>= 1.13)")
endif()
if(RLX_HAVE_OFI)
  string(APPEND CPACK_DEBIAN_LIBRARY_PACKAGE_SUGGESTS ", libfabric1 (>= 1.11)")
endif()

include(CPack)
