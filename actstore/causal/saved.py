"""Interventions along the probes or erasers that a results folder holds."""

from typing import Any

from actstore.causal.interventions import intervene
from actstore.causal.settings import SavedEditSettings
from actstore.corpus.load import Data
from actstore.messages import ActstoreError, notify, require_choice
from actstore.models.edits import Add, Edit, Erase, Remove
from actstore.options import parse_numbers
from actstore.probes.erasers import Eraser
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.records import FitRecord
from actstore.probes.saved import SavedProbe, model_settings_for, probe_at, select_curve
from actstore.results.saved import eraser_path, load_arrays
from actstore.results.view import Results, open_results, without_superseded
from actstore.store.io.files import Location


def intervene_with_saved(
    results: Location, data: Data, model: str | None = None, corpus: str | None = None, **settings: Any
) -> Results:
    """`model` is a label in the results, or where the weights are now."""
    chosen = SavedEditSettings(**{name: settings.pop(name) for name in SavedEditSettings.names() if name in settings})
    opened, name = open_results(results), "erasure" if chosen.edit == "erase" else "scores"
    command = "erase" if chosen.edit == "erase" else "probe"
    if all(entry["analysis"] != command for entry in opened.runs.values()) or not len(rows := opened.table(name)):
        raise ActstoreError(f"{results} holds nothing to edit with. Run `actstore {command}` first.")
    fitted = _fitted(opened, rows, chosen, model, corpus)
    about = FitRecord.from_json(fitted[0].description)
    weights = None if model in set(rows["model"]) else model
    replayed = model_settings_for(about, weights, settings.pop("adapter", None)) | {"backend": None, "name": None}
    return intervene(weights or about.origin.model, data, _edits(fitted, chosen), out=results, **replayed, **settings)


def _fitted(results: Results, rows: Any, chosen: SavedEditSettings, model: str | None, corpus: str | None) -> list[Any]:
    rows = rows if chosen.run else without_superseded(rows)
    rows = rows[rows["corpus"] == corpus] if corpus else rows
    equal = {name: getattr(chosen, name) for name in ("task", "component", "head", "run", "seed")}
    equal["model"] = model if model in set(rows["model"]) else None
    if chosen.edit != "erase":
        equal["probe"] = chosen.probe
        rows = _of_linear_probes(rows, chosen.probe)
    rows = select_curve(rows, equal, results.runs).drop_duplicates("layer")
    if not len(rows):
        raise ActstoreError(f"{results.path} holds nothing current to edit with.")
    layers = rows["layer"].tolist()
    wanted = (
        layers
        if chosen.layers is None
        else [require_choice("layer", n, layers) for n in parse_numbers("layers", chosen.layers)]
    )
    keys = [row for row in rows.to_dict("records") if row["layer"] in wanted]
    if chosen.edit == "erase":
        return [Eraser(*load_arrays(results.path / eraser_path(key))) for key in keys]
    probes = [probe_at(results, key) for key in keys]
    usable = [probe for probe in probes if _has_weights(probe)] or probes
    if len(usable) < len(probes):
        notify("Leaving out the layers whose rows were all alike, since their probes have no direction.")
    return usable


def _of_linear_probes(scores: Any, named: str | None) -> Any:
    """Keep the rows of the probes that have a direction. A scikit-learn estimator is not among `PROBES`."""
    linear = [name for name, probe in PROBES.items() if probe.is_linear]
    rows = scores[scores["probe"].isin(linear)]
    others = scores["probe"][~scores["probe"].isin(linear)].unique().tolist()
    if named in others or (others and not len(rows)):
        raise ActstoreError(
            f"Only a linear probe has a direction, and {named or others[0]} has none. Fit one of {', '.join(linear)}."
        )
    return rows


def _has_weights(probe: SavedProbe) -> bool:
    return bool(probe.arrays["weight"].any())


def _edits(fitted: list[Any], chosen: SavedEditSettings) -> list[Edit]:
    if chosen.edit == "add":
        return [Add(probe, strength=strength, where=chosen.where) for probe in fitted for strength in chosen.strengths]
    return [(Erase if chosen.edit == "erase" else Remove)(of_layer, where=chosen.where) for of_layer in fitted]
