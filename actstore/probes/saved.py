"""Finds a saved probe in a results folder, and runs it on activations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from actstore.corpus.tables import TARGET_SPANS, TARGET_WORDS, Corpus, as_strings, repeated
from actstore.messages import ActstoreError, notify, require_choice
from actstore.probes.data.features import LayerFeatures, Subset
from actstore.probes.data.sample import Sample
from actstore.probes.data.sites import Site
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.fitting.problem import Prediction
from actstore.probes.methods.applying import predict
from actstore.query.selection import choose_heads
from actstore.query.source import Source, Tables
from actstore.query.units import Columns
from actstore.query.where import parse_where
from actstore.results.saved import load_arrays, probe_path
from actstore.results.summary import summarise
from actstore.results.view import open_results, without_superseded
from actstore.store.files import Location
from actstore.store.plan import ModelPlan
from actstore.tasks.catalogue import available_tasks, find_task, plain_task_name
from actstore.tasks.examples import Examples
from actstore.tasks.labels import spell_labels

_CHOSEN_BY = ("task", "probe", "model", "component", "head", "run", "seed")
_REPLAYED = ("spacing", "bos", "final_norm", "max_length")


@dataclass(frozen=True)
class SavedProbe:
    """`arrays` are its weights, and `description` is its JSON file. `docs/results.md` specifies both."""

    arrays: dict[str, np.ndarray]
    description: dict[str, Any]

    @property
    def direction(self) -> np.ndarray:
        """The `(dim,)` unit vector toward the positive class, for a linear probe of two classes."""
        about = self.description
        if not PROBES[about["probe"]].is_linear or about["kind"] != "class" or len(about["labels"]) != 2:
            raise ActstoreError(
                f"Only a linear probe of two classes has a direction, not {about['probe']} for {about['task']}."
            )
        if about["shape"] == "pair":
            raise ActstoreError(f"{about['task']} is about pairs, so its probe has no direction in one token's vector.")
        difference = self._toward_positive(self.arrays["weight"])
        if not difference.any():
            raise ActstoreError(f"The probe of layer {about['layer']} has no direction: all its rows were alike.")
        return (difference / np.linalg.norm(difference)).astype(np.float32)

    @property
    def class_step(self) -> np.ndarray:
        """`direction`, as long as the classes' means on train are apart along it."""
        direction = self.direction
        if "class_means" not in self.arrays:
            raise ActstoreError("This probe was saved without its class means. Fit it again, into another --out.")
        return direction * np.float32(direction @ self._toward_positive(self.arrays["class_means"]))

    def _toward_positive(self, by_class: np.ndarray) -> np.ndarray:
        positive = self.description["labels"].index(self.description["positive"])
        return by_class[positive].astype(np.float64) - by_class[1 - positive]

    def examples_in(self, corpus: Corpus, unit: str | None) -> Examples:
        """What to score: a table's targets, every word or text, or the spans that the data annotates."""
        shape, task = (
            self.description["shape"],
            self.description["task"].removesuffix(":regression").removesuffix(":class"),
        )
        if unit and shape in ("word", "text"):
            shape = require_choice("unit", unit, ("word", "text"))
        elif unit:
            raise ActstoreError(f"This probe scores {shape}s, so it takes no --unit.")
        labelled = find_task(corpus, task).build() if task in available_tasks(corpus) else None
        if (
            labelled
            and labelled.shape == shape
            and (shape != "word" or task not in ("lemma", "inflection") or not unit)
        ):
            return labelled
        targets = corpus.spans.get(TARGET_WORDS if shape == "word" else TARGET_SPANS)
        if shape == "word" and targets is not None:
            words, _ = corpus.words_in(targets["text"], targets["start"], targets["end"])
            return Examples.of_words(corpus, words, repeated("", len(words)))
        if shape in ("word", "text"):
            return Examples.of_every(corpus, shape, "")
        if targets is None or ("start2" in targets) != (shape == "pair"):
            columns = "start and end" if shape == "span" else "start, end, start2 and end2"
            raise ActstoreError(
                f"This probe scores {shape}s. Give data with {task}, or a table with the columns {columns}."
            )
        return Examples.of_spans(corpus, targets.assign(label=repeated("", len(targets))))

    def predict(self, layers: Sequence[LayerFeatures], subset: Subset) -> Prediction:
        """From the layers that the description lists."""
        about, probe = self.description, PROBES[self.description["probe"]]
        positive = None if about["positive"] is None else about["labels"].index(about["positive"])
        return predict(partial(probe.apply, self.arrays, layers), subset, about["kind"], positive, probe.set_cutoff)

    def score(self, source: Source, plan: ModelPlan, examples: Examples, where: str | None = None) -> pd.DataFrame:
        """A row per example that passes the probe's filters, with no prediction where it has no token."""
        about = self.description
        heads = choose_heads(plan, about["component"], about["head"] or None)
        site = Site(plan, about["component"], about["layers"], heads, each_head=False)
        return self.tabulate(
            source, plan, examples, where, partial(self.predict, site.features([(source, plan)], site.layers))
        )

    def tabulate(
        self,
        tables: Tables,
        plan: ModelPlan,
        examples: Examples,
        where: str | None,
        predict: Callable[[Subset], Prediction],
    ) -> pd.DataFrame:
        """As `score`, where `predict` knows how to get the examples' rows."""
        about = self.description
        # Examples without a label are scored too, so the labels travel as row numbers.
        numbered = replace(examples, labels=np.arange(len(examples)))
        sample = Sample.of(about["task"], numbered, tables, plan, self._filter_for(tables, plan, examples, where))
        subset = sample.rows_in(tables, plan, about["pool"])
        usable = np.flatnonzero(subset.has_rows)
        if not len(usable):
            raise ActstoreError("Nothing in the data has a token that passes this probe's filter.")
        prediction = predict(subset.take(usable))
        kept = examples.take(sample.examples.labels)
        columns: dict[str, Any] = {"text": kept.text}
        for suffix, part in zip(("", "2"), kept.parts, strict=False):
            columns |= {f"start{suffix}": part.start, f"end{suffix}": part.end}
        table = pd.DataFrame({**columns, "form": np.asarray(kept.forms(), object)})
        table["predicted"] = pd.Series(
            np.asarray(spell_labels(about["kind"], about["labels"], prediction.predicted), object), usable
        )
        table["score"] = pd.Series(prediction.score, usable)
        if about["threshold"] is not None:
            table["flagged"] = pd.Series(prediction.score > about["threshold"], usable, "boolean")
        if kept.is_labelled.any():
            table["label"] = np.asarray(as_strings(kept.labels), object)
        return table

    def _filter_for(self, source: Tables, plan: ModelPlan, examples: Examples, given: str | None) -> str | None:
        """A filter that chose examples is dropped where the data lacks its columns. One that chose tokens is not."""
        columns = Columns(source.corpus(), source.table(plan, "tokens"), "word", examples.columns)
        kept = [given]
        for where in self.description["example_filters"] if given is None else ():
            try:
                columns.levels(parse_where(where))
                kept.append(where)
                notify(f"Scoring only where {where}, as in training. --where '' scores everything.")
            except ActstoreError:
                notify(
                    f"The probe was fitted only where {where}. This data lacks those columns, so all of it is scored."
                )
        where = parse_where(*kept, *self.description["token_filters"])
        return str(where) if where else None


def load_probe(results: Location, layer: int | str = "best", **equal: Any) -> SavedProbe:
    """A saved probe, by the path of either of its files, or from a results folder.

    Args:
        results: The folder, or the probe's `.json` or `.safetensors`.
        layer: A number, or `best` as in `summary.csv`.
        **equal: Where the folder has several, any of `task`, `probe`, `model`, `component`, `head`, `run` and `seed`.
    """
    path = Path(results)
    if path.suffix not in (".json", ".safetensors"):
        scores = open_results(path).scores
        path = path / probe_path(_choose(scores if equal.get("run") else without_superseded(scores), layer, equal))
        if not path.with_suffix(".json").exists():
            raise ActstoreError(
                "This probe's weights were not saved. Fit it again with --save-probes all, and without --folds."
            )
    arrays, description = load_arrays(path)
    if description.get("probe") not in PROBES:
        raise ActstoreError(f"{path} is not a saved probe.")
    return SavedProbe(arrays, description)


def one_curve(scores: pd.DataFrame, equal: dict[str, Any]) -> pd.DataFrame:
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
    for name in (name for name in _CHOSEN_BY if name in scores):
        if scores[name].nunique() > 1:
            raise ActstoreError(
                f"Several probes fit. Choose one with --{name}: {', '.join(scores[name].astype(str).unique())}."
            )
    return scores


def _choose(scores: pd.DataFrame, layer: int | str, equal: dict[str, Any]) -> Any:
    if not len(scores):
        raise ActstoreError("These results hold no probe. Run `actstore probe` first.")
    scores = one_curve(scores, equal)
    scores = scores[scores["test"] == ("test" if (scores["test"] == "test").any() else scores["test"].iloc[0])]
    layers = scores["layer"].astype(str)
    wanted = summarise(scores)["best_layer"].iloc[0] if layer == "best" else layer
    return scores[layers == require_choice("layer", str(wanted), layers)].iloc[0]


def settings_of_model(about: dict[str, Any], model: Any, adapter: str | None) -> dict[str, Any]:
    """Those that load and run it as it was for a saved probe or eraser."""
    origin, recipe = about["origin"], about["recipe"]
    if recipe["backend"] == "array" or not (model or origin["model"]):
        raise ActstoreError(
            "This probe was fitted on activations whose model is not on record, so it cannot read new text."
        )
    arguments = {name: recipe[name] for name in _REPLAYED}
    if model is None and origin["commit"] and not origin["random_init"]:
        arguments["revisions"] = [origin["commit"]]
    arguments["adapter"] = adapter or (origin.get("adapter") if model is None else None)
    if isinstance(model or origin["model"], str | Path):
        arguments |= {
            "backend": recipe["backend"],
            "compute_dtype": recipe["compute_dtype"],
            "random_init": origin["random_init"],
            "name": about["model"].partition("@")[0],
        }
    return arguments
