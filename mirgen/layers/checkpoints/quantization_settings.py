"""Which quantizer wrote a checkpoint, and in what format."""

import mirgen as mg
from mirgen.layers.checkpoints.settings import Settings, get, size, word

KNOWN_FORMATS = {"nvfp4": mg.nvfp4, "mxfp4": mg.mxfp4, "mxfp8": mg.mxfp8}
_MODELOPT_FORMATS = KNOWN_FORMATS | {"w4a16_nvfp4": mg.nvfp4}
# By element type, bits and block length.
_COMPRESSED_FORMATS = {"float4/16": mg.nvfp4, "float4/32": mg.mxfp4, "float8/32": mg.mxfp8}


def stated_quantization(settings: Settings) -> Settings:
    return get(settings, dict, "quantization_config", "quantization", "compression_config") or {}


def method_and_format(
    stated: Settings, modelopt: Settings | None
) -> tuple[str | None, mg.Format | None]:
    """`modelopt` is what `hf_quant_config.json` holds."""
    method = word(stated, "quant_method")
    if method == "compressed-tensors":
        return method, _compressed_format(stated)
    if method == "mxfp4":
        return "gpt-oss", mg.mxfp4
    if method and not method.startswith("modelopt"):
        raise _unsupported(f"the quantization method {method!r}")
    if "bits" in stated or "mode" in stated:
        return "mlx", _look_up(KNOWN_FORMATS, word(stated, "mode") or "affine", "the MLX mode")
    if not stated and modelopt is None:
        return None, None
    for source in (modelopt or {}, stated):
        section = get(source, dict, "quantization") or source
        if "quant_algo" in section:
            # ModelOpt writes null when it has quantized only the KV cache.
            if not (algorithm := word(section, "quant_algo")):
                return None, None
            return "modelopt", _look_up(_MODELOPT_FORMATS, algorithm, "ModelOpt's quant_algo")
    raise mg.MirgenError("its quantization settings have neither quant_method nor quant_algo")


def _compressed_format(stated: Settings) -> mg.Format:
    groups = get(stated, dict, "config_groups") or {}
    schemes = [get(get(groups, dict, name) or {}, dict, "weights") for name in groups]
    kinds = {
        f"{word(one, 'type')}{size(one, 'num_bits')}/"
        f"{size(one, 'group_size') or word(one, 'strategy')}"
        for one in schemes
        if one
    }
    if len(kinds) != 1:
        raise mg.MirgenError(f"config_groups must have one weight format, not {sorted(kinds)}")
    return _look_up(_COMPRESSED_FORMATS, kinds.pop(), "the compressed-tensors scheme")


def _look_up(formats: dict[str, mg.Format], name: str, what: str) -> mg.Format:
    if name not in formats:
        raise _unsupported(f"{what} {name!r}")
    return formats[name]


def _unsupported(what: str) -> mg.MirgenError:
    return mg.MirgenError(f"{what} is not supported; use NVFP4, MXFP4, MXFP8 or plain weights")
