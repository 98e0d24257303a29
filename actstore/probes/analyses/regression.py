"""The analysis behind `regress`: ridge from each layer onto many targets, as in encoding models of brain recordings.

`regression_data.py` finds the targets and covariates. `methods/many_targets.py` fits them, and
`methods/target_scores.py` scores the fits.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from actstore.analysis.base import Analysis, JobAndRecorder, Output, PlannedResult, SavedArrays, table_with_key
from actstore.analysis.driver import analyse_store
from actstore.compute.arrays import array_backend
from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job
from actstore.corpus.tables import digest_of
from actstore.figures.curves import plotted, series_names
from actstore.figures.drawing import ROW_SERIES, Plot, draw_band, label_layer_axes, legend_below, panels
from actstore.figures.listing import Listing, cells_by_layer, with_interval
from actstore.figures.styles import line_styles
from actstore.messages import ActstoreError, notify, require_choice
from actstore.options import Names, Numbers, parse_names
from actstore.probes.analyses.regression_data import Named, RegressionData
from actstore.probes.data.design import Design, TaskData, grouping_column
from actstore.probes.data.leaks import find_leaks
from actstore.probes.data.sites import Site, choose_sites, describe_model
from actstore.probes.data.stores import Stores
from actstore.probes.fitting.bases.cache_keys import CacheKeyMaker, LayersRead
from actstore.probes.fitting.evaluation.recording import record_design
from actstore.probes.fitting.variables import StoredVariable
from actstore.probes.methods.many_targets import (
    BATCH_BYTES,
    INNER_FOLDS,
    Parts,
    RidgeMap,
    RidgeProblem,
    draw_parts,
    fit_batch,
)
from actstore.probes.methods.target_scores import METRICS, Cells, TargetScores, score_targets
from actstore.probes.settings import ProbeSettings, Selection
from actstore.query.sources.base import StoreSource
from actstore.query.store import Store
from actstore.results.folder import ResultsFolder
from actstore.results.saved import regression_path
from actstore.results.view import Results
from actstore.settings import setting
from actstore.store.io.files import Location
from actstore.tasks.labels import Labels

_TITLES = {"r2": "R²", "correlation": "correlation", "r2_gain": "R² gained over the covariates"}
_FEWEST_INNER_FOLDS = 3
_FEWEST_TARGETS_FOR_A_WORKER = 1024


@dataclass(frozen=True, kw_only=True)
class RegressionSettings(Selection):
    """The settings of `regress`."""

    onto: str = setting(
        MISSING,
        "The targets: a stored array or layer, or a column of numbers or of lists of numbers.",
        "LABEL[/COMPONENT[/LAYER]]|COLUMN",
    )
    covariates: Names = setting(
        (), "Columns or narrow stored layers to fit first. `r2_gain` is what the layer adds.", "A,B", repeatable=True
    )
    task: str | None = setting(None, "Use this task's examples. Default: every word or text that has targets.", "NAME")
    alpha: float | str = setting(
        "auto", "The L2 penalty. `auto` chooses each target's by cross-validation within train.", "auto|NUMBER"
    )
    folds: int | None = setting(None, "Cross-validate over all examples in this many folds.", "K")
    group_by: str | None = setting(None, "A column whose groups stay together in splits and intervals.", "COLUMN")
    split_by: str | None = setting(
        None, "Use the data's `given` splits, or draw them by `text`. Default: given if any.", "given|text"
    )
    seeds: Numbers = setting(0, "Each seed draws its own splits.", "0-4")
    save_weights: bool = setting(True, "Whether to save the weights.", flag="--save-weights/--no-save-weights")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.onto, str) or not self.onto:
            raise ActstoreError("onto takes one name. Store an array with add_activations first, and give its name.")
        require_choice("way to split", self.split_by or "given", ("given", "text"))
        object.__setattr__(self, "alpha", self.for_splits().alpha)
        object.__setattr__(self, "covariates", tuple(parse_names(self.covariates or ())))

    def for_splits(self) -> ProbeSettings:
        """Return the settings with which a probe would draw the same splits. Making them checks their values."""
        shared = {name: getattr(self, name) for name in ("alpha", "folds", "group_by", "split_by", "seeds")}
        return ProbeSettings(control="none", **shared)


def regress(store: Store | Location, onto: str, *, out: Location | None = None, **settings: Any) -> Results:
    """Fit ridge from every selected layer onto many targets, into the tables `regression` and `regression_targets`.

    Args:
        store: A store, or its path or URL.
        onto: The targets: the name of an array from `add_activations`, a stored layer such as `gpt2/resid/12`, or a
            column of numbers or of lists of numbers.
        out: A results folder to add to, which also gets the weights. Default: a temporary one.
        **settings: Any flag of `actstore regress`, such as `folds=5`, `covariates="length"` or `group_by="story"`.
    """
    return analyse_store(Regression, store, out, onto=onto, **settings)


@dataclass(frozen=True)
class _Folds:
    """Which of the examples train and test in each fit."""

    parts: np.ndarray  # each example's part, or -1 if it never trains
    training_sets: list[Parts]  # one for each fold, and under `--folds` one more with every part
    cells: Cells

    @classmethod
    def of(cls, design: Design, examples: np.ndarray) -> "_Folds":
        """Apply a design to those of its examples that have all their values."""
        data = design.data
        groups = (data.groups if data.group_by else data.text_strings)[examples]
        tested_in = np.full(len(examples), -1)
        for index, fold in enumerate(design.folds):
            (is_tested,) = fold.tests.values()
            if not is_tested[examples].any() or fold.train[examples].sum() < 2:
                raise ActstoreError(f"These {len(examples):,} examples leave too few to train and test on.")
            tested_in[is_tested[examples]] = index
        cells = Cells.of(tested_in, design.resampled[examples])

        parts = np.full(len(examples), -1)
        n_folds = len(design.folds)
        if n_folds == 1:
            trains = design.folds[0].train[examples]
            parts[trains] = draw_parts(groups[trains], INNER_FOLDS, design.seed)
            return cls(parts, [_parts_of(parts[trains])], cells)
        # The other folds are a fit's inner folds. If they are too few for that, each is divided further.
        parts_per_fold = math.ceil(_FEWEST_INNER_FOLDS / (n_folds - 1))
        for index in range(n_folds):
            in_fold = tested_in == index
            parts[in_fold] = parts.max() + 1 + draw_parts(groups[in_fold], parts_per_fold, design.seed)
        training_sets = [_parts_of(parts[tested_in != index]) for index in range(n_folds)]
        return cls(parts, [*training_sets, _parts_of(parts)], cells)

    @property
    def n_parts(self) -> int:
        return int(self.parts.max()) + 1

    @property
    def n_folds(self) -> int:
        return int(self.cells.fold.max()) + 1


@dataclass(frozen=True)
class _LayerRegression:
    """All that one result is computed from."""

    site: Site
    design: Design
    problem: RidgeProblem
    folds: _Folds
    covariate_names: list[str]


class Regression(Analysis[_LayerRegression]):
    """The analysis behind `regress`. A planned result is one layer's map onto all the targets, under one seed."""

    name = "regress"
    title = "Regression"
    table = "regression"
    detail_tables = ("regression_targets",)
    shared_tables = ("splits", "examples", "texts")
    settings_type: ClassVar[type[RegressionSettings]] = RegressionSettings
    settings: RegressionSettings

    def __init__(self, source: StoreSource, settings: RegressionSettings) -> None:
        self.sources = [source]
        self.settings = settings
        self._onto = Named.find(source, settings.onto)
        covariates = [Named.find(source, name) for name in settings.covariates]
        self._covariates = sorted({named.name: named for named in covariates}.values(), key=lambda named: named.name)
        if any(named.name == self._onto.name for named in self._covariates):
            raise ActstoreError(f"{self._onto.name} cannot be both the targets and a covariate.")

    def planned_results(self) -> list[PlannedResult[_LayerRegression]]:
        """Plan a result for each site, seed and layer."""
        (source,) = self.sources
        full_names = {"onto": self._onto.name, "covariates": [named.name for named in self._covariates] or None}
        key_maker = CacheKeyMaker(self.name, source, self.settings, full_names)
        return [result for site in self._choose_sites() for result in self._plan_site(site, key_maker)]

    def prepare(self, folder: ResultsFolder, planned: Sequence[PlannedResult[_LayerRegression]]) -> None:
        """Write the splits that the folder lacks."""
        results_by_design = {(result.run, result.subject.design): result for result in planned}
        for (run, design), result in results_by_design.items():
            key: dict[str, list] = {"run": [run], "task": [design.data.task.name], "seed": [design.seed]}
            if result.is_lost or not len(folder.read("splits", key, categorical=True)):
                validates = np.zeros((len(design.split), len(design.folds)), bool)
                record_design(folder, run, design, validates, with_examples=True)

    def jobs(self, missing: Sequence[PlannedResult[_LayerRegression]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        """Yield a job for each result. Its targets are solved in batches, which several workers may share."""
        spread = math.ceil(cluster.n_workers / len(missing))
        for result in missing:
            problem = result.subject.problem
            folds = result.subject.folds
            n_workers = min(spread, problem.targets.width // _FEWEST_TARGETS_FOR_A_WORKER)
            batches = problem.target_batches(folds.n_parts, len(folds.training_sets), n_workers)
            shares = [partial(_fit_and_score, problem, folds, targets, cluster.gpu) for targets in batches]
            memory = problem.gram_bytes(folds.n_parts) + BATCH_BYTES
            yield Job(_join_batches, shares, memory), partial(self._record, result)

    def saved_files(self, key: dict[str, Any]) -> list[Path]:
        return [regression_path(key)]

    @classmethod
    def verdicts(cls, rows: pd.DataFrame) -> Iterator[str]:
        """Give each site's highest mean R², with each layer at its first seed."""
        rows = rows.dropna(subset="r2").sort_values("seed", kind="stable")
        for series, all_seeds in rows.groupby(series_names(rows, ROW_SERIES), sort=False):
            site_rows = all_seeds.drop_duplicates("layer")
            best = site_rows.loc[site_rows["r2"].idxmax()]
            verdict = f"{series}, layer {best['layer']}: mean R² {with_interval(best, 'r2')}"
            verdict += f" over the {best['n_targets']:,} targets of {best['onto']}."
            if all_seeds["seed"].nunique() > 1:
                verdict += f" That is under seed {best['seed']}, whereas the figures average the seeds."
            if pd.notna(best["r2_gain"]):
                verdict += f" Its gain over the covariates is {with_interval(best, 'r2_gain')}."
            if len(site_rows) > 1:
                verdict += (
                    f" It is the best of {len(site_rows)} layers on the same test examples, so a little too high."
                )
            yield verdict

    @classmethod
    def caveats(cls, rows: pd.DataFrame, settings: Mapping[str, Any]) -> Iterator[str]:
        """Warn of texts that are in both train and test, and of targets that do not vary."""
        for what in ("texts", "groups"):
            n_leaked = rows[f"n_leaked_{what}"].fillna(0).max() if f"n_leaked_{what}" in rows else 0
            if n_leaked:
                yield f"Warning: {n_leaked:,} identical {what} are both trained on and in test."
        n_constant = rows["n_constant_targets"].max()
        if n_constant:
            yield f"{n_constant:,} targets do not vary over the test examples, and are left out of the means."

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot]:
        """Plot each mean score by layer with its interval, averaged over seeds, and the spread of R² over targets."""
        table = results.table(cls.table, run=run)
        table = table.assign(series=series_names(table, ROW_SERIES))
        styles = line_styles(table)
        metrics = _metrics_in(table)
        columns = [f"{metric}{suffix}" for metric in metrics for suffix in ("", "_low", "_high")]
        means = table.groupby(["series", *ROW_SERIES, "layer"], as_index=False, sort=False)[columns].mean()
        figure, axes_list = panels(len(metrics))
        for axes, metric in zip(axes_list, metrics, strict=True):
            label_layer_axes(axes, f"Mean {_TITLES[metric]}", _TITLES[metric])
            for series, rows in means.sort_values("layer", kind="stable").groupby("series", sort=False):
                axes.plot(rows["layer"], rows[metric], label=series, **styles[series])
                draw_band(axes, rows["layer"], rows[f"{metric}_low"], rows[f"{metric}_high"], styles[series]["color"])
        legend_below(figure)
        caption = "Scores on held-out examples, as means over the targets, with 95% intervals."
        yield Plot("regression", f"Regression onto {table['onto'].iloc[0]}", caption, figure, plotted(means, *columns))

        figure, (axes,) = panels(1)
        axes.set(xlabel="share of targets, best first", ylabel="R²")
        shares = np.linspace(0, 1, 101)
        numbers = []
        for series, rows in table.dropna(subset="r2").groupby("series", sort=False):
            best = rows.loc[rows["r2"].idxmax(), ["run", *ROW_SERIES, "seed", "layer"]]
            r2 = results.table("regression_targets", **best)["r2"].quantile(1 - shares).to_numpy()
            axes.plot(shares, r2, color=styles[series]["color"], label=f"{series}, layer {best['layer']}")
            numbers.append(pd.DataFrame({**best, "share": shares, "r2": r2}))
        legend_below(figure)
        if numbers:
            yield Plot("targets", "Targets at the best layer", "How R² is spread.", figure, pd.concat(numbers))

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        """List, for each site and seed, every layer's mean scores with their intervals."""
        for series, site_rows in rows.groupby(series_names(rows, (*ROW_SERIES, "seed")), sort=False):
            cells = cells_by_layer(site_rows, _metrics_in(rows))
            first = site_rows.iloc[0]
            caption = f"Means over {first['n_targets']:,} targets, on {first['n_test']:,} held-out examples."
            yield Listing(f"Regression from {series} onto {first['onto']}", caption, cells)

    def _choose_sites(self) -> list[Site]:
        """Return the sites to regress from. Unless models are named, those of the targets and covariates are not."""
        (source,) = self.sources
        selection = self.settings
        if not selection.model:
            used = {named.site.plan.label for named in (self._onto, *self._covariates) if named.site}
            others = [label for label in source.labels() if label not in used]
            selection = replace(selection, model=others or None)
        sites = choose_sites(source, selection)
        if any(site.each_head for site in sites):
            raise ActstoreError("regress takes heads side by side or their mean, not --heads each.")
        return sites

    def _plan_site(self, site: Site, key_maker: CacheKeyMaker) -> Iterator[PlannedResult[_LayerRegression]]:
        """Plan one site's results, on the examples that have its vectors, the targets and the covariates."""
        (source,) = self.sources
        settings = self.settings
        plan = site.plan
        data = RegressionData.read(
            source, plan, self._onto, self._covariates, settings.task, settings, settings.group_by
        )
        subset = data.sample.rows_in(source, plan, site.pool)
        examples = np.flatnonzero(subset.has_rows & data.targets.is_known & data.covariates.is_known)
        if len(examples) < len(subset):
            notify(
                f"{len(subset) - len(examples):,} of {len(subset):,} examples lack a token in {plan.label}, "
                "a target or a covariate, and are left out."
            )
        subset = subset.take(examples)
        targets = data.targets.take(examples)
        covariates = data.covariates.read(examples) if self._covariates else None
        task = data.task.name
        copies = [(source, plan)]
        targets_read = []
        if self._onto.site:
            targets_read.append(LayersRead(self._onto.site, [(source, self._onto.site.plan)], self._onto.site.layers))
        values_digest = digest_of([subset.digest(), data.digest], examples)

        for design in _draw_designs(source, data, settings):
            folds = _Folds.of(design, examples)
            rows_digest = digest_of([values_digest], folds.parts, folds.cells.of_example)
            row_digests = {f"{plan.label} {site.component} {task} {design.seed}": rows_digest}
            for features in site.features(copies, site.layers):
                problem = RidgeProblem(StoredVariable(features, subset), targets, covariates, settings.alpha)
                problem.gram_bytes(folds.n_parts)  # refuses too large a problem before anything is written
                places = [
                    {**place, "seed": design.seed, "layer": features.layer} for place in site.places(source, task)
                ]
                layers_read = [LayersRead(site, copies, [features.layer]), *targets_read]
                cache_key = key_maker.cache_key(layers_read, task, design.data.digest, row_digests)
                yield PlannedResult(
                    places, cache_key, _LayerRegression(site, design, problem, folds, data.covariate_names)
                )

    def _record(self, planned: PlannedResult[_LayerRegression], returned: tuple[TargetScores, RidgeMap]) -> Output:
        """Turn a job's scores and map into a row of `regression`, a row for each target, and the saved weights."""
        scores, ridge_map = returned
        subject = planned.subject
        folds = subject.folds
        key = {**planned.keys[0], "onto": self._onto.name}
        row = dict(key)
        by_target: dict[str, Any] = {"target": np.arange(len(ridge_map.alpha))}
        for metric, values in zip(METRICS, scores.by_target, strict=True):
            if metric == "r2_gain" and not self._covariates:
                row |= dict.fromkeys((metric, f"{metric}_low", f"{metric}_high"), np.nan)
                by_target[metric] = np.full(len(values), np.nan)
            else:
                row |= scores.mean(metric, folds.cells)
                by_target[metric] = values
        by_target["alpha"] = ridge_map.alpha
        leaks = find_leaks(subject.design, next(iter(subject.design.folds[0].tests)))
        training_sizes = [np.isin(folds.parts, train).sum() for train in folds.training_sets[: folds.n_folds]]
        row |= {
            "n_targets": len(ridge_map.alpha),
            "n_constant_targets": int(np.isnan(by_target["r2"]).sum()),
            "n_train": round(np.mean(training_sizes)),
            "n_test": int(np.count_nonzero(folds.cells.of_example >= 0)),
            **{f"n_leaked_{what}": leak.distinct for what, leak in leaks.items()},
            "extraction_where": subject.site.plan.recipe.where,
        }
        output = Output({self.table: [pd.DataFrame([row])], "regression_targets": [table_with_key(key, by_target)]})
        if self.settings.save_weights:
            description = {**key, "covariates": subject.covariate_names, **describe_model(subject.site, [key["layer"]])}
            output.files.append(SavedArrays(regression_path(key), vars(ridge_map), description))
        return output


def _draw_designs(source: StoreSource, data: RegressionData, settings: RegressionSettings) -> Iterator[Design]:
    """Split the examples under each seed, as a probe's would be if all had one label."""
    for_splits = settings.for_splits()
    no_labels = Labels("class", [""], np.zeros(len(data.targets), np.int32))
    grouping = grouping_column(data.sample, for_splits)
    task_data = TaskData(data.task, [data.sample], no_labels, None, grouping, data.examples_of)
    for seed in for_splits.seed_list:
        design = Design.of(task_data, Stores.of(source, for_splits), for_splits, seed)
        if design.folds[0].validation.any():
            notify("regress chooses its penalties within train, and does not use dev. --folds uses every example.")
        yield design


def _parts_of(parts: np.ndarray) -> Parts:
    return tuple(np.unique(parts).tolist())


def _fit_and_score(
    problem: RidgeProblem, folds: _Folds, targets: slice, gpu: int | None
) -> tuple[TargetScores, RidgeMap]:
    """Fit and score a batch of targets. The map is that of the last training set, which has every part."""
    alphas = problem.penalties(np.flatnonzero(folds.parts >= 0))
    narrowed, basis = problem.in_row_space()
    with array_backend(gpu) as backend:
        fits = fit_batch(backend, narrowed, targets, folds.parts, folds.training_sets, alphas)
        scores = score_targets(backend, narrowed, targets, fits[: folds.n_folds], folds.cells)
        return scores, fits[-1].as_map(backend, basis)


def _join_batches(*batches: tuple[TargetScores, RidgeMap]) -> tuple[TargetScores, RidgeMap]:
    scores, maps = zip(*batches, strict=True)
    return TargetScores.joined(scores), RidgeMap.joined(maps)


def _metrics_in(table: pd.DataFrame) -> list[str]:
    """List the metrics to show, which include the gain only if there were covariates."""
    return [metric for metric in METRICS if metric != "r2_gain" or table[metric].notna().any()]
