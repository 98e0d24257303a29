"""Steering: do class means, added to activations, move a perceptron's prediction to that class?"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from actstore.compute.arrays import array_backend
from actstore.compute.cluster import open_cluster
from actstore.compute.jobs import Job, run_jobs
from actstore.compute.progress import progress_bar
from actstore.messages import ActstoreError, without_repeated_notices
from actstore.probes.data.sites import choose_sites, claim_run, missing_layers, results_of
from actstore.probes.data.splits import random_for
from actstore.probes.data.stores import Stores
from actstore.probes.fitting.experiment import Experiment, plan_experiments
from actstore.probes.fitting.kinds import PROBES
from actstore.probes.fitting.passes import MomentPass
from actstore.probes.fitting.problem import TRAIN, VALIDATION, Work
from actstore.probes.settings import ProbeSettings
from actstore.query.store import Store, source_of
from actstore.results.folder import ResultsFolder
from actstore.results.view import Results
from actstore.store.files import Location

METHODS, STRENGTHS, STEERED_EXAMPLES = ("contrast", "difference"), (1, 5, 10, 20, 100), 1000
_JUDGE = replace(PROBES["mlp"], name="steering", kinds=("class",), shapes=("word", "span", "text"), most_classes=100)
_STEERED = "steered"


def steer(store: Store | Location, task: str, *, out: Location | None = None, **settings: Any) -> Results:
    """Steer test examples toward every class but their own, by both methods and at every strength.

    Args:
        store: A store, or its path or URL.
        task: A task with up to 100 classes.
        out: A results folder to add to. `results.steering` has the table. Default: a temporary one.
        **settings: Any field of `ProbeSettings` that applies to the `mlp` probe, which judges the result.
    """
    from actstore.probes.methods.mlp import in_groups_of_layers

    options = ProbeSettings(**{**settings, "control": "none"})
    if options.folds or options.tests or options.calibrate is not None:
        raise ActstoreError("Steering uses one train and one test split: leave out folds, test and calibrate.")
    with without_repeated_notices():
        stores, folder = Stores.of(source_of(store), options), ResultsFolder(out)
        planned = list(plan_experiments(stores, choose_sites(stores.own, options), [task], [_JUDGE], options))
        keys = []
        for site, experiment in planned:
            data = experiment.design.data
            run = claim_run(folder, "steer", stores.own, [site.plan], options, {data.task.name: data.digest})
            keys.append([{**key, "seed": experiment.design.seed} for key in site.keys(run, stores.own, data.task.name)])
        sites = [site for site, _ in planned]
        missing = missing_layers(folder, "steering", sites, keys)
        if any(missing):
            with folder.merging_afterwards(), open_cluster(options, "torch") as cluster:
                cluster.require_on_workers(stores.own.presence_check(), stores.own.location)
                jobs, owners = [], []
                for (site, experiment), own_keys, layers in zip(planned, keys, missing, strict=True):
                    features = site.features(stores.plans_like(site.plan), layers)
                    subsets, truth = _rows(experiment)
                    work = Work(
                        subsets,
                        experiment.targets(0, 0, True),
                        features,
                        [],
                        options.for_workers(),
                        cluster.gpu,
                        1,
                        cluster.n_workers,
                        site.depth,
                    )
                    for some in in_groups_of_layers(work) if layers else ():
                        jobs.append(Job(partial(_steer, some, truth), uses_every_core=True))
                        owners.append((own_keys, site.plan.recipe.where))
                with progress_bar("Steering", len(jobs), "jobs") as bar:

                    def record(index: int, rows: list[tuple[int, dict[str, Any]]]) -> None:
                        own_keys, where = owners[index]
                        folder.add(
                            steering=pd.DataFrame(
                                [{**own_keys[view], **row, "extraction_where": where} for view, row in rows]
                            )
                        )
                        bar.update()

                    run_jobs(cluster, jobs, record)
    return results_of(folder, sites, keys)


def _rows(experiment: Experiment) -> tuple[dict[str, Any], np.ndarray]:
    """Train, validation and a sample of the test examples whose class train has, with that sample's classes."""
    own, labels = experiment.rounds[0], experiment.design.data.labels.values
    role, classes = next(iter(own.tests.values())), own.classes(labels)
    known = np.flatnonzero(np.isin(labels[own.positions[role]], classes))
    if not len(known):
        raise ActstoreError(f"No test example of {experiment.design.data.task.name} has a class that train has.")
    chosen = np.sort(random_for(experiment.design.seed, "steer").permutation(known)[:STEERED_EXAMPLES])
    subsets = {TRAIN: own.subsets[TRAIN], VALIDATION: own.subsets[VALIDATION], _STEERED: own.subsets[role].take(chosen)}
    return subsets, np.searchsorted(classes, labels[own.positions[role][chosen]])


def _steer(work: Work, truth: np.ndarray) -> list[tuple[int, dict[str, Any]]]:
    from actstore.probes.methods import mlp

    rows, subset = [], work.subsets[_STEERED]
    for outcome in mlp.fit(work):
        features, arrays = next(own for own in work.layers if own.layer == outcome.layer), outcome.weights or {}
        columns = features.columns(subset, outcome.view)
        with array_backend(None) as host:
            moments, _ = MomentPass(features, work.subsets[TRAIN], work.targets, gram=False).moments(host)
        means = (moments.mean + moments.sums[0] / moments.weights[0][:, None])[:, columns]
        # The first layer is linear, so a vector can be added after it instead of before.
        hidden = mlp.to_hidden(arrays, features.read(subset)[:, columns])
        shared = {"accuracy": np.mean(outcome.predictions[_STEERED].predicted == truth), "n_examples": len(truth)}
        for effect in _effects(partial(mlp.from_hidden, arrays), hidden, means @ arrays["hidden_weight"].T, truth):
            rows.append((outcome.view, {"layer": outcome.layer, **effect, **shared}))
    return rows


def _effects(scores_of: Any, values: np.ndarray, means: np.ndarray, truth: np.ndarray) -> Iterator[dict[str, Any]]:
    before = softmax(scores_of(values), axis=1)
    others = (means.sum(axis=0) - means) / (len(means) - 1)
    for method, strength in product(METHODS, STRENGTHS):
        changes, flips = [], []
        for target in range(len(means)):
            steered = truth != target
            vectors = (
                means[target] - strength * others[target]
                if method == "contrast"
                else strength * (means[target] - means[truth[steered]])
            )
            after = softmax(scores_of(values[steered] + vectors), axis=1)
            changes.append(after[:, target] - before[steered, target])
            flips.append((after.argmax(axis=1) == target)[before[steered].argmax(axis=1) != target])
        flipped = np.concatenate(flips)
        rates = {
            "probability_change": np.concatenate(changes).mean(),
            "flip_rate": flipped.mean() if len(flipped) else np.nan,
        }
        yield {"method": method, "strength": strength, **rates}
