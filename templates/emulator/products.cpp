// The tensor cores' instructions, computed once for a whole warp and without access checks.
//
// A wgmma reads shared memory and adds to its sums only at the wait that covers it, so that using
// the sums or releasing the memory too early shows.
#include <string.h>

#include <vector>

#include "launch.h"

namespace mirgen_emulator {
namespace {

struct MatrixLoad {
  unsigned* pairs;
  const void* row;
};

struct Product {
  Element element;
  void* sums;
  unsigned a[4];
  unsigned b[2];  // mma only
  unsigned long long descriptor;  // wgmma only, as are the rest
  int columns, group;
  bool adds = true;
  unsigned long long a_descriptor = 0;
};

struct OwnProducts {
  std::vector<Product> started;
  int open_group;
};

OwnProducts own_products[MAX_THREADS];

float widen_f16(unsigned short bits) {
  unsigned magnitude = bits & 0x7FFF, rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  float value = magnitude < 0x400 ? magnitude * 0x1p-24f
                                  : __builtin_bit_cast(float, (magnitude << 13) + (rebias << 23));
  return bits & 0x8000 ? -value : value;
}

int per_word(Element element) { return element <= Element::f16 ? 2 : 4; }

Element of_b(Element element) { return element == Element::e5m2 ? Element::e4m3 : element; }

// The values in one register.
void widen(Element element, unsigned word, float* values, int step = 1) {
  for (int i = 0, count = per_word(element); i < count; ++i, values += step) {
    unsigned bits = word >> 32 / count * i;
    if (element == Element::bf16) *values = __builtin_bit_cast(float, bits << 16);
    else if (element == Element::f16) *values = widen_f16(bits);
    else if (element == Element::e5m2) *values = widen_f16(bits << 8);
    else if (element == Element::i8) *values = (signed char)bits;
    else if ((bits & 0x7F) == 0x7F) *values = __builtin_nanf("");
    else *values = widen_f16((bits & 0x80) << 8 | (bits & 0x7F) << 7) * 256;
  }
}

// One word of a swizzled K-major operand, which has no use for the descriptor's leading offset.
unsigned shared_word(unsigned long long descriptor, int row, int word) {
  unsigned start = (descriptor & 0x3FFF) * 16, stride = (descriptor >> 32 & 0x3FFF) * 16, value;
  if (descriptor >> 62 != 1 || descriptor >> 49 & 7 || start % 1024 > 128 - 32) {
    fail("wgmma descriptor %#llx needs the 128-byte swizzle, no base offset, and a start in the "
         "first row of 1,024 aligned bytes", descriptor);
  }
  unsigned offset = swizzle(start + row / 8 * stride + row % 8 * 128 + word * 4, 128);
  memcpy(&value, shared_pointer(offset, sizeof value), sizeof value);
  return value;
}

// A warp's 16 rows of A, and the rule by which its sums are spread over the lanes.
struct WarpProduct {
  const Product* lanes[WARP_SIZE];
  float a[16][32];

  void read_a() {
    for (int lane = 0; lane < WARP_SIZE; ++lane) {
      const Product& own = *lanes[lane];
      for (int i = 0; i < 4; ++i) {
        int row = lane / 4 + i % 2 * 8, word = lane % 4 + i / 2 * 4;
        int first_row = running_thread() / WARP_SIZE % 4 * 16;
        widen(own.element,
              own.a_descriptor ? shared_word(own.a_descriptor, first_row + row, word) : own.a[i],
              &a[row][word * per_word(own.element)]);
      }
    }
  }

  // Adds A times 8 columns of B to each lane's four sums from `first` on. The sum of 32 products of
  // bytes is exact in a float.
  void accumulate(const float (&b)[32][8], int first) const {
    using Quad = float __attribute__((vector_size(16), aligned(4), may_alias));
    const Product& product = *lanes[0];
    for (int row = 0, depth = 8 * per_word(product.element); row < 16; ++row) {
      Quad dots[2] = {};
      for (int k = 0; k < depth; ++k) {
        dots[0] += a[row][k] * *reinterpret_cast<const Quad*>(&b[k][0]);
        dots[1] += a[row][k] * *reinterpret_cast<const Quad*>(&b[k][4]);
      }
      for (int column = 0; column < 8; ++column) {
        const auto add = [&](auto* sums) {
          auto& sum = sums[first + row / 8 * 2 + column % 2];
          sum = (product.adds ? sum : 0) + decltype(+sum)(dots[column / 4][column % 4]);
        };
        void* sums = lanes[row % 8 * 4 + column / 2]->sums;
        if (product.element == Element::i8) add(static_cast<int*>(sums));
        else add(static_cast<float*>(sums));
      }
    }
  }
};

void run_ldmatrix(const void* const* operands) {
  auto load = [&](int lane) { return static_cast<const MatrixLoad*>(operands[lane]); };
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const char* row = static_cast<const char*>(load(8 * matrix + lane / 4)->row);
      memcpy(&load(lane)->pairs[matrix], row + lane % 4 * 4, 4);
    }
  }
}

void run_mma(const void* const* operands) {
  WarpProduct warp;
  float b[32][8];
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    const Product& own = *(warp.lanes[lane] = static_cast<const Product*>(operands[lane]));
    for (int i = 0; i < 2; ++i) {
      widen(of_b(own.element), own.b[i],
            &b[(lane % 4 + 4 * i) * per_word(own.element)][lane / 4], 8);
    }
  }
  warp.read_a();
  warp.accumulate(b, 0);
}

void run_wgmma(WarpProduct& warp) {
  const Product& product = *warp.lanes[0];
  warp.read_a();
  for (int first = 0; first < product.columns; first += 8) {
    float b[32][8];
    for (int column = 0; column < 8; ++column) {
      for (int word = 0; word < 8; ++word) {
        widen(of_b(product.element), shared_word(product.descriptor, first + column, word),
              &b[word * per_word(product.element)][column], 8);
      }
    }
    warp.accumulate(b, first / 2);
  }
}

// Each lane's operand is the number of its products that the wait covers.
void run_covered_wgmmas(const void* const* operands) {
  OwnProducts* own = own_products + running_thread() / WARP_SIZE * WARP_SIZE;
  auto covered = [&](int lane) { return *static_cast<const Size*>(operands[lane]); };
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    if (covered(lane) != covered(0)) fail("its warp's lanes wait for different numbers of wgmmas");
  }
  for (Size i = 0; i < covered(0); ++i) {
    WarpProduct warp;
    for (int lane = 0; lane < WARP_SIZE; ++lane) {
      const Product &product = own[lane].started[i], &first = own[0].started[i];
      if (product.descriptor != first.descriptor || product.a_descriptor != first.a_descriptor ||
          product.columns != first.columns) {
        fail("its warp's lanes give wgmma different descriptors or shapes");
      }
      warp.lanes[lane] = &product;
    }
    run_wgmma(warp);
  }
}

}  // namespace

void forget_products(int thread_count) {
  for (int thread = 0; thread < thread_count; ++thread) {
    own_products[thread].started.clear();
    own_products[thread].open_group = 0;
  }
}

void ldmatrix(unsigned* pairs, const void* row) {
  check_multiple("a row's address in load_matrices", shared_offset(row), 16);
  check_access(row, 16, false);
  MatrixLoad load{pairs, row};
  act_as_warp("load_matrices", &load, run_ldmatrix);
}

void mma(Element element, void* sums, const unsigned* a, unsigned b0, unsigned b1) {
  check_access(sums, 4 * sizeof(float), true);
  Product product{element, sums, {a[0], a[1], a[2], a[3]}, {b0, b1}, 0, 0, 0};
  static const char* const names[] = {"mma_bf16", "mma_f16", "mma_e4m3", "mma_i8", "mma_e5m2"};
  act_as_warp(names[int(element)], &product, run_mma);
}

void start_wgmma(Element element, void* sums, int columns, const unsigned* a,
                 unsigned long long descriptor, bool adds, unsigned long long a_descriptor) {
  const uint3& size = position.block_size;
  if (unsigned(running_thread() | 127) >= size.x * size.y * size.z) {
    fail("calls wgmma in a warpgroup of fewer than 128 threads");
  }
  check_access(sums, columns / 2 * sizeof(float), true);
  auto& [started, open_group] = own_products[running_thread()];
  started.push_back({element, sums, {}, {}, descriptor, columns, open_group, adds, a_descriptor});
  if (a) memcpy(started.back().a, a, sizeof started.back().a);
}

void commit_wgmma_group() { ++own_products[running_thread()].open_group; }

void finish_wgmma_groups(int pending) {
  auto& [started, open_group] = own_products[running_thread()];
  Size covered = 0;
  while (covered < started.size() && started[covered].group < open_group - pending) ++covered;
  act_as_warp("wgmma_wait", &covered, run_covered_wgmmas);
  started.erase(started.begin(), started.begin() + covered);
}

}  // namespace mirgen_emulator
