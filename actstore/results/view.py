"""Results as users read them."""

from pathlib import Path
from typing import Any

import pandas as pd

from actstore.messages import ActstoreError, require_choice
from actstore.results.errors import ONE_OF_EACH, Errors
from actstore.results.folder import ResultsFolder
from actstore.results.summary import model_correlations, summarise
from actstore.results.tables import TABLES, typed
from actstore.store.files import Location

_CHOSEN_BY = sorted({column for table in TABLES.values() for column in table.key})


class Results:
    """The tables of a results folder as DataFrames: all its rows, or those of the call that returned this."""

    def __init__(self, folder: ResultsFolder, only: dict[str, list] | None = None) -> None:
        self._folder, self._only = folder, only

    def __repr__(self) -> str:
        return f"<actstore results in {self.path}>"

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def runs(self) -> dict[str, Any]:
        """What each value of the `run` column stands for."""
        return {run: entry for run, entry in self._folder.runs().items() if not self._only or run in self._only["run"]}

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
        return model_correlations(self.scores)

    def errors(self, task: str | None = None, **equal: Any) -> Errors:
        """The error analysis of one task and probe. Name any other column of `scores` that has several values."""
        scores = self.table("scores", **equal, **({"task": task} if task else {}))
        if not len(scores):
            raise ActstoreError(
                f"No scores match {task=} and {equal}. Tasks: {', '.join(self.scores['task'].unique())}."
            )
        for name in ONE_OF_EACH:
            if scores[name].nunique() > 1:
                raise ActstoreError(f"Choose one {name} among: {', '.join(scores[name].astype(str).unique())}.")
        only = {name: scores[name].unique().tolist() for name in (*ONE_OF_EACH, "model", "layer")}
        predictions = self._folder.read("predictions", only, categorical=True)
        return Errors(
            scores, predictions, self._folder.read("examples", only), lambda: self._folder.read("texts", only)
        )

    def table(self, name: str, **equal: Any) -> pd.DataFrame:
        """Any table by its file's name, such as `table("predictions", task="upos", layer=6)`."""
        for column in equal:
            require_choice("column to choose rows by", column, _CHOSEN_BY)
        only = {**(self._only or {}), **{column: [value] for column, value in equal.items()}}
        if require_choice("table", name, TABLES) == "summary":
            scores = self._folder.read("scores", only)
            return typed(summarise(scores)) if len(scores) else pd.DataFrame(columns=TABLES[name].key)
        return self._folder.read(name, only)


def open_results(folder: Location) -> Results:
    """Open a folder that probes or analyses were sent to."""
    opened = ResultsFolder(folder)
    if not opened.exists:
        raise ActstoreError(
            f"There are no results in {folder}. Run `actstore probe` or `actstore pca` with --out {folder}."
        )
    opened.runs()
    opened.merge()
    return Results(opened)
