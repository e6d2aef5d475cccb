target_sources(rlx_core PRIVATE
  transport/net/devices.c transport/net/tcp.c transport/net/tcp_handshake.c transport/net/tcp_stream.c)
if(RLX_HAVE_UCX)
  target_sources(rlx_core PRIVATE
    transport/net/ucx.c transport/net/ucx_context.c transport/net/ucx_library.c
    transport/net/ucx_peer.c transport/net/ucx_transfer.c)
  target_include_directories(rlx_core SYSTEM PRIVATE ${RLX_UCX_INCLUDE_DIR})
else()
  target_sources(rlx_core PRIVATE transport/net/no_ucx.c)
endif()
