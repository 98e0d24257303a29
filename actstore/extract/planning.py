"""All that is decided about one model's extraction before its weights are loaded."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from actstore.compute.hardware import Hardware
from actstore.corpus.alignment import Alignment
from actstore.corpus.tables import TURNS
from actstore.extract.estimate import Estimate
from actstore.extract.layout import FEWEST_PARTITION_ROWS, RowLayout, lay_out_rows, partition_rows_for
from actstore.extract.partition_groups import PartitionGroups
from actstore.extract.reading import SegmentReader
from actstore.extract.settings import ExtractSettings
from actstore.groups import BLENDING_POOLS
from actstore.messages import ActstoreError
from actstore.models.editing import require_edits_fit
from actstore.models.edits import filters_of
from actstore.models.memory.capacity import MemoryPlan, Workload
from actstore.models.sources import ModelSource
from actstore.models.structure.layers import expected_layers, wanted_points, without_absent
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

_PARTITIONS_HELD = 3  # a batch may end in the next one while the last is still being written
_LONGEST_TEXTS = 8  # by their bytes, which only roughly tell their tokens
Layouts = dict[tuple[str, int], RowLayout]  # by tokenizer and segment


@dataclass(frozen=True)
class Lead:
    """The first segment that has rows to run, or else one that is stored. Memory is planned and the trial run on it."""

    index: int
    layout: RowLayout
    windows: Windows


class ExtractionPlan:
    """`layouts` is shared among revisions, so that they tokenise a corpus of one segment once."""

    def __init__(
        self, draft: PendingCorpus, source: ModelSource, settings: ExtractSettings, hardware: Hardware, layouts: Layouts
    ) -> None:
        self.files, self.draft, self.source, self.settings = draft.files, draft, source, settings
        self._hardware, self._layouts = hardware, layouts
        self.max_length = source.max_length
        recipe = settings.recipe(source.backend, "float32")
        self.reader = SegmentReader(
            source, recipe, draft.manifest, draft.staging.read_table, filters_of(settings.edits)
        )
        self.edits = [edit.to_record() for edit in settings.edits]
        require_edits_fit(settings.edits, source.architecture, source.backend)
        self.on_disk = stored_plan(self.files, source.label)  # perhaps with an append that was given up
        self.stored = self.on_disk and self._usable_part(self.on_disk)
        self.inventory = Inventory.of(self.files, self.stored) if self.stored else None
        # Whatever this machine would choose, a store that is resumed keeps its own compute type.
        self._compute_dtype = source.compute_dtype or (self.stored.recipe.compute_dtype if self.stored else None)
        if self.stored and self._compute_dtype:
            require_recipe(self.files, self.stored, settings.recipe(source.backend, self._compute_dtype))
        if self.stored and self.stored.provenance.edits != self.edits:
            raise ActstoreError(
                f"{self.files.location} already holds {source.label} with other edits. Give the same `edits` to add "
                "to it, or store this one under another --name."
            )
        # An append brings texts for whatever the model has, unless it names components or layers itself.
        names_none = settings.append and self.stored and settings.layers is None and not settings.names_components
        self.components = [] if names_none else parse_names(settings.components)
        axes = {name: self._expected_axis(name) for name in self.components}
        absent = self.stored.provenance.absent_layers if self.stored else {}
        self.points = sorted({*without_absent(wanted_points(axes, settings.layers), absent), *self.earlier_points})
        if any(component in OUTPUTS for component, _ in self.points):
            source.require_head()
        if draft.is_append:
            self._require_only_new_texts()

    def made_anew(self) -> "ExtractionPlan":
        return ExtractionPlan(self.draft, self.source, self.settings, self._hardware, self._layouts)

    @property
    def earlier_points(self) -> list[Point]:
        """Whatever an earlier extraction left unfinished is finished too."""
        return planned_points(self.stored) if self.stored else []

    @cached_property
    def is_done(self) -> bool:
        """Whether that is certain without running the model: its files, its libraries and its tokens are the same."""
        stored, source = self.stored, self.source
        if stored is None:
            return False
        for index in self._doubtful_segments(stored):
            self.require_same_tables(index, self._layout(index, keep=not self.draft.manifest.is_segmented))
        stamp = source.origin()["stamp"]
        versions = stored.provenance.checked_with or stored.provenance.versions
        return (
            not self.unfinished_segments(self.points)
            and bool(stamp)
            and stamp == stored.provenance.stamp
            and source.library_versions().items() <= versions.items()
            and (len(stored.segments) == 1 or declared_rows(self.files, stored) == stored.n_rows)
        )

    @cached_property
    def lead(self) -> Lead:
        for index in self.unfinished_segments(self.points):
            if len((layout := self._layout(index, keep=True)).rows.members):
                self.require_same_tables(index, layout)
                return Lead(index, layout, self.source.windows(layout.alignment))
            del self._layouts[self.source.tokenizer_digest, index]
        if self.stored is None:
            where = self.reader.recipe.where
            raise ActstoreError(f"No token passes --where {where}." if where else "The corpus has no tokens.")
        return self.stored_segment(next(n for n, segment in enumerate(self.stored.segments) if segment.rows))

    def stored_segment(self, index: int) -> Lead:
        """From its tables where those are whole, which is quicker than tokenising it."""
        layout = self._layouts.get((self.source.tokenizer_digest, index))
        if layout is None and self.stored and self._has_table_files(self.stored, index):
            alignment = Alignment(*(self.stored.read_table(self.files, name, index) for name in ("tokens", "words")))
            layout = lay_out_rows(self.draft.read_segment(index), alignment, self.reader.recipe)
        layout = layout or self.reader.lay_out(index)
        return Lead(index, layout, self.source.windows(layout.alignment))

    def unfinished_segments(self, points: list[Point]) -> list[int]:
        stored, indices = self.stored, range(len(self.draft.manifest.segments))
        if stored is None:
            return list(indices)
        return [
            index
            for index in indices
            if index >= len(stored.segments)
            or not self._has_table_files(stored, index)
            or self._missing(points, range(*stored.first_rows[index : index + 2]))
        ]

    def require_same_tables(self, index: int, layout: RowLayout) -> None:
        stored = self.stored
        if stored and index < len(stored.segments) and not has_tables(self.files, stored, index, layout.tables):
            raise label_taken_error(
                self.files, self.source.label, "other tokens (its tokenizer or filtered column changed)"
            )

    @cached_property
    def memory(self) -> MemoryPlan:
        return self.source.plan_memory(self.workload, self._hardware, self._compute_dtype)

    @property
    def recipe(self) -> Recipe:
        return self.settings.recipe(self.source.backend, self.memory.compute_dtype)

    @cached_property
    def partition_rows(self) -> int:
        if self._fixed_partition_rows:
            return self._fixed_partition_rows
        # Room for every resid layer at least, since layers can be added later and partitions cannot change.
        every_resid = [("resid", layer) for layer in range(self.source.architecture.n_layers + 1)]
        row_bytes = max(self._row_bytes(points, self.memory.compute_dtype) for points in (self.points, every_resid))
        asked = self.settings.max_memory_bytes
        rows = partition_rows_for(row_bytes, asked and asked // 8)
        # The size is for the store's life, so a small GPU has no say in it: see `gathers_on_host`.
        room = self.memory.host_room_for_rows(self.workload)
        while rows > FEWEST_PARTITION_ROWS and self._held_bytes(rows, self.memory.compute_dtype) > room:
            rows //= 2
        return rows

    @property
    def gathers_on_host(self) -> bool:
        """Tell whether rows leave the GPU batch by batch, since whole partitions do not fit there."""
        held_bytes = self._held_bytes(self.partition_rows, self.memory.compute_dtype)
        return self.memory.gpu is not None and held_bytes > self.memory.device_room_for_rows(self.workload)

    @cached_property
    def buffer_bytes_per_token(self) -> float:
        """The rows that each token of a batch leaves on the device."""
        if self.gathers_on_host:
            return 0
        rows_per_token = len(self.lead.layout.rows) / len(self.lead.layout.tables["tokens"])
        return self._row_bytes(self.points, self.memory.compute_dtype) * rows_per_token

    @cached_property
    def batch_tokens(self) -> int:
        return self.settings.batch_tokens or self.memory.batch_tokens(self.workload, self.buffer_bytes_per_token)

    def stretches(
        self, points: list[Point], first_row: int, layout: RowLayout, windows: Windows
    ) -> PartitionGroups | None:
        """Of one segment. None where it lacks nothing."""
        missing = self._missing(points, range(first_row, first_row + len(layout.rows)))
        if not missing:
            return None
        return PartitionGroups(missing, layout.rows, self.partition_rows, windows, self.batch_tokens, first_row)

    def estimate(self, *, exact: bool = False) -> Estimate:
        """Unless it is `exact`, one segment is tokenised, and the others are taken to be like it."""
        label, download = self.source.label, self.source.download_bytes
        if self.is_done:
            return Estimate([label], 0, 0, 0, 0, 0)
        memory, unfinished = self.memory, self.unfinished_segments(self.points)
        costs = list(self._costs(unfinished if exact else [index for index in unfinished if index <= self.lead.index]))
        tokens, disk = (sum(cost[part] for cost in costs) for part in (0, 1))
        if len(costs) < len(unfinished):
            words = [self.draft.manifest.segments[index].words for index in unfinished]
            factor = sum(words) / max(sum(words[: len(costs)]), 1)
            tokens, disk = int(tokens * factor), int(disk * factor)
        held = self._held_bytes(self.partition_rows, memory.compute_dtype)
        on_device = memory.weight_bytes + memory.batch_bytes(self.workload, min(self.batch_tokens, tokens))
        on_device += 0 if self.gathers_on_host else held
        if memory.gpu is None:
            return Estimate([label], tokens, disk, download, on_device, download)
        return Estimate([label], tokens, disk, download, held, download, gpu_bytes=on_device)

    def _costs(self, indices: list[int]) -> Iterator[tuple[int, int]]:
        """The tokens to run and the bytes to write for each of these segments."""
        firsts, size = list(self.stored.first_rows if self.stored else [0]), self.partition_rows
        for index in indices:
            layout = self.lead.layout if index == self.lead.index else self.reader.lay_out(index)
            rows = range(firsts[index], firsts[index] + len(layout.rows))
            firsts[index + 1 : index + 2] = [rows.stop]
            if not (missing := self._missing(self.points, rows)):
                yield 0, 0
                continue
            windows = self.lead.windows if index == self.lead.index else self.source.windows(layout.alignment)
            tokens = PartitionGroups(missing, layout.rows, size, windows, self.batch_tokens, rows.start).n_tokens
            counts = {n: min(rows.stop, (n + 1) * size) - max(rows.start, n * size) for n in missing}
            dtype = self.memory.compute_dtype
            yield tokens, sum(counts[n] * self._row_bytes(points, dtype, on_disk=True) for n, points in missing.items())

    def _usable_part(self, plan: ModelPlan) -> ModelPlan:
        """An append that was cut short goes on only with the very same data."""
        plan = plan.within(self.draft.manifest)
        appended = range(self.draft.n_kept, len(plan.segments)) if self.draft.is_append else ()
        changed = (index for index in appended if plan.segments[index].read_from != self.reader.read_from(index))
        return plan.up_to(next(changed, len(plan.segments)))

    def _require_only_new_texts(self) -> None:
        files, label = self.files, self.source.label
        if self.stored is None and (others := [other for other in stored_labels(files) if other != label]):
            raise ActstoreError(
                f"{files.location} holds {', '.join(others)}, not {label}. Append with one of those, "
                f"or first extract {label} without --append and --data."
            )
        if self.stored and (new := sorted(set(self.points) - set(self.earlier_points))):
            layers = format_numbers(layer for name, layer in new if name == new[0][0])
            raise ActstoreError(
                f"{files.location} has no {new[0][0]} layer {layers} of {label}, and an append runs only its own "
                "texts. Leave out --components and --layers, or first add those without --append and --data."
            )

    def _doubtful_segments(self, stored: ModelPlan) -> list[int]:
        """Those whose tokens may have changed, though the corpus has kept its identity."""
        # A filter's columns can change, and a chat of the first release can gain further fields.
        rests_on_labels = stored.recipe.where or self.reader.edit_filters or SPANS + TURNS in self.draft.manifest.kinds
        if stored.provenance.tokenizer == self.source.tokenizer_digest and not rests_on_labels:
            return []
        return [n for n, segment in enumerate(stored.segments) if segment.read_from != self.reader.read_from(n)]

    def _layout(self, index: int, *, keep: bool) -> RowLayout:
        key = self.source.tokenizer_digest, index
        layout = self._layouts.get(key) or self.reader.lay_out(index)
        if keep:
            self._layouts[key] = layout
        return layout

    def _has_table_files(self, stored: ModelPlan, index: int) -> bool:
        sizes = self.inventory.sizes if self.inventory else {}
        return all(stored.table_path(name, index) in sizes for name in stored.segments[index].tables)

    def _missing(self, points: list[Point], rows: range) -> dict[int, list[Point]]:
        """For each partition that lacks some of these rows, the points at which it does."""
        if self.inventory and rows.start < self.inventory.plan.n_rows:
            return self.inventory.lacking(points, rows)
        return dict.fromkeys(partitions_of(rows, self.partition_rows), points)

    @cached_property
    def workload(self) -> Workload:
        least_rows = self._fixed_partition_rows or FEWEST_PARTITION_ROWS
        later = [index for index in self.unfinished_segments(self.points) if index > self.lead.index]
        longest = max([int(self.lead.windows.lengths.max()), *map(self._longest_window_of, later)])
        return Workload(
            self.source.architecture.width,
            longest,
            lambda dtype: self._held_bytes(least_rows, dtype),
            is_new_extraction=self.stored is None,
            may_change_dtype=self.stored is None,
        )

    def _longest_window_of(self, index: int) -> int:
        """Tokenise a segment's few longest texts, so that one that cannot fit is refused now and not hours later."""
        corpus = self.draft.read_segment(index)
        sizes = corpus.texts["text"].str.encode("utf-8", "replace").str.len()
        longest_texts = corpus.keep_texts((sizes.rank(method="first", ascending=False) <= _LONGEST_TEXTS).to_numpy())
        n_tokens = self.source.align(longest_texts).tokens["text"].value_counts()
        return min(int(max(n_tokens, default=0)), self.max_length)

    @property
    def _fixed_partition_rows(self) -> int | None:
        return self.stored.partition_rows if self.stored else self.settings.partition_rows

    def _held_bytes(self, partition_rows: int, compute_dtype: str) -> int:
        rows = min(_PARTITIONS_HELD * partition_rows, len(self.lead.layout.rows))
        is_pooled_in_float32 = self.settings.pool in BLENDING_POOLS
        return rows * self._row_bytes(self.points, "float32" if is_pooled_in_float32 else compute_dtype)

    def _row_bytes(self, points: list[Point], compute_dtype: str, *, on_disk: bool = False) -> int:
        known = self.stored.components if self.stored else {}
        usual = self.settings.stored_dtype(compute_dtype).replace("auto", "float16")

        def of(component: str) -> int:
            width = self.source.width_of(component)
            dtype = "float32" if component in OUTPUTS else usual
            if component in known:
                width, dtype = known[component].width, known[component].dtype
            return row_bytes_of(width, "float32" if dtype == "int8" and not on_disk else dtype)

        return sum(of(component) for component, _ in points)

    def _expected_axis(self, component: str) -> range:
        if self.stored and (known := self.stored.components.get(component)):
            return range(known.first_layer, known.last_layer + 1)
        return expected_layers(component, self.source.architecture, self.source.backend)
