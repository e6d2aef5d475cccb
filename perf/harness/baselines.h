/* Two all-reduces of floats that use no library, for --compare bare and --compare pipes. The bare
 * loop shows the most that two cores can do. Pipes show what the scheduler allows where it is short
 * of cores. Their results are not checked. */
#pragma once

#include "options.h"

/* Ends the program if the options do not suit their rival. Call it before any rank starts. */
void perf_baseline_open(const perf_options *o, const perf_collective *collective);

/* All ranks call this together, for each of the bare loop's calls that they make ready. */
void perf_bare_prepare(perf_call *call);

int perf_bare_all_reduce(const perf_call *call);
int perf_pipes_all_reduce(const perf_call *call);
