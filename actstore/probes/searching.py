"""Turns what a user searches for (a saved probe, a token's neighbours or one dimension) into directions.

The search in `query` then scans a layer for the rows that score highest or lowest along them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from actstore.messages import ActstoreError, require_choice, without_notices
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.records import ProbeRecord
from actstore.probes.saved import SavedProbe, stored_model
from actstore.query.searching.search import Search, SearchOptions
from actstore.query.selecting.selection import choose_units
from actstore.query.selecting.where import parse_where
from actstore.query.sources.base import StoreSource


@dataclass(frozen=True)
class SearchQuery:
    """A prepared search, the directions to run it along, and what `finished` needs to present the hits."""

    search: Search
    directions: np.ndarray  # (queries, dim)
    names: list[str]  # of each direction
    offsets: np.ndarray | None = None  # a probe's bias, which is added to each direction's scores
    itself: int | None = None  # in a search for neighbours, the token whose neighbours they are

    @classmethod
    def dimension(cls, source: StoreSource, options: SearchOptions, dim: int) -> SearchQuery:
        """Search by the value of one dimension."""
        search = Search(source, options)
        width = search.features.vector_width
        if not 0 <= dim < width:
            raise ActstoreError(f"These rows have the dimensions 0 to {width - 1}, not {dim}.")
        return cls(search, np.eye(1, width, dim, np.float32), [f"dimension {dim}"])

    @classmethod
    def neighbours(cls, source: StoreSource, options: SearchOptions, token: int | str) -> SearchQuery:
        """Search for the rows that are most like one token's.

        `token` is a row number in the table of the searched unit, or a word or subword, for its first occurrence.
        """
        # One more hit is asked for, since the token finds itself.
        search = Search(source, replace(options, k=options.k + 1, side="top"))
        if not str(token).isdecimal():
            token = _first_occurrence(source, search, str(token))
        return cls(search, search.vector_of_item(int(token))[None], [f"{search.unit} {token}"], itself=int(token))

    @classmethod
    def probe(cls, source: StoreSource, options: SearchOptions, probe: SavedProbe, label: str | None) -> SearchQuery:
        """Search by a saved linear probe's score for `label`: by default its positive class, or else every label.

        The probe sets the model and the layer. It also sets the unit, pooling and filter, unless `options` has them.
        """
        record = probe.record
        weight, bias, labels = directions_of(probe, label)
        names = [f"{record.task} = {name}" for name in labels] if labels else [record.task]
        options = _options_for_probe(source, options, record)
        return cls(Search(source, options), weight, names, bias if options.by == "dot" else None)

    def finished(self, found: pd.DataFrame) -> pd.DataFrame:
        """Prepare the search's hits for the user: add any bias, drop the query's own token, and name the directions."""
        if self.offsets is not None:
            found = found.assign(score=found["score"] + self.offsets[found["query"]])
        if self.itself is not None:
            found = found[found["token"] != self.itself].head(self.search.options.k - 1)
        return found.assign(query=np.array(self.names)[found["query"]]).reset_index(drop=True)


def directions_of(probe: SavedProbe, label: str | None) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return a linear probe's weights, biases and labels: for `label`, or else its positive class, or else all."""
    record = probe.record
    record.require_one_vector()
    if not PROBES[record.probe].is_linear:
        raise ActstoreError(f"A search needs a linear probe, not {record.probe}. `actstore score` runs any.")
    weight = probe.arrays["weight"].astype(np.float64)
    bias = probe.arrays["bias"]
    labels = record.labels
    if label is None and record.kind == "class":
        label = record.positive
    if label is not None:
        index = labels.index(require_choice(f"label of {record.task}", label, labels))
        if record.kind == "class" and len(labels) == 2:
            # Take the margin over the other class, which is the score that `actstore score` gives.
            weight = weight - weight[::-1]
            bias = bias - bias[::-1]
        weight = weight[[index]]
        bias = bias[[index]]
        labels = [label]
    return weight, bias, labels


def _first_occurrence(source: StoreSource, search: Search, string: str) -> int:
    """Return the number of the first stored word or subword that is spelt so. A subword may have a space before it."""
    if search.unit == "text":
        raise ActstoreError(f"A text is chosen by its number, and not by {string!r}.")
    where = f"form == {string!r}" if search.unit == "word" else f"string in {(string, ' ' + string)!r}"
    with without_notices():
        occurrences = choose_units(source, search.plan, search.unit, search.pool, where).with_rows()
    if not len(occurrences):
        advice = "Check spelling and case."
        if search.unit == "subword":
            advice = "The tokenizer may cut it into several. Give one of those, or search with the unit word."
        raise ActstoreError(f"No {search.unit} is {string!r}. {advice}")
    return int(occurrences.items[0])


def _options_for_probe(source: StoreSource, options: SearchOptions, record: ProbeRecord) -> SearchOptions:
    """Point the options at the probe's layer, and select rows as the probe's own were wherever the user did not say."""
    # A span probe's example filters are about spans, while a search scans words or subwords.
    example_filters = [] if record.shape == "span" else record.example_filters
    probe_filter = parse_where(*example_filters, *record.token_filters)
    where = options.where
    if where is None and probe_filter:
        where = str(probe_filter)
    default_unit = record.unit or ("text" if record.shape == "text" else "word")
    return replace(
        options,
        model=stored_model(source, record).label,
        component=record.component,
        layer=record.layer,
        heads=record.head or None,
        unit=options.unit or default_unit,
        pool=options.pool or record.pool[0],
        where=where or None,  # an empty `--where` asks for no filter
    )
