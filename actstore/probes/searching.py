"""What to search a store for: a saved probe, the neighbours of a token, or one dimension."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from actstore.messages import ActstoreError, require_choice
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.saved import SavedProbe, stored_model
from actstore.query.searching.search import Search, SearchOptions
from actstore.query.selecting.selection import choose_units
from actstore.query.selecting.where import parse_where
from actstore.query.sources.base import StoreSource


@dataclass(frozen=True)
class SearchQuery:
    """Directions to search along, and how to read what is found."""

    search: Search
    directions: np.ndarray
    names: list[str]  # of each direction
    offsets: np.ndarray | None = None  # added to each direction's scores
    itself: int | None = None  # the token whose neighbours they are

    @classmethod
    def dimension(cls, source: StoreSource, question: SearchOptions, dim: int) -> SearchQuery:
        search = Search(source, question)
        if not 0 <= dim < (width := search.features.vector_width):
            raise ActstoreError(f"These rows have the dimensions 0 to {width - 1}, not {dim}.")
        return cls(search, np.eye(1, width, dim, np.float32), [f"dimension {dim}"])

    @classmethod
    def neighbours(cls, source: StoreSource, question: SearchOptions, token: int | str) -> SearchQuery:
        """`token` is a number in the unit's table, or a word, of which the first use is taken."""
        search = Search(source, replace(question, k=question.k + 1, side="top"))
        if not str(token).isdecimal():
            units = choose_units(source, search.plan, "word", search.pool, f"form == {token!r}").with_rows()
            if search.unit != "word" or not len(units):
                raise ActstoreError(f"No {search.unit} is {token!r}. Give the number that a search shows as its token.")
            token = units.items[0]
        return cls(search, search.vector_of_item(int(token))[None], [f"{search.unit} {token}"], itself=int(token))

    @classmethod
    def probe(cls, source: StoreSource, question: SearchOptions, probe: SavedProbe, label: str | None) -> SearchQuery:
        """Its own scores, on rows that are selected as its own were wherever the question leaves that open."""
        about = probe.record
        about.require_one_vector()
        if not PROBES[about.probe].is_linear:
            raise ActstoreError(f"A search needs a linear probe, not {about.probe}. `actstore score` runs any.")
        weight, bias, names = probe.arrays["weight"].astype(np.float64), probe.arrays["bias"], about.labels
        if label is None and about.kind == "class":
            label = about.positive
        if label is not None:
            index = names.index(require_choice(f"label of {about.task}", label, names))
            if about.kind == "class" and len(names) == 2:  # its lead over the other, as `score` gives it
                weight, bias = weight - weight[::-1], bias - bias[::-1]
            weight, bias, names = weight[[index]], bias[[index]], [label]
        filters = parse_where(*about.example_filters if about.shape != "span" else (), *about.token_filters)
        question = replace(
            question,
            model=stored_model(source, about).label,
            component=about.component,
            layer=about.layer,
            heads=about.head or None,
            unit=question.unit or about.unit or ("text" if about.shape == "text" else "word"),
            pool=question.pool or about.pool[0],
            where=(str(filters) if filters else None) if question.where is None else question.where or None,
        )
        named = [f"{about.task} = {name}" for name in names] or [about.task]
        return cls(Search(source, question), weight, named, bias if question.by == "dot" else None)

    def finished(self, found: pd.DataFrame) -> pd.DataFrame:
        if self.offsets is not None:
            found = found.assign(score=found["score"] + self.offsets[found["query"]])
        if self.itself is not None:
            found = found[found["token"] != self.itself].head(self.search.question.k - 1)
        return found.assign(query=np.array(self.names)[found["query"]]).reset_index(drop=True)
