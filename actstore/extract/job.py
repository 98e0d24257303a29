"""The extraction of one model into one store."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from actstore.compute.cluster import Cluster
from actstore.compute.progress import progress_bar
from actstore.corpus.tables import TURNS, Corpus
from actstore.extract.backends.hooks import unknown_component, unsupported_component
from actstore.extract.backends.runner import standard_layers
from actstore.extract.batching import Batching
from actstore.extract.engines import Engine, open_engine
from actstore.extract.estimate import Estimate
from actstore.extract.families import COMPONENTS
from actstore.extract.layout import (
    RowLayout,
    choose_layers,
    existing_plan,
    label_taken,
    lay_out_rows,
    library_versions,
    partition_rows_for,
    with_components,
)
from actstore.extract.models import Model
from actstore.extract.partitions import PartitionTask
from actstore.extract.settings import ExtractSettings
from actstore.extract.tokenising import leading_token, tokenise
from actstore.extract.trial import Inspection, Trial, inspect_model
from actstore.extract.windows import Windows
from actstore.messages import ActstoreError, notify
from actstore.options import parse_names
from actstore.store.files import Files
from actstore.store.locks import model_lock
from actstore.store.plan import Component, ModelPlan, chunk_rows_for, read_plan, stored_labels
from actstore.store.records import Point, planned_points
from actstore.store.root import is_store, save_corpus
from actstore.store.writer import has_tables, intact_shards, missing_work, remove_model_files, save_plan

_NEAR_FLOAT16_LIMIT = 65504 / 4
_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_BATCH_BYTES_PER_VALUE = 64  # a block's temporaries, per token and unit of width


class Job:
    """Making one checks everything that needs no weights. `layouts` is shared, so revisions tokenise once."""

    def __init__(
        self, files: Files, corpus: Corpus, model: Model, settings: ExtractSettings, layouts: dict[str, RowLayout]
    ) -> None:
        self._files, self._corpus, self._model, self._settings = files, corpus, model, settings
        self._layouts = layouts
        self._architecture = model.architecture
        self._recipe = settings.recipe(model.backend, model.compute_dtype)
        self._max_length = settings.max_length or self._architecture.max_length
        if self._max_length > self._architecture.max_length:
            raise ActstoreError(f"--max-length is above this model's limit of {self._architecture.max_length} tokens.")
        self._plan = existing_plan(files, model.label, self._recipe)
        self._axes = {name: self._expected_axis(name) for name in parse_names(settings.components)}
        self._layers = choose_layers(self._axes, settings.layers)

    def estimate(self) -> Estimate:
        missing = self._missing_rows
        if not missing:
            return Estimate([self._model.label], 0, 0, 0, 0, 0)
        weights, download = self._model.weight_bytes()
        disk = sum(rows * self._expected_row_bytes(component) for (component, _), rows in missing.items())
        n_rows = len(self._layout.rows)
        texts = self._layout.tables["tokens"]["text"].to_numpy()
        tokens = int(np.bincount(texts)[np.unique(texts[self._layout.rows.members])].sum())
        row_bytes = sum(self._expected_row_bytes(component) for component, _ in missing)
        batch = min(self._settings.batch_tokens or _BATCH_TOKENS["cpu"], tokens) * self._architecture.width
        memory = weights + min(2 * self._partition_rows(), n_rows) * row_bytes + batch * _BATCH_BYTES_PER_VALUE
        memory = min(memory, self._settings.max_memory_bytes or memory)
        return Estimate([self._model.label], tokens * max(missing.values()) // n_rows, disk, download, memory, download)

    def run(self, cluster: Cluster) -> None:
        files, label = self._files, self._model.label
        with ExitStack() as lock:
            # A new store is made only once the model has passed its trial, and until then there is nothing to lock.
            if existed := is_store(files):
                lock.enter_context(model_lock(files, label))
                self._plan = existing_plan(files, label, self._recipe)
                vars(self).pop("_missing_rows", None)
            if self._is_done():
                save_corpus(files, self._corpus)
                notify(f"{label} is already in {files.location}: nothing to do.")
                return
            if self._plan and not has_tables(files, self._plan, self._layout.tables):
                raise label_taken(files, label, "other tokens (its tokenizer or filtered column changed)")
            windows = Windows(self._layout.tables["tokens"], self._max_length, self._architecture.causal)
            self._mention_odd_texts(windows)
            with open_engine(self._model, cluster) as engine:
                inspection = self._inspect(engine, windows)
                save_corpus(files, self._corpus)
                if not existed:
                    lock.enter_context(model_lock(files, label))
                    if existing_plan(files, label, self._recipe):
                        raise ActstoreError(f"Another process has just written {label}. Run the command again.")
                self._compute(self._save_plan(inspection), engine, inspection, windows)
        self._model.clean_up()

    def _is_done(self) -> bool:
        plan, stamp = self._plan, self._model.origin()["stamp"]
        if plan is None or self._missing_rows or not stamp or stamp != plan.provenance["stamp"]:
            return False
        return all(self._files.exists(plan.table_path(name)) for name in plan.tables)

    def _inspect(self, engine: Engine, windows: Windows) -> Inspection:
        members = self._layout.rows.members
        sample = windows.holding(members[np.linspace(0, len(members) - 1, 8).astype(int)])
        unfinished = planned_points(self._plan) if self._plan else []
        inspection = engine.call(partial(inspect_model, list(self._axes), self._settings.layers, unfinished, sample))
        if self._plan and self._plan.provenance["fingerprint"] != inspection.fingerprint:
            raise label_taken(self._files, self._model.label, "other weights")
        if self._settings.fingerprint not in (None, inspection.fingerprint):
            raise ActstoreError(
                f"{self._model.origin()['model']} is a different model: its weights have the fingerprint "
                f"{inspection.fingerprint}, not {self._settings.fingerprint}."
            )
        self._axes, self._layers = inspection.axes, choose_layers(inspection.axes, self._settings.layers)
        if inspection.trial.slower_than_usual:
            layout = "sorted by length" if inspection.trial.pads else "of equal length"
            notify(f"Batching changed this model's values in a trial, so batches will hold texts {layout}: slower.")
        return inspection

    def _expected_axis(self, component: str) -> range:
        """Exact for the standard components; for a backend's own, a guess until the model is loaded."""
        if self._plan and (stored := self._plan.components.get(component)):
            return range(stored.first_layer, stored.last_layer + 1)
        if component not in COMPONENTS and (
            self._model.backend == "hf" or not re.fullmatch(r"\w[\w.\[\]]*", component)
        ):
            raise unknown_component(component)
        needs_family = component in COMPONENTS[1:] and self._model.backend != "transformer-lens"
        if needs_family and self._architecture.family is None:
            raise unsupported_component(component, self._architecture)
        return standard_layers(component, self._architecture.n_layers)

    def _expected_row_bytes(self, component: str) -> int:
        if self._plan and component in self._plan.components:
            return self._plan.components[component].row_bytes
        width = self._architecture.attn_width if component == "attn" else self._architecture.width
        return width * (4 if self._recipe.dtype == "float32" else 2)

    def _wanted_points(self) -> list[Point]:
        """What is asked for now, and whatever an earlier extraction left unfinished."""
        asked = [(component, layer) for component, layers in self._layers.items() for layer in layers]
        return sorted({*asked, *(planned_points(self._plan) if self._plan else [])})

    @cached_property
    def _missing_rows(self) -> dict[Point, int]:
        if self._plan is None:
            return dict.fromkeys(self._wanted_points(), len(self._layout.rows))
        missing = dict.fromkeys(self._wanted_points(), self._plan.n_rows)
        for partition in range(self._plan.n_partitions):
            for point in intact_shards(self._files, self._plan, partition).keys() & missing.keys():
                missing[point] -= len(self._plan.rows_of(partition))
        return {point: rows for point, rows in missing.items() if rows}

    @cached_property
    def _layout(self) -> RowLayout:
        tokenizer = self._model.tokenizer()
        leading = leading_token(tokenizer, self._model.config, self._recipe.bos)
        definition = tokenizer.backend_tokenizer.to_str() if getattr(tokenizer, "is_fast", False) else ""
        key = hashlib.sha256(f"{leading} {definition} {tokenizer.chat_template}".encode()).hexdigest()
        if key not in self._layouts:
            alignment = tokenise(self._corpus, tokenizer, self._recipe.spacing, leading)
            self._layouts[key] = lay_out_rows(self._corpus, alignment, self._recipe)
        layout = self._layouts[key]
        vocabulary = getattr(self._model.config.get_text_config(), "vocab_size", None)
        if vocabulary and layout.tables["tokens"]["token_id"].max() >= vocabulary:
            raise ActstoreError(
                f"The tokenizer gives ids beyond the model's {vocabulary:,}: they do not belong together."
            )
        return layout

    def _partition_rows(self) -> int:
        if self._plan:
            return self._plan.partition_rows
        # Room for every resid layer at least, since layers can be added later and partitions cannot change.
        asked = sum(len(layers) * self._expected_row_bytes(name) for name, layers in self._layers.items())
        row_bytes = max(asked, (self._architecture.n_layers + 1) * self._expected_row_bytes("resid"))
        return self._settings.partition_rows or partition_rows_for(row_bytes, self._settings.max_memory_bytes)

    def _mention_odd_texts(self, windows: Windows) -> None:
        words = self._layout.tables["words"]
        if tokenless := int((words["first_token"] == words["stop_token"]).sum()):
            notify(
                f"{tokenless:,} words have no token in {self._model.label}: they are NaN, and probes leave them out."
            )
        if windows.long_texts:
            notify(
                f"{windows.long_texts:,} texts are over {self._max_length} tokens, and are read in overlapping windows."
            )

    def _save_plan(self, inspection: Inspection) -> ModelPlan:
        trial, fingerprint = inspection.trial, inspection.fingerprint
        model, partition_rows = self._model, self._partition_rows()
        libraries = ["torch", "transformers", "tokenizers", *([model.backend] if model.backend != "hf" else [])]
        provenance = {
            **model.origin(),
            "fingerprint": fingerprint,
            "model_type": self._architecture.model_type,
            "window_length": self._max_length,
            "chat_template": (model.tokenizer().chat_template or "") if TURNS in self._corpus.spans else None,
            "device": inspection.device,
            "versions": library_versions(*libraries),
        }
        plan = self._plan or ModelPlan(
            model.label,
            model.revision,
            model.step,
            self._recipe,
            provenance,
            len(self._layout.rows),
            partition_rows,
            {},
            {},
        )
        plan = with_components(plan, {name: self._component(name, trial, partition_rows) for name in self._layers})
        if self._plan is None:
            remove_model_files(self._files, model.label)
            self._mention_twins(fingerprint)
        stamped = replace(plan, provenance={**plan.provenance, "stamp": provenance["stamp"]})
        return save_plan(self._files, stamped, self._layout.tables)

    def _component(self, name: str, trial: Trial, partition_rows: int) -> Component:
        dtype = self._recipe.dtype
        if dtype == "auto":
            dtype = "float32" if trial.peaks[name] > _NEAR_FLOAT16_LIMIT else "float16"
            if dtype == "float32":
                notify(f"{name} reaches {trial.peaks[name]:,.0f}, near float16's limit: storing compressed float32.")
        return Component(
            first_layer=self._axes[name][0],
            last_layer=self._axes[name][-1],
            layers=self._layers[name],
            width=trial.widths[name],
            heads=self._architecture.heads if name == "attn" else None,
            dtype=dtype,
            # Widened 16-bit values are half zeros. Anything else hardly compresses.
            compressed=dtype == "float32" and self._recipe.compute_dtype != "float32",
            chunk_rows=chunk_rows_for(trial.widths[name] * np.dtype(dtype).itemsize, partition_rows),
        )

    def _mention_twins(self, fingerprint: str) -> None:
        for label in stored_labels(self._files):
            other = read_plan(self._files, label)
            if other.provenance["fingerprint"] == fingerprint and other.revision != self._model.revision:
                notify(f"Warning: {self._model.label} and {label} have identical weights.")

    def _compute(self, plan: ModelPlan, engine: Engine, inspection: Inspection, windows: Windows) -> None:
        work = missing_work(self._files, plan)

        def tasks() -> Iterator[PartitionTask]:
            for partition, points in work.items():
                rows = self._layout.rows.take(np.asarray(plan.rows_of(partition)))
                yield PartitionTask(partition, points, rows, windows.holding(rows.members))

        if not work:
            notify(f"{plan.label} is already in {self._files.location}: nothing to do.")
            return
        batch_tokens = self._settings.batch_tokens or _BATCH_TOKENS.get(inspection.device, _BATCH_TOKENS["cpu"])
        batching = Batching(batch_tokens, inspection.trial.pack_width, inspection.trial.pads)
        total = sum(task.n_tokens for task in tasks())
        with progress_bar(f"Extracting {plan.label}", total, "tokens") as bar:
            engine.compute(self._files, plan, batching, tasks(), bar.update)
