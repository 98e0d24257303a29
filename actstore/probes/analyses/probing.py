"""Fits many probes on many layers, leaving out what a results folder already has."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from actstore.messages import ActstoreError, notify, require_choice, without_repeated_notices
from actstore.options import Names, format_numbers, parse_names
from actstore.probes.data.sites import Site, choose_sites, claim_run, missing_layers, results_of
from actstore.probes.data.stores import Stores
from actstore.probes.fitting.batching import compute
from actstore.probes.fitting.experiment import Experiment, plan_experiments
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.fitting.recording import Curve, record_design
from actstore.probes.settings import ProbeSettings
from actstore.query.outliers import OUTLIER_FACTOR
from actstore.query.store import Store, source_of
from actstore.results.folder import ResultsFolder
from actstore.results.view import Results
from actstore.store.files import Location


def fit_probes(
    store: Store | Location, tasks: Names, probes: Names = ("ridge",), *, out: Location | None = None, **settings: Any
) -> Results:
    """Fit probes, with their control tasks, on every selected model and layer.

    Args:
        store: A store, or its path or URL.
        tasks: Task or column names, such as `["upos", "length:regression"]`. `store.info()` lists them.
        probes: Any of `ridge`, `logistic`, `mean-diff`, `mlp`, `forest`, `mix`, `bilstm` and `bilstm-mix`.
        out: A results folder to add to. What it already has is not computed again. Default: a temporary one.
        **settings: Any field of `ProbeSettings`, such as `layers="0-6"` or `alpha=0.01`.
    """
    options = ProbeSettings(**settings)
    chosen = [PROBES[require_choice("probe", name, PROBES)] for name in parse_names(probes)]
    if not chosen or not parse_names(tasks):
        raise ActstoreError("Name at least one task and one probe, as in --tasks upos --probe ridge.")
    with without_repeated_notices():
        stores, folder = Stores.of(source_of(store), options), ResultsFolder(out)
        planned = list(plan_experiments(stores, choose_sites(stores.own, options), parse_names(tasks), chosen, options))
        with folder.merging_afterwards():
            curves = _claim_curves(folder, stores, planned, options)
            sites, keys = [curve.site for curve in curves], [curve.keys for curve in curves]
            missing = zip(curves, missing_layers(folder, "scores", sites, keys, merge=False), strict=True)
            compute(folder, stores, {curve: layers for curve, layers in missing if layers}, options)
        results = results_of(folder, sites, keys)
        _mention_trouble(results.scores, sites)
    return results


def _claim_curves(
    folder: ResultsFolder, stores: Stores, planned: Sequence[tuple[Site, Experiment]], settings: ProbeSettings
) -> list[Curve]:
    folder.merge()
    recorded = set(folder.read("scores")[["run", "task", "seed"]].itertuples(index=False, name=None))
    curves = []
    for site, experiment in planned:
        design, task = experiment.design, experiment.design.data.task.name
        run = claim_run(
            folder, "probe", stores.own, [site.plan], settings, {task: design.data.digest}, stores.spelt_out()
        )
        if (run, task, design.seed) not in recorded:
            record_design(folder, run, design, with_examples=all(own[:2] != (run, task) for own in recorded))
            recorded.add((run, task, design.seed))
        keys = [
            {**key, "probe": experiment.probe.name, "seed": design.seed} for key in site.keys(run, stores.own, task)
        ]
        curves.append(Curve(keys, site, experiment, settings))
    return curves


def _mention_trouble(scores: pd.DataFrame, sites: Sequence[Site]) -> None:
    with_bos = {site.plan.label for site in sites if site.plan.recipe.bos}
    for (model, component), rows in scores[scores["outlier_rows"] > 0].groupby(["model", "component"]):
        advice = (
            "" if model in with_bos else " They are usually a text's first token: extracting with --bos avoids them."
        )
        notify(
            f"{model} {component} layers {format_numbers(set(rows['layer']))}: up to {rows['outlier_rows'].max():,} "
            f"training rows have over {OUTLIER_FACTOR} times the median norm.{advice}"
        )
    if "converged" in scores and (short := (scores["converged"] < 1).sum()):
        notify(f"Warning: {short:,} logistic fits did not converge, and scores.csv marks them. Give a larger --alpha.")
