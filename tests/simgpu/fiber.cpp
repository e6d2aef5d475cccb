#include "fiber.h"

#include <pthread.h>

#ifdef SIMGPU_ASAN
#include <sanitizer/common_interface_defs.h>
#endif

#ifndef SIMGPU_UCONTEXT
/* swapcontext makes a system call for the signal mask, which costs a hundred times this. Kernels
 * never change the floating-point modes, so only the callee-saved registers need keeping. */
extern "C" void simgpu_swap_stacks(void **save, void *load);
asm(R"(
    .pushsection .text
    .globl simgpu_swap_stacks
    .hidden simgpu_swap_stacks
    .type simgpu_swap_stacks, @function
simgpu_swap_stacks:
    .irp register, rbp, rbx, r12, r13, r14, r15
    push %\register
    .endr
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    .irp register, r15, r14, r13, r12, rbx, rbp
    pop %\register
    .endr
    ret
    .size simgpu_swap_stacks, . - simgpu_swap_stacks
    .popsection
)");
#endif

namespace simgpu {
namespace {

/* The target of the latest switch. Only the engine's thread switches. */
Fiber *entered;

#ifdef SIMGPU_ASAN
void asan_leave(void **frames, void *stack, size_t bytes)
{
    __sanitizer_start_switch_fiber(frames, stack, bytes);
}
void asan_arrive(void *frames) { __sanitizer_finish_switch_fiber(frames, nullptr, nullptr); }
#else
void asan_leave(void **, void *, size_t) {}
void asan_arrive(void *) {}
#endif

} // namespace

Fiber::Fiber() : identity(tsan::current())
{
    pthread_attr_t attributes;
    pthread_getattr_np(pthread_self(), &attributes);
    pthread_attr_getstack(&attributes, &stack, &stack_bytes);
    pthread_attr_destroy(&attributes);
}

Fiber::Fiber(void (*function)(), char *stack_base, size_t bytes, const char *name)
    : entry(function), stack(stack_base), stack_bytes(bytes), identity(tsan::create(name))
{
#ifdef SIMGPU_UCONTEXT
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = stack_bytes;
    makecontext(&context, start, 0);
#else
    /* Six registers, the address that the swap returns to, and a null one to end backtraces. */
    void **frame = reinterpret_cast<void **>(stack_base + bytes) - 8;
    frame[6] = reinterpret_cast<void *>(start);
    stack_pointer = frame;
#endif
}

Fiber::~Fiber()
{
    if (entry)
        tsan::destroy(identity);
}

void Fiber::start()
{
    asan_arrive(nullptr);
    entered->entry();
}

void Fiber::switch_to(Fiber &next)
{
    void *frames = nullptr;
    entered = &next;
    asan_leave(&frames, next.stack, next.stack_bytes);
    tsan::become(next.identity);
#ifdef SIMGPU_UCONTEXT
    swapcontext(&context, &next.context);
#else
    simgpu_swap_stacks(&stack_pointer, next.stack_pointer);
#endif
    asan_arrive(frames);
}

} // namespace simgpu
