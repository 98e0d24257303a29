"""Reads a corpus of any size as segments: runs of whole texts that each fit in memory. Extraction reads this way."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from actstore.corpus.formats.standoff import StandOff
from actstore.corpus.joining import DataSummary, Portion, join
from actstore.corpus.load import Data, apply_context_and_limit, combine_portions, first_of_each_split, read_portions
from actstore.corpus.replies import GetVocabulary
from actstore.corpus.settings import CorpusSettings
from actstore.corpus.tables import EDGES, Corpus, concatenate, stack_tables
from actstore.corpus.targets import TARGET_TABLES

SEGMENT_CHARACTERS = 3_000_000  # some half a million words
_TABLES_JOINED_WHOLE = {*TARGET_TABLES, EDGES}  # each of their rows is compared with all the others


def read_segments(
    data: Data, settings: CorpusSettings, stored: Callable[[], Corpus | None], vocabulary: GetVocabulary | None = None
) -> Iterator[Corpus]:
    """Yield the data as segments. All of it is parsed and checked before the first one is yielded.

    If the data has only stand-off annotations and no text, they are attached to the corpus that `stored` returns.
    """
    if isinstance(data, Corpus):
        yield from cut_into_segments([apply_context_and_limit(data, settings.context, settings.limit)])
        return
    with tempfile.TemporaryDirectory(prefix="actstore-corpus-") as folder:
        spool = _Spool(Path(folder))
        summary = DataSummary()
        stand_offs = []
        for content in read_portions(data, settings, settings.limit, vocabulary=vocabulary):
            if isinstance(content, StandOff):
                stand_offs.append(content)
            else:
                summary.add(content)
                spool.add(content)

        needs_whole_corpus = stand_offs or settings.context != "text" or summary.span_names & _TABLES_JOINED_WHOLE
        corpora: Iterable[Corpus]
        if needs_whole_corpus or not spool.has_spilled:
            parsed = combine_portions([*chain.from_iterable(spool), *stand_offs])
            corpus = parsed.attach_stand_offs(parsed.corpus or stored())
            corpora = [apply_context_and_limit(corpus, settings.context, settings.limit)]
        elif settings.limit is not None:
            corpora = _join_with_limit(spool, summary, settings.limit)
        else:
            corpora = (join(portions, summary) for portions in spool)
        yield from cut_into_segments(corpora)


def cut_into_segments(corpora: Iterable[Corpus], sizes: Sequence[int] | None = None) -> Iterator[Corpus]:
    """Put the corpora end to end, and yield their texts as segments.

    `sizes` gives the number of texts in each of the first segments. Every other segment ends with the text that
    brings it to `SEGMENT_CHARACTERS`.
    """
    pending = []  # the corpora whose texts have not been yielded yet
    sizes_left = list(sizes or ())

    def segment_stop(offsets: np.ndarray, first: int) -> int:
        """Return the text after the last of a segment from `first`. It is out of range if too few are pending."""
        if sizes_left:
            return first + sizes_left[0]
        return int(np.searchsorted(offsets, offsets[first] + SEGMENT_CHARACTERS))

    for corpus in corpora:
        pending.append(corpus)
        lengths = [part.texts["text"].str.len() for part in pending]
        offsets = np.cumsum(np.concatenate([[0], *lengths]))  # the characters before each text, and then the total
        n_texts = len(offsets) - 1
        first = 0
        stop = segment_stop(offsets, first)
        while stop <= n_texts:
            pending = [_as_one_corpus(pending)]
            yield pending[0].texts_between(first, stop)
            sizes_left = sizes_left[1:]
            first = stop
            stop = segment_stop(offsets, first)
        if first:
            pending = [pending[0].texts_between(first, n_texts)] if first < n_texts else []
    if pending:
        yield _as_one_corpus(pending)


def _as_one_corpus(corpora: Sequence[Corpus]) -> Corpus:
    return corpora[0] if len(corpora) == 1 else concatenate(corpora[0].name, corpora)


def _join_with_limit(spool: "_Spool", summary: DataSummary, limit: int) -> Iterator[Corpus]:
    """Yield the texts that `--limit` keeps. One pass over the spool finds all splits, and a second the texts."""
    splits = stack_tables([join(portions, summary).texts[["split"]] for portions in spool])["split"]
    keep = first_of_each_split(splits, limit)
    first = 0
    for portions in spool:
        stop = first + sum(len(portion.corpus.texts) for portion in portions)
        if keep[first:stop].any():
            yield join(portions, summary).keep_texts(keep[first:stop])
        first = stop


class _Spool:
    """Holds portions until all have been read, since only then is each column's type known.

    They are kept in lists of about a segment's size. All lists but the last are spilled to files in `folder`.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._spilled: list[Path] = []
        self._in_memory: list[Portion] = []
        self._characters_in_memory = 0

    @property
    def has_spilled(self) -> bool:
        return bool(self._spilled)

    def add(self, portion: Portion) -> None:
        """Keep a portion, after spilling those in memory if they fill a segment."""
        if self._characters_in_memory >= SEGMENT_CHARACTERS:
            path = self._folder / str(len(self._spilled))
            path.write_bytes(pickle.dumps(self._in_memory))
            self._spilled.append(path)
            self._in_memory = []
            self._characters_in_memory = 0
        self._in_memory.append(portion)
        self._characters_in_memory += portion.corpus.texts["text"].str.len().sum()

    def __iter__(self) -> Iterator[list[Portion]]:
        for path in self._spilled:
            yield pickle.loads(path.read_bytes())
        yield self._in_memory
