/* Put, get, signals and atomics on memory that this rank has not mapped: as records (access.c), or
 * as the network's own put and get where it has them (native.c). host/api/ starts them, and the RMA
 * agent serves them, under the agent's lock. */
#pragma once

#include "host/rma/agent.h"
#include "host/rma/atomics.h"

/* These take the lock. With `blocking` they return once the caller's memory is free, or filled,
 * and a signal once it would arrive even if this process ended. */
rlxResult_t rlx_access_put(rlx_agent *agent, rlx_sym_address to, const void *from, size_t bytes,
                           bool blocking);
rlxResult_t rlx_access_get(rlx_agent *agent, rlx_sym_address from, void *to, size_t bytes,
                           bool blocking);
rlxResult_t rlx_access_atomic(rlx_agent *agent, rlx_sym_address at, const rlx_atomic *atomic,
                              void *old, bool blocking);
rlxResult_t rlx_access_put_signal(rlx_agent *agent, rlx_sym_address to, const void *from,
                                  size_t bytes, rlx_sym_address signal, uint64_t value,
                                  bool blocking);

/* For the agent's thread, without the lock: carries out a transfer that a stream has asked for.
 * Returns whether there was one. */
bool rlx_access_relay(rlx_agent *agent);

/* The RMA agent's readers, for requests and for their replies. */
rlxResult_t rlx_access_serve(rlx_agent *agent, int peer, rlx_record record, const void *payload);
rlxResult_t rlx_access_collect(rlx_agent *agent, int peer, rlx_record record, const void *payload);

/* Where the payload of a direct put or reply belongs, or NULL. */
void *rlx_access_place(rlx_agent *agent, int peer, rlx_record record);

/* Call just after writing a request, as replies come in the same order. */
rlxResult_t rlx_access_expect_reply(rlx_agent *agent, int peer, rlx_fetch fetch);

/* Collective: lets the network reach this rank's part of a new segment of the host's heap. */
rlxResult_t rlx_native_expose(rlx_agent *agent, size_t index, uint64_t base, uint64_t bytes);
void rlx_native_close(rlx_agent *agent);

/* Takes the lock, and registers those segments of the local heap that the network does not have. */
rlxResult_t rlx_native_register_local(rlx_agent *agent);

/* The rest need the lock. Each raises `*unfinished`, which falls when the network is done. */
bool rlx_native_reaches(const rlx_agent *agent, rlx_sym_address address);
rlxResult_t rlx_native_move(rlx_agent *agent, rlx_net_kind kind, rlx_sym_address address,
                            void *local, size_t bytes, unsigned *unfinished);
rlxResult_t rlx_native_flush(rlx_agent *agent, int peer, unsigned *unfinished);
