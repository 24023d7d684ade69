"""Products of two values, summed over the axes that a formula names."""

from __future__ import annotations

import math
import re
from typing import Any

import attrs

from mirgen.ir.dims import Extent, Size, SpanAxis, show_shape, static_size
from mirgen.ir.graph import Contraction, Node
from mirgen.ir.locations import mistake
from mirgen.ir.ops import Op
from mirgen.ir.types import bf16, f16, f32
from mirgen.language import builder, reductions
from mirgen.language.products import matmul
from mirgen.language.quantization import PickedRows, Quantized
from mirgen.language.recipes import exact_and_factor
from mirgen.language.values import Value, floating

_FORMULA = re.compile(r"([A-Za-z]*),([A-Za-z]*)->([A-Za-z]*)")


@attrs.frozen
class _Lettered:
    node: Node
    letters: str

    @property
    def sizes(self) -> dict[str, Size]:
        return dict(zip(self.letters, self.node.shape, strict=True))

    @property
    def varying(self) -> set[str]:
        return {letter for letter, size in self.sizes.items() if size != 1}

    def as_in(self, letters: str) -> Value:
        """With its axes where `letters` has them."""
        places = [letters.index(one) if one in self.varying else None for one in self.letters]
        return Value(builder.lined_up(self.node, places, len(letters)))

    def times(self, factor: _Lettered) -> _Lettered:
        return _Lettered((Value(self.node) * factor.as_in(self.letters))._node, self.letters)

    def summed_over(self, letters: set[str]) -> _Lettered:
        value = Value(self.node)
        # Spans go first, while the axes of their rows are still there.
        for letter in sorted(letters, key=self.letters.index, reverse=True):
            value = reductions.sum(value, self.letters.index(letter))
        kept = "".join(one for one in self.letters if one not in letters)
        return _Lettered(_Lettered(value._node, self.letters).as_in(kept)._node, kept)


def einsum(formula: str, a: Value, b: Value) -> Value:
    """As in NumPy, for two operands and a formula such as "td,tjd->tj". It sums in f32."""
    if not isinstance(a, Value) or not isinstance(b, Value):
        raise mistake("einsum takes a formula and two values")
    first, second, result = _parse(formula, a, b)
    if _is_matmul(first, second, result, a, b):
        return matmul(a, b)
    (left, left_factor), (right, right_factor) = _unscaled(a, first), _unscaled(b, second)
    after = []
    # A factor goes where it leaves quantized values exact for the tensor cores.
    for factor, is_left in ((left_factor, True), (right_factor, False)):
        if factor and factor.varying <= set(result):
            after.append(factor)
        elif factor and factor.varying <= set(second if is_left else first):
            left, right = (left, right.times(factor)) if is_left else (left.times(factor), right)
        elif factor:
            left, right = (left.times(factor), right) if is_left else (left, right.times(factor))
    product = _contract(left, right, result)
    for factor in after:
        product = product.times(factor)
    return Value(product.node)


def _parse(formula: Any, a: Value, b: Value) -> tuple[str, str, str]:
    match = _FORMULA.fullmatch("".join(formula.split())) if isinstance(formula, str) else None
    if match is None:
        raise mistake(
            f'einsum takes a formula such as "td,tjd->tj", with a letter for each axis of two '
            f"operands and of the result, not {formula!r}"
        )
    first, second, result = match.groups()
    for letters in match.groups():
        if len(set(letters)) < len(letters):
            raise mistake(f"{letters!r} names an axis twice, which einsum does not take")
    if unknown := set(result) - set(first + second):
        raise mistake(f"the result has the axis {min(unknown)!r}, which neither operand has")
    sizes: dict[str, Size] = {}
    for letters, value in ((first, a), (second, b)):
        if len(letters) != len(value.shape):
            raise mistake(f"{letters!r} does not name the axes of {show_shape(value.shape)}")
        for letter, size in zip(letters, value.shape, strict=True):
            if size != 1 and sizes.setdefault(letter, size) != size:
                raise mistake(
                    f"the axis {letter!r} differs between {show_shape(a.shape)} and "
                    f"{show_shape(b.shape)}"
                )
    return first, second, result


def _is_matmul(first: str, second: str, result: str, a: Value, b: Value) -> bool:
    """Whether `mg.matmul` computes the same, or the weights are packed for it."""
    if not (len(first) == len(second) == 2 and result == first[0] + second[0]):
        return False
    if first[1] != second[1] or not isinstance(a.shape[1], int) or a.shape[1] != b.shape[1]:
        return False
    if isinstance(a.shape[0], SpanAxis):
        return False
    if isinstance(b, Quantized):
        is_whole = all(one._node.op is Op.LOAD for one in b._parts.arrays.values())
        return is_whole and (a.dtype in (bf16, f16) or isinstance(a, Quantized))
    return b._node.op is Op.LOAD and a.dtype is b.dtype and a.dtype in (bf16, f16)


def _unscaled(value: Value, letters: str) -> tuple[_Lettered, _Lettered | None]:
    parts = value._readable if isinstance(value, Quantized) else None
    parts = value._parts if isinstance(value, PickedRows) else parts
    exact, factor = (parts and exact_and_factor(parts)) or (value, None)
    scale = None if factor is None else _Lettered(factor._node, letters)
    return _Lettered(floating(exact), letters), scale


def _contract(a: _Lettered, b: _Lettered, result: str) -> _Lettered:
    a = a.summed_over(set(a.letters) - set(b.letters + result))
    b = b.summed_over(set(b.letters) - set(a.letters + result))
    sizes = a.sizes | {one: size for one, size in b.sizes.items() if a.sizes.get(one, 1) == 1}
    a, b = (
        _Lettered(
            builder.broadcast(one.node, tuple(map(sizes.__getitem__, one.letters))), one.letters
        )
        for one in (a, b)
    )
    if static_size(tuple(sizes.values())) > builder.MAX_STATIC_SIZE:
        raise mistake("the static axes of this einsum make more than 2^30 products; use mg.matmul")
    summed = [letter for letter in a.letters if letter not in result]
    if not summed:
        return _Lettered((a.as_in(result) * b.as_in(result))._node, result)
    # One axis is summed as products are made. Static neighbours can merge into one first.
    merged = "".join(summed)
    is_static = not any(isinstance(sizes[letter], Extent) for letter in summed)
    if is_static and merged in a.letters and merged in b.letters:
        sizes[summed[0]] = math.prod(int(sizes[letter]) for letter in summed)
        a, b = (_merge(one, merged, sizes) for one in (a, b))
        summed = summed[:1]
    last = max(reversed(summed), key=lambda letter: isinstance(sizes[letter], SpanAxis))
    letters = result + "".join(letter for letter in summed if letter != last)
    shape = tuple(sizes[letter] for letter in letters)
    detail = Contraction((a.letters, b.letters), letters)
    node = reductions.reduction(Op.EINSUM, [a.node, b.node], shape, f32, detail)
    return _Lettered(node, letters).summed_over(set(letters) - set(result))


def _merge(operand: _Lettered, run: str, sizes: dict[str, Size]) -> _Lettered:
    letters = operand.letters.replace(run, run[0])
    return _Lettered(builder.reshape(operand.node, tuple(sizes[one] for one in letters)), letters)
