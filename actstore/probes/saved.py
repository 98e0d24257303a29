"""Finds a saved probe in a results folder, and runs it on activations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import Corpus
from actstore.messages import ActstoreError, require_choice
from actstore.models.settings import HOW_TEXT_IS_READ
from actstore.notebooks import as_html
from actstore.probes.data.sites import Site
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.fitting.problem import Prediction
from actstore.probes.methods.applying import predict, scores_in_blocks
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
from actstore.store.activations.plan import ModelPlan
from actstore.store.io.files import Location
from actstore.tasks.catalogue import plain_task_name
from actstore.tasks.examples import Examples

_CHOSEN_BY = ("task", "probe", "model", "component", "head", "run", "seed")


@dataclass(frozen=True)
class SavedProbe:
    """`arrays` are its weights, and `description` is its JSON file. `docs/results.md` specifies both."""

    arrays: dict[str, np.ndarray]
    description: dict[str, Any]

    @property
    def record(self) -> ProbeRecord:
        """`description`, with a typed attribute for each of its entries."""
        return ProbeRecord.from_json(self.description)

    def _repr_html_(self) -> str:
        about = self.record
        facts = {
            name: getattr(about, name)
            for name in ("task", "probe", "model", "component", "head", "layer", "positive", "threshold")
        }
        shapes = [{"array": name, "shape": array.shape} for name, array in self.arrays.items()]
        tables = {"": pd.DataFrame([facts | {"labels": len(about.labels)}]), "Weights": pd.DataFrame(shapes)}
        return as_html("actstore probe", tables)

    @property
    def direction(self) -> np.ndarray:
        """The `(dim,)` unit vector toward the positive class, for a linear probe of two classes."""
        about = self.record
        if not PROBES[about.probe].is_linear or about.kind != "class" or len(about.labels) != 2:
            raise ActstoreError(
                f"Only a linear probe of two classes has a direction, not {about.probe} for {about.task}."
            )
        if about.shape == "pair":
            raise ActstoreError(f"{about.task} is about pairs, so its probe has no direction in one token's vector.")
        difference = self._toward_positive(self.arrays["weight"])
        if not difference.any():
            raise ActstoreError(f"The probe of layer {about.layer} has no direction: all its rows were alike.")
        return (difference / np.linalg.norm(difference)).astype(np.float32)

    @property
    def class_step(self) -> np.ndarray:
        """`direction`, as long as the classes' means on train are apart along it."""
        direction = self.direction
        if "class_means" not in self.arrays:
            raise ActstoreError("This probe was saved without its class means. Fit it again, into another --out.")
        return direction * np.float32(direction @ self._toward_positive(self.arrays["class_means"]))

    def _toward_positive(self, by_class: np.ndarray) -> np.ndarray:
        positive = self.record.positive_index or 0
        return by_class[positive].astype(np.float64) - by_class[1 - positive]

    def apply(self, activations: Any) -> Any:
        """The score of each vector in a `(..., dim)` array or a selection, lazily where that is lazy.

        A score is the positive class's lead or the predicted number. Other probes give a last axis with each label's.
        """
        width = next((self.arrays[name].shape[1] for name in ("hidden_weight", "weight") if name in self.arrays), None)
        width = self.record.width or width
        return apply_to_array(self.record, width, partial(score_vectors, self, None), activations)

    def examples_in(self, corpus: Corpus, unit: str | None) -> Examples:
        """What to score: a table's targets, every word or text, or the spans that the data annotates."""
        return Scoring(self.record, unit).examples_in(corpus)

    def predict(self, layers: Sequence[LayerFeatures], subset: Subset) -> Prediction:
        """From the layers that the description lists."""
        about = self.record
        probe = PROBES[about.probe]
        return predict(
            partial(apply_of(probe), self.arrays, layers), subset, about.kind, about.positive_index, probe.set_cutoff
        )

    def score(self, source: StoreSource, plan: ModelPlan, examples: Examples, where: str | None = None) -> pd.DataFrame:
        """A row per example that passes the probe's filters, with no prediction where it has no token."""
        scoring = Scoring(self.record, examples.shape if examples.shape in ("word", "text") else None, where=where)
        tables = SegmentTables.for_model(source, plan, None)
        return scoring.table(tables, plan, examples, make_predictor(self, source, plan))


def score_vectors(probe: SavedProbe, heads: HeadChoice | None, *of_layers: np.ndarray) -> np.ndarray:
    """As `apply`, from `(rows, dim)` values at each layer that the description lists."""
    about, rows = probe.record, np.arange(len(of_layers[0]))
    layers = [LayerFeatures(0, [PoolingLayer(InMemoryRows(rows, values))], heads) for values in of_layers]
    subset = Subset.of_rows(rows)
    if about.has_one_score:
        return probe.predict(layers, subset).score
    return np.concatenate(list(scores_in_blocks(partial(apply_of(PROBES[about.probe]), probe.arrays, layers), subset)))


def make_predictor(probe: SavedProbe, source: StoreSource, plan: ModelPlan) -> Callable[[Subset], Prediction]:
    about = probe.record
    choose_layers(plan, about.component, about.layers)
    heads = choose_heads(plan, about.component, about.head or None)
    site = Site(plan, about.component, about.layers, heads, each_head=False)
    return partial(probe.predict, site.features([(source, plan)], site.layers))


def stored_model(source: StoreSource, about: ProbeRecord) -> ModelPlan:
    """The one that a saved probe was fitted on, read in the same way."""
    probed = ModelPlan(about.model, None, None, about.recipe, about.origin, 1)
    plan = same_model_in(source, probed, HOW_TEXT_IS_READ)
    if plan.recipe.where not in (None, *about.example_filters, *about.token_filters):
        raise ActstoreError(f"{plan.label} was extracted where {plan.recipe.where}, and the probe's own rows were not.")
    templates = {plan.provenance.chat_template, about.origin.chat_template}
    if len(templates - {None}) > 1:
        raise ActstoreError(f"{source.location} was read with another chat template than the probe's own.")
    return plan


def load_probe(results: Location, layer: int | str = "best", **equal: Any) -> SavedProbe:
    """A saved probe, by the path of either of its files, or from a results folder.

    Args:
        results: The folder, or the probe's `.json` or `.safetensors`.
        layer: A number, or `best` as in `summary.csv`.
        **equal: Where the folder has several, any of `task`, `probe`, `model`, `component`, `head`, `run` and `seed`.
    """
    path = Path(results)
    return _read_probe(path) if path.suffix in (".json", ".safetensors") else probe_in(open_results(path), layer, equal)


def probe_in(results: Results, layer: int | str, equal: dict[str, Any]) -> SavedProbe:
    scores = results.scores if equal.get("run") else without_superseded(results.scores)
    return probe_at(results, _choose(scores, layer, equal, results.runs))


def probe_at(results: Results, row: Any) -> SavedProbe:
    """Load the probe of this row of scores."""
    path = results.path / probe_path(row)
    if not path.with_suffix(".json").exists():
        raise ActstoreError(
            "This probe's weights were not saved. Fit it again with --save-probes all, without --folds, and for "
            "single heads with --head-predictions. A scikit-learn estimator is never saved."
        )
    return _read_probe(path)


def _read_probe(path: Path) -> SavedProbe:
    arrays, description = load_arrays(path)
    if description.get("probe") not in PROBES:
        raise ActstoreError(f"{path} is not a saved probe.")
    return SavedProbe(arrays, description)


def select_curve(scores: pd.DataFrame, equal: dict[str, Any], runs: dict[str, Any]) -> pd.DataFrame:
    """The rows that have these values, which must differ in nothing but layer and test set."""
    for name, value in equal.items():
        if value is not None:
            values = scores[require_choice("way to choose a probe", name, _CHOSEN_BY)].astype(str)
            scores = scores[
                values
                == require_choice(
                    name, plain_task_name(value, set(values)) if name == "task" else str(value), values.unique()
                )
            ]
    require_one(scores, _CHOSEN_BY, runs, "Several probes fit. Choose one with --{name}")
    return scores


def _choose(scores: pd.DataFrame, layer: int | str, equal: dict[str, Any], runs: dict[str, Any]) -> Any:
    if not len(scores):
        raise ActstoreError("These results hold no probe. Run `actstore probe` first.")
    scores = select_curve(scores, equal, runs)
    scores = scores[scores["test"] == ("test" if (scores["test"] == "test").any() else scores["test"].iloc[0])]
    layers = scores["layer"].astype(str)
    wanted = best_row(scores)["layer"] if layer == "best" else layer
    return scores[layers == require_choice("layer", str(wanted), layers)].iloc[0]


def model_settings_for(about: FitRecord, model: Any, adapter: str | None) -> dict[str, Any]:
    """Those that load and run it as it was for a saved probe or eraser."""
    origin = about.origin
    recipe = about.recipe
    if recipe.backend == "array" or not (model or origin.model):
        raise ActstoreError(
            "This probe was fitted on activations whose model is not on record, so it cannot read new text."
        )
    arguments = {name: getattr(recipe, name) for name in HOW_TEXT_IS_READ}
    if model is None and origin.commit and not origin.random_init:
        arguments["revisions"] = [origin.commit]
    arguments["adapter"] = adapter or (origin.adapter if model is None else None)
    if isinstance(model or origin.model, str | Path):
        arguments |= {
            "backend": recipe.backend,
            "compute_dtype": recipe.compute_dtype,
            "random_init": origin.random_init,
            "name": about.model.partition("@")[0],
        }
    return arguments
