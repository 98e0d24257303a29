"""Linear centred kernel alignment (CKA) between layers and models, over the same words."""

from collections.abc import Iterator, Sequence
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
from actstore.store.io.files import Location

_MOST_SIDES_DRAWN = 8


@dataclass(frozen=True, kw_only=True)
class SimilaritySettings(RowSelection):
    sample: int | None = setting(
        None, "Use this many rows, drawn at random. Fewer are quicker, and bias CKA upward.", "N"
    )


@dataclass(frozen=True, eq=False)
class _Side:
    site: Site
    place: dict[str, Any]
    features: LayerFeatures
    subset: Subset
    rows_used: str


_Pair = tuple[_Side, _Side]


def compare(
    store: Store | Location,
    task: str | None = None,
    *,
    sample: int | None = None,
    out: Location | None = None,
    **selection: Any,
) -> Results:
    """Linear CKA between every two selected layers, within and across models. `results.similarity` has the table.

    Args:
        store: A store, or its path or URL.
        task: Use this task's examples. Default: every word, or every text where only texts were stored.
        sample: Use this many rows, drawn at random. Fewer rows are quicker, and bias CKA upward.
        out: A results folder to add to. Default: a temporary one.
        **selection: Any field of `Selection`.
    """
    return analyse_store(Similarity, store, out, task=task, sample=sample, **selection)


class Similarity(Analysis[_Pair]):
    name, title, table = "compare", "Similarity", "similarity"
    settings_type: ClassVar[type[SimilaritySettings]] = SimilaritySettings
    settings: SimilaritySettings

    def __init__(self, source: StoreSource, settings: SimilaritySettings) -> None:
        self.sources, self.settings = [source], settings

    def wanted(self) -> list[PlannedResult[_Pair]]:
        (source,), (sides, examples) = self.sources, self._sides()
        maker, wanted = CacheKeyMaker(self.name, source, self.settings), []
        for pair in combinations_with_replacement(sides, 2):
            pair = _in_order(*pair)
            task = pair[0].place["task"]
            # Rows depend on every model that is compared, so they are an input of each pair and not of each model.
            rows_used = {
                " ".join([*(side.site.plan.label for side in pair), task]): pair[0].rows_used + pair[1].rows_used
            }
            readings = [LayersRead(side.site, [(source, side.site.plan)], [side.features.layer]) for side in pair]
            places = [_place(*ordered) for ordered in dict.fromkeys([pair, pair[::-1]])]
            wanted.append(PlannedResult(places, maker.grounds(readings, task, examples, rows_used), pair))
        for result in wanted:  # one run, also for models that read the text in different ways
            result.grounds = replace(result.grounds, settings=wanted[0].grounds.settings)
        return wanted

    def jobs(self, missing: Sequence[PlannedResult[_Pair]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        """Each layer with itself first, since those scale all the others."""
        norms: dict[_Pair, float] = {}
        waiting = {wanted.subject: wanted for wanted in missing}

        def record(pair: _Pair, result: tuple[float, int]) -> Output:
            norms[pair], outliers = result
            if outliers:
                notify(
                    f"{pair[0].site.plan.label} has rows with over {OUTLIER_FACTOR} times the median norm, which "
                    "decide CKA. Leave out first words with --where 'start > 0', or extract with --bos."
                )
            rows = []
            for one, other in list(waiting) if pair[0] is pair[1] else [pair]:
                if {(one, other), (one, one), (other, other)} <= norms.keys():
                    wanted = waiting.pop((one, other))
                    scale = np.sqrt(norms[one, one] * norms[other, other])
                    numbers = {"cka": norms[one, other] / scale if scale else np.nan, "n_rows": len(one.subset)}
                    rows += [{**key, **numbers, "extraction_where": one.site.plan.recipe.where} for key in wanted.keys]
            return Output({self.table: [pd.DataFrame(rows)]} if rows else {})

        pairs = [wanted.subject for wanted in missing]
        for one, other in dict.fromkeys([*((side, side) for pair in pairs for side in pair), *pairs]):
            memory = 24 * one.features.width(one.subset) * other.features.width(other.subset)
            read = [(side.features, side.subset) for side in dict.fromkeys([one, other])]
            yield Job(partial(_cross_norm, read, cluster.gpu), (), memory), partial(record, (one, other))

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot]:
        for task, table in results.table(cls.table, run=run).groupby("task", sort=False):
            maps = list(_grids(table, _MOST_SIDES_DRAWN))
            figure, axes_list = panels(len(maps), width=3.7, height=3.1)
            for axes, (one, other, grid) in zip(axes_list, maps, strict=False):
                grid = grid[::-1].rename_axis(index=f"layer of {one}", columns=f"layer of {other}")
                heatmap(axes, grid, "", "CKA", write=False, cmap="magma", vmin=0, vmax=1)
            name, title = (
                (f"similarity-{task.replace(':', '-')}", f"Linear CKA, {task} examples")
                if task
                else ("similarity", "Linear CKA")
            )
            sides = len(table.drop_duplicates(["model", "component", "head"]))
            left_out = (
                f" The first {_MOST_SIDES_DRAWN} of {sides} sites are drawn." if sides > _MOST_SIDES_DRAWN else ""
            )
            yield Plot(name, title, _caption(table) + left_out, figure, table)

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        for task, table in rows.groupby("task", sort=False):
            for one, other, grid in _grids(table, len(table)):
                title = f"CKA: {one} (rows) and {other} (columns)"
                cells = grid.map(lambda cka: number(cka, ".2f")).reset_index()
                yield Listing(f"{title}, {task} examples" if task else title, _caption(table), cells)

    def _sides(self) -> tuple[list[_Side], str]:
        """Every selected layer on the rows that all the models have, and a digest of the examples."""
        (source,), settings = self.sources, self.settings
        sites = choose_sites(source, settings)
        if any(site.each_head for site in sites):
            raise ActstoreError("compare takes heads side by side or their mean, not --heads each.")
        chosen = (sample_for(source, site.plan, settings.task, settings.where, self.name) for site in sites)
        tasks, samples = zip(*chosen, strict=True)
        if len({sample.digest for sample in samples}) > 1:
            raise ActstoreError(
                "These models were extracted with other filters or units. Choose like ones with --model."
            )
        subsets = [
            sample.rows_in(source, site.plan, settings.pool) for sample, site in zip(samples, sites, strict=True)
        ]
        rows = np.flatnonzero(reduce(np.logical_and, (subset.has_rows for subset in subsets)))
        if lacking := len(subsets[0]) - len(rows):
            notify(f"{lacking:,} {samples[0].examples.shape}s have no token in some model and are left out.")
        if settings.sample is not None:
            rows = np.sort(random_for(0, "compare").permutation(rows)[: max(settings.sample, 0)])
        if len(rows) < 3:
            raise ActstoreError(f"CKA needs at least 3 rows, and there are {len(rows)}.")
        sides = []
        for site, subset in zip(sites, (subset.take(rows) for subset in subsets), strict=True):
            (place,), rows_used = site.places(source, tasks[0]), digest_of([subset.digest()], rows)
            for features in site.features([(source, site.plan)], site.layers):
                sides.append(_Side(site, {**place, "layer": features.layer}, features, subset, rows_used))
        return sides, samples[0].digest


def _in_order(one: _Side, other: _Side) -> _Pair:
    """So that a pair has one slot, in whatever order its layers were asked for."""
    first, second = sorted(
        [one, other], key=lambda side: [side.place[name.removeprefix("other_")] for name in OTHER_SIDE]
    )
    return first, second


def _place(one: _Side, other: _Side) -> dict[str, Any]:
    return {**one.place, **{name: other.place[name.removeprefix("other_")] for name in OTHER_SIDE}}


def _grids(table: pd.DataFrame, most_sides: int) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Layer by layer, for every two sites of one task's rows that were compared."""

    def names(prefix: str) -> pd.Series:
        model, component, head = (table[prefix + column] for column in ("model", "component", "head"))
        return model + " " + component + (", head " + head).where(head != "", "")

    sides, other_sides = names(""), names("other_")
    for one, other in combinations_with_replacement(sides.unique()[:most_sides], 2):
        if len(rows := table[(sides == one) & (other_sides == other)]):
            yield one, other, rows.pivot(index="layer", columns="other_layer", values="cka")


def _caption(table: pd.DataFrame) -> str:
    counts = dict.fromkeys(f"{count:,}" for count in (table["n_rows"].min(), table["n_rows"].max()))
    return f"Over {' to '.join(counts)} rows."


def _cross_norm(sides: list[tuple[LayerFeatures, Subset]], gpu: int | None) -> tuple[float, int]:
    """The squared Frobenius norm of the centred cross-product, and for a layer with itself its massive rows."""
    count, norms = len(sides[0][1]), []
    with array_backend(gpu) as backend:
        xp = backend.xp
        origins = [xp.asarray(estimate_centre(*side)) for side in sides]
        product, totals = xp.zeros((len(origins[0]), len(origins[-1]))), [xp.zeros(len(origin)) for origin in origins]
        for read in zip(*(features.blocks(subset, backend) for features, subset in sides), strict=True):
            values = [block.values - origin for block, origin in zip(read, origins, strict=True)]
            for panel in blocks(len(product), WIDEST_SYMMETRIC):
                product[panel] += values[0][:, panel].T @ values[-1]
            totals = [total + rows.sum(axis=0, dtype=np.float64) for total, rows in zip(totals, values, strict=True)]
            norms.append(backend.to_host(read[0].norms))
        add_outer(product, -totals[0] / count, totals[-1])
        outliers = len(find_outliers(np.concatenate(norms))) if len(sides) == 1 else 0
        return float((product * product).sum()), outliers
