"""Tells labels that a data file really changed from those that a repeated command only brings again.

A job that is requeued must not undo `annotate --replace`. So the store keeps a digest of each annotation (a column, or
a table of spans) as each source last gave it. A source is the label of the model whose command read the data, or
`COPY`.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd

from actstore.corpus.tables import TEXT_COLUMNS, WORD_COLUMNS, Corpus, digest_of, with_columns
from actstore.messages import DamagedStoreError, notify
from actstore.store.corpus.manifest import SPANS
from actstore.store.io.files import Files

LABEL_DIGESTS_PATH = "corpus/offers.json"
COPY = "copy"  # the source of what `actstore copy` brings
_LATEST = ""  # stands for whichever source came last
DigestsBySource = dict[str, dict[str, str]]  # by source and by `_key`, the digest of each annotation


class LabelDigests:
    """A store's label digests, which the command of one source updates in memory and then saves."""

    def __init__(self, files: Files, source: str) -> None:
        self._files = files
        self._source = source
        self._recorded: DigestsBySource = {}  # as the store has them
        if files.exists(LABEL_DIGESTS_PATH):
            with suppress(DamagedStoreError):
                self._recorded = files.read_document(LABEL_DIGESTS_PATH)
        self._updated = {name: dict(digests) for name, digests in self._recorded.items()}

    def merge(self, segment: int, given: Corpus, stored: Corpus | None) -> Corpus:
        """Note the digests of a segment's `given` annotations, and return the annotations that the store should have.

        Those are the given ones, except where the data only repeats what it gave before and the `stored` annotation
        has been corrected since. `stored` is None for a segment that is new.
        """
        given_digests = _digests(given, segment)
        stored_digests = _digests(stored, segment) if stored else {}
        self._note(given_digests, stored_digests)
        kept = self._corrected_keys(given_digests, stored_digests)
        if stored is None or not kept:
            return given
        names = ", ".join(key.partition(":")[2] for key in kept)
        notify(f"The store's {names} were changed after this data gave them, and stay. See `annotate --replace`.")

        def corrected(kind: str, annotations: Any) -> dict[str, Any]:
            """Pick the stored columns, or tables of spans, that are kept."""
            return {name: annotations[name] for name in annotations if _key(segment, kind, name) in kept}

        return replace(
            given,
            texts=with_columns(given.texts, corrected("text", stored.texts)),
            words=with_columns(given.words, corrected("word", stored.words)),
            spans={**given.spans, **corrected("spans", stored.spans)},
        )

    def inherit(self, inherited: DigestsBySource) -> None:
        """Take over the digests of a store that is being copied, except where the copy has since got its own data."""
        copied = self._updated.get(COPY, {})
        for source, digests in inherited.items():
            known = self._updated.setdefault(source, {})
            for key, digest in digests.items():
                if key not in known or (source == _LATEST and known[key] == copied.get(key)):
                    known[key] = digest

    def save(self) -> None:
        """Write the digests to the store, if they have changed. The caller holds the corpus lock."""
        if self._updated != self._recorded:
            self._files.write_document(LABEL_DIGESTS_PATH, self._updated)

    def _note(self, given: dict[str, str], stored: dict[str, str]) -> None:
        """Remember the given digests as this source's, and also as the latest where they bring something new."""
        for key, digest in given.items():
            # What only agrees with the store says nothing about the file that the store's labels were corrected from.
            is_new = digest != stored.get(key) or key not in self._recorded.get(_LATEST, {})
            if self._is_repeat(key, digest):
                self._updated.setdefault(self._source, {})[key] = digest
            elif is_new:
                for source in (self._source, _LATEST):
                    self._updated.setdefault(source, {})[key] = digest

    def _corrected_keys(self, given: dict[str, str], stored: dict[str, str]) -> list[str]:
        """List the annotations whose given digest differs from the stored one, but is one that the store had before."""
        differing = [key for key, digest in given.items() if key in stored and stored[key] != digest]
        old_digests = self._digests_of_old_tables() if differing and not self._recorded else set()
        return [key for key in differing if self._is_repeat(key, given[key]) or given[key] in old_digests]

    def _is_repeat(self, key: str, digest: str) -> bool:
        """Tell whether this source, or the latest one, last gave the annotation with this same digest."""
        if self._source == COPY and key in self._recorded.get(COPY, {}):
            return self._recorded[COPY][key] == digest  # the latest may be inherited, and then no copy brought it
        return any(self._recorded.get(source, {}).get(key) == digest for source in (self._source, _LATEST))

    def _digests_of_old_tables(self) -> set[str]:
        """Digest every table of annotations in the store's folder, and each of its columns.

        The first release kept no digests, but it never deleted a table that it replaced.
        """
        digests = set()
        for name in self._files.names_in("corpus"):
            if name.startswith(("text_labels-", "word_labels-", SPANS)):
                checksum = int(name.removesuffix(".parquet")[-8:], 16)
                table = self._files.read_table(f"corpus/{name}", checksum)
                digests.add(_digest(table))
                digests.update(_digest(table[[column]]) for column in table)
        return digests


def digests_for_copy(digests: DigestsBySource, new_numbers: Mapping[int, int]) -> DigestsBySource:
    """Keep a store's digests of the segments that are copied whole. `new_numbers` gives their numbers in the copy."""
    kept: DigestsBySource = {}
    for source in digests.keys() - {COPY}:
        for key, digest in digests[source].items():
            segment, kind, name = _parse_key(key)
            if segment in new_numbers:
                new_key = _key(new_numbers[segment], kind, name)
                kept.setdefault(source, {})[new_key] = digest
    return kept


def _digests(corpus: Corpus, segment: int) -> dict[str, str]:
    """Return the digest of each annotation of one segment, by its key."""
    digests = {}
    for name in corpus.texts:
        if name not in TEXT_COLUMNS:
            digests[_key(segment, "text", name)] = _digest(corpus.texts[[name]])
    for name in corpus.words:
        if name not in WORD_COLUMNS:
            digests[_key(segment, "word", name)] = _digest(corpus.words[[name]])
    for name, table in corpus.spans.items():
        digests[_key(segment, "spans", name)] = _digest(table)
    return digests


def _key(segment: int, kind: str, name: str) -> str:
    """Name an annotation of a segment, as in `2/word:upos`. `kind` is `text`, `word` or `spans`."""
    return f"{segment}/{kind}:{name}" if segment else f"{kind}:{name}"


def _parse_key(key: str) -> tuple[int, str, str]:
    """Split what `_key` made into the segment, the kind and the name."""
    prefix, _, name = key.partition(":")
    segment, _, kind = prefix.rpartition("/")
    return int(segment or 0), kind, name


def _digest(table: pd.DataFrame) -> str:
    """Hash a table's column names and values."""
    return digest_of(list(table), *(table[name] for name in table))
