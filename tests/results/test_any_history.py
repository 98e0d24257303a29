"""Whatever a folder or a store of replies has been through, a call into it returns what it would into an empty one.

Nor does any call take away the answer to another question.
"""

import random
import shutil
import tempfile
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from actstore import ActstoreError, open_store, report
from actstore.causal import Ablate, Add, intervene, patch
from actstore.corpus import SAMPLE, load_corpus
from actstore.extract import extract_activations
from actstore.probes import compare, fit_pca, fit_probes, load_probe, open_results
from actstore.query import copy_store
from actstore.results.view import current_results
from actstore.store import annotate, remove_model
from actstore.workflows import generate, run_study
from tests.support.data import text_store
from tests.support.models import WIDTH, byte_level_tokenizer, save_tiny, tiny_model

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
ANSWERS = st.sampled_from([" the", " a"])
EDITS = {
    "up": Add(np.linspace(-3, 3, WIDTH), 1),
    "down": Add(np.linspace(3, -3, WIDTH), 1),
    "another, later": Add(np.linspace(1, -3, WIDTH), 2),
    "zero": Ablate(1, "mlp_out"),
    "mean": Ablate(1, "mlp_out", mean=np.linspace(0, 1, WIDTH)),
}
STUDY = """
models = "{model}"
drop_activations = true
[extract]
layers = "1"
[corpora.studied]
data = "texts.csv"
[[probe]]
tasks = "mood"
baselines = "length"
[[pca]]
"""
STUDIED = ("scores", "baselines", "predictions", "dimensionality")


@pytest.fixture(autouse=True)
def without_drawing(monkeypatch):
    monkeypatch.setattr(report, "write_report", lambda folder, full: (folder / "report.html").touch(), raising=False)


@cache
def shared_folder():
    """For what every history reads and none changes. It lasts as long as the cache holds it."""
    folder = tempfile.TemporaryDirectory()
    return folder, Path(folder.name)


@cache
def copy_of(parts):
    """Some of three stores that were joined. All these copies have one name, and begin with the same texts."""
    folder = shared_folder()[1]
    if not (folder / "joined").exists():
        values = np.random.default_rng(0).normal(size=(3, 40, 4))
        stores = [text_store(folder / name, values[n], label=[0, 1] * 20) for n, name in enumerate("xyz")]
        copy_store(stores, folder / "joined")
    return copy_store(folder / "joined", folder / parts, where=f"source_store in {list(parts)}")


@cache
def saved_model():
    return save_tiny(shared_folder()[1] / "studied", "gpt2")


def study_in(folder, seed):
    folder.mkdir(exist_ok=True)
    annotated(mood=seed).to_csv(folder / "texts.csv", index=False)
    (folder / "study.toml").write_text(STUDY.format(model=saved_model()))
    outcome = run_study(folder / "study.toml", folder)
    assert outcome.failures == []
    return current_results(open_results(folder / "results"))


@cache
def fresh_study(seed):
    return study_in(shared_folder()[1] / f"study{seed}", seed)


def replies_in(store, edit, prompts):
    settings = {"name": "writer", "edits": [EDITS[edit]], "layers": 1, "max_new_tokens": 3, "append": True}
    texts = generate(model(0), list(prompts), store, tokenizer=byte_level_tokenizer(), **settings).texts
    assert texts["reply_id"].is_unique
    return set(zip(texts["reply_id"], texts["prompt"], texts["reply"], strict=True))


@cache
def fresh_replies(edit, prompts):
    return replies_in(shared_folder()[1] / f"replies {edit} {prompts}", edit, prompts)


def prompts_with(answer):
    return pd.DataFrame({"text": ["the and of"], "corrupted": "the a of", "answer": answer, "distractor": " of"})


def edited(answer, edit, variant, out=None):
    settings = {"tokenizer": byte_level_tokenizer(), "name": "a", "controls": 0, "out": out}
    return intervene(model(variant), prompts_with(answer), [EDITS[edit]], **settings)


def patched(answer, layers, out=None):
    return patch(model(0), prompts_with(answer), tokenizer=byte_level_tokenizer(), name="a", layers=layers, out=out)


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
    names = "model", "task", "probe", "baseline", "seed", "layer", "example", "n_components"
    return table.sort_values([name for name in names if name in table], kind="stable", ignore_index=True)


def filled_rows(table):
    """Each row's values, without those that only compare it with the other rows of its folder."""
    table = table.drop(columns=["run", "seed_sd", "separability_gap", "delta"], errors="ignore")
    return {
        frozenset((name, value) for name, value in row.items() if not pd.isna(value) and value != "")
        for row in table.to_dict("records")
    }


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.store, self.out, self.calls = self.folder / "s.zarr", self.folder / "results", []
        self.answers = []  # each with the store that it is of, its table and its rows
        self.replies = set()
        self.writer = None

    def forget_answers_of(self, *stores):
        self.answers = [answer for answer in self.answers if answer[0] not in stores]

    @invariant()
    def no_answer_is_lost(self):
        if not self.answers:
            return
        current = current_results(open_results(self.out))
        shown = {name: filled_rows(current.table(name)) for name in {name for _, name, _ in self.answers}}
        for store, name, rows in self.answers:
            assert rows <= shown[name], (store, name)

    def teardown(self):
        shutil.rmtree(self.folder)

    @initialize()
    def start(self):
        for label in "ab":
            data = annotated(mood=0, size=1)
            extract_activations(model(0), data, self.store, name=label, tokenizer=byte_level_tokenizer(), layers="1-2")

    @rule(label=LABELS, variant=st.integers(0, 2), bos=st.booleans(), dtype=st.sampled_from(["float32", "float16"]))
    def extract(self, label, variant, bos, dtype):
        self.forget_answers_of("store")
        if label in open_store(self.store).models:
            remove_model(self.store, label)
        recipe = {"bos": bos, "dtype": dtype, "layers": "1-2"}
        extract_activations(model(variant), None, self.store, name=label, tokenizer=byte_level_tokenizer(), **recipe)

    @precondition(lambda self: len(open_store(self.store).models) > 1)
    @rule(label=LABELS)
    def remove(self, label):
        self.forget_answers_of("store")
        remove_model(self.store, label)

    @rule(column=COLUMNS, seed=st.integers(0, 2))
    def annotate(self, column, seed):
        self.forget_answers_of("store")
        annotate(self.store, annotated(**{column: seed}), replace=True)

    @rule(
        selection=SELECTIONS,
        tasks=st.sampled_from(["mood", "size", "mood,size"]),
        probes=st.sampled_from(["ridge", "mean-diff,ridge"]),
        more=st.fixed_dictionaries({}, optional={"seeds": st.sampled_from([1, "0-1"]), "alpha": st.just(3)}),
        baselines=st.sampled_from(["", "length"]),
    )
    def probe(self, selection, tasks, probes, more, baselines):
        tables = "scores", "summary", "predictions", "examples", *(["baselines"] if baselines else [])
        self.check(fit_probes, tables, tasks=tasks, probes=probes, baselines=baselines, **selection, **more)

    @rule(parts=st.sampled_from(["xy", "xz", "xyz"]))
    def probe_a_copy(self, parts):
        if parts == "xyz":
            self.forget_answers_of("xy")  # which this is, grown
        self.compare_with_fresh(partial(fit_probes, copy_of(parts), "label"), parts, ["scores"])

    @rule(answer=ANSWERS, edit=st.sampled_from(list(EDITS)), variant=st.integers(0, 1))
    def intervene(self, answer, edit, variant):
        used = self.compare_with_fresh(partial(edited, answer, edit, variant), None, ["interventions"])
        (run,) = used.runs
        assert open_results(self.out).table("interventions", run=run)["edit_id"].nunique() == 2  # with the plain row

    @rule(answer=ANSWERS, layers=st.sampled_from(["1", "1-2"]))
    def patch(self, answer, layers):
        self.compare_with_fresh(partial(patched, answer, layers), None, ["patching"])

    @rule(edit=st.sampled_from(["up", "down"]), prompts=st.sampled_from([("The cat", "Why"), ("Why", "A dog")]))
    def generate(self, edit, prompts):
        store = self.folder / "replies.zarr"
        if self.writer not in (None, edit):
            with pytest.raises(ActstoreError, match="other edits"):
                replies_in(store, edit, prompts)
            remove_model(store, "writer")
        self.writer = edit
        self.replies |= fresh_replies(edit, prompts)
        assert replies_in(store, edit, prompts) == self.replies

    @rule(seed=st.integers(0, 1))
    def study(self, seed):
        self.forget_answers_of("study")
        used, fresh = study_in(self.folder, seed), fresh_study(seed)
        runs = [run for run, entry in used.runs.items() if entry["corpus"]["name"] == "studied"]
        for name in STUDIED:
            table = used.table(name)
            assert filled_rows(table[table["run"].isin(runs)]) == filled_rows(fresh.table(name)), name
        self.answers.append(("study", "scores", filled_rows(fresh.scores)))

    @precondition(lambda self: self.out.exists())
    @rule(name=st.sampled_from(["scores.csv", "baselines.csv", "dimensionality.csv", "predictions.parquet"]))
    def delete_a_table(self, name):
        self.answers = [answer for answer in self.answers if answer[1] != Path(name).stem]
        if (self.out / name).exists():
            shutil.move(self.out / name, tempfile.mkdtemp(dir=self.folder))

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
        used = self.compare_with_fresh(partial(analysis, self.store, **arguments), "store", tables, fresh)
        if analysis is fit_probes:
            self.check_no_baseline_is_of_earlier_labels(used)
            weights = [self.last_probe(results).arrays["weight"] for results in (used, fresh)]
            np.testing.assert_allclose(*weights, rtol=1e-5, atol=1e-7)

    def check_no_baseline_is_of_earlier_labels(self, used):
        everything = open_results(self.out)
        for entry, row in product(used.runs.values(), everything.table("baselines").itertuples()):
            other = everything.runs[row.run]
            if row.task in entry["tasks"] and all(entry[n] == other[n] for n in ("corpus", "extraction", "settings")):
                assert row.superseded or other["tasks"][row.task] == entry["tasks"][row.task]

    def compare_with_fresh(self, call, store, tables, fresh=None):
        fresh = fresh or call()
        used = call(out=self.out)
        for name in tables:
            pd.testing.assert_frame_equal(comparable(used.table(name)), comparable(fresh.table(name)), rtol=1e-9)
        rows, shown = used.table(tables[0]), current_results(open_results(self.out)).table(tables[0])
        places = list(rows.columns.intersection(["run", "model", "task", "probe", "seed", "layer", "other_model"]))
        assert len(rows[places].drop_duplicates().merge(shown[places].drop_duplicates())) == len(
            rows[places].drop_duplicates()
        )
        self.answers.append((store, tables[0], filled_rows(rows)))
        return used

    @staticmethod
    def last_probe(results):
        row = comparable(results.scores.assign(of_run=results.scores["run"])).iloc[-1]
        chosen = {name: row[name] for name in ("task", "probe", "model", "seed")}
        return load_probe(results.path, row["layer"], run=row["of_run"], **chosen)


@pytest.mark.parametrize("histories", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_a_used_folder_answers_as_an_empty_one(histories):
    seeded = settings(max_examples=histories, stateful_step_count=20, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(History, settings=seeded)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_the_histories_of_all_commands_can_be_interleaved(seed):
    """Two histories drawn at random use few rules twice, so here each command has a short history of its own."""
    history, probed = History(), ({"layers": 1}, "mood", "ridge", {})
    stories = [
        [("probe", *probed, "length"), ("annotate", "mood", 2), ("probe", *probed, ""), ("probe", *probed, "length")],
        [("probe_a_copy", "xy"), ("probe_a_copy", "xz"), ("probe_a_copy", "xyz")],
        [("intervene", " the", "up", 0), ("intervene", " the", "down", 0), ("intervene", " a", "down", 0)],
        [("patch", " the", "1"), ("patch", " a", "1")],
        [("generate", "up", ("The cat", "Why")), ("generate", "down", ("Why", "A dog"))],
        [("study", 0), ("delete_a_table", "predictions.parquet"), ("study", 0)],
    ]
    turns = [story for story in stories for _ in story]
    random.Random(seed).shuffle(turns)
    history.start()
    try:
        for story in turns:
            name, *arguments = story.pop(0)
            getattr(history, name)(*arguments)
            history.no_answer_is_lost()
    finally:
        history.teardown()
