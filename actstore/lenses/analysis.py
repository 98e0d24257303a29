"""The analysis behind `lens`, which reads each stored layer as the model reads its last one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from actstore.analysis.base import Analysis, JobAndRecorder, Output, PlannedResult, table_with_key
from actstore.analysis.driver import analyse_store
from actstore.compute.arrays import array_backend
from actstore.compute.cluster import Cluster
from actstore.compute.cores import limited_torch_threads
from actstore.compute.gpus import gpu_problem
from actstore.compute.jobs import Job
from actstore.figures.drawing import Plot
from actstore.figures.listing import Listing
from actstore.groups import BLENDING_POOLS
from actstore.lenses.figures import lens_figures, lens_listings, lens_verdicts
from actstore.lenses.tokens import Tokens, split_tokens
from actstore.messages import ActstoreError, require_choice
from actstore.options import Names, parse_names
from actstore.points import STREAM_WIDE
from actstore.probes.data.sites import Site, choose_sites
from actstore.probes.fitting.bases.cache_keys import CacheKeyMaker, LayersRead
from actstore.probes.fitting.variables import StoredVariable
from actstore.probes.methods.many_targets import RidgeMap, RidgeProblem, fit_ridge_map
from actstore.probes.settings import ProbeSettings, Selection
from actstore.query.reading.features import LayerFeatures, Subset
from actstore.query.selecting.selection import choose_models
from actstore.query.sources.base import StoreSource
from actstore.query.store import Store
from actstore.results.bootstrap import Bootstrap
from actstore.results.view import Results
from actstore.settings import setting
from actstore.store.activations.plan import ModelPlan
from actstore.store.io.files import Location

if TYPE_CHECKING:
    from actstore.lenses.heads import StoredHead
    from actstore.lenses.measures import Measured

_MAPS = ("none", "ridge")
_SHOWN_TEXTS = 3
_SHOWN_TOKENS = 16  # of each
_HOW_TO_LOAD = ("weights", "tokenizer", "trust_remote_code")  # the settings that change no result


@dataclass(frozen=True, kw_only=True)
class LensSettings(Selection):
    """The settings of `lens`."""

    map: Names = setting(
        "none",
        "`none` is the logit lens. `ridge` first maps each layer to the last, and measures on the test texts. "
        "`none,ridge` measures both there.",
        "none|ridge",
    )
    group_by: str | None = setting(None, "For `ridge`, a column whose groups stay together in splits.", "COLUMN")
    split_by: str | None = setting(
        None, "For `ridge`, use the data's `given` splits, or draw them by `text`. Default: given if any.", "given|text"
    )
    seed: int = setting(0, "The seed that splits are drawn with.", "N")
    weights: Any = setting(None, "Where the model's weights are now or, in Python, the loaded model.", "NAME")
    tokenizer: Any = setting(None, "The tokenizer of a loaded model that does not say where its own is.", flag=False)
    trust_remote_code: bool = setting(False, "Allow a model's repository to run its own Python code.")

    def __post_init__(self) -> None:
        super().__post_init__()
        maps = sorted({require_choice("map", name, _MAPS) for name in parse_names(self.map) or [""]})
        object.__setattr__(self, "map", ",".join(maps))
        if self.heads is not None or self.pool is not None:
            raise ActstoreError("lens reads whole vectors of single tokens, so leave out heads and pool.")
        if "ridge" not in maps and (self.group_by or self.split_by):
            raise ActstoreError("Only --map ridge splits the texts, so leave out --group-by and --split-by.")
        for component in parse_names(self.component):
            require_choice("component for a lens", component, STREAM_WIDE)
        self.for_splits()

    def for_splits(self) -> ProbeSettings:
        """Return the settings with which a probe would draw the same splits. Making them checks their values."""
        return ProbeSettings(control="none", group_by=self.group_by, split_by=self.split_by, seeds=self.seed)

    def spelt_out(self, *, defaults: bool) -> dict[str, Any]:
        settings = super().spelt_out(defaults=defaults)
        return {name: value for name, value in settings.items() if name not in _HOW_TO_LOAD}


def lens(store: Store | Location, *, out: Location | None = None, **settings: Any) -> Results:
    """Read each stored layer through the model's final norm and head, into the tables `lens` and `lens_tokens`.

    Args:
        store: A store, or its path or URL. It must have the model's last `resid` layer.
        out: A results folder to add to. Default: a temporary one.
        **settings: Any flag of `actstore lens`, such as `layers=[4, 8]` or `map="ridge"`.
    """
    return analyse_store(Lens, store, out, **settings)


@dataclass(frozen=True, eq=False)
class _ModelLens:
    """What all the results of one stored model share."""

    head: StoredHead
    last: LayerFeatures  # the last `resid` layer, from which the model's own prediction follows
    is_normed: bool  # whether that was stored after the final norm
    measured: Tokens
    train: Tokens | None  # None without a ridge map

    @property
    def shown(self) -> np.ndarray:
        """Mark the first few tokens of the first few texts, whose likeliest tokens are kept."""
        texts = self.measured.texts
        place_in_text = np.arange(len(texts)) - np.searchsorted(texts, texts)
        return np.isin(texts, np.unique(texts)[:_SHOWN_TEXTS]) & (place_in_text < _SHOWN_TOKENS)


@dataclass(frozen=True)
class _LayerLens:
    """The subject of one result."""

    model: _ModelLens
    features: LayerFeatures
    is_last: bool


class Lens(Analysis[_LayerLens]):
    """The analysis behind `lens`. A planned result is one layer under every map, and a job is one model's layers."""

    name = "lens"
    title = "Lens"
    table = "lens"
    detail_tables = ("lens_tokens",)
    not_flags = ("heads", "pool")
    settings_type: ClassVar[type[LensSettings]] = LensSettings
    settings: LensSettings

    def __init__(self, source: StoreSource, settings: LensSettings) -> None:
        self.sources = [source]
        self.settings = settings
        self._maps = parse_names(settings.map)

    def planned_results(self) -> list[PlannedResult[_LayerLens]]:
        """Plan a result for each chosen layer of each model that has a head."""
        (source,) = self.sources
        key_maker = CacheKeyMaker(self.name, source, self.settings)
        return [result for plan in self._choose_models() for result in self._plan_model(plan, key_maker)]

    def jobs(self, missing: Sequence[PlannedResult[_LayerLens]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        """Yield a job for each model, since all its layers are compared with the same prediction of its own."""
        for model in dict.fromkeys(result.subject.model for result in missing):
            results = [result for result in missing if result.subject.model is model]
            layers = [result.subject for result in results]
            measure = partial(_measure, layers, self._maps, self.settings.seed, cluster.gpu)
            yield Job(measure, uses_every_core=True), partial(self._record, results)

    @classmethod
    def verdicts(cls, rows: pd.DataFrame) -> Iterator[str]:
        return lens_verdicts(rows)

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot]:
        return lens_figures(results.table(cls.table, run=run), results.table("lens_tokens", run=run))

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        return lens_listings(rows)

    def _choose_models(self) -> list[ModelPlan]:
        """Return the models that are named, or else all but the stored arrays and features, which have no head."""
        (source,) = self.sources
        plans = choose_models(source, self.settings.model)
        with_head = [plan for plan in plans if plan.recipe.backend != "array"]
        if not with_head or (self.settings.model and len(with_head) < len(plans)):
            label = next(plan.label for plan in plans if plan.recipe.backend == "array")
            raise ActstoreError(f"{label} is an array or an autoencoder's features, so it has no head to be read by.")
        return with_head

    def _plan_model(self, plan: ModelPlan, key_maker: CacheKeyMaker) -> Iterator[PlannedResult[_LayerLens]]:
        """Find one model's tokens and head, and plan its results."""
        from actstore.lenses.heads import StoredHead  # which imports PyTorch

        (source,) = self.sources
        settings = self.settings
        copies = [(source, plan)]
        sites = choose_sites(source, replace(settings, model=[plan.label]))
        last_site = _last_layer_of(plan)
        measured = Tokens.of(source, plan, settings.where)
        train = None
        if "ridge" in self._maps:
            train, measured = split_tokens(source, plan, measured, settings.for_splits())
        head = StoredHead.of(plan, settings.weights, settings.tokenizer, settings.trust_remote_code)
        (last,) = last_site.features(copies, last_site.layers)
        model = _ModelLens(head, last, plan.recipe.final_norm, measured, train)

        digests = {f"{plan.label} tokens": measured.digest, f"{plan.label} head": head.digest}
        if train:
            digests[f"{plan.label} training tokens"] = train.digest
        last_read = LayersRead(last_site, copies, last_site.layers)
        for site in sites:
            for features in site.features(copies, site.layers):
                places = [{**place, "layer": features.layer} for place in site.places(source, "")]
                cache_key = key_maker.cache_key(
                    [LayersRead(site, copies, [features.layer]), last_read], "", "", digests
                )
                is_last = site.component == "resid" and features.layer == last.layer
                subject = _LayerLens(model, features, is_last)
                yield PlannedResult(places, cache_key, subject, "torch", runs_here=head.without_blocks is not None)

    def _record(self, results: Sequence[PlannedResult[_LayerLens]], measures: Measured) -> Output:
        """Make a row of `lens` for each layer and map, and a row of `lens_tokens` for each of its shown tokens."""
        model = results[0].subject.model
        source = model.head.source
        tokens = model.measured
        shown = tokens.take(model.shown)
        texts, text_numbers, n_tokens = np.unique(tokens.texts, return_inverse=True, return_counts=True)
        n_followed = np.bincount(text_numbers, weights=tokens.next_ids >= 0) * source.architecture.causal
        counts = {"kl": n_tokens, "agreement": n_tokens, "loss": n_followed}
        bootstrap = Bootstrap(tokens.groups[np.searchsorted(tokens.texts, texts)], 0)

        def spell(ids: np.ndarray) -> list[str]:
            return [source.tokenizer.decode([token_id]) for token_id in ids.tolist()]

        output = Output()
        rows = []
        keys = [{**result.keys[0], "map": name} for result in results for name in self._maps]
        for index, key in enumerate(keys):
            row = {**key, "n_tokens": len(tokens), "n_texts": len(texts)}
            for (measure, count), sums in zip(counts.items(), measures.sums[:, index], strict=True):
                mean = sums.sum() / count.sum() if count.any() else np.nan
                low, high = bootstrap.ratio_interval(sums, count) if count.any() else (np.nan, np.nan)
                row |= {measure: mean, f"{measure}_low": low, f"{measure}_high": high}
            rows.append(row)
            columns = {
                "text": shown.texts,
                "position": shown.positions,
                "token": spell(shown.ids),
                "likeliest": spell(measures.likeliest[index]),
                "probability": measures.probability[index],
            }
            output.tables["lens_tokens"].append(table_with_key(key, columns))
        output.tables[self.table].append(pd.DataFrame(rows))
        return output


def _last_layer_of(plan: ModelPlan) -> Site:
    """Return the site of a model's last `resid` layer. Refuse a model that lacks it, or whose rows blend tokens."""
    if plan.recipe.pool in BLENDING_POOLS:
        raise ActstoreError(f"{plan.label} was pooled by {plan.recipe.pool}, and a lens reads single tokens.")
    stored = plan.components.get("resid")
    if stored is None or stored.last_layer not in stored.layers:
        last = max(component.last_layer for component in plan.components.values())
        raise ActstoreError(
            f"A lens is compared with the model's own prediction, which needs resid layer {last} of {plan.label}. "
            f"Add it with `actstore extract --layers {last}`."
        )
    return Site(plan, "resid", [stored.last_layer], None, each_head=False)


def _measure(layers: Sequence[_LayerLens], maps: Sequence[str], seed: int, gpu: int | None) -> Measured:
    """Fit any maps, load the head, and measure each of one model's layers under each map."""
    from actstore.lenses.measures import Reading, measure_lenses

    model = layers[0].model
    readout = model.head.load(gpu)
    own = Reading(model.last.readers[0], is_normed=model.is_normed)
    readings = []
    for layer in layers:
        for name in maps:
            if layer.is_last:
                readings.append(own)
            elif name == "ridge":
                readings.append(Reading(layer.features.readers[0], _fit_map(layer, seed, gpu), model.is_normed))
            else:
                readings.append(Reading(layer.features.readers[0]))
    with limited_torch_threads():
        return measure_lenses(readout, own, readings, model.measured, model.shown)


def _fit_map(layer: _LayerLens, seed: int, gpu: int | None) -> RidgeMap:
    """Fit ridge from a layer onto the last one, on the training tokens. It runs on a GPU only if CuPy works there."""
    train: Any = layer.model.train
    subset = Subset.of_rows(train.rows)
    problem = RidgeProblem(StoredVariable(layer.features, subset), StoredVariable(layer.model.last, subset))
    has_cupy = gpu is not None and gpu_problem("cupy", gpu) is None
    with array_backend(gpu if has_cupy else None) as backend:
        return fit_ridge_map(backend, problem, train.texts, seed)
