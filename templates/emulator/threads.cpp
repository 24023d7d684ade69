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

#include <deque>

#include "launch.h"

namespace mirgen_emulator {

Position position;

namespace {

constexpr int NAMED_BARRIERS = 16;
constexpr Size STACK_BYTES = 640 << 10;  // a GPU thread has at most 512 KiB of local memory
constexpr Size GUARD_BYTES = 64 << 10;

enum class State { ready, at_exchange, at_barrier, at_cluster, at_team, at_phase, exited };

struct Exchange {
  const char* operation;
  unsigned mask;
  const void* deposit;
  void* all;
  Size size;
  WarpAction act;  // if set, it takes the place of filling `all`
};

struct Thread {
  uint3 index;
  State state;
  bool has_waited;
  int barrier_line;
  int team;
  const void* mbarrier;
  unsigned parity;
  Exchange exchange;
  Region stack;
  jmp_buf* next;  // `start` or `paused`
  jmp_buf start, paused;
};

Thread threads[MAX_THREADS];
int thread_count;
Thread* running;
const Launch* launch;
jmp_buf scheduler, failed, postponing;
std::deque<Size> postponed;
char error[2048];
struct { int expected, arrived; } teams[NAMED_BARRIERS];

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

struct Description { char text[192]; };

Description describe(const Thread& thread) {
  Description result{"has exited"};
  auto& text = result.text;
  if (thread.state == State::at_barrier) {
    snprintf(text, sizeof text, "waits at the __syncthreads on line %d", thread.barrier_line);
  } else if (thread.state == State::at_cluster) {
    snprintf(text, sizeof text, "waits for its cluster on line %d", thread.barrier_line);
  } else if (thread.state == State::at_exchange) {
    snprintf(text, sizeof text, "waits at %s with mask 0x%08x", thread.exchange.operation,
             thread.exchange.mask);
  } else if (thread.state == State::at_team) {
    snprintf(text, sizeof text, "waits on line %d at barrier %d, which has %d of %d threads",
             thread.barrier_line, thread.team, teams[thread.team].arrived,
             teams[thread.team].expected);
  } else if (thread.state == State::at_phase) {
    int length = snprintf(text, sizeof text, "waits on line %d for parity %u of ",
                          thread.barrier_line, thread.parity);
    describe_mbarrier(thread.mbarrier, text + length, sizeof text - length);
  }
  return result;
}

[[noreturn]] void fail_to_meet(Thread& waiter, const Thread& absent) {
  focus(waiter);
  fail("%s, but thread (%u, %u, %u) %s", describe(waiter).text, absent.index.x, absent.index.y,
       absent.index.z, describe(absent).text);
}

[[noreturn]] void fail_in_deadlock(Thread& waiter) {
  char text[sizeof error];
  Size length = 0;
  for (int first = 0, end; first < thread_count && length < sizeof text; first = end) {
    const Description shared = describe(threads[first]);
    end = first + 1;
    while (end < thread_count && !strcmp(describe(threads[end]).text, shared.text)) ++end;
    length += snprintf(text + length, sizeof text - length, "\n  each of threads %d to %d %s",
                       first, end - 1, shared.text);
  }
  focus(waiter);
  fail("deadlock:%s", text);
}

// Whether it can go on while the rest of its warp waits.
bool may_go_on(const Thread& thread) {
  return thread.state == State::ready || thread.state == State::at_team ||
         thread.state == State::at_phase;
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
          other.size != exchange.size ||
          (other.operation != exchange.operation && strcmp(other.operation, exchange.operation))) {
        return &lanes[lane];
      }
    }
    return nullptr;
  }

  void act(WarpAction action) const {
    const void* operands[WARP_SIZE];
    for (int lane = 0; lane < WARP_SIZE; ++lane) {
      operands[lane] = lanes[lane].exchange.deposit;
      lanes[lane].state = State::ready;
    }
    action(operands);
  }

  void complete(const Exchange& exchange) const {
    if (exchange.act) return act(exchange.act);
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

  // Returns false when no exchange is ready.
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
    if (!stuck) return false;
    for (Thread* thread = lanes; thread < lanes + size; ++thread) {
      if (may_go_on(*thread)) return false;
    }
    fail_to_meet(*stuck, *find_absent(stuck->exchange));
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

// Returns false when every thread has exited or waits for its whole block or cluster.
bool wake_waiters() {
  bool any_ready = false;
  Thread* waiter = nullptr;
  for (Thread* thread = threads; thread < threads + thread_count; ++thread) {
    if (thread->state == State::at_phase) {
      focus(*thread);
      if (poll_phase(thread->mbarrier, thread->parity)) thread->state = State::ready;
    }
    any_ready |= thread->state == State::ready;
    if (!waiter && may_go_on(*thread)) waiter = thread;
  }
  if (waiter && !any_ready) fail_in_deadlock(*waiter);
  return any_ready;
}

// Returns false when every thread has exited.
bool complete_barrier() {
  Thread* const end = threads + thread_count;
  Thread* waiter = threads;
  while (waiter < end && waiter->state == State::exited) ++waiter;
  if (waiter == end) return false;
  const State barrier = waiter->state;
  for (Thread* thread = threads; thread < end; ++thread) {
    // A cluster's barrier does without the threads that have exited.
    if (thread->state == State::exited && barrier == State::at_cluster) continue;
    if (thread->state != barrier || thread->barrier_line != waiter->barrier_line) {
      fail_to_meet(*waiter, *thread);
    }
  }
  if (barrier == State::at_cluster) meet_cluster();
  for (Thread* thread = threads; thread < end; ++thread) {
    if (thread->state == barrier) thread->state = State::ready;
  }
  return true;
}

void run_block(bool backward) {
  poison_shared_memory();
  forget_copies(thread_count);
  forget_products(thread_count);
  memset(teams, 0, sizeof teams);
  for (Thread* thread = threads; thread < threads + thread_count; ++thread) {
    thread->state = State::ready;
    thread->has_waited = false;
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
  } while (wake_waiters() || complete_barrier());
}

Size volume(uint3 size) { return Size(size.x) * size.y * size.z; }

uint3 unflatten(Size index, uint3 size) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y),
          unsigned(index / size.x / size.y)};
}

// Returns false if the block must start again later.
bool try_block(Size index) {
  position.block = unflatten(index, launch->grid);
  if (_setjmp(postponing)) return false;
  // A lone block starts backward, since it is most often thread 0 that the others depend on.
  run_block(index % 2 == 0);
  return true;
}

void run_grid() {
  position = {{}, {}, launch->block, launch->grid};
  map_memory(*launch);
  forget_messages();
  thread_count = volume(launch->block);
  for (int i = 0; i < thread_count; ++i) {
    threads[i].index = unflatten(i, launch->block);
    focus(threads[i]);
    if (!threads[i].stack.begin) create_fiber(threads[i]);
  }
  forget_parts();
  postponed.clear();
  for (Size i = 0; i < volume(launch->grid); ++i) {
    if (!try_block(i)) postponed.push_back(i);
  }
  for (Size fruitless = 0; !postponed.empty(); postponed.pop_front()) {
    const Size known = known_parts();
    const bool finished = try_block(postponed.front());
    fruitless = finished || known_parts() > known ? 0 : fruitless + 1;
    if (fruitless > postponed.size()) fail("waits for a block of its cluster that never sends");
    if (!finished) postponed.push_back(postponed.front());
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

void postpone_block() { _longjmp(postponing, 1); }

void read_parameter(int index, void* value, Size size) {
  memcpy(value, launch->parameters[index], size);
}

void wait_for_grid_before() { running->has_waited = true; }

bool has_waited() { return running->has_waited; }

void wait_for_block(int line) {
  running->barrier_line = line;
  suspend(State::at_barrier);
}

void wait_for_cluster(int line) {
  running->barrier_line = line;
  suspend(State::at_cluster);
}

int running_thread() { return running - threads; }

void wait_for_team(int id, int count, int line, bool stays) {
  if (id < 1 || id >= NAMED_BARRIERS) fail("names barrier %d, which is not from 1 to 15", id);
  check_multiple("a barrier's count of threads", count, WARP_SIZE);
  auto& team = teams[id];
  if (team.arrived && team.expected != count) {
    fail("expects %d threads at barrier %d, where others expect %d", count, id, team.expected);
  }
  team.expected = count;
  running->team = id;
  running->barrier_line = line;
  if (++team.arrived != count) return suspend(stays ? State::at_team : State::ready);
  team.arrived = 0;
  for (Thread* thread = threads; thread < threads + thread_count; ++thread) {
    if (thread->state == State::at_team && thread->team == id) thread->state = State::ready;
  }
  suspend(State::ready);
}

void yield_until_phase_ends(const void* barrier, unsigned parity, int line) {
  running->mbarrier = barrier;
  running->parity = parity;
  running->barrier_line = line;
  suspend(State::at_phase);
}

void act_as_warp(const char* operation, const void* operands, WarpAction act) {
  if ((running_thread() | (WARP_SIZE - 1)) >= thread_count) {
    fail("calls %s in a warp of fewer than 32 threads", operation);
  }
  running->exchange = {operation, ~0u, operands, nullptr, 0, act};
  suspend(State::at_exchange);
}

void exchange_bytes(const char* operation, unsigned mask, const void* deposit, void* all,
                    Size size) {
  if (!(mask >> (running - threads) % WARP_SIZE & 1)) {
    fail("calls %s with mask 0x%08x, which leaves its own lane out", operation, mask);
  }
  running->exchange = {operation, mask, deposit, all, size, nullptr};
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
