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
unsigned shared_offset(const void* pointer);
void wait_for_grid_before();
void wait_for_block(int line);
void wait_for_cluster(int line);
// Unless it `stays`, the thread only counts toward the barrier.
void wait_for_team(int id, int count, int line, bool stays = true);

// Waits until every lane of `mask` has deposited `size` bytes for the same `operation`, then fills
// `all` with the 32 deposits. A lane outside the mask reads as 0xFF bytes.
void exchange_bytes(const char* operation, unsigned mask, const void* deposit, void* all,
                    Size size);

// Fills `parts` with the `part` of each block of the cluster.
void gather_from_cluster(unsigned blocks, unsigned long long part, unsigned long long* parts);

// copies.cpp
struct TensorLayout {
  unsigned long long address, row_bytes, rows, matrices, row_stride, matrix_stride;
  unsigned long long box_bytes, box_rows;
};
void start_copy(void* target, const void* source, int bytes, int live_bytes);
void commit_copy_group();
void finish_copy_groups(int pending);
void start_bulk_copy(void* target, const void* source, int bytes, const void* barrier);
void start_box_copy(void* target, const void* map, int matrix, int row, int byte,
                    const void* barrier);
void send_to_last_block(unsigned blocks, void* target, const float* four, const void* barrier);
void init_mbarrier(const void* barrier, int arrivals);
void arrive(const void* barrier, int expected_bytes);
void arrive_after_copies(const void* barrier);
void wait_for_phase(const void* barrier, unsigned parity, int line);

// products.cpp
// Of both operands, except that e5m2 is multiplied by e4m3.
enum class Element { bf16, f16, e4m3, i8, e5m2 };
void ldmatrix(unsigned* pairs, const void* row);
// Sums are ints for i8, and else floats.
void mma(Element element, void* sums, const unsigned* a, unsigned b0, unsigned b1);
// Where `a` is null, `a_descriptor` describes it in shared memory.
void start_wgmma(Element element, void* sums, int columns, const unsigned* a,
                 unsigned long long descriptor, bool adds = true,
                 unsigned long long a_descriptor = 0);
void commit_wgmma_group();
void finish_wgmma_groups(int pending);

}  // namespace mirgen_emulator
#pragma GCC visibility pop
