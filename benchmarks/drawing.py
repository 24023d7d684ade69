"""Shapes that are drawn from a seed, so that nothing can be fitted to them."""

import math
import os
import random

SEED = int(os.environ.get("MIRGEN_BENCHMARK_SEED", "0"))


def between(rng: random.Random, low: int, high: int) -> int:
    """Evenly over the logarithms."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))
