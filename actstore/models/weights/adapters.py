"""Adds peft adapters, such as LoRA, to a model. They stay unmerged, so that values equal a `PeftModel`'s."""

import copy
import re
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from actstore.messages import ActstoreError
from actstore.models.finding.checkpoints import Checkpoint
from actstore.models.weights.loading import explaining_failures

_SAVED_PREFIX = "base_model.model."
_COPY_OF_SAVED_MODULE = re.compile(r"\.(modules_to_save|original_module)\.weight$")


def require_peft(adapter: Checkpoint) -> None:
    """Refuse an adapter if the peft package is not installed."""
    if find_spec("peft") is None:
        raise ActstoreError(f"{adapter.location} holds an adapter, which needs peft: install actstore's peft extra.")


def without_wrapper(model: Any) -> Any:
    """Return the transformers model within a `PeftModel`, whose layers still hold the adapter.

    Any other model is returned as it is.
    """
    if not (hasattr(model, "peft_config") and hasattr(model, "get_base_model")):
        return model
    for config in model.peft_config.values():
        _require_supported_kind(config, "This model")
    return model.get_base_model()


def add_adapter(model: Any, adapter: Checkpoint) -> None:
    """Load an adapter into a model's layers, in place.

    The adapter may have been trained with any head, and the weights of a head that this model lacks are ignored. All
    its other weights must match the model's, or it is refused.
    """
    import peft

    with explaining_failures(adapter):
        pinned = {"revision": adapter.commit} if adapter.commit else {}
        config = peft.PeftConfig.from_pretrained(str(adapter.folder))
        _require_supported_kind(config, adapter.location)
        config.task_type = None
        config.base_model_name_or_path = None
        config.inference_mode = True
        weights = peft.load_peft_weights(adapter.weights_location, "cpu", **pinned)
        weights = _with_current_names(model, weights)
        target, prefix = _match_saved_names(model, weights)
        weights = {name: weight for name, weight in weights.items() if name.startswith(prefix)}
        config.modules_to_save = [name for name in config.modules_to_save or () if any(name in key for key in weights)]
        _resize_embeddings(model, target, weights, config)
        wrapped = peft.get_peft_model(target, config)
        if any(weight.is_meta for weight in model.parameters()):
            raise ActstoreError(
                f"The adapter {adapter.location} cannot be added to offloaded weights. Use more memory, a 16-bit "
                "--compute-dtype, or a checkpoint that peft's merge_and_unload has merged."
            )
        expected = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
        # For a table of embeddings that has grown, peft saves the module once more under each of its inner names.
        weights = {name: weight for name, weight in weights.items() if not _COPY_OF_SAVED_MODULE.search(name)}
        report = peft.set_peft_model_state_dict(wrapped, weights)
    # peft may have converted the saved names, so only its report can say what is missing. That lists the base's too.
    not_loaded = {name.replace(".default", "") for name in report.missing_keys}
    missing = [name for name in expected if name in not_loaded and name.startswith(prefix) and "pooler" not in name]
    # A head that is tied to the embeddings shares their trained tokens, though peft may have saved those twice.
    is_tied = _is_tied(model)
    unexpected = [name for name in report.unexpected_keys if not (is_tied and name.endswith("trainable_tokens_delta"))]
    unmatched = [*unexpected, *missing]
    if unmatched:
        raise ActstoreError(
            f"The adapter {adapter.location} does not fit this model: {len(unmatched)} weights are in only one of "
            f"them, such as {unmatched[0]}. Give the base model that it was trained on."
        )
    model.eval()


class _PrefixedBase(torch.nn.Module):
    """Gives a base model's modules the names that they have under a head."""

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.add_module(base.base_model_prefix, base)
        self.config = base.config
        self.base_model_prefix = base.base_model_prefix


def _with_current_names(model: Any, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Rename a LoRA's weights for modules that transformers has moved since it was saved, by transformers' own rules.

    peft does so too, but only for a model that has its head.
    """

    def module_of(name: str) -> str:
        return name.removeprefix(_SAVED_PREFIX).partition(".lora_")[0]

    base = model.base_model
    paths = {path for path, _ in base.named_modules()}
    paths |= {f"{base.base_model_prefix}.{path}" for path in paths}
    lora_names = [name for name in weights if ".lora_" in name]
    saved_classes = [
        getattr(transformers, name) for name in model.config.architectures or () if hasattr(transformers, name)
    ]
    if all(module_of(name) in paths for name in lora_names) or not saved_classes:
        return weights
    with torch.device("meta"):
        with_head = saved_classes[0](copy.deepcopy(model.config))
    current_paths = {path for path, _ in with_head.named_modules()}
    renamings = [rule for rule in get_model_conversion_mapping(with_head) if isinstance(rule, WeightRenaming)]
    new_names = {}
    for name in lora_names:
        renamed, _ = rename_source_key(name.removeprefix(_SAVED_PREFIX), renamings, [])
        if module_of(name) not in current_paths and module_of(renamed) in current_paths:
            new_names[name] = _SAVED_PREFIX + renamed
    return {new_names.get(name, name): weight for name, weight in weights.items()}


def _match_saved_names(model: Any, weights: dict[str, torch.Tensor]) -> tuple[Any, str | tuple[str, ...]]:
    """Return the module to add an adapter to, and the prefixes of the adapter's weights that it has.

    The module is the model, its base model or a wrapper: whichever names its parameters as the adapter's `weights` do.
    An empty prefix means all the weights.
    """
    base = model.base_model
    under_head = f"{_SAVED_PREFIX}{base.base_model_prefix}."
    if any(name.startswith(under_head) for name in weights):
        if base is model:
            return _PrefixedBase(base), under_head
        return model, tuple(f"{_SAVED_PREFIX}{name}." for name, _ in model.named_children())
    encoder = f"{_SAVED_PREFIX}encoder."
    is_encoder_alone = hasattr(base, "shared") and any(name.startswith(encoder) for name in weights)
    return base, encoder if is_encoder_alone else ""


def _resize_embeddings(model: Any, target: Any, weights: dict[str, torch.Tensor], config: Any) -> None:
    """Resize the model's embedding table if the adapter, trained with further tokens, brings its own.

    `target` is the module whose parameter names match those of the adapter's `weights`.
    """
    embeddings = model.get_input_embeddings()
    path = next(path for path, module in target.named_modules() if module is embeddings)
    for ending in ("weight", "base_layer.weight", "token_adapter.base_layer.weight"):
        name = f"{_SAVED_PREFIX}{path}.{ending}"
        if name in weights and len(weights[name]) != len(embeddings.weight):
            model.resize_token_embeddings(len(weights[name]), mean_resizing=False)
            return
    trained_ids = getattr(config, "trainable_token_indices", None) or []
    if isinstance(trained_ids, dict):  # by module
        trained_ids = [token_id for ids in trained_ids.values() for token_id in ids]
    new_ids = {token_id for token_id in trained_ids if token_id >= len(embeddings.weight)}
    if not new_ids:
        return
    # The adapter then has only the rows that it trained, so it must have trained every row that is added.
    size = max(new_ids) + 1
    has_untrained_head = model.get_output_embeddings() is not None and not _is_tied(model)
    if len(new_ids) < size - len(embeddings.weight) or has_untrained_head:
        raise ActstoreError(
            "This adapter was trained with more tokens than its base model has, and was saved without all their "
            "embeddings. Save it with save_embedding_layers=True."
        )
    model.resize_token_embeddings(size, mean_resizing=False)


def _is_tied(model: Any) -> bool:
    return bool(getattr(model.config, "tie_word_embeddings", False))


def _require_supported_kind(config: Any, owner: str) -> None:
    """Refuse an adapter that does more than change existing layers. `owner` names it in the error."""
    kind = getattr(config.peft_type, "value", config.peft_type)
    if getattr(config, "layer_replication", None):
        raise ActstoreError(f"{owner} has an adapter that repeats layers. Merge it, and save it as a deeper model.")
    if config.is_prompt_learning or kind in ("XLORA", "POLY") or getattr(config, "alora_invocation_tokens", None):
        raise ActstoreError(
            f"{owner} has a {kind} adapter that acts on the prompt and not only within layers, so it cannot be read."
        )
