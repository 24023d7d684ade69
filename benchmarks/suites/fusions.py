"""Eight fusions that people write by hand, at the sizes of real models."""

import runpy
from functools import partial, reduce
from pathlib import Path

import torch

import mirgen as mg
from benchmarks.cases import Case, Table, mean_over
from benchmarks.inputs import GLOBAL_SCALE, integers, normal, permutation, scalar, stored_bytes
from benchmarks.peers import row_formulas
from benchmarks.row_cases import COMPILED, Arguments, RowOperator
from mirgen import ops

TOKENS = 16_384

# By path, since examples/ is not a package.
_EXAMPLES = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fusions.py"))


def tables() -> list[Table]:
    cases = [
        add_rms_norm_quantize(TOKENS, hidden=4096),
        gated_quantize(TOKENS, hidden=14_336),
        qk_norm_rope_cache(TOKENS, heads=32, kv_heads=8, head_dim=128),
        gated_rms_norm_fp8(TOKENS, heads=32, head_dim=128),
        hadamard_mxfp4(TOKENS, hidden=4096, block=32),
        combine_add_rms_norm(TOKENS, top_k=10, hidden=2048),
        ada_layer_norm_nvfp4(batch=16, tokens=1024, hidden=3072),
        soft_capped_softmax(256, vocabulary=151_936),
    ]
    return [Table("Fusions", cases, COMPILED, [mean_over(cases)])]


def add_rms_norm_quantize(tokens: int, hidden: int) -> Case:
    operator = RowOperator(
        partial(ops.add_rms_norm_quantize, format=mg.nvfp4, layout="tiled"),
        row_formulas.add_rms_norm_nvfp4,
        lambda: {
            "x": normal(tokens, hidden),
            "residual": normal(tokens, hidden),
            "weight": normal(hidden),
            "global_scale": scalar(GLOBAL_SCALE),
        },
        per_row=("x", "residual"),
        quantizes=True,
        mutated={"residual": None},
    )
    traffic = 3 * stored_bytes(tokens * hidden) + stored_bytes(tokens * hidden, mg.nvfp4)
    return operator.case(f"add_rms_norm_quantize nvfp4 {tokens}x{hidden}", traffic)


def gated_quantize(tokens: int, hidden: int) -> Case:
    operator = RowOperator(
        partial(ops.gated_quantize, format=mg.nvfp4, layout="tiled"),
        row_formulas.swiglu_nvfp4,
        lambda: {"x": normal(tokens, 2 * hidden), "global_scale": scalar(GLOBAL_SCALE)},
        quantizes=True,
    )
    traffic = 2 * stored_bytes(tokens * hidden) + stored_bytes(tokens * hidden, mg.nvfp4)
    return operator.case(f"gated_quantize nvfp4 {tokens}x{hidden}", traffic)


def qk_norm_rope_cache(tokens: int, heads: int, kv_heads: int, head_dim: int) -> Case:
    def make_arguments() -> Arguments:
        angles = normal(tokens, head_dim // 2, dtype=torch.float32)
        return {
            "q": normal(tokens, heads, head_dim),
            "k": normal(tokens, kv_heads, head_dim),
            "v": normal(tokens, kv_heads, head_dim),
            "q_weight": normal(head_dim),
            "k_weight": normal(head_dim),
            "cos_sin": torch.cat([angles.cos(), angles.sin()], -1),
            "positions": integers(tokens, below=tokens),
            "k_cache": normal(tokens, kv_heads, head_dim).to(torch.float8_e4m3fn),
            "v_cache": normal(tokens, kv_heads, head_dim).to(torch.float8_e4m3fn),
            "slots": permutation(tokens),
            "k_scale": scalar(0.1),
            "v_scale": scalar(0.1),
        }

    operator = RowOperator(
        ops.qk_norm_rope_cache,
        row_formulas.qk_norm_rope_cache,
        make_arguments,
        per_row=("q", "k", "v", "positions", "slots"),
        tolerance=0.005,
        mutated={"k_cache": "slots", "v_cache": "slots"},
    )
    # q comes and goes in bf16, k and v come in bf16 and go in FP8, and the angles are f32.
    traffic = tokens * head_dim * (4 * heads + 2 * 3 * kv_heads + 4)
    name = f"qk_norm_rope_cache {tokens}x({heads}+{kv_heads})x{head_dim}"
    return operator.case(name, traffic)


def gated_rms_norm_fp8(tokens: int, heads: int, head_dim: int) -> Case:
    shape, count = (tokens, heads, head_dim), tokens * heads * head_dim
    operator = RowOperator(
        ops.gated_rms_norm_fp8,
        row_formulas.gated_rms_norm_fp8,
        lambda: {"x": normal(*shape), "gate": normal(*shape), "weight": normal(head_dim)},
        per_row=("x", "gate"),
        tolerance=0.005,
    )
    traffic = 2 * stored_bytes(count) + stored_bytes(count, mg.fp8_group128)
    return operator.case(f"gated_rms_norm_fp8 {tokens}x{heads}x{head_dim}", traffic)


def hadamard_mxfp4(tokens: int, hidden: int, block: int) -> Case:
    def make_arguments() -> Arguments:
        x = normal(tokens, hidden)
        stages = [torch.tensor([[1, 1], [1, -1]])] * (block.bit_length() - 1)
        return {"x": x, "hadamard": (reduce(torch.kron, stages) * block**-0.5).to(x)}

    operator = RowOperator(
        # Only the peer needs the matrix.
        lambda x, hadamard: _EXAMPLES["hadamard_mxfp4"](x, block),
        row_formulas.hadamard_mxfp4,
        make_arguments,
        quantizes=True,
    )
    traffic = stored_bytes(tokens * hidden) + stored_bytes(tokens * hidden, mg.mxfp4)
    return operator.case(f"hadamard_mxfp4 by {block} {tokens}x{hidden}", traffic)


def combine_add_rms_norm(tokens: int, top_k: int, hidden: int) -> Case:
    operator = RowOperator(
        _EXAMPLES["combine_add_rms_norm"],
        row_formulas.combine_add_rms_norm,
        lambda: {
            "expert_outputs": normal(tokens, top_k, hidden),
            "routing": normal(tokens, top_k, dtype=torch.float32).softmax(-1),
            "shared": normal(tokens, hidden),
            "shared_gate": normal(tokens, 1),
            "residual": normal(tokens, hidden),
            "weight": normal(hidden),
        },
        per_row=("expert_outputs", "routing", "shared", "shared_gate", "residual"),
        tolerance=0.001,
        mutated={"residual": None},
    )
    traffic = (top_k + 4) * stored_bytes(tokens * hidden)
    return operator.case(f"combine_add_rms_norm {tokens}x{top_k}x{hidden}", traffic)


def ada_layer_norm_nvfp4(batch: int, tokens: int, hidden: int) -> Case:
    operator = RowOperator(
        _EXAMPLES["ada_layer_norm_nvfp4"],
        row_formulas.ada_layer_norm_nvfp4,
        lambda: {
            "x": normal(batch, tokens, hidden),
            "scale": normal(batch, hidden, std=0.2),
            "shift": normal(batch, hidden, std=0.2),
            "global_scale": scalar(GLOBAL_SCALE),
        },
        per_row=("x", "scale", "shift"),
        quantizes=True,
    )
    count = batch * tokens * hidden
    traffic = stored_bytes(count) + stored_bytes(count, mg.nvfp4)
    return operator.case(f"ada_layer_norm_nvfp4 {batch}x{tokens}x{hidden}", traffic)


def soft_capped_softmax(rows: int, vocabulary: int) -> Case:
    operator = RowOperator(
        _EXAMPLES["soft_capped_softmax"],
        row_formulas.soft_capped_softmax,
        lambda: {"logits": normal(rows, vocabulary, std=3)},
        per_row=("logits",),
        tolerance=0.005,
    )
    traffic = rows * vocabulary * (2 + 4)
    return operator.case(f"soft_capped_softmax {rows}x{vocabulary}", traffic)
