// What an emulated kernel asks of the runtime. No standard header is included, here or in any
// file that a kernel sees: they slow every build, and their names would collide with users'.
#pragma once

struct uint3 { unsigned x, y, z; };

#pragma GCC visibility push(default)
namespace mirgen_emulator {

using Size = decltype(sizeof 0);
constexpr int WARP_SIZE = 32;
constexpr Size MAX_EXCHANGE_BYTES = 128;

struct Position { uint3 thread, block, block_size, grid_size; };
extern Position position;  // of the running thread

// Ends the launch with an error that names the running thread.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

void read_parameter(int index, void* value, Size size);
unsigned char* dynamic_shared_memory();
void wait_for_block(int line);

// Waits until every lane of `mask` has deposited `size` bytes for the same `operation`, then fills
// `all` with the 32 deposits. A lane outside the mask reads as 0xFF bytes.
void exchange_bytes(const char* operation, unsigned mask, const void* deposit, void* all,
                    Size size);

}  // namespace mirgen_emulator
#pragma GCC visibility pop
