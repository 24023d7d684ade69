// Runs a grid one block at a time, each CUDA thread on a fiber of its own.
//
// A warp runs as far as it can before the next one starts, and the order of warps and lanes turns
// round at every barrier and block, so that code which lacks a barrier reads poison or stale data.
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "launch.h"

namespace mirgen_emulator {

Position position;

namespace {

constexpr int MAX_THREADS = 1024;
constexpr Size STACK_BYTES = 640 << 10;  // a GPU thread has at most 512 KiB of local memory
constexpr Size GUARD_BYTES = 64 << 10;

enum class State { ready, at_exchange, at_barrier, exited };

struct Exchange {
  const char* operation;
  unsigned mask;
  const void* deposit;
  void* all;
  Size size;
};

struct Thread {
  uint3 index;
  State state;
  int barrier_line;
  Exchange exchange;
  Region stack;
  jmp_buf* next;  // `start` or `paused`
  jmp_buf start, paused;
};

Thread threads[MAX_THREADS];
int thread_count;
Thread* running;
const Launch* launch;
jmp_buf scheduler, failed;
char error[512];

void focus(Thread& thread) {
  running = &thread;
  position.thread = thread.index;
}

// swapcontext makes a system call at every switch, so ucontext only sets a fiber's stack up, and
// _longjmp does the switching. This frame never returns: `start` stays valid for every block.
void fiber_main() {
  if (_setjmp(running->start)) {
    launch->entry();
    running->state = State::exited;
  }
  _longjmp(scheduler, 1);
}

void create_fiber(Thread& thread) {
  constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* memory = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (memory == MAP_FAILED) fail("the host has no memory left for its stack");
  mprotect(memory, GUARD_BYTES, PROT_NONE);

  // Stacks that all ended on a page boundary would compete for the same few cache sets.
  Size size = STACK_BYTES - (&thread - threads) % 16 * 256;
  thread.stack = {uintptr_t(memory), uintptr_t(memory) + size, true};
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {memory, 0, size};
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

void resume(Thread& thread) {
  focus(thread);
  enter_thread(thread.stack);
  if (!_setjmp(scheduler)) _longjmp(*thread.next, 1);
}

void suspend(State state) {
  running->state = state;
  running->next = &running->paused;
  if (!_setjmp(running->paused)) _longjmp(scheduler, 1);
}

[[noreturn]] void fail_to_meet(Thread& waiter, const Thread& absent) {
  char places[2][96];
  const Thread* both[] = {&waiter, &absent};
  for (int i = 0; i < 2; ++i) {
    const Thread& thread = *both[i];
    if (thread.state == State::at_barrier) {
      snprintf(places[i], sizeof places[i], "waits at the __syncthreads on line %d",
               thread.barrier_line);
    } else if (thread.state == State::at_exchange) {
      snprintf(places[i], sizeof places[i], "waits at %s with mask 0x%08x",
               thread.exchange.operation, thread.exchange.mask);
    } else {
      strcpy(places[i], "has exited");
    }
  }
  focus(waiter);
  fail("%s, but thread (%u, %u, %u) %s", places[0], absent.index.x, absent.index.y, absent.index.z,
       places[1]);
}

struct Warp {
  Thread* lanes;
  int size;  // the last warp of a block may be short

  // A lane that `exchange` still waits for, or null.
  const Thread* find_absent(const Exchange& exchange) const {
    for (int lane = 0; lane < size; ++lane) {
      if (!(exchange.mask >> lane & 1)) continue;
      const Exchange& other = lanes[lane].exchange;
      if (lanes[lane].state != State::at_exchange || other.mask != exchange.mask ||
          other.size != exchange.size || strcmp(other.operation, exchange.operation)) {
        return &lanes[lane];
      }
    }
    return nullptr;
  }

  void complete(const Exchange& exchange) const {
    char all[WARP_SIZE * MAX_EXCHANGE_BYTES];
    memset(all, POISON, WARP_SIZE * exchange.size);
    for (int lane = 0; lane < size; ++lane) {
      if (!(exchange.mask >> lane & 1)) continue;
      memcpy(all + lane * exchange.size, lanes[lane].exchange.deposit, exchange.size);
    }
    for (int lane = 0; lane < size; ++lane) {
      if (!(exchange.mask >> lane & 1)) continue;
      memcpy(lanes[lane].exchange.all, all, WARP_SIZE * exchange.size);
      lanes[lane].state = State::ready;
    }
  }

  // Returns false when no lane waits at an exchange.
  bool complete_one_exchange() const {
    Thread* stuck = nullptr;
    for (Thread* thread = lanes; thread < lanes + size; ++thread) {
      if (thread->state != State::at_exchange) continue;
      if (!find_absent(thread->exchange)) {
        complete(thread->exchange);
        return true;
      }
      if (!stuck) stuck = thread;
    }
    if (stuck) fail_to_meet(*stuck, *find_absent(stuck->exchange));
    return false;
  }

  // Until every lane has exited or waits at a barrier.
  void run(bool backward) const {
    do {
      for (int step = 0; step < size; ++step) {
        Thread& thread = lanes[backward ? size - 1 - step : step];
        if (thread.state == State::ready) resume(thread);
      }
    } while (complete_one_exchange());
  }
};

// Returns false when every thread has exited.
bool complete_barrier() {
  Thread* const end = threads + thread_count;
  Thread* waiter = threads;
  while (waiter < end && waiter->state == State::exited) ++waiter;
  if (waiter == end) return false;
  for (Thread* thread = threads; thread < end; ++thread) {
    if (thread->state == State::exited || thread->barrier_line != waiter->barrier_line) {
      fail_to_meet(*waiter, *thread);
    }
  }
  for (Thread* thread = threads; thread < end; ++thread) thread->state = State::ready;
  return true;
}

void run_block(bool backward) {
  poison_shared_memory();
  for (Thread* thread = threads; thread < threads + thread_count; ++thread) {
    thread->state = State::ready;
    thread->next = &thread->start;
  }
  int warp_count = (thread_count + WARP_SIZE - 1) / WARP_SIZE;
  do {
    for (int step = 0; step < warp_count; ++step) {
      int first = (backward ? warp_count - 1 - step : step) * WARP_SIZE;
      int left = thread_count - first;
      Warp{threads + first, left < WARP_SIZE ? left : WARP_SIZE}.run(backward);
    }
    backward = !backward;
  } while (complete_barrier());
}

Size volume(uint3 size) { return Size(size.x) * size.y * size.z; }

uint3 unflatten(Size index, uint3 size) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y),
          unsigned(index / size.x / size.y)};
}

void run_grid() {
  position = {{}, {}, launch->block, launch->grid};
  map_memory(*launch);
  thread_count = volume(launch->block);
  for (int i = 0; i < thread_count; ++i) {
    threads[i].index = unflatten(i, launch->block);
    focus(threads[i]);
    if (!threads[i].stack.begin) create_fiber(threads[i]);
  }
  for (Size i = 0; i < volume(launch->grid); ++i) {
    position.block = unflatten(i, launch->grid);
    // A lone block starts backward, since it is most often thread 0 that the others depend on.
    run_block(i % 2 == 0);
  }
}

}  // namespace

void fail(const char* format, ...) {
  const uint3 &block = position.block, &thread = position.thread;
  int length = snprintf(error, sizeof error, "block (%u, %u, %u), thread (%u, %u, %u): ", block.x,
                        block.y, block.z, thread.x, thread.y, thread.z);
  va_list values;
  va_start(values, format);
  vsnprintf(error + length, sizeof error - length, format, values);
  va_end(values);
  _longjmp(failed, 1);
}

void read_parameter(int index, void* value, Size size) {
  memcpy(value, launch->parameters[index], size);
}

void wait_for_block(int line) {
  running->barrier_line = line;
  suspend(State::at_barrier);
}

void exchange_bytes(const char* operation, unsigned mask, const void* deposit, void* all,
                    Size size) {
  if (!(mask >> (running - threads) % WARP_SIZE & 1)) {
    fail("calls %s with mask 0x%08x, which leaves its own lane out", operation, mask);
  }
  running->exchange = {operation, mask, deposit, all, size};
  suspend(State::at_exchange);
}

// Returns what went wrong, or null. Not reentrant.
extern "C" __attribute__((visibility("default"))) const char* mirgen_launch(const Launch* request) {
  launch = request;
  error[0] = '\0';
  catch_signals();
  if (!_setjmp(failed)) run_grid();
  restore_signals();
  return error[0] ? error : nullptr;
}

}  // namespace mirgen_emulator
