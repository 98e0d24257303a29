"""Linear centred kernel alignment (CKA) between layers and models, over the same words."""

from dataclasses import dataclass
from functools import partial, reduce
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import pandas as pd

from actstore.compute.arrays import WIDEST_SYMMETRIC, array_backend
from actstore.compute.jobs import Job, run_jobs
from actstore.corpus.tables import digest_of
from actstore.groups import blocks
from actstore.messages import ActstoreError, notify, without_repeated_notices
from actstore.probes.data.features import LayerFeatures, Subset
from actstore.probes.data.sites import claim_run
from actstore.probes.data.splits import random_for
from actstore.probes.fitting.analysis import Analysis
from actstore.probes.fitting.moments import add_outer
from actstore.probes.settings import Selection
from actstore.query.outliers import OUTLIER_FACTOR, find_outliers
from actstore.query.store import Store
from actstore.results.view import Results
from actstore.store.files import Location

_SIDE = ["model", "component", "head", "layer"]
_OTHER_SIDE = [f"other_{name}" for name in _SIDE]


@dataclass(frozen=True)
class _Side:
    key: dict[str, Any]
    features: LayerFeatures
    subset: Subset

    @property
    def name(self) -> tuple[Any, ...]:
        return tuple(self.key[column] for column in _SIDE)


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
    with without_repeated_notices():
        analysis = Analysis("compare", "similarity", store, task, out, Selection(**selection))
        sides = _sides(analysis, sample)
        only = {
            name: list({side.key[name.removeprefix("other_")] for side in sides})
            for name in ("run", *_SIDE, *_OTHER_SIDE)
        }
        analysis.folder.merge()
        done = set(analysis.folder.read("similarity", only)[[*_SIDE, *_OTHER_SIDE]].itertuples(index=False, name=None))
        pairs = [
            (a, b)
            for a, b in combinations_with_replacement(range(len(sides)), 2)
            if (*sides[a].name, *sides[b].name) not in done
        ]
        if pairs:
            _compute(
                analysis,
                sides,
                sorted(
                    {*pairs, *((a, a) for pair in pairs for a in pair)}, key=lambda pair: (pair[0] != pair[1], pair)
                ),
            )
    return Results(analysis.folder, only)


def _sides(analysis: Analysis, sample: int | None) -> list[_Side]:
    sites, source = analysis.sites, analysis.source
    if any(site.each_head for site in sites):
        raise ActstoreError("compare takes heads side by side or their mean, not --heads each.")
    samples = [analysis.sample(site) for site in sites]
    if len({own.digest for own in samples}) > 1:
        raise ActstoreError("These models were extracted with other filters or units. Choose like ones with --model.")
    subsets = [
        own.rows_in(source, site.plan, analysis.selection.pool) for own, site in zip(samples, sites, strict=True)
    ]
    rows = np.flatnonzero(reduce(np.logical_and, (subset.has_rows for subset in subsets)))
    if lacking := len(subsets[0]) - len(rows):
        notify(f"{lacking:,} {samples[0].examples.shape}s have no token in some model and are left out.")
    rows = rows if sample is None else np.sort(random_for(0, "compare").permutation(rows)[: max(sample, 0)])
    if len(rows) < 3:
        raise ActstoreError(f"CKA needs at least 3 rows, and there are {len(rows)}.")
    tasks = {analysis.task_name: digest_of([samples[0].digest], rows)}
    run = claim_run(
        analysis.folder,
        "compare",
        source,
        [site.plan for site in sites],
        analysis.selection,
        tasks,
        {"sample": sample} if sample else {},
    )
    return [
        _Side({**site.keys(run, source, analysis.task_name)[0], "layer": features.layer}, features, own)
        for site, own in zip(sites, (subset.take(rows) for subset in subsets), strict=True)
        for features in site.features([(source, site.plan)], site.layers)
    ]


def _compute(analysis: Analysis, sides: list[_Side], pairs: list[tuple[int, int]]) -> None:
    norms: dict[tuple[int, int], float] = {}
    unsaved = set(pairs)
    with analysis.computing(len(pairs)) as (cluster, advance):

        def record(index: int, result: tuple[float, int]) -> None:
            norms[pairs[index]] = result[0]
            if result[1]:
                notify(
                    f"{sides[pairs[index][0]].key['model']} has rows with over {OUTLIER_FACTOR} times the median norm, "
                    "which decide CKA. Leave out first words with --where 'start > 0', or extract with --bos."
                )
            rows = []
            for a, b in [(a, b) for a, b in unsaved if {(a, b), (a, a), (b, b)} <= norms.keys()]:
                unsaved.remove((a, b))
                scale = np.sqrt(norms[a, a] * norms[b, b])
                for one, other in {(a, b), (b, a)}:
                    cka = {"cka": norms[a, b] / scale if scale else np.nan, "n_rows": len(sides[a].subset)}
                    rows.append({**sides[one].key, **dict(zip(_OTHER_SIDE, sides[other].name, strict=True)), **cka})
            if rows:
                analysis.folder.add(
                    similarity=pd.DataFrame(rows).assign(extraction_where=analysis.sites[0].plan.recipe.where)
                )
            advance()

        widest = max(side.features.width(side.subset) for side in sides)
        jobs = [
            Job(partial(_cross_norm, sides[a], None if a == b else sides[b], cluster.gpu), (), 24 * widest**2)
            for a, b in pairs
        ]
        run_jobs(cluster, jobs, record)


def _cross_norm(one: _Side, other: _Side | None, gpu: int | None) -> tuple[float, int]:
    """The squared Frobenius norm of the centred cross-product, and for a layer with itself its massive rows."""
    sides, count, norms = [one, other] if other else [one], len(one.subset), []
    with array_backend(gpu) as backend:
        xp = backend.xp
        origins = [xp.asarray(np.median(side.features.read(side.subset.take(slice(64))), axis=0)) for side in sides]
        product, totals = xp.zeros((len(origins[0]), len(origins[-1]))), [xp.zeros(len(origin)) for origin in origins]
        for read in zip(*(side.features.blocks(side.subset, backend) for side in sides), strict=True):
            values = [block.values - origin for block, origin in zip(read, origins, strict=True)]
            for panel in blocks(len(product), WIDEST_SYMMETRIC):
                product[panel] += values[0][:, panel].T @ values[-1]
            totals = [total + own.sum(axis=0, dtype=np.float64) for total, own in zip(totals, values, strict=True)]
            norms.append(backend.to_host(read[0].norms))
        add_outer(product, -totals[0] / count, totals[-1])
        return float((product * product).sum()), 0 if other else len(find_outliers(np.concatenate(norms)))
