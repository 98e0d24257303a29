"""What an analysis declares. The driver does the rest: it skips what is done, runs the jobs, and records them."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job
from actstore.compute.placement import Placement
from actstore.corpus.tables import repeated
from actstore.figures.drawing import Plot
from actstore.figures.listing import Listing, number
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
    """What a result rests on. `CacheKeyMaker` makes these for anything that is read from a store."""

    settings: RunSettings
    inputs: dict[str, str]  # by name, a digest of all else that it depends on
    other_inputs: dict[str, str] = field(default_factory=dict)  # inputs of its neighbours in the run
    models: dict[str, Any] = field(default_factory=dict)  # as `runs.json` shows them
    tasks: dict[str, str] = field(default_factory=dict)
    question: Question = field(default_factory=Question)


class ResultTables(NamedTuple):
    """The tables that a result has rows in."""

    main: str  # a result is done once it has rows here
    details: tuple[str, ...] = ()


@dataclass(eq=False)
class PlannedResult(Generic[T]):
    """One result: what is skipped, or else computed, as a whole."""

    places: list[dict[str, Any]]  # the columns that identify its rows, for each view, less `run`
    grounds: CacheKey
    subject: T  # whatever the analysis needs to compute it
    library: str | None = "cupy"  # what it uses a GPU through
    tables: ResultTables | None = None  # where they are not the analysis's own, as for a baseline
    runs_here: bool = False  # never on workers, even where a Dask client is open
    run: str = ""  # set by the driver
    is_lost: bool = False  # set by the driver, where one of its tables was deleted

    @property
    def slot(self) -> str:
        return slot_of(self.places[0], self.grounds.settings.each_head)

    @property
    def keys(self) -> list[dict[str, Any]]:
        return [{"run": self.run, **place} for place in self.places]


class SavedArrays(NamedTuple):
    path: Path  # within the results folder, without a suffix
    arrays: dict[str, np.ndarray]
    description: dict[str, Any]


@dataclass
class Output:
    """What a finished job adds to the results folder."""

    tables: dict[str, list[pd.DataFrame]] = field(default_factory=lambda: defaultdict(list))
    files: list[SavedArrays] = field(default_factory=list)


JobAndRecorder = tuple[Job[Any], Callable[[Any], Output]]  # a job, and what turns its result into rows


class Analysis(ABC, Generic[T]):
    name: ClassVar[str]
    title: ClassVar[str]
    table: ClassVar[str]  # a result is done once it has rows here
    detail_tables: ClassVar[tuple[str, ...]] = ()
    further_tables: ClassVar[tuple[str, ...]] = ()  # the main tables of results that name their own
    shared_tables: ClassVar[tuple[str, ...]] = ()  # those that `prepare` writes
    settings_type: ClassVar[type[Placement]]
    revision: ClassVar[int] = 1  # raise it when the same inputs come to give other numbers
    has_cluster: ClassVar[bool] = False  # its jobs hand their work to a model that is already loaded somewhere
    not_flags: ClassVar[tuple[str, ...]] = ()  # settings that its command leaves out

    settings: Placement
    sources: Sequence[StoreSource] = ()  # the stores that its jobs read
    baselines: Sequence[str] = ()  # those that this call asks for

    @abstractmethod
    def wanted(self) -> list[PlannedResult[T]]: ...

    @abstractmethod
    def jobs(self, missing: Sequence[PlannedResult[T]], cluster: Cluster) -> Iterator[JobAndRecorder]: ...

    @classmethod
    @abstractmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot | Listing]:
        """Of one run, for the report."""

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        """Every number of one run, for the terminal and the report."""
        measures = rows.select_dtypes("number").columns.difference(IDENTIFYING, sort=False)
        for (model, component, task), of_site in rows.groupby(["model", "component", "task"], sort=False):
            places = of_site[["layer", "head"] if of_site["head"].ne("").any() else ["layer"]]
            cells = places.join(of_site[measures].map(lambda value: number(value, ".4g")))
            yield Listing(f"{cls.title} of {model} {component}", f"{task} examples" if task else "", cells)

    def prepare(self, folder: ResultsFolder, wanted: Sequence[PlannedResult[T]]) -> None:
        """Record what its results share, once they have their runs."""

    def saved_files(self, key: dict[str, Any]) -> list[Path]:
        """Where the arrays of the result with this key are within the folder, if it has any."""
        return []

    def confirms(self, folder: ResultsFolder, wanted: PlannedResult[T], run: str) -> bool:
        """Tell whether an earlier release's result, which has no key on record, can be shown to be this one."""
        return False

    def remark_on(self, results: Results) -> None:
        """Tell the user of anything in the results that could mislead."""


def table_with_key(key: dict[str, Any], columns: dict[str, Any]) -> pd.DataFrame:
    """A table whose every row starts with the same key."""
    count = len(next(iter(columns.values())))
    constants = {
        name: repeated(value, count) if isinstance(value, str) else pd.array([value], "Int64").repeat(count)
        for name, value in key.items()
    }
    return pd.DataFrame({**constants, **columns})
