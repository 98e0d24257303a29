"""A corpus gives the same answers and the same errors, whichever way its store was made.

Each kind of store is made at once and in another way, and both are put to the same use. The normal tests draw some
combinations, in which every kind, way and use occurs. The slow ones try them all.
"""

import logging
import re
import shutil
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import cycle, pairwise, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from actstore import ActstoreError, open_store
from actstore.corpus import load_corpus, segments
from actstore.extract import add_activations, extract_activations
from actstore.probes import fit_pca, fit_probes
from actstore.query import copy_store, export
from actstore.query.store import source_of
from actstore.registry import analyse
from actstore.store import annotate, verify_store
from tests.support.models import byte_level_tokenizer, tiny_model, wordpiece_tokenizer
from tests.support.releases import as_the_first_release_wrote_it, as_the_second_release_wrote_it
from tests.support.servers import actstore_serving

COUNT = 23  # texts in each corpus. It is cut after odd numbers of them, which keeps minimal pairs together
CUTS = (0, 7, 13, COUNT)
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
OF_MAKING = ("source_store", "source_addition", "source_row")  # the columns that say how a store was made


@dataclass(frozen=True)
class Kind:
    """`data` turns the sample into what is extracted. A kind with a `released` store has no other data."""

    data: object = None
    settings: dict = field(default_factory=dict)
    tasks: str = "label"
    where: str = "position > 1"  # a filter on what only this kind has
    family: str = "gpt2"
    has_array: bool = False
    released: str = ""
    tolerance: float = 1e-3


def strings(sample):
    return sample.texts["text"].drop_duplicates()[: COUNT + 1].tolist()


def words(sample):
    """Each word depends on the one before, and only the later texts have named entities."""
    corpus = sample.texts_between(0, COUNT + 1)
    places = corpus.words.groupby("text").cumcount().to_numpy()
    arcs = {"dep_head": places, "deprel": pd.Categorical(np.where(places % 2, "odd", "even"))}
    firsts = np.flatnonzero((places == 1) & (corpus.words["text"] > 8))
    entities = corpus.span_of_words(firsts, firsts + 1).assign(label=pd.Categorical(np.resize(["X", "Y"], len(firsts))))
    annotated = corpus.words[["text", "start", "end", "form", "upos", "lemma", "Number"]].assign(**arcs)
    return replace(corpus, words=annotated, spans={"ner": entities})


def targets(sample):
    return pd.DataFrame({"text": strings(sample), "target_index": 1, "size": ["big", "small"] * 12})


def chats(sample):
    return [[{"role": "user", "content": text}, {"role": "assistant", "content": text[:9]}] for text in strings(sample)]


def minimal_pairs(sample):
    """The good text is the start of the bad one, so it is always the likelier."""
    return pd.DataFrame({"good": strings(sample)[:12], "bad": [f"{text} no" for text in strings(sample)[:12]]})


def sentence_pairs(sample):
    return pd.DataFrame({"a": strings(sample), "b": [text[:12] for text in reversed(strings(sample))]})


def replies(sample):
    ids = byte_level_tokenizer()(strings(sample))["input_ids"]
    return [{"prompt_token_ids": of_text[:3], "token_ids": of_text[3:] + of_text[:2]} for of_text in ids]


KINDS = {
    "words": Kind(words, tasks="upos,ner:negatives,deprel:subtree,ner", where="upos == 'NOUN'"),
    "pooled words": Kind(words, {"unit": "word", "pool": "mean"}, tasks="deprel", where="lower == 'the'"),
    "targets": Kind(targets, tasks="size", where="size == 'big'"),
    "chats": Kind(chats, where="message_part == 'content' and role == 'user'"),
    "minimal pairs": Kind(minimal_pairs, {"components": "resid,logprob", "layers": None}),
    "sentence pairs": Kind(sentence_pairs, family="bert", where="token_type_id == 1"),
    "replies": Kind(replies, where="generated"),
    "arrays": Kind(words, tasks="upos", where="upos == 'NOUN'", has_array=True),
    "int8": Kind(words, {"dtype": "int8"}, tasks="upos", where="upos == 'NOUN'", tolerance=0.2),
    "format 1": Kind(tasks="upos", where="upos == 'NOUN'", released="format_1"),
    "format 2": Kind(tasks="upos", where="upos == 'NOUN'", released="format_2", tolerance=0.2),
}
TEXT_COLUMNS = {"minimal pairs": "good,bad", "sentence pairs": "a+b"}


def with_labels(corpus):
    """Give the texts columns whose type and values differ between the parts that they are cut into."""
    numbers = np.arange(len(corpus.texts))
    columns = {
        "split": pd.Categorical(np.array(["train", "train", "train", "test"])[numbers // 2 % 4]),
        "label": pd.Categorical(np.array(["a", "b"])[numbers % 2]),
        "code": pd.Categorical([f"A{n}" if n < 13 else str(n) for n in numbers]),
        "mood": pd.Categorical(np.where(numbers > 15, "late", "")),
        "weight": np.where(numbers > 7, numbers + 0.5, np.nan),
    }
    spans = {
        name: table.assign(split=columns["split"][table["text"]]) if "split" in table else table
        for name, table in corpus.spans.items()
    }
    return replace(corpus, texts=corpus.texts.assign(**columns), spans=spans)


class Maker:
    """Makes stores of one kind, each with the same texts. Its methods without arguments are the ways to do so."""

    def __init__(self, name, sample, folder):
        self.kind = kind = KINDS[name]
        self.folder = folder
        self.label = "array" if kind.has_array else kind.family
        if kind.released:
            return
        self.model = tiny_model(kind.family)
        self.tokenizer = (
            wordpiece_tokenizer() if kind.family == "bert" else byte_level_tokenizer(chat_template=TEMPLATE)
        )
        self.larger = with_labels(self._read(kind.data(sample), TEXT_COLUMNS.get(name)))  # one more text, in front
        self.values = np.random.default_rng(0).normal(size=(2, len(self.larger.words), 6)).astype(np.float32)

    def _read(self, data, text_column):
        if self.kind is not KINDS["replies"]:
            return load_corpus(data, text_column=text_column)
        self.extract(data, self.folder / "as read")  # token ids become texts only through a model's vocabulary
        return source_of(self.folder / "as read").corpus()

    def extract(self, data, path, **further):
        settings = {"layers": [1], "partition_rows": 256, **self.kind.settings, **further}
        extract_activations(self.model, data, path, tokenizer=self.tokenizer, **settings)

    def add(self, path, first, stop, *, since=None):
        """Add these texts to a store that has those from `since` on. The text in front of the corpus is -1."""
        self.extract(self.larger.texts_between(first + 1, stop + 1), path, append=True)
        if self.kind.has_array:
            rows = self.larger.words["text"].between((first if since is None else since) + 1, stop)
            add_activations(self.values[:, rows], path, name="array")
        return path

    def at_once(self):
        if self.kind.released:
            released = Path(__file__).parents[1] / self.kind.released / "store.zarr"
            return shutil.copytree(released, self.folder / "at once")
        return self.add(self.folder / "at once", 0, COUNT)

    def appended(self, name="appended", after_first=lambda _: None):
        for first, stop in pairwise(CUTS):
            path = self.add(self.folder / name, first, stop, since=0)
            if not first:
                after_first(path)
        return path

    def in_many_segments(self):
        """This one is also read with small segments, so that they are not merged."""
        return self.add(self.folder / "in many segments", 0, COUNT)

    def joined(self):
        if self.kind.released:
            filters = {"first": "text < 5", "second": "text >= 5"}
            halves = [copy_store(self.made("at_once"), self.folder / n, where=where) for n, where in filters.items()]
        else:
            halves = [self.add(self.folder / "first", 0, CUTS[2]), self.add(self.folder / "second", CUTS[2], COUNT)]
        copy_store(halves, self.folder / "joined")
        return self.folder / "joined"

    def copied(self):
        if self.kind.released:
            copy_store(self.made("at_once"), self.folder / "copied")
        else:
            copy_store(self.add(self.folder / "larger", -1, COUNT), self.folder / "copied", where="text > 0")
        return self.folder / "copied"

    def by_the_first_release(self):
        """It is then appended to."""
        return self.appended("by the first release", as_the_first_release_wrote_it)

    def by_the_second_release(self):
        path = shutil.copytree(self.made("appended"), self.folder / "by the second release")
        as_the_second_release_wrote_it(path)
        return path

    @cache  # noqa: B019
    def made(self, way):
        return getattr(self, way)()


WAYS = ("appended", "in_many_segments", "joined", "copied", "by_the_first_release", "by_the_second_release")


def can_be_made(kind, way):
    if KINDS[kind].released:
        return way in ("joined", "copied")  # the models that made them are gone
    return way != "by_the_first_release" or kind not in ("replies", "int8")  # it had neither


@dataclass(frozen=True)
class Used:
    """A store, and a folder for whatever a use of it writes."""

    path: object
    maker: Maker
    folder: Path

    @property
    def kind(self):
        return self.maker.kind

    def select(self, **settings):
        return open_store(self.path).select(self.maker.label, layers=1, **settings)


def table_of(selection, names=None):
    variables = selection.coords.variables
    columns = {name: variables[name].values for name in names or variables if variables[name].dims == ("token",)}
    return pd.DataFrame(columns).join(pd.DataFrame(selection.values[0, 0]).add_prefix("value "))


def must_answer(ask):
    """Two refusals are the same too, so this keeps a question from being refused everywhere unnoticed."""

    def answered():
        try:
            return ask()
        except ActstoreError as error:
            pytest.fail(str(error))

    return answered


def select(used):
    for unit, pool in (("subword", None), ("word", None), ("word", "mean"), ("text", "max")):
        yield lambda unit=unit, pool=pool: table_of(used.select(unit=unit, pool=pool))


def where(used):
    filters = [
        used.kind.where,
        "text >= 9 and lower != 'the'",
        "code >= 'A'",
        "code < 20",
        "mood == 'late' or weight < 10",
        "mood > 'a' and start > 3",
        "text > 99",
        "text > 99 and no_such_column == 1",
        "text > 9 and form == 'Qwerty'",
        "label == 3",
    ]
    for expression in filters:
        yield lambda expression=expression: table_of(used.select(where=expression), ["token", "text"])


def batches(used):
    def read(**settings):
        shuffled = open_store(used.path).batches(used.maker.label, 1, 7, buffer_bytes=4096, **settings)
        tokens = np.concatenate([shuffled.tokens(index) for index in range(len(shuffled))])
        return pd.DataFrame(np.concatenate(list(shuffled))).assign(token=tokens)

    yield must_answer(read)
    yield partial(read, unit="word", pool="mean", where="text > 3")


def search(used):
    def top(**settings):
        store = open_store(used.path)
        direction = np.ones(used.select().sizes["dim"])
        return store.top(direction, 1, 1000, model=used.maker.label, **settings).sort_values("token", ignore_index=True)

    yield must_answer(top)
    yield partial(top, where=f"text > 4 and {used.kind.where}", by="cosine")


def info(used):
    described = open_store(used.path).info()
    model = described["models"][used.maker.label]
    yield lambda: {name: described["corpus"][name] for name in ("texts", "words", "splits", "words_per_text")}
    yield lambda: {name: task for name, task in described["tasks"].items() if name not in OF_MAKING}
    yield lambda: {name: model[name] for name in ("complete", "rows", "tokens", "token_columns", "tokens_per_word")}
    yield lambda: open_store(used.path).texts
    yield lambda: verify_store(used.path).problems


def exported(used):
    def read_back():
        values, tokens = export(used.select(where="text > 2"), used.folder / "words.npy")
        return pd.read_parquet(tokens).join(pd.DataFrame(np.load(values)[0, 0]))

    yield must_answer(read_back)


def annotated(used):
    def after_annotating(rows, **columns):
        texts = open_store(path).texts
        key = "reply_id" if "reply_id" in texts else "text"
        annotate(path, texts[[key]][rows].assign(**columns))
        return open_store(path).texts

    path = shutil.copytree(used.path, used.folder / "annotated")
    yield partial(after_annotating, slice(8, 11), rank=[1, 2, 3], flag=[True, False, True], note="x")
    yield partial(after_annotating, slice(0, 3), rank=["1.0", "2.50", "absent"], weight=["9.50", "n/a", "1"])
    yield lambda: table_of(replace(used, path=path).select(where="rank == '1'"))


def probe(used):
    def fit(**settings):
        fixed = {"model": used.maker.label, "layers": 1, "alpha": 100, "control": "none"}
        results = fit_probes(used.path, used.kind.tasks, "mean-diff", **fixed, **settings)
        tested = results.examples.merge(results.predictions[["task", "example", "score"]], how="left")
        tested = tested.merge(results.table("texts")[["text", "string"]])
        # Drawn splits depend on what each append brought, so that no later one moves a text.
        is_drawn = used.kind.released
        return tested.drop(columns=["run", "corpus_identity", *(["split", "score"] if is_drawn else [])])

    yield must_answer(fit)
    yield partial(fit, where="text > 2 and code != 'A9'")
    yield partial(fit, where="text > 99")


def pca(used):
    def fit(**settings):
        results = fit_pca(used.path, model=used.maker.label, layers=1, **settings)
        return results.table("variance")[["cumulative"]].assign(rows=results.dimensionality["n_rows"].item())

    yield must_answer(fit)
    yield partial(fit, task=used.kind.tasks.rpartition(",")[2], where="text > 2")
    yield partial(fit, where="text > 99")


def pairs(used):
    def count():
        table = analyse("pairs", used.path, None, model=used.maker.label).table("pairs")
        assert table[["preferred", "n_pairs", "accuracy"]].values.tolist() == [["good", 11, 1.0]]
        return table[["accuracy_low", "accuracy_high"]]

    yield must_answer(count) if "logprob" in used.kind.settings.get("components", "") else count


USES = {use.__name__: use for use in (select, where, batches, search, info, exported, annotated, probe, pca, pairs)}
EXISTS_FOR = {"minimal pairs": "pairs", "chats": "where", "in_many_segments": "where"}
OVER_HTTP = ("select", "where", "batches", "search", "probe")


@pytest.fixture(scope="module")
def makers(sample, tmp_path_factory):
    return cache(lambda kind: Maker(kind, sample, tmp_path_factory.mktemp("stores")))


def answers(use, used, caplog):
    """Each question's answer or error, and what was said about its filter."""
    used.folder.mkdir()
    for ask in USES[use](used):
        caplog.clear()
        try:
            answer = ask()
        except ActstoreError as error:
            answer = re.sub(
                r"^STORE says: |source_store, |, source_store", "", str(error).replace(str(used.path), "STORE")
            )
        yield answer, sorted({message for message in caplog.messages if message.startswith("In where")})


def assert_same(found, expected, tolerance):
    if not isinstance(expected, pd.DataFrame) or not isinstance(found, pd.DataFrame):
        assert type(found) is type(expected), (found, expected)
        assert found == expected
        return
    found, expected = (table.drop(columns=list(OF_MAKING), errors="ignore") for table in (found, expected))
    pd.testing.assert_frame_equal(found, expected, check_categorical=False, rtol=tolerance, atol=tolerance)


@pytest.fixture
def compare(makers, tmp_path, caplog, monkeypatch):
    def compare(kind, way, uses, *, served=False):
        caplog.set_level(logging.WARNING, "actstore")
        maker = makers(kind)
        at_once = maker.made("at_once")
        expected = {use: list(answers(use, Used(at_once, maker, tmp_path / f"{use} 1"), caplog)) for use in uses}
        if way == "in_many_segments":
            monkeypatch.setattr(segments, "SEGMENT_CHARACTERS", 300)
        with actstore_serving(maker.made(way)) if served else nullcontext(maker.made(way)) as path:
            for use in uses:
                found = answers(use, Used(path, maker, tmp_path / f"{use} 2"), caplog)
                for (answer, said), (right_answer, rightly_said) in zip(found, expected[use], strict=True):
                    assert_same(answer, right_answer, maker.kind.tolerance)
                    assert said == rightly_said or (served and use == "search")  # the server runs the filter
        answered = [answer for of_use in expected.values() for answer, _ in of_use if not isinstance(answer, str)]
        assert answered, "every question was refused"

    return compare


def drawn_combinations(seed):
    """Give each kind a way and a use from shuffled lists, unless the kind or the way exists for a certain use."""
    random = np.random.default_rng(seed)
    ways = cycle(random.permutation(WAYS).tolist())
    uses = cycle(random.permutation([use for use in USES if use not in EXISTS_FOR.values()]).tolist())
    for kind in KINDS:
        way = next(way for way in ways if can_be_made(kind, way))
        own = [use for name, use in EXISTS_FOR.items() if name in (kind, way)]
        yield pytest.param(kind, way, own or [next(uses)], id=f"{kind}-{way}")


@pytest.mark.parametrize(("kind", "way", "uses"), list(drawn_combinations(seed=0)))
def test_drawn_combinations(kind, way, uses, compare):
    compare(kind, way, uses)


def test_a_served_store_of_many_appends(compare):
    compare("minimal pairs", "appended", ["select"], served=True)


@pytest.mark.slow
@pytest.mark.parametrize("served", [False, True], ids=["on disk", "served"])
@pytest.mark.parametrize(("kind", "way"), [both for both in product(KINDS, WAYS) if can_be_made(*both)])
def test_every_combination(kind, way, served, compare):
    compare(kind, way, OVER_HTTP if served else list(USES), served=served)
