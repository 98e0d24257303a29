"""The one place that says what a result from stored activations depends on."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from actstore.analysis.base import CacheKey
from actstore.models.settings import HOW_TEXT_IS_READ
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
    """Some layers of a site, in the analysed store and then in each that tests or calibrates."""

    site: Site
    copies: Sequence[tuple[StoreSource, ModelPlan]]
    layers: Sequence[int]


class CacheKeyMaker:
    """For one call. `further` are settings that `selection` cannot spell, and `others` are further stores by name."""

    def __init__(
        self,
        analysis: str,
        source: StoreSource,
        selection: Selection,
        further: Mapping[str, Any] | None = None,
        others: Mapping[str, StoreSource] | None = None,
    ) -> None:
        self._analysis, self._selection, self._further = analysis, selection, dict(further or {})
        stores = {ANALYSED: source, **(others or {})}
        self._stores = {name: store.manifest() for name, store in stores.items()}
        self._manifest = self._stores[ANALYSED]
        self._values: dict[tuple[int, str, str], dict[int, tuple[str, str]]] = {}

    def grounds(self, readings: Sequence[LayersRead], task: str, examples: str, rows: Mapping[str, str]) -> CacheKey:
        """`examples` is a digest of the task's examples and labels. `rows` name and digest all else that is used."""
        plans = [reading.site.plan for reading in readings]
        models = {plan.label: {"fingerprint": plan.provenance.fingerprint, **asdict(plan.recipe)} for plan in plans}
        inputs = named_inputs(models, {task: examples}) | {f"rows {name}": used for name, used in rows.items()}
        other_inputs: dict[str, str] = {}
        for reading in readings:
            for store in range(len(reading.copies)):
                values = self._values_of(reading, store)
                inputs.update(values[layer] for layer in reading.layers)
                other_inputs.update(values.values())
        return CacheKey(
            self._run_settings(readings[0]), inputs, other_inputs, models, {task: examples}, Question({}, self._stores)
        )

    def _values_of(self, reading: LayersRead, store: int) -> dict[int, tuple[str, str]]:
        """Each finished layer as an input: by its stored values, so whatever made them other values shows."""
        (source, plan), site = reading.copies[store], reading.site
        if (store, site.plan.label, site.component) not in self._values:
            component = plan.components[site.component]
            shown = plan.step, component.last_layer, component.heads
            self._values[store, site.plan.label, site.component] = {
                int(layer): (f"values {store} {site.plan.label} {site.component} {layer}", digest([values, *shown]))
                for layer, values in source.value_digests(plan)[site.component].items()
            }
        return self._values[store, site.plan.label, site.component]

    def _run_settings(self, reading: LayersRead) -> RunSettings:
        site, manifest = reading.site, self._manifest
        further = {**self._further, **({"heads": "each"} if site.each_head else {})}
        hashed = {
            "analysis": self._analysis,
            "corpus": {"name": manifest.name, "identity": manifest.identity},
            "extraction": {
                name: getattr(site.plan.recipe, name) for name in ("unit", "pool", "where", *HOW_TEXT_IS_READ)
            },
            "settings": {**self._selection.spelt_out(defaults=False), **further},
        }
        notes = {
            "settings": {**self._selection.spelt_out(defaults=True), **further},
            # Not hashed, so that the results of a store that has grown supersede those from before.
            "corpus_state": state_of(manifest),
            "actstore": VERSION,
        }
        return RunSettings(hashed, notes)
