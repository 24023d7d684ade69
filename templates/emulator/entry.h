// Calls a kernel with the launch's parameters, whose types its signature gives.
#pragma once
#include "runtime.h"

namespace mirgen_emulator {

template <class T> T parameter(int index) {
  T value;
  read_parameter(index, &value, sizeof value);
  return value;
}

template <class... Parameters> void call(void (*kernel)(Parameters...)) {
  struct Call {
    Call(void (*function)(Parameters...), Parameters... values) { function(values...); }
  };
  int index = 0;
  Call{kernel, parameter<Parameters>(index++)...};  // only braces evaluate from left to right
}

// The loader allocates a library's thread_local variables when the first of them is used.
extern "C" __attribute__((visibility("default"))) void mirgen_allocate_static_shared() {
  static thread_local volatile char first_use;
  first_use = 0;
}

}  // namespace mirgen_emulator
