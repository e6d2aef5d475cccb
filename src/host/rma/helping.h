/* Lets a thread that waits in any call, on any communicator, serve other ranks' one-sided calls.
 * They then wake no thread, which would have to take the waiting one's core.
 *
 * Only an agent that has just been busy is polled, so a wait costs no more where none is. A lock
 * guards the list of agents. A waiting thread only tries it, and then only tries theirs. */
#pragma once

#include "host/rma/agent.h"

void rlx_helping_add(rlx_agent *agent);

/* It accepts an agent that was never added. Afterwards no waiting thread uses it. */
void rlx_helping_remove(rlx_agent *agent);

/* For a poll that no call of this rank's has made, and in which something has moved. */
void rlx_helping_note_work(rlx_agent *agent);
