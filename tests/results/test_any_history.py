"""Whatever a results folder has been through, a call into it returns what it would into an empty one."""

import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from actstore import ActstoreError, open_store
from actstore.corpus import SAMPLE, load_corpus
from actstore.extract import extract_activations
from actstore.probes import compare, fit_pca, fit_probes, load_probe, open_results
from actstore.results.view import current_results
from actstore.store import annotate, remove_model
from tests.support.models import byte_level_tokenizer, tiny_model

TEXTS = load_corpus(SAMPLE).texts["text"].drop_duplicates()[:60].tolist()
LABELS, COLUMNS = st.sampled_from(["a", "b"]), st.sampled_from(["mood", "size"])
SELECTIONS = st.fixed_dictionaries(
    {"layers": st.sampled_from([1, "1-2", "2,1"])},
    optional={
        "model": LABELS,
        "where": st.sampled_from(["size == 'x'", "size == 'x' or position < 3"]),
        "pool": st.just("mean"),
    },
)


@cache
def model(variant):
    """The last has the first one's weights, and computes something else with them."""
    return tiny_model("gpt2", seed=variant % 2, activation_function="relu" if variant == 2 else "gelu_new")


def annotated(**seeds):
    labels = {name: np.random.default_rng(seed).choice(["x", "y"], len(TEXTS)) for name, seed in seeds.items()}
    return pd.DataFrame({"text": TEXTS, **labels})


def comparable(table):
    """A run's name counts the runs before it, which an empty folder does not have."""
    table = table.drop(columns="run").astype(dict.fromkeys(table.select_dtypes("category"), object))
    order = [name for name in ("model", "task", "probe", "seed", "layer", "example", "n_components") if name in table]
    return table.sort_values(order, kind="stable", ignore_index=True)


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.store, self.out, self.calls = self.folder / "s.zarr", self.folder / "results", []

    def teardown(self):
        shutil.rmtree(self.folder)

    @initialize()
    def start(self):
        for label in "ab":
            data = annotated(mood=0, size=1)
            extract_activations(model(0), data, self.store, name=label, tokenizer=byte_level_tokenizer(), layers="1-2")

    @rule(label=LABELS, variant=st.integers(0, 2), bos=st.booleans(), dtype=st.sampled_from(["float32", "float16"]))
    def extract(self, label, variant, bos, dtype):
        if label in open_store(self.store).models:
            remove_model(self.store, label)
        recipe = {"bos": bos, "dtype": dtype, "layers": "1-2"}
        extract_activations(model(variant), None, self.store, name=label, tokenizer=byte_level_tokenizer(), **recipe)

    @precondition(lambda self: len(open_store(self.store).models) > 1)
    @rule(label=LABELS)
    def remove(self, label):
        remove_model(self.store, label)

    @rule(column=COLUMNS, seed=st.integers(0, 2))
    def annotate(self, column, seed):
        annotate(self.store, annotated(**{column: seed}), replace=True)

    @rule(
        selection=SELECTIONS,
        tasks=st.sampled_from(["mood", "size", "mood,size"]),
        probes=st.sampled_from(["ridge", "mean-diff,ridge"]),
        more=st.fixed_dictionaries({}, optional={"seeds": st.sampled_from([1, "0-1"]), "alpha": st.just(3)}),
    )
    def probe(self, selection, tasks, probes, more):
        tables = "scores", "summary", "predictions", "examples"
        self.check(fit_probes, tables, tasks=tasks, probes=probes, **selection, **more)

    @rule(selection=SELECTIONS, task=st.none() | COLUMNS)
    def pca(self, selection, task):
        self.check(fit_pca, ("dimensionality", "variance"), task=task, **selection)

    @rule(selection=SELECTIONS, task=st.none() | COLUMNS, sample=st.sampled_from([None, 20]))
    def compare(self, selection, task, sample):
        self.check(compare, ("similarity",), task=task, sample=sample, **selection)

    @precondition(lambda self: self.calls)
    @rule(data=st.data())
    def repeat_an_earlier_call(self, data):
        analysis, tables, arguments = data.draw(st.sampled_from(self.calls))
        self.check(analysis, tables, **arguments)

    def check(self, analysis, tables, **arguments):
        try:
            fresh = analysis(self.store, **arguments)
        except ActstoreError:
            with pytest.raises(ActstoreError):
                analysis(self.store, out=self.out, **arguments)
            return
        self.calls.append((analysis, tables, arguments))
        used = analysis(self.store, out=self.out, **arguments)
        for name in tables:
            pd.testing.assert_frame_equal(comparable(used.table(name)), comparable(fresh.table(name)), rtol=1e-9)
        rows, shown = used.table(tables[0]), current_results(open_results(self.out)).table(tables[0])
        places = list(rows.columns.intersection(["run", "model", "task", "probe", "seed", "layer", "other_model"]))
        assert len(rows[places].drop_duplicates().merge(shown[places].drop_duplicates())) == len(
            rows[places].drop_duplicates()
        )
        if analysis is fit_probes:
            weights = [self.last_probe(results).arrays["weight"] for results in (used, fresh)]
            np.testing.assert_allclose(*weights, rtol=1e-5, atol=1e-7)

    @staticmethod
    def last_probe(results):
        row = comparable(results.scores.assign(of_run=results.scores["run"])).iloc[-1]
        chosen = {name: row[name] for name in ("task", "probe", "model", "seed")}
        return load_probe(results.path, row["layer"], run=row["of_run"], **chosen)


@pytest.mark.parametrize("histories", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_a_used_folder_answers_as_an_empty_one(histories):
    seeded = settings(max_examples=histories, stateful_step_count=20, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(History, settings=seeded)
