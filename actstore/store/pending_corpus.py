"""Where the data of a command belongs in a store: it makes it, repeats a part of it, or is appended to it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from actstore.corpus.kinds import holds_numbers
from actstore.corpus.segments import cut_into_segments
from actstore.corpus.tables import SOURCE_ADDITION, TOKEN_IDS, TURNS, Corpus, hashes_of
from actstore.corpus.transfer import with_plain_numbers
from actstore.messages import ActstoreError, DamagedStoreError, UnfinishedStoreError, notify
from actstore.store.activations.plan import read_plan, stored_labels
from actstore.store.annotations import with_annotations_of
from actstore.store.corpus.label_digests import DigestsBySource, Offers
from actstore.store.corpus.manifest import Manifest, Needed, Segment
from actstore.store.corpus.root import (
    create_root,
    is_store,
    raise_format,
    read_identity,
    read_manifest,
    require_store_or_nothing,
    write_manifest,
)
from actstore.store.corpus.staging import Staging, numbered_after, require_joinable
from actstore.store.io.files import Files
from actstore.store.io.locks import corpus_lock, model_lock
from actstore.store.merging import merge_small_segments
from actstore.store.zarr_tree import write_tree


class PendingCorpus:
    """`manifest` is the corpus as the store will have it. `given` is staged, or None to take the store's own."""

    def __init__(self, staging: Staging, given: Manifest | None, *, append: bool = False) -> None:
        self.staging, self.files, self._label = staging, staging.files, ""
        require_store_or_nothing(self.files)
        stored = self._stored(must_be_whole=given is None or append)
        self._given, self._place, self.n_kept = given, 0, 0  # `n_kept` segments come before those of an append
        if stored and given:
            self._find_place(stored, given, append)
        elif given and is_store(self.files):
            self._given = self._as_first_written(given)
        self.manifest: Manifest = stored or given  # type: ignore[assignment]
        self._is_saved = False
        self._inherited: DigestsBySource = {}

    @property
    def is_append(self) -> bool:
        return self.n_kept > 0

    @property
    def given_columns(self) -> set[str]:
        """In lower case."""
        return {name.lower() for table in (self._given or self.manifest).kinds.values() for name in table}

    def merge_labels(self, label: str, inherited: DigestsBySource | None = None) -> None:
        """Bring in the data's annotations, for the command of this model.

        For a copy, `inherited` is what its sources remember of the data that their commands brought.
        """
        self._inherited = inherited or {}
        self._label = label
        self.manifest = self._reconciled(Offers(self.files, label), announce=False)

    def read_segment(self, index: int, needed: Needed | None = None) -> Corpus:
        return self.manifest.read_segment(index, self.staging.read_table, needed)

    def save(self) -> None:
        """Create the store, or bring its annotations up to date. Of an append, only the tables are written."""
        if self._given is None or self._is_saved:
            return
        require_store_or_nothing(self.files)
        with corpus_lock(self.files) as files:
            if self.is_append:
                raise_format(files)
                self.staging.publish(files, self._given.segments)
            else:
                self._write(files)
        self._is_saved = True

    def commit(self) -> None:
        """Make an append part of the store, for all readers at once. Then bring up to date what is derived from it."""
        if self.is_append:
            with corpus_lock(self.files) as files:
                self._write(files)
            self._declare_new_rows()
        if is_store(self.files):
            merge_small_segments(self.files)

    def _declare_new_rows(self) -> None:
        for label in stored_labels(self.files):
            # A model that is damaged, or that another process is writing, is seen to by its next extraction.
            with suppress(ActstoreError):
                plan = read_plan(self.files, label).within(self.manifest)
                if len(plan.segments) > self.n_kept:
                    with model_lock(self.files, label) as locked:
                        write_tree(locked, plan, self.manifest)

    def _write(self, files: Files) -> None:
        offers = Offers(files, self._label)
        manifest = self._reconciled(offers, announce=True)
        create_root(files, manifest.identity)
        self.staging.publish(files, manifest.segments)
        if manifest != self._stored(must_be_whole=False):
            write_manifest(files, manifest)
        offers.inherit(self._inherited)
        offers.save(files)

    def _stored(self, must_be_whole: bool) -> Manifest | None:
        if not is_store(self.files):
            return None
        try:
            return read_manifest(self.files).described(self.staging.read_table)
        except (DamagedStoreError, UnfinishedStoreError):
            if must_be_whole:
                raise
            return None

    def _find_place(self, stored: Manifest, given: Manifest, append: bool) -> None:
        """Data that one addition brought is a repeat, and so is data that the first few brought together."""
        candidates = dict.fromkeys([*stored.additions, *(range(addition.stop) for addition in stored.additions)])
        for run in candidates:
            segments = stored.segments[run.start : run.stop]
            if _size(segments) == _size(given.segments):
                placed = self._placed(given, stored.segments[: run.start], [segment.texts for segment in segments])
                if [segment.identity for segment in placed.segments] == [segment.identity for segment in segments]:
                    self._given, self._place = placed, run.start
                    return
        if not append:
            raise _another_corpus(self.files)
        require_joinable(stored, given, self.files.location, "the new data")
        self._given = self._placed(given, stored.segments, [segment.texts for segment in given.segments])
        self._place = self.n_kept = len(stored.segments)
        self._mention_repeats(stored, given)

    def _mention_repeats(self, stored: Manifest, given: Manifest) -> None:
        """Warn of new texts that the store already has, as when each export holds all the earlier ones too."""
        if TOKEN_IDS in given.span_names:  # short replies to one prompt are often alike
            return
        read = self.staging.read_table
        new = np.concatenate([hashes_of(given.tables["texts"].read(g, None, read)["text"]) for g in given.groups()])
        is_repeat = np.zeros(len(new), bool)
        for group in stored.groups():
            known = stored.tables["texts"].read_merged(group, None, read, self.files.read)
            is_repeat |= np.isin(new, hashes_of(known["text"]))
        if is_repeat.any():
            notify(
                f"Warning: {is_repeat.sum():,} of the {len(new):,} new texts are already in {self.files.location}, and "
                f"are added again. They will have {SOURCE_ADDITION} == {len(stored.additions)}."
            )

    def _placed(self, given: Manifest, earlier: tuple[Segment, ...], sizes: list[int]) -> Manifest:
        """Cut into segments of these sizes, to follow the earlier ones."""
        counts_on = any(s.counted for s in earlier) and any(s.counted for s in given.segments)
        if sizes == [segment.texts for segment in given.segments] and not counts_on:
            return given
        corpora = cut_into_segments(self.staging.corpora(given), sizes)
        return self.staging.stage_addition(numbered_after(corpus, earlier) for corpus in corpora)

    def _as_first_written(self, given: Manifest) -> Manifest:
        """For a store whose manifest is lost. The first release made one segment of a corpus of any size."""
        if given.identity != read_identity(self.files):
            given = self._placed(given, (), [_size(given.segments)[0]])
        if given.identity != read_identity(self.files):
            raise _another_corpus(self.files)
        return given

    def _reconciled(self, offers: Offers, announce: bool) -> Manifest:
        """From what the store holds now, since another process may have written it."""
        if self._given is None:
            return self.manifest
        stored, staging = self._stored(must_be_whole=self.is_append), self.staging
        if is_store(self.files) and not self._place and read_identity(self.files) != self._given.identity:
            raise _another_corpus(self.files)
        segments = list(stored.segments) if stored else []
        for index, given in enumerate(self._given.segments, start=self._place):
            if index < len(segments):
                segments[index] = self._updated(segments, given, index, offers, announce)
            elif stored is None or self.is_append:
                offers.take(index, given.read("", staging.read_table, labels_only=True), None)
                segments.append(given)
            else:
                raise _another_corpus(self.files)
        return Manifest((stored or self._given).name, tuple(segments))

    def _not_given(self, segments: list[Segment]) -> list[Segment]:
        """List the stored segments that this command's data does not repeat."""
        stop = self._place + len(self._given.segments if self._given else ())
        return [*segments[: self._place], *segments[stop:]]

    def _updated(self, segments: list[Segment], given: Segment, index: int, offers: Offers, announce: bool) -> Segment:
        staging = self.staging
        stored = segments[index]
        if stored.identity != given.identity:
            raise _another_corpus(self.files)
        given = staging.named_like(given, stored)
        annotations = _spelt_like(given.read("", staging.read_table, labels_only=True), self._not_given(segments))
        if stored.tables == given.tables:
            offers.take(index, annotations, annotations)
            return stored
        if not staging.is_whole(stored):
            notify(f"A table of {self.files.location} is damaged, and is written anew: repeat any `actstore annotate`.")
            offers.take(index, annotations, None)
            return replace(given, opens_addition=stored.opens_addition)
        ours = stored.read("", staging.read_table)
        _require_same_chats(self.files, ours, annotations)
        updated = with_annotations_of(ours, offers.take(index, annotations, ours), announce=announce)
        return stored if updated is ours else staging.stage(updated, opens_addition=stored.opens_addition)


def _spelt_like(given: Corpus, others: list[Segment]) -> Corpus:
    """Where other segments hold numbers in a column that is text here, spell its numbers as theirs will be read."""

    def of_numbers(table: str) -> set[str]:
        return {name for segment in others for name, kind in segment.kinds[table].items() if holds_numbers(kind)}

    texts = with_plain_numbers(given.texts, of_numbers("text_labels"))
    return replace(given, texts=texts, words=with_plain_numbers(given.words, of_numbers("word_labels")))


def _size(segments: Iterable[Segment]) -> tuple[int, ...]:
    return tuple(map(sum, zip(*((segment.texts, segment.words) for segment in segments), strict=True)))


def _another_corpus(files: Files) -> ActstoreError:
    return ActstoreError(
        f"{files.location} holds another corpus. Give the same files in the same order with the same --limit and "
        "--context, leave out --data to use the stored corpus, add these texts to it with --append, or choose another "
        "--store. `actstore annotate` adds labels for texts that it has."
    )


def _require_same_chats(files: Files, stored: Corpus, given: Corpus) -> None:
    """A corpus's identity leaves these out, since the first release dropped them. A store of it may gain them."""
    if TURNS not in stored.spans:
        return
    ours, theirs = (corpus.spans[TURNS].filter(["fields", "tools"]) for corpus in (stored, given))
    ours, theirs = (table.loc[:, table.ne("").any()].to_dict("list") for table in (ours, theirs))
    if ours and ours != theirs:
        raise ActstoreError(
            f"{files.location} holds these chats with other tools, or other fields in their messages, and all its "
            "models must read the same. Choose another --store."
        )
