/* Keeps rlx's threads out of a network's library while exit() runs that library's destructors. The
 * built-in networks call this on any thread, and it has no lock. */
#pragma once

#include <stdbool.h>

/* Call it when the library has been loaded. */
void rlx_exit_guard_start(void);

/* Returns false if another thread is in exit(). The caller then leaves the library alone.
 * rlx_exit_guard_leave() follows either way. */
bool rlx_exit_guard_enter(void);
void rlx_exit_guard_leave(void);
