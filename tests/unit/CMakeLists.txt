rlx_add_gtest(unit_test SOURCES heap_shim.c unit_test.cc LIBRARIES rlx_core)
rlx_add_test(unit COMMAND unit_test LABELS unit)

foreach(name growth routine writer)
  add_executable(${name}_test ${name}_test.c)
  target_link_libraries(${name}_test PRIVATE rlx_core)
  rlx_add_test(unit.${name} COMMAND ${name}_test LABELS unit)
endforeach()
if(TARGET simgpu)
  target_link_libraries(growth_test PRIVATE -Wl,--no-as-needed simgpu) # for rlxGetDeviceInfo
endif()
