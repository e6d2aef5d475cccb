/* Sizes a side's links to fit a rank's memory budget. With very many ranks or a very small budget,
 * the smallest slots still apply and the budget is exceeded. */
#ifndef RLX_ALGOS_GEOMETRY_H
#define RLX_ALGOS_GEOMETRY_H

#include "base/link.h"

rlx_geometry rlx_geometry_host(int nranks, size_t budget);
rlx_geometry rlx_geometry_device(int nranks, size_t budget, int channels);

#endif
