"""vLLM's own config for a checkpoint, changed only in which method each layer gets.

Models test their config's class and name, and it also sets up the KV cache, so it stays as it is.
"""

from functools import cache
from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.transformers_utils.config import get_hf_file_to_dict, get_safetensors_params_metadata

import mirgen as mg
from mirgen.layers.vllm.experts import ExpertsMethod
from mirgen.layers.vllm.linear import LinearMethod
from mirgen.layers.vllm.modules import Modules, UnsupportedError

_logger = init_logger("vllm.mirgen")


class _OnMirgen(QuantizationConfig):  # type: ignore[misc]
    """Comes before vLLM's class among the bases."""

    mirgen_modules: Modules

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        try:
            if method := self._own_method(layer, prefix):
                _logger.info_once("mirgen runs the %s layers in %s", *method.summary)
                return method
        except UnsupportedError as error:
            _logger.warning_once("mirgen leaves layers to vLLM's own kernels: %s", str(error))
        return super().get_quant_method(layer, prefix)

    def _own_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            stored = self.mirgen_modules.experts(prefix)
            return stored and ExpertsMethod(layer, stored)
        if isinstance(layer, LinearBase | ParallelLMHead):
            stored = self.mirgen_modules.linear(prefix, self.packed_modules_mapping)
            return stored and LinearMethod(layer, stored)
        return None

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.mirgen_modules.rename(hf_to_vllm_mapper)
        super().apply_vllm_mapper(hf_to_vllm_mapper)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, type(self).__bases__[1:], vars(self)


@cache
def _class_over(stock: type) -> type:
    return type(stock.__name__, (_OnMirgen, stock), {})


def _blank(stock: type) -> Any:
    return object.__new__(_class_over(stock))


def config_for(stated: Any, model: str, hf_config: Any, revision: str | None) -> Any:
    if not stated:
        raise mg.MirgenError(f"{model} is not quantized; leave out --quantization mirgen")
    stock_class = _stock_class(stated, hf_config)
    if (
        stock_class is get_quantization_config("modelopt_mixed")
        and "quantized_layers" not in stated
    ):
        # Older checkpoints list them only there.
        stated = get_hf_file_to_dict("hf_quant_config.json", model, revision) or stated
    modules = Modules(
        hf_config.to_dict(), stated, get_safetensors_params_metadata(model, revision=revision)
    )
    stock = stock_class.from_config(stated)
    stock.maybe_update_config(model, hf_config=hf_config, revision=revision)
    config = _blank(type(stock))
    vars(config).update(vars(stock), mirgen_modules=modules)
    return config


def _stock_class(stated: dict[str, Any], hf_config: Any) -> Any:
    """The one that vLLM would take without being asked for any."""
    classes = map(get_quantization_config, QUANTIZATION_METHODS)
    claims = (
        one.override_quantization_method(stated, None, hf_config=hf_config) for one in classes
    )
    name = next(filter(None, claims), stated.get("quant_method"))
    if name not in QUANTIZATION_METHODS:
        raise mg.MirgenError(f"vLLM cannot load the quantization method {name!r}")
    return get_quantization_config(name)
