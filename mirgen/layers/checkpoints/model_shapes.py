"""The shapes and formats of a model's weights, from its tensors' headers or its config alone."""

import re
from collections.abc import Iterator
from pathlib import Path

import attrs

import mirgen as mg
from mirgen.layers.checkpoints.configs import ModelConfig
from mirgen.layers.checkpoints.stored_weights import StoredWeights
from mirgen.layers.checkpoints.tensor_files import TensorFiles

_EXPERTS = re.compile(r"(.*\.(?:experts|switch_mlp))\.")


@attrs.frozen
class Matrix:
    rows: int
    columns: int
    # None for a weight in the activations' type.
    format: mg.Format | None
    has_bias: bool = False


@attrs.frozen
class ModelShapes:
    projections: frozenset[Matrix]
    tables: frozenset[Matrix]
    # A checkpoint may leave some layers' experts unquantized.
    expert_formats: frozenset[mg.Format | None]


def stored_shapes(folder: Path, config: ModelConfig) -> ModelShapes:
    tensors = TensorFiles(folder)
    stored = StoredWeights(tensors, config)
    projections, tables = set(), set()
    experts: dict[str, mg.Format | None] = {}
    for name in tensors.files:
        module, _, suffix = name.rpartition(".")
        if match := _EXPERTS.match(name):
            experts[match[1]] = config.format if "scale" in suffix else experts.get(match[1])
        elif suffix in ("weight", "weight_packed") and len(shape := tensors.shape(name)) == 2:
            row = stored.weight(module, range(1))
            format = row.format if isinstance(row, mg.QuantizedTensor) else None
            matrix = Matrix(shape[0], row.shape[1], format, f"{module}.bias" in tensors)
            # A table of tokens may serve as the output head too.
            projections.add(matrix)
            if "embed" in module.rpartition(".")[2]:
                tables.add(matrix)
    return ModelShapes(frozenset(projections), frozenset(tables), frozenset(experts.values()))


def usual_shapes(config: ModelConfig) -> ModelShapes:
    """Those of a decoder with separate query, key, value, gate and up projections."""
    if config.uneven_keys:
        raise mg.MirgenError(
            f"{config.uneven_keys[0]} gives sizes by layer; name the folder with the weights"
        )
    # Only MLX quantizes the table, the head and the router.
    formats = {None, config.format if config.method == "mlx" else None}
    hidden, vocabulary, experts = config.hidden_size, config.vocab_size, config.experts
    tables = {Matrix(vocabulary, hidden, one) for one in formats if vocabulary}
    routers = {Matrix(experts, hidden, one, config.expert_bias) for one in formats if experts}
    return ModelShapes(
        frozenset([*tables, *routers, *_usual_projections(config)]),
        frozenset(tables),
        frozenset([config.format] if experts else []),
    )


def _usual_projections(config: ModelConfig) -> Iterator[Matrix]:
    hidden = config.hidden_size
    quantized = None if config.method == "gpt-oss" else config.format
    # Quantizers often leave attention and shared experts alone.
    for format in {quantized, None}:
        if config.heads and config.kv_heads and config.head_dim:
            for heads in (config.heads, config.kv_heads):
                yield Matrix(heads * config.head_dim, hidden, format, config.attention_bias)
            for has_bias in {config.attention_bias, False}:
                yield Matrix(hidden, config.heads * config.head_dim, format, has_bias)
        yield from _mlp(config, config.shared_intermediate_size, format)
    yield from _mlp(config, config.intermediate_size, quantized)


def _mlp(config: ModelConfig, size: int | None, format: mg.Format | None) -> Iterator[Matrix]:
    if size:
        yield Matrix(size, config.hidden_size, format, config.mlp_bias)
        yield Matrix(config.hidden_size, size, format, config.mlp_bias)
