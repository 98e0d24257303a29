"""Loads configs, tokenizers and weights with transformers."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.models.auto import modeling_auto

from actstore.compute.memory import explaining_lack_of_memory
from actstore.messages import ActstoreError, first_line, notify
from actstore.models.capacity import MemoryPlan, WeightCounts
from actstore.models.checkpoints import Checkpoint
from actstore.models.families import Architecture
from actstore.models.hub import explaining_hub_errors
from actstore.models.kernels import fuse_activation
from actstore.models.settings import ModelSettings

# Loading a `.bin` checkpoint would otherwise have the Hub open a pull request, and download a second copy.
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"


@contextmanager
def _loading(checkpoint: Checkpoint) -> Iterator[None]:
    """Without transformers' own reports, and with errors that a user can act on."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    previous_hook = logging.set_tqdm_hook(lambda factory, args, options: factory(*args, **{**options, "disable": None}))
    logging.set_verbosity_error()
    conversion = os.environ.get(_NO_CONVERSION)
    os.environ[_NO_CONVERSION] = "1"
    try:
        with (
            explaining_hub_errors(checkpoint.location, checkpoint.revision),
            explaining_lack_of_memory(f"loading {checkpoint.location}", "Offload weights with --max-memory."),
        ):
            yield
    except ActstoreError:
        raise
    except (ValueError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise ActstoreError(
                f"{checkpoint.location} has its own Python code. Read it, then add --trust-remote-code to run it."
            ) from error
        raise ActstoreError(f"Cannot load {checkpoint.location}: {first_line(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(previous_hook)
        if conversion is None:
            os.environ.pop(_NO_CONVERSION, None)
        else:
            os.environ[_NO_CONVERSION] = conversion


def load_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    with _loading(checkpoint):
        return transformers.AutoConfig.from_pretrained(
            checkpoint.config_location, revision=checkpoint.commit, trust_remote_code=trust_remote_code
        )


def load_tokenizer(checkpoint: Checkpoint, config: Any, trust_remote_code: bool) -> Any:
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    location, options = checkpoint.tokenizer_location, {"revision": checkpoint.commit}
    with _loading(checkpoint):
        declared = get_tokenizer_config(location, **options).get("tokenizer_class") or ""
        if config.model_type == "gpt2" and declared.startswith("Albert"):
            # Goldfish. The declared class fails on its files, or loads them with the wrong unknown token.
            return transformers.PreTrainedTokenizerFast.from_pretrained(location, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=trust_remote_code, **options)
    # Without tokenizer files, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
        raise ActstoreError(f"{location} has no tokenizer files. Save the tokenizer there with save_pretrained.")
    return tokenizer


def model_class(config: Any, with_head: bool) -> Any:
    """The base model unless the head is needed; of an encoder-decoder, the encoder alone."""
    if config.is_encoder_decoder and config.model_type in modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES:
        return transformers.AutoModelForTextEncoding
    custom_classes = getattr(config, "auto_map", {})
    if with_head or ("AutoModelForCausalLM" in custom_classes and "AutoModel" not in custom_classes):
        causal = Architecture.of(config).causal
        return transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
    return transformers.AutoModel


def load_weights(
    checkpoint: Checkpoint, config: Any, settings: ModelSettings, memory: MemoryPlan, offload_folder: str
) -> tuple[Any, set[str]]:
    """The model in evaluation mode, and the names of the parameters that the checkpoint does not have."""
    config, backend = copy.deepcopy(config), settings.backend or "hf"
    if backend == "hf":
        fuse_activation(config)
    loader = model_class(config, with_head=backend != "hf")
    options = {"dtype": getattr(torch, memory.compute_dtype), "trust_remote_code": settings.trust_remote_code}
    # Only eager attention applies Gemma-2's soft cap, and TransformerLens hooks into no other.
    if backend == "transformer-lens" or getattr(config, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"
    with _loading(checkpoint), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if settings.random_init:
            return loader.from_config(config, **options).to(memory.device).eval(), set()
        model, report = loader.from_pretrained(
            checkpoint.weights_location,
            revision=checkpoint.commit,
            config=config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
            **_placement(memory, offload_folder),
        )
    missing = {*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])}
    _refuse_untrained_layers(checkpoint, model, missing)
    return model.eval(), missing


def _placement(memory: MemoryPlan, offload_folder: str) -> dict[str, Any]:
    if memory.weight_limits:
        return {"device_map": "auto", "max_memory": dict(memory.weight_limits), "offload_folder": offload_folder}
    return {} if memory.gpu is None else {"device_map": torch.device(memory.device)}


def _refuse_untrained_layers(checkpoint: Checkpoint, model: Any, missing: set[str]) -> None:
    """transformers fills whatever a checkpoint lacks with random values."""
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    untrained = sorted(name for name in missing if name.startswith(prefix) and "pooler" not in name)
    if untrained:
        raise ActstoreError(
            f"{checkpoint.location} lacks {len(untrained)} of the weights that its config describes, such as "
            f"{untrained[0]}, or has them in another shape. They would be random: check the download or the config."
        )
    if prefix and any(not name.startswith(prefix) for name in missing):
        notify(f"{checkpoint.location} has no weights for its output head, so the head's own values are random.")


def count_weights(config: Any, trust_remote_code: bool, with_head: bool) -> WeightCounts:
    """Without allocating any."""
    config = copy.deepcopy(config)
    saved_class = getattr(transformers, (config.architectures or [""])[0] or "_", None)
    with torch.device("meta"):
        loaded = model_class(config, with_head).from_config(config, trust_remote_code=trust_remote_code)
        saved = saved_class(config) if saved_class else loaded
    embeddings = [module for module in loaded.modules() if isinstance(module, torch.nn.Embedding)]
    blocks = [block for module in loaded.modules() if isinstance(module, torch.nn.ModuleList) for block in module]
    return WeightCounts(
        loaded=loaded.num_parameters(),
        saved=saved.num_parameters(),
        embeddings=sum(module.weight.numel() for module in embeddings),
        largest_module=max(
            sum(w.numel() for w in module.parameters()) for module in [*embeddings, *blocks] or [loaded]
        ),
        saved_dtype=dtype_name(config.dtype or torch.float32),
        quantised_bits=_quantised_bits(getattr(config, "quantization_config", None)),
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _quantised_bits(quantisation: dict[str, Any] | None) -> float | None:
    if not quantisation:
        return None
    is_four_bits = quantisation.get("load_in_4bit") or "4" in str(quantisation.get("quant_method"))
    groups = (quantisation.get("config_groups") or {}).values()
    by_group = [(group.get("weights") or {}).get("num_bits", 8) for group in groups]
    return quantisation.get("bits") or max(by_group, default=4 if is_four_bits else 8)
