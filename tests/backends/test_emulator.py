"""The emulator runs CUDA as a GPU would, and reports what a GPU would get silently wrong."""

import ctypes
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from emulator_support import Kernels, extent, launch

from mirgen.backends.emulator import build
from mirgen.backends.emulator.compiler import Compiler, available, find_compiler
from mirgen.backends.emulator.kernel import EmulatedKernel
from mirgen.errors import MirgenError

pytestmark = pytest.mark.skipif(not available(), reason="needs a C++ compiler")

LANES = np.arange(32)


# Launches

ROW_SUMS = """
template <int WARPS> __device__ __forceinline__ float block_sum(float value) {
  __shared__ __align__(16) float partial[WARPS];
#pragma unroll
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(0xFFFFFFFF, value, step);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  float total = 0;
  for (float part : partial) total += part;
  return total;
}

// extern "C" __global__ void only_a_comment(int);
extern "C" __global__ void __launch_bounds__((128 * 2), 1) row_sums(const float4* x, float* sums) {
  float4 v = x[blockIdx.x * blockDim.x + threadIdx.x];
  float total = block_sum<8>(v.x + v.y + v.z + v.w);
  if (threadIdx.x == 0) sums[blockIdx.x] = total;
}
"""


def check_row_sums(rows, seed=0):
    x = np.random.default_rng(seed).integers(-9, 9, (rows, 1024)).astype(np.float32)
    sums = np.empty(rows, np.float32)
    launch(EmulatedKernel(ROW_SUMS, "row_sums"), x, sums, grid=rows, block=256)
    np.testing.assert_array_equal(sums, x.sum(axis=1))


def test_a_million_threads_reduce_their_rows():
    check_row_sums(4096)


def test_many_python_threads_launch_at_once():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check_row_sums, [32] * 16, range(16)))


def test_parameters_arrive_by_value():
    class Arguments(ctypes.Structure):
        _fields_ = (("out", ctypes.c_void_p), ("table", ctypes.c_int * 500))

    source = """
    struct Arguments { double* out; int table[500]; };
    extern "C" __global__ void größe(char a, const __grid_constant__ Arguments args, double b,
                                     const float* c) {
      args.out[threadIdx.x] = a + args.table[threadIdx.x] + b + *c;
    }"""
    out, c = np.zeros(500), np.float32([0.25])
    values = [
        ctypes.c_byte(7),
        Arguments(out.ctypes.data, tuple(range(500))),
        ctypes.c_double(0.5),
        ctypes.c_void_p(c.ctypes.data),
    ]
    parameters = (ctypes.c_void_p * 4)(*map(ctypes.addressof, values))
    EmulatedKernel(source, "größe").launch(
        (1, 1, 1), (500, 1, 1), 0, ctypes.addressof(parameters), [extent(out), extent(c)]
    )
    np.testing.assert_array_equal(out, np.arange(500) + 7.75)


def test_threads_know_their_place_in_three_dimensions():
    source = """
    extern "C" __global__ void index(int* out) {
      int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
      out[block * 64 + thread] = __shfl_xor_sync(~0u, block * 64 + thread, 21);
    }"""
    out = np.zeros(24 * 64, np.int32)
    launch(EmulatedKernel(source, "index"), out, grid=(2, 3, 4), block=(8, 2, 4))
    np.testing.assert_array_equal(out, np.arange(out.size) ^ 21)


@pytest.mark.parametrize(("arch", "expected"), [(800, 0), (890, 1), (900, 1), (1000, 3)])
def test_arch_selects_the_hardware_conversions(arch, expected):
    source = (build.TEMPLATES / "device" / "features.cuh").read_text()
    source += """
    extern "C" __global__ void features(int* out) {
    #if HAS_FP8_CVT
      *out |= 1;
    #endif
    #if HAS_FP4_CVT
      *out |= 2;
    #endif
    }"""
    out = np.zeros(1, np.int32)
    launch(EmulatedKernel(source, "features", arch), out)
    assert out[0] == expected


# Built-in functions

EXPRESSIONS = {
    "__shfl_sync(~0u, t, 35)": 3,
    "__shfl_sync(~0u, t, 9, 8)": LANES // 8 * 8 + 1,
    "__shfl_up_sync(~0u, t, 3, 16)": np.where(LANES % 16 < 3, LANES, LANES - 3),
    "__shfl_down_sync(~0u, t, 3, 16)": np.where(LANES % 16 > 12, LANES, LANES + 3),
    "__shfl_xor_sync(~0u, (long long)t << 40, 5)": (LANES ^ 5) << 40,
    "__shfl_xor_sync(~0u, t, 16, 16)": LANES % 16,
    "t < 8 ? __shfl_sync(0xFF, t, 2) : __reduce_max_sync(~0xFF, t)": np.where(LANES < 8, 2, 31),
    "t < 8 ? __shfl_sync(0xFF, t, 9) : -1": -1,
    "__ballot_sync(~0u, t & 2)": 0xCCCCCCCC,
    "__any_sync(~0u, t == 5) + 2 * __any_sync(~0u, t == 32)": 1,
    "__all_sync(~0u, t < 32) + 2 * __all_sync(~0u, t)": 1,
    "__match_any_sync(~0u, t / 4)": 0xF << (LANES // 4 * 4),
    "__reduce_add_sync(~0u, t)": 496,
    "__reduce_min_sync(~0u, t - 5)": -5,
    "__reduce_min_sync(~0u, t - 5u)": 0,
    "__popc(0xF0F0) + 100 * __ffs(8) + 10000 * __clz(0)": 320408,
    "__byte_perm(0x33221100, 0x77665544, 0x7250)": 0x77225500,
    "__funnelshift_l(0xAB000000, 0x12345678, 40)": 0x345678AB,
    "__funnelshift_r(0x12345678, 0xAB, 8)": 0xAB123456,
    "__float2ll_rz(1e30f)": 2**63 - 1,
    "__float2ll_rz(-1e30f)": -(2**63),
    "__float2int_rz(-2.9f) + __float2int_rz(__int_as_float(-1))": -2,
    "__float_as_uint(__saturatef(__int_as_float(-1)))": 0,
    "__float_as_uint(max_nan(-0.0f, 0.0f) + max_nan(0.0f, -0.0f))": 0,
    "__float_as_uint(min_nan(-0.0f, 0.0f) + min_nan(0.0f, -0.0f))": 0x80000000,
    "__float_as_uint(max_nan(1.0f, __int_as_float(-1)))": 0x7FFFFFFF,
    "__float_as_uint(exp2_approx(-127.0f - t))": 0,
    "__float_as_uint(reciprocal_approx(-3e38f))": 0x80000000,
    "__float_as_uint(reciprocal_approx(1e-38f))": 0x7F800000,
    "rsqrt_approx(0x1p-140f) == 0x1p70f": 1,
    "min(-1, 5u) + max(t, 3)": 5 + np.maximum(LANES, 3),
    "TABLE[t % 3]": np.array([5, 7, 11])[LANES % 3],
}
EVALUATORS = Kernels(
    "long long* out",
    [f"out[t] = {expression}" for expression in EXPRESSIONS],
    helpers="__constant__ const int TABLE[] = {5, 7, 11};",
)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_built_in_function(expression):
    out = np.zeros(32, np.int64)
    launch(EVALUATORS[f"out[t] = {expression}"], out)
    np.testing.assert_array_equal(out, EXPRESSIONS[expression])


def test_a_short_warp_reduces_the_lanes_that_it_has():
    out = np.zeros(40, np.int64)
    launch(EVALUATORS["out[t] = __reduce_add_sync(~0u, t)"], out, block=40)
    assert list(out) == [sum(range(32))] * 32 + [sum(range(32, 40))] * 8


def test_atomics_return_the_old_value():
    body = "out[2 + atomicAdd(out, 1)] = 1; atomicMax(out + 1, i)"
    out = np.zeros(2 + 96, np.int32)
    launch(Kernels("int* out", [body])[body], out, grid=3)
    assert list(out) == [96, 95] + [1] * 96


# Conversions

ENCODE = "out[i] = {}(__uint_as_float(in[i]), -__uint_as_float(in[i]))"
ENCODERS = {  # type, bits, whether it saturates
    "cvt_bf16x2": (ml_dtypes.bfloat16, 16, False),
    "cvt_f16x2": (np.float16, 16, False),
    "cvt_e4m3x2": (ml_dtypes.float8_e4m3fn, 8, True),
    "cvt_e2m1x2": (ml_dtypes.float4_e2m1fn, 4, True),
}
DECODE = "out[i] = {}(in[i])"
DECODERS = {
    "cvt_f16x2_from_e4m3x2": (ml_dtypes.float8_e4m3fn, 8),
    "cvt_f16x2_from_e2m1x2": (ml_dtypes.float4_e2m1fn, 4),
}
WIDEN = "out[i] = __float_as_uint(cvt_f32_from_f16(in[i]))"
CONVERTERS = Kernels(
    "const unsigned* in, unsigned* out",
    [*map(ENCODE.format, ENCODERS), *map(DECODE.format, DECODERS), WIDEN],
)


def convert(body, inputs):
    out = np.zeros(inputs.size, np.uint32)
    launch(CONVERTERS[body], inputs, out, grid=inputs.size // 256, block=256)
    return out


def bits_of(values, nan):
    return np.where(np.isnan(values), nan, values.view(f"u{values.itemsize}").astype(np.uint32))


@pytest.mark.parametrize("wrapper", ENCODERS)
def test_narrowing_matches_ml_dtypes(wrapper):
    dtype, bits, saturates = ENCODERS[wrapper]
    # Every tie of every format, and both of its neighbours.
    ties = np.arange(0, 2**31, 2**12, dtype=np.uint32)
    inputs = np.concatenate([ties - 1, ties, ties + 1])
    x = inputs.view(np.float32)
    limit = float(ml_dtypes.finfo(dtype).max) if saturates else np.inf
    with np.errstate(all="ignore"):
        low, high = (bits_of(np.clip(v, -limit, limit).astype(dtype), 0) for v in (x, -x))
    nan = 2 ** (bits - 1) - 1
    expected = np.where(np.isnan(x), nan | nan << bits, low | high << bits)
    np.testing.assert_array_equal(convert(ENCODE.format(wrapper), inputs), expected)


@pytest.mark.parametrize("wrapper", DECODERS)
def test_widening_to_f16_matches_ml_dtypes(wrapper):
    dtype, bits = DECODERS[wrapper]
    pairs = np.arange(2**16, dtype=np.uint32)
    low, high = (
        bits_of((codes % 2**bits).astype(np.uint8).view(dtype).astype(np.float16), 0x7FFF)
        for codes in (pairs, pairs >> bits)
    )
    np.testing.assert_array_equal(convert(DECODE.format(wrapper), pairs), low | high << 16)


def test_widening_to_f32_matches_numpy():
    codes = np.arange(2**16, dtype=np.uint32)
    with np.errstate(invalid="ignore"):
        expected = bits_of(codes.astype(np.uint16).view(np.float16).astype(np.float32), 0x7FFFFFFF)
    np.testing.assert_array_equal(convert(WIDEN, codes), expected)


# Shared memory


@pytest.mark.parametrize("declaration", ["__shared__ int s[32]", "int* s = (int*)dynamic_shared()"])
def test_every_block_starts_with_poisoned_shared_memory(declaration):
    body = f"{declaration}; out[i] = s[t]; s[t] = 5"
    out = np.zeros(96, np.int32)
    launch(Kernels("int* out", [body])[body], out, grid=3, shared_bytes=128)
    assert (out == -1).all()


@pytest.mark.parametrize("writer", [0, 63])
@pytest.mark.parametrize("barrier", ["__syncthreads()", "__syncwarp()"])
def test_a_missing_barrier_shows_whichever_thread_writes(writer, barrier):
    body = f"__shared__ int s; if (t == writer) s = 5; {barrier}; out[i] = s"
    out = np.zeros(128, np.int32)
    kernel = Kernels("int* out, int writer", [body])[body]
    launch(kernel, out, ctypes.c_int(writer), grid=2, block=64)
    assert (out == 5).all() == (barrier == "__syncthreads()")


# Errors

# Only thread 5 of block 1 runs these. `in` and `out` have 64 elements.
FAULTS = {
    "out[64] = 1": "writes 4 bytes outside every array, at offset 256 of array 1, which has 256",
    "out[0] = in[-1]": "reads 4 bytes outside every array, at offset -4 of array 0",
    "out[0] = *(int*)(4LL * t)": "reads 4 bytes outside every array",
    "((Triple*)out)[21] = *(const Triple*)in": "writes .* outside every array",
    "memcpy(out, in, 255 + t)": "reads 260 bytes outside every array",
    "memset(out, 0, 255 + t)": "writes 260 bytes outside every array",
    "atomicAdd(out + 64, 1)": "outside every array",
    "((int*)in)[3] = 1": "writes 4 bytes at offset 12 of array 0, which is read-only",
    "dynamic_shared()[100] = 1": "offset 100 of dynamic shared memory, which has 100 bytes",
    "__shared__ int s[5]; s[t] = 1; *out = *s": r"index 5 is outside its array at .*kernel.cu:\d+",
    "int local[4] = {}; local[t] = 1; *out = *local": "index 5 is outside its array",
    "*out = *(const short*)((const char*)in + 1)": "misaligned .* not a multiple of 2",
    "*(int*)((char*)out + 2) = 1": "misaligned .* not a multiple of 4",
    "*(uint2*)(out + 1) = make_uint2(1, 2)": "misaligned .* not a multiple of 8",
    "uint4 v = *(const uint4*)(in + 2); *out = v.x": "misaligned .* not a multiple of 16",
    "*(float4*)(dynamic_shared() + 4) = {}": "misaligned .* not a multiple of 16",
    "__syncthreads()": r"waits at the __syncthreads on line \d+, but thread \(0, 0, 0\) has exited",
    "__shfl_xor_sync(~0u, t, 1)": "waits at __shfl_xor_sync with mask 0xffffffff, but .* exited",
    "__syncwarp(1)": "leaves its own lane out",
    "while (!*(volatile int*)out) {}": "seems to loop forever",
    "*out = recurse(t)": "crashed .* endless recursion",
    "__trap()": "calls __trap",
}
PLANTED = "if (i == 37) {{ {}; }}"
FAULTY = Kernels(
    "const int* in, int* out",
    map(PLANTED.format, FAULTS),
    helpers="""
    struct Triple { int a, b, c; };
    __device__ __noinline__ int recurse(int n) {
      volatile int kept = n;
      return n ? recurse(n + 1) + kept : 0;
    }""",
)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_names_its_kernel_block_and_thread(fault):
    if find_compiler().is_clang and re.search("uint2|uint4|float4", fault):
        pytest.skip("Clang does not check the alignment of a struct that is copied whole")
    memory = np.zeros(256, np.int32)
    source, out = memory[16:80], memory[128:192]
    source.flags.writeable = False
    kernel = FAULTY[PLANTED.format(fault)]
    place = re.escape(f"{kernel.entry}: block (1, 0, 0), thread (5, 0, 0): ")
    with pytest.raises(MirgenError, match=f"^{place}.*{FAULTS[fault]}"):
        launch(kernel, source, out, grid=2, shared_bytes=100)
    assert not memory[:128].any()
    assert not memory[192:].any()
    check_row_sums(2)  # the next launch is unharmed


DIVERGENCES = {
    "if (t < 32) __syncthreads();\n else __syncthreads()": (
        r"on line (\d+), but thread \(32, 0, 0\) waits at the __syncthreads on line (?!\1)"
    ),
    "if (t < 9) __syncwarp(); __syncthreads()": (
        r"waits at __syncwarp .*, but thread \(9, 0, 0\) waits at the __syncthreads"
    ),
    "if (t < 9) __syncwarp(); else __ballot_sync(~0u, t)": (
        r"waits at __syncwarp .*, but thread \(9, 0, 0\) waits at __ballot_sync"
    ),
}


@pytest.mark.parametrize("body", DIVERGENCES)
def test_threads_that_wait_at_different_places_are_reported(body):
    with pytest.raises(MirgenError, match=DIVERGENCES[body]):
        launch(Kernels("", DIVERGENCES)[body], block=64)


def test_a_writable_array_may_also_be_a_read_only_one():
    body = "out[t] = in[t] + 1"
    out = np.zeros(32, np.int32)
    source = out.view()
    source.flags.writeable = False
    launch(Kernels("const int* in, int* out", [body])[body], source, out)
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("geometry", "message"),
    [
        ({"grid": 0}, "grid"),
        ({"grid": (1, 65536, 1)}, "grid"),
        ({"block": (64, 32, 1)}, "over 1024 threads"),
        ({"shared_bytes": 2**20}, "dynamic shared memory"),
    ],
)
def test_an_impossible_launch_is_refused(geometry, message):
    with pytest.raises(MirgenError, match=f"row_sums: .*{message}"):
        launch(EmulatedKernel(ROW_SUMS, "row_sums"), **geometry)


# Builds


def test_a_compile_error_is_short_and_points_to_the_line():
    source = 'extern "C" __global__ void broken() {\n#line 7 "mine.cu.j2"\n'
    source += "".join(f"unknown_{number}();\n" for number in range(50)) + "}"
    with pytest.raises(MirgenError, match=r"(?s)^broken: .*mine\.cu\.j2:7:.*unknown_0") as caught:
        EmulatedKernel(source, "broken")
    assert len(str(caught.value).splitlines()) < 10


def test_extern_shared_is_refused_with_its_replacement():
    body = "extern __shared__ int tile[]; tile[t] = 1"
    with pytest.raises(MirgenError, match=r"tile.*call dynamic_shared"):
        Kernels("", [body])[body]


def test_an_unknown_entry_is_refused():
    with pytest.raises(MirgenError, match="only_a_comment: the source has no"):
        EmulatedKernel(ROW_SUMS, "only_a_comment")


def test_a_missing_compiler_is_explained(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not available()
    with pytest.raises(MirgenError, match=r"needs a C\+\+ compiler, but CXX=no-such-compiler"):
        EmulatedKernel('extern "C" __global__ void unbuilt() {}', "unbuilt")


@pytest.fixture
def fresh_cache(tmp_path, monkeypatch):
    """An empty cache, in a process that has loaded the runtime but no kernel."""
    build.load_runtime()
    build.load_kernels.cache_clear()
    monkeypatch.setenv("MIRGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_build_is_found_on_disk(fresh_cache, monkeypatch):
    check_row_sums(1)
    assert len(list(fresh_cache.glob("emulator/*"))) == 1
    build.load_kernels.cache_clear()
    monkeypatch.delattr(Compiler, "run")
    check_row_sums(1)


def test_a_damaged_build_is_replaced(fresh_cache, tmp_path, monkeypatch):
    check_row_sums(1)
    copy = shutil.copytree(fresh_cache, tmp_path / "copy")  # the original is mapped into memory
    [library] = copy.glob("emulator/*")
    library.write_bytes(library.read_bytes()[:2000])
    monkeypatch.setenv("MIRGEN_CACHE_DIR", str(copy))
    build.load_kernels.cache_clear()
    check_row_sums(1)
    assert library.stat().st_size > 2000


def test_an_unwritable_cache_is_done_without(fresh_cache):
    fresh_cache.write_text("a file, where the folder should be")
    check_row_sums(1)
