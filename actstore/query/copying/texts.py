"""Chooses which texts of which stores a copy gets, and prepares their tables for the new store."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from actstore.corpus.load import first_of_each_split
from actstore.corpus.tables import SOURCE_STORE, Corpus, as_strings, map_categories, repeated, stack_tables
from actstore.messages import ActstoreError, with_common_notices
from actstore.query.copying.lineage import lineage_of_copy
from actstore.query.selecting.segments import SegmentTables, is_about_texts, passing_texts
from actstore.query.selecting.units import Columns
from actstore.query.selecting.where import Where, parse_where
from actstore.query.sources.base import StoreSource, require_segment
from actstore.store.activations.plan import ModelPlan
from actstore.store.corpus.label_digests import LABEL_DIGESTS_PATH, DigestsBySource, digests_for_copy
from actstore.store.corpus.manifest import Manifest, Needed, Segment
from actstore.store.corpus.staging import Staging, numbered_after, require_joinable
from actstore.store.io.files import content_of


@dataclass(frozen=True)
class Excerpt:
    """The texts that are kept from one segment of one store. They become one segment of the copy."""

    store: int  # the store's position among those that are copied
    source: StoreSource
    segment: int
    keep: np.ndarray  # a mask over the segment's texts

    def corpus(self, needed: Needed | None = None) -> Corpus:
        """Read the whole segment, including the texts that are not kept."""
        return self.source.manifest().read_segment(self.segment, self.source.read_table, needed)

    def stored_rows(self, plan: ModelPlan) -> np.ndarray:
        """Return the numbers in the source store of a model's rows of the kept texts."""
        text_of_row = self._read_table(plan, "rows", ["text"])["text"]
        return plan.first_rows[self.segment] + np.flatnonzero(self.keep[text_of_row])

    def model_tables(self, plan: ModelPlan) -> dict[str, pd.DataFrame]:
        """Return a model's `tokens`, `words` and `rows` for the kept texts, renumbered as if there were no others."""
        tokens = self._read_table(plan, "tokens")
        words = self._read_table(plan, "words")
        rows = self._read_table(plan, "rows")
        text_of_word = self.corpus(Needed(words=["text"])).words["text"]
        kept = {"text": self.keep, "word": self.keep[text_of_word], "subword": self.keep[tokens["text"]]}
        # A unit's new number is how many units before it are kept.
        new_numbers = {unit: np.append(0, np.cumsum(mask)) for unit, mask in kept.items()}

        def renumbered(table: pd.DataFrame, keep: np.ndarray, **unit_by_column: str) -> pd.DataFrame:
            """Keep some rows, and renumber the given columns, each of which refers to a unit. -1 stays -1."""
            table = table[keep].reset_index(drop=True)
            columns = {}
            for name, unit in unit_by_column.items():
                old = table[name]
                columns[name] = np.where(old < 0, -1, new_numbers[unit][old]).astype(old.dtype)
            return table.assign(**columns)

        return {
            "tokens": renumbered(tokens, kept["subword"], text="text"),
            "words": renumbered(words, kept["word"], first_token="subword", stop_token="subword"),
            "rows": renumbered(rows, self.keep[rows["text"]], text="text", item=plan.recipe.unit, token="subword"),
        }

    def _read_table(self, plan: ModelPlan, name: str, columns: list[str] | None = None) -> pd.DataFrame:
        """Read one of a model's tables for the whole segment."""
        require_segment(plan, self.source.manifest(), self.segment)
        checksum = plan.segments[self.segment].tables[name]
        return self.source.read_table(plan.table_path(name, self.segment), checksum, columns)


def choose_excerpts(sources: Sequence[StoreSource], where: str | None, limit: int | None) -> list[Excerpt]:
    """Check that the stores can be joined, and return an excerpt for each segment that has a text to copy."""
    manifests = [source.manifest() for source in sources]
    for later in range(1, len(sources)):
        for earlier in range(later):
            require_joinable(manifests[earlier], manifests[later], sources[earlier].location, sources[later].location)
    parsed = parse_where(where)
    conditions = [parsed] if parsed else []
    for source, manifest in zip(sources, manifests, strict=True):
        _require_about_texts(source, manifest, parsed)

    def excerpts_in(store_and_group: tuple[int, range]) -> list[Excerpt]:
        """Filter one group of segments as a whole, and split the mask into one for each segment."""
        store, group = store_and_group
        first_texts = manifests[store].first_texts[group.start : group.stop]
        masks = np.split(passing_texts(sources[store], group, conditions), first_texts[1:] - first_texts[0])
        return [Excerpt(store, sources[store], segment, keep) for segment, keep in zip(group, masks, strict=True)]

    groups = [(store, group) for store, manifest in enumerate(manifests) for group in manifest.groups()]
    excerpts_by_group = with_common_notices(excerpts_in, groups)
    excerpts = [excerpt for excerpt in chain.from_iterable(excerpts_by_group) if excerpt.keep.any()]
    if not excerpts:
        raise ActstoreError(f"No text passes --where {where}.")
    return excerpts if limit is None else _apply_limit(excerpts, limit)


def stage_excerpts(staging: Staging, sources: Sequence[StoreSource], excerpts: Sequence[Excerpt]) -> Manifest:
    """Stage each excerpt's texts as a segment of the copy, and return the copy's manifest.

    Each addition of each store stays an addition. A store's sentences are numbered after those of earlier stores.
    """
    store_names = _store_names(sources)
    segments: list[Segment] = []
    segments_of_earlier_stores: list[Segment] = []
    previous_store = None
    previous_addition = None
    for excerpt in excerpts:
        addition = next(added for added in excerpt.source.manifest().additions if excerpt.segment in added)
        starts_store = excerpt.store != previous_store
        if starts_store:
            segments_of_earlier_stores = list(segments)
        corpus = excerpt.corpus()
        if not excerpt.keep.all():
            # Unused categories go too, so that whoever is given the copy finds no trace of the other texts.
            corpus = corpus.keep_texts(excerpt.keep).without_unused_values()
        if len(sources) > 1:
            corpus = _with_source_store(corpus, store_names[excerpt.store])
        corpus = numbered_after(corpus, segments_of_earlier_stores)
        segments.append(staging.stage(corpus, opens_addition=starts_store or addition != previous_addition))
        previous_store = excerpt.store
        previous_addition = addition
    lineage = lineage_of_copy(sources, [_kept_texts(excerpts, store) for store in range(len(sources))])
    if lineage is not None:
        segments[0] = staging.with_lineage(segments[0], lineage)
    corpus_names = dict.fromkeys(source.manifest().name for source in sources)
    return Manifest("_".join(corpus_names), tuple(segments))


def _kept_texts(excerpts: Sequence[Excerpt], store: int) -> np.ndarray:
    """Return the numbers that the copied texts of one store have there."""
    kept = [np.zeros(0, np.int64)]
    for excerpt in excerpts:
        if excerpt.store == store:
            kept.append(excerpt.source.manifest().first_texts[excerpt.segment] + np.flatnonzero(excerpt.keep))
    return np.concatenate(kept)


def _with_source_store(corpus: Corpus, store_name: str) -> Corpus:
    """Set the column `source_store` of the texts, except for those that have a value from an earlier copy."""
    texts = corpus.texts
    earlier = texts[SOURCE_STORE].array if SOURCE_STORE in texts else repeated("", len(texts))
    names = map_categories(as_strings(earlier), lambda name: name or store_name)
    return replace(corpus, texts=texts.assign(**{SOURCE_STORE: names}))


def inherited_label_digests(sources: Sequence[StoreSource], excerpts: Sequence[Excerpt]) -> DigestsBySource:
    """Gather the sources' digests of the labels that their data files gave, for the segments that are copied whole.

    With these, extracting the same data into the copy does not undo labels that were corrected in the source.
    """
    inherited: DigestsBySource = {}
    for store, source in enumerate(sources):
        new_segment_numbers = {
            excerpt.segment: number
            for number, excerpt in enumerate(excerpts)
            if excerpt.store == store and excerpt.keep.all()
        }
        with suppress(ActstoreError):  # a store need not have this file
            recorded = content_of(source.read_file(LABEL_DIGESTS_PATH))
            for label, digests in digests_for_copy(recorded, new_segment_numbers).items():
                inherited.setdefault(label, {}).update(digests)
    return inherited


def _require_about_texts(source: StoreSource, manifest: Manifest, where: Where | None) -> None:
    """Raise an error if the filter names a column that the texts do not have."""
    if where is None or is_about_texts(where, manifest):
        return
    columns = Columns(SegmentTables(source, manifest.groups()[0], where.names).corpus(), None, "text")
    for name in sorted(where.names):
        _, level = columns.resolve(name)
        if level != "text":
            raise ActstoreError(f"A copy has whole texts, so --where cannot name {name}, which is about words.")


def _apply_limit(excerpts: list[Excerpt], limit: int) -> list[Excerpt]:
    """Narrow the masks in place to `limit` texts from the start of each split, and drop the excerpts left empty."""
    split_tables = [excerpt.corpus(Needed(["split"])).texts.loc[excerpt.keep, ["split"]] for excerpt in excerpts]
    chosen = first_of_each_split(stack_tables(split_tables)["split"], limit)
    ends = np.cumsum([excerpt.keep.sum() for excerpt in excerpts])
    for excerpt, chosen_here in zip(excerpts, np.split(chosen, ends[:-1]), strict=True):
        excerpt.keep[np.flatnonzero(excerpt.keep)] = chosen_here
    return [excerpt for excerpt in excerpts if excerpt.keep.any()]


def _store_names(sources: Sequence[StoreSource]) -> list[str]:
    """Name the stores by their folders, or by their whole locations if two folders have the same name."""
    locations = [source.location.rstrip("/") for source in sources]
    names = [PurePosixPath(location).name.removesuffix(".zarr") for location in locations]
    return names if len(set(names)) == len(names) else locations
