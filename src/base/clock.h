#ifndef RLX_BASE_CLOCK_H
#define RLX_BASE_CLOCK_H

#include <time.h>

/* Seconds since some fixed moment. */
static inline double rlx_now(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

static inline struct timespec rlx_timespec(double seconds)
{
    const time_t whole = (time_t)seconds;
    const struct timespec t = {whole, (long)((seconds - (double)whole) * 1e9)};
    return t;
}

static inline void rlx_sleep(double seconds)
{
    const struct timespec t = rlx_timespec(seconds);
    nanosleep(&t, NULL);
}

#endif
