"""One MoE layer over several ranks, each of which loads only its own experts.

torchrun --nproc-per-node 2 examples/expert_parallel.py tests/data/checkpoints/gpt-oss-mxfp4
"""

import argparse
import os

import torch
from torch import distributed

import mirgen as mg
from mirgen import ops
from mirgen.layers import Checkpoint


def join_ranks(device: str) -> str:
    """Returns this rank's device."""
    if device == "cpu":
        distributed.init_process_group("gloo")
        return device
    gpus = torch.cuda.device_count()
    index = int(os.environ["LOCAL_RANK"]) % gpus
    torch.cuda.set_device(index)
    # NCCL refuses ranks that share a GPU.
    distributed.init_process_group(
        "nccl" if int(os.environ["LOCAL_WORLD_SIZE"]) <= gpus else "gloo"
    )
    return f"cuda:{index}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="a checkpoint")
    parser.add_argument("--layer", type=int, default=0)
    parser.add_argument("--tokens", type=int, default=33)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument("--save", help="a file for the inputs and the result")
    options = parser.parse_args()

    device = join_ranks(options.device)
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    checkpoint = Checkpoint(options.folder, device)
    config = checkpoint.config
    if not config.experts or not config.top_k or config.experts < ranks:
        parser.error(f"{ranks} ranks need as many experts, but the model has {config.experts}")
    mine = range(rank * config.experts // ranks, (rank + 1) * config.experts // ranks)
    layer = checkpoint.moe(options.layer, experts=mine)
    print(f"rank {rank} holds experts {mine[0]} to {mine[-1]} on {device}", flush=True)

    # Every rank has the same tokens and routing, as it would after attention and the router.
    torch.manual_seed(0)
    dtype = getattr(torch, config.dtype.numpy.name)
    x = torch.randn(options.tokens, config.hidden_size).to(device, dtype)
    logits = torch.randn(options.tokens, config.experts).to(device, dtype)
    ids, routing = ops.route(logits, config.top_k)

    # Another rank's experts add nothing here. In f32, the sum over ranks is rounded only once.
    y = layer(x, ids, routing, out_dtype=mg.f32)
    distributed.all_reduce(y)

    if rank == 0:
        print(f"the sum of {ranks} ranks has shape {tuple(y.shape)} and norm {y.norm():.6g}")
        if options.save:
            torch.save({"x": x, "ids": ids, "routing": routing, "y": y}, options.save)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
