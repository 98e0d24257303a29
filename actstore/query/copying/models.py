"""One model's part in a copy: its plan there, and its rows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from actstore.compute.cluster import Cluster
from actstore.compute.jobs import Job, run_jobs
from actstore.compute.progress import progress_bar
from actstore.corpus.tables import digest_of
from actstore.groups import Groups, blocks
from actstore.messages import ActstoreError
from actstore.options import parse_names
from actstore.points import Point
from actstore.query.copying.settings import CopySettings
from actstore.query.copying.texts import Excerpt
from actstore.query.selecting.selection import choose_layers
from actstore.query.selecting.where import parse_where
from actstore.query.sources.base import Layer, StoreSource, require_segment
from actstore.query.sources.matching import same_model_in
from actstore.store.activations.comparing import holds_values
from actstore.store.activations.inventory import Inventory
from actstore.store.activations.packing import SAMPLE_ROWS, Scaling
from actstore.store.activations.partitions import PartitionWriter
from actstore.store.activations.plan import DTYPES, Component, ModelPlan, Recipe, chunk_rows_for
from actstore.store.activations.provenance import Provenance
from actstore.store.activations.records import packing_errors, planned_points
from actstore.store.corpus.manifest import Manifest
from actstore.store.io.files import Files
from actstore.store.writer import (
    has_tables,
    label_taken_error,
    remove_model_files,
    require_recipe,
    save_plan,
    stored_plan,
    with_components,
    with_segment,
)
from actstore.store.zarr_tree import write_tree

_PARTITIONS_PER_WORKER_AND_GRAPH = 16
_DENSE_BYTES = 64 << 20  # of a sparse component at once
Pieces = list[tuple[int, np.ndarray]]  # the rows of one partition: runs of them, each with the store that it is in


class ModelCopy:
    """Making one checks everything, and writes nothing."""

    def __init__(
        self, sources: Sequence[StoreSource], first: ModelPlan, excerpts: Sequence[Excerpt], settings: CopySettings
    ) -> None:
        must_match = [field.name for field in fields(Recipe) if field.name != "dtype" or not settings.dtype]
        self._sources, self._excerpts, self.label = sources, excerpts, first.label
        self._plans = [first, *(same_model_in(source, first, must_match) for source in sources[1:])]
        self._require_same_reading()
        names = parse_names(settings.component or list(first.components))
        self._layers = {name: choose_layers(first, name, settings.layers) for name in names}
        self._readers = {name: self._readers_of(name, layers) for name, layers in self._layers.items()}
        components = {name: self._component(name, settings.dtype) for name in names}
        recipe = replace(first.recipe, dtype=settings.dtype or first.recipe.dtype)
        self._plan = replace(first, recipe=recipe, provenance=self._provenance(), components=components, segments=())

    def require_room_in(self, files: Files) -> ModelPlan | None:
        """The plan of an earlier copy of the same, to go on with."""
        if stored := stored_plan(files, self.label):
            require_recipe(files, stored, self._plan.recipe)
            ours, theirs = self._plan.provenance.identity, stored.provenance.identity
            if not ours.has_weights_of(theirs) or ours.difference_from(theirs, stored.recipe.compute_dtype):
                raise label_taken_error(files, self.label, "other values")
            if len(stored.segments) != len(self._excerpts) or not all(
                has_tables(files, stored, index, excerpt.tables_of(self._plans[excerpt.store]))
                for index, excerpt in enumerate(self._excerpts)
            ):
                raise label_taken_error(files, self.label, "other tokens")
        return stored

    def require_same_array_in(self, files: Files) -> None:
        """An array has no weights to be known by, so the rows that an earlier copy wrote are compared with its own."""
        stored = stored_plan(files, self.label)
        if stored is None or stored.recipe.backend != "array":
            return
        stores = np.concatenate([np.full(len(rows), store) for store, rows in self._pieces()])
        rows = np.concatenate([rows for _, rows in self._pieces()])

        def read(readers: list[dict[int, Layer]], layer: int, some: slice) -> np.ndarray:
            pieces = [(store, rows[some][stores[some] == store]) for store in np.unique(stores[some]).tolist()]
            return _read(readers, layer, pieces, "float32")

        for name, layer in planned_points(stored):
            if not all((name, layer) in planned_points(plan) for plan in self._plans):
                continue  # it came from a fuller copy of the same array
            if not holds_values(files, stored, name, layer, partial(read, self._readers_of(name, [layer]), layer)):
                raise label_taken_error(files, self.label, "other values")

    def write(self, files: Files, manifest: Manifest, cluster: Cluster) -> None:
        """For whoever holds the model's lock."""
        stored, plan = self.require_room_in(files), self._plan
        if stored:
            errors = _merged(stored.provenance.earlier_errors or {}, plan.provenance.earlier_errors or {})
            plan = with_components(
                replace(stored, provenance=replace(stored.provenance, earlier_errors=errors)), plan.components
            )
        else:
            remove_model_files(files, self.label)
        for index, (excerpt, segment) in enumerate(zip(self._excerpts, manifest.segments, strict=True)):
            plan = with_segment(files, plan, index, excerpt.tables_of(self._plans[excerpt.store]), segment.identity, "")
        write_tree(files, plan, manifest)
        if stored is None or plan.as_json() != stored.as_json():
            save_plan(files, plan)
        missing = Inventory.of(files, plan).lacking(planned_points(self._plan), range(plan.n_rows))
        jobs = (
            Job(
                partial(_copy_partition, files, plan, self._readers, number, pieces, missing[number]),
                uses_every_core=True,
            )
            for number, pieces in enumerate(self._partitions(plan.partition_rows))
            if number in missing
        )
        with progress_bar(f"Copying {self.label}", len(missing), "partitions") as bar:
            while some := list(islice(jobs, _PARTITIONS_PER_WORKER_AND_GRAPH * cluster.n_workers)):
                run_jobs(cluster, some, lambda *_: bar.update())

    def _require_same_reading(self) -> None:
        first = self._plans[0]
        for excerpt in self._excerpts:
            require_segment(self._plans[excerpt.store], excerpt.source.manifest(), excerpt.index)
        for source, plan in zip(self._sources, self._plans, strict=True):
            if plan.provenance.chat_template != first.provenance.chat_template:
                raise ActstoreError(f"{source.location} has {first.label} with another chat template.")
        where = parse_where(first.recipe.where)
        is_whole = len(self._excerpts) == len(first.segments) and all(e.keep.all() for e in self._excerpts)
        if where and "text" in where.names and (len(self._sources) > 1 or not is_whole):
            raise ActstoreError(f"{first.label} was extracted where {where}, and a copy numbers its texts anew.")
        if not any(len(excerpt.rows_in(self._plans[excerpt.store])) for excerpt in self._excerpts):
            raise ActstoreError(f"{first.label} has no rows of these texts. Leave it out with --model.")

    def _readers_of(self, name: str, layers: list[int]) -> list[dict[int, Layer]]:
        readers, first = [], self._plans[0].components[name]
        for source, plan in zip(self._sources, self._plans, strict=True):
            try:
                choose_layers(plan, name, layers)
                readers.append(source.readers(plan, name, layers))
            except ActstoreError as error:
                raise type(error)(f"In {source.location}: {error}") from error
            if (plan.components[name].width, plan.components[name].heads) != (first.width, first.heads):
                raise ActstoreError(f"{source.location} has {name} of {plan.label} in another width.")
        return readers

    def _component(self, name: str, asked: str | None) -> Component:
        of_stores = [plan.components[name] for plan in self._plans]
        first, held = of_stores[0], sorted((component.dtype for component in of_stores), key=DTYPES.index)
        dtype = asked or held[0]
        if asked and DTYPES.index(asked) < DTYPES.index(held[-1]):
            raise ActstoreError(
                f"{self.label} is stored as {held[-1]}, and --dtype {asked} cannot bring back what that lost."
            )
        if first.sparse and dtype != first.dtype:
            raise ActstoreError(f"{self.label} is sparse, and stays {first.dtype}. Copy it without --dtype.")
        scalings = {
            str(n): first.scalings.get(str(n)) or self._scaling(name, n) for n in self._layers[name] if dtype == "int8"
        }
        return replace(
            first,
            layers=sorted(self._layers[name]),
            dtype=dtype,
            compressed=dtype == "float32" and any(component.compressed for component in of_stores),
            chunk_rows=chunk_rows_for(first.width, dtype, self._plans[0].partition_rows, sparse=first.sparse),
            scalings=scalings,
        )

    def _scaling(self, name: str, layer: int) -> str:
        return str(Scaling.of(_read(self._readers[name], layer, next(self._partitions(SAMPLE_ROWS)), "float32")))

    def _provenance(self) -> Provenance:
        """The first store's, less what the others do not share."""
        first, *others = (plan.provenance for plan in self._plans)
        provenance = first
        if any(other.stamp != first.stamp for other in others):
            provenance = replace(provenance, stamp=None)
        if any(other.tokenizer != first.tokenizer for other in others):
            provenance = replace(provenance, tokenizer=None)
        if others and self._plans[0].recipe.backend == "array":
            fingerprint = digest_of([of_store.fingerprint for of_store in (first, *others)])
            provenance = replace(provenance, fingerprint=fingerprint)
        errors = (packing_errors(plan, s.progress(plan)) for s, plan in zip(self._sources, self._plans, strict=True))
        return replace(provenance, earlier_errors=_merged(*errors), copied_from=[s.location for s in self._sources])

    def _pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        return ((excerpt.store, excerpt.rows_in(self._plans[excerpt.store])) for excerpt in self._excerpts)

    def _partitions(self, size: int) -> Iterator[Pieces]:
        pieces: Pieces = []
        room = size
        for store, rows in self._pieces():
            while len(rows):
                pieces.append((store, rows[:room]))
                rows, room = rows[room:], room - len(rows[:room])
                if not room:
                    yield pieces
                    pieces, room = [], size
        if pieces:
            yield pieces


def _merged(*errors: Mapping[str, Mapping[str, float]]) -> dict[str, dict[str, float]]:
    """The largest of each component and layer."""
    merged: dict[str, dict[str, float]] = {}
    for name, by_layer in (item for of_store in errors for item in of_store.items()):
        known = merged.setdefault(name, {})
        known |= {layer: max(error, known.get(layer, 0.0)) for layer, error in by_layer.items()}
    return merged


def _copy_partition(
    files: Files,
    plan: ModelPlan,
    readers: Mapping[str, list[dict[int, Layer]]],
    number: int,
    pieces: Pieces,
    points: list[Point],
) -> None:
    with PartitionWriter(files, plan) as writer:
        for name, layer in points:
            component = plan.components[name]
            if component.sparse:
                values = _read_sparse(readers[name], layer, pieces, component.width)
            else:
                values = _read(readers[name], layer, pieces, component.value_dtype)
            writer.submit(number * plan.partition_rows, (name, layer), nullcontext(values), points)


def _read(readers: list[dict[int, Layer]], layer: int, pieces: Pieces, dtype: str) -> np.ndarray:
    parts = []
    for store, rows in pieces:
        reader = readers[store][layer]
        values = reader.read(Groups.of_singles(rows), "last", np.empty((len(rows), reader.width), reader.dtype))
        try:
            with np.errstate(over="raise"):
                parts.append(values.astype(dtype, copy=False))
        except FloatingPointError as error:
            raise ActstoreError(
                f"Layer {layer} overflows: float16 ends at 65,504. Remove the copy, and use --dtype int8 or none."
            ) from error
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _read_sparse(readers: list[dict[int, Layer]], layer: int, pieces: Pieces, width: int) -> Any:
    from scipy import sparse

    few = ([(store, rows[part])] for store, rows in pieces for part in blocks(len(rows), _DENSE_BYTES // (4 * width)))
    return sparse.vstack([sparse.csr_array(_read(readers, layer, piece, "float32")) for piece in few], "csr")
