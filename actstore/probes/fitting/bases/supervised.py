"""The base of analyses that train on a task's labels: a result for each site, task, probe, seed and layer."""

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
    """One experiment at one site, over its layers."""

    site: Site
    experiment: Experiment


class SupervisedAnalysis(Analysis[Curve]):
    settings_type: ClassVar[type[ProbeSettings]]
    settings: ProbeSettings

    def __init__(self, source: StoreSource, settings: ProbeSettings) -> None:
        self.settings, self.stores = settings, Stores.of(source, settings)
        self.sources = [source, *(other.source for other in self.stores.others)]

    def plan_results(
        self, tasks: Sequence[str], probes: Sequence[Probe], *, name_probe: bool
    ) -> Iterator[PlannedResult[Curve]]:
        stores, source = self.stores, self.stores.probed
        others = {other.name: other.source for other in stores.others}
        maker = CacheKeyMaker(self.name, source, self.settings, stores.spelt_out(), others)
        for site, experiment in plan_experiments(
            stores, choose_sites(source, self.settings), tasks, probes, self.settings
        ):
            design, probe, curve = experiment.design, experiment.probe, Curve(site, experiment)
            task, copies = design.data.task.name, stores.matching_plans(site.plan)
            named: dict[str, Any] = {"probe": probe.name} if name_probe else {}
            places = [{**place, **named, "seed": design.seed} for place in site.places(source, task)]
            rows_used = {f"{site.plan.label} {task} {probe.name} {design.seed}": experiment.digest}
            for layer in site.layers:
                layers = site.layers_up_to(layer) if probe.mixes_layers else [layer]
                grounds = maker.grounds([LayersRead(site, copies, layers)], task, design.data.digest, rows_used)
                if probe.identity:  # two estimators can be spelt alike, and one is not the other changed
                    question = replace(grounds.question, parts={f"estimator {probe.name}": probe.identity[0]})
                    grounds = replace(grounds, question=question)
                yield PlannedResult([{**place, "layer": layer} for place in places], grounds, curve, probe.library)

    def prepare(self, folder: ResultsFolder, wanted: Sequence[PlannedResult[Curve]]) -> None:
        """Warns of leaks, for an analysis that has no audit."""
        for design in dict.fromkeys(result.subject.experiment.design for result in wanted):
            for what, leak in find_leaks(design, next(iter(design.folds[0].tests))).items():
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
        site, copies = curve.site, self.stores.matching_plans(curve.site.plan)
        below = site.features(copies, site.layers_up_to(max(layers))) if curve.experiment.probe.mixes_layers else []
        settings, features = self.settings.for_workers(), site.features(copies, layers)
        return Work(subsets, targets, features, below, settings, cluster.gpu, spread, cluster.n_workers, site.depth)


def by_curve(missing: Sequence[PlannedResult[Curve]]) -> dict[Curve, dict[int, PlannedResult[Curve]]]:
    """Each curve's missing results, by layer."""
    curves: dict[Curve, dict[int, PlannedResult[Curve]]] = {}
    for wanted in missing:
        curves.setdefault(wanted.subject, {})[wanted.places[0]["layer"]] = wanted
    return curves
