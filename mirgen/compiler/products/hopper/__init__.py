"""The family for sm_90a: one warpgroup fills a ring of stages through TMA, and others empty it."""

from mirgen.compiler.products.family import Family
from mirgen.compiler.products.hopper.rules import default_rules
from mirgen.compiler.products.hopper.tiling import HopperTiling
from mirgen.compiler.products.hopper.trials import trials

HOPPER = Family(
    name="hopper",
    tiling=HopperTiling,
    rules=default_rules,
    trials=trials,
    # Scaling each block's sum would stall wgmma.
    takes=lambda problem: not any(one.scales_sums for one in problem.passes),
    limits="needs sm_90a, and cannot take f16 rows with e8m0 weight scales",
)
