"""Run as a program, prints the microseconds of the first call of an operator that is new to it."""

import time

import numpy as np

import mirgen as mg

tokens = mg.Dim("tokens")
hidden = mg.Dim("hidden", static=True)


@mg.operator(x=mg.Tensor(mg.f16, tokens, hidden), weight=mg.Tensor(mg.f16, hidden))
def rms_norm_mxfp8(x: mg.Value, weight: mg.Value) -> mg.Value:
    return mg.quantize((x * mg.rsqrt(mg.mean(x * x) + 1e-6) * weight).to(mg.f16), mg.mxfp8)


def main() -> None:
    import cupy

    x = np.random.default_rng(0).standard_normal((16, 4096)).astype(np.float16)
    on_device = cupy.asarray(x), cupy.asarray(x[0])
    cupy.cuda.runtime.deviceSynchronize()
    started = time.perf_counter()
    result = rms_norm_mxfp8(*on_device)
    cupy.cuda.runtime.deviceSynchronize()
    elapsed = time.perf_counter() - started
    if np.mean(result.data.get() != rms_norm_mxfp8(x, x[0]).data) > 1e-3:
        raise SystemExit("the result differs from the reference")
    print(1e6 * elapsed)


if __name__ == "__main__":
    main()
