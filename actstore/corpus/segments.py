"""Reads a corpus of any size as segments: runs of whole texts that each fit in memory."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from actstore.corpus.formats.standoff import StandOff
from actstore.corpus.joining import Portion, Survey, join
from actstore.corpus.load import Data, combine_portions, first_of_each_split, read_portions, shaped
from actstore.corpus.replies import GetVocabulary
from actstore.corpus.settings import CorpusSettings
from actstore.corpus.tables import EDGES, Corpus, concatenate, stack_tables
from actstore.corpus.targets import TARGET_TABLES

SEGMENT_CHARACTERS = 3_000_000  # some half a million words
_READ_AS_A_WHOLE = {*TARGET_TABLES, EDGES}  # their rows are compared with all others


def read_segments(
    data: Data, settings: CorpusSettings, stored: Callable[[], Corpus | None], vocabulary: GetVocabulary | None = None
) -> Iterator[Corpus]:
    """All of it is read and checked before the first is given. Annotations without any text are of `stored`."""
    if isinstance(data, Corpus):
        yield from cut_into_segments([shaped(data, settings.context, settings.limit)])
        return
    with tempfile.TemporaryDirectory(prefix="actstore-corpus-") as folder:
        spool, stand_offs, survey = _Spool(Path(folder)), [], Survey()
        for content in read_portions(data, settings, settings.limit, vocabulary=vocabulary):
            if isinstance(content, StandOff):
                stand_offs.append(content)
            else:
                survey.add(content)
                spool.add(content)
        if stand_offs or settings.context != "text" or survey.span_names & _READ_AS_A_WHOLE or not spool.has_spilled:
            reading = combine_portions([*chain.from_iterable(spool), *stand_offs])
            corpora: Iterable[Corpus] = [
                shaped(reading.attach_stand_offs(reading.corpus or stored()), settings.context, settings.limit)
            ]
        elif settings.limit is not None:
            corpora = _first_texts(spool, survey, settings.limit)
        else:
            corpora = (join(portions, survey) for portions in spool)
        yield from cut_into_segments(corpora)


def cut_into_segments(corpora: Iterable[Corpus], sizes: Sequence[int] | None = None) -> Iterator[Corpus]:
    """The same texts, cut after each of `sizes` texts, or else where a segment is full."""
    waiting, wanted = [], list(sizes or ())

    def next_cut(ends: np.ndarray, first: int) -> int:
        if wanted:
            return first + wanted[0]
        return int(np.searchsorted(ends, ends[first] + SEGMENT_CHARACTERS))

    for corpus in corpora:
        waiting.append(corpus)
        ends = np.cumsum(np.concatenate([[0], *(part.texts["text"].str.len() for part in waiting)]))
        first, n_texts = 0, len(ends) - 1
        while (stop := next_cut(ends, first)) <= n_texts:
            waiting = [_together(waiting)]
            yield waiting[0].texts_between(first, stop)
            first, wanted = stop, wanted[1:]
        if first:
            waiting = [waiting[0].texts_between(first, n_texts)] if first < n_texts else []
    if waiting:
        yield _together(waiting)


def _together(corpora: Sequence[Corpus]) -> Corpus:
    return corpora[0] if len(corpora) == 1 else concatenate(corpora[0].name, corpora)


def _first_texts(spool: "_Spool", survey: Survey, limit: int) -> Iterator[Corpus]:
    splits = stack_tables([join(portions, survey).texts[["split"]] for portions in spool])["split"]
    keep = first_of_each_split(splits, limit)
    for portions in spool:
        here, keep = np.split(keep, [sum(len(portion.corpus.texts) for portion in portions)])
        if here.any():
            yield join(portions, survey).keep_texts(here)


class _Spool:
    """Lots of portions. All but the last wait on disk, since a column's type is known only once all are read."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._characters = folder, 0
        self._spilled: list[Path] = []
        self._last: list[Portion] = []

    @property
    def has_spilled(self) -> bool:
        return bool(self._spilled)

    def add(self, portion: Portion) -> None:
        if self._characters >= SEGMENT_CHARACTERS:
            self._spilled.append(self._folder / str(len(self._spilled)))
            self._spilled[-1].write_bytes(pickle.dumps(self._last))
            self._last, self._characters = [], 0
        self._last.append(portion)
        self._characters += portion.corpus.texts["text"].str.len().sum()

    def __iter__(self) -> Iterator[list[Portion]]:
        yield from (pickle.loads(path.read_bytes()) for path in self._spilled)
        yield self._last
