"""Which texts of which stores a copy has, and their tables."""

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
    """The texts that are kept of one segment of one store. They become a segment of the copy."""

    store: int
    source: StoreSource
    index: int
    keep: np.ndarray

    def corpus(self, needed: Needed | None = None) -> Corpus:
        """Read the whole segment, with the texts that are not kept."""
        return self.source.manifest().read_segment(self.index, self.source.read_table, needed)

    def rows_in(self, plan: ModelPlan) -> np.ndarray:
        """The stored rows of those texts."""
        return plan.first_rows[self.index] + np.flatnonzero(self.keep[self._table(plan, "rows", ["text"])["text"]])

    def tables_of(self, plan: ModelPlan) -> dict[str, pd.DataFrame]:
        """A model's, counting only what is kept."""
        tokens, words, rows = (self._table(plan, name) for name in ("tokens", "words", "rows"))
        word_texts = self.corpus(Needed(words=["text"])).words["text"]
        kept = {"text": self.keep, "word": self.keep[word_texts], "subword": self.keep[tokens["text"]]}
        before = {unit: np.append(0, np.cumsum(mask)) for unit, mask in kept.items()}

        def renumbered(table: pd.DataFrame, keep: np.ndarray, **units: str) -> pd.DataFrame:
            table = table[keep].reset_index(drop=True)
            new = {name: np.where(table[name] < 0, -1, before[unit][table[name]]) for name, unit in units.items()}
            return table.assign(**{name: numbers.astype(table[name].dtype) for name, numbers in new.items()})

        return {
            "tokens": renumbered(tokens, kept["subword"], text="text"),
            "words": renumbered(words, kept["word"], first_token="subword", stop_token="subword"),
            "rows": renumbered(rows, self.keep[rows["text"]], text="text", item=plan.recipe.unit, token="subword"),
        }

    def _table(self, plan: ModelPlan, name: str, columns: list[str] | None = None) -> pd.DataFrame:
        require_segment(plan, self.source.manifest(), self.index)
        path, checksum = plan.table_path(name, self.index), plan.segments[self.index].tables[name]
        return self.source.read_table(path, checksum, columns)


def choose_excerpts(sources: Sequence[StoreSource], where: str | None, limit: int | None) -> list[Excerpt]:
    manifests = [source.manifest() for source in sources]
    for later in range(1, len(sources)):
        for earlier in range(later):
            require_joinable(manifests[earlier], manifests[later], sources[earlier].location, sources[later].location)
    conditions = [parsed] if (parsed := parse_where(where)) else []
    for source, manifest in zip(sources, manifests, strict=True):
        _require_about_texts(source, manifest, parsed)

    def passing(place: tuple[int, range]) -> list[Excerpt]:
        store, group = place
        firsts = manifests[store].first_texts[group.start : group.stop]
        keeps = np.split(passing_texts(sources[store], group, conditions), firsts[1:] - firsts[0])
        return [Excerpt(store, sources[store], index, keep) for index, keep in zip(group, keeps, strict=True)]

    places = [(store, group) for store, manifest in enumerate(manifests) for group in manifest.groups()]
    of_groups = with_common_notices(passing, places)
    excerpts = [excerpt for excerpt in chain.from_iterable(of_groups) if excerpt.keep.any()]
    if not excerpts:
        raise ActstoreError(f"No text passes --where {where}.")
    return excerpts if limit is None else _limited(excerpts, limit)


def stage_excerpts(staging: Staging, sources: Sequence[StoreSource], excerpts: Sequence[Excerpt]) -> Manifest:
    names, segments = _store_names(sources), list[Segment]()
    of_other_stores, last_addition = 0, None
    for excerpt in excerpts:
        manifest = excerpt.source.manifest()
        addition = excerpt.store, next(run for run in manifest.additions if excerpt.index in run)
        if last_addition and last_addition[0] != excerpt.store:
            of_other_stores = len(segments)
        corpus = excerpt.corpus()
        if not excerpt.keep.all():
            corpus = corpus.keep_texts(excerpt.keep).without_unused_values()  # a colleague gets no trace of the others
        if len(sources) > 1:
            earlier = (
                corpus.texts[SOURCE_STORE].array if SOURCE_STORE in corpus.texts else repeated("", len(corpus.texts))
            )
            named = map_categories(as_strings(earlier), lambda name, own=names[excerpt.store]: name or own)  # type: ignore[misc]
            corpus = replace(corpus, texts=corpus.texts.assign(**{SOURCE_STORE: named}))
        corpus = numbered_after(corpus, segments[:of_other_stores])
        segments.append(staging.stage(corpus, opens_addition=addition != last_addition))
        last_addition = addition
    return Manifest("_".join(dict.fromkeys(source.manifest().name for source in sources)), tuple(segments))


def inherited_offers(sources: Sequence[StoreSource], excerpts: Sequence[Excerpt]) -> DigestsBySource:
    """Gather what the sources remember of their data, so that extracting it into the copy undoes no correction."""
    inherited: DigestsBySource = {}
    for store, source in enumerate(sources):
        places = {e.index: place for place, e in enumerate(excerpts) if e.store == store and e.keep.all()}
        with suppress(ActstoreError):  # a store need not have this file
            records = content_of(source.read_file(LABEL_DIGESTS_PATH))
            for label, digests in digests_for_copy(records, places).items():
                inherited.setdefault(label, {}).update(digests)
    return inherited


def _require_about_texts(source: StoreSource, manifest: Manifest, where: Where | None) -> None:
    if where and not is_about_texts(where, manifest):
        columns = Columns(SegmentTables(source, manifest.groups()[0], where.names).corpus(), None, "text")
        for name in sorted(where.names):
            if columns.resolve(name)[1] != "text":
                raise ActstoreError(f"A copy has whole texts, so --where cannot name {name}, which is about words.")


def _limited(excerpts: list[Excerpt], limit: int) -> list[Excerpt]:
    def splits_of(excerpt: Excerpt) -> pd.DataFrame:
        return excerpt.corpus(Needed(["split"])).texts.loc[excerpt.keep, ["split"]]

    chosen = first_of_each_split(stack_tables(list(map(splits_of, excerpts)))["split"], limit)
    for excerpt, here in zip(excerpts, np.split(chosen, np.cumsum([e.keep.sum() for e in excerpts])[:-1]), strict=True):
        excerpt.keep[excerpt.keep.copy()] = here
    return [excerpt for excerpt in excerpts if excerpt.keep.any()]


def _store_names(sources: Sequence[StoreSource]) -> list[str]:
    """Their folders' names, or their whole locations where those are not enough."""
    locations = [source.location.rstrip("/") for source in sources]
    names = [PurePosixPath(location).name.removesuffix(".zarr") for location in locations]
    return names if len(set(names)) == len(names) else locations
