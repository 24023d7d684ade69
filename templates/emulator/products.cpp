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
  float* sums;
  unsigned a[4];
  unsigned b[2];  // mma only
  unsigned long long descriptor;  // wgmma only, as are the rest
  int columns, group;
};

struct OwnProducts {
  std::vector<Product> started;
  int open_group;
};

OwnProducts own_products[MAX_THREADS];

float widen(Element element, unsigned short bits) {
  if (element == Element::bf16) return __builtin_bit_cast(float, unsigned(bits) << 16);
  unsigned magnitude = bits & 0x7FFF, rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  float value = magnitude < 0x400 ? magnitude * 0x1p-24f
                                  : __builtin_bit_cast(float, (magnitude << 13) + (rebias << 23));
  return bits & 0x8000 ? -value : value;
}

// A warp's 16 x 16 of A, and the rule by which its sums are spread over the lanes.
struct WarpProduct {
  const Product* lanes[WARP_SIZE];
  float a[16][16];

  void read_a() {
    for (int lane = 0; lane < WARP_SIZE; ++lane) {
      const Product& own = *lanes[lane];
      for (int i = 0; i < 8; ++i) {
        a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] =
            widen(own.element, own.a[i / 2] >> i % 2 * 16);
      }
    }
  }

  // Adds A times 8 columns of B to each lane's four sums from `first` on.
  void accumulate(const float (&b)[16][8], int first) const {
    using Quad = float __attribute__((vector_size(16), aligned(4), may_alias));
    for (int row = 0; row < 16; ++row) {
      Quad dots[2] = {};
      for (int k = 0; k < 16; ++k) {
        dots[0] += a[row][k] * *reinterpret_cast<const Quad*>(&b[k][0]);
        dots[1] += a[row][k] * *reinterpret_cast<const Quad*>(&b[k][4]);
      }
      for (int column = 0; column < 8; ++column) {
        float* sums = lanes[row % 8 * 4 + column / 2]->sums;
        sums[first + row / 8 * 2 + column % 2] += dots[column / 4][column % 4];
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
  float b[16][8];
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    const Product& own = *(warp.lanes[lane] = static_cast<const Product*>(operands[lane]));
    for (int i = 0; i < 4; ++i) {
      b[lane % 4 * 2 + i % 2 + i / 2 * 8][lane / 4] =
          widen(own.element, own.b[i / 2] >> i % 2 * 16);
    }
  }
  warp.read_a();
  warp.accumulate(b, 0);
}

// A swizzled K-major operand has no use for the descriptor's leading offset.
void run_wgmma(WarpProduct& warp) {
  const Product& product = *warp.lanes[0];
  unsigned start = (product.descriptor & 0x3FFF) * 16;
  unsigned stride = (product.descriptor >> 32 & 0x3FFF) * 16;
  if (product.descriptor >> 62 != 1 || product.descriptor >> 49 & 7 || start % 1024 > 128 - 32) {
    fail("wgmma descriptor %#llx needs the 128-byte swizzle, no base offset, and a start in the "
         "first row of 1,024 aligned bytes", product.descriptor);
  }
  warp.read_a();
  for (int first = 0; first < product.columns; first += 8) {
    float b[16][8];
    for (int column = 0; column < 8; ++column) {
      for (int k = 0; k < 16; k += 8) {
        unsigned offset = swizzle(start + first / 8 * stride + column * 128 + k * 2, 128);
        unsigned short piece[8];
        memcpy(piece, shared_pointer(offset, sizeof piece), sizeof piece);
        for (int i = 0; i < 8; ++i) b[k + i][column] = widen(product.element, piece[i]);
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
      if (product.descriptor != first.descriptor || product.columns != first.columns) {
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

void mma(Element element, float* sums, const unsigned* a, unsigned b0, unsigned b1) {
  check_access(sums, 4 * sizeof(float), true);
  Product product{element, sums, {a[0], a[1], a[2], a[3]}, {b0, b1}, 0, 0, 0};
  act_as_warp(element == Element::bf16 ? "mma_bf16" : "mma_f16", &product, run_mma);
}

void start_wgmma(Element element, float* sums, int columns, const unsigned* a,
                 unsigned long long descriptor) {
  const uint3& size = position.block_size;
  if (unsigned(running_thread() | 127) >= size.x * size.y * size.z) {
    fail("calls wgmma in a warpgroup of fewer than 128 threads");
  }
  check_access(sums, columns / 2 * sizeof(float), true);
  auto& [started, open_group] = own_products[running_thread()];
  started.push_back({element, sums, {a[0], a[1], a[2], a[3]}, {}, descriptor, columns, open_group});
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
