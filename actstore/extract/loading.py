"""Loads configs, tokenizers and weights with transformers."""

import copy
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
import transformers
from accelerate.utils import align_module_device
from safetensors import SafetensorError
from transformers.models.auto import modeling_auto

from actstore.extract.checkpoints import Checkpoint, explaining_hub_errors
from actstore.extract.families import Architecture
from actstore.extract.kernels import fuse_activation
from actstore.messages import ActstoreError, notify
from actstore.store.files import checksum

_SHARE_FOR_WEIGHTS = 0.5  # of --max-memory; the rest is for activations and the layer being swapped in


@contextmanager
def _loading(checkpoint: Checkpoint) -> Iterator[None]:
    """Without transformers' own reports, and with errors that a user can act on."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    previous_hook = logging.set_tqdm_hook(lambda factory, args, options: factory(*args, **{**options, "disable": None}))
    logging.set_verbosity_error()
    try:
        with explaining_hub_errors(checkpoint.location, checkpoint.revision):
            yield
    except ActstoreError:
        raise
    except (ValueError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise ActstoreError(
                f"{checkpoint.location} has its own Python code. Read it, then add --trust-remote-code to run it."
            ) from error
        raise ActstoreError(f"Cannot load {checkpoint.location}: {str(error).strip().splitlines()[0]}") from error
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(previous_hook)


def load_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    with _loading(checkpoint):
        return transformers.AutoConfig.from_pretrained(
            checkpoint.location, revision=checkpoint.commit, trust_remote_code=trust_remote_code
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
    checkpoint: Checkpoint,
    config: Any,
    *,
    backend: str,
    dtype: str,
    device: torch.device,
    random_init: bool,
    trust_remote_code: bool,
    max_memory: int | None,
    offload_folder: str,
) -> tuple[Any, set[str]]:
    """The model in evaluation mode, and the names of the parameters that the checkpoint does not have."""
    config = copy.deepcopy(config)
    if backend == "hf":
        fuse_activation(config)
    loader = model_class(config, with_head=backend != "hf")
    options = {"dtype": getattr(torch, dtype), "trust_remote_code": trust_remote_code}
    # Only eager attention applies Gemma-2's soft cap, and TransformerLens hooks into no other.
    if backend == "transformer-lens" or getattr(config, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"
    with _loading(checkpoint), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if random_init:
            return loader.from_config(config, **options).to(device).eval(), set()
        model, report = loader.from_pretrained(
            checkpoint.location,
            revision=checkpoint.commit,
            config=config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
            **_placement(device, max_memory, offload_folder),
        )
    missing = {*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])}
    _refuse_untrained_layers(checkpoint, model, missing)
    return model.eval(), missing


def _placement(device: torch.device, max_memory: int | None, offload_folder: str) -> dict[str, Any]:
    if max_memory is None:
        return {} if device.type == "cpu" else {"device_map": device}
    budget = int(max_memory * _SHARE_FOR_WEIGHTS)
    limits: dict[str | int, int] = {"cpu": budget}
    if device.type == "cuda":
        limits = {device.index: budget, "cpu": int(psutil.virtual_memory().available * _SHARE_FOR_WEIGHTS)}
    return {"device_map": "auto", "max_memory": limits, "offload_folder": offload_folder}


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


def count_parameters(config: Any, trust_remote_code: bool) -> tuple[int, int]:
    """Parameters in what is run, and in the whole checkpoint, without allocating any."""
    config = copy.deepcopy(config)
    saved_class = getattr(transformers, (config.architectures or [""])[0] or "_", None)
    with torch.device("meta"):
        base = model_class(config, with_head=False).from_config(config, trust_remote_code=trust_remote_code)
        whole = saved_class(config) if saved_class else base
    return base.num_parameters(), whole.num_parameters()


def fingerprint(model: torch.nn.Module, leave_out: set[str]) -> str:
    """A hash of every weight as loaded, wherever it is kept."""
    checksums = {}
    for module_name, module in model.named_modules():
        if not any(True for _ in module.parameters(recurse=False)):
            continue
        with align_module_device(module):
            for name, parameter in module.named_parameters(prefix=module_name, recurse=False):
                if name not in leave_out:
                    data = parameter.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
                    checksums[name] = checksum(data)
    return hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()[:32]
