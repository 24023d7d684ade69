"""compressed-tensors, which llm-compressor writes. Its packed integers are in offset binary."""

import contextlib

import attrs

import mirgen as mg
from mirgen.ir.formats import Block
from mirgen.layers.checkpoints.quantization import Quantization, Rule, patterns
from mirgen.layers.checkpoints.schemes import Field, Scheme, bytes_of, factor, format_of, scales_of
from mirgen.layers.checkpoints.settings import (
    Settings,
    block_shape,
    get,
    group_size,
    names,
    require,
    size,
    word,
)

# By element and block. Their scales are bytes.
_MICROSCALED = {("float4", 16): mg.nvfp4, ("float4", 32): mg.mxfp4, ("float8", 32): mg.mxfp8}
# Symmetric, and with a zero point.
_ELEMENTS = {"float8": (mg.e4m3, None), "int8": (mg.i8, mg.u8), "int4": (mg.i4, mg.u4)}
_STRATEGIES = ("tensor", "channel", "token", "group", "tensor_group", "block")


def read(stated: Settings, dtype: mg.DType) -> Quantization:
    groups = get(stated, dict, "config_groups") or {}
    rules, default = [_rule(None, names(stated, "ignore"))], None
    for name in groups:
        group = get(groups, dict, name) or {}
        if not get(group, dict, "weights"):
            continue
        scheme = _scheme(group, word(group, "format") or word(stated, "format"), dtype)
        targets = names(group, "targets")
        rules.append(_rule(scheme, targets))
        # The files do not record a module's class.
        if not targets or "Linear" in targets:
            default = default or scheme
    # With no scheme for weights, only the KV cache is quantized.
    return Quantization("compressed-tensors", rules, default) if rules[1:] else Quantization()


def _rule(scheme: Scheme | None, entries: list[str]) -> Rule:
    expressions = [one.removeprefix("re:") for one in entries if one.startswith("re:")]
    modules = [one for one in entries if not one.startswith("re:") and one != "Linear"]
    return Rule(scheme, modules, patterns(expressions, "the quantizer's config"))


def _scheme(group: Settings, storage: str, dtype: mg.DType) -> Scheme:
    weights, inputs = group["weights"], get(group, dict, "input_activations")
    format, input_format = _format(weights, dtype), None
    if inputs:
        # The weights are of use without it.
        with contextlib.suppress(mg.MirgenError):
            input_format = _format(inputs, mg.f32)
    scales = scales_of(format, ".weight_scale")
    scheme = Scheme(
        format=format,
        data=bytes_of(format, ".weight_packed" if format.per_byte == 2 else ".weight"),
        scales=scales,
        groups=Field((".weight_g_idx",), ("I32", "I64"), "c"),
        is_scattered=str(weights.get("actorder")).lower() in ("group", "dynamic", "true"),
        input_scale=factor(".input_scale"),
        input_format=input_format,
    )
    if format.global_scale:
        return attrs.evolve(
            scheme,
            global_scale=factor(".weight_global_scale", divides=True),
            input_scale=factor(".input_global_scale", divides=True),
        )
    if format.element.kind != "int":
        return scheme
    zeros = attrs.evolve(scales, suffixes=(".weight_zero_point",), dtypes=("I8",))
    is_packed = storage == "pack-quantized" or not (inputs or storage.endswith("-quantized"))
    if format.per_byte == 1 and not is_packed:
        data = attrs.evolve(scheme.data, dtypes=("I8",))
        return attrs.evolve(scheme, data=data, zeros=format.zero and zeros, flips=bool(format.zero))
    count = 4 * format.per_byte
    if scales.axes:
        zeros = attrs.evolve(zeros, dtypes=("I32",), rows=count, places=tuple(range(count)))
    elif format.zero:
        raise mg.MirgenError("one zero point for a whole packed matrix is not supported")
    data = Field((".weight_packed",), ("I32",), columns=count)
    return attrs.evolve(scheme, data=data, zeros=format.zero and zeros, flips=not format.zero)


def _format(stated: Settings, dtype: mg.DType) -> mg.Format:
    """Scales beside 8-bit codes become f32, in which the 8-bit tensor cores take them."""
    kind, block = f"{word(stated, 'type') or 'int'}{size(stated, 'num_bits')}", _block(stated)
    is_symmetric = stated.get("symmetric") is not False
    if isinstance(block, int) and (kind, block) in _MICROSCALED:
        return _MICROSCALED[kind, block]
    element = _ELEMENTS.get(kind, (None, None))[not is_symmetric]
    if element is None:
        scheme = f"{kind}/{block or 'row'}{'' if is_symmetric else ', asymmetric'}"
        raise mg.MirgenError(f"the compressed-tensors scheme {scheme!r} is not supported")
    scale = dtype if element.bits == 4 else mg.f32
    return format_of(element, block, scale, None if is_symmetric else "integer")


def _block(stated: Settings) -> Block:
    usual = "tensor" if stated.get("group_size") is None else "group"
    strategy = require("the strategy", word(stated, "strategy") or usual, _STRATEGIES)
    if strategy == "block":
        if not (block := block_shape(stated, "block_structure")):
            raise mg.MirgenError("the strategy is 'block', but there is no block_structure")
        return block
    if strategy.endswith("group"):
        return group_size(stated, "group_size")
    return "matrix" if strategy == "tensor" else None
