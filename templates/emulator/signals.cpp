// Turns what the access checks cannot see (a division by zero, a stack overflow) into an error.
#include <pthread.h>
#include <signal.h>
#include <string.h>

#include "launch.h"

namespace mirgen_emulator {
namespace {

constexpr int FATAL_SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};

struct sigaction previous_actions[NSIG];
stack_t previous_stack;
char handler_stack[64 << 10];
pthread_t launcher;

void handle(int number) {
  if (!pthread_equal(pthread_self(), launcher)) {  // some other code's crash
    sigaction(number, &previous_actions[number], nullptr);
    raise(number);
    return;
  }
  if (number == SIGFPE) fail("divides an integer by zero, or overflows in dividing");
  fail("crashed (%s); look for endless recursion or an overrun local array", strsignal(number));
}

}  // namespace

void catch_signals() {
  launcher = pthread_self();
  stack_t stack{handler_stack, 0, sizeof handler_stack};
  sigaltstack(&stack, &previous_stack);
  struct sigaction action{};
  action.sa_handler = handle;
  action.sa_flags = SA_ONSTACK | SA_NODEFER;  // the handler jumps out, so nothing would unblock it
  for (int number : FATAL_SIGNALS) sigaction(number, &action, &previous_actions[number]);
}

void restore_signals() {
  for (int number : FATAL_SIGNALS) sigaction(number, &previous_actions[number], nullptr);
  sigaltstack(&previous_stack, nullptr);
}

}  // namespace mirgen_emulator
