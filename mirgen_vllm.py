"""The entry point that vLLM calls in each of its processes.

It stands outside the package, so that a server which does not ask for mirgen never imports it.
"""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import (
    QUANTIZATION_METHODS,
    register_quantization_config,
)
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

NAME = "mirgen"


class Request(QuantizationConfig):  # type: ignore[misc]
    """Stands for `--quantization mirgen` until vLLM names the model, then becomes its config."""

    def __init__(self, stated: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.stated = stated

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Request":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        from mirgen.layers.vllm.config import config_for

        config = config_for(self.stated, model_name, hf_config, revision)
        # vLLM keeps this object, and offers no way to hand it another.
        self.__class__, self.__dict__ = type(config), vars(config)

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[Any]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        raise RuntimeError("this vLLM built a layer before it named the model; mirgen needs both")


def register() -> None:
    if NAME not in QUANTIZATION_METHODS:
        register_quantization_config(NAME)(Request)
