"""Minimal pairs: how often a model gives the first text of a row a higher log-probability than the others."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from actstore.compute.jobs import Job
from actstore.corpus.tables import SOURCE_COLUMN, SOURCE_ROW
from actstore.figures.drawing import Plot
from actstore.figures.listing import Listing, intervals, number
from actstore.messages import ActstoreError
from actstore.probes.fitting.by_layer import LayerAnalysis, LayerRows
from actstore.probes.settings import RowSelection
from actstore.query.features import LayerFeatures, Subset
from actstore.query.source import Source
from actstore.results.bootstrap import Bootstrap
from actstore.results.view import Results


@dataclass(frozen=True, kw_only=True)
class PairSettings(RowSelection):
    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in {"component": "logprob", "pool": "sum", "task": SOURCE_COLUMN, "layers": None}.items():
            object.__setattr__(self, name, value)


class Pairs(LayerAnalysis):
    name, title, table = "pairs", "Minimal pairs", "pairs"
    settings_type: ClassVar[type[PairSettings]] = PairSettings
    not_flags = ("component", "pool", "task", "layers", "heads")

    def __init__(self, source: Source, settings: RowSelection) -> None:
        super().__init__(source, settings)
        self._texts = source.corpus().texts
        if not {SOURCE_COLUMN, SOURCE_ROW} <= set(self._texts):
            raise ActstoreError(
                "This needs a store that was extracted with --text-column good,bad --components logprob."
            )

    def job(self, rows: LayerRows, gpu: int | None, spread: int) -> Job[Any]:
        ((piece,),) = rows.population.shared_out(1)
        subset, numbers = piece.load()
        texts = self._texts.iloc[rows.population.places(numbers)["text"]][[SOURCE_ROW, SOURCE_COLUMN]]
        return Job(partial(_compare, rows.features, subset, texts, self._texts[SOURCE_COLUMN].iloc[0]))

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot | Listing]:
        return cls.listings(results.table(cls.table, run=run))

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        cells = {
            "model": rows["model"],
            "pairs": rows["n_pairs"],
            "accuracy": rows["accuracy"].map(number),
            "95% interval": intervals(rows["accuracy_low"], rows["accuracy_high"]),
        }
        caption = f"How often {rows['preferred'].iloc[0]} has the highest summed log-probability. A tie is a miss."
        yield Listing("Minimal pairs", caption, pd.DataFrame(cells))


def _compare(features: LayerFeatures, subset: Subset, texts: pd.DataFrame, first: str) -> list[dict[str, Any]]:
    logprobs = texts.assign(logprob=features.read(subset)[:, 0]).pivot(
        index=SOURCE_ROW, columns=SOURCE_COLUMN, values="logprob"
    )
    leads = (logprobs.get(first, np.nan) - logprobs.drop(columns=first, errors="ignore").max(axis=1)).dropna()
    if not len(leads):
        raise ActstoreError(f"No row has both its {first} and another text among those that pass the filter.")
    wins = (leads > 0).to_numpy(float)
    low, high = Bootstrap(np.arange(len(wins)), 0).mean_interval(wins)
    return [
        {"preferred": first, "n_pairs": len(wins), "accuracy": wins.mean(), "accuracy_low": low, "accuracy_high": high}
    ]
