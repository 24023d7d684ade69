"""The matrices that one of vLLM's ranks holds, once it has stacked and split a model's."""

from collections.abc import Iterator, Sequence

import attrs

import mirgen as mg
from mirgen.layers.checkpoints.configs import ModelConfig
from mirgen.layers.checkpoints.model_shapes import Matrix

_STACKS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_WHOLE = ("q_a_proj", "kv_a_proj_with_mqa", "gate", "router", "shared_expert_gate")
_SPLIT_BY_COLUMNS = ("o_proj", "out_proj", "down_proj", "w2")
_SPLIT_BY_ROWS = (*(role for roles in _STACKS for role in roles), "q_b_proj", "kv_b_proj")
_VOCABULARY_PADDING = 64


def check_family(model_type: str | None) -> None:
    if model_type == "deepseek_v4":
        raise mg.MirgenError("vLLM's DeepSeek-V4 reads its layers' tensors in kernels of its own")


@attrs.frozen
class Ranks:
    count: int = 1
    # Whether each holds whole experts, and not a part of every one.
    deal_experts: bool = False

    def intermediate_size(self, config: ModelConfig) -> int:
        whole = config.expert_intermediate_size or 0
        if self.deal_experts:
            return whole
        if whole % self.count:
            raise mg.MirgenError(f"experts of {whole} cannot be split over {self.count} ranks")
        share = whole // self.count
        return share + -share % 32 if config.method == "gpt-oss" else share

    def shares(self, matrices: Sequence[Matrix], config: ModelConfig) -> Iterator[Matrix]:
        """Of the quantized ones. The others stay with vLLM's own kernels."""
        left = {one.name: one for one in matrices if one.storage and not one.is_table}
        for name in [*left]:
            parent, _, role = name.rpartition(".")
            roles = next((one for one in _STACKS if one[0] == role), ())
            if roles and all(f"{parent}.{one}" in left for one in roles):
                parts = [left.pop(f"{parent}.{one}") for one in roles]
                rows = tuple(self._rows(one, config) for one in parts)
                yield attrs.evolve(parts[0], rows=sum(rows), parts=rows)
        for matrix in matrices:
            if matrix.name in left:
                yield from self._split(matrix, config)

    def _rows(self, matrix: Matrix, config: ModelConfig) -> int:
        if matrix.role in _WHOLE:
            return matrix.rows
        if matrix.role == "lm_head":
            return (matrix.rows + -matrix.rows % _VOCABULARY_PADDING) // self.count
        # With more ranks than KV heads, several hold the same head.
        heads = config.kv_heads if matrix.role in ("k_proj", "v_proj") else None
        return matrix.rows // min(self.count, heads or self.count)

    def _split(self, matrix: Matrix, config: ModelConfig) -> Iterator[Matrix]:
        """A module of an unknown name may be split either way, or not at all."""
        role, rows = matrix.role, self._rows(matrix, config)
        if role in ("gate_up_proj", "qkv_proj"):
            queries = (config.heads or 0) * (config.head_dim or 0) if role == "qkv_proj" else 0
            rest = attrs.evolve(matrix, name="k_proj", rows=(matrix.rows - queries) // 2)
            half = self._rows(rest, config) if queries else rows // 2
            parts = (*[queries // self.count] * bool(queries), half, half)
            yield attrs.evolve(matrix, rows=sum(parts), parts=parts)
            return
        by_rows = role in (*_WHOLE, *_SPLIT_BY_ROWS, "lm_head")
        if role not in _SPLIT_BY_COLUMNS:
            yield attrs.evolve(matrix, rows=rows)
        if not by_rows:
            # Only the first rank adds the bias.
            for has_bias in {matrix.has_bias, matrix.has_bias and self.count == 1}:
                yield attrs.evolve(matrix, columns=matrix.columns // self.count, has_bias=has_bias)
        if not by_rows and role not in _SPLIT_BY_COLUMNS:
            yield matrix
