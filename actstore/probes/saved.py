"""Finds a saved probe in a results folder, and runs it on activations."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import Corpus
from actstore.messages import ActstoreError, require_choice
from actstore.models.settings import HOW_TEXT_IS_READ, how_text_is_read
from actstore.notebooks import as_html
from actstore.options import counted_from_start
from actstore.probes.data.sites import Site
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.fitting.problem import ProbeOutput
from actstore.probes.methods.applying import map_blocks, predict_in_blocks
from actstore.probes.methods.finding import apply_of
from actstore.probes.records import FitRecord, ProbeRecord
from actstore.probes.using.arrays import apply_to_array
from actstore.probes.using.tables import Scoring
from actstore.query.reading.features import InMemoryRows, LayerFeatures, Subset
from actstore.query.selecting.segments import SegmentTables
from actstore.query.selecting.selection import HeadChoice, choose_heads, choose_layers
from actstore.query.sources.base import PoolingLayer, StoreSource
from actstore.query.sources.matching import same_model_in
from actstore.results.naming import require_one
from actstore.results.saved import load_arrays, probe_path
from actstore.results.summary import best_row
from actstore.results.view import Results, open_results, without_superseded
from actstore.spellings import respelt, singular_or_plural
from actstore.store.activations.plan import ModelPlan
from actstore.store.io.files import Location
from actstore.tasks.catalogue import plain_task_name
from actstore.tasks.examples import Examples

# The columns by which a user can choose among the probes of a results folder.
_CHOSEN_BY = ("task", "probe", "model", "component", "head", "run", "seed")


@dataclass(frozen=True)
class SavedProbe:
    """A fitted probe. `arrays` are its weights and `description` is its JSON file, as `docs/results.md` specifies."""

    arrays: dict[str, np.ndarray]
    description: dict[str, Any]

    @property
    def record(self) -> ProbeRecord:
        """Return `description` as an object with a typed attribute for each of its entries."""
        return ProbeRecord.from_json(self.description)

    def _repr_html_(self) -> str:
        record = self.record
        names = ("task", "probe", "model", "component", "head", "layer", "positive", "threshold")
        facts = {name: getattr(record, name) for name in names}
        facts["labels"] = len(record.labels)
        shapes = [{"array": name, "shape": array.shape} for name, array in self.arrays.items()]
        tables = {"": pd.DataFrame([facts]), "Weights": pd.DataFrame(shapes)}
        return as_html("actstore probe", tables)

    @property
    def direction(self) -> np.ndarray:
        """Return the `(dim,)` unit vector toward the positive class, for a linear probe of two classes."""
        record = self.record
        if not PROBES[record.probe].is_linear or record.kind != "class" or len(record.labels) != 2:
            raise ActstoreError(
                f"Only a linear probe of two classes has a direction, not {record.probe} for {record.task}."
            )
        if record.shape == "pair":
            raise ActstoreError(f"{record.task} is about pairs, so its probe has no direction in one token's vector.")
        difference = self._toward_positive(self.arrays["weight"])
        if not difference.any():
            raise ActstoreError(f"The probe of layer {record.layer} has no direction: all its rows were alike.")
        return (difference / np.linalg.norm(difference)).astype(np.float32)

    @property
    def class_step(self) -> np.ndarray:
        """Return `direction`, scaled by the distance along it between the two classes' training means."""
        direction = self.direction
        if "class_means" not in self.arrays:
            raise ActstoreError("This probe was saved without its class means. Fit it again, into another --out.")
        return direction * np.float32(direction @ self._toward_positive(self.arrays["class_means"]))

    def _toward_positive(self, by_class: np.ndarray) -> np.ndarray:
        """Subtract the negative class's row of a `(2, dim)` array from the positive class's row."""
        positive = self.record.positive_index or 0
        return by_class[positive].astype(np.float64) - by_class[1 - positive]

    def apply(self, activations: Any) -> Any:
        """Score each vector of a `(..., dim)` array or of a selection from a store. A lazy input gives a lazy result.

        A score is the positive class's margin over the best other class, or the predicted number. A probe with
        neither returns a score for each label, along the last axis.
        """
        return apply_to_array(self.record, self._input_width(), partial(score_vectors, self, None), activations)

    def _input_width(self) -> int | None:
        """Return the width of the vectors that the probe takes. If its record lacks that, its first layer shows it.

        Return None if neither does.
        """
        if self.record.width:
            return self.record.width
        for name in ("hidden_weight", "weight"):
            if name in self.arrays:
                return self.arrays[name].shape[1]
        return None

    def examples_in(self, corpus: Corpus, unit: str | None) -> Examples:
        """Return the examples to score: those that the data annotates, a table's targets, or every word or text."""
        return Scoring(self.record, unit).examples_in(corpus)

    def predict(self, layers: Sequence[LayerFeatures], subset: Subset) -> ProbeOutput:
        """Predict a label and a score for each example of `subset`, from the layers that the description lists."""
        record = self.record
        probe = PROBES[record.probe]
        score = partial(apply_of(probe), self.arrays, layers)
        return predict_in_blocks(score, subset, record.kind, record.positive_index, probe.set_cutoff)

    def score(self, source: StoreSource, plan: ModelPlan, examples: Examples, where: str | None = None) -> pd.DataFrame:
        """Return a row for each example that passes the probe's filters. One without a token gets no prediction."""
        unit = examples.shape if examples.shape in ("word", "text") else None
        scoring = Scoring(self.record, unit, where=where)
        tables = SegmentTables.for_model(source, plan, None)
        return scoring.table(tables, plan, examples, make_predictor(self, source, plan))


def record_of_model(probe: SavedProbe) -> ProbeRecord:
    """Return a probe's record with what the model itself must compute: for an autoencoder's features, its input."""
    record = probe.record
    if not record.origin.autoencoder:
        return record
    return ProbeRecord.from_json(probe.description | record.origin.autoencoder["reads"])


def score_vectors(probe: SavedProbe, heads: HeadChoice | None, *values_by_layer: np.ndarray) -> np.ndarray:
    """Score vectors as `SavedProbe.apply` does, from `(rows, dim)` values at each layer that the probe reads.

    `heads` picks the probe's attention heads out of the values, if they have all heads.
    """
    record = probe.record
    rows = np.arange(len(values_by_layer[0]))
    layers = [LayerFeatures(0, [PoolingLayer(InMemoryRows(rows, values))], heads) for values in values_by_layer]
    subset = Subset.of_rows(rows)
    if record.has_one_score:
        return probe.predict(layers, subset).score
    score_block = partial(apply_of(PROBES[record.probe]), probe.arrays, layers)
    return np.concatenate(list(map_blocks(score_block, subset)))


def make_predictor(probe: SavedProbe, source: StoreSource, plan: ModelPlan) -> Callable[[Subset], ProbeOutput]:
    """Open the layers that the probe reads in this stored model, and return a function that predicts their rows."""
    record = probe.record
    choose_layers(plan, record.component, record.layers)  # raises an error if one of them is not stored
    heads = choose_heads(plan, record.component, record.head or None)
    site = Site(plan, record.component, record.layers, heads, each_head=False)
    return partial(probe.predict, site.features([(source, plan)], site.layers))


def stored_model(source: StoreSource, record: ProbeRecord) -> ModelPlan:
    """Find in a store the model that a probe was fitted on. Raise an error if it read its text in another way there."""
    fitted_on = ModelPlan(record.model, None, None, record.recipe, record.origin, 1)
    plan = same_model_in(source, fitted_on, HOW_TEXT_IS_READ)
    if plan.recipe.where not in (None, *record.example_filters, *record.token_filters):
        raise ActstoreError(f"{plan.label} was extracted where {plan.recipe.where}, and the probe's own rows were not.")
    chat_templates = {plan.provenance.chat_template, record.origin.chat_template} - {None}
    if len(chat_templates) > 1:
        raise ActstoreError(f"{source.location} was read with another chat template than the probe's own.")
    return plan


@singular_or_plural
def load_probe(results: Location, layer: int | str = "best", **equal: Any) -> SavedProbe:
    """Load a saved probe from a results folder, or by the path of either of its two files.

    Args:
        results: The folder, or the probe's `.json` or `.safetensors`.
        layer: A layer's number, or `best` for the best layer in `summary.csv`.
        **equal: Values that choose among several probes: any of `task`, `probe`, `model`, `component`, `head`, `run`
            and `seed`.
    """
    path = Path(results)
    if path.suffix in (".json", ".safetensors"):
        return _read_probe(path)
    return probe_in(open_results(path), layer, respelt(equal, _CHOSEN_BY))


def probe_in(results: Results, layer: int | str, equal: dict[str, Any]) -> SavedProbe:
    """Load the probe at `layer` whose columns have the values in `equal`. A superseded run counts only if named."""
    scores = results.scores if equal.get("run") else without_superseded(results.scores)
    return probe_at(results, _choose_row(scores, layer, equal, results.runs))


def probe_at(results: Results, row: Any) -> SavedProbe:
    """Load the probe of this row of scores."""
    path = results.path / probe_path(row)
    if not path.with_suffix(".json").exists():
        raise ActstoreError(
            "This probe's weights were not saved. Fit it again with --save-probes all, without --folds, and for "
            "single heads with --head-predictions. A scikit-learn estimator is never saved. If they "
            "were deleted, fit it again into another results folder."
        )
    return _read_probe(path)


def _read_probe(path: Path) -> SavedProbe:
    arrays, description = load_arrays(path)
    if description.get("probe") not in PROBES:
        raise ActstoreError(f"{path} is not a saved probe.")
    return SavedProbe(arrays, description)


def select_curve(scores: pd.DataFrame, equal: dict[str, Any], runs: dict[str, Any]) -> pd.DataFrame:
    """Return the rows of `scores` whose columns have the values in `equal`, where None matches any value.

    Raise an error unless they are one curve, which means that they differ only in their layer and test set.
    """
    for name, value in equal.items():
        if value is None:
            continue
        column = scores[require_choice("way to choose a probe", name, _CHOSEN_BY)].astype(str)
        asked = plain_task_name(value, set(column)) if name == "task" else str(value)
        scores = scores[column == require_choice(name, asked, column.unique())]
    require_one(scores, _CHOSEN_BY, runs, "Several probes fit. Choose one with --{name}")
    return scores


def _choose_row(scores: pd.DataFrame, layer: int | str, equal: dict[str, Any], runs: dict[str, Any]) -> Any:
    """Return the row of scores at `layer` of the curve that `equal` selects, for `test` or else its first test set."""
    if not len(scores):
        raise ActstoreError("These results hold no probe. Run `actstore probe` first.")
    scores = select_curve(scores, equal, runs)
    test_set = "test" if (scores["test"] == "test").any() else scores["test"].iloc[0]
    scores = scores[scores["test"] == test_set]
    if layer == "best":
        layer = best_row(scores)["layer"]
    elif re.fullmatch(r"-[0-9]+", str(layer)):
        (layer,) = fitted_layers_from_start(scores, [int(layer)])
    layers = scores["layer"].astype(str)
    return scores[layers == require_choice("layer", str(layer), layers)].iloc[0]


def fitted_layers_from_start(rows: pd.DataFrame, layers: list[int]) -> list[int]:
    """Replace negative layers by those that they stand for in the model of these rows, if the rows show its depth."""
    if "depth" not in rows or not rows["depth"].max() > 0:
        return layers
    last_layer = round(rows["layer"].max() / rows["depth"].max())
    return counted_from_start(layers, last_layer)


def model_settings_for(record: FitRecord, model: Any, adapter: str | None) -> dict[str, Any]:
    """Return the extraction settings that load and run the model as it was when a probe or an eraser was fitted.

    `model` and `adapter` are what the user gave in place of the recorded ones, if anything.
    """
    origin = record.origin
    recipe = record.recipe
    model_to_run = model or origin.model
    if recipe.backend == "array" or not model_to_run:
        raise ActstoreError(
            "This probe was fitted on activations whose model is not on record, so it cannot read new text."
        )
    settings = how_text_is_read(recipe)
    uses_recorded_model = model is None
    if uses_recorded_model and origin.commit and not origin.random_init:
        settings["revisions"] = [origin.commit]
    settings["adapter"] = adapter or (origin.adapter if uses_recorded_model else None)
    if isinstance(model_to_run, str | Path):  # and not a model that is loaded already
        settings |= {
            "backend": recipe.backend,
            "compute_dtype": recipe.compute_dtype,
            "random_init": origin.random_init,
            "name": record.model.partition("@")[0],
        }
    return settings
