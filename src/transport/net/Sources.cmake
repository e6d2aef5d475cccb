target_sources(rlx_core PRIVATE
  transport/net/no_ucx.c transport/net/proof.c transport/net/tcp.c transport/net/tcp_handshake.c
  transport/net/tcp_stream.c)
