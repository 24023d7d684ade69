// Asynchronous copies into shared memory, and the mbarriers that count them.
//
// A copy poisons its target at once and lands only when a wait needs it, so that reading too early
// and refilling too early both show.
#include <stdio.h>
#include <string.h>

#include <utility>
#include <vector>

#include "launch.h"

namespace mirgen_emulator {
namespace {

constexpr int PIECE_BYTES = 16;
constexpr int MAX_COUNT = (1 << 20) - 1;  // of arrivals, and of bytes

struct Piece {
  void* target;
  const void* source;
  int bytes, live_bytes;  // the rest are zeros
  int group;

  void land() const {
    memset(target, 0, bytes);
    if (live_bytes) memcpy(target, source, live_bytes);
  }
};

struct Mbarrier {
  const void* address;
  int arrivals, missing_arrivals, missing_bytes = 0;
  unsigned phase = 0;
  std::vector<Piece> pieces = {};
  int arrivals_in_flight = 0, bytes_in_flight = 0;

  void count(int arrived, int bytes) {
    missing_arrivals -= arrived;
    missing_bytes -= bytes;
    if (missing_arrivals < 0) {
      fail("a phase of the mbarrier at %#x gets more than its %d arrivals", shared_offset(address),
           arrivals);
    }
    if (missing_arrivals || missing_bytes) return;
    missing_arrivals = arrivals;
    ++phase;
  }

  void land() {
    for (const Piece& piece : pieces) piece.land();
    pieces.clear();
    count(arrivals_in_flight, bytes_in_flight);
    arrivals_in_flight = bytes_in_flight = 0;
  }
};

struct OwnCopies {
  std::vector<Piece> pieces;
  int open_group;
};

// Blocks run in order, so what the others of a cluster send waits until its last block runs.
struct Message {
  unsigned block, target, barrier;
  float four[4];
};

OwnCopies own_copies[MAX_THREADS];
std::vector<Message> sent, delivered;
bool has_met_cluster;
std::vector<Mbarrier> mbarriers;

Mbarrier& find_mbarrier(const void* address) {
  for (Mbarrier& barrier : mbarriers) {
    if (barrier.address == address) return barrier;
  }
  fail("uses the mbarrier at %#x before it is initialized", shared_offset(address));
}

// An arrival beyond a phase's count belongs to the next phase, if the copies can end this one.
Mbarrier& find_mbarrier_to_arrive(const void* address) {
  Mbarrier& barrier = find_mbarrier(address);
  if (barrier.missing_arrivals == barrier.arrivals_in_flight) barrier.land();
  return barrier;
}

Piece start_piece(unsigned offset, const void* source, int live_bytes, int group = 0,
                  int bytes = PIECE_BYTES) {
  void* target = shared_pointer(offset, bytes);
  if (live_bytes) check_access(source, live_bytes, false);
  memset(target, POISON, bytes);
  return {target, source, bytes, live_bytes, group};
}

void check_layout(const TensorLayout& map) {
  check_multiple("a tensor map's address", map.address, 16);
  check_multiple("a tensor map's row stride", map.row_stride, 16);
  check_multiple("a tensor map's matrix stride", map.matrix_stride, 16);
  if (!map.row_bytes || !map.rows || !map.matrices) fail("a tensor map has an empty axis");
  bool is_span = map.box_bytes == 32 || map.box_bytes == 64 || map.box_bytes == 128;
  if (!is_span || map.box_rows < 1 || map.box_rows > 256) {
    fail("a tensor map cannot have a box of %llu rows of %llu bytes", map.box_rows, map.box_bytes);
  }
}

}  // namespace

void forget_copies(int thread_count) {
  mbarriers.clear();
  has_met_cluster = false;
  for (int thread = 0; thread < thread_count; ++thread) {
    own_copies[thread].pieces.clear();
    own_copies[thread].open_group = 0;
  }
}

void start_copy(void* target, const void* source, int bytes, int live_bytes) {
  unsigned offset = shared_offset(target);
  check_multiple("the target of copy_async", offset, bytes);
  if (live_bytes) check_multiple("the source of copy_async", uintptr_t(source), bytes);
  if (live_bytes < 0 || live_bytes > bytes) fail("copies %d bytes of %d", live_bytes, bytes);
  OwnCopies& own = own_copies[running_thread()];
  own.pieces.push_back(start_piece(offset, source, live_bytes, own.open_group, bytes));
}

void commit_copy_group() { ++own_copies[running_thread()].open_group; }

void finish_copy_groups(int pending) {
  auto& [pieces, open_group] = own_copies[running_thread()];
  auto piece = pieces.begin();
  for (; piece != pieces.end() && piece->group < open_group - pending; ++piece) piece->land();
  pieces.erase(pieces.begin(), piece);
}

void start_bulk_copy(void* target, const void* source, int bytes, const void* address) {
  unsigned offset = shared_offset(target);
  check_multiple("the target of copy_bulk", offset, 16);
  check_multiple("the source of copy_bulk", uintptr_t(source), 16);
  check_multiple("the size of copy_bulk", bytes, 16);
  if (bytes < 0) fail("calls copy_bulk for %d bytes", bytes);
  Mbarrier& barrier = find_mbarrier(address);
  for (int byte = 0; byte < bytes; byte += PIECE_BYTES) {
    const char* from = static_cast<const char*>(source) + byte;
    barrier.pieces.push_back(start_piece(offset + byte, from, PIECE_BYTES));
  }
  barrier.bytes_in_flight += bytes;
}

void start_box_copy(void* target, const void* opaque, int matrix, int first_row, int first_byte,
                    const void* address) {
  check_multiple("the address of a tensor map", uintptr_t(opaque), 64);
  check_access(opaque, sizeof(TensorLayout), false);
  const auto& map = *static_cast<const TensorLayout*>(opaque);
  check_layout(map);
  unsigned offset = shared_offset(target);
  check_multiple("the target of copy_box", offset, 128);
  check_multiple("the first byte of copy_box", first_byte, 16);
  Mbarrier& barrier = find_mbarrier(address);
  for (Size at = 0; at < map.box_rows * map.box_bytes; at += PIECE_BYTES) {
    // A negative coordinate wraps around, and so is outside too.
    Size row = first_row + at / map.box_bytes, byte = first_byte + at % map.box_bytes;
    bool inside = Size(matrix) < map.matrices && row < map.rows && byte < map.row_bytes;
    Size left = inside ? map.row_bytes - byte : 0;
    Size source = map.address + matrix * map.matrix_stride + row * map.row_stride + byte;
    barrier.pieces.push_back(start_piece(swizzle(offset + at, map.box_bytes),
                                         reinterpret_cast<const void*>(source),
                                         left < PIECE_BYTES ? left : PIECE_BYTES));
  }
  barrier.bytes_in_flight += map.box_rows * map.box_bytes;
}

void forget_messages() { sent.clear(); }

void send_to_last_block(unsigned blocks, void* target, const float* four, const void* barrier) {
  const unsigned last = position.block.x / blocks * blocks + blocks - 1;
  if (!has_met_cluster) fail("sends to a block that may not have started");
  check_multiple("a grid of clusters", position.grid_size.x, blocks);
  check_multiple("the target of send_to_last", shared_offset(target), PIECE_BYTES);
  if (last == position.block.x) fail("sends to its own block");
  sent.push_back({last, shared_offset(target), shared_offset(barrier), {}});
  memcpy(sent.back().four, four, PIECE_BYTES);
}

void meet_cluster() {
  has_met_cluster = true;
  if (sent.empty() || sent[0].block != position.block.x) return;
  delivered = std::exchange(sent, {});
  for (const Message& message : delivered) {
    Mbarrier& barrier = find_mbarrier(shared_pointer(message.barrier, 8));
    void* target = memset(shared_pointer(message.target, PIECE_BYTES), POISON, PIECE_BYTES);
    barrier.pieces.push_back({target, message.four, PIECE_BYTES, PIECE_BYTES, 0});
    barrier.bytes_in_flight += PIECE_BYTES;
  }
}

void init_mbarrier(const void* address, int arrivals) {
  check_multiple("the address of an mbarrier", shared_offset(address), 8);
  check_access(address, 8, true);
  if (arrivals < 1 || arrivals > MAX_COUNT) fail("an mbarrier cannot count %d arrivals", arrivals);
  for (const Mbarrier& barrier : mbarriers) {
    if (barrier.address == address) {
      fail("initializes the mbarrier at %#x again", shared_offset(address));
    }
  }
  mbarriers.push_back({address, arrivals, arrivals});
}

void arrive(const void* address, int bytes) {
  if (bytes < 0 || bytes > MAX_COUNT) fail("an mbarrier cannot expect %d bytes", bytes);
  find_mbarrier_to_arrive(address).count(1, -bytes);
}

void arrive_after_copies(const void* address) {
  Mbarrier& barrier = find_mbarrier_to_arrive(address);
  std::vector<Piece>& pieces = own_copies[running_thread()].pieces;
  barrier.pieces.insert(barrier.pieces.end(), pieces.begin(), pieces.end());
  pieces.clear();
  ++barrier.arrivals_in_flight;
}

void wait_for_phase(const void* address, unsigned parity, int line) {
  if (parity > 1) fail("waits for parity %u, which is neither 0 nor 1", parity);
  if (find_mbarrier(address).phase % 2 == parity) yield_until_phase_ends(address, parity, line);
}

bool poll_phase(const void* address, unsigned parity) {
  Mbarrier& barrier = find_mbarrier(address);
  if (barrier.phase % 2 == parity) barrier.land();
  return barrier.phase % 2 != parity;
}

void describe_mbarrier(const void* address, char* text, Size size) {
  const Mbarrier& barrier = find_mbarrier(address);
  snprintf(text, size, "the mbarrier at %#x, whose phase %u lacks %d of %d arrivals and %d bytes",
           shared_offset(address), barrier.phase, barrier.missing_arrivals, barrier.arrivals,
           barrier.missing_bytes);
}

}  // namespace mirgen_emulator
