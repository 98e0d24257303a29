"""Loads a checkpoint's config, tokenizer and weights with transformers, and explains what goes wrong."""

import copy
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from actstore.compute.memory import explaining_lack_of_memory
from actstore.messages import ActstoreError, notify
from actstore.models.finding.checkpoints import Checkpoint
from actstore.models.finding.hub import explaining_hub_errors
from actstore.models.finding.names import step_of
from actstore.models.kernels import fuse_activation
from actstore.models.memory.capacity import MemoryPlan
from actstore.models.memory.footprint import Footprint
from actstore.models.settings import ModelSettings
from actstore.models.structure.architecture import Architecture, first_position_in
from actstore.models.structure.classes import (
    describe_attention,
    dtype_name,
    empty_model,
    footprint_of,
    model_class,
    quantisation_of,
    untrained_model,
)

# Loading a `.bin` checkpoint would otherwise have the Hub open a pull request, and download a second copy.
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"


@contextmanager
def explaining_failures(checkpoint: Checkpoint) -> Iterator[None]:
    """Silence transformers' own reports, and turn its failures into errors that a user can act on."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    previous_hook = logging.set_tqdm_hook(lambda factory, args, options: factory(*args, **{**options, "disable": None}))
    logging.set_verbosity_error()
    previous_conversion = os.environ.get(_NO_CONVERSION)
    os.environ[_NO_CONVERSION] = "1"
    try:
        with (
            explaining_hub_errors(checkpoint.location, checkpoint.revision),
            explaining_lack_of_memory(f"loading {checkpoint.location}", "Offload weights with --max-memory."),
        ):
            yield
    except ActstoreError:
        raise
    except Exception as error:  # each architecture and quantiser refuses in its own way
        if "trust_remote_code" in str(error):
            raise ActstoreError(
                f"{checkpoint.location} has its own Python code. Read it, then add --trust-remote-code to run it."
            ) from error
        first_paragraph = str(error).strip().split("\n\n")[0]
        cause = first_paragraph.replace("\n", " ")[:400] or type(error).__name__
        raise ActstoreError(f"Cannot load {checkpoint.location}: {cause}") from error
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(previous_hook)
        if previous_conversion is None:
            os.environ.pop(_NO_CONVERSION, None)
        else:
            os.environ[_NO_CONVERSION] = previous_conversion


def load_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    with explaining_failures(checkpoint):
        return transformers.AutoConfig.from_pretrained(
            checkpoint.config_location, revision=checkpoint.commit, trust_remote_code=trust_remote_code
        )


def load_generation_config(checkpoint: Checkpoint, config: Any) -> Any:
    """Load the generation config that the model will have: its own file, or else what its config implies."""
    try:
        return transformers.GenerationConfig.from_pretrained(checkpoint.config_location, revision=checkpoint.commit)
    except OSError:
        return transformers.GenerationConfig.from_model_config(config)


def load_tokenizer(checkpoint: Checkpoint, config: Any, trust_remote_code: bool) -> Any:
    """Load the tokenizer of the checkpoint's adapter if that has one, and otherwise the checkpoint's own."""
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    if checkpoint.adapter and checkpoint.adapter.has_tokenizer:
        checkpoint = checkpoint.adapter
    location = checkpoint.tokenizer_location
    options = {"revision": checkpoint.commit}
    if location == str(checkpoint.folder.parent) and step_of(checkpoint.folder.name) is None:
        notify(f"Warning: {checkpoint.location} has no tokenizer, so that of the folder above it is used.")
    with explaining_failures(checkpoint):
        declared = get_tokenizer_config(location, **options).get("tokenizer_class") or ""
        if config.model_type == "gpt2" and declared.startswith("Albert"):
            # The Goldfish models declare a class that fails on their files, or takes the wrong unknown token.
            return transformers.PreTrainedTokenizerFast.from_pretrained(location, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=trust_remote_code, **options)
    # Without tokenizer files, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
        raise ActstoreError(f"{location} has no tokenizer files. Save the tokenizer there with save_pretrained.")
    return tokenizer


def outline(
    checkpoint: Checkpoint, config: Any, settings: ModelSettings, with_head: bool
) -> tuple[Architecture, Footprint]:
    """Return a checkpoint's shape and its memory footprint, by building its model without weights."""
    with explaining_failures(checkpoint):
        _require_known_quantisation(checkpoint, config)
        empty = empty_model(model_class(config, with_head), config, settings.trust_remote_code)
        architecture = Architecture.of(config, first_position_in(empty))
        attention = describe_attention(empty, architecture, forced_eager=_needs_eager_attention(config, settings))
        saved_dtype = dtype_name(config.dtype) if config.dtype else checkpoint.dtype_of_weights()
        return architecture, footprint_of(empty, config, saved_dtype, attention)


def load_weights(
    checkpoint: Checkpoint,
    config: Any,
    settings: ModelSettings,
    memory: MemoryPlan,
    offload_folder: str,
    needs_head: bool,
) -> tuple[Any, set[str]]:
    """Load a model in the type and on the devices that `memory` plans, or build a seeded untrained one.

    Return the model in evaluation mode, and the names of the parameters that the checkpoint does not have.
    """
    config = copy.deepcopy(config)
    backend = settings.backend or "hf"
    if backend == "hf":
        fuse_activation(config)
    options = {"dtype": getattr(torch, memory.compute_dtype), "trust_remote_code": settings.trust_remote_code}
    if _needs_eager_attention(config, settings):
        options["attn_implementation"] = "eager"
    if memory.dequantises:
        _ask_to_dequantise(config)
    with explaining_failures(checkpoint), torch.random.fork_rng(devices=[]), _without_adapter(checkpoint) as location:
        loader = model_class(config, with_head=needs_head or backend != "hf")
        torch.manual_seed(0)
        if settings.random_init:
            return untrained_model(loader, config, **options).to(memory.device).eval(), set()
        model, report = loader.from_pretrained(
            location,
            revision=checkpoint.commit,
            config=config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
            **_placement(memory, offload_folder),
        )
    missing = {*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])}
    if needs_head and (model.get_output_embeddings() is None or any("pooler" not in name for name in missing)):
        raise ActstoreError(f"{checkpoint.location} lacks weights that its language-model output needs.")
    _refuse_untrained_layers(checkpoint, model, missing)
    return model.eval(), missing


def load_part(checkpoint: Checkpoint, config: Any, settings: ModelSettings, prune: Callable[[Any], None]) -> Any:
    """Load a language model in float32 on the CPU, without reading the weights of the modules that `prune` removes."""
    is_quantised = bool(quantisation_of(config))
    config = copy.deepcopy(config)
    with explaining_failures(checkpoint), _without_adapter(checkpoint) as location:
        whole = type(empty_model(model_class(config, with_head=True), config, settings.trust_remote_code))

        def build_pruned(model: Any, *args: Any, **kwargs: Any) -> None:
            whole.__init__(model, *args, **kwargs)
            prune(model)

        # transformers renames a checkpoint's weights by the name and module of the class, so those are kept.
        pruned: Any = type(whole.__name__, (whole,), {"__init__": build_pruned, "__module__": whole.__module__})
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        model, report = pruned.from_pretrained(
            location, revision=checkpoint.commit, config=config, dtype=torch.float32, output_loading_info=True
        )
    # Quantisers nearly always leave the head as it is. If one did not, the head has further weights, such as scales.
    has_quantised_head = any(name.startswith("lm_head.") for name in report["unexpected_keys"]) and is_quantised
    is_missing = any("pooler" not in name for name in report["missing_keys"])
    if model.get_output_embeddings() is None or is_missing or has_quantised_head:
        raise ActstoreError(f"{checkpoint.location} lacks the plain weights that its language-model output needs.")
    return model.eval()


def _needs_eager_attention(config: Any, settings: ModelSettings) -> bool:
    """Tell whether attention must be eager: no other applies Gemma-2's soft cap, or suits TransformerLens."""
    has_soft_cap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return settings.backend == "transformer-lens" or bool(has_soft_cap)


def _ask_to_dequantise(config: Any) -> None:
    """Change the config so that transformers dequantises FP8 or MXFP4 weights, as the memory plan expects.

    Left to itself, it judges by the machine's first GPU, whatever device the model is for.
    """
    quantisation = quantisation_of(config)
    if quantisation.get("quant_method") in ("fp8", "mxfp4"):
        config.quantization_config = quantisation | {"dequantize": True}


@contextmanager
def _without_adapter(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield a location that has the checkpoint's weights and no adapter, linking to the files if need be.

    transformers would add an adapter that is saved beside the weights, but only if peft is installed.
    """
    if not checkpoint.holds_adapter:
        yield checkpoint.weights_location
        return
    with tempfile.TemporaryDirectory(prefix="actstore-base-") as links:
        for path in checkpoint.folder.iterdir():
            if not path.name.startswith("adapter_"):
                Path(links, path.name).symlink_to(path)
        yield links


def _require_known_quantisation(checkpoint: Checkpoint, config: Any) -> None:
    """Refuse a quantisation that transformers does not know. It would read the packed numbers as weights."""
    from transformers.quantizers.auto import AutoHfQuantizer

    quantisation = quantisation_of(config)
    if quantisation and not AutoHfQuantizer.supports_quant_method(quantisation):
        raise ActstoreError(
            f"{checkpoint.location} is quantised with {quantisation['quant_method']}, which transformers cannot load. "
            "Load it with that method's own package, and pass the model to extract_activations."
        )


def _placement(memory: MemoryPlan, offload_folder: str) -> dict[str, Any]:
    """Return the arguments of `from_pretrained` that put the weights where the memory plan says."""
    if memory.weight_limits:
        return {"device_map": "auto", "max_memory": dict(memory.weight_limits), "offload_folder": offload_folder}
    return {} if memory.gpu is None else {"device_map": torch.device(memory.device)}


def _refuse_untrained_layers(checkpoint: Checkpoint, model: Any, missing: set[str]) -> None:
    """Refuse a checkpoint that lacks weights of its base model, which transformers would make random.

    `missing` names the weights that it lacks. A missing output head gets only a notice.
    """
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    untrained = sorted(name for name in missing if name.startswith(prefix) and "pooler" not in name)
    if untrained:
        raise ActstoreError(
            f"{checkpoint.location} lacks {len(untrained)} of the weights that its config describes, such as "
            f"{untrained[0]}, or has them in another shape. They would be random: check the download or the config."
        )
    if prefix and any(not name.startswith(prefix) for name in missing):
        notify(f"{checkpoint.location} has no weights for its output head, so the head's own values are random.")
