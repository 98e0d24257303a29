"""Copies one model: makes its plan in the new store, and fills that plan's partitions with the source stores' rows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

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

_JOBS_PER_WORKER = 16  # how many partitions are handed to the cluster at once, for each worker
_MAX_DENSE_BYTES = 64 << 20  # how much of a sparse component is held in dense form at once
ReadersByStore = list[dict[int, Layer]]  # one component's readers in each source store, by layer


class SourceRows(NamedTuple):
    """Some of a model's rows in one of the source stores."""

    store: int  # the store's position among the sources
    rows: np.ndarray


class ModelCopy:
    """The copy of one model. Making one checks that the sources agree on the model, and writes nothing.

    `first` is the model's plan in the first source. An excerpt is the texts that are kept from one source segment.
    """

    def __init__(
        self, sources: Sequence[StoreSource], first: ModelPlan, excerpts: Sequence[Excerpt], settings: CopySettings
    ) -> None:
        self.label = first.label
        self._sources = sources
        self._excerpts = excerpts
        must_match = [field.name for field in fields(Recipe)]
        if settings.dtype:  # every source is then converted
            must_match.remove("dtype")
        self._source_plans = [first, *(same_model_in(source, first, must_match) for source in sources[1:])]
        self._require_copyable()
        names = parse_names(settings.component or list(first.components))
        self._layers = {name: choose_layers(first, name, settings.layers) for name in names}
        self._readers = {name: self._open_readers(name, layers) for name, layers in self._layers.items()}
        components = {name: self._plan_component(name, settings.dtype) for name in names}
        recipe = replace(first.recipe, dtype=settings.dtype or first.recipe.dtype)
        # `write` adds the segments.
        self._plan = replace(first, recipe=recipe, provenance=self._provenance(), components=components, segments=())

    def check_earlier_copy(self, files: Files) -> ModelPlan | None:
        """Return the plan that the destination already has under this label, if any, so that it can be resumed.

        Raise an error if that plan has another recipe, another model or other tokens.
        """
        stored = stored_plan(files, self.label)
        if stored is None:
            return None
        require_recipe(files, stored, self._plan.recipe)
        ours = self._plan.provenance.identity
        theirs = stored.provenance.identity
        if not ours.has_weights_of(theirs) or ours.difference_from(theirs, stored.recipe.compute_dtype):
            raise label_taken_error(files, self.label, "other values")
        if len(stored.segments) != len(self._excerpts):
            raise label_taken_error(files, self.label, "other tokens")
        for index, excerpt in enumerate(self._excerpts):
            if not has_tables(files, stored, index, excerpt.model_tables(self._source_plans[excerpt.store])):
                raise label_taken_error(files, self.label, "other tokens")
        return stored

    def require_same_array_in(self, files: Files) -> None:
        """Raise an error if the destination has an imported array under this label, with other values than ours.

        An array has no weights to be known by, so the rows that an earlier copy wrote are compared with the sources'.
        """
        stored = stored_plan(files, self.label)
        if stored is None or not stored.is_imported:
            return
        # For each row of the copy, these give its source store and its number there.
        pieces = list(self._source_rows())
        stores = np.concatenate([np.full(len(piece.rows), piece.store) for piece in pieces])
        rows = np.concatenate([piece.rows for piece in pieces])

        def read_expected(readers: ReadersByStore, layer: int, block: slice) -> np.ndarray:
            in_block = [
                SourceRows(store, rows[block][stores[block] == store]) for store in np.unique(stores[block]).tolist()
            ]
            return _read_dense(readers, layer, in_block, "float32")

        for name, layer in planned_points(stored):
            if not all((name, layer) in planned_points(plan) for plan in self._source_plans):
                continue  # it came from a fuller copy of the same array
            readers = self._open_readers(name, [layer])
            if not holds_values(files, stored, name, layer, partial(read_expected, readers, layer)):
                raise label_taken_error(files, self.label, "other values")

    def write(self, files: Files, manifest: Manifest, cluster: Cluster) -> None:
        """Write the model's plan, and then the partitions that the destination lacks. The caller holds its lock."""
        plan = self._write_plan(files, manifest)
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
            while True:
                next_jobs = list(islice(jobs, _JOBS_PER_WORKER * cluster.n_workers))
                if not next_jobs:
                    break
                run_jobs(cluster, next_jobs, lambda *_: bar.update())

    def _write_plan(self, files: Files, manifest: Manifest) -> ModelPlan:
        """Write the model's tables, Zarr metadata and plan, and return the plan. It keeps an earlier copy's layers."""
        stored = self.check_earlier_copy(files)
        plan = self._plan
        if stored:
            errors = _largest_errors(stored.provenance.earlier_errors or {}, plan.provenance.earlier_errors or {})
            provenance = replace(stored.provenance, earlier_errors=errors)
            plan = with_components(replace(stored, provenance=provenance), plan.components)
        else:
            remove_model_files(files, self.label)
        for index, (excerpt, segment) in enumerate(zip(self._excerpts, manifest.segments, strict=True)):
            tables = excerpt.model_tables(self._source_plans[excerpt.store])
            plan = with_segment(files, plan, index, tables, segment.identity, "")
        write_tree(files, plan, manifest)
        if stored is None or plan.as_json() != stored.as_json():
            save_plan(files, plan)
        return plan

    def _require_copyable(self) -> None:
        """Raise an error if the model lacks these texts, or if its template or its filter would be wrong in a copy."""
        plans = self._source_plans
        first = plans[0]
        for excerpt in self._excerpts:
            require_segment(plans[excerpt.store], excerpt.source.manifest(), excerpt.segment)
        for source, plan in zip(self._sources, plans, strict=True):
            if plan.provenance.chat_template != first.provenance.chat_template:
                raise ActstoreError(f"{source.location} has {first.label} with another chat template.")
        where = parse_where(first.recipe.where)
        keeps_text_numbers = (
            len(self._sources) == 1
            and len(self._excerpts) == len(first.segments)
            and all(excerpt.keep.all() for excerpt in self._excerpts)
        )
        if where and "text" in where.names and not keeps_text_numbers:
            raise ActstoreError(f"{first.label} was extracted where {where}, and a copy numbers its texts anew.")
        if not any(len(piece.rows) for piece in self._source_rows()):
            raise ActstoreError(f"{first.label} has no rows of these texts. Leave it out with --model.")

    def _open_readers(self, name: str, layers: list[int]) -> ReadersByStore:
        """Open some layers of the component `name` in each source, and check that all have the same shape."""
        first = self._source_plans[0].components[name]
        readers = []
        for source, plan in zip(self._sources, self._source_plans, strict=True):
            try:
                choose_layers(plan, name, layers)
                readers.append(source.readers(plan, name, layers))
            except ActstoreError as error:
                raise type(error)(f"In {source.location}: {error}") from error
            component = plan.components[name]
            if component.width != first.width or component.heads != first.heads:
                raise ActstoreError(f"{source.location} has {name} of {plan.label} in another width.")
        return readers

    def _plan_component(self, name: str, requested_dtype: str | None) -> Component:
        """Decide how the copy stores a component: in the requested dtype, or else the most precise of the sources'."""
        components = [plan.components[name] for plan in self._source_plans]
        first = components[0]
        dtypes = [component.dtype for component in components]
        most_precise = min(dtypes, key=DTYPES.index)
        least_precise = max(dtypes, key=DTYPES.index)
        if requested_dtype and DTYPES.index(requested_dtype) < DTYPES.index(least_precise):
            raise ActstoreError(
                f"{name} of {self.label} is stored as {least_precise}, and --dtype {requested_dtype} cannot bring "
                "back what that lost."
            )
        dtype = requested_dtype or most_precise
        if first.sparse and dtype != first.dtype:
            raise ActstoreError(f"{self.label} is sparse, and stays {first.dtype}. Copy it without --dtype.")
        scalings = {}
        if dtype == "int8":
            for layer in self._layers[name]:
                scalings[str(layer)] = first.scalings.get(str(layer)) or self._fit_scaling(name, layer)
        return replace(
            first,
            layers=sorted(self._layers[name]),
            dtype=dtype,
            compressed=dtype == "float32" and any(component.compressed for component in components),
            chunk_rows=chunk_rows_for(first.width, dtype, self._source_plans[0].partition_rows, sparse=first.sparse),
            scalings=scalings,
        )

    def _fit_scaling(self, name: str, layer: int) -> str:
        """Fit a layer's int8 scaling to the copy's first rows, and return it as the plan records it."""
        first_rows = next(self._partitions(SAMPLE_ROWS))
        return str(Scaling.of(_read_dense(self._readers[name], layer, first_rows, "float32")))

    def _provenance(self) -> Provenance:
        """Return the copy's provenance: the first source's, without what the others do not share.

        It also records where the copy came from, and the rounding errors that the sources' values already have.
        """
        first, *others = (plan.provenance for plan in self._source_plans)
        provenance = first
        if any(other.stamp != first.stamp for other in others):
            provenance = replace(provenance, stamp=None)
        if any(other.tokenizer != first.tokenizer for other in others):
            provenance = replace(provenance, tokenizer=None)
        if others and self._source_plans[0].is_imported:
            fingerprint = digest_of([source.fingerprint for source in (first, *others)])
            provenance = replace(provenance, fingerprint=fingerprint)
        errors = [
            packing_errors(plan, source.progress(plan))
            for source, plan in zip(self._sources, self._source_plans, strict=True)
        ]
        locations = [source.location for source in self._sources]
        return replace(provenance, earlier_errors=_largest_errors(*errors), copied_from=locations)

    def _source_rows(self) -> Iterator[SourceRows]:
        """Yield the rows to copy in their new order, one excerpt at a time."""
        for excerpt in self._excerpts:
            yield SourceRows(excerpt.store, excerpt.stored_rows(self._source_plans[excerpt.store]))

    def _partitions(self, size: int) -> Iterator[list[SourceRows]]:
        """Regroup the rows to copy into partitions of `size` rows. One may draw on several excerpts and stores."""
        pieces = []
        room = size
        for store, rows in self._source_rows():
            while len(rows):
                taken = rows[:room]
                pieces.append(SourceRows(store, taken))
                rows = rows[len(taken) :]
                room -= len(taken)
                if room == 0:
                    yield pieces
                    pieces = []
                    room = size
        if pieces:
            yield pieces


def _largest_errors(*errors: Mapping[str, Mapping[str, float]]) -> dict[str, dict[str, float]]:
    """Merge tables of rounding errors by component and layer, keeping the largest of each."""
    largest: dict[str, dict[str, float]] = {}
    for by_component in errors:
        for name, by_layer in by_component.items():
            so_far = largest.setdefault(name, {})
            for layer, error in by_layer.items():
                so_far[layer] = max(error, so_far.get(layer, 0.0))
    return largest


def _copy_partition(
    files: Files,
    plan: ModelPlan,
    readers: Mapping[str, ReadersByStore],
    number: int,
    pieces: list[SourceRows],
    points: list[Point],
) -> None:
    """Read the rows `pieces` from the sources, and write them as the partition `number` at each of the points."""
    with PartitionWriter(files, plan) as writer:
        for name, layer in points:
            component = plan.components[name]
            if component.sparse:
                values = _read_sparse(readers[name], layer, pieces, component.width)
            else:
                values = _read_dense(readers[name], layer, pieces, component.value_dtype)
            writer.submit(number * plan.partition_rows, (name, layer), nullcontext(values), points)


def _read_dense(readers: ReadersByStore, layer: int, pieces: list[SourceRows], dtype: str) -> np.ndarray:
    """Read rows from the sources as one `(rows, width)` array of `dtype`. Raise an error if a value overflows it."""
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


def _read_sparse(readers: ReadersByStore, layer: int, pieces: list[SourceRows], width: int) -> Any:
    """Read rows from the sources as one CSR array. Readers give dense rows, so only a block is read at a time."""
    from scipy import sparse

    parts = []
    for store, rows in pieces:
        for block in blocks(len(rows), _MAX_DENSE_BYTES // (4 * width)):
            parts.append(sparse.csr_array(_read_dense(readers, layer, [SourceRows(store, rows[block])], "float32")))
    return sparse.vstack(parts, "csr")
