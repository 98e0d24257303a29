"""Turns what a user gives as the model into sources. A mistyped name is refused before PyTorch is imported."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from actstore.messages import ActstoreError
from actstore.models.settings import ModelSettings

if TYPE_CHECKING:
    from actstore.models.sources import ModelSource


def find_models(model: Any, settings: ModelSettings, tokenizer: Any) -> list[ModelSource]:
    """Return a source for each checkpoint that a name or path stands for, or one for a loaded model."""
    if not isinstance(model, str | os.PathLike):
        from actstore.models.sources import CallersModel

        return [CallersModel(model, settings, tokenizer)]
    from actstore.models.finding.checkpoints import find_checkpoints

    name = os.fspath(model)
    checkpoints = find_checkpoints(name, settings.revisions, settings.adapter)
    from actstore.models.sources import SavedModel

    return [SavedModel(name, checkpoint, settings, tokenizer) for checkpoint in checkpoints]


def one_model(model: Any, settings: ModelSettings, tokenizer: Any) -> ModelSource:
    """Return the source of a model as `find_models` does, but refuse a name that has several checkpoints."""
    source, *others = find_models(model, settings, tokenizer)
    if others:
        raise ActstoreError(f"{model} has {1 + len(others)} checkpoints. Name one with --revisions.")
    return source
