"""Fits many probes on many layers as one graph, leaving out what a results folder already has."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

import pandas as pd

from actstore.compute.cluster import open_cluster
from actstore.compute.jobs import Job, run_jobs
from actstore.compute.progress import progress_bar
from actstore.messages import ActstoreError, notify, require_choice, without_repeated_notices
from actstore.options import Names, format_numbers, parse_names
from actstore.probes.design import Design, TaskData
from actstore.probes.experiment import Experiment, rows_of
from actstore.probes.features import OUTLIER_FACTOR
from actstore.probes.kinds import PROBES, Probe
from actstore.probes.problem import TRAIN, Outcome, Target, Work
from actstore.probes.recording import Curve, Rows, record_design
from actstore.probes.settings import ProbeSettings
from actstore.probes.sites import Site, choose_sites, claim_run
from actstore.probes.stores import Stores
from actstore.query.store import Store, source_of
from actstore.results.folder import ResultsFolder
from actstore.results.view import Results
from actstore.store.files import Location

_DONE_BY = ["run", "model", "component", "head", "task", "probe", "seed"]
_MOST_SHARED_WEIGHTS = 100_000_000


def fit_probes(
    store: Store | Location,
    tasks: Names,
    probes: Names = ("ridge",),
    *,
    out: Location | None = None,
    **settings: object,
) -> Results:
    """Fit probes, with their control tasks, on every selected model and layer.

    Args:
        store: A store, or its path or URL.
        tasks: Task or column names, such as `["upos", "length:regression"]`. `store.info()` lists them.
        probes: Any of the names in `docs/methods.md`.
        out: A results folder to add to. What it already has is not computed again. Default: a temporary one.
        **settings: Any field of `ProbeSettings`, such as `layers="0-6"` or `alpha=0.01`.
    """
    options = ProbeSettings(**settings)  # type: ignore[arg-type]
    chosen = [PROBES[require_choice("probe", name, PROBES)] for name in parse_names(probes)]
    if not chosen or not parse_names(tasks):
        raise ActstoreError("Name at least one task and one probe, as in --tasks upos --probe ridge.")
    with without_repeated_notices():
        stores, folder = Stores.of(source_of(store), options), ResultsFolder(out)
        planned = list(plan_experiments(stores, choose_sites(stores.own, options), parse_names(tasks), chosen, options))
        with folder.merging_afterwards():
            curves = _claim_curves(folder, stores, planned, options)
            _compute(folder, stores, _missing_layers(folder, curves), options)
        only = {name: list({key[name] for curve in curves for key in curve.keys}) for name in _DONE_BY}
        results = Results(folder, only | {"layer": list({n for curve in curves for n in curve.site.layers})})
        _mention_outliers(results.scores, curves)
    return results


def plan_experiments(
    stores: Stores, sites: Sequence[Site], tasks: Sequence[str], probes: Sequence[Probe], settings: ProbeSettings
) -> Iterator[tuple[Site, Experiment]]:
    """Models with one extraction filter share designs, and those that also tokenise alike share experiments."""
    designs: dict[object, list[Design]] = {}
    experiments: dict[object, list[Experiment]] = {}
    for site in sites:
        plan, copies = site.plan, stores.plans_like(site.plan)
        site.features(copies, site.layers)
        if plan.recipe.where not in designs:
            by_name = {data.task.name: data for data in (TaskData.of(stores, name, plan, settings) for name in tasks)}
            pairs = product(by_name.values(), settings.seed_list)
            designs[plan.recipe.where] = [Design.of(data, stores, settings, seed) for data, seed in pairs]
        layout = repr([(own.recipe, own.tables) for _, own in copies])
        if layout not in experiments:
            rows = cache(lambda data, copies=copies: rows_of(data, copies, settings.pool))
            pairs_of = product(designs[plan.recipe.where], probes)
            experiments[layout] = [
                Experiment.of(design, probe, rows(design.data), settings) for design, probe in pairs_of
            ]
        yield from ((site, experiment) for experiment in experiments[layout])


def _claim_curves(
    folder: ResultsFolder, stores: Stores, planned: Sequence[tuple[Site, Experiment]], settings: ProbeSettings
) -> list[Curve]:
    folder.merge()
    done = folder.read("scores")
    recorded = set(done[["run", "task", "seed"]].itertuples(index=False, name=None))
    curves = []
    for site, experiment in planned:
        design, task = experiment.design, experiment.design.data.task.name
        run = claim_run(
            folder, "probe", stores.own, [site.plan], settings, {task: design.data.digest}, stores.spelt_out()
        )
        if (run, task, design.seed) not in recorded:
            record_design(folder, run, design, with_examples=all(own[:2] != (run, task) for own in recorded))
            recorded.add((run, task, design.seed))
        own = {"probe": experiment.probe.name, "seed": design.seed}
        keys = [site.key(run, stores.own, task, view) | own for view in range(len(site.head_names))]
        curves.append(Curve(keys, site, experiment, settings))
    return curves


def _missing_layers(folder: ResultsFolder, curves: Sequence[Curve]) -> dict[Curve, tuple[int, ...]]:
    done = set(folder.read("scores")[[*_DONE_BY, "layer"]].itertuples(index=False, name=None))
    missing = {}
    for curve in curves:
        keys = [tuple(key[name] for name in _DONE_BY) for key in curve.keys]
        missing[curve] = tuple(n for n in curve.site.layers if any((*key, n) not in done for key in keys))
    total = sum(len(curve.site.layers) for curve in curves)
    if skipped := total - sum(map(len, missing.values())):
        notify(f"{skipped:,} of {total:,} results are already in {folder.path}, and are not computed again.")
    return {curve: layers for curve, layers in missing.items() if layers}


@dataclass(frozen=True)
class _Batch:
    """Folds of curves that have the same probe, site, rows and missing layers."""

    members: list[tuple[Curve, int]]
    layers: tuple[int, ...]

    def jobs(
        self, stores: Stores, gpu: int | None, spread: int
    ) -> Iterator[tuple[Job[list[Outcome]], list[tuple[Curve, int, bool]]]]:
        """Each job, with the curve and fold of each of its targets and whether that is a control."""
        first, fold = self.members[0]
        subsets = first.experiment.rounds[fold].subsets
        features = first.site.features(stores.plans_like(first.site.plan), self.layers)
        width = features[0].width(subsets[TRAIN])
        groups: list[tuple[list[Target], list[tuple[Curve, int, bool]]]] = []
        for curve, fold in self.members:
            if (
                not groups
                or sum(t.n_outputs for t in groups[-1][0]) * width * features[0].views > _MOST_SHARED_WEIGHTS / 2
            ):
                groups.append(([], []))
            targets, owners = groups[-1]
            own = curve.experiment.targets(fold, len(targets), curve.keeps_weights(width))
            targets += own
            owners += [(curve, fold, target.control_of is not None) for target in own]
        for targets, owners in groups:
            work = Work(subsets, targets, features, first.settings.for_workers(), gpu, spread)
            yield from ((job, owners) for job in first.experiment.probe.jobs(work))


def _compute(
    folder: ResultsFolder, stores: Stores, missing: dict[Curve, tuple[int, ...]], settings: ProbeSettings
) -> None:
    batches: dict[object, _Batch] = {}
    for curve, layers in missing.items():
        for fold, own in enumerate(curve.experiment.rounds):
            key = curve.experiment.probe.name, id(curve.site), own.digest, layers
            batches.setdefault(key, _Batch([], layers)).members.append((curve, fold))
    if not batches:
        return
    libraries = {curve.experiment.probe.library for curve in missing}
    with open_cluster(settings, "cupy" if "cupy" in libraries or libraries == {None} else "torch") as cluster:
        for source in (stores.own, *(other.source for other in stores.others)):
            cluster.require_on_workers(source.presence_check(), source.location)
        spread = -(-cluster.n_workers // sum(len(batch.layers) for batch in batches.values()))
        jobs, owners = zip(
            *(pair for batch in batches.values() for pair in batch.jobs(stores, cluster.gpu, spread)), strict=True
        )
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


def _mention_outliers(scores: pd.DataFrame, curves: Sequence[Curve]) -> None:
    with_bos = {curve.site.plan.label for curve in curves if curve.site.plan.recipe.bos}
    for (model, component), rows in scores[scores["outlier_rows"] > 0].groupby(["model", "component"]):
        advice = (
            "" if model in with_bos else " They are usually a text's first token: extracting with --bos avoids them."
        )
        notify(
            f"{model} {component} layers {format_numbers(set(rows['layer']))}: up to {rows['outlier_rows'].max():,} "
            f"training rows have over {OUTLIER_FACTOR} times the median norm.{advice}"
        )
