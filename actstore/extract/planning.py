"""All that is decided about one model's extraction before its weights are loaded."""

from functools import cached_property

from actstore.compute.hardware import Hardware
from actstore.corpus.tables import TURNS, Corpus
from actstore.extract.estimate import Estimate
from actstore.extract.layout import (
    FEWEST_PARTITION_ROWS,
    RowLayout,
    label_taken,
    lay_out_rows,
    partition_rows_for,
    require_recipe,
    stored_plan,
)
from actstore.extract.settings import ExtractSettings
from actstore.extract.stretches import Stretches
from actstore.models.capacity import Demand, MemoryPlan
from actstore.models.layers import expected_layers, wanted_points, without_absent
from actstore.models.sources import ModelSource
from actstore.models.text.windows import Windows
from actstore.options import parse_names
from actstore.points import Point
from actstore.store.files import Files
from actstore.store.inventory import Inventory
from actstore.store.plan import Recipe
from actstore.store.records import planned_points
from actstore.store.writer import has_tables

_PARTITIONS_HELD = 3  # a batch may end in the next one while the last is still being written


class ExtractionPlan:
    """`layouts` is shared among revisions, so that they tokenise once."""

    def __init__(
        self,
        files: Files,
        corpus: Corpus,
        source: ModelSource,
        settings: ExtractSettings,
        hardware: Hardware,
        layouts: dict[str, RowLayout],
    ) -> None:
        self.files, self.corpus, self.source, self.settings = files, corpus, source, settings
        self._hardware, self._layouts = hardware, layouts
        self.max_length = source.max_length
        self.stored = stored_plan(files, source.label)
        self.inventory = Inventory.of(files, self.stored) if self.stored else None
        # Whatever this machine would choose, a store that is resumed keeps its own compute type.
        self._compute_dtype = source.compute_dtype or (self.stored.recipe.compute_dtype if self.stored else None)
        if self.stored and self._compute_dtype:
            require_recipe(files, self.stored, settings.recipe(source.backend, self._compute_dtype))
        axes = {name: self._expected_axis(name) for name in parse_names(settings.components)}
        absent = self.stored.provenance.get("absent_layers", {}) if self.stored else {}
        self.points = sorted({*without_absent(wanted_points(axes, settings.layers), absent), *self.earlier_points})

    def made_anew(self) -> "ExtractionPlan":
        return ExtractionPlan(self.files, self.corpus, self.source, self.settings, self._hardware, self._layouts)

    @property
    def earlier_points(self) -> list[Point]:
        """Whatever an earlier extraction left unfinished is finished too."""
        return planned_points(self.stored) if self.stored else []

    @cached_property
    def is_done(self) -> bool:
        """Whether that is certain without running the model: its files, its libraries and its tokens are the same."""
        stored, source = self.stored, self.source
        if stored is None or self.inventory is None:
            return False
        # A filter's columns and a chat's further fields can change while the corpus keeps its identity.
        may_differ = stored.recipe.where or TURNS in self.corpus.spans
        reads_alike = stored.provenance.get("tokenizer") == source.tokenizer_digest and not may_differ
        missing = self.inventory.lacking(self.points)
        if (missing or not reads_alike) and not has_tables(self.files, stored, self.layout.tables):
            raise label_taken(self.files, source.label, "other tokens (its tokenizer or filtered column changed)")
        stamp, versions = source.origin()["stamp"], stored.provenance.get("checked_with", stored.provenance["versions"])
        return (
            not missing
            and bool(stamp)
            and stamp == stored.provenance["stamp"]
            and source.library_versions().items() <= versions.items()
            and all(stored.table_path(name) in self.inventory.sizes for name in stored.tables)
        )

    @cached_property
    def layout(self) -> RowLayout:
        digest = self.source.tokenizer_digest
        if digest not in self._layouts:
            recipe = self.settings.recipe(self.source.backend, "float32")  # rows are the same in any compute type
            self._layouts[digest] = lay_out_rows(self.corpus, self.source.align(self.corpus), recipe)
        return self._layouts[digest]

    @cached_property
    def windows(self) -> Windows:
        return self.source.windows(self.layout.alignment)

    @cached_property
    def memory(self) -> MemoryPlan:
        return self.source.plan_memory(self._demand, self._hardware, self._compute_dtype)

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
        while (
            rows > FEWEST_PARTITION_ROWS
            and self._held_bytes(rows, self.memory.compute_dtype) > self.memory.room_for_rows
        ):
            rows //= 2
        return rows

    @cached_property
    def batch_tokens(self) -> int:
        rows_per_token = len(self.layout.rows) / len(self.layout.tables["tokens"])
        held_per_token = self._row_bytes(self.points, self.memory.compute_dtype) * rows_per_token
        return self.settings.batch_tokens or self.memory.batch_tokens(self._demand, held_per_token)

    def missing(self, points: list[Point]) -> dict[int, list[Point]]:
        """For each partition that lacks some of these points, those that it lacks."""
        if self.inventory:
            return self.inventory.lacking(points)
        return dict.fromkeys(range(-(-len(self.layout.rows) // self.partition_rows)), points)

    def stretches(self, points: list[Point]) -> Stretches:
        return Stretches(self.missing(points), self.layout.rows, self.partition_rows, self.windows, self.batch_tokens)

    def estimate(self) -> Estimate:
        label, download = self.source.label, self.source.download_bytes
        if self.is_done:
            return Estimate([label], 0, 0, 0, 0, 0)
        memory, n_rows = self.memory, len(self.layout.rows)
        disk = sum(
            min(self.partition_rows, n_rows - partition * self.partition_rows)
            * self._row_bytes(points, memory.compute_dtype)
            for partition, points in self.missing(self.points).items()
        )
        tokens = self.stretches(self.points).n_tokens
        held = self._held_bytes(self.partition_rows, memory.compute_dtype)
        on_device = memory.weight_bytes + held + self._demand.batch_bytes(min(self.batch_tokens, tokens))
        on_device = min(on_device, self.settings.max_memory_bytes or on_device)
        if memory.gpu is None:
            return Estimate([label], tokens, disk, download, on_device, download)
        return Estimate([label], tokens, disk, download, held, download, gpu_bytes=on_device)

    @cached_property
    def _demand(self) -> Demand:
        least_rows = self._fixed_partition_rows or FEWEST_PARTITION_ROWS
        longest = int(self.windows.lengths.max())
        return Demand(self.source.architecture.width, longest, lambda dtype: self._held_bytes(least_rows, dtype))

    @property
    def _fixed_partition_rows(self) -> int | None:
        return self.stored.partition_rows if self.stored else self.settings.partition_rows

    def _held_bytes(self, partition_rows: int, compute_dtype: str) -> int:
        rows = min(_PARTITIONS_HELD * partition_rows, len(self.layout.rows))
        is_pooled_in_float32 = self.settings.pool in ("mean", "max")
        return rows * self._row_bytes(self.points, "float32" if is_pooled_in_float32 else compute_dtype)

    def _row_bytes(self, points: list[Point], compute_dtype: str) -> int:
        architecture, known = self.source.architecture, self.stored.components if self.stored else {}
        value_bytes = 4 if self.settings.stored_dtype(compute_dtype) == "float32" else 2

        def of(component: str) -> int:
            if component in known:
                return known[component].row_bytes
            return value_bytes * (architecture.attn_width if component == "attn" else architecture.width)

        return sum(of(component) for component, _ in points)

    def _expected_axis(self, component: str) -> range:
        if self.stored and (known := self.stored.components.get(component)):
            return range(known.first_layer, known.last_layer + 1)
        return expected_layers(component, self.source.architecture, self.source.backend)
