"""The base of analyses that need no labels or splits, and take each layer on its own."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import pandas as pd

from actstore.analysis.base import Analysis, JobAndRecorder, Output, PlannedResult
from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job
from actstore.probes.data.pieces import Population, population_for
from actstore.probes.data.sites import Site, choose_sites
from actstore.probes.fitting.bases.cache_keys import CacheKeyMaker, LayersRead
from actstore.probes.settings import RowSelection
from actstore.query.reading.features import LayerFeatures, Subset
from actstore.query.sources.base import StoreSource


@dataclass(frozen=True)
class LayerRows:
    """One layer's rows: those of the chosen examples that have a vector."""

    site: Site
    population: Population
    features: LayerFeatures

    @property
    def subset(self) -> Subset:
        """All at once. An analysis that must suit a store of any size takes the population's pieces instead."""
        return self.population.whole_subset()


class LayerAnalysis(Analysis[LayerRows]):
    settings_type: ClassVar[type[RowSelection]] = RowSelection
    settings: RowSelection

    def __init__(self, source: StoreSource, settings: RowSelection) -> None:
        self.sources, self.settings = [source], settings

    @abstractmethod
    def job(self, rows: LayerRows, gpu: int | None, spread: int) -> Job[Any]:
        """`spread` is how many workers this layer may occupy."""

    def output(self, wanted: PlannedResult[LayerRows], result: Any) -> Output:
        """By default, a job gives a dictionary of numbers for each view, and those are its rows."""
        where = wanted.subject.site.plan.recipe.where
        rows = [{**key, **numbers, "extraction_where": where} for key, numbers in zip(wanted.keys, result, strict=True)]
        return Output({self.table: [pd.DataFrame(rows)]})

    def wanted(self) -> list[PlannedResult[LayerRows]]:
        (source,), wanted = self.sources, []
        maker = CacheKeyMaker(self.name, source, self.settings)
        for site in choose_sites(source, self.settings):
            population = self.population(source, site)
            task = population.task
            copies, rows_used = [(source, site.plan)], {f"{site.plan.label} {task}": population.rows_digest}
            for features in site.features(copies, site.layers):
                places = [{**place, "layer": features.layer} for place in site.places(source, task)]
                reading = LayersRead(site, copies, [features.layer])
                grounds = maker.grounds([reading], task, population.examples_digest, rows_used)
                wanted.append(PlannedResult(places, grounds, LayerRows(site, population, features)))
        return wanted

    def jobs(self, missing: Sequence[PlannedResult[LayerRows]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        spread = -(-cluster.n_workers // len(missing))
        return ((self.job(wanted.subject, cluster.gpu, spread), partial(self.output, wanted)) for wanted in missing)

    def population(self, source: StoreSource, site: Site) -> Population:
        settings = self.settings
        return population_for(source, site.plan, settings.task, settings.pool, settings.where, self.name)
