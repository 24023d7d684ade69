"""How each of vLLM's layers is stored: by the tensors' headers, or else by the config."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

import mirgen as mg
from mirgen.layers.checkpoints.configs import activation_type, with_text_section
from mirgen.layers.checkpoints.conventions import read_quantization
from mirgen.layers.checkpoints.quantization import Quantization
from mirgen.layers.checkpoints.rotations import read_rotations
from mirgen.layers.checkpoints.schemes import Field, Header, Scheme
from mirgen.layers.checkpoints.stored_weights import module_of
from mirgen.layers.checkpoints.vllm_shapes import check_family

_STACKS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
# One expert speaks for all, which keeps what is sent to the workers small.
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")
# vLLM's loaders need a place for these, and nothing reads them.
_UNUSED = re.compile(r"\.(weight_shape|activation_scale|input_(global_scale|scale|zero_point))")
# They go to the layer's own bias, and to attention.
_ELSEWHERE = re.compile(r"\.(bias|[qkv]_(scale|zero_point|bias))")


class UnsupportedError(mg.MirgenError):
    """Its message names no layer, so that the same cause is logged once."""


@attrs.frozen
class Stored:
    scheme: Scheme
    method: str | None
    # The suffix and the type of each tensor, by its role in the scheme.
    tensors: dict[str, tuple[str, str]]
    unused: frozenset[str]

    def field(self, role: str) -> Field:
        return self.scheme.fields[role]

    def format(self, columns: int) -> mg.Format:
        return self.scheme.format_for(columns, self.tensors["scales"][1])

    def check_split(self, rows: Sequence[int], columns: int | None) -> None:
        """Refuses shares of these sizes, unless they cut no block and no word."""
        for field in self.scheme.fields.values():
            is_cut = any(one % field.rows for one in rows) or (columns or 0) % field.columns
            if is_cut:
                raise UnsupportedError(f"a rank's share cuts the blocks of {self.scheme.format}")


class Modules:
    def __init__(
        self, settings: dict[str, Any], stated: dict[str, Any], metadata: Mapping[str, Any]
    ) -> None:
        self._quantization, self._refusal = Quantization(), None
        self._headers = {
            name: Header(one["dtype"], tuple(one["shape"]))
            for name, one in metadata.items()
            if name != "__metadata__" and not _LATER_EXPERT.search(name)
        }
        if stated.get("quant_method") == "gpt_oss_mxfp4":
            # vLLM has renamed it.
            stated = stated | {"quant_method": "mxfp4"}
        self._settings = settings = with_text_section(settings) | {"quantization_config": stated}
        try:
            check_family(settings.get("model_type"))
            if rotations := read_rotations(stated):
                raise rotations[0].refusal("a layer")
            self._quantization = read_quantization(settings, None, activation_type(settings))
        except mg.MirgenError as error:
            self._refusal = str(error)

    def rename(self, mapper: Any) -> None:
        """Modules get vLLM's names too, and the tensors within one only those."""
        for name, header in [*self._headers.items()]:
            for new in mapper.apply_list([name]):
                if new.rpartition(".")[0] == name.rpartition(".")[0]:
                    del self._headers[name]
                self._headers.setdefault(new, header)
        rules = [
            attrs.evolve(one, names={*one.names, *mapper.apply_list([*one.names])})
            for one in self._quantization.rules
        ]
        self._quantization = attrs.evolve(self._quantization, rules=rules)

    def linear(self, prefix: str, stacks: Mapping[str, list[str]]) -> Stored | None:
        """None for plain weights."""
        parent, dot, role = prefix.rpartition(".")
        parts = [role] if self._under(prefix) else {**_STACKS, **stacks}.get(role, [role])
        stored = self._alike([parent + dot + one for one in parts])
        if stored and role == "lm_head" and self._settings.get("tie_word_embeddings"):
            raise mg.MirgenError("vLLM cannot tie a quantized lm_head to the table of tokens")
        if (
            stored
            and role == "qkv_proj"
            and self._settings.get("model_type") == "llama4_text"
            and "vision" not in prefix
        ):
            _check_reordering(stored, self._settings["head_dim"])
        return stored

    def experts(self, prefix: str) -> Stored | None:
        prefix = prefix.removesuffix(".routed_experts")
        if self._quantization.method == "gpt-oss":
            return self._by_config(prefix)
        if own := {name.rpartition(".")[0] for name in self._under(f"{prefix}.0")}:
            return self._alike(sorted(own))
        banks = [module_of(name) for name in self._under(prefix)]
        if any(self._quantization.stored(one, self._headers) for one in banks):
            raise UnsupportedError("their experts are stored as whole banks")
        return None if banks else self._alike([f"{prefix}.0.up_proj"])

    def _under(self, module: str) -> list[str]:
        return [name for name in self._headers if name.startswith(f"{module}.")]

    def _alike(self, modules: list[str]) -> Stored | None:
        if self._refusal:
            raise UnsupportedError(self._refusal)
        first, *others = (
            self._by_headers(one) if self._under(one) else self._by_config(one) for one in modules
        )
        if any(one != first for one in others):
            raise UnsupportedError("their matrices are stored in different ways")
        return first

    def _by_config(self, module: str) -> Stored | None:
        """Dummy weights have no files, and some models rename their tensors as they load them."""
        if (scheme := self._quantization.stated(module)) is None:
            return None
        tensors = {role: (one.suffixes[0], one.dtypes[0]) for role, one in scheme.fields.items()}
        unused = {".weight_shape", *(scheme.input_scale.suffixes[:1] if scheme.input_scale else ())}
        return Stored(scheme, self._quantization.method, tensors, frozenset(unused))

    def _by_headers(self, module: str) -> Stored | None:
        if (scheme := self._quantization.stored(module, self._headers)) is None:
            return None
        if not scheme.fits(module, self._headers):
            raise UnsupportedError(f"their tensors are not those of {scheme.format}")
        tensors = {
            role: (name.removeprefix(module), self._headers[name].dtype)
            for role, field in scheme.fields.items()
            if (name := field.find(module, self._headers))
        }
        others = {name.removeprefix(module) for name in self._under(module)}
        others -= {suffix for suffix, _ in tensors.values()}
        for suffix in sorted(others):
            if not (_UNUSED.fullmatch(suffix) or _ELSEWHERE.fullmatch(suffix)):
                raise UnsupportedError(f"mirgen does not apply their {suffix[1:]}")
        unused = frozenset(filter(_UNUSED.fullmatch, others))
        return Stored(scheme, self._quantization.method, tensors, unused)


def _check_reordering(stored: Stored, head_size: int) -> None:
    """vLLM's Llama 4 reorders the rows within each head of q and k, but only in some tensors.

    Its own kernels would get the same muddle, so the layer is refused and not handed back.
    """
    for role, (suffix, _) in stored.tensors.items():
        field = stored.field(role)
        if suffix in (".weight", ".weight_packed", ".weight_scale"):
            is_right = field.rows == 1
        else:
            is_right = "r" not in field.axes or (not field.places and field.rows % head_size == 0)
        if not is_right:
            raise mg.MirgenError(
                f"vLLM's Llama 4 reorders the rows of q and k, but not in their {suffix[1:]}"
            )
