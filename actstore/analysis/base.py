"""The base class of every analysis, and the types through which an analysis talks to the driver.

An analysis plans the results of a call, and makes jobs for those that are missing. `driver.py` does the rest: it skips
what is already in the results folder, runs the jobs, and records their output.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job
from actstore.compute.placement import Placement
from actstore.corpus.tables import repeated
from actstore.figures.curves import names_in_papers
from actstore.figures.drawing import Plot
from actstore.figures.listing import Listing, number
from actstore.messages import notify
from actstore.query.sources.base import StoreSource
from actstore.results.folder import ResultsFolder
from actstore.results.ledger import slot_of
from actstore.results.questions import Question
from actstore.results.runs import RunSettings
from actstore.results.tables import IDENTIFYING
from actstore.results.view import Results

T = TypeVar("T")


@dataclass(frozen=True)
class CacheKey:
    """Everything that a result depends on, which decides its run and whether an earlier result can be reused.

    `CacheKeyMaker` makes these for results that are computed from a store.
    """

    settings: RunSettings
    inputs: dict[str, str]  # by name, a digest of each thing that it is computed from, such as a layer's values
    # Inputs that it does not use but that its run must agree with, such as the values of the model's other layers.
    other_inputs: dict[str, str] = field(default_factory=dict)
    models: dict[str, Any] = field(default_factory=dict)  # by label, what `runs.json` records of each model
    tasks: dict[str, str] = field(default_factory=dict)  # by name, a digest of each task's examples
    question: Question = field(default_factory=Question)


class ResultTables(NamedTuple):
    """The tables that a result has rows in."""

    main: str  # a result is done once it has rows here
    details: tuple[str, ...] = ()


@dataclass(eq=False)
class PlannedResult(Generic[T]):
    """One result that a call asks for, such as one probe at one layer. It is reused, or else computed, as a whole."""

    places: list[dict[str, Any]]  # the columns that identify its rows, except `run`: one dictionary for each view
    cache_key: CacheKey
    subject: T  # whatever the analysis needs to compute it
    library: str | None = "cupy"  # the library through which it can use a GPU, if any
    tables: ResultTables | None = None  # set only where they are not the analysis's own, as for a baseline
    runs_here: bool = False  # true if it is computed in this process, even where a Dask client is open
    run: str = ""  # set by the driver
    is_lost: bool = False  # set by the driver, if it was computed before and one of its tables has been deleted

    @property
    def slot(self) -> str:
        """Return the name that the ledger knows this result by within its run."""
        return slot_of(self.places[0], self.cache_key.settings.each_head)

    @property
    def keys(self) -> list[dict[str, Any]]:
        """Return, for each view, all the columns that identify its rows. The driver must have set `run`."""
        return [{"run": self.run, **place} for place in self.places]


class SavedArrays(NamedTuple):
    """Arrays to save in the results folder, such as a probe's weights, with the JSON that describes them."""

    path: Path  # within the results folder, without a suffix
    arrays: dict[str, np.ndarray]
    description: dict[str, Any]


@dataclass
class Output:
    """What a finished job adds to the results folder: rows for each table, by its name, and files."""

    tables: dict[str, list[pd.DataFrame]] = field(default_factory=lambda: defaultdict(list))
    files: list[SavedArrays] = field(default_factory=list)


# A job, which may run on a worker, and the function that turns its return value into output in the calling process.
JobAndRecorder = tuple[Job[Any], Callable[[Any], Output]]


class Analysis(ABC, Generic[T]):
    """One call of an analysis. `T` is the type of its planned results' `subject`."""

    name: ClassVar[str]  # its command
    title: ClassVar[str]  # its heading in the report
    table: ClassVar[str]  # its main table: a result is done once it has rows here
    detail_tables: ClassVar[tuple[str, ...]] = ()  # the other tables that a result has rows in
    further_tables: ClassVar[tuple[str, ...]] = ()  # the main tables of those results that set their own `tables`
    shared_tables: ClassVar[tuple[str, ...]] = ()  # the tables that `prepare` writes
    settings_type: ClassVar[type[Placement]]
    revision: ClassVar[int] = 1  # raise it when a change to the code gives other numbers for the same inputs
    has_cluster: ClassVar[bool] = False  # true if its jobs hand their work to a model that already has its own workers
    not_flags: ClassVar[tuple[str, ...]] = ()  # the settings that its command has no flag for

    settings: Placement
    sources: Sequence[StoreSource] = ()  # the stores that its jobs read
    baselines: Sequence[str] = ()  # the names of the baselines that this call asks for

    @abstractmethod
    def planned_results(self) -> list[PlannedResult[T]]:
        """Plan every result of this call, whether or not the results folder already has it."""

    @abstractmethod
    def jobs(self, missing: Sequence[PlannedResult[T]], cluster: Cluster) -> Iterator[JobAndRecorder]:
        """Yield the jobs that compute the missing results, each with the function that records what it returns."""

    @classmethod
    @abstractmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot | Listing]:
        """Yield one run's plots and tables for the report. With `in_full`, include those that are slow to draw."""

    @classmethod
    def verdicts(cls, rows: pd.DataFrame) -> Iterator[str]:
        """Yield what one run's rows of the main table show, in a few sentences that open the report."""
        return iter(())

    @classmethod
    def caveats(cls, rows: pd.DataFrame, settings: Mapping[str, Any]) -> Iterator[str]:
        """Yield whatever could mislead in one run's rows, for the terminal and the report. `settings` are the run's."""
        return iter(())

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        """Format one run's rows of the main table for the terminal and the report.

        By default, each model, component and task gets a table of all its numbers by layer.
        """
        numeric_columns = rows.select_dtypes("number").columns.difference(IDENTIFYING, sort=False)
        for (model, component, task), site_rows in rows.groupby(["model", "component", "task"], sort=False):
            label_columns = ["layer", "head"] if site_rows["head"].ne("").any() else ["layer"]
            numbers = site_rows[numeric_columns].map(lambda value: number(value, ".4g"))
            caption = f"{task} examples" if task else ""
            cells = site_rows[label_columns].assign(**names_in_papers(site_rows)).join(numbers)
            yield Listing(f"{cls.title} of {model} {component}", caption, cells)

    def prepare(self, folder: ResultsFolder, planned: Sequence[PlannedResult[T]]) -> None:
        """Write whatever the results share. The driver calls this once they have their runs, and before any job."""

    def saved_files(self, key: dict[str, Any]) -> list[Path]:
        """Return the paths, within the folder, of any arrays that are saved for the result with this key."""
        return []

    def confirms(self, folder: ResultsFolder, planned: PlannedResult[T], run: str) -> bool:
        """Tell whether this run's result can be shown to be the planned one, though its inputs were never recorded.

        The driver asks this only about the results of an earlier release.
        """
        return False

    def remark_on(self, results: Results) -> None:
        """Tell the user of anything in the finished results that could mislead."""
        caveats: list[str] = []
        for run, rows in results.table(self.table).groupby("run", sort=False):
            caveats += self.caveats(rows, results.runs[str(run)]["settings"])
        for caveat in dict.fromkeys(caveats):
            notify(caveat)


def table_with_key(key: dict[str, Any], columns: dict[str, Any]) -> pd.DataFrame:
    """Make a table of `columns`, and put the key's strings and integers before them, repeated in every row."""
    n_rows = len(next(iter(columns.values())))
    key_columns = {}
    for name, value in key.items():
        if isinstance(value, str):
            key_columns[name] = repeated(value, n_rows)
        else:
            key_columns[name] = pd.array([value], "Int64").repeat(n_rows)
    return pd.DataFrame({**key_columns, **columns})
