"""Makes the edits of the command `actstore intervene`: from a saved edit, or from a folder's probes or erasers."""

from typing import Any

import pandas as pd

from actstore.causal.edit_files import load_edit
from actstore.causal.intervening import intervene
from actstore.causal.settings import SavedEditSettings, parse_strengths
from actstore.corpus.load import Data
from actstore.messages import ActstoreError, notify, require_choice
from actstore.models.edits import Add, Edit, Erase, Remove
from actstore.models.settings import HOW_TEXT_IS_READ
from actstore.options import parse_numbers
from actstore.probes.erasers import Eraser
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.records import FitRecord
from actstore.probes.saved import SavedProbe, fitted_layers_from_start, model_settings_for, probe_at, select_curve
from actstore.results.saved import eraser_path, load_arrays
from actstore.results.view import Results, open_results, without_superseded
from actstore.store.io.files import Location


def intervene_with_saved(
    results: Location, data: Data, model: str | None = None, corpus: str | None = None, **settings: Any
) -> Results:
    """Intervene with a folder's saved probes or erasers, one layer at a time, and add the results to that folder.

    The model is loaded, and reads the data, as it did when their activations were extracted.

    Args:
        results: The results folder.
        data: The prompts, as for `intervene`.
        model: A model's label in the results, or else the place where its weights are now.
        corpus: The name of the corpus that they were fitted on, if the folder has several.
        **settings: The fields of `SavedEditSettings`. Any others are passed on to `intervene`.
    """
    weights, edits, settings = edits_from_results(results, model, corpus, **settings)
    return intervene(weights, data, edits, out=results, **settings)


def edits_from_results(
    results: Location, model: str | None = None, corpus: str | None = None, **settings: Any
) -> tuple[Any, list[Edit], dict[str, Any]]:
    """Return the model, the edits and the settings that `intervene_with_saved` passes on to `intervene`."""
    edit_settings = {name: settings.pop(name) for name in SavedEditSettings.names() if name in settings}
    choice = SavedEditSettings(**edit_settings)
    opened = open_results(results)
    rows = _rows_to_choose_from(opened, results, choice.edit)

    is_label = model in set(rows["model"])
    keys = _choose_layers(opened, rows, choice, model if is_label else None, corpus)
    fitted: list[Any]
    if choice.edit == "erase":
        fitted = [Eraser(*load_arrays(opened.path / eraser_path(key))) for key in keys]
    else:
        fitted = _without_zero_probes([probe_at(opened, key) for key in keys])

    record = FitRecord.from_json(fitted[0].description)
    weights = None if is_label else model
    model_settings = model_settings_for(record, weights, settings.pop("adapter", None))
    model_settings = model_settings | {"backend": None, "name": None}
    edits = _make_edits(fitted, choice)
    return weights or record.origin.model, edits, model_settings | settings


def edits_from_file(path: str, model: str | None, **settings: Any) -> tuple[Any, list[Edit], dict[str, Any]]:
    """Return what `edits_from_results` does, for a saved edit at each of the `strengths` and under any `where`.

    If the edit came from a probe, the model is loaded and reads the data as it did then, unless the settings differ.
    """
    strengths = settings.pop("strengths", None)
    where = settings.pop("where", None)
    unused = [name for name in SavedEditSettings.names() if name in settings]
    if unused:
        raise ActstoreError(f"--vector is a whole edit, with its own layers, so leave out --{unused[0]}.")
    if not model:
        raise ActstoreError("--vector needs --model: the model to edit.")
    edit = load_edit(path)
    if where:
        edit = edit.with_filter(where)
    if strengths is not None and not edit.adds_vectors:
        raise ActstoreError(f"The edit in {path} adds no vector, so it has no --strengths.")
    edits = [edit.scaled(strength) for strength in parse_strengths(1 if strengths is None else strengths)]
    if edit.source and not edit.source.is_from_array:
        extraction = edit.source.extraction
        names = [name for name in (*HOW_TEXT_IS_READ, "compute_dtype") if name in extraction]
        settings = {name: extraction[name] for name in names} | settings
    return model, edits, settings


def _rows_to_choose_from(results: Results, location: Location, edit: str) -> pd.DataFrame:
    """Return the `erasure` table for an edit that erases, and otherwise the scores. Refuse a folder that has none."""
    command = "erase" if edit == "erase" else "probe"
    if any(entry["analysis"] == command for entry in results.runs.values()):
        rows = results.table("erasure" if edit == "erase" else "scores")
        if len(rows):
            return rows
    raise ActstoreError(f"{location} holds nothing to edit with. Run `actstore {command}` first.")


def _choose_layers(
    results: Results, rows: pd.DataFrame, choice: SavedEditSettings, label: str | None, corpus: str | None
) -> list[dict[str, Any]]:
    """Narrow the rows to the one probe or eraser that the user chose, and return a row for each layer to edit."""
    if not choice.run:
        rows = without_superseded(rows)
    if corpus:
        rows = rows[rows["corpus"] == corpus]
    equal = {name: getattr(choice, name) for name in ("task", "component", "head", "run", "seed")}
    equal["model"] = label if label in set(rows["model"]) else None
    if choice.edit != "erase":
        equal["probe"] = choice.probe
        rows = _keep_linear_probes(rows, choice.probe)
    rows = select_curve(rows, equal, results.runs).drop_duplicates("layer")
    if not len(rows):
        raise ActstoreError(f"{results.path} holds nothing current to edit with.")
    layers = rows["layer"].tolist()
    if choice.layers is not None:
        chosen = fitted_layers_from_start(rows, parse_numbers("layers", choice.layers))
        layers = [require_choice("layer", layer, layers) for layer in chosen]
    return [row for row in rows.to_dict("records") if row["layer"] in layers]


def _keep_linear_probes(scores: pd.DataFrame, chosen_probe: str | None) -> pd.DataFrame:
    """Keep the rows of the probes that have a direction. Refuse if the chosen probe has none, or if no probe has.

    A scikit-learn estimator is not among `PROBES`, so it never counts as linear.
    """
    linear = [name for name, probe in PROBES.items() if probe.is_linear]
    is_linear = scores["probe"].isin(linear)
    others = scores["probe"][~is_linear].unique().tolist()
    if chosen_probe in others or (others and not is_linear.any()):
        refused = chosen_probe or others[0]
        raise ActstoreError(
            f"Only a linear probe has a direction, and {refused} has none. Fit one of {', '.join(linear)}."
        )
    return scores[is_linear]


def _without_zero_probes(probes: list[SavedProbe]) -> list[SavedProbe]:
    """Leave out the probes whose weights are all zero. If that would be every one of them, keep them all."""
    usable = [probe for probe in probes if probe.arrays["weight"].any()]
    if not usable:
        return probes
    if len(usable) < len(probes):
        notify("Leaving out the layers whose rows were all alike, since their probes have no direction.")
    return usable


def _make_edits(fitted: list[Any], choice: SavedEditSettings) -> list[Edit]:
    """Make an edit from each layer's probe or eraser. `add` gets one for each strength."""
    if choice.edit == "erase":
        return [Erase(eraser, where=choice.where) for eraser in fitted]
    if choice.edit == "remove":
        return [Remove(probe, where=choice.where) for probe in fitted]
    return [Add(probe, strength=strength, where=choice.where) for probe in fitted for strength in choice.strengths]
