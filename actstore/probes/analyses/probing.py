"""The analysis behind `fit_probes` and `actstore probe`, which fits many probes on many layers.

A planned result is one probe for one task, seed, site and layer. A curve is those results over all the layers. This
module plans the results and groups them into jobs. The probes themselves are in `probes/methods`.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass, field, replace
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
from actstore.probes.analyses.baselines import BASELINE_TABLES, baseline_job, check_applies, plan_baselines
from actstore.probes.data.design import Design
from actstore.probes.data.sample import Sample
from actstore.probes.data.sites import Site
from actstore.probes.fitting.bases.supervised import Curve, SupervisedAnalysis, by_curve
from actstore.probes.fitting.evaluation.recording import CurveRecorder, record_design
from actstore.probes.fitting.experiments.experiment import Experiment
from actstore.probes.fitting.kinds import PROBES, probes_of
from actstore.probes.fitting.problem import TRAIN, VALIDATION, FitResult, Target, Work
from actstore.probes.methods import ridge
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
from actstore.spellings import singular_or_plural
from actstore.store.io.files import Location

_MOST_SHARED_WEIGHTS = 50_000_000  # once the targets of a job have more weights than this, it takes no further ones
_ROWS_TO_CONFIRM = 512


@dataclass(frozen=True, kw_only=True)
class ProbingSettings(ProbeSettings):
    """`ProbeSettings`, with the tasks and the probes to fit."""

    tasks: Names = setting(
        MISSING, "The tasks or columns to predict. `actstore info` lists them.", "A,B[:regression]", repeatable=True
    )
    probes: Names = setting(
        ("ridge",), f"The probes to fit: any of {', '.join(PROBES)}.", "A,B", repeatable=True, flag="--probe"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not probes_of(self.probes) or not parse_names(self.tasks):
            raise ActstoreError("Name at least one task and one probe, as in --tasks upos --probe ridge.")

    def for_workers(self) -> Self:
        """Return the settings to send with every job, without any estimators. A job that needs one has its own."""
        return replace(super().for_workers(), probes=("ridge",))


@singular_or_plural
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
    if isinstance(probes, Iterator):  # they are read twice
        probes = list(probes)
    results = analyse_store(Probing, store, out, tasks=parse_names(tasks), probes=probes, **settings)
    for line, _ in audit_lines(results.audit):
        notify(line)
    return results


class _CurveFold(NamedTuple):
    """One fold of one curve, with the recorder that collects the curve's fits."""

    recorder: CurveRecorder
    fold: int


class _Destination(NamedTuple):
    """Where the fits of one of a job's targets are to be recorded."""

    recorder: CurveRecorder
    fold: int
    is_control: bool


@dataclass
class _TargetGroup:
    """Targets that are fitted together, in the same passes over a layer, with a destination for each."""

    targets: list[Target] = field(default_factory=list)
    destinations: list[_Destination] = field(default_factory=list)

    @property
    def n_outputs(self) -> int:
        return sum(target.n_outputs for target in self.targets)


class Probing(SupervisedAnalysis):
    """Fits probes, with their control tasks and any baselines."""

    name = "probe"
    title = "Probes"
    table = "scores"
    revision = 2
    detail_tables = ("predictions", "mixing", "checks", "sparsity")
    further_tables = (BASELINE_TABLES.main,)
    shared_tables = ("splits", "examples", "texts")
    settings_type: ClassVar[type[ProbingSettings]] = ProbingSettings
    settings: ProbingSettings

    def planned_results(self) -> list[PlannedResult[Curve]]:
        """Plan the baselines that were asked for, and a result for each site, task, probe, seed and layer."""
        settings = self.settings
        planned = list(self.plan_results(parse_names(settings.tasks), probes_of(settings.probes), name_probe=True))
        self.baselines = parse_names(settings.baselines)
        for curve in dict.fromkeys(result.subject for result in planned):
            for name in self.baselines:
                check_applies(name, curve.experiment.design.data)
        if self.baselines:
            self._suggest_further_baselines([result.subject.site for result in planned])
        return [*plan_baselines(self.baselines, planned), *planned]

    def prepare(self, folder: ResultsFolder, planned: Sequence[PlannedResult[Curve]]) -> None:
        """Write each design's splits, and each task's examples and texts, unless their run already has them."""
        experiments_by_design: dict[tuple[str, Design], list[Experiment]] = defaultdict(list)
        for run, experiment in dict.fromkeys((result.run, result.subject.experiment) for result in planned):
            experiments_by_design[run, experiment.design].append(experiment)

        # Both sets hold `(run, task)`. A task is lost if one of its tables was deleted, and is then written again.
        lost = {(result.run, result.subject.experiment.design.data.task.name) for result in planned if result.is_lost}
        with_examples = set(folder.read(self.table)[["run", "task"]].itertuples(index=False, name=None)) - lost

        unmerged: dict[str, list[Sample]] = defaultdict(list)  # by run, those whose texts this call has written
        for (run, design), experiments in experiments_by_design.items():
            task = design.data.task.name
            validates = _validation_mask(experiments)
            if (run, task) in lost or not _has_splits(folder, run, design, needs_validation=bool(validates.any())):
                lacks_examples = (run, task) not in with_examples
                record_design(folder, run, design, validates, lacks_examples, unmerged[run])
                if lacks_examples:
                    with_examples.add((run, task))
                    unmerged[run] += design.data.samples

    def jobs(self, missing: Sequence[PlannedResult[Curve]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        """Yield each job with the function that records its output. `missing` is all baselines, or all probes.

        Folds of curves that have the same probe, site, rows and missing layers are one `Work`, and share all sums.
        Ridge also shares a pass among works whose rows only overlap. The driver joins the other jobs on a layer.
        """
        if missing[0].tables == BASELINE_TABLES:
            for result in missing:
                yield baseline_job(result, self.settings)
            return

        sharing: dict[object, list[_CurveFold]] = {}
        for curve, results_by_layer in by_curve(missing).items():
            recorder = CurveRecorder(curve, results_by_layer, self.settings)
            for fold, fold_rows in enumerate(curve.experiment.rounds):
                key = (curve.experiment.probe.name, id(curve.site), fold_rows.digest, tuple(results_by_layer))
                sharing.setdefault(key, []).append(_CurveFold(recorder, fold))
        n_layers_to_read = sum(len(folds[0].recorder.missing) for folds in sharing.values())
        spread = math.ceil(cluster.n_workers / n_layers_to_read)
        n_layers = len({(id(result.subject.site), result.places[0]["layer"]) for result in missing})
        # With fewer layers than workers, a shared pass would leave some of them idle.
        may_share_passes = n_layers >= cluster.n_workers and not self.settings.mdl
        overlapping: dict[object, list[tuple[Work, list[_Destination]]]] = defaultdict(list)
        for folds in sharing.values():
            recorder = folds[0].recorder
            probe = recorder.curve.experiment.probe
            for work, destinations in self._works(folds, cluster, spread):
                if may_share_passes and probe.name == "ridge" and ridge.can_share_pass(work):
                    overlapping[id(recorder.curve.site), tuple(recorder.missing)].append((work, destinations))
                    continue
                for job in jobs_of(probe, work):
                    if self.settings.mdl:
                        job = replace(job, finish=partial(with_description_length, probe, work, job.finish))
                    yield job, partial(_record_fits, destinations)
        for members in overlapping.values():
            for joint_job, indices in ridge.jobs_together([work for work, _ in members]):
                yield joint_job, partial(_record_fits_of_works, [members[index][1] for index in indices])

    def saved_files(self, key: dict[str, Any]) -> list[Path]:
        return [] if "baseline" in key else [probe_path(key)]

    def confirms(self, folder: ResultsFolder, planned: PlannedResult[Curve], run: str) -> bool:
        """Tell whether an earlier release's result in this run is the planned one.

        It is if its saved probe, run on the activations that are in the store now, gives its saved predictions.
        """
        if planned.tables == BASELINE_TABLES:
            # It depends only on its task's examples, which the driver has compared. One of numbers was not refitted.
            return planned.subject.experiment.design.data.labels.kind != "number"
        site = planned.subject.site
        experiment = planned.subject.experiment
        key = {**planned.keys[0], "run": run}
        path = folder.path / probe_path(key)
        if not self._can_be_confirmed(experiment) or not path.with_suffix(".json").exists():
            return False

        probe = SavedProbe(*load_arrays(path))
        layers = site.features(self.stores.matching_plans(site.plan), probe.record.layers)
        saved = folder.read("predictions", {name: [value] for name, value in key.items() if name != "step"})
        fold_rows = experiment.rounds[0]
        for test_name, role in fold_rows.tests.items():
            saved_for_test = saved[saved["test"] == test_name]
            if not np.array_equal(saved_for_test["example"], fold_rows.positions[role]):
                return False
            sample = np.unique(np.linspace(0, len(saved_for_test) - 1, _ROWS_TO_CONFIRM).astype(int))
            scores = probe.predict(layers, fold_rows.subsets[role].take(sample)).score
            expected = saved_for_test["score"].to_numpy()[sample]
            if not np.allclose(scores, expected, rtol=0, atol=1e-3 * np.std(expected)):
                return False
        notify(
            "Warning: results of format 1 are reused with their own intervals, which are too narrow on few texts and "
            "near 0 or 1, and with no p-values. Give another --out to compute them anew."
        )
        return True

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot | Listing]:
        """Yield the run's summary tables and plots and, with `in_full`, its error analysis."""
        scores = results.table("scores", run=run)
        summary = results.table("summary", run=run)
        yield summary_listing(summary)
        yield from probe_figures(scores, summary, results.table("baselines", run=run))
        yield from further_listings(results, run)
        yield from mixing_figures(results.table("mixing", run=run), scores)
        yield from correlation_figures(scores)
        if in_full:
            yield from error_items(results, scores)

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        return score_listings(rows)

    def _suggest_further_baselines(self, sites: Sequence[Site]) -> None:
        """Tell the user if the store has an untrained model or a layer 0 that this call does not probe."""
        probed_labels = {site.plan.label for site in sites}
        stored_labels = self.stores.probed.labels()
        for site in sites:
            plan = site.plan
            untrained = untrained_label(plan.label)
            if untrained in stored_labels and untrained not in probed_labels:
                notify(f"The store has {untrained}. Add it to --model, and it serves as a baseline too.")
            if 0 in plan.components[site.component].layers and 0 not in site.layers and plan.recipe.backend != "array":
                notify("The store has layer 0. Add it to --layers, and it serves as a baseline too.")

    def _works(
        self, folds: Sequence[_CurveFold], cluster: Cluster, spread: int
    ) -> Iterator[tuple[Work, list[_Destination]]]:
        """Yield the works of folds that share their probe, rows and layers. `spread` is the workers for each layer."""
        recorder, fold = folds[0]
        fold_rows = recorder.curve.experiment.rounds[fold]
        subsets = fold_rows.subsets
        without_targets = self.work(recorder.curve, list(recorder.missing), subsets, [], cluster, spread)
        features = without_targets.layers[0]
        for group in _group_targets(folds, features.width(subsets[TRAIN]), features.views):
            yield replace(without_targets, targets=group.targets, refits=fold_rows.refits), group.destinations

    def _can_be_confirmed(self, experiment: Experiment) -> bool:
        """Tell whether matching predictions would be enough to show that a result of format 1 is this experiment's."""
        data = experiment.design.data
        # Neither the columns of a filter on tokens nor a calibration store were recorded, and no test row shows them.
        if data.samples[0].token_filter or any(other.calibrates for other in self.stores.others):
            return False
        if experiment.rounds[0].refits:  # which format 1 never did
            return False
        # Labels that are sets have no score to compare.
        return _is_scored_as_in_format_1(experiment) and data.labels.kind != "set"


def _validation_mask(experiments: Sequence[Experiment]) -> np.ndarray:
    """Mark, as `(examples, folds)`, the examples that any of these experiments of one design validates on."""
    design = experiments[0].design
    mask = np.zeros((len(design.split), len(design.folds)), bool)
    for experiment in experiments:
        for fold, fold_rows in enumerate(experiment.rounds):
            mask[fold_rows.positions.get(VALIDATION, []), fold] = True
    return mask


def _has_splits(folder: ResultsFolder, run: str, design: Design, needs_validation: bool) -> bool:
    """Tell whether the `splits` table has this design, with `validates` filled in and, if needed, true somewhere."""
    key: dict[str, list] = {"run": [run], "task": [design.data.task.name], "seed": [design.seed]}
    validates = folder.read("splits", key, categorical=True).get("validates", pd.Series())
    if not len(validates) or validates.isna().any():
        return False
    return not needs_validation or bool(validates.any())


def _is_scored_as_in_format_1(experiment: Experiment) -> bool:
    """Tell whether format 1 would have scored this experiment in the same way.

    It always chose by accuracy or R², and its intervals resampled the copies of a text separately.
    """
    if experiment.measure not in ("accuracy", "r2"):
        return False
    design = experiment.design
    fold_rows = experiment.rounds[0]
    for role in fold_rows.tests.values():
        examples = fold_rows.positions[role]
        has_copies = len(np.unique(design.resampled[examples])) < len(np.unique(design.data.groups[examples]))
        if has_copies:
            return False
    return True


def _group_targets(folds: Sequence[_CurveFold], width: int, n_views: int) -> list[_TargetGroup]:
    """Divide these folds' tasks and control tasks into groups whose weights fit in memory together."""
    groups: list[_TargetGroup] = []
    for recorder, fold in folds:
        if not groups or groups[-1].n_outputs * width * n_views > _MOST_SHARED_WEIGHTS:
            groups.append(_TargetGroup())
        group = groups[-1]
        for target in recorder.curve.experiment.targets(fold, len(group.targets), recorder.keeps_weights(width)):
            group.targets.append(target)
            group.destinations.append(_Destination(recorder, fold, is_control=target.control_of is not None))
    return groups


def _record_fits(destinations: list[_Destination], fits: list[FitResult]) -> Output:
    return _record_fits_of_works([destinations], [fits])


def _record_fits_of_works(
    destinations_by_work: list[list[_Destination]], fits_by_work: list[list[FitResult]]
) -> Output:
    """Hand each of a job's fits to its curve's recorder, and return the rows and files that the recorders make."""
    output = Output()
    for destinations, fits in zip(destinations_by_work, fits_by_work, strict=True):
        for fit in fits:
            recorder, fold, is_control = destinations[fit.target]
            recorder.receive(fit, fold, is_control, output)
    return output
