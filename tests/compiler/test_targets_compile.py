import pytest

from mirgen.backends.cuda.nvrtc import compile_cubin, run_nvrtc
from mirgen.cli.selection import launchers_in, pick_variant
from mirgen.plan.targets import TARGETS

VARIANTS = [variant for launcher in launchers_in(None) for variant in launcher.listed_variants]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant.label)
def test_a_stock_variant_stays_in_registers(variant, target):
    # Several rules may share a kernel.
    kernels = {one.source: one for one in variant.plan.kernels if one.runs_on(target.capability)}
    for kernel in kernels.values():
        resources = compile_cubin(kernel.source, target).resources
        assert kernel.entry in resources
        for entry, used in resources.items():
            assert (used.spill_bytes, used.stack_bytes) == (0, 0), entry


def ptx_of(source, target):
    return run_nvrtc(source, target, (), "PTX")[0].decode()


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize(
    ("words", "instruction", "first_capability"),
    [
        ("quantize format=mxfp8", "cvt.rn.satfinite.e4m3x2.f32", 89),
        ("quantize format=mxfp4", "cvt.rn.satfinite.e2m1x2.f32", 100),
        ("dequantize q=mxfp8", "cvt.rn.f16x2.e4m3x2", 89),
        ("dequantize q=mxfp4", "cvt.rn.f16x2.e2m1x2", 100),
    ],
)
def test_conversions_use_the_hardware_where_there_is_some(
    words, instruction, first_capability, target
):
    [kernel] = pick_variant(words.split())[1].plan.kernels
    assert (instruction in ptx_of(kernel.source, target)) == (target.capability >= first_capability)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_fp4_conversion_needs_no_macro_that_nvrtc_12_8_lacks(target):
    [kernel] = pick_variant(["quantize", "format=mxfp4"])[1].plan.kernels
    source = "#undef __CUDA_ARCH_FAMILY_SPECIFIC__\n#undef __CUDA_ARCH_SPECIFIC__\n" + kernel.source
    assert ("e2m1x2" in ptx_of(source, target)) == (target.capability >= 100)
    assert "e2m1x2" not in ptx_of("#define SOFTWARE_CVT\n" + source, target)
