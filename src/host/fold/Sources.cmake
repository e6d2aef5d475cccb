# The CPU's vector loops. Only these files get -m flags; select.c checks the CPU before it uses one.

target_sources(rlx_core PRIVATE host/fold/float_mode.c host/fold/portable.c host/fold/select.c)

# -O2 in every build. With less, each loop keeps every type's code; -O3 only doubles their size.
set_property(SOURCE host/fold/portable.c PROPERTY COMPILE_OPTIONS -O2)

include(CheckSymbolExists)
check_symbol_exists(__x86_64__ "" RLX_TARGET_X86_64)
if(RLX_TARGET_X86_64)
  target_sources(rlx_core PRIVATE host/fold/avx2.c host/fold/avx512.c)
  set_property(SOURCE host/fold/avx2.c PROPERTY COMPILE_OPTIONS -O2 -mavx2 -mf16c)
  set_property(SOURCE host/fold/avx512.c PROPERTY COMPILE_OPTIONS
               -O2 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
