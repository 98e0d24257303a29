"""Reads segments of the corpus for a model: tokenises them and lays out their rows, here or on the workers."""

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
    """Everything that is needed to lay out any segment's rows for one model. It can be sent to a worker."""

    source: ModelSource
    recipe: Recipe  # its compute dtype does not matter, since rows are laid out the same in any
    manifest: Manifest
    read_table: ReadTable
    edit_filters: Sequence[str]  # the filters with which the model's edits choose their tokens

    def lay_out(self, index: int) -> RowLayout:
        """Read and tokenise a segment, mark the tokens that edits select, and lay out its rows."""
        corpus = self.manifest.read_segment(index, self.read_table)
        alignment = with_edited_tokens(corpus, self.source.align(corpus), self.edit_filters)
        return lay_out_rows(corpus, alignment, self.recipe)

    def input_digest(self, index: int) -> str:
        """Digest the tokenizer and a segment's corpus tables. While this is unchanged, so is the segment's layout.

        The store keeps it as the segment's `read_from`.
        """
        checksums = [entry["checksum"] for entry in self.manifest.segments[index].tables.values()]
        return digest_of([self.source.tokenizer_digest], checksums)

    def lay_out_in_groups(self, indices: Sequence[int], cluster: Cluster) -> Iterator[dict[int, RowLayout]]:
        """Yield these segments' layouts by index, a few at a time so that memory does not grow with the corpus.

        A group has one segment for each worker. Without workers it has one, and a thread lays out the next meanwhile.
        """
        if cluster.client is None:
            yield from prefetched(lambda index: {index: self.lay_out(index)}, indices)
            return
        for block in blocks(len(indices), cluster.n_workers):
            group = indices[block]
            jobs = [Job(partial(self.lay_out, index)) for index in group]
            layouts_by_job: dict[int, RowLayout] = {}
            run_jobs(cluster, jobs, layouts_by_job.__setitem__)
            yield {index: layouts_by_job[job] for job, index in enumerate(group)}
