"""Takes a spec through generate, warm, import and a checked call. It leaves no file behind."""

import importlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import mirgen as mg
from mirgen import ops

SPEC = Path(__file__).resolve().with_name("norm_spec.py")
# NVFP4 has one bit of mantissa, which costs normal data about 10%.
TOLERANCE = 0.12


def run_mirgen(folder: str, *arguments: str) -> None:
    print("$ mirgen", *arguments, flush=True)
    if subprocess.call([sys.executable, "-m", "mirgen", *arguments], cwd=folder):
        sys.exit(1)


def choose_device() -> tuple[str, Callable[[Any], Any], Callable[[Any], Any]]:
    """Its name, and the functions that copy an array to it and back."""
    try:
        import cupy

        name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    except (ImportError, RuntimeError):
        return "the CPU, since CuPy finds no GPU", np.asarray, np.asarray
    return f"the GPU ({name})", cupy.asarray, cupy.asnumpy


def checked_call(norm_to_nvfp4: Callable[..., Any]) -> None:
    device, upload, download = choose_device()
    rng = np.random.default_rng(0)
    x = rng.standard_normal((64, 4096)).astype(np.float16)
    weight = rng.uniform(0.5, 1.5, 4096).astype(np.float16)
    quantized = norm_to_nvfp4(upload(x), upload(weight), 0.01)
    print(f"Ran norm_to_nvfp4 on {device}: {quantized}")

    wide = x.astype(np.float64)
    exact = wide / np.sqrt(np.mean(wide**2, axis=-1, keepdims=True) + 1e-6) * weight
    decoded = download(ops.dequantize(quantized, mg.f32))
    error = np.linalg.norm(decoded - exact) / np.linalg.norm(exact)
    if not error < TOLERANCE:
        sys.exit(f"FAILED: the result is {error:.1%} away from the float64 formula")
    print(f"OK: the result is {error:.1%} away from the float64 formula, as 4-bit values should be")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MIRGEN_CACHE_DIR"] = str(Path(folder, "cache"))
        os.environ.pop("MIRGEN_NO_COMPILE", None)
        run_mirgen(folder, "generate", str(SPEC), "--out", "demo_kernels")
        run_mirgen(folder, "warm", "demo_kernels")
        print(">>> from demo_kernels import norm_to_nvfp4")
        sys.path.insert(0, folder)
        checked_call(importlib.import_module("demo_kernels").norm_to_nvfp4)


if __name__ == "__main__":
    main()
