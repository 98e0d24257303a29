"""Resolves the models, components, layers and heads that a user chose into sites, each a component of one model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from actstore.messages import ActstoreError, notify
from actstore.probes.settings import Selection
from actstore.query.reading.features import LayerFeatures
from actstore.query.reading.kept import KeepingLayer
from actstore.query.selecting.selection import (
    HeadChoice,
    choose_heads,
    choose_layers,
    choose_models_with,
    pool_for,
)
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan


@dataclass(frozen=True)
class Site:
    """One component of one stored model, with the layers and heads that were chosen of it."""

    plan: ModelPlan
    component: str
    layers: list[int]
    heads: HeadChoice | None
    each_head: bool  # whether each head is a view, which gets results of its own
    pool: str | None = None  # None for the default of each example's shape

    @property
    def rows_name(self) -> str:
        """Return the name of this site's rows in a ledger. A model's components share one, unless they pool apart."""
        return f"{self.plan.label} logprob" if self.component == "logprob" else self.plan.label

    @property
    def head_names(self) -> list[str]:
        """List each view's value in the results' column `head`. It is empty if no heads were chosen."""
        if self.heads is None:
            return [""]
        if self.each_head:
            return [str(head) for head in range(self.heads.n_heads)]
        return [str(self.heads)]

    def features(self, copies: Sequence[tuple[StoreSource, ModelPlan]], layers: Sequence[int]) -> list[LayerFeatures]:
        """Open a reader of features for each layer. `copies` has each store to read, with this model's plan in it."""
        for _, plan in copies:
            choose_layers(plan, self.component, layers)  # refuses a store that lacks one
            if plan.components[self.component].width != self.plan.components[self.component].width:
                raise ActstoreError(f"{plan.label} has another width in a store of --test or --calibrate.")
        readers_by_store = [source.readers(plan, self.component, layers) for source, plan in copies]
        features = []
        for layer in layers:
            readers = [readers_by_layer[layer] for readers_by_layer in readers_by_store]
            readers[0] = KeepingLayer(readers[0], (copies[0][0].location, self.plan.label, self.component, layer))
            features.append(LayerFeatures(layer, readers, self.heads, views=len(self.head_names)))
        return features

    @property
    def width(self) -> int:
        """Return the width of one token's vector in one view."""
        width = self.plan.components[self.component].width
        if self.heads:
            width = self.heads.width(width)
        return width // len(self.head_names)

    @property
    def depth(self) -> int:
        """Return how many layers the component has in the model, whether or not they are stored."""
        return len(self.layers_up_to(self.plan.components[self.component].last_layer))

    def layers_up_to(self, top: int) -> range:
        """Return the component's layers from its first to `top`, inclusive."""
        return range(self.plan.components[self.component].first_layer, top + 1)

    def places(self, source: StoreSource, task: str) -> list[dict[str, Any]]:
        """Return, for each view, the first columns of its results, which say what they are results of."""
        model = {"corpus": source.manifest().name, "model": self.plan.label, "step": self.plan.step}
        return [{**model, "component": self.component, "head": head, "task": task} for head in self.head_names]


def choose_sites(source: StoreSource, selection: Selection) -> list[Site]:
    """Return a site for each chosen model and component. The choice of heads applies to components that have heads."""
    plans, components = choose_models_with(source, selection.model, selection.component)
    left_out = sorted(set(source.labels()) - {plan.label for plan in plans})
    if left_out and not selection.model:
        notify(f"Left out, for lack of {' or '.join(components)}: {', '.join(left_out)}.")
    sites = []
    for plan in plans:
        layers = {name: choose_layers(plan, name, selection.layers) for name in components}
        any_has_heads = any(plan.components[name].heads for name in components)
        for name in components:
            heads = None
            if plan.components[name].heads or not any_has_heads:  # if none has any, a choice of heads is an error
                heads = choose_heads(plan, name, selection.heads)
            each_head = heads is not None and str(selection.heads) == "each"
            sites.append(Site(plan, name, layers[name], heads, each_head, pool_for(plan, name, selection.pool)))
            source.readers(plan, name, layers[name])  # refuses an unfinished layer before anything is written
    return sites


def describe_model(site: Site, layers: Sequence[int]) -> dict[str, Any]:
    """Return, as plain data, all that it takes to compute these layers again and to check that they are the same."""
    plan = site.plan
    origin = {
        name: getattr(plan.provenance, name) for name in ("model", "adapter", "commit", "random_init", "chat_template")
    }
    if plan.provenance.autoencoder:
        origin["autoencoder"] = plan.provenance.autoencoder
    points = [("resid", 1), *((site.component, layer) for layer in layers)]
    identity = plan.provenance.identity.only_at(points)
    return {
        "origin": {**origin, **identity.to_record(), "revision": plan.revision},
        "recipe": plan.recipe.as_json(),
        "dtype": plan.components[site.component].value_dtype,
    }
