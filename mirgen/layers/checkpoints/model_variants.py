"""The variants that the layers launch for a model, which `mirgen warm --model` compiles."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

import mirgen as mg
from mirgen import ops
from mirgen.api.variant import Variant
from mirgen.layers.activations import SwiGLU
from mirgen.layers.checkpoints.configs import ModelConfig, read_config
from mirgen.layers.checkpoints.families import Refusal
from mirgen.layers.checkpoints.model_shapes import ModelShapes, stored_shapes, usual_shapes
from mirgen.packages import load_package

# A stock operator's name, and its settings.
_Use: TypeAlias = tuple[str, dict[str, Any]]


def has_weights(path: Path) -> bool:
    return path.is_dir() and any(path.glob("[!.]*.safetensors"))


def model_variants(path: Path, quantize: mg.Format | None = None) -> list[Variant]:
    """`path` is a folder or a config. `quantize` is a format that `convert` will be given."""
    config = read_config(path)
    find_launcher = cache(load_package(ops.__file__).launcher)
    variants = []
    try:
        if config.rotations:
            raise config.rotations[0].refusal("a layer")
        shapes = stored_shapes(path, config) if has_weights(path) else usual_shapes(config)
        for name, settings in _Model(config, quantize).uses(shapes):
            launcher = find_launcher(name)
            variants.append(launcher.variant(launcher.declaration.complete(settings)))
    except mg.MirgenError as error:
        raise mg.MirgenError(f"{path}: {error}") from None
    if not variants:
        raise mg.MirgenError(f"{path} describes no linear or expert layer")
    return sorted(set(variants), key=lambda variant: variant.label)


def model_notes(path: Path) -> Iterator[str]:
    """What `model_variants` has to assume, or to leave out."""
    if not has_weights(path):
        yield f"Dense layers are inferred from {path}; a folder with weights gives exact ones"
    config = read_config(path)
    if config.experts and (problem := _routing_problem(config)):
        yield f"Skipped ops.route for {path}: {problem}"


def _routing_problem(config: ModelConfig) -> str | None:
    router = config.arithmetic.router
    for setting in (router.score, router.groups, router.top_groups):
        if isinstance(setting, Refusal):
            return setting.reason
    return None if router.score in ("softmax", "sigmoid") else f"it has no {router.score!r} score"


class _Model:
    def __init__(self, config: ModelConfig, quantize: mg.Format | None) -> None:
        self._config, self._quantize = config, quantize

    def uses(self, shapes: ModelShapes) -> Iterator[_Use]:
        dtype = self._config.dtype
        for matrix in shapes.projections:
            yield from self._loading(matrix.format, matrix.columns, bank=False)
            sizes = {"in_features": matrix.columns, "out_features": matrix.rows}
            weight = self._loaded(matrix.format, matrix.columns)
            bias = dtype if matrix.has_bias else None
            yield "linear", {**sizes, "x": dtype, "weight": weight, "bias": bias}
        for table in shapes.tables:
            yield "embedding", {"hidden": table.columns, "table": table.format or dtype}
        if self._config.experts or self._config.arithmetic.experts_refusal:
            yield from self._experts(shapes.expert_formats)
        if self._config.experts and not _routing_problem(self._config):
            yield from self._routing()

    def _experts(self, formats: frozenset[mg.Format | None]) -> Iterator[_Use]:
        config, dtype = self._config, self._config.dtype
        activation = config.arithmetic.expert_activation()
        hidden, intermediate = config.expert_hidden_size, config.expert_intermediate_size
        assert hidden is not None
        assert intermediate is not None
        for format in formats:
            settings: dict[str, Any] = {
                "hidden": hidden,
                "intermediate": intermediate,
                "top_k": config.top_k,
                "x": dtype,
                "activation": None if activation == SwiGLU() else activation,
            }
            for name, columns in (("gate", hidden), ("up", hidden), ("down", intermediate)):
                yield from self._loading(format, columns, bank=True)
                settings[name] = self._loaded(format, columns)
                settings[f"{name}_bias"] = dtype if config.expert_bias else None
            # These differ only in their last, small kernel.
            for routing, out_dtype in product((mg.f32, dtype), (None, mg.f32, dtype)):
                yield "moe", {**settings, "routing": routing, "out_dtype": out_dtype}

    def _routing(self) -> Iterator[_Use]:
        config = self._config
        types = (mg.f32, config.dtype)
        settings = {"top_k": config.top_k, "score": config.router_score}
        settings |= {"groups": config.router_groups, "top_groups": config.router_top_groups}
        has_bias = config.router_score == "sigmoid" or config.arithmetic.family.selection_bias
        biases = (None, *types) if has_bias else (None,)
        for logits, bias, renormalize in product(types, biases, (True, False)):
            yield "route", {**settings, "logits": logits, "bias": bias, "renormalize": renormalize}

    def _format(self, stored: mg.Format | None, columns: int) -> mg.Format | None:
        format = self._quantize or stored
        return format if format and format.fits(columns) else None

    def _loaded(self, stored: mg.Format | None, columns: int) -> mg.Format | mg.DType:
        """A weight's type once a layer holds it."""
        format = self._format(stored, columns)
        return format.packed if format and format.packs else format or self._config.dtype

    def _loading(self, stored: mg.Format | None, columns: int, bank: bool) -> Iterator[_Use]:
        format = self._format(stored, columns)
        if format and self._quantize:
            settings = {"hidden": columns, "x": self._config.dtype, "format": format, "bank": bank}
            yield "quantize", {**settings, "global_scale": "amax" if format.global_scale else None}
        if format and format.packs:
            yield "pack_fp4", {"hidden": columns, "weight": format}
