"""The base of analyses that need no labels or splits, and take each layer on its own."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job
from actstore.corpus.tables import digest_of
from actstore.messages import notify
from actstore.probes.data.features import LayerFeatures, Subset
from actstore.probes.data.sample import Sample
from actstore.probes.data.sites import Site, choose_sites
from actstore.probes.fitting.analysis import Analysis, Output, Recorded, Wanted
from actstore.probes.fitting.grounds import GroundsMaker, LayersRead
from actstore.probes.settings import RowSelection
from actstore.query.selection import default_unit
from actstore.query.source import Source
from actstore.tasks.catalogue import find_task
from actstore.tasks.examples import Examples


@dataclass(frozen=True)
class LayerRows:
    """One layer's rows: those of the sample's examples, at `positions`, that have a vector."""

    site: Site
    sample: Sample
    positions: np.ndarray
    subset: Subset
    features: LayerFeatures


class LayerAnalysis(Analysis[LayerRows]):
    settings_type: ClassVar[type[RowSelection]] = RowSelection
    settings: RowSelection

    def __init__(self, source: Source, settings: RowSelection) -> None:
        self.sources, self.settings = [source], settings

    @abstractmethod
    def job(self, rows: LayerRows, gpu: int | None, spread: int) -> Job[Any]:
        """`spread` is how many workers this layer may occupy."""

    def output(self, wanted: Wanted[LayerRows], result: Any) -> Output:
        """By default, a job gives a dictionary of numbers for each view, and those are its rows."""
        where = wanted.subject.site.plan.recipe.where
        rows = [{**key, **numbers, "extraction_where": where} for key, numbers in zip(wanted.keys, result, strict=True)]
        return Output({self.table: [pd.DataFrame(rows)]})

    def wanted(self) -> list[Wanted[LayerRows]]:
        (source,), wanted = self.sources, []
        maker = GroundsMaker(self.name, source, self.settings)
        for site in choose_sites(source, self.settings):
            task, sample = sample_for(source, site, self.settings, self.name)
            subset = sample.rows_in(source, site.plan, self.settings.pool)
            positions = np.flatnonzero(subset.has_rows)
            if lacking := len(subset) - len(positions):
                notify(f"{lacking:,} {sample.examples.shape}s have no token in {site.plan.label} and are left out.")
            subset, copies, examples = subset.take(positions), [(source, site.plan)], sample.digest
            rows_used = {f"{site.plan.label} {task}": digest_of([subset.digest()], positions)}
            for features in site.features(copies, site.layers):
                places = [{**place, "layer": features.layer} for place in site.places(source, task)]
                grounds = maker.grounds([LayersRead(site, copies, [features.layer])], task, examples, rows_used)
                wanted.append(Wanted(places, grounds, LayerRows(site, sample, positions, subset, features)))
        return wanted

    def jobs(self, missing: Sequence[Wanted[LayerRows]], cluster: Cluster) -> Iterator[Recorded]:
        spread = -(-cluster.n_workers // len(missing))
        return ((self.job(wanted.subject, cluster.gpu, spread), partial(self.output, wanted)) for wanted in missing)


def sample_for(source: Source, site: Site, settings: RowSelection, analysis: str) -> tuple[str, Sample]:
    """The task's name, which is empty for every word or text, and its examples that pass the filters."""
    corpus = source.corpus()
    task = find_task(corpus, settings.task) if settings.task else None
    examples = task.build() if task else Examples.of_every(corpus, default_unit(site.plan), "any")
    name = task.name if task else ""
    return name, Sample.of(name or analysis, examples, source, site.plan, settings.where)
