"""The variants that the layers launch for a model, which `mirgen warm --model` compiles."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

import attrs

import mirgen as mg
from mirgen import ops
from mirgen.api.variant import Variant
from mirgen.layers.activations import for_operators
from mirgen.layers.checkpoints.arithmetic import KnownActivation
from mirgen.layers.checkpoints.configs import ModelConfig, read_config
from mirgen.layers.checkpoints.families import Refusal
from mirgen.layers.checkpoints.model_shapes import (
    Matrix,
    ModelShapes,
    Storage,
    stored_shapes,
    usual_shapes,
)
from mirgen.layers.checkpoints.vllm_shapes import Ranks, check_family
from mirgen.layers.packing import as_packed
from mirgen.layers.stacking import stacked_format
from mirgen.packages import load_package

# A stock operator's name, and its settings.
_Use: TypeAlias = tuple[str, dict[str, Any]]


def has_weights(path: Path) -> bool:
    return path.is_dir() and any(path.glob("[!.]*.safetensors"))


def model_variants(
    path: Path, quantize: mg.Format | None = None, ranks: Ranks | None = None
) -> list[Variant]:
    """`path` is a folder or a config. `quantize` is a format that `convert` will be given.

    With `ranks`, they are those of the vLLM plug-in.
    """
    config = read_config(path)
    find_launcher = cache(load_package(ops.__file__).launcher)
    variants = []
    try:
        if config.rotations:
            raise config.rotations[0].refusal("a layer")
        if ranks:
            check_family(config.model_type)
        shapes = stored_shapes(path, config) if has_weights(path) else usual_shapes(config)
        for name, settings in _Model(config, quantize, ranks).uses(shapes):
            launcher = find_launcher(name)
            variants.append(launcher.variant(launcher.declaration.complete(settings)))
    except mg.MirgenError as error:
        raise mg.MirgenError(f"{path}: {error}") from None
    if not variants:
        kind = "quantized layer that the plug-in takes" if ranks else "linear or expert layer"
        raise mg.MirgenError(f"{path} describes no {kind}")
    return sorted(set(variants), key=lambda variant: variant.label)


def model_notes(path: Path, routes: bool) -> Iterator[str]:
    """What `model_variants` has to assume, or to leave out."""
    if not has_weights(path):
        yield f"Dense layers are inferred from {path}; a folder with weights gives exact ones"
    config = read_config(path)
    if routes and config.experts and (problem := _routing_problem(config)):
        yield f"Skipped ops.route for {path}: {problem}"


def _routing_problem(config: ModelConfig) -> str | None:
    router = config.arithmetic.router
    for setting in (router.score, router.groups, router.top_groups):
        if isinstance(setting, Refusal):
            return setting.reason
    return None if router.score in ("softmax", "sigmoid") else f"it has no {router.score!r} score"


class _Model:
    def __init__(
        self, config: ModelConfig, quantize: mg.Format | None, ranks: Ranks | None
    ) -> None:
        self._config, self._quantize, self._ranks = config, quantize, ranks

    def uses(self, shapes: ModelShapes) -> Iterator[_Use]:
        config, ranks = self._config, self._ranks
        matrices = ranks.shares(shapes.matrices, config) if ranks else shapes.matrices
        # Every layer repeats them under another name.
        for matrix in {attrs.evolve(one, name=one.role) for one in matrices}:
            # A table of tokens may serve as the output head too.
            yield from self._linear(matrix)
            if matrix.is_table:
                table = matrix.storage.format(matrix.columns) if matrix.storage else config.dtype
                yield "embedding", {"hidden": matrix.columns, "table": table}
        if config.experts or config.arithmetic.experts_refusal:
            activations = config.arithmetic.expert_activations()
            for storage, activation in product(shapes.experts, activations):
                if storage or not ranks:
                    yield from self._experts(storage, activation)
        if config.experts and not ranks and not _routing_problem(config):
            yield from self._routing()

    def _linear(self, matrix: Matrix) -> Iterator[_Use]:
        dtype, storage, columns = self._config.dtype, matrix.storage, matrix.columns
        format = self._format(storage, columns)
        if self._ranks and not format:
            return
        is_scattered = bool(storage and storage.scheme.is_scattered)
        if matrix.parts and is_scattered:
            # Parts with orders of their own get a launch each.
            for rows in matrix.parts:
                yield from self._linear(attrs.evolve(matrix, rows=rows, parts=()))
        has_scales = bool(matrix.parts and storage and storage.scheme.global_scale)
        format = stacked_format(format, matrix.parts) if format and matrix.parts else format
        settings = {"in_features": columns, "out_features": matrix.rows, "x": dtype}
        settings["bias"] = dtype if matrix.has_bias else None
        for input_format in self._input_formats(storage, columns):
            yield from self._loading(format, input_format, columns, bank=False)
            settings["weight"] = as_packed(format, input_format) if format else dtype
            if not (has_scales or input_format):
                yield "linear", {**settings}
            for order in {None, mg.i32 if is_scattered else None}:
                if has_scales or input_format or order:
                    options = {"input_format": input_format, "columns": order}
                    options["scales"] = mg.f32 if has_scales else None
                    yield "scaled_linear", settings | options

    def _experts(self, storage: Storage | None, activation: KnownActivation) -> Iterator[_Use]:
        config, dtype, family = self._config, self._config.dtype, self._config.arithmetic.family
        hidden, intermediate = config.expert_hidden_size, config.expert_intermediate_size
        assert hidden is not None
        assert intermediate is not None
        intermediate = self._ranks.intermediate_size(config) if self._ranks else intermediate
        lengths = {"gate": hidden, "up": hidden, "down": intermediate}
        is_scattered = bool(storage and storage.scheme.is_scattered)
        if self._ranks and (is_scattered or not self._format(storage, intermediate)):
            return
        orders = [(None, None), *[(mg.i32, None), (mg.i32, mg.i32)] * is_scattered]
        # These differ only in their last, small kernel.
        endings = (
            [(mg.f32, None)] if self._ranks else product((mg.f32, dtype), (None, mg.f32, dtype))
        )
        formats = self._input_formats(storage, hidden, intermediate)
        for input_format, order, (routing, out_dtype) in product(formats, orders, endings):
            settings: dict[str, Any] = {"hidden": hidden, "intermediate": intermediate}
            settings |= {"top_k": config.top_k, "x": dtype, "routing": routing}
            settings |= {"activation": for_operators(activation, family.has_gate)}
            settings |= {"out_dtype": out_dtype}
            for name, columns in lengths.items():
                format = self._format(storage, columns)
                yield from self._loading(format, input_format, columns, bank=True)
                settings[name] = as_packed(format, input_format) if format else dtype
                settings[f"{name}_bias"] = dtype if config.expert_bias else None
            options: dict[str, Any] = {"input_format": input_format}
            options |= {"routing_on_input": family.routing_on_input}
            options |= {"columns": order[0], "up_columns": order[1]}
            yield (
                ("extended_moe", settings | options) if any(options.values()) else ("moe", settings)
            )

    def _routing(self) -> Iterator[_Use]:
        config = self._config
        types = (mg.f32, config.dtype)
        settings = {"top_k": config.top_k, "score": config.router_score}
        settings |= {"groups": config.router_groups, "top_groups": config.router_top_groups}
        has_bias = config.router_score == "sigmoid" or config.arithmetic.family.selection_bias
        biases = (None, *types) if has_bias else (None,)
        for logits, bias, renormalize in product(types, biases, (True, False)):
            yield "route", {**settings, "logits": logits, "bias": bias, "renormalize": renormalize}

    def _input_formats(self, storage: Storage | None, *lengths: int) -> set[mg.Format | None]:
        """`Checkpoint`'s layers quantize nothing unless they are asked to."""
        served = storage.scheme.served_input_format(*lengths) if storage else None
        return {served} if self._ranks else {None, served}

    def _format(self, storage: Storage | None, columns: int) -> mg.Format | None:
        format = self._quantize or (storage.format(columns) if storage else None)
        return format if format and format.fits(columns) else None

    def _loading(
        self, format: mg.Format | None, input_format: mg.Format | None, columns: int, bank: bool
    ) -> Iterator[_Use]:
        if format and self._quantize:
            settings = {"hidden": columns, "x": self._config.dtype, "format": format, "bank": bank}
            yield "quantize", {**settings, "global_scale": "amax" if format.global_scale else None}
        if format and as_packed(format, input_format) is not format:
            if format.has_staged_scales:
                yield "pack_fp4", {"hidden": columns, "weight": format}
            else:
                yield "pack_nibbles", {"row_bytes": columns // 2}
