// What the parts of the runtime share. The structures mirror mirgen/emulator/kernel.py.
#pragma once
#include <stdint.h>

#include "runtime.h"

namespace mirgen_emulator {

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
};

// memory.cpp
void map_memory(const Launch& launch);
void poison_shared_memory();
void enter_thread(Region stack);

// signals.cpp
void catch_signals();
void restore_signals();

}  // namespace mirgen_emulator
