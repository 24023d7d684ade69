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

}  // namespace mirgen_emulator
