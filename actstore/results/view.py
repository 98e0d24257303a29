"""`Results`, through which users read a results folder, or just the part of it that one call returned.

A call's part is given by its runs, each with a table of `places`. A place is the values that identify one result in a
run, such as its model, component, task, probe, seed and layer.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from actstore.messages import ActstoreError, require_choice
from actstore.notebooks import as_html
from actstore.plotting import draw
from actstore.results.audit import audit, audit_lines
from actstore.results.differences import SavedPredictions, paired_difference
from actstore.results.errors import ONE_OF_EACH, Errors
from actstore.results.folder import ResultsFolder, filter_rows, sort_rows
from actstore.results.ledger import SLOT
from actstore.results.measures import TITLES
from actstore.results.naming import require_one
from actstore.results.summary import best_row, measure_of, model_correlations, with_comparisons
from actstore.results.tables import IDENTIFYING, OPTIONAL_PROBE_TABLES, PARQUET, SUPERSEDED, with_standard_dtypes
from actstore.store.io.files import Location
from actstore.tasks.catalogue import plain_task_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FILTER_COLUMNS = sorted([*IDENTIFYING, "corpus_identity"])
# The columns of scores that only some probes or settings fill.
_OPTIONAL_SCORE_COLUMNS = (
    *("converged", "n_steps", "n_trees", "max_depth", "n_dimensions", "description_length", "compression"),
    *("balanced_accuracy_low", "balanced_accuracy_high", "macro_f1_low", "macro_f1_high"),
    *("average_precision_low", "average_precision_high"),
)
_COMPARISON_COLUMNS = ("seed_sd", "separability_gap", "delta")  # those that `with_comparisons` adds
_CHOOSE_ONE = "Choose one {name} among"
_MATCH_NOTHING = [""]  # as the values to keep in a column, since Parquet's filters take no empty list


class Results:
    """The tables of a results folder, as DataFrames.

    One from `open_results` has all the folder's rows. One that an analysis returns has only that call's rows.
    """

    def __init__(
        self,
        folder: ResultsFolder,
        only: Mapping[str, pd.DataFrame | None] | None = None,
        baselines: Collection[str] | None = None,
    ) -> None:
        """Show a folder or, with `only`, a part of it.

        `only` maps each run to show to the places of its results, or to None for all of them. `baselines` then names
        the baselines to show.
        """
        self._folder = folder
        self._places_by_run = only
        self._baselines = baselines

    def __repr__(self) -> str:
        return f"<actstore results in {self.path}>"

    def _repr_html_(self) -> str:
        """Show a notebook the current rows of each analysis, with the summary and the audit in place of the scores."""
        names = {entry.get("table", "scores") for entry in self.runs.values()}
        tables = {}
        if "scores" in names:
            summary = without_superseded(self.summary)
            if len(summary):
                columns = ["model", "component", "head", "task", "probe", "test", "best_layer", "tied_layers"]
                columns += ["chosen_by", *summary["chosen_by"].unique(), "selectivity"]
                tables["summary"] = summary[columns]
        for name in sorted(names - {"scores"}):
            tables[name] = without_superseded(self.table(name))
        return as_html(repr(self), tables, [line for line, _ in audit_lines(self.audit)])

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def runs(self) -> dict[str, Any]:
        """Return what each value of the `run` column stands for: its analysis, corpus, settings, models and tasks."""
        entries = self._folder.runs.entries()
        if self._places_by_run is None:
            return entries
        return {run: _narrow_entry(entries[run], places) for run, places in self._places_by_run.items()}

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
        """Return Pearson's r between every two models' scores, over tasks and relative depths."""
        return model_correlations(without_superseded(self.scores))

    @property
    def audit(self) -> pd.DataFrame:
        """Return each check of each probe's best layer: whether it `passed`, or else the `finding` and `remedy`."""
        return audit(without_superseded(self.scores), self.table("baselines"), self.runs, self._folder.read)

    def difference(
        self, first: Mapping[str, Any], second: Mapping[str, Any], *, metric: str | None = None, **equal: Any
    ) -> pd.Series:
        """Run a paired test on the test examples that two results share. Return `difference`, `low`, `high` and `p`.

        Args:
            first: The values in `scores` that name one result, such as `{"layer": 3}` or `{"baseline": "ngrams"}`.
                Without a layer, the best layer is used.
            second: The result whose score is subtracted, named in the same way.
            metric: Any metric that `choose_by` takes. Default: the one that the first result was chosen by.
            **equal: Values that both results have, such as `task="upos"`.
        """
        saved = SavedPredictions(self._folder.read)
        rows = []
        predictions = []
        for selection in (first, second):
            is_baseline = "baseline" in selection
            row = self._find_one_result("baselines" if is_baseline else "scores", {**equal, **selection})
            rows.append(row)
            for _, loaded in saved.load(row, "baseline_predictions" if is_baseline else "predictions"):
                predictions.append(loaded)
        if len(predictions) < 2:
            raise ActstoreError("These predictions were not kept. For single heads, probe with --head-predictions.")
        metric = require_choice("metric", metric or measure_of(rows[0].iloc[0]), TITLES)
        if any(metric not in row or row[metric].isna().any() for row in rows):
            raise ActstoreError(f"These results do not both have {metric}. Name another metric, or one task.")
        difference = paired_difference(predictions[0], predictions[1], metric)
        return pd.Series(difference._asdict(), name=metric)

    def plot(self) -> list["Figure"]:
        """Draw the report's figures of these results with Matplotlib. Each figure's label is the name of its file."""
        return draw(self if self._places_by_run is not None else current_results(self))

    def errors(self, task: str | None = None, **equal: Any) -> Errors:
        """Return the error analysis of one task and probe, for all its models and layers.

        Give a value for any other column of `scores` that has several, as in `errors("upos", probe="ridge")`.
        """
        selection = {**equal, "task": task} if task else equal
        scores = self.table("scores", **selection)
        if "run" not in equal:
            scores = without_superseded(scores)
        if not len(scores):
            tasks = ", ".join(self.scores["task"].unique())
            raise ActstoreError(f"No scores match {task=} and {equal}. Tasks: {tasks}.")
        require_one(scores, ONE_OF_EACH, self.runs, _CHOOSE_ONE)
        only = {name: scores[name].unique().tolist() for name in (*ONE_OF_EACH, "model", "layer")}
        predictions = rows_at(self._folder.read("predictions", only, categorical=True), scores)
        return Errors(scores, predictions, self._read("examples", only), lambda: self._folder.read("texts", only))

    def table(self, name: str, **equal: Any) -> pd.DataFrame:
        """Return any table by its file's name, or some of its rows, as in `table("predictions", layer=6)`."""
        for column in equal:
            require_choice("column to choose rows by", column, _FILTER_COLUMNS)
        require_choice("table", name, self._folder.table_names())
        only = {column: [value] for column, value in equal.items()}
        if name == "summary":  # computed anew, so that it is of just the chosen scores
            scores = self._read("scores", only)
            return self._folder.summarise(scores) if len(scores) else scores
        return self._read(name, only)

    def _find_one_result(self, table: str, equal: dict[str, Any]) -> pd.DataFrame:
        """Return, as a table of one row, the scores or baseline with these values. Of several layers, take the best."""
        rows = self.table(table)
        if "run" not in equal:
            rows = without_superseded(rows)
        if not len(rows):
            command = "actstore probe" if table == "scores" else "actstore probe --baselines"
            raise ActstoreError(f"These results have no {table}. Run `{command}`.")
        for name, value in equal.items():
            require_choice("column to choose rows by", name, IDENTIFYING)
            if name not in rows:  # a baseline has no model, for example
                continue
            values = rows[name].astype(str)
            chosen = plain_task_name(value, set(values)) if name == "task" else str(value)
            require_choice(name, chosen, values.unique())
            rows = rows[values == chosen]
        columns = ("task", "model", "component", "head", "probe", "seed", "test", "run")
        require_one(rows, columns, self.runs, _CHOOSE_ONE)
        return rows if len(rows) == 1 else rows.loc[[best_row(rows).name]]

    def _read(self, name: str, only: dict[str, list]) -> pd.DataFrame:
        """Read these results' rows of a table. `only` maps columns to the values to keep.

        One call's rows are made to look as they would in a folder that held nothing else.
        """
        if not self._folder.exists:
            raise ActstoreError(f"There are no longer results in {self.path.absolute()}. Open them where they are now.")
        if self._places_by_run is None:
            return self._folder.read(name, only)
        if name in ("baselines", "baseline_predictions") and self._baselines is not None:
            baselines = _allowed(self._baselines, only.get("baseline"))
            only = only | {"baseline": baselines or _MATCH_NOTHING}
        runs = _allowed(self._places_by_run, only.get("run"))

        # A CSV table is filtered at the end, because scores are compared with one another before any is left out.
        early_filter = only if name in PARQUET else {}
        table = self._folder.read(name, {**early_filter, "run": runs or _MATCH_NOTHING})
        table = _keep_places(table, {run: self._places_by_run[run] for run in runs})
        if not len(table):
            return table
        if name == "examples":
            return self._as_examples_of_this_call(table)
        if name in PARQUET:
            return table
        if name == "scores":
            table = _as_scores_of_this_call(table)
        return filter_rows(sort_rows(with_standard_dtypes(table), runs), only)

    def _as_examples_of_this_call(self, examples: pd.DataFrame) -> pd.DataFrame:
        """Drop the columns that only other tasks fill, and set `split` from this call's first seed."""
        examples = examples.dropna(axis=1, how="all")
        offsets = [name for name in ("start", "end", "start2", "end2") if name in examples]
        examples = examples.astype({name: np.int64 for name in offsets if examples[name].notna().all()})
        for run, places in (self._places_by_run or {}).items():
            if places is None:
                continue
            first_seeds = places.groupby("task")["seed"].first()
            for task, seed in first_seeds.items():
                in_task = (examples["run"] == run) & (examples["task"] == task)
                if in_task.any():
                    splits = self._folder.read("splits", {"run": [run], "task": [task], "seed": [seed]})
                    examples.loc[in_task, "split"] = splits["split"].to_numpy()
        return examples


def open_results(folder: Location) -> Results:
    """Open a results folder that probes or other analyses have written to."""
    opened = ResultsFolder(folder)
    if not opened.exists:
        raise ActstoreError(
            f"There are no results in {folder}. Run `actstore probe` or `actstore pca` with --out {folder}."
        )
    opened.runs.entries()  # refuses a damaged or newer folder before anything is written to it
    opened.merge()
    return Results(opened)


def current_results(results: Results) -> Results:
    """Return all the results in the same folder that are not superseded."""
    folder = results._folder
    not_main_tables = (*PARQUET, "summary", "mixing", *OPTIONAL_PROBE_TABLES)
    only: dict[str, pd.DataFrame | None] = dict.fromkeys(folder.runs.entries())
    for name in folder.table_names():
        if name in not_main_tables:
            continue
        table = folder.read(name)
        runs_with_superseded_rows = table.loc[table[SUPERSEDED].astype(bool), "run"].unique()
        for run in runs_with_superseded_rows:
            current = without_superseded(table[table["run"] == run])
            only[run] = current[[column for column in SLOT if column in current]]
    return Results(folder, {run: places for run, places in only.items() if places is None or len(places)})


def results_of_run(results: Results, run: str) -> Results:
    """Narrow some results to those of one run."""
    places = None if results._places_by_run is None else results._places_by_run[run]
    return Results(results._folder, {run: places}, results._baselines)


def without_superseded(table: pd.DataFrame) -> pd.DataFrame:
    return table[~table[SUPERSEDED].astype(bool)]


def rows_at(table: pd.DataFrame, places: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of a table that belong to the results at these places."""
    return table[_is_at(table, places)]


def _keep_places(table: pd.DataFrame, places_by_run: Mapping[str, pd.DataFrame | None]) -> pd.DataFrame:
    """Drop the rows of each run that are at none of its places. A run whose places are None keeps all its rows."""
    keep = np.ones(len(table), bool)
    for run, places in places_by_run.items():
        if places is None:
            continue
        in_run = (table["run"] == run).to_numpy(bool)
        if in_run.any():
            keep[in_run] = _is_at(table[in_run], places)
    return table[keep].reset_index(drop=True)


def _is_at(table: pd.DataFrame, places: pd.DataFrame) -> np.ndarray:
    """Mark the rows of a table that match some row of `places`, in all the `SLOT` columns that both tables have."""
    columns = [name for name in SLOT if name in places and name in table]
    places = places[columns].drop_duplicates()
    if "layer" in columns and (places["layer"].isna().any() or table["layer"].isna().any()):
        # The unedited model of an intervention has no layer, and missing values would not match each other.
        places = places.assign(layer=places["layer"].fillna(-1).astype(int))
        table = table.assign(layer=table["layer"].fillna(-1).astype(int))

    # Matching each column alone is quick, and is enough if the places are every combination of their values.
    is_at = np.ones(len(table), bool)
    for name in columns:
        is_at &= table[name].isin(places[name].unique()).to_numpy(bool)
    if columns and len(places) < places.nunique().astype(object).prod():
        candidates = pd.MultiIndex.from_frame(table.loc[is_at, columns])
        is_at[is_at] = candidates.isin(pd.MultiIndex.from_frame(places))
    return is_at


def _allowed(names: Collection[str], allowed: list | None) -> list[str]:
    """Return the names that are also in `allowed`, or all of them if that is None."""
    return [name for name in names if allowed is None or name in allowed]


def _as_scores_of_this_call(scores: pd.DataFrame) -> pd.DataFrame:
    """Compute the comparison columns among just these scores, and drop the columns that only other calls fill."""
    filled = [name for name in _OPTIONAL_SCORE_COLUMNS if name in scores and scores[name].notna().any()]
    usual = [name for name in scores if name not in (*_OPTIONAL_SCORE_COLUMNS, *_COMPARISON_COLUMNS, SUPERSEDED)]
    return with_comparisons(scores)[[*usual, *filled, *_COMPARISON_COLUMNS, SUPERSEDED]]


def _narrow_entry(entry: dict[str, Any], places: pd.DataFrame | None) -> dict[str, Any]:
    """Return a run's entry in `runs.json` with only the models and tasks that occur in `places`."""
    if places is None:
        return entry
    narrowed = dict(entry)
    for field, column in (("models", "model"), ("tasks", "task")):
        if field in entry and column in places:
            names = set(places[column])
            narrowed[field] = {name: record for name, record in entry[field].items() if name in names}
    return narrowed
