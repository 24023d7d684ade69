"""What a decode step does besides its products: attention, sampling, and recurrent state."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import attrs
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import inputs
from benchmarks.cases import Case, Contender, Table, Trial, mean_over
from benchmarks.checking import LAYER_TOLERANCE, WrongResultError, require_close
from benchmarks.inputs import normal, permutation
from benchmarks.peers.compiling import compiled
from benchmarks.row_cases import COMPILED
from examples.specs.delta_rule import delta_rule
from mirgen import ops

CUDNN, EAGER = "cuDNN", "PyTorch"
HEADS, KV_HEADS, DIM, PAGE = 32, 4, 128, 16
SHAPES = ((1, 4096), (1, 32_768), (16, 4096), (128, 1024))
VOCABULARY, TOP_K, TOP_P = 151_936, 50, 0.9
_BF16_CACHE, _SHORT = "bf16 cache", "context of 128"

ours = partial(Contender, "mirgen", is_peer=False)


def tables() -> list[Table]:
    by_batch = Contender("not invariant", partial(Keys.paged, batch_invariant=False), is_peer=False)
    rivals = by_batch, Contender(CUDNN, Keys.cudnn)
    beside_cudnn = [
        _attention(f"attention {batch} x {context}", batch, context, *rivals)
        for batch, context in SHAPES
    ]
    wide = Contender(_BF16_CACHE, Keys.paged, is_peer=False)
    narrow = [
        _attention(f"attention FP8 {batch} x {context}", batch, context, wide, in_fp8=True)
        for batch, context in SHAPES
    ]
    sampling = [_sampling(rows, is_greedy) for is_greedy in (False, True) for rows in (1, 16, 256)]
    return [
        Table("Paged attention", beside_cudnn, CUDNN, [mean_over(beside_cudnn)]),
        Table("Paged attention with an FP8 cache", narrow, _BF16_CACHE),
        Table("A window of 128 in a context of 32,768", [_window(1), _window(16)], _SHORT),
        Table("Sampling", sampling, EAGER),
        Table("The gated delta rule", [_delta_rule(batch) for batch in (1, 64)], COMPILED),
    ]


@attrs.frozen(slots=False)
class Keys:
    """For each turn, contiguous keys and values, and the same in shuffled pages."""

    batch: int
    context: int
    turns: int

    @cached_property
    def _contiguous(self) -> list[list[torch.Tensor]]:
        shape = self.batch, KV_HEADS, self.context, DIM
        return [
            [normal(self.batch, HEADS, DIM), normal(*shape), normal(*shape)]
            for _ in range(self.turns)
        ]

    def paged(
        self, dtype: torch.dtype = torch.bfloat16, window: int | None = None, **options: Any
    ) -> Trial:
        order = permutation(self.batch * self.context // PAGE)
        lengths = torch.full_like(order[: self.batch], self.context)

        def in_pages(rows: torch.Tensor) -> torch.Tensor:
            return rows.transpose(1, 2).reshape(-1, PAGE, KV_HEADS, DIM)[order.argsort()].to(dtype)

        arguments = [(q, in_pages(k), in_pages(v)) for q, k, v in self._contiguous]
        table = order.reshape(self.batch, -1)
        return Trial(
            lambda turn: ops.paged_attention(
                *arguments[turn], table, lengths, window=window, **options
            ),
            partial(self._check, dtype, window),
        )

    def cudnn(self) -> Trial:
        def call(turn: int) -> torch.Tensor:
            q, k, v = self._contiguous[turn]
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True)[:, :, 0]

        return Trial(call, partial(self._check, torch.bfloat16, None))

    def _check(self, dtype: torch.dtype, window: int | None, result: torch.Tensor) -> None:
        q, *caches = self._contiguous[-1]
        k, v = (one[:, :, -(window or 0) :].to(dtype).double() for one in caches)
        scores = q.double().reshape(self.batch, KV_HEADS, -1, DIM) @ k.mT / math.sqrt(DIM)
        require_close(result, (scores.softmax(-1) @ v).reshape(q.shape), LAYER_TOLERANCE)


def _attention(
    name: str, batch: int, context: int, *rivals: Contender, in_fp8: bool = False
) -> Case:
    own = partial(Keys.paged, dtype=torch.float8_e4m3fn if in_fp8 else torch.bfloat16)
    traffic = 2 * batch * context * KV_HEADS * DIM * (1 if in_fp8 else 2)
    return Case(name, partial(Keys, batch, context), [ours(own), *rivals], traffic)


def _window(batch: int) -> Case:
    def short(keys: Keys) -> Trial:
        return Keys(batch, 128, keys.turns).paged()

    def operands(turns: int) -> Keys:
        # Each holds a whole context, of which a call reads little.
        return Keys(batch, 32_768, turns if batch == 1 else 4)

    def cycling(prepare: Callable[[Keys], Trial], keys: Keys) -> Trial:
        trial = prepare(keys)
        return Trial(lambda turn: trial.call(turn % keys.turns), trial.check)

    contenders = [
        ours(partial(cycling, partial(Keys.paged, window=128))),
        Contender(_SHORT, partial(cycling, short), is_peer=False),
    ]
    return Case(f"window batch {batch}", operands, contenders, 4 * batch * 128 * KV_HEADS * DIM)


def _eager_sample(logits: torch.Tensor) -> torch.Tensor:
    values, ids = torch.topk(logits, TOP_K)
    p = values.float().softmax(-1)
    p = p.masked_fill(p.cumsum(-1) - p >= TOP_P, 0)
    # As vLLM draws, since torch.multinomial waits for the GPU.
    return ids.gather(-1, (p / torch.empty_like(p).exponential_()).argmax(-1, keepdim=True))[:, 0]


def _sampling(rows: int, is_greedy: bool) -> Case:
    def trial(draw: Callable[[torch.Tensor], Any], logits: list[torch.Tensor]) -> Trial:
        def check(tokens: torch.Tensor) -> None:
            better = (logits[-1] > logits[-1].gather(-1, tokens.long()[:, None])).sum(-1)
            if better.max() >= (1 if is_greedy else TOP_K):
                raise WrongResultError(f"a token has {int(better.max())} better ones")

        return Trial(lambda turn: draw(logits[turn]), check)

    def sample(logits: list[torch.Tensor]) -> Trial:
        seeds = torch.arange(rows, device=inputs.DEVICE)
        options: Any = {"temperature": 0} if is_greedy else {"top_k": TOP_K, "top_p": TOP_P}
        return trial(lambda one: ops.sample(one, seeds, **options), logits)

    eager = partial(torch.argmax, dim=-1) if is_greedy else _eager_sample
    return Case(
        f"sample {'greedy' if is_greedy else 'top-k 50, top-p 0.9'} {rows} x {VOCABULARY}",
        lambda turns: [normal(rows, VOCABULARY, std=3) for _ in range(turns)],
        [ours(sample), Contender(EAGER, partial(trial, eager))],
        2 * rows * VOCABULARY,
    )


def _delta_formula(
    q: Any, k: Any, v: Any, log_decay: Any, beta: Any, state: Any, ids: Any
) -> torch.Tensor:
    decayed = state[ids] * log_decay.exp()[..., None, None]
    error = (v - (k.float()[..., None] * decayed).sum(-2)) * beta[..., None]
    state[ids] = updated = decayed + k.float()[..., None] * error[:, :, None]
    result: torch.Tensor = (q.float()[..., None] * updated).sum(-2) / math.sqrt(DIM)
    return result.to(q.dtype)


def _delta_rule(batch: int) -> Case:
    def operands(turns: int) -> list[list[torch.Tensor]]:
        return [
            [
                *(normal(batch, HEADS, DIM, std=DIM**-0.5) for _ in "qkv"),
                *(sign * normal(batch, HEADS, dtype=torch.float32).sigmoid() for sign in (-1, 1)),
                normal(batch, HEADS, DIM, DIM, dtype=torch.float32),
                permutation(batch),
            ]
            for _ in range(turns)
        ]

    def trial(step: Callable[..., Any], given: list[list[torch.Tensor]]) -> Trial:
        arguments = [[one.clone() for one in turn] for turn in given]

        def check(result: torch.Tensor) -> None:
            fresh = [one.clone() for one in given[-1]]
            require_close(result, _delta_formula(*fresh), LAYER_TOLERANCE)
            require_close(arguments[-1][-2], fresh[-2], 1e-5)

        return Trial(lambda turn: step(*arguments[turn]), check)

    contenders = [
        ours(partial(trial, delta_rule)),
        Contender(COMPILED, lambda given: trial(compiled(_delta_formula), given)),
    ]
    return Case(f"delta rule batch {batch}", operands, contenders, 8 * batch * HEADS * DIM * DIM)
