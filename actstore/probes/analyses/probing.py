"""Fits many probes on many layers, leaving out what a results folder already has."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from actstore.analysis.base import JobAndRecorder, Output, PlannedResult
from actstore.analysis.driver import analyse_store
from actstore.compute.cluster import Cluster
from actstore.figures.comparisons import correlation_figures, mixing_figures
from actstore.figures.drawing import Plot
from actstore.figures.errors import error_items
from actstore.figures.listing import Listing
from actstore.figures.score_listings import further_listings, score_listings, summary_listing
from actstore.figures.scores import probe_figures
from actstore.messages import ActstoreError, notify
from actstore.models.finding.names import untrained_label
from actstore.options import Names, parse_names
from actstore.probes.analyses.baselines import BASELINE_TABLES, baseline_job, check_applies, wanted_baselines
from actstore.probes.data.design import Design
from actstore.probes.data.sites import Site
from actstore.probes.fitting.bases.supervised import Curve, SupervisedAnalysis, by_curve
from actstore.probes.fitting.evaluation.recording import CurveRecorder, record_design
from actstore.probes.fitting.experiments.experiment import Experiment
from actstore.probes.fitting.kinds import PROBES, probes_of
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult, Target
from actstore.probes.methods.finding import jobs_of
from actstore.probes.methods.online_code import with_description_length
from actstore.probes.saved import SavedProbe
from actstore.probes.settings import ProbeSettings
from actstore.query.store import Store
from actstore.results.audit import audit_lines
from actstore.results.folder import ResultsFolder
from actstore.results.saved import load_arrays, probe_path
from actstore.results.view import Results
from actstore.settings import setting
from actstore.store.io.files import Location

_MOST_SHARED_WEIGHTS = 50_000_000
_ROWS_TO_CONFIRM = 512


@dataclass(frozen=True, kw_only=True)
class ProbingSettings(ProbeSettings):
    tasks: Names = setting(
        MISSING, "Tasks or columns; `actstore info` lists them.", "A,B[:regression]", repeatable=True
    )
    probes: Names = setting(("ridge",), f"Any of {', '.join(PROBES)}.", "A,B", repeatable=True, flag="--probe")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not probes_of(self.probes) or not parse_names(self.tasks):
            raise ActstoreError("Name at least one task and one probe, as in --tasks upos --probe ridge.")

    def for_workers(self) -> Self:
        return replace(super().for_workers(), probes=("ridge",))  # a job that needs an estimator has its own


def fit_probes(
    store: Store | Location, tasks: Names, probes: Any = ("ridge",), *, out: Location | None = None, **settings: Any
) -> Results:
    """Fit probes, with their control tasks, on every selected model and layer.

    Args:
        store: A store, or its path or URL.
        tasks: Task or column names, such as `["upos", "length:regression"]`. `store.info()` lists them.
        probes: Any of `ridge`, `logistic`, `mean-diff`, `sparse`, `mlp`, `forest`, `mix`, `bilstm`, `bilstm-mix`,
            `attention` and `max`, and any scikit-learn classifier or regressor.
        out: A results folder to add to. What it already has is not computed again. Default: a temporary one.
        **settings: Any field of `ProbeSettings`, such as `layers="0-6"` or `alpha=0.01`.
    """
    probes = list(probes) if isinstance(probes, Iterator) else probes  # they are looked at twice
    results = analyse_store(Probing, store, out, tasks=parse_names(tasks), probes=probes, **settings)
    for _, line, _ in audit_lines(results.audit):
        notify(line)
    return results


class _Owner(NamedTuple):
    """Of one of a job's targets."""

    recorder: CurveRecorder
    fold: int
    is_control: bool


class Probing(SupervisedAnalysis):
    name, title = "probe", "Probes"
    table, detail_tables = "scores", ("predictions", "mixing", "checks", "sparsity")
    further_tables = (BASELINE_TABLES.main,)
    shared_tables = ("splits", "examples", "texts")
    settings_type: ClassVar[type[ProbingSettings]] = ProbingSettings
    settings: ProbingSettings

    def wanted(self) -> list[PlannedResult[Curve]]:
        settings = self.settings
        wanted = list(self.plan_results(parse_names(settings.tasks), probes_of(settings.probes), name_probe=True))
        self.baselines = parse_names(settings.baselines)
        for curve in dict.fromkeys(result.subject for result in wanted):
            for name in self.baselines:
                check_applies(name, curve.experiment.design.data)
        if self.baselines:
            self._mention_further_baselines([result.subject.site for result in wanted])
        return [*wanted_baselines(self.baselines, wanted), *wanted]

    def prepare(self, folder: ResultsFolder, wanted: Sequence[PlannedResult[Curve]]) -> None:
        designs: dict[tuple[str, Design], list[Experiment]] = defaultdict(list)
        for run, experiment in dict.fromkeys((result.run, result.subject.experiment) for result in wanted):
            designs[run, experiment.design].append(experiment)
        tasks_recorded = set(folder.read(self.table)[["run", "task"]].itertuples(index=False, name=None))
        lost = {(result.run, result.subject.experiment.design.data.task.name) for result in wanted if result.is_lost}
        tasks_recorded -= lost
        for (run, design), experiments in designs.items():
            task, validates = design.data.task.name, _validating(experiments)
            key: dict[str, list] = {"run": [run], "task": [task], "seed": [design.seed]}
            marked = folder.read("splits", key, categorical=True).get("validates", pd.Series())
            is_recorded = len(marked) > 0 and marked.notna().all() and (run, task) not in lost
            if not is_recorded or (validates.any() and not marked.any()):
                record_design(folder, run, design, validates, with_examples=(run, task) not in tasks_recorded)
                tasks_recorded.add((run, task))

    def _mention_further_baselines(self, sites: Sequence[Site]) -> None:
        labels, stored = {site.plan.label for site in sites}, self.stores.probed.labels()
        for site in sites:
            plan, untrained = site.plan, untrained_label(site.plan.label)
            if untrained in stored and untrained not in labels:
                notify(f"The store has {untrained}. Add it to --model, and it serves as a baseline too.")
            if 0 in plan.components[site.component].layers and 0 not in site.layers and plan.recipe.backend != "array":
                notify("The store has layer 0. Add it to --layers, and it serves as a baseline too.")

    def jobs(self, missing: Sequence[PlannedResult[Curve]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        """Folds of curves with the same probe, site, rows and missing layers share their jobs, and so their passes."""
        if missing[0].tables == BASELINE_TABLES:
            yield from (baseline_job(wanted, self.settings) for wanted in missing)
            return
        sharing: dict[object, list[tuple[CurveRecorder, int]]] = {}
        for curve, by_layer in by_curve(missing).items():
            recorder = CurveRecorder(curve, by_layer, self.settings)
            for fold, fit in enumerate(curve.experiment.rounds):
                key = curve.experiment.probe.name, id(curve.site), fit.digest, tuple(by_layer)
                sharing.setdefault(key, []).append((recorder, fold))
        spread = -(-cluster.n_workers // sum(len(members[0][0].missing) for members in sharing.values()))
        for members in sharing.values():
            first, fold = members[0]
            experiment = first.curve.experiment
            work = self.work(first.curve, list(first.missing), experiment.rounds[fold].subsets, [], cluster, spread)
            for targets, owners in _in_groups(members, work.layers[0].width(work.subsets[TRAIN]), work.layers[0].views):
                for job in jobs_of(experiment.probe, replace(work, targets=targets)):
                    if self.settings.mdl:
                        coded = partial(with_description_length, experiment.probe, replace(work, targets=targets))
                        job = replace(job, finish=partial(coded, job.finish))
                    yield job, partial(_record, owners)

    def saved_files(self, key: dict[str, Any]) -> list[Path]:
        return [] if "baseline" in key else [probe_path(key)]

    def confirms(self, folder: ResultsFolder, wanted: PlannedResult[Curve], run: str) -> bool:
        """If its saved probe gives its stored scores on the activations that are there now, those are the same."""
        if wanted.tables == BASELINE_TABLES:
            return True  # it depends only on its task's examples, which the driver has compared
        site, experiment, key = wanted.subject.site, wanted.subject.experiment, {**wanted.keys[0], "run": run}
        path, fit = folder.path / probe_path(key), experiment.rounds[0]
        # Neither the columns of a filter on tokens nor a calibration store were recorded, and no test row shows them.
        has_unrecorded = experiment.design.data.samples[0].token_filter or any(
            other.calibrates for other in self.stores.others
        )
        if (
            has_unrecorded
            or not _is_as_in_format_1(experiment)
            or experiment.design.data.labels.kind == "set"
            or not path.with_suffix(".json").exists()
        ):
            return False
        probe = SavedProbe(*load_arrays(path))
        layers = site.features(self.stores.matching_plans(site.plan), probe.record.layers)
        stored = folder.read("predictions", {name: [value] for name, value in key.items() if name != "step"})
        for name, role in fit.tests.items():
            of_test = stored[stored["test"] == name]
            if not np.array_equal(of_test["example"], fit.positions[role]):
                return False
            some = np.unique(np.linspace(0, len(of_test) - 1, _ROWS_TO_CONFIRM).astype(int))
            scores, expected = (
                probe.predict(layers, fit.subsets[role].take(some)).score,
                of_test["score"].to_numpy()[some],
            )
            if not np.allclose(scores, expected, rtol=0, atol=1e-3 * np.std(expected)):
                return False
        return True

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot | Listing]:
        scores, summary = results.table("scores", run=run), results.table("summary", run=run)
        yield summary_listing(summary)
        yield from further_listings(results, run)
        yield from probe_figures(scores, summary)
        yield from mixing_figures(results.table("mixing", run=run), scores)
        yield from correlation_figures(scores)
        if in_full:
            yield from error_items(results, scores)

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        return score_listings(rows)


def _validating(experiments: Sequence[Experiment]) -> np.ndarray:
    """`(examples, folds)`: the rows that any of these experiments of one design validates on."""
    design = experiments[0].design
    marks = np.zeros((len(design.split), len(design.folds)), bool)
    for experiment in experiments:
        for fold, fit in enumerate(experiment.rounds):
            marks[fit.positions.get(VALIDATION, []), fold] = True
    return marks


def _is_as_in_format_1(experiment: Experiment) -> bool:
    """Which chose by accuracy or R², and resampled the copies of a text apart."""
    design, fit = experiment.design, experiment.rounds[0]
    tested = [fit.positions[role] for role in fit.tests.values()]
    has_copies = any(
        len(np.unique(design.resampled[rows])) < len(np.unique(design.data.groups[rows])) for rows in tested
    )
    return experiment.measure in ("accuracy", "r2") and not has_copies


def _in_groups(
    members: Sequence[tuple[CurveRecorder, int]], width: int, views: int
) -> list[tuple[list[Target], list[_Owner]]]:
    """Their targets, in groups whose weights fit in memory together."""
    groups: list[tuple[list[Target], list[_Owner]]] = []
    for recorder, fold in members:
        if not groups or sum(target.n_outputs for target in groups[-1][0]) * width * views > _MOST_SHARED_WEIGHTS:
            groups.append(([], []))
        targets, owners = groups[-1]
        further = recorder.curve.experiment.targets(fold, len(targets), recorder.keeps_weights(width))
        targets += further
        owners += [_Owner(recorder, fold, target.control_of is not None) for target in further]
    return groups


def _record(owners: list[_Owner], outcomes: list[FitResult]) -> Output:
    output = Output()
    for outcome in outcomes:
        recorder, fold, is_control = owners[outcome.target]
        recorder.receive(outcome, fold, is_control, output)
    return output
