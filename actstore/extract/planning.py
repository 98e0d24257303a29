"""Decides everything about one model's extraction before its weights are loaded.

That is what the store lacks, the compute dtype, the sizes of partitions and batches, and the cost. `execution.py`
then carries the plan out.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from actstore.compute.hardware import Hardware
from actstore.corpus.alignment import Alignment
from actstore.corpus.tables import TURNS
from actstore.extract.estimate import Estimate
from actstore.extract.layout import MIN_PARTITION_ROWS, RowLayout, lay_out_rows, partition_rows_for
from actstore.extract.partition_groups import PartitionGroup, PartitionGroups
from actstore.extract.reading import SegmentReader
from actstore.extract.settings import ExtractSettings
from actstore.groups import BLENDING_POOLS
from actstore.messages import ActstoreError
from actstore.models.editing import fitting_edits
from actstore.models.edits import filters_of
from actstore.models.memory.capacity import MemoryPlan, Workload
from actstore.models.sources import ModelSource
from actstore.models.structure.layers import wanted_points, without_absent
from actstore.models.text.previews import describe_first_text
from actstore.models.text.windows import Windows
from actstore.options import format_numbers, parse_names
from actstore.points import OUTPUTS, Point
from actstore.store.activations.inventory import Inventory, partitions_of
from actstore.store.activations.plan import ModelPlan, Recipe, row_bytes_of, stored_labels
from actstore.store.activations.records import planned_points
from actstore.store.corpus.manifest import SPANS
from actstore.store.pending_corpus import PendingCorpus
from actstore.store.writer import has_tables, label_taken_error, require_recipe, stored_plan
from actstore.store.zarr_tree import declared_rows

_BUFFERED_PARTITIONS = 3  # a batch may end in the next partition while the previous one is still being written
_N_LONGEST_TEXTS = 8  # more than one, since they are ranked by bytes, which only roughly tell their tokens
Layouts = dict[tuple[str, int], RowLayout]  # by the tokenizer's digest and the segment's index


@dataclass(frozen=True)
class TokenisedSegment:
    """A segment that is ready to go through the model."""

    index: int
    layout: RowLayout
    windows: Windows


class ExtractionPlan:
    """What one command has to do for one model. Making a plan refuses settings that conflict with the store.

    `layouts` is a cache that all revisions share, so that they tokenise a corpus of one segment only once.

    Attributes:
        corpus: The corpus as the store will have it after this command.
        on_disk: The model's plan as the store has it, which may include an append that was given up. None if new.
        stored: The part of `on_disk` that this extraction builds on.
        inventory: The shards and other files of `stored` that exist.
        components: The components that the settings ask for.
        points: All the points that the model is expected to have afterwards, both new and earlier ones.
        edit_records: The model's edits, in the form that its provenance keeps.
    """

    def __init__(
        self,
        corpus: PendingCorpus,
        source: ModelSource,
        settings: ExtractSettings,
        hardware: Hardware,
        layouts: Layouts,
    ) -> None:
        if settings.edits:
            settings = replace(settings, edits=fitting_edits(settings.edits, source.architecture, source.backend))
        self.files = corpus.files
        self.corpus = corpus
        self.source = source
        self.settings = settings
        self._hardware = hardware
        self._layouts = layouts
        self.max_length = source.max_length
        recipe = settings.recipe(source.backend, "float32")
        self.reader = SegmentReader(
            source, recipe, corpus.manifest, corpus.staging.read_table, filters_of(settings.edits)
        )
        self.edit_records = [edit.for_the_record() for edit in settings.edits]

        self.on_disk = stored_plan(self.files, source.label)
        self.stored = self._usable_part(self.on_disk) if self.on_disk else None
        self.inventory = Inventory.of(self.files, self.stored) if self.stored else None
        self._compute_dtype = source.compute_dtype
        if self.stored:
            # Whatever this machine would choose, a store that is resumed keeps its own compute dtype.
            self._compute_dtype = source.compute_dtype or self.stored.recipe.compute_dtype
            require_recipe(self.files, self.stored, settings.recipe(source.backend, self._compute_dtype))
            if self.stored.provenance.edits != self.edit_records:
                raise ActstoreError(
                    f"{self.files.location} already holds {source.label} with other edits. Give the same `edits` to "
                    "add to it, or store this one under another --name."
                )

        names_points = settings.layers is not None or settings.names_components
        if settings.append and self.stored and not names_points:
            self.components = []  # the append then brings texts for whatever points the model has
        else:
            self.components = parse_names(settings.components)
        axes = {name: self._expected_axis(name) for name in self.components}
        absent_layers = self.stored.provenance.absent_layers if self.stored else {}
        requested_points = without_absent(wanted_points(axes, settings.layers), absent_layers)
        self.points = sorted({*requested_points, *self.earlier_points})
        source.require_components(component for component, _ in self.points)
        source.require_components(edit.component for edit in settings.edits)
        if corpus.is_append:
            self._require_only_new_texts()

    def replan(self) -> "ExtractionPlan":
        """Make the plan again, from what the store holds now."""
        return ExtractionPlan(self.corpus, self.source, self.settings, self._hardware, self._layouts)

    @property
    def earlier_points(self) -> list[Point]:
        """Return the points that earlier extractions asked for. Any that they left unfinished are finished too."""
        return planned_points(self.stored) if self.stored else []

    @cached_property
    def is_done(self) -> bool:
        """Tell whether it is certain, without running the model, that there is nothing to do.

        Nothing may be missing, and the model's files and libraries must be those that the store was checked with.
        If the tokens have changed, this raises an error.
        """
        stored = self.stored
        if stored is None:
            return False
        for index in self._segments_to_recheck(stored):
            layout = self._layout(index, keep=not self.corpus.manifest.is_segmented)
            self.require_same_tables(index, layout)
        stamp = self.source.origin()["stamp"]  # which identifies the model's files, if it has any
        if self.unfinished_segments(self.points):
            return False
        if not stamp or stamp != stored.provenance.stamp:
            return False
        checked_versions = stored.provenance.checked_with or stored.provenance.versions
        has_same_libraries = self.source.library_versions().items() <= checked_versions.items()
        if not has_same_libraries:
            return False
        # With several segments the Zarr metadata is written last, so a run may have stopped just short of it.
        return len(stored.segments) == 1 or declared_rows(self.files, stored) == stored.n_rows

    @cached_property
    def trial_segment(self) -> TokenisedSegment:
        """Return the segment that memory is planned for, and that the model's trial is run on.

        It is the first unfinished segment that has tokens to run, or else the first stored one that has rows.
        """
        for index in self.unfinished_segments(self.points):
            layout = self._layout(index, keep=True)
            if len(layout.rows.members):
                self.require_same_tables(index, layout)
                return TokenisedSegment(index, layout, self.source.windows(layout.alignment))
            del self._layouts[self.source.tokenizer_digest, index]
        if self.stored is None:
            where = self.reader.recipe.where
            raise ActstoreError(f"No token passes --where {where}." if where else "The corpus has no tokens.")
        first_with_rows = next(index for index, segment in enumerate(self.stored.segments) if segment.rows)
        return self.stored_segment(first_with_rows)

    def stored_segment(self, index: int) -> TokenisedSegment:
        """Return a stored segment. Its tokens are read from the store if they are there, which is quicker."""
        layout = self._layouts.get((self.source.tokenizer_digest, index))
        if layout is None and self.stored and self._has_table_files(self.stored, index):
            tokens = self.stored.read_table(self.files, "tokens", index)
            words = self.stored.read_table(self.files, "words", index)
            layout = lay_out_rows(self.corpus.read_segment(index), Alignment(tokens, words), self.reader.recipe)
        if layout is None:
            layout = self.reader.lay_out(index)
        return TokenisedSegment(index, layout, self.source.windows(layout.alignment))

    def windows_of(self, index: int, layout: RowLayout) -> Windows:
        """Return the windows of a segment with this layout. The trial segment's are not cut a second time."""
        if index == self.trial_segment.index:
            return self.trial_segment.windows
        return self.source.windows(layout.alignment)

    def unfinished_segments(self, points: list[Point]) -> list[int]:
        """List the segments that are new to the model, have lost a table, or lack rows at any of these points."""
        stored = self.stored
        unfinished = []
        for index in range(len(self.corpus.manifest.segments)):
            if stored is None or index >= len(stored.segments) or not self._has_table_files(stored, index):
                unfinished.append(index)
                continue
            first_row, stop_row = stored.first_rows[index : index + 2]
            if self._missing(points, range(first_row, stop_row)):
                unfinished.append(index)
        return unfinished

    def require_same_tables(self, index: int, layout: RowLayout) -> None:
        """Refuse a segment's layout if the store already has that segment with other tokens or rows."""
        stored = self.stored
        if stored and index < len(stored.segments) and not has_tables(self.files, stored, index, layout.tables):
            difference = "other tokens (its tokenizer, a filtered column or the reading of its chats changed)"
            raise label_taken_error(self.files, self.source.label, difference)

    @cached_property
    def workload(self) -> Workload:
        """Describe what needs memory besides the weights: the longest window, and the smallest possible buffers."""
        min_rows = self._fixed_partition_rows or MIN_PARTITION_ROWS
        longest_window = int(self.trial_segment.windows.lengths.max())
        for index in self.unfinished_segments(self.points):
            if index > self.trial_segment.index:
                longest_window = max(longest_window, self._longest_window_of(index))
        return Workload(
            self.source.architecture.width,
            longest_window,
            lambda compute_dtype: self._buffer_bytes(min_rows, compute_dtype),
            is_new_extraction=self.stored is None,
            may_change_dtype=self.stored is None,
        )

    @cached_property
    def memory(self) -> MemoryPlan:
        """Decide where the weights go and in which compute dtype, so that the workload fits."""
        return self.source.plan_memory(self.workload, self._hardware, self._compute_dtype)

    @property
    def recipe(self) -> Recipe:
        return self.settings.recipe(self.source.backend, self.memory.compute_dtype)

    @cached_property
    def partition_rows(self) -> int:
        """Return the rows per partition: those of the store or the settings, or else as many as suit the memory."""
        if self._fixed_partition_rows:
            return self._fixed_partition_rows
        compute_dtype = self.memory.compute_dtype
        # Leave room for every resid layer at least, since layers can be added later and partitions cannot change.
        every_resid = [("resid", layer) for layer in range(self.source.architecture.n_layers + 1)]
        row_bytes = max(self._row_bytes(self.points, compute_dtype), self._row_bytes(every_resid, compute_dtype))
        max_memory = self.settings.max_memory_bytes
        max_partition_bytes = None if max_memory is None else max_memory // 8
        rows = partition_rows_for(row_bytes, max_partition_bytes)
        # The size is for the store's life, so a small GPU has no say in it: see `gathers_on_host`.
        room = self.memory.host_room_for_rows(self.workload)
        while rows > MIN_PARTITION_ROWS and self._buffer_bytes(rows, compute_dtype) > room:
            rows //= 2
        return rows

    @property
    def gathers_on_host(self) -> bool:
        """Tell whether rows leave the GPU batch by batch, since whole partitions do not fit there."""
        buffer_bytes = self._buffer_bytes(self.partition_rows, self.memory.compute_dtype)
        return self.memory.gpu is not None and buffer_bytes > self.memory.device_room_for_rows(self.workload)

    @cached_property
    def buffer_bytes_per_token(self) -> float:
        """Return the bytes of rows that each token of a batch leaves, on average, on the model's device."""
        if self.gathers_on_host:
            return 0
        layout = self.trial_segment.layout
        rows_per_token = len(layout.rows) / len(layout.tables["tokens"])
        return self._row_bytes(self.points, self.memory.compute_dtype) * rows_per_token

    @cached_property
    def batch_tokens(self) -> int:
        """Return the size of a batch: the one in the settings, or else the one that suits the memory."""
        return self.settings.batch_tokens or self.memory.batch_tokens(self.workload, self.buffer_bytes_per_token)

    def partition_groups(
        self, points: list[Point], first_row: int, layout: RowLayout, windows: Windows
    ) -> list[PartitionGroup]:
        """List the partition groups that a segment, whose rows start at `first_row`, still needs at these points."""
        missing = self._missing(points, range(first_row, first_row + len(layout.rows)))
        if not missing:
            return []
        return list(PartitionGroups(missing, layout.rows, self.partition_rows, windows, self.batch_tokens, first_row))

    def estimate(self, *, exact: bool = False) -> Estimate:
        """Estimate the cost of what is missing.

        With `exact`, every unfinished segment is tokenised. Otherwise only those up to the trial segment are, and
        their cost is scaled up by the number of words.
        """
        labels = [self.source.label]
        download_bytes = self.source.download_bytes
        if self.is_done:
            return Estimate(labels, 0, 0, 0, 0, 0)
        memory = self.memory
        unfinished = self.unfinished_segments(self.points)
        measured = unfinished if exact else [index for index in unfinished if index <= self.trial_segment.index]
        tokens, disk_bytes = self._cost_of(measured)
        if len(measured) < len(unfinished):
            words = [self.corpus.manifest.segments[index].words for index in unfinished]
            factor = sum(words) / max(sum(words[: len(measured)]), 1)
            tokens = int(tokens * factor)
            disk_bytes = int(disk_bytes * factor)

        buffer_bytes = self._buffer_bytes(self.partition_rows, memory.compute_dtype)
        device_bytes = memory.weight_bytes + memory.batch_bytes(self.workload, min(self.batch_tokens, tokens))
        if not self.gathers_on_host:
            device_bytes += buffer_bytes
        uses_gpu = memory.gpu is not None
        return Estimate(
            labels,
            tokens,
            disk_bytes,
            download_bytes,
            memory_bytes=buffer_bytes if uses_gpu else device_bytes,
            peak_download_bytes=download_bytes,
            gpu_bytes=device_bytes if uses_gpu else 0,
        )

    def describe_first_text(self) -> str:
        """Show the first text that the command brings, as the model reads it."""
        first_text = self.corpus.read_segment(self.corpus.n_kept).texts_between(0, 1)
        ids = self.source.align(first_text).tokens["token_id"].tolist()
        return describe_first_text(self.source.tokenizer, ids)

    def _cost_of(self, indices: list[int]) -> tuple[int, int]:
        """Return the tokens to run and the bytes to write for what these segments lack. `indices` must ascend."""
        first_rows = list(self.stored.first_rows) if self.stored else [0]
        partition_rows = self.partition_rows
        tokens = 0
        disk_bytes = 0
        for index in indices:
            layout = self.trial_segment.layout if index == self.trial_segment.index else self.reader.lay_out(index)
            rows = range(first_rows[index], first_rows[index] + len(layout.rows))
            first_rows[index + 1 : index + 2] = [rows.stop]  # which appends it, if the segment is new
            missing = self._missing(self.points, rows)
            if not missing:
                continue
            windows = self.windows_of(index, layout)
            tokens += PartitionGroups(
                missing, layout.rows, partition_rows, windows, self.batch_tokens, rows.start
            ).n_tokens
            for partition, points in missing.items():
                start = max(rows.start, partition * partition_rows)
                stop = min(rows.stop, (partition + 1) * partition_rows)
                disk_bytes += (stop - start) * self._row_bytes(points, self.memory.compute_dtype, on_disk=True)
        return tokens, disk_bytes

    def _usable_part(self, model_plan: ModelPlan) -> ModelPlan:
        """Return a stored plan without the segments that an unfinished append of other data left in it.

        An append that was cut short is continued only if it is given the very same data again.
        """
        model_plan = model_plan.within(self.corpus.manifest)
        if self.corpus.is_append:
            for index in range(self.corpus.n_kept, len(model_plan.segments)):
                if model_plan.segments[index].read_from != self.reader.input_digest(index):
                    return model_plan.up_to(index)
        return model_plan

    def _require_only_new_texts(self) -> None:
        """Refuse an append that also brings a new model or new points, which the stored texts would then lack."""
        location = self.files.location
        label = self.source.label
        if self.stored is None:
            others = [other for other in stored_labels(self.files) if other != label]
            if others:
                raise ActstoreError(
                    f"{location} holds {', '.join(others)}, not {label}. Append with one of those, "
                    f"or first extract {label} without --append and --data."
                )
            return
        new_points = sorted(set(self.points) - set(self.earlier_points))
        if new_points:
            component = new_points[0][0]
            layers = format_numbers(layer for name, layer in new_points if name == component)
            raise ActstoreError(
                f"{location} has no {component} layer {layers} of {label}, and an append runs only its own "
                "texts. Leave out --components and --layers, or first add those without --append and --data."
            )

    def _segments_to_recheck(self, stored: ModelPlan) -> list[int]:
        """List the stored segments whose tokens or rows may have changed, though the corpus has kept its identity."""
        # A filter's columns can change, and a chat of the first release can gain further fields.
        has_filter = bool(stored.recipe.where or self.reader.edit_filters)
        has_chats = SPANS + TURNS in self.corpus.manifest.kinds
        has_same_tokenizer = stored.provenance.tokenizer == self.source.tokenizer_digest
        if has_same_tokenizer and not has_filter and not has_chats:
            return []
        return [
            index
            for index, segment in enumerate(stored.segments)
            if segment.read_from != self.reader.input_digest(index)
        ]

    def _layout(self, index: int, *, keep: bool) -> RowLayout:
        """Return a segment's layout from the shared cache, or else tokenise it. `keep` adds it to the cache."""
        key = (self.source.tokenizer_digest, index)
        layout = self._layouts.get(key)
        if layout is None:
            layout = self.reader.lay_out(index)
        if keep:
            self._layouts[key] = layout
        return layout

    def _has_table_files(self, stored: ModelPlan, index: int) -> bool:
        """Tell whether the store has a file for each of the model's tables of this segment."""
        file_sizes = self.inventory.sizes if self.inventory else {}
        return all(stored.table_path(name, index) in file_sizes for name in stored.segments[index].tables)

    def _missing(self, points: list[Point], rows: range) -> dict[int, list[Point]]:
        """Map each partition that lacks some of these rows to the points at which it lacks them."""
        if self.inventory and rows.start < self.inventory.plan.n_rows:
            return self.inventory.lacking(points, rows)
        return dict.fromkeys(partitions_of(rows, self.partition_rows), points)

    def _longest_window_of(self, index: int) -> int:
        """Estimate the length of a segment's longest window, by tokenising only its few longest texts.

        A text that cannot fit in memory is then refused now, and not hours later.
        """
        corpus = self.corpus.read_segment(index)
        text_bytes = corpus.texts["text"].str.encode("utf-8", "replace").str.len()
        is_among_longest = text_bytes.rank(method="first", ascending=False) <= _N_LONGEST_TEXTS
        longest_texts = corpus.keep_texts(is_among_longest.to_numpy())
        tokens_per_text = self.source.align(longest_texts).tokens["text"].value_counts()
        return min(int(max(tokens_per_text, default=0)), self.max_length)

    @property
    def _fixed_partition_rows(self) -> int | None:
        """Return the rows per partition if the store or the settings fix them, or None if they are to be chosen."""
        return self.stored.partition_rows if self.stored else self.settings.partition_rows

    def _buffer_bytes(self, partition_rows: int, compute_dtype: str) -> int:
        """Return the memory taken by rows that are being gathered or written, with partitions of this size."""
        n_rows = min(_BUFFERED_PARTITIONS * partition_rows, len(self.trial_segment.layout.rows))
        if self.settings.pool in BLENDING_POOLS:  # these are accumulated in float32
            compute_dtype = "float32"
        return n_rows * self._row_bytes(self.points, compute_dtype)

    def _row_bytes(self, points: list[Point], compute_dtype: str, *, on_disk: bool = False) -> int:
        """Return the size of one row at all these points together, in memory or else `on_disk`."""
        stored_components = self.stored.components if self.stored else {}
        default_dtype = self.settings.stored_dtype(compute_dtype)
        if default_dtype == "auto":
            default_dtype = "float16"  # the likely choice
        total = 0
        for component, _ in points:
            width = self.source.width_of(component)
            dtype = "float32" if component in OUTPUTS else default_dtype
            if component in stored_components:
                width = stored_components[component].width
                dtype = stored_components[component].dtype
            if dtype == "int8" and not on_disk:
                dtype = "float32"  # rows are packed only once they are complete
            total += row_bytes_of(width, dtype)
        return total

    def _expected_axis(self, component: str) -> range:
        """Return all the layers that a component can have, from the store or else from the model's config."""
        if self.stored and component in self.stored.components:
            stored = self.stored.components[component]
            return range(stored.first_layer, stored.last_layer + 1)
        return self.source.layers_of(component)
