"""The shapes and formats of a model's weights, from its tensors' headers or its config alone."""

from collections.abc import Iterator
from pathlib import Path

import attrs

import mirgen as mg
from mirgen.layers.checkpoints.configs import ModelConfig
from mirgen.layers.checkpoints.schemes import Scheme
from mirgen.layers.checkpoints.stored_weights import IN_EXPERTS, StoredWeights, module_of
from mirgen.layers.checkpoints.tensor_files import TensorFiles


@attrs.frozen
class Storage:
    scheme: Scheme
    # As safetensors names it, or None for the usual one.
    scale_type: str | None = None

    def format(self, columns: int) -> mg.Format:
        return self.scheme.format_for(columns, self.scale_type)


@attrs.frozen
class Matrix:
    # The module's dotted name.
    name: str
    rows: int
    columns: int
    # None for a weight in the activations' type.
    storage: Storage | None
    has_bias: bool = False
    # The rows of each matrix that it is stacked from, if there are several.
    parts: tuple[int, ...] = ()

    @property
    def role(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_table(self) -> bool:
        return "embed" in self.role


@attrs.frozen
class ModelShapes:
    matrices: tuple[Matrix, ...]
    # A checkpoint may leave some layers' experts unquantized.
    experts: frozenset[Storage | None]


def stored_shapes(folder: Path, config: ModelConfig) -> ModelShapes:
    tensors = TensorFiles(folder)
    stored = StoredWeights(tensors, config)

    def storage_of(module: str) -> Storage | None:
        if (scheme := stored.scheme(module)) is None:
            return None
        return Storage(scheme, tensors[str(scheme.scales.find(module, tensors))].dtype)

    matrices = []
    for module in stored.modules():
        storage = storage_of(module)
        data = tensors[next(iter(stored.values(module)), f"{module}.weight")]
        if storage is None:
            stored.weight(module, range(1))
        *_, rows, columns = storage.scheme.shape(data) if storage else data.shape
        matrices.append(Matrix(module, rows, columns, storage, bool(stored.bias(module))))
    experts: dict[str, Storage | None] = {}
    for name in tensors.files:
        if (match := IN_EXPERTS.match(name)) and not experts.get(match[1]):
            experts[match[1]] = storage_of(module_of(name))
    return ModelShapes(tuple(matrices), frozenset(experts.values()))


def usual_shapes(config: ModelConfig) -> ModelShapes:
    """Those of a decoder with the usual projections, each stored on its own."""
    if config.uneven_keys:
        raise mg.MirgenError(
            f"{config.uneven_keys[0]} gives sizes by layer; name the folder with the weights"
        )
    quantization, hidden = config.quantization, config.hidden_size
    matrices = []
    spared = dict.fromkeys(("model.embed_tokens", "lm_head"), config.vocab_size)
    for name, rows in (spared | {"mlp.gate": config.experts}).items():
        for scheme in {None, quantization.stated(name)} if rows else ():
            has_bias = config.expert_bias and name not in spared
            matrices.append(Matrix(name, rows or 0, hidden, _usual(scheme), has_bias))
    dense = [_usual(one) for one in quantization.likely(routed=False)]
    # Quantizers often leave attention and shared experts alone.
    for number, storage in enumerate(
        dict.fromkeys([*dense, *[None] * quantization.leaves_layers_plain])
    ):
        sizes = [*_attention(config), *_mlp(config, "shared", config.shared_intermediate_size)]
        sizes += _mlp(config, "mlp", config.intermediate_size) if storage in dense else []
        matrices += [
            Matrix(f"{number}.{name}", rows, columns, storage, has_bias)
            for name, rows, columns, has_bias in sizes
            if not storage or storage.format(columns).fits(columns)
        ]
    routed = quantization.likely(routed=True) if config.experts else []
    return ModelShapes(tuple(matrices), frozenset(_usual(one) for one in routed))


def _usual(scheme: Scheme | None) -> Storage | None:
    return Storage(scheme) if scheme else None


def _attention(config: ModelConfig) -> Iterator[tuple[str, int, int, bool]]:
    hidden, heads, has_bias = config.hidden_size, config.heads, config.attention_bias
    if not (heads and config.kv_heads and config.head_dim):
        return
    latent, values = config.latent_sizes, heads * config.head_dim
    if latent.keys() >= {"kv_lora_rank", "qk_nope_head_dim", "v_head_dim"}:
        plain, turned = latent["qk_nope_head_dim"], latent.get("qk_rope_head_dim", 0)
        rank, values = latent["kv_lora_rank"], heads * latent["v_head_dim"]
        if query_rank := latent.get("q_lora_rank"):
            yield "q_a_proj", query_rank, hidden, has_bias
        yield "q_b_proj", heads * (plain + turned), query_rank or hidden, False
        yield "kv_a_proj_with_mqa", rank + turned, hidden, has_bias
        yield "kv_b_proj", heads * plain + values, rank, False
    else:
        yield "q_proj", values, hidden, has_bias
        for name in ("k_proj", "v_proj"):
            yield name, config.kv_heads * config.head_dim, hidden, has_bias
    for own in {has_bias, False}:
        yield "o_proj", hidden, values, own


def _mlp(config: ModelConfig, name: str, size: int | None) -> Iterator[tuple[str, int, int, bool]]:
    if size:
        for role in ["gate_proj"] * config.arithmetic.family.has_gate + ["up_proj"]:
            yield f"{name}.{role}", size, config.hidden_size, config.mlp_bias
        yield f"{name}.down_proj", config.hidden_size, size, config.mlp_bias
