"""Fits many probes on many layers, leaving out what a results folder already has."""

from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from actstore.compute.cluster import Cluster
from actstore.figures.comparisons import correlation_figures, mixing_figures
from actstore.figures.drawing import Plot
from actstore.figures.errors import error_items
from actstore.figures.listing import Listing
from actstore.figures.score_listings import score_listings, summary_listing
from actstore.figures.scores import probe_figures
from actstore.messages import ActstoreError, notify, require_choice
from actstore.options import Names, format_numbers, parse_names
from actstore.probes.analyses import analyse
from actstore.probes.fitting.analysis import Output, Recorded, Wanted
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.fitting.problem import TRAIN, Outcome, Target
from actstore.probes.fitting.recording import CurveRecorder, record_design
from actstore.probes.fitting.supervised import Curve, SupervisedAnalysis, by_curve
from actstore.probes.saved import SavedProbe
from actstore.probes.settings import ProbeSettings
from actstore.query.outliers import OUTLIER_FACTOR
from actstore.query.store import Store
from actstore.results.folder import ResultsFolder
from actstore.results.saved import load_arrays, probe_path
from actstore.results.view import Results
from actstore.settings import setting
from actstore.store.files import Location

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
        if not parse_names(self.probes) or not parse_names(self.tasks):
            raise ActstoreError("Name at least one task and one probe, as in --tasks upos --probe ridge.")
        for name in parse_names(self.probes):
            require_choice("probe", name, PROBES)


def fit_probes(
    store: Store | Location, tasks: Names, probes: Names = ("ridge",), *, out: Location | None = None, **settings: Any
) -> Results:
    """Fit probes, with their control tasks, on every selected model and layer.

    Args:
        store: A store, or its path or URL.
        tasks: Task or column names, such as `["upos", "length:regression"]`. `store.info()` lists them.
        probes: Any of `ridge`, `logistic`, `mean-diff`, `mlp`, `forest`, `mix`, `bilstm`, `bilstm-mix`,
            `attention` and `max`.
        out: A results folder to add to. What it already has is not computed again. Default: a temporary one.
        **settings: Any field of `ProbeSettings`, such as `layers="0-6"` or `alpha=0.01`.
    """
    return analyse(Probing.name, store, out, tasks=parse_names(tasks), probes=parse_names(probes), **settings)


class _Owner(NamedTuple):
    """Of one of a job's targets."""

    recorder: CurveRecorder
    fold: int
    is_control: bool


class Probing(SupervisedAnalysis):
    name, title = "probe", "Probes"
    table, detail_tables = "scores", ("predictions", "mixing")
    settings_type: ClassVar[type[ProbingSettings]] = ProbingSettings
    settings: ProbingSettings

    def wanted(self) -> list[Wanted[Curve]]:
        probes = [PROBES[name] for name in parse_names(self.settings.probes)]
        wanted = list(self.wanted_of(parse_names(self.settings.tasks), probes, name_probe=True))
        self._with_bos = {result.subject.site.plan.label for result in wanted if result.subject.site.plan.recipe.bos}
        return wanted

    def prepare(self, folder: ResultsFolder, wanted: Sequence[Wanted[Curve]]) -> None:
        seeds_recorded = set(folder.read(self.table)[["run", "task", "seed"]].itertuples(index=False, name=None))
        tasks_recorded = {(run, task) for run, task, _ in seeds_recorded}
        for result in wanted:
            design = result.subject.experiment.design
            task = result.run, design.data.task.name
            if (*task, design.seed) not in seeds_recorded:
                record_design(folder, result.run, design, with_examples=task not in tasks_recorded)
                seeds_recorded.add((*task, design.seed))
                tasks_recorded.add(task)

    def jobs(self, missing: Sequence[Wanted[Curve]], cluster: Cluster) -> Iterator[Recorded]:
        """Folds of curves with the same probe, site, rows and missing layers share their jobs, and so their passes."""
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
                for job in experiment.probe.jobs(replace(work, targets=targets)):
                    yield job, partial(_record, owners)

    def saved_files(self, key: dict[str, Any]) -> list[Path]:
        return [probe_path(key)]

    def confirms(self, folder: ResultsFolder, wanted: Wanted[Curve], run: str) -> bool:
        """If its saved probe gives its stored scores on the activations that are there now, those are the same."""
        site, experiment, key = wanted.subject.site, wanted.subject.experiment, {**wanted.keys[0], "run": run}
        path, fit = folder.path / probe_path(key), experiment.rounds[0]
        # Neither the columns of a filter on tokens nor a calibration store were recorded, and no test row shows them.
        has_unrecorded = experiment.design.data.samples[0].token_filter or any(
            other.calibrates for other in self.stores.others
        )
        if has_unrecorded or experiment.design.data.labels.kind == "set" or not path.with_suffix(".json").exists():
            return False
        probe = SavedProbe(*load_arrays(path))
        layers = site.features(self.stores.plans_like(site.plan), probe.description["layers"])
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

    def remark_on(self, results: Results) -> None:
        scores = results.scores
        for (model, component), rows in scores[scores["outlier_rows"] > 0].groupby(["model", "component"]):
            layers, most = format_numbers(set(rows["layer"])), rows["outlier_rows"].max()
            notice = f"up to {most:,} training rows have over {OUTLIER_FACTOR} times the median norm."
            if model not in self._with_bos:
                notice += " They are usually a text's first token: extracting with --bos avoids them."
            notify(f"{model} {component} layers {layers}: {notice}")
        if "converged" in scores and (short := (scores["converged"] < 1).sum()):
            notify(
                f"Warning: {short:,} logistic fits did not converge, and scores.csv marks them. Give a larger --alpha."
            )

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot | Listing]:
        scores, summary = results.table("scores", run=run), results.table("summary", run=run)
        yield summary_listing(summary)
        yield from probe_figures(scores, summary)
        yield from mixing_figures(results.table("mixing", run=run), scores)
        yield from correlation_figures(scores)
        if in_full:
            yield from error_items(results, scores)

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        return score_listings(rows)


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


def _record(owners: list[_Owner], outcomes: list[Outcome]) -> Output:
    output = Output()
    for outcome in outcomes:
        recorder, fold, is_control = owners[outcome.target]
        recorder.receive(outcome, fold, is_control, output)
    return output
