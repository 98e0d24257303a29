"""Linear centred kernel alignment (CKA) between layers, within and across models, over the same words or texts.

For two layers with centred `(rows, dim)` activations X and Y, CKA is `|X'Y|² / (|X'X| |Y'Y|)`, in Frobenius norms.
A job computes one squared norm, and a pair's CKA is recorded once all three of its norms are known.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import combinations_with_replacement
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from actstore.analysis.base import Analysis, JobAndRecorder, Output, PlannedResult
from actstore.analysis.driver import analyse_store
from actstore.compute.arrays import WIDEST_SYMMETRIC, array_backend
from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job
from actstore.corpus.tables import digest_of
from actstore.figures.drawing import Plot, heatmap, panels
from actstore.figures.listing import Listing, number
from actstore.groups import blocks
from actstore.messages import ActstoreError, notify
from actstore.probes.data.pieces import sample_for
from actstore.probes.data.sites import Site, choose_sites
from actstore.probes.data.splits import random_for
from actstore.probes.fitting.bases.cache_keys import CacheKeyMaker, LayersRead
from actstore.probes.fitting.statistics.moments import add_outer
from actstore.probes.fitting.statistics.passes import estimate_centre
from actstore.probes.settings import RowSelection
from actstore.query.reading.features import LayerFeatures, Subset
from actstore.query.reading.outliers import OUTLIER_FACTOR, find_outliers
from actstore.query.sources.base import StoreSource
from actstore.query.store import Store
from actstore.results.tables import OTHER_SIDE
from actstore.results.view import Results
from actstore.settings import setting
from actstore.spellings import singular_or_plural
from actstore.store.io.files import Location

_MOST_SITES_DRAWN = 8
# The columns that name a compared layer. The table has each of them again, after `other_`, for the second layer.
_LAYER_COLUMNS = [name.removeprefix("other_") for name in OTHER_SIDE]


@dataclass(frozen=True, kw_only=True)
class SimilaritySettings(RowSelection):
    """The settings of `compare`."""

    sample: int | None = setting(
        None, "Use this many rows, drawn at random. Fewer are quicker, and bias CKA upward.", "N"
    )


@dataclass(frozen=True, eq=False)
class _Layer:
    """One layer to compare, with its rows for the examples that all the compared models have."""

    site: Site
    place: dict[str, Any]  # the columns that identify it in the table
    features: LayerFeatures
    subset: Subset
    rows_digest: str


_Pair = tuple[_Layer, _Layer]


@singular_or_plural
def compare(
    store: Store | Location,
    task: str | None = None,
    *,
    sample: int | None = None,
    out: Location | None = None,
    **selection: Any,
) -> Results:
    """Compute linear CKA between every two selected layers, within and across models, into `results.similarity`.

    Args:
        store: A store, or its path or URL.
        task: Use this task's examples. Default: every word, or every text where only texts were stored.
        sample: Use this many rows, drawn at random. Fewer rows are quicker, and bias CKA upward.
        out: A results folder to add to. Default: a temporary one.
        **selection: Any field of `Selection`.
    """
    return analyse_store(Similarity, store, out, task=task, sample=sample, **selection)


class Similarity(Analysis[_Pair]):
    """The analysis behind `compare`. A planned result is one pair of layers, and has a row for each of its orders."""

    name = "compare"
    title = "Similarity"
    table = "similarity"
    settings_type: ClassVar[type[SimilaritySettings]] = SimilaritySettings
    settings: SimilaritySettings

    def __init__(self, source: StoreSource, settings: SimilaritySettings) -> None:
        self.sources = [source]
        self.settings = settings

    def planned_results(self) -> list[PlannedResult[_Pair]]:
        """Plan a result for every pair of the selected layers, including each layer with itself."""
        (source,) = self.sources
        layers, examples_digest = self._select_layers()
        maker = CacheKeyMaker(self.name, source, self.settings)
        planned = []
        for unordered in combinations_with_replacement(layers, 2):
            first, second = sorted(unordered, key=_sort_key)
            task = first.place["task"]
            # Rows depend on every model that is compared, so they are an input of each pair and not of each model.
            rows_name = f"{first.site.rows_name} {second.site.rows_name} {task}"
            rows_digests = {rows_name: first.rows_digest + second.rows_digest}
            layers_read = [
                LayersRead(layer.site, [(source, layer.site.plan)], [layer.features.layer]) for layer in (first, second)
            ]
            cache_key = maker.cache_key(layers_read, task, examples_digest, rows_digests)
            places = [_pair_place(first, second)]
            if first is not second:
                places.append(_pair_place(second, first))
            planned.append(PlannedResult(places, cache_key, (first, second)))
        # All the pairs go into one run, even if their models read the text in different ways.
        for result in planned:
            result.cache_key = replace(result.cache_key, settings=planned[0].cache_key.settings)
        return planned

    def jobs(self, missing: Sequence[PlannedResult[_Pair]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        """Yield a job for each squared norm. Each layer with itself comes first, since every pair needs those."""
        recorder = _CkaRecorder(self.table, missing)
        pairs = [result.subject for result in missing]
        with_themselves = [(layer, layer) for pair in pairs for layer in pair]
        for first, second in dict.fromkeys([*with_themselves, *pairs]):
            memory = 24 * first.features.width(first.subset) * second.features.width(second.subset)
            to_read = [(first.features, first.subset)]
            if first is not second:
                to_read.append((second.features, second.subset))
            job = Job(partial(_squared_cross_norm, to_read, cluster.gpu), (), memory)
            yield job, partial(recorder.record, (first, second))

    @classmethod
    def verdicts(cls, rows: pd.DataFrame) -> Iterator[str]:
        """Name the most and the least alike layers of every two sites. No layer is compared with itself."""
        for task, table in rows.groupby("task", sort=False):
            for site, other_site, grid in _cka_grids(table):
                cka: Any = grid.stack().dropna()
                if site == other_site:
                    cka = cka[[layer < other_layer for layer, other_layer in cka.index]]
                if not len(cka):
                    continue
                ends = [f"{cka[pair]:.2f} for layers {pair[0]} and {pair[1]}" for pair in (cka.idxmin(), cka.idxmax())]
                sites = f"within {site}" if site == other_site else f"between {site} and {other_site}"
                span = f"runs from {ends[0]} to {ends[1]}" if len(cka) > 1 else f"is {ends[0]}"
                yield f"CKA {sites}{f', on {task} examples,' if task else ''} {span}."

    @classmethod
    def caveats(cls, rows: pd.DataFrame, settings: Mapping[str, Any]) -> Iterator[str]:
        """Warn of each model that has outlier rows. The first two releases did not record those."""
        if "outlier_rows" not in rows:
            return
        for model in rows.loc[rows["outlier_rows"].fillna(0) > 0, "model"].unique():
            yield (
                f"{model} has rows with over {OUTLIER_FACTOR} times the median norm, which "
                "decide CKA. Leave out first words with --where 'start > 0', or extract with --bos."
            )

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot]:
        """Draw a figure for each task, with a heatmap of CKA by layer for every two sites."""
        for task, table in results.table(cls.table, run=run).groupby("task", sort=False):
            grids = list(_cka_grids(table, _MOST_SITES_DRAWN))
            figure, axes_list = panels(len(grids), columns=2, height=2.5)
            for axes, (site, other_site, grid) in zip(axes_list, grids, strict=False):
                grid = grid[::-1].rename_axis(index=f"layer of {site}", columns=f"layer of {other_site}")
                heatmap(axes, grid, "", "CKA", write=False, cmap="magma", vmin=0, vmax=1)
            name = "similarity"
            title = "Linear CKA"
            if task:
                name += f"-{task.replace(':', '-')}"
                title += f", {task} examples"
            caption = _describe_row_count(table)
            n_sites = len(table.drop_duplicates(["model", "component", "head"]))
            if n_sites > _MOST_SITES_DRAWN:
                caption += f" The first {_MOST_SITES_DRAWN} of {n_sites} sites are drawn."
            yield Plot(name, title, caption, figure, table)

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        """List the CKA by layer for each task and every two sites."""
        for task, table in rows.groupby("task", sort=False):
            for site, other_site, grid in _cka_grids(table):
                title = f"CKA: {site} (rows) and {other_site} (columns)"
                if task:
                    title += f", {task} examples"
                cells = grid.map(lambda cka: number(cka, ".2f")).reset_index()
                yield Listing(title, _describe_row_count(table), cells)

    def _select_layers(self) -> tuple[list[_Layer], str]:
        """Return every selected layer, on the examples that all the models have, and a digest of the examples."""
        (source,) = self.sources
        settings = self.settings
        sites = choose_sites(source, settings)
        if any(site.each_head for site in sites):
            raise ActstoreError("compare takes heads side by side or their mean, not --heads each.")
        chosen = [sample_for(source, site.plan, settings.task, settings.where, self.name) for site in sites]
        tasks, samples = zip(*chosen, strict=True)
        if len({sample.digest for sample in samples}) > 1:
            raise ActstoreError(
                "These models were extracted with other filters or units. Choose like ones with --model."
            )
        subsets = [sample.rows_in(source, site.plan, site.pool) for sample, site in zip(samples, sites, strict=True)]
        examples = self._shared_examples(subsets, samples[0].examples.shape)

        layers = []
        for site, whole_subset in zip(sites, subsets, strict=True):
            subset = whole_subset.take(examples)
            (place,) = site.places(source, tasks[0])
            rows_digest = digest_of([subset.digest()], examples)
            for features in site.features([(source, site.plan)], site.layers):
                layers.append(_Layer(site, {**place, "layer": features.layer}, features, subset, rows_digest))
        return layers, samples[0].digest

    def _shared_examples(self, subsets: Sequence[Subset], example_kind: str) -> np.ndarray:
        """Return the numbers of the examples that have a row in every subset, or `--sample` of them at random."""
        examples = np.flatnonzero(reduce(np.logical_and, (subset.has_rows for subset in subsets)))
        n_left_out = len(subsets[0]) - len(examples)
        if n_left_out:
            notify(f"{n_left_out:,} {example_kind}s have no token in some model and are left out.")
        if self.settings.sample is not None:
            shuffled = random_for(0, "compare").permutation(examples)
            examples = np.sort(shuffled[: max(self.settings.sample, 0)])
        if len(examples) < 3:
            raise ActstoreError(f"CKA needs at least 3 rows, and there are {len(examples)}.")
        return examples


class _CkaRecorder:
    """Collects the jobs' squared norms in any order, and makes each pair's rows as soon as it has all three."""

    def __init__(self, table: str, missing: Sequence[PlannedResult[_Pair]]) -> None:
        self._table = table
        self._waiting = {result.subject: result for result in missing}
        self._squared_norms: dict[_Pair, float] = {}
        self._n_outliers: dict[_Layer, int] = {}

    def record(self, pair: _Pair, returned: tuple[float, int]) -> Output:
        """Take what `_squared_cross_norm` returned for a pair, and return the rows of the results that it completes."""
        squared_norm, n_outliers = returned
        self._squared_norms[pair] = squared_norm
        if pair[0] is pair[1]:
            self._n_outliers[pair[0]] = n_outliers
        # A layer's own norm may be the last that several pairs were waiting for.
        candidates = list(self._waiting) if pair[0] is pair[1] else [pair]
        rows = []
        for first, second in candidates:
            needed = [(first, second), (first, first), (second, second)]
            if all(needed_pair in self._squared_norms for needed_pair in needed):
                rows += self._table_rows(self._waiting.pop((first, second)))
        if not rows:
            return Output({})
        return Output({self._table: [pd.DataFrame(rows)]})

    def _table_rows(self, result: PlannedResult[_Pair]) -> list[dict[str, Any]]:
        """Compute a pair's CKA, which is NaN if either layer is constant, and return a row for each of its orders."""
        first, second = result.subject
        scale = np.sqrt(self._squared_norms[first, first] * self._squared_norms[second, second])
        cka = self._squared_norms[first, second] / scale if scale else np.nan
        columns = {"cka": cka, "n_rows": len(first.subset), "extraction_where": first.site.plan.recipe.where}
        rows = []
        for key in result.keys:
            own = first if all(key[name] == first.place[name] for name in _LAYER_COLUMNS) else second
            rows.append({**key, **columns, "outlier_rows": self._n_outliers[own]})
        return rows


def _sort_key(layer: _Layer) -> list[Any]:
    """Order the two layers of a pair, so that the pair has one slot however they were asked for."""
    return [layer.place[name] for name in _LAYER_COLUMNS]


def _pair_place(layer: _Layer, other: _Layer) -> dict[str, Any]:
    """Return the columns that identify the row which compares `layer` with `other`."""
    return {**layer.place, **{f"other_{name}": other.place[name] for name in _LAYER_COLUMNS}}


def _cka_grids(table: pd.DataFrame, most_sites: int | None = None) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Yield the names of every two compared sites in one task's rows, and their CKA as a table of layer by layer."""

    def site_names(prefix: str) -> pd.Series:
        head = table[prefix + "head"]
        head_suffix = (", head " + head).where(head != "", "")
        return table[prefix + "model"] + " " + table[prefix + "component"] + head_suffix

    sites = site_names("")
    other_sites = site_names("other_")
    for site, other_site in combinations_with_replacement(sites.unique()[:most_sites], 2):
        rows = table[(sites == site) & (other_sites == other_site)]
        if len(rows):
            yield site, other_site, rows.pivot(index="layer", columns="other_layer", values="cka")


def _describe_row_count(table: pd.DataFrame) -> str:
    """Say how many rows the CKAs in this table were computed on."""
    fewest = table["n_rows"].min()
    most = table["n_rows"].max()
    return f"Over {fewest:,} rows." if fewest == most else f"Over {fewest:,} to {most:,} rows."


def _squared_cross_norm(layers: list[tuple[LayerFeatures, Subset]], gpu: int | None) -> tuple[float, int]:
    """Return `|X'Y|²` for two layers' centred activations, or `|X'X|²` if `layers` has only one.

    Also return the number of outlier rows for a single layer, and 0 for two. The rows are read once, a block at a
    time. They are shifted by an estimate of their mean to keep the sums accurate, and centred exactly at the end.
    """
    n_rows = len(layers[0][1])
    row_norms = []
    with array_backend(gpu) as backend:
        xp = backend.xp
        # In these lists, index 0 is for X and index -1 for Y, which are the same if there is one layer.
        centres = [xp.asarray(estimate_centre(features, subset)) for features, subset in layers]
        sums = [xp.zeros(len(centre)) for centre in centres]
        product = xp.zeros((len(centres[0]), len(centres[-1])))
        readers = [features.blocks(subset, backend) for features, subset in layers]
        for row_blocks in zip(*readers, strict=True):
            shifted = [block.values - centre for block, centre in zip(row_blocks, centres, strict=True)]
            for columns in blocks(len(product), WIDEST_SYMMETRIC):
                product[columns] += shifted[0][:, columns].T @ shifted[-1]
            for index, values in enumerate(shifted):
                sums[index] = sums[index] + values.sum(axis=0, dtype=np.float64)
            row_norms.append(backend.to_host(row_blocks[0].norms))
        add_outer(product, -sums[0] / n_rows, sums[-1])
        n_outliers = len(find_outliers(np.concatenate(row_norms))) if len(layers) == 1 else 0
        return float((product * product).sum()), n_outliers
