"""A segment as a model reads it: tokenised, with its rows laid out. That is done in this process or on the workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job, prefetched, run_jobs
from actstore.corpus.tables import digest_of
from actstore.extract.layout import RowLayout, lay_out_rows
from actstore.groups import blocks
from actstore.models.sources import ModelSource
from actstore.query.selecting.units import with_edited_tokens
from actstore.store.activations.plan import Recipe
from actstore.store.corpus.manifest import Manifest, ReadTable


@dataclass(frozen=True)
class SegmentReader:
    source: ModelSource
    recipe: Recipe  # rows are the same in any compute type
    manifest: Manifest
    read_table: ReadTable
    edit_filters: Sequence[str]

    def lay_out(self, index: int) -> RowLayout:
        corpus = self.manifest.read_segment(index, self.read_table)
        alignment = with_edited_tokens(corpus, self.source.align(corpus), self.edit_filters)
        return lay_out_rows(corpus, alignment, self.recipe)

    def read_from(self, index: int) -> str:
        """Equal where its tables are sure to come out the same."""
        checksums = [entry["checksum"] for entry in self.manifest.segments[index].tables.values()]
        return digest_of([self.source.tokenizer_digest], checksums)

    def in_waves(self, indices: Sequence[int], cluster: Cluster) -> Iterator[dict[int, RowLayout]]:
        """A segment for each worker, so that memory does not grow with the corpus. Without any, one is read ahead."""
        if cluster.client is None:
            yield from prefetched(lambda index: {index: self.lay_out(index)}, indices)
            return
        for wave in (indices[part] for part in blocks(len(indices), cluster.n_workers)):
            layouts: dict[int, RowLayout] = {}
            run_jobs(cluster, [Job(partial(self.lay_out, index)) for index in wave], layouts.__setitem__)
            yield {index: layouts[place] for place, index in enumerate(wave)}
