"""Builds a random, well-formed operator from a seed, out of the whole language."""

import inspect
import math
import operator
import random

import mirgen as mg

tokens, batch, entries, slots = map(mg.Dim, ("tokens", "batch", "entries", "slots"))

FLOATS = (mg.bf16, mg.f16, mg.f32, mg.e4m3)
INTEGERS = (mg.i32, mg.u32, mg.i64, mg.u8, mg.i8)
FORMATS = (
    *(mg.nvfp4, mg.mxfp4, mg.mxfp8, mg.fp8_group128, mg.fp8_row),
    mg.Format("pairs", mg.e2m1, 2, mg.e8m0, "floor"),
    mg.Format("sixes", mg.e2m1, 6, mg.f32),
    mg.Format("eights", mg.e4m3, 8, mg.e4m3, global_scale=True),
    mg.Format("wide", mg.e4m3, 24, mg.e8m0, global_scale=True),
    mg.Format("fp4_row", mg.e2m1, None, mg.e4m3),
)
# The two static axes of most tensors.
SIZES = (
    *((1, 1), (1, 7), (3, 5), (2, 6), (4, 8), (3, 16), (5, 24), (2, 64), (7, 32), (3, 128)),
    *((8, 128), (33, 2), (9, 113), (5, 576), (12, 3072), (1, 40_001)),
)
FUNCTIONS = (
    *(mg.exp, mg.tanh, mg.sigmoid, mg.silu, mg.gelu_erf, mg.gelu_tanh, mg.abs, operator.neg),
    *(mg.sin, mg.cos, mg.exp2, mg.round, mg.floor, mg.ceil),
)
REDUCTIONS = (mg.sum, mg.mean, mg.max, mg.min)
ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, mg.minimum, mg.maximum)
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
INTEGER_ARITHMETIC = (
    *(operator.floordiv, operator.mod, operator.lshift, operator.rshift),
    *(operator.and_, operator.or_, operator.xor),
)
MAX_ELEMENTS = 100_000


def is_static(size):
    return isinstance(size, int)


def elements(shape):
    return math.prod(filter(is_static, shape))


def static_axes(value):
    return [axis for axis, size in enumerate(value.shape) if is_static(size)]


def split(shape):
    """The axes up to the last run-time one, and those after it."""
    cut = max((axis + 1 for axis, size in enumerate(shape) if not is_static(size)), default=0)
    return shape[:cut], shape[cut:]


def along(axis, key):
    return (*[slice(None)] * axis, key)


def is_float(value):
    return isinstance(value.dtype, mg.Format) or value.dtype.kind == "float"


class Body:
    """Each step makes a value from earlier ones, or None where it does not apply."""

    def __init__(self, seed, given):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.given = given
        self.values = [value for value in given.values() if value is not None and value.shape]
        self.stored = set()

    def results(self):
        steps = (
            *(self.function, self.arithmetic, self.arithmetic, self.arithmetic, self.select),
            *(self.integers, self.cast, self.slice, self.slice, self.reshape, self.join),
            *(self.reduce, self.normalize, self.gather, self.butterfly, self.round_trip),
            *(self.store, self.transpose, self.view, self.take_along, self.scan, self.contract),
            *(self.over_span, self.draw),
        )
        ends = []
        for _ in range(self.pick((1, 1, 2, 3))):
            value = self.given[self.pick(("x", "x", "y", "state", "cube"))]
            value = self.pick(self.values) if value is None or self.chance(0.3) else value
            for _ in range(self.random.randint(1, 7)):
                made = self.pick(steps)(value)
                if made is not None and elements(made.shape) <= MAX_ELEMENTS:
                    value = made
                    self.values.append(value)
            if self.chance(0.25):
                self.store(value)
            quantized = self.quantize(value) if self.chance(0.4) else None
            ends.append(value if quantized is None else quantized)
        if self.stored and self.chance(0.3):
            return None
        return ends[0] if len(ends) == 1 else {f"r{n}": end for n, end in enumerate(ends)}

    def chance(self, probability):
        return self.random.random() < probability

    def fit(self, value, shape):
        """`value` cut or repeated until it broadcasts to `shape`, or None."""
        (own, _), (rows, rest) = split(value.shape), split(shape)
        if own and own != rows[-len(own) :]:
            return None
        wanted = [size if self.chance(0.8) else 1 for size in rest]
        flat, count = value.reshape(*own, elements(value.shape[len(own) :])), math.prod(wanted)
        if flat.shape[-1] * 3 < count:
            return flat[..., 0].reshape(*own, *[1] * len(rest))
        flat = mg.concat([flat] * 3) if flat.shape[-1] < count else flat
        start = self.pick((0, flat.shape[-1] - count))
        return flat[..., start : start + count].reshape(*own, *wanted)

    def partner(self, shape, floats=True):
        options = [one for one in self.values if floats or not is_float(one)]
        other = self.fit(self.pick(options[-4:] if self.chance(0.5) else options), shape)
        if other is not None and self.chance(0.85):
            return other
        numbers = (3, -2, self.given["count"], tokens)
        return self.pick((*numbers, 0.37, self.given["alpha"]) if floats else numbers)

    def function(self, value):
        if self.chance(0.3):
            return self.pick((mg.sqrt, mg.rsqrt, mg.log, mg.log1p))(abs(value) + 0.5)
        return self.pick(FUNCTIONS)(value)

    def arithmetic(self, value):
        operands = self.random.sample([value, self.partner(value.shape)], 2)
        return self.pick(ARITHMETIC)(*operands)

    def select(self, value):
        test = self.pick(COMPARISONS)(value, self.partner(value.shape))
        if self.chance(0.3):
            test = self.pick((operator.and_, operator.or_, operator.xor))(~test, value > 0)
        return test if self.chance(0.2) else mg.where(test, value, self.partner(value.shape))

    def integers(self, value):
        whole = (value * 20).to(self.pick(INTEGERS)) if is_float(value) else value
        other = self.partner(value.shape, floats=False)
        if value.shape and self.chance(0.3):
            other = mg.arange(value.shape[-1])
        return self.pick(INTEGER_ARITHMETIC)(whole, other)

    def cast(self, value):
        return value.to(self.pick(FLOATS if self.chance(0.8) else INTEGERS))

    def slice(self, value):
        if not static_axes(value):
            return value[..., None]
        axis = self.pick(static_axes(value))
        size = value.shape[axis]
        low = self.random.randrange(size)
        high = self.random.randint(low + 1, size)
        keys = (
            *(slice(None, None, -1), slice(size // 2, None), slice(size > 1, None, 2), low),
            *(slice(low, high, self.pick((1, 1, 2, 3))), slice(high, None, -self.pick((1, 2, 5)))),
            *(slice(None, None, 4), None),
        )
        return value[along(axis, self.pick(keys))]

    def reshape(self, value):
        rows, rest = split(value.shape)
        count = math.prod(rest)
        part = self.pick([part for part in range(1, 130) if count % part == 0])
        return value.reshape(*rows, *self.pick(((part, -1), (-1, part), (count,))))

    def join(self, value):
        other = self.pick((self.function, self.arithmetic, self.cast))(value)
        if not static_axes(value) or self.chance(0.4):
            axis = self.random.randint(0, len(value.shape))
            return mg.stack([value, other, value][: self.pick((2, 3))], axis=axis)
        axis = self.pick(static_axes(value))
        cut = self.pick((0, value.shape[axis] // 2, self.random.randrange(value.shape[axis])))
        return mg.concat([other[along(axis, slice(cut, None))], value], axis=axis)

    def reduce(self, value):
        axes = range(len(value.shape)) if self.chance(0.3) else static_axes(value)
        return self.pick(REDUCTIONS)(value, self.pick(axes)) if axes else None

    def transpose(self, value):
        return value.transpose(self.random.sample(range(len(value.shape)), len(value.shape)))

    def exact(self):
        """An input, since no bound holds for the bits or the order of what is approximate."""
        return self.given[self.pick(("x", "weight"))]

    def view(self, _):
        value = self.exact()
        twins = {mg.f32: mg.i32, mg.bf16: mg.f16, mg.f16: mg.bf16, mg.e4m3: mg.i8}
        return value.view(twins[value.dtype])

    def draw(self, value):
        return (
            value * mg.uniform(self.given["count"], mg.arange(value.shape[-1]))
            if value.shape
            else None
        )

    def take_along(self, value):
        if not value.shape:
            return None
        axis = self.random.randrange(len(value.shape))
        ids = self.given["order"][(None,) * axis]
        return mg.take_along(value, ids[(..., *[None] * (len(value.shape) - axis - 1))], axis)

    def scan(self, value):
        if value.shape and is_static(value.shape[-1]) and self.chance(0.4):
            return mg.cumsum(value)
        value = self.exact()
        if self.chance(0.4):
            return mg.argmax(value, self.random.randrange(len(value.shape)))
        return self.pick(mg.top_k(value, min(self.pick((1, 4, 20)), value.shape[-1])))

    def contract(self, value):
        letters = "abcdefgh"[: len(value.shape)]
        own = "".join(one for one in letters if self.chance(0.7))
        other = self.function(value)
        for axis in reversed(range(len(letters))):
            other = other if letters[axis] in own else mg.max(other, axis)[along(axis, 0)]
        result = self.random.sample(letters, self.random.randint(0, len(letters)))
        return mg.einsum(f"{letters},{own}->{''.join(result)}", value, other)

    def over_span(self, _):
        """The rows of a table, reduced as they are or under a softmax."""
        ids, most = self.given["ids"], self.pick((5, 100, entries))
        j = mg.span(ids * 9, start=self.pick((0, ids)), at_most=most)
        rows = self.given["table"][j % entries]
        if elements(rows.shape) > 2000:
            return None
        if self.chance(0.4):
            return self.pick(REDUCTIONS)(rows, 1)[:, 0]
        query = self.given["x"].reshape(tokens, -1)
        scores = mg.tanh(mg.einsum("td,tjd->tj", query, rows))
        p = mg.exp(scores - mg.max(scores))
        return mg.einsum("tj,tjd->td", p.to(self.pick((mg.bf16, mg.f32))), rows) / mg.sum(p)

    def normalize(self, value):
        reduced = self.reduce(value * value if self.chance(0.5) else value)
        return None if reduced is None else self.pick(ARITHMETIC)(value, reduced)

    def gather(self, value):
        ids = self.given[self.pick(("ids", "picks", "order"))]
        ids = ids * 2 - 1 if self.chance(0.3) else ids
        if self.chance(0.3):
            table = self.given[self.pick(("table", "cache"))]
            return self.arithmetic(table[ids])
        if not value.shape or len(value.shape) + len(ids.shape) > 5:
            return None
        axis = self.random.randrange(len(value.shape))
        if self.chance(0.4):
            size = value.shape[axis]
            ids = self.pick((size - 1 - mg.arange(size), mg.arange(size) + 1, self.given["count"]))
        picked = value[along(axis, ids)]
        return picked if len(picked.shape) - len(static_axes(picked)) <= 2 else None

    def butterfly(self, value):
        rows, rest = split(value.shape)
        for stage in range(self.pick((1, 2, 5))):
            if math.prod(rest) % 2 ** (stage + 1) == 0:
                pairs = value.reshape(*rows, -1, 2, 2**stage)
                first, second = pairs[..., 0, :], pairs[..., 1, :]
                value = mg.stack([first + second, first - second], axis=-2)
        return value.reshape(*rows, *rest)

    def quantize(self, value):
        if not value.shape or not is_static(value.shape[-1]):
            return None
        format = self.pick([one for one in FORMATS if one.fits(value.shape[-1])])
        factor = self.pick((self.given["factor"], 0.01)) if format.global_scale else None
        bank = len(value.shape) > 2 and self.chance(0.3)
        layout = self.pick([one for one in format.layouts if one != "grouped"])
        return mg.quantize(value, format, factor, layout=layout, bank=bank)

    def round_trip(self, value):
        quantized = self.quantize(value)
        if quantized is None or self.chance(0.7):
            return quantized
        return self.pick((quantized.data, quantized.scales))

    def store(self, value):
        name = self.pick(("state", "cache"))
        target = self.given[name]
        fitted = self.fit(value, (self.given["x"].shape[0], target.shape[-1]))
        if name in self.stored or fitted is None:
            return None
        self.stored.add(name)
        if name == "state":
            return target.store(+fitted)
        places = self.given["places"]
        kept = target[places] * 0.5 + fitted if self.chance(0.5) else +fitted
        return target.store(kept, at=places, unique=self.chance(0.5))


def random_schedule(pick):
    threads = pick((None, 1, 4, 16, 32, 96, 256))
    rows = pick((None, max(1, 32 // (threads or 32)) * pick((1, 3))))
    return mg.Schedule(
        threads_per_row=threads, rows_per_block=rows, vector=pick((None, 1, 2, 4, 8, 16, 32))
    )


def random_operator(seed):
    pick = random.Random(f"parameters {seed}").choice
    heads, width = pick(SIZES)
    row = heads * width
    stored = [*FLOATS, *(format for format in FORMATS if format.fits(row))]
    any_ids = (mg.Choice(mg.i32, mg.u32, mg.i64), mg.i32, mg.i64)
    parameters = {
        "x": mg.Tensor(pick(FLOATS), tokens, heads, width),
        "y": mg.Tensor(pick((*stored, *INTEGERS)), tokens, row),
        "weight": mg.Tensor(pick(FLOATS), row),
        "gate": mg.Tensor(pick(FLOATS), tokens, 1, optional=True),
        "cube": mg.Tensor(pick(FLOATS), batch, tokens, width, optional=True),
        "table": mg.Tensor(pick(stored), entries, row),
        "ids": mg.Tensor(pick(any_ids), tokens),
        "picks": mg.Tensor(pick(any_ids), tokens, 2),
        "order": mg.Tensor(pick(any_ids), pick((3, 8))),
        "state": mg.Tensor(pick((*FLOATS, *stored, mg.i32)), tokens, row, mutable=True),
        "cache": mg.Tensor(pick(stored), slots, row, mutable=True),
        "places": mg.Tensor(pick(any_ids), tokens),
        "factor": mg.Tensor(mg.f32),
        "alpha": mg.Scalar(mg.f32),
        "count": mg.Scalar(mg.i32),
    }
    absent = {name: None for name in ("gate", "cube") if pick((False, True))}

    def fuzzed(**given):
        return Body(seed, given).results()

    keyword = inspect.Parameter.KEYWORD_ONLY
    fuzzed.__signature__ = inspect.Signature([inspect.Parameter(n, keyword) for n in parameters])
    schedule = random_schedule(pick) if row < 4000 and pick((0, 0, 1)) else None
    return mg.operator(variants=[absent], schedule=schedule, **parameters)(fuzzed)
