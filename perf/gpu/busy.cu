/* It keeps the arithmetic units full and leaves memory alone. */
#include "busy.h"

#include "device/kernel/target.cuh"

RLX_KERNEL(perf_busy, perf_busy_args, PERF_BUSY_THREADS)
{
    constexpr int chains = 8;
    float values[chains], sum = 0;
    for (int i = 0; i < chains; i++)
        values[i] = static_cast<float>(rlx::thread_index() + i);
    for (uint64_t round = 0; round < args.rounds; round++)
        for (float &value : values)
            value = value * 0.999F + 1;
    for (const float value : values)
        sum += value;
    if (sum < 0)
        rlx::global<float>(args.sink) = sum;
}
