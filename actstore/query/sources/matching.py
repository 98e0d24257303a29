"""Finds a model in another store, whatever it is labelled there."""

from collections.abc import Collection

from actstore.messages import ActstoreError
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan


def same_model_in(source: StoreSource, plan: ModelPlan, must_match: Collection[str]) -> ModelPlan:
    """With the same weights and behaviour, and the same values of these fields of the recipe."""
    plans = sorted(map(source.plan, source.labels()), key=lambda other: other.label != plan.label)
    identity = plan.provenance.identity
    same = [other for other in plans if identity.has_weights_of(other.provenance.identity)]
    if plan.recipe.backend == "array":  # its fingerprint is of the values, so only the label can tell
        same = [other for other in plans if (other.label, other.recipe.backend) == (plan.label, "array")]
    if not same:
        raise ActstoreError(
            f"{source.location} has no model with the weights and compute dtype of {plan.label}. "
            "Extract it there, or choose models with --model."
        )
    differences = [[n for n in must_match if getattr(o.recipe, n) != getattr(plan.recipe, n)] for o in same]
    if all(differences):
        flags = ", ".join("--" + name.replace("_", "-") for name in differences[0])
        raise ActstoreError(f"{source.location} has {plan.label} with another {flags}. Extract both alike.")
    alike = [other for other, flags in zip(same, differences, strict=True) if not flags]
    changes = [identity.difference_from(o.provenance.identity, plan.recipe.compute_dtype) for o in alike]
    if all(changes):
        raise ActstoreError(f"{source.location} has {plan.label} with {changes[0]}. Extract both alike.")
    return alike[changes.index(None)]
