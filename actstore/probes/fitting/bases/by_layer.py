"""The base class of analyses that need no labels or splits and take each layer on its own, such as PCA."""

import math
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
    """The input of one job: the chosen examples that have a vector, and the reader of one layer's vectors."""

    site: Site
    population: Population
    features: LayerFeatures

    @property
    def subset(self) -> Subset:
        """Return all the rows at once. An analysis that must suit a store of any size takes the population's pieces."""
        return self.population.whole_subset()


class LayerAnalysis(Analysis[LayerRows]):
    """An analysis with one result and one job for each layer of each site. A subclass defines `job` and `figures`."""

    settings_type: ClassVar[type[RowSelection]] = RowSelection
    settings: RowSelection

    def __init__(self, source: StoreSource, settings: RowSelection) -> None:
        self.sources = [source]
        self.settings = settings

    @abstractmethod
    def job(self, rows: LayerRows, gpu: int | None, spread: int) -> Job[Any]:
        """Return the job that analyses one layer. `spread` is how many workers it may occupy."""

    def output(self, planned: PlannedResult[LayerRows], result: Any) -> Output:
        """Turn a job's result into table rows. By default it is a dictionary of numbers for each view, a row each."""
        where = planned.subject.site.plan.recipe.where
        rows = [
            {**key, **numbers, "extraction_where": where} for key, numbers in zip(planned.keys, result, strict=True)
        ]
        return Output({self.table: [pd.DataFrame(rows)]})

    def planned_results(self) -> list[PlannedResult[LayerRows]]:
        """Plan a result for each chosen layer of each site."""
        (source,) = self.sources
        key_maker = CacheKeyMaker(self.name, source, self.settings)
        planned = []
        for site in choose_sites(source, self.settings):
            population = self.population(source, site)
            task = population.task
            copies = [(source, site.plan)]
            row_digests = {f"{site.rows_name} {task}": population.rows_digest}
            for features in site.features(copies, site.layers):
                places = [{**place, "layer": features.layer} for place in site.places(source, task)]
                layers_read = LayersRead(site, copies, [features.layer])
                cache_key = key_maker.cache_key([layers_read], task, population.examples_digest, row_digests)
                planned.append(PlannedResult(places, cache_key, LayerRows(site, population, features)))
        return planned

    def jobs(self, missing: Sequence[PlannedResult[LayerRows]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        """Make a job for each missing result, and divide the workers evenly among them."""
        spread = math.ceil(cluster.n_workers / len(missing))
        return ((self.job(planned.subject, cluster.gpu, spread), partial(self.output, planned)) for planned in missing)

    def population(self, source: StoreSource, site: Site) -> Population:
        """Return the examples to analyse: those of `--task`, or else every word or text, that pass the filter."""
        settings = self.settings
        return population_for(source, site.plan, settings.task, site.pool, settings.where, self.name)
