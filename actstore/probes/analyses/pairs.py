"""Minimal pairs: how often a model gives the first text of a row a higher log-probability than the others."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from actstore.compute.jobs import Job
from actstore.corpus.tables import SOURCE_ADDITION, SOURCE_COLUMN, SOURCE_ROW, digest_of
from actstore.figures.drawing import Plot
from actstore.figures.listing import Listing, format_intervals, number
from actstore.messages import ActstoreError
from actstore.probes.data.pieces import Population
from actstore.probes.data.sites import Site
from actstore.probes.fitting.bases.by_layer import LayerAnalysis, LayerRows
from actstore.probes.settings import RowSelection
from actstore.query.reading.features import LayerFeatures, Subset
from actstore.query.sources.base import StoreSource
from actstore.results.bootstrap import Bootstrap
from actstore.results.view import Results
from actstore.store.corpus.manifest import Needed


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

    def __init__(self, source: StoreSource, settings: RowSelection) -> None:
        super().__init__(source, settings)
        self._texts = source.corpus(Needed([SOURCE_ROW, SOURCE_COLUMN, SOURCE_ADDITION])).texts
        if not {SOURCE_COLUMN, SOURCE_ROW} <= set(self._texts):
            raise ActstoreError(
                "This needs a store that was extracted with --text-column good,bad --components logprob."
            )
        self._texts = self._texts.assign(is_preferred=_are_preferred(self._texts))

    def population(self, source: StoreSource, site: Site) -> Population:
        population = super().population(source, site)
        headings = self._texts[SOURCE_COLUMN]
        if self._texts["is_preferred"].equals(headings == headings.iloc[0]):
            return population
        # Earlier releases always preferred the first text's column, so what they recorded for this store is wrong.
        return replace(population, rows_digest=digest_of([population.rows_digest], self._texts["is_preferred"]))

    def job(self, rows: LayerRows, gpu: int | None, spread: int) -> Job[Any]:
        ((piece,),) = rows.population.split_among_workers(1)
        subset, numbers = piece.load()
        texts = self._texts.iloc[rows.population.places(numbers)["text"]]
        return Job(partial(_compare, rows.features, subset, texts))

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot | Listing]:
        return cls.listings(results.table(cls.table, run=run))

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        cells = {
            "model": rows["model"],
            "pairs": rows["n_pairs"],
            "accuracy": rows["accuracy"].map(number),
            "95% interval": format_intervals(rows["accuracy_low"], rows["accuracy_high"]),
        }
        caption = f"How often {rows['preferred'].iloc[0]} has the highest summed log-probability. A tie is a miss."
        yield Listing("Minimal pairs", caption, pd.DataFrame(cells))


def _are_preferred(texts: pd.DataFrame) -> pd.Series:
    """Tell which texts came from the first of their row's columns.

    A copy may lack some of a row's texts, and an append may have other headings. So in each addition the first column
    is found as one that comes before another in some row, and after none. A heading that was first before stays so.
    """
    headings = texts[SOURCE_COLUMN].to_numpy(object)
    has_next = texts[SOURCE_ROW].eq(texts[SOURCE_ROW].shift(-1)).to_numpy()
    has_previous = texts[SOURCE_ROW].eq(texts[SOURCE_ROW].shift(1)).to_numpy()
    first_headings: list[str] = []
    are_preferred = np.zeros(len(texts), bool)
    for rows in texts.groupby(SOURCE_ADDITION).indices.values():
        present = set(headings[rows])
        following = set(headings[rows[has_previous[rows]]])
        leading = [heading for heading in pd.unique(headings[rows[has_next[rows]]]) if heading not in following]
        chosen = [heading for heading in first_headings if heading in present][:1] or leading[:1]
        first_headings += [heading for heading in chosen if heading not in first_headings]
        are_preferred[rows] = np.isin(headings[rows], chosen)
    return pd.Series(are_preferred, texts.index)


def _compare(features: LayerFeatures, subset: Subset, texts: pd.DataFrame) -> list[dict[str, Any]]:
    texts = texts.assign(logprob=features.read(subset)[:, 0])
    preferred = texts[texts["is_preferred"]]
    best_of_others = texts[~texts["is_preferred"]].groupby(SOURCE_ROW)["logprob"].max()
    leads = (preferred.set_index(SOURCE_ROW)["logprob"] - best_of_others).dropna()
    headings = " or ".join(preferred[SOURCE_COLUMN].unique())
    if not len(leads):
        raise ActstoreError(
            f"No row has both its {headings or 'first text'} and another text among those that pass the filter."
        )
    wins = (leads > 0).to_numpy(float)
    low, high = Bootstrap(np.arange(len(wins)), 0).mean_interval(wins)
    row = {"preferred": headings, "n_pairs": len(wins), "accuracy": wins.mean()}
    return [{**row, "accuracy_low": low, "accuracy_high": high}]
