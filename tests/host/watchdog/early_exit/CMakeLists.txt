# Ranks that end while others are still in a call.
rlx_claim(sources *_test.c)
add_executable(early_exit_test job.c ${sources})
target_link_libraries(early_exit_test PRIVATE rlx Threads::Threads)

# A rank that does not destroy its communicator has not freed it, nor joined its threads.
set(env ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=report_thread_leaks=0:atexit_sleep_ms=0)
rlx_discover_tests(early_exit.shm COMMAND early_exit_test shm ENV ${env})
rlx_discover_tests(early_exit.tcp COMMAND early_exit_test tcp ENV ${env})
if(RLX_HAVE_UCX)
  rlx_discover_tests(early_exit.ucx COMMAND early_exit_test ucx
                     ENV ${env} UCX_NET_DEVICES=lo UCX_TLS=tcp,self)
endif()
if(RLX_HAVE_OFI)
  rlx_discover_tests(early_exit.ofi COMMAND early_exit_test ofi ENV ${env} LABELS long)
endif()
