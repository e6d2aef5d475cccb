/* A stack and its saved registers, switched by hand and announced to the sanitizers. */
#ifndef RLX_SIMGPU_FIBER_H
#define RLX_SIMGPU_FIBER_H

#include "sanitizer.h"

#include <cstddef>

#if !defined(__x86_64__) && !defined(SIMGPU_UCONTEXT)
#define SIMGPU_UCONTEXT
#endif
#ifdef SIMGPU_UCONTEXT
#include <ucontext.h>
#endif

namespace simgpu {

class Fiber : Immovable {
public:
    /* Stands for the calling thread. */
    Fiber();
    /* Runs `function`, which never returns, on the given stack when first switched to. */
    Fiber(void (*function)(), char *stack_base, size_t bytes, const char *name);
    ~Fiber();

    /* Suspends this fiber, which must be the running one. */
    void switch_to(Fiber &next);

private:
    static void start();

#ifdef SIMGPU_UCONTEXT
    ucontext_t context{};
#else
    void *stack_pointer = nullptr;
#endif
    void (*entry)() = nullptr;
    void *stack = nullptr;
    size_t stack_bytes = 0;
    void *identity;
};

} // namespace simgpu

#endif
