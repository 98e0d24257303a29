"""Fills in the settings that depend on the stored model: an append's, and the pooling of `logprob`."""

import os
from dataclasses import asdict
from typing import Any

from actstore.extract.settings import ExtractSettings
from actstore.messages import notify
from actstore.models.finding.names import is_untrained, stored_label
from actstore.options import parse_names
from actstore.points import OUTPUTS
from actstore.store.activations.plan import Recipe, as_flags, read_plan, stored_labels
from actstore.store.corpus.root import is_store
from actstore.store.io.files import Files


def with_stored_settings(model: Any, files: Files, given: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of an extraction, with those filled in that the stored model decides."""
    return _with_pool_of_logprob(model, files, _with_settings_of_append(model, files, given))


def _with_pool_of_logprob(model: Any, files: Files, given: dict[str, Any]) -> dict[str, Any]:
    """Sum `logprob` over each word or text if no pooling is named, or warn where other components rule that out."""
    components = parse_names(given.get("components", ()))
    if "logprob" not in components or given.get("pool") or given.get("unit") not in ("word", "text"):
        return given
    stored = _stored_recipe(model, files, given) if is_store(files) else None
    can_sum = stored.pool == "sum" if stored else set(components) <= set(OUTPUTS)
    if can_sum:
        return given | {"pool": "sum"}
    notify(
        f"Warning: a model's components share one pooling, so logprob is only that of each {given['unit']}'s last "
        "token. For the sum, extract it alone under another --name, or with --unit subword."
    )
    return given


def _with_settings_of_append(model: Any, files: Files, given: dict[str, Any]) -> dict[str, Any]:
    """Fill in an append's settings from the stored model, so that new texts are read as the stored ones were."""
    if not given.get("append") or not is_store(files):
        return given
    recipe = _stored_recipe(model, files, given)
    if recipe is None or recipe.backend == "array":
        return given
    stored = asdict(recipe)
    del stored["compute_dtype"]  # `ExtractionPlan` keeps a stored model's compute dtype by itself
    if not isinstance(model, str | os.PathLike):
        del stored["backend"]  # a loaded model has its own
    if given.get("unit", recipe.unit) != recipe.unit:
        del stored["pool"]
    defaults = asdict(ExtractSettings().recipe("hf", recipe.compute_dtype))
    inherited = {name: value for name, value in stored.items() if name not in given and value != defaults[name]}
    if inherited:
        notify(f"Appending with the stored model's {as_flags(inherited)}.")
    return inherited | given


def _stored_recipe(model: Any, files: Files, given: dict[str, Any]) -> Recipe | None:
    """Return the recipe of the stored model with this one's label, or of its first stored checkpoint, or None.

    The checkpoint is preferred when `revisions` are given.
    """
    label = _label_of(model, given)
    labels = stored_labels(files)
    checkpoints = [other for other in labels if other.startswith(f"{label}@") and not is_untrained(other)]
    if checkpoints and (given.get("revisions") or label not in labels):
        return read_plan(files, checkpoints[0]).recipe
    if label in labels:
        return read_plan(files, label).recipe
    return None


def _label_of(model: Any, given: dict[str, Any]) -> str:
    """Return the label, without any revision, that a model name or a loaded model gets with these keyword arguments."""
    if isinstance(model, str | os.PathLike):
        adapter = given.get("adapter")
        if adapter:
            adapter = os.fspath(adapter)
        is_random = bool(given.get("random_init"))
        return stored_label(os.fspath(model), given.get("name"), revision=None, random_init=is_random, adapter=adapter)
    from actstore.models.settings import ModelSettings
    from actstore.models.sources import CallersModel

    return CallersModel(model, ModelSettings(name=given.get("name")), tokenizer=None).label
