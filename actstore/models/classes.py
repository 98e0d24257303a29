"""Which of transformers' classes a checkpoint is loaded as, and what an empty one of it shows."""

import copy
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from actstore.models.architecture import is_causal
from actstore.models.capacity import WeightCounts


def model_class(config: Any, with_head: bool) -> Any:
    """The base model of the class that saved it, unless the head is needed. Of an encoder-decoder, the encoder."""
    if config.is_encoder_decoder and config.model_type in modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES:
        return transformers.AutoModelForTextEncoding
    own_classes, saved = getattr(config, "auto_map", None) or {}, saved_class(config)
    has_usual_base = type(config) in modeling_auto.MODEL_MAPPING
    if saved and not own_classes:
        base = type(empty_model(saved, config).base_model)
        if not has_usual_base or base is not modeling_auto.MODEL_MAPPING[type(config)]:
            return saved  # such as an encoder or a decoder without the rest of its model
    if with_head or not (has_usual_base or "AutoModel" in own_classes):
        return transformers.AutoModelForCausalLM if is_causal(config) else transformers.AutoModelForMaskedLM
    return transformers.AutoModel


def saved_class(config: Any) -> Any:
    """None where the config names none that transformers has for it."""
    named = getattr(transformers, (config.architectures or [""])[0] or "_", None)
    return named if getattr(named, "config_class", None) is type(config) else None


def untrained_model(loader: Any, config: Any, trust_remote_code: bool = False, **options: Any) -> Any:
    if hasattr(loader, "from_config"):
        return loader.from_config(config, trust_remote_code=trust_remote_code, **options)
    return loader._from_config(config, **options)


def empty_model(loader: Any, config: Any, trust_remote_code: bool = False) -> Any:
    """Without allocating any weight."""
    with torch.device("meta"):
        return untrained_model(loader, copy.deepcopy(config), trust_remote_code)


def count_weights(loaded: Any, config: Any) -> WeightCounts:
    """`loaded` is an empty model of the class that will be loaded."""
    saved = empty_model(saved_class(config), config) if saved_class(config) else loaded
    embeddings = [module for module in loaded.modules() if isinstance(module, torch.nn.Embedding)]
    blocks = [block for module in loaded.modules() if isinstance(module, torch.nn.ModuleList) for block in module]
    modules = [module for module in (*embeddings, *blocks) if module is not None] or [loaded]
    return WeightCounts(
        loaded=loaded.num_parameters(),
        saved=saved.num_parameters(),
        embeddings=sum(module.weight.numel() for module in embeddings),
        largest_module=max(sum(weight.numel() for weight in module.parameters()) for module in modules),
        saved_dtype=dtype_name(config.dtype or torch.float32),
        quantised_bits=_quantised_bits(quantisation_of(config)),
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def quantisation_of(config: Any) -> dict[str, Any]:
    """Empty where it is not quantised."""
    given = getattr(config, "quantization_config", None) or getattr(config.get_text_config(), "quantization_config", {})
    return dict(given.to_dict() if hasattr(given, "to_dict") else given or {})


def quantisation_name(config: Any) -> str | None:
    """Such as `gptq, 4 bits`."""
    if not (quantisation := quantisation_of(config)):
        return None
    method = quantisation.get("quant_method", "bitsandbytes")
    return f"{getattr(method, 'value', method)}, {_quantised_bits(quantisation):g} bits"


def _quantised_bits(quantisation: dict[str, Any]) -> float | None:
    if not quantisation:
        return None
    is_four_bits = quantisation.get("load_in_4bit") or "4" in str(quantisation.get("quant_method"))
    groups = (quantisation.get("config_groups") or {}).values()
    by_group = [(group.get("weights") or {}).get("num_bits", 8) for group in groups]
    return quantisation.get("bits") or max(by_group, default=4 if is_four_bits else 8)
