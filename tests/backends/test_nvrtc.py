import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from mirgen.backends.cuda.nvrtc import compile_cubin, nvrtc_version
from mirgen.errors import MirgenError
from mirgen.plan.targets import DEFAULT_TARGET, TARGETS, parse_target


def kernel(body, name="kernel"):
    return f'extern "C" __global__ void {name}(float* p, int i) {{\n{body}\n}}\n'


def image_of(body, *options):
    return compile_cubin(kernel(body), DEFAULT_TARGET, options).image


def error_of(source, *options):
    with pytest.raises(MirgenError) as caught:
        compile_cubin(source, DEFAULT_TARGET, options)
    return str(caught.value)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_compiles_for_each_target_without_a_toolkit(target, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_HOME", raising=False)
    source = kernel(
        f"static_assert(__CUDA_ARCH__ == {target.capability}0 && __cplusplus == 201703);"
    )
    cubin = compile_cubin(source, target)
    assert cubin.image.startswith(b"\x7fELF")
    assert cubin.nvrtc_version == nvrtc_version() >= (12, 0)


def test_floating_point_is_as_written():
    assert image_of("p[0] = p[1] * p[2] + p[3] / p[4];") == image_of(
        "p[0] = p[1] * p[2] + p[3] / p[4];", "--ftz=false", "--prec-div=true"
    )
    assert image_of("p[0] = p[1] * p[2] + p[3];") != image_of("p[0] = fmaf(p[1], p[2], p[3]);")


def test_options_reach_the_compiler():
    assert image_of("p[0] = VALUE;", "-DVALUE=1") != image_of("p[0] = VALUE;", "-DVALUE=2")


def test_each_entry_point_has_its_own_resources_every_time():
    source = (
        kernel("p[0] = 1;", "plain")
        + kernel("__shared__ float s[100]; s[i] = p[1]; __syncthreads(); p[0] = s[1];", "shared")
        + kernel("volatile float a[64]; a[i] = p[1]; p[0] = a[i + 1];", "stack")
    )
    resources = compile_cubin(source, parse_target("sm_80")).resources
    assert {name: (used.shared_bytes, used.stack_bytes) for name, used in resources.items()} == {
        "plain": (0, 0),
        "shared": (400, 0),
        "stack": (0, 256),
    }
    assert all(used.registers > 0 and used.spill_bytes == 0 for used in resources.values())
    assert compile_cubin(source, parse_target("sm_80")).resources == resources


def test_spills_are_reported():
    source = kernel("""
        volatile float* q = p;
        float a[64];
        #pragma unroll
        for (int k = 0; k < 64; ++k) a[k] = q[k];
        #pragma unroll
        for (int k = 0; k < 64; ++k) q[k] = a[63 - k];
    """)
    used = compile_cubin(source, DEFAULT_TARGET, ("--maxrregcount=32",)).resources["kernel"]
    assert used.registers <= 32
    assert used.spill_bytes > 0


def test_an_error_shows_the_first_diagnostics_at_the_templates_lines():
    mistakes = "\n".join(f"unknown_{n} = 1;" for n in range(10))
    assert error_of(kernel(f'int unused;\n#line 40 "mine.cu.j2"\n{mistakes}')).splitlines() == [
        "does not compile for sm_90a:",
        '  mine.cu.j2(40): error: identifier "unknown_0" is undefined',
        '  mine.cu.j2(41): error: identifier "unknown_1" is undefined',
        '  mine.cu.j2(42): error: identifier "unknown_2" is undefined',
        "  and 7 more",
    ]


def test_errors_from_the_other_stages_are_shown():
    assert "'nonsense'" in error_of(kernel('asm volatile("nonsense;");'))
    assert '"missing.h"' in error_of("#include <missing.h>\n")
    assert "--nonsense" in error_of(kernel(""), "--nonsense")


def test_a_target_newer_than_nvrtc_says_what_to_install():
    with pytest.raises(MirgenError, match=r"NVRTC \d+\.\d+ does not know sm_990a.*pip install"):
        compile_cubin(kernel(""), parse_target("sm_990"))


def test_threads_do_not_mix_their_programs():
    names = [f"kernel_{n}" for n in range(8)]
    with ThreadPoolExecutor(len(names)) as pool:
        cubins = pool.map(lambda name: compile_cubin(kernel("", name), DEFAULT_TARGET), names)
    assert [list(cubin.resources) for cubin in cubins] == [[name] for name in names]


def test_python_keeps_running_during_a_compile():
    nvrtc_version()
    ticks = [time.monotonic()]
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(image_of, "#pragma unroll\nfor (int k = 0; k < 96; ++k) p[k] /= p[i];")
        while not slow.done():
            time.sleep(0.001)
            ticks.append(time.monotonic())
    longest_pause = max(after - before for before, after in pairwise(ticks))
    assert slow.result()
    assert longest_pause < 0.8 * (ticks[-1] - ticks[0])
