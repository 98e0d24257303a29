"""Chooses the transformers class that a checkpoint is loaded as, and measures the checkpoint through that class.

The measuring uses an empty model, whose parameters are on PyTorch's meta device: they have shapes, but take no memory.
"""

import copy
from typing import Any

import torch
import transformers
from packaging.version import Version
from transformers.models.auto import modeling_auto

from actstore.models.memory.footprint import Attention, Footprint, Quantisation
from actstore.models.structure.architecture import Architecture, is_causal

# Models that were trained in bfloat16, and whose activations are known to pass float16's limit.
_OVERFLOWING_FLOAT16 = ("gemma", "gpt_oss", "glm4", "t5", "mt5", "umt5")


def model_class(config: Any, with_head: bool) -> Any:
    """Return the class to load a checkpoint with: that of its base model, or of a language model if `with_head`.

    For an encoder-decoder, it is the class of the encoder.
    """
    if config.is_encoder_decoder and config.model_type in modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES:
        return transformers.AutoModelForTextEncoding
    remote_classes = getattr(config, "auto_map", None) or {}
    saved = saved_class(config)
    has_usual_base = type(config) in modeling_auto.MODEL_MAPPING
    if saved and not remote_classes:
        base = type(empty_model(saved, config).base_model)
        if not has_usual_base or base is not modeling_auto.MODEL_MAPPING[type(config)]:
            return saved  # such as an encoder or a decoder without the rest of its model
    loads_without_head = has_usual_base or "AutoModel" in remote_classes
    if with_head or not loads_without_head:
        return transformers.AutoModelForCausalLM if is_causal(config) else transformers.AutoModelForMaskedLM
    return transformers.AutoModel


def saved_class(config: Any) -> Any:
    """Return the class that saved a checkpoint, or None if its config names none that transformers has for it."""
    if not config.architectures or not config.architectures[0]:
        return None
    named = getattr(transformers, config.architectures[0], None)
    return named if getattr(named, "config_class", None) is type(config) else None


def untrained_model(loader: Any, config: Any, trust_remote_code: bool = False, **options: Any) -> Any:
    """Build a model with random weights. `loader` is a model class or an `AutoModel` class."""
    if hasattr(loader, "from_config"):
        return loader.from_config(config, trust_remote_code=trust_remote_code, **options)
    return loader._from_config(config, **options)


def empty_model(loader: Any, config: Any, trust_remote_code: bool = False) -> Any:
    """Build a model on the meta device, so that no weight is allocated."""
    with torch.device("meta"):
        return untrained_model(loader, copy.deepcopy(config), trust_remote_code)


def footprint_of(loaded: Any, config: Any, saved_dtype: str, attention: Attention) -> Footprint:
    """Count a checkpoint's weights. `loaded` is an empty model of the class that will be loaded."""
    saved = empty_model(saved_class(config), config) if saved_class(config) else loaded
    embeddings = [module for module in loaded.modules() if isinstance(module, torch.nn.Embedding)]
    blocks = [block for module in loaded.modules() if isinstance(module, torch.nn.ModuleList) for block in module]
    modules = [module for module in (*embeddings, *blocks) if module is not None] or [loaded]
    n_in_embeddings = sum(module.weight.numel() for module in embeddings)
    return Footprint(
        loaded=loaded.num_parameters(),
        saved=saved.num_parameters(),
        largest_module=max(sum(weight.numel() for weight in module.parameters()) for module in modules),
        saved_dtype=saved_dtype,
        quantisation=_describe_quantisation(loaded, config, n_in_embeddings),
        attention=attention,
        overflows_float16=config.model_type.startswith(_OVERFLOWING_FLOAT16),
    )


def describe_attention(model: Any, architecture: Architecture, *, forced_eager: bool = False) -> Attention:
    """Describe the attention of a model, which may be an empty one."""
    text = model.config.get_text_config()
    implementation = "eager" if forced_eager else text._attn_implementation
    has_attention = any("Attention" in type(module).__name__ for module in model.modules())
    if not has_attention or implementation not in ("eager", "sdpa"):
        return Attention()
    has_grouped_queries = any(getattr(module, "num_key_value_groups", 1) > 1 for module in model.modules())
    return Attention(
        heads=architecture.heads or 0,
        is_eager=implementation == "eager",
        has_sinks=any(name.endswith(".sinks") for name, _ in model.named_parameters()),
        has_sliding_window=architecture.local_length is not None,
        needs_flash=has_grouped_queries and Version(torch.__version__).release < (2, 14),
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def quantisation_of(config: Any) -> dict[str, Any]:
    """Return a config's quantisation settings, which are empty if it is not quantised."""
    given = getattr(config, "quantization_config", None) or getattr(config.get_text_config(), "quantization_config", {})
    return dict(given.to_dict() if hasattr(given, "to_dict") else given or {})


def quantisation_name(config: Any) -> str | None:
    """Describe a config's quantisation, such as `gptq, 4 bits`, or return None if it has none."""
    quantisation = quantisation_of(config)
    if not quantisation:
        return None
    return f"{_quantisation_method(quantisation)}, {_quantised_bits(quantisation):g} bits"


def _describe_quantisation(model: Any, config: Any, n_in_embeddings: int) -> Quantisation | None:
    """Return how many of a model's weights are quantised and how, or None if none are.

    `n_in_embeddings` counts the weights of its embedding tables, which quantisers leave as they are.
    """
    settings = quantisation_of(config)
    if not settings:
        return None
    method = _quantisation_method(settings)
    bits = _quantised_bits(settings)
    if method != "mxfp4":
        return Quantisation(method, bits, model.num_parameters() - n_in_embeddings)
    # MXFP4 is applied only to the experts, whose weights are stacks of matrices.
    n_in_experts = sum(weight.numel() for weight in model.parameters() if weight.ndim == 3)
    return Quantisation(method, bits, n_in_experts, _missing_for_mxfp4())


def _missing_for_mxfp4() -> str | None:
    """Return the name of a package that MXFP4's kernels need and that is not installed, if any."""
    if not transformers.utils.is_kernels_available():
        return "kernels"
    return None if transformers.utils.is_triton_available("3.5.0") else "triton"


def _quantisation_method(quantisation: dict[str, Any]) -> str:
    """Return the method's name. Older bitsandbytes configs give none, and some give an enum."""
    method = quantisation.get("quant_method", "bitsandbytes")
    return str(getattr(method, "value", method))


def _quantised_bits(quantisation: dict[str, Any]) -> float:
    """Return the bits of a quantised weight, which each method records in its own way."""
    is_four_bits = quantisation.get("load_in_4bit") or "4" in str(quantisation.get("quant_method"))
    groups = (quantisation.get("config_groups") or {}).values()
    by_group = [(group.get("weights") or {}).get("num_bits", 8) for group in groups]
    return quantisation.get("bits") or max(by_group, default=4 if is_four_bits else 8)
