// Runs a kernel's grid on one core. If the threads of a block meet at barriers, they are fibers:
// each has a stack of its own, runs to the next barrier or its end, and hands over to the next.
#include <ucontext.h>

#include "threads.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

using Place = void* [5];  // for GCC's own jumps: swapcontext would make a system call each time

struct Fiber {
  alignas(64) char stack[32 * 1024];
  Place place;
  dim3 index;
  Stop stop;
} fibers[1024], *running, *last;

Place scheduler;
Stop released;    // the threads that wait here are getting their turns
bool warps_wait;  // whether any thread is at a WARP_BARRIER
Kernel kernel;
void** arguments;

// Resumes the first released thread from `fiber` on. After the last, the scheduler goes on.
__attribute__((noipa)) void hand_over(Fiber* fiber) {
  while (fiber < last && fiber->stop != released) fiber++;
  if (fiber >= last) __builtin_longjmp(scheduler, 1);
  running = fiber, threadIdx = fiber->index;
  __builtin_longjmp(fiber->place, 1);
}

void release(Stop stop) {
  released = stop, warps_wait = false;
  if (!__builtin_setjmp(scheduler)) hand_over(fibers);
}

bool any_waits() {
  for (Fiber* fiber = fibers; fiber < last; fiber++)
    if (fiber->stop != END) return true;
  return false;
}

void run_block_in_turns() {
  release(END);
  while (any_waits()) release(warps_wait ? WARP_BARRIER : BLOCK_BARRIER);
}

void run_block_downwards() {
  for (Fiber* fiber = last; fiber-- > fibers;) threadIdx = fiber->index, kernel(arguments);
}

void life_of_a_fiber() {
  while (true) {
    stop_at(END);
    kernel(arguments);
  }
}

void start(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
  makecontext(&context, life_of_a_fiber, 0);
  running = &fiber;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

__attribute__((constructor)) void start_all() {
  last = fibers;
  for (Fiber& fiber : fibers) start(fiber);
}

dim3 unravel(unsigned i, dim3 size) {
  return {i % size.x, i / size.x % size.y, i / size.x / size.y};
}

}  // namespace

extern "C" void stop_at(Stop stop) {
  running->stop = stop;
  warps_wait |= stop == WARP_BARRIER;
  if (!__builtin_setjmp(running->place)) hand_over(running + 1);
}

extern "C" void run_grid(Kernel to_run, void** its_arguments, bool has_barriers, unsigned gx,
                         unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz) {
  kernel = to_run, arguments = its_arguments;
  gridDim = {gx, gy, gz}, blockDim = {bx, by, bz};
  last = fibers + bx * by * bz;
  for (unsigned i = 0; i < bx * by * bz; i++) fibers[i].index = unravel(i, blockDim);
  for (unsigned i = 0; i < gx * gy * gz; i++) {
    blockIdx = unravel(i, gridDim);
    has_barriers ? run_block_in_turns() : run_block_downwards();
  }
}
