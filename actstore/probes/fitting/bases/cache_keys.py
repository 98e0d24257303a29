"""The one place that decides what a result computed from stored activations depends on.

The driver compares a result's cache key with the one in the ledger, and computes the result again if they differ.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from actstore.analysis.base import CacheKey
from actstore.models.settings import how_text_is_read
from actstore.probes.data.sites import Site
from actstore.probes.settings import Selection
from actstore.query.sources.base import StoreSource
from actstore.results.ledger import digest, named_inputs
from actstore.results.questions import ANALYSED, Question, state_of
from actstore.results.runs import RunSettings
from actstore.store.activations.plan import ModelPlan
from actstore.version import VERSION


@dataclass(frozen=True)
class LayersRead:
    """The layers of one site that a result is computed from."""

    site: Site
    # The site's model in the analysed store, and then in each further store that tests or calibrates.
    copies: Sequence[tuple[StoreSource, ModelPlan]]
    layers: Sequence[int]


class CacheKeyMaker:
    """Makes the cache keys of all results of one call of an analysis."""

    def __init__(
        self,
        analysis: str,
        source: StoreSource,
        selection: Selection,
        extra_settings: Mapping[str, Any] | None = None,
        other_stores: Mapping[str, StoreSource] | None = None,
    ) -> None:
        """Read the stores' manifests. `extra_settings` define the run too, but `selection.spelt_out` lacks them."""
        self._analysis = analysis
        self._selection = selection
        self._extra_settings = dict(extra_settings or {})
        stores = {ANALYSED: source, **(other_stores or {})}
        self._manifests = {name: store.manifest() for name, store in stores.items()}
        self._layer_inputs_cache: dict[tuple[int, str, str], dict[int, tuple[str, str]]] = {}

    def cache_key(
        self, layers_read: Sequence[LayersRead], task: str, examples_digest: str, row_digests: Mapping[str, str]
    ) -> CacheKey:
        """Return the cache key of one result.

        `examples_digest` covers the task's examples and labels. `row_digests` cover, by name, the rows and splits that
        are used. The key also lists every finished layer of the sites, as the inputs of other results of the run.
        """
        plans = [read.site.plan for read in layers_read]
        models = {plan.label: {"fingerprint": plan.provenance.fingerprint, **plan.recipe.as_json()} for plan in plans}
        inputs = named_inputs(models, {task: examples_digest})
        for name, rows_digest in row_digests.items():
            inputs[f"rows {name}"] = rows_digest
        other_inputs: dict[str, str] = {}
        for read in layers_read:
            for store in range(len(read.copies)):
                layer_inputs = self._layer_inputs(read, store)
                inputs.update(layer_inputs[layer] for layer in read.layers)
                other_inputs.update(layer_inputs.values())
        settings = self._run_settings(layers_read[0].site)
        return CacheKey(settings, inputs, other_inputs, models, {task: examples_digest}, Question({}, self._manifests))

    def _layer_inputs(self, read: LayersRead, store: int) -> dict[int, tuple[str, str]]:
        """Map each finished layer of the site in one store to the name and the digest that it has as an input.

        The digest is of the stored values themselves, so it changes whatever it was that changed them.
        """
        source, plan = read.copies[store]
        site = read.site
        key = (store, site.plan.label, site.component)
        if key not in self._layer_inputs_cache:
            component = plan.components[site.component]
            inputs = {}
            for layer, values_digest in source.value_digests(plan)[site.component].items():
                name = f"values {store} {site.plan.label} {site.component} {layer}"
                # The step, the depth and the heads show in a result's rows, so they count too.
                inputs[int(layer)] = (name, digest([values_digest, plan.step, component.last_layer, component.heads]))
            self._layer_inputs_cache[key] = inputs
        return self._layer_inputs_cache[key]

    def _run_settings(self, site: Site) -> RunSettings:
        """Return the settings whose hash names the run, with the notes that are only recorded beside them."""
        manifest = self._manifests[ANALYSED]
        extra_settings = dict(self._extra_settings)
        if site.each_head:
            extra_settings["heads"] = "each"
        extraction = {name: getattr(site.plan.recipe, name) for name in ("unit", "pool", "where")}
        extraction |= how_text_is_read(site.plan.recipe)
        hashed = {
            "analysis": self._analysis,
            "corpus": {"name": manifest.name, "identity": manifest.identity},
            "extraction": extraction,
            "settings": {**self._selection.spelt_out(defaults=False), **extra_settings},
        }
        notes = {
            "settings": {**self._selection.spelt_out(defaults=True), **extra_settings},
            # Not hashed, so that the results of a store that has grown supersede those from before.
            "corpus_state": state_of(manifest),
            "actstore": VERSION,
        }
        return RunSettings(hashed, notes)
