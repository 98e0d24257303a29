"""What the analyses without splits share: choosing rows, skipping what is done, and running a job per layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from actstore.compute.cluster import Cluster, open_cluster
from actstore.compute.jobs import Job, run_jobs
from actstore.compute.progress import progress_bar
from actstore.messages import notify
from actstore.probes.data.features import LayerFeatures, Subset
from actstore.probes.data.sample import Sample
from actstore.probes.data.sites import Site, choose_sites, claim_run, missing_layers, results_of
from actstore.probes.settings import Selection
from actstore.query.selection import default_unit
from actstore.query.store import Store, source_of
from actstore.results.folder import ResultsFolder
from actstore.results.view import Results
from actstore.store.files import Location
from actstore.tasks.catalogue import find_task
from actstore.tasks.examples import Examples

T = TypeVar("T")


@dataclass(frozen=True)
class SiteRows:
    """A site's rows: those of the sample's examples, at `positions`, that have a vector."""

    site: Site
    sample: Sample
    positions: np.ndarray
    subset: Subset
    features: dict[int, LayerFeatures]
    keys: list[dict[str, Any]]  # per view

    def locations(self, positions: np.ndarray) -> np.ndarray:
        """A row of text number, start and end for each of these examples, or of text number alone for whole texts."""
        examples = self.sample.examples.take(positions)
        return np.stack([examples.text, *(own for part in examples.parts for own in (part.start, part.end))], axis=1)


class Analysis:
    def __init__(
        self,
        name: str,
        table: str,
        store: Store | Location,
        task: str | None,
        out: Location | None,
        selection: Selection,
    ) -> None:
        self.name, self.table, self.selection = name, table, selection
        self.source, self.folder = source_of(store), ResultsFolder(out)
        self.task = find_task(self.source.corpus(), task) if task else None
        self.task_name = self.task.name if self.task else ""
        self.sites = choose_sites(self.source, selection)

    def sample(self, site: Site) -> Sample:
        corpus = self.source.corpus()
        examples = self.task.build() if self.task else Examples.of_every(corpus, default_unit(site.plan), "any")
        return Sample.of(self.task_name or self.name, examples, self.source, site.plan, self.selection.where)

    def run_by_layer(
        self, job: Callable[[SiteRows, int, int | None, int], Job[T]], record: Callable[[SiteRows, int, T], None]
    ) -> Results:
        """`job` is given a site's rows, a layer, the GPU, and how many workers that layer may occupy."""
        every = [self._rows(site) for site in self.sites]
        keys = [rows.keys for rows in every]
        lacking = zip(every, missing_layers(self.folder, self.table, self.sites, keys), strict=True)
        missing = [(rows, layer) for rows, layers in lacking for layer in layers]
        if missing:
            with self.computing(len(missing)) as (cluster, advance):
                spread = -(-cluster.n_workers // len(missing))
                jobs = [job(rows, layer, cluster.gpu, spread) for rows, layer in missing]

                def receive(index: int, result: T) -> None:
                    record(*missing[index], result)
                    advance()

                run_jobs(cluster, jobs, receive)
        return results_of(self.folder, self.sites, keys)

    @contextmanager
    def computing(self, n_jobs: int) -> Iterator[tuple[Cluster, Callable[[], object]]]:
        with self.folder.merging_afterwards(), open_cluster(self.selection, "cupy") as cluster:
            cluster.require_on_workers(self.source.presence_check(), self.source.location)
            with progress_bar("Analysing", n_jobs, "jobs") as bar:
                yield cluster, bar.update

    def _rows(self, site: Site) -> SiteRows:
        sample = self.sample(site)
        subset = sample.rows_in(self.source, site.plan, self.selection.pool)
        positions = np.flatnonzero(subset.has_rows)
        if lacking := len(subset) - len(positions):
            notify(f"{lacking:,} {sample.examples.shape}s have no token in {site.plan.label} and are left out.")
        run = claim_run(
            self.folder, self.name, self.source, [site.plan], self.selection, {self.task_name: sample.digest}
        )
        features = dict(zip(site.layers, site.features([(self.source, site.plan)], site.layers), strict=True))
        keys = site.keys(run, self.source, self.task_name)
        return SiteRows(site, sample, positions, subset.take(positions), features, keys)
