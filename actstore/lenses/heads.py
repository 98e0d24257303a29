"""Finds the weights of a stored model, makes sure that they are its own, and loads them without their blocks."""

import os
from dataclasses import dataclass
from typing import Any

from actstore.messages import ActstoreError, notify
from actstore.models.choosing import one_model
from actstore.models.identity import Identity
from actstore.models.loaded import LoadedModel
from actstore.models.memory.capacity import Workload
from actstore.models.opening import IN_THIS_PROCESS, open_model
from actstore.models.readout import Readout, copy_without_blocks, digest_of_weights, replace_blocks
from actstore.models.settings import ModelSettings
from actstore.models.sources import ModelSource, SavedModel
from actstore.models.weights.loading import load_part
from actstore.store.activations.plan import ModelPlan


@dataclass(frozen=True)
class StoredHead:
    """Where the final norm and head of a stored model come from. `digest` changes whenever their weights may have."""

    source: ModelSource
    digest: str
    without_blocks: Any = None  # the model, if it had to be loaded in order to be recognised

    @classmethod
    def of(cls, plan: ModelPlan, weights: Any, tokenizer: Any, trust_remote_code: bool) -> "StoredHead":
        """Find a stored model's weights: at `weights`, a name or a loaded model, or else where they were.

        Unless they are the very files that were extracted from, they are loaded whole once to compare fingerprints.
        """
        origin = plan.provenance
        model = origin.model if weights is None else weights
        if isinstance(model, str) and not model:
            raise ActstoreError(f"{plan.label} does not say where its weights are. Give the model as `weights`.")
        source = one_model(model, _model_settings(plan, weights, trust_remote_code), tokenizer)
        source.require_head()
        is_plain_checkpoint = isinstance(source, SavedModel) and not origin.adapter and not origin.random_init
        if is_plain_checkpoint and origin.stamp and origin.stamp == source.origin()["stamp"]:
            return cls(source, origin.stamp)

        notify(f"Reading all the weights of {plan.label}, to compare their fingerprint with the stored one.")
        source.with_gradients = True  # which keeps PyTorch's own kernels, so that its layers can be copied
        with open_model(source, Workload(source.architecture.width, 0), cluster=IN_THIS_PROCESS) as opened:
            without_blocks = opened.engine.call(lambda loaded: _copy_if_stored(loaded, plan))
        if weights is not None and not _has_tied_head(without_blocks):
            notify(
                "Warning: this model's head has weights of its own, which the fingerprint does not cover. "
                f"The lens is right only if that head is {plan.label}'s."
            )
        return cls(source, digest_of_weights(without_blocks), without_blocks)

    def load(self, gpu: int | None) -> Readout:
        """Load the final norm and the head in float32, on a GPU or on the CPU."""
        source: Any = self.source
        model = self.without_blocks
        if model is None:
            model = load_part(source.checkpoint, source.config, source.settings, replace_blocks)
        return Readout(model, source.architecture.width, "cpu" if gpu is None else f"cuda:{gpu}")


def _model_settings(plan: ModelPlan, weights: Any, trust_remote_code: bool) -> ModelSettings:
    """Return the settings that load a stored model again. A model that the caller has loaded needs none."""
    origin = plan.provenance
    if weights is not None and not isinstance(weights, str | os.PathLike):
        return ModelSettings(name=plan.label)
    is_pinned = weights is None and origin.commit and not origin.random_init
    return ModelSettings(
        name=plan.label.partition("@")[0],
        revisions=[str(origin.commit)] if is_pinned else None,
        adapter=origin.adapter if weights is None else None,
        random_init=bool(origin.random_init),
        compute_dtype=plan.recipe.compute_dtype,
        trust_remote_code=trust_remote_code,
        gpus="none",
    )


def _has_tied_head(model: Any) -> bool:
    """Tell whether a model's output head has the weights of its input embeddings."""
    return bool(getattr(model.config.get_text_config(), "tie_word_embeddings", False))


def _copy_if_stored(loaded: LoadedModel, plan: ModelPlan) -> Any:
    """Copy a loaded model without its blocks, or refuse it if it has other weights than the stored model."""
    identity = Identity(loaded.fingerprints, {}).edited(plan.provenance.edits)
    if not identity.has_weights_of(plan.provenance.identity):
        raise ActstoreError(
            f"These are not the weights of {plan.label} in {plan.recipe.compute_dtype}: they have the fingerprint "
            f"{identity.fingerprints[0]}, not {plan.provenance.fingerprint}. Say where its own are with --weights."
        )
    runner: Any = loaded.runner
    return copy_without_blocks(runner.model)
