"""Products with FP8, INT8 and INT4 operands, and a mixture-of-experts layer in block FP8.

The products' activations are quantized beforehand. The layer quantizes its own, and is timed so.
"""

from collections.abc import Sequence
from functools import partial

import mirgen as mg
from benchmarks.cases import Case, Contender, Table, better_of, mean_over
from benchmarks.checking import FORMAT_TOLERANCE
from benchmarks.peers import torch_fp8
from benchmarks.product_cases import HUMMING, TOKEN_COUNTS, Dense, Lineup, Pairing, dense, grouped
from benchmarks.routing import Load
from benchmarks.suites.moe import BF16_LAYER, QWEN3, quantizing_layer

CUBLAS, SCALED_MM = "cuBLASLt", "_scaled_mm"

INT4 = mg.Format("int4", mg.i4, 128, mg.bf16)
INT4_ZERO = mg.Format("int4_zero", mg.u4, 128, mg.bf16, zero="integer")

BLOCK_FP8 = Pairing(mg.fp8_block128, mg.fp8_group128)
_DENSE_SIDE = 8192
_WITH_HUMMING = Lineup(FORMAT_TOLERANCE)


def tables() -> list[Table]:
    return [
        _dense_block_fp8(),
        _by_row(),
        _grouped_block_fp8(),
        _zero_points(),
        _four_bits_by_fp8(),
        _layer(),
    ]


def _dense_block_fp8() -> Table:
    cases = _dense(BLOCK_FP8, with_torch(CUBLAS, torch_fp8.BY_BLOCK))
    return Table("Dense products in block FP8", cases, CUBLAS, [mean_over(cases)])


def _by_row() -> Table:
    fp8 = _dense(Pairing(mg.fp8_row, mg.fp8_row), with_torch(SCALED_MM, torch_fp8.BY_ROW))
    int8 = _dense(Pairing(mg.int8_row, mg.int8_row))
    means = [mean_over(fp8, " in FP8"), mean_over(int8, " in INT8"), mean_over(fp8 + int8)]
    rival = better_of(SCALED_MM, HUMMING)
    return Table("Dense products with a scale for each row", fp8 + int8, rival, means)


def _grouped_block_fp8() -> Table:
    cases = _grouped(BLOCK_FP8)
    return Table("Grouped products in block FP8", cases, HUMMING, [mean_over(cases)])


def _zero_points() -> Table:
    pairing, lineup = Pairing(INT4_ZERO), Lineup(FORMAT_TOLERANCE, as_stored=True)
    kinds = _dense(pairing, lineup), _grouped(pairing, lineup)
    means = [
        mean_over([case for cases in kinds for case in cases[:-1]], " at 1 to 256 tokens"),
        mean_over([cases[-1] for cases in kinds], " at 4,096 tokens"),
    ]
    return Table("INT4 weights with zero points, times bf16", kinds[0] + kinds[1], HUMMING, means)


def _four_bits_by_fp8() -> Table:
    cases = [
        case
        for kind in (_dense, _grouped)
        for format in (INT4, mg.mxfp4)
        for case in kind(Pairing(format, mg.fp8_row), token_counts=TOKEN_COUNTS[-2:])
    ]
    return Table("4-bit weights times FP8", cases, HUMMING, [mean_over(cases)])


def _layer() -> Table:
    cases = [quantizing_layer(QWEN3, mg.fp8_block128, mg.fp8_group128, one) for one in TOKEN_COUNTS]
    return Table("MoE layers in block FP8", cases, BF16_LAYER, [mean_over(cases)])


def with_torch(column: str, recipe: torch_fp8.Recipe) -> Lineup:
    peer = Contender(column, partial(Dense.torch_fp8, recipe=recipe))
    return Lineup(FORMAT_TOLERANCE, others=[peer])


def _dense(
    pairing: Pairing, lineup: Lineup = _WITH_HUMMING, token_counts: Sequence[int] = TOKEN_COUNTS
) -> list[Case]:
    return [dense(tokens, _DENSE_SIDE, _DENSE_SIDE, pairing, lineup) for tokens in token_counts]


def _grouped(
    pairing: Pairing, lineup: Lineup = _WITH_HUMMING, token_counts: Sequence[int] = TOKEN_COUNTS
) -> list[Case]:
    loads = [Load(tokens, QWEN3.experts, QWEN3.top_k) for tokens in token_counts]
    n, k = 2 * QWEN3.intermediate, QWEN3.hidden
    return [grouped(QWEN3.name, load, n, k, pairing, lineup) for load in loads]
