"""Tells labels that a data file really changed from those that a repeated command only brings again.

A job that is requeued must not undo `annotate --replace`, so the store remembers what each command last brought.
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
COPY = "copy"  # in place of a model's label, for what `copy` brings
_LATEST = ""  # in place of a model's label: whichever came last
DigestsBySource = dict[str, dict[str, str]]  # by label, the digest of each annotation that its data last brought


class Offers:
    """For the command of one model."""

    def __init__(self, files: Files, label: str) -> None:
        self._files, self._label = files, label
        self._recorded: DigestsBySource = {}
        with suppress(DamagedStoreError):
            self._recorded = files.read_document(LABEL_DIGESTS_PATH) if files.exists(LABEL_DIGESTS_PATH) else {}
        self._updated = {name: dict(digests) for name, digests in self._recorded.items()}

    def take(self, segment: int, given: Corpus, stored: Corpus | None) -> Corpus:
        """`given`, but with the stored annotations that were corrected after it gave them."""
        digests, now = _digests(given, segment), _digests(stored, segment) if stored else {}
        for name, digest in digests.items():
            # What only agrees with the store says nothing about the file that the store's labels were corrected from.
            is_news = digest != now.get(name) or name not in self._recorded.get(_LATEST, {})
            if self._is_repeat(name, digest):
                self._updated.setdefault(self._label, {})[name] = digest
            elif is_news:
                for label in (self._label, _LATEST):
                    self._updated.setdefault(label, {})[name] = digest
        differing = [name for name, digest in digests.items() if now.get(name, digest) != digest]
        earlier = self._in_earlier_tables() if differing and not self._recorded else set()
        kept = [name for name in differing if self._is_repeat(name, digests[name]) or digests[name] in earlier]
        if stored is None or not kept:
            return given
        names = ", ".join(name.partition(":")[2] for name in kept)
        notify(f"The store's {names} were changed after this data gave them, and stay. See `annotate --replace`.")

        def corrected(kind: str, tables: Any) -> dict[str, Any]:
            return {name: tables[name] for name in tables if _key(segment, kind, name) in kept}

        return replace(
            given,
            texts=with_columns(given.texts, corrected("text", stored.texts)),
            words=with_columns(given.words, corrected("word", stored.words)),
            spans={**given.spans, **corrected("spans", stored.spans)},
        )

    def inherit(self, records: DigestsBySource) -> None:
        """Take over what the source of a copy remembers, except where data has since been given to the copy itself."""
        copied = self._updated.get(COPY, {})
        for label, digests in records.items():
            known = self._updated.setdefault(label, {})
            for name, digest in digests.items():
                if name not in known or (label == _LATEST and known[name] == copied.get(name)):
                    known[name] = digest

    def save(self, files: Files) -> None:
        if self._updated != self._recorded:
            files.write_document(LABEL_DIGESTS_PATH, self._updated)

    def _is_repeat(self, name: str, digest: str) -> bool:
        if self._label == COPY and name in self._recorded.get(COPY, {}):
            return self._recorded[COPY][name] == digest  # the latest may be inherited, and then no copy brought it
        return any(self._recorded.get(label, {}).get(name) == digest for label in (self._label, _LATEST))

    def _in_earlier_tables(self) -> set[str]:
        """The first release kept no record, but never deleted a table that it replaced."""
        digests = set()
        for name in self._files.names_in("corpus"):
            if name.startswith(("text_labels-", "word_labels-", SPANS)):
                table = self._files.read_table(f"corpus/{name}", int(name.removesuffix(".parquet")[-8:], 16))
                digests |= {_digest(table), *(_digest(table[[column]]) for column in table)}
        return digests


def digests_for_copy(records: DigestsBySource, places: Mapping[int, int]) -> DigestsBySource:
    """Keep what a store remembers of the segments that are copied whole. `places` gives their numbers in the copy."""
    kept: DigestsBySource = {}
    for label in records.keys() - {COPY}:
        for key, digest in records[label].items():
            place, _, name = key.partition(":")
            segment, _, kind = place.rpartition("/")
            if int(segment or 0) in places:
                kept.setdefault(label, {})[_key(places[int(segment or 0)], kind, name)] = digest
    return kept


def _digests(corpus: Corpus, segment: int) -> dict[str, str]:
    tables = {
        **{("text", name): corpus.texts[[name]] for name in corpus.texts if name not in TEXT_COLUMNS},
        **{("word", name): corpus.words[[name]] for name in corpus.words if name not in WORD_COLUMNS},
        **{("spans", name): table for name, table in corpus.spans.items()},
    }
    return {_key(segment, *place): _digest(table) for place, table in tables.items()}


def _key(segment: int, kind: str, name: str) -> str:
    return f"{segment}/{kind}:{name}" if segment else f"{kind}:{name}"


def _digest(table: pd.DataFrame) -> str:
    return digest_of(list(table), *(table[name] for name in table))
