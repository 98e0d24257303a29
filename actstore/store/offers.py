"""Tells labels that a data file really changed from those that a repeated command only brings again.

A job that is requeued must not undo `annotate --replace`, so the store remembers what each command last brought.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd

from actstore.corpus.tables import TEXT_COLUMNS, TURNS, WORD_COLUMNS, Corpus, digest_of
from actstore.messages import ActstoreError, DamagedStoreError, UnfinishedStoreError, notify
from actstore.store.files import Files
from actstore.store.locks import corpus_lock
from actstore.store.root import SPANS, check_fits, is_store, read_corpus, read_manifest, write_corpus

_OFFERS = "corpus/offers.json"
_LATEST = ""  # in place of a model's label: whichever came last


class CorpusOffer:
    """`corpus` is the given one as the store will have it."""

    def __init__(self, files: Files, given: Corpus, label: str, *, is_from_files: bool) -> None:
        self._files, self._given, self._label = files, given, label
        self._digests = _digests(given) if is_from_files or not is_store(files) else {}
        self.corpus = self._with_corrections(self._stored())

    def save(self) -> None:
        """Create the store, or bring its annotations up to date. Writes only what is missing or has changed."""
        check_fits(self._files, self._given)
        with corpus_lock(self._files) as files:
            offers, stored = self._offers(), self._stored()
            before = _digests(stored) if stored and self._digests else {}
            write_corpus(files, self._with_corrections(stored))
            # What only agrees with the store says nothing about the file that the store's labels were corrected from.
            news = {
                name: digest
                for name, digest in self._digests.items()
                if not self._is_repeat(offers, name)
                and (digest != before.get(name) or name not in offers.get(_LATEST, {}))
            }
            repeats = {name: digest for name, digest in self._digests.items() if self._is_repeat(offers, name)}
            updated = {
                **offers,
                self._label: offers.get(self._label, {}) | repeats | news,
                _LATEST: offers.get(_LATEST, {}) | news,
            }
            if self._digests and updated != offers:
                files.write_document(_OFFERS, updated)

    def _stored(self) -> Corpus | None:
        with suppress(DamagedStoreError, UnfinishedStoreError):
            return read_corpus(self._files, read_manifest(self._files)) if is_store(self._files) else None
        return None

    def _with_corrections(self, stored: Corpus | None) -> Corpus:
        given = self._given
        if stored is None:
            return given
        _require_same_chats(self._files, stored, given)
        if not self._digests:
            return replace(stored, spans={**stored.spans, **given.spans})
        offers, now = self._offers(), _digests(stored)
        differing = [name for name, digest in self._digests.items() if now.get(name, digest) != digest]
        earlier = self._in_earlier_tables() if differing and not offers else set()
        kept = [name for name in differing if self._is_repeat(offers, name) or self._digests[name] in earlier]
        if kept:
            names = ", ".join(name.partition(":")[2] for name in kept)
            notify(f"The store's {names} were changed after this data gave them, and stay. See `annotate --replace`.")

        def corrected(kind: str, tables: Any) -> dict[str, Any]:
            return {name: tables[name] for name in tables if f"{kind}:{name}" in kept}

        return replace(
            given,
            texts=given.texts.assign(**corrected("text", stored.texts)),
            words=given.words.assign(**corrected("word", stored.words)),
            spans={**given.spans, **corrected("spans", stored.spans)},
        )

    def _is_repeat(self, offers: dict[str, dict[str, str]], name: str) -> bool:
        return any(offers.get(label, {}).get(name) == self._digests[name] for label in (self._label, _LATEST))

    def _offers(self) -> dict[str, dict[str, str]]:
        with suppress(DamagedStoreError):
            return dict(self._files.read_document(_OFFERS))
        return {}

    def _in_earlier_tables(self) -> set[str]:
        """The first release kept no record, but never deleted a table that it replaced."""
        digests = set()
        for name in self._files.names_in("corpus"):
            if name.startswith(("text_labels-", "word_labels-", SPANS)):
                table = self._files.read_table(f"corpus/{name}", int(name.removesuffix(".parquet")[-8:], 16))
                digests |= {_digest(table), *(_digest(table[[column]]) for column in table)}
        return digests


def _require_same_chats(files: Files, stored: Corpus, given: Corpus) -> None:
    """A corpus's identity leaves these out, since the first release dropped them. A store of it may gain them."""
    if TURNS not in stored.spans:
        return
    ours, theirs = (corpus.spans[TURNS].filter(["fields", "tools"]) for corpus in (stored, given))
    if len(ours.columns) and ours.to_dict("list") != theirs.to_dict("list"):
        raise ActstoreError(
            f"{files.location} holds these chats with other tools, or other fields in their messages, and all its "
            "models must read the same. Choose another --store."
        )


def _digests(corpus: Corpus) -> dict[str, str]:
    return {
        **{f"text:{name}": _digest(corpus.texts[[name]]) for name in corpus.texts if name not in TEXT_COLUMNS},
        **{f"word:{name}": _digest(corpus.words[[name]]) for name in corpus.words if name not in WORD_COLUMNS},
        **{f"spans:{name}": _digest(table) for name, table in corpus.spans.items()},
    }


def _digest(table: pd.DataFrame) -> str:
    return digest_of(list(table), *(table[name] for name in table))
