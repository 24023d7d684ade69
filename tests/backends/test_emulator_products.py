"""The emulator's tensor cores, asynchronous copies and barriers follow the PTX ISA."""

import ml_dtypes
import numpy as np
import pytest
from emulator_support import Kernels, launch

from mirgen.backends.emulator.compiler import available
from mirgen.errors import MirgenError

pytestmark = pytest.mark.skipif(not available(), reason="needs a C++ compiler")

TYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16}

HELPERS = """
// By the name that packages of earlier releases use.
using Pair = MirgenCluster<2>;
__shared__ unsigned long long barrier;
__device__ unsigned* tile() {
  return (unsigned*)(dynamic_shared() + (0 - shared_address(dynamic_shared())) % 1024);
}
__device__ void init(int arrivals) {
  if (threadIdx.x == 0) barrier_init(&barrier, arrivals);
  __syncthreads();
}
__device__ void dump(unsigned* out, int words) {
  for (int i = threadIdx.x; i < words; i += blockDim.x) out[i] = tile()[i];
}
__device__ void store(unsigned* out, const float* sums, int columns) {
  int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int i = 0; i < columns / 2; ++i) {
    out[(row + i / 2 % 2 * 8) * columns + column + i / 4 * 8 + i % 2] = __float_as_uint(sums[i]);
  }
}
"""

MMA = """
  for (int j = t; j < 128; j += 32) tile()[j] = x[j];
  __syncwarp();
  unsigned a[4];
  load_matrices(a, tile() + t % 16 * 8 + t / 16 * 4);
  float sums[4] = {1, 1, 1, 1};
  mma_TYPE(sums, a, y[t / 4 * 8 + t % 4], y[t / 4 * 8 + t % 4 + 4]);
  store(out, sums, 8)"""
WGMMA = """
  init(1);
  if (t == 128) {
    barrier_arrive_expecting(&barrier, 24 * 128);
    copy_box(tile(), (const TensorMap*)y, 0, 0, 0, &barrier);
  }
  if (t >= 128) return;
  barrier_wait(&barrier, 0);
  float sums[12] = {};
  for (int step = 0; step < 4; ++step) {
    const unsigned* own = x + (t / 32 * 16 + t % 32 / 4) * 32 + step * 8 + t % 4;
    unsigned a[4] = {own[0], own[8 * 32], own[4], own[8 * 32 + 4]};
    wgmma_TYPE(sums, a, 1ULL << 62 | 64ULL << 32 | shared_address(tile()) / 16 + 2 * step);
    wgmma_commit();
  }
  wgmma_wait<PENDING>();
  store(out, sums, 24)"""
BOX = """
  init(1);
  if (t == 0) copy_box(tile(), (const TensorMap*)y, 1, 2, 16, &barrier);
  if (t == 0) barrier_arrive_expecting(&barrier, 8 * y[12]);
  barrier_wait(&barrier, 0);
  dump(out, 2 * y[12])"""
START = "copy_async(tile() + 4 * t, t < 16 ? x + 4 * t : nullptr, t < 16);"
BULK = "init(1); if (!t) barrier_arrive_expecting(&barrier, 256), "
BULK += "copy_bulk(tile(), x, 256, &barrier);"
AFTER = f"init(32); {START} barrier_arrive_after_copies(&barrier);"
# Each copy, and how many of its 128 words arrive as data and then as zeros.
COPIES = {
    f"{start} __syncwarp(); dump(out, 128)": words
    for start, words in {
        f"{START} commit_copies(); wait_for_copies<0>();": (64, 64),
        f"{START} commit_copies(); commit_copies(); wait_for_copies<1>();": (64, 64),
        f"{START} commit_copies(); wait_for_copies<1>();": (0, 0),
        f"{START} wait_for_copies<0>();": (0, 0),
        f"{AFTER} barrier_wait(&barrier, 0);": (64, 64),
        AFTER: (0, 0),
        f"{BULK} barrier_wait(&barrier, 0);": (64, 0),
        f"{BULK} barrier_wait(&barrier, 1);": (0, 0),
    }.items()
}
TEAMS = """
  if (t >= 128) return;
  tile()[t] = x[t];
  sync_team(1 + t / 64, 64);
  out[t] = tile()[t ^ 32]"""
# The other warp has exited by the time that the first block sends.
CLUSTER = """
  init(1);
  if (t >= 32) return;
  Pair::sync();
  float* own = (float*)tile() + 4 * t;
  if (blockIdx.x == 0) return Pair::send_to_last(own, (float*)x + 4 * t, &barrier);
  if (t == 0) barrier_arrive_expecting(&barrier, 512);
  if (WAITS) Pair::receive(&barrier);
  for (int j = t; j < 128; j += 32) out[j] = tile()[j]"""
CLUSTERS = {waits: CLUSTER.replace("WAITS", str(int(waits))) for waits in (False, True)}
PAIRS = """
  out[4 * i] = multiply_bf16x2(x[i], y[i]);
  out[4 * i + 1] = multiply_f16x2(x[i], y[i]);
  out[4 * i + 2] = max_bf16x2(x[i], y[i]);
  out[4 * i + 3] = fma_bf16x2(x[i], repeat_half<false>(y[i]), repeat_half<true>(y[i]))"""
FAULTS = {
    "init(2); if (t == 0) barrier_arrive_expecting(&barrier, 16); "
    "if (t < 32) barrier_wait(&barrier, 0)": (
        "deadlock:\n.*0 to 31 waits .* parity 0 .* lacks 1 of 2 arrivals and 16 bytes\n"
        ".*32 to 63 has exited"
    ),
    "if (t < 32) sync_team(3, 64)": "barrier 3, which has 32 of 64 threads",
    "if (t < 32) Pair::sync(); else __syncthreads()": "for its cluster",
    "Pair::send_to_last((float*)tile(), (float*)x, &barrier)": "may not have started",
    "Pair::sync(); Pair::send_to_last((float*)tile(), (float*)x, &barrier)": "multiple of 2",
    "barrier_wait(&barrier, 0)": "before it is initialized",
    "init(1); barrier_arrive_expecting(&barrier, 16)": "more than its 1 arrivals",
    "init(1); copy_bulk(tile(), x, 24, &barrier)": "size of copy_bulk .* multiple of 16",
    "copy_async(tile(), x + 1, true)": "source of copy_async .* multiple of 16",
    "copy_async(tile() + 1024, x, true)": "outside shared memory",
    "copy_async(out, x, true)": "for an address in shared memory",
}


def mma(name):
    return MMA.replace("TYPE", name)


def wgmma(name, pending):
    return WGMMA.replace("TYPE", name).replace("PENDING", str(pending))


PRODUCTS = [body for name in TYPES for body in (mma(name), wgmma(name, 0), wgmma(name, 1))]
KERNELS = Kernels(
    "const unsigned* x, const unsigned* y, unsigned* out",
    [*PRODUCTS, BOX, *COPIES, TEAMS, *CLUSTERS.values(), PAIRS, *FAULTS],
    HELPERS,
)
WORDS = np.arange(1, 129, dtype=np.uint32)


def run(body, x, y, out, *others, **geometry):
    launch(KERNELS[body], x, y, out, *others, shared_bytes=4096, **geometry)
    return out


def integers(name, *shape):
    return np.random.default_rng(shape).integers(-9, 9, shape).astype(TYPES[name])


def tensor_map(bank, row_bytes, box_bytes, box_rows):
    space = np.zeros(24, np.uint64)
    opaque = space[-space.ctypes.data % 64 // 8 :][:16]
    sizes = (row_bytes, bank.shape[1], bank.shape[0], bank.strides[1], bank.strides[0])
    opaque[:8] = (bank.ctypes.data, *sizes, box_bytes, box_rows)
    return opaque


@pytest.mark.parametrize("name", TYPES)
def test_mma_multiplies_what_ldmatrix_loads(name):
    a, b = integers(name, 16, 16), integers(name, 8, 16)
    out = run(mma(name), a, b, np.zeros((16, 8), np.float32))
    np.testing.assert_array_equal(out, np.float32(a) @ np.float32(b).T + 1)


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("pending", [0, 1])
def test_wgmma_adds_only_the_groups_waited_for(name, pending):
    a, b = integers(name, 64, 64), integers(name, 1, 24, 64)
    out = np.zeros((64, 24), np.float32)
    run(wgmma(name, pending), a, tensor_map(b, 128, 128, 24), out, b, block=160)
    k = 64 - 16 * pending
    np.testing.assert_array_equal(out, np.float32(a[:, :k]) @ np.float32(b[0, :, :k]).T)


@pytest.mark.parametrize(
    ("span", "flips"),
    [(32, [0, 0, 0, 0, 1, 1, 1, 1]), (64, [0, 0, 1, 1, 2, 2, 3, 3]), (128, range(8))],
)
def test_a_box_is_swizzled_and_padded_with_zeros(span, flips):
    bank = np.random.default_rng(0).integers(1, 256, (2, 9, 112), np.uint8)
    out = run(BOX, bank, tensor_map(bank, 100, span, 8), np.ones((8, span // 16, 16), np.uint8))
    box = np.pad(bank[1, 2:, 16:100], ((0, 1), (0, 44)))[:, :span].reshape(out.shape)
    for row, flip in enumerate(flips):
        np.testing.assert_array_equal(out[row, np.arange(span // 16) ^ flip], box[row])


@pytest.mark.parametrize("body", COPIES)
def test_a_copy_is_poison_until_a_wait_covers_it(body):
    data, zeros = COPIES[body]
    expected = [*WORDS[:data], *[0] * zeros, *[0xFFFFFFFF] * (128 - data - zeros)]
    np.testing.assert_array_equal(run(body, WORDS, WORDS, np.zeros_like(WORDS)), expected)


def test_teams_meet_after_other_warps_have_exited():
    out = run(TEAMS, WORDS, WORDS, np.zeros_like(WORDS), block=160, grid=2)
    np.testing.assert_array_equal(out, WORDS[np.arange(128) ^ 32])


@pytest.mark.parametrize("waits", CLUSTERS)
def test_what_a_block_sends_is_poison_until_the_last_one_waits(waits):
    out = run(CLUSTERS[waits], WORDS, WORDS, np.zeros_like(WORDS), block=64, grid=2)
    np.testing.assert_array_equal(out, WORDS if waits else 0xFFFFFFFF)


def test_pairs_round_once_and_keep_subnormals():
    x, y = np.random.default_rng(0).integers(0, 1 << 16, (2, 1 << 15, 2), np.uint16)
    # 1.5 * (1 + 2^-7) is a tie, which an addend far too small for f64 must still break.
    x[0], y[0] = 0x3FC0, (0x3F81, 0x8001)
    out = run(PAIRS, x, y, np.zeros((len(x), 4, 2), np.uint16), grid=128, block=256)
    assert out[0, 3, 0] == 0x3FC1
    bf16 = ml_dtypes.bfloat16
    with np.errstate(all="ignore"):
        a, b = np.float32(x.view(bf16)), np.float32(y.view(bf16))
        exact = [(a * b).astype(bf16), x.view(np.float16) * y.view(np.float16)]
        for i, expected in enumerate([*exact, np.fmax(a, b).astype(bf16)]):
            actual = out[:, i].view(expected.dtype)
            np.testing.assert_array_equal(np.float32(actual), np.float32(expected))
        fused = np.float32((np.float64(a) * b[:, :1] + b[:, 1:]).astype(bf16))
        np.testing.assert_allclose(np.float32(out[:, 3].view(bf16)), fused, rtol=2**-7)


@pytest.mark.parametrize("body", FAULTS)
def test_faults_are_explained(body):
    with pytest.raises(MirgenError, match=FAULTS[body]):
        run(body, WORDS, WORDS, np.zeros_like(WORDS), block=64)
