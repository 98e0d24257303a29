"""Groups the fits that are missing into jobs that share their rows, and runs them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
import pyarrow as pa

from actstore.compute.cluster import Cluster, open_cluster
from actstore.compute.jobs import Job, run_jobs
from actstore.compute.progress import progress_bar
from actstore.probes.data.stores import Stores
from actstore.probes.fitting.problem import TRAIN, Outcome, Target, Work
from actstore.probes.fitting.recording import Curve, Rows
from actstore.probes.settings import ProbeSettings
from actstore.results.folder import ResultsFolder

_MOST_SHARED_WEIGHTS = 50_000_000


class _Owner(NamedTuple):
    curve: Curve
    fold: int
    is_control: bool


@dataclass(frozen=True)
class _Batch:
    """Folds of curves that have the same probe, site, rows and missing layers."""

    members: list[tuple[Curve, int]]
    layers: tuple[int, ...]

    def jobs(self, stores: Stores, cluster: Cluster, spread: int) -> Iterator[tuple[Job[list[Outcome]], list[_Owner]]]:
        """Each job, with the owner of each of its targets."""
        first, fold = self.members[0]
        site, probe, subsets = first.site, first.experiment.probe, first.experiment.rounds[fold].subsets
        copies = stores.plans_like(site.plan)
        features = site.features(copies, self.layers)
        below = site.features(copies, site.layers_up_to(max(self.layers))) if probe.mixes_layers else []
        width = features[0].width(subsets[TRAIN])
        groups: list[tuple[list[Target], list[_Owner]]] = []
        for curve, fold in self.members:
            if not groups or sum(t.n_outputs for t in groups[-1][0]) * width * features[0].views > _MOST_SHARED_WEIGHTS:
                groups.append(([], []))
            targets, owners = groups[-1]
            own = curve.experiment.targets(fold, len(targets), curve.keeps_weights(width))
            targets += own
            owners += [_Owner(curve, fold, target.control_of is not None) for target in own]
        for targets, owners in groups:
            work = Work(
                subsets,
                targets,
                features,
                below,
                first.settings.for_workers(),
                cluster.gpu,
                spread,
                cluster.n_workers,
                site.depth,
            )
            yield from ((job, owners) for job in probe.jobs(work))


def compute(
    folder: ResultsFolder, stores: Stores, missing: Mapping[Curve, tuple[int, ...]], settings: ProbeSettings
) -> None:
    """One graph for each library that the probes need, since each finds its own GPUs and threads."""
    batches: dict[str | None, dict[object, _Batch]] = defaultdict(dict)
    for curve, layers in missing.items():
        probe = curve.experiment.probe
        for fold, own in enumerate(curve.experiment.rounds):
            key = probe.name, id(curve.site), own.digest, layers
            batches[probe.library].setdefault(key, _Batch([], layers)).members.append((curve, fold))
    pa.default_memory_pool().release_unused()  # Arrow otherwise keeps what reading and writing the tables took
    for library, own_batches in batches.items():
        with open_cluster(settings, library) as cluster:
            for source in (stores.own, *(other.source for other in stores.others)):
                cluster.require_on_workers(source.presence_check(), source.location)
            _run(folder, stores, cluster, list(own_batches.values()))


def _run(folder: ResultsFolder, stores: Stores, cluster: Cluster, batches: Sequence[_Batch]) -> None:
    spread = -(-cluster.n_workers // sum(len(batch.layers) for batch in batches))
    jobs, owners = zip(*(pair for batch in batches for pair in batch.jobs(stores, cluster, spread)), strict=True)
    with progress_bar("Probing", len(jobs), "jobs") as bar:

        def receive(index: int, outcomes: list[Outcome]) -> None:
            rows: Rows = defaultdict(list)
            for outcome in outcomes:
                curve, fold, is_control = owners[index][outcome.target]
                curve.receive(folder, outcome, fold, is_control, rows)
            if rows:
                folder.add(**{name: pd.concat(tables, ignore_index=True) for name, tables in rows.items()})
            bar.update()

        run_jobs(cluster, jobs, receive)
