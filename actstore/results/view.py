"""Results as users read them."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from actstore.messages import ActstoreError, require_choice
from actstore.notebooks import as_html
from actstore.plotting import draw
from actstore.results.audit import audit, audit_lines
from actstore.results.differences import SavedPredictions, difference
from actstore.results.errors import ONE_OF_EACH, Errors
from actstore.results.folder import ResultsFolder, in_order, rows_with
from actstore.results.ledger import SLOT
from actstore.results.measures import TITLES
from actstore.results.naming import require_one
from actstore.results.summary import best_row, measure_of, model_correlations, with_comparisons
from actstore.results.tables import IDENTIFYING, OF_PROBES, PARQUET, SUPERSEDED, typed
from actstore.store.io.files import Location
from actstore.tasks.catalogue import plain_task_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CHOSEN_BY = sorted([*IDENTIFYING, "corpus_identity"])
_OF_SOME_PROBES = (
    *("converged", "n_steps", "n_trees", "max_depth", "n_dimensions", "description_length", "compression"),
    *(f"{name}_{end}" for name in ("balanced_accuracy", "macro_f1", "average_precision") for end in ("low", "high")),
)
_CHOOSE = "Choose one {name} among"
_COMPARISONS = ("seed_sd", "separability_gap", "delta")


class Results:
    """The tables of a results folder as DataFrames: all its rows, or those of the call that returned this."""

    def __init__(
        self,
        folder: ResultsFolder,
        only: Mapping[str, pd.DataFrame | None] | None = None,
        baselines: Collection[str] | None = None,
    ) -> None:
        """`only` has the runs to show, each with the places of its results, or None for all of them."""
        self._folder, self._only, self._baselines = folder, only, baselines

    def __repr__(self) -> str:
        return f"<actstore results in {self.path}>"

    def _repr_html_(self) -> str:
        tables = {entry.get("table", "scores") for entry in self.runs.values()}
        shown = {name: without_superseded(self.table(name)) for name in sorted(tables - {"scores"})}
        if "scores" in tables and len(summary := without_superseded(self.summary)):
            names = ["model", "component", "head", "task", "probe", "test", "best_layer", "tied_layers", "chosen_by"]
            shown = {"summary": summary[[*names, *summary["chosen_by"].unique(), "selectivity"]], **shown}
        return as_html(repr(self), shown, [line for _, line, _ in audit_lines(self.audit)])

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def runs(self) -> dict[str, Any]:
        """What each value of the `run` column stands for."""
        entries = self._folder.runs.entries()
        if self._only is None:
            return entries
        return {run: _narrowed(entries[run], places) for run, places in self._only.items()}

    @property
    def scores(self) -> pd.DataFrame:
        return self.table("scores")

    @property
    def summary(self) -> pd.DataFrame:
        return self.table("summary")

    @property
    def examples(self) -> pd.DataFrame:
        return self.table("examples")

    @property
    def predictions(self) -> pd.DataFrame:
        return self.table("predictions")

    @property
    def dimensionality(self) -> pd.DataFrame:
        return self.table("dimensionality")

    @property
    def similarity(self) -> pd.DataFrame:
        return self.table("similarity")

    @property
    def steering(self) -> pd.DataFrame:
        return self.table("steering")

    @property
    def correlations(self) -> pd.DataFrame:
        """Pearson's r between every two models' scores over tasks and relative depths."""
        return model_correlations(without_superseded(self.scores))

    @property
    def audit(self) -> pd.DataFrame:
        """A row for each check of each probe's best layer: whether it `passed`, or else the `finding` and `remedy`."""
        return audit(without_superseded(self.scores), self.table("baselines"), self.runs, self._folder.read)

    def difference(
        self, first: Mapping[str, Any], second: Mapping[str, Any], *, metric: str | None = None, **equal: Any
    ) -> pd.Series:
        """A paired test on the test examples that two results share: `difference`, `low`, `high` and `p`.

        Args:
            first: The columns of `scores` that name one, such as `{"layer": 3}`, or `{"baseline": "ngrams"}`.
                Without a layer, it is the best.
            second: The one whose score is subtracted.
            metric: Any that `choose_by` takes. Default: the one that the first was chosen by.
            **equal: Columns that both have, such as `task="upos"`.
        """
        saved, rows, sides = SavedPredictions(self._folder.read), [], []
        for side in (first, second):
            table = "baselines" if "baseline" in side else "scores"
            rows.append(self._one_result(table, {**equal, **side}))
            name = "predictions" if table == "scores" else "baseline_predictions"
            sides += [tested for _, tested in saved.tested(rows[-1], name)]
        if len(sides) < 2:
            raise ActstoreError("These predictions were not kept. For single heads, probe with --head-predictions.")
        metric = require_choice("metric", metric or measure_of(rows[0].iloc[0]), TITLES)
        if any(metric not in row or row[metric].isna().any() for row in rows):
            raise ActstoreError(f"These results do not both have {metric}. Name another metric, or one task.")
        return pd.Series(difference(sides[0], sides[1], metric)._asdict(), name=metric)

    def plot(self) -> list["Figure"]:
        """The report's own Matplotlib figures of these results. Each has its file's name as its label."""
        return draw(self if self._only is not None else current_results(self))

    def errors(self, task: str | None = None, **equal: Any) -> Errors:
        """The error analysis of one task and probe. Name any other column of `scores` that has several values."""
        scores = self.table("scores", **equal, **({"task": task} if task else {}))
        scores = scores if "run" in equal else without_superseded(scores)
        if not len(scores):
            raise ActstoreError(
                f"No scores match {task=} and {equal}. Tasks: {', '.join(self.scores['task'].unique())}."
            )
        require_one(scores, ONE_OF_EACH, self.runs, _CHOOSE)
        only = {name: scores[name].unique().tolist() for name in (*ONE_OF_EACH, "model", "layer")}
        predictions = rows_at(self._folder.read("predictions", only, categorical=True), scores)
        return Errors(scores, predictions, self._read("examples", only), lambda: self._folder.read("texts", only))

    def table(self, name: str, **equal: Any) -> pd.DataFrame:
        """Any table by its file's name, such as `table("predictions", task="upos", layer=6)`."""
        for column in equal:
            require_choice("column to choose rows by", column, _CHOSEN_BY)
        only = {column: [value] for column, value in equal.items()}
        if require_choice("table", name, self._folder.table_names()) == "summary":
            scores = self._read("scores", only)
            return self._folder.summarise(scores) if len(scores) else scores
        return self._read(name, only)

    def _one_result(self, table: str, equal: dict[str, Any]) -> pd.DataFrame:
        rows = self.table(table) if "run" in equal else without_superseded(self.table(table))
        if not len(rows):
            raise ActstoreError(
                f"These results have no {table}. Run `actstore probe{' --baselines' * (table != 'scores')}`."
            )
        for name, value in equal.items():
            if require_choice("column to choose rows by", name, IDENTIFYING) in rows:
                values = rows[name].astype(str)
                wanted = plain_task_name(value, set(values)) if name == "task" else str(value)
                rows = rows[values == require_choice(name, wanted, values.unique())]
        require_one(rows, ("task", "model", "component", "head", "probe", "seed", "test", "run"), self.runs, _CHOOSE)
        return rows if len(rows) == 1 else rows.loc[[best_row(rows).name]]

    def _read(self, name: str, only: dict[str, list]) -> pd.DataFrame:
        if not self._folder.exists:
            raise ActstoreError(f"There are no longer results in {self.path.absolute()}. Open them where they are now.")
        if self._only is None:
            return self._folder.read(name, only)
        if name in ("baselines", "baseline_predictions") and self._baselines is not None:
            only = only | {"baseline": [n for n in self._baselines if n in only.get("baseline", [n])] or [""]}
        runs = [run for run in self._only if run in only.get("run", [run])]
        # Scores are compared with one another before any is filtered out.
        table = self._folder.read(name, {**(only if name in PARQUET else {}), "run": runs or [""]})
        is_ours = np.ones(len(table), bool)
        for run in runs:
            if (places := self._only[run]) is not None and (in_run := (table["run"] == run).to_numpy(bool)).any():
                is_ours[in_run] = _is_at(table[in_run], places)
        table = table[is_ours].reset_index(drop=True)
        if not len(table):
            return table
        if name == "examples":
            return self._as_examples_of_this_call(table)
        if name == "scores":
            table = _as_scores_on_their_own(table)
        return table if name in PARQUET else rows_with(in_order(typed(table), runs), only)

    def _as_examples_of_this_call(self, examples: pd.DataFrame) -> pd.DataFrame:
        """Without the columns that only other tasks fill, and with the splits of this call's first seed."""
        examples = examples.dropna(axis=1, how="all")
        offsets = [name for name in ("start", "end", "start2", "end2") if name in examples]
        examples = examples.astype({name: np.int64 for name in offsets if examples[name].notna().all()})
        for run, places in (self._only or {}).items():
            for task, seed in {} if places is None else places.groupby("task")["seed"].first().items():
                rows = (examples["run"] == run) & (examples["task"] == task)
                if rows.any():
                    splits = self._folder.read("splits", {"run": [run], "task": [task], "seed": [seed]})
                    examples.loc[rows, "split"] = splits["split"].to_numpy()
        return examples


def current_results(results: Results) -> Results:
    """A folder's results without those that are superseded."""
    folder = results._folder
    only: dict[str, pd.DataFrame | None] = dict.fromkeys(folder.runs.entries())
    for name in folder.table_names():
        if name not in (*PARQUET, "summary", "mixing", *OF_PROBES):
            table = folder.read(name)
            for run in table.loc[table[SUPERSEDED].astype(bool), "run"].unique():
                kept = without_superseded(table[table["run"] == run])
                only[run] = kept[[column for column in SLOT if column in kept]]
    return Results(folder, {run: places for run, places in only.items() if places is None or len(places)})


def results_of_run(results: Results, run: str) -> Results:
    return Results(results._folder, {run: None if results._only is None else results._only[run]}, results._baselines)


def without_superseded(table: pd.DataFrame) -> pd.DataFrame:
    return table[~table[SUPERSEDED].astype(bool)]


def rows_at(table: pd.DataFrame, places: pd.DataFrame) -> pd.DataFrame:
    return table[_is_at(table, places)]


def _is_at(table: pd.DataFrame, places: pd.DataFrame) -> np.ndarray:
    """Which rows are at one of these places, by the columns that both have."""
    columns = [name for name in SLOT if name in places and name in table]
    places = places[columns].drop_duplicates()
    if "layer" in columns and (places["layer"].isna().any() or table["layer"].isna().any()):  # the unedited model's
        places, table = (rows.assign(layer=rows["layer"].fillna(-1).astype(int)) for rows in (places, table))
    is_at = np.ones(len(table), bool)
    for name in columns:
        is_at &= table[name].isin(places[name].unique()).to_numpy(bool)
    if columns and len(places) < places.nunique().astype(object).prod():  # not every combination is one
        is_at[is_at] = pd.MultiIndex.from_frame(table.loc[is_at, columns]).isin(pd.MultiIndex.from_frame(places))
    return is_at


def _as_scores_on_their_own(scores: pd.DataFrame) -> pd.DataFrame:
    """As a folder with nothing else in it would have them."""
    filled = [name for name in _OF_SOME_PROBES if name in scores and scores[name].notna().any()]
    usual = [name for name in scores if name not in (*_OF_SOME_PROBES, *_COMPARISONS, SUPERSEDED)]
    return with_comparisons(scores)[[*usual, *filled, *_COMPARISONS, SUPERSEDED]]


def _narrowed(entry: dict[str, Any], places: pd.DataFrame | None) -> dict[str, Any]:
    if places is None:
        return entry
    shown = {kind: set(places[column]) for kind, column in (("models", "model"), ("tasks", "task")) if column in places}
    return entry | {
        kind: {name: about for name, about in entry[kind].items() if name in names}
        for kind, names in shown.items()
        if kind in entry
    }


def open_results(folder: Location) -> Results:
    """Open a folder that probes or analyses were sent to."""
    opened = ResultsFolder(folder)
    if not opened.exists:
        raise ActstoreError(
            f"There are no results in {folder}. Run `actstore probe` or `actstore pca` with --out {folder}."
        )
    opened.runs.entries()
    opened.merge()
    return Results(opened)
