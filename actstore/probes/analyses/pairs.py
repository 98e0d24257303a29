"""Minimal pairs: how often a model gives the first text of a row a higher log-probability than the row's other texts.

It needs a store of `logprob` that was extracted from several text columns, as with `--text-column good,bad`. Each text
there records the row, the column and the addition that it came from. The text from a row's first column is called the
preferred one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from actstore.compute.jobs import Job
from actstore.corpus.tables import SOURCE_ADDITION, SOURCE_COLUMN, SOURCE_ROW, digest_of
from actstore.figures.drawing import Plot
from actstore.figures.listing import Listing, format_intervals, number, with_interval
from actstore.messages import ActstoreError
from actstore.probes.data.pieces import Population
from actstore.probes.data.sites import Site
from actstore.probes.fitting.bases.by_layer import LayerAnalysis, LayerRows
from actstore.probes.settings import RowSelection
from actstore.query.reading.features import LayerFeatures, Subset
from actstore.query.sources.base import StoreSource
from actstore.results.estimates import Estimate
from actstore.results.view import Results
from actstore.store.corpus.manifest import Needed

_FIXED_SETTINGS = {"component": "logprob", "pool": "sum", "task": SOURCE_COLUMN, "layers": None}


@dataclass(frozen=True, kw_only=True)
class PairSettings(RowSelection):
    """The settings of `actstore pairs`, which always selects each text's summed log-probability."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in _FIXED_SETTINGS.items():
            object.__setattr__(self, name, value)


class Pairs(LayerAnalysis):
    """The analysis behind `actstore pairs`. It gives one accuracy for each model."""

    name = "pairs"
    title = "Minimal pairs"
    table = "pairs"
    revision = 2
    settings_type: ClassVar[type[PairSettings]] = PairSettings
    not_flags = (*_FIXED_SETTINGS, "heads")

    def __init__(self, source: StoreSource, settings: RowSelection) -> None:
        super().__init__(source, settings)
        texts = source.corpus(Needed([SOURCE_ROW, SOURCE_COLUMN, SOURCE_ADDITION])).texts
        if SOURCE_COLUMN not in texts or SOURCE_ROW not in texts:
            raise ActstoreError(
                "This needs a store that was extracted with --text-column good,bad --components logprob."
            )
        self._texts = texts.assign(is_preferred=_mark_preferred(texts))

    def population(self, source: StoreSource, site: Site) -> Population:
        """Return the selected texts, with another digest wherever an earlier release's result must not be reused.

        Earlier releases preferred the column of the store's first text throughout, which is wrong for some stores.
        """
        population = super().population(source, site)
        headings = self._texts[SOURCE_COLUMN]
        preferred_by_earlier_releases = headings == headings.iloc[0]
        if self._texts["is_preferred"].equals(preferred_by_earlier_releases):
            return population
        return replace(population, rows_digest=digest_of([population.rows_digest], self._texts["is_preferred"]))

    def job(self, rows: LayerRows, gpu: int | None, spread: int) -> Job[Any]:
        """Make the job that compares all of one model's selected texts."""
        (pieces,) = rows.population.split_among_workers(1)
        (piece,) = pieces  # a task's examples are always one piece
        subset, example_numbers = piece.load()
        texts = self._texts.iloc[rows.population.places(example_numbers)["text"]]
        return Job(partial(_compare_texts, rows.features, subset, texts))

    @classmethod
    def verdicts(cls, rows: pd.DataFrame) -> Iterator[str]:
        for _, row in rows.iterrows():
            accuracy = with_interval(row, "accuracy")
            yield f"{row['model']} prefers {row['preferred']} with accuracy {accuracy}, over {row['n_pairs']:,} pairs."

    @classmethod
    def figures(cls, results: Results, run: str, in_full: bool) -> Iterator[Plot | Listing]:
        """Yield the table of accuracies, since there is nothing to plot."""
        return cls.listings(results.table(cls.table, run=run))

    @classmethod
    def listings(cls, rows: pd.DataFrame) -> Iterator[Listing]:
        """List each model's accuracy, with its interval."""
        cells = {
            "model": rows["model"],
            "pairs": rows["n_pairs"],
            "accuracy": rows["accuracy"].map(number),
            "95% interval": format_intervals(rows["accuracy_low"], rows["accuracy_high"]),
        }
        caption = f"How often {rows['preferred'].iloc[0]} has the highest summed log-probability. A tie is a miss."
        yield Listing("Minimal pairs", caption, pd.DataFrame(cells))


def _mark_preferred(texts: pd.DataFrame) -> pd.Series:
    """Mark the texts that came from the first of their row's columns.

    A copy of a store may lack some of a row's texts, and an append may have other headings. So each addition's first
    column is worked out: it comes before another column in some row, and after none. A heading that was first in an
    earlier addition stays first.
    """
    headings = texts[SOURCE_COLUMN].to_numpy(object)
    has_next_in_row = texts[SOURCE_ROW].eq(texts[SOURCE_ROW].shift(-1)).to_numpy()
    has_previous_in_row = texts[SOURCE_ROW].eq(texts[SOURCE_ROW].shift(1)).to_numpy()
    first_headings: list[str] = []
    is_preferred = np.zeros(len(texts), bool)
    for addition in texts.groupby(SOURCE_ADDITION).indices.values():  # the numbers of its texts
        present = set(headings[addition])
        candidates = [heading for heading in first_headings if heading in present]
        if not candidates:
            before_another = pd.unique(headings[addition[has_next_in_row[addition]]])
            after_another = set(headings[addition[has_previous_in_row[addition]]])
            candidates = [heading for heading in before_another if heading not in after_another]
            first_headings += candidates[:1]
        is_preferred[addition] = np.isin(headings[addition], candidates[:1])
    return pd.Series(is_preferred, texts.index)


def _compare_texts(features: LayerFeatures, subset: Subset, texts: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the one row of results: how often a preferred text outscores all the other texts of its row.

    `texts` has a row for each row of `subset`. Rows of the data that lack either kind of text are not counted.
    """
    texts = texts.assign(logprob=features.read(subset)[:, 0])
    preferred = texts[texts["is_preferred"]]
    best_of_others = texts[~texts["is_preferred"]].groupby(SOURCE_ROW)["logprob"].max()
    margins = (preferred.set_index(SOURCE_ROW)["logprob"] - best_of_others).dropna()
    headings = " or ".join(preferred[SOURCE_COLUMN].unique())
    if not len(margins):
        raise ActstoreError(
            f"No row has both its {headings or 'first text'} and another text among those that pass the filter."
        )
    wins = (margins > 0).to_numpy()
    low, high = Estimate.of_proportion(wins, np.ones(len(wins), bool), np.arange(len(wins))).interval()
    row = {
        "preferred": headings,
        "n_pairs": len(wins),
        "accuracy": wins.mean(),
        "accuracy_low": low,
        "accuracy_high": high,
    }
    return [row]
