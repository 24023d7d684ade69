import os
import re
import subprocess
import sys

import pytest
from checkpoint_support import MODELOPT, config_of, expert_shards, write_checkpoint
from folders import ROOT
from moe_support import EXPERTS, random_experts

import mirgen as mg
from mirgen.layers import Checkpoint

EXAMPLE = ROOT / "examples" / "expert_parallel.py"
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.mark.slow
@pytest.mark.backends("torch_cpu", "torch")
@pytest.mark.parametrize("ranks", [2, 4])
def test_several_ranks_match_one(backend, ranks, tmp_path):
    parts, saved = random_experts("nvfp4"), tmp_path / "result.pt"
    write_checkpoint(tmp_path, config_of(parts, **MODELOPT), *expert_shards(parts))
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    run = subprocess.run(
        [*torchrun, *LOOPBACK, EXAMPLE, tmp_path, f"--device={backend.device}", f"--save={saved}"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": first_gpu},
        capture_output=True, text=True, timeout=300, check=False,
    )  # fmt: skip
    assert run.returncode == 0, run.stderr
    shares = re.findall(r"holds experts (\d) to (\d)", run.stdout)
    held = [expert for first, last in shares for expert in range(int(first), int(last) + 1)]
    assert (len(shares), sorted(held)) == (ranks, list(range(EXPERTS)))

    x, ids, routing, summed = backend.torch.load(saved).values()
    whole = Checkpoint(tmp_path, backend.device).moe(0)(x, ids, routing, out_dtype=mg.f32)
    # The expert count picks the schedule, and so the order of sums and a few roundings to bf16.
    assert (summed - whole).norm() < 1e-3 * whole.norm()
