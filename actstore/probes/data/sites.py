"""The places in a store that a selection names."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from actstore.messages import ActstoreError
from actstore.options import parse_names
from actstore.probes.settings import Selection
from actstore.query.reading.features import LayerFeatures
from actstore.query.selecting.selection import HeadChoice, choose_heads, choose_layers, choose_models
from actstore.query.sources.base import StoreSource
from actstore.store.activations.plan import ModelPlan


@dataclass(frozen=True)
class Site:
    """One component of one model."""

    plan: ModelPlan
    component: str
    layers: list[int]
    heads: HeadChoice | None
    each_head: bool

    @property
    def head_names(self) -> list[str]:
        """The `head` column of each view."""
        if self.heads and self.each_head:
            return [str(head) for head in range(self.heads.n_heads)]
        return [str(self.heads or "")]

    def features(self, copies: Sequence[tuple[StoreSource, ModelPlan]], layers: Sequence[int]) -> list[LayerFeatures]:
        """`copies` are this model in each store that is read."""
        for _, plan in copies:
            choose_layers(plan, self.component, layers)
            if plan.components[self.component].width != self.plan.components[self.component].width:
                raise ActstoreError(f"{plan.label} has another width in a store of --test or --calibrate.")
        readers = [source.readers(plan, self.component, layers) for source, plan in copies]
        return [
            LayerFeatures(n, [of_store[n] for of_store in readers], self.heads, len(self.head_names)) for n in layers
        ]

    @property
    def width(self) -> int:
        """Of one token's vector, as one view has it."""
        whole = self.plan.components[self.component].width
        return (self.heads.width(whole) if self.heads else whole) // len(self.head_names)

    @property
    def depth(self) -> int:
        return len(self.layers_up_to(self.plan.components[self.component].last_layer))

    def layers_up_to(self, top: int) -> range:
        return range(self.plan.components[self.component].first_layer, top + 1)

    def places(self, source: StoreSource, task: str) -> list[dict[str, Any]]:
        """The first columns of each view's results."""
        model = {"corpus": source.manifest().name, "model": self.plan.label, "step": self.plan.step}
        return [{**model, "component": self.component, "head": head, "task": task} for head in self.head_names]


def choose_sites(source: StoreSource, selection: Selection) -> list[Site]:
    components, sites = parse_names(selection.component), []
    if not components:
        raise ActstoreError("--component is empty. Name at least one, such as resid.")
    for plan in choose_models(source, selection.model):
        layers = {name: choose_layers(plan, name, selection.layers) for name in components}
        headed = [name for name in components if plan.components[name].heads] or components
        for name in components:
            heads = choose_heads(plan, name, selection.heads) if name in headed else None
            sites.append(Site(plan, name, layers[name], heads, bool(heads) and str(selection.heads) == "each"))
            source.readers(plan, name, layers[name])  # refuses an unfinished layer before anything is written
    return sites


def describe_model(site: Site, layers: Sequence[int]) -> dict[str, Any]:
    """All that it takes to compute the same activations again, and to tell that they are the same."""
    plan = site.plan
    origin = {
        name: getattr(plan.provenance, name) for name in ("model", "adapter", "commit", "random_init", "chat_template")
    }
    identity = plan.provenance.identity.only_at([("resid", 1), *((site.component, n) for n in layers)])
    return {
        "origin": {**origin, **identity.to_record(), "revision": plan.revision},
        "recipe": asdict(plan.recipe),
        "dtype": plan.components[site.component].value_dtype,
    }
