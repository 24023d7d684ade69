// What the parts of the runtime share. The structures mirror mirgen/backends/emulator/kernel.py.
#pragma once
#include <stdint.h>

#include "runtime.h"

namespace mirgen_emulator {

constexpr int MAX_THREADS = 1024;
constexpr int POISON = 0xFF;  // NaN in every float type that has one, and -1 as an integer

struct Region {
  uintptr_t begin, end;
  bool writable;

  bool holds(uintptr_t address, Size size) const {
    return begin <= address && address <= end && size <= end - address;
  }
};

struct Launch {
  void (*entry)();
  uint3 grid, block;
  Size shared_bytes;
  void** parameters;
  const Region* arrays;
  Size array_count;
  // Set for each array that a thread touches before it has waited for the kernel before.
  bool* touched_early;
};

// Swizzling XORs the index of a 16-byte piece with that of its 128 bytes of shared memory.
inline unsigned swizzle(unsigned offset, unsigned span) {
  return offset ^ (offset / 128 % (span / 16)) * 16;
}

// threads.cpp
int running_thread();
bool has_waited();
void yield_until_phase_ends(const void* barrier, unsigned parity, int line);
// Once the whole warp has arrived, calls `act` a single time, with every lane's `operands`.
using WarpAction = void (*)(const void* const* operands);
void act_as_warp(const char* operation, const void* operands, WarpAction act);

// Gives up on the running block, to run it again from its start after the others.
[[noreturn]] void postpone_block();

// clusters.cpp
void forget_parts();
Size known_parts();

// copies.cpp
void forget_copies(int thread_count);
void forget_messages();
void meet_cluster();
bool poll_phase(const void* barrier, unsigned parity);
void describe_mbarrier(const void* barrier, char* text, Size size);

// products.cpp
void forget_products(int thread_count);

// memory.cpp
void map_memory(const Launch& launch);
void poison_shared_memory();
void enter_thread(Region stack);
void check_access(const void* pointer, Size size, bool write);
void check_multiple(const char* what, uintptr_t value, unsigned factor);
// The inverse of shared_offset. All `size` bytes must exist.
unsigned char* shared_pointer(unsigned offset, Size size);

// signals.cpp
void catch_signals();
void restore_signals();

}  // namespace mirgen_emulator
