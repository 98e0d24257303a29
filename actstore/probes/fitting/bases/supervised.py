"""The base class of analyses that train on a task's labels: probing, steering and erasure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from actstore.analysis.base import Analysis, PlannedResult
from actstore.compute.cluster import Cluster
from actstore.messages import notify
from actstore.probes.data.leaks import find_leaks
from actstore.probes.data.sites import Site, choose_sites
from actstore.probes.data.stores import Stores
from actstore.probes.fitting.bases.cache_keys import CacheKeyMaker, LayersRead
from actstore.probes.fitting.experiments.experiment import Experiment, plan_experiments
from actstore.probes.fitting.kinds import Probe
from actstore.probes.fitting.problem import Target, Work
from actstore.probes.settings import ProbeSettings
from actstore.query.reading.features import Subset
from actstore.query.sources.base import StoreSource
from actstore.results.folder import ResultsFolder


@dataclass(frozen=True, eq=False)
class Curve:
    """One experiment at one site. Its results, one for each layer, make one line in a plot of score against layer."""

    site: Site
    experiment: Experiment


class SupervisedAnalysis(Analysis[Curve]):
    """An analysis with a result for each site, task, probe, seed and layer."""

    settings_type: ClassVar[type[ProbeSettings]]
    settings: ProbeSettings

    def __init__(self, source: StoreSource, settings: ProbeSettings) -> None:
        self.settings = settings
        self.stores = Stores.of(source, settings)
        self.sources = [source, *(other.source for other in self.stores.others)]

    def plan_results(
        self, tasks: Sequence[str], probes: Sequence[Probe], *, name_probe: bool
    ) -> Iterator[PlannedResult[Curve]]:
        """Plan a result for each site, task, seed, probe and layer. `name_probe` gives its rows a `probe` column."""
        stores = self.stores
        source = stores.probed
        other_stores = {other.name: other.source for other in stores.others}
        key_maker = CacheKeyMaker(self.name, source, self.settings, stores.spelt_out(), other_stores)
        sites = choose_sites(source, self.settings)
        for site, experiment in plan_experiments(stores, sites, tasks, probes, self.settings):
            curve = Curve(site, experiment)
            design = experiment.design
            probe = experiment.probe
            task = design.data.task.name
            copies = stores.matching_plans(site.plan)
            probe_column: dict[str, Any] = {"probe": probe.name} if name_probe else {}
            places = [{**place, **probe_column, "seed": design.seed} for place in site.places(source, task)]
            row_digests = {f"{site.rows_name} {task} {probe.name} {design.seed}": experiment.digest}
            for layer in site.layers:
                layers = site.layers_up_to(layer) if probe.mixes_layers else [layer]
                cache_key = key_maker.cache_key(
                    [LayersRead(site, copies, layers)], task, design.data.digest, row_digests
                )
                if probe.identity:
                    # Two estimators can have the same name, and one must not pass for an update of the other.
                    question = replace(cache_key.question, parts={f"estimator {probe.name}": probe.identity[0]})
                    cache_key = replace(cache_key, question=question)
                yield PlannedResult([{**place, "layer": layer} for place in places], cache_key, curve, probe.library)

    def prepare(self, folder: ResultsFolder, planned: Sequence[PlannedResult[Curve]]) -> None:
        """Warn of data that is both in train and in the first test set. An analysis with an audit overrides this."""
        designs = dict.fromkeys(result.subject.experiment.design for result in planned)
        for design in designs:
            first_test = next(iter(design.folds[0].tests))
            for what, leak in find_leaks(design, first_test).items():
                if leak.distinct and self.settings.split_by != "example":
                    notify(f"Warning: {leak.distinct:,} identical {what} are both trained on and in test.")

    def work(
        self,
        curve: Curve,
        layers: Sequence[int],
        subsets: dict[str, Subset],
        targets: list[Target],
        cluster: Cluster,
        spread: int = 1,
    ) -> Work:
        """Open these layers of the curve's site, and bundle them with all else that a job needs to fit `targets`."""
        site = curve.site
        copies = self.stores.matching_plans(site.plan)
        below = []
        if curve.experiment.probe.mixes_layers:
            below = site.features(copies, site.layers_up_to(max(layers)))
        return Work(
            subsets=subsets,
            targets=targets,
            layers=site.features(copies, layers),
            below=below,
            settings=self.settings.for_workers(),
            gpu=cluster.gpu,
            spread=spread,
            n_workers=cluster.n_workers,
            depth=site.depth,
        )


def by_curve(missing: Sequence[PlannedResult[Curve]]) -> dict[Curve, dict[int, PlannedResult[Curve]]]:
    """Group planned results by their curve, and then by their layer."""
    curves: dict[Curve, dict[int, PlannedResult[Curve]]] = {}
    for planned in missing:
        layer = planned.places[0]["layer"]
        curves.setdefault(planned.subject, {})[layer] = planned
    return curves
