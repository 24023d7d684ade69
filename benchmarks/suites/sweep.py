"""Dense products on the shapes of published models, at token counts that are drawn from a seed."""

import random
from collections.abc import Iterator
from operator import methodcaller

import mirgen as mg
from benchmarks import projections
from benchmarks.cases import Case, Contender, Table, better_of, mean_over
from benchmarks.checking import PRODUCT_TOLERANCE
from benchmarks.drawing import SEED, between
from benchmarks.peers import torch_fp8
from benchmarks.product_cases import HUMMING, Lineup, Pairing, dense
from benchmarks.suites.formats import BLOCK_FP8, CUBLAS, with_torch

_CASES_OF_A_KIND, _MOST_TOKENS, _FEW_TOKENS = 16, 8192, 256
_PLAIN_CUBLAS = "cuBLAS"


def tables() -> list[Table]:
    rng = random.Random(SEED)

    def drawn(pairing: Pairing, lineup: Lineup, steps: tuple[int, int]) -> dict[int, Case]:
        return {
            tokens: dense(tokens, n, k, pairing, lineup, f"sweep {n}x{k}")
            for tokens, n, k in sorted(_sizes(rng, *steps))
        }

    plain = Lineup(PRODUCT_TOLERANCE, others=[Contender(_PLAIN_CUBLAS, methodcaller("bf16"))])
    # The steps are what the format and the peers need of N and K.
    four_bits = drawn(Pairing(mg.nvfp4), Lineup(PRODUCT_TOLERANCE), (8, 32))
    bf16 = [*drawn(Pairing(None), plain, (8, 8)).values()]
    fp8 = [*drawn(BLOCK_FP8, with_torch(CUBLAS, torch_fp8.BY_BLOCK), (128, 512)).values()]
    few = [case for tokens, case in four_bits.items() if tokens <= _FEW_TOKENS]
    every = [*four_bits.values()]
    means = [mean_over(few, f" at up to {_FEW_TOKENS} tokens"), mean_over(every)]
    return [
        Table(f"NVFP4, seed {SEED}", every, HUMMING, means),
        Table(f"bf16, seed {SEED}", bf16, _PLAIN_CUBLAS, [mean_over(bf16)]),
        Table(f"Block FP8, seed {SEED}", fp8, better_of(CUBLAS, HUMMING), [mean_over(fp8)]),
    ]


def _sizes(rng: random.Random, n_step: int, k_step: int) -> Iterator[tuple[int, int, int]]:
    """Distinct token counts, none a power of two, each with an N and a K."""
    shapes = [(n, k) for n, k in projections.shapes() if not (n % n_step or k % k_step)]
    counts: set[int] = set()
    while len(counts) < _CASES_OF_A_KIND:
        tokens = between(rng, 1, _MOST_TOKENS)
        if tokens.bit_count() > 1 and tokens not in counts:
            counts.add(tokens)
            yield tokens, *rng.choice(shapes)
