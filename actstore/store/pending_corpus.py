"""Works out where a command's data belongs in a store, and writes it there.

The data either makes a new store, repeats texts that the store has (perhaps with other labels), or is appended.
Extraction and copying build a `PendingCorpus`, call `merge_labels`, `save` it before they write activations, and
`commit` it afterwards.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from actstore.corpus.formats.rows import ROW_OPTIONS, SYSTEM_HEADINGS
from actstore.corpus.kinds import holds_numbers
from actstore.corpus.segments import cut_into_segments
from actstore.corpus.tables import REPLY_ID, SOURCE_ADDITION, TOKEN_IDS, TURNS, Corpus, hashes_of, same_values
from actstore.corpus.targets import TARGET_TABLES
from actstore.corpus.transfer import with_plain_numbers
from actstore.messages import ActstoreError, DamagedStoreError, UnfinishedStoreError, notify
from actstore.store.activations.plan import read_plan, stored_labels
from actstore.store.annotations import with_annotations_of
from actstore.store.corpus.label_digests import DigestsBySource, LabelDigests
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

_RELEASE_WITHOUT_CHAT_COLUMNS = "0.1.0"


class PendingCorpus:
    """A store's corpus as it will be once a command's data is in it.

    `manifest` describes that corpus. `n_kept` is the number of stored segments that an append follows, and is 0 if the
    data is no append.
    """

    def __init__(self, staging: Staging, given: Manifest | None, *, append: bool = False) -> None:
        """Compare the data with the store, and write nothing. `given` is staged, or None to use the stored corpus."""
        self.staging = staging
        self.files = staging.files
        self.n_kept = 0
        self._was_asked_to_append = append
        self._given = given
        self._first_segment = 0  # the number that the first given segment has in the store
        self._source = ""
        self._inherited: DigestsBySource = {}
        self._is_saved = False
        require_store_or_nothing(self.files)
        stored = self._read_stored_manifest(must_be_whole=given is None or append)
        if stored and given:
            self._locate_given(stored, given, append)
        elif given and is_store(self.files):
            self._given = self._as_first_written(given)
        self.manifest: Manifest = stored or given  # type: ignore[assignment]

    @property
    def is_append(self) -> bool:
        return self.n_kept > 0

    @property
    def given_columns(self) -> set[str]:
        """Return the names of the data's annotation columns, in lower case. Without data, return the store's."""
        manifest = self._given or self.manifest
        return {name.lower() for columns in manifest.kinds.values() for name in columns}

    def merge_labels(self, source: str, inherited: DigestsBySource | None = None) -> None:
        """Bring the data's segments and annotations into `manifest`, without writing to the store.

        `source` is the label of the model that the command is for, or `copy`. For a copy, `inherited` holds the
        label digests of the stores that it is made from.
        """
        self._inherited = inherited or {}
        self._source = source
        self.manifest = self._merged_manifest(LabelDigests(self.files, source), announce=False)

    def read_segment(self, index: int, needed: Needed | None = None) -> Corpus:
        """Read one segment of `manifest`, whether it is staged or stored."""
        return self.manifest.read_segment(index, self.staging.read_table, needed)

    def save(self) -> None:
        """Create the store, or update its annotations. For an append, write only the tables, until `commit`."""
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
        """Update the Zarr metadata of each model that has rows of the append, so that plain xarray sees them."""
        for label in stored_labels(self.files):
            # A model that is damaged, or that another process is writing, is updated by its next extraction.
            with suppress(ActstoreError):
                plan = read_plan(self.files, label).within(self.manifest)
                if len(plan.segments) > self.n_kept:
                    with model_lock(self.files, label) as locked:
                        write_tree(locked, plan, self.manifest)

    def _write(self, files: Files) -> None:
        """Write the root, the tables, the manifest and the label digests. The caller holds the corpus lock."""
        digests = LabelDigests(files, self._source)
        manifest = self._merged_manifest(digests, announce=True)
        create_root(files, manifest.identity)
        self.staging.publish(files, manifest.segments)
        if manifest != self._read_stored_manifest(must_be_whole=False):
            write_manifest(files, manifest)
        digests.inherit(self._inherited)
        digests.save()

    def _read_stored_manifest(self, must_be_whole: bool) -> Manifest | None:
        """Read the store's manifest. Return None if there is no store, or if it is damaged and need not be whole."""
        if not is_store(self.files):
            return None
        try:
            return read_manifest(self.files).described(self.staging.read_table)
        except (DamagedStoreError, UnfinishedStoreError):
            if must_be_whole:
                raise
            return None

    def _locate_given(self, stored: Manifest, given: Manifest, append: bool) -> None:
        """Find the stored segments that the data repeats. If there are none, place it after them or refuse it.

        Data is a repeat if one addition brought the same texts, or if the first few additions did so together.
        """
        prefixes = [range(addition.stop) for addition in stored.additions]
        for candidate in dict.fromkeys([*stored.additions, *prefixes]):
            segments = stored.segments[candidate.start : candidate.stop]
            if _count_texts_and_words(segments) != _count_texts_and_words(given.segments):
                continue
            recut = self._recut(given, stored.segments[: candidate.start], [segment.texts for segment in segments])
            has_same_texts = [new.identity for new in recut.segments] == [old.identity for old in segments]
            if has_same_texts and not self._are_other_replies(recut.segments, segments):
                self._given = recut
                self._first_segment = candidate.start
                return
        if not append:
            raise _another_corpus_error(self.files)
        require_joinable(stored, given, self.files.location, "the new data")
        self._given = self._recut(given, stored.segments, [segment.texts for segment in given.segments])
        self._first_segment = len(stored.segments)
        self.n_kept = len(stored.segments)
        self._warn_of_repeats(stored, given)
        self._warn_of_chats_read_in_part(stored)

    def _warn_of_chats_read_in_part(self, stored: Manifest) -> None:
        """Warn if the stored chats are from a release that took some of their columns for mere labels."""
        columns = sorted({*SYSTEM_HEADINGS, ROW_OPTIONS, "completion"} & set(stored.kinds["text_labels"]))
        if not columns or TURNS not in stored.span_names:
            return
        plans = [read_plan(self.files, label) for label in stored_labels(self.files)]
        if any(plan.provenance.versions.get("actstore") == _RELEASE_WITHOUT_CHAT_COLUMNS for plan in plans):
            notify(
                f"Warning: actstore {_RELEASE_WITHOUT_CHAT_COLUMNS} stored chats here without reading their column "
                f"{columns[0]}. The new chats are read with it, so the two differ, and a stored chat that is given "
                "again counts as new. To have them alike, extract them all into a new store."
            )

    def _are_other_replies(self, given: Sequence[Segment], stored: Sequence[Segment]) -> bool:
        """Tell whether equal texts were generated by other requests or another model, and so are no repeat."""
        given_ids = self._generated_ids(given)
        stored_ids = self._generated_ids(stored)
        return bool(given_ids and stored_ids) and given_ids != stored_ids

    def _generated_ids(self, segments: Sequence[Segment]) -> list[str]:
        """Return the ids of the replies that `generate` wrote into these segments."""
        ids: list[str] = []
        for segment in segments:
            if {REPLY_ID, "generated_by"} <= set(segment.kinds["text_labels"]):
                ids += segment.read("", self.staging.read_table, labels_only=True).texts[REPLY_ID].tolist()
        return ids

    def _warn_of_repeats(self, stored: Manifest, given: Manifest) -> None:
        """Warn of new texts that the store already has, as when each export holds all the earlier ones too."""
        if TOKEN_IDS in given.span_names:  # short replies to one prompt are often alike
            return
        read = self.staging.read_table
        new_texts = (given.tables["texts"].read(group, None, read) for group in given.groups())
        new = np.concatenate([hashes_of(table["text"]) for table in new_texts])
        is_repeat = np.zeros(len(new), bool)
        for group in stored.groups():
            known = stored.tables["texts"].read_merged(group, None, read, self.files.read)
            is_repeat |= np.isin(new, hashes_of(known["text"]))
        if is_repeat.any():
            notify(
                f"Warning: {is_repeat.sum():,} of the {len(new):,} new texts are already in {self.files.location}, and "
                f"are added again. They will have {SOURCE_ADDITION} == {len(stored.additions)}."
            )

    def _recut(self, given: Manifest, earlier: tuple[Segment, ...], sizes: list[int]) -> Manifest:
        """Stage the data again as segments with `sizes` texts each, numbered to follow the `earlier` segments.

        Return `given` itself if that would change nothing.
        """
        earlier_has_numbers = any(segment.counted for segment in earlier)
        needs_renumbering = earlier_has_numbers and any(segment.counted for segment in given.segments)
        if sizes == [segment.texts for segment in given.segments] and not needs_renumbering:
            return given
        corpora = cut_into_segments(self.staging.corpora(given), sizes)
        return self.staging.stage_addition(numbered_after(corpus, earlier) for corpus in corpora)

    def _as_first_written(self, given: Manifest) -> Manifest:
        """Cut the data so that it has the identity in the root of a store whose manifest is lost, or refuse it.

        The first release made one segment of a corpus of any size, so that is tried too.
        """
        if given.identity != read_identity(self.files):
            n_texts, _ = _count_texts_and_words(given.segments)
            given = self._recut(given, (), [n_texts])
        if given.identity != read_identity(self.files):
            raise _another_corpus_error(self.files)
        return given

    def _merged_manifest(self, digests: LabelDigests, announce: bool) -> Manifest:
        """Return the store's manifest with the given segments merged in, and note their labels in `digests`.

        The store is read anew, since another process may have written it. With `announce`, tell the user which
        annotations change.
        """
        if self._given is None:
            return self.manifest
        stored = self._read_stored_manifest(must_be_whole=self.is_append)
        if is_store(self.files) and self._first_segment == 0 and read_identity(self.files) != self._given.identity:
            raise _another_corpus_error(self.files)
        segments = list(stored.segments) if stored else []
        for index, given in enumerate(self._given.segments, start=self._first_segment):
            if index < len(segments):
                segments[index] = self._updated_segment(segments, given, index, digests, announce)
            elif stored is None or self.is_append:
                digests.merge(index, given.read("", self.staging.read_table, labels_only=True), None)
                segments.append(given)
            else:
                raise _another_corpus_error(self.files)
        return Manifest((stored or self._given).name, tuple(segments))

    def _other_segments(self, segments: list[Segment]) -> list[Segment]:
        """List the stored segments that this command's data does not repeat."""
        stop = self._first_segment + len(self._given.segments if self._given else ())
        return [*segments[: self._first_segment], *segments[stop:]]

    def _updated_segment(
        self, segments: list[Segment], given: Segment, index: int, digests: LabelDigests, announce: bool
    ) -> Segment:
        """Return the stored segment `segments[index]` with the annotations of `given`, which must have the same texts.

        A segment that changes is staged anew. One with a damaged table is replaced by `given`.
        """
        staging = self.staging
        stored = segments[index]
        if stored.identity != given.identity:
            raise _another_corpus_error(self.files)
        given = staging.named_like(given, stored)
        annotations = given.read("", staging.read_table, labels_only=True)
        annotations = _spelt_like(annotations, self._other_segments(segments))
        if stored.tables == given.tables:
            digests.merge(index, annotations, annotations)
            return stored
        if not staging.is_whole(stored):
            notify(f"A table of {self.files.location} is damaged, and is written anew: repeat any `actstore annotate`.")
            digests.merge(index, annotations, None)
            return replace(given, opens_addition=stored.opens_addition)
        corpus = stored.read("", staging.read_table)
        _require_same_chats(self.files, corpus, annotations)
        annotations = digests.merge(index, annotations, corpus)
        if self._was_asked_to_append:
            _require_same_targets(self.files, corpus, annotations)
        updated = with_annotations_of(corpus, annotations, announce=announce)
        if updated is corpus:
            return stored
        return staging.named_like(staging.stage(updated, opens_addition=stored.opens_addition), stored)


def _spelt_like(given: Corpus, others: list[Segment]) -> Corpus:
    """Spell the numbers in columns of text as the `others` segments' will be read, if they hold numbers there."""

    def numeric_columns(table: str) -> set[str]:
        return {name for segment in others for name, kind in segment.kinds[table].items() if holds_numbers(kind)}

    texts = with_plain_numbers(given.texts, numeric_columns("text_labels"))
    words = with_plain_numbers(given.words, numeric_columns("word_labels"))
    return replace(given, texts=texts, words=words)


def _count_texts_and_words(segments: Sequence[Segment]) -> tuple[int, int]:
    return sum(segment.texts for segment in segments), sum(segment.words for segment in segments)


def _another_corpus_error(files: Files) -> ActstoreError:
    return ActstoreError(
        f"{files.location} holds another corpus. Give the same files in the same order with the same --limit and "
        "--context, leave out --data to use the stored corpus, add these texts to it with --append, or choose another "
        "--store. `actstore annotate` adds labels for texts that it has."
    )


def _require_same_targets(files: Files, stored: Corpus, given: Corpus) -> None:
    """Refuse to append stored texts with other target rows, such as another reader's, which would replace the old."""
    for name in set(TARGET_TABLES) & set(stored.spans) & set(given.spans):
        shared = [column for column in stored.spans[name] if column in given.spans[name] and column != "split"]
        if not same_values(*(corpus.spans[name][shared].astype(str) for corpus in (stored, given))):
            raise ActstoreError(
                f"{files.location} has these texts already, with other rows for their words or spans, and an append "
                "adds only texts. Give all the rows together without --append, or add these with `actstore annotate`."
            )


def _tools_and_fields(corpus: Corpus) -> dict[Any, list[str]]:
    """Return the columns `fields` and `tools` of a corpus's messages as lists, unless they are blank throughout."""
    table = corpus.spans[TURNS].filter(["fields", "tools"])
    has_values = table.ne("").any()
    return table.loc[:, has_values].to_dict("list")


def _require_same_chats(files: Files, stored: Corpus, given: Corpus) -> None:
    """Raise if the given chats have other tools, or other fields in their messages, than the stored ones.

    A corpus's identity leaves those out, since the first release dropped them. A store that has none may gain them.
    """
    if TURNS not in stored.spans:
        return
    stored_values = _tools_and_fields(stored)
    given_values = _tools_and_fields(given)
    if stored_values and stored_values != given_values:
        raise ActstoreError(
            f"{files.location} holds these chats with other tools, or other fields in their messages, and all its "
            "models must read the same. Choose another --store."
        )
