"""Finds a model in another store, whatever it is labelled there."""

from collections.abc import Collection

from actstore.messages import ActstoreError
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan


def same_model_in(source: StoreSource, plan: ModelPlan, must_match: Collection[str]) -> ModelPlan:
    """Return the plan in `source` of the model that `plan` describes, or raise an error that says what differs.

    The two must have the same weights, the same behaviour, and the same values of the recipe's fields `must_match`.
    Among several matches, one with the same label is preferred.
    """
    identity = plan.provenance.identity
    plans = [source.plan(label) for label in source.labels()]
    plans.sort(key=lambda other: other.label != plan.label)
    if plan.is_imported:
        # An imported array has no weights, and its fingerprint is of its values. So only its label can identify it.
        same_weights = [other for other in plans if other.label == plan.label and other.is_imported]
    else:
        same_weights = [other for other in plans if identity.has_weights_of(other.provenance.identity)]
    if not same_weights:
        raise ActstoreError(
            f"{source.location} has no model with the weights and compute dtype of {plan.label}. "
            "Extract it there, or choose models with --model."
        )

    def differing_fields(other: ModelPlan) -> list[str]:
        return [name for name in must_match if getattr(other.recipe, name) != getattr(plan.recipe, name)]

    same_recipe = [other for other in same_weights if not differing_fields(other)]
    if not same_recipe:
        flags = ", ".join("--" + name.replace("_", "-") for name in differing_fields(same_weights[0]))
        raise ActstoreError(f"{source.location} has {plan.label} with another {flags}. Extract both alike.")

    # Each is a phrase that says how the behaviour differs, or None if it does not.
    differences = [
        identity.difference_from(other.provenance.identity, plan.recipe.compute_dtype) for other in same_recipe
    ]
    if all(differences):
        raise ActstoreError(f"{source.location} has {plan.label} with {differences[0]}. Extract both alike.")
    return same_recipe[differences.index(None)]
